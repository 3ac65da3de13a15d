"""Commands that answer questions about a study."""

from pathlib import Path
from typing import Annotated, Any

import typer

import simstudy
from simstudy.cli.options import Alpha, Design, Folder, Include, Replications, Workers, names, pairs


def summary(
    folder: Folder,
    table: Annotated[
        str | None,
        typer.Option(
            help="convergence, rejection, performance, statistics, indices, selection, "
            "differences, eta_squared, messages or overview. [default: every cell's rates]"
        ),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(
            help="text, csv, markdown, latex, word or excel. [default: by --out, or text]"
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write the table to this file.")] = None,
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
    wide: Annotated[
        list[str] | None, typer.Option(help="Factors, or model, to put in columns.")
    ] = None,
    percent: Annotated[bool, typer.Option("--percent", help="Show shares as percentages.")] = False,
    decimals: Annotated[
        int | None, typer.Option(help="[default: by each Monte Carlo error]")
    ] = None,
    errors: Annotated[
        str | None, typer.Option(help="Monte Carlo errors: brackets (default), note or none.")
    ] = None,
    measure: Annotated[list[str] | None, typer.Option(help="Show these measures.")] = None,
    width: Annotated[
        int | None, typer.Option(min=1, help="The characters in a line of text, or a LaTeX panel.")
    ] = None,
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
        names(by),
        names(include),
        width,
        wide=names(wide),
        percent=percent or None,
        decimals=decimals,
        errors=errors,
        to=out,
        measures=names(measure),
        rounded=rounded,
        where=pairs("--where", where) or None,
        common=common,
        bradley=bradley,
        cutoffs={name: given[-1] for name, given in pairs("--cutoff", cutoff).items()} or None,
        reference=reference,
        of=of,
    )
    print(text, end="")


def report(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(help="[default: DIR/report.html]")] = None,
    alpha: Alpha = 0.05,
    include: Include = None,
) -> None:
    """Write the design, its results and figures as one self-contained HTML file."""
    print(simstudy.load(folder).report(out, alpha, names(include)))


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
    given: dict[str, Any] = locals() | {"where": pairs("--where", where)}
    del given["plot"]
    plan = simstudy.power(**given)
    print(plan)
    if plot is not None:
        plan.plot().save(plot)
    raise typer.Exit(0 if plan.reached else 1)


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
