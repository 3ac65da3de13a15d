"""The factors' loadings, and the other parameters of the items of level 1."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from simstudy.core import Floats
from simstudy.engines.dsem.model.process import Process
from simstudy.models.lavaan.syntax.parameters import Parameter


def scaled_loadings(rows: Iterable[Parameter]) -> list[Parameter]:
    """Return the loadings, where each factor's first is 1 unless it is stated or freed."""
    loadings = [row for row in rows if row.op == "=~"]
    firsts = {(row.level, row.lhs): row for row in reversed(loadings)}.values()
    loadings = [
        row._replace(value=1.0) if row in firsts and row.value is None and not row.freed else row
        for row in loadings
    ]
    fixed = {row.label: row.value for row in loadings if row.label and row.value is not None}
    for row in loadings:
        if row.label in fixed and row.value not in (None, fixed[row.label]):
            raise row.fault(f"the label '{row.label}' has two values. Give it one.")
    return [row._replace(value=fixed.get(row.label or "", row.value)) for row in loadings]


def markers_of(loadings: Sequence[Parameter]) -> dict[tuple[int, str], Parameter]:
    """Return the loading that gives each factor its unit and its sign, by level and factor."""
    markers = {(row.level, row.lhs): row for row in reversed(loadings) if row.value}
    for row in loadings:
        if (row.level, row.lhs) not in markers:
            raise row.fault(
                f"the factor '{row.lhs}' needs a fixed loading, which keeps its unit and sign the "
                f"same in all draws. Write '{row.lhs} =~ 1*{row.rhs}'."
            )
    return markers


class Measurement:
    """The parameters that are drawn from the items' answers, as one vector.

    It holds the free coefficients, the error variances and then the fixed coefficients.
    """

    def __init__(
        self, process: Process, loadings: Sequence[Parameter], means: Sequence[Parameter]
    ) -> None:
        """`means` are the paths to the items that have no residual at level 2, and intercepts."""
        stated = {row.key: row for row in process.syntax.parameters}
        errors = (Parameter(y, "~~", y, 1) for y in process.items)
        self.errors = [stated.get(row.key, row) for row in errors]
        self.exact = {row.ends[0] for row in means}
        self.rows = [*(row for row in loadings if row.level == 1), *means]
        own = [Parameter(y, "~", y, 2, value=1.0) for y in process.items if y not in self.exact]
        self.terms = self.rows + own
        labels = Counter(row.label for row in loadings if row.label and row.value is None)
        self.tied = [r for r in loadings if labels[r.label or ""] > 1 and r not in self.terms]

        first: dict[object, Parameter] = {}
        free = [row for row in self.terms + self.tied if row.value is None]
        leaders = {row.key: first.setdefault(row.label or row.key, row) for row in free}
        self.free = list(first.values())
        self.fixed = [row for row in self.terms if row.value is not None]
        self.numbers = {r.key: n for n, r in enumerate(self.free + self.errors + self.fixed)}
        self.size = len(self.numbers)
        self.numbers |= {key: self.numbers[leader.key] for key, leader in leaders.items()}
        self._check(process)

    def values(self, start: Callable[[Parameter], float], errors: Floats) -> Floats:
        """Return the vector, with these start values for what is free."""
        stated = [row.value or value for row, value in zip(self.errors, errors, strict=True)]
        return np.array([*map(start, self.free), *stated, *(row.value for row in self.fixed)])

    def _check(self, process: Process) -> None:
        carried = {row.rhs for row in process.coefficients if row.lag and row.value != 0}
        for row in self.errors:
            if row.value == 0:
                raise row.fault(
                    f"an item needs an error variance. Free {row.name}, or make '{row.lhs}' a "
                    "series in the place of its factor."
                )
        for factor in process.factors:
            only, *others = (row for row in process.loadings if row.lhs == factor)
            error = self.errors[process.items.index(only.rhs)]
            if not (others or error.value or factor in carried):
                raise only.fault(
                    f"one item cannot tell '{factor}' from its error without a lag. Add "
                    f"'{factor} ~ lag({factor})', or fix the error variance."
                )
