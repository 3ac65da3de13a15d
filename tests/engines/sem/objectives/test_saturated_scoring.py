"""Scoring finds the saturated maxima that Newton's method finds, and none where it finds none."""

import numpy as np
import pytest
from conftest import draw

import simstudy
from simstudy.engines.sem.fitting import reference
from simstudy.engines.sem.objectives import saturated_scoring
from simstudy.numerics.optimise.query import End


@pytest.mark.parametrize("variances", ["free", "bounded"])
@pytest.mark.parametrize("max_steps", [1000, 3])
def test_scoring_changes_no_test_or_index(monkeypatch, tmp_path, variances, max_steps):
    population = {"preset": "configural", "items": 6, "clusters": 50, "between_residual": 0.02}
    design = {
        "seed": 3,
        "replications": 16,
        "populations": {"p": population | {"cluster_size": {"min": 2, "max": 18}}},
        "models": {"m": {"preset": "configural", "estimator": "MLR", "variances": variances}},
    }
    newton = simstudy.run(design, tmp_path / "newton", workers=1, progress=False)
    monkeypatch.setattr(saturated_scoring, "MANY_ITEMS", 1)
    monkeypatch.setattr(saturated_scoring, "MAX_STEPS", max_steps)
    scoring = simstudy.run(design, tmp_path / "scoring", workers=1, progress=False)
    ratio = newton.tests["test"] == "chisq"
    found, wanted = scoring.tests["statistic"], newton.tests["statistic"]
    assert wanted[ratio].count() > 4
    np.testing.assert_allclose(found[ratio], wanted[ratio], atol=1e-6, rtol=0)
    np.testing.assert_allclose(found, wanted, rtol=1e-4)
    np.testing.assert_allclose(scoring.indices["value"], newton.indices["value"], atol=1e-5)


@pytest.mark.parametrize("variances", ["free", "bounded"])
@pytest.mark.parametrize("missing", [0, 0.1])
def test_scoring_takes_variables_of_one_level(monkeypatch, variances, missing):
    sizes = {"clusters": 60, "cluster_size": {"min": 5, "max": 9}}
    data = draw(preset="configural", items=4, between_residual=0, missing=missing, **sizes)
    rng = np.random.default_rng(0)
    data["x"] = 5 + rng.normal(size=len(data)) + data["y1"].fillna(0)
    data["z"] = rng.normal(size=99)[data["cluster"]] + data.groupby("cluster")["x"].transform(
        "mean"
    )
    syntax = "level: 1\n f =~ y1 + y2 + y3 + y4; f ~ x\nlevel: 2\n g =~ y1 + y2 + y3 + y4; g ~ z"
    newton = simstudy.fit(syntax, data, estimator="MLR", variances=variances).statistics
    ends, score = [], reference.score_saturated
    monkeypatch.setattr(saturated_scoring, "MANY_ITEMS", 1)
    monkeypatch.setattr(saturated_scoring, "MANY_WITH_HOLES", 1)
    monkeypatch.setattr(
        reference, "score_saturated", lambda *a, **k: ends.append(score(*a, **k)) or ends[-1]
    )
    scoring = simstudy.fit(syntax, data, estimator="MLR", variances=variances).statistics
    assert [own.end[0] for own in ends] == [End.minimum] * (1 + (variances == "bounded"))
    for name in ("chisq", "scaling_factor", "srmr_within", "srmr_between"):
        assert scoring[name] == pytest.approx(newton[name], rel=1e-5, nan_ok=name == "srmr_between")
