"""The `dsem` engine: dynamic SEM with random means, slopes and log variances, by MCMC."""

from typing import Any

from simstudy.core import Capabilities, InputError, Origin, Settings, check_columns, suggest
from simstudy.engines.dsem.estimator import DsemEstimator
from simstudy.engines.dsem.model.structure import structure_of
from simstudy.engines.dsem.population.source import DsemPopulation
from simstudy.engines.dsem.settings import ModelSettings, PopulationSettings
from simstudy.models.lavaan.syntax.parser import tidy
from simstudy.models.timeseries.grid import duration
from simstudy.models.timeseries.series import check_role

REVISION = 2
CAPABILITIES = Capabilities(has_paths=True, withholds_pvalues=lambda _: True)
POPULATION_DEFAULTS = PopulationSettings.defaults()
MODEL_DEFAULTS = ModelSettings.defaults()


def population_keys(table: Settings, offered: set[str], origin: Origin) -> set[str]:
    return set(PopulationSettings.model_fields)


def population_settings(table: Settings, origin: Origin) -> dict[str, Any]:
    settings = PopulationSettings.read(table)
    return settings.stated() | {"syntax": tidy(settings.syntax)}


def model_settings(table: Settings, origin: Origin) -> dict[str, Any]:
    if "cluster" in table and "subject" not in table:
        table = {"subject" if key == "cluster" else key: value for key, value in table.items()}
    settings = ModelSettings.read(table)
    if isinstance(settings.interval, str):
        duration(settings.interval)
    settings.check_lengths(len(structure_of(tidy(settings.syntax), settings.time).free))
    return settings.stated() | {"syntax": tidy(settings.syntax)}


def model_table(model: Any) -> dict[str, Any]:
    if not isinstance(model, str):
        raise InputError("the model must be lavaan syntax with lag() and rv(), as text.")
    return {"syntax": model}


def population(settings: Settings) -> DsemPopulation:
    return DsemPopulation(PopulationSettings.read(settings))


def estimator(settings: Settings, columns: tuple[str, ...]) -> DsemEstimator:
    read = ModelSettings.read(settings)
    structure = structure_of(read.syntax, read.time)
    one_series = not (
        structure.process.two_level or "subject" in settings or read.subject in columns
    )
    for key in ("time",) if one_series else ("subject", "time"):
        check_role(key, getattr(read, key), columns)
    if read.subject in structure.process.measured or read.subject in structure.observed:
        raise InputError(f"'{read.subject}' is the subject column. Take it out of the model.")
    if read.time in (*structure.process.items, *structure.process.factors, *structure.factors):
        raise InputError(f"'{read.time}' is the time column. Take it out of the factors.")
    check_columns(structure.process.measured, columns)
    for name in structure.observed:
        if name not in columns:
            raise InputError(
                f"'{name}' is neither a column nor a random effect. "
                + suggest(name, (*structure.effects, *structure.factors, *columns))
            )
    return DsemEstimator(read, None if one_series else read.subject)
