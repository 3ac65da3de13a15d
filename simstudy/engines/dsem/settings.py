"""The settings of `dsem` populations and models."""

from typing import Annotated

from pydantic import Field

from simstudy.numerics.mcmc.settings import ChainSettings
from simstudy.sampling.binary import TWO_VALUES, TwoValues
from simstudy.sampling.sizes import MAX_SIZE, SIZES, Sizes
from simstudy.settings import Schema, setting

SUBJECT, TIME, PROMPT = "subject", "time", "prompt"
SYNTAX = "lavaan syntax with lag() and rv(), as text"


class PopulationSettings(Schema):
    syntax: str = setting(..., SYNTAX)
    subjects: int = setting(1, "a whole number of subjects, 1 or more", ge=1, le=MAX_SIZE)
    occasions: Sizes = setting(..., SIZES)
    spacing: Sizes = setting(1, f"the steps between prompts: {SIZES}")
    missing: float = setting(0.0, "the share of missed prompts, from 0 to below 1", ge=0, lt=1)
    binary: TwoValues = setting({}, TWO_VALUES)
    scores: dict[str, Annotated[list[str], Field(min_length=1)]] = setting(
        {}, 'a table of columns that average others, such as { mood = ["y1", "y2", "y3"] }'
    )


class ModelSettings(ChainSettings):
    syntax: str = setting(..., SYNTAX)
    subject: str = setting(SUBJECT, "the name of the column that tells subjects apart")
    time: str = setting(TIME, "the name of the column that counts occasions")
    interval: Annotated[float, Field(gt=1e-100, lt=1e100)] | str | None = setting(
        None, 'the width of a step: a positive number, or for clock times text such as "3h"'
    )
    truth: dict[str, float] = setting({}, 'a table of true values, such as { "ar~1.l2" = 0.3 }')
