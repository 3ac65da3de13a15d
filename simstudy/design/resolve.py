"""Cross a design's grid with its populations, and give each cell its settings."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from simstudy import engines
from simstudy.core import Code, Origin, Settings, rare_collections
from simstudy.core.errors import InputError, check_known, located, suggest
from simstudy.design.grid import Exclusions, Factor, read_grid
from simstudy.design.placeholders import fill, used_keys
from simstudy.design.reader import Design, Outline, read_file, read_outline
from simstudy.design.study import Cell, Label, Spec, Study, canonical, digest, spelled
from simstudy.resampling.models import model_settings
from simstudy.settings import plain

MAX_CELLS = 1_000_000


class Template:
    """A population or model as written, which gives a Spec for each level of what touches it."""

    def __init__(
        self, section: str, name: str, table: Settings, grid: list[Factor], origin: Origin
    ) -> None:
        self.place, self.origin, self.is_model = f"{section}.{name}", origin, section == "models"
        self.table = {key: value for key, value in table.items() if key != "engine"}
        self.engine_name = table.get("engine", engines.DEFAULT)
        self.names_engine = "engine" in table
        self._specs: dict[tuple[Label, ...], Spec] = {}
        offered = {key for factor in grid for key in factor.keys}
        with located(f"{self.place}: "):
            self.engine = engines.get(self.engine_name)
            self.settable = (
                set() if self.is_model else self.engine.population_keys(self.table, offered, origin)
            )
            self.set_keys = self.settable & offered
            self.keys = self.set_keys | used_keys(self.table, offered)
            for key in sorted(self.set_keys & set(self.table)):
                if key not in used_keys(self.table[key], offered):
                    raise InputError(f"'{key}' is given twice, here and in [grid]. Keep one.")
        self.factors = [factor for factor in grid if factor.keys & self.keys]

    def spec(self, labels: Mapping[str, Label]) -> Spec:
        levels = tuple(labels[factor.name] for factor in self.factors)
        if levels not in self._specs:
            grid: dict[str, Any] = {}
            for factor, level in zip(self.factors, levels, strict=True):
                grid |= factor.levels[level]
            validate = (
                partial(model_settings, self.engine)
                if self.is_model
                else self.engine.population_settings
            )
            try:
                table = {key: grid[key] for key in sorted(self.set_keys)} | fill(self.table, grid)
                live = validate(table, self.origin)
            except InputError as error:
                where = {f.name: labels[f.name] for f in self.factors if f.shown}
                advice = self._advice(str(error))
                raise InputError(f"{self.place}{in_cell(where)}: {error}{advice}") from None
            code = "".join(value.digest for value in live.values() if isinstance(value, Code))
            revision = self.engine.REVISION
            withholds = self.is_model and self.engine.CAPABILITIES.withholds_pvalues(live)
            stated = canonical(live)
            self._specs[levels] = Spec(self.engine_name, revision, stated, code, live, withholds)
        return self._specs[levels]

    def _advice(self, fault: str) -> str:
        """Return what the engine cannot know: that a key may belong elsewhere in the design."""
        if fault.startswith(tuple(f"unknown key '{key}'" for key in Outline.model_fields)):
            return " It holds for the whole study, above the first [table]."
        if not self.names_engine and "unknown key" in fault:
            return f' The engine is "{self.engine_name}" unless this table sets another.'
        for key, value in self.table.items():
            if isinstance(value, list) and fault.startswith(f"{key} = ["):
                here = f', and write {key} = "{{{key}}}" here' if self.is_model else ""
                return f" To compare values, move the list to [grid]{here}."
        return ""


def in_cell(factors: Mapping[str, Label]) -> str:
    levels = ", ".join(f"{name} = {level}" for name, level in factors.items())
    return f" (in the cell {levels})" if levels else ""


def resolve(design: Design, replications: int | None = None, folder: Path | None = None) -> Study:
    """Read a design and resolve its cells. Files that a dict names are relative to `folder`."""
    name = "the design" if isinstance(design, Mapping) else str(design)
    with located(f"{name}: "):
        if isinstance(design, Mapping):
            table, folder = plain(design), folder or Path.cwd()
        else:
            table, folder = read_file(Path(design)), Path(design).absolute().parent
        if replications is not None:
            table["replications"] = replications
        outline = read_outline(table)
        grid = read_grid(outline.grid)
        _check_labels(outline, grid)
        cells = _cells(outline, grid, Origin(folder))
    written = json.loads(json.dumps(table, default=lambda value: f"<{type(value).__name__}>"))
    shown = {factor.name: list(factor.levels) for factor in grid if factor.shown}
    return Study(name, outline.seed, shown, cells, [{"design": written, "folder": str(folder)}])


@rare_collections()
def _cells(outline: Outline, grid: list[Factor], origin: Origin) -> list[Cell]:
    populations, models = (
        {name: Template(section, name, table, grid, origin) for name, table in tables.items()}
        for section, tables in (("populations", outline.populations), ("models", outline.models))
    )
    _check_used(grid, [*populations.values(), *models.values()])
    _check_comparisons(outline)
    for_models = {factor.name for model in models.values() for factor in model.factors}
    crossed = {
        name: [f for f in grid if f in population.factors or f.name in for_models]
        for name, population in populations.items()
    }
    total = sum(math.prod(len(f.levels) for f in factors) for factors in crossed.values())
    if total > MAX_CELLS:
        raise InputError(
            f"grid: {total:,} cells are over the limit of {MAX_CELLS:,}. Use fewer levels."
        )

    shown: dict[str, list[Label]] = {f.name: list(f.levels) for f in grid if f.shown}
    exclusions = Exclusions(
        outline.exclude, shown | {"population": list(populations), "model": list(models)}
    )
    cells: dict[tuple[str, ...], Cell] = {}
    keys: set[int] = set()
    for name, population in populations.items():
        for labels in _combinations(crossed[name]):
            factors = {key: level for key, level in labels.items() if key in shown}
            if not (kept := exclusions.apply(factors | {"population": name}, list(models))):
                continue
            spec, fitted = population.spec(labels), {m: models[m].spec(labels) for m in kept}
            pairs = {
                c: (a, b) for c, (a, b) in outline.comparisons.items() if a in kept and b in kept
            }
            # Turning a population's constant into a factor leaves the key as it is.
            apart = {
                k: v for k, v in factors.items() if all(f.name != k for f in population.factors)
            }
            key = int(digest(outline.seed, name, canonical(apart), spec.stamp)[:13], 16)
            if key in keys:
                key = int(digest(key, canonical(factors))[:13], 16)
            keys.add(key)
            cell = Cell(key, name, factors, spec, fitted, pairs, outline.replications)
            twin = cells.setdefault((spec.stamp, *kept, *(m.stamp for m in fitted.values())), cell)
            if twin is not cell:
                raise InputError(
                    f"{twin} and {cell} have the same settings, so the same data would count "
                    "twice. Remove or exclude one."
                )
    exclusions.check_all_matched()
    if not cells:
        raise InputError("exclude: no cell is left. Remove a rule.")
    return list(cells.values())


def _combinations(factors: list[Factor]) -> Iterator[dict[str, Label]]:
    names = [factor.name for factor in factors]
    for levels in product(*(factor.levels for factor in factors)):
        yield dict(zip(names, levels, strict=True))


def _check_used(grid: list[Factor], templates: list[Template]) -> None:
    used = {key for template in templates for key in template.keys}
    for factor in grid:
        for key in sorted(factor.keys - used):
            settable = sorted({name for template in templates for name in template.settable})
            named = ", ".join(dict.fromkeys(t.engine_name for t in templates if not t.is_model))
            raise InputError(
                f"grid.{factor.name}: '{key}' is unused: no population (of the engine {named}) has "
                f"that setting, and no string holds {{{key}}}. {suggest(key, settable)} To vary "
                f"syntax or a model's setting, write {{{key}}} in it, as in "
                f'{key} = "{{{key}}}".'
            )


def _check_labels(outline: Outline, grid: list[Factor]) -> None:
    """Only fits can tell the names of parameters and tests, but a factor's levels are known."""
    levels = {factor.name: list(map(spelled, factor.levels)) for factor in grid}
    for key in outline.labels:
        name, sign, level = key.partition("=")
        if sign and name in levels:
            check_known(level, levels[name], f"labels: {name} has no level '{level}'.")


def _check_comparisons(outline: Outline) -> None:
    for name, pair in outline.comparisons.items():
        if name in outline.models:
            raise InputError(f"comparisons.{name}: a model has that name too. Rename one.")
        if pair[0] == pair[1]:
            raise InputError(f"comparisons.{name}: it names one model twice. Name two.")
        for model in pair:
            check_known(model, outline.models, f"comparisons.{name}: there is no model '{model}'.")
