"""Preset populations, written out as the lavaan syntax that is then used like any other."""

from functools import partial
from itertools import combinations

from simstudy.core import InputError
from simstudy.engines.sem.model.added import Added, Levels
from simstudy.engines.sem.model.presets import SHARES, _each, _split, variance_ratios
from simstudy.engines.sem.population.settings import ConfiguralPopulation


def population_syntax(settings: ConfiguralPopulation) -> str:
    """Return the syntax, with a block for each group if they differ."""
    groups = [_one_group(settings, label) for label in settings.labels or ("",)]
    return Added(settings.add).after(groups, settings.labels)


def _one_group(settings: ConfiguralPopulation, label: str) -> Levels:
    given, counts = partial(settings.in_group, label=label), settings.items
    items = [f"y{i + 1}" for i in range(sum(counts) if isinstance(counts, list) else counts)]
    factors = _split(items, counts if isinstance(counts, list) else settings.factors)
    if isinstance(counts, list) and settings.factors not in (1, len(counts)):
        raise InputError(
            f"items lists {len(counts)} factors, but factors = {settings.factors}. Remove one."
        )
    if (correlation := given("factor_correlation")) and len(factors) == 1:
        raise InputError("factor_correlation needs several factors. Set factors, or remove it.")
    loading = _each("loading", given("loading"), items)
    within_residual = {item: 1 - value * value for item, value in loading.items()}
    if settings.within_residual is not None:
        within_residual = _each("within_residual", given("within_residual"), items)
    elif min(within_residual.values()) <= 0:
        raise InputError(
            "a loading of 1 or more leaves no within_residual, whose default is 1 - loading^2. "
            "Use a smaller loading, or set within_residual."
        )

    def level(stem: str, variance: dict[str, float], residual: dict[str, float]) -> list[str]:
        lines = [f"{stem}{f} =~ {_weighted(loading, own)}" for f, own in factors.items()]
        lines += [f"{stem}{f} ~~ {variance[f]:.15g}*{stem}{f}" for f in factors]
        for f, g in combinations(factors, 2):
            covariance = correlation * (variance[f] * variance[g]) ** 0.5
            lines.append(f"{stem}{f} ~~ {covariance:.15g}*{stem}{g}")
        return lines + [f"{item} ~~ {residual[item]:.15g}*{item}" for item in items]

    first = level("fw", dict.fromkeys(factors, 1.0), within_residual)
    if settings.rows is not None:
        return [first]
    stems = ["fb", "fsite"] if settings.sites else ["fb"]
    variances = variance_ratios({s: _each(SHARES[s], given(SHARES[s]), factors) for s in stems})
    second, *third = (
        level(stem, variances[stem], _each(name, given(name), items))
        for stem, name in zip(stems, ("between_residual", "site_residual"), strict=False)
    )
    if settings.preset == "shared_and_configural":
        even = [0.5 - 0.4 * i / max(len(items) - 1, 1) for i in range(len(items))]
        stated = given("shared_loading")
        shared = _each("shared_loading", even if stated is None else stated, items)
        second += [f"fs =~ {_weighted(shared, items)}", "fs ~~ 1*fs"]
    return [first, second, *third]


def _weighted(weights: dict[str, float], items: list[str]) -> str:
    return " + ".join(f"{weights[item]:.15g}*{item}" for item in items)
