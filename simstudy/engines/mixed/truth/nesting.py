"""Whether one model spans another, so that their likelihood ratio is a test."""

from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import compress

import numpy as np

from simstudy.core import Batch, InputError
from simstudy.engines.mixed.model.sample import Sample
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.truth.covariances import Shape, covariance_columns, is_semidefinite
from simstudy.engines.mixed.truth.recoding import Projection, Side, complete_rows, mean_columns
from simstudy.models.formula.parser import Formula, RandomTerm, Term

DATA_SETS = 3  # on which a study's models are laid side by side


def term_meaning(term: Term) -> Hashable:
    return frozenset(Counter(atom.tree for atom in term).items())


def _terms(terms: tuple[Term, ...]) -> set[Hashable]:
    return set(map(term_meaning, terms))


def _are_among(terms: tuple[Term, ...], others: tuple[Term, ...]) -> bool:
    """A term without its margins does not count, since other terms change how R codes it."""
    margins = tuple(term[:k] + term[k + 1 :] for term in terms for k in range(len(term)))
    return _terms(margins) <= _terms(terms) <= _terms(others)


def _holds(general: RandomTerm, part: RandomTerm) -> bool:
    same_units = set(part.grouping) == set(general.grouping)
    inside = general.correlated and _are_among(part.terms, general.terms)
    return part == general or (same_units and inside)


def _is_written_inside(restricted: Formula, general: Formula, reml: bool) -> bool:
    fixed = restricted.fixed == general.fixed or (
        not reml and _are_among(restricted.fixed, general.fixed)
    )
    random = (any(_holds(other, part) for other in general.random) for part in restricted.random)
    dispersion = not restricted.dispersion or restricted.dispersion == general.dispersion
    correlation = restricted.correlation in (None, general.correlation)
    return fixed and all(random) and dispersion and correlation


def _lacking(names: Iterable[str]) -> InputError:
    return InputError(
        f"the restricted model has terms that the general one lacks ({', '.join(names)}), so their "
        "likelihood ratio is no test. Name the smaller model first, or compare them by AIC or BIC."
    )


def _check_same_fixed(fixed: Projection, reverse: Projection, sides: tuple[Side, Side]) -> None:
    """REML's likelihood depends on what the fixed columns span, and on their volume."""
    names = [np.array(side.structure.fixed_names, str) for side in sides]
    if apart := [*names[0][~fixed.spanned], *names[1][~reverse.spanned]]:
        raise InputError(
            f"REML likelihoods of models with different fixed effects ({', '.join(apart)}) cannot "
            "be compared. Fit both with reml = false."
        )
    is_square = fixed.identified.all() and reverse.identified.all()
    if is_square and abs(np.linalg.slogdet(fixed.weights)[1]) > 1e-7:
        rescaled = np.abs(np.abs(fixed.weights).max(axis=0) - 1) > 1e-7
        raise InputError(
            f"the two models' fixed effects ({', '.join(names[0][rescaled | ~rescaled.any()])}) "
            "are on different scales, which shifts a REML likelihood. Write them alike on the "
            "same data, or fit both with reml = false."
        )


def _some_shape(side: Side) -> Shape:
    """Return a shape of a model's residuals at values that are in no way special."""
    residual = side.structure.residual
    sizes = np.abs(side.columns(residual.dispersion)).max(axis=0, initial=1e-300)
    coefficients = np.sin(np.arange(len(sizes)) + 1.0) / sizes
    return Shape(residual.dispersion, coefficients.tolist(), 0.93 * residual.is_serial)


def _check_spans(restricted: Side, general: Side, reml: bool) -> None:
    own, theirs = mean_columns(restricted, general)
    if general.structure.formula.is_ordinal:  # its thresholds take up a constant
        theirs = np.c_[theirs, np.ones(len(theirs))]
    fixed = Projection(theirs, own)
    if reml:
        _check_same_fixed(fixed, Projection(own, theirs), (restricted, general))
    structure = restricted.structure
    shape = _some_shape(restricted)
    shapes = shape._replace(rho=shape.rho * general.structure.residual.is_serial), shape
    if shape.columns and not general.structure.residual.is_unstructured:
        offered = general.columns(general.structure.residual.dispersion or [()])
        spanned = Projection(offered, restricted.columns(shape.columns)).spanned
        if not spanned.all():
            raise _lacking(compress(structure.residual.names, ~spanned))
    offered, needed = covariance_columns(shapes, general, restricted)
    if structure.formula.family != "gaussian":  # there is no residual to stand for an effect
        offered[:, -1] = 0
        needed = needed[:, :-1]
    random = Projection(offered, needed)
    held = random.spanned.copy()
    # No variance may need a negative one to stand for it.
    if random.identified[offered.any(axis=0)].all():
        for a in np.flatnonzero(np.equal(*structure.plan.pairs.T)):
            held[a] &= is_semidefinite(general.structure, random.weights[:, a])
    own_names = structure.variance_names
    if shape.columns:  # one column stands for them all
        own_names = (*own_names[: len(structure.pairs)], "dispersion", own_names[-1])
    names = np.array([*structure.fixed_names, *own_names[: len(held)]])
    if lacking := names[~np.r_[fixed.spanned, held]].tolist():
        raise _lacking(lacking)


def family_holds(general: Formula, restricted: Formula) -> bool:
    families = restricted.family, general.family
    return families in ((general.family,) * 2, ("poisson", "negative_binomial"))


def check_families(restricted: Formula, general: Formula, link: str, other_link: str) -> None:
    """A Poisson model lies within a negative binomial one, and an offset within its free term."""
    if link != other_link or not family_holds(general, restricted):
        raise InputError(
            f"a {restricted.family} model with the {link} link is not nested in a {general.family} "
            f"one with the {other_link} link. Give both the same family and link."
        )
    failures = [formula.failures and formula.failures.tree for formula in (restricted, general)]
    if failures[0] != failures[1]:
        raise InputError("the two models have different trials. Write both outcomes alike.")
    offsets = {atom.tree for atom in restricted.offsets} ^ {atom.tree for atom in general.offsets}
    if offsets - {term[0].tree for term in general.fixed if len(term) == 1}:
        raise InputError("the two models have different offsets. Give both the same.")


def _side(sample: Sample, *beside: Sample) -> Side:
    return Side(Structure(sample.formula, sample.levels), sample, complete_rows(sample, *beside))


def check_formulas(
    restricted: Formula, general: Formula, reml: bool, batches: Iterable[Batch]
) -> None:
    """Check two models of a study, on some of its population's data sets if need be."""
    if _is_written_inside(restricted, general, reml):
        return
    usable, cause = 0, "No data set could be drawn."
    for batch in batches:
        try:
            own, other = Sample(batch, restricted), Sample(batch, general)
            sides = _side(own, other), _side(other, own)
        except InputError as error:
            cause = f"In a data set, {error}"
            continue
        if len(sides[0].rows):
            _check_spans(*sides, reml)
            usable += 1
        if usable == DATA_SETS:
            break
    if not usable:
        raise InputError(f"cannot tell whether the two models are nested. {cause}")


def check_fits(restricted: Sample, general: Sample, reml: bool) -> None:
    """Check two fitted models, whose data may hold the same rows in another order."""
    a, b = _side(restricted), _side(general)
    own, theirs = (s.values(s.formula.outcome)[s.rows] for s in (restricted, general))
    if len(own) != len(theirs) or not np.allclose(np.sort(own), np.sort(theirs), 1e-9, 1e-12):
        raise InputError(
            "the two models were fitted to different data."
            f"{general.most_missing() or restricted.most_missing()} Fit both to the same rows."
        )
    if not np.allclose(own, theirs, 1e-9, 1e-12):
        shared = [name for name in restricted.batch.columns if name in general.batch.columns]
        a, b = (_sorted(side, sample, shared) for side, sample in ((a, restricted), (b, general)))
    _check_spans(a, b, reml)


def _sorted(side: Side, sample: Sample, columns: list[str]) -> Side:
    """Order the rows by the outcome, and its ties by the other columns."""
    keys = [sample.batch.arrays.values[sample.batch.columns.index(name)] for name in columns]
    keys.append(sample.values(sample.formula.outcome))
    return side._replace(rows=side.rows[np.lexsort([key[side.rows] for key in keys])])
