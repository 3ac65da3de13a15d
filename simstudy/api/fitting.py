"""Fit one model to one data set, and compare two fits."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from simstudy import engines
from simstudy.api import sources
from simstudy.core import CONVERGED, Batch, Compared, Estimator, InputError, Origin, Status, suggest
from simstudy.core.errors import check_among
from simstudy.numerics.threads import one_thread
from simstudy.resampling.models import compare_models, estimator_of, model_settings
from simstudy.text_tables import aligned, shown

if TYPE_CHECKING:
    from simstudy.report.diagrams import Diagram

UNITS = ("rows_used", "clusters", "sites", "subjects", "groups")
WHOLE_NUMBERS = (*UNITS, "iterations", "quadrature", "npar", "df", "baseline_df", "df_diff")


def _plain(statistics: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: int(value) if name in WHOLE_NUMBERS and float(value).is_integer() else float(value)
        for name, value in statistics.items()
    }


class Fit:
    """One model fitted to one data set."""

    def __init__(self, estimator: Estimator, batch: Batch, engine: str) -> None:
        self._engine = engine
        report = estimator.report(batch)
        self._estimator, self._batch, self._report = estimator, batch, report
        self._tables = {**report.tables, **({"vcov": self._vcov} if report.fit.covariance else {})}
        self._methods = {**self._tables, **report.methods}
        self.status = Status(report.fit.status[0]).name
        self.converged = Status[self.status] in CONVERGED
        self.message = report.fit.message[0]
        self.warnings = report.fit.warnings[0]
        self.statistics = _plain(report.statistics)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Return one of the engine's own methods, such as `modification_indices`."""
        methods = {} if name.startswith("_") else self._methods
        if name not in methods:
            raise AttributeError(f"this fit has no '{name}'. {suggest(name, methods)}")
        return one_thread()(methods[name])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._methods]

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """One row per parameter, fixed and defined ones too."""
        return pd.DataFrame(self._report.parameters)

    def _vcov(self) -> pd.DataFrame:
        """Return the covariances of the estimates."""
        fit = self._report.fit
        assert fit.covariance is not None
        names = pd.Index(fit.estimates.names, name="parameter")
        return pd.DataFrame(fit.covariance()[0], names, list(names))

    @property
    def syntax(self) -> str:
        """The model as it was fitted, with a preset written out."""
        return self._estimator.describe()

    @property
    def notes(self) -> list[str]:
        """The status with its message, then any warnings, and why a test is undefined."""
        tests = self._report.fit.tests
        notes = [self.warnings, *(f"{k}: {t.message[0]}" for k, t in tests.items() if t.message[0])]
        notes[1:] = [note for note in notes[1:] if note not in self.warnings]
        return [f"Status: {self.status}. {self.message}".strip(), *filter(None, notes)]

    def _shown(self) -> dict[str, str]:
        return {
            name: f"{value:.3f}" if isinstance(value, float) else str(value)
            for name, value in self.statistics.items()
            if name != "trace" and not np.isnan(value)
        }

    def summary(self) -> str:
        """Return the status, the statistics and the parameters as text."""
        if own := self._report.methods.get("summary"):
            return "\n".join([*self.notes, "", one_thread()(own)()])
        statistics = (f"  {name:<18}{value:>14}" for name, value in self._shown().items())
        parameters = self.table("parameters", "text").rstrip("\n")
        return "\n".join([*self.notes, "", *statistics, "", parameters])

    def _frame(self, name: str, options: Mapping[str, Any]) -> pd.DataFrame:

        values = pd.Series(self.statistics, dtype=object).drop("trace", errors="ignore")
        makers: dict[str, Callable[..., Any]] = {
            "parameters": lambda: self.parameters,
            "statistics": lambda: values.rename_axis("statistic").reset_index(name="value"),
        }
        makers |= self._tables
        check_among("table", "table", [name], tuple(makers))
        takes = inspect.signature(makers[name])
        try:
            takes.bind(**options)
        except TypeError as error:
            known = ", ".join(takes.parameters) or "no options"
            raise InputError(f"the table '{name}' takes {known}: {error}.") from None
        frame: pd.DataFrame = one_thread()(makers[name])(**options)
        return frame if isinstance(frame.index, pd.RangeIndex) else frame.reset_index()

    def table(self, name: str = "parameters", format: str = "csv", **options: Any) -> str:
        """Return a table as CSV, with all digits, or as text.

        It is `parameters`, `statistics`, or what a method of this fit returns for the `options`.
        """
        from simstudy.summary.printing.formats import inert

        check_among("format", "format", [format], ("text", "csv"))
        frame = self._frame(name, options).copy()
        for column in frame.select_dtypes("Int64"):
            frame[column] = frame[column].astype(object).where(frame[column].notna(), "")
        if format == "csv":
            for column in frame.select_dtypes(exclude="number"):
                frame[column] = pd.Series(map(inert, frame[column]), frame.index, object)
            return frame.rename(columns=inert).to_csv(index=False, lineterminator="\n")
        cells = (
            [shown(v) if isinstance(v, float) else str(v) for v in row]
            for row in frame.to_numpy(object)
        )
        return "\n".join(aligned([list(map(str, frame)), *cells], 0)) + "\n"

    def diagram(self, standardized: bool = False) -> "Diagram":
        """Return the path diagram, with the estimates."""
        from simstudy.report.diagrams import diagram

        if not engines.get(self._engine).CAPABILITIES.has_paths:
            raise InputError("only a model in lavaan's syntax has a path diagram.")
        table, column = self.parameters, "std_all" if standardized else "est"
        if column not in table:
            raise InputError("this fit has no standardised estimates. Leave out standardized.")
        return diagram(self.syntax, dict(zip(table["parameter"], table[column], strict=True)))

    def _repr_html_(self) -> str:
        from simstudy.report.markup import card

        status, *notes = self.notes
        statistics = ", ".join(f"{name} {value}" for name, value in self._shown().items())
        numbers = self.parameters.select_dtypes("float").map("{:.3f}".format, na_action="ignore")
        return card(status, [*notes, statistics], [self.parameters.assign(**numbers)])

    def __repr__(self) -> str:
        loglik = self._shown().get("loglik")
        return f"<Fit: {self.status}, loglik {loglik}>" if loglik else f"<Fit: {self.status}>"


def fit(
    model: Any,
    data: pd.DataFrame | str | os.PathLike[str],
    engine: str = engines.DEFAULT,
    **settings: Any,
) -> Fit:
    """Fit `model`, which is syntax, a preset's name or a `Path` to syntax, to `data`.

    `data` is a data frame or a file's path. `settings` are those of a model in a design, and
    those of `read_data`. Bad input raises a ValueError. A fit that fails does not: see
    its `status` and `message`.
    """
    if not isinstance(data, pd.DataFrame | str | os.PathLike):
        raise InputError(f"data must be a pandas DataFrame or a path, not {type(data).__name__}.")
    if isinstance(model, os.PathLike):
        model = sources.model_text(model)
    family = engines.get(engine)
    given = {key: value for key, value in settings.items() if value is not None}
    given, reading = sources.split_reading(given, data)
    stated = family.model_table(model)
    for key in stated.keys() & given.keys():
        raise InputError(f"'{key}' is given twice, as the model and as a setting. Keep one.")
    table = model_settings(family, given | stated, Origin(Path.cwd()))
    batch = sources.Source(table, data, reading).batch
    estimator = estimator_of(family, table, batch.columns)
    with one_thread():
        return Fit(estimator.for_data(batch), batch, engine)


def _compared(fitted: Fit) -> Compared:
    rows = fitted._report.fit
    return Compared(fitted._estimator, {**rows.measures, "status": rows.status}, fitted._batch)


@one_thread()
def compare(a: Fit, b: Fit) -> dict[str, Any]:
    """Test the more restricted of two nested fits to the same data against the other.

    A statistic that is undefined is NaN, and `message` gives the reason.
    """
    restricted, general = sorted((a, b), key=lambda fitted: fitted.statistics["npar"])
    if a.statistics["npar"] == b.statistics["npar"]:
        raise InputError("the two models have equally many parameters. Compare them by AIC or BIC.")
    restricted._estimator.check_nested_in(general._estimator)
    if not np.allclose(a._report.fingerprint, b._report.fingerprint, rtol=1e-9, atol=0):
        raise InputError("the two models were fitted to different data. Fit both to the same rows.")
    _, tests, details = compare_models(_compared(restricted), _compared(general))
    result = {"df_diff": next(iter(tests.values())).df[0]}
    result |= {name: values[0] for name, values in details.items()}
    for name, test in tests.items():
        result |= {name: test.statistic[0], name.replace("chisq_diff", "pvalue"): test.pvalue[0]}
    messages = dict.fromkeys(test.message[0] for test in tests.values())
    return {**_plain(result), "message": " ".join(filter(None, messages))}
