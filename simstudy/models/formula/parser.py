"""Read an lme4 formula, and expand its operators as R does. No part of it is run as code."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from simstudy.core import InputError
from simstudy.models.formula.functions import FACTORS, STATISTICS, columns_of_call, grouping_of
from simstudy.models.formula.grammar import COLUMN, CONSTANT, NAME, QUOTED, Node, read

RESIDUAL = "Residual"
MAX_LENGTH, MAX_TERMS, MAX_GROUPINGS = 4000, 300, 12
VARIABLE = re.compile(rf"`[^`]+`|{NAME}")
BARS = ("|", "||")
EXAMPLE = "as in y ~ x + (1 + x | org/team)"


@dataclass(frozen=True)
class Atom:
    """A column of the data, or a function of columns."""

    name: str
    tree: Node  # in primitive operations, so that it is the same however it was spelt

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def is_factor(self) -> bool:
        """Whether it is one whatever the data hold."""
        return self.tree.op in FACTORS

    @property
    def column(self) -> str | None:
        """The column that it shows unchanged, as numbers or as a factor, if there is one."""
        tree = self.tree
        inner = tree.args[0] if tree.op == "factor" and tree.value is None else tree
        return inner.value if inner.op == COLUMN else None

    @property
    def powers(self) -> dict[str, Node]:
        """The columns of a polynomial, by the endings of their names."""
        columns = self.tree.args if self.tree.op == "cbind" else ()
        return {str(k): column for k, column in enumerate(columns, 1)}

    @cached_property
    def is_statistic(self) -> bool:
        """Whether a row's value depends on the other rows."""
        return any(node.op in STATISTICS for node in self.tree.walk())

    @cached_property
    def within(self) -> tuple[str, ...]:
        """The columns in whose units it takes a statistic."""
        statistics = (node for node in self.tree.walk() if node.op in STATISTICS)
        return tuple(dict.fromkeys(arg.value for node in statistics for arg in node.args[1:]))

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns whose values it reads."""
        return tuple(name for name in self.tree.names if name not in self.within)


Term = tuple[Atom, ...]  # a product; the intercept is the empty one


@dataclass(frozen=True)
class RandomTerm:
    terms: tuple[Term, ...]
    grouping: tuple[str, ...]  # the columns whose combinations are its units
    correlated: bool


@dataclass(frozen=True)
class Correlation:
    """How the residuals of one subject go together."""

    kind: str  # "ar1" or "unstructured"
    time: Atom
    subject: tuple[str, ...]


@dataclass(frozen=True)
class Formula:
    outcome: Atom
    fixed: tuple[Term, ...]
    random: tuple[RandomTerm, ...]
    dispersion: tuple[Term, ...] = ()  # of the residuals' log variance
    correlation: Correlation | None = None
    clusters: tuple[str, ...] = ()  # the columns of the clusters, for robust errors
    offsets: tuple[Atom, ...] = ()
    failures: Atom | None = None  # of cbind(outcome, failures)
    family: str = "gaussian"

    @property
    def is_ordinal(self) -> bool:
        return self.family == "cumulative"

    @property
    def outcomes(self) -> tuple[Atom, ...]:
        return (self.outcome, self.failures) if self.failures else (self.outcome,)

    @property
    def possible_factors(self) -> tuple[Atom, ...]:
        """The predictors, and an ordinal outcome."""
        return (*self.atoms, *[self.outcome] * self.is_ordinal)

    @property
    def groupings(self) -> tuple[tuple[str, ...], ...]:
        return tuple(dict.fromkeys(part.grouping for part in self.random))

    @property
    def unit_columns(self) -> tuple[tuple[str, ...], ...]:
        """The groupings, and any subjects and clusters."""
        subject = self.correlation.subject if self.correlation else ()
        return tuple(dict.fromkeys(filter(None, (*self.groupings, subject, self.clusters))))

    @property
    def atoms(self) -> tuple[Atom, ...]:
        """The predictors."""
        terms = [*self.fixed, *(term for part in self.random for term in part.terms)]
        terms += [
            *self.dispersion,
            (self.correlation.time,) if self.correlation else (),
            self.offsets,
        ]
        return tuple(dict.fromkeys(atom for term in terms for atom in term))

    @property
    def variables(self) -> tuple[str, ...]:
        """Every column that it reads."""
        atoms = *self.outcomes, *self.atoms
        parts = [*(atom.tree.names for atom in atoms), *self.unit_columns]
        return tuple(dict.fromkeys(name for part in parts for name in part))


def tidy(text: str) -> str:
    """Return a formula on one line, without comments."""
    return re.sub(rf"({QUOTED})|(?:\s|#.*)+", lambda found: found[1] or " ", text).strip()


def _atom(node: Node) -> Atom:
    if node.op == COLUMN and node.value == ".":
        raise InputError("'.' stands for all other columns, which is not supported. Name them.")
    atom = Atom(str(node), node if node.op == COLUMN else columns_of_call(node))
    if not atom.tree.names:
        raise InputError(f"'{node}' holds no variable. Put a column's name in backticks, if any.")
    return atom


def _summands(node: Node) -> list[tuple[bool, Node]]:
    """Return what a sum adds (true) and takes away (false), in order."""
    later = []
    while node.op in ("+", "-") and len(node.args) == 2:
        later.append((node.op == "+", node.args[1]))
        node = node.args[0]
    signed = []
    for adds, part in [(True, node), *later[::-1]]:
        while part.op in ("+", "-"):
            adds, part = adds == (part.op == "+"), part.args[0]
        signed.append((adds, part))
    return signed


Product = frozenset[Atom]


class _Expansion:
    """Wilkinson and Rogers's algebra of terms."""

    def __init__(self) -> None:
        self.atoms: dict[Atom, None] = {}  # in the order of their appearance
        self.intercept = True

    def terms(self, summands: list[tuple[bool, Node]]) -> tuple[Term, ...]:
        """Return the terms in R's order: by degree, and then as written."""
        products = sorted(self.sum(summands), key=len)
        terms = [tuple(atom for atom in self.atoms if atom in product) for product in products]
        return ((),) * self.intercept + tuple(terms)

    def sum(self, summands: list[tuple[bool, Node]]) -> list[Product]:
        products: list[Product] = []
        for adds, node in summands:
            if node.op == CONSTANT and node.value in (0, 1):
                self.intercept = adds == bool(node.value)
            elif adds:
                products = _distinct([*products, *self.expand(node)])
            else:
                removed = self.expand(node)
                products = [product for product in products if product not in removed]
        return products

    def expand(self, node: Node) -> list[Product]:
        if node.op == "(":
            return self.sum(_summands(node.args[0]))
        if node.op in BARS:
            raise InputError(
                f"cannot read '{node}'. Add each random term with +, in brackets of its own, "
                f"{EXAMPLE}."
            )
        if node.op == "^":
            return self.power(node)
        if node.op in (":", "*", "/", "%in%"):
            return self.product(node)
        if node.op == "~":
            raise InputError(f"'{node}' has a ~ too many. Give the formula one, {EXAMPLE}.")
        if node.op in ("+", "-"):
            raise InputError(f"cannot read the sign of '{node}'. Put arithmetic inside I().")
        self.atoms[atom := _atom(node)] = None
        return [frozenset([atom])]

    def power(self, node: Node) -> list[Product]:
        base, degree = self.expand(node.args[0]), node.args[1].value
        if node.args[1].op != CONSTANT or degree not in range(1, MAX_TERMS):
            raise InputError(f"cannot read the power in '{node}'. Put arithmetic inside I().")
        products = base
        for _ in range(min(int(degree), len(base)) - 1):
            products = _distinct(a | b for a in base for b in products)
        return products

    def product(self, node: Node) -> list[Product]:
        if any(arg.op == CONSTANT for arg in node.args):
            raise InputError(
                f"'{node}' has a coefficient. Move it to a population's values, or put arithmetic "
                "inside I()."
            )
        left, right = map(self.expand, node.args)
        if node.op == "/":
            return _distinct([*left, *(b.union(*left) for b in right)])
        if node.op == "%in%":
            return _distinct(a.union(*right) for a in left)
        both = [a | b for a in left for b in right]
        return _distinct([*left, *right, *both] if node.op == "*" else both)


def _distinct(products: Iterable[Product]) -> list[Product]:
    if len(found := list(dict.fromkeys(products))) > MAX_TERMS:
        raise InputError("the formula expands to too many terms. Use fewer interactions.")
    return found


def _bar(node: Node) -> Node | None:
    """Return the bar of a random term, with || for diag()."""
    wrappers = []
    while node.op in ("(", "us", "diag") and len(node.args) == 1:
        wrappers.append(node.op)
        node = node.args[0]
    if node.op == "diag" and node.args:
        raise InputError(f"'{node}' has an option of diag(), which is not supported.")
    if not wrappers or node.op not in BARS:
        return None
    return node._replace(op="||") if "diag" in wrappers else node


def _groupings(node: Node) -> list[tuple[str, ...]]:
    """Expand a/b to the groupings a and b:a."""
    if node.op == "(":
        return _groupings(node.args[0])
    if node.op != "/":
        return [grouping_of(node)]
    outer, inner = map(_groupings, node.args)
    return [*outer, *(tuple(dict.fromkeys((*names, *outer[-1]))) for names in inner)]


def _random_terms(bar: Node) -> Iterator[RandomTerm]:
    if not (terms := _Expansion().terms(_summands(bar.args[0]))):
        raise InputError(f"the random term '({bar})' has no effect. Write it {EXAMPLE}.")
    for grouping in _groupings(bar.args[1]):
        yield RandomTerm(terms, grouping, bar.op == "|")


def _outcome(node: Node) -> Atom:
    atom = _atom(node)
    if atom.powers or (node.op == "+" and all(arg.op == COLUMN for arg in node.args)):
        raise InputError(f"'{node}' is not one outcome. Fit each alone, or put a sum inside I().")
    return atom


def _summed(node: Node) -> Atom:
    """Read an argument of cbind() or offset(), in which + is arithmetic."""
    return Atom(str(node), _outcome(Node("(", (node,))).tree)


def _formula(text: str) -> Formula:
    if text.startswith("~") or (tree := read(text)).op != "~" or tree.args[0].op == "~":
        raise InputError(f"'{text}' is not a formula. Give it an outcome and one ~, {EXAMPLE}.")
    fixed = []
    random = []
    offsets = []
    spelled = dict[frozenset[str], tuple[str, ...]]()
    pending = _summands(tree.args[1])
    while pending:
        adds, node = pending.pop(0)
        if adds and (bar := _bar(node)):
            for part in _random_terms(bar):  # a:b and b:a are one grouping
                grouping = spelled.setdefault(frozenset(part.grouping), part.grouping)
                random.append(RandomTerm(part.terms, grouping, part.correlated))
        elif adds and node.op == "offset" and len(node.args) == 1:
            offsets.append(Atom(str(node), _summed(node.args[0]).tree))
        elif adds and node.op == "(" and all(sign for sign, _ in _summands(node.args[0])):
            pending[:0] = _summands(node.args[0])
        else:
            fixed.append((adds, node))
    left = tree.args[0]
    is_pair = left.op == "cbind" and len(left.args) == 2
    outcome, *failures = map(_summed, left.args) if is_pair else [_outcome(left)]
    return Formula(
        outcome,
        _Expansion().terms(fixed),
        tuple(random),
        offsets=tuple(dict.fromkeys(offsets)),
        failures=failures[0] if failures else None,
    )


def parse_atom(text: str) -> Atom:
    """Read one calculation, as inside I()."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"the formula has over {MAX_LENGTH:,} characters. Shorten it.")
    try:
        tree = read(tidy(text))
        return Atom(str(tree), _atom(Node("I", (tree,))).tree)
    except RecursionError:
        raise InputError("the formula is nested too deeply. Use fewer brackets.") from None


@lru_cache(maxsize=1024)
def parse(text: str) -> Formula:
    if len(text := tidy(text)) > MAX_LENGTH:
        raise InputError(f"the formula has over {MAX_LENGTH:,} characters. Use fewer terms.")
    try:
        formula = _formula(text)
    except RecursionError:
        raise InputError("the formula is nested too deeply. Use fewer brackets.") from None
    if len(formula.groupings) > MAX_GROUPINGS:
        raise InputError(f"the formula has over {MAX_GROUPINGS} groupings. Use fewer.")
    if (RESIDUAL,) in formula.groupings:
        raise InputError(f"'{RESIDUAL}' names the lowest level. Rename that grouping.")
    if formula.outcome in formula.atoms:
        raise InputError(f"the outcome '{formula.outcome.name}' must not be a predictor too.")
    return formula
