"""Read lavaan syntax into the parameters that it states. Defaults come in `table`."""

import math
import re

from simstudy.core import InputError
from simstudy.syntax.expression import TOKEN, parse_expression
from simstudy.syntax.parameters import Constraint, Definition, Parameter, Syntax, merge
from simstudy.syntax.relations import IS_NAME, OPERATOR, Allowed, need, relations

MAX_CHARACTERS = 1_000_000
COMMENT = re.compile("[#!]")
BLOCK = re.compile(r"(level|group|block|class)\s*:(?!=)\s*(.*)", re.IGNORECASE | re.DOTALL)
# A group's label is text, even where it looks like a number.
SPELLED = re.compile(rf"(?im:(?:^|(?<=;)) ?group ?:(?!=)[^;\n]*)|{TOKEN.pattern}")


def parse(text: str, allowed: Allowed = frozenset()) -> Syntax:
    """Parse lavaan syntax, with the EXTENSIONS in `allowed`. The rest is refused, with its line."""
    _check_length(text)
    stated: dict[object, Parameter] = {}
    definitions: list[Definition] = []
    constraints: list[Constraint] = []
    blocks: dict[str, list[str]] = {"": []}  # the levels of each group
    group = ""
    for line, statement in _statements(text):
        try:
            levels = blocks[group]
            if (block := BLOCK.fullmatch(statement)) and block[1].lower() == "group":
                need("groups", allowed)
                _check_group(block[2], blocks, not group and bool(stated or levels))
                group = block[2]
                blocks[group] = []
            elif block:
                begun = any(row.group == group for row in stated.values())
                _check_level(block[1].lower(), block[2], levels, begun)
                levels.append(block[2])
            elif ":=" in statement:
                definitions.append(_definition(statement, line))
            elif "~" not in statement and (sign := re.search("==|[<>]=?", statement)):
                need("constraints", allowed)
                lhs, rhs = map(parse_expression, statement.split(sign[0], 1))
                constraints.append(Constraint(lhs, sign[0][0].replace("=", "=="), rhs, line))
            else:
                for new in relations(statement, max(len(levels), 1), line, group, allowed):
                    key = group, new.key
                    stated[key] = merge(stated[key], new) if key in stated else new
        except InputError as error:
            shown = statement if len(statement) <= 80 else statement[:77] + "..."
            raise InputError(f"line {line} of the syntax, '{shown}': {error}") from None
    if not stated:
        raise InputError("the syntax states no parameter. Write one such as 'f =~ y1 + y2 + y3'.")
    groups, rows = tuple(filter(None, blocks)), tuple(stated.values())
    for name in groups:
        if len(blocks[name]) != len(blocks[group]) or all(row.group != name for row in rows):
            raise InputError(
                f"the block 'group: {name}' is empty or has other levels than the rest. Write the "
                "whole model in each group."
            )
    return Syntax(rows, tuple(definitions), len(blocks[group]), groups, tuple(constraints))


def tidy(text: str) -> str:
    """Drop comments and spare spaces and spell each number one way, keeping the lines in place."""

    def spell(token: re.Match[str]) -> str:
        finite = token["number"] and math.isfinite(float(token[0]))
        return repr(float(token[0])).removesuffix(".0") if finite else token[0]

    _check_length(text)
    lines = (" ".join(COMMENT.split(line)[0].split()) for line in text.splitlines())
    return SPELLED.sub(spell, "\n".join(lines))


def _check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the syntax is over the limit of {MAX_CHARACTERS:,} characters.")


def _statements(text: str) -> list[tuple[int, str]]:
    """Split into statements with their first lines. A `+` at either end joins two lines."""
    found: list[tuple[int, str]] = []
    for number, line in enumerate(text.splitlines(), 1):
        for piece in filter(None, map(str.strip, COMMENT.split(line)[0].split(";"))):
            joins = found and (found[-1][1][-1] in "+-*/^~=(," or piece[0] in "+-*/^)")
            if joins and not (OPERATOR.search(piece) or BLOCK.match(piece)):
                found[-1] = found[-1][0], f"{found[-1][1]} {piece}"
            else:
                found.append((number, piece))
    return found


def _check_group(name: str, blocks: dict[str, list[str]], too_late: bool) -> None:
    if not name or OPERATOR.search(name) or ":" in name:
        raise InputError("put 'group:' and the group's label on a line of their own.")
    if too_late:
        raise InputError("the syntax has begun without a group. Start with a 'group:' line.")
    if name in blocks:
        raise InputError("that group has a block already. Join the two.")


def _check_level(kind: str, name: str, levels: list[str], has_parameters: bool) -> None:
    if kind != "level":
        raise InputError(f"'{kind}:' blocks are not supported. Fit each {kind} on its own.")
    if not re.fullmatch(r"[\w.]+", name):
        raise InputError("put 'level: 1' or 'level: 2' on a line of its own.")
    if has_parameters and not levels:
        raise InputError("parameters come before the first level. Start with 'level: 1'.")
    wrong_name = ("between", "within")[len(levels) % 2]
    misnumbered = name.isdigit() and name != str(len(levels) + 1)
    if len(levels) == 2 or misnumbered or name in levels or name.lower() == wrong_name:
        raise InputError(
            f"'level: {name}' cannot stand here. One cluster variable gives two levels: "
            "write 'level: 1' (within) and then 'level: 2' (between). For a regression with "
            "three levels, use "
            'engine = "mixed".'
        )


def _definition(statement: str, line: int) -> Definition:
    name, formula = (side.strip() for side in statement.split(":=", 1))
    if not IS_NAME(name):
        raise InputError("write one name before ':='.")
    return Definition(name, parse_expression(formula), line)
