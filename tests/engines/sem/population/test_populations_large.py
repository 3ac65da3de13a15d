"""Large clusters, which are drawn by their statistics."""

import numpy as np
import pytest
from conftest import assert_same_tables, population, run
from scipy import stats

import simstudy

SYNTAX = "level: 1\ny1 ~~ 2*y1 + 0.8*y2; y1 ~ 0.5*x\nlevel: 2\ny1 ~~ 0.3*y1; y2 ~ 0.4*w + 3*1"


@pytest.mark.parametrize("aggregation", ["latent", "finite"])
def test_rows_are_independent_normal_draws(aggregation):
    sizes = {"values": [2, 4, 6, 820]}
    source, streams = population(
        syntax=SYNTAX, clusters=400, cluster_size=sizes, sampling_ratio=0.5, aggregation=aggregation
    )
    assert source.settings.by_statistics
    _, mean, (within, between) = source.groups[""]
    by_size = {n: [] for n in (1, 2, 3, 410)}
    for data in source.draw(streams(8)).frames():
        values = data[list(source.items)].to_numpy() - mean
        for rows in data.groupby("cluster").indices.values():
            by_size[len(rows)].append(values[rows[[0, -1]]].ravel())
    for n, pairs in by_size.items():
        shared = between + within if n == 1 else between
        expected = np.block([[between + within, shared], [shared, between + within]])
        expected -= np.tile(within, (2, 2)) / (2 * n) * (aggregation == "finite")
        pairs, sd = np.array(pairs), np.sqrt(np.diag(expected))
        error = np.sqrt((expected**2 + np.outer(sd, sd) ** 2) / len(pairs))
        assert (np.abs(pairs.T @ pairs / len(pairs) - expected) < 4.5 * error).all()
        assert stats.kstest(pairs[:, 0] / sd[0], "norm").pvalue > 0.001


def test_statistics_give_the_fit_of_the_rows_whatever_else_reads_them(tmp_path):
    model = {
        "syntax": "level: 1\ny1 ~ x; y1 ~~ y2\nlevel: 2\ny1 ~~ y1; y2 ~ w",
        "estimator": "MLR",
        "group": "group",
    }
    sizes = {"clusters": 20, "cluster_size": {"mean": 150, "cv": 1.5}, "groups": ["b", "a"]}
    design = {
        "seed": 1,
        "replications": 12,
        "populations": {"p": {"syntax": SYNTAX, **sizes}},
        "models": {"m": model},
    }
    alone = run(design, tmp_path / "alone")
    fit = simstudy.fit(
        model["syntax"], alone.data(7), estimator="MLR", group="group"
    ).parameters.query("free")
    stored = alone.estimates.query("replication == 7")
    np.testing.assert_allclose(fit[["est", "se"]], stored[["est", "se"]], rtol=1e-7)
    design["models"] = {"m": model, "rows": {"syntax": "y1 ~ x"}}
    assert_same_tables(run(design, tmp_path / "alone"), run(design, tmp_path / "both"))
