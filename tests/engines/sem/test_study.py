"""Whole studies: what is stored, and the rates that come out."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from conftest import SMALL, TABLES, assert_same_tables, run, small

import simstudy
from simstudy.runner import work, workshop

KEYS = ["population", "clusters", "cluster_n", "replication", "model"]


def study(tmp_path, replications, population, **models):
    design = {
        "seed": 1,
        "replications": replications,
        "populations": {"p": {"preset": "configural"} | population},
    }
    return run(
        design | {"models": {k: {"preset": "configural"} | v for k, v in models.items()}}, tmp_path
    )


def test_zero_between_residuals_estimated_freely(tmp_path):
    results = study(
        tmp_path, 4000, {"clusters": 200, "cluster_size": 20}, free={"estimator": "MLR"}
    )
    convergence, rates = results.convergence().iloc[0], results.rejection_rates().set_index("test")
    assert convergence["converged"] >= 0.99
    assert convergence["admissible"] < 0.03
    assert rates["null_true"].all()
    assert rates["rate"].between(0.04, 0.07).all()
    loadings = results.estimates.query("parameter == 'fw=~y3'")
    assert abs((loadings["est"] - loadings["true"]).mean()) < 4 * loadings["est"].sem()
    covered = loadings["true"].between(loadings["lower"], loadings["upper"]).mean()
    assert covered == pytest.approx(0.95, abs=4 * (0.95 * 0.05 / 4000) ** 0.5)


def test_a_semidefinite_saturated_model_deflates_the_test(tmp_path):
    results = study(tmp_path, 300, {"clusters": 200, "cluster_size": 20}, psd={"saturated": "psd"})
    chisq = results.tests.query("test == 'chisq'")
    assert chisq["statistic"].notna().all()
    assert chisq["statistic"].mean() < 9  # on 14 df
    negative = chisq[chisq["statistic"] < 0]
    assert len(negative) > 10
    assert negative["pvalue"].isna().all()
    assert negative["message"].str.contains("negative").all()
    rate = results.rejection_rates(where={"test": "chisq"}).iloc[0]
    assert (rate["n"], rate["rate"]) == (300, (chisq["pvalue"] < 0.05).mean())


def test_one_huge_cluster(tmp_path):
    population = {"clusters": 100, "cluster_size": {"values": [40] + [8] * 99}}
    models = {kind: {"variances": kind} for kind in ("free", "bounded")}
    results = study(tmp_path, 60, population, **models)
    fits = results.fits.query("model == 'free'").set_index("replication")
    failed = fits[fits["status"] == "not_converged"]
    assert 0 < len(failed) < 60
    assert failed["message"].str.contains('variances = "auto"').all()
    assert results.convergence().set_index("model")["converged"]["bounded"] == 1

    tests = (
        results.tests.query("model == 'free'")
        .pivot(index="replication", columns="test", values="statistic")
        .drop(failed.index)
    )
    lacking = tests.index[tests["chisq"].isna()]
    assert len(lacking) > 0
    indices = (
        results.indices.query("model == 'free'")
        .pivot(index="replication", columns="index", values="value")
        .loc[lacking]
    )
    np.testing.assert_allclose(
        indices["rmsea"], np.sqrt((tests["chisq_score"][lacking] - 14).clip(0) / (14 * 832))
    )
    assert indices[["srmr_within", "srmr_between"]].notna().all(axis=None)


def test_a_ridge_is_not_convergence(tmp_path):
    results = study(
        tmp_path,
        100,
        {"clusters": 200, "cluster_size": 20},
        both={"preset": "shared_and_configural"},
    )
    assert results.fits["message"].str.contains("runs to infinity").sum() > 20
    rates = results.rejection_rates()
    assert rates["nonregular"].all()
    assert (rates["n"] == 100 * results.convergence()["converged"][0]).all()
    assert "T~!" in results.summary()


def test_one_iteration_keeps_every_row(tmp_path):
    results = study(tmp_path, 25, {"clusters": 50, "cluster_size": 5}, capped={"max_iterations": 1})
    assert results.fits["replication"].tolist() == list(range(1, 26))
    assert set(results.fits["status"]) == {"not_converged"}
    assert results.fits["message"].str.contains("limit of 1 iteration").all()
    assert results.estimates["est"].notna().all()
    assert results.estimates[["se", "lower", "upper", "pvalue"]].isna().all(axis=None)
    rates = results.rejection_rates()
    assert (rates["n"] == 0).all()
    assert rates["rate"].isna().all()


def test_data_that_cannot_be_fitted_are_errors(tmp_path):
    with pytest.raises(ValueError, match="cannot be fitted .* linearly dependent"):
        study(tmp_path, 3, {"clusters": 3, "cluster_size": 2}, m={})
    design = {"seed": 1, "replications": 3, "grid": {"clusters": [3, 60]}}
    design["populations"] = {"p": {"preset": "configural", "cluster_size": 2}}
    results = run(design | {"models": {"m": {"preset": "configural"}}}, tmp_path)
    assert set(results.fits.query("clusters == 3")["status"]) == {"error"}
    assert "linearly dependent" in results.summary()


def test_factor_signs_follow_the_truth(tmp_path):
    population = {"clusters": 50, "cluster_size": 10, "loading": [-0.05, 0.7, 0.7, 0.7, 0.7]}
    assert (
        study(tmp_path, 30, population, m={}).estimates.query("parameter == 'fw=~y2'")["est"] > 0
    ).all()


def test_tables_have_their_columns(unbroken):
    assert list(unbroken.fits) == [
        *KEYS,
        "status",
        "message",
        "warnings",
        "iterations",
        "rows_used",
        "loglik",
        "npar",
        "aic",
        "bic",
        "trace",
    ]
    assert list(unbroken.tests) == [
        *KEYS,
        "test",
        "statistic",
        "df",
        "df2",
        "pvalue",
        "null_true",
        "nonregular",
        "message",
    ]
    assert list(unbroken.estimates) == [
        *KEYS,
        "parameter",
        "est",
        "se",
        "lower",
        "upper",
        "pvalue",
        "true",
        "converged",
    ]
    assert list(unbroken.indices) == [*KEYS, "index", "value"]


def test_raw_folders_read_as_they_are(unbroken):
    for table in TABLES:
        raw = pd.read_parquet(unbroken.folder / table).merge(
            pd.read_parquet(unbroken.folder / "cells.parquet")
        )
        assert len(raw) == len(getattr(unbroken, table))
        assert (
            len(
                {
                    pq.read_schema(path).remove_metadata()
                    for path in (unbroken.folder / table).iterdir()
                }
            )
            == 1
        )


def test_a_replication_fitted_alone_gives_the_stored_numbers(unbroken):
    data = unbroken.data(replication=17, clusters=60)
    free, zero = (
        simstudy.fit("configural", data, estimator="MLR", between_residuals=r)
        for r in ("free", "zero")
    )
    where = "clusters == 60 and replication == 17 and model == "
    stored = unbroken.estimates.query(where + "'free'").merge(free.parameters, on="parameter")
    assert len(stored) == 22
    assert stored["est_x"].equals(stored["est_y"])
    assert stored["se_x"].equals(stored["se_y"])
    assert unbroken.fits.query(where + "'free'")["status"].item() == free.status
    compared = simstudy.compare(zero, free)
    assert unbroken.tests.query(where + "'residuals'")["statistic"].tolist() == [
        compared["chisq_diff"],
        compared["chisq_diff_scaled"],
    ]


def test_two_workers_give_identical_tables(unbroken, tmp_path):
    assert_same_tables(run(SMALL, tmp_path, workers=2), unbroken)


def test_batch_size_changes_nothing(tmp_path, monkeypatch):
    models = {
        "a": {"variances": "bounded", "estimator": "MLR", "standardized": True},
        "b": {"preset": "shared_and_configural"},
    }
    population = {"clusters": 40, "cluster_size": {"mean": 8, "cv": 0.6}, "items": 9}
    together = study(tmp_path / "together", 25, population, **models)
    monkeypatch.setattr(workshop, "BATCH_BYTES", 1)
    monkeypatch.setattr(work, "_workshops", type(work._workshops)())
    assert_same_tables(study(tmp_path / "alone", 25, population, **models), together)


def test_rates_are_counts_over_the_tables(unbroken):
    fits, tests = unbroken.fits, unbroken.tests.query("model == 'free' and test == 'chisq'")
    row = unbroken.convergence().query("clusters == 30 and model == 'free'").iloc[0]
    own = fits.query("clusters == 30 and model == 'free'")["status"]
    assert (row["replications"], row["n_inadmissible"], row["admissible"]) == (
        20,
        (own == "inadmissible").sum(),
        (own == "ok").mean(),
    )

    pooled = (
        unbroken.rejection_rates(0.3, by=[]).query("model == 'free' and test == 'chisq'").iloc[0]
    )
    rate = (tests["pvalue"] < 0.3).mean()
    assert (pooled["n"], pooled["rate"], pooled["mcse"]) == pytest.approx(
        (40, rate, (rate * (1 - rate) / 40) ** 0.5)
    )
    proper = unbroken.rejection_rates(by=[], include=["ok"]).query(
        "model == 'free' and test == 'chisq'"
    )
    assert 0 < proper["n"].item() == (fits.query("model == 'free'")["status"] == "ok").sum() < 40


def test_null_true_of_comparisons_and_pooling(tmp_path):
    design = small(
        replications=2, grid={"clusters": 50, "cluster_size": 5, "between_residual": [0, 0.1]}
    )
    design["populations"] = {
        name: {"preset": name} for name in ("configural", "shared_and_configural")
    }
    results = run(design, tmp_path)
    where = "test == 'chisq_diff'"
    assert results.rejection_rates().query(where)["null_true"].tolist() == [
        True,
        False,
        pd.NA,
        pd.NA,
    ]
    assert results.rejection_rates(by=[]).query(where)["replications"].tolist() == [2, 2, 4]


def test_a_test_has_rows_only_in_the_cells_that_use_it(tmp_path):
    design = small(replications=2, grid__how=["ML", "MLR"], models__free__estimator="{how}")
    rates = run(design, tmp_path).rejection_rates().query("model == 'free'")
    assert set(rates.query("test == 'chisq_scaled'")["how"]) == {"MLR"}
