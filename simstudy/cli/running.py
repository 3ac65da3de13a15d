"""Commands that start a study, and bring it to its end."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import simstudy
from simstudy.cli.options import Design, Folder, Out, Replications, Workers


def example(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="[default: list them]")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write it there, with the files it needs.")
    ] = None,
) -> None:
    """List the shipped designs, or print one."""
    from simstudy.api.examples import example_files

    if name is None and out is not None:
        raise simstudy.InputError("--out needs a design's name. 'simstudy example' lists them.")
    if name is None:
        found = simstudy.examples()
        for known, opening in found.items():
            print(f"{known:<{max(map(len, found))}}  {opening}")
    elif out is not None:
        print(simstudy.example(name, out))
    else:
        (_, text), *others = example_files(name).items()
        print(text, end="")
        if others:
            print(
                f"This design needs {', '.join(dict(others))} beside it. To write them all, run: "
                f"simstudy example {name} --out .",
                file=sys.stderr,
            )


def run(
    design: Design,
    out: Out = None,
    workers: Workers = None,
    replications: Replications = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Do one of N shares.")] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on a Dask cluster.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Delete the stored results first.")
    ] = False,
    mcse: Annotated[
        float | None,
        typer.Option(help="Add replications until each rate has this Monte Carlo SE, as 0.005."),
    ] = None,
) -> None:
    """Run a design, or what is still missing of it, and print its rates."""
    try:
        results = simstudy.run(**locals())
    except (KeyboardInterrupt, SystemExit) as stop:
        print("Stopped. Finished work is saved: run the same command to resume.", file=sys.stderr)
        code = stop.code if isinstance(stop, SystemExit) else None
        raise typer.Exit(code if isinstance(code, int) else 130) from None
    if shard is None:
        print(results.summary("overview"), end="")
    print(f"{results.progress.headline()} Results: {results.folder}", file=sys.stderr)


def check(design: Design, replications: Replications = None) -> None:
    """Validate a design. Show its cells, syntax, identification, time and disk space."""
    print(simstudy.check(design, replications), end="")


def status(
    folder: Folder,
    shards: Annotated[
        int | None, typer.Option(help="N, if not that of the latest sharded run.")
    ] = None,
) -> None:
    """Show what is done and what is missing. Exit with 0 only if the study is complete."""
    progress = simstudy.status(folder, shards)
    print(progress)
    raise typer.Exit(0 if progress.complete else 1)


def submit(
    design: Design,
    shards: Annotated[int, typer.Option(help="The number of tasks in the array.")],
    out: Out = None,
    replications: Replications = None,
    time: Annotated[str | None, typer.Option(help="Each task's time limit, as 2:00:00.")] = None,
    memory: Annotated[
        str | None, typer.Option("--memory", "--mem", help="Each task's memory, as 2G.")
    ] = None,
    cpus: Annotated[int, typer.Option(help="Each task's CPUs, and so its workers.")] = 1,
    at_once: Annotated[int | None, typer.Option(help="The most tasks to run at once.")] = None,
    options: Annotated[
        list[str] | None,
        typer.Option(
            "--option", help="For sbatch, as --option=--partition=short. May be repeated."
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the script.")] = False,
) -> None:
    """Submit the unfinished shards of a design as a Slurm job array."""
    options = options or []
    print(simstudy.submit(**locals()).rstrip())


def merge(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Folders of one study.")],
    out: Annotated[
        Path | None, typer.Option(help="Where to join them. [default: the first]")
    ] = None,
) -> None:
    """Join result folders and leave each row once. With one folder, only tidy it."""
    results = simstudy.merge(*folders, out=out)
    print(f"{results.progress.headline()} Results: {results.folder}")
