"""Subjects whose processes are stationary from the first occasion, given as syntax with values."""

from functools import lru_cache
from itertools import compress, pairwise

import numpy as np

from simstudy.core import Batch, Columns, Floats, InputError, Ints, Settings, Streams
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.model.subjects import syntax_of, written_for
from simstudy.engines.statespace.objectives.barrier import Shocks
from simstudy.engines.statespace.settings import SUBJECT, TIME, PopulationSettings
from simstudy.models.lavaan.syntax.table import population_table, unique
from simstudy.models.timeseries.stationary_moments import Step, implied, stationary, steps
from simstudy.models.timeseries.system import KINDS, PATH
from simstudy.numerics.compiled import kernel
from simstudy.sampling.normal import semidefinite_root
from simstudy.sampling.shapes import even_thresholds, likert
from simstudy.sampling.sizes import MAX_VALUES, are_drawn, check_sizes, members


@lru_cache(maxsize=1024)
def kinds_of(text: str) -> Structure:
    """Compile a population, with one group for each kind of subject. Its values are all fixed."""
    syntax = syntax_of(text)
    labels = written_for(syntax)
    numbers = tuple(str(i + 1) for i in range(len(labels)))
    if set(labels) != set(numbers):
        raise InputError(
            "a population's subjects are numbered. Write 'group: 1', 'group: 2' and so on."
        )
    kinds = Structure(population_table(syntax, numbers))
    for name in {SUBJECT, TIME} & {*kinds.observed}:
        raise InputError(
            f"'{name}' is the name of a column that every data set has. Rename that variable."
        )
    for row in kinds.table.rows:
        if row.is_variance and row.value is not None and row.value < 0:
            raise InputError(f"the variance {row.name} = {row.value:g} is negative. Use 0 or more.")
    for label, values in zip(kinds.labels, kinds.parameters.fixed, strict=True):
        _check_process(kinds, values[None], f" of subject {label}" if label else "")
    return kinds


def _check_process(kinds: Structure, values: Floats, whose: str) -> None:
    if not (shocks := Shocks(kinds)).are_proper(values)[0]:
        names = ", ".join(compress(shocks.names, shocks.at_fault(values[None])[0]))
        raise InputError(
            f"the variances and covariances{whose} are impossible: the matrix of {names} is not "
            "positive semidefinite. Use smaller covariances."
        )
    day = steps(kinds.system, values)[0]
    if not np.isfinite(stationary(day).covariance).all():
        root = max(np.linalg.eigvals(day.matrix[0]), key=lambda z: (abs(z), z.imag))
        shown = f"{root.real:.4g}" if root.imag == 0 else f"{root:.4g}, of modulus {abs(root):.4g}"
        # Its loops hold what both feeds that root and follows it.
        left, _, right = np.linalg.svd(day.matrix[0] - root * np.eye(kinds.system.size))
        part = np.abs(left[:, -1] * right[-1])
        names = ", ".join(
            unique(name for name, _ in compress(kinds.state, part >= 1e-6 * part.max()))
        )
        raise InputError(
            f"the process{whose} is explosive, not stationary: its largest root is {shown}. Use "
            f"smaller lagged effects of {names}, so that every root has a modulus below 1."
        )
    variances = implied(kinds.system, values, 0).variance[0]
    for name, variance in zip(kinds.observed, variances, strict=True):
        if not 0 < variance < 1e100:
            raise InputError(
                f"'{name}'{whose} has the variance {variance:g}. Give it a positive, finite one."
            )


def _move(step: Step) -> Floats:
    roots = [semidefinite_root(matrix.copy()) for matrix in step.covariance]
    return np.concatenate([step.intercept, step.matrix, np.stack(roots)], axis=2)


@kernel
def run_subjects(
    first: Floats,
    later: Floats,
    readings: Floats,
    noise: Floats,
    lengths: Ints,
    out: Floats,
    row: int,
) -> None:
    """Write each subject's days to the columns of `out` from `row`, with its number and the time.

    A kind's `first` and `later` give the state from (1, the last state, m normal numbers), and
    its `readings` give an observed variable from (1, the state, one normal number).
    Derivation: docs/methods/statespace.md, "The system".
    """
    m, p, t = first.shape[1], readings.shape[1], 0
    state, before = np.zeros(m), np.zeros(m)
    for s in range(len(lengths)):
        kind = s % len(first)
        for day in range(lengths[s]):
            move = later[kind] if day else first[kind]
            for a in range(m):
                before[a] = state[a] if day else 0.0
            for a in range(m):
                state[a] = move[a, 0]
                for b in range(m):
                    state[a] += move[a, 1 + b] * before[b] + move[a, 1 + m + b] * noise[t, b]
            out[0, row + t], out[1, row + t] = s + 1, day + 1
            for i in range(p):
                total = readings[kind, i, 0] + readings[kind, i, 1 + m] * noise[t, m + i]
                for b in range(m):
                    total += readings[kind, i, 1 + b] * state[b]
                out[2 + i, row + t] = total
            t += 1


class StatespacePopulation:
    """Independent subjects. They take the kinds that the syntax describes in turn."""

    def __init__(self, settings: PopulationSettings) -> None:
        self.settings, self.kinds = settings, kinds_of(settings.syntax)
        kinds, subjects, occasions = self.kinds, settings.subjects, settings.occasions
        if len(kinds.labels) > subjects:
            raise InputError(
                f"the syntax describes {len(kinds.labels)} subjects, but subjects = {subjects}. "
                f"Use at least {len(kinds.labels)}."
            )
        check_sizes("occasions", occasions, subjects, "subjects")
        observed = kinds.table.observed
        self.columns: tuple[str, ...] = (SUBJECT, TIME, *observed)
        sampled = 10_000 if are_drawn(occasions) else min(subjects, 10_000)
        self.rows = float(members(occasions, sampled, np.random.default_rng(0)).mean() * subjects)
        if self.rows * (len(self.columns) + kinds.system.size) > MAX_VALUES:
            raise InputError(
                f"a data set of {self.rows:,.0f} rows is over the limit of {MAX_VALUES:,} values. "
                "Use fewer subjects or occasions."
            )
        self.facts: Settings = {}
        self.distribution = settings.model_dump_json()
        # A covariate predicts others, and depends on nothing but its own past.
        paths = [r.ends for r in kinds.table.rows if KINDS[r.op] == PATH and r.lhs != r.rhs]
        covariates = {predictor for _, predictor in paths} - {outcome for outcome, _ in paths}
        self.covariates = tuple(name for name in observed if name in covariates)
        self.items = tuple(name for name in observed if name not in covariates)
        self._order = [kinds.observed.index(name) for name in observed]
        self._cuts = self._thresholds()
        self.coarsened = tuple(self._cuts)

    def describe(self) -> str:
        return self.settings.syntax

    def _thresholds(self) -> dict[str, Floats]:
        """Return the Likert items' thresholds, from their means and SDs over all kinds."""
        categories, thresholds = self.settings.categories, self.settings.thresholds
        if categories and thresholds:
            raise InputError("give either 'categories' or 'thresholds', and not both.")
        if any(low >= high for low, high in pairwise(thresholds or ())):
            raise InputError(
                f"thresholds = {thresholds} do not rise. Sort them, and list each once."
            )
        if not (categories or thresholds):
            return {}
        cuts = even_thresholds(categories) if categories else np.array(thresholds)
        moments = implied(self.kinds.system, self.kinds.parameters.fixed, 0)
        mean = moments.mean.mean(axis=0)
        sd = np.sqrt(moments.variance.mean(axis=0) + moments.mean.var(axis=0))
        return {
            n: mean[i] + sd[i] * cuts for i, n in enumerate(self.kinds.observed) if n in self.items
        }

    def draw(self, streams: Streams) -> Batch:
        settings, system = self.settings, self.kinds.system
        day, reading = steps(system, self.kinds.parameters.fixed)
        first, later = _move(stationary(day)), _move(day)
        parts = reading.intercept, reading.matrix, np.sqrt(reading.variance)
        readings = np.dstack(parts).take(self._order, axis=1)
        lengths = [
            members(settings.occasions, settings.subjects, stream).astype(np.int64)
            for stream in streams
        ]
        offsets = np.cumsum([0, *(n.sum() for n in lengths)])
        values = np.empty((len(self.columns), offsets[-1]))
        items = [self.columns.index(name) for name in self.items]
        holes = np.zeros(values.shape, bool)
        for stream, own, (begin, end) in zip(
            streams, lengths, pairwise(offsets.tolist()), strict=True
        ):
            noise = stream.standard_normal((end - begin, system.size + len(self._order)))
            run_subjects(first, later, readings, noise, own, values, begin)
            if settings.missing:
                holes[items, begin:end] = (
                    stream.random((len(items), end - begin)) < settings.missing
                )
            if settings.missed_days:
                holes[2:, begin:end] |= stream.random(end - begin) < settings.missed_days
        for name, cuts in self._cuts.items():
            values[self.columns.index(name)] = likert(values[self.columns.index(name)], cuts)
        values[holes] = np.nan
        return Batch(self.columns, Columns(values, offsets, {}), (SUBJECT, TIME), streams=streams)
