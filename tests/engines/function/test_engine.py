"""The function engine."""

import time
import warnings

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, WINDOWS, assert_same_tables, run, small

import simstudy
from simstudy.design.resolve import resolve
from simstudy.engines.function.code import _is_users_file

CODE = """
import functools
import pandas as pd
SHIFT = 0

@functools.cache
def scale():
    return 1

class Tools:
    @classmethod
    def weight(cls):
        return scale() * 1.0

def centre(y):
    return y.mean() * Tools.weight() + SHIFT

def draw(rng, size, mean=0.0):
    return pd.DataFrame({"y": rng.normal(mean, 1, size)})

def fit(data):
    return {"estimates": {"mean": (centre(data["y"]), len(data) ** -0.5)}}
"""
DESIGN = """
seed = 4
replications = 30
grid = { size = [5, 10], mean = 0.5 }
populations.normal = { engine = "function", function = "code.py:draw" }
models.z = { engine = "function", function = "code.py:fit" }
"""


def draw(rng, size, mean=0.0):
    return pd.DataFrame({"y": rng.normal(mean, 1, size)})


def design_of(population=draw, **models):
    return {
        "seed": 4,
        "replications": 30,
        "grid": {"size": [5, 10], "mean": 0.5},
        "populations": {"normal": {"engine": "function", "function": population}},
        "models": {name: {"engine": "function", "function": fit} for name, fit in models.items()},
    }


@pytest.fixture
def files(tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    (tmp_path / "design.toml").write_text(DESIGN)
    return tmp_path


def test_files_and_callables_agree_and_only_replay_runs_the_code(files):
    results = run(files / "design.toml", files / "a", workers=2)
    z = lambda data: {"estimates": {"mean": (data["y"].mean(), len(data) ** -0.5)}}  # noqa: E731
    assert_same_tables(run(design_of(z=z), files / "b"), results)
    row = results.estimates.query("size == 10 and replication == 7").iloc[0]
    assert row["est"] == simstudy.load(files / "a").data(7, size=10)["y"].mean()
    assert (row["true"], row["upper"] - row["est"]) == pytest.approx((0.5, 1.959964 / 10**0.5))

    (files / "code.py").write_text("raise SystemExit('ran')")
    assert "CONVERGENCE" in simstudy.load(files / "a").summary()
    with pytest.raises(ValueError, match="cannot be drawn again"):
        simstudy.load(files / "a").data(7, size=10)


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("SHIFT = 0", "SHIFT = 1", {"z"}),
        ("y.mean()", "y.median()", {"z"}),
        ("* 1.0", "* 2.0", {"z"}),
        ("return 1", "return 3", {"z"}),
        ("mean, 1, size", "mean, 2, size", {"normal"}),
        ("SHIFT = 0", "# A comment.\nSHIFT = 0\n\ndef unrelated():\n    return 1", set()),
    ],
)
def test_what_counts_as_edited_code(old, new, changed, files):
    def stamps():
        cell = resolve(files / "design.toml").cells[0]
        return {("normal", cell.spec.stamp), ("z", cell.models["z"].stamp)}

    before = stamps()
    (files / "code.py").write_text(CODE.replace(old, new))
    assert {name for name, _ in stamps() - before} == changed


def test_an_edit_to_a_module_beside_the_file_is_refused(files, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (files / "beside.py").write_text("def shift():\n    return 0")
    (files / "code.py").write_text("import beside\n" + CODE.replace("+ SHIFT", "+ beside.shift()"))
    assert set(run(files / "design.toml", files / "out").fits["status"]) == {"ok"}
    (files / "beside.py").write_text("def shift():\n    return 1")
    with pytest.raises(ValueError, match="the code of models.z has changed"):
        run(files / "design.toml", files / "out")


def test_errors_and_warnings_are_counted_and_survive_a_merge(tmp_path):
    def fails(data):
        warnings.warn("shaky", stacklevel=1)
        raise KeyError("treat")

    for index in range(2):
        run(design_of(fails=fails), tmp_path / str(index), shard=(index, 2))
    results = simstudy.merge(tmp_path / "0", tmp_path / "1")
    convergence, message = results.convergence(by=[]).iloc[0], results.messages(by=[]).iloc[0]
    assert (convergence["n_error"], convergence["n_not_converged"]) == (60, 0)
    assert (message["n"], message["warnings"]) == (60, "UserWarning: shaky")
    assert message["message"] == "KeyError: 'treat' (in fails, line 3 of the function)"
    assert "KeyError: 'treat'" in results.summary()


def test_ragged_answers_failed_draws_and_changed_data_stay_with_their_replication(tmp_path):
    def moody(rng, size, mean):
        if rng.random() < 0.2:
            raise ValueError("no data")
        return draw(rng, size, mean)

    def spoils(data, rng):
        first = data["y"][0]
        data.loc[:, "y"] = 99.0
        return {"estimates": {"high" if first > 0 else "low": rng.random()}}

    def reads(data):
        return {"tests": {"mean": 0.01}, "indices": {"top": data["y"].max()}}

    design = design_of(moody, spoils=spoils, reads=reads)
    results = run(design, tmp_path / "whole")
    usable = results.fits.query("status == 'ok'")
    assert 0 < len(usable) < 120
    assert len(results.estimates) == len(results.indices) == len(usable) / 2
    assert results.estimates["est"].is_unique
    assert results.indices["value"].max() < 10
    assert not results.tests["null_true"].any()
    for index in (1, 0):
        sharded = run(design, tmp_path / "sharded", shard=(index, 2))
    assert_same_tables(sharded, results)


def test_mixed_with_built_in_engines(unbroken, tmp_path):
    def clustered(rng, clusters):
        y = rng.normal(size=(clusters * 5, 4)) + rng.normal(size=(clusters * 5, 1))
        y += np.repeat(rng.normal(size=(clusters, 4)) + rng.normal(size=(clusters, 1)), 5, axis=0)
        return pd.DataFrame(y, columns=list("abcd")).assign(
            cluster=np.repeat([f"c{j}" for j in range(clusters)], 5)
        )

    design = small(
        populations__own={"engine": "function", "function": clustered},
        models__count={
            "engine": "function",
            "function": lambda data: {"indices": {"groups": data["cluster"].nunique()}},
        },
    )
    results = run(design, tmp_path)
    assert (
        results.tests.query("population == 'main'")
        .drop(columns="cluster_n")
        .equals(unbroken.tests.drop(columns="cluster_n"))
    )
    groups = results.indices.query("model == 'count'")
    assert (groups["value"] == groups["clusters"]).all()
    own = results.fits.query(
        "population == 'own' and clusters == 30 and replication == 5 and model == 'free'"
    )
    assert (
        own["loglik"].item()
        == simstudy.fit("configural", results.data(5, population="own", clusters=30)).statistics[
            "loglik"
        ]
    )


def test_timeout():
    def stubborn(data):
        try:
            time.sleep(0.1 if WINDOWS else 60)  # where only a worker's call can be stopped
        except Exception:
            time.sleep(60)

    fit = simstudy.fit(stubborn, pd.DataFrame({"y": [1]}), engine="function", timeout=0.05)
    assert (fit.status, fit.message[:7]) == ("error", "Timeout")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (0.5, "Return a dict"),
        ({"estimate": {}}, "Did you mean 'estimates'"),
        ({"tests": {"t": 2.1}}, "impossible"),
        ({"tests": {"t": (2.1, 0.04)}}, "must be a dict"),
        ({"status": "fine"}, "no status"),
    ],
)
def test_invalid_answers_are_errors(answer, cause):
    fit = simstudy.fit(lambda data: answer, pd.DataFrame({"y": [1]}), engine="function")
    assert fit.status == "error"
    assert cause in fit.message


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("code.py:fit", "code.py:fitt", "Did you mean 'fit'"),
        ("code.py:fit", "other.py:fit", "no file"),
        ('fit" }', 'fit", level = 1 }', "no parameter 'level'"),
        ("size = [5, 10], ", "", "needs 'size'"),
    ],
)
def test_bad_designs_are_refused(old, new, cause, files):
    (files / "design.toml").write_text(DESIGN.replace(old, new))
    with pytest.raises(ValueError, match=cause):
        run(files / "design.toml", files / "out")


def test_the_example_design(tmp_path):
    design = ROOT / "designs" / "ignoring_clusters.toml"
    rates = (
        run(design, tmp_path, replications=300)
        .rejection_rates(by="icc")
        .query("null_true and icc == 0.2")
        .set_index("model")["rate"]
    )
    assert rates["means"] == pytest.approx(0.05, abs=4 * (0.05 * 0.95 / 600) ** 0.5)
    assert rates["rows"] == pytest.approx(
        0.24, abs=4 * (0.24 * 0.76 / 600) ** 0.5
    )  # design effect 2.8


def test_random_numbers_from_elsewhere_are_refused(tmp_path):
    outside = np.random.default_rng(1)
    designs = [
        design_of(lambda rng, size, mean: draw(outside, size), m=lambda data: {}),
        design_of(lambda rng, size, mean: draw(np.random, size), m=lambda data: {}),
        design_of(m=lambda data: {"estimates": {"y": data["y"].sample(99, replace=True).sum()}}),
    ]
    for design in designs:
        with pytest.raises(ValueError, match="`rng`"):
            run(design, tmp_path)


def test_a_changed_list_setting_does_not_reach_the_next_replication(tmp_path):
    def appends(data, seen):
        seen.append(1)
        return {"indices": {"calls": len(seen)}}

    design = design_of(appends=appends)
    design["models"]["appends"]["seen"] = []
    assert set(run(design, tmp_path).indices["value"]) == {1}


def test_overwrite_keeps_results_if_a_model_lacks_its_columns(unbroken, tmp_path):
    run(small(replications=1), tmp_path)
    with pytest.raises(ValueError, match="no column 'cluster'"):
        run(design_of() | {"models": {"m": {"preset": "shared"}}}, tmp_path, overwrite=True)
    assert simstudy.status(tmp_path).done == 2


def test_a_package_that_pythonpath_brings_is_not_the_users_code():
    assert not _is_users_file("numpy", "/apps/numpy/lib/python3.11/site-packages/numpy/__init__.py")
    assert _is_users_file("helpers", "/apps/study/helpers.py")
