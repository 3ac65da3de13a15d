"""A user's functions as a Population and an Estimator."""

import inspect
import math
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from simstudy.core import (
    Batch,
    BatchFit,
    Estimator,
    InputError,
    Population,
    Report,
    Settings,
    Truth,
)
from simstudy.engines.function.answers import FIELDS, gather
from simstudy.engines.function.calls import Failure, call_each
from simstudy.engines.function.code import thaw

TIMEOUT = 3600.0  # seconds a call, by default
FITTING = 1  # the purpose of the stream that a `fit` with an `rng` parameter is given
POPULATION_KEYS, MODEL_KEYS = ("function", "timeout"), ("function", "timeout", "truth")


def parameters(signature: inspect.Signature) -> tuple[dict[str, Any], bool]:
    """Return the default of each parameter after the first, and whether any other is taken."""
    rest = list(signature.parameters.values())[1:]
    named = {p.name: p.default for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind == p.VAR_KEYWORD for p in rest)


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


class _Wrapped:
    def __init__(self, settings: Settings, own: tuple[str, ...]) -> None:
        self.code, self.timeout = settings["function"], settings.get("timeout", TIMEOUT)
        self.arguments = {key: value for key, value in settings.items() if key not in own}

    def describe(self) -> str:
        shown = (f"{key}={value!r}" for key, value in self.arguments.items())
        return f"{self.code.name}({', '.join(['...', *shown])})"


class FunctionPopulation(_Wrapped):
    columns, rows, distribution = None, 0.0, None

    @property
    def facts(self) -> Settings:
        return {}

    @property
    def values(self) -> dict[str, float]:
        """The numeric settings, which are the true values of estimates with exactly their names."""
        settings = parameters(inspect.signature(thaw(self.code)))[0] | self.arguments
        return {key: float(value) for key, value in settings.items() if is_number(value)}

    def draw(self, streams: Sequence[np.random.Generator]) -> Batch:
        import pandas as pd

        frames, warnings = call_each(
            thaw(self.code), zip(streams, repeat(self.arguments)), self.timeout
        )
        for frame in frames:
            if isinstance(frame, Failure):
                raise InputError(frame.message)
            if not isinstance(frame, pd.DataFrame):
                raise InputError(
                    f"{self.code.name} returned {type(frame).__name__}. Return a DataFrame."
                )
        if len(set(map(id, frames))) < len(frames):  # the runner then draws them one at a time
            raise InputError(f"{self.code.name} returned one DataFrame twice.")
        return Batch.of(frames, warnings)


class FunctionEstimator(_Wrapped):
    names, robust = None, False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, MODEL_KEYS)
        self.stated_truth = settings.get("truth", {})

    def r_script(self, data_file: str) -> None:
        return None

    def footprint(self, rows: float) -> float:
        return 200_000  # batches of a few hundred, whose Python objects stay cheap to collect

    def truth(self, population: Population) -> Truth:
        """A test that has a parameter's name is taken to test that the parameter is zero."""
        values = (
            population.values if isinstance(population, FunctionPopulation) else {}
        ) | self.stated_truth
        return Truth(values, nulls={name: value == 0 for name, value in values.items()})

    def check_nested_in(self, general: Estimator) -> None:
        if not isinstance(general, FunctionEstimator):
            raise InputError("the two models have different engines. Compare models of one engine.")

    def fit(self, batch: Batch, truth: Truth) -> BatchFit:
        function = thaw(self.code)
        settings: Any = repeat(self.arguments)
        if "rng" in parameters(inspect.signature(function))[0]:
            streams = batch.streams(FITTING) if batch.streams else [np.random.default_rng(0)]
            settings = (self.arguments | {"rng": stream} for stream in streams)
        answers, warnings = call_each(
            function, zip(batch.frames(), settings, strict=False), self.timeout
        )
        return gather(answers, warnings, batch.lengths.astype(float))

    def report(self, batch: Batch) -> Report:
        fit = self.fit(batch, Truth())
        statistics = {name: values[0] for name, values in {**fit.measures, **fit.indices}.items()}
        for name, test in fit.tests.items():
            statistics |= {name: test.statistic[0], f"pvalue_{name}": test.pvalue[0]}
        columns = {field: getattr(fit.estimates, field)[0] for field in FIELDS["estimates"]}
        fingerprint = np.r_[batch.lengths, np.nansum(batch.arrays.values**2)]
        return Report(fit, statistics, {"parameter": fit.estimates.names, **columns}, fingerprint)
