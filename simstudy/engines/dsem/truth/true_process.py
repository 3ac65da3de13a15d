"""What a model's level 1 is in each person of a population.

A parameter is given as a combination: its weights on 1 and on the population's level-2 variables.
"""

import numpy as np

from simstudy.core import Floats
from simstudy.engines.dsem.model.structure import Structure
from simstudy.engines.dsem.population.persons import Law
from simstudy.engines.dsem.truth.equations import EXACT, Regressions
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.truth.rerouting import causes, confounded, other_routes
from simstudy.models.timeseries.stationary_moments import Step

Combinations = dict[Parameter, Floats | str]  # or why there is none. A variance is its logarithm
VARIES = "it differs between the population's persons"
NOISY = "the population has no such series, but factors that its items measure with error"
OTHER_INTERVAL = "over the model's interval, the population's process has no parameter like it"


def true_process(structure: Structure, law: Law, steps: float | None) -> Combinations:
    """Return the model's coefficients and covariances, where an intercept is the series' mean."""
    time = structure.process.series[structure.trend] if structure.trend >= 0 else None
    series = [name for name in structure.process.series if name != time]
    rows = [row for row in (*structure.coefficients, *structure.covariances) if row.lhs != time]
    if not set(series) <= set(law.process.series):
        lacking = "the population lacks one of the model's series"
        return dict.fromkeys(rows, NOISY if law.process.factors else lacking)
    found: Combinations = {}
    for row in rows:
        if row.op == "~1":
            found[row] = law.combinations[law.process.series.index(row.lhs)]
        elif row.rhs == time:  # populations have no trend
            found[row] = law.constant(0.0)
    rows = [row for row in rows if row not in found]
    if steps == 1 or not any(row.lag for row in law.within):
        return found | (
            _solution(structure, law, series, rows, 1) or _generating(structure, law, rows)
        )
    solution = None
    if steps and steps % 1 == 0 and law.process.lags == 1:
        solution = _solution(structure, law, series, rows, int(steps))
    return found | (solution or dict.fromkeys(rows, OTHER_INTERVAL))


def _today_and_before(
    law: Law, coefficients: Floats, series: list[str], lags: int, steps: int
) -> Floats:
    """Return the covariances of the series' past, as if that were standard noise, and present.

    Several `steps` need a population with one lag.
    """
    process, p = law.process, len(law.process.series)
    paths = np.zeros((p, lags + 1, p))
    for row, value in zip(process.coefficients, coefficients, strict=True):
        if row.op == "~":
            paths[process.series.index(row.lhs), row.lag, process.series.index(row.rhs)] = value
    at = [process.series.index(name) for name in series]
    total = np.linalg.inv(np.eye(p) - paths[:, 0])
    shocks = np.exp(coefficients[p : 2 * p] / 2)[:, None] * np.linalg.cholesky(law.correlation)
    if steps > 1:
        noise = total @ shocks
        day = Step((total @ paths[:, 1])[None], np.zeros((1, p, 1)), (noise @ noise.T)[None])
        (paths[:, 1],), _, (covariance,) = day.repeated(steps)
        total, shocks = np.eye(p), np.linalg.cholesky(covariance)
    today = total[at] @ np.c_[paths[:, 1:, at].reshape(p, -1), shocks]
    root = np.r_[np.eye(lags * len(at), today.shape[1]), today]
    return root @ root.T


def _solution(
    structure: Structure, law: Law, series: list[str], rows: list[Parameter], steps: int
) -> Combinations | None:
    """Solve the model for persons who differ in one effect at a time, and then in all.

    It reproduces level 1 if it does so for each of them, with one value of what it shares and with
    random effects that are linear in the population's, and so normal.
    """
    omitted = causes(law.within, series) - set(series)
    if confounded(rows, law.within) or any(row.lag and row.rhs in omitted for row in law.within):
        return None
    lags = max(structure.process.lags, law.process.lags)
    past = [Parameter("", "~", y, 1, lag=lag).term for lag in range(1, lags + 1) for y in series]
    equations = Regressions(past, series, rows)

    def person(variables: Floats, aside: float = 0.0) -> Floats:
        covariance = _today_and_before(law, law.combinations @ variables, series, lags, steps)
        solution = equations.solve(covariance, aside)
        if not solution.exact:
            return np.full(len(rows), np.nan)
        values = np.array([equations.value(solution, row) for row in rows])
        variances = dict(zip(series, solution.residual.diagonal(), strict=True))
        for k, row in enumerate(rows):
            if row.is_variance:
                values[k] = np.log(values[k])
            elif row.op == "~~" and structure.process.is_correlation(row):
                values[k] /= np.sqrt(variances[row.lhs] * variances[row.rhs])
        return values

    centre = np.r_[1, law.stated.mean]
    sd = np.r_[0, np.sqrt(law.stated.covariance.diagonal())]
    sd[~law.combinations[len(law.process.series) :].any(axis=0)] = 0
    typical, weights = person(centre), np.zeros((len(rows), len(centre)))
    if np.isnan(typical).any():
        return None
    rounding = EXACT * (np.abs(typical) + [row.is_variance for row in rows])
    for k in np.flatnonzero(sd):
        change = person(centre + sd * (np.arange(len(sd)) == k)) - typical
        weights[:, k] = np.where(np.abs(change) <= rounding, 0.0, change) / sd[k]
    away = -sd * np.linspace(0.6, 0.9, len(sd))
    shared = [not row.random for row in rows]
    if weights[shared].any() or not np.allclose(
        person(centre + away, aside=0.1), typical + weights @ away, rtol=1e-7, atol=1e-12
    ):
        return None
    weights[:, 0] = typical - weights @ centre
    weights[np.abs(weights[:, 0]) < rounding, 0] = 0.0
    return dict(zip(rows, weights, strict=True))


def _generating(structure: Structure, law: Law, rows: list[Parameter]) -> Combinations:
    """Match each row with the population's of the same meaning. A path that it lacks is 0."""
    process = law.process
    theirs = dict(zip((row.key for row in process.coefficients), law.combinations, strict=True))
    routes = other_routes(rows, law.within)
    found: Combinations = {}
    for row in rows:
        if row.key in routes:
            found[row] = routes[row.key]
        elif row.op == "~" or row.is_variance:
            found[row] = theirs.get(row.key, law.constant(0.0))
        else:
            value = law.correlation[process.pair(row)]
            found[row] = law.constant(value)
            if value and not structure.process.is_correlation(row):
                logs = theirs[1, "~~", row.lhs, row.lhs] + theirs[1, "~~", row.rhs, row.rhs]
                found[row] = VARIES if logs[1:].any() else law.constant(value * np.exp(logs[0] / 2))
    return found
