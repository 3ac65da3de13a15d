"""Find the labels of a design that name nothing. Only the fits can tell all of a study's names."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import pyarrow.compute as pc

from simstudy.core import Outcome, suggest
from simstudy.design.study import Study
from simstudy.store.rows import STATUSES, tables_of
from simstudy.store.snapshot import Snapshot
from simstudy.summary.frames import level_text
from simstudy.summary.printing.paper import IN_THE_NOTE, TITLES
from simstudy.summary.printing.style import PROPORTIONS
from simstudy.summary.selection import NAME_COLUMNS

QUANTILES = ("q50", "q90", "q95", "q99")
# What summaries call their own columns and levels.
OF_SUMMARIES = (
    *(*TITLES, *PROPORTIONS, *IN_THE_NOTE, *STATUSES, *QUANTILES),
    *("median_bias", "median_se", "median_absolute_error", "median_width", "robust_se"),
    *("statistic_mean", "statistic_variance", "df", "aic", "bic", "estimator"),
    *(f"expected_{name}" for name in ("mean", "variance", *QUANTILES)),
    *("term", "term_df", "eta_squared", "chance_eta_squared", "status", "message", "warnings"),
)


def _of_design(study: Study) -> Iterator[str]:
    yield from study.names
    for cell in study.cells:
        yield cell.population
        for name, level in (*cell.factors.items(), *cell.facts.items()):
            yield from (name, f"{name}={level_text(level)}")
            if isinstance(level, str):
                yield level
        for spec in (cell.spec, *cell.models.values()):
            yield from spec.settings


def stored_names(snapshot: Snapshot) -> Iterator[list[str]]:
    """Yield the names of the stored indices, tests and parameters, a few cells at a time."""
    for table, column in reversed(NAME_COLUMNS.items()):  # the estimates take longest
        for rows in snapshot.stream(table, ["cell", "replication", "model", column]):
            yield pc.unique(rows[column]).drop_null().to_pylist()


def reported_names(outcomes: Iterable[Outcome]) -> Iterator[list[str]]:
    """Yield the same names of fits that are not stored."""
    tables = tables_of(outcomes)
    for table, column in NAME_COLUMNS.items():
        yield pc.unique(tables[table][column]).drop_null().to_pylist()


def _is_among(key: str, names: set[str]) -> bool:
    column, _, level = key.partition("=")  # as in "model=free"
    return key in names or (column in OF_SUMMARIES and level in names)


def idle_labels(
    study: Study, of_fits: Iterable[Sequence[str]], where: str = "this study"
) -> list[str]:
    """Return a sentence for each label of the newest design that no table or figure would show.

    The names `of_fits` are read only as long as a label is left.
    """
    idle, known = list(study.sources[-1]["design"].get("labels", ())), set[str]()
    names = chain([[*_of_design(study), *OF_SUMMARIES]], of_fits)
    while idle and (more := next(names, None)) is not None:
        known.update(more)
        idle = [key for key in idle if not _is_among(key, known)]
    remedy = "Write the name as summaries print it, on the left of the =."
    return [
        f"labels: nothing in {where} is called '{key}'. " + suggest(key, sorted(known), remedy)
        for key in idle
    ]
