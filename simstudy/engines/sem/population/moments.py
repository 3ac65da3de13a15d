"""The means and covariances that lavaan syntax with values implies, in each group."""

from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.core.errors import InputError, check_known, located
from simstudy.engines.sem.population.slopes import SlopeEquations
from simstudy.engines.sem.settings import CLUSTER, GROUP, SITE
from simstudy.models.lavaan import ram
from simstudy.models.lavaan.ram import Matrices
from simstudy.models.lavaan.syntax.parameters import LEVELS, Parameter
from simstudy.models.lavaan.syntax.parser import parse
from simstudy.models.lavaan.syntax.slopes import drawn_variables, has_slopes, with_slopes
from simstudy.models.lavaan.syntax.table import Table, population_table, unique
from simstudy.models.lavaan.syntax.writer import group_blocks, valued_levels
from simstudy.sampling.normal import semidefinite_root

MAX_PARAMETERS = 100_000


class GroupModel(NamedTuple):
    """One group's parameters, and the moments of its observed variables."""

    table: Table
    mean: Floats
    covariances: tuple[Floats, ...]  # by level. A single level has an empty second one.

    @property
    def within(self) -> Floats:
        return self.covariances[0]

    @property
    def between(self) -> Floats:
        return self.covariances[1]


@lru_cache(maxsize=1024)
def population_of_syntax(text: str, labels: tuple[str, ...]) -> tuple[Table, int]:
    """Return the table of all groups, and its number of levels."""
    syntax = parse(text, frozenset({"groups", "phantoms", "rv", "whole", "sites"}))
    syntax = with_slopes(syntax, of_model=False)
    if not syntax.groups and len(syntax.parameters) * len(labels) > MAX_PARAMETERS:
        raise InputError(
            f"the groups are over the limit of {MAX_PARAMETERS:,} parameters. Use fewer groups."
        )
    table = population_table(syntax, labels)
    if syntax.levels == 1 or (syntax.levels and not table.at(1).observed):
        raise InputError(
            "the syntax needs variables in a 'level: 1' block, and a 'level: 2' block. For one "
            "level, remove the 'level:' line."
        )
    if CLUSTER in table.observed:
        raise InputError(f"'{CLUSTER}' names the column of cluster numbers. Rename that variable.")
    if syntax.levels == 3 and not (table.at(2).observed and table.at(3).observed):
        raise InputError("each of three 'level:' blocks needs variables. Name some, or write two.")
    if syntax.levels == 3 and SITE in table.observed:
        raise InputError(f"'{SITE}' names the column of site numbers. Rename that variable.")
    if labels and GROUP in table.observed:
        raise InputError(f"'{GROUP}' names the column of group labels. Rename that variable.")
    for row in table.rows:
        if row.is_variance and row.value is not None and row.value < 0:
            raise InputError(f"the variance {row.name} = {row.value:g} is negative. Use 0 or more.")
    for label, own in table.groups.items() if labels else ():
        for level in table.levels:
            for name in sorted({*drawn_variables(table.at(level))} - {*own.at(level).observed}):
                raise InputError(
                    f"the group {label} lacks the variable '{name}' at level {level}. Give every "
                    "group the same observed variables."
                )
    return table, syntax.levels or 1


@lru_cache(maxsize=1024)
def moments_by_group(text: str, labels: tuple[str, ...]) -> dict[str, GroupModel]:
    """Return the moments of the observed variables; one is constant where it is not named."""
    table, levels = population_of_syntax(text, labels)
    found = {}
    for label, own in table.groups.items() if labels else [("", table)]:
        with located(in_group(label)):
            found[label] = group_model(own, drawn_variables(table), levels)
    return found


def in_group(label: str) -> str:
    return f"in the group {label}, " if label else ""


def group_model(table: Table, items: tuple[str, ...], levels: int) -> GroupModel:
    p = len(items)
    mean, covariances = np.zeros(p), [np.zeros((p, p))] * max(levels, 2)
    for level in range(1, levels + 1):  # which checks each level, with its random slopes at 0
        means, covariance = implied(table, unique(items + table.observed), level)
        mean += means[:p]
        covariances[level - 1] = covariance[:p, :p]
    if has_slopes(table.rows):
        mean, *covariances = SlopeEquations(table, items).moments()
    places = "within clusters, " * (levels > 1), "in the cluster means, ", "in the site means, "
    names: set[str] = set()
    for level, matrix in enumerate(np.cumsum(covariances, axis=0), 1):
        names |= set(items if level == len(covariances) else table.at(level).observed)
        where = places[level - 1]
        for name in dependent(matrix, items):
            if name in names:
                raise InputError(
                    f"{where}'{name}' is constant or a linear function of the other variables. "
                    "Give it a positive residual variance."
                )
    return GroupModel(table, mean, tuple(covariances))


def dependent(covariance: Floats, items: tuple[str, ...]) -> list[str]:
    """Return the variables that those before them determine."""
    pivots = np.diag(semidefinite_root(covariance.copy()))
    return [name for name, pivot in zip(items, pivots, strict=True) if pivot == 0]


def implied(table: Table, items: tuple[str, ...], level: int) -> tuple[Floats, Floats]:
    """Return the means and covariances of one level's variables: `items`, then its factors."""
    matrices = ram.level_of(table, items, level, repeat(-1))
    _, covariance, mean = (x[0] for x in ram.implied(matrices, np.empty((1, 0))))
    covaries = any(row.op == "~~" and row.lhs != row.rhs for row in table.rows)
    if covaries and not ram.are_proper(matrices.cells, matrices.size, np.empty((1, 0)))[0]:
        raise InputError(
            f"the variances and covariances at level {level} are impossible: their matrix is "
            "not positive semidefinite. Use smaller covariances."
        )
    if not np.abs(covariance).max(initial=0) < 1e100:
        raise InputError(f"the paths at level {level} imply infinite variances. Use smaller ones.")
    return mean, covariance


@lru_cache(maxsize=1024)
def standardised_syntax(
    text: str, labels: tuple[str, ...], which: bool | str | tuple[str, ...]
) -> str:
    """Return the syntax with the variances that give `which` variables or level the variance 1."""
    table, levels = population_of_syntax(text, labels)
    if has_slopes(table.rows):
        raise InputError("standardized does not support rv() and whole(). State the variances.")
    known = table.observed + table.latent
    for name in which if isinstance(which, tuple) else ():
        check_known(name, known, f"standardized: there is no variable '{name}'.")
    if which in LEVELS[levels:]:
        needed = "two" if which == "between" else "three"
        raise InputError(f'standardized = "{which}" needs {needed} levels. Use true.')
    texts = []
    for own in table.groups.values():
        rows = []
        for level in range(1, levels + 1):
            whole = which in (True, LEVELS[level - 1])
            chosen = which if isinstance(which, tuple) else known * whole
            rows += _standardised(own.at(level), chosen)
        texts.append(valued_levels(rows, levels, ".15g"))
    return group_blocks(labels, texts)


def _standardised(block: Table, chosen: tuple[str, ...]) -> list[Parameter]:
    """Solve diag(E S E') = 1 for the chosen diagonal of S, in which it is linear."""
    names = block.observed + block.latent
    matrices = Matrices.of(block.rows, names)
    total, residual = matrices.total, matrices.residual
    places = [i for i, name in enumerate(names) if name in chosen]
    residual[places, places] = 0.0
    rest = 1 - np.diag(total @ residual @ total.T)[places]
    try:
        solved = np.linalg.solve(total[np.ix_(places, places)] ** 2, rest)
    except np.linalg.LinAlgError:
        raise InputError("standardized: no variances suit these paths. Use smaller ones.") from None
    needed = {names[i]: round(float(v), 14) + 0.0 for i, v in zip(places, solved, strict=True)}
    rows = []
    for row in block.rows:
        if row.is_variance and row.lhs in needed:
            value = needed[row.lhs]
            if not value >= 0:
                raise InputError(
                    f"standardized: the paths to '{row.lhs}' explain more than its variance of 1, "
                    f"so {row.name} would be {value:.3g}. Use smaller ones."
                )
            if row.line and abs((row.value or 0.0) - value) > 1e-9:
                raise InputError(
                    f"standardized: a variance of 1 needs {row.name} = {value:.6g}, but line "
                    f"{row.line} of the syntax gives {row.value:g}. Remove that, or set "
                    'standardized to "within", "between" or a list of the other variables.'
                )
            row = row._replace(value=value)
        rows.append(row)
    return rows
