"""The number of members in each unit: equal, listed or drawn."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from simstudy.core import InputError
from simstudy.settings import Schema

MAX_SIZE = 10**9
MAX_VALUES = 200_000_000  # in one data set
Count = Annotated[int, Field(ge=1, le=MAX_SIZE)]
SIZES = (
    "a whole number, 1 or more, or a table: { values = [5, 10, 20] }, "
    "{ mean = 20, cv = 0.5 } or { min = 5, max = 30 }"
)


class ListedSizes(Schema):
    values: Annotated[list[Count], Field(min_length=1)]


class GammaSizes(Schema):
    mean: Annotated[float, Field(ge=1, le=MAX_SIZE)]
    cv: Annotated[float, Field(ge=0, le=10)]


class UniformSizes(Schema):
    min: Count
    max: Count


Sizes = Count | ListedSizes | GammaSizes | UniformSizes


def are_drawn(sizes: Sizes) -> bool:
    return isinstance(sizes, GammaSizes | UniformSizes)


def mean_size(sizes: Sizes) -> float:
    match sizes:
        case ListedSizes(values=values):
            return sum(values) / len(values)
        case GammaSizes(mean=mean):
            return mean
        case UniformSizes(min=least, max=most):
            return (least + most) / 2
        case size:
            return size


def check_sizes(setting: str, sizes: Sizes, units: int) -> None:
    if isinstance(sizes, UniformSizes) and sizes.min > sizes.max:
        raise InputError(f"in {setting}, min is above max. Swap them.")
    if isinstance(sizes, ListedSizes) and len(sizes.values) > units:
        raise InputError(
            f"{setting} lists {len(sizes.values)} values for {units} clusters. "
            "Give at most one for each cluster."
        )


def members(sizes: Sizes, units: int, stream: Any = None) -> Any:
    """Return the size of each unit, a whole number. Drawn sizes need `stream`."""
    match sizes:
        case ListedSizes(values=values):
            return np.resize(values, units)
        case GammaSizes(mean=mean, cv=cv):
            drawn = stream.gamma(cv**-2, cv**2, units) if cv > 1e-9 else np.ones(units)
            return np.maximum(np.floor(mean * drawn + 0.5), 1)
        case UniformSizes(min=least, max=most):
            return stream.integers(least, most, units, endpoint=True)
        case size:
            return np.full(units, size)
