"""Turn what a folder lacks into blocks of work."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from simstudy.design.study import Cell
from simstudy.runner.block import COMPARED, Block
from simstudy.runner.shards import as_set, ownership
from simstudy.store.replications import Replications, runs
from simstudy.store.rows import STATUSES
from simstudy.store.snapshot import Snapshot


def missing_blocks(snapshot: Snapshot, shard: tuple[int, int] | None) -> list[Block]:
    """Return the work that is left, in stretches of replications that lack the same things."""
    study, blocks = snapshot.study, []
    owned = ownership(study, shard[1])[shard[0]] if shard else None
    for cell in study.cells:
        missing = snapshot.missing(cell) if owned is None or cell.key in owned else {}
        if missing:
            mine = as_set(owned[cell.key]) if owned else -1
            for names, replications in _alike(missing, mine):
                blocks += [Block(study.seed, cell, run, names) for run in runs(replications)]
    return blocks


def _alike(
    missing: Mapping[str, Replications], mine: Replications
) -> Iterator[tuple[tuple[str, ...], Replications]]:
    groups: dict[tuple[str, ...], Replications] = {(): mine}
    for name, lacking in missing.items():
        groups = {
            key: part
            for names, group in groups.items()
            for key, part in (((*names, name), group & lacking), (names, group & ~lacking))
            if part
        }
    return ((names, group) for names, group in groups.items() if names)


class StoredFits:
    """Gives a block the stored fits that its comparisons need, so that no model is fitted twice."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._part = lru_cache(maxsize=4)(self._read)

    def _read(self, number: int) -> pa.Table:
        columns = ["cell", "replication", "model", "status", *COMPARED]
        return self.snapshot.parts[number].read(self.snapshot.folder, "fits", columns)

    def attach(self, block: Block) -> Block:
        pairs = (pair for name, pair in block.cell.comparisons.items() if name in block.names)
        models = {model for pair in pairs for model in pair} - set(block.names)
        if not models or block.stored:
            return block
        rows = self._rows(block.cell, block.replications)
        stored = {}
        for model in models:
            own = rows.filter(pc.field("model") == model).sort_by("replication")
            status = pc.index_in(own["status"].cast(pa.string()), pa.array(STATUSES))
            stored[model] = {name: own[name].to_numpy().astype(float) for name in COMPARED}
            stored[model]["status"] = status.to_numpy().astype(np.int64)
        return replace(block, stored=stored)

    def _rows(self, cell: Cell, wanted: range) -> pa.Table:
        replication = pc.field("replication")
        inside = (
            (pc.field("cell") == cell.key)
            & (replication >= wanted.start)
            & (replication < wanted.stop)
        )
        return pa.concat_tables(
            self._part(number).filter(inside) for number in self.snapshot.holding(cell.key, wanted)
        )
