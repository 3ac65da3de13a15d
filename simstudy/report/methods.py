"""What a study simulated: its populations and models, and a methods paragraph for a paper.

The paragraph follows Morris, White and Crowther (2019): aims, data, estimands, methods, measures.
"""

import base64
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import pandas as pd

from simstudy import engines
from simstudy.core import InputError, Settings
from simstudy.design.study import Cell, Spec, Study
from simstudy.report.blocks import Block, Picture, Section, counted
from simstudy.report.diagrams import assumed_variances, diagram
from simstudy.report.wording import specs_by_name
from simstudy.store.manifest import read_versions
from simstudy.summary.frames import level_text
from simstudy.summary.printing.paper import count_range
from simstudy.summary.printing.style import Style
from simstudy.summary.selection import Selection

MOST_NAMED = 12
LONGEST_SYNTAX = 100  # characters, on one line


class Described(NamedTuple):
    """A population or a model, as it is in one cell."""

    role: str  # "population" or "model"
    name: str
    cell: Cell
    engine: str
    syntax: str
    parameters: Sequence[str] = ()  # those that a model estimates
    scales: Mapping[str, float] = {}  # the values that it fixes to give its factors a scale


def _drawn(own: Described, title: str) -> Iterator[Block]:
    if engines.get(own.engine).CAPABILITIES.has_paths:
        with suppress(InputError):  # it is too large to read
            fixed = assumed_variances(own.syntax) if own.role == "population" else own.scales
            png = diagram(own.syntax, dict.fromkeys(own.parameters), fixed).rendered("png")
            width = int.from_bytes(png[16:20])  # where a PNG's header has it
            yield Block("figure", Picture(base64.b64encode(png).decode(), width, f"{title}."))


def simulated_section(described: Iterable[Described], study: Study) -> Section:
    blocks, style = [], Style(labels=study.labels)
    try:
        for own in described:
            title = f"{own.role.capitalize()} {style.level(own.role, own.name)}"
            cell = ", ".join(style.condition(*level) for level in own.cell.levels.items())
            blocks += [Block("heading", title), *_drawn(own, title)]
            blocks.append(Block("code", own.syntax.strip(), f"In full, as it is for {cell}"))
    except InputError as error:
        blocks.append(Block("text", f"The values are not shown, since {error}"))
    key = (
        "Each is shown as it is in its first cell; the grid changes it in the others. In a diagram "
        "a variance stands in brackets, a covariance is dashed, and a random path is bold."
    )
    return Section("What was simulated", [Block("text", key), *blocks] if blocks else [])


def _listing(items: Iterable[str]) -> str:
    names = list(dict.fromkeys(items))
    if len(names) > MOST_NAMED:
        names[MOST_NAMED - 1 :] = [f"{len(names) - MOST_NAMED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _written(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key} = {_written(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list):
        more = ["..."] * (len(value) > MOST_NAMED)
        return "[" + ", ".join([*map(_written, value[:MOST_NAMED]), *more]) + "]"
    return level_text(value)


def _as_typed(settings: Settings) -> Settings:
    """Return `units` as a table. It is stored as a list of pairs, which keeps its order."""
    with suppress(KeyError, TypeError, ValueError):  # a function's may be anything
        return {**settings, "units": dict(settings["units"])}
    return settings


def _is_said(key: str, value: object) -> bool:
    if key == "syntax":
        return len(text := str(value)) <= LONGEST_SYNTAX and "\n" not in text
    return key != "diagnostics"  # which are no part of the method


def _shared(settings: Sequence[Settings]) -> Settings:
    """Return the settings, and the parts of a table of them, that are the same in every cell."""
    shared = {}
    for key, first in settings[0].items():
        values = [own.get(key, {}) for own in settings]
        if all(value == first for value in values):
            shared[key] = first
        elif all(isinstance(value, Mapping) for value in values) and (part := _shared(values)):
            shared[key] = part
    return shared


def _constants(settings: Sequence[Settings], style: Style) -> list[str]:
    shared = _shared([_as_typed(own) for own in settings])
    said = {key: value for key, value in shared.items() if _is_said(key, value)}
    return [f"{style.name(key)} = {_written(value)}" for key, value in said.items()]


def _population(name: str, specs: list[Spec], style: Style) -> str:
    said = ", ".join(_constants([spec.settings for spec in specs], style))
    return style.level("population", name) + (said and f" ({said})")


def _model(name: str, specs: list[Spec], style: Style) -> str:
    default = engines.get(specs[0].engine).MODEL_DEFAULTS.get("estimator")
    unstated = {"estimator": default} if default else {}
    said = _constants([{**unstated, **spec.settings} for spec in specs], style)
    return f"{style.level('model', name)} ({', '.join([f'{specs[0].engine} engine', *said])})"


def sentences(
    selection: Selection, alpha: float, tests: pd.DataFrame, estimates: pd.DataFrame
) -> Iterator[str]:
    study, style = selection.study, Style(labels=selection.study.labels)
    drawn, fitted = specs_by_name(study)
    populations = [_population(name, specs, style) for name, specs in drawn.items()]
    models = [_model(name, specs, style) for name, specs in fitted.items()]
    known = estimates.loc[estimates["bias"].notna(), "parameter"].unique()
    aims = ["convergence", *["tests"] * bool(len(tests)), *["estimates"] * bool(len(known))]
    yield f"We studied the {_listing(aims)} of {counted(len(models), 'model')} by simulation."
    factors = [
        f"{style.name(name)} ({_listing(style.level(name, level) for level in levels)})"
        for name, levels in study.factors.items()
    ]
    yield (
        f"Data were drawn from {counted(len(populations), 'population')} in "
        f"{counted(len(study.cells), 'condition')}: {_listing(populations)}."
    )
    if factors:
        yield f"We varied {_listing(factors)}."
    if len(known):
        yield f"The estimands were {_listing(style.level('parameter', name) for name in known)}."
    if len(tests):
        names = _listing(style.level("test", name) for name in tests["test"])
        yield f"The tests ({names}) had a level of {alpha:g}."
    yield f"The models of a condition were fitted to the same data sets: {_listing(models)}."
    measures = ["the shares of fits that converged and that were admissible"]
    measures += ["rejection rates"] * bool(len(tests))
    measures += ["bias", "the coverage of intervals"] * bool(len(known))
    yield f"We report {_listing(measures)}, each with its Monte Carlo standard error."
    used = _listing(status.replace("_", " ") for status in selection.statuses)
    yield f"Failed fits were counted and not redrawn; other measures use the statuses {used}."
    done = selection.done["replications"]
    yield (
        f"With {count_range(done)} replications in each condition, a rate of {100 * alpha:g}% that "
        "rests on all of them has a Monte Carlo standard error of at most "
        f"{100 * math.sqrt(alpha * (1 - alpha) / max(done.min(), 1)):.2g} percentage points."
    )
    for versions in read_versions(selection.snapshot.folder):
        used = _listing(f"{name} {number}" for name, number in versions.items())
        yield f"We used {used}, with the seed {study.seed}."
