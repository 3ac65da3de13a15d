"""One group's continuous scores: a between part for each cluster, a within part for each row."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.core.errors import InputError, check_known
from simstudy.engines.sem.population.covariates import binary_by_level
from simstudy.engines.sem.population.moments import GroupModel, implied
from simstudy.engines.sem.population.settings import SyntaxPopulation
from simstudy.engines.sem.population.slopes import SlopeEquations
from simstudy.models.lavaan.ram import Matrices
from simstudy.models.lavaan.syntax.parameters import LEVELS
from simstudy.sampling.binary import Binary
from simstudy.sampling.normal import fill_rows, semidefinite_root
from simstudy.sampling.shapes import bend, fleishman, normal_correlations
from simstudy.sampling.wishart import Summary, summary
from simstudy.sampling.ziggurat import standard_normal


def by_variable(setting: str, value: Any, names: Collection[str], kind: str) -> dict[str, Any]:
    """Return a setting's value for each of `names`, or for those that its table names."""
    if not isinstance(value, dict):
        return dict.fromkeys(names, value)
    for name in value:
        check_known(name, names, f"{setting}: '{name}' is not {kind}.")
    return {name: value[name] for name in names if name in value}


@dataclass(frozen=True, eq=False)
class Units:
    """The sizes of one group in one data set."""

    sizes: Ints  # each cluster's members that are observed
    members: Ints  # and all of them
    sites: Ints | None = None  # each site's clusters, with three levels

    @cached_property
    def bounds(self) -> Ints:
        """Where each cluster's rows begin, and their end."""
        return np.concatenate([[0], np.cumsum(self.sizes)])


class Shape(NamedTuple):
    """A level's part as cubics of correlated standard normal variables."""

    root: Floats  # of the normal variables' correlations
    cubics: Floats  # (3, p, 1), times each variable's SD

    def bent(self, normal: Floats) -> Floats:
        b, c, d = self.cubics
        return bend(normal, (b, c, d))


def _moment(setting: str, value: Any, varying: list[list[str]], level: int) -> dict[str, float]:
    """Return the skewness or kurtosis of the variables that vary at a level (from 0)."""
    anywhere = dict.fromkeys(chain(*varying))
    if isinstance(value, dict) and (value.keys() & LEVELS) - anywhere.keys():
        if value.keys() - LEVELS:
            raise InputError(
                f"{setting} mixes levels and variables. Write {{ within = {{ y1 = 2 }} }}."
            )
        if value.keys() - LEVELS[: len(varying)]:
            raise InputError(f"{setting}: this population has no sites. Remove site.")
        value = value.get(LEVELS[level], 0.0)
        where = ("within clusters", "between clusters", "between sites")[level]
        if value and not varying[level]:
            raise InputError(f"{setting}: no variable varies {where}. Remove it.")
        return by_variable(setting, value, varying[level], f"a variable that varies {where}")
    found = by_variable(setting, value, anywhere, "an observed variable")
    if any(isinstance(each, dict) for each in found.values()):
        raise InputError(f"{setting}: name the level first, as in {{ within = {{ y1 = 2 }} }}.")
    return {name: each for name, each in found.items() if name in varying[level]}


def _shape(
    settings: SyntaxPopulation, moments: GroupModel, items: tuple[str, ...], level: int
) -> Shape | None:
    if not (settings.skewness or settings.kurtosis):
        return None
    covariances = moments.covariances
    varying = [[name for i, name in enumerate(items) if c[i, i] > 0] for c in covariances]
    skewness, kurtosis = (
        _moment(name, getattr(settings, name), varying, level) for name in ("skewness", "kurtosis")
    )
    if not any([*skewness.values(), *kurtosis.values()]):
        return None
    cubics = np.array([fleishman(skewness.get(n, 0.0), kurtosis.get(n, 0.0)) for n in items])
    sd = np.sqrt(np.diag(covariances[level]))
    unit = np.where(sd > 0, sd, 1.0)
    target = covariances[level] / np.outer(unit, unit)
    normal = normal_correlations(target, cubics)
    remedy = (
        "Use milder or more alike shapes, add residual variance, or shape the other level only."
    )
    for a, b in np.argwhere(np.isnan(normal)):
        raise InputError(
            f"with this skewness and kurtosis, '{items[a]}' and '{items[b]}' cannot have their "
            f"correlation of {target[a, b]:.3g} at level {level + 1}. {remedy}"
        )
    root = semidefinite_root(normal)
    if not np.abs(root @ root.T - normal).max() < 1e-7:
        raise InputError(
            f"with this skewness and kurtosis, the variables cannot keep all their correlations "
            f"at level {level + 1}. {remedy}"
        )
    return Shape(root, (cubics.T * sd)[:, :, None])


class Loadings(NamedTuple):
    """The K within loadings that vary over clusters."""

    factors: Floats  # (K, p + q), each loading's factor in terms of the noise
    means: Floats  # (K, 1), of those factors
    effects: Floats  # (p, K), of one SD of the loading on each variable, per unit of its factor
    added: Floats  # (p,), to each variable's residual variance


def _loadings(sd: Any, moments: GroupModel, items: tuple[str, ...]) -> Loadings | None:
    if not sd:
        return None
    block, p = moments.table.at(1), len(items)
    rows = [row for row in block.rows if row.op == "=~" and row.value and row.rhs in items]
    if not rows:
        raise InputError("loading_sd: no item loads on a factor at level 1. Remove it.")
    indicators = dict.fromkeys(row.rhs for row in rows)
    sds = by_variable("loading_sd", sd, indicators, "an item that loads on a factor at level 1")
    if not (rows := [row for row in rows if sds.get(row.rhs)]):
        return None
    names = items + block.latent
    sources, targets = ([names.index(getattr(r, side)) for r in rows] for side in ("lhs", "rhs"))
    total = Matrices.of(block.rows, names).total
    for a, b in np.argwhere(np.abs(total[np.ix_(sources, targets)]) > 1e-12):
        raise InputError(
            f"loading_sd: '{rows[b].rhs}' affects the factor '{rows[a].lhs}', so their loadings "
            "cannot both vary. Name other items."
        )
    mean, covariance = implied(moments.table, items, 1)
    effects = total[:p, targets] * [sds[row.rhs] for row in rows]
    variances = np.diag(covariance)[sources] * [sds[row.rhs] ** 2 for row in rows]
    factors = semidefinite_root(covariance.copy())[sources]
    return Loadings(factors, mean[sources, None], effects, variances @ np.eye(p)[targets])


class Sampler:
    """Draws one group's rows."""

    def __init__(
        self, settings: SyntaxPopulation, moments: GroupModel, items: tuple[str, ...]
    ) -> None:
        self.mean, self.finite = moments.mean[:, None], settings.aggregation == "finite"
        self.within, self.between = (
            semidefinite_root(matrix.copy()) for matrix in (moments.within, moments.between)
        )
        self.within_shape, self.between_shape = (
            _shape(settings, moments, items, level) for level in (0, 1)
        )
        self.site, self.site_shape = None, None
        if len(moments.covariances) == 3:
            self.site = semidefinite_root(moments.covariances[2].copy())
            self.site_shape = _shape(settings, moments, items, 2)
        self.binary: dict[int, Binary] = binary_by_level(settings, moments, items)
        self.loadings = _loadings(settings.loading_sd, moments, items)
        if self.within_shape and (self.finite or self.loadings):
            other = 'aggregation = "finite"' if self.finite else "loading_sd"
            raise InputError(
                f"{other} would change the skewness and kurtosis within clusters. Remove it, or "
                "shape the between level only, as in skewness = { between = 1 }."
            )

    def as_drawn(self, moments: GroupModel, items: tuple[str, ...]) -> GroupModel:
        """Return the moments with what varying loadings add, which acts as residual variance."""
        if not self.loadings:
            return moments
        factors, means, effects, added = self.loadings
        more = {(1, "~~", name, name): v for name, v in zip(items, added.tolist(), strict=True)}
        values = ((row.value or 0.0) + more.get(row.key, 0.0) for row in moments.table.rows)
        within = moments.within + effects * (factors**2).sum(axis=1) @ effects.T
        between = moments.between + effects * means.T**2 @ effects.T
        covariances = within, between, *moments.covariances[2:]
        return GroupModel(moments.table.with_values(values), moments.mean, covariances)

    @property
    def law(self) -> tuple[bytes, ...]:
        """What, beside the moments, decides the distribution."""
        parts = self.within_shape, self.between_shape, self.loadings, self.site_shape
        return tuple(b"".join(array.tobytes() for array in part or ()) for part in parts)

    @property
    def takes_only_normals(self) -> bool:
        """Whether `fill` asks its stream for nothing but `standard_normal`."""
        return not self.binary

    def site_means(self, stream: np.random.Generator, sites: Ints | None) -> Floats:
        """Draw what each cluster varies around, for sites of so many clusters."""
        if self.site is None or sites is None:
            return self.mean
        normal = standard_normal(stream, (len(self.mean), len(sites)))
        shape = self.site_shape
        effects = shape.bent(shape.root @ normal) if shape else self.site @ normal
        means = self.mean + effects
        if 3 in self.binary:
            self.binary[3].impose(stream, means)
        return means.repeat(sites, axis=1)

    def summary(self, stream: np.random.Generator, units: Units) -> Summary:
        """Draw the statistics of normal clusters."""
        sizes, members, sites = units.sizes, units.members, units.sites
        between, within = standard_normal(stream, (2, len(self.mean), len(sizes)))
        within *= np.sqrt(1 / sizes - self.finite / members)
        means = self.site_means(stream, sites) + self.between @ between + self.within @ within
        return summary(stream, self.within, means.T, sizes)

    def fill(self, stream: np.random.Generator, units: Units, out: Floats, first: int) -> None:
        """Write cluster numbers and scores to `out`."""
        sizes, members, sites = units.sizes, units.members, units.sites
        p, rows = len(self.mean), int(units.bounds[-1])
        scores, normal = out[1:, first : first + rows], standard_normal(stream, (p, len(sizes)))
        if shape := self.between_shape:
            centres = self.site_means(stream, sites) + shape.bent(shape.root @ normal)
        else:
            centres = self.site_means(stream, sites) + self.between @ normal
        if 2 in self.binary:
            self.binary[2].impose(stream, centres)
        noise = standard_normal(
            stream, (self.loadings.factors.shape[1] if self.loadings else p, rows)
        )
        if self.finite:  # centre on the mean of all members; the unobserved need only their sum
            sums = np.add.reduceat(noise, units.bounds[:-1], axis=1)
            sums += np.sqrt(members - sizes) * standard_normal(stream, sums.shape)
            noise -= np.repeat(sums / members, sizes, axis=1)
        if shape := self.within_shape:
            fill_rows(shape.root, noise, np.zeros(centres.shape), sizes, out, first)
            np.add(shape.bent(scores), np.repeat(centres, sizes, axis=1), out=scores)
        else:
            fill_rows(self.within, noise[:p], centres, sizes, out, first)
        if 1 in self.binary:
            self.binary[1].impose(stream, scores)
        if self.loadings:
            factors, means, effects, _ = self.loadings
            departures = np.repeat(standard_normal(stream, (len(means), len(sizes))), sizes, axis=1)
            scores += effects @ (departures * (factors @ noise + means))


class SlopeSampler(Sampler):
    """Draws level 2 with its random slopes, and then each equation of level 1 in turn."""

    def __init__(
        self, settings: SyntaxPopulation, moments: GroupModel, items: tuple[str, ...]
    ) -> None:
        for key in sorted(
            settings.stated().keys() & {"aggregation", "kurtosis", "loading_sd", "skewness"}
        ):
            if getattr(settings, key):
                raise InputError(f"{key} does not support rv() and whole(). Remove it.")
        super().__init__(settings, moments, items)
        self.equations = SlopeEquations(moments.table, items)
        self.roots = [
            semidefinite_root(matrix.copy())
            for matrix in (self.equations.residual, self.equations.covariance)
        ]

    @property
    def law(self) -> tuple[bytes, ...]:
        """The scores are normal unless a slope varies."""
        slopes = [path.slope for path in self.equations.paths if path.slope is not None]
        return (b"slopes" * bool(self.roots[1][slopes].any()),)

    def fill(self, stream: np.random.Generator, units: Units, out: Floats, first: int) -> None:
        equations, sizes = self.equations, units.sizes
        rows = int(sizes.sum())
        between = self.roots[1] @ standard_normal(stream, (len(equations.mean), len(sizes)))
        between += equations.mean[:, None]
        if 2 in self.binary:
            self.binary[2].impose(stream, between)
        within = self.roots[0] @ standard_normal(stream, (len(equations.intercept), rows))
        within += equations.intercept[:, None]
        parts = between[: len(self.mean)].repeat(sizes, axis=1)
        for outcome, predictor, value, slope, whole in equations.paths:
            values = within[predictor] + parts[predictor] if whole else within[predictor]
            within[outcome] += values * (value if slope is None else between[slope].repeat(sizes))
        out[0, first : first + rows] = np.arange(1, len(sizes) + 1).repeat(sizes)
        np.add(within[: len(parts)], parts, out=out[1:, first : first + rows])
