"""The saturated fits of one group, which every model of it is measured against."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.packing import square
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.missing.saturated_em import saturated_by_em
from simstudy.engines.sem.objectives.missing.verification import verified_traces
from simstudy.engines.sem.objectives.objective import chunks
from simstudy.engines.sem.objectives.saturated_scoring import Scored, score_saturated, suits
from simstudy.engines.sem.observed.holes import has_few_holes
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.settings import Search
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.table import Table
from simstudy.numerics.linalg.batched import diagonal, inverse, is_definite, trace_of
from simstudy.numerics.optimise.query import End, Minimum


class Saturated(NamedTuple):
    """R saturated fits; NaN where there is no maximum."""

    deviance: Floats
    trace: Floats
    moments: Moments


@lru_cache(maxsize=64)
def saturated_structure(layout: Layout) -> Structure:
    """Return the model whose parameters are the moments, those of covariates too."""
    return Structure(Table(tuple(row for k in layout.numbers for row in layout.rows(k))), layout)


@lru_cache(maxsize=64)
def _covariate_rows(layout: Layout) -> Ints:
    return np.flatnonzero([*map(layout.is_covariate_row, saturated_structure(layout).table.rows)])


@lru_cache(maxsize=64)
def _covariate_moments(layout: Layout) -> Ints:
    """Return the places of those rows among the packed moments of two levels."""
    p = len(layout.items)
    within, pairs = square(p)[None].astype(float), p * (p + 1) // 2
    places = Moments(2 * pairs + np.arange(p, dtype=float)[None], (within, pairs + within))
    rows = _covariate_rows(layout).tolist()
    return saturated_structure(layout).read_moments(rows, [places])[0].astype(np.int64)


@lru_cache(maxsize=64)
def _product_structure(layout: Layout) -> Structure:
    """Return the saturated model with each B = (U L)(U L)', for a held U and a triangular L."""
    rows = [row for k in layout.numbers for row in layout.rows(k) if k == 1 or row.op == "~1"]
    axes = []
    for level, names in enumerate(layout.named[1:], 2):
        for i, f in enumerate(names):
            rows.append(Parameter(f"L {f}", "~~", f"L {f}", level, value=1.0))
            rows += [Parameter(f"L {f}", "=~", f"U {g}", level) for g in names[i:]]
        axes += [Parameter(f"U {g}", "=~", item, level) for item in names for g in names]
    return Structure(Table((*rows, *axes)), layout, range(len(rows), len(rows) + len(axes)))


def as_theta(structure: Structure, moments: Moments) -> Floats:
    return structure.read_moments(structure.free_rows, [moments])


class _Fits:
    """Saturated fits as they come in. Traces are taken only if they are `robust`.

    The sample keeps them, so they must not keep it: a cycle would hold its rows in memory.
    """

    def __init__(self, sample: Sample, robust: bool) -> None:
        deviance, trace = np.full((2, len(sample)), np.nan)
        self.out = Saturated(
            deviance, trace, sample.moments.map(lambda x: np.full(x.shape, np.nan))
        )
        self.robust = robust
        self.done = ~sample.estimable

    def record(
        self, sample: Sample, sets: Ints, deviance: Floats, moments: Moments, bread: Floats | None
    ) -> None:
        """Without `bread`, the trace uses the expected information."""
        self.out.deviance[sets] = deviance
        self.out.moments.put(sets, moments)
        if self.robust and len(sets):
            structure = saturated_structure(sample.layout)
            problem = Problem(structure, [sample])
            theta = as_theta(structure, moments)
            fixed = _covariate_rows(structure.layout)
            simple = (sample.complete | has_few_holes(sample))[sets] & (
                bread is None and not len(fixed)
            )
            for chosen, q in ((simple, 0), (~simple, structure.free)):
                for own in chunks(np.flatnonzero(chosen), structure.free):
                    implied = structure.implied(theta[own], observable=True)
                    scores = problem.scores(sets[own], implied, True, q, only_meat=q > 0)
                    if not q:
                        self.out.trace[sets[own]] = scores.saturated_trace
                        continue
                    if bread is None:
                        whole = 2 * inverse(problem.derivatives(sets[own], theta[own]).hessian)
                    else:
                        whole = bread[own]
                    cross = whole[:, fixed]  # the covariates' moments count as known
                    whole -= cross.swapaxes(1, 2) @ inverse(cross[:, :, fixed]) @ cross
                    self.out.trace[sets[own]] = trace_of(whole, scores.meat)

    def verify(self, sample: Sample, sets: Ints, scored: Scored) -> Bools:
        """Record the points without a gradient that are cheaply shown to be maxima; mark them."""
        shown = (scored.end == End.minimum) & (sample.complete | has_few_holes(sample))[sets]
        if len(own := np.flatnonzero(shown)):
            known = _covariate_moments(sample.layout)
            shown[own], trace = verified_traces(
                sample, sets[own], scored.moments.take(own), self.robust, known
            )
            self.out.deviance[sets[shown]] = scored.deviance[shown]
            self.out.trace[sets[shown]] = trace[shown[own]]
            self.out.moments.put(sets[shown], scored.moments.take(shown))
        return shown


def _fits(sample: Sample, kind: str, robust: bool) -> _Fits:
    """Return the fits so far. Those with traces serve a model that needs none."""
    known: dict[str, _Fits] = sample.once(_fits, dict)
    if kind not in known or robust > known[kind].robust:
        known[kind] = _Fits(sample, robust)
    return known[kind]


def unrestricted(sample: Sample, robust: bool) -> Saturated:
    """Fit the saturated model in which B need not be semidefinite."""
    fits, layout = _fits(sample, "unrestricted", robust), sample.layout
    if not fits.done.all():
        spanned = ~fits.done & sample.spanned
        sets = np.flatnonzero(spanned & sample.closed_form)
        fits.record(sample, sets, sample.least_deviance[sets], sample.moments.take(sets), None)
        for sets, found in _searches(sample, spanned & ~sample.closed_form, fits):
            good = found.end == End.minimum
            moments = saturated_structure(layout).moments(found.theta[good])[0]
            fits.record(sample, sets[good], found.value[good], moments, found.covariance[good])
        fits.done[:] = True
    return fits.out


def _searches(sample: Sample, wanted: Bools, fits: _Fits) -> Iterator[tuple[Ints, Minimum]]:
    """Yield some data sets at a time with their fits, which Newton's method has ended.

    Those that need none of its Hessians go straight into `fits`.
    """
    left = wanted.copy()
    plain = sample.free_classes & (not sample.layout.population_size)
    if len(sets := np.flatnonzero(wanted & plain & has_few_holes(sample))):
        left[sets] = ~fits.verify(sample, sets, saturated_by_em(sample, sets))
    if not left.any():
        return
    structure = saturated_structure(sample.layout)
    problem = Problem(structure, [sample])
    if len(sets := np.flatnonzero(left & suits(sample))):
        end, _, moments = scored = score_saturated(sample, sets, semidefinite=False)
        start = as_theta(structure, moments._replace(mean=moments.mean - problem.offsets[sets]))
        arrived = end == End.minimum
        unbounded = end == End.unbounded
        underway = ~(arrived | unbounded | sample.complete[sets])  # where imputing only crawls
        left[sets] = ~(arrived | unbounded | underway)
        arrived &= ~fits.verify(sample, sets, scored)
        for marked in (arrived, underway):
            for own in chunks(np.flatnonzero(marked), structure.free):
                yield sets[own], problem.newton(sets[own], Search(), start[own], marked is arrived)
    for sets in chunks(np.flatnonzero(left), structure.free):
        yield sets, problem.maximise(sets, Search())


def semidefinite(sample: Sample, robust: bool, wanted: Bools) -> Saturated:
    """Fit the saturated model whose B is semidefinite, at least to the `wanted` data sets."""
    fits, layout = _fits(sample, "semidefinite", robust), sample.layout
    if not (wanted & ~fits.done).any():
        return fits.out
    free = unrestricted(sample, fits.robust)
    proper = ~fits.done & ~np.isnan(free.deviance)
    for level in layout.numbers[1:]:
        proper &= is_definite(_block(free.moments.covariances[level - 1], layout, level))
    fits.out.deviance[proper] = free.deviance[proper]
    fits.out.trace[proper] = free.trace[proper]
    fits.out.moments.put(proper, free.moments.take(proper))
    missing = np.flatnonzero(wanted & ~fits.done & ~proper)
    fits.done |= proper | wanted
    if not len(missing) or layout.levels == 1:
        return fits.out
    directions = [_directions(sample, level) for level in layout.numbers[1:]]
    near = sample.moments._replace(covariances=sample.targets.covariances)
    if layout.levels == 2:
        near, loss = _pooled(sample, *directions[0])
        plain = not layout.population_size and layout.varying == len(layout.items)
        solved = (sample.closed_form & plain & ~np.isnan(free.deviance))[missing]
        sets, missing = missing[solved], missing[~solved]
        fits.record(sample, sets, (free.deviance + loss)[sets], near.take(sets), None)
    if len(sets := missing[suits(sample)[missing]]):
        end, deviance, moments = score_saturated(sample, sets, semidefinite=True)
        good = end == End.minimum
        fits.record(sample, sets[good], deviance[good], moments.take(good), None)
        missing = np.setdiff1d(missing, sets[good])
    if not len(missing):
        return fits.out
    product = _product_structure(layout)
    held = np.hstack([axes.reshape(len(sample), -1) for axes, _ in directions])
    problem = Problem(product, [sample], held)
    others = [i for i in product.free_rows.tolist() if product.table.rows[i].op != "=~"]
    start = product.read_moments(others, [near])
    for _, sizes in directions:
        rows, columns = np.triu_indices(sizes.shape[1])
        roots = np.sqrt(np.fmax(sizes, 1e-3 / sample.mean_size[:, None]))
        start = np.c_[start, roots[:, rows] * (rows == columns)]
    for sets in chunks(missing, product.free):
        found = problem.maximise(sets, Search(), start[sets])
        good = np.isin(found.end, (End.minimum, End.flat))  # L may be undetermined; B is not
        moments = product.moments(problem.whole(sets[good], found.theta[good]))[0]
        fits.record(sample, sets[good], found.value[good], moments, None)
    return fits.out


def _block(matrices: Floats, layout: Layout, level: int) -> Floats:
    places = layout.places(level)
    return matrices.take(places, axis=1).take(places, axis=2)


def _directions(sample: Sample, level: int) -> tuple[Floats, Floats]:
    """Return the directions U of a level beside W, by falling variance, and those variances."""
    within, between, estimate = (
        _block(matrix, sample.layout, level)
        for matrix in (
            sample.targets.covariances[0],
            sample.targets.covariances[level - 1],
            sample.moments.covariances[level - 1],
        )
    )
    root = np.linalg.cholesky(within)
    whiten = np.linalg.inv(root)
    axes = np.linalg.eigh(whiten @ between @ whiten.swapaxes(1, 2))[1][:, :, ::-1].copy()
    basis = axes.swapaxes(1, 2) @ whiten
    return root @ axes, diagonal(basis @ estimate @ basis.swapaxes(1, 2))


def _pooled(sample: Sample, axes: Floats, sizes: Floats) -> tuple[Moments, Floats]:
    """Pool two levels in each direction where the moment estimate of B is negative.

    Return the pooled moments, and the rise in the deviance. With equal sizes, that is the
    semidefinite maximum.
    """
    x = sample.layout.only_within
    n, rows = sample.mean_size[:, None], sample.rows[:, None]
    below = np.maximum(np.fmin(sizes, 0), (1e-12 - 1) / n)
    loss = (rows * (np.log1p(below) - np.log1p(n * below) / n)).sum(axis=1)
    definite = sample.targets.covariances[0]
    near = Moments(sample.moments.mean, (definite.copy(), np.zeros_like(definite)))
    near.within[:, x:, x:] += (x == 0) * (axes * below[:, None]) @ axes.swapaxes(1, 2)
    near.between[:, x:, x:] = (axes * np.fmax(sizes, 0)[:, None]) @ axes.swapaxes(1, 2)
    return near, loss


def saturated(sample: Sample, psd: bool, robust: bool, wanted: Bools) -> tuple[Saturated, Moments]:
    """Return the saturated fit, and its moments or, where it has none, the semidefinite fit's."""
    fit = semidefinite(sample, robust, wanted) if psd else unrestricted(sample, robust)
    moments = fit.moments.map(np.copy)
    if not psd and (lacking := wanted & np.isnan(fit.deviance)).any():
        moments.put(lacking, semidefinite(sample, False, lacking).moments.take(lacking))
    return fit, moments
