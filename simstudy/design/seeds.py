"""What seeds a replication."""

from collections.abc import Iterable

from simstudy.core import Streams
from simstudy.design.study import Cell, digest


def streams(seed: int, cell: Cell, replications: Iterable[int]) -> Streams:
    """Return each replication's generator. No other cell, model or option affects it."""
    drawn_by = {key: value for key, value in cell.spec.settings.items() if key != "timeout"}
    source = digest(seed, cell.spec.engine, drawn_by)
    return Streams.seeded(f"{source} {replication}" for replication in replications)
