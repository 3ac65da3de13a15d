"""Read lavaan syntax into the parameters that it states. Defaults come in `table`."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from simstudy.core import InputError
from simstudy.syntax.expression import NAME, NUMBER, TOKEN, Expression, parse_expression

MAX_CHARACTERS = 1_000_000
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
COMMENT = re.compile("[#!]")
BLOCK = re.compile(r"(level|group|block|class)\s*:(?!=)\s*(.*)", re.IGNORECASE | re.DOTALL)
# A group's label is text, even where it looks like a number.
SPELLED = re.compile(rf"(?im:(?:^|(?<=;)) ?group ?:(?!=)[^;\n]*)|{TOKEN.pattern}")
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
Modifier = tuple[str, Any]  # a field of Parameter, and its value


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
    lag: int = 0  # of `rhs`, in a regression
    random: str | None = None  # the name given by rv()
    lower: float | None = None
    upper: float | None = None
    group: str = ""  # the label of its group, or the name of its `group:` block
    by_group: tuple[tuple[Modifier, ...], ...] = ()  # each c(), until groups are known

    @property
    def term(self) -> str:
        """The right-hand side as it is written, with its lag."""
        order = f",{self.lag}" if self.lag > 1 else ""
        return f"lag({self.rhs}{order})" if self.lag else self.rhs

    @property
    def name(self) -> str:
        group = f".g{''.join(self.group.split())}" if self.group else ""
        return f"{self.lhs}{self.op}{self.term}{'.l2' if self.level == 2 else ''}{group}"

    @property
    def key(self) -> tuple[int, str, str, str]:
        """Its place within a group: equal for `a ~~ b` and `b ~~ a`, and `f =~ y` and `y ~ f`."""
        if self.op == "~~" and self.lhs > self.rhs:
            return self.level, "~~", self.rhs, self.lhs
        if self.op == "=~":
            return self.level, "~", self.rhs, self.lhs
        return self.level, self.op, self.lhs, self.term

    @property
    def is_variance(self) -> bool:
        return self.op == "~~" and self.lhs == self.rhs


class Definition(NamedTuple):
    """A `:=` line."""

    name: str
    expression: Expression
    line: int


class Constraint(NamedTuple):
    """A line with ==, < or >."""

    lhs: Expression
    op: str
    rhs: Expression
    line: int


class Syntax(NamedTuple):
    parameters: tuple[Parameter, ...]
    definitions: tuple[Definition, ...]
    levels: int  # how many `level:` blocks there are, in each group
    groups: tuple[str, ...] = ()  # the names of the `group:` blocks
    constraints: tuple[Constraint, ...] = ()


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
                _need("groups", allowed)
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
                _need("constraints", allowed)
                lhs, rhs = map(parse_expression, statement.split(sign[0], 1))
                constraints.append(Constraint(lhs, sign[0][0].replace("=", "=="), rhs, line))
            else:
                for new in _relations(statement, max(len(levels), 1), line, group, allowed):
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


def _need(extension: str, allowed: Allowed) -> None:
    if extension not in allowed:
        raise InputError(EXTENSIONS[extension])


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


@lru_cache(maxsize=4096)  # the cells of a grid repeat most of their lines
def _relations(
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
        _need("lag", allowed)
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
        _need("groups", allowed)
        return "by_group", tuple(_modifier(each, frozenset()) for each in _split(call[2], ","))
    if call and call[1] == "rv":
        _need("rv", allowed)
        if not (quoted := QUOTED.fullmatch(call[2].strip())):
            raise InputError('name the random effect in quotes, as in rv("slope").')
        return "random", quoted[2]
    if call and call[1] in ("start", "lower", "upper"):
        if call[1] != "start":
            _need("constraints", allowed)
        if (inner := CALL.fullmatch(call[2].strip())) and inner[1] == "c":
            _need("groups", allowed)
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


def merge(old: Parameter, new: Parameter) -> Parameter:
    """Combine two mentions of one parameter, as in `NA*y1 + l1*y1`."""
    if old.op != new.op:
        raise InputError(f"{new.name} is the same path as {old.name} on line {old.line}. Keep one.")
    merged = old._replace(freed=old.freed or new.freed, by_group=old.by_group + new.by_group)
    for field in ("value", "start", "label", "random", "lower", "upper"):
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
