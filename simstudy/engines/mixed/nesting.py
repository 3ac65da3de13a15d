"""Whether one model's terms lie within another's, so that their likelihood ratio is a test."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import permutations

from simstudy.engines.mixed.formula import Atom, Formula, Term
from simstudy.engines.mixed.recoding import meaning
from simstudy.engines.mixed.structure import Structure

Partitions = Mapping[tuple[str, ...], Hashable]  # equal for groupings with the same units


def term_meaning(term: Term) -> Hashable:
    return meaning(tuple((atom, atom.function or None) for atom in term))


def _stand_ins(atom: Atom, others: tuple[Atom, ...]) -> Iterator[tuple[Atom, ...]]:
    """Yield sets of the other atoms that, with a constant, add up to this one."""
    if atom.within:
        return
    for other in others:
        if other.function == "factor" and set(atom.expression.names) == {other.column}:
            yield (other,)
    if atom.function != "factor":
        alike = [other for other in others if other.expression.steps == atom.expression.steps]
        yield from ((other,) for other in alike if not other.within and other.function != "mean")
        for a, b in permutations(alike, 2):
            if (a.function, b.function) == ("center", "mean") and set(a.within) == set(b.within):
                yield a, b


def spans(general: Formula, term: Term) -> bool:
    """Say whether the fixed effects hold a term, as it is written or recoded."""
    if term_meaning(term) in map(term_meaning, general.fixed):
        return True
    others = tuple(dict.fromkeys(atom for own in general.fixed for atom in own))
    for atom in (atom for atom in term if atom not in others):
        rest = tuple(other for other in term if other != atom)
        return spans(general, rest) and any(
            all(part not in rest and spans(general, (*rest, part)) for part in parts)
            for parts in _stand_ins(atom, others)
        )
    return False


def covariances(structure: Structure, partitions: Partitions, by_term: bool) -> set[Hashable]:
    """Return the pairs of columns, or of whole terms, that may covary in each grouping."""
    if not by_term:
        slots = list(map(meaning, structure.slots))
        owners = [partitions[structure.groupings[k]] for k in structure.owners]
        return {(owners[i], frozenset((slots[i], slots[j]))) for i, j in structure.pairs}
    return {
        (partitions[part.grouping], term_meaning(a), term_meaning(b))
        for part in structure.formula.random
        for a in part.terms
        for b in part.terms
        if part.correlated or a == b
    }
