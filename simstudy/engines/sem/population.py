"""Two-level normal populations, given as lavaan syntax with values."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Batch, Columns, Floats, InputError, Ints, Settings
from simstudy.engines.sem import ram
from simstudy.engines.sem.population_settings import SyntaxPopulation
from simstudy.numerics.compiled import kernel
from simstudy.sampling.sizes import MAX_VALUES, are_drawn, check_sizes, members
from simstudy.syntax.parser import parse
from simstudy.syntax.table import Table, population_table

CLUSTER = "cluster"


class Moments(NamedTuple):
    table: Table
    mean: Floats
    within: Floats
    between: Floats


@lru_cache(maxsize=1024)
def moments_of(text: str) -> Moments:
    """Return the moments of the observed variables; one is constant where it is not named."""
    syntax = parse(text)
    table = population_table(syntax)
    if syntax.levels != 2:
        raise InputError(
            "the syntax needs a 'level: 1' and a 'level: 2' block. Single-level populations are "
            "not available in this version."
        )
    if CLUSTER in table.observed:
        raise InputError(f"'{CLUSTER}' names the column of cluster numbers. Rename that variable.")
    for row in table.rows:
        if row.is_variance and row.value is not None and row.value < 0:
            raise InputError(f"the variance {row.name} = {row.value:g} is negative. Use 0 or more.")
    p, parts = len(table.observed), []
    for level, matrices in enumerate(ram.build(table, table.observed), 1):
        covariance, mean, proper = (x[0] for x in ram.implied_moments(matrices, np.empty((1, 0))))
        if not proper:
            raise InputError(
                f"the variances and covariances at level {level} are impossible: their matrix is "
                "not positive semidefinite. Use smaller covariances."
            )
        if not np.abs(covariance).max(initial=0) < 1e100:
            raise InputError(
                f"the paths at level {level} imply infinite variances. Use smaller ones."
            )
        parts.append((mean[:p], covariance[:p, :p]))
    moments = Moments(table, parts[0][0] + parts[1][0], parts[0][1], parts[1][1])
    _check_definite(moments)
    return moments


def _check_definite(moments: Moments) -> None:
    table, _, within, between = moments
    for matrix, names, where in (
        (within, table.at(1).observed, "within clusters"),
        (within + between, table.observed, "in the cluster means"),
    ):
        for name, pivot in zip(
            table.observed, np.diag(semidefinite_root(matrix.copy())), strict=True
        ):
            if pivot == 0 and name in names:
                raise InputError(
                    f"{where}, '{name}' is constant or a linear function of the other variables. "
                    "Give it a positive residual variance."
                )


@kernel
def semidefinite_root(matrix: Floats) -> Floats:
    """Return a lower triangular L with L L' = matrix. A dependent variable gets a zero column."""
    root = np.zeros(matrix.shape)
    for j in range(len(matrix)):
        for i in range(j, len(matrix)):
            rest = matrix[i, j]
            for k in range(j):
                rest -= root[i, k] * root[j, k]
            if i == j and not rest > 1e-13 * matrix[j, j]:
                break
            root[i, j] = np.sqrt(rest) if i == j else rest / root[j, j]
    return root


@kernel
def fill_rows(
    within_root: Floats, noise: Floats, centres: Floats, sizes: Ints, out: Floats, first: int
) -> None:
    """Write the cluster numbers to out[0] and centres + L noise to out[1:], from row `first`."""
    p, rows = noise.shape
    for i in range(p + 1):
        column, t = out[i, first : first + rows], 0
        for j in range(len(sizes)):
            members, value = column[t : t + sizes[j]], centres[i - 1, j] if i else j + 1.0
            for member in range(len(members)):
                members[member] = value
            t += sizes[j]
        for k in range(i):
            weight, source = within_root[i - 1, k], noise[k]
            for t in range(rows):
                column[t] += weight * source[t]


class SemPopulation:
    """Clusters with normal scores, whose members are independent normal draws around them."""

    def __init__(self, text: str, settings: SyntaxPopulation) -> None:
        self.text, self.settings = text, settings
        self.moments = moments_of(text)
        self.groups = {"": self.moments}  # by label
        self.coarsened = False  # whether the items are Likert answers, in other units
        self.items = self.moments.table.observed
        self.columns = (CLUSTER, *self.items)
        self.random_sizes = are_drawn(settings.cluster_size)
        check_sizes("cluster_size", settings.cluster_size, settings.clusters)
        if self.random_sizes:
            self.typical_sizes = self.sizes(10_000, np.random.default_rng(0))
        else:
            self.typical_sizes = self.sizes(min(settings.clusters, 100_000))
        self.rows = float(self.typical_sizes.mean() * settings.clusters)
        if self.rows * len(self.columns) > MAX_VALUES:
            raise InputError(
                f"a data set of {self.rows:,.0f} rows is over the limit of {MAX_VALUES:,} values. "
                "Use fewer or smaller clusters."
            )

    @property
    def facts(self) -> Settings:
        """The mean number of members observed; to two digits where sizes are drawn."""
        n = float(self.typical_sizes.mean())
        return {"cluster_n": float(f"{n:.2g}") if self.random_sizes else round(n, 2)}

    @property
    def distribution(self) -> Any:
        return self.text, self.settings.clusters, hash(self.typical_sizes.tobytes())

    def describe(self) -> str:
        return self.text

    def sizes(self, clusters: int, stream: Any = None) -> Ints:
        """Return how many members of each cluster are observed. Drawn sizes need `stream`."""
        whole = members(self.settings.cluster_size, clusters, stream)
        # Half rounds up, also where the product falls a hair short of it, as 50 * 0.29 does.
        observed = np.floor(whole * self.settings.sampling_ratio * (1 + 1e-12) + 0.5)
        return np.maximum(observed, 1).astype(np.int64)

    def draw(self, streams: Sequence[np.random.Generator]) -> Batch:
        p, clusters = len(self.items), self.settings.clusters
        if self.random_sizes:
            sizes = [self.sizes(clusters, stream) for stream in streams]
        else:
            sizes = [self.sizes(clusters)] * len(streams)
        offsets = np.cumsum([0, *(n.sum() for n in sizes)])
        values = np.empty((p + 1, offsets[-1]))
        _, mean, *covariances = self.moments
        within, between = (semidefinite_root(matrix.copy()) for matrix in covariances)
        for r, stream in enumerate(streams):
            centres = mean[:, None] + between @ stream.standard_normal((p, clusters))
            noise = stream.standard_normal((p, offsets[r + 1] - offsets[r]))
            fill_rows(within, noise, centres, sizes[r], values, offsets[r])
        return Batch(self.columns, Columns(values, offsets, {}), whole_numbers=(CLUSTER,))
