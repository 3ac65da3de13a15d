"""What in the data or the start makes a fit fail, with the variables that it concerns."""

import numpy as np

from simstudy.core import InputError, Ints, Status, Texts
from simstudy.engines.sem.fitting.fitted import Ending
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.objective import Objective
from simstudy.engines.sem.observed.sample import name_dependent, name_items
from simstudy.numerics.linalg.batched import diagonal
from simstudy.numerics.optimise.query import End, Minimum


def check_variances(structure: Structure) -> None:
    """Refuse a model that gives an item no variance at the lowest level that it has."""
    for model in structure.models:
        for i, name in enumerate(structure.items):
            level = structure.layout.lowest(name)
            if model.absent[level - 1, i]:
                where = f" at level {level}" if structure.layout.levels > 1 else ""
                raise InputError(
                    f"the model gives '{name}' no variance{where}: its own is fixed at 0, and "
                    "nothing that varies predicts it. Free that variance, or take it out there."
                )


def in_group(label: str) -> str:
    """Return what follows a message about one group."""
    return f" (This is in the group {label}.)" if label else ""


def dependent_means(problem: Objective, sets: Ints) -> Texts:
    """Say for each of `sets` which items' cluster means are constant, or determine each other."""
    layout = problem.structure.layout
    message = Texts.none(len(sets))
    for label, sample in zip(problem.structure.labels, problem.samples, strict=True):
        own = Texts.none(len(sets))
        levels = list(enumerate(sample.unit_means(), 2))
        for level, (unit, places, scatter, count) in reversed(levels):
            names = layout.at(level)
            scatter, count = scatter[sets][:, places][:, :, places], count[sets]
            where = " of a site" * (level < layout.levels)
            remedy = (
                f"Take it out of level {level}" if layout.levels > 2 else "Name it at level 1 only"
            )
            own = name_dependent(
                own,
                np.where((count > len(names))[:, None, None], scatter, np.eye(len(names))),
                names,
                f"The {unit} means of {{}} are linearly dependent. Take one of them out of "
                f"level {level}.",
            )
            least = 1e-8 * diagonal(sample.moments.within)[sets][:, places]
            text = f"Every {unit}{where} has the same mean of {{}}, as after centring. {remedy}."
            own = name_items(own, diagonal(scatter) / count[:, None] < least, names, text)
        message = message.put_all(own, in_group(label))
    return message


def _without_variance(problem: Objective, found: Minimum, fits: Ints, message: Texts) -> Texts:
    """Name the items of which the start implies a singular or indefinite within matrix."""
    structure, v = problem.structure, problem.structure.layout.varying
    names = structure.items[:v]
    for label, own in zip(
        structure.labels, structure.moments(problem.whole(fits, found.start[fits])), strict=True
    ):
        within = np.tile(np.eye(v), (len(found.end), 1, 1))
        within[fits] = own.within[:, :v, :v]
        text = (
            "The start values imply a covariance matrix of {} that is not positive definite. "
            "Check the fixed values and start()."
        )
        named = name_dependent(Texts.none(len(within)), within, names, text)
        named = name_items(named, diagonal(within) <= 0, names, text)
        message = message.put_all(named, in_group(label))
    return message


def with_causes(problem: Objective, ending: Ending) -> Ending:
    """Put a failure's cause in place of its symptom, in the statuses and messages."""
    found, status, message = ending.found, ending.status, ending.message
    failed = (status > Status.inadmissible) & (found.end != End.limit)
    started = np.isfinite(found.start).all(axis=1)
    if len(fits := np.flatnonzero((found.end == End.infeasible) & started)):
        message = _without_variance(problem, found, fits, message)
    fits = np.flatnonzero(failed & problem.usable)
    if problem.structure.layout.levels > 1 and len(fits):
        own = dependent_means(problem, fits)
        message = message.put_all(own.spread(fits, len(status)))
    for label, sample in zip(problem.structure.labels, problem.samples, strict=True):
        status[failed & ~sample.estimable] = Status.not_identified
        message = message.put(failed & ~sample.estimable, sample.singletons)
        message = message.put_all(sample.faults, in_group(label))
    status[~problem.usable] = Status.error
    return ending._replace(message=message)
