"""Diagnostics of single fits, against their definitions."""

import numpy as np
import pytest
from conftest import draw
from scipy import stats

import simstudy
from engines.sem.test_models import (
    BETWEEN,
    COVARIATES,
    FACTORS,
    ITEMS,
    POPULATION,
    WITHIN,
    values,
    with_holes,
)
from simstudy.numerics.mixtures import mixture_weights


@pytest.fixture(scope="module")
def data():
    return draw(syntax=POPULATION, clusters=150, cluster_size={"values": [4, 6, 8, 10]})


def by_name(table):
    return table.set_index("parameter")


def test_a_levels_fit_saturates_the_other_and_counts_its_own_units(data):
    fit = simstudy.fit(f"{WITHIN}\nfw ~ x1 + x2\n{BETWEEN}\nfb ~ 0*w", data, estimator="MLR")
    pairs = "; ".join(f"{y} ~~ {' + '.join(ITEMS[i:])}" for i, y in enumerate(ITEMS))
    saturated = f"level: 1\n{pairs}\n{' + '.join(ITEMS)} ~ x1 + x2"
    alone = simstudy.fit(f"{saturated}\n{BETWEEN}\nfb ~ 0*w", data, estimator="MLR").statistics
    null = simstudy.fit(
        f"{saturated}\nlevel: 2\n{' + '.join(ITEMS)} ~ 0*w\n"
        + "; ".join(f"{a} ~~ 0*{b}" for i, a in enumerate(ITEMS) for b in ITEMS[:i]),
        data,
    ).statistics
    between = fit.level_fit().set_index("level").loc["between"]
    for key in ("chisq", "df", "chisq_scaled"):
        assert between[key] == pytest.approx(alone[key], abs=1e-4)
    excess = alone["chisq"] - alone["df"]
    assert excess > 0 and between["rmsea"] == pytest.approx((excess / alone["df"] / 150) ** 0.5)
    assert between["cfi"] == pytest.approx(1 - excess / (null["chisq"] - null["df"]))
    overall = fit.statistics
    assert overall["rmsea"] == pytest.approx(
        (max(overall["chisq"] / overall["df"] - 1, 0) / len(data)) ** 0.5
    )


def test_level_fit_drops_ties_across_levels(data):
    tied, free = (
        simstudy.fit(name, data[["cluster", *ITEMS]]).level_fit()
        for name in ("configural", "unconstrained")
    )
    assert tied["df"].tolist() == [2, 2]
    np.testing.assert_allclose(tied["chisq"], free["chisq"], atol=1e-6)


def test_rmsea_limits_put_the_statistic_in_each_tail(data):
    found = simstudy.fit("f =~ y1 + y2 + y3 + y4 + w + x1 + x2", data).statistics
    assert 0 < found["rmsea_lower"] < found["rmsea"]
    for side, share in (("lower", 0.95), ("upper", 0.05)):
        shift = found[f"rmsea_{side}"] ** 2 * found["df"] * len(data)
        assert stats.ncx2.cdf(found["chisq"], found["df"], shift) == pytest.approx(share, abs=1e-7)


def test_iccs_and_omegas_follow_their_formulas(data):
    size = stats.hmean(data.groupby("cluster").size())
    loadings = "=~ y1 + b*y2 + c*y3 + d*y4"
    within, between = (" + ".join(f"{level}{i}" for i in range(4)) for level in "wr")
    model = "\n".join(
        [
            f"level: 1\nfw {loadings}; fw ~~ vw*fw",
            *(f"{y} ~~ w{i}*{y}" for i, y in enumerate(ITEMS)),
            f"level: 2\nfb {loadings}; fb ~~ vb*fb",
            *(f"{y} ~~ r{i}*{y}" for i, y in enumerate(ITEMS)),
            f"L := (1 + b + c + d)^2; tw := {within}; tb := {between}; share := vb / (vb + vw)",
            f"ow := L*vw / (L*vw + tw); ob := L*vb / (L*(vb + vw/{size}) + tb + tw/{size})",
            "o2 := L*(vw + vb) / (L*(vw + vb) + tw + tb)",
        ]
    )
    fit = simstudy.fit(model, data, estimator="MLR")
    omegas, iccs, stated = by_name(fit.reliability()), by_name(fit.icc()), by_name(fit.parameters)
    found = [
        *omegas.loc[
            ["omega_within(fw)", "omega_between(fb)", "omega_overall(fw)"], ["est", "se"]
        ].to_numpy(),
        iccs.loc["icc(fw)", ["est", "se"]],
    ]
    np.testing.assert_allclose(
        found, stated.loc[["ow", "ob", "o2", "share"], ["est", "se"]], rtol=1e-6
    )
    assert (
        0
        < iccs.loc["icc(fw)", "lower"]
        < iccs.loc["icc(fw)", "est"]
        < iccs.loc["icc(fw)", "upper"]
        < 1
    )
    assert "icc(fw)" not in by_name(simstudy.fit(FACTORS, data).icc()).index


def test_item_icc_of_equal_clusters_is_the_analysis_of_variance():
    data = draw(preset="configural", items=4, clusters=50, cluster_size=6)
    by = data.groupby("cluster")["y2"]
    within = by.var().mean()
    between = by.mean().var(ddof=0) - within / 6
    found = by_name(simstudy.fit("configural", data).icc()).loc["icc(y2)", "est"]
    assert found == pytest.approx(between / (between + within))


@pytest.mark.parametrize("holes", [False, True])
def test_a_modification_index_foretells_the_likelihood_ratio(data, holes):
    data = with_holes(data) if holes else data
    data = data.assign(x1=data["x1"] + 50)
    tied = COVARIATES.replace("y2 +", "a*y2 +")
    fit = simstudy.fit(tied, data)
    indices = by_name(fit.modification_indices())
    assert (
        "fw=~y1" not in simstudy.fit(COVARIATES, data).modification_indices()["parameter"].tolist()
    )
    for name, model in {
        "y1~~y2.l2": tied + "\ny1 ~~ y2",
        "y3~x1": tied.replace("x2", "x2\ny3 ~ x1"),
        "fb=~y2.l2": COVARIATES,
    }.items():
        freed = simstudy.fit(model, data)
        assert indices.loc[name, "mi"] == pytest.approx(
            simstudy.compare(fit, freed)["chisq_diff"], rel=0.15, abs=0.03
        )
        if "=~" not in name:
            assert indices.loc[name, "epc"] == pytest.approx(
                values(freed)[name], rel=0.15, abs=0.003
            )


def test_with_one_df_every_standardised_residual_is_the_score_test(data):
    fit = simstudy.fit("f =~ y1 + y2; g =~ y3 + y4", data)
    table = by_name(fit.residuals())
    np.testing.assert_allclose(
        table.loc[["y1~~y3", "y2~~y3"], "z"] ** 2, fit.statistics["chisq_score"], rtol=0.02
    )
    estimates = values(fit)
    raw = np.cov(data["y1"], data["y3"], ddof=0)[0, 1] - estimates["f~~g"]
    assert table.loc["y1~~y3", "residual"] == pytest.approx(raw, abs=1e-9)


def test_a_wald_test_is_the_square_of_its_z(data):
    fit = simstudy.fit("f =~ y1 + a*y2 + b*y3 + c*y4\nd := a/b - 1", data, cluster="cluster")
    assert fit.wald("a / b == 1")["pvalue"] == pytest.approx(values(fit, "pvalue")["d"], rel=1e-6)
    joint = fit.wald("a == b; b == c")
    assert (joint["chisq"], joint["df"]) == pytest.approx((fit.wald("a == c\nc == b")["chisq"], 2))
    assert "repeat each other" in fit.wald("a == b; b == a")["message"]
    with pytest.raises(ValueError, match="'e' is neither"):
        fit.wald("e == 0")


def test_factor_scores_are_conditional_expectations(data):
    data = with_holes(data).sample(frac=1, random_state=0)
    fit = simstudy.fit(FACTORS, data)
    est, rows = values(fit), data[data["cluster"] == 4]
    within, between = (
        np.array([est[f"{f}=~{y}{end}"] for y in ITEMS]) for f, end in (("fw", ""), ("fb", ".l2"))
    )
    with_fw, with_fb, n = est["fw~~fw"] * within, est["fb~~fb.l2"] * between, len(rows)
    w = np.outer(within, with_fw) + np.diag([est[f"{y}~~{y}"] for y in ITEMS])
    b = np.outer(between, with_fb) + np.diag([est[f"{y}~~{y}.l2"] for y in ITEMS])
    gap = (rows[ITEMS] - [est[f"{y}~1.l2"] for y in ITEMS]).to_numpy().ravel()
    seen = ~np.isnan(gap)
    assert not seen.all()
    weights = np.linalg.solve(
        (np.kron(np.eye(n), w) + np.kron(np.ones((n, n)), b))[seen][:, seen], gap[seen]
    )
    scores = fit.factor_scores().loc[rows.index]
    np.testing.assert_allclose(
        scores["fw"], np.kron(np.eye(n), with_fw)[:, seen] @ weights, atol=1e-9
    )
    np.testing.assert_allclose(scores["fb"], np.tile(with_fb, n)[seen] @ weights, atol=1e-9)


def test_mixture_weights_match_their_closed_forms():
    covariance = np.array([[2, 0.9, -0.3], [0.9, 1, 0.2], [-0.3, 0.2, 0.5]])

    def orthant(matrix):
        sd = np.sqrt(np.diag(matrix))
        return 1 / 8 + np.arcsin((matrix / np.outer(sd, sd))[np.triu_indices(3, 1)]).sum() / (
            4 * np.pi
        )

    top, bottom = orthant(covariance), orthant(np.linalg.inv(covariance))
    np.testing.assert_allclose(
        mixture_weights(covariance[None])[0], [bottom, 0.5 - top, 0.5 - bottom, top], atol=0.004
    )
    np.testing.assert_allclose(
        mixture_weights(np.eye(6)[None])[0], stats.binom.pmf(range(7), 6, 0.5), atol=0.01
    )


def test_one_variance_on_its_bound_halves_the_p_value(data):
    fits = [
        simstudy.fit(FACTORS + more, data[:150], variances="bounded")
        for more in ("", "\ny2 ~~ 0*y2")
    ]
    found = simstudy.compare(*fits)
    assert 0 < found["pvalue"] < 1 and found["pvalue_bar"] == pytest.approx(found["pvalue"] / 2)
    assert "pvalue_bar" not in simstudy.compare(
        *(simstudy.fit(FACTORS + more, data) for more in ("", "\ny2 ~~ 0*y2"))
    )


def test_vcov_has_the_squared_errors_of_all_estimates_and_the_covariances_of_a_sum():
    data = draw(preset="configural", items=4, between_residual=0.1, clusters=60, cluster_size=6)
    syntax = "level: 1\nf =~ y1 + a*y2 + b*y3 + y4\nlevel: 2\ng =~ y1 + y2 + y3 + y4\ns := a + b"
    fit = simstudy.fit(
        syntax, data, estimator="MLR", standardized=True, diagnostics=["reliability"]
    )
    covariance = fit.vcov()
    errors = values(fit, "se")[covariance.index]
    np.testing.assert_allclose(np.diag(covariance), errors**2, rtol=1e-6)
    np.testing.assert_allclose(
        covariance["s"], covariance["f=~y2"] + covariance["f=~y3"], atol=1e-12
    )
