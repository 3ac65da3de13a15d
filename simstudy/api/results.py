"""The results of a study, read from its folder."""

import os
import shutil
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from simstudy.api.progress import Progress
from simstudy.api.replay import Replay
from simstudy.core import InputError, suggest
from simstudy.design.study import Study
from simstudy.store.snapshot import Snapshot
from simstudy.summary import formats, frames, rates, terminal
from simstudy.summary.rates import By, Include

TABLES = ("convergence", "rejection", "messages")
FORMATS = ("text", "csv")


class IncompleteWarning(UserWarning):
    """A folder lacks replications that its design asks for."""


class Results:
    """What a results folder held when it was opened. Tables are read on first use."""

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
        return frames.cell_frame(self._opened.study).reset_index()

    @cached_property
    def fits(self) -> pd.DataFrame:
        return frames.table_frame(self._snapshot, "fits")

    @cached_property
    def tests(self) -> pd.DataFrame:
        return frames.table_frame(self._snapshot, "tests")

    @cached_property
    def estimates(self) -> pd.DataFrame:
        return frames.table_frame(self._snapshot, "estimates")

    @cached_property
    def indices(self) -> pd.DataFrame:
        return frames.table_frame(self._snapshot, "indices")

    def convergence(self, by: By = None) -> pd.DataFrame:
        """Return the shares of converged and of admissible fits, and the count of each status."""
        return rates.convergence(self._snapshot, by)

    def rejection_rates(
        self, alpha: float = 0.05, by: By = None, include: Include = None
    ) -> pd.DataFrame:
        """Return how often each test has p < alpha, among the `n` included fits with a p-value."""
        return rates.rejection_rates(self._snapshot, alpha, by, include)

    def messages(self, by: By = None) -> pd.DataFrame:
        """Return each distinct status, message and warning with its count."""
        return rates.messages(self._snapshot, by)

    def summary(
        self,
        table: str | None = None,
        format: str = "text",
        alpha: float = 0.05,
        by: By = None,
        include: Include = None,
        width: int | None = None,
    ) -> str:
        """Return one table in a format; by default the rates and the commonest errors, as text."""
        for kind, value, known in (
            ("table", table or TABLES[0], TABLES),
            ("format", format, FORMATS),
        ):
            if value not in known:
                raise InputError(f"the {kind} '{value}' is not available. {suggest(value, known)}")
        if include is not None and table in ("convergence", "messages"):
            raise InputError(f"the {table} table counts every status. Remove include.")
        if format == "csv":
            if table is None:
                raise InputError(
                    f"a CSV file holds one table. Choose it with --table: {', '.join(TABLES)}."
                )
            chosen = (
                self.rejection_rates(alpha, by, include)
                if table == "rejection"
                else getattr(self, table)(by)
            )
            return formats.csv_text(chosen)

        width, models = (
            width or shutil.get_terminal_size((100, 0)).columns,
            self._opened.study.names,
        )
        parts = [] if self.complete else [self.progress.headline()]
        if table in (None, "convergence"):
            parts.append(terminal.convergence_text(self.convergence(by), models, width))
        if table in (None, "rejection"):
            parts.append(
                terminal.rejection_text(
                    self.rejection_rates(alpha, by, include), models, alpha, width
                )
            )
        if table is None:
            parts.append(terminal.problems_text(self.messages(by=[]), width))
        elif table == "messages":
            parts.append(self.messages(by or []).to_string(index=False))
        return "\n\n\n".join(filter(None, parts)) + "\n"

    def data(self, replication: int, **cell: Any) -> pd.DataFrame:
        """Draw one replication's data again. Name its cell by `population` and factor levels."""
        return Replay(self._opened.study, cell, self._live).data(replication)

    def syntax(self, **cell: Any) -> dict[str, str]:
        """Return each model of a cell in its engine's syntax, with presets written out."""
        return Replay(self._opened.study, cell, self._live).syntax()

    def export(
        self,
        to: str | os.PathLike[str],
        replication: int,
        cell: Mapping[str, Any] | None = None,
        model: str | None = None,
    ) -> list[Path]:
        """Write one replication's data as CSV, and an R script for one model or for each."""
        return Replay(self._opened.study, cell or {}, self._live).export(
            Path(to), replication, model
        )

    def __repr__(self) -> str:
        return f"<Results in {self.folder}. {self.progress.headline()}>"


def load(folder: str | os.PathLike[str]) -> Results:
    """Open a results folder, also while a run is writing to it."""
    results = Results(Snapshot(Path(folder).absolute()))
    if not results.complete:
        warnings.warn(results.progress.headline(), IncompleteWarning, stacklevel=2)
    return results
