"""The settings of `sem` models."""

from typing import Annotated, Literal

from pydantic import Field

from simstudy.numerics.newton import MAX_ITERATIONS
from simstudy.settings import Schema, setting

ItemCount = Annotated[int, Field(ge=1, le=400)]
Share = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[list[str], Field(min_length=1)]

ICC = "a share from 0 up to but not including 1, such as 0.2, or a list by factor"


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
