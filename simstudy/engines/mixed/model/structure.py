"""A formula's columns and parameters, once it is known which variables are factors."""

from typing import NamedTuple

import numpy as np

from simstudy.core import InputError, Ints
from simstudy.engines.mixed.model.residual import Residual, covariance_name
from simstudy.models.formula.columns import Column, Levels, column_name, columns_of
from simstudy.models.formula.parser import RESIDUAL, Formula

MAX_VARIANCES = 120


class Plan(NamedTuple):
    """The random part, for kernels. A slot is one random effect of one grouping."""

    bounds: Ints  # (K + 1,), grouping k has the slots bounds[k]:bounds[k + 1]
    blocks: Ints  # (B + 1,), likewise for each set of slots that covary
    pairs: Ints  # (A, 2), the slots i >= j of each variance and covariance


class Structure:
    """The fixed columns, the slots, and the names of the parameters."""

    def __init__(self, formula: Formula, levels: Levels) -> None:
        self.formula = formula
        self.levels = levels
        self.groupings = formula.groupings
        self.fixed = columns_of(formula.fixed, levels)[formula.is_ordinal :]  # thresholds replace 1
        self.slots: list[Column] = []
        self.owners: list[int] = []  # each slot's grouping
        bounds, blocks = [0], [0]
        for k, grouping in enumerate(self.groupings):
            for part in (part for part in formula.random if part.grouping == grouping):
                columns = columns_of(part.terms, levels)
                ends = range(len(self.slots) + 1, len(self.slots) + len(columns) + 1)
                blocks += ends[-1:] if part.correlated else ends
                self.slots += columns
                self.owners += [k] * len(columns)
            bounds.append(len(self.slots))
        self.blocks = [slice(*blocks[b : b + 2]) for b in range(len(blocks) - 1)]
        self.pairs = [
            (i, j)
            for block in self.blocks
            for j in range(block.start, block.stop)
            for i in range(j, block.stop)
        ]
        pairs = np.array(self.pairs, np.int64).reshape(-1, 2)
        self.plan = Plan(np.array(bounds), np.array(blocks), pairs)
        self.is_variance = pairs[:, 0] == pairs[:, 1]
        self.residual = Residual(formula, levels)
        has_residual = self.residual.has_one_variance or self.residual.is_latent
        self.has_shares = bool(self.groupings) and has_residual
        self.level_names = (*(":".join(grouping) for grouping in self.groupings), RESIDUAL)
        self.fixed_names = tuple(map(column_name, self.fixed))
        self.variance_names = (
            *(self.pair_name(*pair) for pair in self.pairs),
            *self.residual.names,
        )
        self.npar = len(self.fixed) + len(self.variance_names)
        self._check()

    def pair_name(self, i: int, j: int) -> str:
        return covariance_name(self.slots[j], self.slots[i], self.level_names[self.owners[i]])

    def names(self, explained: bool) -> tuple[str, ...]:
        """Return the parameters, and then those of the variance decomposition."""
        levels = self.level_names * self.has_shares
        return (
            *self.fixed_names,
            *self.variance_names,
            *(f"share({level})" for level in levels),
            *(f"icc({level})" for level in levels[:-1]),
            *(f"explained({level})" for level in levels if explained),
        )

    def _check(self) -> None:
        if len(self.pairs) > MAX_VARIANCES:
            raise InputError(
                f"the formula has {len(self.pairs):,} variances and covariances, over the limit of "
                f"{MAX_VARIANCES}. Use fewer random effects, or || for uncorrelated ones."
            )
        names = self.names(True)
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise InputError(
                f"the formula gives the parameter {twice} twice. Remove a term; (x | g) holds an "
                "intercept, and (0 + x | g) does not."
            )
