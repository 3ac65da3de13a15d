"""What a method of estimation says about its fits as wholes."""

from collections.abc import Sequence
from typing import NamedTuple

from simstudy.core import Floats, Test, Texts
from simstudy.engines.sem.model.moments import Moments


class Assessment(NamedTuple):
    """A method leaves empty what it lacks, such as a likelihood or a saturated model."""

    measures: dict[str, Floats]
    warnings: Texts
    tests: dict[str, Test]
    indices: dict[str, Floats]
    details: dict[str, Floats]  # shown for a single fit only
    level_tests: dict[str, Test]  # of parts of the model, with degrees of freedom of their own
    saturated: Sequence[Moments] = ()  # of each group, for the items' ICCs
    sizes: Sequence[Floats] = ()  # each group's harmonic mean sizes, for reliability


class ByParameter(NamedTuple):
    """A diagnostic of each of some parameters or moments."""

    names: list[str]
    columns: dict[str, Floats]  # each (R, names)

    def indices(self, **shown: str) -> dict[str, Floats]:
        """Return all columns, or those `shown` under other names, as indices like mi(y1~~y2)."""
        columns = {kind: self.columns[own] for kind, own in shown.items()} or self.columns
        return {
            f"{kind}({name})": column
            for kind, values in columns.items()
            for name, column in zip(self.names, values.T, strict=True)
        }
