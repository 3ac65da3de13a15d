"""Parts: one Parquet file in each table's folder, committed by the one in `fits/`.

The footer of that file lists the replications that the part holds and the sizes of its other
files, so that footers alone say what is done and what is damaged.
"""

import errno
import json
import os
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from simstudy.core import InputError, Outcome
from simstudy.store.files import atomic
from simstudy.store.replications import Replications, as_mask
from simstudy.store.rows import SCHEMAS, TEXT, tables_of

FOOTER = b"simstudy"
PART = re.compile(r"part-[0-9a-f]{20}\.parquet")  # any other file is the user's
UNFINISHED = re.compile(rf"\.{PART.pattern}\.[0-9a-f]+\.tmp")
REPEATING = ("cell", "replication", "true", "df", "iterations", "rows_used", "npar")


class Entry(NamedTuple):
    """The replications from `start` up to `stop` of some models and comparisons of one cell."""

    cell: int
    start: int
    stop: int
    stamps: Mapping[str, str]


@dataclass
class Part:
    name: str
    generation: int  # above that of the parts that it was rewritten from
    entries: list[Entry]
    sizes: Mapping[str, int]
    skip: dict[tuple[int, str], Replications] = field(default_factory=dict)  # held elsewhere
    foreign: bool = False  # whether it holds anything that the manifest does not know

    def read(self, folder: Path, table: str, columns: Sequence[str] | None = None) -> pa.Table:
        """Read one table, without the rows that are held elsewhere."""
        schema, path = SCHEMAS[table], folder / table / self.name
        wanted = list(columns or schema.names)
        needed = list(dict.fromkeys(wanted + ["cell", "replication", "model"] * bool(self.skip)))
        try:
            texts = [name for name in needed if schema.field(name).type == TEXT]
            with pq.ParquetFile(
                path, read_dictionary=texts, page_checksum_verification=True
            ) as file:
                rows = file.read(needed).replace_schema_metadata()
        except FileNotFoundError:
            raise InputError(
                f"{path} has gone since the folder was opened. Load it again."
            ) from None
        except (OSError, pa.ArrowException) as error:
            _refuse_unreadable(path, error)
            raise InputError(
                f"{path} is damaged ({error}). Delete it and run the design again."
            ) from None
        for name in set(needed) - set(rows.column_names):  # added after the part's release
            rows = rows.append_column(name, pa.nulls(len(rows), schema.field(name).type))
        if self.skip:
            rows = rows.filter(~self._skipped(rows))
        return rows.select(wanted)

    def _skipped(self, rows: pa.Table) -> np.ndarray:
        cell, replication = rows["cell"].to_numpy(), rows["replication"].to_numpy()
        model = rows["model"].combine_chunks()
        codes, names = model.indices.to_numpy(), model.dictionary.to_pylist()
        order, skipped = np.argsort(cell, kind="stable"), np.zeros(len(rows), bool)
        ordered = cell[order]
        for (key, name), held in self.skip.items():
            if name in names:
                own = order[slice(*np.searchsorted(ordered, [key, key + 1]))]
                own = own[codes[own] == names.index(name)]
                skipped[own] = as_mask(held, replication[own].max(initial=0))[replication[own]]
        return skipped


def _refuse_unreadable(path: Path, error: Exception) -> None:
    """Raise if the system failed to read a file, which says nothing against the file."""
    if not isinstance(error, OSError) or error.errno in (None, errno.ENOENT, errno.ENOTDIR):
        return
    denied = isinstance(error, PermissionError)
    raise InputError(
        f"cannot read {error.filename or path}: {os.strerror(error.errno or 0)}. "
        + ("Ask its owner for access." if denied else "Nothing was deleted. Try again.")
    ) from None


def files_in(folder: Path, kind: re.Pattern[str] = PART) -> list[Path]:
    """List one table's parts. A failure to list them never looks like an empty folder."""
    try:
        return [path for path in folder.iterdir() if kind.fullmatch(path.name)]
    except OSError as error:
        _refuse_unreadable(folder, error)
        return []


def read_part(path: Path) -> Part | None:
    """Read a committed part's footer; return None if the part is damaged or gone."""
    try:
        footer = json.loads(pq.read_metadata(path).metadata[FOOTER])
        for table, size in footer["sizes"].items():
            if (path.parent.parent / table / path.name).stat().st_size != size:
                return None
        sizes = footer["sizes"] | {"fits": path.stat().st_size}
    except (OSError, pa.ArrowException, ValueError, KeyError, TypeError) as error:
        if path in files_in(path.parent):  # else another process has tidied it away
            _refuse_unreadable(path, error)
        return None
    return Part(path.name, footer["generation"], [Entry(*e) for e in footer["entries"]], sizes)


def write_outcomes(folder: Path, outcomes: Sequence[Outcome]) -> str:
    spans = (span for outcome in outcomes for span in outcome.spans)
    entries = [Entry(s.cell, s.replications.start, s.replications.stop, s.stamps) for s in spans]
    return write_part(folder, tables_of(outcomes), entries, 0)


def write_part(
    folder: Path, tables: Mapping[str, pa.Table], entries: Iterable[Entry], generation: int
) -> str:
    """Write a part and return its name, or leave nothing of it behind."""
    name = f"part-{uuid.uuid4().hex[:20]}.parquet"
    footer = {"generation": generation, "entries": _coalesced(entries)}
    sizes: dict[str, int] = {}
    try:
        for table, schema in SCHEMAS.items():  # `fits` is the last
            coded = [f.name for f in schema if f.type == TEXT or f.name in REPEATING]
            with atomic(folder / table / name) as file:
                with pq.ParquetWriter(
                    file,
                    schema,
                    compression=dict.fromkeys(schema.names, "none")
                    | dict.fromkeys(coded, "snappy"),
                    use_dictionary=coded,
                    write_statistics=["cell"],
                    write_batch_size=16384,
                    write_page_checksum=True,
                    store_schema=False,
                ) as writer:
                    writer.write_table(tables[table])
                    if table == "fits":
                        writer.add_key_value_metadata(
                            {FOOTER: json.dumps(footer | {"sizes": sizes})}
                        )
                sizes[table] = file.tell()
    except BaseException:
        delete_part(folder, name)
        raise
    return name


def delete_part(folder: Path, name: str) -> None:
    for table in reversed(SCHEMAS):  # first the file that commits it
        with suppress(FileNotFoundError, NotADirectoryError):
            (folder / table / name).unlink()


def _coalesced(entries: Iterable[Entry]) -> list[Entry]:
    out: list[Entry] = []
    for entry in sorted(entries, key=lambda e: (e.cell, tuple(e.stamps), e.start)):
        if out and (out[-1].cell, out[-1].stop, out[-1].stamps) == (
            entry.cell,
            entry.start,
            entry.stamps,
        ):
            out[-1] = out[-1]._replace(stop=entry.stop)
        else:
            out.append(entry)
    return out
