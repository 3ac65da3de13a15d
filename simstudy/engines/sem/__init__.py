"""The `sem` engine: structural equation models of up to three levels, in lavaan syntax."""

from typing import Any

from simstudy.core import Capabilities, InputError, Origin, Population, Settings
from simstudy.engines.sem.estimator import SemEstimator
from simstudy.engines.sem.methods import method_of
from simstudy.engines.sem.model.presets import item_lists
from simstudy.engines.sem.population.presets import population_syntax
from simstudy.engines.sem.population.settings import (
    ConfiguralPopulation,
    SharedPopulation,
    SyntaxPopulation,
    keys_of,
    read_population,
    schema_of,
)
from simstudy.engines.sem.population.source import SemPopulation
from simstudy.engines.sem.rehearsals import REHEARSALS
from simstudy.engines.sem.settings import ModelSettings
from simstudy.engines.sem.specification import ONE_SOURCE, checked_settings
from simstudy.models.lavaan.syntax.parser import tidy


def _with_listed_items(model: Settings, population: Population) -> Settings:
    """Keep a preset that finds its own items from taking a population's added covariates."""
    covariates = population.added_covariates if isinstance(population, SemPopulation) else ()
    if not (covariates and "preset" in model and isinstance(model.get("factors", 1), int)):
        return model
    own = {key: value for key, value in model.items() if key in ModelSettings.model_fields}
    columns = [name for name in population.columns or () if name not in covariates]
    return {**model, "factors": item_lists(ModelSettings.read(own), columns)}


REVISION = 3
CAPABILITIES = Capabilities(
    has_paths=True,
    adapted=_with_listed_items,
    withholds_pvalues=lambda model: model.get("estimator") == "Bayes",
    rehearsals=REHEARSALS,
)
POPULATION_DEFAULTS = SharedPopulation.defaults()
MODEL_DEFAULTS = ModelSettings.defaults()


def _stated(settings: SyntaxPopulation | ModelSettings) -> dict[str, Any]:
    return settings.stated() | ({"syntax": tidy(settings.syntax)} if settings.syntax else {})


def population_keys(table: Settings, offered: set[str], origin: Origin) -> set[str]:
    return keys_of(table, offered)


def population_settings(table: Settings, origin: Origin) -> dict[str, Any]:
    if "preset" in table and "syntax" in table:
        raise InputError(ONE_SOURCE)
    return _stated(read_population(table))


def model_settings(table: Settings, origin: Origin) -> dict[str, Any]:
    return _stated(checked_settings(table))


def model_table(model: Any) -> dict[str, Any]:
    if not isinstance(model, str):
        raise InputError("the model must be lavaan syntax or a preset's name, as text.")
    return {"preset": model} if model.isidentifier() else {"syntax": model}


def population(settings: Settings) -> SemPopulation:
    read = schema_of(settings).read(settings)
    if isinstance(read, ConfiguralPopulation):
        return SemPopulation(population_syntax(read), read)
    return SemPopulation(read.syntax or "", read)


def estimator(settings: Settings, columns: tuple[str, ...]) -> SemEstimator[Any]:
    read = ModelSettings.read(settings)
    return method_of(read)(read, columns)
