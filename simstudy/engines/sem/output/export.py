"""A model as an R script for lavaan."""

from collections.abc import Iterator, Mapping

import numpy as np

from simstudy.engines.sem.model.ordinal import OrdinalStructure
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.observed.derive import formula_of
from simstudy.engines.sem.observed.selection import Request
from simstudy.engines.sem.settings import CLUSTER, FOURTH_MOMENTS, ModelSettings
from simstudy.models.expression import r_code
from simstudy.models.lavaan.constraints import Space
from simstudy.models.lavaan.syntax.modifiers import IS_NAME
from simstudy.models.lavaan.syntax.ordinal import SCALE, THRESHOLD
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.slopes import bare, is_implicit, is_whole
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.r import quoted

SEMIDEFINITE = """lavaan keeps the saturated between matrix semidefinite, so its
# chi-square is lower than simstudy's wherever that restriction binds."""
COARSE = """lavaan stops if a group lacks a category that another has. With two
# levels it needs complete rows, and its fixed quadrature is off in large clusters."""


def _formula(text: str, units: Mapping[str, str]) -> str:
    """Write a formula of `derive` in R. `units` has the column of each kind of mean."""
    expression, sources = formula_of(text)
    columns = {}
    for name, (kind, column) in sources.items():
        columns[name] = f"data[[{quoted(column)}]]"
        if kind:
            by = f"data[[{quoted(units[kind])}]], " if kind in units else ""
            columns[name] = f"ave({columns[name]}, {by}FUN = function(x) mean(x, na.rm = TRUE))"
    return r_code(expression, columns)


def _written_out(structure: Structure, bounded: bool) -> str:
    """Return syntax that states every parameter of every group, with its ties and bounds.

    It leaves nothing to lavaan's defaults or options, and has none of the spellings that it lacks.
    """
    table, space = structure.table, structure.space(bounded)
    lines = []
    block = None
    for row, k in zip(table.rows, structure.numbers.tolist(), strict=True):
        if structure.layout.is_covariate_row(row) and not _models_covariates(structure):
            continue
        if _is_implied(structure, row, k):
            continue
        if row.group and (not block or block[0] != row.group):
            lines.append(f"group: {structure.labels.index(row.group) + 1}")
        if structure.layout.levels > 1 and block != (row.group, row.level):
            lines.append(f"level: {row.level}")
        block = row.group, row.level
        written = row._replace(rhs=r_column(row.rhs)).written(*_modifiers(row, k, space))
        lines.append(f"  {row.lhs} =~ 0" if row.is_phantom else f"  {written}")
    return "\n".join([*lines, *_functions_of_labels(table)])


def _is_implied(structure: Structure, row: Parameter, place: int) -> bool:
    """Say whether lavaan must work a row out: delta's residual variance, or a plain threshold.

    A data set may lack the threshold's category.
    """
    if row.op == THRESHOLD:
        return not (row.line or row.label)
    if structure.layout.has_slopes and row.op != "~" and is_implicit(row, structure.table):
        return True
    return place >= structure.free and not structure.layout.is_covariate_row(row)


def _models_covariates(structure: Structure) -> bool:
    """Say whether lavaan needs fixed.x = FALSE, which it does not allow with random slopes."""
    return structure.has_latent_predictors and not structure.layout.has_slopes


def r_column(name: str) -> str:
    """Return a variable's name in R, where the whole of one is a copy of its column."""
    return f"whole.{bare(name)}" if is_whole(name) else name


def _modifiers(row: Parameter, place: int, space: Space) -> list[str]:
    if row.random:
        return [f'rv("{row.random}")*']
    if row.value is not None:
        return [f"{row.value!r}*"]
    may_be_fixed = row.op in ("=~", "~1", SCALE) or row.is_variance  # by lavaan's defaults
    found = ["NA"] * may_be_fixed
    if row.label:
        found.append(row.label if IS_NAME(row.label) else f"tied.{place}")
    if row.start is not None:
        found.append(f"start({row.start!r})")
    for name, bounds in (("lower", space.lower), ("upper", space.upper)):
        if place < len(bounds) and np.isfinite(bounds[place]):
            found.append(f"{name}({bounds[place]})")
    return [f"{own}*" for own in found] or [""]


def _functions_of_labels(table: Table) -> Iterator[str]:
    """Yield definitions and equalities, with the values of fixed labels put in.

    Beside bounds lavaan does not find those labels.
    """
    fixed = {row.label: row.value for row in table.rows if row.label and row.value is not None}
    for name, expression, _ in table.definitions:
        if fixed.keys() >= set(expression.names):  # lavaan needs a free parameter in each
            fixed[name] = float(expression(fixed))
            yield f"# {name} is {fixed[name]!r}"
        else:
            yield f"{name} := {r_code(expression, fixed)}"
    for lhs, op, rhs, _ in table.constraints:
        if op == "==" and not fixed.keys() >= {*lhs.names, *rhs.names}:
            yield f"{r_code(lhs, fixed)} == {r_code(rhs, fixed)}"


def derived_lines(request: Request, units: Mapping[str, str]) -> str:
    return "".join(
        f"data[[{quoted(r_column(name))}]] <- {_formula(text, units)}\n"
        for name, text in request.derive
    )


def lavaan_script(
    structure: Structure, settings: ModelSettings, request: Request, data_file: str
) -> str | None:
    """Return the script, or None for what lavaan lacks."""
    if settings.population_size:
        return None
    options = {"estimator": quoted(settings.estimator)}
    options |= {
        key: quoted(name) for key in ("cluster", "group") if (name := getattr(request, key))
    }
    if isinstance(structure, OrdinalStructure):
        options["ordered"] = f"c({', '.join(map(quoted, structure.ordinal_names))})"
        options["parameterization"] = '"delta"' if structure.ordinal.delta else '"theta"'
    elif request.layout.levels == 2:
        options["optim.fix.saturated"] = "FALSE"
    else:
        information = "expected" if settings.estimator in FOURTH_MOMENTS else "observed"
        options |= {"meanstructure": "TRUE", "information": quoted(information)}
    if structure.layout.has_slopes:
        options |= {"h1": "FALSE", "baseline": "FALSE"}
    if _models_covariates(structure):
        options["fixed.x"] = "FALSE"
    if not request.listwise:
        method = "pairwise" if settings.ordered else "ml"
        options["missing"] = f'if (anyNA(data)) "{method}" else "listwise"'
    syntax = _written_out(structure, settings.search.bounded)
    cannot_simplify = bool(settings.ordered) and request.layout.levels == 2  # lavaan's fit fails
    if structure.space(settings.search.bounded).basis is None and not cannot_simplify:
        options["ceq.simple"] = "TRUE"  # without which lavaan cannot keep both ties and bounds
    if request.group:
        options["group.label"] = f"c({', '.join(map(quoted, structure.labels))})"
    made = derived_lines(request, {"mean": request.cluster or CLUSTER})
    lines = ",\n".join(f"  {quoted(line)}" for line in syntax.splitlines() if line.strip())
    arguments = ", ".join(f"{name} = {value}" for name, value in options.items())
    standardised = "" if structure.layout.has_slopes else ", standardized = TRUE"
    return f"""\
# Run this in its own folder. {COARSE if settings.ordered else SEMIDEFINITE}
library(lavaan)
data <- read.csv({quoted(data_file)}, check.names = FALSE)
{made}model <- paste(
{lines},
  sep = "\\n"
)
fit <- sem(model, data, {arguments})
print(summary(fit, fit.measures = TRUE{standardised}))
"""
