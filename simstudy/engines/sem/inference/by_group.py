"""The delta method for values that each belong to one group, in time that follows the groups."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.structure import Structure
from simstudy.numerics.linalg.blocks import Blocks, Covariances, among
from simstudy.numerics.statistics import errors_of, slopes_of


@lru_cache(maxsize=256)
def _blocks(structure: Structure) -> Blocks | None:
    places: dict[str, set[int]] = {label: set() for label in structure.labels}
    for i in structure.free_rows.tolist():
        places[structure.table.rows[i].group].add(int(structure.numbers[i]))
    by_group = [np.array(sorted(own), np.int64) for own in places.values()]
    return Blocks.of(by_group, structure.free, least=0)


class Linearised:
    """A `function` (R, k) of theta, whose columns belong to these `groups`, and its slopes.

    The function goes by row, and is given the R fits over and over. No value depends on another
    group's own parameters, so one step moves a parameter of each.
    """

    @np.errstate(all="ignore")
    def __init__(
        self,
        structure: Structure,
        function: Callable[[Floats], Floats],
        groups: Sequence[int],
        theta: Floats,
        unit: Floats,
    ) -> None:
        self.values = function(theta)
        # For each group: its columns, the parameters that they use, and their slopes by those.
        self._parts: list[tuple[Ints, Any, Floats]] = []
        if (blocks := _blocks(structure)) is None:
            used = list(range(structure.free))
            slopes = slopes_of(function, theta, unit, used, by_row=True)
            self._parts.append((np.arange(slopes.shape[1]), used, slopes))
            return
        places = np.hstack([blocks.own, np.tile(blocks.shared, (len(blocks.own), 1))])
        unit = np.nan_to_num(unit, nan=1.0)  # a parameter that is NaN must spoil no other
        step_of = np.empty(structure.free, np.int64)
        step_of[places[places >= 0]] = np.nonzero(places >= 0)[1]

        def after(steps: Floats) -> Floats:
            moved = theta.copy()
            moved[:, : structure.free] += unit * steps[:, step_of]
            return function(moved)

        still = np.zeros((len(theta), places.shape[1]))
        slopes = slopes_of(after, still, still + 1, list(range(places.shape[1])))
        owners = np.array(groups)
        for g, own in enumerate(places):
            columns, steps = np.flatnonzero(owners == g), np.flatnonzero(own >= 0)
            by_parameter = slopes[:, columns[:, None], steps] / unit[:, None, own[steps]]
            self._parts.append((columns, own[steps], np.ascontiguousarray(by_parameter)))

    @np.errstate(all="ignore")
    def errors(self, covariance: Covariances) -> Floats:
        errors = np.empty(self.values.shape)
        for columns, used, slopes in self._parts:
            errors[:, columns] = errors_of(slopes, np.ascontiguousarray(among(covariance, used)))
        return errors
