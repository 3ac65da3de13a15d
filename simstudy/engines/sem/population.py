"""Populations of one or two levels and any number of groups, given as lavaan syntax with values."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Batch, Columns, Deferred, Floats, InputError, Ints, Settings
from simstudy.engines.sem.population_answers import Answers
from simstudy.engines.sem.population_moments import (
    CLUSTER,
    GROUP,
    Moments,
    dependent,
    in_group,
    moments_by_group,
    population_of_syntax,
    standardised_syntax,
)
from simstudy.engines.sem.population_scores import Scores
from simstudy.engines.sem.population_settings import SyntaxPopulation
from simstudy.sampling.sizes import MAX_VALUES, are_drawn, check_sizes, members
from simstudy.sampling.wishart import Summary, rows_of


class Drawn(NamedTuple):
    """The statistics of a batch whose rows are deferred."""

    items: tuple[str, ...]
    groups: dict[str, tuple[Summary, ...]]  # by label, those of each data set


class Group:
    """One group's clusters. A single level is drawn as one cluster without variance."""

    def __init__(
        self, settings: SyntaxPopulation, label: str, moments: Moments, items: tuple[str, ...]
    ) -> None:
        rows = settings.in_group("rows", label)
        self.clusters = 1 if rows else settings.in_group("clusters", label)
        self.size = rows or settings.in_group("cluster_size", label)
        self.ratio, self.drawn = settings.sampling_ratio, are_drawn(self.size)
        check_sizes("cluster_size", self.size, self.clusters)
        if self.drawn:
            self.typical, whole = self.sizes(10_000, np.random.default_rng(0))
        else:
            listed = len(getattr(self.size, "values", ()))
            self.typical, whole = self.sizes(min(self.clusters, max(100_000, listed)))
        self.rows = float(self.typical.mean() * self.clusters)
        self.scores = Scores(settings, moments, items)
        sizes = self.typical.tobytes(), whole.tobytes() * self.scores.finite
        self.law = label, self.clusters, hash((sizes, self.scores.law))
        if self.scores.finite and (self.typical == whole).all():
            for name in dependent(moments.between, items):
                raise InputError(
                    f"with every member of finite clusters observed, the cluster means of '{name}' "
                    "are constant or a linear function of the others. Give it a positive between "
                    "residual variance, or use a sampling_ratio below 1."
                )

    def sizes(self, clusters: int, stream: Any = None) -> tuple[Ints, Ints]:
        """Return how many members each cluster has observed, and in all."""
        whole = members(self.size, clusters, stream)
        # Half rounds up, also where the product falls a hair short of it, as 50 * 0.29 does.
        observed = np.floor(whole * self.ratio * (1 + 1e-12) + 0.5)
        return np.maximum(observed, 1).astype(np.int64), whole

    @cached_property
    def fixed_sizes(self) -> tuple[Ints, Ints]:
        return self.sizes(self.clusters)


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
        self.items = table.observed
        self.groups = moments_by_group(text, labels)  # by label
        self.columns = (GROUP,) * bool(labels) + (CLUSTER,) * (self.levels == 2) + self.items
        self._answers = Answers(settings, next(iter(self.groups.values())), self.items)
        self._groups: list[Group] = []
        self.rows = 0.0
        for label, moments in self.groups.items():
            try:
                self._groups.append(Group(settings, label, moments, self.items))
            except InputError as error:
                raise InputError(f"{in_group(label)}{error}") from None
            self.rows += self._groups[-1].rows
            if self.rows * len(self.columns) > MAX_VALUES:
                raise InputError(
                    f"{self.rows:,.0f} rows are over the limit of {MAX_VALUES:,} values in a data "
                    f"set. Use fewer {'or smaller clusters' if self.levels == 2 else 'rows'}."
                )
        self.coarsened = self._answers.coarsened  # the Likert items, which are in other units
        self.answer_scales = tuple(self._answers.scales)

    @cached_property
    def sizes_by_group(self) -> dict[str, Ints]:
        """Typical numbers of observed members, in up to 100,000 clusters. A lone row counts 1."""
        return {
            label: group.typical if self.levels == 2 else np.ones(min(group.size, 10**5), np.int64)
            for label, group in zip(self.groups, self._groups, strict=True)
        }

    @cached_property
    def typical_sizes(self) -> Ints:
        return np.concatenate(list(self.sizes_by_group.values()))

    @property
    def facts(self) -> Settings:
        """The mean number of members observed; to two digits where sizes are drawn."""
        if self.levels == 1:
            return {}
        clusters = sum(group.clusters for group in self._groups)
        n = float(sum(g.typical.mean() * (g.clusters / clusters) for g in self._groups))
        drawn = any(group.drawn for group in self._groups)
        return {"cluster_n": float(f"{n:.2g}") if drawn else round(n, 2)}

    @property
    def distribution(self) -> Any:
        return self.text, self._answers.law, *(group.law for group in self._groups)

    def describe(self) -> str:
        return self.text

    def draw(self, streams: Sequence[np.random.Generator]) -> Batch:
        sizes = [
            [g.sizes(g.clusters, stream) if g.drawn else g.fixed_sizes for g in self._groups]
            for stream in streams
        ]
        lengths = np.array([[observed.sum() for observed, _ in own] for own in sizes])
        whole_numbers = tuple(
            name for name in self.columns[: -len(self.items)] if name not in self._group_codes[1]
        )
        if not self.settings.by_statistics:

            def fill(r: int, g: int, out: Floats, first: int) -> None:
                self._groups[g].scores.fill(streams[r], *sizes[r][g], out, first)
                scores = out[1:, first : first + lengths[r, g]]
                self._answers.record(streams[r], scores, sizes[r][g][0])

            return Batch(self.columns, self._laid_out(lengths, fill), whole_numbers)

        drawn = [
            [
                group.scores.summary(stream, *size)
                for group, size in zip(self._groups, own, strict=True)
            ]
            for stream, own in zip(streams, sizes, strict=True)
        ]

        def expand(r: int, g: int, out: Floats, first: int) -> None:
            own, size = out[:, first : first + lengths[r, g]], drawn[r][g].size
            own[0], own[1:] = (
                np.repeat(np.arange(len(size)) + 1, size),
                rows_of(streams[r], drawn[r][g]),
            )

        weight = 5.0 * len(self.items) * sum(group.clusters for group in self._groups)
        data = Deferred(lengths.sum(axis=1), lambda: self._laid_out(lengths, expand), weight)
        batch = Batch(self.columns, data, whole_numbers)
        batch.shared[Drawn] = Drawn(
            self.items, dict(zip(self.groups, zip(*drawn, strict=True), strict=True))
        )
        return batch

    def _laid_out(self, lengths: Ints, fill: Callable[[int, int, Floats, int], None]) -> Columns:
        """Return the rows that `fill` writes for each data set and group, from a given row on."""
        offsets, (codes, labels) = np.r_[0, np.cumsum(lengths.sum(axis=1))], self._group_codes
        # The last rows of `values` are the cluster and the items. One level has no use for that
        # cluster: it is left out, or overwritten by the group.
        p = len(self.items)
        values = np.empty((max(len(self.columns), p + 1), offsets[-1]))
        out, first = values[-p - 1 :], 0
        for r, own in enumerate(lengths.tolist()):
            earlier = 0
            for g, length in enumerate(own):
                fill(r, g, out, first)
                if codes:
                    out[0, first : first + length] += earlier
                    values[0, first : first + length] = codes[g]
                first, earlier = first + length, earlier + self._groups[g].clusters
        return Columns(values[-len(self.columns) :], offsets, labels)

    @cached_property
    def _group_codes(self) -> tuple[list[int], dict[str, Any]]:
        """Return the values of the column `group`, coded as those of a data frame would be."""
        labels = self.settings.labels
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", label) for label in labels):
            return list(map(int, labels)), {}
        names, codes = np.unique(np.array(labels, object), return_inverse=True)
        return codes.tolist(), {GROUP: names}
