"""A model as an R script for lme4, and a fit as a population."""

import json
from typing import Any

import numpy as np

from simstudy.core import Floats, InputError, Ints
from simstudy.engines.mixed.fitting import Fitted
from simstudy.engines.mixed.formula import Atom, Term
from simstudy.engines.mixed.layout import positions
from simstudy.engines.mixed.settings import ROW
from simstudy.engines.mixed.structure import Structure
from simstudy.engines.mixed.summary import check_estimated

R_STATISTICS = {
    "center": "function(v) v - mean(v, na.rm = TRUE)",
    "scale": "function(v) as.vector(scale(v))",
    "mean": "function(v) mean(v, na.rm = TRUE)",
}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # R reads JSON's escapes


def _symbol(name: str) -> str:
    return "`" + _quoted(name)[1:-1].replace("`", r"\`") + "`"


def _r_atom(atom: Atom) -> str:
    """Return R code for an atom's column."""
    stack: list[str] = []
    for step in atom.expression.steps:
        if isinstance(step, np.ufunc):
            name = R_FUNCTIONS.get(step.__name__, step.__name__)
            stack[-step.nin :] = [f"{name}({', '.join(stack[-step.nin :])})"]
        else:
            stack.append(_symbol(step) if isinstance(step, str) else repr(step))
    if atom.is_statistic:
        parts = [stack[0], *map(_symbol, atom.within), f"FUN = {R_STATISTICS[atom.function]}"]
        return f"ave({', '.join(parts)})"
    return f"factor({stack[0]})" if atom.function else stack[0]


R_FUNCTIONS = {
    **{"add": "`+`", "subtract": "`-`", "multiply": "`*`", "divide": "`/`", "power": "`^`"},
    **{"negative": "`-`", "positive": "`+`", "absolute": "abs", "arctanh": "atanh"},
    **{"rint": "round", "ceil": "ceiling", "minimum": "pmin", "maximum": "pmax"},
}


def lme4_script(structure: Structure, reml: bool, data_file: str) -> str:
    formula = structure.formula
    lines = [
        f"data[[{_quoted(atom.name)}]] <- with(data, {_r_atom(atom)})"
        for atom in (formula.outcome, *formula.atoms)
        if atom.function or atom.column is None
    ]

    def name(atom: Atom) -> str:
        return _symbol(atom.name if atom.function else atom.column or atom.name)

    def written(terms: tuple[Term, ...]) -> str:
        return " + ".join([str(int(() in terms)), *(":".join(map(name, t)) for t in terms if t)])

    random = []
    for part in formula.random:
        inside = f"{written(part.terms)} | {':'.join(map(_symbol, part.grouping))}"
        if part.correlated:
            random.append(f"({inside})")
        elif any(atom in structure.levels for term in part.terms for atom in term):
            random.append(f"diag({inside})")  # lme4's || leaves a factor's levels correlated
        else:
            random.append(f"({inside.replace(' | ', ' || ')})")
    model = f"{name(formula.outcome)} ~ {' + '.join([written(formula.fixed), *random])}"
    return "\n".join(
        [
            "# Run this in its own folder.",
            "library(lmerTest)",
            f'data <- read.csv({_quoted(data_file)}, check.names = FALSE, na.strings = "")',
            'invisible(Sys.setlocale("LC_COLLATE", "C"))  # the order of a factor\'s levels',
            *lines,
            f"fit <- lmer({model}, data, REML = {str(reml).upper()})",
            "print(summary(fit))\n",
        ]
    )


def _size(sizes: Ints) -> Any:
    return int(sizes[0]) if (sizes == sizes[0]).all() else {"values": sizes.tolist()}


def _levels(fitted: Fitted) -> tuple[dict[str, Ints], bool]:
    """Return the units of each column that groups rows, outermost first, and whether they cross."""
    sample, formula = fitted.sample, fitted.structure.formula
    groupings = [*formula.groupings, *(atom.within for atom in formula.atoms)]
    levels = {}
    for name in dict.fromkeys(name for grouping in groupings for name in grouping):
        smallest = min((grouping for grouping in groupings if name in grouping), key=len)
        levels[name] = sample.units(smallest, sample.rows, sample.kept)[0]
    for name, units in levels.items():  # of two names that only stand together, one is the outer
        alone = sample.units((name,), sample.rows, sample.kept)[0]
        if any(other != name and np.array_equal(units, levels[other]) for other in levels):
            levels[name] = alone
    names = sorted(levels, key=lambda name: levels[name].max())
    inside = [
        _is_constant(levels[a], levels[b]) for k, a in enumerate(names) for b in names[k + 1 :]
    ]
    if any(inside) and not all(inside):
        raise InputError(
            "a population's units are all nested or all crossed, and these are partly both. Use "
            "a function population."
        )
    return {name: levels[name] for name in names}, not all(inside)


def _is_constant(values: Floats | Ints, units: Ints) -> bool:
    one = np.zeros(units.max() + 1)
    one[units] = values
    return bool((one[units] == values).all())


def as_population(fitted: Fitted) -> dict[str, Any]:
    """Return the table of a population with the fit's estimates, sizes and predictors."""
    check_estimated(fitted)
    structure, sample, formula = fitted.structure, fitted.sample, fitted.structure.formula
    if formula.outcome.column is None:
        raise InputError(f"make '{formula.outcome.name}' a column of the data, and fit that.")
    levels, crossed = _levels(fitted)
    if ROW in levels:
        raise InputError(f"'{ROW}' names a population's lowest level. Rename that grouping.")
    # Shuffled, so that a population with fewer units does not get one end of a sorted file.
    stream, top = np.random.default_rng(0), next(iter(levels))
    for name in levels if crossed else [top]:
        levels[name] = stream.permutation(levels[name].max() + 1)[levels[name]]
    order = np.lexsort(list(levels.values())[::-1])
    levels = {name: units[order] for name, units in levels.items()} | {ROW: np.arange(len(order))}
    firsts = {name: np.unique(units, return_index=True)[1] for name, units in levels.items()}
    table: dict[str, Any] = {"engine": "mixed", "syntax": fitted.settings.syntax}
    if crossed:
        sizes = {name: np.array([len(rows)]) for name, rows in firsts.items()}
        cells = np.unique(list(levels.values())[:-1], axis=1).shape[1]
        table |= {
            "crossed": True,
            "filled": cells / np.prod(list(sizes.values())[:-1], dtype=float),
        }
    else:
        firsts = {name: np.sort(rows) for name, rows in firsts.items()}
        sizes, above = {}, np.array([0])
        for name, rows in firsts.items():
            sizes[name], above = np.diff([*np.searchsorted(rows, above), len(rows)]), rows
    table |= {"units": {name: _size(own) for name, own in sizes.items()}, "predictors": {}}
    for name in dict.fromkeys(name for atom in formula.atoms for name in atom.expression.names):
        atoms = [atom for atom in structure.levels if atom.column == name]
        is_text = bool(atoms) and name in sample.batch.arrays.labels
        values = (sample.batch.codes if is_text else sample.batch.numbers)(name)[sample.rows][order]
        level = next(level for level, units in levels.items() if _is_constant(values, units))
        values, key = values[firsts[level]], "observed"
        if len(sizes[level]) > 1 and _is_constant(values, turns := positions(sizes[level])):
            values, key = values[np.unique(turns, return_index=True)[1]], "values"
        listed = [sample.batch.label(name, v) for v in values] if is_text else values.tolist()
        table["predictors"][name] = {"level": level, key: listed}
    names = structure.names(False)[: structure.npar]
    return table | {"values": dict(zip(names, fitted.table.est[0].tolist(), strict=False))}
