"""Random streams, each seeded by a hash of all that identifies it."""

import hashlib
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from simstudy.design.study import Cell, digest

DATA = 0  # the purpose of the stream that draws a data set


class Seed(ISpawnableSeedSequence):
    """A seed that is stretched by SHAKE-256, in a third of the time of numpy's SeedSequence."""

    def __init__(self, identity: str) -> None:
        self.identity, self.spawned = identity, 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        word = np.dtype(dtype)
        return np.frombuffer(
            hashlib.shake_256(self.identity.encode()).digest(n_words * word.itemsize), word
        )

    def spawn(self, n_children: int) -> list["Seed"]:
        self.spawned += n_children
        return [
            Seed(f"{self.identity}/{i}") for i in range(self.spawned - n_children, self.spawned)
        ]


def streams(
    seed: int, cell: Cell, replications: range, purpose: int = DATA
) -> list[np.random.Generator]:
    """Return each replication's generator. No other cell, model or option affects it."""
    drawn_by = {key: value for key, value in cell.spec.settings.items() if key != "timeout"}
    source = digest(seed, cell.spec.engine, drawn_by)
    seeds: Any = (Seed(f"{source} {replication} {purpose}") for replication in replications)
    return [np.random.Generator(np.random.SFC64(each)) for each in seeds]
