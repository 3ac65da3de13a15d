"""Each fit's status, and the message that names its cause."""

import numpy as np

from simstudy.core import Bools, Ints, Status, Texts
from simstudy.engines.sem import ram
from simstudy.engines.sem.structure import Structure
from simstudy.numerics.newton import End, Minimum

FAILURES = {
    End.flat: "The information matrix is singular: {name} can change without changing the fit. "
    "Fix or tie a parameter, or use data that tell them apart.",
    End.ridge: "The likelihood has no maximum this way: it keeps rising as {name} runs to "
    "infinity. The data hardly identify the model.",
    End.unbounded: "The likelihood has no maximum: it rises without limit as W + n B turns "
    'singular for the largest clusters. Use variances = "bounded".',
    End.limit: "Stopped at the limit of {limit} iteration(s). Raise max_iterations.",
    End.stalled: "No step raises the likelihood, but this is not a verified maximum. "
    "Try other start() values.",
    End.infeasible: "The start values imply a covariance matrix that is not positive definite. "
    "Check the fixed values and start().",
}


def classify(structure: Structure, found: Minimum, bounded: bool, limit: int) -> tuple[Ints, Texts]:
    converged = found.end == End.minimum
    status, message = np.full(len(converged), Status.ok), Texts.none(len(converged))
    rows = [i for i, row in enumerate(structure.table.rows) if row.is_variance]
    names = np.array([structure.table.rows[i].name for i in rows])
    variances = structure.values(found.theta)[:, rows]

    def name_them(marked: Bools, outcome: Status, text: str) -> Texts:
        where = np.flatnonzero(converged & marked.any(axis=1))
        packed = np.ascontiguousarray(np.packbits(marked[where], axis=1))
        keys = packed.view(f"V{packed.shape[1]}").ravel()
        _, first, kind = np.unique(keys, return_index=True, return_inverse=True)
        codes = message.codes.copy()
        status[where], codes[where] = outcome, len(message.labels) + kind
        texts = (text.format(", ".join(names[marked[i]].tolist())) for i in where[first])
        return Texts(codes, (*message.labels, *texts))

    if bounded:
        held = (variances == 0) & (structure.numbers[rows] >= 0)
        message = name_them(held, Status.boundary, "Variance on its bound of zero: {}.")
    for level, matrices in zip(("within", "between"), structure.levels, strict=True):
        improper = converged & ~ram.implied_moments(matrices, found.theta)[2]
        status[improper] = Status.inadmissible
        message = message.put(
            improper,
            f"At the {level} level, the covariance matrix of the factors and residuals is not "
            "positive semidefinite.",
        )
    message = name_them(variances < 0, Status.inadmissible, "Negative variance: {}.")

    status[~converged] = Status.not_converged
    status[found.end == End.flat] = Status.not_identified
    culprit = np.where((found.end == End.flat) | (found.end == End.ridge), found.culprit, 0)
    for end, k in set(
        zip(found.end[~converged].tolist(), culprit[~converged].tolist(), strict=True)
    ):
        text = FAILURES[End(end)].format(name=structure.rows_of[k].name, limit=limit)
        message = message.put((found.end == end) & (culprit == k), text)
    return status, message
