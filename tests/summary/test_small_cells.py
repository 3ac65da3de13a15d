"""Many cells of five replications pool to what theory gives."""

import numpy as np
import pytest
from conftest import run
from scipy import stats

from simstudy.summary import quantiles

CELLS, ROWS = 400, 200
SE = ROWS**-0.5


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    design = {
        "seed": 3,
        "replications": 5,
        "grid": {"effect": np.linspace(0.1, 0.5, CELLS).round(4).tolist()},
        "populations": {"p": {"syntax": "y ~ {effect}*x + 0*a + 0*b + 0.75*c", "rows": ROWS}},
        "models": {
            "full": {"syntax": "y ~ x + 0*a + 0*b + c"},
            "short": {"syntax": "y ~ x"},
        },
    }
    return run(design, tmp_path_factory.mktemp("small"))


def assert_near(row, expected):
    for name, value in expected.items():
        assert abs(row[name] - value) < 3.5 * row[f"{name}_mcse"], name


def test_performance(results):
    row = results.performance(by=[], where={"parameter": "y~x", "model": "full"}).iloc[0]
    normal = {"robust_se": SE, "median_absolute_error": stats.norm.ppf(0.75) * SE, "median_bias": 0}
    assert_near(row, normal | {"relative_se_error": 0, "bias_eliminated_coverage": 0.95})
    assert row["relative_se_error"] == pytest.approx(row["model_se"] / row["empirical_se"] - 1)
    own = results.estimates.query("parameter == 'y~x' and model == 'full'")
    assert row["median_se"] == pytest.approx(own["se"].median())
    assert row["median_se_n"] == 5 * CELLS


def test_quantiles_and_indices(results):
    row = results.test_statistics(by=[], where={"test": "chisq", "model": "full"}).iloc[0]
    assert_near(row, {f"q{p}": stats.chi2.ppf(p / 100, 2) for p in (50, 90, 95, 99)})
    row = results.fit_indices(by=[], where={"index": "rmsea", "model": "full"}).iloc[0]
    own = results.indices.query("index == 'rmsea' and model == 'full'")
    assert row["index_median"] == pytest.approx(own["value"].median())


def test_several_passes_give_the_same_quantiles(results, monkeypatch):
    at_once = results.performance(by=[])
    monkeypatch.setattr(quantiles, "VALUES", 5000)
    assert results.performance(by=[]).equals(at_once)


def test_relative_precision(results):
    row = results.differences("short", by=[], where={"parameter": "y~x"}).iloc[0]
    assert_near(row, {"relative_precision": 0.75**2})
    assert row["relative_precision_mcse"] < 0.1


def test_the_first_screen_has_the_pooled_type_1_error(results):
    rate = results.rejection_rates(by=[], where={"test": "chisq", "model": "full"})["rate"].item()
    text = " ".join(results.summary("overview").split())
    assert f"{100 * rate:.1f} [0.0, " in text
    assert "With 5 replications in a cell" in text
