"""The settings of `dsem` populations and models."""

from typing import Annotated, Literal

from pydantic import Field

from simstudy.sampling.sizes import MAX_SIZE, SIZES, Sizes
from simstudy.settings import Schema, setting

SUBJECT, TIME = "subject", "time"
SYNTAX = "lavaan syntax with lag() and rv(), as text"
SWEEPS = "a whole number of sweeps for each chain, from {} to 1000000"


class PopulationSettings(Schema):
    syntax: str = setting(..., SYNTAX)
    subjects: int = setting(1, "a whole number of subjects, 1 or more", ge=1, le=MAX_SIZE)
    occasions: Sizes = setting(..., SIZES)
    missing: float = setting(0.0, "the share of missed prompts, from 0 to below 1", ge=0, lt=1)


class StatedPrior(Schema):
    mean: Annotated[float, Field(gt=-1e100, lt=1e100)]
    sd: Annotated[float, Field(gt=1e-100, lt=1e100)]


class ModelSettings(Schema):
    syntax: str = setting(..., SYNTAX)
    subject: str = setting(SUBJECT, "the name of the column that tells subjects apart")
    time: str = setting(TIME, "the name of the column that counts occasions")
    prior: Literal["weak", "flat"] = setting("weak", '"weak" or "flat"')
    priors: dict[str, StatedPrior] = setting(
        {}, 'a table by parameter, such as { "ar~1.l2" = { mean = 0.3, sd = 0.1 } }'
    )
    lkj: float | None = setting(None, "a number from 1 to 1000", ge=1, le=1000)
    chains: int = setting(4, "a whole number from 2 to 64", ge=2, le=64)
    warmup: int = setting(200, SWEEPS.format(50), ge=50, le=10**6)
    min_iterations: int = setting(500, SWEEPS.format(20), ge=20, le=10**6)
    max_iterations: int = setting(20_000, SWEEPS.format(20), ge=20, le=10**6)
    rhat: float = setting(1.01, "a number above 1, such as 1.01", gt=1)
    ess: float = setting(400.0, "an effective sample size, such as 400", gt=0)
    seed: int = setting(0, "a whole number, 0 or more", ge=0)
    truth: dict[str, float] = setting({}, 'a table of true values, such as { "ar~1.l2" = 0.3 }')
