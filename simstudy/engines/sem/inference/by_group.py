"""The delta method for values that each belong to one group, in time that follows the groups."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.model.structure import Structure
from simstudy.numerics.linalg.blocks import Blocks, Covariances, among
from simstudy.numerics.statistics import delta_method, errors_of, slopes_of


@lru_cache(maxsize=256)
def _blocks(structure: Structure) -> Blocks | None:
    places: dict[str, set[int]] = {label: set() for label in structure.labels}
    for i in structure.free_rows.tolist():
        places[structure.table.rows[i].group].add(int(structure.numbers[i]))
    by_group = [np.array(sorted(own), np.int64) for own in places.values()]
    return Blocks.of(by_group, structure.free, least=0)


def with_errors_by_group(
    structure: Structure,
    function: Callable[[Floats], Floats],
    groups: Sequence[int],
    theta: Floats,
    covariance: Covariances,
    unit: Floats,
) -> tuple[Floats, Floats]:
    """Return `function` (R, k), whose columns belong to these `groups`, and its standard errors.

    No value depends on another group's own parameters, so one step moves a parameter of each.
    """
    if (blocks := _blocks(structure)) is None:
        return delta_method(function, theta, covariance, unit, list(range(structure.free)))
    places = np.hstack([blocks.own, np.tile(blocks.shared, (len(blocks.own), 1))])
    unit = np.nan_to_num(unit, nan=1.0)  # a parameter that is NaN must spoil no other
    step_of = np.empty(structure.free, np.int64)
    step_of[places[places >= 0]] = np.nonzero(places >= 0)[1]

    def after(steps: Floats) -> Floats:
        moved = theta.copy()
        moved[:, : structure.free] += unit * steps[:, step_of]
        return function(moved)

    still = np.zeros((len(theta), places.shape[1]))
    with np.errstate(all="ignore"):
        slopes = slopes_of(after, still, still + 1, list(range(places.shape[1])))
        errors = np.empty(slopes.shape[:2])
        owners = np.array(groups)
        for g, own in enumerate(places):
            columns, steps = np.flatnonzero(owners == g), np.flatnonzero(own >= 0)
            used = own[steps]
            by_parameter = slopes[:, columns[:, None], steps] / unit[:, None, used]
            block = among(covariance, used)
            errors[:, columns] = errors_of(*map(np.ascontiguousarray, (by_parameter, block)))
        return function(theta), errors
