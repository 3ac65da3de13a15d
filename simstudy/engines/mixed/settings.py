"""The settings of `mixed` models and populations."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, StrictFloat, StrictStr, field_validator, model_validator

from simstudy.core.errors import located
from simstudy.numerics.optimise.newton import MAX_ITERATIONS
from simstudy.sampling.sizes import SIZES, Count, Sizes
from simstudy.settings import Schema, setting

ROW = "row"
FORMULA = 'an lme4 formula, such as "y ~ x + (1 | team)"'
SHAPE = "a number, or a table by level such as { team = 1.5, Residual = 0.5 }"
DISPERSION = 'the terms of the log residual variance, such as "~ time"'
CORRELATION = '"ar1(time | subject)" or "unstructured(visit | subject)"'
LOSS = 'a share below 1, or a table such as { share = { a = 0.1, b = 0.2 }, by = "arm" }'
ICC = "a number from 0 to below 1, or a table by grouping such as { school = 0.05, class = 0.1 }"
LIST = "a list of numbers, or a list of texts"
FAMILIES = {  # and their links, the default first
    "gaussian": ("identity",),
    "binomial": ("logit", "probit", "cloglog"),
    "poisson": ("log",),
    "negative_binomial": ("log",),
    "cumulative": ("logit", "probit"),
}

Number = Annotated[StrictFloat, Field(gt=-1e50, lt=1e50)]
Share = Annotated[StrictFloat, Field(ge=0, le=1)]
Loss = Annotated[StrictFloat, Field(ge=0, lt=1)]
Inner = Annotated[StrictFloat, Field(gt=0, lt=1)]
Values = Annotated[list[Number] | list[StrictStr], Field(min_length=1)]


class WithFamily(Schema):
    family: Literal["gaussian", "binomial", "poisson", "negative_binomial", "cumulative"] = setting(
        "gaussian", '"gaussian", "binomial", "poisson", "negative_binomial" or "cumulative"'
    )
    link: Literal["identity", "logit", "probit", "cloglog", "log"] = setting(
        "identity", '"logit", "probit", "cloglog" or "log"'
    )

    @model_validator(mode="before")
    @classmethod
    def _by_family(cls, table: Any) -> Any:
        """Fill in the defaults that depend on the family."""
        family = table.get("family")
        if not isinstance(family, str) or family == "gaussian" or family not in FAMILIES:
            return table
        defaults = {"link": FAMILIES[family][0], "reml": False, "df_method": "between_within"}
        return {key: own for key, own in defaults.items() if key in cls.model_fields} | dict(table)


class ModelSettings(WithFamily):
    syntax: str = setting(..., FORMULA)
    reml: bool = setting(True, "true or false")
    dispersion: str = setting("", DISPERSION)
    correlation: str = setting("", CORRELATION)
    df_method: Literal["satterthwaite", "kenward_roger", "cr2", "between_within", "z"] = setting(
        "satterthwaite", '"satterthwaite", "kenward_roger", "cr2", "between_within" or "z"'
    )
    quadrature: int | None = setting(None, "a whole number of points from 1 to 100", ge=1, le=100)
    marginal: bool = setting(False, "true or false")
    cluster: str = setting("", "the name of a column")
    contrasts: Annotated[dict[str, dict[str, Number]], Field(max_length=1000)] = setting(
        {}, "a table of weights by coefficient, such as { b_less_c = { armb = 1, armc = -1 } }"
    )
    explained: bool = setting(False, "true or false")
    max_iterations: int = setting(MAX_ITERATIONS, "a whole number from 1 to 100000", ge=1, le=10**5)
    truth: dict[str, float] = setting({}, 'a table of true values, such as { "x" = 0.3 }')


class PopulationSettings(WithFamily):
    syntax: str = setting(..., FORMULA)
    units: Annotated[list[tuple[str, Sizes]], Field(min_length=1, max_length=12)] = setting(
        ...,
        f"a table from the top level down to the rows, such as {{ org = 10, team = 5, {ROW} = 8 }}"
        f", in which each size is {SIZES}",
    )
    dispersion: str = setting("", DISPERSION)
    correlation: str = setting("", CORRELATION)
    crossed: bool | list[StrictStr] = setting(
        False, 'true, or the levels that cross those before them, such as ["item"]'
    )
    filled: float = setting(1.0, "a share above 0 and up to 1, such as 0.3", gt=0, le=1)
    predictors: dict[str, str | dict[str, Any]] = setting(
        {}, 'a table of levels or tables, such as { x = "row", w = { level = "team", sd = 2 } }'
    )
    design: dict[str, list[Count]] = setting(
        {}, "a CSV file or a table of columns, with a row for each observation"
    )
    values: dict[str, Number] = setting({}, 'a table of numbers, such as { "x" = 0.3 }')
    missing: Loss | dict[str, Any] = setting(0.0, LOSS)
    dropout: Loss | dict[str, Any] = setting(0.0, LOSS)
    trials: Count | StrictStr = setting(1, "a whole number, or the name of a predictor")
    prevalence: Inner | list[Inner] | None = setting(
        None, "a share above 0 and below 1, or for an ordinal outcome a list of each category's"
    )
    rate: float | None = setting(None, "a mean count above 0", gt=0, lt=1e9)
    icc: Loss | dict[str, Loss] | None = setting(None, ICC)
    observed_icc: Loss | dict[str, Loss] | None = setting(None, ICC)
    skewness: Number | dict[str, Number] = setting(0.0, SHAPE)
    kurtosis: Number | dict[str, Number] = setting(0.0, SHAPE)

    @field_validator("units", mode="before")
    @classmethod
    def _in_order(cls, units: Any) -> Any:
        """Hold the table as a list, since its order is part of what seeds and resuming go by."""
        pairs = list(units.items()) if isinstance(units, dict) else units
        if isinstance(units, dict) and any(isinstance(size, bool) for size in units.values()):
            raise ValueError("true and false are not numbers")
        return pairs


class Losing(Schema):
    share: Loss | dict[str, Loss] = setting(..., "a share below 1, or a table of them by arm")
    by: str | None = setting(None, "the predictor whose values are the arms")


class Missing(Losing):
    level: str = setting(ROW, "the level whose units go missing")


class Dropout(Losing):
    level: str | None = setting(None, "the level whose units drop out")
    time: str | None = setting(None, "the predictor that orders their rows")
    slope: Number | dict[str, Number] = setting(
        0.0, "the log odds for an SD of the previous outcome, or a table of them by arm"
    )


Kind = TypeVar("Kind", bound=Losing)


def read_loss(kind: type[Kind], given: float | dict[str, Any]) -> Kind:
    with located(f"in {kind.__name__.lower()}, "):
        return kind.read(given if isinstance(given, dict) else {"share": given})


class Located(Schema):
    level: str = setting(..., f'the level at which it varies, such as "{ROW}"')


class Normal(Located):
    mean: Number = setting(0.0, "a number")
    sd: Number = setting(1.0, "a number above 0", gt=0)
    icc: Share | dict[str, Share] = setting(
        0.0, "a share from 0 to 1, or a table of shares such as { team = 0.2, org = 0.1 }"
    )
    correlations: dict[str, Annotated[StrictFloat, Field(ge=-1, le=1)]] = setting(
        {}, "a table of correlations with other normal predictors, such as { x = 0.3 }"
    )


class Derived(Schema):
    formula: str = setting(..., 'a calculation from other predictors, such as "period >= step"')


class Discrete(Located):
    levels: list[StrictStr] | None = setting(None, "a list of the texts, the reference first")


class Treatment(Discrete):
    treatment: Literal["balanced", "randomised"] = setting(..., '"balanced" or "randomised"')
    values: Values = setting([0.0, 1.0], LIST)
    shares: list[Share] | None = setting(None, "a list with each value's share")


class Repeated(Discrete):
    values: Values = setting(..., LIST)


class Observed(Discrete):
    observed: Values = setting(..., LIST)


Predictor = Normal | Treatment | Repeated | Observed | Derived
KINDS: dict[str, type[Predictor]] = {
    "formula": Derived,
    "treatment": Treatment,
    "values": Repeated,
    "observed": Observed,
}


def read_predictor(name: str, given: str | dict[str, Any]) -> Predictor:
    table = {"level": given} if isinstance(given, str) else given
    with located(f"in the predictor '{name}', "):
        return next((kind for key, kind in KINDS.items() if key in table), Normal).read(table)
