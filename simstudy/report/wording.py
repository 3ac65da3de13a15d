"""A study's design in words, and how to run it again. All of it comes from the manifest."""

import json
import shlex
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from simstudy.design.study import Spec, Study
from simstudy.report.blocks import Block, Section, counted
from simstudy.report.design_text import design_text
from simstudy.store.manifest import read_versions
from simstudy.summary.printing.style import Style
from simstudy.summary.selection import Selection

LISTED = 30  # levels of a factor


def _settings(name: str, specs: list[Spec]) -> str:
    """Say what a population or model is in all its cells, and which settings vary."""
    first = specs[0]
    parts, varied = [], []
    for key in dict.fromkeys(key for spec in specs for key in spec.settings):
        value = first.settings.get(key)
        if any(spec.settings.get(key) != value for spec in specs):
            varied.append(key)
        elif isinstance(value, str) and "\n" in value:
            parts.append(f"{key} as in the design file below")
        else:
            parts.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    text = f"{name} ({first.engine} engine): {', '.join(parts) or 'the defaults'}"
    return text + (f"; {', '.join(varied)} set by the grid." if varied else ".")


def _both(name: str, label: str) -> str:
    """Give a label with the name that the design file and the options use."""
    return name if label == name else f"{label} [{name}]"


def _factor(name: str, study: Study, style: Style) -> str:
    levels = study.factors[name]
    shown = (_both(Style().level(name, own), style.level(name, own)) for own in levels[:LISTED])
    return f"{_both(name, style.name(name))}: {', '.join(shown)}{', ...' * (len(levels) > LISTED)}"


def specs_by_name(study: Study) -> tuple[dict[str, list[Spec]], dict[str, list[Spec]]]:
    """Return each population, and each model, as it is in each of its cells."""
    populations: dict[str, list[Spec]] = {}
    models: dict[str, list[Spec]] = {}
    for cell in study.cells:
        populations.setdefault(cell.population, []).append(cell.spec)
        for name, spec in cell.models.items():
            models.setdefault(name, []).append(spec)
    return populations, models


def design_section(study: Study) -> Section:
    populations, models = specs_by_name(study)
    sizes = sorted({cell.replications for cell in study.cells})
    replications = counted(sizes[-1], "replication")
    if len(sizes) > 1:
        replications = f"{sizes[0]:,} to {replications}"
    opening = (
        f"The study has {counted(len(study.cells), 'cell')}, from "
        f"{counted(len(populations), 'population')} and {counted(len(study.factors), 'factor')}, "
        f"with {replications} each. A replication draws one data set, and each of the cell's "
        "models is fitted to that same data set. Failed fits are counted and never redrawn."
    )
    comparisons = {name: pair for cell in study.cells for name, pair in cell.comparisons.items()}
    style = Style(labels=study.labels)
    population, model = partial(style.level, "population"), partial(style.level, "model")
    lists = {
        "Factors": [_factor(name, study, style) for name in study.factors],
        "Populations": [_settings(_both(n, population(n)), own) for n, own in populations.items()],
        "Models": [_settings(_both(name, model(name)), own) for name, own in models.items()],
        "Comparisons": [
            f"{_both(name, model(name))}: a test of {model(restricted)} against the more general "
            f"{model(general)}."
            for name, (restricted, general) in comparisons.items()
        ],
    }
    blocks = [Block("text", opening)]
    for title, items in lists.items():
        blocks += [Block("heading", title), Block("list", items)] * bool(items)
    return Section("Design", blocks)


def steps(selection: Selection, options: str) -> Iterator[Block]:
    """Say how to run the study again."""
    study = selection.study
    name = study.name if study.name.endswith(".toml") else "design.toml"
    name = Path(name).name
    folder = shlex.quote(f"results/{Path(name).stem}")
    yield Block(
        "text",
        f"Save the design below as {name}, beside any code that it names, and run these commands. "
        f"The seed, {study.seed}, fixes every data set, whatever the number of workers.",
    )
    commands = [f"simstudy run {shlex.quote(name)}", f"simstudy report {folder}{options}"]
    commands.append(f"simstudy summary {folder} --table performance --format csv{options}")
    yield Block("code", "\n".join(commands))
    written = max(source["design"]["replications"] for source in study.sources)
    if max(selection.last.values()) > written:
        yield Block(
            "text",
            f"Some cells have more than the design's {written:,} replications. They were added "
            "with --mcse or --replications, which the first command then needs too.",
        )
    if len(study.sources) > 1:
        yield Block("text", "These results were merged from runs of the following designs.")
    for source in study.sources:
        yield Block("code", design_text(source["design"]), "The design file")
    for versions in read_versions(selection.snapshot.folder):
        yield Block("text", f"Run with {', '.join(f'{k} {v}' for k, v in versions.items())}.")
