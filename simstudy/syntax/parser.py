"""Read lavaan syntax into the parameters that it states. Defaults come in `table`."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from simstudy.core import InputError
from simstudy.syntax.expression import NAME, NUMBER, TOKEN, Expression, parse_expression

MAX_CHARACTERS = 1_000_000
OPERATOR = re.compile(r"=\s*~|<~|~\*~|~~|~|:=|==|<|>|\||%")
COMMENT = re.compile("[#!]")
BLOCK = re.compile(r"(level|group|block|class)\s*:(?!=)\s*(.*)", re.IGNORECASE | re.DOTALL)
IS_NAME = re.compile(NAME).fullmatch
IS_NUMBER = re.compile(rf"[+-]?{NUMBER}").fullmatch
CALL = re.compile(rf"({NAME})\s*\((.*)\)", re.DOTALL)
QUOTED = re.compile(rf"""(["'])({NAME})\1""")


class Parameter(NamedTuple):
    """One row of a parameter table."""

    lhs: str
    op: str  # =~, ~, ~~ or ~1
    rhs: str
    level: int  # 1 or 2
    line: int = 0  # 0 if it is there by default
    value: float | None = None  # None if it is free
    freed: bool = False  # by NA*
    start: float | None = None
    label: str | None = None

    @property
    def name(self) -> str:
        return f"{self.lhs}{self.op}{self.rhs}{'.l2' if self.level == 2 else ''}"

    @property
    def key(self) -> tuple[int, str, str, str]:
        """Equal for both spellings of a covariance, and for `f =~ y` and `y ~ f`."""
        if self.op == "~~" and self.lhs > self.rhs:
            return self.level, "~~", self.rhs, self.lhs
        if self.op == "=~":
            return self.level, "~", self.rhs, self.lhs
        return self.level, self.op, self.lhs, self.rhs

    @property
    def is_variance(self) -> bool:
        return self.op == "~~" and self.lhs == self.rhs


class Definition(NamedTuple):
    """A `:=` line."""

    name: str
    expression: Expression
    line: int


class Syntax(NamedTuple):
    parameters: tuple[Parameter, ...]
    definitions: tuple[Definition, ...]
    levels: int  # how many `level:` blocks there are


def parse(text: str) -> Syntax:
    """Parse lavaan syntax. Whatever is not supported is refused, with its line."""
    _check_length(text)
    stated: dict[tuple[int, str, str, str], Parameter] = {}
    definitions: list[Definition] = []
    levels: list[str] = []
    for line, statement in _statements(text):
        try:
            if block := BLOCK.fullmatch(statement):
                _check_block(block[1].lower(), block[2], levels, bool(stated))
                levels.append(block[2])
            elif ":=" in statement:
                definitions.append(_definition(statement, line))
            else:
                for new in _relations(statement, max(len(levels), 1), line):
                    key = new.key
                    stated[key] = _merge(stated[key], new) if key in stated else new
        except InputError as error:
            shown = statement if len(statement) <= 80 else statement[:77] + "..."
            raise InputError(f"line {line} of the syntax, '{shown}': {error}") from None
    if not stated:
        raise InputError("the syntax states no parameter. Write one such as 'f =~ y1 + y2 + y3'.")
    return Syntax(tuple(stated.values()), tuple(definitions), len(levels))


def tidy(text: str) -> str:
    """Drop comments and spare spaces and spell each number one way, keeping the lines in place."""

    def spell(token: re.Match[str]) -> str:
        finite = token["number"] and math.isfinite(float(token[0]))
        return repr(float(token[0])).removesuffix(".0") if finite else token[0]

    _check_length(text)
    lines = (" ".join(COMMENT.split(line)[0].split()) for line in text.splitlines())
    return TOKEN.sub(spell, "\n".join(lines))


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


def _check_block(kind: str, name: str, levels: list[str], has_parameters: bool) -> None:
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
            "write 'level: 1' (within) and then 'level: 2' (between)."
        )


def _definition(statement: str, line: int) -> Definition:
    name, formula = (side.strip() for side in statement.split(":=", 1))
    if not IS_NAME(name):
        raise InputError("write one name before ':='.")
    return Definition(name, parse_expression(formula), line)


@lru_cache(maxsize=4096)  # the cells of a grid repeat most of their lines
def _relations(statement: str, level: int, line: int) -> list[Parameter]:
    operators = list(OPERATOR.finditer(statement))
    if not operators:
        raise InputError("there is no operator. Use =~, ~, ~~ or :=, or end the line above with +.")
    for found in operators:
        if "".join(found[0].split()) not in ("=~", "~", "~~"):
            raise InputError(f"the operator '{found[0]}' is not supported. Use =~, ~, ~~ or :=.")
    if len(operators) > 1:
        raise InputError("there are two operators. Put each statement on a line of its own.")
    left, right = statement[: operators[0].start()], statement[operators[0].end() :]
    op = "".join(operators[0][0].split())
    terms = [_term(term, op) for term in _split(right, "+")]
    return [
        Parameter(_name(lhs), op, rhs, level, line, **modifiers)
        for lhs in _split(left, "+")
        for op, rhs, modifiers in terms
    ]


def _split(text: str, separator: str) -> Iterator[str]:
    """Split at separators outside brackets and outside numbers such as 1e+3."""
    depth = start = 0
    for token in re.finditer(rf"{NAME}|{NUMBER}|\S", text):
        depth += (token[0] == "(") - (token[0] == ")")
        if token[0] == separator and depth == 0:
            yield text[start : token.start()].strip()
            start = token.end()
    if depth:
        raise InputError("the brackets do not match.")
    yield text[start:].strip()


def _name(text: str) -> str:
    if IS_NAME(text):
        return text
    if not text:
        raise InputError("a variable name is missing. Look for a stray + or *.")
    if call := CALL.match(text):
        raise InputError(f"{call[1]}() is not supported. Use a variable's name.")
    raise InputError(
        f"'{text}' is not a variable name. Join names with +, and write a value as 0.7*name."
    )


def _term(text: str, op: str) -> tuple[str, str, dict[str, Any]]:
    *prefixes, variable = _split(text, "*")
    modifiers: dict[str, Any] = {}
    for key, value in map(_modifier, prefixes):
        if modifiers.setdefault(key, value) != value:
            raise InputError(f"'{text}' has two modifiers of one kind. Keep one.")
    if op == "~" and variable == "0" and not modifiers:
        return "~1", "", {"value": 0.0}
    if "freed" in modifiers and "value" in modifiers:
        raise InputError(f"'{text}' is both free (NA) and fixed. Keep one.")
    return (
        ("~1", "", modifiers) if (op, variable) == ("~", "1") else (op, _name(variable), modifiers)
    )


def _modifier(text: str) -> tuple[str, Any]:
    """Return the field of Parameter that a modifier sets, and its value."""
    call = CALL.fullmatch(text)
    if text == "NA":
        return "freed", True
    if IS_NAME(text):
        return "label", text
    if quoted := QUOTED.fullmatch(call[2].strip() if call and call[1] == "label" else text):
        return "label", quoted[2]
    if call and call[1] == "start":
        return "start", _constant(call[2])
    if call and call[1] != "sqrt":
        raise InputError(
            f"the modifier {call[1]}() is not supported. Use a number, a label, NA or start()."
        )
    return "value", _constant(text)


def _constant(text: str) -> float:
    if IS_NUMBER(text):
        value = float(text)
    else:
        expression = parse_expression(text)
        value = math.nan if expression.names else float(expression({}))
    if not math.isfinite(value):
        raise InputError(f"'{text}' is not a number. Join terms with +, as in 0.5*x + -0.3*z.")
    return value


def _merge(old: Parameter, new: Parameter) -> Parameter:
    """Combine two mentions of one parameter, as in `NA*y1 + l1*y1`."""
    if old.op != new.op:
        raise InputError(f"{new.name} is the same path as {old.name} on line {old.line}. Keep one.")
    merged = old._replace(freed=old.freed or new.freed)
    for field in ("value", "start", "label"):
        before, after = getattr(old, field), getattr(new, field)
        if before is None:
            merged = merged._replace(**{field: after})
        elif after not in (None, before):
            raise InputError(
                f"{new.name} has the {field} {after} here and {before} on line {old.line}. "
                "Keep one."
            )
    if merged.freed and merged.value is not None:
        raise InputError(f"{new.name} is both free (NA) and fixed. Keep one.")
    return merged
