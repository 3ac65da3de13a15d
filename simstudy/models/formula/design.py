"""Evaluate a formula's columns on all the data sets of a batch at once."""

from collections.abc import Mapping
from functools import partial, reduce
from typing import Self

import numpy as np

from simstudy.core import Batch, Columns, Floats, InputError, Ints
from simstudy.models.formula.columns import Column, Levels, Part
from simstudy.models.formula.evaluation import Evaluator, Value
from simstudy.models.formula.grammar import COLUMN, CONSTANT, Node
from simstudy.models.formula.numbering import repeats, subdivide_all
from simstudy.models.formula.parser import Atom, Formula

LARGEST = 1e100  # of a column's numbers


class Header(tuple[str, ...]):
    """A population's column names, with what is known of them before any data are drawn."""

    levels: Mapping[str, tuple[str, ...]]  # of the columns with a fixed set of values
    texts: frozenset[str]
    above: Mapping[str, frozenset[str]]  # for a column of units: itself and those it is nested in
    linked: float  # pairs of units, each of which takes memory in a fit
    complete: frozenset[str] = frozenset()  # the columns that hold moderate numbers alone
    loses_outcomes = False  # whether the last column has holes by design

    def numbers_of(self, name: str) -> Floats:
        """Return what a column holds for each of its listed values, or else some numbers."""
        listed = self.levels.get(name, ("1", "2"))
        return (
            np.arange(len(listed), dtype=float) if name in self.texts else np.array(listed, float)
        )

    def knowing(
        self,
        levels: Mapping[str, tuple[str, ...]],
        texts: frozenset[str],
        above: Mapping[str, frozenset[str]],
        linked: float,
    ) -> Self:
        self.levels, self.texts, self.above, self.linked = levels, texts, above, linked
        return self


def design_of(values: Mapping[str, Floats], header: Header) -> "Design":
    """Return one data set with these values of a population's columns, and texts as codes."""
    labels = {name: np.array(header.levels[name], object) for name in header.texts & values.keys()}
    table = np.array(list(values.values()), float)
    return Design(Batch(tuple(values), Columns(table, np.array([0, table.shape[1]]), labels)))


def _every_value(names: tuple[str, ...], header: Header) -> "Design":
    """Return a data set in which each column takes all its listed values, or arbitrary ones."""
    values = {name: header.numbers_of(name) for name in names}
    size = max(map(len, values.values()))
    return design_of({name: np.resize(own, size) for name, own in values.items()}, header)


def declared_levels(formula: Formula, header: tuple[str, ...]) -> Levels | None:
    """Return the levels of the factors, or None if only the data can tell."""
    if not isinstance(header, Header):
        return None
    levels = {}
    for atom in formula.possible_factors:
        if atom.tree.op == COLUMN and atom.column not in header.texts:
            continue
        names = atom.tree.names
        evaluate = _every_value(names, header).evaluate
        if (value := evaluate(atom.powers.get("1", atom.tree))).kind == "number":
            continue
        open_ended = any(
            evaluate(node.args[0]).labels is None and not (node.op == "factor" and node.value)
            for node in atom.tree.walk()
            if node.op in ("factor", "as.character", "relevel")
        )
        is_listed = len(names) == 1 and names[0] in header.levels and not atom.is_statistic
        if is_listed and value.kind == "factor":
            levels[atom] = tuple(map(value.label, np.unique(value.numbers[value.numbers < np.inf])))
        elif value.labels is not None and not open_ended:
            levels[atom] = value.labels
        else:
            return None
    return levels


def declare_repeated(batch: Batch, name: str) -> None:
    """Record that a column is the same in all data sets, which spares a look at them."""
    batch.once((repeats, name), lambda: True)


def _units_of_all(batch: Batch, names: tuple[str, ...]) -> Ints:
    """No method of Design, whose evaluator would then keep it and its batch in memory."""
    design = Design(batch)
    units, counts = design.units(names, slice(None), design.offsets)
    return units + np.repeat(np.cumsum(counts) - counts, np.diff(design.offsets))


class Design:
    """The values of atoms and columns in a batch."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.offsets = batch, batch.arrays.offsets.astype(np.int64)
        self.evaluate = Evaluator(batch, partial(_units_of_all, batch))
        self._values: dict[Atom, Value] = {}
        self._parts: dict[Part, Floats] = {}
        # The columns and atoms that are known to have no missing value.
        self.complete = set(batch.columns.complete if isinstance(batch.columns, Header) else ())

    def value(self, atom: Atom) -> Value:
        """Return an atom's column, or a polynomial's last."""
        if atom not in self._values:
            labels = self.batch.arrays.labels.get(atom.column or "")
            if labels is not None and labels.dtype.kind in "mM" and not atom.is_factor:
                self.batch.codes(str(atom.column))  # a user's data are refused here, with the row
                raise InputError(
                    f"'{atom.name}' holds times. Turn it into numbers, or use factor()."
                )
            value = self.evaluate([atom.tree, *atom.powers.values()][-1])
            if value.kind != "factor":
                self._check_finite(atom, value.numbers)
            self._values[atom] = value
        return self._values[atom]

    def is_factor(self, atom: Atom) -> bool:
        return self.value(atom).kind != "number"

    def values(self, atom: Atom) -> Floats:
        """Return an atom's numbers, or a factor's codes. NaN is missing."""
        return np.asarray(self.value(atom).numbers)

    def _check_finite(self, atom: Atom, values: Floats) -> None:
        is_known = atom.tree.op == COLUMN and atom.name in self.complete
        if is_known or np.vdot(values, values) < LARGEST**2:
            self.complete.add(atom.name)
            return
        missing = np.isnan([self.batch.codes(name) for name in atom.tree.names]).any(axis=0)
        if any(map(_may_leave_out, atom.tree.walk())):
            missing |= np.isnan(values)
        if (bad := ~(np.abs(values) < LARGEST) & ~missing).any():
            cause = "Correct the data, or change the formula."
            operations = {node.op for node in atom.tree.walk()}
            if "orthogonal" in operations:
                cause = "Its variable needs more distinct values than the degree."
            elif "rms" in operations:
                cause = f"What is constant cannot be scaled. {cause}"
            raise InputError(
                f"'{atom.name}' is undefined, infinite or over 1e100 in "
                f"{self.batch.place(int(bad.argmax()))}. {cause}"
            )

    def units(self, names: tuple[str, ...], rows: Ints | slice, offsets: Ints) -> tuple[Ints, Ints]:
        """Number the combinations of some columns; return the numbers and their counts."""
        units, counts = np.zeros(offsets[-1], np.int64), np.ones(len(offsets) - 1, np.int64)
        for name in names:
            codes = np.require(self.batch.codes(name)[rows], requirements=("C", "W"))
            counts = subdivide_all(units, codes, offsets)
        return units, counts

    def is_repeated(self, name: str) -> bool:
        """Say whether a column is the same in all of several data sets."""
        lengths = self.batch.lengths
        if len(lengths) < 2 or not 0 < lengths.min() == lengths.max():
            return False
        codes = np.require(self.batch.codes(name), requirements=("C", "W"))
        return self.batch.once((repeats, name), lambda: repeats(codes, int(lengths[0])))

    def stored_place(self, column: Column) -> int | None:
        """Return where the batch's own array holds a column, if it does."""
        (atom, level), *others = column
        if others or level is not None or atom.tree.op != COLUMN:
            return None
        place = self.batch.columns.index(atom.tree.value)
        is_stored = np.may_share_memory(self.values(atom), self.batch.arrays.values[place])
        return place if is_stored else None

    def column(self, column: Column) -> Floats:
        for atom, _ in column:
            self.value(atom)  # which checks it
        return reduce(np.multiply, map(self.part, column)) if column else np.ones(self.offsets[-1])

    def kept_part(self, part: Part) -> Floats:
        """Return `part`, and keep it for a caller that takes one data set after another."""
        if part not in self._parts:
            self._parts[part] = self.part(part)
        return self._parts[part]

    def part(self, part: Part) -> Floats:
        """Return one of a column's multipliers, unchecked."""
        atom, level = part
        if level is None or atom.powers:
            return np.asarray(self.evaluate.numbers(atom.powers.get(level or "", atom.tree)), float)
        value = self.evaluate(atom.tree)
        codes = np.asarray(value.numbers)
        if value.labels is None:
            return 1.0 * (codes == float(level))
        return 1.0 * (codes == (value.labels.index(level) if level in value.labels else -1))


def _may_leave_out(node: Node) -> bool:
    """Say whether an operation makes values missing on purpose."""
    is_na = node.op == CONSTANT and np.isnan(node.value)
    return is_na or node.op == "cut" or (node.op == "factor" and node.value is not None)
