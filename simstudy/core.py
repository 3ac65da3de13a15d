"""What every layer shares: batches of data and of fits, statuses, protocols and errors."""

from __future__ import annotations

import difflib
import gc
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pandas as pd

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Settings = Mapping[str, Any]

WORKER_FLAG = "SIMSTUDY_WORKER"  # set in a process that may be ended to stop a hang


class InputError(ValueError):
    """A fault in what the user gave. Its message names the place and the remedy."""


class Unrepeatable(InputError):
    """A user's function gives results that its seed does not determine. It stops the run."""


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return a sentence that offers the nearest known word; else `otherwise`, or them all."""
    choices = list(known)
    if near := difflib.get_close_matches(str(word), choices, n=1):
        return f"Did you mean '{near[0]}'?"
    return otherwise or (f"Choose from: {', '.join(choices[:60])}." if choices else "Remove it.")


def describe(error: BaseException) -> str:
    """Return an exception as a fit's message."""
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


@contextmanager
def rare_collections() -> Iterator[None]:
    """Look for garbage cycles less often, while many small objects are made and kept."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Status(IntEnum):
    """How a fit ended, from best to worst. The first three are verified local maxima."""

    ok = 0
    boundary = 1
    inadmissible = 2
    not_identified = 3
    not_converged = 4
    error = 5


CONVERGED = (Status.ok, Status.boundary, Status.inadmissible)

# The numbers that describe a fit as a whole. `trace` is tr(A^-1 B) of the sandwich, which a
# scaled comparison needs.
MEASURES = ("iterations", "rows_used", "loglik", "npar", "aic", "bic", "trace")

# The columns of summaries that come with <name>_mcse, and most with <name>_n.
_SUMMARY_MEASURES = (
    *("converged", "admissible", "mean_estimate", "bias", "relative_bias", "empirical_se"),
    *("model_se", "relative_se_error", "mse", "rmse", "coverage", "bias_eliminated_coverage"),
    *("width", "power", "median_bias", "robust_se", "median_se", "median_absolute_error"),
    *("median_width", "statistic_mean", "statistic_variance", "q50", "q90", "q95", "q99"),
    *("index_mean", "index_median", "good_fit", "chosen", "relative_precision"),
    *(f"{name}_difference" for name in ("bias", "mse", "coverage", "width", "power", "rate")),
)

# Columns of the result tables and summaries, which a factor cannot be named after.
RESULT_COLUMNS = frozenset(
    (
        *("cell", "population", "cluster_n", "replication", "model", "status", "message"),
        *("warnings", *MEASURES, "test", "statistic", "df", "pvalue", "null_true", "nonregular"),
        *("parameter", "est", "se", "lower", "upper", "true", "index", "value", "replications"),
        *("n", "n_failed", "rejections", "rate", "mcse", "outside_bradley", "criterion"),
        *("reference", "reference_true", "reference_null_true", "good_fit_rule", "term"),
        *("term_df", "eta_squared", "chance_eta_squared"),
        *(f"expected_{name}" for name in ("mean", "variance", "q50", "q90", "q95", "q99")),
        *(name + suffix for name in _SUMMARY_MEASURES for suffix in ("", "_mcse", "_n")),
        *(f"n_{status.name}" for status in Status),
    )
)


@dataclass(frozen=True, eq=False)
class Texts:
    """One optional text for each of R fits, held as codes into a short list."""

    codes: Ints  # (R,), -1 where there is none
    labels: tuple[str, ...] = ()

    @classmethod
    def none(cls, count: int) -> Texts:
        return cls(np.full(count, -1))

    @classmethod
    def of(cls, texts: Sequence[str | None]) -> Texts:
        known: dict[str, int] = {}
        codes = [known.setdefault(text, len(known)) if text else -1 for text in texts]
        return cls(np.array(codes, dtype=np.int64), tuple(known))

    def put(self, where: Bools, text: str) -> Texts:
        """Return a copy that says `text` wherever `where` holds."""
        if not where.any():
            return self
        return Texts(np.where(where, len(self.labels), self.codes), (*self.labels, text))

    def add(self, where: Bools, text: str) -> Texts:
        """Return a copy with `text` appended wherever `where` holds."""
        out = self
        for code in np.unique(self.codes[where]):
            before = f"{self.labels[code]} " if code >= 0 else ""
            out = out.put(where & (self.codes == code), before + text)
        return out

    def __getitem__(self, index: int) -> str:
        return self.labels[self.codes[index]] if self.codes[index] >= 0 else ""


@dataclass(frozen=True, eq=False)
class Columns:
    """Data sets laid end to end, as numbers."""

    values: Floats  # (columns, all rows); NaN is missing
    offsets: Ints  # (R + 1,), data set r is rows offsets[r]:offsets[r + 1]
    labels: Mapping[str, NDArray[Any]]  # for a column that is not numeric, what its values index


def _holds_containers(column: pd.Series) -> bool:
    return column.dtype == object and not all(isinstance(value, Hashable) for value in column)


class Batch:
    """R data sets. They are made as arrays or as data frames, and can be read as either."""

    def __init__(
        self,
        columns: tuple[str, ...],
        data: Columns | Sequence[pd.DataFrame],
        whole_numbers: tuple[str, ...] = (),
        warnings: Texts | None = None,
    ) -> None:
        self.columns, self._data, self._whole_numbers = columns, data, whole_numbers
        self.warnings = warnings  # from drawing
        # Each data set's generator for a purpose other than drawing, once a study has set it.
        self.streams: Callable[[int], list[np.random.Generator]] | None = None
        self.shared: dict[Any, Any] = {}  # what one model computed for the next

    @classmethod
    def of(cls, frames: Sequence[pd.DataFrame], warnings: Texts | None = None) -> Batch:
        return cls(tuple(map(str, frames[0].columns)), frames, warnings=warnings)

    def __len__(self) -> int:
        return len(self._data.offsets) - 1 if isinstance(self._data, Columns) else len(self._data)

    @cached_property
    def lengths(self) -> Ints:
        """The number of rows in each data set."""
        if isinstance(self._data, Columns):
            return np.diff(self._data.offsets)
        return np.array([len(frame) for frame in self._data])

    @cached_property
    def arrays(self) -> Columns:
        if isinstance(self._data, Columns):
            return self._data
        import pandas as pd

        frames, labels = self._data, {}
        if not all(frame.columns.equals(frames[0].columns) for frame in frames):
            raise InputError("the data sets have different columns.")
        joined = frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)
        values = np.empty((len(self.columns), len(joined)))
        for i, (name, column) in enumerate(joined.items()):
            kind = column.dtype.kind
            if kind in "fb" or (kind in "iu" and not (column.abs() > 2**53).any()):
                values[i] = column.to_numpy(float, na_value=np.nan)
            else:
                simple = (
                    column.map(str, na_action="ignore") if _holds_containers(column) else column
                )
                codes, uniques = pd.factorize(simple, sort=True)
                values[i], labels[str(name)] = np.where(codes < 0, np.nan, codes), np.array(uniques)
        return Columns(values, np.cumsum([0, *map(len, frames)]), labels)

    def frames(self) -> Iterator[pd.DataFrame]:
        """Yield each data set as a data frame that its reader may change."""
        if not isinstance(self._data, Columns):
            yield from (frame.copy(deep=False) for frame in self._data)
            return
        import pandas as pd

        joined = pd.DataFrame(self._data.values.T, columns=self.columns, copy=False)
        joined = joined.astype(dict.fromkeys(self._whole_numbers, np.int64))
        rows = cache(pd.RangeIndex)
        for first, last in pairwise(self._data.offsets.tolist()):
            frame = joined[first:last]
            frame.index = rows(last - first)
            yield frame


@dataclass(frozen=True, eq=False)
class Test:
    """One test statistic for R fits; NaN where it is undefined, with the reason in `message`."""

    statistic: Floats
    df: Floats
    pvalue: Floats
    message: Texts


@dataclass(frozen=True, eq=False)
class Estimates:
    """P parameters of R fits, each array (R, P)."""

    names: tuple[str, ...]
    est: Floats
    se: Floats
    lower: Floats
    upper: Floats
    pvalue: Floats


@dataclass(frozen=True, eq=False)
class BatchFit:
    """R fits of one model: replication axis first, never one object per fit."""

    status: Ints  # (R,), a Status
    message: Texts
    warnings: Texts
    measures: Mapping[str, Floats]  # any of MEASURES, each (R,)
    estimates: Estimates
    tests: Mapping[str, Test] = field(default_factory=dict)
    indices: Mapping[str, Floats] = field(default_factory=dict)
    sparse: bool = False  # whether an estimate, test or index that is all NaN was never reported

    @classmethod
    def failed(cls, count: int, message: str) -> BatchFit:
        """Return `count` fits with the status `error`."""
        nothing = np.empty((count, 0))
        estimates = Estimates((), nothing, nothing, nothing, nothing, nothing)
        status = np.full(count, Status.error)
        return cls(status, Texts.of([message] * count), Texts.none(count), {}, estimates)


@dataclass(frozen=True)
class Truth:
    """What a population says about a model."""

    values: Mapping[str, float] = field(default_factory=dict)  # by parameter name
    null_true: bool | None = None  # whether the model reproduces the population
    nonregular: bool = False  # whether the model is not identified at its population solution
    nulls: Mapping[str, bool] = field(default_factory=dict)  # tests with a hypothesis of their own


class Comparison(NamedTuple):
    status: Ints  # the worse of the two models'
    tests: Mapping[str, Test]


@dataclass(frozen=True, eq=False)
class Outcome:
    """What came of some consecutive replications of one cell, on its way to the store."""

    cell: int
    replications: range
    stamps: Mapping[str, str]  # of the models and comparisons that it holds
    fits: Mapping[str, BatchFit]
    comparisons: Mapping[str, Comparison]
    truths: Mapping[str, Truth]

    @property
    def rows(self) -> int:
        per_fit = (
            1 + len(f.estimates.names) + len(f.tests) + len(f.indices) for f in self.fits.values()
        )
        return len(self.replications) * (sum(per_fit) + len(self.comparisons))


@dataclass(frozen=True)
class Code:
    """A user's function among the settings. Seeds go by its name, and resuming by its digest."""

    name: str
    digest: str
    payload: bytes = field(repr=False)  # the pickled function


@dataclass(frozen=True)
class Origin:
    """Where the files that a design names are, and what has been loaded while reading it."""

    folder: Path
    loaded: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Report:
    """One fit in full, as `simstudy.fit` shows it."""

    fit: BatchFit
    statistics: Mapping[str, float]
    parameters: Mapping[str, Any]  # columns of equal length
    fingerprint: Floats  # summaries of the rows used, which tell one data set from another


class Population(Protocol):
    """A source of data sets."""

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The columns of each data set, or None if only drawing can tell."""

    @property
    def rows(self) -> float:
        """The typical number of rows in a data set."""

    @property
    def facts(self) -> Settings:
        """Derived settings that tables show beside the factors."""

    @property
    def distribution(self) -> Any:
        """A hashable value that is equal for populations whose data have the same law."""

    def describe(self) -> str:
        """Return the population in its engine's syntax."""

    def draw(self, streams: Sequence[np.random.Generator]) -> Batch:
        """Draw one data set from each stream."""


class Estimator(Protocol):
    """One model, ready to be fitted to data sets with known columns."""

    @property
    def names(self) -> tuple[str, ...] | None:
        """The parameters that a study stores, or None if only fitting can tell."""

    @property
    def robust(self) -> bool:
        """Whether fits have a `trace`, so that comparisons can be scaled."""

    def describe(self) -> str:
        """Return the model in its engine's syntax, with its degrees of freedom."""

    def r_script(self, data_file: str) -> str | None:
        """Return R code that fits the model to a CSV file, if R has a counterpart."""

    def footprint(self, rows: float) -> float:
        """Return roughly the bytes of working memory that one data set needs."""

    def truth(self, population: Population) -> Truth: ...

    def fit(self, batch: Batch, truth: Truth) -> BatchFit:
        """Fit every data set. A failed fit is a status, not an exception."""

    def report(self, batch: Batch) -> Report:
        """Fit a batch of one in full. Data that cannot be fitted raise InputError."""

    def check_nested_in(self, general: Estimator) -> None:
        """Raise InputError unless a likelihood ratio against `general` is a valid test."""


class Engine(Protocol):
    """One family of models. An engine is a module with these names."""

    REVISION: int  # raised whenever its draws or answers change
    ISOLATED: bool  # whether it runs code that may crash or hang its process

    def population_keys(self, table: Settings, offered: set[str], origin: Origin) -> set[str]:
        """Return the settings of this population, which may depend on the grid's keys."""

    def defaults(self, settings: Settings) -> Settings:
        """Return the defaults of a population or model, for messages."""

    def population_settings(self, table: Settings, origin: Origin) -> dict[str, Any]:
        """Validate a population's table; return it without defaults."""

    def model_settings(self, table: Settings, origin: Origin) -> dict[str, Any]:
        """Validate a model's table, and return it with defaults left out."""

    def model_table(self, model: Any) -> dict[str, Any]:
        """Return the settings that the first argument of `simstudy.fit` stands for."""

    def population(self, settings: Settings) -> Population: ...

    def estimator(self, settings: Settings, columns: tuple[str, ...]) -> Estimator: ...
