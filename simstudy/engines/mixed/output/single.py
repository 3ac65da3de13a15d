"""One fit in full, with the methods that `simstudy.fit` offers on it."""

from functools import partial

import numpy as np

from simstudy.core import InputError, Report
from simstudy.engines.mixed.generalised.fitted import GeneralisedFitted
from simstudy.engines.mixed.inference.fitted import Fitted
from simstudy.engines.mixed.output import pilot, predictions, summary, tables


def report_of(fitted: Fitted) -> Report:
    if not len(fitted.sets):
        lacking = fitted.sample.most_missing() * bool(fitted.has_few_rows[0])
        raise InputError(fitted.message[0] + lacking)
    fit = fitted.batch_fit()
    statistics = {name: values[0] for name, values in fit.measures.items()}
    criterion = "reml_criterion" if fitted.settings.reml else "deviance"
    statistics[criterion] = -2 * statistics["loglik"]
    statistics |= {name: values[0] for name, values in fit.indices.items()}
    parameters = {name: values[0] for name, values in fitted.table._asdict().items()}
    frames = {
        "tests": partial(tables.tests, fitted),
        "marginal_means": partial(predictions.marginal_means, fitted),
        "conditional_modes": partial(tables.conditional_modes, fitted),
    }
    if isinstance(fitted, GeneralisedFitted):
        frames["marginal_effects"] = partial(tables.marginal_effects, fitted)
    methods = {
        "summary": partial(summary.text, fitted),
        "predict": partial(predictions.predict, fitted),
        "population": partial(pilot.as_population, fitted),
    }
    outcome = fitted.data.values[fitted.data.fixed[-1]]
    fingerprint = np.r_[len(outcome), outcome.var(), np.abs(outcome).mean()]
    parameters = {"parameter": list(fit.estimates.names), **parameters}
    return Report(fit, statistics, parameters, fingerprint, frames, methods)
