"""Whether one model is nested in another, by the moments that each can have."""

from functools import lru_cache

import numpy as np

from simstudy.core import InputError
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.structure import Structure, with_covariates_of
from simstudy.engines.sem.population.moments import group_model
from simstudy.engines.sem.settings import ModelSettings
from simstudy.engines.sem.truth.densities import solve_by_densities
from simstudy.engines.sem.truth.population_fit import search
from simstudy.models.lavaan.syntax.products import plain_name
from simstudy.models.lavaan.syntax.slopes import drawn_variables
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.truth.completion import named
from simstudy.models.lavaan.truth.slopes import generating_with_slopes
from simstudy.models.lavaan.truth.solutions import arbitrary_points
from simstudy.models.nesting import check_restricts, check_same


def check_nested(restricted: Structure, general: Structure) -> None:
    """Raise InputError unless the ratio of the two likelihoods is a test."""
    mine, theirs = _modelled(restricted.layout), _modelled(general.layout)
    if names := sorted({name for name, _ in mine ^ theirs}):
        raise InputError(
            f"the two likelihoods are not of the same data: only one model explains "
            f"{', '.join(names)}, or has it at some level. Name the same variables at each level; "
            "a predictor stays in a model with 0*name, and a covariate is modelled once its "
            "variance is stated."
        )
    for own, other in zip(restricted.layout.covariates, general.layout.covariates, strict=True):
        if only := ", ".join(
            name for name in own if plain_name(name) not in map(plain_name, other)
        ):
            raise InputError(
                f"only the restricted model has {only} as a covariate of that level. Name the "
                "model with fewer parameters first, and give the other all its covariates."
            )
    if restricted.layout.has_slopes and not general.layout.has_slopes:
        raise InputError(
            "only the restricted model has rv() or whole(). Name the model with fewer parameters "
            "first, and give the other its random slopes too."
        )
    check_restricts(
        restricted.npar,
        general.npar,
        lambda: is_nested(with_covariates_of(restricted, general).uncorrected, general.uncorrected),
    )


def check_same_statistics(
    first: ModelSettings, second: ModelSettings, restricted: Structure, general: Structure
) -> None:
    """Raise InputError unless two models are fitted to one set of statistics, by one weighting."""
    check_same(first, second, ["estimator", "missing"])
    if restricted.layout != general.layout:
        raise InputError(
            f"under {first.estimator}, compared models need the same variables and covariates at "
            "each level. A predictor stays in a model with 0*name."
        )


def _modelled(layout: Layout) -> set[tuple[str, int]]:
    """Return the variables that the likelihood is of, with their levels."""
    return {
        (plain_name(n), k)
        for k in layout.numbers
        for n in layout.at(k)
        if n not in layout.covariates[k - 1]
    }


@lru_cache(maxsize=256)
def is_nested(restricted: Structure, general: Structure) -> bool:
    """Say whether `general` reproduces the moments of `restricted` at arbitrary values."""
    layout, space = restricted.layout, restricted.space(False)
    rows = dict(zip(restricted.numbers.tolist(), restricted.table.rows, strict=True))
    rows.pop(-1, None)
    for theta in arbitrary_points(rows, restricted.size, len(layout.items), [(1, 10), (1, 1000)]):
        kept = space.nearest(theta[:, : restricted.free])
        theta[:, : restricted.free] = space.expand(
            kept.clip(space.lower[space.kept], space.upper[space.kept])
        )
        if layout.has_slopes:
            if _has_density_of(general, restricted.table.with_values(restricted.values(theta)[0])):
                return True
            continue
        moments = restricted.moments(theta)
        matrices = []
        for own in moments:  # those of rows, and of the means of five units at each level
            of_means = np.cumsum(
                [5**k * level[0] for k, level in enumerate(own.covariances)], axis=0
            )
            varying = (len(set().union(*layout.named[:k])) for k in layout.numbers)
            matrices += [matrix[:v, :v] for matrix, v in zip(of_means, varying, strict=True)]
        if all(np.linalg.eigvalsh(matrix)[0] > 0 for matrix in matrices):
            hint = named(restricted.table.names, restricted.values(theta)[0])
            if search(general, moments, [hint]).reproduces[0]:
                return True
    return False


def _has_density_of(general: Structure, valued: Table) -> bool:
    try:
        groups = [group_model(own, drawn_variables(own), 2) for own in valued.groups.values()]
    except InputError:  # these values are no population
        return False
    same = generating_with_slopes(general.table, valued.groups, general.items, False, {})
    solution = solve_by_densities(general, groups, same.hint)
    return bool(solution and solution.reproduces)
