"""The command line: parse, call the public function, print."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

import simstudy

app = typer.Typer(
    help="Monte Carlo studies of multilevel models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Design = Annotated[Path, typer.Argument(metavar="DESIGN", help="A design file in TOML.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A results folder.")]
Out = Annotated[Path | None, typer.Option(help="The results folder. [default: results/<design>]")]
Replications = Annotated[int | None, typer.Option(help="In place of the design's number.")]


def _names(values: list[str] | None) -> list[str] | None:
    return [name.strip() for value in values for name in value.split(",")] if values else None


@app.command()
def run(
    design: Design,
    out: Out = None,
    workers: Annotated[int | None, typer.Option(help="[default: the CPUs allocated]")] = None,
    replications: Replications = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Do one of N shares.")] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on a Dask cluster.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Delete the stored results first.")
    ] = False,
) -> None:
    """Run a design, or what is still missing of it, and print its rates."""
    try:
        results = simstudy.run(
            design,
            out,
            workers,
            replications,
            shard=shard,
            scheduler=scheduler,
            overwrite=overwrite,
        )
    except (KeyboardInterrupt, SystemExit) as stop:
        print("Stopped. Finished work is saved: run the same command to resume.", file=sys.stderr)
        raise typer.Exit(
            stop.code if isinstance(stop, SystemExit) and isinstance(stop.code, int) else 130
        ) from None
    if shard is None:
        print(results.summary(), end="")
    print(f"{results.progress.headline()} Results: {results.folder}", file=sys.stderr)


@app.command()
def check(design: Design, replications: Replications = None) -> None:
    """Validate a design. Show its cells, syntax, identification, time and disk space."""
    print(simstudy.check(design, replications), end="")


@app.command()
def summary(
    folder: Folder,
    table: Annotated[str | None, typer.Option(help="convergence, rejection or messages.")] = None,
    format: Annotated[str, typer.Option(help="text or csv.")] = "text",
    alpha: Annotated[float, typer.Option(help="The level of the tests.")] = 0.05,
    by: Annotated[list[str] | None, typer.Option(help="Pool over all factors but these.")] = None,
    include: Annotated[
        list[str] | None, typer.Option(help="Statuses to use. [default: all converged]")
    ] = None,
) -> None:
    """Print the convergence and rejection rates of a results folder."""
    print(simstudy.load(folder).summary(table, format, alpha, _names(by), _names(include)), end="")


@app.command()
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


@app.command()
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
    option: Annotated[
        list[str] | None,
        typer.Option(help="For sbatch, as --option=--partition=short. May be repeated."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the script.")] = False,
) -> None:
    """Submit the unfinished shards of a design as a Slurm job array."""
    done = simstudy.submit(
        design,
        shards,
        out,
        replications,
        time=time,
        memory=memory,
        cpus=cpus,
        at_once=at_once,
        options=option or (),
        dry_run=dry_run,
    )
    print(done.rstrip())


@app.command()
def merge(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Folders of one study.")],
    out: Annotated[
        Path | None, typer.Option(help="Where to join them. [default: the first]")
    ] = None,
) -> None:
    """Join result folders and leave each row once. With one folder, only tidy it."""
    results = simstudy.merge(*folders, out=out)
    print(f"{results.progress.headline()} Results: {results.folder}")


@app.command()
def export(
    folder: Folder,
    replication: Annotated[int, typer.Option(help="Its number, from 1.")],
    levels: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FACTOR=LEVEL]...", help="The cell, as population=main clusters=50."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="[default: every model]")] = None,
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path(),
) -> None:
    """Write one replication's data as CSV, and its models as R scripts."""
    cell = {name: level for name, _, level in (text.partition("=") for text in levels or ())}
    print(*simstudy.load(folder).export(out, replication, cell, model), sep="\n")


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
    try:
        app()
    except ValueError as error:
        if not isinstance(error, simstudy.InputError):
            raise
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
