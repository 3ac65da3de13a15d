"""The saturated and baseline fits, which every model of a data set is measured against."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.data import Sample, diagonal, is_definite
from simstudy.engines.sem.ram import COVARIANCE, MEAN, PATH
from simstudy.engines.sem.scores import score_fits
from simstudy.engines.sem.structure import Structure, structure_of
from simstudy.numerics.newton import End

MEMORY = 1_000_000  # Hessian entries to hold at once


class Saturated(NamedTuple):
    """R saturated fits; NaN where there is no maximum."""

    deviance: Floats
    trace: Floats
    within: Floats
    between: Floats


@lru_cache(maxsize=64)
def _structure(p: int, within: str, between: str) -> Structure:
    """Return a model of p items whose levels are `diagonal`, `full` or a Cholesky `product`."""
    names = [f"y{i:03}" for i in range(p)]

    def block(form: str) -> str:
        if form == "diagonal":
            return "\n".join(f"{y} ~~ {y}" for y in names)
        if form == "full":
            return "\n".join(f"{y} ~~ {' + '.join(names[i:])}" for i, y in enumerate(names))
        return "\n".join(
            f"f{y} =~ NA*{' + '.join(names[i:])}; {y} ~~ 0*{y}; f{y} ~~ 1*f{y}"
            + "".join(f" + 0*f{other}" for other in names[:i])
            for i, y in enumerate(names)
        )

    return structure_of(f"level: 1\n{block(within)}\nlevel: 2\n{block(between)}")


def _theta(model: Structure, mean: Floats, within: Floats, between: Floats) -> Floats:
    """Return parameters with these moments as the free variances, covariances and means."""
    theta = np.empty((len(mean), model.npar))
    for level, matrix in zip(model.levels, (within, between), strict=True):
        free = level.cells[level.cells["parameter"] >= 0]
        cells = free[free["kind"] == COVARIANCE]
        theta[:, cells["parameter"]] = matrix[:, cells["a"], cells["b"]]
        cells = free[free["kind"] == MEAN]
        theta[:, cells["parameter"]] = mean[:, cells["a"]]
    return theta


def _blank(sample: Sample) -> Saturated:
    count, p = sample.mean.shape
    return Saturated(*np.full((2, count), np.nan), *np.full((2, count, p, p), np.nan))


def _record(
    out: Saturated, sample: Sample, sets: Ints, theta: Floats, bread: Floats | None
) -> None:
    """Store saturated fits. Without `bread`, the trace uses the expected information."""
    full = _structure(len(sample.items), "full", "full")
    assert sample.clusters is not None
    bread = np.empty((len(sets), 0, 0)) if bread is None else bread
    out.deviance[sets], _, out.trace[sets], _ = score_fits(
        *full.levels, sample.classes, sample.clusters, sets, theta, bread, True
    )
    _, out.within[sets], out.between[sets] = full.moments(theta)


def _chunks(sets: Ints, structure: Structure) -> list[Ints]:
    step = max(1, MEMORY // structure.npar**2)
    return [sets[i : i + step] for i in range(0, len(sets), step)]


def _estimable(sample: Sample) -> Bools:
    return sample.usable & (sample.rows > sample.cluster_count)


def unrestricted(sample: Sample) -> Saturated:
    """Fit the saturated model in which B need not be semidefinite."""
    if "unrestricted" not in sample.shared:
        out, full = _blank(sample), _structure(len(sample.items), "full", "full")
        of_means = sample.within + sample.mean_size[:, None, None] * sample.between
        spanned = _estimable(sample) & is_definite(of_means)
        sets = np.flatnonzero(spanned & sample.balanced)
        closed_form = _theta(full, sample.mean[sets], sample.within[sets], sample.between[sets])
        _record(out, sample, sets, closed_form, None)

        for sets in _chunks(np.flatnonzero(spanned & ~sample.balanced), full):
            found = full.maximise(sample, sets)
            good = found.end == End.minimum
            _record(out, sample, sets[good], found.theta[good], found.covariance[good])
        sample.shared["unrestricted"] = out
    return sample.shared["unrestricted"]


def semidefinite(sample: Sample, wanted: Bools) -> Saturated:
    """Fit the saturated model with B = L L', at least to the `wanted` data sets."""
    if "semidefinite" not in sample.shared:
        out, free = _blank(sample), unrestricted(sample)
        proper = is_definite(free.between)
        for target, source in zip(out, free, strict=True):
            target[proper] = source[proper]
        sample.shared["semidefinite"] = out, proper | ~_estimable(sample)
    out, done = sample.shared["semidefinite"]
    if len(missing := np.flatnonzero(wanted & ~done)):
        full, product = (_structure(len(sample.items), "full", b) for b in ("full", "product"))
        rotated, back = _diagonalised(sample)
        for sets in _chunks(missing, product):
            start = _theta(product, rotated.mean[sets], rotated.within[sets], rotated.between[sets])
            paths = product.levels[1].cells[product.levels[1].cells["kind"] == PATH]
            roots = np.sqrt(np.maximum(diagonal(rotated.between), 1e-3 / sample.mean_size[:, None]))
            on_diagonal = paths["b"] - paths["a"] == len(sample.items)
            start[:, paths["parameter"]] = roots[sets][:, paths["a"]] * on_diagonal
            found = product.maximise(rotated, sets, start=start)
            good = np.isin(found.end, (End.minimum, End.flat))  # L may be undetermined; B is not
            mean, *matrices = (moment.copy() for moment in product.moments(found.theta[good]))
            undo = back[sets[good]]
            within, between = (undo @ matrix @ undo.swapaxes(1, 2) for matrix in matrices)
            theta = _theta(full, (undo @ mean[..., None])[..., 0], within, between)
            _record(out, sample, sets[good], theta, None)
        done[missing] = True
    return out


def _diagonalised(sample: Sample) -> tuple[Sample, Floats]:
    """Return the sample in a basis where L is nearly diagonal, and the matrices that undo it.

    The directions with the most between variance come first, so the zero columns of L come last.
    """
    within, between, _ = sample.targets
    whiten = np.linalg.inv(np.linalg.cholesky(within))
    vectors = np.linalg.eigh(whiten @ between @ whiten.swapaxes(1, 2))[1][:, :, ::-1].copy()
    basis, classes = vectors.swapaxes(1, 2) @ whiten, sample.classes
    each = np.repeat(basis, np.diff(classes.offsets), axis=0)
    centre, scatter = (
        np.nan_to_num(classes.centre, posinf=0, neginf=0),
        np.nan_to_num(classes.scatter, posinf=0, neginf=0),
    )
    rotated = classes._replace(
        centre=(each @ centre[..., None])[..., 0], scatter=each @ scatter @ each.swapaxes(1, 2)
    )
    return Sample(sample.items, rotated), np.linalg.inv(basis)


def baseline(sample: Sample, bounded: bool) -> Floats:
    """Return the deviance of the model without covariances, NaN where it has no maximum."""
    key = "baseline", bounded
    if key not in sample.shared:
        sets, deviance = np.flatnonzero(_estimable(sample)), np.full(len(sample), np.nan)
        model = _structure(len(sample.items), "diagonal", "diagonal")
        between = np.maximum(sample.between[sets], 0)
        start = _theta(model, sample.mean[sets], sample.within[sets], between)
        found = model.maximise(sample, sets, bounded, start=start)
        deviance[sets] = np.where(found.end == End.minimum, found.value, np.nan)
        sample.shared[key] = deviance
    return sample.shared[key]
