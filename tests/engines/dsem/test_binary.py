"""Binary covariates of persons, in populations and in pilots."""

import numpy as np
import pytest
from scipy import stats

import simstudy
from simstudy.engines import dsem

SYNTAX = """level: 1
y ~ rv("ar")*lag(y)
level: 2
ar ~ 0.3*1 + 0.5*arm; ar ~~ 0.04*ar; arm ~ 0.3*1; arm ~~ 0.21*arm"""
POPULATION = {"syntax": SYNTAX, "binary": {"arm": [0, 1]}, "subjects": 30, "occasions": 20}


def test_the_persons_who_are_kept_are_a_mixture_of_truncated_normals():
    law = dsem.population(POPULATION).law
    means = np.array([0.3, 0.8])
    limits = (-1 - means) / 0.2, (1 - means) / 0.2
    kept = [0.7, 0.3] * (stats.norm.cdf(limits[1]) - stats.norm.cdf(limits[0]))
    parts = stats.truncnorm(*limits, means, 0.2).mean()
    ar, arm = map(law.variables.index, ("ar", "arm"))
    assert law.explosive == pytest.approx(1 - kept.sum(), abs=1e-6)
    assert law.drawn.mean[arm] == pytest.approx(kept[1] / kept.sum(), abs=1e-6)
    slope = law.drawn.covariance[ar, arm] / law.drawn.covariance[arm, arm]
    assert slope == pytest.approx(parts[1] - parts[0], abs=1e-5)


def test_a_pilots_arms_stay_arms():
    def drawn(settings):
        return next(dsem.population(settings).draw([np.random.default_rng(1)]).frames())

    model = 'level: 1\ny ~ rv("ar")*lag(y)\nlevel: 2\nar ~ arm'
    fit = simstudy.fit(model, drawn(POPULATION), engine="dsem", max_iterations=200)
    again = {key: value for key, value in fit.population().items() if key != "engine"}
    assert set(drawn(again)["arm"]) == {0, 1}
