"""Fit every rung of the invariance ladder, and test each against the one before."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core import InputError, Ints, Status
from simstudy.engines.statespace.model.specification import Model
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.model.subjects import LADDER
from simstudy.engines.statespace.observed.sample import sample_of
from simstudy.engines.statespace.output.outputs import Solved, difference, solve
from simstudy.engines.statespace.settings import ModelSettings
from simstudy.engines.statespace.truth.nesting import is_nested
from simstudy.models.timeseries.series import Series

MAX_PAIRS = 50_000
STEPS_AT_ONCE = 50_000
PAIR = ("first", "second")  # columns, and what messages call the two subjects
MEASURES = ("npar", "loglik", "aic", "bic")
TEST = {"chisq_diff": "statistic", "df_diff": "df", "pvalue": "pvalue"}


def ladder(
    model: Model,
    series: Series,
    labels: tuple[str, ...],
    settings: ModelSettings,
    pairs: bool = False,
) -> pd.DataFrame:
    """Return a row for each rung: for all subjects together, or with `pairs` for each two."""

    if not isinstance(pairs, bool | np.bool_):
        raise InputError(f"pairs = {pairs!r} is not valid. Use true or false.")
    count = len(labels)
    if count < 2:
        raise InputError(
            "the ladder compares subjects, but the data have one. Set subject to their column."
        )
    if pairs and count * (count - 1) // 2 > MAX_PAIRS:
        raise InputError(
            f"{count} subjects give over the limit of {MAX_PAIRS:,} pairs. Pick fewer."
        )
    teams = np.array(list(combinations(range(count), 2)) if pairs else [range(count)])
    # Pairs share one structure, and so a batch, unless the syntax is written subject by subject.
    alike = pairs and not model.written_for
    at_once = max(STEPS_AT_ONCE * count // (2 * len(series.values)), 1) if alike else 1
    records = []
    for first in range(0, len(teams), at_once):
        own = teams[first : first + at_once]
        names = PAIR if alike else tuple(labels[s] for s in own[0])
        among = labels if model.written_for else ()
        rungs = list(_climb(model, _gathered(series, own), names, among, settings))
        for r, team in enumerate(own):
            who = dict(zip(PAIR, (labels[s] for s in team), strict=True)) if pairs else {}
            records += [who | rung[r] for rung in rungs]
    columns = [*PAIR * pairs, "invariance", "status", *MEASURES, *TEST, "message"]
    return pd.DataFrame(records, columns=columns).astype({"npar": "Int64", "df_diff": "Int64"})


def _gathered(series: Series, teams: Ints) -> Series:
    """Return one data set for each row of subjects."""
    who = teams.ravel()
    values = np.concatenate([series.values[series.bounds[s] : series.bounds[s + 1]] for s in who])
    bounds, offsets = np.r_[0, np.diff(series.bounds)[who].cumsum()], np.arange(len(teams) + 1)
    return Series(
        values, bounds, offsets * teams.shape[1], series.codes[who], series.first_time[who]
    )


def _climb(
    model: Model,
    series: Series,
    labels: tuple[str, ...],
    among: tuple[str, ...],
    settings: ModelSettings,
) -> Iterator[list[dict[str, Any]]]:
    """Yield each rung's record for every data set."""
    count = len(series.offsets) - 1
    before: tuple[Solved, Structure] | None = None
    few = labels if model.written_for else model.example_labels  # enough to judge nesting
    for rung in LADDER:
        try:
            structure = model._replace(rung=rung).structure(labels, among=among)
        except InputError as error:
            if rung != "ergodic":
                raise
            yield [{"invariance": rung, "status": "not_applicable", "message": str(error)}] * count
            return
        solved = solve(structure, sample_of(series, structure), settings, {})
        example, note = model._replace(rung=rung).structure(few, among=among), ""
        if before and before[1].npar == example.npar:
            note = "This rung ties nothing more."
        elif before and not is_nested(example, before[1]):
            note = "Fixed or tied values keep this rung from being nested in the one before."
        general = before[0] if before and not note else None
        yield [{"invariance": rung} | record for record in _records(solved, general, note)]
        before = solved, example


def _records(solved: Solved, general: Solved | None, note: str) -> Iterator[dict[str, Any]]:
    fit = solved.fit
    test = difference(solved, general).tests["chisq_diff"] if general else None
    for r, status in enumerate(fit.status):
        record = {name: fit.measures[name][r] for name in MEASURES}
        notes = [fit.message[r], fit.warnings[r], note]
        if test is not None:
            record |= {name: getattr(test, field)[r] for name, field in TEST.items()}
            notes.append(test.message[r])
        yield record | {"status": Status(status).name, "message": " ".join(filter(None, notes))}
