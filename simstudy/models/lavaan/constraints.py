"""Linear equalities and simple bounds on the free parameters."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, InputError, Ints
from simstudy.models.lavaan.syntax.parameters import Constraint
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.syntax.values import defined


class Space(NamedTuple):
    """The allowed parameters: theta = origin + basis theta[kept], between the bounds."""

    lower: Floats  # (q,)
    upper: Floats
    kept: Ints  # those that the equalities leave free
    origin: Floats
    basis: Floats | None  # None without equalities

    @property
    def restricted(self) -> np.ndarray:
        """Which parameters have a bound or are part of an equality."""
        marked = np.isfinite(self.lower) | np.isfinite(self.upper)
        if self.basis is not None:
            solved = np.setdiff1d(np.arange(len(marked)), self.kept)
            marked[solved] = marked[self.kept[self.basis[solved].any(axis=0)]] = True
        return marked

    def on_bound(self, theta: Floats) -> Bools:
        return (theta <= self.lower) | (theta >= self.upper)

    def expand(self, free: Floats) -> Floats:
        return free if self.basis is None else self.origin + (self.basis @ free[..., None])[..., 0]

    def nearest(self, theta: Floats) -> Floats:
        """Return the kept parameters of the nearest points that meet the equalities."""
        if self.basis is None:
            return theta
        return (np.linalg.pinv(self.basis) @ (theta - self.origin)[..., None])[..., 0]

    def narrow(self, matrices: Floats) -> Floats:
        """Return Hessians over theta as ones over the kept parameters."""
        return matrices if self.basis is None else self.basis.T @ matrices @ self.basis

    def widen(self, matrices: Floats) -> Floats:
        """Return covariances of the kept parameters as ones of theta."""
        return matrices if self.basis is None else self.basis @ matrices @ self.basis.T


def gaps(table: Table, constraints: Sequence[Constraint], values: Floats) -> Floats:
    """Return each constraint's left less its right side, from the rows' values (R, rows)."""
    known = {row.label: values[:, i] for i, row in enumerate(table.rows) if row.label}
    known |= zip((line.name for line in table.definitions), defined(table, values).T, strict=True)
    out = np.empty((len(values), len(constraints)))
    with np.errstate(all="ignore"):
        for i, (lhs, _, rhs, _) in enumerate(constraints):
            out[:, i] = lhs(known) - rhs(known)
    return out


def space_of(
    table: Table,
    numbers: Ints,
    names: Sequence[str],
    values: Callable[[Floats], Floats],
    floor: Floats,
) -> Space:
    """Return what the table's constraints allow, above `floor`. `values` maps theta to its rows."""
    q = len(floor)
    lower, upper = floor.copy(), np.full(q, np.inf)
    equations = []
    for row, k in zip(table.rows, numbers.tolist(), strict=True):
        if 0 <= k < q and (row.lower is not None or row.upper is not None):
            lower[k] = max(lower[k], -np.inf if row.lower is None else row.lower)
            upper[k] = min(upper[k], np.inf if row.upper is None else row.upper)
    for line, (slopes, level) in zip(table.constraints, _linear(table, values, q), strict=True):
        where, used = f"line {line.line} of the syntax", np.flatnonzero(slopes)
        if line.op == "==":
            equations.append((np.r_[slopes, level], where))
        elif len(used) > 1:
            raise InputError(
                f"{where}: inequalities among several parameters are not supported, but only "
                "bounds such as 'a > 0'. Fit without it: if the estimates meet it they are the "
                "answer, and otherwise write it with ==."
            )
        elif not len(used):
            if level and (level > 0) != (line.op == ">"):
                raise InputError(f"{where} contradicts the fixed values. Remove it.")
        elif (slopes[k := used[0]] > 0) == (line.op == ">"):
            lower[k] = max(lower[k], -level / slopes[k])
        else:
            upper[k] = min(upper[k], -level / slopes[k])
    space = _solved(equations, lower, upper, names)
    for k in np.flatnonzero(space.lower >= space.upper).tolist():
        raise InputError(f"the bounds on {names[k]} leave it no room. Widen them, or fix it.")
    return space


def _linear(table: Table, values: Callable[[Floats], Floats], q: int) -> list[tuple[Floats, float]]:
    """Return each constraint's gap as slopes and a constant."""
    if not table.constraints:
        return []
    trials = np.random.default_rng(0).uniform(-9, 9, (8, q))
    found = gaps(table, table.constraints, values(np.r_[np.zeros((1, q)), np.eye(q), trials]))
    forms = []
    for line, gap in zip(table.constraints, found.T, strict=True):
        if np.isfinite(gap).all():
            slopes = gap[1 : q + 1] - gap[0]
            if np.allclose(gap[0] + trials @ slopes, gap[q + 1 :], rtol=1e-8):
                forms.append((slopes, float(gap[0])))
                continue
        raise InputError(
            f"line {line.line} of the syntax: nonlinear constraints are not supported, but only "
            "those that are linear in the parameters. To test a nonlinear equality, use wald."
        )
    return forms


def _solved(
    equations: list[tuple[Floats, str]], lower: Floats, upper: Floats, names: Sequence[str]
) -> Space:
    """Solve each equation for one parameter, if possible an unbounded one."""
    q, bounded = len(lower), np.isfinite(lower) | np.isfinite(upper)
    if not equations:
        return Space(lower, upper, np.arange(q), np.zeros(q), None)
    affine, solved = np.eye(q + 1), []  # (theta, 1) from (the kept parameters, 1)
    for equation, where in equations:
        left = equation @ affine
        left[np.abs(left) <= 1e-11 * (np.abs(equation) @ np.abs(affine))] = 0
        if left[:q].any():
            choice = np.abs(left[:q]) * ~bounded
            k = q - 1 - int(np.argmax((choice if choice.any() else np.abs(left[:q]))[::-1]))
            affine -= np.outer(affine[:, k], left / left[k])
            solved.append(k)
        elif left[q]:
            raise InputError(
                f"{where} contradicts the fixed values or other constraints. Remove it."
            )
    for k in solved:
        used, level = np.flatnonzero(affine[k, :q]), affine[k, q]
        if len(used) == 1:
            m = used[0]
            low, high = sorted((bound - level) / affine[k, m] for bound in (lower[k], upper[k]))
            lower[m], upper[m] = max(lower[m], low), min(upper[m], high)
        elif bounded[k] and (len(used) or not lower[k] <= level <= upper[k]):
            raise InputError(
                f"an equality determines {names[k]}, which then cannot keep its bound. Remove "
                "the bound or the equality."
            )
    kept = np.setdiff1d(np.arange(q), solved)
    return Space(lower, upper, kept, affine[:q, q].copy(), affine[:q, kept].copy())
