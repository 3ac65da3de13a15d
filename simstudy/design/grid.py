"""The `[grid]` table and the `exclude` rules of a design."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from simstudy.core import RESULT_COLUMNS, Settings
from simstudy.core.errors import InputError, check_known, located
from simstudy.design.study import Label, canonical


@dataclass(frozen=True)
class Factor:
    """A key of the grid. A constant is a factor with one level that tables do not show."""

    name: str
    levels: dict[Label, Settings]  # what each level sets
    shown: bool

    @property
    def keys(self) -> set[str]:
        return set(next(iter(self.levels.values())))


def label_of(level: Any) -> Label:
    """Return a level as tables show it."""
    if isinstance(level, Mapping):
        if "name" in level:
            return label_of(level["name"])
        return (
            "{"
            + ", ".join(f"{key} = {label_of(item)}" for key, item in canonical(level).items())
            + "}"
        )
    if isinstance(level, list):
        return "[" + ", ".join(str(label_of(item)) for item in canonical(level)) + "]"
    if not isinstance(level, bool | int | float | str) or level != level:
        raise InputError(f"{level!r} cannot be a level. Use a number, text, a list or a table.")
    return level


def read_grid(grid: Settings) -> list[Factor]:
    factors: list[Factor] = []
    owners: dict[str, str] = {}
    for name, given in grid.items():
        with located(f"grid.{name}: "):
            factor = _factor(name, given)
            for key in sorted(factor.keys):
                if owners.setdefault(key, name) != name:
                    raise InputError(
                        f"'{key}' is given twice: grid.{owners[key]} sets it too. Keep one."
                    )
        factors.append(factor)
    return factors


def _factor(name: str, given: Any) -> Factor:
    shown = isinstance(given, list)
    if shown and name in RESULT_COLUMNS:
        raise InputError(f"the results have a column '{name}' of their own. Rename this key.")
    if given == []:
        raise InputError("the list is empty. Give it at least one level.")
    levels: dict[Label, Settings] = {}
    for level in given if shown else [given]:
        label, sets = label_of(level), {name: level}
        if isinstance(level, Mapping) and "name" in level:
            sets = {key: value for key, value in level.items() if key != "name"}
            if not sets:
                raise InputError(f"the level '{label}' sets nothing. Add settings beside its name.")
        if label in levels:
            raise InputError(f"the level {label} is repeated. List each level once.")
        if levels and set(sets) != set(next(iter(levels.values()))):
            raise InputError(
                f"the level '{label}' sets other keys than the first. Set the same keys in each."
            )
        levels[label] = sets
    return Factor(name, levels, shown)


class Exclusions:
    """Rules that each name some of: factor levels, a population, a model."""

    def __init__(self, rules: list[dict[str, Any]], known: Mapping[str, list[Label]]) -> None:
        self.rules: list[dict[str, list[Label]]] = []
        self.unmatched = set(range(len(rules)))
        for number, rule in enumerate(rules, 1):
            with located(f"exclude, rule {number}: "):
                if not rule:
                    raise InputError("it is empty. Name the levels to leave out.")
                self.rules.append({key: _levels(key, value, known) for key, value in rule.items()})

    def apply(self, labels: Mapping[str, Label], models: list[str]) -> list[str]:
        """Return the models that are left in a cell."""
        for i, rule in enumerate(self.rules):
            if all(key == "model" or labels.get(key) in levels for key, levels in rule.items()):
                self.unmatched.discard(i)
                models = [name for name in models if name not in rule.get("model", models)]
        return models

    def check_all_matched(self) -> None:
        for i in sorted(self.unmatched):
            raise InputError(
                f"exclude, rule {i + 1}: it matches no cell, because one of its factors does not "
                "touch the population. Correct the rule, or remove it."
            )


def _levels(key: str, value: Any, known: Mapping[str, list[Label]]) -> list[Label]:
    """Return the levels that a rule names: one, or a list of them."""
    check_known(key, known, f"'{key}' is not a factor of the grid.")
    several = isinstance(value, list) and label_of(value) not in known[key]
    labels = [label_of(level) for level in (value if several else [value])]
    for label in labels:
        if label not in known[key]:
            choices = ", ".join(map(str, known[key]))
            raise InputError(f"{key} has no level {label!r}. Choose from: {choices}.")
    return labels
