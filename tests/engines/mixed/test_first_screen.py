"""What `simstudy run` prints of a power study."""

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
