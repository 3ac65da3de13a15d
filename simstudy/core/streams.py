"""Random streams, each seeded by a hash of all that identifies it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, cast

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import NDArray

WARM_UP = 12  # words that SFC64 discards after seeding


class Purpose(IntEnum):
    """What a data set's stream is for. No purpose takes numbers from another's."""

    drawing = 0
    fitting = 1
    resampling = 2


class Seed(ISpawnableSeedSequence):
    """A seed that is stretched by SHAKE-256, in a third of the time of numpy's SeedSequence."""

    def __init__(self, identity: str) -> None:
        self.identity, self.spawned = identity, 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        word = np.dtype(dtype)
        return np.frombuffer(
            hashlib.shake_256(self.identity.encode()).digest(n_words * word.itemsize), word
        )

    def spawn(self, n_children: int) -> list[Seed]:
        self.spawned += n_children
        return [
            Seed(f"{self.identity}/{i}") for i in range(self.spawned - n_children, self.spawned)
        ]


class Streams(Sequence[np.random.Generator]):
    """A generator for each of R data sets, and the `identities` that seeded them, if any did."""

    def __init__(self, generators: Iterable[np.random.Generator] = ()) -> None:
        self.identities: tuple[str, ...] = ()
        self._generators = list(generators)
        self._seeds: list[str] = []
        self._states: NDArray[np.uint64] | None = None

    @classmethod
    def seeded(cls, identities: Iterable[str], purpose: Purpose = Purpose.drawing) -> Streams:
        streams, ending = cls(), f" {purpose:d}"
        streams.identities = tuple(identities)
        streams._seeds = [identity + ending for identity in streams.identities]
        return streams

    @classmethod
    def numbered(cls, *seeds: int) -> Streams:
        """Return streams for data sets that belong to no study."""
        return cls(map(np.random.default_rng, seeds))

    @property
    def states(self) -> NDArray[np.uint64] | None:
        """The words (R, 4) of SFC64, for a kernel to advance in place; None once generators exist.

        A generator costs as much to make as some thousand random numbers. Those that are made
        later go on from these states.
        """
        if self._generators:
            return None
        if self._states is None:
            self._states = _first_states(self._seeds)
        return self._states

    @property
    def generators(self) -> list[np.random.Generator]:
        if not self._generators:
            sources = [np.random.SFC64(cast(Any, Seed(seed))) for seed in self._seeds]
            if self._states is not None:
                for source, words in zip(sources, self._states, strict=True):
                    source.state = source.state | {"state": {"state": words}}
            self._generators = list(map(np.random.Generator, sources))
        return self._generators

    def __len__(self) -> int:
        return len(self._seeds or self._generators)

    def __getitem__(self, index: Any) -> Any:
        return self.generators[index]

    def __iter__(self) -> Iterator[np.random.Generator]:
        return iter(self.generators)


def _first_states(seeds: list[str]) -> NDArray[np.uint64]:
    """Return the words that numpy's SFC64 begins with, given each `Seed`."""
    digests = b"".join([hashlib.shake_256(seed.encode()).digest(24) for seed in seeds])
    words: Any = np.frombuffer(digests, np.uint64).reshape(-1, 3)
    a, b, c = words.T
    for counter in range(1, WARM_UP + 1):
        a, b, c = b ^ b >> 11, c + (c << 3), (c << 24 | c >> 40) + a + b + counter
    return np.stack([a, b, c, np.full_like(a, WARM_UP + 1)], axis=1)
