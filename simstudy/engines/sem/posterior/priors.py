"""The priors of a model's parameters, by default in units that the items' SDs give."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space
from scipy.sparse.csgraph import connected_components

from simstudy.core import Bools, Floats, InputError, Ints
from simstudy.engines.sem.model.jacobian import moment_slopes
from simstudy.engines.sem.model.means import centred_items
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.posterior.coordinates import LOG, PLAIN, SQUARE, Matrix, Prior, Sides
from simstudy.models.lavaan.bayesian import check_prior_name
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.numerics.mcmc.settings import FLAT, ChainSettings

COEFFICIENT_SD = 10.0  # of the normal prior of a path or a mean, in units
LOADING_SD = 2.5  # of a loading's; also of a covariance's, outside a block
SD_SCALE = 2.5  # of the half-normal prior of a standard deviation
LKJ = 1.0  # uniform, since the between parts of items often correlate highly
Variable = tuple[str, int, str]  # its group, level and name


def _ends(row: Parameter) -> tuple[Variable, Variable]:
    _, _, a, b = row.key
    return (row.group, row.level, a), (row.group, row.level, b)


class Covarying(NamedTuple):
    """Variables that covary. A latent predictor does so with the covariates beside it."""

    places: Ints  # each cell's among the free parameters, or -1
    fixed: Floats
    held: Ints  # each cell's among the covariates' moments, or -1

    def among(self, chosen: Bools) -> "Covarying":
        return Covarying._make(own[np.ix_(chosen, chosen)] for own in self)

    def matrix(self, moments: Floats) -> Matrix:
        """Fill in a data set's held `moments`."""
        fixed = self.fixed.copy()
        fixed[self.held >= 0] = moments[self.held[self.held >= 0]]
        return Matrix(self.places, fixed)


class Priors:
    """What the priors are for any data set."""

    def __init__(self, structure: Structure, settings: ChainSettings) -> None:
        self.structure, self.settings = structure, settings
        rows = enumerate(structure.table.rows)
        numbers = structure.numbers.tolist()
        self.rows = [(row, numbers[i]) for i, row in rows if i not in structure.held]
        self.places = {row.name: k for row, k in self.rows if k >= 0}

    def check_stated(self) -> None:
        structure, named = self.structure, dict[int, str]()
        for name, stated in self.settings.priors.items():
            check_prior_name(name, [row for row, k in self.rows if k >= 0])
            k = self.places[name]
            if self.settings.priors[named.setdefault(k, name)] != stated:
                raise InputError(f"'{named[k]}' and '{name}' are tied. Give them one prior.")
            if k in structure.variances and stated.mean <= 0:
                raise InputError(f"the prior of the variance '{name}' needs a mean above 0.")
            if k in structure.intercepts and centred_items(structure).any():
                raise InputError(
                    f"beside observed predictors, '{name}' has no prior of its own. Remove it."
                )
        if self.settings.lkj and not self._under_lkj.any():
            raise InputError(
                "lkj is for variables that all covary freely, with no stated prior on their "
                "covariances, and this model has none. Remove lkj."
            )

    @cached_property
    def unidentified(self) -> list[str]:
        """The parameters that neither the moments, at a generic point, nor stated priors fix."""
        structure = self.structure
        theta = np.random.default_rng(0).uniform(0.5, 1, (1, structure.size))
        slopes = moment_slopes(structure, theta / np.sqrt(len(structure.items)))[0]
        sizes = np.linalg.norm(slopes, axis=0)
        stated = np.eye(structure.free)[[self.places[name] for name in self.settings.priors]]
        information = np.vstack([slopes / np.where(sizes > 0, sizes, 1), stated])
        flat = null_space(np.linalg.qr(information, mode="r"), rcond=1e-10)
        return [structure.names[k] for k in np.flatnonzero(np.linalg.norm(flat, axis=1) > 1e-6)]

    @cached_property
    def _unit_powers(self) -> Floats:
        """Return M such that the parameters' log units are M (the items' log SDs, 1).

        A factor's unit is the one that best agrees with its fixed values and its ties.
        """
        items = self.structure.items
        ends = (end for row, _ in self.rows for end in _ends(row))
        latent = list(dict.fromkeys(end for end in ends if end[2] and end[2] not in items))
        basis = np.eye(len(latent) + len(items) + 1)

        def of(end: Variable) -> Floats:
            return basis[
                len(latent) + items.index(end[2]) if end[2] in items else latent.index(end)
            ]

        units, equations = dict[int, Floats](), [0 * basis[0]]
        for row, k in self.rows:
            a, b = _ends(row)
            unit = of(a) if row.op == "~1" else of(a) + of(b) * (1 if row.op == "~~" else -1)
            if k >= 0:
                equations.append(unit - units.setdefault(k, unit))
            elif row.value and row.op != "~1":
                equations.append(unit - np.log(abs(row.value)) * basis[-1])
        unknown, known = np.hsplit(np.array(equations), [len(latent)])
        solved = np.vstack([-np.linalg.pinv(unknown) @ known, np.eye(len(items) + 1)])
        return np.array([units[k] for k in range(self.structure.free)]) @ solved

    @cached_property
    def _matrices(self) -> tuple[Covarying, Floats, Covarying]:
        """Return the blocks whose covariances are all free, each row's block size, and the rest."""
        cells = [(*_ends(row), k, row.value) for row, k in self.rows if row.op == "~~"]
        cells = [cell for cell in cells if cell[3] != 0]
        names = list(dict.fromkeys(end for a, b, *_ in cells if a != b for end in (a, b)))
        places, fixed = np.full((len(names),) * 2, -1), np.zeros((len(names),) * 2)
        for a, b, k, value in cells:
            if a in names:
                both = [names.index(a), names.index(b)]
                places[both, both[::-1]], fixed[both, both[::-1]] = k, value or 0.0
        held = np.full(places.shape, -1)
        for k, row in enumerate(self.structure.table.rows[i] for i in self.structure.held):
            if row.op == "~~" and set(_ends(row)) <= set(names):
                both = [names.index(end) for end in _ends(row)]
                held[both, both[::-1]] = k
        uses = Counter(k for _, k in self.rows)
        alone = np.array([k >= 0 and uses[k] == 1 for k in places.flat], bool).reshape(fixed.shape)
        alone |= np.eye(len(names), dtype=bool)
        block = connected_components((places >= 0) | (fixed != 0))[1]
        together = block[:, None] == block
        whole = ~np.isin(block, block[(together & ~alone).any(axis=1)])
        every = Covarying(places, fixed, held)
        return every.among(whole), together.sum(axis=1)[whole].astype(float), every.among(~whole)

    @cached_property
    def _stated_covariances(self) -> Bools:
        """The blocks' cells, off the diagonal, that have a prior of their own."""
        places = self._matrices[0].places
        stated = np.isin(places, [self.places[name] for name in self.settings.priors])
        return stated & ~np.eye(len(places), dtype=bool)

    @cached_property
    def _under_lkj(self) -> Bools:
        """The variables of the blocks in which no covariance has a prior of its own."""
        places = self._matrices[0].places
        together = (places >= 0) | np.eye(len(places), dtype=bool)
        return np.asarray(~(together & self._stated_covariances.any(axis=1)).any(axis=1))

    def for_data(self, means: Floats, sds: Floats, held: Floats) -> Prior:
        """Return the prior of a data set with these items' means and SDs, and `held` moments."""
        structure, flat = self.structure, self.settings.prior == "flat"
        unit = np.exp(self._unit_powers @ np.r_[np.log(sds), 1])
        units = unit * (FLAT if flat else 1)
        whole, sizes, others = self._matrices
        blocks, loose = whole.matrix(held), others.matrix(held)
        ops = np.array([row.op for row in structure.rows_of.values()])
        width = np.where((ops == "=~") | (ops == "~~"), LOADING_SD, COEFFICIENT_SD) * units
        width[structure.intercepts] *= 1 + np.abs(means / sds).max()
        mean, precision, shape, rate = np.zeros((4, structure.free))
        precision[:] = width**-2
        precision[blocks.places[blocks.places >= 0]] = 0
        kind, variances = np.full(structure.free, PLAIN), structure.variances
        kind[variances] = LOG if flat else SQUARE
        precision[variances] = 0
        shape[variances] = 1.0 if flat else 0.5
        rate[variances] = 0.5 / (SD_SCALE**2 * units[variances] * (FLAT if flat else 1))
        for k, size in zip(np.diag(blocks.places), sizes, strict=True):
            if k >= 0:  # under "flat", this shape makes the prior uniform over a block's matrices
                kind[k], shape[k] = LOG, (size + 1) / 2 if flat else 0.5
        for name, stated in self.settings.priors.items():
            if (k := self.places[name]) in variances:
                kind[k] = LOG
                shape[k], rate[k] = stated.gamma
            else:
                mean[k], precision[k] = stated.normal
        # A uniform correlation gives its covariance the density 1 / (s1 s2), which a stated prior
        # takes the place of. The shapes of "flat" have taken it out already.
        with_own = {self.places[name] for name in self.settings.priors}
        for k, stated_cells in zip(np.diag(blocks.places), self._stated_covariances, strict=True):
            if k >= 0 and (k in with_own or not flat):
                shape[k] += stated_cells.sum() / 2
        power = sizes + 2 * np.where(self._under_lkj, self.settings.lkj or LKJ, LKJ) - 1
        space = structure.space(False)
        bounds = space.lower, space.upper
        sides = Sides(np.zeros((0, structure.free)), np.zeros((0, structure.free), bool))
        return Prior(kind, unit, mean, precision, shape, rate, *bounds, blocks, power, loose, sides)
