"""From free parameters to the values of a table: numbering, definitions and factors' signs."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.models.lavaan.syntax.table import Table


def _joined(links: Iterable[Sequence[Hashable]]) -> dict[Hashable, list[Hashable]]:
    """Return, for each member of a link, the one list of all that it is linked to."""
    family: dict[Hashable, list[Hashable]] = {}
    for link in links:
        for member in link:
            small, large = sorted((family.setdefault(m, [m]) for m in (member, link[0])), key=len)
            if small is not large:
                large += small
                family.update(dict.fromkeys(small, large))
    return family


def parameter_numbers(table: Table, ties: Iterable[Sequence[int]] = ()) -> Ints:
    """Return each row's place in theta, or -1 if it is fixed.

    Rows share a place if they have one label, or stand together in one of `ties`.
    """
    names = [row.label or i for i, row in enumerate(table.rows)]
    family = _joined([names[i] for i in tie] for tie in ties)
    places: dict[Hashable, int] = {}
    return np.array(
        [
            places.setdefault(family.get(name, [name])[0], len(places)) if row.value is None else -1
            for name, row in zip(names, table.rows, strict=True)
        ]
    )


def defined(table: Table, values: Floats) -> Floats:
    """Return each `:=` (R, definitions), from the values of the rows (R, rows)."""
    labelled = [(row.label, i) for i, row in enumerate(table.rows) if row.label]
    known = {label: values[:, i].copy() for label, i in reversed(labelled)}
    out = np.empty((len(values), len(table.definitions)))
    for i, (name, expression, _) in enumerate(table.definitions):
        known[name] = out[:, i] = expression(known)
    return np.where(np.isfinite(out), out, np.nan)


class Reflection(NamedTuple):
    """Factors that can change sign together without changing the fit."""

    parameters: list[int]  # those that change sign with them
    loadings: dict[str, int]  # their free loadings' places in theta, by name


def reflections(table: Table, numbers: Ints) -> list[Reflection]:
    """Find them in a table whose rows have the places `numbers` in theta."""
    rows, places = table.rows, numbers.tolist()
    touching: dict[Hashable, list[int]] = {
        (row.group, row.level, row.lhs): [] for row in rows if row.op == "=~"
    }
    ends = [[(row.group, row.level, name) for name in (row.lhs, row.rhs)] for row in rows]
    links: dict[Hashable, list[Hashable]] = {factor: [factor] for factor in touching}
    for i, row in enumerate(rows):
        factors: list[Hashable] = [end for end in ends[i] if end in touching]
        for factor in factors:
            touching[factor].append(i)
        if row.op == "=~" and places[i] >= 0:
            links.setdefault(places[i], []).append(factors[0])
        elif row.value:  # a fixed value keeps its sign only if both its ends are reflected
            links["fixed", i] = factors
    family, uses, found = _joined(links.values()), np.bincount(numbers[numbers >= 0]), []
    # A random slope changes sign with one end of its path.
    named = (((row.group, 2, row.random), own) for row, own in zip(rows, ends, strict=True))
    slopes = [(slope, own) for slope, own in named if slope in touching]
    for first in dict.fromkeys(family[factor][0] for factor in touching):
        members = set(family[first])
        members |= {slope for slope, (a, b) in slopes if (a in members) != (b in members)}
        near = sorted({i for factor in members for i in touching[factor]})
        turned = [i for i in near if (ends[i][0] in members) != (ends[i][1] in members)]
        free = [i for i in turned if places[i] >= 0]
        parameters = sorted({places[i] for i in free})
        loadings = {
            rows[i].name: places[i] for i in free if rows[i].op == "=~" and ends[i][0] in members
        }
        breaks = any(rows[i].value for i in turned) or uses[parameters].sum() > len(free)
        breaks |= any(((a in members) != (b in members)) != (s in members) for s, (a, b) in slopes)
        if loadings and not breaks:
            found.append(Reflection(parameters, loadings))
    # A factor of factors is turned after them, since they change the signs of its loadings.
    of_factor = {row.name: (row.group, row.level, row.rhs) in touching for row in rows}
    return sorted(found, key=lambda own: any(of_factor[name] for name in own.loadings))


def aligning_signs(found: Iterable[Reflection], theta: Floats, truth: Mapping[str, Any]) -> Floats:
    """Return the signs (R, q) that turn each factor to the truth, or its first loading positive.

    A true value may be an array, with each fit's own or NaN.
    """
    signs = np.ones_like(theta)
    for parameters, loadings in found:
        places = list(loadings.values())
        wanted = np.empty((len(theta), len(places)))
        for j, name in enumerate(loadings):
            wanted[:, j] = truth.get(name, 0.0)
        wanted[np.isnan(wanted)] = 0.0
        wanted[~wanted.any(axis=1), 0] = 1.0
        agreement = (wanted * signs[:, places] * theta[:, places]).sum(axis=1)
        signs[np.ix_(np.flatnonzero(agreement < 0), np.array(parameters))] *= -1
    return signs
