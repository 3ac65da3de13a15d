"""Wald tests of equalities among labelled parameters."""

import numpy as np

from simstudy.core import Floats, InputError, Test, Texts
from simstudy.engines.sem.fitting.fitted import NOT_CONVERGED, Fitted
from simstudy.engines.sem.model.structure import Structure
from simstudy.models.expression import parse_function
from simstudy.models.lavaan.constraints import gaps
from simstudy.models.lavaan.syntax.parameters import Constraint
from simstudy.models.lavaan.syntax.statements import pieces
from simstudy.models.lavaan.syntax.table import check_labels
from simstudy.numerics.linalg.batched import inverse, is_definite, quadratic
from simstudy.numerics.linalg.blocks import among
from simstudy.numerics.statistics import chi_square, slopes_of


class Hypothesis:
    """Equalities such as 'a == b; c == 0', which need not be linear."""

    def __init__(self, structure: Structure, text: str, place: str) -> None:
        self.structure, table = structure, structure.table
        known = [
            *(row.label for row in table.rows if row.label),
            *(line.name for line in table.definitions),
        ]
        self.lines = []
        for line in [piece for _, piece in pieces(text)] or [""]:
            if line.count("==") != 1:
                raise InputError(f"{place}: write each equality with ==, as in 'a == b; c == 0'.")
            lhs, rhs = map(parse_function, line.split("=="))
            check_labels((*lhs.names, *rhs.names), known, place)
            self.lines.append(Constraint(lhs, "==", rhs, 0))

    def test(self, fit: Fitted) -> Test:
        structure = self.structure

        def gap(theta: Floats) -> Floats:
            return gaps(structure.table, self.lines, structure.values(theta))

        used = [k for k, row in structure.rows_of.items() if row.label]
        slopes = slopes_of(gap, fit.theta, fit.found.unit, used)
        covariance = slopes @ among(fit.covariance, used) @ slopes.mT
        regular, statistic = is_definite(covariance), np.full(len(fit), np.nan)
        statistic[regular] = quadratic(gap(fit.theta)[regular], inverse(covariance[regular]))
        message = Texts.none(len(fit)).put(
            ~regular,
            "The equalities repeat each other, or their parameters are fixed, tied or on a bound.",
        )
        return chi_square(statistic, len(self.lines), message.put(~fit.converged, NOT_CONVERGED))
