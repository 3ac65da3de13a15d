"""Write rows of a parameter table as syntax."""

import re
from collections.abc import Iterable, Sequence

from simstudy.models.lavaan.syntax.parameters import Parameter


def valued_line(row: Parameter, spec: str = "") -> str:
    """Return a row as a population states it, with its value in the format `spec`, or in full."""
    modifier = f'rv("{row.random}")' if row.random else format(float(row.value or 0), spec)
    return row.written(f"{modifier}*")


def stated_line(row: Parameter) -> str:
    """Return a row of one group with all its modifiers, as a model states it."""
    numbers = {"start": row.start, "lower": row.lower, "upper": row.upper}
    names = {"label": row.label, "rv": row.random}
    modifiers = [f"{kind}({x:.15g})*" for kind, x in numbers.items() if x is not None]
    modifiers += [f'{kind}("{name}")*' for kind, name in names.items() if name]
    value = "NA*" * row.freed if row.value is None else f"{row.value:.15g}*"
    return row.written(value + "".join(modifiers))


def valued_levels(rows: Iterable[Parameter], levels: int, spec: str = "") -> str:
    """Return one group's rows as a population's syntax."""
    blocks: list[list[str]] = [[] for _ in range(levels)]
    for row in rows:
        blocks[row.level - 1].append(valued_line(row, spec))
    return level_blocks(blocks)


def level_blocks(levels: Sequence[Sequence[str]]) -> str:
    if len(levels) == 1:
        return "\n".join(levels[0])
    return "\n".join("\n  ".join([f"level: {i}", *lines]) for i, lines in enumerate(levels, 1))


def group_blocks(labels: Sequence[str], texts: Sequence[str]) -> str:
    """Join the groups' syntax. Blocks go by number if a label cannot stand in syntax."""
    if len(set(texts)) == 1:
        return texts[0]
    plain = all(re.fullmatch(r"\w([\w .]*\w)?", label) for label in labels)
    names = labels if plain else range(1, len(labels) + 1)
    return "\n".join(f"group: {name}\n{text}" for name, text in zip(names, texts, strict=True))
