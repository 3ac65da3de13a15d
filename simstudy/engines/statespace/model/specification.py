"""A model before its subjects are known."""

from functools import lru_cache
from typing import NamedTuple

from simstudy.core import InputError
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.model.subjects import subject_table, syntax_of, written_for
from simstudy.engines.statespace.settings import Rung
from simstudy.models.lavaan.syntax.table import Table

Names = tuple[str, ...]


class Model(NamedTuple):
    text: str
    std_lv: bool
    rung: Rung | None

    @property
    def written_for(self) -> Names:
        return written_for(syntax_of(self.text))

    @property
    def example_labels(self) -> Names:
        return self.written_for or ("1", "2")

    @property
    def by_subject(self) -> bool:
        """Whether each subject has its own rows in the parameter table."""
        return bool(self.written_for) or self.rung not in (None, "ergodic")

    def structure(self, labels: Names, idle: Names = (), among: Names = ()) -> Structure:
        """Compile it for the subjects `labels`, unless all subjects share its parameters.

        `idle` are further covariates, without effects. `among` are all the subjects that the syntax
        is written for, if they are more.
        """
        return _compiled(self, labels if self.by_subject else (), idle, among)


@lru_cache(maxsize=256)
def _compiled(model: Model, labels: Names, idle: Names, among: Names) -> Structure:
    syntax = syntax_of(model.text)
    table, ties = subject_table(syntax, labels, model.std_lv, model.rung, among or labels)
    structure = Structure(table, ties, tuple(sorted({*Table(syntax.parameters).covariates, *idle})))
    if not structure.npar:
        raise InputError("the model has no free parameter. Free at least one.")
    p, k = len(structure.items), len(structure.covariates)
    moments = len(structure.labels) * (p * (p + 3) // 2 + p * k)
    if structure.npar > moments and not any(row.lag for row in structure.table.rows):
        raise InputError(
            f"without lags the model has {structure.npar} free parameters for {moments} "
            "moments, so its df is negative. Fix or tie parameters, or add items."
        )
    return structure
