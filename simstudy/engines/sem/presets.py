"""Presets, written out as the lavaan syntax that is then used like any other."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, combinations, pairwise

from simstudy.core import InputError, suggest
from simstudy.engines.sem.population_settings import ConfiguralPopulation
from simstudy.engines.sem.settings import ModelSettings
from simstudy.syntax.parser import IS_NAME

Factors = dict[str, list[str]]  # from the suffix of a factor's names to its items


def population_syntax(settings: ConfiguralPopulation) -> str:
    counts = settings.items
    items = [f"y{i + 1}" for i in range(sum(counts) if isinstance(counts, list) else counts)]
    factors = _split(items, counts if isinstance(counts, list) else settings.factors)
    if isinstance(counts, list) and settings.factors not in (1, len(counts)):
        raise InputError(
            f"items lists {len(counts)} factors, but factors = {settings.factors}. Remove one."
        )
    if settings.factor_correlation and len(factors) == 1:
        raise InputError("factor_correlation needs several factors. Set factors, or remove it.")
    loading = _each("loading", settings.loading, items)
    within_residual = {item: 1 - value * value for item, value in loading.items()}
    if settings.within_residual is not None:
        within_residual = _each("within_residual", settings.within_residual, items)
    elif min(within_residual.values()) <= 0:
        raise InputError(
            "a loading of 1 or more leaves no within_residual, whose default is 1 - loading^2. "
            "Use a smaller loading, or set within_residual."
        )
    between = {f: icc / (1 - icc) for f, icc in _each("icc", settings.icc, factors).items()}

    def level(stem: str, variance: dict[str, float], residual: dict[str, float]) -> list[str]:
        lines = [f"{stem}{f} =~ {_weighted(loading, own)}" for f, own in factors.items()]
        lines += [f"{stem}{f} ~~ {variance[f]:.15g}*{stem}{f}" for f in factors]
        for f, g in combinations(factors, 2):
            covariance = settings.factor_correlation * (variance[f] * variance[g]) ** 0.5
            lines.append(f"{stem}{f} ~~ {covariance:.15g}*{stem}{g}")
        return lines + [f"{item} ~~ {residual[item]:.15g}*{item}" for item in items]

    second = level("fb", between, _each("between_residual", settings.between_residual, items))
    if settings.preset == "shared_and_configural":
        even = [0.5 - 0.4 * i / max(len(items) - 1, 1) for i in range(len(items))]
        given = getattr(settings, "shared_loading", None)
        shared = _each("shared_loading", even if given is None else given, items)
        second += [f"fs =~ {_weighted(shared, items)}", "fs ~~ 1*fs"]
    return _blocks(level("fw", dict.fromkeys(factors, 1.0), within_residual), second)


def model_syntax(settings: ModelSettings, columns: Sequence[str]) -> str:
    factors = _model_factors(settings, columns)
    items = list(dict.fromkeys(item for own in factors.values() for item in own))
    tied = settings.preset in ("configural", "shared_and_configural")
    if not tied and (settings.icc is not None or settings.free_loadings):
        raise InputError(
            "icc and free_loadings need loadings that are tied across levels. Remove them, or use "
            "the preset configural or shared_and_configural."
        )
    residuals = settings.between_residuals
    zero = residuals if isinstance(residuals, list) else items * (residuals == "zero")
    for item in (*zero, *settings.free_loadings):
        if item not in items:
            raise InputError(f"'{item}' is not an item of the model. {suggest(item, items)}")

    def measurement(stem: str, f: str) -> str:
        own = [
            f"l{f}_{item}*{item}" if tied and item not in settings.free_loadings else item
            for item in factors[f]
        ]
        if tied and own == factors[f]:
            raise InputError("free_loadings unties a whole factor. Use the preset unconstrained.")
        return (
            f"{stem}{f} =~ {' + '.join([f'NA*{factors[f][0]}', *own[own[0] == factors[f][0] :]])}"
        )

    def standard(stem: str) -> list[str]:
        return [
            line for f in factors for line in (measurement(stem, f), f"{stem}{f} ~~ 1*{stem}{f}")
        ]

    first = _saturated(items, []) if settings.preset == "shared" else standard("fw")
    if settings.preset == "saturated_between":
        return _blocks(first, _saturated(items, zero))
    second = [measurement("fb", f) for f in factors] if tied else standard("fb")
    if tied:
        fixed = {} if settings.icc is None else _each("icc", settings.icc, factors)
        for f in factors:
            value = f"{fixed[f] / (1 - fixed[f]):.15g}*fb{f} + " if fixed else ""
            second.append(f"fb{f} ~~ {value}vb{f}*fb{f}")
    if settings.preset == "shared_and_configural":
        second += [f"fs =~ NA*{' + '.join(items)}", "fs ~~ 1*fs"]
        second += [f"fs ~~ 0*fb{f}" for f in factors]
    second += [f"{item} ~~ 0*{item}" for item in zero]
    defined = [f"icc{f} := vb{f} / (vb{f} + 1)" for f in factors if tied]
    return "\n".join([_blocks(first, second), *defined])


def _model_factors(settings: ModelSettings, columns: Sequence[str]) -> Factors:
    if isinstance(settings.factors, int):
        factors = _split([name for name in columns if name != settings.cluster], settings.factors)
    else:
        several = len(settings.factors) > 1
        factors = {f"_{name}" * several: own for name, own in settings.factors.items()}
    for suffix, own in factors.items():
        for name in (f"fw{suffix}", *own):
            if not IS_NAME(name):
                raise InputError(
                    f"'{name}' cannot be a name in a model. Use letters, digits, _ and . in the "
                    "names of items and factors, or choose the items with `factors`."
                )
    return factors


def _split(items: list[str], counts: int | list[int]) -> Factors:
    """Deal consecutive items to the factors f1, f2, ...: `counts` of them evenly, or as listed."""
    if isinstance(counts, int):
        if not items or len(items) % counts:
            raise InputError(
                f"{len(items)} items do not divide evenly over {counts} factor(s). "
                "List each factor's items."
            )
        counts = [len(items) // counts] * counts
    spans = enumerate(pairwise(accumulate(counts, initial=0)), 1)
    return {f"_f{i}" * (len(counts) > 1): items[a:b] for i, (a, b) in spans}


def _each(setting: str, value: float | list[float], names: Iterable[str]) -> dict[str, float]:
    names = list(names)
    if isinstance(value, list) and len(value) != len(names):
        raise InputError(
            f"{setting} lists {len(value)} values, for {len(names)} item(s) or factor(s). Give "
            "one number, or one for each. To compare values, list them in [grid]."
        )
    return dict(zip(names, value if isinstance(value, list) else [value] * len(names), strict=True))


def _weighted(weights: dict[str, float], items: list[str]) -> str:
    return " + ".join(f"{weights[item]:.15g}*{item}" for item in items)


def _saturated(items: list[str], zero: list[str]) -> list[str]:
    """Free all variances and covariances, but for the items in `zero`, which have none."""
    free = [item for item in items if item not in zero]
    lines = [f"{item} ~~ {' + '.join(free[i:])}" for i, item in enumerate(free)]
    return lines + [f"{item} ~~ 0*{item}" for item in zero]


def _blocks(first: list[str], second: list[str]) -> str:
    return "\n".join(["\n  ".join(["level: 1", *first]), "\n  ".join(["level: 2", *second])])
