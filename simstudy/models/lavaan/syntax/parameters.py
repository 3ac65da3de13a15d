"""What syntax states: parameters, definitions and constraints."""

from typing import Any, NamedTuple

from simstudy.core import InputError
from simstudy.models.expression import Expression

LEVELS = ("within", "between", "site")
Key = tuple[int, str, str, str]  # of a row within its group
Modifier = tuple[str, Any]  # a field of Parameter, and its value


class Parameter(NamedTuple):
    """One row of a parameter table."""

    lhs: str
    op: str  # =~, ~, ~~, ~1, or for ordinal items | and ~*~
    rhs: str
    level: int  # from 1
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
        level = f".l{self.level}" if self.level > 1 else ""
        return f"{self.lhs}{self.op}{self.term}{level}{group_suffix(self.group)}"

    @property
    def ends(self) -> tuple[str, str]:
        """Its variables, the outcome first if it is a path. An intercept or threshold has one."""
        if self.op == "|":
            return self.lhs, ""
        return (self.rhs, self.lhs) if self.op == "=~" else (self.lhs, self.rhs)

    def fault(self, text: str) -> InputError:
        return InputError(f"line {self.line} of the syntax: {text}")

    def written(self, *modifiers: str) -> str:
        """Return it as a line of syntax, with a term for each of `modifiers`, such as '0.5*'."""
        terms = " + ".join(f"{modifier}{self.term or 1}" for modifier in modifiers)
        return f"{self.lhs} {self.op.rstrip('1')} {terms}"

    @property
    def key(self) -> Key:
        """Its place within a group: equal for `a ~~ b` and `b ~~ a`, and `f =~ y` and `y ~ f`."""
        if self.op == "~~" and self.lhs > self.rhs:
            return self.level, "~~", self.rhs, self.lhs
        if self.op == "=~":
            return self.level, "~", self.rhs, self.lhs
        return self.level, self.op, self.lhs, self.term

    @property
    def is_variance(self) -> bool:
        return self.op == "~~" and self.lhs == self.rhs

    @property
    def is_phantom(self) -> bool:
        """Whether it is `f =~ 0`, which only declares a factor. lavaan lists it as f=~f too."""
        return self.op == "=~" and self.lhs == self.rhs and self.value == 0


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


def group_suffix(label: str) -> str:
    """Return what ends the names of a group's parameters."""
    return f".g{''.join(label.split())}" if label else ""
