"""R's arithmetic on named values, for `:=`, constraints, modifiers, `derive` and placeholders.

Each call is written out as plain arithmetic, so it is evaluated for all replications at once.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from simstudy.core.errors import InputError, check_known, suggest
from simstudy.models.formula import grammar
from simstudy.models.formula.grammar import COLUMN, CONSTANT, NAME, OPERATORS, TOKEN, Node, read

MAX_TOKENS = 1000

SIGNS = {"+": np.positive, "-": np.negative}
ROUNDING = ("round", "floor", "ceiling")
# Those that `derive` and placeholders may call.
FUNCTIONS = ("sqrt", "exp", "log", "abs", "tanh", "atanh", *ROUNDING, "min", "max")

Step = float | str | np.ufunc
Steps = tuple[Step, ...]
Vector = list[Steps]

MAX_STEPS = 20_000
ELEMENTARY: dict[str, np.ufunc] = {**grammar.ELEMENTWISE, "round": np.rint, "atan2": np.arctan2}
ELEMENTARY |= {"min": np.minimum, "max": np.maximum}
SPECIAL = {"gamma": "gamma", "lgamma": "gammaln", ".ndtr": "ndtr", ".ndtri": "ndtri"}  # scipy's
FOLDS = {
    **{"sum": np.add, "prod": np.multiply},
    **{"min": np.minimum, "max": np.maximum, "pmin": np.minimum, "pmax": np.maximum},
}
# R's arguments, with their defaults, and the formula in them.
FORMULAS: dict[str, tuple[dict[str, float | None], str]] = {
    "log": ({"x": None, "base": math.e}, "log2(x) / log2(base)"),
    "round": ({"x": None, "digits": 0}, "round(x * 10^digits) / 10^digits"),
    "mean": ({"x": None}, "sum(x) / length(x)"),
    "var": ({"x": None}, "sum((x - mean(x))^2) / (length(x) - 1)"),
    "sd": ({"x": None}, "sqrt(var(x))"),
    "pnorm": (
        {"q": None, "mean": 0, "sd": 1, "lower.tail": 1},
        ".ndtr((2 * lower.tail - 1) * (q - mean) / sd)",
    ),
    "qnorm": (
        {"p": None, "mean": 0, "sd": 1, "lower.tail": 1},
        "mean + (2 * lower.tail - 1) * sd * .ndtri(p)",
    ),
    "dnorm": (
        {"x": None, "mean": 0, "sd": 1},
        "exp(-((x - mean) / sd)^2 / 2) / (sd * sqrt(2 * pi))",
    ),
    "plogis": ({"q": None, "location": 0, "scale": 1}, "1 / (1 + exp((location - q) / scale))"),
    "qlogis": ({"p": None, "location": 0, "scale": 1}, "location + scale * log(p / (1 - p))"),
}
INFIX = {"add": ("+", 1), "subtract": ("-", 1), "multiply": ("*", 2), "divide": ("/", 2)}
R_NAMES = {
    **{function.__name__: name for name, function in ELEMENTARY.items()},
    **{"ndtr": "pnorm", "ndtri": "qnorm", "gamma": "gamma", "gammaln": "lgamma"},
    **{"negative": "-", "positive": "", "minimum": "pmin", "maximum": "pmax"},
}
TRUTHS = {"TRUE": 1.0, "T": 1.0, "FALSE": 0.0, "F": 0.0}
PI: dict[str, Vector] = {"pi": [(math.pi,)]}
KNOWN = sorted(n for n in {*ELEMENTARY, *SPECIAL, *FOLDS, *FORMULAS, "c", "length"} if n[0] != ".")


@dataclass(frozen=True)
class Expression:
    """A parsed expression, held in postfix order: numbers, names and functions."""

    text: str
    steps: tuple[Step, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step for step in self.steps if isinstance(step, str)))

    def __call__(self, values: Mapping[str, Any]) -> Any:
        """Evaluate on numbers or arrays. What is undefined comes out NaN or infinite."""
        stack: list[Any] = []
        with np.errstate(all="ignore"):
            for step in self.steps:
                if isinstance(step, np.ufunc):
                    stack[-step.nin :] = [step(*stack[-step.nin :], dtype=float)]
                else:
                    stack.append(values[step] if isinstance(step, str) else step)
        return stack[0]


@lru_cache(maxsize=4096)
def parse_function(text: str, knows_pi: bool = False) -> Expression:
    """Parse a function of parameters. `pi` is a label like any other, unless `knows_pi`."""
    steps, *others = _written_out(text, PI if knows_pi else {})
    if others:
        raise InputError(f"'{text.strip()}' has several values. Write one line for each.")
    return Expression(text.strip(), steps)


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> Expression:
    """Parse + - * / ^, brackets and FUNCTIONS, of which none sums up a column's values."""
    for op, arguments, *_ in _postfix(text):
        if re.fullmatch(NAME, op):
            check_known(op, FUNCTIONS, f"the function '{op}' is not supported.")
            if len(arguments) != ELEMENTARY[op].nin or any(own.key for own in arguments):
                raise InputError(f"{op}() takes {ELEMENTARY[op].nin} argument(s), without names.")
    return parse_function(text)


def _postfix(text: str) -> list[Node]:
    """Return the nodes of an expression, each after its arguments."""
    if len(TOKEN.findall(text)) > MAX_TOKENS:
        raise InputError(f"an expression has over {MAX_TOKENS} parts. Split it into several.")
    with suppress(InputError, RecursionError):
        pending, nodes = [read(text)], []
        while pending:
            nodes.append(pending.pop())
            pending += nodes[-1].args
        known = COLUMN, CONSTANT, "(", *OPERATORS
        if all(node.op in known or re.fullmatch(NAME, node.op) for node in nodes):
            return [node for node in reversed(nodes) if node.op != "("]
    raise InputError(
        f"cannot read the expression '{text.strip()}'. Use numbers, names, + - * / ^, "
        f"brackets and the functions {', '.join(FUNCTIONS)}."
    )


def _written_out(text: str, given: dict[str, Vector]) -> Vector:
    stack: list[Vector] = []
    for node in _postfix(text):
        arguments = [stack.pop() for _ in node.args][::-1]
        if node.op in (COLUMN, CONSTANT):
            stack.append(given.get(node.value, [(node.value,)]))
        elif node.op in OPERATORS:
            stack.append(_elementwise((OPERATORS if arguments[1:] else SIGNS)[node.op], arguments))
        else:
            stack.append(_call(node.op, [own.key for own in node.args], arguments))
        _check_size(sum(map(len, stack[-1])))
    return stack[0]


def _check_size(steps: int) -> None:
    if steps > MAX_STEPS:
        raise InputError("the expression is too long. Split it into several.")


def _elementwise(function: np.ufunc, arguments: Sequence[Vector]) -> Vector:
    length = max(map(len, arguments))
    if any(len(vector) not in (1, length) for vector in arguments):
        raise InputError("two vectors differ in length. Give each c() as many entries.")
    recycled = [vector * (length // len(vector)) for vector in arguments]
    _check_size(sum(len(steps) for vector in recycled for steps in vector))
    return [(*sum(parts, ()), function) for parts in zip(*recycled, strict=True)]


def _call(name: str, keywords: list[str], arguments: list[Vector]) -> Vector:
    values = [steps for vector in arguments for steps in vector]
    if name not in KNOWN and name not in SPECIAL:
        raise InputError(f"the function '{name}' is not supported. Use {', '.join(KNOWN)}.")
    if name in FORMULAS and (name not in ELEMENTARY or keywords != [""]):
        return _written_out(FORMULAS[name][1], PI | _matched(name, keywords, arguments))
    if not values or any(keywords):
        raise InputError(f"{name}() takes one or more values, and no named argument.")
    if name == "c":
        return values
    if name == "length":
        return [(float(len(values)),)]
    if name in ("pmin", "pmax"):
        return reduce(lambda a, b: _elementwise(FOLDS[name], [a, b]), arguments)
    if name in FOLDS:
        return [reduce(lambda a, b: (*a, *b, FOLDS[name]), values)]
    if name in SPECIAL:
        from scipy import special

        function = getattr(special, SPECIAL[name])
    else:
        function = ELEMENTARY[name]
    if len(arguments) != function.nin:
        raise InputError(f"{name}() takes {function.nin} argument(s), not {len(arguments)}.")
    return _elementwise(function, arguments)


def _matched(name: str, keywords: list[str], arguments: list[Vector]) -> dict[str, Vector]:
    """Match arguments as R does: by name, and the rest in order."""
    defaults = FORMULAS[name][0]
    pairs = list(zip(keywords, arguments, strict=True))
    given = {key: vector for key, vector in pairs if key}
    for key in given.keys() - defaults.keys():
        raise InputError(f"{name}() has no argument '{key}' here. {suggest(key, defaults)}")
    unnamed = [vector for key, vector in pairs if not key]
    given |= zip([key for key in defaults if key not in given], unnamed, strict=False)
    usual: dict[str, Vector] = {k: [(float(v),)] for k, v in defaults.items() if v is not None}
    whole = usual | given
    if len(given) < len(arguments) or len(whole) < len(defaults):
        several = f" Write several values as {name}(c(a, b))." * (len(defaults) == 1)
        raise InputError(f"write {name}({', '.join(defaults)}).{several}")
    if "lower.tail" in given:
        if (tail := str(given["lower.tail"][0][-1])) not in TRUTHS:
            raise InputError("lower.tail must be TRUE or FALSE.")
        whole["lower.tail"] = [(TRUTHS[tail],)]
    return whole


def r_code(expression: Expression, values: Mapping[str, float | str]) -> str:
    """Write an expression in R's plainest terms, with numbers or code for the names in `values`."""
    stack: list[tuple[str, int]] = []  # each operand's code, and how tightly it binds

    def operand(least: int) -> str:
        code, binding = stack.pop()
        return code if binding >= least else f"({code})"

    for step in expression.steps:
        if not isinstance(step, np.ufunc):
            code = str(values.get(step, step) if isinstance(step, str) else step)
            stack.append((code, 0 if code.startswith("-") else 4))
        elif step is np.power:
            exponent = operand(4)
            stack.append((f"{operand(4)}^{exponent}", 3))
        elif step.__name__ in INFIX:
            sign, binding = INFIX[step.__name__]
            right = operand(binding + 1)
            stack.append((f"{operand(binding)} {sign} {right}", binding))
        else:
            name, arguments = R_NAMES[step.__name__], [operand(0) for _ in range(step.nin)]
            stack.append((f"{name}({', '.join(arguments[::-1])})", 0 if name == "-" else 4))
    return stack[0][0]
