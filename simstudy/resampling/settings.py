"""The settings of resampling, which a model of any engine takes."""

from collections.abc import Collection
from typing import Any, Literal

from simstudy.core import Engine, InputError, Scheme, Settings
from simstudy.settings import Schema, setting

MOST_RESAMPLES = 100_000
# With fewer, no p-value can fall below 0.05.
LEAST_FOR_INTERVAL = 40
LEAST_FOR_TEST = 20
KINDS = {
    "monte_carlo": "Monte Carlo",
    "percentile": "Percentile",
    "bias_corrected": "Bias-corrected",
}
SOURCES = {
    Scheme.monte_carlo: "draws of the estimates",
    Scheme.cases: "resamples of cases",
    Scheme.null_cases: "resamples of cases transformed to the null",
    Scheme.parametric: "data sets drawn from the fitted model",
}


class ResamplingSettings(Schema):
    intervals: Literal["wald", "monte_carlo", "percentile", "bias_corrected"] = setting(
        "wald", '"wald", "monte_carlo", "percentile" or "bias_corrected"'
    )
    bootstrap_test: bool = setting(False, "true or false")
    resampling: Literal["cases", "parametric"] | None = setting(None, '"cases" or "parametric"')
    resamples: int = setting(
        1000,
        f"a whole number from {LEAST_FOR_TEST} to {MOST_RESAMPLES}",
        ge=LEAST_FOR_TEST,
        le=MOST_RESAMPLES,
    )
    seed: int = setting(0, "a whole number, 0 or more", ge=0)

    @property
    def bootstraps_intervals(self) -> bool:
        return self.intervals in ("percentile", "bias_corrected")

    @property
    def interval_scheme(self) -> Scheme:
        if not self.bootstraps_intervals:
            return Scheme.monte_carlo
        return Scheme.parametric if self.resampling == "parametric" else Scheme.cases

    def in_force(self) -> dict[str, Any]:
        """Return those that change a result, so that a grid may vary `intervals` alone."""
        if self.intervals != "wald" and self.resamples < LEAST_FOR_INTERVAL:
            raise InputError(
                f"resamples = {self.resamples} are too few for a 95% interval. Use at least "
                f"{LEAST_FOR_INTERVAL}, and 1000 or more for results to report."
            )
        if not self.model_fields_set & {"intervals", "bootstrap_test"}:
            for key in sorted(self.model_fields_set):
                raise InputError(
                    f"'{key}' starts no bootstrap by itself. Add intervals = \"percentile\" or "
                    "bootstrap_test = true, or remove it."
                )
        stated = self.stated()
        if not (self.bootstraps_intervals or self.bootstrap_test):
            stated.pop("resampling", None)
        return stated if self.intervals != "wald" or self.bootstrap_test else {}

    def described(self, test: Scheme) -> dict[str, str]:
        """Say how the "intervals" and the "test" are made, if by resampling."""
        found = {}
        if self.intervals != "wald":
            source = SOURCES[self.interval_scheme]
            found["intervals"] = (
                f"{KINDS[self.intervals]} intervals, from {self.resamples:,} {source}"
            )
        if self.bootstrap_test:
            found["test"] = f"Bootstrap test, from {self.resamples:,} {SOURCES[test]}"
        return found


def split_settings(engine: Engine, table: Settings) -> tuple[dict[str, Any], ResamplingSettings]:
    """Return a model's settings for its engine, and those of resampling."""
    keys: Collection[str]
    keys = () if engine.CAPABILITIES.passes_settings else ResamplingSettings.model_fields
    resamples = table.get("intervals", "wald") != "wald" or table.get("bootstrap_test")
    if "seed" in engine.MODEL_DEFAULTS and not resamples:  # it is that of the engine's chains
        keys = {*keys} - {"seed"}
    ours = ResamplingSettings.read({key: table[key] for key in table if key in keys})
    return {key: table[key] for key in table if key not in keys}, ours


def refits(engine: Engine, settings: Settings) -> tuple[int, int]:
    """Return how many resamples a data set takes: for the model, and for each comparison's test."""
    ours = split_settings(engine, settings)[1]
    test = ours.resamples * ours.bootstrap_test
    return test + ours.resamples * ours.bootstraps_intervals, test
