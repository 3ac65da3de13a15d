"""Stored rows as arrays with a column per replication, a few whole cells at a time.

Medians and paired measures need all of a cell's replications at once, whichever parts hold them.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from simstudy.core import Floats
from simstudy.store.rows import SCHEMAS
from simstudy.summary.frames import ranks
from simstudy.summary.selection import FLAGS, NAME_COLUMNS, Selection

ROWS = 1_500_000  # in memory at once; up to three times as many of a single large cell
CONSTANTS = ("true", "null_true", "nonregular")  # the same in every replication


class Panel(NamedTuple):
    units: pd.DataFrame  # G rows: cell, model, the parameter, test or index, and constants
    arrays: dict[str, Floats]  # each (G, R), NaN where a fit is not used; a constant is (G, 1)


def panels(selection: Selection, table: str, columns: Sequence[str]) -> Iterator[Panel]:
    """Yield at least one panel. A cell's models are always in the same one."""
    name = NAME_COLUMNS.get(table)
    wanted = ["cell", "replication", "model", *filter(None, [name]), *columns, "used"]
    found: set[str] = set()
    flags = [pa.field(flag, pa.bool_()) for flag in FLAGS]
    empty = pa.schema([*SCHEMAS[table], *flags]).empty_table().select(wanted)
    for cells, size in _chunks(selection, table):
        for own in _turns(selection, table, cells, size):
            parts = own.stream(table, wanted, cells)
            panel = _spread(pa.concat_tables([empty, *parts]), cells, name, columns)
            found.update(panel.units[name] if name else ())
            yield panel
            del panel  # before the next is read
            pa.default_memory_pool().release_unused()
    selection.check_found(table, found)
    yield _spread(empty, [0], name, columns)


def _chunks(selection: Selection, table: str) -> Iterator[tuple[list[int], int]]:
    """Yield runs of cells that fit in memory together, and their number of rows."""
    sizes: Counter[int] = Counter()
    chosen = selection.names(table) or len(selection.models) < len(selection.study.names)
    stream = selection.stream if chosen else selection.snapshot.stream
    for rows in stream(table, ["cell"], selection.cells):
        counted = pc.value_counts(rows["cell"])
        sizes.update(dict(zip(*(part.to_pylist() for part in counted.flatten()), strict=True)))
    chunk: list[int] = []
    units, longest = 0.0, 0
    for cell in filter(sizes.get, selection.cells):
        length = selection.last[cell]
        if chunk and (units + sizes[cell] / length) * max(longest, length) > ROWS:
            yield chunk, math.ceil(units * longest)
            chunk, units, longest = [], 0.0, 0
        chunk.append(cell)
        units, longest = units + sizes[cell] / length, max(longest, length)
    if chunk:
        yield chunk, math.ceil(units * longest)


def _turns(selection: Selection, table: str, cells: list[int], size: int) -> list[Selection]:
    """Split a cell that is too large into selections of a few names each."""
    if size <= 3 * ROWS or table not in NAME_COLUMNS:
        return [selection]
    names = selection.stored_names(table, cells)
    step = max(1, 3 * ROWS * len(names) // size)
    turns = (names[i : i + step] for i in range(0, len(names), step))
    return [selection.named(**{NAME_COLUMNS[table]: own}) for own in turns]


def _spread(rows: pa.Table, cells: list[int], name: str | None, columns: Sequence[str]) -> Panel:
    code = ranks(rows["cell"], cells).astype(np.int64)
    texts = {key: rows[key].combine_chunks() for key in filter(None, ["model", name])}
    for text in texts.values():
        code = code * len(text.dictionary) + text.indices.to_numpy()
    unit, distinct = pd.factorize(code)
    del code
    example = np.empty(len(distinct), np.int64)
    example[unit] = np.arange(len(unit))
    units = pd.DataFrame({"cell": rows["cell"].to_numpy()[example]})
    for key, text in texts.items():
        units[key] = pd.array(text.take(example).to_pylist(), "str")

    replication = rows["replication"].to_numpy()
    width = int(replication.max(initial=1))
    # Rows that are not used all go to one spare slot at the end.
    slots = np.where(rows["used"].to_numpy(), unit * width + replication - 1, -1)
    arrays = {}
    for column in columns:
        values = rows[column].cast(pa.float64())
        if column in CONSTANTS:
            constant = values.take(example).to_numpy()
            arrays[column] = constant[:, None]
            units[column] = constant if column == "true" else pd.array(constant, "boolean")
        else:
            flat, start = np.full(len(units) * width + 1, np.nan), 0
            for chunk in values.chunks:
                flat[slots[start : start + len(chunk)]] = chunk.to_numpy(zero_copy_only=False)
                start += len(chunk)
            arrays[column] = flat[:-1].reshape(-1, width)
    return Panel(units, arrays)
