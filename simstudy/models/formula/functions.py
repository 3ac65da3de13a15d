"""The R functions that a formula may call, each rewritten in a few primitive operations.

So `scale(x, scale = FALSE)`, `center(x)` and `I(x - mean(x))` become one and the same tree, which
`evaluation` computes and `export` writes for R.
"""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
from scipy import special

from simstudy.core import Floats, InputError
from simstudy.models.formula import grammar
from simstudy.models.formula.grammar import COLUMN, COMPARISONS, CONSTANT, EMPTY, TEXT, Node

MAX_PARTS, MAX_DEGREE = 5000, 20


def _nearest(x: Floats, digits: float) -> Floats:
    """Round to the nearer neighbour as floating point has them, and in a tie to the even one."""
    unit = np.power(10.0, digits)
    below = np.floor(x * unit)
    low, high = below / unit, np.ceil(x * unit) / unit
    return np.where((x - low < high - x) | ((x - low == high - x) & (below % 2 == 0)), low, high)


ARITHMETIC: dict[str, Any] = {**grammar.OPERATORS, "%%": np.mod, "%/%": np.floor_divide}
ARITHMETIC |= {"pmin": np.minimum, "pmax": np.maximum, "round": _nearest}
POINTWISE: dict[str, Any] = {**grammar.ELEMENTWISE, "qnorm": special.ndtri, "pnorm": special.ndtr}
POINTWISE |= {"qlogis": special.logit, "plogis": special.expit}
# A statistic's first argument is the variable, and the others are the columns of a grouping.
STATISTICS = ("mean", "sum", "rms", "quantile", "orthogonal")
FACTORS = ("factor", "relevel", "cut", "as.character", "interaction")
CONSTANTS = {"TRUE": 1.0, "FALSE": 0.0, "NA": np.nan, "Inf": np.inf}
OWN_COLUMNS = "Compute its columns in the data, and name those."
REFUSED = {
    "offset": "must be added to the fixed terms on its own, as in y ~ x + offset(log(days)).",
    "cbind": "stands only for a binomial outcome, as in cbind(successes, failures) ~ x.",
    **dict.fromkeys(("ns", "bs", "rcs"), f"is a spline. {OWN_COLUMNS}"),
    **dict.fromkeys(("s", "te", "t2"), "is a penalised smooth, which this engine does not fit."),
    **dict.fromkeys(("ordered", "as.ordered"), f"has polynomial contrasts. {OWN_COLUMNS}"),
    **dict.fromkeys(("cs", "ar1"), "is a structured covariance, which this engine does not fit."),
    "$": "names a data frame. Name the column alone.",
}


def call(op: str, *args: Node | float, value: Any = None) -> Node:
    nodes = (arg if isinstance(arg, Node) else Node(CONSTANT, value=float(arg)) for arg in args)
    return Node(op, tuple(nodes), value)


def grouping_of(node: Node) -> tuple[str, ...]:
    """Return the columns whose combinations are the units of g, a:b or factor(g)."""
    if node.op == COLUMN:
        return (node.value,)
    wraps = node.op in ("(", "factor", "as.factor", "as.character") and len(node.args) == 1
    if not (wraps or node.op in (":", "%in%", "interaction")) or not node.args:
        raise InputError(f"cannot read the grouping '{node}'. Name columns, as in g, a:b or a/b.")
    parts = (grouping_of(arg) for arg in node.args if arg.key != "drop")
    return tuple(dict.fromkeys(name for part in parts for name in part))


def _flag(node: Node | None, default: bool) -> bool | None:
    """Read TRUE or FALSE. Anything else is None."""
    if node is None:
        return default
    return {"TRUE": True, "T": True, "FALSE": False, "F": False}.get(str(node))


def _switch(node: Node | None, default: bool) -> bool:
    if (flag := _flag(node, default)) is None:
        raise InputError(f"'{node}' must be TRUE or FALSE.")
    return flag


def _listed(node: Node) -> tuple[Any, ...]:
    """Read constants or texts: one, c(...) or a range."""
    if node.op in ("c", "("):
        return tuple(value for arg in node.args for value in _listed(arg))
    if node.op == ":":
        first, last = map(_number, node.args)
        if abs(last - first) < MAX_PARTS:
            return tuple(np.arange(0, abs(last - first) + 1e-9) * np.sign(last - first) + first)
    if node.op == "-" and len(node.args) == 1:
        return (-_number(node.args[0]),)
    if (plain := primitive(node) if node.op == COLUMN else node).op in (CONSTANT, TEXT):
        return (plain.value,)
    raise InputError(f'\'{node}\' must be written out, as in 2, c(1, 2) or c("a", "b").')


def _number(node: Node) -> float:
    if len(values := _listed(node)) != 1 or isinstance(values[0], str):
        raise InputError(f"'{node}' must be one number.")
    return float(values[0])


def _statistic(op: str, x: Node, within: tuple[str, ...]) -> Node:
    units = [Node(COLUMN, value=name) for name in sorted(within)]
    if op in ("sd", "var"):
        sd = call("rms", call("-", x, call("mean", x, *units)), *units)
        return sd if op == "sd" else call("^", sd, 2)
    if op in ("min", "median", "max"):
        return call("quantile", x, *units, value={"min": 0.0, "median": 0.5, "max": 1.0}[op])
    return call(op, x, *units)


def _summary(op: str) -> Callable[..., Node]:
    def rewrite(x: Node, by: Node | None = None, *, na_rm: Node | None = None) -> Node:
        if by and op in ("min", "max"):
            return call(f"p{op}", primitive(x), primitive(by))
        if by and op != "mean":
            raise TypeError
        return _statistic(op, primitive(x), grouping_of(by) if by else ())

    return rewrite


def _ave(x: Node, *by: Node, FUN: Node | None = None) -> Node:
    if (op := str(FUN or "mean")) not in SUMMARIES:
        raise InputError(f"ave() cannot take FUN = {op}. It takes {', '.join(SUMMARIES)}.")
    return _statistic(op, primitive(x), grouping_of(Node(":", by)) if by else ())


def _scale(x: Node, center: Node | None = None, scale: Node | None = None) -> Node:
    """Follow R, but read a grouping in second place as in scale(x, team)."""
    values, within = primitive(x), tuple[str, ...]()
    if center and not center.key and center.op in (COLUMN, ":") and _flag(center, True) is None:
        within, center = grouping_of(center), None
    if center and _flag(center, True) is None:
        values = call("-", values, primitive(center))
    elif _flag(center, True):
        values = call("-", values, _statistic("mean", values, within))
    if scale and _flag(scale, True) is None:
        return call("/", values, primitive(scale))
    return call("/", values, _statistic("rms", values, within)) if _flag(scale, True) else values


def _center(x: Node, by: Node | None = None) -> Node:
    return call("-", primitive(x), _statistic("mean", primitive(x), grouping_of(by) if by else ()))


def _poly(x: Node, degree: Node | None = None, *, raw: Node | None = None) -> Node:
    highest = _number(degree) if degree else 1
    if highest not in range(1, MAX_DEGREE + 1):
        raise InputError(f"the degree of poly({x}) must be a whole number from 1 to {MAX_DEGREE}.")
    values, powers = primitive(x), range(1, int(highest) + 1)
    if _switch(raw, False):
        columns = [call("^", values, k) if k > 1 else values for k in powers]
    else:
        columns = [call("orthogonal", values, value=k) for k in powers]
    return call("cbind", *columns) if columns[1:] else columns[0]


def _index(x: Node, *places: Node) -> Node:
    if [place.op for place in places] == [EMPTY, CONSTANT] and x.op in ("scale", "poly"):
        whole = columns_of_call(x)
        columns = whole.args if whole.op == "cbind" else (whole,)
        if places[1].value in range(1, len(columns) + 1):
            return columns[int(places[1].value) - 1]
    raise InputError(f"cannot index '{x}' like that. Only a column is taken, as in scale(x)[, 1].")


def _factor(
    x: Node, levels: Node | None = None, labels: Node | None = None, *, ordered: Node | None = None
) -> Node:
    if _switch(ordered, False):
        raise InputError(f"the ordered factor of '{x}' {REFUSED['ordered']}")
    given = tuple(_listed(part) if part else None for part in (levels, labels))
    return call("factor", primitive(x), value=given if any(given) else None)


def _cut(
    x: Node,
    breaks: Node,
    labels: Node | None = None,
    include_lowest: Node | None = None,
    right: Node | None = None,
) -> Node:
    ends = _listed(breaks)
    if len(set(ends)) < max(len(ends), 2) or any(isinstance(end, str) for end in ends):
        raise InputError(f"cut({x}) needs its breaks written out, as in c(0, 10, 20).")
    ends = tuple(sorted(ends))
    closed = _switch(right, True)
    lowest = _switch(include_lowest, False)
    texts = [f"{end:.3g}".replace("inf", "Inf") for end in ends]
    if len(set(texts)) < len(texts):
        texts = [f"{end:.12g}".replace("inf", "Inf") for end in ends]
    names = [
        "(["[not closed or (lowest and k == 0)]
        + f"{texts[k]},{texts[k + 1]}"
        + ")]"[closed or (lowest and k == len(ends) - 2)]
        for k in range(len(ends) - 1)
    ]
    given = _listed(labels) if labels else tuple(names)
    if len(given) != len(names):
        raise InputError(f"cut({x}) needs one label for each of its {len(names)} intervals.")
    return call("cut", primitive(x), value=(ends, given, lowest, closed))


def _log(x: Node, base: Node | None = None) -> Node:
    natural = call("log", primitive(x))
    return call("/", natural, call("log", primitive(base))) if base else natural


def _round(x: Node, digits: Node | None = None) -> Node:
    return call("round", primitive(x), _number(digits) if digits else 0)


def _with_pi(node: Node) -> Node:
    """In an angle, pi is the number. Elsewhere it is a column's name like any other."""
    if node.op == COLUMN and node.value == "pi":
        return Node(CONSTANT, value=np.pi, key=node.key)
    return node._replace(args=tuple(map(_with_pi, node.args)))


def _periodic(op: str) -> Callable[..., Node]:
    return lambda x: call(op, primitive(_with_pi(x)))


def _plain(op: str) -> Callable[..., Node]:
    return lambda x: call(op, primitive(x))


def _binary(op: str) -> Callable[..., Node]:
    return lambda x, y: call(op, primitive(x), primitive(y))


def _member(x: Node, table: Node) -> Node:
    return call("%in%", primitive(x), value=_listed(table))


def _ifelse(test: Node, yes: Node, no: Node) -> Node:
    return call("ifelse", primitive(test), primitive(yes), primitive(no))


SUMMARIES = ("mean", "sd", "var", "median", "min", "max", "sum")
CALLS: dict[str, Callable[..., Node]] = {
    **{op: _plain(op) for op in (*POINTWISE, "!", "is.na", "as.numeric", "as.character")},
    **{op: _binary(op) for op in (*ARITHMETIC, *COMPARISONS, "&", "|")},
    **{op: _periodic(op) for op in ("sin", "cos", "tan")},
    **{op: _summary(op) for op in SUMMARIES},
    **dict.fromkeys(("(", "I", "c", "as.vector", "drop", "droplevels"), lambda x: primitive(x)),
    **dict.fromkeys(("as.factor", "C"), _plain("factor")),
    **{"scale": _scale, "center": _center, "ave": _ave, "poly": _poly, "[": _index},
    **{"factor": _factor, "cut": _cut, "log": _log, "round": _round},
    **{"%in%": _member, "ifelse": _ifelse, "if_else": _ifelse, "as.double": _plain("as.numeric")},
    "as.integer": lambda x: call("trunc", call("as.numeric", primitive(x))),
    "interaction": lambda first, *rest, drop=None: call(
        "interaction", *(call("factor", primitive(x)) for x in (first, *rest))
    ),
    "xor": lambda x, y: call("!=", call("!", primitive(x)), call("!", primitive(y))),
    "as.logical": lambda x: call("!=", primitive(x), 0),
    "dummy": lambda f, level: call("as.numeric", call("==", primitive(f), primitive(level))),
    "relevel": lambda x, ref: call("relevel", primitive(x), value=_listed(ref)[0]),
    "quantile": lambda x, probs, *, na_rm=None: call(
        "quantile", primitive(x), value=min(max(_number(probs), 0), 1)
    ),
}


def columns_of_call(node: Node) -> Node:
    """Rewrite a term, which may stand for several columns."""
    if node.op == COLUMN and node.value in CONSTANTS:
        return Node(CONSTANT, value=CONSTANTS[node.value])
    if node.op in (COLUMN, CONSTANT, TEXT):
        return node._replace(key="")
    if node.op == "::" and str(node.args[0]) in ("base", "stats", "splines", "lme4", "dplyr"):
        return columns_of_call(node.args[1])
    if node.op in ("+", "-") and len(node.args) == 1:
        return call("*", -1 if node.op == "-" else 1, primitive(node.args[0]))
    if node.op in REFUSED:
        raise InputError(f"'{node}' {REFUSED[node.op]}")
    if node.op not in CALLS:
        raise InputError(
            f"the function '{node.op}' is not supported in a formula, as in '{node}'. {OWN_COLUMNS}"
        )
    named = {arg.key.replace(".", "_"): arg for arg in node.args if arg.key}
    try:
        result = CALLS[node.op](*(arg for arg in node.args if not arg.key), **named)
    except (TypeError, IndexError):
        raise InputError(
            f"'{node}' lacks an argument, or has one that is not supported. {OWN_COLUMNS}"
        ) from None
    if next(islice(result.walk(), MAX_PARTS, None), None):
        raise InputError(f"'{node}' is too long a calculation. {OWN_COLUMNS}")
    return result


def primitive(node: Node) -> Node:
    """Rewrite what must be one column."""
    if (result := columns_of_call(node)).op == "cbind":
        raise InputError(f"'{node}' has several columns. Make it a term of its own.")
    return result
