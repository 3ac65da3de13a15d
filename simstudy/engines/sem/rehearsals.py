"""Tiny calls of the kernels that a study meets last, so that idle cores can compile them ahead."""

from collections.abc import Callable
from functools import partial
from typing import Any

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


# Together they take about as long as what a study compiles itself meanwhile.
REHEARSALS: dict[str, Callable[[], Any]] = {
    "advance": rehearse_minimising,
    "score_fits": _score_no_fit,
    "_fill_sandwiches": partial(sandwich, *np.ones((2, 1, 1, 1))),
    "_fill_traces": partial(relative_trace, *np.ones((2, 1, 1, 1))),
}
