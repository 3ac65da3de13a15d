"""Read lavaan syntax into the parameters that it states. Defaults come in `table`."""

import math
import re
from itertools import pairwise

from simstudy.core import InputError
from simstudy.models.expression import Expression, parse_function
from simstudy.models.formula.grammar import NAME, NUMBER
from simstudy.models.lavaan.syntax.modifiers import IS_NAME, IS_QUOTED, Allowed, need
from simstudy.models.lavaan.syntax.parameters import (
    Constraint,
    Definition,
    Parameter,
    Syntax,
    merge,
)
from simstudy.models.lavaan.syntax.products import one_spelling
from simstudy.models.lavaan.syntax.relations import relations
from simstudy.models.lavaan.syntax.statements import BLOCK, COMMENT, QUOTES, statements
from simstudy.models.order import ordered

MAX_CHARACTERS = 1_000_000
# A group's label and what stands in quotes are text, even where they look like numbers.
GROUP_LINE = r"(?im:(?:^|(?<=;)) ?group ?:(?!=)[^;\n]*)"
SPELLED = re.compile(rf"{GROUP_LINE}|{QUOTES}|(?P<number>{NUMBER})|{NAME}")
COMPARISON = re.compile("(==|[<>]=?)")
R_ASSIGNMENT = re.compile(rf"""(?:{NAME}\s*(?:<-|=)\s*(?:paste0?\s*\(\s*)?)?["']""")


def parse(text: str, allowed: Allowed = frozenset()) -> Syntax:
    """Parse lavaan syntax, with the EXTENSIONS in `allowed`. The rest is refused, with its line."""
    _check_length(text)
    stated: dict[object, Parameter] = {}
    definitions: list[Definition] = []
    constraints: list[Constraint] = []
    blocks: dict[str, list[str]] = {"": []}  # the levels of each group
    group = ""
    begun: set[str] = set()  # the groups that state a parameter
    spellings: dict[frozenset[str], str] = {}
    for found in statements(text):
        line, statement = found.line, found.text
        try:
            levels = blocks[group]
            block = BLOCK.fullmatch(statement) if found.is_heading else None
            if R_ASSIGNMENT.match(statement):
                raise InputError("this is R's code. Keep only the syntax between its quotes.")
            if block and block[1].lower() == "group":
                need("groups", allowed)
                label = block[2][1:-1] if IS_QUOTED(block[2]) else block[2]
                _check_group(label, blocks, not group and bool(stated or levels))
                group = label
                blocks[group] = []
            elif block:
                _check_level(block[1].lower(), block[2], levels, group in begun)
                if len(levels) == 2:
                    need("sites", allowed)
                levels.append(block[2])
            elif ":=" in statement:
                definitions.append(_definition(statement, line))
            elif "~" not in statement and COMPARISON.search(statement):
                need("constraints", allowed)
                constraints += _constraints(statement, line)
            else:
                for row in relations(statement, max(len(levels), 1), line, group, allowed):
                    new = one_spelling(row, spellings)
                    key = group, new.key
                    stated[key] = merge(stated[key], new) if key in stated else new
                    begun.add(new.group)
        except InputError as error:
            shown = statement if len(statement) <= 80 else statement[:77] + "..."
            raise InputError(f"line {line} of the syntax, '{shown}': {error}") from None
    if not stated:
        raise InputError("the syntax states no parameter. Write one such as 'f =~ y1 + y2 + y3'.")
    groups, rows = tuple(filter(None, blocks)), tuple(stated.values())
    for name in groups:
        if len(blocks[name]) != len(blocks[group]) or name not in begun:
            raise InputError(
                f"the block 'group: {name}' is empty or has other levels than the rest. Write the "
                "whole model in each group."
            )
    syntax = Syntax(rows, _in_order(definitions), len(blocks[group]), groups, tuple(constraints))
    return _with_pi(syntax)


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


def _check_group(name: str, blocks: dict[str, list[str]], too_late: bool) -> None:
    if not name or "~" in name or ":" in name:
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
    wrong_name = "within" if levels else "between"
    misnumbered = name.isdigit() and name != str(len(levels) + 1)
    if len(levels) == 3 or misnumbered or name in levels or name.lower() == wrong_name:
        raise InputError(
            f"'level: {name}' cannot stand here. Write 'level: 1' (within), then 'level: 2' "
            "(between), and for a third level 'level: 3'. For a regression with more levels, use "
            'engine = "mixed".'
        )


def _definition(statement: str, line: int) -> Definition:
    name, formula = (side.strip() for side in statement.split(":=", 1))
    if not IS_NAME(name):
        raise InputError("write one name before ':='.")
    if COMPARISON.search(formula):
        raise InputError("comparisons and ifelse() are not supported in a definition.")
    return Definition(name, parse_function(formula), line)


def _constraints(statement: str, line: int) -> list[Constraint]:
    """Read one comparison, or a chain such as 0 < a < 1."""
    parts = COMPARISON.split(statement)
    sides = pairwise(map(parse_function, parts[::2]))
    return [
        Constraint(lhs, sign[0].replace("=", "=="), rhs, line)
        for (lhs, rhs), sign in zip(sides, parts[1::2], strict=True)
    ]


def _in_order(definitions: list[Definition]) -> tuple[Definition, ...]:
    """Move each definition behind those that it uses."""
    place = {line.name: i for i, line in enumerate(definitions)}
    uses = {
        name: [n for n in expression.names if n in place] for name, expression, _ in definitions
    }
    rank: dict[str, tuple[int, int]] = {}
    fault = "the definitions {} use each other. Write one of them in the labels of parameters."
    for i, name in enumerate(ordered(uses, fault)):
        rank[name] = max([place[name], *(rank[used][0] for used in uses[name])]), i
    return tuple(sorted(definitions, key=lambda line: rank[line.name]))


def _with_pi(syntax: Syntax) -> Syntax:
    """Let `pi` be the number, unless the syntax gives something that name."""
    names = {line.name for line in syntax.definitions} | {row.label for row in syntax.parameters}
    names |= {value for row in syntax.parameters for each in row.by_group for _, value in each}
    if "pi" in names:
        return syntax

    def read(expression: Expression) -> Expression:
        return parse_function(expression.text, knows_pi=True)

    return syntax._replace(
        definitions=tuple(d._replace(expression=read(d.expression)) for d in syntax.definitions),
        constraints=tuple(c._replace(lhs=read(c.lhs), rhs=read(c.rhs)) for c in syntax.constraints),
    )
