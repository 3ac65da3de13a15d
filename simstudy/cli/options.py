"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

import simstudy

Design = Annotated[Path, typer.Argument(metavar="DESIGN", help="A design file in TOML.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A results folder.")]
Out = Annotated[Path | None, typer.Option(help="The results folder. [default: results/<design>]")]
Replications = Annotated[int | None, typer.Option(help="In place of the design's number.")]
Alpha = Annotated[float, typer.Option(help="The level of the tests.")]
Workers = Annotated[int | None, typer.Option(help="[default: the CPUs allocated]")]
Include = Annotated[
    list[str] | None, typer.Option(help="Statuses to use. [default: all converged]")
]


def pairs(option: str, values: list[str] | None) -> dict[str, list[str]]:
    """Gather NAME=VALUE options by name."""
    found: dict[str, list[str]] = {}
    for text in values or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise simstudy.InputError(f"{option} {text} is not valid. Write it as NAME=VALUE.")
        found.setdefault(name, []).append(value)
    return found


def names(values: list[str] | None) -> list[str] | None:
    return [name.strip() for value in values for name in value.split(",")] if values else None
