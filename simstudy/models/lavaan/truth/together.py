"""Treat many populations as one, for as long as they agree in every decision.

The cells of a grid often differ in their values alone. What is computed from those has a first
axis of P populations, and a decision that rests on them is taken once, through `alike`.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from simstudy.core import Bools

Item = TypeVar("Item")
Result = TypeVar("Result")


class Unlike(Exception):
    """The populations disagree in the outcomes of tests, so they must be taken apart."""

    def __init__(self, tests: Bools) -> None:
        self.kinds = [own.tobytes() for own in tests]


def alike(tests: Any) -> Any:
    """Return the outcomes of tests (P, ...), which are the same in all populations."""
    tests = np.atleast_1d(tests)
    if len(tests) > 1 and (tests != tests[0]).any():
        raise Unlike(tests)
    return tests[0]


def by_kind(
    treat: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    kinds: Iterable[Hashable] | None = None,
) -> list[Result]:
    """Treat the items of each kind together, and split any kind that proves to be several."""
    places: dict[Hashable, list[int]] = {}
    for i, kind in enumerate([None] * len(items) if kinds is None else kinds):
        places.setdefault(kind, []).append(i)
    found: dict[int, Result] = {}
    for own in places.values():
        some = [items[i] for i in own]
        try:
            results = treat(some)
        except Unlike as unlike:
            results = by_kind(treat, some, unlike.kinds)
        found.update(zip(own, results, strict=True))
    return [found[i] for i in range(len(items))]
