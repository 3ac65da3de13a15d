"""See that AIC and BIC compare like with like: the same data, and the same bounds."""

from dataclasses import replace
from itertools import combinations

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from simstudy import engines
from simstudy.api.replay import rebuilt
from simstudy.core import FELL_BACK, InputError, Status
from simstudy.design import seeds
from simstudy.design.build import columns_of, estimators_of, population_of
from simstudy.design.study import Cell, Study
from simstudy.numerics.threads import one_thread
from simstudy.resampling.models import estimator_of
from simstudy.summary.paired import Refits
from simstudy.summary.selection import Selection

ROWS_AT_ONCE = 200_000


def check_same_data(selection: Selection, live: Study | None) -> None:
    """Compare what the selected models are densities of. A user's own model is taken on trust."""
    study, checked = selection.study, set()
    for cell in map(study.by_key.__getitem__, selection.cells):
        specs = {
            name: spec
            for name, spec in cell.models.items()
            if name in selection.models and not engines.get(spec.engine).CAPABILITIES.isolated
        }
        contest = cell.population, *(spec.stamp for spec in specs.values())
        if len(specs) < 2 or contest in checked:
            continue
        checked.add(contest)
        columns = _columns(study, cell, live)
        models = {
            n: estimator_of(engines.get(s.engine), s.settings, columns) for n, s in specs.items()
        }
        known = [(name, kind) for name, model in models.items() if (kind := model.likelihood_of)]
        for (first, own), (name, theirs) in combinations(known, 2):
            if not own.agrees_with(theirs):
                raise InputError(
                    f"the likelihoods of {first} and {name} do not compare, so neither do their "
                    f"AIC and BIC: the first is that of {own}, and the second that of {theirs}. "
                    f"{own.remedy(theirs)}, or name the candidates with where={{'model': [...]}}."
                )


def _columns(study: Study, cell: Cell, live: Study | None) -> tuple[str, ...]:
    if engines.get(cell.spec.engine).CAPABILITIES.isolated:  # only the user's code can tell
        cell = rebuilt(study, cell, live)
    else:
        cell = replace(cell, spec=replace(cell.spec, live=cell.spec.settings))
    return columns_of(study.seed, cell, population_of(cell))


def refits_within_bounds(selection: Selection, live: Study | None) -> Refits:
    """Refit the inadmissible fits that compete with one that fell back on bounds.

    Else a model would be judged by values that its rival was denied, and could beat a model that
    it is nested in by more than its penalty.
    """
    study = selection.study
    warned = pc.match_substring(pc.field("warnings").cast(pa.string()), FELL_BACK)
    bounded = _fits_where(selection, warned, selection.cells)
    if bounded.empty:
        return {}
    improper = pc.field("status").cast(pa.string()) == Status.inadmissible.name
    rivals = _fits_where(selection, improper, bounded["cell"].unique().tolist())
    rivals = rivals.merge(bounded[["cell", "replication"]].drop_duplicates())
    refits = {}
    for key, own in rivals.groupby("cell"):
        cell = rebuilt(study, study.by_key[key], live)
        for name, replications in own.groupby("model", observed=True)["replication"]:
            with one_thread():
                refits[key, name] = _refitted(study.seed, cell, name, replications.tolist())
    return refits


def _fits_where(selection: Selection, condition: pc.Expression, cells: list[int]) -> pd.DataFrame:
    keys = ["cell", "replication", "model"]
    parts = selection.stream("fits", [*keys, "status", "warnings", "used"], cells)
    found = [rows.filter(condition & pc.field("used")).select(keys) for rows in parts]
    return pa.concat_tables(found).to_pandas() if found else pd.DataFrame(columns=keys)


def _refitted(seed: int, cell: Cell, name: str, replications: list[int]) -> dict[int, float]:
    population = population_of(cell)
    model = estimators_of(cell, population, columns_of(seed, cell, population))[name].plain
    truth = model.truth(population)
    step = max(1, int(ROWS_AT_ONCE // (population.rows or ROWS_AT_ONCE)))
    found: dict[int, float] = {}
    for first in range(0, len(replications), step):
        some = replications[first : first + step]
        logliks = model.fallback_loglik(population.draw(seeds.streams(seed, cell, some)), truth)
        if logliks is None:
            break
        found.update(zip(some, logliks.tolist(), strict=True))
    return found
