"""One batch's draws, as rows or as the statistics of clusters, each made when first asked for.

A two-level model needs only the statistics, and a batch's rows would not fit the processor's cache.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from simstudy.core import Floats, Ints, Streams
from simstudy.engines.sem.observed.classes import Clusters, reduce_into
from simstudy.engines.sem.population.answers import Answers
from simstudy.engines.sem.population.latent_scores import Sampler, Units
from simstudy.sampling.wishart import rows_of

Sizes = Sequence[Sequence[Units]]  # by data set and group


class Draws:
    """R data sets of G groups."""

    def __init__(
        self, streams: Sequence[np.random.Generator], sizes: Sizes, scores: Sequence[Sampler]
    ) -> None:
        self.streams, self.sizes, self.scores = streams, sizes, scores
        self.lengths = [[int(units.bounds[-1]) for units in own] for own in sizes]
        self.offsets, self.p = np.cumsum([0, *map(sum, self.lengths)]), len(scores[0].mean)

    def fill(self, r: int, g: int, out: Floats, first: int) -> None:
        """Write one group's cluster numbers and items, from the row `first`; groups in turn."""
        raise NotImplementedError

    def summarise(self, r: int, g: int, mean: Floats, scatter: Floats) -> None:
        """Write the means and scatters of one group's clusters. Groups come in turn."""
        raise NotImplementedError

    @cached_property
    def clusters(self) -> list[Clusters]:
        """Each group's statistics."""
        count, p, found = len(self.sizes), self.p, []
        for g in range(len(self.scores)):
            sizes = [own[g].sizes for own in self.sizes]
            size = np.concatenate(sizes, dtype=float)
            blanks = np.empty((len(size), p)), np.empty((len(size), p * (p + 1) // 2))
            found.append(Clusters(np.cumsum([0, *map(len, sizes)]), size, *blanks))
        for r in range(count):
            for g, (offsets, _, mean, scatter) in enumerate(found):
                own = slice(offsets[r], offsets[r + 1])
                self.summarise(r, g, mean[own], scatter[own])
        return found

    @cached_property
    def sites(self) -> list[Ints]:
        """Each group's bounds of the sites among its clusters."""
        groups = zip(*self.sizes, strict=True)
        return [np.cumsum(np.concatenate([[0], *(own.sites for own in group)])) for group in groups]

    def table(self, columns: int, codes: Sequence[int]) -> Floats:
        """Return all rows, in columns that end with the items and begin with any group `codes`."""
        # The last rows of `values` are the cluster and the items. One level has no use for that
        # cluster: it is left out, or overwritten by the group.
        values = np.empty((max(columns, self.p + 1), self.offsets[-1]))
        out, first = values[-self.p - 1 :], 0
        for r, own in enumerate(self.lengths):
            earlier = 0
            for g, length in enumerate(own):
                self.fill(r, g, out, first)
                if codes:
                    out[0, first : first + length] += earlier
                    values[0, first : first + length] = codes[g]
                first, earlier = first + length, earlier + len(self.sizes[r][g].sizes)
        if self.sizes[0][0].sites is not None:
            values[-self.p - 2] = np.concatenate([_site_numbers(own) for own in self.sizes])
        return values[-columns:]


def _site_numbers(groups: Sequence[Units]) -> Ints:
    """Return each row's site in one data set, counted through its groups."""
    sites = np.concatenate([own.sites for own in groups if own.sites is not None])
    sizes = np.concatenate([own.sizes for own in groups])
    return np.arange(1, len(sites) + 1).repeat(sites).repeat(sizes)


class ByRows(Draws):
    """Rows are drawn, and reduced at once. To be read, they are drawn again from the same state."""

    def __init__(
        self, streams: Streams, sizes: Sizes, scores: Sequence[Sampler], answers: Answers
    ) -> None:
        super().__init__(streams, sizes, scores)
        self.answers, self.items = answers, np.arange(1, self.p + 1)
        plain = not answers.missing and all(own.takes_only_normals for own in scores)
        self.words = streams.states if plain else None  # which spare making generators
        self.states = [] if self.words is not None else [own.bit_generator.state for own in streams]
        self.stream: Any = None

    def fill(self, r: int, g: int, out: Floats, first: int) -> None:
        if g == 0 and self.words is not None:
            self.stream = self.words[r].copy()
        elif g == 0:
            self.stream = self.streams[r]
            self.stream.bit_generator.state = self.states[r]
        sizes = self.sizes[r][g]
        self.scores[g].fill(self.stream, sizes, out, first)
        self.answers.record(self.stream, out[1:, first : first + self.lengths[r][g]], sizes)

    def summarise(self, r: int, g: int, mean: Floats, scatter: Floats) -> None:
        rows = np.empty((self.p + 1, self.lengths[r][g]))
        self.fill(r, g, rows, 0)
        reduce_into(rows, self.items, self.sizes[r][g].bounds, mean, scatter)


class ByStatistics(Draws):
    """Statistics are drawn. To be read, rows that have them are drawn afterwards."""

    def __init__(
        self, streams: Sequence[np.random.Generator], sizes: Sizes, scores: Sequence[Sampler]
    ) -> None:
        super().__init__(streams, sizes, scores)
        self.summaries = [
            [group.summary(stream, size) for group, size in zip(scores, own, strict=True)]
            for stream, own in zip(streams, sizes, strict=True)
        ]

    def fill(self, r: int, g: int, out: Floats, first: int) -> None:
        own, summary = out[:, first : first + self.lengths[r][g]], self.summaries[r][g]
        own[0] = np.repeat(np.arange(len(summary.size)) + 1, summary.size)
        own[1:] = rows_of(self.streams[r], summary)

    def summarise(self, r: int, g: int, mean: Floats, scatter: Floats) -> None:
        mean[:], scatter[:] = self.summaries[r][g].mean, self.summaries[r][g].scatter
