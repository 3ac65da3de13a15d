"""Run a design, here or as a job array, and merge result folders."""

import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from simstudy.api import precision
from simstudy.api.notebook import meter_for
from simstudy.api.progress import check_shards
from simstudy.api.results import Results
from simstudy.core import InputError, rare_collections
from simstudy.design.reader import Design
from simstudy.design.resolve import resolve
from simstudy.runner import slurm
from simstudy.runner.cluster import Dask
from simstudy.runner.compiling import compiling_ahead
from simstudy.runner.execution import Execution, execute
from simstudy.runner.pool import MAX_WORKERS, default_workers
from simstudy.runner.shards import array_indices, parse_shard, unfinished_shards
from simstudy.store import folder as store
from simstudy.store.files import write_beside, writing
from simstudy.store.snapshot import Snapshot
from simstudy.store.tenure import Displaced

Folder = str | os.PathLike[str]


def default_folder(design: Design) -> Path:
    """Return results/<the file's name>; for a dict, a new folder under results/."""
    if not isinstance(design, Mapping):
        return Path("results", Path(design).stem)
    with writing(Path("results")):
        Path("results").mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="study-", dir="results"))


def check_workers(workers: int | None) -> None:
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= MAX_WORKERS):
        raise InputError(
            f"workers = {workers!r} is not valid. Use a whole number from 1 to {MAX_WORKERS}."
        )


def run(
    design: Design,
    out: Folder | None = None,
    workers: int | None = None,
    replications: int | None = None,
    *,
    shard: str | tuple[int, int] | None = None,
    scheduler: str | None = None,
    client: Any = None,
    overwrite: bool = False,
    mcse: float | None = None,
    progress: bool = True,
) -> Results:
    """Run what `out` still lacks of a design, which is a TOML file or a dict of the same shape.

    `workers` defaults to the CPUs that this process was given. `shard="I/N"` does one of N shares.
    `scheduler` (an address) or `client` runs the work on a Dask cluster. None of these changes a
    result. `overwrite` deletes the stored results first. `mcse` adds replications to each cell
    until its rates have at most that Monte Carlo standard error.
    """
    on_dask = scheduler is not None or client is not None
    check_workers(workers)
    if on_dask and (workers is not None or (scheduler is not None and client is not None)):
        raise InputError(
            "give only one of workers, scheduler and client. A Dask cluster has its own workers."
        )
    if shard is not None and overwrite:
        raise InputError(
            "a shard cannot overwrite, since it would delete the other shards' work. Delete the "
            "folder first."
        )
    if mcse is not None:
        precision.check_mcse(mcse)
        if shard is not None:
            raise InputError(
                "a shard cannot use --mcse, which needs all of a cell's results. Run the shards "
                "without it, and then once with it and without --shard."
            )
    share = None if shard is None else parse_shard(shard)

    with ExitStack() as stack, rare_collections():
        study = resolve(design, replications)
        cluster = stack.enter_context(closing(Dask(client, scheduler))) if on_dask else None
        folder = (default_folder(design) if out is None else Path(out)).absolute()
        store.check_writable(folder)
        meter = stack.enter_context(meter_for(progress))
        cores = workers or default_workers()
        stack.enter_context(compiling_ahead(study, cores, meter.compiling))
        stored, asked = store.stored_study(folder), study.cells[0].replications
        if not (overwrite or share) and (added := precision.added_counts(stored)):
            study = store.planned(folder, study).with_counts(added)
        snapshot = store.open_for(folder, study, overwrite, share and share[1])
        how = Execution(workers, share, cluster)
        try:
            snapshot = execute(snapshot, how, meter)
            if mcse is not None:
                snapshot = precision.run_until_precise(snapshot, asked, mcse, how, meter)
        except InputError as error:
            own = stored is None and not share and not isinstance(error, Displaced)
            if own and not Snapshot(folder, study).parts:
                store.clear(folder)  # so that the corrected design is not taken for another study
            raise

    if not share and snapshot.study.labels:
        from simstudy.summary.printing.labels import idle_labels, stored_names  # needs pandas

        for fault in idle_labels(snapshot.study, stored_names(snapshot)):
            warnings.warn(f"{study.name}: {fault}", stacklevel=2)
    return Results(snapshot, snapshot.study)


def submit(
    design: str | os.PathLike[str],
    shards: int,
    out: Folder | None = None,
    replications: int | None = None,
    *,
    time: str | None = None,
    memory: str | None = None,
    cpus: int = 1,
    at_once: int | None = None,
    options: Sequence[str] = (),
    dry_run: bool = False,
) -> str:
    """Submit the unfinished shards of a design as a Slurm job array, and say what was done.

    With `dry_run`, return the script and write nothing.
    """
    check_shards(shards)
    if isinstance(design, Mapping):
        raise InputError("a job array needs the design as a file. Save it as TOML.")
    if cpus < 1 or (at_once is not None and at_once < 1):
        raise InputError("--cpus and --at-once must be 1 or more.")
    folder = default_folder(design) if out is None else Path(out)
    study = store.planned(folder, resolve(design, replications), sharded=True)
    if not (unfinished := unfinished_shards(Snapshot(folder, study), shards)):
        return f"The study in {folder} is complete. Nothing was submitted."
    indices = array_indices(unfinished) + (f"%{at_once}" if at_once else "")
    resources = slurm.Resources(time, memory, cpus, options)
    script = slurm.job_script(Path(design), folder, shards, indices, replications, resources)
    if dry_run:
        return script
    store.open_for(folder, study, shards=shards)
    with writing(folder):
        (folder / slurm.LOGS).mkdir(exist_ok=True)
    job = slurm.sbatch(write_beside(folder / slurm.SCRIPT, os.fsencode(script)))
    logs = folder / slurm.LOGS
    return f"Submitted job {job} with {len(unfinished)} of {shards} shards. Logs: {logs}"


def merge(*folders: Folder, out: Folder | None = None) -> Results:
    """Copy the results of all folders into `out`, by default the first, and leave each row once."""
    if not folders:
        raise InputError("name at least one results folder to merge.")
    target = Path(folders[0] if out is None else out).absolute()
    for path in store.merge(target, [Path(folder) for folder in folders]):
        warnings.warn(f"The part {path} is damaged, and was left out.", stacklevel=2)
    return Results(Snapshot(target))
