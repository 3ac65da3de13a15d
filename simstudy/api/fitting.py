"""Fit one model to one data set, and compare two fits."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from simstudy import engines
from simstudy.core import CONVERGED, Batch, Estimator, InputError, Origin, Report, Status, suggest
from simstudy.numerics.statistics import compare_fits
from simstudy.numerics.threads import one_thread, one_thread_around

WHOLE_NUMBERS = ("iterations", "rows_used", "clusters", "npar", "df", "baseline_df", "df_diff")


def _plain(statistics: Mapping[str, Any]) -> dict[str, float]:
    return {
        name: int(value) if name in WHOLE_NUMBERS and np.isfinite(value) else float(value)
        for name, value in statistics.items()
    }


class Fit:
    """One model fitted to one data set."""

    def __init__(self, estimator: Estimator, report: Report) -> None:
        self._estimator, self._report = estimator, report
        self.status = Status(report.fit.status[0]).name
        self.converged = Status[self.status] in CONVERGED
        self.message = report.fit.message[0]
        self.warnings = report.fit.warnings[0]
        self.statistics = _plain(report.statistics)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Return one of the engine's own methods, such as `modification_indices`."""
        methods = {} if name.startswith("_") else self._report.methods
        if name not in methods:
            raise AttributeError(f"this fit has no '{name}'. {suggest(name, methods)}")
        return one_thread_around(methods[name])

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._report.methods]

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """One row per parameter, fixed and defined ones too."""
        return pd.DataFrame(self._report.parameters)

    @property
    def syntax(self) -> str:
        """The model as it was fitted, with a preset written out."""
        return self._estimator.describe()

    def _headlines(self) -> list[str]:
        tests = self._report.fit.tests
        notes = [self.warnings, *(f"{k}: {t.message[0]}" for k, t in tests.items() if t.message[0])]
        return [f"Status: {self.status}. {self.message}".strip(), *filter(None, notes)]

    def _shown(self) -> dict[str, str]:
        return {
            name: f"{value:.3f}" if isinstance(value, float) else str(value)
            for name, value in self.statistics.items()
            if name != "trace" and not np.isnan(value)
        }

    def summary(self) -> str:
        """Return the status, the statistics and the parameters as text."""
        if own := self._report.methods.get("summary"):
            with one_thread():
                return "\n".join([*self._headlines(), "", own()])
        return "\n".join(
            [
                *self._headlines(),
                "",
                *(f"  {name:<18}{value:>14}" for name, value in self._shown().items()),
                "",
                self.parameters.to_string(index=False, na_rep="", float_format="{:.3f}".format),
            ]
        )

    def _repr_html_(self) -> str:
        from simstudy.report.markup import card

        status, *notes = self._headlines()
        statistics = ", ".join(f"{name} {value}" for name, value in self._shown().items())
        numbers = self.parameters.select_dtypes("float").map("{:.3f}".format, na_action="ignore")
        return card(status, [*notes, statistics], [self.parameters.assign(**numbers)])

    def __repr__(self) -> str:
        return f"<Fit: {self.status}, loglik {self.statistics.get('loglik', np.nan):.3f}>"


def fit(model: Any, data: pd.DataFrame, engine: str = engines.DEFAULT, **settings: Any) -> Fit:
    """Fit `model`, which is syntax or a preset's name, to `data`.

    `settings` are those of a model in a design. Bad input raises a ValueError. A fit that fails
    does not: see its `status` and `message`.
    """
    if not isinstance(data, pd.DataFrame):
        raise InputError(f"data must be a pandas DataFrame, not {type(data).__name__}.")
    family = engines.get(engine)
    given = {key: value for key, value in settings.items() if value is not None}
    table = family.model_settings(given | family.model_table(model), Origin(Path.cwd()))
    batch = Batch.of([data])
    estimator = family.estimator(table, batch.columns)
    with one_thread():
        return Fit(estimator, estimator.report(batch))


def compare(a: Fit, b: Fit) -> dict[str, Any]:
    """Test the more restricted of two nested fits to the same data against the other.

    A statistic that is undefined is NaN, and `message` gives the reason.
    """
    restricted, general = sorted((a, b), key=lambda fitted: fitted.statistics["npar"])
    if a.statistics["npar"] == b.statistics["npar"]:
        raise InputError("the two models have equally many parameters. Compare them by AIC or BIC.")
    with one_thread():
        restricted._estimator.check_nested_in(general._estimator)
    if not np.allclose(a._report.fingerprint, b._report.fingerprint, rtol=1e-9, atol=0):
        raise InputError("the two models were fitted to different data. Fit both to the same rows.")
    tests = compare_fits(
        restricted._report.fit.measures,
        general._report.fit.measures,
        np.array([a.converged and b.converged]),
        a._estimator.robust and b._estimator.robust,
    )
    result = {"df_diff": tests["chisq_diff"].df[0]}
    for name, test in tests.items():
        result |= {name: test.statistic[0], name.replace("chisq_diff", "pvalue"): test.pvalue[0]}
    messages = dict.fromkeys(test.message[0] for test in tests.values())
    return {**_plain(result), "message": " ".join(filter(None, messages))}
