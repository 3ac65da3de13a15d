"""Find the parameters that `equal("f=~y2")` and `group_partial` call by name."""

import re
from collections.abc import Sequence

from simstudy.core.errors import check_known
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.statements import PLAIN


def spellings(row: Parameter) -> list[str]:
    """Return a row's names without its group's: a covariance has two."""
    row = row._replace(group="")
    return [row.name, *[row._replace(lhs=row.rhs, rhs=row.lhs).name] * (row.op == "~~")]


def squeezed(name: str) -> str:
    return "".join(name.translate(PLAIN).split())


def hidden_label(name: str) -> str:
    """Return a label that ties parameters without being shown."""
    return f".{name}."


def is_hidden(label: str) -> bool:
    return bool(re.fullmatch(r"\..*~.*\.", label))


def with_references(rows: list[Parameter], groups: Sequence[str]) -> list[Parameter]:
    """Tie each row whose label is a parameter's name to that parameter.

    As in lavaan, a name without `.g2` is of the first group.
    """
    wanted = {r.label: r for r in rows if r.label and "~" in r.label and not is_hidden(r.label)}
    if not wanted:
        return rows
    places = {row.name: i for i, row in enumerate(rows)}
    for i, row in enumerate(rows):
        number = groups.index(row.group) + 1 if groups else 1
        places |= {name + f".g{number}" * (number > 1): i for name in spellings(row)}
    for name, row in wanted.items():
        fault = f"line {row.line} of the syntax: the model has no parameter '{name}' to equal."
        check_known(squeezed(name), places, fault)
    labels = [row.label for row in rows]
    for name in wanted:
        place = places[squeezed(name)]
        shared = labels[place] if labels[place] not in (None, name) else None
        labels[place] = shared = shared or hidden_label(f"={rows[place].name}")
        labels = [shared if label == name else label for label in labels]
    return [row._replace(label=label) for row, label in zip(rows, labels, strict=True)]
