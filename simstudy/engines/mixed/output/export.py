"""A model as an R script: for lme4, or else for nlme, glmmTMB or ordinal."""

import math
from typing import Any

from simstudy.engines.mixed.model.families import points_of
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.output.nlme import nlme_lines
from simstudy.engines.mixed.settings import ModelSettings
from simstudy.models.formula.design import Header
from simstudy.models.formula.functions import FACTORS, STATISTICS
from simstudy.models.formula.grammar import BINARY, COLUMN, CONSTANT, TEXT, Node
from simstudy.models.formula.parser import Atom, Term
from simstudy.models.r import quoted

# Each takes the values `v` that are not missing.
R_STATISTICS = {
    "mean": "mean(v)",
    "sum": "sum(v)",
    "rms": "sqrt(sum(v^2) / (length(v) - 1))",
    "quantile": "quantile(v, {0})",
    "orthogonal": "poly(v, {0})[, {0}]",
}
R_HELPERS = {
    "statistic": """statistic <- function(x, f, ...) ave(as.numeric(x), ..., FUN = function(v) {
  seen <- !is.na(v)
  value <- if (any(seen)) f(v[seen]) else NA
  replace(v, seen | length(value) == 1, value)
})""",
    "numbers": """numbers <- function(x) {
  if (is.numeric(x)) return(x)
  spelt <- suppressWarnings(as.numeric(as.character(x)))
  if (all(is.na(spelt))) as.numeric(factor(x)) else spelt
}""",
}
MOST_POINTS = 25  # that glmer takes
FAMILIES = {"binomial": "binomial", "poisson": "poisson", "negative_binomial": "nbinom2"}


def _glmm_lines(structure: Structure, settings: ModelSettings, model: str) -> tuple[str, list[str]]:
    """Return the package nearest to a family's likelihood, and the lines that fit and print."""
    points = min(points_of(structure, settings) or MOST_POINTS, MOST_POINTS)
    lines = []
    if structure.formula.is_ordinal:
        package = "ordinal"
        function, more = ("clmm", f", nAGQ = {points}") if structure.groupings else ("clm", "")
        call = f'{function}({model}, data = data, link = "{settings.link}"{more})'
    else:
        family = f'family = {FAMILIES[settings.family]}("{settings.link}")'
        package = "glmmTMB"
        call = f"glmmTMB({model}, data, {family})"
        if points > 1 and settings.family == "negative_binomial":
            lines.append("# This is Laplace's approximation, which quadrature = 1 gives too.")
        elif points > 1:
            package = "lme4"
            lines.append(
                "# With several points, glmer leaves a constant out of the log-likelihood."
            )
            call = f"glmer({model}, data, {family}, nAGQ = {points})"
    return package, [*lines, f"fit <- {call}", "print(summary(fit))  # these are z tests"]


def _symbol(name: str) -> str:
    return "`" + quoted(name)[1:-1].replace("`", r"\`") + "`"


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, tuple):
        return f"c({', '.join(map(_literal, value))})"
    if isinstance(value, bool):
        return str(value).upper()
    text = "NA" if math.isnan(value) else repr(float(value)).replace("inf", "Inf")
    return f"({text})" if value < 0 else text


def _code(node: Node) -> str:
    """Return R code for a tree of primitive operations."""
    op, args = node.op, [_code(arg) for arg in node.args]
    if op in (COLUMN, CONSTANT, TEXT):
        return _symbol(node.value) if op == COLUMN else _literal(node.value)
    if op in STATISTICS:
        function = f"function(v) {R_STATISTICS[op].format(node.value)}"
        return f"statistic({', '.join([args[0], function, *args[1:]])})"
    if op in ("==", "!=", "ifelse"):  # by the texts of factors, not their codes
        plain = [arg.op not in (COLUMN, *FACTORS) for arg in node.args]
        args = [a if ok else f"as.vector({a})" for a, ok in zip(args, plain, strict=True)]
    if op == "%in%":
        args.append(_literal(node.value))
    if op in BINARY:
        return f"({args[0]} {op} {args[1]})"
    if op == "factor" and node.value:
        given = zip(("levels", "labels"), node.value, strict=True)
        if node.value[0] and node.args[0].op != COLUMN and set(node.value[0]) <= {0, 1}:
            args[0] = f"as.numeric(as.vector({args[0]}))"
        args += [f"{key} = {_literal(values)}" for key, values in given if values]
    if op == "relevel":
        args = [f"factor({args[0]})", _literal(node.value)]
    if op == "cut":
        args += map(_literal, node.value)
    if op == "as.numeric" and node.args[0].op == COLUMN:
        op = "numbers"
    return f"{_symbol(op) if op == '!' else op}({', '.join(args)})"


def _is_bare(atom: Atom) -> bool:
    return atom.column is not None and atom.name == str(Node(COLUMN, value=atom.column))


def _name(atom: Atom) -> str:
    return _symbol(atom.column or "" if _is_bare(atom) else atom.name)


def _written(terms: tuple[Term, ...]) -> str:
    return " + ".join([str(int(() in terms)), *(":".join(map(_name, t)) for t in terms if t)])


def _model(structure: Structure, declared: bool) -> str:
    formula, random = structure.formula, []
    for part in formula.random:
        effects, grouping = _written(part.terms), ":".join(map(_symbol, part.grouping))
        atoms = [atom for term in part.terms for atom in term]
        if part.correlated:
            random.append(f"({effects} | {grouping})")
        elif not declared or any(atom in structure.levels or atom.powers for atom in atoms):
            random.append(
                f"diag({effects} | {grouping})"
            )  # lme4's || leaves a term's columns correlated
        else:
            random.append(f"({effects} || {grouping})")
    offsets = [f"offset({_code(atom.tree)})" for atom in formula.offsets]
    outcome = ", ".join(map(_name, formula.outcomes))
    outcome = f"cbind({outcome})" if formula.failures else outcome
    return f"{outcome} ~ {' + '.join([_written(formula.fixed), *offsets, *random])}"


def _contrast_rows(structure: Structure, settings: ModelSettings) -> dict[str, str]:
    """Return the weights of each contrast whose coefficients are known, by its quoted name."""
    names = structure.fixed_names
    return {
        quoted(name): _literal(tuple(weights.get(key, 0.0) for key in names))
        for name, weights in settings.contrasts.items()
        if weights.keys() <= set(names)
    }


def _wald_contrasts(structure: Structure, settings: ModelSettings, package: str) -> list[str]:
    """Return code that prints each contrast and its error, for packages without such a test."""
    if not (rows := _contrast_rows(structure, settings)):
        return []
    estimates = {"glmmTMB": "fixef(fit)$cond", "ordinal": "fit$beta"}.get(
        package, "fixef(fit)" if structure.groupings else "coef(fit)"
    )
    covariance = "vcov(fit)$cond" if package == "glmmTMB" else "vcov(fit)"
    if settings.df_method == "cr2":
        covariance = 'clubSandwich::vcovCR(fit, cluster = clusters, type = "CR2")'
    return [
        f"b <- {estimates}",
        f"V <- as.matrix({covariance})[names(b), names(b), drop = FALSE]",
        f"L <- rbind({', '.join(f'{name} = {row}' for name, row in rows.items())})",
        "contrasts <- cbind(Estimate = drop(L %*% b), Error = sqrt(rowSums(L %*% V * L)))",
        "print(contrasts)",
    ]


def _is_for_lmer(structure: Structure) -> bool:
    return structure.residual.is_plain and bool(structure.groupings)


def _inference(structure: Structure, settings: ModelSettings) -> list[str]:
    """Return code that prints a fit's tests, as far as R has them."""
    if settings.df_method == "cr2":
        clusters = ", ".join(map(quoted, structure.formula.clusters))
        rows = "rownames(model.frame(fit))" * _is_for_lmer(structure)
        return [
            "print(summary(fit))",
            f"clusters <- interaction(data[{rows}, c({clusters})], drop = TRUE)",
            'print(clubSandwich::coef_test(fit, "CR2", cluster = clusters))',
        ]
    if not _is_for_lmer(structure):
        return ["print(summary(fit))  # nlme has its own df, and under ML its own errors"]
    ddf = ', ddf = "Kenward-Roger"' * (settings.df_method == "kenward_roger")
    lines = [f"print(summary(fit{ddf}))", f"print(anova(fit{ddf}))"]
    for name, row in _contrast_rows(structure, settings).items():
        lines += [f"print({name})", f"print(contest1D(fit, {row}{ddf}))"]
    return lines


def script(
    structure: Structure, settings: ModelSettings, data_file: str, header: Header | None
) -> str | None:
    formula = structure.formula
    texts = [name for name in formula.variables if header and name in header.texts]
    classes = ", ".join(f'{quoted(name)} = "character"' for name in texts)
    options = f", colClasses = c({classes})" * bool(texts)
    lines = [
        f"data${_symbol(name)} <- factor(data${_symbol(name)}, {_literal(header.levels[name])})"
        for name in texts
        if header
    ]
    if header is None:
        lines.append("data[] <- lapply(data, function(x) if (is.logical(x)) as.numeric(x) else x)")
    computed = [
        f"data[[{quoted(atom.name)}]] <- with(data, {_code(atom.tree)})"
        for atom in (*formula.outcomes, *formula.atoms)
        if not _is_bare(atom)
    ]
    lines += [code for name, code in R_HELPERS.items() if f"{name}(" in "".join(computed)]
    package = "lmerTest"
    model = _model(structure, header is not None)
    fitting: list[str] | None = [f"fit <- lmer({model}, data, REML = {str(settings.reml).upper()})"]
    inference = _inference(structure, settings)
    if formula.family != "gaussian":
        package, fitting = _glmm_lines(structure, settings, model)
        inference = []
        if formula.family == "binomial" and not formula.failures:  # labels must be a factor
            column = f"data${_name(formula.outcome)}"
            computed.append(f"if (is.character({column})) {column} <- factor({column})")
    elif not _is_for_lmer(structure):
        package = "nlme"
        fitting = nlme_lines(structure, settings.reml, header, _written)
    if fitting is None:
        return None
    if package != "lmerTest" or settings.df_method == "cr2":
        inference += _wald_contrasts(structure, settings, package)
    return "\n".join(
        [
            "# Run this in its own folder.",
            f"library({package})",
            f'data <- read.csv({quoted(data_file)}, check.names = FALSE, na.strings = ""{options})',
            'invisible(Sys.setlocale("LC_COLLATE", "C"))  # the order of a factor\'s levels',
            *lines,
            *computed,
            *fitting,
            *inference,
            "",
        ]
    )
