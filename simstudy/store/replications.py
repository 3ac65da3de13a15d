"""Sets of replication numbers, as the bits of an integer."""

from collections.abc import Iterator

import numpy as np

from simstudy.core import Bools

Replications = int


def between(start: int, stop: int) -> Replications:
    return ((1 << (stop - start)) - 1) << start


def runs(replications: Replications) -> Iterator[range]:
    """Yield the stretches of consecutive numbers, in order."""
    offset = 0
    while replications:
        gap = (replications & -replications).bit_length() - 1
        replications >>= gap
        length = (~replications & (replications + 1)).bit_length() - 1
        yield range(offset + gap, offset + gap + length)
        replications >>= length
        offset += gap + length


def as_mask(replications: Replications, last: int) -> Bools:
    """Return an array that says for each number from 0 to `last` whether it is in the set."""
    size = max(replications.bit_length(), int(last)) // 8 + 1
    packed = np.frombuffer(replications.to_bytes(size, "little"), np.uint8)
    return np.unpackbits(packed, bitorder="little").astype(bool)
