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
Alpha = Annotated[float, typer.Option(help="The level of the tests.")]
Workers = Annotated[int | None, typer.Option(help="[default: the CPUs allocated]")]
Include = Annotated[
    list[str] | None, typer.Option(help="Statuses to use. [default: all converged]")
]


def _pairs(option: str, values: list[str] | None) -> dict[str, list[str]]:
    """Gather NAME=VALUE options by name."""
    pairs: dict[str, list[str]] = {}
    for text in values or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise simstudy.InputError(f"{option} {text} is not valid. Write it as NAME=VALUE.")
        pairs.setdefault(name, []).append(value)
    return pairs


def _names(values: list[str] | None) -> list[str] | None:
    return [name.strip() for value in values for name in value.split(",")] if values else None


@app.command()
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
        results = simstudy.run(
            design,
            out,
            workers,
            replications,
            shard=shard,
            scheduler=scheduler,
            overwrite=overwrite,
            mcse=mcse,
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
    table: Annotated[
        str | None,
        typer.Option(
            help="convergence, rejection, performance, statistics, indices, selection, "
            "differences, eta_squared or messages. [default: an overview of the rates]"
        ),
    ] = None,
    format: Annotated[str, typer.Option(help="text, csv, markdown or latex.")] = "text",
    alpha: Alpha = 0.05,
    by: Annotated[list[str] | None, typer.Option(help="Pool over all factors but these.")] = None,
    include: Include = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LEVEL", help="Keep a level, model, parameter, test or index."),
    ] = None,
    common: Annotated[
        bool | None,
        typer.Option(
            "--common/--no-common", help="Use only replications in which every model converged."
        ),
    ] = None,
    wide: Annotated[str | None, typer.Option(help="A factor, or model, to put in columns.")] = None,
    measure: Annotated[list[str] | None, typer.Option(help="Show these measures.")] = None,
    rounded: Annotated[bool, typer.Option("--rounded", help="Round CSV as well.")] = False,
    bradley: Annotated[
        str | None, typer.Option(help="For rejection: liberal or stringent bounds.")
    ] = None,
    cutoff: Annotated[
        list[str] | None, typer.Option(metavar="INDEX=LIMIT", help="For indices, as rmsea=0.05.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(help="For differences: the model to compare with.")
    ] = None,
    of: Annotated[str | None, typer.Option(help="For differences: estimates or tests.")] = None,
) -> None:
    """Print the rates of a results folder, or one of its summaries as a table."""
    text = simstudy.load(folder).summary(
        table,
        format,
        alpha,
        _names(by),
        _names(include),
        wide=wide,
        measures=_names(measure),
        rounded=rounded,
        where=_pairs("--where", where) or None,
        common=common,
        bradley=bradley,
        cutoffs={name: given[-1] for name, given in _pairs("--cutoff", cutoff).items()} or None,
        reference=reference,
        of=of,
    )
    print(text, end="")


@app.command()
def report(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(help="[default: DIR/report.html]")] = None,
    alpha: Alpha = 0.05,
    include: Include = None,
) -> None:
    """Write the design, its results and figures as one self-contained HTML file."""
    print(simstudy.load(folder).report(out, alpha, _names(include)))


@app.command()
def power(
    design: Design,
    vary: Annotated[str, typer.Option(help="The grid key to search over.")],
    parameter: Annotated[str | None, typer.Option(help="The parameter of interest.")] = None,
    test: Annotated[str | None, typer.Option(help="Or the test of interest.")] = None,
    model: Annotated[
        str | None, typer.Option(help="The model or comparison, if there are several.")
    ] = None,
    measure: Annotated[str, typer.Option(help="power, coverage or width.")] = "power",
    target: Annotated[float | None, typer.Option(help="[default for power: 0.8]")] = None,
    between: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="[default: the range of the key's levels]"),
    ] = None,
    step: Annotated[
        float | None, typer.Option(help="Between values. [default: 1 for whole numbers]")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LEVEL", help="Fix the population, or another factor."),
    ] = None,
    alpha: Alpha = 0.05,
    replications: Replications = None,
    workers: Workers = None,
    out: Annotated[Path | None, typer.Option(help="Keep the fits in this folder.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Save the curve, as curve.png.")] = None,
) -> None:
    """Find the smallest value of a grid key that reaches a target. Exit with 1 if none does."""
    plan = simstudy.power(
        design,
        vary,
        parameter=parameter,
        test=test,
        model=model,
        measure=measure,
        target=target,
        between=between,
        step=step,
        where=_pairs("--where", where),
        alpha=alpha,
        replications=replications,
        workers=workers,
        out=out,
    )
    print(plan)
    if plot is not None:
        plan.plot().save(plot)
    raise typer.Exit(0 if plan.reached else 1)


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
