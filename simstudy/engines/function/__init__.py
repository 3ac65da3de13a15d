"""The `function` engine: a user's own Python `draw` and `fit`."""

import inspect
import json
from typing import Any

from simstudy.core import Capabilities, InputError, Origin, Settings, suggest
from simstudy.engines.function.code import EXPECTED, code_of
from simstudy.engines.function.wrappers import (
    MODEL_KEYS,
    POPULATION_KEYS,
    TIMEOUT,
    FunctionEstimator,
    FunctionPopulation,
    is_number,
    parameters,
)

REVISION = 2
CAPABILITIES = Capabilities(isolated=True, passes_settings=True)
POPULATION_DEFAULTS = {"timeout": TIMEOUT}
MODEL_DEFAULTS = {"timeout": TIMEOUT}


def _settings(table: Settings, origin: Origin, own: tuple[str, ...]) -> dict[str, Any]:
    if "function" not in table:
        raise InputError(EXPECTED)
    code, signature = code_of(table["function"], origin)
    named, takes_any = parameters(signature)
    if not signature.parameters:
        raise InputError(
            f"{code.name} takes no argument. Its first is `rng` to draw, or `data` to fit."
        )
    for key, value in table.items():
        if key not in (*own, *named) and not takes_any:
            raise InputError(
                f"{code.name} has no parameter '{key}'. {suggest(key, [*named, *own])}"
            )
        try:
            json.dumps(None if key == "function" else value, allow_nan=False)
        except (TypeError, ValueError):
            raise InputError(
                f"{key} cannot be stored. Use finite numbers, text, lists and tables."
            ) from None
    for key, default in named.items():
        is_supplied = key in table or (key, own) == ("rng", MODEL_KEYS)
        if default is inspect.Parameter.empty and not is_supplied:
            raise InputError(f"{code.name} needs '{key}'. Set it here.")
    timeout = table.get("timeout", TIMEOUT)
    if type(timeout) not in (int, float) or not 0 < timeout <= 1e7:
        raise InputError(f"timeout = {timeout!r} is not valid. Use seconds, from above 0 to 1e7.")
    defaults = {
        key: value for key, value in named.items() if type(value) in (bool, int, float, str)
    }
    stated = {k: v for k, v in table.items() if k in own or k not in defaults or defaults[k] != v}
    return stated | {"function": code}


def population_keys(table: Settings, offered: set[str], origin: Origin) -> set[str]:
    if isinstance(table.get("function"), str) and "{" in table["function"]:
        return set()  # the functions may differ, so only placeholders reach them
    named, takes_any = parameters(code_of(table.get("function"), origin)[1])
    return set(named) | (offered if takes_any else set())


def population_settings(table: Settings, origin: Origin) -> dict[str, Any]:
    return _settings(table, origin, POPULATION_KEYS)


def model_settings(table: Settings, origin: Origin) -> dict[str, Any]:
    truth = table.get("truth", {})
    if not isinstance(truth, dict) or not all(map(is_number, truth.values())):
        raise InputError("truth must be a table of numbers, such as { mean = 0.5 }.")
    return _settings(table, origin, MODEL_KEYS)


def model_table(model: Any) -> dict[str, Any]:
    return {"function": model}


def population(settings: Settings) -> FunctionPopulation:
    return FunctionPopulation(settings, POPULATION_KEYS)


def estimator(settings: Settings, columns: tuple[str, ...]) -> FunctionEstimator:
    return FunctionEstimator(settings)
