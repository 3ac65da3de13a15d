"""Small matrices that are solved and multiplied eight at a time, against numpy."""

import numpy as np
import pytest

from simstudy.numerics.compiled import compact_kernel
from simstudy.numerics.linalg.sandwiches import relative_trace, sandwich
from simstudy.numerics.optimise.systems import Systems, invert_systems, solve_again, solve_systems
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH
from simstudy.numerics.simd.transposing import from_rows, to_rows

SIZES = [1, 2, 7, 8, 9, 47, 48]


def definite(count, q, seed):
    roots = np.random.default_rng(seed).normal(size=(count, 2 * q + 2, q))
    return roots.mT @ roots


@compact_kernel
def there_and_back(source, rows, cells, places, target):
    from_rows(source, rows, source.shape[1], cells)
    to_rows(cells, places, source.shape[1], target, True)


@compact_kernel
def solve_twice(systems, again, arrow):
    solve_systems(systems, arrow)
    first = systems.sides.copy()
    for slot in range(len(again)):
        if systems.definite[slot]:
            invert_systems(systems, arrow)
            solve_again(systems, slot, again[slot], arrow)
    return first


@pytest.mark.parametrize("length", [0, 1, 7, 8, 9, 16, 21])
@pytest.mark.parametrize("places", [[4], [9, 0, 3], [8, 7, 6, 5, 3, 2, 1, 0]])
def test_rows_go_into_lanes_and_are_added_to_no_other_rows(length, places):
    source, before = np.random.default_rng(length).normal(size=(2, 10, length))
    rows, cells, target = (
        np.array([9, 2, 2, 0, 5, 7, 1, 9]),
        lanes.aligned(length + 1),
        before.copy(),
    )
    there_and_back(source, rows, cells, np.array(places), target)
    np.testing.assert_array_equal(cells, np.vstack([source[rows].T, np.zeros(WIDTH)]))
    before[places] += source[rows[: len(places)]]
    np.testing.assert_array_equal(target, before)


@pytest.mark.parametrize("q", SIZES)
def test_systems_are_solved_and_inverted_beside_ones_that_have_no_factor(q):
    systems = Systems.of(q, q, None)
    count = len(systems.slots)
    matrices, sides = definite(count, q, 1), np.random.default_rng(2).normal(size=(2, count, q))
    matrices[1:2, 0, 0], matrices[3:4, -1, -1], matrices[4:5] = np.nan, -1.0, 0.0
    good = ~np.isin(range(count), [1, 3, 4])
    systems.matrices[:], systems.sides[:], again = matrices, sides[0], sides[1].copy()
    first = solve_twice(systems, again, None)
    np.testing.assert_array_equal(systems.definite, good)
    inverses = np.linalg.inv(matrices[good])
    np.testing.assert_allclose(systems.inverses[good], inverses, atol=1e-12)
    for found, side in zip((first, again), sides, strict=True):
        np.testing.assert_allclose(
            found[good], (inverses @ side[good, :, None])[..., 0], atol=1e-12
        )


@pytest.mark.parametrize("q", SIZES)
@pytest.mark.parametrize("count", [0, 1, 8, 11])
def test_sandwiches_and_traces_beside_a_missing_one(q, count):
    information, meat = definite(count, q, 3), definite(count, q, 4)
    bread = np.linalg.inv(information)
    meat[2:3] = np.nan
    np.testing.assert_allclose(sandwich(bread, meat), bread @ meat @ bread, atol=1e-12)
    expected = np.trace(bread @ meat, axis1=1, axis2=2)
    np.testing.assert_allclose(relative_trace(information, meat), expected, rtol=1e-9)


@pytest.mark.parametrize("q", [5, 47])
def test_a_repeated_or_idle_parameter_adds_nothing_to_a_trace(q):
    pair = definite(9, q, 5), definite(9, q, 6)
    wider = np.c_[np.eye(q), np.zeros(q), np.eye(q)[0]]
    found = relative_trace(*(wider.T @ matrix @ wider for matrix in pair))
    np.testing.assert_allclose(found, relative_trace(*pair), rtol=1e-3)
