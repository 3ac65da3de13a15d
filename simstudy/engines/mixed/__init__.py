"""The `mixed` engine: linear and generalised mixed models in lme4's formulas."""

from typing import Any

from simstudy.core import Capabilities, InputError, Origin, Settings, SharePlot
from simstudy.engines.mixed.estimator import MixedEstimator
from simstudy.engines.mixed.model.families import OWNERS
from simstudy.engines.mixed.model.specification import formula_of
from simstudy.engines.mixed.population.given.tables import is_a_table, with_table
from simstudy.engines.mixed.population.source import MixedPopulation
from simstudy.engines.mixed.settings import (
    FAMILIES,
    ModelSettings,
    PopulationSettings,
    read_predictor,
)
from simstudy.models.formula.parser import EXAMPLE, tidy
from simstudy.numerics.optimise.newton import rehearse_minimising

REVISION = 2
VARIANCE = SharePlot("share", "share of the variance", "Each level's share of the variance")
CAPABILITIES = Capabilities(
    withholds_pvalues=lambda _: True,
    plots={"variance": VARIANCE},
    rehearsals={"advance": rehearse_minimising},
)
POPULATION_DEFAULTS = PopulationSettings.defaults()
MODEL_DEFAULTS = ModelSettings.defaults()


def _stated(settings: ModelSettings | PopulationSettings) -> dict[str, Any]:
    formula_of(settings)
    stated = settings.stated()
    texts = ("syntax", "dispersion", "correlation")
    return stated | {key: tidy(stated[key]) for key in texts if key in stated}


def population_keys(table: Settings, offered: set[str], origin: Origin) -> set[str]:
    """Leave out other families' settings, so that `icc` may be a placeholder for normal data."""
    keys, family = set(PopulationSettings.model_fields), table.get("family", "gaussian")
    if "family" in offered or family not in list(FAMILIES):  # the grid sets it
        return keys
    return {key for key in keys if family in OWNERS.get(key, FAMILIES)}


def population_settings(table: Settings, origin: Origin) -> dict[str, Any]:
    stated = _stated(
        PopulationSettings.read(with_table(table, origin) if is_a_table(table) else table)
    )
    for name, given in stated.get("predictors", {}).items():
        stated["predictors"][name] = read_predictor(name, given).stated()
    return stated


def model_settings(table: Settings, origin: Origin) -> dict[str, Any]:
    return _stated(ModelSettings.read(table))


def model_table(model: Any) -> dict[str, Any]:
    if not isinstance(model, str):
        raise InputError(f"the model must be an lme4 formula, as text, {EXAMPLE}.")
    return {"syntax": model}


def population(settings: Settings) -> MixedPopulation:
    return MixedPopulation(PopulationSettings.read(settings))


def estimator(settings: Settings, columns: tuple[str, ...]) -> MixedEstimator:
    return MixedEstimator(ModelSettings.read(settings), columns)
