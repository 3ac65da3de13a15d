"""Tiny calls of the kernels that a study meets last, so that idle cores can compile them ahead."""

import numpy as np

from simstudy.engines.sem.model.structure import structure_of
from simstudy.engines.sem.objectives.normal_scores import score_fits
from simstudy.engines.sem.observed.score_terms import no_terms
from simstudy.numerics.linalg.sandwiches import relative_trace, sandwich
from simstudy.numerics.optimise.newton import rehearse_minimising


def _score_no_fit() -> None:
    structure = structure_of("y ~~ y")
    (levels,), none = structure.implied(np.ones((1, structure.size))), np.empty(0, np.int64)
    terms, room = no_terms(1), np.empty((0, 1, 1))
    score_fits(
        structure.models[0], levels, np.empty((0, 1)), (0, 1), terms, terms, none, none, room, room
    )


def _sandwich_one_number() -> None:
    sandwich(np.ones((1, 1, 1)), np.ones((1, 1, 1)))


def _trace_one_number() -> None:
    relative_trace(np.ones((1, 1, 1)), np.ones((1, 1, 1)))


# Together they take about as long as what a study compiles itself meanwhile.
REHEARSALS = {
    "advance": rehearse_minimising,
    "score_fits": _score_no_fit,
    "_fill_sandwiches": _sandwich_one_number,
    "_fill_traces": _trace_one_number,
}
