"""Read, build and compare models of any engine, with the settings of resampling among theirs."""

import json
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from simstudy.core import Compared, Comparison, Engine, Estimator, InputError, Origin, Settings
from simstudy.numerics import comparison
from simstudy.resampling.estimator import Resampled
from simstudy.resampling.settings import ResamplingSettings, split_settings


def model_settings(engine: Engine, table: Settings, origin: Origin) -> dict[str, Any]:
    """Validate a model's table, and return it with defaults left out."""
    own, ours = split_settings(engine, table)
    known = engine.MODEL_DEFAULTS
    for key in () if engine.CAPABILITIES.passes_settings else own.keys() - known.keys():
        for meant in get_close_matches(key, ResamplingSettings.model_fields, 1, 0.8):
            raise InputError(f"unknown key '{key}'. Did you mean '{meant}'?")
    return engine.model_settings(own, origin) | ours.in_force()


def estimator_of(engine: Engine, settings: Settings, columns: tuple[str, ...]) -> Estimator:
    own, ours = split_settings(engine, settings)
    model = engine.estimator(own, columns)
    if not ours.in_force():
        return model
    identity = json.dumps([type(model).__qualname__, own], sort_keys=True)
    return Resampled(model, ours, identity, engine.CAPABILITIES.withholds_pvalues(own))


def _plain(side: Compared) -> Compared:
    return side._replace(model=side.model.plain)


def _bootstrapping(restricted: Estimator, general: Estimator) -> Resampled | None:
    """Return the restricted model with its own bootstrap test, or else with the general one's."""
    if isinstance(restricted, Resampled) and restricted.settings.bootstrap_test:
        return restricted
    if isinstance(general, Resampled) and general.settings.bootstrap_test:
        return replace(general, model=restricted.plain, identity=restricted.plain)
    return None


def compares_by_data(restricted: Compared, general: Compared) -> bool:
    """Say whether a comparison needs the data sets, beyond the measures that are stored."""
    own = general.model.plain.compares_by_data(_plain(restricted), _plain(general))
    return own or bool(_bootstrapping(restricted.model, general.model))


def compare_models(restricted: Compared, general: Compared) -> Comparison:
    found = comparison.compare_models(_plain(restricted), _plain(general))
    model = _bootstrapping(restricted.model, general.model)
    return model.with_bootstrap(found, restricted.truth, _plain(general)) if model else found
