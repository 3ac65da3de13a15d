"""Warnings and notes about defaults that are seldom what a model of this shape means."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from simstudy.models.lavaan.syntax.products import lacking_covariances
from simstudy.models.lavaan.syntax.slopes import (
    affected,
    chains,
    covariance_row,
    mean_label,
    paths_of,
    slope_names,
    unstated_covariances,
)
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.truth.completion import products_without


@lru_cache(maxsize=256)
def cautions(table: Table, growth: bool, columns: tuple[str, ...]) -> tuple[str, ...]:
    found = list(_columns_as_labels(table, columns))
    for group in table.groups.values():
        for level in group.levels:
            block = group.at(level)
            # The means of these are at a higher level.
            above = {name for k in group.levels[level:] for name in group.at(k).observed}
            held = {r.lhs for r in block.rows if r.op == "~1" and r.value == 0 and not r.line}
            held -= above
            found += _held_intercepts(block, held) if growth else _held_slopes(block, held, above)
        found += _slope_cautions(group, table, columns)
    found += filter(None, [why_untestable(table)])
    return tuple(dict.fromkeys(found))


@lru_cache(maxsize=256)
def why_untestable(table: Table) -> str:
    """Say why a model misfits even if its equations are true, or nothing if it does not."""
    for group in table.groups.values():
        for level in table.levels:
            for name, others in lacking_covariances(group.at(level).rows).items():
                return (
                    f"The product {name} holds an outcome, and as in lavaan lacks covariances that "
                    "it must have. So there is no test or index of fit. To get them, add "
                    f"'{name} ~~ {' + '.join(others)}', and the other predictors' covariances."
                )
    return ""


def _columns_as_labels(table: Table, columns: tuple[str, ...]) -> Iterator[str]:
    """Find `y ~ x*z`, an interaction in R's formulas, where the label x serves no purpose."""
    uses = Counter(row.label for row in next(iter(table.groups.values())).rows)
    uses.update(name for line in table.definitions for name in line.expression.names)
    uses.update(name for line in table.constraints for name in line.lhs.names + line.rhs.names)
    for row in table.rows:
        if row.op == "~" and row.label in columns and uses[row.label] == 1:
            x, z = row.label, row.rhs
            yield (
                f"In {x}*{z}, '{x}' is a label, as in lavaan, and not the column. For an "
                f"interaction write '{x} + {z} + {x}:{z}'."
            )


def _held_slopes(block: Table, held: set[str], above: set[str]) -> Iterator[str]:
    """Find a factor with times for loadings, on items of a factor whose loadings are all 1."""
    loadings = {
        factor: {row.rhs: row.value for row in block.rows if (row.lhs, row.op) == (factor, "=~")}
        for factor in block.latent
    }
    intercepts = [own for own in loadings.values() if set(own.values()) == {1}]
    for factor, own in loadings.items():
        times = {value for value in own.values() if value is not None}
        grows = len(times) > 1 and any(own.keys() <= items.keys() for items in intercepts)
        if grows and factor in held and not own.keys() & above:
            yield (
                f"The mean of the slope '{factor}' is held at 0, as in lavaan's sem(). For a "
                f"growth model set growth = true. If you mean it, write '{factor} ~ 0*1'."
            )


def _held_intercepts(block: Table, held: set[str]) -> Iterator[str]:
    indicators = block.sides("=~", "rhs")
    for name in block.observed:
        if name in held and name not in indicators:
            yield (
                f"The intercept of '{name}' is held at 0, as in lavaan's growth(), though it is no "
                f"indicator. To free it write '{name} ~ 1'."
            )


def slope_notes(table: Table) -> list[str]:
    """Say which covariances are held at zero, and which slopes take a latent part."""
    notes = []
    for group in table.groups.values():
        if pairs := unstated_covariances(group):
            notes.append(f"Held at 0 at level 2, since they are not stated: {', '.join(pairs)}")
        notes += [
            f"The slope {row.random} multiplies the latent within part of {name}, and not "
            f"whole({name})"
            for _, name, _, row in paths_of(group)
            if row.random and row.rhs in group.at(2).observed
        ]
    return list(dict.fromkeys(notes))


def _slope_cautions(group: Table, table: Table, columns: tuple[str, ...]) -> Iterator[str]:
    """Warn of slopes that hide a column or lack an intercept, and of partial indirect effects."""
    for name in slope_names(group.rows):
        if name in columns:
            yield f"'{name}' is a random slope here, and not the column. To use both, rename it."
    paths = paths_of(group)
    random = [path for path in paths if path.row.random]
    for outcome, *_ in random:
        if not affected(paths, [outcome]) & {*group.at(2).observed} and outcome in group.observed:
            yield (
                f"'{outcome}' has a random slope but no random intercept, since level 2 does not "
                f"name it. For one, write '{outcome} ~~ {outcome}' there."
            )
    for first, second in chains(paths) if len(random) > 1 else ():
        a, b = first.row.random, second.row.random
        covariance = covariance_row(group, first, second)
        means = mean_label(group, first), mean_label(group, second)
        if not (a and b and means[0] and means[1]) or (covariance and covariance.value == 0):
            continue
        products = products_without(table, means[0], means[1], None)
        lacking = products_without(table, means[0], means[1], covariance and covariance.label)
        if products and products == lacking:
            yield (
                f"'{products[0]}' multiplies the means of the slopes {a} and {b}, but the average "
                f"indirect effect also has their covariance. State it as '{a} ~~ c{a}{b}*{b}', and "
                f"add c{a}{b}."
            )
