"""Read an lme4 formula. formulaic expands its operators; no part of it is run as code."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from simstudy.core import InputError, suggest
from simstudy.syntax.expression import FUNCTIONS, NAME, Expression, parse_expression

RESIDUAL = "Residual"
MAX_LENGTH, MAX_PRODUCTS, MAX_GROUPINGS = 4000, 7, 12
VARIABLE = re.compile(rf"`[^`]+`|{NAME}")
STATISTICS = ("center", "scale", "mean")
FACTORS = ("factor", "as.factor", "C")
CALLS = ("I", *STATISTICS, *FACTORS, *FUNCTIONS)
EXAMPLE = "as in y ~ x + (1 + x | org/team)"


@dataclass(frozen=True)
class Atom:
    """A column of the data, or a function of columns."""

    name: str
    expression: Expression
    function: str = ""  # one of STATISTICS, or "factor"
    within: tuple[str, ...] = ()  # the grouping in whose units a statistic is taken

    @property
    def column(self) -> str | None:
        """The column that it shows unchanged, if there is one."""
        first, *rest = self.expression.steps
        return first if isinstance(first, str) and not rest and not self.is_statistic else None

    @property
    def is_statistic(self) -> bool:
        return self.function in STATISTICS


Term = tuple[Atom, ...]  # a product; the intercept is the empty one


@dataclass(frozen=True)
class RandomTerm:
    terms: tuple[Term, ...]
    grouping: tuple[str, ...]  # the columns whose combinations are its units
    correlated: bool


@dataclass(frozen=True)
class Formula:
    outcome: Atom
    fixed: tuple[Term, ...]
    random: tuple[RandomTerm, ...]

    @property
    def groupings(self) -> tuple[tuple[str, ...], ...]:
        return tuple(dict.fromkeys(part.grouping for part in self.random))

    @property
    def atoms(self) -> tuple[Atom, ...]:
        """The predictors."""
        terms = [*self.fixed, *(term for part in self.random for term in part.terms)]
        return tuple(dict.fromkeys(atom for term in terms for atom in term))

    @property
    def variables(self) -> tuple[str, ...]:
        """Every column that it reads."""
        atoms = self.outcome, *self.atoms
        parts = [*((*a.expression.names, *a.within) for a in atoms), *self.groupings]
        return tuple(dict.fromkeys(name for part in parts for name in part))


def tidy(text: str) -> str:
    """Return a formula on one line, without comments."""
    return " ".join(re.sub(r"(`[^`]*`)|#.*", lambda found: found[1] or "", text).split())


def _split(text: str, marks: str) -> list[str]:
    """Cut a text at the marks that stand outside all brackets and backticks."""
    parts, depth = [""], 0
    for token in re.findall(r"`[^`]*`|.", text):
        depth += (token == "(") - (token == ")")
        if depth < 0:
            break
        if depth == 0 and token in marks:
            parts.append("")
        else:
            parts[-1] += token
    if depth:
        raise InputError(f"the brackets in '{text.strip()}' do not match. Correct them.")
    return parts


def _names(text: str, place: str) -> tuple[str, ...]:
    names = [part.strip() for part in _split(text, ":")]
    if not all(VARIABLE.fullmatch(name) for name in names):
        raise InputError(
            f"cannot read the grouping in '{place}'. Name columns, as in g, a:b or a/b."
        )
    return tuple(dict.fromkeys(name.strip("`") for name in names))


def _expression(text: str) -> Expression:
    if VARIABLE.fullmatch(text := text.strip()):
        return Expression(text, (text.strip("`"),))
    if not (expression := parse_expression(text)).names:
        raise InputError(f"'{text}' holds no variable. Remove it.")
    return expression


def _atom(text: str) -> Atom:
    name = re.sub(r"(`[^`]*`)|\s", lambda found: found[1] or "", text)
    call = re.fullmatch(rf"({NAME})\((.*)\)", name)
    if not call or call[1] in FUNCTIONS:
        return Atom(name, _expression(text))
    if call[1] not in CALLS:
        raise InputError(
            f"the function '{call[1]}' is not supported in a formula. "
            + suggest(call[1], CALLS, f"Use {', '.join(CALLS)}; write a square as I(x^2).")
        )
    first, *rest = _split(text[text.index("(") + 1 : text.rindex(")")], ",")
    if len(rest) > (call[1] in STATISTICS) or "=" in call[2]:
        grouped = f" or {call[1]}(x, grouping)" * (call[1] in STATISTICS)
        raise InputError(f"'{name}' has an argument too many. Write {call[1]}(x){grouped}.")
    function = "factor" if call[1] in FACTORS else "" if call[1] == "I" else call[1]
    atom = Atom(name, _expression(first), function, _names(rest[0], name) if rest else ())
    if function == "factor" and atom.column is None:
        raise InputError(f"'{name}' must name a single column, as in factor(x).")
    return atom


def _terms(text: str) -> tuple[Term, ...]:
    """Expand + - * / : and ^ in R's order: by degree, and then as written."""
    from formulaic import Formula as Algebra
    from formulaic.errors import FormulaicError

    atoms: list[Atom] = []
    masked, rest = "", text
    while found := VARIABLE.search(rest):
        end = found.end()
        if rest[end:].lstrip().startswith("("):
            end = rest.index("(", end) + 1
            depth = 1
            while depth:
                depth, end = depth + (rest[end] == "(") - (rest[end] == ")"), end + 1
        if (atom := _atom(rest[found.start() : end])) not in atoms:
            atoms.append(atom)
        masked, rest = f"{masked}{rest[: found.start()]} v{atoms.index(atom)} ", rest[end:]
    masked += rest
    unreadable = InputError(
        f"cannot read the terms '{text.strip()}'. Join variables with + - * : / or ^2, and put "
        f"each random term in brackets of its own, {EXAMPLE}."
    )
    if not re.fullmatch(r"(?: v\d+ |\^\s*[1-4](?!\d)|[01](?!\d)|[-+*/:()\s])+", masked):
        if re.search(r"(?<![\w^])[\d.]+\s*\*", masked):
            raise InputError(
                f"'{text.strip()}' has a coefficient. Move it to a population's values."
            )
        raise unreadable
    if any(len(re.findall(r"[*^]|:\s*\(", part)) > MAX_PRODUCTS for part in _split(masked, "+")):
        raise InputError(f"'{text.strip()}' expands to too many terms. Use fewer interactions.")
    try:
        expanded = [[factor.expr for factor in term.factors] for term in Algebra(masked)]
    except (FormulaicError, TypeError, RecursionError):
        raise unreadable from None
    places = [sorted(int(name[1:]) for name in term if name != "1") for term in expanded]
    return tuple(tuple(atoms[k] for k in term) for term in places)


def _is_random(text: str) -> bool:
    """Say whether the text is one pair of brackets with a bar directly inside."""
    if not (text.startswith("(") and text.endswith(")")):
        return False
    try:
        return len(_split(text[1:-1], "|")) > 1
    except InputError:  # the first bracket closes early
        return False


def _random_terms(text: str) -> Iterator[RandomTerm]:
    effects, *middle, grouping = _split(text[1:-1], "|")
    if middle not in ([], [""]) or not (terms := _terms(effects)):
        raise InputError(f"cannot read the random term '{text}'. Write it {EXAMPLE}.")
    outer: tuple[str, ...] = ()
    for part in _split(grouping, "/"):
        outer = tuple(dict.fromkeys((*_names(part, text), *outer)))
        yield RandomTerm(terms, outer, not middle)


@lru_cache(maxsize=1024)
def parse(text: str) -> Formula:
    if len(text := tidy(text)) > MAX_LENGTH:
        raise InputError(f"the formula has over {MAX_LENGTH:,} characters. Use fewer terms.")
    sides = _split(text, "~")
    if len(sides) != 2 or not all(side.strip() for side in sides):
        raise InputError(f"'{text}' is not a formula. Give it one ~, {EXAMPLE}.")
    if len(_split(sides[0], "+-*/^")) > 1:
        raise InputError(f"'{sides[0].strip()}' is not one outcome. Put arithmetic inside I().")
    fixed, random, spelled = ["1"], [], dict[frozenset[str], tuple[str, ...]]()
    for summand in _split(sides[1], "+"):
        first, *removed = (piece.strip() for piece in _split(summand, "-"))
        if _is_random(first):
            for part in _random_terms(first):  # a:b and b:a are one grouping
                grouping = spelled.setdefault(frozenset(part.grouping), part.grouping)
                random.append(RandomTerm(part.terms, grouping, part.correlated))
            fixed[-1] += "".join(f" - {piece}" for piece in removed)
        else:
            fixed.append(summand.strip())
    written = " + ".join(fixed).removeprefix("1 + ")
    formula = Formula(_atom(sides[0].strip()), _terms(written), tuple(random))
    if len(spelled) > MAX_GROUPINGS:
        raise InputError(f"the formula has over {MAX_GROUPINGS} groupings. Use fewer.")
    if (RESIDUAL,) in formula.groupings:
        raise InputError(f"'{RESIDUAL}' names the lowest level. Rename that grouping.")
    if formula.outcome in formula.atoms or formula.outcome.function == "factor":
        raise InputError(
            f"the outcome '{formula.outcome.name}' must be numeric, and not a predictor too."
        )
    return formula
