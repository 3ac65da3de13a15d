"""Populations of up to three levels and any number of groups, as lavaan syntax with values."""

import re
from collections.abc import Collection, Hashable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from simstudy.core import Batch, Columns, Deferred, Floats, Ints, Memo, Settings, Streams
from simstudy.core.errors import InputError, located
from simstudy.engines.sem.observed.reduction import Drawn
from simstudy.engines.sem.observed.sites import site_sizes
from simstudy.engines.sem.population.answers import Answers
from simstudy.engines.sem.population.draws import ByRows, ByStatistics
from simstudy.engines.sem.population.latent_scores import Sampler, SlopeSampler, Units
from simstudy.engines.sem.population.moments import (
    GroupModel,
    dependent,
    in_group,
    moments_by_group,
    population_of_syntax,
    standardised_syntax,
)
from simstudy.engines.sem.population.settings import ConfiguralPopulation, SyntaxPopulation
from simstudy.engines.sem.settings import CLUSTER, GROUP, SITE
from simstudy.models.lavaan.syntax.slopes import drawn_variables, has_slopes, is_whole
from simstudy.models.lavaan.syntax.table import Table
from simstudy.sampling.sizes import MAX_VALUES, are_drawn, check_sizes, mean_size, members


@lru_cache(maxsize=256)
def _token(form: Hashable) -> object:
    """Return a token for a form, which is quicker to compare."""
    return object()


class Group:
    """One group's clusters. A single level is drawn as one cluster without variance."""

    def __init__(
        self, settings: SyntaxPopulation, label: str, moments: GroupModel, items: tuple[str, ...]
    ) -> None:
        rows = settings.in_group("rows", label)
        self.sites = settings.in_group("sites", label)
        self.count = 1 if rows else settings.in_group("clusters", label)  # in each site, if any
        self.clusters = round(self.sites * mean_size(self.count)) if self.sites else self.count
        self.size = rows or settings.in_group("cluster_size", label)
        self.ratio = settings.sampling_ratio
        self.drawn = are_drawn(self.size) or are_drawn(self.count)
        self.typical_sites = self._typical_sites() if self.sites else None
        check_sizes("cluster_size", self.size, self.clusters)
        if are_drawn(self.size):
            self.typical, whole = self.sizes(10_000, np.random.default_rng(0))
        else:
            listed = len(getattr(self.size, "values", ()))
            self.typical, whole = self.sizes(min(self.clusters, max(100_000, listed)))
        self.whole = whole
        self.rows = float(self.typical.mean() * self.clusters)
        sampler = SlopeSampler if has_slopes(moments.table.rows) else Sampler
        self.scores = sampler(settings, moments, items)
        sizes = self.typical.tobytes(), whole.tobytes() * self.scores.finite
        sites = (self.sites, repr(self.count)) if self.sites else None
        self.law = label, self.clusters, hash((sizes, self.scores.law)), sites
        if self.scores.finite and (self.typical == whole).all():
            lower = moments.table.at(1).observed + moments.table.at(2).observed
            for name in filter(lower.__contains__, dependent(moments.between, items)):
                raise InputError(
                    f"with every member of finite clusters observed, the cluster means of '{name}' "
                    "are constant or a linear function of the others. Give it a positive between "
                    "residual variance, or use a sampling_ratio below 1."
                )

    def _typical_sites(self) -> Ints:
        """Return the numbers of clusters in up to 10,000 sites, and count the clusters exactly."""
        check_sizes("clusters", self.count, self.sites, "sites")
        if are_drawn(self.count):
            counts = members(self.count, 10_000, np.random.default_rng(0))
        else:
            counts = members(self.count, min(self.sites, 10**6))
            self.clusters = round(counts.mean() * self.sites)
        if counts.max() == 1:
            raise InputError(
                "with one cluster in each site, the two cannot be told apart. Raise clusters, or "
                "draw two levels."
            )
        return np.asarray(counts[:10_000], np.int64)

    @property
    def in_sites(self) -> tuple[Floats, Ints]:
        """Typical clusters' sizes, and the bounds of their sites."""
        assert self.typical_sites is not None
        counts = self.typical_sites[: 10**6 // self.typical_sites.max() + 1]
        return np.resize(1.0 * self.typical, counts.sum()), np.r_[0, np.cumsum(counts)]

    def units(self, stream: Any = None) -> Units:
        """Return the sizes of one data set. Those that are drawn need `stream`."""
        if not self.sites:
            return Units(*self.sizes(self.clusters, stream))
        sites = members(self.count, self.sites, stream).astype(np.int64)
        return Units(*self.sizes(int(sites.sum()), stream), sites)

    def sizes(self, clusters: int, stream: Any = None) -> tuple[Ints, Ints]:
        """Return how many members each cluster has observed, and in all."""
        whole = members(self.size, clusters, stream)
        # Half rounds up, also where the product falls a hair short of it, as 50 * 0.29 does.
        observed = np.floor(whole * self.ratio * (1 + 1e-12) + 0.5)
        return np.maximum(observed, 1).astype(np.int64), whole

    @cached_property
    def fixed_units(self) -> Units:
        return self.units()


class SemPopulation:
    """Clusters with scores of their own, whose members vary around them."""

    def __init__(self, text: str, settings: SyntaxPopulation) -> None:
        labels, chosen = settings.labels, settings.standardized
        if chosen:
            text = standardised_syntax(
                text, labels, tuple(chosen) if isinstance(chosen, list) else chosen
            )
        self.text, self.settings = text, settings
        table, self.levels = population_of_syntax(text, labels)
        self.items, self.has_slopes = drawn_variables(table), has_slopes(table.rows)
        self.groups: dict[str, GroupModel] = {}  # by label, of the scores as they are drawn
        self.columns = (GROUP,) * bool(labels) + (SITE, CLUSTER)[3 - self.levels :] + self.items
        self._groups: list[Group] = []
        self.rows = 0.0
        self.memo = Memo()  # for the models that ask it the same
        for label, moments in moments_by_group(text, labels).items():
            with located(in_group(label)):
                self._groups.append(Group(settings, label, moments, self.items))
            self.groups[label] = self._groups[-1].scores.as_drawn(moments, self.items)
            self.rows += self._groups[-1].rows
            if self.rows * len(self.columns) > MAX_VALUES:
                raise InputError(
                    f"{self.rows:,.0f} rows are over the limit of {MAX_VALUES:,} values in a data "
                    f"set. Use fewer {'or smaller clusters' if self.levels > 1 else 'rows'}."
                )
        self.answers = Answers(settings, next(iter(self.groups.values())), self.items)
        self._by_statistics = settings.by_statistics and not self.has_slopes

    @cached_property
    def added_covariates(self) -> set[str]:
        """The variables that `add` brings into a preset, and that indicate no factor."""
        if not isinstance(self.settings, ConfiguralPopulation):
            return set()
        rows = population_of_syntax(self.text, self.settings.labels)[0].rows
        return set(self.items) - {row.rhs for row in rows if row.op == "=~"}

    @cached_property
    def sizes_by_group(self) -> dict[str, Ints]:
        """Typical numbers of observed members, in up to 100,000 clusters. A lone row counts 1."""
        return {
            label: group.typical if self.levels > 1 else np.ones(min(group.size, 10**5), np.int64)
            for label, group in zip(self.groups, self._groups, strict=True)
        }

    @cached_property
    def site_sizes(self) -> Floats:
        """Each group's typical `site_sizes`, (groups, 3, 1)."""
        each = (group.in_sites for group in self._groups)
        return np.array([site_sizes(n, edges, np.array([0, len(edges) - 1])) for n, edges in each])

    @cached_property
    def rows_in_sites(self) -> Floats:
        """Each group's harmonic mean number of rows in a site, (groups, 1)."""
        each = (group.in_sites for group in self._groups)
        return np.array([[1 / np.mean(1 / np.add.reduceat(n, edges[:-1]))] for n, edges in each])

    @cached_property
    def singletons(self) -> bool:
        """Whether every cluster has one member observed."""
        return self.levels > 1 and all(group.typical.max() == 1 for group in self._groups)

    @cached_property
    def members(self) -> frozenset[int | None]:
        """The least and the greatest size of finite clusters; None stands for latent ones."""
        if self.settings.aggregation != "finite":
            return frozenset([None])
        sizes = np.concatenate([group.whole for group in self._groups])
        return frozenset([int(sizes.min()), int(sizes.max())])

    @property
    def normal(self) -> bool:
        """Whether the scores are normal, given any binary covariates."""
        return not any(any(group.scores.law) for group in self._groups)

    def is_linear(self, names: Collection[str]) -> bool:
        """Say whether the regressions of these variables are linear, as normal ones are."""
        omits_binary = bool(self.settings.binary.keys() - set(names))
        return self.normal and not omits_binary and self.answers.changed.isdisjoint(names)

    @property
    def tables(self) -> dict[str, Table]:
        return {label: own.table for label, own in self.groups.items()}

    @cached_property
    def _manner(self) -> Hashable:
        """What true values depend on, beside the parameters and the sizes of finite clusters."""
        scores = tuple(zip(self.groups, (group.scores.law for group in self._groups), strict=True))
        return scores, self.answers.law, self.singletons, *self.settings.binary

    @cached_property
    def law(self) -> Hashable:
        """All that true values and nulls depend on, which few of the sizes are."""
        return self.text, self.members, self._manner

    @cached_property
    def form(self) -> Hashable:
        """What is equal for populations whose true values can be found together."""
        if self.has_slopes:
            return self.law
        rows = (row for table in self.tables.values() for row in table.rows)
        return _token((*[(row[:5], row.group) for row in rows], self.items, self._manner))

    @property
    def facts(self) -> Settings:
        """The mean number of members observed; to two digits where sizes are drawn."""
        if self.levels == 1:
            return {}
        clusters = sum(group.clusters for group in self._groups)
        n = float(sum(g.typical.mean() * (g.clusters / clusters) for g in self._groups))
        drawn = any(are_drawn(group.size) for group in self._groups)
        return {"cluster_n": float(f"{n:.2g}") if drawn else round(n, 2)}

    @property
    def distribution(self) -> Any:
        groups = (group.law for group in self._groups)
        return self.text, self.answers.law, *groups, *map(repr, self.settings.binary.items())

    def describe(self) -> str:
        """Return the syntax, and below it the variances that it leaves to their default."""
        rows = population_of_syntax(self.text, self.settings.labels)[0].rows
        unstated = (row for row in rows if row.is_variance and not row.line)
        assumed = (row._replace(group="").name for row in unstated if not is_whole(row.lhs))
        names = ", ".join(dict.fromkeys(assumed))
        return f"{self.text}\n# Not stated, so assumed to be 1: {names}" if names else self.text

    @property
    def layout(self) -> Hashable:
        """What is equal for populations whose batches can be joined."""
        return self.columns, self.levels, tuple(self.groups), bool(self.answers.missing)

    def draw(self, streams: Streams) -> Batch:
        sizes = [
            [g.units(streams[r]) if g.drawn else g.fixed_units for g in self._groups]
            for r in range(len(streams))
        ]
        scores = [group.scores for group in self._groups]
        codes, labels = self._group_codes
        p = len(self.items)
        draws = (
            ByStatistics(streams, sizes, scores)
            if self._by_statistics
            else ByRows(streams, sizes, scores, self.answers)
        )
        numbered = tuple(name for name in self.columns[:-p] if name not in labels)

        def rows() -> Columns:
            return Columns(draws.table(len(self.columns), codes), draws.offsets, labels)

        if self.levels == 1 or self.answers.missing:
            return Batch(self.columns, rows(), numbered, streams=streams)
        clusters = sum(group.clusters for group in self._groups)
        weight = (p + 2) / 2 * (1 + self._by_statistics) * clusters  # a row for p + 2 statistics
        data = Deferred(np.diff(draws.offsets), rows, weight)
        sites = (lambda: draws.sites) if self.levels == 3 else None
        drawn = Drawn(self.items, tuple(self.groups), lambda: draws.clusters, sites)
        return Batch(self.columns, data, numbered, streams=streams, statistics=drawn)

    @cached_property
    def _group_codes(self) -> tuple[list[int], dict[str, Any]]:
        """Return the values of the column `group`, coded as those of a data frame would be."""
        labels = self.settings.labels
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", label) for label in labels):
            return list(map(int, labels)), {}
        names, codes = np.unique(np.array(labels, object), return_inverse=True)
        return codes.tolist(), {GROUP: names}
