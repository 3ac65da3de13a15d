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
from simstudy.summary.selection import NAME_COLUMNS, Selection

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
    empty = SCHEMAS[table].append(pa.field("used", pa.bool_())).empty_table().select(wanted)
    for cells, size in _chunks(selection, table):
        turns = math.ceil(size / (3 * ROWS)) if name else 1
        for turn in range(turns):
            stream = selection.stream(table, wanted, cells)
            parts = _one_turn(stream, name, turn, turns) if name and turns > 1 else stream
            panel = _spread(pa.concat_tables([empty, *parts]), cells, name, columns)
            found.update(panel.units[name] if name else ())
            yield panel
            del panel  # before the next is read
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


def _one_turn(stream: Iterator[pa.Table], name: str, turn: int, turns: int) -> Iterator[pa.Table]:
    """Deal the names out in the order in which they appear, and keep the rows of one hand."""
    dealt: dict[str, int] = {}
    for rows in stream:
        texts = rows[name].combine_chunks()
        hands = [dealt.setdefault(t, len(dealt)) % turns for t in texts.dictionary.to_pylist()]
        yield rows.filter((np.array(hands) == turn)[texts.indices.to_numpy()])


def _spread(rows: pa.Table, cells: list[int], name: str | None, columns: Sequence[str]) -> Panel:
    code = ranks(rows["cell"], cells).astype(np.int64)
    texts = {key: rows[key].combine_chunks() for key in filter(None, ["model", name])}
    for text in texts.values():
        code = code * len(text.dictionary) + text.indices.to_numpy()
    unit, distinct = pd.factorize(code)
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
            flat = np.full(len(units) * width + 1, np.nan)
            flat[slots] = values.to_numpy()
            arrays[column] = flat[:-1].reshape(-1, width)
    return Panel(units, arrays)
