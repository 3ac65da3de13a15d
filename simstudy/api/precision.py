"""Add replications to the cells whose rates are not yet precise enough."""

import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

from simstudy.core import InputError
from simstudy.design.reader import MAX_REPLICATIONS
from simstudy.design.study import Study
from simstudy.runner.execution import Execution, execute
from simstudy.runner.progress import Meter
from simstudy.store.manifest import write_manifest
from simstudy.store.snapshot import Snapshot

if TYPE_CHECKING:
    import pandas as pd

GROWTH = 4  # the most that one round multiplies a cell's replications by
SPARE = 1.03  # so that a rate that moves a little needs no further round
LEAST_MCSE = 0.5 / math.sqrt(MAX_REPLICATIONS)


class PrecisionWarning(UserWarning):
    """Some rates did not reach the Monte Carlo error that was asked for."""


def check_mcse(mcse: float) -> None:
    if not (isinstance(mcse, int | float) and LEAST_MCSE <= mcse < 0.5):
        raise InputError(
            f"mcse = {mcse!r} is not valid. Give the Monte Carlo SE of a rate as a proportion from "
            f"{LEAST_MCSE:.1g} to below 0.5, such as 0.005 for half a percentage point."
        )


def added_counts(stored: Study | None) -> dict[int, int]:
    """Return the replications of the cells that have been given more than their design asks."""
    if stored is None:
        return {}
    written = max(source["design"]["replications"] for source in stored.sources)
    return {cell.key: cell.replications for cell in stored.cells if cell.replications > written}


def _largest_variances(snapshot: Snapshot, counts: Mapping[int, int]) -> "pd.Series":
    """Return the largest squared error among each cell's rates, in its first replications.

    Each rate is first moved towards a half, as by two more of each outcome, so that no cell stops
    because a short run saw no event.
    """
    import pandas as pd

    from simstudy.summary import estimates, rates
    from simstudy.summary.selection import Selection

    selection = Selection(snapshot, upto=counts)
    fits, tests = rates.statuses_by_cell(selection), rates.rejections_by_cell(selection, 0.05)
    parameters = estimates.performance_by_cell(selection)
    untested = parameters[~parameters["model"].isin(tests["model"])]
    tallies = [(tests["cell"], tests["rejections"], tests["n"])]
    for statuses in rates.SHARES.values():
        events = fits[[f"n_{status.name}" for status in statuses]].sum(axis=1)
        tallies.append((fits["cell"], events, fits["replications"]))
    for rows, name in ((parameters, "coverage"), (untested, "power")):
        tallies.append((rows["cell"], rows[name] * rows[f"{name}_n"], rows[f"{name}_n"]))
    variances = []
    for cell, events, n in tallies:
        p = (events + 2) / (n + 4)
        variances.append((p * (1 - p) / n.where(n > 0)).astype(float).set_axis(cell))
    return pd.concat(variances).groupby(level=0).max()


def run_until_precise(
    snapshot: Snapshot, start: int, mcse: float, how: Execution, meter: Meter
) -> Snapshot:
    """Grow each cell from `start` replications, in rounds.

    A round looks only at the replications that the rounds before it asked for, whatever else is
    stored, so an interrupted run ends with the counts of an unbroken one.
    """
    most = max(start, min(math.ceil(round(1 / mcse**2, 6)), MAX_REPLICATIONS))
    counts, short = {cell.key: start for cell in snapshot.study.cells}, []
    while counts:
        excess = _largest_variances(snapshot, counts) / mcse**2
        wanting = excess[excess > 1]
        short += [key for key in wanting.index if counts[key] >= most]
        counts = {
            key: min(math.ceil(counts[key] * min(ratio * SPARE, GROWTH)), most)
            for key, ratio in wanting.items()
            if counts[key] < most
        }
        if counts:
            meter.say(f"{len(counts):,} cell(s) need more replications for mcse = {mcse:g}.")
            study = snapshot.study.with_counts(counts)
            write_manifest(snapshot.folder, study, [])
            snapshot = execute(Snapshot(snapshot.folder, study), how, meter)
    if short:
        warnings.warn(
            f"{len(short):,} cell(s) stopped at {most:,} replications with a Monte Carlo SE above "
            f"{mcse:g}, because few of their fits are usable. One is "
            f"{snapshot.study.by_key[short[0]]}.",
            PrecisionWarning,
            stacklevel=3,
        )
    return snapshot
