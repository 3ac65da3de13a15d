"""Presets, written out as the lavaan syntax that is then used like any other."""

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from simstudy.core.errors import InputError, check_known
from simstudy.engines.sem.model.added import Added, Levels
from simstudy.engines.sem.settings import CLUSTER, GROUP, SITE, ModelSettings
from simstudy.models.formula.grammar import NAME
from simstudy.models.lavaan.syntax.modifiers import IS_NAME
from simstudy.models.lavaan.syntax.products import components
from simstudy.models.lavaan.syntax.slopes import bare

SHARES = {"fb": "icc", "fsite": "site_icc"}  # by the stem of an upper level's factors
IS_FACTOR = re.compile(r"(fw|fb|fsite)(_f\d+)?|fs").fullmatch  # of a preset that deals the items
Factors = dict[str, list[str]]  # from the suffix of a factor's names to its items


class Written(NamedTuple):
    levels: Levels
    defined: list[str]  # the definitions and constraints


def model_syntax(settings: ModelSettings, columns: Sequence[str], groups: Sequence[str]) -> str:
    factors = _model_factors(settings, columns)
    names = ["".join(label.split()) for label in groups]
    plain = all(IS_NAME(f"icc.g{name}") for name in names)  # or else `icc` goes by number
    written = [
        _one_group(settings, factors, name if plain else str(i), i)
        for i, name in enumerate(names, 1)
    ] or [_one_group(settings, factors, "", 0)]
    defined = [line for own in written for line in own.defined]
    return Added(settings.add).after([own.levels for own in written], tuple(groups), defined)


def _one_group(settings: ModelSettings, factors: Factors, label: str, number: int) -> Written:
    """Write the model of the group with this number, from 1, or of all rows if that is 0."""
    of_loadings, of_variances = (
        f"_g{number}" if number and kind not in settings.equal else ""
        for kind in ("loadings", "lv_variances")
    )
    # A later group's factors may take their scale from the first group's loadings.
    rescaled = number > 1 and not of_loadings and bool(of_variances)
    items = list(dict.fromkeys(item for own in factors.values() for item in own))
    tied = settings.preset in ("configural", "shared_and_configural")
    iccs = {"fb": settings.icc, "fsite": settings.site_icc}
    fixed = {
        stem: _each(SHARES[stem], value, factors)
        for stem, value in iccs.items()
        if value is not None
    }
    if not tied and (fixed or settings.free_loadings):
        raise InputError(
            "icc and free_loadings need loadings that are tied across levels. Remove them, or use "
            "the preset configural or shared_and_configural."
        )
    if fixed and rescaled:
        raise InputError("icc cannot be fixed while group_equal ties the loadings. Write syntax.")
    upper = {"fb": settings.between_residuals}
    upper |= {"fsite": settings.site_residuals} if settings.site_column else {}
    zero = {
        stem: own if isinstance(own, list) else items * (own == "zero")
        for stem, own in upper.items()
    }
    for item in chain(*zero.values(), settings.free_loadings):
        check_known(item, items, f"'{item}' is not an item of the model.")

    def measurement(stem: str, f: str) -> str:
        own = [
            f"l{f}_{item}{of_loadings}*{item}"
            if tied and item not in settings.free_loadings
            else item
            for item in factors[f]
        ]
        if tied and own == factors[f]:
            raise InputError("free_loadings unties a whole factor. Use the preset unconstrained.")
        return (
            f"{stem}{f} =~ {' + '.join([f'NA*{factors[f][0]}', *own[own[0] == factors[f][0] :]])}"
        )

    def variance(stem: str, f: str) -> str:
        return f"v{stem[1:]}{f}{of_variances}" if rescaled else "1"

    def standard(stem: str) -> list[str]:
        lines = (
            (measurement(stem, f), f"{stem}{f} ~~ {variance(stem, f)}*{stem}{f}") for f in factors
        )
        return [line for pair in lines for line in pair]

    ordinal = items if settings.ordered is True else settings.ordered or []
    first = _saturated(items, [], ordinal) if settings.preset == "shared" else standard("fw")
    if settings.preset == "saturated_between":
        return Written([first, *(_saturated(items, own) for own in zero.values())], [])
    blocks, defined = [first], []
    known = variance_ratios(fixed) if fixed.keys() == upper.keys() else {}
    for stem in upper:
        block = [measurement(stem, f) for f in factors] if tied else standard(stem)
        for f in factors if tied else ():
            value = f"{known[stem][f]:.15g}*{stem}{f} + " if known else ""
            own, *others = (f"v{name[1:]}{f}{of_variances}" for name in (stem, *upper))
            block.append(f"{stem}{f} ~~ {value}{own}*{stem}{f}")
            whole = " + ".join([*others, variance("fw", f)])
            defined.append(f"{SHARES[stem]}{f}{f'.g{label}' * bool(label)} := {own} / ({whole})")
            if stem in fixed and not known:
                defined.append(f"{own} == {fixed[stem][f]:.15g} * ({whole})")
        if settings.preset == "shared_and_configural" and stem == "fb":
            block += [f"fs =~ NA*{' + '.join(items)}", f"fs ~~ {variance('fs', '')}*fs"]
            block += [f"fs ~~ 0*fb{f}" for f in factors]
        blocks.append(block + [f"{item} ~~ 0*{item}" for item in zero[stem]])
    return Written(blocks, defined)


def variance_ratios(shares: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    """Return the upper variances that are these shares of each factor's, beside 1 within."""
    rest = {f: 1 - sum(own[f] for own in shares.values()) for f in shares["fb"]}
    if min(rest.values()) < 1e-12 and len(shares) > 1:
        raise InputError("icc and site_icc are shares of one variance. Keep their sum below 1.")
    return {stem: {f: own[f] / rest[f] for f in rest} for stem, own in shares.items()}


def _covariates(settings: ModelSettings) -> set[str]:
    """Return what `add` makes a predictor, or a factor's outcome or correlate, with its sources."""
    names = set()
    for row in Added(settings.add).rows:
        if row.op == "~" or (row.op == "~~" and IS_FACTOR(row.lhs)):
            names.add(row.rhs)
        if row.op in ("~", "~~") and IS_FACTOR(row.rhs):
            names.add(row.lhs)
    names = {bare(part) for name in names for part in components(name) or [name]}
    for name, formula in reversed(settings.derive.items()):
        if name in names:
            names |= {found[0] for found in re.finditer(NAME, formula)}
    return names


def item_lists(settings: ModelSettings, columns: Sequence[str]) -> Factors:
    """Return the setting `factors` that lists the items that a preset takes from these columns."""
    factors = _model_factors(settings, columns)
    return {suffix.removeprefix("_") or "f1": own for suffix, own in factors.items()}


def _model_factors(settings: ModelSettings, columns: Sequence[str]) -> Factors:
    if isinstance(settings.factors, int):
        others = {settings.cluster_column, settings.site_column, settings.group or GROUP}
        if {CLUSTER, SITE} <= set(columns):  # as in a population of three levels
            others |= {CLUSTER, SITE}
        others |= _covariates(settings)
        factors = _split([name for name in columns if name not in others], settings.factors)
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


def _saturated(items: list[str], zero: list[str], unit: Sequence[str] = ()) -> list[str]:
    """Free all (co)variances. The items in `zero` have none, and those in `unit` their default."""
    free = [item for item in items if item not in zero]
    partners = {y: free[i + (y in unit) :] for i, y in enumerate(free)}
    lines = [f"{y} ~~ {' + '.join(own)}" for y, own in partners.items() if own]
    return lines + [f"{item} ~~ 0*{item}" for item in zero]
