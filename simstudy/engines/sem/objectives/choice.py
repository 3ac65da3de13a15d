"""Which density each data set needs."""

from collections.abc import Iterator
from typing import Any

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.directions import Model
from simstudy.engines.sem.objectives.densities import Complete, Density, Incomplete
from simstudy.engines.sem.objectives.missing.few_holes import FewHoles
from simstudy.engines.sem.objectives.three_levels.densities import (
    CompleteSites,
    EqualSites,
    IncompleteSites,
)
from simstudy.engines.sem.observed.holes import has_few_holes
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.observed.sites import ThreeLevelSample


def densities(
    model: Model, sample: Sample, offsets: Floats, sets: Ints, fits: Ints
) -> Iterator[tuple[Density[Any], Ints]]:
    """Yield each density that some of `fits` need, with those fits."""
    kinds = sample.once(_kinds, lambda: _kinds(sample))
    for kind, marked in kinds.items():
        if len(own := fits if len(kinds) == 1 else fits[marked[sets[fits]]]):
            yield kind(model, sample, offsets), own


def _kinds(sample: Sample) -> dict[type[Density[Any]], Bools]:
    """Mark the data sets of each density that has any."""
    complete = sample.complete
    kinds: dict[type[Density[Any]], Bools] = {Complete: complete, Incomplete: ~complete}
    if (few := has_few_holes(sample)).any():
        kinds |= {FewHoles: few, Incomplete: ~complete & ~few}
    if isinstance(sample, ThreeLevelSample):
        equal = sample.balanced
        kinds = {EqualSites: equal, CompleteSites: complete & ~equal, IncompleteSites: ~complete}
    return {kind: marked for kind, marked in kinds.items() if marked.any()}
