"""Complete a model with its defaults, and lay it out for the sampler."""

from collections import Counter
from functools import lru_cache
from itertools import combinations

import numpy as np

from simstudy.core import InputError
from simstudy.engines.dsem.model.measurement import Measurement, markers_of, scaled_loadings
from simstudy.engines.dsem.model.process import as_path, causal_order, names_in, read_process
from simstudy.engines.dsem.settings import TIME
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.table import Table, check_definitions, unique

MAX_BETWEEN = 100
ORDER = ("=~", "~", "~1", "~~")
SHARED, FIXED = -1, -2  # the role of a coefficient that is not random


def _with_defaults(stated: list[Parameter], defaults: list[Parameter]) -> list[Parameter]:
    keys = {row.key for row in stated}
    return stated + [row for row in defaults if row.key not in keys]


def _covariances(names: list[str], level: int) -> list[Parameter]:
    return [Parameter(a, "~~", b, level) for a, b in combinations(names, 2)]


class Structure:
    """A model's parameters, and where each stands in the sampler's arrays."""

    def __init__(self, text: str, time: str = TIME) -> None:
        self.process = process = read_process(text)
        self.coefficients, self.effects = list(process.coefficients), dict(process.effects)
        loadings = scaled_loadings(process.syntax.parameters)
        self.markers = markers_of(loadings)
        self.loadings = {row.key: row for row in loadings if row.level == 2}
        self.factors = unique(row.lhs for row in self.loadings.values())
        stated = [row for row in process.syntax.parameters if row.level == 2]
        stated = [as_path(self.loadings.get(row.key, row)) for row in stated]
        self.trend = process.series.index(time) if time in process.series else -1
        if self.trend >= 0:
            stated = self._fix_trend(time, stated)
        predicted = {row.lhs for row in self.coefficients if row.op == "~"}
        alone = [y for y in process.series if y not in predicted and y != time]
        self.covariances = _with_defaults(list(process.covariances), _covariances(alone, 1))
        stated, means = self._exact_items(self._share_means(stated))
        self.measurement = measurement = Measurement(process, loadings, self._shown(means))
        self.latent = (*(y for y in process.items if y not in measurement.exact), *self.factors)
        self.between = self._complete(stated, means)  # with loadings as paths
        self._lay_out()

        within = [row for row in self.coefficients if not row.random]
        rows = [*measurement.rows, *within, *measurement.errors, *self.covariances]
        rows += self._shown(self.between)
        rows = [row for row in rows if row.op != "~1" or (row.level, row.lhs) not in self.markers]
        rows.sort(key=lambda row: (row.level, ORDER.index(row.op), not row.is_variance))
        self.table = Table(tuple(rows), process.syntax.definitions)
        self.free = [row for row in rows if row.value is None]
        self._check()

    @property
    def npar(self) -> int:
        return len({row.label or row.key for row in self.free})

    def _shown(self, rows: list[Parameter]) -> list[Parameter]:
        return [self.loadings.get(row.key, row) for row in rows]

    def _fix_trend(self, time: str, stated: list[Parameter]) -> list[Parameter]:
        """Give time a fixed mean and variance, where NaN stands for the data's own."""
        mean = Parameter(time, "~1", "", 2, value=np.nan)
        for row in self.process.syntax.parameters:
            if time not in (row.lhs, row.rhs) or (row.is_variance and row.value == 0):
                continue
            if row.key == mean.key and row.value is not None:
                mean = row
            elif row.op != "~" or row.level == 2 or row.lag or row.lhs == time:
                raise row.fault(f"'{time}' can only be a trend, as in 'y ~ {time}'. Remove it.")
        self.effects.pop(time, None)
        variance = Parameter(time, "~~", time, 1, value=np.nan)
        self.coefficients[self.trend] = mean
        self.coefficients[len(self.process.series) + self.trend] = variance
        return [row for row in stated if time not in (row.lhs, row.rhs)]

    def _share_means(self, stated: list[Parameter]) -> list[Parameter]:
        """Give all persons one mean for a series whose variance at level 2 is fixed at 0."""
        for y in [row.lhs for row in stated if row.is_variance and row.value == 0]:
            if y not in self.process.series or y in self.process.factors:
                continue
            k = self.effects.pop(y)
            self.coefficients[k] = Parameter(y, "~1", "", 2)
            for row in [row for row in stated if y in (row.lhs, row.rhs)]:
                if row.op == "~1":
                    self.coefficients[k] = row
                elif row.value != 0:
                    raise row.fault(f"'{y}' has no variance at level 2. Remove {row.name}.")
                stated.remove(row)
        return stated

    def _exact_items(self, stated: list[Parameter]) -> tuple[list[Parameter], list[Parameter]]:
        """Return level 2 without the items that have no residual there, and their equations."""
        process = self.process
        if not process.two_level:
            own = [r for r in process.syntax.parameters if r.op == "~1" and r.lhs in process.items]
            return stated, _with_defaults(own, [Parameter(y, "~1", "", 1) for y in process.items])
        exact = [r.lhs for r in stated if r.is_variance and r.value == 0 and r.lhs in process.items]
        others = [row for row in stated if not {row.lhs, row.rhs}.intersection(exact)]
        means = [row for row in stated if row.lhs in exact and row.op != "~~"]
        for row in stated:
            if row not in others + means and row.value != 0:
                y = row.lhs if row.lhs in exact else row.rhs
                raise row.fault(f"'{y}' has no variance at level 2. Remove {row.name}.")
        return others, _with_defaults(means, [Parameter(y, "~1", "", 2) for y in exact])

    def _complete(self, stated: list[Parameter], means: list[Parameter]) -> list[Parameter]:
        paths = [row for row in stated if row.op == "~"]
        unobserved = (*self.latent, *self.effects)
        named = names_in(stated + means)
        self.observed = tuple(n for n in named if n not in (*unobserved, *self.process.items))
        if len(self.observed) + len(unobserved) > MAX_BETWEEN:
            raise InputError(f"level 2 is over the limit of {MAX_BETWEEN} variables.")
        causal_order((*unobserved, *self.observed), paths, "Remove one of them.")
        only_predict = Table((*stated, *means)).covariates
        self.covariates = tuple(name for name in self.observed if name in only_predict)
        outcomes = [name for name in self.observed if name not in only_predict]
        regressed = {row.lhs for row in paths}
        inner = {row.rhs for row in (*paths, *means, *self.loadings.values())}  # or indicators
        self.variables = (*unobserved, *outcomes)
        defaults = [
            Parameter(name, "~1", "", 2, value=0.0 if name in self.factors else None)
            for name in self.variables
        ]
        defaults += [Parameter(name, "~~", name, 2) for name in self.variables]
        for covarying in (
            [name for name in unobserved if name not in regressed],
            [name for name in outcomes if name not in regressed],
            [name for name in outcomes if name in regressed and name not in inner],
        ):
            defaults += _covariances(covarying, 2)
        return _with_defaults(stated, defaults)

    def _blocks(self) -> list[list[str]]:
        """Return the sets of variables that covary, in each of which every pair must."""
        links = {
            (a, b)
            for row in self.between
            if row.op == "~~" and row.value != 0
            for a, b in ((row.lhs, row.rhs), (row.rhs, row.lhs))
        }
        mates = {
            a: [b for b in self.variables if a == b or (a, b) in links] for a in self.variables
        }
        for a, block in mates.items():
            for b, c in combinations(block, 2):
                if (b, c) not in links:
                    raise InputError(
                        f"at level 2, '{a}' covaries with '{b}' and '{c}', which do not covary. "
                        f"Variables must covary in whole blocks: free '{b} ~~ {c}', or fix "
                        f"'{a} ~~ 0*{c}'."
                    )
        for row in self.between:
            if row.op == "~" and row.value != 0 and row.rhs in mates[row.lhs]:
                raise row.fault(f"'{row.lhs}' and '{row.rhs}' also covary. Keep one of the two.")
        return [block for name, block in mates.items() if block[0] == name]

    def _lay_out(self) -> None:
        blocks = self._blocks()
        self.variables = tuple(name for block in blocks for name in block)
        self.columns = ("", *self.covariates, *self.variables)  # "" is the constant
        m, sizes = len(self.variables), [len(block) for block in blocks]
        ends = np.cumsum(sizes, dtype=np.int64)
        self.block = np.repeat(np.c_[ends - sizes, ends], sizes, axis=0).astype(np.int64)
        self.equations = np.eye(m, len(self.columns), len(self.columns) - m)
        self.is_free = np.zeros(self.equations.shape, bool)
        for row in self.between:
            if row.op != "~~":
                self.equations[self.cell(row)] = -(row.value or 0.0)
                self.is_free[self.cell(row)] = row.value is None
        for row in self.measurement.tied:  # drawn with the items' parameters
            self.equations[self.cell(row)] = -1.0
            self.is_free[self.cell(row)] = False
        self.followers = np.array([self._followers(r) for r in range(m)], np.int64).reshape(m, 2)
        self.roles = np.array([SHARED if r.value is None else FIXED for r in self.coefficients])
        for name, k in self.effects.items():
            self.roles[k] = self.variables.index(name)

    def cell(self, row: Parameter) -> tuple[int, int]:
        """Return the place of a path or intercept in A, or of a covariance in Psi."""
        among = self.variables if row.op == "~~" else self.columns
        return self.variables.index(row.ends[0]), among.index(row.ends[1])

    def _followers(self, r: int) -> tuple[int, int]:
        """Return the one block that variable r predicts, if it has every coefficient it needs."""
        named = self.is_free | (self.equations != 0)
        users = np.flatnonzero(named[:, self.columns.index(self.variables[r])])
        users = users[users != r]
        if not len(users):
            return 0, 0
        lo, hi = self.block[users[0]]
        needed = named[slice(*self.block[r])].any(axis=0)
        return (lo, hi) if users[-1] < hi and self.is_free[lo:hi, needed].all() else (0, 0)

    def _check_factors(self) -> None:
        for row in self.between:
            if row.op == "~1" and row.lhs in self.factors and row.value != 0:
                raise row.fault(f"a factor's intercept is 0. Remove {row.name}.")
        for row in self.measurement.rows:
            if row.op == "~" and row.rhs not in (*self.covariates, *self.factors):
                raise row.fault(
                    f"'{row.lhs}' has no residual at level 2, so only factors and covariates can "
                    f"predict it. Remove {row.name}, or free that residual."
                )
        counts = Counter(row.lhs for row in self.loadings.values())
        for row in self.loadings.values():
            if counts[row.lhs] == 1 and row.rhs not in self.measurement.exact:
                raise row.fault(
                    f"one indicator cannot tell '{row.lhs}' from its residual. Use '{row.rhs}'."
                )

    def _check(self) -> None:
        self._check_factors()
        labels = Counter(row.label for row in self.table.rows)
        for row in self.table.rows:
            if row.label and labels[row.label] > 1 and row.op != "=~":
                raise row.fault(f"this engine ties only loadings. Use '{row.label}' only once.")
            is_series = row.level == 1 and row.lhs in self.process.series
            if row.op == "~1" and is_series and row.value is not None:
                raise row.fault(f"the intercept {row.name} cannot be fixed. Remove its value.")
            if row.op == "~~" and row.value and not row.is_variance:
                raise row.fault(f"{row.name} can be fixed only at 0. Free it, or use 0.")
            if row.is_variance and row.level == 2 and row.value is not None:
                raise row.fault(
                    f"the variance {row.name} cannot be fixed. Free it, or remove rv() for a "
                    "coefficient that all persons share."
                )
        if not self.free:
            raise InputError("every parameter is fixed. Free one.")
        check_definitions(self.table)


structure_of = lru_cache(maxsize=256)(Structure)
