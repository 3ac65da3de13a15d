"""Generating values where the model or the population has random slopes, or a whole predictor.

Both are written as ordinary tables, in which a random path has its mean and a slope is an observed
variable of level 2. Slopes are matched by their paths, whatever their names. A path of level 1
means the same whether it multiplies the whole of a variable, its latent part or its deviation from
the cluster's mean. What that leaves of the outcome at level 2 does not.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from simstudy.models.lavaan.scaling import rescaled
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.slopes import (
    Path,
    affected,
    bare,
    chains,
    covariance_row,
    has_slopes,
    is_implicit,
    is_whole,
    mean_label,
    paths_of,
    slope_names,
)
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.truth.completion import products_without
from simstudy.models.lavaan.truth.generating import MOVED, Generating, generating
from simstudy.models.lavaan.truth.meanings import BLENDED, Equations, equations

LEFT_OUT = "the model leaves out the path {}, whose slope varies or takes the whole predictor"
OTHER_PART = (
    "the path {} multiplies another part of its predictor than in the population, which changes "
    "what its outcome is at level 2"
)
UNMATCHED = "the model and the population do not share their slopes among the same paths"
COVARYING = (
    "two slopes that it multiplies covary, so their product is not the average indirect effect"
)
Ends = tuple[str, str]


class Pair(NamedTuple):
    """One group of a model, with the population's."""

    model: Table
    source: Table
    paths: dict[Ends, Path]  # the model's, by the variables of the population that they join
    true_paths: dict[Ends, Path]
    between: Equations  # the population's level 2

    def mean(self, name: str) -> float:
        place = self.between.place
        return float(self.between.mean[0, place[name]]) if name in place else 0.0

    def covariance(self, first: str | float, second: str | float) -> float:
        """Return that of two variables of level 2, or 0 if one is a constant or unknown."""
        a, b = (self.between.place.get(str(name), -1) for name in (first, second))
        covariance = self.between.covariance
        absent = min(a, b) < 0 or self.between.is_zero(covariance)[0, a, b]
        return 0.0 if absent else float(covariance[0, a, b])

    def true_slope(self, ends: Ends) -> str | float:
        """Return the name of a path's slope in the population, or else its value."""
        row = self.true_paths[ends].row if ends in self.true_paths else None
        return (row and (row.random or row.value)) or 0.0

    def varies(self, ends: Ends) -> bool:
        return self.covariance(self.true_slope(ends), self.true_slope(ends)) > 0


def _paired(model: Table, source: Table, centred: Mapping[str, str]) -> Pair:
    return Pair(
        model,
        source,
        {(p.outcome, centred.get(p.predictor, p.predictor)): p for p in paths_of(model)},
        {p[:2]: p for p in paths_of(source)},
        equations(source, 2, {*source.observed, *source.latent}),
    )


def holds_a_slope_fixed(table: Table, groups: Mapping[str, Table]) -> bool:
    """Say whether a model without random slopes has both ends of a path whose slope varies."""
    if has_slopes(table.rows):
        return False
    for source in filter(lambda own: slope_names(own.rows), groups.values()):
        pair = _paired(table, source, {})
        seen = equations(source, 1, table.observed).place.keys()
        if any(seen >= {*ends} and pair.varies(ends) for ends in pair.true_paths):
            return True
    return False


def generating_with_slopes(
    table: Table,
    groups: Mapping[str, Table],
    used: Collection[str],
    linear: bool,
    centred: Mapping[str, str],
) -> Generating:
    """Do as `generating`. `centred` has the columns that are a variable less its cluster's mean."""
    if not any(has_slopes(own.rows) for own in (table, *groups.values())):
        return generating(table, groups, used, linear)
    pairs = {label: _paired(own, groups[label], centred) for label, own in table.groups.items()}
    kept = [
        i
        for i, row in enumerate(table.rows)
        if not (row.lhs in centred or is_implicit(row, table.groups[row.group]))
        and not (row.op == "~~" and row.rhs in centred)
    ]
    rows = [_plain_row(table.rows[i], centred) for i in kept]
    rows += [  # so that a centred variable does not pass for a blend of two levels
        Parameter(name, "~~", name, 2, group=label)
        for label, own in table.groups.items()
        for name in {centred[name] for name in own.observed if name in centred}
        if name not in own.at(2).observed
    ]
    plain = Table(tuple(rows), table.definitions, table.constraints)
    used = {*used, *slope_names(table.rows)}

    unscaled = {label: _plain_source(pair, {}) for label, pair in pairs.items()}
    conversion = generating(plain, unscaled, used, linear).conversion
    scale = {table.rows[i]: conversion[k] for k, i in enumerate(kept)}
    slopes = {label: _matched(pair, scale) for label, pair in pairs.items()}
    sources = {label: _plain_source(pair, slopes[label]) for label, pair in pairs.items()}
    found = generating(plain, sources, used, linear)

    values, std = np.full((2, len(table.rows)), np.nan)
    values[kept], std[kept] = found.values[: len(kept)], found.standardised[: len(kept)]
    names = {rows[k].name: table.rows[i].name for k, i in enumerate(kept)}
    reasons = {names[name]: why for name, why in found.reasons.items() if name in names}
    hint = {names[name]: near for name, near in found.hint.items() if name in names}
    for i, row in enumerate(table.rows):
        why, own = reasons.get(row.name), slopes[row.group]
        if math.isfinite(value := _regardless(row, why, table, own, sources[row.group], used)):
            values[i] = hint[row.name] = value
            del reasons[row.name]
    for label, pair in pairs.items():
        reasons |= _other_meanings(pair, slopes[label], reasons, centred)
    unknown = np.isin(table.names, list(reasons))
    values[unknown] = np.nan
    values = np.where([bool(row.random) for row in table.rows], 0.0, values)
    # The ordinary table lacks the variance that slopes add, so it cannot standardise.
    std[unknown | any(pair.varies(e) for pair in pairs.values() for e in pair.true_paths)] = np.nan
    for pair in pairs.values():
        reasons |= _partial_indirect_effects(table, pair)
    distorted = found.distorted or holds_a_slope_fixed(table, groups)
    lacking = np.zeros(len(values), bool)  # which that table cannot tell either
    return Generating(values, std, lacking, hint, reasons, distorted, np.nan * values)


def _plain_row(row: Parameter, centred: Mapping[str, str]) -> Parameter:
    rhs = centred.get(row.rhs, bare(row.rhs))
    return row._replace(rhs=rhs, random=None, value=None) if row.random else row._replace(rhs=rhs)


class Slope(NamedTuple):
    """What one of a model's slopes is in the population."""

    source: str | float  # a slope's name, or a constant
    scale: float  # the model's slope for each unit of that


def _matched(pair: Pair, scale: Mapping[Parameter, float]) -> dict[str, Slope]:
    """Return the model's slopes that are one thing in the population, and are the only such."""
    found: dict[str, set[Slope]] = {}
    for ends, path in pair.paths.items():
        if path.row.random:
            own = Slope(pair.true_slope(ends), float(f"{scale[path.row]:.13g}"))
            found.setdefault(path.row.random, set()).add(own)
    sources = [slope.source for own in found.values() for slope in own]
    return {
        name: slope
        for name, (slope, *others) in found.items()
        if not others
        and math.isfinite(slope.scale)
        and (not isinstance(slope.source, str) or sources.count(slope.source) == 1)
    }


def _plain_source(pair: Pair, slopes: Mapping[str, Slope]) -> Table:
    """Return the population with the model's `slopes` as variables, under the model's names."""
    source, group = pair.source, pair.source.rows[0].group
    names = {name: f"slope of {name}" for name in slope_names(source.rows)}
    names |= {own.source: name for name, own in slopes.items() if isinstance(own.source, str)}
    units = {own.source: 1 / own.scale for own in slopes.values()}
    undivided, rows = _undivided(pair), []
    for row in source.rows:
        if row.random:
            rows.append(_plain_row(row, {})._replace(value=pair.mean(row.random)))
        elif not (is_implicit(row, source) or (row.level == 2 and undivided & {row.lhs, row.rhs})):
            value = rescaled(row, row.value, lambda name: units.get(name, 1.0))
            lhs, rhs = (names.get(name, bare(name)) for name in (row.lhs, row.rhs))
            rows.append(row._replace(lhs=lhs, rhs=rhs, value=value))
    for name, (value, scale) in slopes.items():
        if not isinstance(value, str):
            rows.append(Parameter(name, "~1", "", 2, value=value * scale, group=group))
            rows.append(Parameter(name, "~~", name, 2, value=0.0, group=group))
    return Table(tuple(rows))


def _undivided(pair: Pair) -> set[str]:
    """Return the model's covariates of level 1 whose parts have no separate effects."""
    wholes = {bare(name) for name in pair.source.observed if is_whole(name)}
    apart = {path.predictor for path in pair.true_paths.values() if not path.is_whole}
    apart |= {row.key[3] for row in pair.source.at(2).rows if row.key[1] == "~" and row.value}
    apart |= {*pair.model.at(2).observed, *(outcome for outcome, _ in pair.paths)}
    return wholes - apart


def _regardless(
    row: Parameter,
    why: str | None,
    table: Table,
    slopes: Mapping[str, Slope],
    source: Table,
    used: Collection[str],
) -> float:
    """Return the value of a slope's row that the reason `why` has no bearing on, or else NaN.

    A constant slope has no variance at any level, and no mean moves with other variables' origins.
    """
    tied = row.label and (table.constraints or sum(r.label == row.label for r in table.rows) > 1)
    constant = {name for name, slope in slopes.items() if not isinstance(slope.source, str)}
    if why == BLENDED and row.op == "~~" and constant & {row.lhs, row.rhs} and not tied:
        return 0.0
    if why != MOVED or row.lhs not in slopes or tied:
        return math.nan
    block = table.groups[row.group].at(2)
    predictors = {r.key[3] for r in block.rows if r.key[1:3] == ("~", row.lhs) and r.value != 0}
    if predictors & {*block.latent, *table.at(1).observed}:
        return math.nan
    level = equations(source, 2, used)
    return float((level.intercept if predictors else level.mean)[0, level.place[row.lhs]])


def _other_meanings(
    pair: Pair, slopes: Mapping[str, Slope], reasons: Mapping[str, str], centred: Collection[str]
) -> dict[str, str]:
    """Return why rows have no generating value although the ordinary tables give them one."""
    model, true_paths = pair.model, list(pair.true_paths.values())
    for ends, path in pair.true_paths.items():
        special = pair.varies(ends) or (
            is_whole(path.row.rhs) and ends[1] in pair.source.at(2).observed
        )
        if (
            special
            and ends not in pair.paths
            and affected(true_paths, ends[:1]) & {*model.observed}
        ):
            return dict.fromkeys(model.names, LEFT_OUT.format(" ~ ".join(ends)))
    changed: dict[str, str] = {}  # variables of level 2, and why
    for ends, path in pair.paths.items():
        if _takes_another_part(pair, ends, centred):
            names = affected([*true_paths, *pair.paths.values()], ends[:1])
            changed |= dict.fromkeys(names, OTHER_PART.format(" ~ ".join(ends)))
        if (slope := path.row.random) and (path.row.name in reasons or slope not in slopes):
            changed[slope] = reasons.get(path.row.name, UNMATCHED)
    rows = [row for row in model.rows if row.level == 2 or row.op == "~1"]
    for row in rows:  # a factor of such variables, which gives its other items another meaning
        if row.op == "=~" and row.rhs in changed:
            changed[row.lhs] = changed[row.rhs]
    for row in rows:  # and the rest of an equation that has one
        if row.key[1] == "~" and row.key[3] in changed and row.value != 0:
            changed.setdefault(row.key[2], changed[row.key[3]])
    return {
        row.name: changed[name]
        for row in rows
        for name in (row.lhs, row.rhs)
        if name in changed and row.value is None
    }


def _takes_another_part(pair: Pair, ends: Ends, centred: Collection[str]) -> bool:
    path, true = pair.paths[ends], pair.true_paths.get(ends)
    if not true or not has_slopes([path.row, true.row]):
        return False
    if path.predictor in centred:
        return True
    predictor = ends[1]
    within = equations(_plain_source(pair, {}), 1, {predictor, *pair.source.observed})
    mean = within.mean[0, within.place[predictor]] if predictor in within.place else 0.0
    differ = pair.covariance(predictor, predictor) or pair.mean(predictor) or mean
    return path.is_whole != true.is_whole and bool(differ)


def _partial_indirect_effects(table: Table, pair: Pair) -> dict[str, str]:
    """Return the definitions that multiply two mean slopes, and leave out that they covary."""
    found: dict[str, str] = {}
    paths = [path._replace(predictor=ends[1]) for ends, path in pair.paths.items()]
    for first, second in chains(paths) if table.definitions else ():
        a, b = mean_label(pair.model, first), mean_label(pair.model, second)
        if a and b and pair.covariance(pair.true_slope(first[:2]), pair.true_slope(second[:2])):
            row = covariance_row(pair.model, first, second)
            found |= dict.fromkeys(products_without(table, a, b, row and row.label), COVARYING)
    return found
