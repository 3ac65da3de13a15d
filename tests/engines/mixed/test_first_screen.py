"""What `simstudy run` prints of a power study."""

import pytest
from conftest import run


def test_the_first_screen_of_a_power_study_has_a_column_for_each_size(tmp_path):
    population = {"engine": "mixed", "syntax": "y ~ arm * x + (1 | site)"}
    population["units"] = {"site": "{sites}", "row": 5}
    population["predictors"] = {"arm": {"level": "site", "treatment": "balanced"}}
    population["predictors"]["x"] = {"level": "row"}
    population["values"] = {"arm": "{effect}", "x": 0.2, "arm:x": 0}
    design = {"seed": 1, "replications": 20, "populations": {"p": population}}
    design["grid"] = {"effect": [0.3, 0.6, 0.9], "sites": [10, 20, 40, 80]}
    design["models"] = {"m": {"engine": "mixed", "syntax": population["syntax"]}}
    results = run(design, tmp_path)
    text = results.summary("overview", width=80)
    assert len(text.splitlines()) <= 60
    power = results.rejection_rates(where={"test": "arm", "effect": 0.6})["rate"]
    row = " ".join(f"{100 * rate:.1f}" for rate in power)
    for said in ("BY sites model test effect 10 20 40 80", f"m arm 0.6 {row} m arm 0.9"):
        assert said in " ".join(text.split())


def power_row(results, parameter):
    power = results.performance(where={"parameter": parameter})["power"]
    return " ".join(f"{100 * rate:.1f}" for rate in power)


def test_the_first_screen_has_the_power_of_a_factors_single_coefficients(tmp_path):
    population = {"engine": "mixed", "syntax": "y ~ arm + (1 | site)"}
    population["units"] = {"site": "{sites}", "row": 5}
    arm = {"level": "site", "treatment": "balanced", "values": ["a", "b", "c"]}
    population |= {"predictors": {"arm": arm}, "values": {"armb": 0, "armc": 0.9}}
    design = {"seed": 1, "replications": 20, "populations": {"p": population}}
    design["grid"] = {"sites": [12, 24, 48]}
    design["models"] = {"m": {"engine": "mixed", "syntax": population["syntax"]}}
    results = run(design, tmp_path)
    text = " ".join(results.summary("overview", width=80).split())
    assert "BY sites (armc)" in text and f"m {power_row(results, 'armc')}" in text
    assert "armb" not in text and "Intercept" not in text


@pytest.mark.parametrize("sizes", [[50, 100], list(range(40, 200, 20))])
def test_the_first_screen_has_the_power_of_paths_and_indirect_effects(tmp_path, sizes):
    design = {"seed": 1, "replications": 20, "grid": {"rows": sizes}}
    design["populations"] = {"p": {"syntax": "m ~ 0.3*x; y ~ 0.3*m"}}
    design["models"] = {"full": {"syntax": "m ~ a*x; y ~ b*m; ab := a*b", "estimator": "MLR"}}
    results = run(design, tmp_path)
    text = " ".join(results.summary("overview", width=100).split())
    for name in ("m~x", "ab"):
        assert f"full {name} {power_row(results, name)}" in text
    assert "~~" not in text and "not identified" not in text
