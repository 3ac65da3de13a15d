"""The `sem` engine: two-level structural equation models in lavaan syntax."""

from typing import Any

from simstudy.core import InputError, Origin, Settings, check_columns, suggest
from simstudy.engines.sem import presets
from simstudy.engines.sem.estimator import SemEstimator
from simstudy.engines.sem.population import SemPopulation, moments_of
from simstudy.engines.sem.population_settings import (
    ConfiguralPopulation,
    SharedPopulation,
    SyntaxPopulation,
)
from simstudy.engines.sem.settings import ModelSettings
from simstudy.engines.sem.structure import structure_of
from simstudy.syntax.parser import tidy

REVISION = 1
ISOLATED = False
PRESET_ONLY = ("factors", "free_loadings", "between_residuals", "icc")
ONE_SOURCE = "give either 'preset' or 'syntax', and not both."


def _schema(table: Settings) -> type[SyntaxPopulation]:
    if "syntax" in table:
        return SyntaxPopulation
    return ConfiguralPopulation if table.get("preset") == "configural" else SharedPopulation


def _stated(settings: SyntaxPopulation | ModelSettings) -> dict[str, Any]:
    return settings.stated() | ({"syntax": tidy(settings.syntax)} if settings.syntax else {})


def population_keys(table: Settings, offered: set[str], origin: Origin) -> set[str]:
    return {*_schema(table).model_fields, *SyntaxPopulation.unbuilt}


def defaults(settings: Settings) -> Settings:
    fields = (SharedPopulation if "clusters" in settings else ModelSettings).model_fields
    return {name: field.default for name, field in fields.items() if not field.is_required()}


def population_settings(table: Settings, origin: Origin) -> dict[str, Any]:
    if "preset" in table and "syntax" in table:
        raise InputError(ONE_SOURCE)
    for key in sorted(
        table.keys() & SharedPopulation.model_fields.keys() - _schema(table).model_fields.keys()
    ):
        owner = "a preset" if "syntax" in table else 'preset = "shared_and_configural"'
        raise InputError(f"'{key}' is a setting of {owner}. Remove it.")
    if isinstance(table.get("syntax"), str):
        moments_of(tidy(table["syntax"]))  # a fault in the syntax comes before a missing size
    return _stated(_schema(table).read(table))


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
    read = _schema(settings).read(settings)
    if isinstance(read, ConfiguralPopulation):
        return SemPopulation(presets.population_syntax(read), read)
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
