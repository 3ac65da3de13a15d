"""The settings of `sem` populations and models."""

from typing import Annotated, Literal

from pydantic import Field

from simstudy.numerics.newton import MAX_ITERATIONS
from simstudy.settings import Schema, setting

MAX_SIZE = 10**9
Count = Annotated[int, Field(ge=1, le=MAX_SIZE)]
ItemCount = Annotated[int, Field(ge=1, le=400)]
Share = Annotated[float, Field(ge=0, lt=1)]
Variance = Annotated[float, Field(ge=0)]
Names = Annotated[list[str], Field(min_length=1)]

BY_ITEM = "a number, or a list with one for each item"
VARIANCE = "a variance, 0 or more, or a list with one for each item"
ICC = "a share from 0 up to but not including 1, such as 0.2, or a list by factor"


class ListedSizes(Schema):
    values: Annotated[list[Count], Field(min_length=1)]


class GammaSizes(Schema):
    mean: Annotated[float, Field(ge=1, le=MAX_SIZE)]
    cv: Annotated[float, Field(ge=0, le=10)]


class UniformSizes(Schema):
    min: Count
    max: Count


class SyntaxPopulation(Schema):
    """What every population has."""

    unbuilt = (
        *("rows", "skewness", "kurtosis", "categories", "thresholds", "clip", "missing"),
        *("loading_sd", "standardized", "groups"),
    )
    syntax: str | None = setting(None, "lavaan syntax, as text")
    clusters: int = setting(..., "a whole number of clusters, 2 or more", ge=2, le=MAX_SIZE)
    cluster_size: Count | ListedSizes | GammaSizes | UniformSizes = setting(
        ...,
        "a whole number, 1 or more, or a table: { values = [5, 10, 20] }, "
        "{ mean = 20, cv = 0.5 } or { min = 5, max = 30 }",
    )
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


ModelPreset = Literal[
    "configural", "unconstrained", "shared", "saturated_between", "shared_and_configural"
]


class ModelSettings(Schema):
    unbuilt = ("group", "group_equal", "derive", "population_size", "tolerance", "start")
    preset: ModelPreset | None = setting(
        None, "configural, unconstrained, shared, saturated_between or shared_and_configural"
    )
    syntax: str | None = setting(None, "lavaan syntax, as text")
    factors: ItemCount | Annotated[dict[str, Names], Field(min_length=1)] = setting(
        1, 'a number of factors, or a table such as { f1 = ["y1", "y2", "y3"] }'
    )
    free_loadings: list[str] = setting([], 'a list of items, such as ["y1"]')
    between_residuals: Literal["free", "zero"] | list[str] = setting(
        "free", '"free", "zero", or a list of the items whose residuals are zero'
    )
    icc: Share | list[Share] | None = setting(None, ICC)
    cluster: str = setting("cluster", "the name of the cluster column")
    std_lv: bool = setting(False, "true or false")
    estimator: Literal["ML", "MLR"] = setting("ML", '"ML" or "MLR"')
    variances: Literal["free", "bounded"] = setting("free", '"free" or "bounded"')
    saturated: Literal["unrestricted", "psd"] | None = setting(None, '"unrestricted" or "psd"')
    missing: Literal["fiml", "listwise"] = setting("fiml", '"fiml" or "listwise"')
    algorithm: Literal["newton"] = setting(
        "newton", '"newton" ("em" is not available in this version)'
    )
    max_iterations: int = setting(MAX_ITERATIONS, "a whole number from 1 to 100000", ge=1, le=10**5)
    standardized: bool = setting(False, "true or false")
    truth: dict[str, float] = setting({}, 'a table of true values, such as { "fw=~y2" = 0.7 }')

    @property
    def semidefinite(self) -> bool:
        """Whether the saturated model's between matrix is kept semidefinite."""
        return self.saturated == "psd" if self.saturated else self.variances == "bounded"
