"""A preset plus a line, further reliabilities, and diagnostics for a finished study."""

import numpy as np
import pandas as pd
import pytest
from conftest import assert_same_tables, draw, run, small

import simstudy
from simstudy.engines.sem.model.presets import item_lists
from simstudy.engines.sem.settings import ModelSettings
from simstudy.store.folder import tidy
from simstudy.store.manifest import read_manifest
from simstudy.store.snapshot import Snapshot

TEAMS = {"preset": "configural", "clusters": 60, "cluster_size": 8, "between_residual": 0.1}


def test_added_lines_are_drawn_and_fitted_with_their_true_values(tmp_path):
    stated = {"within": "y1 ~~ 0.2*y3", "between": "fb ~ 0.3*w"}
    design = {
        "seed": 1,
        "replications": 100,
        "populations": {"p": TEAMS | {"add": stated}},
        "models": {
            "m": {"preset": "configural", "add": {"within": "y1 ~~ y3", "between": "fb ~ w"}}
        },
    }
    rows = run(design, tmp_path).performance().set_index("parameter").loc[["y1~~y3", "fb~w.l2"]]
    assert rows["true"].tolist() == pytest.approx([0.2, 0.3])
    assert (rows["bias"].abs() < 4 * rows["bias_mcse"]).all()


@pytest.mark.parametrize(
    ("added", "said"),
    [
        ({"site": "y1 ~~ y2"}, "add.site needs a further level"),
        ({"within": "y1 ~~"}, "add.within: "),
        ({"within": "level: 1\ny1 ~~ y2"}, "has a 'level:'"),
        ({"inside": "y1 ~~ y2"}, "add"),
    ],
)
def test_bad_added_lines_are_refused(added, said):
    with pytest.raises(ValueError, match=said):
        simstudy.fit("configural", draw(**TEAMS), cluster="cluster", add=added)


def test_thresholds_of_zero_are_off():
    pd.testing.assert_frame_equal(draw(**TEAMS, thresholds=0), draw(**TEAMS))


def test_level_specific_reliabilities_have_their_closed_forms(tmp_path):
    loadings = np.array([0.5, 0.6, 0.7, 0.8, 0.9])
    population = TEAMS | {"loading": loadings.tolist()}
    model = {"preset": "configural", "diagnostics": ["level_reliability"]}
    design = {
        "seed": 1,
        "replications": 2,
        "populations": {"p": population},
        "models": {"m": model},
    }
    true = run(design, tmp_path).performance().set_index("parameter")["true"]
    for name, variance, errors in (
        ("within(fw)", 1, 1 - loadings**2),
        ("between(fb)", 0.25, np.full(5, 0.1)),
    ):
        common = loadings.sum() ** 2 * variance
        whole, signal = common + errors.sum(), (loadings**2 * variance / errors).sum()
        alpha = 5 / 4 * (1 - (loadings**2 * variance + errors).sum() / whole)
        found = [true[f"{kind}_{name}"] for kind in ("alpha", "composite", "h")]
        assert found == pytest.approx([alpha, common / whole, signal / (1 + signal)])


def test_alpha_of_a_model_that_fits_exactly_is_cronbachs():
    items = draw(preset="configural", rows=200, items=3)
    found = simstudy.fit("f =~ y1 + y2 + y3", items).level_reliability().set_index("parameter")
    alpha = 1.5 * (1 - items.var().sum() / items.sum(axis=1).var())
    assert found.loc["alpha(f)", "est"] == pytest.approx(alpha)


def test_diagnostics_are_added_to_a_finished_study_but_not_dropped(tmp_path):
    more = small(models__zero__diagnostics=["icc"])
    run(small(), tmp_path / "grown")
    grown, fresh = run(more, tmp_path / "grown"), run(more, tmp_path / "fresh")
    assert_same_tables(grown, fresh)
    assert len(pd.read_parquet(tmp_path / "grown" / "estimates")) == len(fresh.estimates)
    with pytest.raises(ValueError, match="diagnostics was"):
        run(small(), tmp_path / "grown")


def test_a_run_of_the_earlier_design_does_not_tidy_the_new_rows_away(tmp_path):
    more = small(models__zero__diagnostics=["icc"])
    run(small(), tmp_path)
    earlier = read_manifest(tmp_path)
    run(more, tmp_path, shard=(1, 1))  # which leaves the old rows beside the new
    tidy(Snapshot(tmp_path, earlier))
    snapshot = Snapshot(tmp_path)
    assert not any(map(snapshot.missing, snapshot.study.cells))


def test_a_covariate_of_the_population_is_no_item_of_a_plain_preset(tmp_path):
    design = {
        "seed": 1,
        "replications": 2,
        "populations": {"p": TEAMS | {"add": {"within": "fw ~ 0.5*x", "between": "fb ~ 0.3*w"}}},
        "models": {"plain": {"preset": "configural"}},
    }
    true = run(design, tmp_path).performance().set_index("parameter")["true"]
    loadings = true[true.index.str.startswith("fw=~")]
    assert loadings.to_dict() == pytest.approx({f"fw=~y{i}": 0.7 * 1.25**0.5 for i in range(1, 6)})


@pytest.mark.parametrize(
    "lines", ["fb ~~ w + z", "w + z ~~ fb", "w + z ~ fb", "y1 ~ w:z", "fb ~ w + m\ny1 ~~ y2"]
)
def test_the_covariates_of_added_lines_are_no_items(lines):
    given = {"preset": "configural", "add": {"between": lines}, "derive": {"m": "mean(z)"}}
    columns = ["cluster", "y1", "y2", "y3", "w", "z"]
    assert item_lists(ModelSettings.read(given), columns) == {"f1": ["y1", "y2", "y3"]}


def true_values(folder, population, model):
    design = {"seed": 1, "replications": 2, "populations": {"p": TEAMS | population}}
    design["models"] = {"m": {"preset": "configural"} | model}
    return run(design, folder).performance().set_index("parameter")["true"]


def test_added_covariates_do_not_count_when_items_are_dealt_to_factors(tmp_path):
    population = {"items": 6, "factors": 2, "add": {"between": "fb_f1 ~ 0*w"}}
    true = true_values(tmp_path, population, {"factors": 2})
    assert true[true.index.str.contains("fw_f2=~")].to_dict() == pytest.approx(
        {f"fw_f2=~y{i}": 0.7 for i in (4, 5, 6)}
    )


@pytest.mark.parametrize("tied", [[], ["loadings"]])
def test_added_lines_have_an_entry_for_each_group_and_definitions(tied, tmp_path):
    drawn = {"between": "fb ~ c(0.1, 0.3, -0.2)*w", "within": "y1 ~~ c(0.2, 0, 0.2)*y3"}
    fitted = {
        "within": "y1 ~~ c(NA, 0, NA)*start(0.1)*y3 + c('r', '', 's')*y3; r == s",
        "between": "fb ~ c(a, b, d)*w; gap := b - a",
    }
    model = {"group": "group", "group_equal": tied, "add": fitted}
    true = true_values(tmp_path, {"groups": ["x", "y", "z"], "add": drawn}, model)
    names = ["fb~w.l2.gx", "fb~w.l2.gy", "fb~w.l2.gz", "gap", "y1~~y3.gz"]
    assert true[names].tolist() == pytest.approx([0.1, 0.3, -0.2, 0.2, 0.2])
    assert "y1~~y3.gy" not in true


def test_added_lines_may_be_definitions_alone():
    fit = simstudy.fit("configural", draw(**TEAMS), add={"between": "twice := 2*icc"})
    found = fit.parameters.set_index("parameter")["est"]
    assert found["twice"] == pytest.approx(2 * found["icc"])


def test_a_list_of_the_wrong_length_is_refused_with_its_place():
    with pytest.raises(ValueError, match=r"add.between: .*c\(\) has 3 entries"):
        draw(**TEAMS, groups=2, add={"between": "fb ~ c(1, 2, 3)*w"})
