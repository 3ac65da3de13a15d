"""The settings of `sem` populations."""

from typing import Annotated, Literal

from pydantic import Field

from simstudy.engines.sem.settings import ICC, ItemCount, Share
from simstudy.sampling.sizes import MAX_SIZE, SIZES, Sizes
from simstudy.settings import Schema, setting

Variance = Annotated[float, Field(ge=0)]

BY_ITEM = "a number, or a list with one for each item"
VARIANCE = "a variance, 0 or more, or a list with one for each item"


class SyntaxPopulation(Schema):
    """What every population has."""

    unbuilt = (
        *("rows", "skewness", "kurtosis", "categories", "thresholds", "clip", "missing"),
        *("loading_sd", "standardized", "groups"),
    )
    syntax: str | None = setting(None, "lavaan syntax, as text")
    clusters: int = setting(..., "a whole number of clusters, 2 or more", ge=2, le=MAX_SIZE)
    cluster_size: Sizes = setting(..., SIZES)
    sampling_ratio: float = setting(1.0, "a share above 0 and up to 1, such as 0.2", gt=0, le=1)
    aggregation: Literal["latent"] = setting(
        "latent", '"latent" ("finite" is not available in this version)'
    )


class ConfiguralPopulation(SyntaxPopulation):
    preset: Literal["configural", "shared_and_configural"] = setting(
        ..., '"configural" or "shared_and_configural", unless the population has `syntax`'
    )
    items: ItemCount | Annotated[list[ItemCount], Field(min_length=1, max_length=100)] = setting(
        5, "the number of items in all (up to 400), or a list with each factor's number"
    )
    factors: ItemCount = setting(1, "a whole number of factors, 1 or more")
    factor_correlation: float = setting(0.0, "a correlation, from -1 to 1", ge=-1, le=1)
    loading: float | list[float] = setting(0.7, BY_ITEM)
    icc: Share | list[Share] = setting(0.2, ICC)
    within_residual: Variance | list[Variance] | None = setting(None, VARIANCE)
    between_residual: Variance | list[Variance] = setting(0.0, VARIANCE)


class SharedPopulation(ConfiguralPopulation):
    shared_loading: float | list[float] | None = setting(None, BY_ITEM)
