"""What a family of outcomes allows in a formula and in other settings, and what it estimates."""

from dataclasses import replace

from simstudy.core import InputError
from simstudy.engines.mixed.model.links import OVERDISPERSION, SHAPE
from simstudy.engines.mixed.model.margins import effects_of, ratio_names
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.settings import FAMILIES, ModelSettings, PopulationSettings
from simstudy.models.formula.grammar import Node
from simstudy.models.formula.parser import Atom, Formula

DISCRETE = ("binomial", "poisson", "negative_binomial", "cumulative")
# The settings that only some families have.
OWNERS = {
    **dict.fromkeys(("dispersion", "correlation", "explained", "cluster"), ("gaussian",)),
    **dict.fromkeys(("quadrature", "marginal"), DISCRETE),
    **dict.fromkeys(("prevalence", "icc"), ("binomial", "cumulative")),
    "trials": ("binomial",),
    "rate": ("poisson", "negative_binomial"),
    "observed_icc": DISCRETE[:3],
}
INSTEAD = {"icc": "Give the variances in values, or for counts the observed_icc."}


def _choices(names: tuple[str, ...]) -> str:
    return " or ".join(f'"{name}"' for name in names)


def _check_settings(settings: ModelSettings | PopulationSettings) -> None:
    family = settings.family
    if settings.link not in FAMILIES[family]:
        raise InputError(
            f'link = "{settings.link}" does not go with family = "{family}". Use '
            f"{_choices(FAMILIES[family])}, or another family."
        )
    for key in settings.stated():
        if family not in OWNERS.get(key, FAMILIES):
            raise InputError(
                f'{key} is a setting of family = {_choices(OWNERS[key])}, not "{family}". '
                f"{INSTEAD.get(key, 'Remove it, or change the family.')}"
            )
    if isinstance(settings, ModelSettings):
        is_normal = family == "gaussian"
        if settings.reml and not is_normal:
            raise InputError(f'family = "{family}" is fitted by ML. Remove reml = true.')
        if is_normal == (settings.df_method in ("between_within", "z")):
            own = (
                ("satterthwaite", "kenward_roger", "cr2") if is_normal else ("between_within", "z")
            )
            raise InputError(
                f'df_method = "{settings.df_method}" does not go with family = "{family}". Use '
                f"{_choices(own)}."
            )


def _check_formula(formula: Formula) -> None:
    outcome = formula.outcome
    if formula.failures and formula.family != "binomial":
        raise InputError(
            f"'cbind({outcome.name},{formula.failures.name})' joins successes and failures. Add "
            'family = "binomial", or name one outcome.'
        )
    if formula.offsets and formula.family == "gaussian":
        raise InputError(
            f"'{formula.offsets[0].name}' is an offset. For counts, add their family. Else "
            "subtract it from the outcome, as in I(y - x) ~ ..., for the same fit."
        )
    if outcome.is_factor and formula.family not in ("binomial", "cumulative"):
        raise InputError(
            f"the outcome '{outcome.name}' must be numeric. For labels, add family = "
            '"binomial" or "cumulative".'
        )
    if formula.is_ordinal and () not in formula.fixed:
        raise InputError("an ordinal outcome's thresholds are its intercept. Remove 0 + or - 1.")
    if formula.family != "gaussian" and not (formula.fixed or formula.random):
        raise InputError("the formula has no fixed or random effect. Remove its 0 + or - 1.")


def with_family(formula: Formula, settings: ModelSettings | PopulationSettings) -> Formula:
    _check_settings(settings)
    formula = replace(formula, family=settings.family)
    _check_formula(formula)
    outcome = formula.outcome
    if formula.is_ordinal and not outcome.is_factor:
        return replace(formula, outcome=Atom(outcome.name, Node("factor", (outcome.tree,))))
    return formula


def points_of(structure: Structure, settings: ModelSettings) -> int | None:
    """Return the quadrature's points, or None for as many as its accuracy needs."""
    if len(structure.slots) == 1:
        return settings.quadrature
    if structure.slots and settings.quadrature not in (None, 1):
        raise InputError(
            f"quadrature = {settings.quadrature} needs one grouping with one effect for each unit, "
            "as in (1 | cluster). Remove it, for Laplace's approximation."
        )
    return 1


def approximation(structure: Structure, settings: ModelSettings) -> str:
    """Name what stands for the likelihood, or nothing if that is exact."""
    points = points_of(structure, settings)
    if not structure.slots or settings.family == "gaussian":
        return ""
    if points == 1:
        return "Laplace's approximation"
    return "adaptive quadrature" + f" with {points} points" * bool(points)


def estimate_names(structure: Structure, settings: ModelSettings) -> tuple[str, ...]:
    """Return those of the fixed effects, the other parameters, what they give, and contrasts."""
    names = [*structure.names(settings.explained)]
    if settings.family != "gaussian":
        names += [OVERDISPERSION] * (SHAPE in names)
        names += ratio_names(structure, settings.link)
        names += [effect.name for effect in effects_of(structure) if settings.marginal]
    return (*names, *settings.contrasts)
