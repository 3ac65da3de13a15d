"""The results of a study, read from its folder.

Each table imports what it needs: pandas takes longer to import than a small study to run.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from simstudy.api.progress import Progress
from simstudy.core import InputError
from simstudy.design.study import Study
from simstudy.store.snapshot import Snapshot

if TYPE_CHECKING:
    import pandas as pd

    from simstudy.api.replay import Replay
    from simstudy.report.plots import Plots
    from simstudy.summary.selection import Common, Names, Selection, Where


Method = TypeVar("Method", bound=Callable[..., Any])
ATTEMPTS = 4


def _rereading(method: Method) -> Method:
    """Start again if another process tidies a part away in the middle of the reading."""

    @wraps(method)
    def patient(self: Results, /, *args: Any, **kwargs: Any) -> Any:
        for _ in range(ATTEMPTS - 1):
            try:
                return method(self, *args, **kwargs)
            except InputError:
                if not self._opened.is_stale():
                    raise
        return method(self, *args, **kwargs)

    return cast(Method, patient)


def _summary(method: Method) -> Method:
    """Give a summary the design's labels, which tables show in place of its names."""

    @wraps(method)
    def labelled(self: Results, /, *args: Any, **kwargs: Any) -> pd.DataFrame:
        summary = method(self, *args, **kwargs)
        if labels := self._opened.study.labels:
            summary.attrs["labels"] = labels
        return summary

    return _rereading(cast(Method, labelled))


class IncompleteWarning(UserWarning):
    """A folder lacks replications that its design asks for."""


class Results:
    """What a results folder held when it was opened. Tables are read on first use.

    A summary has a row for each cell and model. `by` names the factors to keep, and pools over
    the rest. `include` names the statuses to use, by default all that converged. `common` keeps
    only the replications in which all models, or those named, have such a status. `where` picks
    levels, models or names, as {"clusters": 50, "parameter": ["icc"]}.
    """

    def __init__(self, snapshot: Snapshot, live: Study | None = None) -> None:
        self.folder = snapshot.folder
        self._opened, self._live = snapshot, live

    @property
    def _snapshot(self) -> Snapshot:
        if self._opened.is_stale():
            self._opened = Snapshot(self.folder)
        return self._opened

    @cached_property
    def progress(self) -> Progress:
        """What is done and what is missing."""
        return Progress(self._opened)

    @property
    def complete(self) -> bool:
        return self.progress.complete

    @cached_property
    def cells(self) -> pd.DataFrame:
        """One row per cell; `cell` is its key in the raw Parquet files."""
        from simstudy.summary.frames import cell_frame

        return cell_frame(self._opened.study).reset_index()

    @_rereading
    def _table(self, name: str) -> pd.DataFrame:
        from simstudy.summary.frames import table_frame

        return table_frame(self._snapshot, name)

    @cached_property
    def fits(self) -> pd.DataFrame:
        return self._table("fits")

    @cached_property
    def tests(self) -> pd.DataFrame:
        return self._table("tests")

    @cached_property
    def estimates(self) -> pd.DataFrame:
        return self._table("estimates")

    @cached_property
    def indices(self) -> pd.DataFrame:
        return self._table("indices")

    def _select(
        self, include: Names = None, common: Common = False, where: Where = None
    ) -> Selection:
        from simstudy.summary.selection import Selection

        return Selection(self._snapshot, include, common, where)

    @_summary
    def convergence(self, by: Names = None, *, where: Where = None) -> pd.DataFrame:
        """Return the shares of converged and of admissible fits, and the count of each status."""
        from simstudy.summary import rates

        return rates.convergence(self._select(where=where), by)

    @_summary
    def messages(self, by: Names = None, *, where: Where = None) -> pd.DataFrame:
        """Return each distinct status, message and warning with its count."""
        from simstudy.summary import rates

        return rates.messages(self._select(where=where), by)

    @_summary
    def rejection_rates(
        self,
        alpha: float = 0.05,
        by: Names = None,
        include: Names = None,
        *,
        common: Common = False,
        where: Where = None,
        bradley: str | None = None,
    ) -> pd.DataFrame:
        """Return how often each test has p < alpha, among the `n` included fits with a p-value.

        `bradley`, "liberal" or "stringent", adds the column `outside_bradley`.
        """
        from simstudy.summary import rates

        return rates.rejection_rates(self._select(include, common, where), alpha, by, bradley)

    @_summary
    def performance(
        self,
        by: Names = None,
        include: Names = None,
        *,
        alpha: float = 0.05,
        common: Common = False,
        where: Where = None,
    ) -> pd.DataFrame:
        """Return each parameter's bias, errors, coverage and power, with <name>_mcse and <name>_n.

        `alpha` is the level for `power`. Coverage is that of the stored intervals.
        """
        from simstudy.summary import estimates

        return estimates.performance(self._select(include, common, where), alpha, by)

    @_summary
    def test_statistics(
        self,
        by: Names = None,
        include: Names = None,
        *,
        common: Common = False,
        where: Where = None,
    ) -> pd.DataFrame:
        """Return each statistic's mean, variance and quantiles, and those of its reference."""
        from simstudy.summary import distributions

        return distributions.test_statistics(self._select(include, common, where), by)

    @_summary
    def fit_indices(
        self,
        cutoffs: Mapping[str, float | str] | None = None,
        by: Names = None,
        include: Names = None,
        *,
        common: Common = False,
        where: Where = None,
    ) -> pd.DataFrame:
        """Return each index's mean and median, and how often it meets a cut-off like "<= 0.06"."""
        from simstudy.summary import distributions

        return distributions.fit_indices(self._select(include, common, where), cutoffs or {}, by)

    @_summary
    def model_selection(
        self,
        criterion: Names = ("aic", "bic"),
        by: Names = None,
        include: Names = None,
        *,
        common: bool = True,
        where: Where = None,
    ) -> pd.DataFrame:
        """Return how often each model has the lowest AIC or BIC. Tied models share the win.

        `where={"model": [...]}` names the candidates. With `common=False`, a model that failed
        loses to those that did not.
        """
        from simstudy.api.likelihoods import check_same_data, refits_within_bounds
        from simstudy.settings import listed
        from simstudy.summary import paired

        selection = self._select(include, common, where)
        check_same_data(selection, self._live)
        refits = refits_within_bounds(selection, self._live)
        return paired.model_selection(selection, listed(criterion), common is True, refits, by)

    @_summary
    def differences(
        self,
        reference: str,
        of: str = "estimates",
        by: Names = None,
        include: Names = None,
        *,
        alpha: float = 0.05,
        common: Common = False,
        where: Where = None,
    ) -> pd.DataFrame:
        """Return each model's "estimates" or "tests" against the reference's, on the same data."""
        from simstudy.summary import paired

        return paired.differences(self._select(include, common, where), reference, of, alpha, by)

    @_summary
    def eta_squared(
        self,
        measure: str,
        by: Names = None,
        include: Names = None,
        *,
        alpha: float = 0.05,
        common: Common = False,
        where: Where = None,
    ) -> pd.DataFrame:
        """Return the share of a measure's variation over the cells that each factor explains.

        `measure` is "converged", "admissible", "rate" or a column of `performance`. Each model,
        and each level of `by`, has an analysis of its own.
        """
        from simstudy.summary import effects

        return effects.eta_squared(self._select(include, common, where), measure, alpha, by)

    def summary(
        self,
        table: str | None = None,
        format: str | None = None,
        alpha: float = 0.05,
        by: Names = None,
        include: Names = None,
        width: int | None = None,
        *,
        wide: Names = None,
        measures: Names = None,
        rounded: bool = False,
        **options: Any,
    ) -> str:
        """Return one table in a format; by default the rates and the commonest errors, as text.

        `options` are those of the table's own method, such as `where` or `reference`, and those
        of `simstudy.table`, such as `percent` or `to`.
        """
        from simstudy.api.summarising import summary_text

        options |= {"alpha": None if alpha == 0.05 else alpha, "by": by, "include": include}
        options |= {"format": format, "wide": wide, "rounded": rounded or None}
        given = {name: value for name, value in options.items() if value is not None}
        return summary_text(self, self._opened.study, table, measures, width, given)

    @property
    def plot(self) -> Plots:
        """Figures of these results, such as `results.plot.rejection_rates()`."""
        from simstudy.report.plots import Plots  # matplotlib is slow to import

        return Plots(self._snapshot)

    @_rereading
    def report(
        self, to: str | os.PathLike[str] | None = None, alpha: float = 0.05, include: Names = None
    ) -> Path:
        """Write one self-contained HTML file, by default report.html in the results folder."""
        from simstudy.api.replay import described
        from simstudy.report.page import check_replaceable, write_report

        path = self.folder / "report.html" if to is None else Path(to)
        if to is None:
            check_replaceable(path)
        shown = described(self._opened.study, self._live)
        write_report(
            self._select(include), path, alpha, self.progress.headline(), self.complete, shown
        )
        return path

    def _replay(self, cell: Mapping[str, Any]) -> Replay:
        from simstudy.api.replay import Replay  # which imports numba, as no summary should

        return Replay(self._opened.study, cell, self._live)

    def data(self, replication: int, **cell: Any) -> pd.DataFrame:
        """Draw one replication's data again. Name its cell by `population` and factor levels."""
        return self._replay(cell).data(replication)

    def syntax(self, **cell: Any) -> dict[str, str]:
        """Return each model of a cell in its engine's syntax, with presets written out."""
        return self._replay(cell).syntax()

    def export(
        self,
        to: str | os.PathLike[str],
        replication: int,
        cell: Mapping[str, Any] | None = None,
        model: str | None = None,
    ) -> list[Path]:
        """Write one replication's data as CSV, and an R script for one model or for each."""
        return self._replay(cell or {}).export(Path(to), replication, model)

    def __repr__(self) -> str:
        return f"<Results in {self.folder}. {self.progress.headline()}>"

    def _repr_html_(self) -> str:
        from simstudy.report.markup import results_html

        return results_html(self._select(), f"Results in {self.folder}", self.progress.headline())


def load(folder: str | os.PathLike[str]) -> Results:
    """Open a results folder, also while a run is writing to it."""
    results = Results(Snapshot(Path(folder).absolute()))
    if not results.complete:
        warnings.warn(results.progress.headline(), IncompleteWarning, stacklevel=2)
    return results
