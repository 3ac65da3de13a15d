"""The four result tables: their fixed schemas, and how fits become their rows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from simstudy.core import MEASURES, Comparison, Ints, Outcome, Status, Texts, Truth
from simstudy.store.arrays import number_array, text_array

TEXT, REAL = pa.dictionary(pa.int32(), pa.string()), pa.float64()
# Every table has the fit's status, so that a summary needs no join.
KEYS = {"cell": pa.int64(), "replication": pa.int32(), "model": TEXT, "status": TEXT}
COUNTS = ("iterations", "rows_used", "npar")
SCHEMAS = {
    name: pa.schema(KEYS | columns)
    for name, columns in {
        "estimates": {"parameter": TEXT}
        | dict.fromkeys(("est", "se", "lower", "upper", "pvalue", "true"), REAL),
        "tests": {"test": TEXT}
        | dict.fromkeys(("statistic", "df", "df2", "pvalue"), REAL)
        | {"null_true": pa.bool_(), "nonregular": pa.bool_(), "message": TEXT},
        "indices": {"index": TEXT, "value": REAL},
        "fits": {"message": TEXT, "warnings": TEXT}
        | {measure: pa.int64() if measure in COUNTS else REAL for measure in MEASURES},
    }.items()
}
STATUSES = tuple(status.name for status in Status)


class _Table:
    """Gathers blocks of R fits by K names. Text is held as codes until the end."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema, self.length = schema, 0
        self.blocks: list[tuple[tuple[int, int], dict[str, Any], Any]] = []
        self.words: dict[str, dict[str, int]] = defaultdict(dict)
        self.words["status"] = {name: code for code, name in enumerate(STATUSES)}

    def codes(self, column: str, words: Sequence[str]) -> Ints:
        known = self.words[column]
        return np.array([known.setdefault(word, len(known)) for word in words], np.int64)

    def texts(self, column: str, texts: Texts) -> Ints:
        return (
            np.append(self.codes(column, texts.labels), -1)[texts.codes]
            if texts.labels
            else texts.codes
        )

    def add(
        self,
        keys: dict[str, Any],
        model: str,
        status: Ints,
        width: int,
        columns: dict[str, Any],
        keep: Any = True,
    ) -> None:
        """Add columns that broadcast to (R, width), without the rows where `keep` is false."""
        columns |= keys | {"model": self.codes("model", [model]), "status": status[:, None]}
        self.blocks.append(((len(status), width), columns, keep))
        self.length += len(status) * width

    def _joined(self, pieces: Iterable[Any], dtype: Any) -> np.ndarray:
        out, end = np.empty(self.length, dtype), 0
        for (shape, _, _), piece in zip(self.blocks, pieces, strict=True):
            start, end = end, end + shape[0] * shape[1]
            out[start:end].reshape(shape)[...] = piece
        return out

    def finish(self) -> pa.Table:
        arrays = []
        for name, kind in zip(self.schema.names, self.schema.types, strict=True):
            dtype = np.int32 if kind == TEXT else str(kind) if name in KEYS else float
            values = self._joined((columns[name] for _, columns, _ in self.blocks), dtype)
            if kind == TEXT:
                codes = number_array(values, values >= 0)
                words = text_array(list(self.words[name]))
                arrays.append(pa.DictionaryArray.from_arrays(codes, words, safe=False))
            else:
                arrays.append(number_array(values, values == values).cast(kind, safe=False))
        table = pa.Table.from_arrays(arrays, schema=self.schema)
        if all(keep is True for _, _, keep in self.blocks):
            return table
        return table.filter(self._joined((keep for _, _, keep in self.blocks), bool))


def _by_span(outcome: Outcome, rows: list[list[Any]], dtype: Any = float) -> np.ndarray:
    """Give each data set the row of its span."""
    values = np.array(rows, dtype)
    return values if len(rows) == 1 else values.repeat(outcome.counts, axis=0)


def _keys(outcome: Outcome) -> dict[str, Any]:
    ranges = [np.arange(span.replications.start, span.replications.stop) for span in outcome.spans]
    cells = _by_span(outcome, [[span.cell] for span in outcome.spans], np.int64)
    return {"cell": cells, "replication": np.concatenate(ranges)[:, None]}


def tables_of(outcomes: Iterable[Outcome]) -> dict[str, pa.Table]:
    tables = {name: _Table(schema) for name, schema in SCHEMAS.items()}
    for outcome in outcomes:
        keys = _keys(outcome)
        tested = {model: Comparison(fit.status, fit.tests) for model, fit in outcome.fits.items()}
        for model in outcome.fits:
            _add_fit(tables, outcome, keys, model)
        for name, result in {**tested, **outcome.comparisons}.items():
            if result.tests:
                _add_tests(tables["tests"], outcome, keys, name, result)
    return {name: table.finish() for name, table in tables.items()}


def _reported(sparse: bool, columns: dict[str, Any]) -> Any:
    return ~np.isnan(list(columns.values())).all(axis=0) if sparse else True


def _add_fit(tables: dict[str, _Table], outcome: Outcome, keys: dict[str, Any], model: str) -> None:
    fit = outcome.fits[model]
    table, at = tables["fits"], (keys, model, fit.status)
    columns: dict[str, Any] = {
        name: fit.measures[name][:, None] if name in fit.measures else np.nan for name in MEASURES
    }
    texts = {
        name: table.texts(name, getattr(fit, name))[:, None] for name in ("message", "warnings")
    }
    table.add(*at, 1, columns | texts)

    if names := fit.estimates.names:
        table = tables["estimates"]
        true = [span.truths[model].values for span in outcome.spans]
        columns = {
            name: getattr(fit.estimates, name) for name in ("est", "se", "lower", "upper", "pvalue")
        }
        labels = {
            "parameter": table.codes("parameter", names),
            "true": _by_span(outcome, [[own.get(n, np.nan) for n in names] for own in true]),
        }
        table.add(*at, len(names), columns | labels, _reported(fit.sparse, columns))
    if fit.indices:
        table, columns = tables["indices"], {"value": np.array(list(fit.indices.values())).T}
        labels = {"index": table.codes("index", list(fit.indices))}
        table.add(*at, len(fit.indices), columns | labels, _reported(fit.sparse, columns))


def _add_tests(
    table: _Table, outcome: Outcome, keys: dict[str, Any], model: str, result: Comparison
) -> None:
    sparse = model in outcome.fits and outcome.fits[model].sparse
    tests = result.tests.values()
    truths = [span.truths.get(model) or Truth() for span in outcome.spans]
    nulls = [[own.nulls.get(name, own.null_true) for name in result.tests] for own in truths]
    columns = {
        name: np.array([getattr(t, name) for t in tests]).T
        for name in ("statistic", "df", "pvalue")
    }
    labels = {
        "df2": np.array([np.nan * t.df if t.df2 is None else t.df2 for t in tests]).T,
        "test": table.codes("test", list(result.tests)),
        "null_true": _by_span(outcome, nulls),
        "nonregular": _by_span(outcome, [[own.nonregular] for own in truths]),
        "message": np.array([table.texts("message", test.message) for test in tests]).T,
    }
    table.add(keys, model, result.status, len(tests), columns | labels, _reported(sparse, columns))
