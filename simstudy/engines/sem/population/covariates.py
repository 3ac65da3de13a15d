"""A population's binary covariates, each of which varies at one level."""

from collections.abc import Collection

from simstudy.core import InputError
from simstudy.engines.sem.population.moments import GroupModel
from simstudy.engines.sem.population.settings import SyntaxPopulation
from simstudy.engines.sem.population.slopes import SlopeEquations
from simstudy.models.lavaan.syntax.slopes import has_slopes
from simstudy.sampling.binary import Binary, check_covariates

OF_NORMAL_SCORES = (
    "aggregation",
    "categories",
    "clip",
    "kurtosis",
    "loading_sd",
    "raw_thresholds",
    "skewness",
    "thresholds",
)


def _outcomes(moments: GroupModel) -> set[str]:
    paths = (row for row in moments.table.rows if row.key[1] == "~" and (row.value or row.random))
    return {row.key[2] for row in paths}


def _only_level(moments: GroupModel, place: int) -> int | None:
    """Return the one level at which a variable varies. With random slopes it must be level 2."""
    levels = [k for k, own in enumerate(moments.covariances, 1) if own[place, place] > 0]
    return (
        None if len(levels) > 1 or (has_slopes(moments.table.rows) and levels != [2]) else levels[0]
    )


def may_be_binary(moments: GroupModel, items: tuple[str, ...]) -> Collection[str]:
    varying = {name for i, name in enumerate(items) if _only_level(moments, i)}
    return varying - _outcomes(moments)


def binary_by_level(
    settings: SyntaxPopulation, moments: GroupModel, items: tuple[str, ...]
) -> dict[int, Binary]:
    if not settings.binary:
        return {}
    for key in OF_NORMAL_SCORES:
        if key in settings.stated() and getattr(settings, key):
            raise InputError(f"{key} is for normal scores. Remove it, or set binary = {{}}.")
    check_covariates(settings.binary, items, _outcomes(moments))
    values: dict[int, dict[str, list[float]]] = {}
    for name, own in settings.binary.items():
        if not (level := _only_level(moments, items.index(name))):
            raise InputError(
                f"binary: '{name}' must vary at one level only, and with random slopes at level 2. "
                "Name it at that level alone."
            )
        values.setdefault(level, {})[name] = own
    if has_slopes(moments.table.rows):
        equations = SlopeEquations(moments.table, items)
        return {2: Binary(values[2], items, equations.mean, equations.covariance)}
    return {
        level: Binary(own, items, moments.mean, moments.covariances[level - 1])
        for level, own in values.items()
    }
