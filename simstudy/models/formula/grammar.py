"""R's grammar, as formulas and expressions use it: text to a tree and back. No code is run."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import InputError

COLUMN, CONSTANT, TEXT, EMPTY = "<column>", "<constant>", "<text>", "<empty>"
NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
QUOTED = r"""`[^`]+`|"[^"]*"|'[^']*'"""
TOKEN = re.compile(rf"{QUOTED}|{NUMBER}L?|{NAME}|%[^%\s]*%|\*\*|::|[<>=!]=|&&|\|\||\S")
# Tildes, minus signs, stars and quotes, as they are copied from a PDF.
TYPESET = {
    **dict.fromkeys("\u02dc\u223c", "~"),
    **dict.fromkeys("\u2212\u2013", "-"),
    "**": "^",
    "\u2217": "*",
}
CURLY = re.compile(rf"({QUOTED})|[\u201c\u2018]([^\u201d\u2019]*)[\u201d\u2019]")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
# How tightly each operator binds.
BINARY = {"~": 1, "|": 2, "||": 2, "&": 3, "&&": 3, **dict.fromkeys(COMPARISONS, 5), "+": 6, "-": 6}
BINARY |= {"*": 7, "/": 7, "%in%": 8, "%%": 8, "%/%": 8, ":": 9, "^": 11, "$": 12, "::": 12}
UNARY = {"!": 4, "+": 10, "-": 10}
# What R's arithmetic and its functions of one number compute.
OPERATORS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power}
ANGULAR = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
ELEMENTWISE: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "expm1")},
    **{name: getattr(np, name) for name in ("sqrt", "abs", "sign", "floor", "trunc", *ANGULAR)},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ANGULAR},
    "ceiling": np.ceil,
}


class Node(NamedTuple):
    """An operator or function with its arguments, or a column, constant or text with its value."""

    op: str
    args: tuple["Node", ...] = ()
    value: Any = None
    key: str = ""  # its name as an argument

    def walk(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.args[::-1]

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that it reads."""
        return tuple(dict.fromkeys(node.value for node in self.walk() if node.op == COLUMN))

    def __str__(self) -> str:
        """Spell it as R does in the name of a coefficient, but without spaces."""
        parts = [f"{arg.key}={arg}" if arg.key else str(arg) for arg in self.args]
        if self.op == COLUMN:
            return str(self.value) if re.fullmatch(NAME, self.value) else f"`{self.value}`"
        if self.op == CONSTANT:
            return min(f"{self.value:.15g}", _scientific(self.value), key=len)
        if self.op in (TEXT, EMPTY):
            return f'"{self.value}"' * (self.op == TEXT)
        if self.op == "[":
            return f"{parts[0]}[{','.join(parts[1:])}]"
        if self.op in BINARY or self.op in UNARY:
            return self.op.join(parts) if parts[1:] else self.op + parts[0]
        return f"{self.op.strip('(')}({','.join(parts)})"


def _scientific(number: float) -> str:
    return re.sub(r"\.?0*e", "e", f"{number:.14e}")


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        straight = CURLY.sub(lambda found: found[1] or f'"{found[2]}"', text)
        self.tokens = ["", *(TYPESET.get(t, t) for t in TOKEN.findall(straight)[::-1])]

    def unexpected(self, token: str) -> InputError:
        count = TOKEN.findall(self.text).count
        if count("(") != count(")") or count("[") != count("]"):
            return InputError(f"the brackets in '{self.text}' do not match. Correct them.")
        place = f"at '{token}'" if token else "at its end"
        return InputError(
            f"cannot read '{self.text}' {place}. Check the operators there, and put a column's "
            "name in backticks if it holds spaces or signs."
        )

    def expect(self, wanted: str) -> None:
        if (token := self.tokens.pop()) != wanted:
            raise self.unexpected(token)

    def expression(self, binding: int = 0) -> Node:
        left = self.operand()
        while (token := self.tokens[-1]) == "[" or BINARY.get(token, 0) > binding:
            self.tokens.pop()
            if token == "[":
                left = Node("[", (left, *self.arguments("]")))
            elif token == "::":
                left = Node("::", (left, self.operand()))
            else:
                left = Node(token, (left, self.expression(BINARY[token] - (token == "^"))))
        return left

    def operand(self) -> Node:
        token = self.tokens.pop()
        if token in UNARY:
            return Node(token, (self.expression(UNARY[token]),))
        if token == "(":
            inside = self.expression()
            self.expect(")")
            return Node("(", (inside,))
        if re.fullmatch(f"{NUMBER}L?", token):
            return Node(CONSTANT, value=float(token.removesuffix("L")))
        if re.fullmatch(QUOTED, token):
            return Node(COLUMN if token[0] == "`" else TEXT, value=token[1:-1])
        if not re.fullmatch(NAME, token):
            raise self.unexpected(token)
        if self.tokens[-1] != "(":
            return Node(COLUMN, value=token)
        self.tokens.pop()
        return Node(token, self.arguments(")"))

    def arguments(self, closing: str) -> tuple[Node, ...]:
        found: list[Node] = []
        while self.tokens[-1] != closing:
            key = ""
            if self.tokens[-2:-1] == ["="]:
                key, _ = self.tokens.pop(), self.tokens.pop()
            argument = Node(EMPTY) if self.tokens[-1] == "," else self.expression()
            found.append(argument._replace(key=key))
            if self.tokens[-1] != closing:
                self.expect(",")
        self.tokens.pop()
        return tuple(found)


def read(text: str) -> Node:
    reader = _Reader(text)
    tree = reader.expression()
    reader.expect("")
    return tree
