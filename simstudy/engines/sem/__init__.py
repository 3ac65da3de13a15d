"""The `sem` engine: two-level structural equation models in lavaan syntax."""

from typing import Any

from simstudy.core import InputError, Origin, Settings, check_columns, suggest
from simstudy.engines.sem import presets
from simstudy.engines.sem.estimator import SemEstimator
from simstudy.engines.sem.population import SemPopulation
from simstudy.engines.sem.population_presets import population_syntax
from simstudy.engines.sem.population_settings import (
    ConfiguralPopulation,
    SharedPopulation,
    SyntaxPopulation,
    keys_of,
    read_population,
    schema_of,
)
from simstudy.engines.sem.settings import ModelSettings
from simstudy.engines.sem.structure import structure_of
from simstudy.syntax.parser import tidy

REVISION = 1
ISOLATED = False
PRESET_ONLY = ("factors", "free_loadings", "between_residuals", "icc")
ONE_SOURCE = "give either 'preset' or 'syntax', and not both."


def _stated(settings: SyntaxPopulation | ModelSettings) -> dict[str, Any]:
    return settings.stated() | ({"syntax": tidy(settings.syntax)} if settings.syntax else {})


def population_keys(table: Settings, offered: set[str], origin: Origin) -> set[str]:
    return keys_of(table, offered)


def defaults(settings: Settings) -> Settings:
    is_population = "clusters" in settings or "rows" in settings
    fields = (SharedPopulation if is_population else ModelSettings).model_fields
    return {name: field.default for name, field in fields.items() if not field.is_required()}


def population_settings(table: Settings, origin: Origin) -> dict[str, Any]:
    if "preset" in table and "syntax" in table:
        raise InputError(ONE_SOURCE)
    return _stated(read_population(table))


def model_settings(table: Settings, origin: Origin) -> dict[str, Any]:
    settings = ModelSettings.read(table)
    if (settings.preset is None) == (settings.syntax is None):
        raise InputError(ONE_SOURCE)
    if settings.preset and settings.std_lv:
        raise InputError("a preset sets its own scale. Remove std_lv.")
    for key in PRESET_ONLY:
        if key in table and not settings.preset:
            raise InputError(
                f"'{key}' is a setting of a preset. Write it in the syntax, and remove it."
            )
    if settings.syntax is not None:
        structure_of(tidy(settings.syntax), settings.std_lv)
    return _stated(settings)


def model_table(model: Any) -> dict[str, Any]:
    if not isinstance(model, str):
        raise InputError("the model must be lavaan syntax or a preset's name, as text.")
    return {"preset": model} if model.isidentifier() else {"syntax": model}


def population(settings: Settings) -> SemPopulation:
    read = schema_of(settings).read(settings)
    if isinstance(read, ConfiguralPopulation):
        return SemPopulation(population_syntax(read), read)
    return SemPopulation(read.syntax or "", read)


def estimator(settings: Settings, columns: tuple[str, ...]) -> SemEstimator:
    read = ModelSettings.read(settings)
    if read.cluster not in columns:
        raise InputError(
            f"the data have no column '{read.cluster}'. Set cluster to the column that "
            f"identifies the clusters. {suggest(read.cluster, columns)}"
        )
    model = SemEstimator(read.syntax or presets.model_syntax(read, columns), read)
    check_columns(model.structure.items, columns)
    return model
