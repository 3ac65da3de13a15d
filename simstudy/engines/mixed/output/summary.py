"""One fit as text."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from simstudy.engines.mixed.generalised.fitted import GeneralisedFitted
from simstudy.engines.mixed.inference.fitted import Fitted
from simstudy.engines.mixed.model.families import approximation, estimate_names
from simstudy.engines.mixed.model.links import OVERDISPERSION, SHAPE
from simstudy.engines.mixed.model.margins import effects_of, ratio_names
from simstudy.engines.mixed.model.outcomes import binary_labels
from simstudy.models.formula.columns import column_name
from simstudy.models.formula.design import Design
from simstudy.text_tables import aligned, shown

TESTS = {
    "satterthwaite": "Satterthwaite's method",
    "kenward_roger": "Kenward and Roger's method",
    "cr2": "CR2 cluster-robust errors",
    "between_within": "between-within df",
    "z": "the normal law",
}
_shown = partial(shown, spec="#.5g")


def _random_effects(fitted: Fitted) -> list[str]:
    structure = fitted.structure
    values = fitted.table.est[0, len(structure.fixed) : structure.npar]
    entry = dict(zip(structure.pairs, values, strict=False))
    rows = [
        ["Groups", "Name", "Variance", "Std.Dev.", "Corr" * (len(entry) > len(structure.slots))]
    ]
    for block in structure.blocks:
        for i in range(block.start, block.stop):
            level = structure.level_names[structure.owners[i]] * (i == block.start)
            correlations = [
                f"{entry[i, j] / (entry[i, i] * entry[j, j]) ** 0.5:.2f}"
                for j in range(block.start, i)
                if entry[i, i] * entry[j, j] > 0
            ]
            numbers = _shown(entry[i, i]), _shown(entry[i, i] ** 0.5), " ".join(correlations)
            rows.append([level, column_name(structure.slots[i]), *numbers])
    if structure.residual.has_one_variance:
        residual = values[len(entry)]
        rows.append([structure.level_names[-1], "", _shown(residual), _shown(residual**0.5), ""])
    counts = zip(structure.level_names, fitted.data.counts[:, 0], strict=False)
    groups = "; ".join(f"{name}, {count}" for name, count in counts)
    sizes = f"Number of obs: {fitted.sample.sizes[0]}" + f", groups: {groups}" * bool(groups)
    return ["Random effects:", *aligned(rows, 2), sizes] if len(rows) > 1 else [sizes]


def _section(title: str, fitted: Fitted, names: Iterable[str], tested: bool = False) -> list[str]:
    place = estimate_names(fitted.structure, fitted.settings).index
    rows = [["", "Estimate", "Std. Error", "2.5 %", "97.5 %", *["Pr(>|z|)"] * tested]]
    for name in names:
        *numbers, pvalue, _ = (column[0, place(name)] for column in fitted.table)
        rows.append([name, *map(_shown, numbers), *[shown(pvalue, ".3g")] * tested])
    return [title, *aligned(rows, 1)] if rows[1:] else []


def _combinations(title: str, fitted: Fitted, names: tuple[str, ...], first: int) -> list[str]:
    rows = [["", "Estimate", "Std. Error", "df", "t value", "Pr(>|t|)", "2.5 %", "97.5 %"]]
    for c, name in enumerate(names, first):
        est, se, lower, upper, pvalue, df = (column[0, c] for column in fitted.singles)
        test = shown(df, ".1f"), shown(est / se), shown(pvalue, ".3g")
        rows.append([name, _shown(est), _shown(se), *test, _shown(lower), _shown(upper)])
    return [title, *aligned(rows, 1)] if names else []


def _terms(fitted: Fitted) -> list[str]:
    """Show the F tests, unless the t tests say the same."""
    hypotheses = fitted.hypotheses
    rows = [["", "F value", "df", "df2", "Pr(>F)"]]
    is_needed = False
    for name, test in fitted.tests.items():
        if name not in hypotheses.contrasts and test.df2 is not None:
            df = shown(test.df[0], ".0f"), shown(test.df2[0], ".1f")
            rows.append([name, shown(test.statistic[0]), *df, shown(test.pvalue[0], ".3g")])
            is_needed |= bool(np.count_nonzero(hypotheses.rows[name]) > 1)
    return ["Type III tests:", *aligned(rows, 1)] if is_needed else []


def _decomposition(fitted: Fitted) -> list[str]:
    explained = fitted.settings.explained
    values = dict(zip(fitted.structure.names(explained), fitted.table.est[0], strict=False))
    kinds = ("share", "icc", "explained")[: 2 + explained]
    rows = [
        [level, *(shown(values.get(f"{kind}({level})", np.nan)) for kind in kinds)]
        for level in fitted.structure.level_names
    ]
    title = "Variance decomposition" + ", on the latent scale" * fitted.structure.residual.is_latent
    lines = [f"{title}:", *aligned([["Level", *kinds], *rows], 1)]
    return lines if fitted.structure.has_shares else []


def _generalised_heading(fitted: GeneralisedFitted) -> list[str]:
    settings, structure = fitted.settings, fitted.structure
    model = "Generalised linear mixed model" if structure.groupings else "Generalised linear model"
    used = settings.model_copy(update={"quadrature": int(fitted.whole.points[0]) or None})
    method = approximation(structure, used)
    lines = [
        f"{model} fit by maximum likelihood{f' ({method})' * bool(method)}.",
        f"Family: {settings.family}, {settings.link} link. Tests use {TESTS[settings.df_method]}.",
    ]
    formula = structure.formula
    if formula.is_ordinal:
        lines.append(f"Categories: {' < '.join(structure.levels[formula.outcome])}")
    elif settings.family == "binomial" and not formula.failures:
        labels = binary_labels(Design(fitted.sample.batch), formula.outcome)
        lines += [f"Event: {labels[1]}, against {labels[0]}"] if labels else []
    return lines


def _family_sections(fitted: GeneralisedFitted) -> list[list[str]]:
    """Return the family's own parameters, the ratios, and any marginal effects, as text."""
    structure = fitted.structure
    names = structure.residual.names
    own = "Thresholds:" if structure.formula.is_ordinal else "Overdispersion:"
    ratios = "Ratios, within a unit:" if structure.groupings else "Ratios:"
    effects = [effect.name for effect in effects_of(structure)] * fitted.settings.marginal
    return [
        _section(own, fitted, (*names, *[OVERDISPERSION] * (SHAPE in names))),
        _section(ratios, fitted, ratio_names(structure, fitted.settings.link)),
        _section("Average marginal effects:", fitted, effects),
    ]


def text(fitted: Fitted) -> str:
    settings, measures = fitted.settings, fitted.batch_fit().measures
    method = "REML" if settings.reml else "maximum likelihood"
    model = "Linear mixed model" if fitted.structure.groupings else "Linear model"
    if isinstance(fitted, GeneralisedFitted):
        lines = _generalised_heading(fitted)
    else:
        lines = [f"{model} fit by {method}. t-tests use {TESTS[settings.df_method]}."]
    lines.append(f"Formula: {settings.syntax}")
    lines += [f"Dispersion: {settings.dispersion}"] * bool(settings.dispersion)
    lines += [f"Correlation: {settings.correlation}"] * bool(settings.correlation)
    if clusters := fitted.structure.formula.clusters:
        lines.append(f"Clusters: {':'.join(clusters)}, {fitted.sample.clusters()[1][0]}")
    if np.isnan(loglik := measures["loglik"][0]):
        return "\n".join(lines)
    titles = ["AIC", "BIC", "logLik", "REML criterion" if settings.reml else "deviance"]
    numbers = measures["aic"][0], measures["bic"][0], loglik, -2 * loglik
    criteria = aligned([titles, [shown(number) for number in numbers]], 0)
    fixed, residual = fitted.structure.fixed_names, fitted.structure.residual
    parts = (
        lines,
        criteria,
        _random_effects(fitted),
        [] if residual.is_plain else _section("Residuals:", fitted, residual.names, tested=True),
        _combinations("Fixed effects:", fitted, fixed, 0),
        _combinations("Contrasts:", fitted, fitted.hypotheses.contrasts, len(fixed)),
        _terms(fitted),
        *(_family_sections(fitted) if isinstance(fitted, GeneralisedFitted) else ()),
        _decomposition(fitted),
    )
    return "\n\n".join(map("\n".join, filter(None, parts)))
