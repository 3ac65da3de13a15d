"""A model as an R script for lme4."""

import numpy as np

from simstudy.engines.mixed.formula import Atom, Term
from simstudy.engines.mixed.structure import Structure
from simstudy.syntax.r import quoted

R_STATISTICS = {
    "center": "function(v) v - mean(v, na.rm = TRUE)",
    "scale": "function(v) as.vector(scale(v))",
    "mean": "function(v) mean(v, na.rm = TRUE)",
}
R_FUNCTIONS = {
    **{"add": "`+`", "subtract": "`-`", "multiply": "`*`", "divide": "`/`", "power": "`^`"},
    **{"negative": "`-`", "positive": "`+`", "absolute": "abs", "arctanh": "atanh"},
    **{"rint": "round", "ceil": "ceiling", "minimum": "pmin", "maximum": "pmax"},
}


def _symbol(name: str) -> str:
    return "`" + quoted(name)[1:-1].replace("`", r"\`") + "`"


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


def lme4_script(structure: Structure, reml: bool, data_file: str) -> str:
    formula = structure.formula
    lines = [
        f"data[[{quoted(atom.name)}]] <- with(data, {_r_atom(atom)})"
        for atom in (formula.outcome, *formula.atoms)
        if atom.function or atom.column is None
    ]

    lines += [
        "data${0} <- factor(data${0}, c({1}))".format(_symbol(str(atom.column)), texts)
        for atom, levels in structure.levels.items()
        if not atom.function and (texts := ", ".join(map(quoted, levels)))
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
            f'data <- read.csv({quoted(data_file)}, check.names = FALSE, na.strings = "")',
            'invisible(Sys.setlocale("LC_COLLATE", "C"))  # the order of a factor\'s levels',
            *lines,
            f"fit <- lmer({model}, data, REML = {str(reml).upper()})",
            "print(summary(fit))\n",
        ]
    )
