"""A fit as a population: its estimates, with the design of its data."""

from typing import Any

import numpy as np

from simstudy.core import InputError, Status
from simstudy.engines.sem.fitting.fitted import Fitted
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.observed.selection import Request, Rows
from simstudy.engines.sem.output.pilot_covariates import with_clustered_covariates
from simstudy.engines.sem.population.covariates import may_be_binary
from simstudy.engines.sem.population.moments import moments_by_group, population_of_syntax
from simstudy.models.lavaan.ram import KINDS
from simstudy.models.lavaan.syntax.products import components
from simstudy.models.lavaan.syntax.slopes import drawn_variables, is_implicit
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.syntax.writer import group_blocks, valued_levels
from simstudy.sampling.binary import two_valued
from simstudy.sampling.sizes import as_setting


def population_of(fit: Fitted, sources: list[Rows], request: Request) -> dict[str, Any]:
    """Return the settings of a design's population, from a converged fit to `sources`."""
    structure, layout = fit.structure, fit.structure.layout
    if fit.status[0] == Status.inadmissible:
        raise InputError(
            f"no population has these estimates. {fit.message[0]} Fit with variances = "
            '"bounded", or fix that parameter.'
        )
    for name in filter(components, structure.items):
        raise InputError(
            f"a sem population cannot hold the product {name}. For a regression, fit with "
            'engine = "mixed" and take its population.'
        )
    if layout.levels == 1 and request.cluster:
        raise InputError(
            "a single-level fit says nothing of the clusters' effects. Fit two levels."
        )
    if layout.population_size:
        raise InputError("a finite population has one sampling ratio. Fit without population_size.")
    fitted = structure.table.with_values(structure.values(fit.theta)[0].tolist())
    groups = list(Table(tuple(r for r in fitted.rows if r.key[1] in KINDS)).groups.values())
    if any(layout.covariates[: layout.levels - 1]):
        pairs = zip(groups, sources, strict=True)
        groups = [with_clustered_covariates(own, layout, rows) for own, rows in pairs]
    groups = [Table(tuple(r for r in own.rows if not is_implicit(r, own))) for own in groups]
    texts = [valued_levels(group.rows, layout.levels) for group in groups]
    table: dict[str, Any] = {"engine": "sem", "syntax": group_blocks(structure.labels, texts)}
    labels = structure.labels if request.group else ()
    if binary := _binary_covariates(table["syntax"], labels, layout, sources):
        table["binary"] = binary
    if shares := _missing_shares(layout, sources):
        table["missing"] = shares
    sizes: dict[str, list[Any]] = {"rows": [int(rows.offsets[1]) for rows in sources]}
    if layout.levels > 1:
        each = [np.diff(rows.bounds).tolist() for rows in sources]
        sizes = {"clusters": list(map(len, each)), "cluster_size": [{"values": n} for n in each]}
    if layout.levels == 3:
        sites = [np.searchsorted(own.bounds, own.sites) for own in sources if own.sites is not None]
        sizes["sites"] = [len(bounds) - 1 for bounds in sites]
        sizes["clusters"] = [as_setting(np.diff(bounds).tolist()) for bounds in sites]
    if request.group:
        return table | {"groups": list(structure.labels)} | sizes
    return table | {key: own[0] for key, own in sizes.items()}


def _binary_covariates(
    syntax: str, labels: tuple[str, ...], layout: Layout, sources: list[Rows]
) -> dict[str, list[float]]:
    """Return the values of the covariates that have two, if a population can draw them so."""
    columns = {
        name: np.concatenate([rows.values[rows.columns[i]] for rows in sources])
        for i, name in enumerate(layout.items)
        if name in layout.all_covariates
    }
    if not (found := two_valued(columns)):
        return {}
    items = drawn_variables(population_of_syntax(syntax, labels)[0])
    groups = [may_be_binary(own, items) for own in moments_by_group(syntax, labels).values()]
    return {name: own for name, own in found.items() if all(name in names for names in groups)}


def _missing_shares(layout: Layout, sources: list[Rows]) -> dict[str, float]:
    """Return the share of each item's rows that is missing; of its units, at upper levels."""
    shares = {}
    for i, name in enumerate(layout.items):
        columns = []
        for rows in sources:
            bounds = (None, rows.bounds, rows.sites)[layout.lowest(name) - 1]
            columns.append(
                rows.values[rows.columns[i]][slice(None) if bounds is None else bounds[:-1]]
            )
        if share := float(np.isnan(np.concatenate(columns)).mean()):
            shares[name] = share
    return shares
