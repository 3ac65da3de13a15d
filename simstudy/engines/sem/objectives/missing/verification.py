"""Show that a saturated fit with few holes or none is a maximum, and take its trace.

Derivation: docs/methods/sem.md, "Few holes".
"""

from functools import cache

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.objectives.missing.curvature import (
    Packing,
    packing_of,
    solve,
)
from simstudy.engines.sem.objectives.missing.expansion import (
    Expansion,
    class_gradients,
    expansion_at,
    rows_of,
)
from simstudy.engines.sem.objectives.missing.imputation import Imputed, imputed
from simstudy.engines.sem.objectives.missing.unit_gradients import unit_gradients, units_of
from simstudy.engines.sem.observed.classes import Clusters
from simstudy.engines.sem.observed.sample import Sample
from simstudy.numerics.compiled import compact_kernel, helper
from simstudy.numerics.linalg.dense import cholesky, inverse_transpose
from simstudy.numerics.simd import padded
from simstudy.numerics.simd.lanes import WIDTH

MARGIN = 0.1  # the share of P that a Hessian must exceed
OF_PROBES = 1e-10  # the tolerances
OF_TRACE = 3e-9
OF_KNOWN = 1e-17


@cache
def _probes(count: int) -> Floats:
    return np.random.default_rng(0).standard_normal((count, WIDTH))


def verified_traces(
    sample: Sample, sets: Ints, moments: Moments, robust: bool, known: Ints
) -> tuple[Bools, Floats]:
    """Say which saturated fits without a gradient are shown to be maxima, and return their traces.

    Those are NaN unless `robust`. The packed moments at `known` count as fixed in them.
    """
    packing = packing_of(sample.layout)
    at, units = imputed(sample, sets, moments), units_of(sample, robust)
    given = np.searchsorted(packing.moment, known), _probes(len(packing.moment))
    shown, traces = _verify(at, sample.free_classes[sets], packing, *units, *given)
    return shown, traces * sample.sandwich_factor[sets]


@compact_kernel
def _verify(
    at: Imputed,
    free_classes: Bools,
    packing: Packing,
    clusters: Clusters,
    top: Clusters,
    known: Ints,
    probes: Floats,
) -> tuple[Bools, Floats]:
    """Conjugate gradients end on arbitrary `probes` only if H - MARGIN P is definite."""
    shown, traces = np.zeros(len(free_classes), np.bool_), np.full(len(free_classes), np.nan)
    sides = padded.zeros(len(probes), WIDTH)
    for f in range(len(free_classes)):
        about = expansion_at(at, f, packing, np.bool_(True))
        curvature = about.curvature
        if not about.regular:
            continue
        rows = np.empty((0, 0, 0))
        if not free_classes[f]:  # or else each class's own gradient vanishes
            rows = rows_of(class_gradients(at, f, curvature), curvature.size, curvature.precisions)
        for c in range(len(probes)):
            padded.assign(sides[c], np.sqrt(curvature.complete.diagonal[c]), probes[c])
        shown[f] = solve(curvature, rows, 1 - MARGIN, sides, OF_PROBES) > 0
        if shown[f] and len(clusters.size):
            gradients = unit_gradients(at, f, about, clusters, top)
            fixed = _of_known(at, f, about, rows, known, gradients) if len(known) else 0.0
            traces[f] = (solve(curvature, rows, 1.0, gradients, OF_TRACE) - fixed) / 2
            shown[f] = not np.isnan(traces[f])
    return shown, traces


@helper
def _of_known(
    at: Imputed, f: int, about: Expansion, rows: Floats, known: Ints, gradients: Floats
) -> float:
    """Return the part of the sum of g'H^-1 g that moves the `known` moments."""
    curvature, p = about.curvature, len(about.spectrum)
    packing = curvature.packing
    axes = np.zeros((p, p))  # the inverse of T', which is (W + B) T / (w + d)
    for a in range(p):
        for i in range(p):
            for b in range(p):
                axes[a, i] += (at.within[f, a, b] + at.between[f, a, b]) * about.basis[i, b]
            axes[a, i] /= (i < at.varying) + about.spectrum[i]
    slopes = padded.zeros(len(packing.cell), padded.padded(len(known)))
    for x, own in enumerate(known):
        one, two = axes[packing.one[own]], axes[packing.two[own]]
        mean = packing.level[own] < 0
        unit = np.sqrt(padded.dot(one, one) * (1.0 if mean else padded.dot(two, two)))
        for c, level in enumerate(packing.level):
            i, k = packing.one[c], packing.two[c]
            if level == packing.level[own]:
                slope = one[i] if mean else one[i] * two[k] + one[k] * two[i] * (i != k)
                slopes[c, x] = slope / unit
    steps = slopes.copy()
    if np.isnan(solve(curvature, rows, 1.0, steps, OF_KNOWN)):
        return np.nan
    root = padded.zeros(len(known), slopes.shape[1])
    moves = padded.zeros(len(known), gradients.shape[1])
    white = padded.zeros(len(known), gradients.shape[1])
    padded.add_matrix_product(root, 1.0, steps.T, slopes)
    padded.add_matrix_product(moves, 1.0, steps.T, gradients)
    if not cholesky(root) > 0:
        return np.nan
    padded.add_matrix_product(white, 1.0, inverse_transpose(root).T, moves)
    return padded.dot(white, white)
