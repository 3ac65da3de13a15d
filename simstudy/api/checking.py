"""Say what a design will do, without running it."""

import tempfile
import textwrap
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np

from simstudy.core import Estimator, Outcome, Status, Truth, rare_collections
from simstudy.core.errors import located
from simstudy.design.build import columns_of, is_isolated, validated
from simstudy.design.reader import Design
from simstudy.design.resolve import resolve
from simstudy.design.screening import UNFITTABLE, check_fittable
from simstudy.design.study import Cell, Study
from simstudy.numerics.threads import one_thread
from simstudy.runner.block import Block
from simstudy.runner.pool import default_workers
from simstudy.runner.shards import cost
from simstudy.runner.workshop import Workshop
from simstudy.store.parts import write_outcomes
from simstudy.store.rows import SCHEMAS

EXAMINED = 60  # cells, at most
TIMED = 8  # of those
SECONDS_PER_TRIAL = 0.06
LISTED = 5
TRUTHS = {True: "true", False: "false", None: "undecided"}
RATES = {True: "null (Type I error)", False: "not null (power)", None: "undecided"}
_wrapped = partial(textwrap.fill, width=100, initial_indent="  ", subsequent_indent="    ")
T = TypeVar("T")
Built = tuple[Cell, dict[str, Estimator], dict[str, Truth]]


def check(design: Design, replications: int | None = None) -> str:
    """Validate a design; return its cells, expanded syntax, identification, time and disk space.

    A few replications are run, and thrown away, to estimate the last two.
    """
    study = validated(resolve(design, replications))
    check_fittable(study)
    cells = _spread(study.cells, EXAMINED)
    with one_thread(), rare_collections(), located(f"{study.name}: "):
        shops = [Workshop(cell) for cell in cells]
        Workshop.find_truths(shops)
        built = [(w.cell, *w.models(columns_of(study.seed, w.cell, w.population))) for w in shops]
        sections = [*_populations(shops), *_models(study, built)]
        estimate, outcomes = _estimate(study, _spread(shops, TIMED))
        sections += _idle_labels(study, built, outcomes)
    fits = sum(cell.replications * len(cell.models) for cell in study.cells)
    resamples = sum(cell.replications * cell.resamples() for cell in study.cells)
    head = [
        f"{study.name} is valid: {len(study.cells):,} cell(s), {study.cells[0].replications:,} "
        f"replications each, {fits:,} fits{f' and {resamples:,} resamples' * bool(resamples)}.",
        *(
            f"  {name}: {', '.join(map(str, levels[:20]))}{', ...' * (len(levels) > 20)}"
            for name, levels in study.factors.items()
        ),
    ]
    if len(cells) < len(study.cells):
        head.append(
            f"Every cell was validated. What follows rests on a sample of {len(cells)} cells."
        )
    return "\n\n".join(["\n".join(head), *sections, *_twins(study), estimate]) + "\n"


def _spread(items: list[T], most: int) -> list[T]:
    if len(items) <= most:
        return items
    chosen = np.random.default_rng(0).choice(len(items), most, replace=False)
    return [items[i] for i in np.sort(chosen)]


def _listed(title: str, lines: list[str]) -> str:
    more = [f"... and {len(lines) - LISTED:,} more"] * (len(lines) > LISTED)
    return "\n    ".join([title, *lines[:LISTED], *more])


def _populations(workshops: list[Workshop]) -> Iterator[str]:
    first = {workshop.cell.population: workshop for workshop in reversed(workshops)}
    for own in reversed(first.values()):
        yield f"The {own.cell}:\n" + textwrap.indent(own.population.describe().strip(), "    ")


def _tally(nulls: Iterable[bool | None], words: dict[bool | None, str]) -> str:
    return ", ".join(f"{words[null]} in {n} cell(s)" for null, n in Counter(nulls).items())


def _hypotheses(truths: list[Truth]) -> Iterator[str]:
    """Say of each test with a hypothesis of its own whether it gives Type I error or power."""
    alike: dict[str, list[str]] = defaultdict(list)
    for test in dict.fromkeys(test for truth in truths for test in truth.nulls):
        alike[_tally((t.nulls[test] for t in truths if test in t.nulls), RATES)].append(test)
    for tally, tests in alike.items():
        yield _wrapped(f"Test of {', '.join(tests)}: {tally}.")


def _models(study: Study, built: list[Built]) -> Iterator[str]:
    for name in study.names:
        own = [(c, models.get(name), truths[name]) for c, models, truths in built if name in truths]
        if not own:
            continue
        cell, model, _ = own[0]
        if model is None:
            lines = ["Comparison {}: {} against {}.".format(name, *cell.comparisons[name])]
        else:
            lines = [f"Model {name}:", textwrap.indent(model.describe(), "    ")]
        truths = [truth for _, _, truth in own]
        is_tested = model is None or model.plain.has_test_of_fit
        title = "Null hypothesis" if is_tested else "Has all the population's terms and variances"
        words = TRUTHS if is_tested else {True: "yes", False: "no", None: "undecided"}
        lines.append(f"  {title}: {_tally((truth.null_true for truth in truths), words)}.")
        lines += _hypotheses(truths)
        if weak := [str(cell) for cell, _, truth in own if truth.nonregular]:
            title = f"  Not identified at the population's values in {len(weak)} cell(s):"
            lines.append(_listed(title, weak))
        untrue: dict[tuple[str, str | None], dict[str, None]] = defaultdict(dict)
        for cell, model, truth in own:
            for parameter in (model and model.names) or ():
                if parameter not in truth.values:
                    untrue[cell.population, truth.reasons.get(parameter)][parameter] = None
        for (population, reason), parameters in untrue.items():
            text = f"No true value in population {population}: {', '.join(parameters)}"
            lines.append(_wrapped(text + (f" ({reason})." if reason else ".")))
        yield "\n".join(lines)


def _twins(study: Study) -> Iterator[str]:
    """Name the cells whose data have the same distribution, and that fit the same models."""
    groups: dict[object, list[Cell]] = defaultdict(list)
    for cell in study.cells:
        groups[cell.distribution or cell.key, *cell.units.values()].append(cell)
    if lines := ["; ".join(map(str, cells)) for cells in groups.values() if len(cells) > 1]:
        yield _listed("These cells differ in nothing that affects their data:", lines)


def _idle_labels(study: Study, built: list[Built], outcomes: list[Outcome]) -> Iterator[str]:
    if not study.labels:
        return  # without importing pandas, which is slow
    from simstudy.summary.printing.labels import idle_labels, reported_names

    # Only a few cells were tried, so the others' parameters and hypotheses count too.
    parameters = (own.names or () for _, models, _ in built for own in models.values())
    tested = ([*own.values, *own.nulls] for _, _, truths in built for own in truths.values())
    names = chain(reported_names(outcomes), parameters, tested)
    if faults := idle_labels(study, names, "the design or its trial fits"):
        yield "\n".join(f"Warning: {fault}" for fault in faults)


def _trial(workshop: Workshop, block: Block) -> tuple[list[Outcome], float]:
    """Run ever more replications until they can be timed; return them, and the seconds of one."""
    if not is_isolated(block.cell):
        workshop.run(block[:1])  # compiles
    count = 1
    while True:
        started = time.perf_counter()
        outcomes = workshop.run(block[:count])
        seconds = time.perf_counter() - started
        if seconds > (SECONDS_PER_TRIAL if count > 1 else 1.0) or count == len(block):
            return outcomes, seconds / count
        count = min(5 * count, len(block))


def _hopeless(cell: Cell, outcomes: list[Outcome]) -> Iterator[str]:
    for name in cell.models:
        if all(np.isin(outcome.fits[name].status, UNFITTABLE).all() for outcome in outcomes):
            yield f"{name}, {cell}: {outcomes[0].fits[name].message[0]}"


def _estimate(study: Study, workshops: list[Workshop]) -> tuple[str, list[Outcome]]:
    """Return what a trial run shows, and its fits."""
    seconds = weight = 0.0
    outcomes: list[Outcome] = []
    hopeless: list[str] = []
    for workshop in workshops:
        cell = workshop.cell
        block = Block(study.seed, cell, range(1, cell.replications + 1), tuple(cell.units))
        trial, each = _trial(workshop, block)
        seconds, weight = seconds + each, weight + cost(cell)
        outcomes = outcomes + trial
        hopeless += _hopeless(cell, trial)
        if seconds > 10:
            break
    with tempfile.TemporaryDirectory() as folder:
        for table in SCHEMAS:
            Path(folder, table).mkdir()
        write_outcomes(Path(folder), outcomes)
        written = sum(path.stat().st_size for path in Path(folder).glob("*/*"))
    fits = sum(cell.replications * len(cell.models) for cell in study.cells)
    disk = written / sum(outcome.fit_count for outcome in outcomes) * fits
    total = seconds / weight * sum(cost(cell) * cell.replications for cell in study.cells)
    workers = default_workers()
    errors = dict.fromkeys(
        f"{name}: {fit.message[r]}"
        for outcome in outcomes
        for name, fit in outcome.fits.items()
        for r in np.flatnonzero(fit.status == Status.error).tolist()
    )
    notes = {"Errors in the trial replications:": list(errors), "No trial fit succeeded:": hopeless}
    text = "".join(_listed(title, lines) + "\n\n" for title, lines in notes.items() if lines) + (
        f"Estimated time: {_duration(total)} on one core, {_duration(total / workers)} with "
        f"{workers} worker(s). Estimated disk space: {disk / 1e6:,.1f} MB."
    )
    return text, outcomes


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"
