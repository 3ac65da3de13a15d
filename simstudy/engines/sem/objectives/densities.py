"""The normal likelihood of one group, by the kernels that suit each data set."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.directions import Model
from simstudy.engines.sem.model.jacobian import jacobians
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.engines.sem.model.packing import pack, packed_gradient
from simstudy.engines.sem.objectives.chain_rule import add_chained
from simstudy.engines.sem.objectives.missing import fiml
from simstudy.engines.sem.objectives.normal import BEGUN, evaluate
from simstudy.engines.sem.objectives.normal_scores import score_fits
from simstudy.engines.sem.objectives.objective import chunks, reset
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.observed.score_terms import no_terms
from simstudy.models.lavaan import ram
from simstudy.models.lavaan.ram import Implied
from simstudy.numerics.compiled import kernel
from simstudy.numerics.linalg.batched import inverse_forms
from simstudy.numerics.optimise.query import Query

MANY_ITEMS = 9  # from which the zeros of a Jacobian are worth leaving out


class Scores(NamedTuple):
    """What the top-level units' scores give, at each fit."""

    statistic: Floats  # of the score test against the saturated model
    meat: Floats  # (fits, q, q), B of the sandwich
    saturated_trace: Floats  # that model's meat over its expected information, at the fit's moments
    information: Floats  # (fits, q, q), the expected one

    @classmethod
    def zeros(cls, count: int, q: int, informed: bool) -> "Scores":
        information = np.zeros((count, q * informed, q * informed))
        return cls(np.zeros(count), np.zeros((count, q, q)), np.zeros(count), information)

    def add(self, group: "Scores", places: Ints) -> None:
        """Add a group's, whose matrices are over the parameters at `places`."""
        for whole, part in zip(self, group, strict=True):
            if part.ndim == 1:
                whole += part
            elif part.size:
                whole[:, places[:, None], places] += part


Data = TypeVar("Data", bound=Sample)


class Density(ABC, Generic[Data]):
    """One group's model and sample. Fit f is to the data set sets[f].

    A data set's `offsets` add to the model's means.
    """

    def __init__(self, model: Model, sample: Data, offsets: Floats) -> None:
        self.model = model
        self.sample = sample
        self.offsets = offsets

    @abstractmethod
    def add(self, constants: Floats, sets: Ints, fits: Ints, query: Query) -> None:
        """Add to the answers of `fits`. A data set's `constants` follow the point in theta."""

    def begin(self, base: Floats, constants: Floats, sets: Ints, fits: Ints, query: Query) -> None:
        """Do as `add` for the first group, to answers that begin at the data sets' `base`."""
        reset(query._replace(active=fits), base, sets)
        self.add(constants, sets, fits, query)

    @abstractmethod
    def score(self, levels: Levels, sets: Ints, fits: Ints, robust: bool, out: Scores) -> None:
        """Write the score statistics of `fits`, and if `robust` what else `out` has room for."""

    def meat(self, levels: Levels, sets: Ints, fits: Ints, out: Scores) -> None:
        """Write the meat of `fits`, and of the rest only what comes with it."""
        self.score(levels, sets, fits, True, out)


class Complete(Density[Sample]):
    def add(self, constants: Floats, sets: Ints, fits: Ints, query: Query) -> None:
        self.begin(BEGUN, constants, sets, fits, query)

    def begin(self, base: Floats, constants: Floats, sets: Ints, fits: Ints, query: Query) -> None:
        evaluate(self.model, self.sample.classes, constants, self.offsets, sets, fits, query, base)

    def score(self, levels: Levels, sets: Ints, fits: Ints, robust: bool, out: Scores) -> None:
        sample = self.sample
        p = len(sample.layout.items)
        kinds = sample.layout.only_within, sample.layout.varying
        gaps = (sample.grand_mean - self.offsets)[sets] - Moments.of(levels, p).mean
        terms = sample.class_terms, sample.cluster_terms if robust else no_terms(p)
        out.statistic[fits], out.saturated_trace[fits] = score_fits(
            self.model, levels, gaps, kinds, *terms, sets, fits, out.meat, out.information
        )


class Derivatives(NamedTuple):
    """Some fits' deviances, NaN outside their domain, with derivatives over the moments."""

    value: Floats
    doomed: Bools
    gradient: Floats  # (fits, p, levels * p + 1): each level's G and then dF / d mu, side by side
    hessian: Floats  # over the packed moments

    @classmethod
    def blank(cls, moments: Moments) -> "Derivatives":
        count, p = moments.mean.shape
        levels = len(moments.covariances)
        packed = levels * p * (p + 1) // 2 + p
        gradient = np.zeros((count, p, levels * p + 1))
        return cls(
            np.full(count, np.nan),
            np.zeros(count, bool),
            gradient,
            np.zeros((count, packed, packed)),
        )


class OverMoments(Density[Data]):
    """A likelihood that is differentiated over the moments, and then chained to the model."""

    @abstractmethod
    def derivatives(self, moments: Moments, sets: Ints, exact: Bools) -> Derivatives: ...

    @abstractmethod
    def unit_scores(self, moments: Moments, r: int) -> Floats:
        """Return each top-level unit's d log L over the packed moments, for one fit."""

    def add(self, constants: Floats, sets: Ints, fits: Ints, query: Query) -> None:
        model = self.model
        for own in chunks(fits, model.absent.size * (model.absent.shape[1] + 1) // 2):
            theta = np.hstack([query.point[own], constants[sets[own]]])
            levels = tuple(ram.implied(level, theta) for level in model.levels)
            found = self.derivatives(self.moments(levels, sets[own]), sets[own], query.exact[own])
            jacobian = jacobians(model, levels)
            query.value[own] += found.value
            query.doomed[own] |= found.doomed
            if (picked := _picked_moments(model, jacobian[0])) is not None:
                for f, gradient, hessian in zip(own, found.gradient, found.hessian, strict=True):
                    query.gradient[f, model.places] += packed_gradient(gradient)[picked]
                    _add_picked(hessian, picked, model.places, query.hessian[f])
                continue
            for f, hessian in zip(own, _chained(model, jacobian, found.hessian), strict=True):
                _add_picked(hessian, np.arange(len(hessian)), model.places, query.hessian[f])
            add_chained(model, theta, found.gradient.reshape(len(own), -1), own, query)

    def score(self, levels: Levels, sets: Ints, fits: Ints, robust: bool, out: Scores) -> None:
        free = free_moments(self.sample.layout)
        cells = np.ix_(self.model.places, self.model.places)
        for f in fits.tolist():
            own = tuple(Implied(*(array[f : f + 1] for array in level)) for level in levels)
            moments = self.moments(own, sets[f : f + 1])
            _, _, (gradient,), (hessian,) = self.derivatives(
                moments, sets[f : f + 1], np.zeros(1, bool)
            )
            scores = packed_gradient(gradient)[None] / 2
            if robust:
                scores = np.vstack([scores, self.unit_scores(moments.take(0), int(sets[f]))])
            curvature = hessian if free.all() else hessian[free][:, free]
            lengths = 2 * inverse_forms(curvature, scores[:, free])
            out.statistic[f] = lengths[0]
            if robust:
                jacobian = jacobians(self.model, own)[0]
                out.saturated_trace[f] = lengths[1:].sum()
                if out.meat.size:
                    chained = scores[1:] @ jacobian.T
                    out.meat[f][cells] = chained.T @ chained
                if out.information.size:
                    out.information[f][cells] = _chained(self.model, jacobian, hessian) / 2

    def meat(self, levels: Levels, sets: Ints, fits: Ints, out: Scores) -> None:
        cells = np.ix_(self.model.places, self.model.places)
        for f in fits.tolist():
            own = tuple(Implied(*(array[f : f + 1] for array in level)) for level in levels)
            scores = self.unit_scores(self.moments(own, sets[f : f + 1]).take(0), int(sets[f]))
            jacobian = jacobians(self.model, own)[0]
            picked = _picked_moments(self.model, jacobian)
            scores = scores @ jacobian.T if picked is None else scores[:, picked]
            out.meat[f][cells] = scores.T @ scores

    def moments(self, levels: Levels, sets: Ints) -> Moments:
        moments = Moments.of(levels, self.offsets.shape[1])
        return moments._replace(mean=moments.mean + self.offsets[sets])


def _chained(model: Model, jacobian: Floats, hessian: Floats) -> Floats:
    """Return J H J'. A level's covariances depend only on the parameters that it has."""
    levels, p = model.absent.shape
    if p < MANY_ITEMS:
        return jacobian @ hessian @ jacobian.mT
    pairs, cells = p * (p + 1) // 2, model.directions
    columns = [np.unique(cells["column"][cells["level"] == level]) for level in range(levels)]
    out = hessian
    for _ in range(2):
        given, out = out, jacobian[..., -p:] @ out[..., -p:, :]
        for level, own in enumerate(columns):
            moments = slice(level * pairs, (level + 1) * pairs)
            out[..., own, :] += jacobian[..., own, moments] @ given[..., moments, :]
        out = out.mT
    return np.ascontiguousarray(out.mT)


def _picked_moments(model: Model, jacobian: Floats) -> Ints | None:
    """Return the packed moment that each parameter is, in a model that has no other kind."""
    if any((level.cells["kind"] == ram.PATH).any() for level in model.levels):
        return None
    picked = jacobian.argmax(axis=1)
    ones = jacobian[np.arange(len(picked)), picked] == 1
    return picked if ones.all() and np.count_nonzero(jacobian) == len(picked) else None


@kernel
def _add_picked(hessian: Floats, picked: Ints, places: Ints, out: Floats) -> None:
    for k in range(len(places)):
        for m in range(len(places)):
            out[places[k], places[m]] += hessian[picked[k], picked[m]]


class Incomplete(OverMoments[Sample]):
    def derivatives(self, moments: Moments, sets: Ints, exact: Bools) -> Derivatives:
        out = Derivatives.blank(moments)
        for i, r in enumerate(sets.tolist()):
            data = self.sample.patterns(r)
            if state := fiml.state_at(data, moments.take(i)):
                out.value[i], out.doomed[i] = state.deviance, state.doomed
                given = data, state, bool(exact[i]), self.sample.layout.levels == 1
                out.gradient[i], out.hessian[i] = fiml.derivatives(*given)
        return out

    def unit_scores(self, moments: Moments, r: int) -> Floats:
        data = self.sample.patterns(r, for_scores=True)
        state = fiml.state_at(data, moments)
        assert state is not None
        return fiml.cluster_scores(data, state)


def free_moments(layout: Layout) -> Bools:
    """Mark the packed moments that the saturated model estimates."""
    named = (np.isin(layout.items, own) for own in layout.named)
    pairs = (pack(np.outer(own, own)) for own in named)
    return np.concatenate([*pairs, np.ones(len(layout.items), bool)])
