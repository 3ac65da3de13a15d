"""Names for array types, and an array of texts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Texts:
    """One optional text for each of R fits, held as codes into a short list."""

    codes: Ints  # (R,), -1 where there is none
    labels: tuple[str, ...] = ()

    @classmethod
    def none(cls, count: int) -> Texts:
        return cls(np.full(count, -1))

    @classmethod
    def of(cls, texts: Sequence[str | None]) -> Texts:
        known: dict[str, int] = {}
        codes = [known.setdefault(text, len(known)) if text else -1 for text in texts]
        return cls(np.array(codes, dtype=np.int64), tuple(known))

    def put(self, where: Bools, text: str) -> Texts:
        """Return a copy that says `text` wherever `where` holds."""
        if not where.any():
            return self
        return Texts(np.where(where, len(self.labels), self.codes), (*self.labels, text))

    def put_all(self, others: Texts, suffix: str = "") -> Texts:
        """Return a copy that says what `others` do, with `suffix`, wherever they have a text."""
        out = self
        for code, text in enumerate(others.labels):
            out = out.put(others.codes == code, text + suffix)
        return out

    def spread(self, sets: Ints, count: int) -> Texts:
        """Place the texts of some data sets among all `count`."""
        return Texts(spread(self.codes + 1, sets, count) - 1, self.labels)

    def add(self, where: Bools, text: str) -> Texts:
        """Return a copy with `text` appended wherever `where` holds."""
        out = self
        for code in np.unique(self.codes[where]):
            before = f"{self.labels[code]} " if code >= 0 else ""
            out = out.put(where & (self.codes == code), before + text)
        return out

    def __getitem__(self, index: int) -> str:
        return self.labels[self.codes[index]] if self.codes[index] >= 0 else ""


def spread(values: np.ndarray, sets: Ints, count: int) -> Any:
    """Place the results of some data sets among all `count`; the others get NaN or 0."""
    if len(sets) == count:
        return values
    out = np.full((count, *values.shape[1:]), np.nan if values.dtype.kind == "f" else 0)
    out[sets] = values
    return out
