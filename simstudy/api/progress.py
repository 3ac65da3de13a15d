"""How far a study has come, from the footers of its parts alone."""

import os
from pathlib import Path

from simstudy.core import InputError
from simstudy.runner.shards import MAX_SHARDS, array_indices, unfinished_shards
from simstudy.store.snapshot import Snapshot

LISTED = 10  # unfinished cells


class Progress:
    """Counts of replications. One is done when all its models and comparisons are stored."""

    def __init__(self, snapshot: Snapshot, shards: int | None = None) -> None:
        cells = snapshot.study.cells
        self._snapshot, self.shards = snapshot, shards or snapshot.study.shards
        self._lacking = [(c, n) for c in cells if (n := snapshot.unfinished(c).bit_count())]
        self.total = sum(cell.replications for cell in cells)
        self.done = self.total - sum(n for _, n in self._lacking)
        self.complete = not self._lacking
        self.damaged = snapshot.damaged

    @property
    def missing_shards(self) -> list[int]:
        """The values of I to run again with --shard I/N, from 0 to N - 1."""
        return (
            unfinished_shards(self._snapshot, self.shards) if self.shards and self._lacking else []
        )

    def headline(self) -> str:
        text = (
            f"The study is {'complete' if self.complete else 'incomplete'}: {self.done:,} of "
            f"{self.total:,} replications are done, in {len(self._snapshot.study.cells):,} cell(s)."
        )
        return text + "".join(f" The part {name} is damaged." for name in self.damaged[:LISTED])

    def __str__(self) -> str:
        lines = [self.headline()]
        lines += [f"  {n:,} missing in {cell}" for cell, n in self._lacking[:LISTED]]
        if len(self._lacking) > LISTED:
            lines.append(f"  ... and {len(self._lacking) - LISTED:,} more unfinished cells")
        if shards := self.missing_shards:
            lines.append(
                f"{len(shards):,} of {self.shards:,} shards are unfinished. Repeat `simstudy "
                "submit`, or "
                f"run --shard I/{self.shards} for these I:\n  --array={array_indices(shards)}"
            )
        elif not self.complete:
            lines.append("Run the design again to do what is missing.")
        return "\n".join(lines)


def check_shards(shards: int) -> None:
    if not 1 <= shards <= MAX_SHARDS:
        raise InputError(f"--shards {shards} is not valid. Use a number from 1 to {MAX_SHARDS:,}.")


def status(folder: str | os.PathLike[str], shards: int | None = None) -> Progress:
    """Return what is done in a folder. `shards` is N, if not that of the latest sharded run."""
    if shards is not None:
        check_shards(shards)
    return Progress(Snapshot(Path(folder)), shards)
