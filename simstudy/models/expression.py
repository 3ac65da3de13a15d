"""Arithmetic on named values, for `:=` and for placeholders. Nothing is passed to `eval`."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from simstudy.core.errors import InputError, check_known

NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
TOKEN = re.compile(rf"(?P<number>{NUMBER})|(?P<name>{NAME})|\*\*|\S")
MAX_TOKENS = 1000

OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
FUNCTIONS: dict[str, np.ufunc] = {
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "abs": np.abs,
    "tanh": np.tanh,
    "atanh": np.arctanh,
    "round": np.rint,
    "floor": np.floor,
    "ceiling": np.ceil,
    "min": np.minimum,
    "max": np.maximum,
}

Step = float | str | np.ufunc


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


class Call(NamedTuple):
    """A function that is yet to be looked up."""

    name: str
    keywords: tuple[str, ...]  # one for each argument, empty if it has none


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> Expression:
    """Parse + - * / ^, brackets and the calls in FUNCTIONS. Names may hold dots, as in R."""
    steps = (_function(step) if isinstance(step, Call) else step for step in postfix(text))
    return Expression(text.strip(), tuple(steps))


def postfix(text: str) -> list[Step | Call]:
    tokens = list(TOKEN.finditer(text))
    if len(tokens) > MAX_TOKENS:
        raise InputError(f"an expression has over {MAX_TOKENS} parts. Split it into several.")
    # Python's parser sees stand-ins, so that `lambda` and `a.1` are names like any other.
    atoms = {f"t{i}": token for i, token in enumerate(tokens) if token.lastgroup}
    source = " ".join(f"t{i}" if t.lastgroup else t[0] for i, t in enumerate(tokens))
    unreadable = InputError(
        f"cannot read the expression '{text.strip()}'. Use numbers, names, + - * / ^, "
        f"brackets and the functions {', '.join(FUNCTIONS)}."
    )
    try:
        pending: list[ast.expr] = [ast.parse(source.replace("^", "**"), mode="eval").body]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise unreadable from None
    steps: list[Step | Call] = []
    while pending:
        match pending.pop():
            case ast.Name(id=atom) if atom in atoms:
                steps.append(float(atoms[atom][0]) if atoms[atom]["number"] else atoms[atom][0])
            case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
                steps.append(OPERATORS[type(op)])
                pending += [left, right]
            case ast.UnaryOp(op=sign, operand=operand) if type(sign) in OPERATORS:
                steps.append(OPERATORS[type(sign)])
                pending.append(operand)
            case ast.Call(func=ast.Name(id=atom), args=arguments, keywords=named) if all(
                name in atoms for name in (atom, *(own.arg for own in named))
            ):
                keywords = [atoms[str(own.arg)][0] for own in named]
                steps.append(Call(atoms[atom][0], (*[""] * len(arguments), *keywords)))
                pending += [*arguments, *(own.value for own in named)]
            case _:
                raise unreadable
    return steps[::-1]


def _function(call: Call) -> np.ufunc:
    name, arguments = call.name, len(call.keywords)
    check_known(name, FUNCTIONS, f"the function '{name}' is not supported.")
    if any(call.keywords):
        raise InputError(f"{name}() takes no named argument.")
    if arguments != FUNCTIONS[name].nin:
        raise InputError(f"{name}() takes {FUNCTIONS[name].nin} argument(s), not {arguments}.")
    return FUNCTIONS[name]
