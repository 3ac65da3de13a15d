"""Which model may ask for a comparison's bootstrap, and the seed of resamples."""

import pytest
from conftest import run

import simstudy
from resampling.cases import MEDIATION, sample

TEST = {"bootstrap_test": True, "resamples": 40}
FULL, INDIRECT = "m ~ x; y ~ m + x", "m ~ x; y ~ m"


def test_a_comparison_is_bootstrapped_whichever_model_asks():
    data = sample()
    first = simstudy.compare(simstudy.fit(INDIRECT, data, **TEST), simstudy.fit(FULL, data))
    second = simstudy.compare(simstudy.fit(INDIRECT, data), simstudy.fit(FULL, data, **TEST))
    assert 0.05 < first["pvalue_boot"] == second["pvalue_boot"] < 1


def test_in_a_study_each_restricted_model_gets_its_own_resamples(tmp_path):
    found = []
    for on_general in (False, True):
        narrow, wide = ({}, TEST) if on_general else (TEST, {})
        design = {
            "seed": 1,
            "replications": 3,
            "populations": {"p": {"syntax": "m ~ 0.4*x; y ~ 0.1*m", "rows": 60}},
            "models": {
                "full": {"syntax": FULL} | wide,
                "indirect": {"syntax": INDIRECT} | narrow,
                "direct": {"syntax": "m ~ x; y ~ 0*m + x"} | narrow,
            },
            "comparisons": {"c": ["indirect", "full"], "b": ["direct", "full"]},
        }
        tests = run(design, tmp_path / str(on_general)).tests
        found.append(tests.query("test == 'chisq_diff_boot'")["pvalue"].tolist())
    assert len(found[0]) == 6 and found[0] == found[1]


@pytest.mark.parametrize("intervals", ["percentile", "monte_carlo"])
def test_a_seed_gives_other_resamples_and_repeats_them(intervals):
    def lower(**seed):
        fit = simstudy.fit(MEDIATION, sample(), intervals=intervals, resamples=100, **seed)
        return fit.parameters.set_index("parameter")["lower"]["ind"]

    assert lower() == lower(seed=0) != lower(seed=1) == lower(seed=1) != lower(seed=2)


@pytest.mark.parametrize(("engine", "said"), [("sem", "Bayes"), ("mixed", "starts no bootstrap")])
def test_a_seed_that_seeds_nothing_is_refused(engine, said):
    with pytest.raises(ValueError, match=said):
        simstudy.fit("y ~ x", sample(), engine=engine, seed=1)
