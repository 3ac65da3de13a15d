"""The scale of a model's factors: in the units of given values, and as sizes to judge values by."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.table import Table

Variable = tuple[str, int, str]  # its group, level and name
Choice = Callable[[Floats], Floats]  # picks one of the candidates along the last axis


def rescaled(row: Parameter, value: Any, unit: Callable[[str], Any]) -> Any:
    """Return a row's value when each of its variables is measured in its `unit`."""
    first, second = row.ends
    if not second:
        return value / unit(first)
    return value / unit(first) * (1 / unit(second) if row.op == "~~" else unit(second))


def middle(candidates: Floats) -> Floats:
    return np.sort(candidates, axis=-1)[..., (candidates.shape[-1] - 1) // 2]


def majority(candidates: Floats) -> Floats:
    """Return the value that over half agree on, or NaN."""
    choice = middle(candidates)
    agreeing = np.isclose(candidates, choice[..., None], rtol=1e-9, atol=0).sum(axis=-1)
    return np.where(2 * agreeing > candidates.shape[-1], choice, np.nan)


class Anchor(NamedTuple):
    """What gives a factor its scale: `rows`, of the kind `rule`, at their places in the table."""

    rule: str
    rows: list[int]


class Scaling:
    """How a model sets the scale of its factors, whose rows have the places `numbers` in theta.

    A marker decides first, then loadings tied to a factor that has its scale, then a variance,
    then an equality, as in effect coding.
    """

    def __init__(self, table: Table, numbers: Ints) -> None:
        self.table, self.numbers = table, numbers.tolist()
        self.loadings: dict[Variable, list[int]] = {}
        self.variances: dict[Variable, int] = {}
        for i, row in enumerate(table.rows):
            if row.op == "=~":
                self.loadings.setdefault((row.group, row.level, row.lhs), []).append(i)
            elif row.is_variance and (row.value or 0) > 0:
                self.variances[row.group, row.level, row.lhs] = i
        self.first_use: dict[int, int] = {}  # by place in theta, the loading that is scaled first
        self.anchors: dict[Variable, Anchor] = {}  # in the order in which they apply
        rules = 1
        while rules <= 4 and len(self.anchors) < len(self.loadings):
            rules = 1 if self._anchor_more(rules) else rules + 1

    def _anchor_more(self, rules: int) -> bool:
        """Anchor the factors to which one of the first `rules` applies; say whether any was."""
        before = len(self.anchors)
        for factor, own in self.loadings.items():
            indicators = ((*factor[:2], self.table.rows[i].rhs) for i in own)
            if factor in self.anchors or any(
                name in self.loadings and name not in self.anchors for name in indicators
            ):
                continue
            if anchor := next((a for a in islice(self._offers(factor), rules) if a.rows), None):
                self.anchors[factor] = anchor
                for i in own:
                    if self.numbers[i] >= 0:
                        self.first_use.setdefault(self.numbers[i], i)
        return len(self.anchors) > before

    def _offers(self, factor: Variable) -> Iterator[Anchor]:
        rows, own = self.table.rows, self.loadings[factor]
        yield Anchor("marker", [i for i in own if rows[i].value])
        yield Anchor("tie", [i for i in own if self.numbers[i] in self.first_use])
        yield Anchor("variance", [self.variances[factor]] if factor in self.variances else [])
        labelled = [i for i in own if rows[i].label]
        yield Anchor("equality", labelled if self._sums(dict.fromkeys(labelled, 1.0)) else [])

    def _sums(self, loadings: Mapping[int, Any]) -> list[tuple[Any, Any]]:
        """Return, for each equality among these loadings, what it sets their sum to and the sum."""
        known = {str(self.table.rows[i].label): value for i, value in loadings.items()}
        zero, sums = dict.fromkeys(known, 0.0), []
        for lhs, op, rhs, _ in self.table.constraints:
            if op == "==" and known.keys() >= {*lhs.names, *rhs.names}:
                wanted = lhs(zero) - rhs(zero)
                sums += [(wanted, wanted - (lhs(known) - rhs(known)))] if wanted else []
        return sums

    def units(
        self, values: Floats, observed: Mapping[str, float], choose: Choice
    ) -> dict[Variable, Floats]:
        """Return each factor's unit in the model (R,), in the units of `values` (R, rows).

        `observed` has the units of the observed variables. A unit that nothing sets is NaN.
        """
        rows, slopes = self.table.rows, values.copy()
        units = dict.fromkeys(self.loadings, np.full(len(values), np.nan))
        with np.errstate(all="ignore"):
            for factor, (rule, own) in self.anchors.items():
                for i in self.loadings[factor]:
                    name = rows[i].rhs
                    slopes[:, i] /= units.get((*factor[:2], name), observed.get(name, np.nan))
                if rule == "marker":
                    candidates = np.array([rows[i].value for i in own]) / slopes[:, own]
                elif rule == "tie":
                    scaled = [self.first_use[self.numbers[i]] for i in own]
                    candidates = slopes[:, scaled] / slopes[:, own]
                elif rule == "variance":
                    candidates = np.sqrt(values[:, own] / (rows[own[0]].value or np.nan))
                else:
                    sums = self._sums({i: slopes[:, i] for i in own})
                    candidates = np.stack([wanted / total for wanted, total in sums], axis=-1)
                unit = choose(candidates)
                units[factor] = np.where(np.isfinite(unit) & (unit != 0), unit, np.nan)
                slopes[:, self.loadings[factor]] *= units[factor][:, None]
        return units


def row_units(table: Table, values: Floats, sds: Mapping[str, Any]) -> Floats:
    """Return the size that each row would have as a standardised value of 1.

    `sds` are those of the observed variables. A factor is as large as its fixed variance says, or
    else as its strongest indicator allows. With `values` (P, rows), each SD is an array (P,).
    """
    known = {(r.group, r.level, n): sds[n] for r in table.rows for n in (r.lhs, r.rhs) if n in sds}
    for row in table.rows:
        if row.is_variance and row.value and row.lhs not in sds:
            known[row.group, row.level, row.lhs] = math.sqrt(abs(row.value))
    loadings = [
        ((row.group, row.level, row.lhs), (row.group, row.level, row.rhs), size)
        for row, size in zip(table.rows, np.abs(values.T), strict=True)
        if row.op == "=~" and (row.group, row.level, row.lhs) not in known
    ]
    sizes: dict[Variable, Any] = {factor: np.inf for factor, _, _ in loadings}  # until found
    while True:
        found, before = dict.fromkeys(sizes, np.inf), known | sizes
        with np.errstate(divide="ignore"):
            for factor, indicator, size in loadings:
                found[factor] = np.fmin(found[factor], before.get(indicator, np.inf) / size)
        if not any(np.any((own == np.inf) & (found[name] < own)) for name, own in sizes.items()):
            break
        sizes = {name: np.where(own < np.inf, own, found[name]) for name, own in sizes.items()}
    known |= {factor: np.where(size < np.inf, size, 1.0) for factor, size in sizes.items()}
    units = np.empty(values.shape)
    for i, row in enumerate(table.rows):
        level, op, a, b = row.key
        first = known.get((row.group, level, a), 1.0)
        second = known.get((row.group, level, row.rhs if row.lag else b), 1.0)
        units[..., i] = first / second if op == "~" else first * second
    return units
