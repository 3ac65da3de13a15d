"""Read what stands before `*` or `?`: a value, label, start or bound, or one for each group."""

import math
import re
from collections.abc import Iterator

from simstudy.core import InputError
from simstudy.models.expression import parse_function
from simstudy.models.formula.grammar import NAME, NUMBER
from simstudy.models.lavaan.syntax.parameters import Modifier
from simstudy.models.lavaan.syntax.statements import QUOTES

MAX_REPEATS = 1000
IS_NAME = re.compile(NAME).fullmatch
IS_NUMBER = re.compile(rf"[+-]?{NUMBER}").fullmatch
IS_NA = re.compile(r"NA|NA_real_|as\.numeric\s*\(\s*NA\s*\)").fullmatch
IS_QUOTED = re.compile(QUOTES).fullmatch
CALL = re.compile(rf"({NAME})\s*\((.*)\)", re.DOTALL)
PART = re.compile(rf"{QUOTES}|{NAME}|{NUMBER}|\S")
NOTHING: Modifier = ("label", None)  # for the group that c("a", "") passes over
# What only some engines support, and what the others say when they meet it.
EXTENSIONS = {
    "groups": "groups, with 'group:' or c(), are not supported by this engine.",
    "constraints": "constraints are not supported here. Tie parameters with labels.",
    "lag": 'lag() is not supported by this engine. Use engine = "statespace" or "dsem".',
    "rv": "random slopes, rv(), are not supported by this engine. For two-level models use "
    'engine = "sem" or "mixed", and for time series "dsem".',
    "whole": 'whole() is not supported by this engine, but by engine = "sem".',
    "products": "products of variables, such as x:z, are supported in sem models, but not in sem "
    'populations or time series. To draw an interaction use a population of engine = "mixed", or '
    "a function. To fit one here, give the data a column that holds the product.",
    "ordinal": "thresholds, '|', and scaling factors, '~*~', of ordinal items are for sem models "
    "only. A sem population has the settings categories and thresholds.",
    "sites": 'a third level is not supported by this engine. Use engine = "sem" or "mixed".',
    "phantoms": "a factor without indicators is not supported by this engine.",
}
Allowed = frozenset[str]


def need(extension: str, allowed: Allowed) -> None:
    if extension not in allowed:
        raise InputError(EXTENSIONS[extension])


def outside_brackets(text: str) -> Iterator[re.Match[str]]:
    """Yield the names, numbers and signs that no bracket holds, and the closing brackets."""
    depth = 0
    for token in PART.finditer(text):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == 0:
            yield token
    if depth:
        raise InputError("the brackets do not match.")


def split(text: str, separators: str) -> Iterator[tuple[str, str]]:
    """Yield the parts between separators, each with the one that follows it."""
    start = 0
    for token in outside_brackets(text):
        if token[0] in separators:
            yield text[start : token.start()].strip(), token[0]
            start = token.end()
    yield text[start:].strip(), ""


def modifier(text: str, allowed: Allowed) -> Modifier:
    """Return the field of Parameter that a modifier sets, and its value."""
    call = CALL.fullmatch(text)
    kind = call[1] if call else ""
    if call and kind == "rv":
        need("rv", allowed)
        if not (IS_QUOTED(name := call[2].strip()) and IS_NAME(name[1:-1])):
            raise InputError('name the random effect in quotes, as in rv("slope").')
        return "random", name[1:-1]
    if kind == "prior":
        raise InputError("priors in the syntax, as blavaan has them, are not supported.")
    if call and kind in ("start", "lower", "upper"):
        if kind != "start":
            need("constraints", allowed)
        each = [NOTHING if IS_NA(x) else (kind, constant(x)) for x in _entries(call[2])]
    elif call and kind in ("label", "equal"):
        each = [_label(entry, allowed) for entry in _entries(call[2])]
    else:
        entries = _entries(call[2] if call and kind == "fixed" else text) if call else [text]
        each = [_value_or_label(entry, allowed) for entry in entries]
        if any(field == "label" for field, _ in each):  # among labels, NA is the lack of one
            each = [NOTHING if own[0] == "freed" else own for own in each]
    if len(each) == 1:
        return each[0]
    need("groups", allowed)
    return "by_group", tuple(each)


def _entries(text: str, depth: int = 0) -> list[str]:
    """Return the entries of a list, with c() and rep() written out."""
    entries: list[str] = []
    for part, _ in split(text, ","):
        call = CALL.fullmatch(part)
        if not call or call[1] not in ("c", "rep") or depth > 3:
            entries.append(part)
        elif call[1] == "c":
            entries += _entries(call[2], depth + 1)
        else:
            repeated = re.fullmatch(r"(.*),\s*(?:times\s*=\s*)?([1-9][0-9]{0,2})\s*", call[2])
            if not repeated:
                raise InputError("write rep() with a value and a count, as in rep(1, 3).")
            entries += _entries(repeated[1], depth + 1) * int(repeated[2])
        if len(entries) > MAX_REPEATS:
            raise InputError(f"a modifier has over {MAX_REPEATS} entries. Give one for each group.")
    return entries


def _label(text: str, allowed: Allowed) -> Modifier:
    if IS_NA(text):
        return NOTHING
    if not (IS_NAME(text) or IS_QUOTED(text)):
        raise InputError(f'{text} is not a label. Write it in quotes, as in label("a").')
    label = text if IS_NAME(text) else text[1:-1].strip()
    if "~" in label:  # another parameter's name
        need("constraints", allowed)
    return "label", label or None


def _value_or_label(text: str, allowed: Allowed) -> Modifier:
    if IS_NA(text):
        return "freed", True
    if IS_NAME(text) or IS_QUOTED(text):
        return _label(text, allowed)
    if re.fullmatch(rf"-\s*{NAME}", text):
        raise InputError(
            f"the label in '{text}' cannot have a sign. Give the parameter a label of its own, "
            f"and add a line such as 'b == {text}'."
        )
    return "value", constant(text)


def constant(text: str) -> float:
    if not text:
        raise InputError("a modifier is missing. Look for a stray *, ? or comma.")
    if IS_NUMBER(text):
        value = float(text)
    else:
        expression = parse_function(text, knows_pi=True)
        value = math.nan if expression.names else float(expression({}))
    if not math.isfinite(value):
        raise InputError(
            f"'{text}' is not a number or a label. Join terms with +, and state a function of "
            "labels in a line with := or ==."
        )
    return value
