"""Derivatives with few missing values: those of complete data, and a term for the holes.

Everything is in a basis where W = I and B is diagonal. The holes have the covariance C given the
data, which joins only those of one cluster. Derivation: docs/methods/sem.md, "Few holes".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.directions import Model
from simstudy.engines.sem.model.jacobian import fill_jacobian
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.engines.sem.model.packing import unpack
from simstudy.engines.sem.objectives.curvature import Curvature, Spectrum, folded
from simstudy.engines.sem.objectives.densities import Incomplete, Scores
from simstudy.engines.sem.objectives.missing.fiml import DOOMED
from simstudy.engines.sem.objectives.missing.imputation import imputed
from simstudy.engines.sem.objectives.saturated_scoring import diagonalised, suits
from simstudy.engines.sem.observed.holes import Located, holes_of, imputable, located
from simstudy.engines.sem.observed.sample import Sample
from simstudy.numerics.compiled import kernel

MAX_RANK = 0.7  # of the holes' term, over the number of moments
TIGHT = 1e-15  # the tolerance for one system
LOOSE = 1e-8  # and for a sum over all clusters


def has_few_holes(sample: Sample) -> Bools:
    """Say where data of many items have holes, but so few that their term has a low rank."""

    def marked() -> Bools:
        if not (some := imputable(sample)).any():
            return some
        holes, p = holes_of(sample), len(sample.layout.items)
        counts = np.diff(holes.holes[holes.rows])
        ranks = np.diff(np.r_[0, np.cumsum(counts * (counts + 3) // 2)][holes.clusters])
        return some & suits(sample) & (ranks <= MAX_RANK * p * (p + 2))

    return sample.once(has_few_holes, marked)


class Given(NamedTuple):
    """The holes given the data. Each array has a row for each hole."""

    column: Floats  # its item in the basis, and so its column of Q
    pulled: Floats  # its column of V^-1
    size: Floats  # (holes, 1), its cluster's
    share: Floats  # (holes, holes), 1 / n within a cluster
    link: Floats  # (holes, holes), 1 within a row, less `share`
    root: Floats  # R, where C = R'R
    covariance: Floats  # C
    change: Floats  # (holes, 1), from the filled-in value to the expected one
    filled: Floats  # its row's deviation from the cluster's mean
    deviation: Floats  # the same in expectation
    residual: Floats  # V^-1 times its cluster's expected mean less mu


def _given(holes: Located, basis: Floats, spectrum: Spectrum, mean: Floats) -> Given:
    size, precisions = spectrum.size[holes.size_class, None], spectrum.precisions[holes.size_class]
    column = basis.T[holes.item]
    pulled = precisions * column
    share = (holes.cluster[:, None] == holes.cluster) / size
    link = (holes.row[:, None] == holes.row) - share
    precision = link * (column @ column.T) + share * (pulled @ column.T)
    root = np.linalg.inv(np.linalg.cholesky(precision))
    covariance = root.T @ root
    filled = holes.deviation @ basis.T
    gap = (holes.mean - mean) @ basis.T
    change = -covariance @ (column * filled + pulled * gap).sum(axis=1, keepdims=True)
    deviation = filled + link @ (change * column)
    residual = precisions * (gap + share @ (change * column))
    return Given(
        column, pulled, size, share, link, root, covariance, change, filled, deviation, residual
    )


def _slopes(
    column: Floats, inside: Floats, pulled: Floats, outside: Floats, size: Floats, mean: float
) -> Floats:
    """Return those of each column' X inside + pulled' ((X + size Y) outside + mean m)."""
    count, p = column.shape
    right = np.zeros((count, 2, 2 * p + 1))
    right[:, 0, :p] = inside
    right[:, 1, :p] = outside
    right[:, 1, p:-1] = size * outside
    right[:, 1, -1] = mean
    return folded(np.stack([column, pulled], axis=2) @ right)


class Expansion:
    """One data set's deviance about one fit's moments. Slopes are by the basis's packed moments."""

    def __init__(self, sample: Sample, r: int, moments: Moments) -> None:
        """Raise LinAlgError if the covariances of complete data would be all but singular."""
        both = sample.layout.both
        self.sample = sample
        self.r = r
        self.moments = moments
        self.axes, self.sizes = diagonalised(both, *moments.covariances)
        self.basis = np.ascontiguousarray(np.linalg.inv(self.axes), np.float64)
        own = slice(*sample.classes.offsets[r : r + 2])
        size, number = sample.classes.size[own], sample.classes.number[own]
        if not 1 + size[-1] * self.sizes.min() > 1 / DOOMED:
            raise np.linalg.LinAlgError
        self.spectrum = Spectrum(size, number, self._precisions(size), both)
        self.holes = located(sample, r)
        self.given = _given(self.holes, self.basis, self.spectrum, moments.mean)

    @classmethod
    def at(cls, sample: Sample, r: int, moments: Moments) -> "Expansion | None":
        try:
            return cls(sample, r, moments)
        except np.linalg.LinAlgError:
            return None

    def _precisions(self, size: Floats) -> Floats:
        within = np.arange(len(self.sizes)) < self.sample.layout.varying
        variances = within + size[:, None] * self.sizes
        return 1 / np.where(variances > 0, variances, np.inf)

    def jacobian(self, model: Model, levels: Levels, f: int) -> Floats:
        """Return the moments' derivatives (columns, moments) at fit f, which has these moments."""
        return _jacobian(model, levels, f, self.basis)

    def _by_class(self) -> tuple[Floats, Floats]:
        """Return each class's expected G, and its root of n times the sum of r."""
        sample, (n, count, a, _) = self.sample, self.spectrum
        if sample.complete[self.r]:
            own = slice(*sample.classes.offsets[self.r : self.r + 2])
            centre, scatter = sample.classes.centre[own], sample.classes.scatter[own]
        else:
            moments = self.moments.map(lambda array: array[None])
            centre, scatter = imputed(sample, np.array([self.r]), moments).classes[3:]
        gaps = a * ((centre - self.moments.mean) @ self.basis.T)
        residuals = (count * n)[:, None] * gaps
        squares = self.basis @ scatter @ self.basis.T * a[:, None] * a[:, :, None]
        return self.spectrum.expected - squares - residuals[:, None] * gaps[:, :, None], residuals

    def gradient(self) -> Floats:
        """Return dF, as one row."""
        by_class, residuals = self._by_class()
        by_between = np.tensordot(self.spectrum.size, by_class, 1)
        return folded(np.c_[by_class.sum(axis=0), by_between, -2 * residuals.sum(axis=0)][None])

    def cluster_gradients(self) -> Floats:
        """Return each cluster's dF."""
        assert self.sample.clusters
        given, basis, p = self.given, self.basis, len(self.basis)
        own = slice(*self.sample.clusters.offsets[self.r : self.r + 2])
        size, mean, scatter = (array[own] for array in self.sample.clusters[1:])
        n, a, items = size[:, None], self._precisions(size), np.arange(p)
        residuals = a * ((mean - self.moments.mean) @ basis.T)
        residuals[self.holes.cluster] = given.residual
        between = -(n * residuals)[:, None] * residuals[:, :, None]
        between[:, items, items] += a
        within = between - basis @ unpack(scatter, p) @ basis.T
        within[:, items, items] += (n - 1) * self.spectrum.precisions[0]
        out = folded(np.dstack([within, n[:, None] * between, -2 * n * residuals]))

        inside = given.change * (given.filled + given.deviation)
        inside += given.covariance * given.link @ given.column
        outside = given.covariance * given.share @ given.pulled
        by_hole = _slopes(given.column, inside, given.pulled, outside, given.size, 0.0)
        clusters, first = np.unique(self.holes.cluster, return_index=True)
        out[clusters] -= np.add.reduceat(by_hole, first)
        return out

    def _linear_terms(self, deviation: Floats, residual: Floats) -> Floats:
        """Return rows whose squares are half the variance of the part of dF linear in the holes."""
        given = self.given
        slopes = _slopes(given.column, deviation, given.pulled, residual, given.size, 1.0)
        return np.sqrt(2) * given.root @ slopes

    def _quadratic_terms(self) -> Floats:
        """Return the same for the quadratic part, with a row for each two holes of a cluster."""
        given = self.given
        one, two = np.nonzero(np.tril(given.share))
        inside = given.link[one, two, None] * given.column[two]
        outside = given.share[one, two, None] * given.pulled[two]
        slopes = _slopes(
            given.column[one], inside, given.pulled[one], outside, given.size[one], 0.0
        )
        left, right, halved = given.root[one], given.root[two], np.where(one == two, 0.5, 1.0)
        root = left[:, one] * right[:, two] + left[:, two] * right[:, one]
        return np.sqrt(2 * halved)[:, None] * root * halved @ slopes

    def lost(self) -> Floats:
        """Return rows whose squares the holes take from the exact Hessian of imputed statistics."""
        linear = self._linear_terms(self.given.deviation, self.given.residual)
        return np.vstack([linear, self._quadratic_terms()])

    def exact(self) -> Curvature:
        by_class, residuals = self._by_class()
        rows, lost = (
            self.spectrum.rows(self.spectrum.expected - 2 * by_class, residuals),
            self.lost(),
        )
        return Curvature(self.spectrum, rows, lost, np.full(len(lost), -1.0))

    def expected(self) -> Curvature:
        """Return the Hessian's expectation, given where the holes are."""
        given, spectrum = self.given, self.spectrum
        members = np.arange(len(spectrum.size))[:, None, None] == self.holes.size_class
        unseen = members * given.pulled.T @ (given.covariance * given.share @ given.pulled)
        unseen[0] = given.column.T @ (given.covariance * given.link) @ given.column
        rows = spectrum.rows(spectrum.expected - 2 * unseen, 0 * spectrum.precisions)
        of_means = self._linear_terms(0 * given.deviation, 0 * given.residual)
        terms = np.vstack([of_means, self._quadratic_terms()])
        signs = np.where(np.arange(len(terms)) < len(of_means), -1.0, 1.0)
        return Curvature(spectrum, rows, terms, signs)


@kernel
def _jacobian(model: Model, levels: Levels, f: int, basis: Floats) -> Floats:
    out = np.empty((len(model.places), len(basis) * (len(basis) + 2)))
    fill_jacobian(model, levels, f, basis, out)
    return out


class FewHoles(Incomplete):
    """Its score test needs no matrix over the moments, unless a fit is near a singular one."""

    def score(self, levels: Levels, sets: Ints, fits: Ints, robust: bool, out: Scores) -> None:
        cells = np.ix_(self.model.places, self.model.places)
        moments = self.moments(levels, sets)
        out.statistic[fits] = np.nan
        for f in fits.tolist():
            if (at := Expansion.at(self.sample, int(sets[f]), moments.take(f))) is None:
                continue
            hessian = at.expected()
            out.statistic[f] = hessian.inverse_form(at.gradient(), TIGHT) / 2
            if robust:
                scores = at.cluster_gradients() / 2
                out.saturated_trace[f] = 2 * hessian.inverse_form(scores, LOOSE)
                jacobian = at.jacobian(self.model, levels, f)
                if out.meat.size:
                    chained = scores @ jacobian.T
                    out.meat[f][cells] = chained.T @ chained
                if out.information.size:
                    out.information[f][cells] = hessian.times(jacobian) @ jacobian.T / 2
        left = np.isnan(out.statistic + out.saturated_trace)[fits]
        super().score(levels, sets, fits[left], robust, out)


def verified_trace(
    sample: Sample, r: int, moments: Moments, robust: bool, known: Ints
) -> float | None:
    """Return the trace of a saturated fit without a gradient, if it is proved to be a maximum.

    The trace is NaN unless `robust`. The packed moments at `known` count as fixed in it.
    """
    if (at := Expansion.at(sample, r, moments)) is None:
        return None
    hessian = at.exact()
    if not hessian.is_surely_definite():
        return None
    if not robust:
        return np.nan
    gradients = at.cluster_gradients()
    trace = hessian.inverse_form(gradients, LOOSE)
    if len(known):
        p = len(at.axes)
        pairs = p * (p + 1) // 2
        picks = 1.0 * (known[:, None] == np.arange(2 * pairs + p))
        within, between = (unpack(picks[:, k * pairs :][:, :pairs], p) for k in range(2))
        turned = [at.axes.T @ own @ at.axes for own in (within, between)]
        slopes = folded(np.dstack([*turned, picks[:, -p:] @ at.axes]))
        slopes /= np.linalg.norm(slopes, axis=1, keepdims=True)  # whatever their units
        steps = hessian.solved(slopes, TIGHT)
        moves = steps @ gradients.T
        trace -= float(np.vdot(moves, np.linalg.solve(steps @ slopes.T, moves)))
    return None if np.isnan(trace) else trace / 2
