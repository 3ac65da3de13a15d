"""The rows of a batch that a model can use, and their columns as kernels take them."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Batch, Floats, InputError, Ints
from simstudy.engines.mixed.model.occasions import Occasions, occasions_of
from simstudy.engines.mixed.model.outcomes import read_outcome
from simstudy.engines.mixed.model.structure import Structure
from simstudy.models.formula.columns import Column, Levels, column_name
from simstudy.models.formula.design import Design, Header
from simstudy.models.formula.parser import Formula

LARGEST_OFFSET = 100


class Matrices(NamedTuple):
    """The complete rows of a batch. A place of -1 stands for a column of ones."""

    values: Floats  # (columns, N)
    fixed: Ints  # (m,), the places of the fixed columns, and last of the outcome
    random: Ints  # (Q,), of each slot's column
    units: Ints  # (K, N), numbered from 0 in each data set
    counts: Ints  # (K, R)
    offsets: Ints  # (R + 1,)

    def in_full(self) -> "Matrices":
        """Give each data set units of its own, if they share the first one's."""
        if self.units.shape[1] == self.offsets[-1]:
            return self
        return self._replace(units=np.tile(self.units, len(self.offsets) - 1))


class Sample(Design):
    """The rows of a batch that hold all of a formula's variables."""

    def __init__(self, batch: Batch, formula: Formula) -> None:
        super().__init__(batch)
        self.formula = formula
        self._values |= read_outcome(self, formula)
        atoms = *formula.outcomes, *formula.atoms
        self.needed = {atom.name: self.values(atom) for atom in atoms}
        self.needed |= {name: batch.codes(name) for names in formula.unit_columns for name in names}
        self.rows: Ints | slice = slice(None)
        self.kept = self.offsets
        doubtful = (values for name, values in self.needed.items() if name not in self.complete)
        if holed := [values for values in doubtful if np.isnan(values.min(initial=0))]:
            self.rows = np.flatnonzero(~np.isnan(holed).any(axis=0))
            self.kept = np.searchsorted(self.rows, self.offsets)
        self.sizes = np.diff(self.kept)

    @property
    def dropped(self) -> Ints:
        """The incomplete rows of each data set, beyond those that its population is to lose."""
        dropped = self.batch.lengths - self.sizes
        if isinstance(self.batch.columns, Header) and self.batch.columns.loses_outcomes:
            lost = np.add.reduceat(np.isnan(self.batch.arrays.values[-1]), self.offsets[:-1])
            return np.asarray(dropped - lost)
        return dropped

    def most_missing(self) -> str:
        """Name what costs the most rows, as a sentence for a message."""
        counts = {name: int(np.isnan(values).sum()) for name, values in self.needed.items()}
        name = max(counts, key=counts.__getitem__)
        said = f" '{name}' is missing in {counts[name]:,} of {self.offsets[-1]:,} rows."
        return said * bool(counts[name])

    @cached_property
    def levels(self) -> Levels:
        """The levels that each factor has in these rows."""
        levels = {}
        for atom in filter(self.is_factor, self.formula.possible_factors):
            codes = self.values(atom)[self.rows]
            present, *others = map(np.unique, np.split(codes, self.kept[1:-1]))
            if not all(np.array_equal(present, other) for other in others):
                # The runner then fits the data sets apart.
                raise InputError(f"the data sets have different levels of '{atom.name}'.")
            if len(present) < 2:
                only = "".join(f", only '{self.value(atom).label(code)}'" for code in present)
                raise InputError(
                    f"the factor '{atom.name}' has fewer than two levels in the complete rows"
                    f"{only}. Correct it, or remove it."
                )
            levels[atom] = tuple(map(self.value(atom).label, present))
        return levels

    def _table(self, columns: list[Column], outcome: Column) -> tuple[Floats, dict[Column, Any]]:
        """Return an array of the complete rows, and the place of each column in it."""
        stored = {column: self.stored_place(column) for column in columns}
        if isinstance(self.rows, slice) and None not in stored.values():
            return np.ascontiguousarray(self.batch.arrays.values), stored
        values = np.empty((len(columns), self.kept[-1]))
        for row, column in zip(values, columns, strict=True):
            with np.errstate(over="raise"):
                try:
                    whole = self.values(column[0][0]) if column == outcome else self.column(column)
                    row[:] = whole[self.rows]
                except FloatingPointError:
                    raise InputError(f"'{column_name(column)}' overflows. Rescale it.") from None
        return values, {column: place for place, column in enumerate(columns)}

    def shared_matrices(self, structure: Structure) -> Matrices:
        """Return the matrices, with the units of just one data set if all have the same."""
        outcome: Column = ((self.formula.outcome, None),)
        columns = list(dict.fromkeys(filter(None, [*structure.fixed, outcome, *structure.slots])))
        values, places = self._table(columns, outcome)
        fixed, random = (
            np.array([places[column] if column else -1 for column in part], np.int64)
            for part in ([*structure.fixed, outcome], structure.slots)
        )
        names = {name for grouping in structure.groupings for name in grouping}
        is_shared = names and isinstance(self.rows, slice) and all(map(self.is_repeated, names))
        offsets = self.kept[:2] if is_shared else self.kept
        units = np.empty((len(structure.groupings), offsets[-1]), np.int64)
        counts = np.empty((len(units), len(self.sizes)), np.int64)
        for k, grouping in enumerate(structure.groupings):
            units[k], counts[k] = self.units(grouping, self.rows, offsets)
        return Matrices(values, fixed, random, units, counts, self.kept)

    def matrices(self, structure: Structure) -> Matrices:
        return self.shared_matrices(structure).in_full()

    def trials(self) -> Floats:
        """Return each row's successes and failures together, or nothing if it is one trial."""
        if not self.formula.failures:
            return np.empty(0)
        return np.asarray(sum(map(self.values, self.formula.outcomes)))[self.rows]

    def offset(self) -> Floats:
        """Return each row's, or nothing if the formula has none."""
        each = [self.column(((atom, None),))[self.rows] for atom in self.formula.offsets]
        for atom, own in zip(self.formula.offsets, each, strict=True):
            if (far := np.abs(own) > LARGEST_OFFSET).any():
                row = int(np.arange(self.offsets[-1])[self.rows][far.argmax()])
                raise InputError(
                    f"'{atom.name}' is {own[far][0]:g} in {self.batch.place(row)}, beyond the "
                    f"limit of {LARGEST_OFFSET}. An offset is on the link's scale: give an "
                    "exposure's logarithm, as in offset(log(days))."
                )
        return np.sum(each, axis=0) if each else np.empty(0)

    def ranks(self, categories: tuple[str, ...]) -> Floats:
        """Return each row's place among an ordinal outcome's categories, from 0."""
        value = self.value(self.formula.outcome)
        if value.labels is None:
            return 1.0 * np.searchsorted(np.array(categories, float), value.numbers[self.rows])
        return np.asarray(value.coded(categories).numbers[self.rows])

    def occasions(self, structure: Structure) -> Occasions:
        return occasions_of(self, structure.residual, self.rows, self.kept)

    def clusters(self) -> tuple[Ints, Ints]:
        """Return each row's cluster and their counts. They must hold all that is correlated."""
        clusters = self.formula.clusters
        name = ":".join(clusters)
        for names in self.formula.unit_columns:
            whole, split = (
                self.units(own, self.rows, self.kept) for own in (names, names + clusters)
            )
            if (whole[1] != split[1]).any():
                raise InputError(
                    f"cr2 needs independent clusters, but one {':'.join(names)} lies in several of "
                    f"'{name}'. Name the outermost grouping as the cluster; if groupings cross, "
                    "use another df_method."
                )
        units, counts = self.units(clusters, self.rows, self.kept)
        if (counts == 1).any():
            raise InputError(f"cr2 needs several clusters, but '{name}' has only one value.")
        return units, counts
