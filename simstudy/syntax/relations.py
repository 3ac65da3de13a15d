"""Read one statement with =~, ~ or ~~ into its parameters, with their modifiers."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from simstudy.core import InputError
from simstudy.syntax.expression import NAME, NUMBER, parse_expression
from simstudy.syntax.parameters import Modifier, Parameter

MAX_LAG = 50
# Statements that are not valid, and show what was meant.
SLIPS = {
    r"\([^()]*\|[^()]*\)": 'this is an lme4 formula. Use engine = "mixed".',
    r"(?i)^\s*(level|group)\s+\w+\s*$": "a block's heading needs a colon, as in 'level: 2'.",
    r"~=": "the operator is the wrong way round. Write =~.",
    r"^[^~=]*~\s*-?\d*\.\d*[1-9]\s*$": "an intercept's value needs *1, as in 'y ~ 0.3*1'.",
    r"(?i)%(within|between)%|\w\s+(on|by|with)\s+\w|\w&\d": (
        "this is Mplus's syntax. Write 'level: 1' for %WITHIN%, =~ for BY, ~ for ON, ~~ for WITH, "
        'lag(y) for y&1, and y ~ rv("s")*x for s | y ON x.'
    ),
}
OPERATOR = re.compile(r"=\s*~|<~|~\*~|~~|~|:=|==|<=?|>=?|\||%")
IS_NAME = re.compile(NAME).fullmatch
IS_NUMBER = re.compile(rf"[+-]?{NUMBER}").fullmatch
CALL = re.compile(rf"({NAME})\s*\((.*)\)", re.DOTALL)
QUOTED = re.compile(rf"""(["'])({NAME})\1""")
LAGGED = re.compile(rf"lag\s*\(\s*({NAME})\s*(?:,\s*([0-9]{{1,9}})\s*)?\)")
# What only some engines support, and what the others say when they meet it.
EXTENSIONS = {
    "groups": "groups, with 'group:' or c(), are not supported by this engine.",
    "constraints": "constraints are not supported here. Tie parameters with labels.",
    "lag": 'lag() is not supported by this engine. Use engine = "statespace" or "dsem".',
    "rv": "random slopes, rv(), are not supported by this engine. For a regression use "
    'engine = "mixed", and for time series "dsem".',
}
Allowed = frozenset[str]


def need(extension: str, allowed: Allowed) -> None:
    if extension not in allowed:
        raise InputError(EXTENSIONS[extension])


@lru_cache(maxsize=4096)  # the cells of a grid repeat most of their lines
def relations(
    statement: str, level: int, line: int, group: str, allowed: Allowed
) -> list[Parameter]:
    for pattern, remedy in SLIPS.items():
        if re.search(pattern, statement):
            raise InputError(remedy)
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
    terms = [_term(term, op, allowed) for term in _split(right, "+")]
    return [
        Parameter(_name(lhs), op, rhs, level, line, group=group, **modifiers)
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


def _term(text: str, op: str, allowed: Allowed) -> tuple[str, str, dict[str, Any]]:
    *prefixes, variable = _split(text, "*")
    modifiers: dict[str, Any] = {}
    for key, value in (_modifier(prefix, allowed) for prefix in prefixes):
        if key == "by_group":
            modifiers[key] = (*modifiers.get(key, ()), value)
        elif modifiers.setdefault(key, value) != value:
            raise InputError(f"'{text}' has two modifiers of one kind. Keep one.")
    if op == "~" and variable == "0" and not modifiers:
        return "~1", "", {"value": 0.0}
    if "freed" in modifiers and "value" in modifiers:
        raise InputError(f"'{text}' is both free (NA) and fixed. Keep one.")
    if re.match(r"lag\s*\(", variable):
        need("lag", allowed)
        lagged = LAGGED.fullmatch(variable)
        if op != "~" or not lagged or not 1 <= int(lagged[2] or 1) <= MAX_LAG:
            raise InputError(
                f"write a lag as a predictor, 'f ~ lag(f)' or 'f ~ lag(f, 2)', up to {MAX_LAG}."
            )
        return op, lagged[1], modifiers | {"lag": int(lagged[2] or 1)}
    return (
        ("~1", "", modifiers) if (op, variable) == ("~", "1") else (op, _name(variable), modifiers)
    )


def _modifier(text: str, allowed: Allowed) -> Modifier:
    """Return the field of Parameter that a modifier sets, and its value."""
    call = CALL.fullmatch(text)
    if text == "NA":
        return "freed", True
    if IS_NAME(text):
        return "label", text
    if quoted := QUOTED.fullmatch(call[2].strip() if call and call[1] == "label" else text):
        return "label", quoted[2]
    if call and call[1] == "c":
        need("groups", allowed)
        return "by_group", tuple(_modifier(each, frozenset()) for each in _split(call[2], ","))
    if call and call[1] == "rv":
        need("rv", allowed)
        if not (quoted := QUOTED.fullmatch(call[2].strip())):
            raise InputError('name the random effect in quotes, as in rv("slope").')
        return "random", quoted[2]
    if call and call[1] in ("start", "lower", "upper"):
        if call[1] != "start":
            need("constraints", allowed)
        if (inner := CALL.fullmatch(call[2].strip())) and inner[1] == "c":
            need("groups", allowed)
            return "by_group", tuple((call[1], _constant(x)) for x in _split(inner[2], ","))
        return call[1], _constant(call[2])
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
