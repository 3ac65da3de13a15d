"""A batch of data sets."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from simstudy.core.arrays import Floats, Ints, Texts
from simstudy.core.errors import InputError, check_known
from simstudy.core.streams import Purpose, Streams

if TYPE_CHECKING:
    import pandas as pd

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Columns:
    """Data sets laid end to end, as numbers."""

    values: Floats  # (columns, all rows); NaN is missing
    offsets: Ints  # (R + 1,), data set r is rows offsets[r]:offsets[r + 1]
    labels: Mapping[str, NDArray[Any]]  # for a column that is not numeric, what its values index


def check_columns(wanted: Iterable[str], columns: tuple[str, ...]) -> None:
    for name in wanted:
        check_known(name, columns, f"the data have no column '{name}'.")
        if columns.count(name) > 1:
            raise InputError(f"the data have several columns named '{name}'. Rename them.")


def label_text(value: Any) -> str:
    """Spell a group's or subject's label, 2.0 as 2."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


@dataclass(frozen=True, eq=False)
class Deferred:
    """Data sets whose rows are made only if they are read. Their statistics may be enough."""

    lengths: Ints
    make: Callable[[], Columns]
    weight: float  # the rows that would take as much memory as one data set does until then


class Memo:
    """What one model computed from some data, kept for the next."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def once(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return what `compute` gave under this key. Begin a key with the function that uses it."""
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def forget(self, key: Hashable) -> None:
        self._known.pop(key, None)


class Batch(Memo):
    """R data sets. They are made as arrays or as data frames, and can be read as either."""

    def __init__(
        self,
        columns: tuple[str, ...],
        data: Columns | Deferred | Sequence[pd.DataFrame],
        whole_numbers: tuple[str, ...] = (),
        warnings: Texts | None = None,
        streams: Streams | None = None,
        statistics: object = None,
    ) -> None:
        super().__init__()
        self.columns, self._data, self._whole_numbers = columns, data, whole_numbers
        self.warnings = warnings  # from drawing
        self.streams = streams  # that drew it; a user's data have none
        self.statistics = statistics  # what its population offers its own engine in place of rows
        self.lines: Ints | None = None  # each row's number in the file that it was read from
        # Checks a user's column when it is read, as numbers or not. Drawn data need no check.
        self.inspect: Callable[[str, bool], None] | None = None

    @classmethod
    def of(
        cls,
        frames: Sequence[pd.DataFrame],
        warnings: Texts | None = None,
        streams: Streams | None = None,
    ) -> Batch:
        return cls(tuple(map(str, frames[0].columns)), frames, warnings=warnings, streams=streams)

    @classmethod
    def joined(cls, batches: Sequence[Batch]) -> Batch:
        """Return drawn batches as one. They agree in columns, labels and kind of statistics."""
        first, lengths = batches[0], np.concatenate([own.lengths for own in batches])

        def rows() -> Columns:
            values = np.hstack([own.arrays.values for own in batches])
            return Columns(values, np.cumsum([0, *lengths]), first.arrays.labels)

        statistics: Any = first.statistics
        return cls(
            first.columns,
            Deferred(lengths, rows, max(own.weight for own in batches)),
            first._whole_numbers,
            statistics=statistics and statistics.joined([own.statistics for own in batches]),
        )

    def streams_for(self, purpose: Purpose) -> Streams:
        """Return each data set's generator for a purpose. Outside a study its seed is fixed."""
        if self.streams and self.streams.identities:
            return Streams.seeded(self.streams.identities, purpose)
        return Streams.numbered(*[0] * len(self))

    def take(
        self,
        rows: Ints,
        offsets: Ints,
        streams: Streams | None = None,
        replaced: Mapping[str, Floats] | None = None,
        columns: tuple[str, ...] | None = None,
    ) -> Batch:
        """Return data sets made of these rows, and of all or some `columns`, as for resampling.

        `offsets` are their bounds. `replaced` gives columns new numbers, so that a cluster which is
        taken twice can count as two.
        """
        names, replaced = columns or self.columns, replaced or {}
        values = np.empty((len(names), len(rows)))
        for i, name in enumerate(names):
            if name in replaced:
                values[i] = replaced[name]
            else:
                source = self.arrays.values[self.columns.index(name) if columns else i]
                source.take(rows, out=values[i], mode="clip")  # any other mode fills a copy first
        labels = {n: own for n, own in self.arrays.labels.items() if n in {*names} - {*replaced}}
        whole_numbers = tuple(name for name in self._whole_numbers if name in names)
        return Batch(names, Columns(values, offsets, labels), whole_numbers, streams=streams)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def lengths(self) -> Ints:
        """The number of rows in each data set."""
        if isinstance(self._data, Deferred):
            return self._data.lengths
        if isinstance(self._data, Columns):
            return np.diff(self._data.offsets)
        return np.array([len(frame) for frame in self._data])

    @property
    def weight(self) -> float:
        """The rows that a data set has in memory, on average."""
        return self._data.weight if isinstance(self._data, Deferred) else float(self.lengths.mean())

    @cached_property
    def arrays(self) -> Columns:
        if isinstance(self._data, Deferred):
            self._data = self._data.make()
        if isinstance(self._data, Columns):
            return self._data
        import pandas as pd

        frames, labels = self._data, {}
        if not all(frame.columns.equals(frames[0].columns) for frame in frames):
            raise InputError("the data sets have different columns.")
        joined = frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)
        values = np.empty((len(self.columns), len(joined)))
        for i, (name, column) in enumerate(joined.items()):
            kind = column.dtype.kind
            if kind in "fb" or (kind in "iu" and not (column.abs() > 2**53).any()):
                values[i] = column.to_numpy(float, na_value=np.nan)
            else:
                try:
                    codes, uniques = pd.factorize(column, sort=True)
                except (TypeError, NotImplementedError):  # lists, or types that have no order
                    texts = column.astype(object).map(str, na_action="ignore")
                    codes, uniques = pd.factorize(texts, sort=True)
                values[i], labels[str(name)] = np.where(codes < 0, np.nan, codes), np.array(uniques)
        return Columns(values, np.cumsum([0, *map(len, frames)]), labels)

    def codes(self, name: str) -> Floats:
        """Return a column that tells units apart: its numbers, or the codes of its labels."""
        return self._column(name, as_numbers=False)

    def _column(self, name: str, as_numbers: bool) -> Floats:
        check_columns((name,), self.columns)
        if self.inspect:
            self.inspect(name, as_numbers)
        return self.arrays.values[self.columns.index(name)]

    def label(self, name: str, code: float) -> str:
        """Return what one of a column's `codes` stands for."""
        labels = self.arrays.labels.get(name)
        return label_text(float(code) if labels is None else labels[int(code)])

    def place(self, row: int) -> str:
        """Name a row, counted from 0 over the whole batch, for a message."""
        within = row - self.arrays.offsets[np.searchsorted(self.arrays.offsets, row, "right") - 1]
        if self.lines is not None:
            return f"row {self.lines[within]} of the file"
        return f"row {within + 1} of the data"

    def numbers(self, name: str) -> Floats:
        """Return a column as numbers, also where they are held as objects or categories."""
        codes, labels = self._column(name, as_numbers=True), self.arrays.labels.get(name)
        if labels is None:
            return codes
        numbers = np.full(len(labels) + 1, np.nan)
        for code, label in enumerate(labels):
            try:
                numbers[code] = float(label)
            except (TypeError, ValueError):
                place = self.place(int(np.argmax(codes == code)))
                raise InputError(
                    f"'{name}' holds {str(label)!r} in {place}, which is not a number. Correct "
                    "it, or leave the column out of the model."
                ) from None
        return numbers[np.nan_to_num(codes, nan=-1).astype(np.int64)]

    def frames(self) -> Iterator[pd.DataFrame]:
        """Yield each data set as a data frame that its reader may change."""
        import pandas as pd

        shares_changes = pd.__version__.startswith("2.")  # pandas 3 copies on writing
        if not isinstance(self._data, Columns | Deferred):
            yield from (frame.copy(deep=shares_changes) for frame in self._data)
            return
        joined = pd.DataFrame(self.arrays.values.T, columns=self.columns, copy=False)
        joined = joined.astype(dict.fromkeys(self._whole_numbers, np.int64))
        for name, labels in self.arrays.labels.items():
            joined[name] = labels[joined[name].to_numpy(np.int64)]
        rows = cache(pd.RangeIndex)
        for first, last in pairwise(self.arrays.offsets.tolist()):
            frame = joined[first:last].copy() if shares_changes else joined[first:last]
            frame.index = rows(last - first)
            yield frame
