"""Number the units that some columns mark, and tell whether all data sets have the same."""

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.compiled import helper, kernel

SPREAD = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing


@kernel
def repeats(values: Floats, length: int) -> bool:
    """Say whether some values are their first `length`, over and over."""
    for start in range(length, len(values), length):
        differences = 0
        for t in range(np.uint64(length)):
            differences += values[np.uint64(start) + t] != values[t]
        if differences:
            return False
    return True


@helper
def subdivide(units: Ints, labels: Ints) -> int:
    """Split some units by label, renumbering from 0 as met; return their count."""
    bits = 1
    while 1 << bits < 2 * len(units):
        bits += 1
    table = np.zeros(1 << bits, np.int32)
    before = np.empty(len(units), np.int64)
    label_of = np.empty(len(units), np.int64)
    count = label = number = 0
    last = -1
    for t in range(len(units)):
        if units[t] != last or labels[t] != label:
            last = units[t]
            label = labels[t]
            key = np.uint64(label ^ (label >> 32)) * SPREAD + np.uint64(last)
            place = np.int64((key * SPREAD) >> np.uint64(64 - bits))
            while table[place] and (
                before[table[place] - 1] != last or label_of[table[place] - 1] != label
            ):
                place = (place + 1) & (len(table) - 1)
            if not table[place]:
                before[count], label_of[count] = last, label
                count += 1
                table[place] = count
            number = table[place] - 1
        units[t] = number
    return count


@kernel
def subdivide_all(units: Ints, codes: Floats, offsets: Ints) -> Ints:
    """Split each data set's units by a column; return their counts."""
    counts = np.empty(len(offsets) - 1, np.int64)
    for r in range(len(counts)):
        labels = np.empty(offsets[r + 1] - offsets[r])
        given = codes[offsets[r] :]
        for t in range(len(labels)):
            labels[t] = given[t] + 0.0  # -0 is 0
        counts[r] = subdivide(units[offsets[r] : offsets[r + 1]], labels.view(np.int64))
    return counts
