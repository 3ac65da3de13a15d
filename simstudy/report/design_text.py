"""Write a design as TOML, with every table's keys in their order.

tomli_w alone moves a table's inner tables to its end. That would give `units` other levels.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import tomli_w

NAMED = ("populations", "models")  # each of which holds a table for each name


def _key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    line = tomli_w.dumps({"x": "None" if value is None else value}, multiline_strings=True)
    return line.removeprefix("x = ").removesuffix("\n")


def _pairs(table: Mapping[str, Any]) -> Iterator[str]:
    return (f"{_key(key)} = {_inline(own)}" for key, own in table.items() if own is not None)


def design_text(design: Mapping[str, Any]) -> str:
    lines = [*_pairs({key: own for key, own in design.items() if not isinstance(own, Mapping)})]
    for key, own in design.items():
        if key in NAMED:
            for name, table in own.items():
                lines += ["", f"[{key}.{_key(name)}]", *_pairs(table)]
        elif isinstance(own, Mapping):
            lines += ["", f"[{key}]", *_pairs(own)]
    return "\n".join(lines) + "\n"
