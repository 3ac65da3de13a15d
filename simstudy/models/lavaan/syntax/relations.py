"""Read one statement with =~, ~ or ~~ into its parameters."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from simstudy.core import InputError
from simstudy.models.formula.grammar import NAME, NUMBER
from simstudy.models.lavaan.syntax.modifiers import (
    CALL,
    IS_NAME,
    Allowed,
    modifier,
    need,
    outside_brackets,
    split,
)
from simstudy.models.lavaan.syntax.ordinal import SCALE, THRESHOLD
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.statements import OPERATOR, unquoted

MAX_LAG = 50
# Statements that are not valid, and show what was meant.
SLIPS = {
    r"\([^()]*\|[^()]*\)": 'this is an lme4 formula. Use engine = "mixed".',
    r"(?i)^\s*(level|group)\s+\w+\s*:?$": "a block's heading needs a colon, as in 'level: 2'.",
    r"~=": "the operator is the wrong way round. Write =~.",
    r"^[^~=]*~\s*-?\d*\.\d*[1-9]\s*$": "an intercept's value needs *1, as in 'y ~ 0.3*1'.",
    r"(?i)%(within|between)%|\w\s+(on|by|with)\s+\w|\w&\d": (
        "this is Mplus's syntax. Write 'level: 1' for %WITHIN%, =~ for BY, ~ for ON, ~~ for WITH, "
        'lag(y) for y&1, and y ~ rv("s")*x for s | y ON x.'
    ),
    r"(?<![\w.])efa\s*\(": "exploratory factor blocks, efa(), are not supported.",
    r"(?<![\w.])[0-9]+,[0-9]+\s*\*": "a number has a decimal comma. Write a point, as in 0.7.",
}
UNSUPPORTED = {
    "<~": "formative factors (composites), '<~', are not supported.",
    "|~": "instrumental variables, '|~', are not supported.",
}
LAGGED = re.compile(rf"lag\s*\(\s*({NAME})\s*(?:,\s*([0-9]{{1,9}})\s*)?\)")
WHOLE = re.compile(rf"whole\s*\(\s*({NAME})\s*\)")
IS_PRODUCT = re.compile(rf"{NAME}(\s*:\s*{NAME})+").fullmatch
ENDS_A_TERM = re.compile(
    rf"(?:^|[*?])\s*(?:{NAME}(?:\s*:\s*{NAME})*|(?:lag|whole)\s*\(.*\))$|[*?]\s*1$"
)


class Term(NamedTuple):
    variable: str
    modifiers: dict[str, Any]


@lru_cache(maxsize=4096)  # the cells of a grid repeat most of their lines
def relations(
    statement: str, level: int, line: int, group: str, allowed: Allowed
) -> list[Parameter]:
    operator = _operator(unquoted(statement), allowed)
    left, right = statement[: operator.start()], statement[operator.end() :]
    op = "".join(operator[0].split())
    names = [_variable(name, allowed) for name, _ in split(left, "+")]
    terms = [_term(text, op, allowed) for text in _summands(right)]
    if not terms:
        raise InputError(f"a variable name is missing after {op}.")
    return [
        _parameter(Parameter(lhs, op, variable, level, line, group=group, **modifiers), allowed)
        for lhs in names
        for variable, modifiers in terms
    ]


def _operator(statement: str, allowed: Allowed) -> re.Match[str]:
    for pattern, remedy in SLIPS.items():
        if re.search(pattern, statement):
            raise InputError(remedy)
    operators = list(OPERATOR.finditer(statement))
    if not operators:
        raise InputError(
            "there is no operator. Use =~, ~, ~~, := or ==, or end the line above with +."
        )
    for found in operators:
        if found[0] in (THRESHOLD, SCALE):
            need("ordinal", allowed)
        elif "".join(found[0].split()) not in ("=~", "~", "~~"):
            raise InputError(
                UNSUPPORTED.get(found[0])
                or f"the operator '{found[0]}' is not supported. Use =~, ~, ~~ or :=."
            )
    if len(operators) > 1:
        raise InputError("there are two operators. Put each statement on a line of its own.")
    return operators[0]


def _summands(text: str) -> Iterator[str]:
    """Split at each +, and before a - that follows a whole term. A spare + is passed over."""
    start = 0
    for token in outside_brackets(text):
        end = token.start()
        if token[0] == "+" or (
            token[0] == "-" and ENDS_A_TERM.search(text[max(start, end - 500) : end].strip())
        ):
            yield from filter(None, [text[start:end].strip()])
            start = end + (token[0] == "+")
    yield from filter(None, [text[start:].strip()])


def _variable(text: str, allowed: Allowed) -> str:
    if IS_NAME(text):
        return text
    if IS_PRODUCT(text):
        need("products", allowed)
        if text.count(":") > 1:
            raise InputError(
                f"'{text}' is a product of more than two variables. Make it a column, as in "
                'derive = { xzw = "x * z * w" }, and use that name.'
            )
        return "".join(text.split())
    if not text:
        raise InputError("a variable name is missing. Look for a stray + or *.")
    if call := CALL.match(text):
        raise InputError(f"{call[1]}() is not supported. Use the name of a column that holds it.")
    if re.fullmatch(r"-\s*1", text):
        raise InputError("'- 1' is not lavaan's way to drop an intercept. Write '+ 0*1'.")
    if re.search(r"[-/^]", text):
        raise InputError(
            f"'{text}' is not a variable name. Arithmetic on variables needs a column of its own, "
            "and a negative value its number, as in -1*x."
        )
    raise InputError(
        f"'{text}' is not a variable name. Names have letters, digits, _ and . only. Join them "
        "with +, and put a value before its variable, as in 0.7*name."
    )


def _term(text: str, op: str, allowed: Allowed) -> Term:
    *prefixes, (variable, _) = split(text, "*?")
    modifiers: dict[str, Any] = {}
    if op == "~" and prefixes and re.match(rf"-?\s*{NUMBER}\s+-", text):
        raise InputError(
            f"'{text}' may be an intercept and a slope, or one slope. Write an intercept as in "
            "'2*1 - 0.3*x', and a difference in brackets."
        )
    for prefix, sign in prefixes:
        key, value = modifier(f"start({prefix})" if sign == "?" else prefix, allowed)
        if key == "by_group":
            modifiers[key] = (*modifiers.get(key, ()), value)
        elif value is not None and modifiers.setdefault(key, value) != value:
            raise InputError(f"'{text}' has two modifiers of one kind. Keep one.")
    if "freed" in modifiers and "value" in modifiers:
        raise InputError(f"'{text}' is both free (NA) and fixed. Keep one.")
    if re.match(r"lag\s*\(", variable):
        need("lag", allowed)
        lagged = LAGGED.fullmatch(variable)
        if op != "~" or not lagged or not 1 <= int(lagged[2] or 1) <= MAX_LAG:
            raise InputError(
                f"write a lag as a predictor, 'f ~ lag(f)' or 'f ~ lag(f, 2)', up to {MAX_LAG}."
            )
        return Term(lagged[1], modifiers | {"lag": int(lagged[2] or 1)})
    if whole := WHOLE.fullmatch(variable):
        need("whole", allowed)
        return Term(f"whole({whole[1]})", modifiers)
    if (op, variable) == ("~", "1") or (variable == "0" and op != "~~" and not modifiers):
        return Term(variable, modifiers)
    return Term(_variable(variable, allowed), modifiers)


def _parameter(row: Parameter, allowed: Allowed) -> Parameter:
    """Give `y ~ 1`, `y ~ 0` and `f =~ 0` their meanings."""
    if row.rhs == "0":
        row = row._replace(rhs=row.lhs if row.op == "=~" else "1", value=0.0)
    if row.is_phantom:
        need("phantoms", allowed)
    elif row.op == "=~" and row.lhs == row.rhs:
        raise InputError(f"'{row.lhs}' cannot depend on itself. Remove that term.")
    return row._replace(op="~1", rhs="") if row.rhs == "1" else row
