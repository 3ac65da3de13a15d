"""Columns that a model makes before fitting, such as observed cluster means."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Batch, Floats, Ints, check_columns
from simstudy.core.errors import InputError, located
from simstudy.engines.sem.observed.classes import sorted_runs
from simstudy.models.expression import Expression, parse_expression
from simstudy.models.formula.grammar import NAME
from simstudy.models.lavaan.syntax.products import components
from simstudy.models.lavaan.syntax.slopes import bare, is_whole

MEANS = re.compile(rf"(?<![\w.])(grand_mean|site_mean|mean)\s*\(\s*({NAME})\s*\)")
Derive = tuple[tuple[str, str], ...]


class Formula(NamedTuple):
    expression: Expression
    sources: Mapping[str, tuple[str, str]]  # each name's function, if any, and its column


@lru_cache(maxsize=256)
def formula_of(text: str) -> Formula:
    means = {f".{call[1]}.{call[2]}": (call[1], call[2]) for call in MEANS.finditer(text)}
    expression = parse_expression(MEANS.sub(r".\1.\2", text))
    return Formula(expression, {name: means.get(name, ("", name)) for name in expression.names})


def derived_columns(derive: Derive, columns: tuple[str, ...], cluster: str) -> tuple[str, ...]:
    """Check the formulas; return the data's columns with the derived ones."""
    for name, text in derive:
        with located(f"derive.{name}: "):
            if name in columns:
                raise InputError("the data have that column already. Choose another name.")
            sources = formula_of(text).sources.values()
            if not sources:
                raise InputError('it uses no column. Write a formula such as "mean(x)".')
            check_columns([column for _, column in sources], columns)
            check_columns([cluster for function, _ in sources if function == "mean"], columns)
        columns += (name,)
    return columns


def products_of(items: Iterable[str], columns: tuple[str, ...]) -> Derive:
    """Return the formulas of the products among `items` that the data do not have."""
    products = [name for name in items if components(name) and name not in columns]
    check_columns([part for name in products for part in components(name)], columns)
    return tuple((name, " * ".join(components(name))) for name in products)


def sorted_by(batch: Batch, cluster: str, site: str | None = None) -> tuple[Ints | None, Ints]:
    """Return the order that sorts each data set by cluster, if it needs one, and their bounds.

    With `site`, clusters are sorted within sites: one label in two sites is two clusters.
    """

    def runs() -> tuple[Ints | None, Ints]:
        first, bounds = sorted_by(batch, site) if site else (None, batch.arrays.offsets)
        codes = batch.codes(cluster)
        order, bounds = sorted_runs(codes if first is None else codes[first], bounds)
        return (order if first is None else first if order is None else first[order]), bounds

    return batch.once((sorted_by, cluster, site), runs)


def run_means(values: Floats, bounds: Ints) -> Floats:
    """Return, for each value, the mean of those observed in its run between `bounds`."""
    seen = ~np.isnan(values)
    sums, counts = (
        np.add.reduceat(x, bounds[:-1], -1) for x in (np.where(seen, values, 0), 1.0 * seen)
    )
    return np.repeat(sums / np.where(counts > 0, counts, np.nan), np.diff(bounds), -1)


def _evaluated(
    derive: Derive, column: Callable[[str], Floats], means: Callable[[str, Floats], Floats]
) -> Iterator[tuple[str, Floats, list[Floats]]]:
    """Yield each formula's name, values and inputs. `means` applies a function such as mean()."""
    made: dict[str, Floats] = {}
    for name, text in derive:
        expression, sources = formula_of(text)
        given = {}
        for key, (function, source) in sources.items():
            values = made[source] if source in made else column(source)
            given[key] = means(function, values) if function else values
        made[name] = expression(given)
        yield name, made[name], list(given.values())


def derived(
    batch: Batch, derive: Derive, cluster: str, site: str | None = None
) -> dict[str, Floats]:
    def means(function: str, values: Floats) -> Floats:
        order, bounds = None, batch.arrays.offsets
        if function != "grand_mean":
            units = (cluster, site) if function == "mean" else (str(site), None)
            order, bounds = sorted_by(batch, *units)
        if order is None:
            return run_means(values, bounds)
        out = np.empty_like(values)
        out[order] = run_means(values[order], bounds)
        return out

    made = {}
    for name, values, given in _evaluated(derive, batch.numbers, means):
        for row in np.flatnonzero(np.isnan(values) & ~np.isnan(given).any(axis=0))[:1]:
            raise InputError(
                f"derive.{name} is undefined in {batch.place(row)}. Change its formula."
            )
        made[name] = values
    return made


def wholes_of(items: Iterable[str]) -> Derive:
    """Return the formulas of the items that are the whole of a variable."""
    return tuple((name, bare(name)) for name in items if is_whole(name))


def centred_columns(derive: Mapping[str, str]) -> dict[str, str]:
    """Return the columns that are a variable less its cluster's mean, with that variable."""
    rng, bounds = np.random.default_rng(0), np.array([0, 3, 7])
    raw: dict[str, Floats] = defaultdict(lambda: 9 * rng.normal(size=7))

    def means(function: str, values: Floats) -> Floats:
        return run_means(values, bounds if function == "mean" else bounds[[0, -1]])

    return {
        name: column
        for name, made, _ in _evaluated(tuple(derive.items()), raw.__getitem__, means)
        for column, values in raw.items()
        if np.allclose(made, values - run_means(values, bounds), rtol=0, atol=1e-12)
    }
