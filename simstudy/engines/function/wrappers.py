"""A user's functions as a Population and an Estimator."""

import copy
import inspect
import math
import random
from collections.abc import Iterable, Sequence
from itertools import islice, repeat
from typing import Any

import numpy as np

from simstudy.core import (
    Batch,
    BatchFit,
    Estimator,
    InputError,
    Population,
    Purpose,
    Report,
    Settings,
    Streams,
    Texts,
    Truth,
    Unrepeatable,
)
from simstudy.engines.function.answers import FIELDS, gather
from simstudy.engines.function.calls import Failure, call_each
from simstudy.engines.function.code import thaw

TIMEOUT = 3600.0  # seconds a call, by default
POPULATION_KEYS, MODEL_KEYS = ("function", "timeout"), ("function", "timeout", "truth")


def parameters(signature: inspect.Signature) -> tuple[dict[str, Any], bool]:
    """Return the default of each parameter after the first, and whether any other is taken."""
    rest = list(signature.parameters.values())[1:]
    named = {p.name: p.default for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind == p.VAR_KEYWORD for p in rest)


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _global_generators() -> tuple[Any, ...]:
    _, key, *position = np.random.get_state()  # noqa: NPY002
    return np.asarray(key).tobytes(), position, random.getstate()


class _Wrapped:
    def __init__(self, settings: Settings, own: tuple[str, ...]) -> None:
        self.code, self.timeout = settings["function"], settings.get("timeout", TIMEOUT)
        self.arguments = {key: value for key, value in settings.items() if key not in own}

    def _call(
        self, firsts: Iterable[Any], streams: Sequence[np.random.Generator] | None
    ) -> tuple[list[Any], Texts, bool]:
        """Return each call's value and warnings, and whether a global generator was used."""
        settings: Iterable[Settings] = repeat(self.arguments)
        if any(isinstance(value, list | dict) for value in self.arguments.values()):
            settings = map(copy.deepcopy, settings)  # the function may change them
        if streams:
            settings = ({**each, "rng": rng} for each, rng in zip(settings, streams, strict=False))
        function, before = thaw(self.code), _global_generators()
        found = call_each(function, zip(firsts, settings, strict=False), self.timeout)
        return *found, _global_generators() != before

    def _check_repeats(self, same: bool) -> None:
        if not same:
            raise Unrepeatable(
                f"{self.code.name} gives another result each time for one replication. Take its "
                "random numbers from a parameter `rng`, as in rng.normal() or random_state=rng."
            )

    def describe(self) -> str:
        shown = (f"{key}={value!r}" for key, value in self.arguments.items())
        return f"{self.code.name}({', '.join(['...', *shown])})"


class FunctionPopulation(_Wrapped):
    columns = distribution = None
    rows = 0.0

    @property
    def facts(self) -> Settings:
        return {}

    @property
    def values(self) -> dict[str, float]:
        """The numeric settings, which are the true values of estimates with exactly their names."""
        settings = parameters(inspect.signature(thaw(self.code)))[0] | self.arguments
        return {key: float(value) for key, value in settings.items() if is_number(value)}

    def draw(self, streams: Streams) -> Batch:
        import pandas as pd

        spare = copy.deepcopy(streams[0])
        frames, warnings, used_global = self._call(streams, None)
        ignored_rng = str(spare.bit_generator.state) == str(streams[0].bit_generator.state)
        if (used_global or ignored_rng) and isinstance(frames[0], pd.DataFrame):
            self._check_repeats(frames[0].equals(self._call([spare], None)[0][0]))
        for frame in frames:
            if isinstance(frame, Failure):
                raise InputError(frame.message)
            if not isinstance(frame, pd.DataFrame):
                raise InputError(
                    f"{self.code.name} returned {type(frame).__name__}. Return a DataFrame."
                )
        if len(set(map(id, frames))) < len(frames):  # the runner then draws them one at a time
            raise InputError(f"{self.code.name} returned one DataFrame twice.")
        return Batch.of(frames, warnings, streams)


class FunctionEstimator(_Wrapped, Estimator):
    names = None

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, MODEL_KEYS)
        self.stated_truth = settings.get("truth", {})

    def footprint(self, rows: float) -> float:
        return 200_000  # batches of a few hundred, whose Python objects stay cheap to collect

    def truth(self, population: Population) -> Truth:
        """A test that has a parameter's name is taken to test that the parameter is zero."""
        values = (
            population.values if isinstance(population, FunctionPopulation) else {}
        ) | self.stated_truth
        return Truth(values, nulls={name: value == 0 for name, value in values.items()})

    def check_nested_in(self, general: Estimator, batches: Iterable[Batch] = ()) -> None:
        self.alike(general)

    def fit(self, batch: Batch, truth: Truth) -> BatchFit:
        def streams() -> Sequence[np.random.Generator] | None:
            if "rng" not in parameters(inspect.signature(thaw(self.code)))[0]:
                return None
            return batch.streams_for(Purpose.fitting)

        answers, warnings, used_global = self._call(batch.frames(), streams())
        if used_global and batch.streams and not isinstance(answers[0], Failure):
            again = self._call(islice(batch.frames(), 1), streams())[0][0]
            self._check_repeats(repr(again) == repr(answers[0]))
        return gather(answers, warnings, batch.lengths.astype(float))

    def report(self, batch: Batch) -> Report:
        fit = self.fit(batch, Truth())
        statistics = {name: values[0] for name, values in {**fit.measures, **fit.indices}.items()}
        for name, test in fit.tests.items():
            statistics |= {name: test.statistic[0], f"pvalue_{name}": test.pvalue[0]}
        columns = {field: getattr(fit.estimates, field)[0] for field in FIELDS["estimates"]}
        fingerprint = np.r_[batch.lengths, np.nansum(batch.arrays.values**2)]
        return Report(fit, statistics, {"parameter": fit.estimates.names, **columns}, fingerprint)
