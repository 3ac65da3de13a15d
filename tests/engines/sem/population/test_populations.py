"""Drawn rows have their population's moments; true values follow the model's scale."""

import numpy as np
import pytest
from conftest import draw, population

from simstudy import engines

SIZES = {"clusters": 100, "cluster_size": 10}
ITEMS = "y1 + y2 + y3 + y4 + y5"


def assert_covariance(vectors, expected):
    """Each second moment about zero lies within 4.5 of its standard errors."""
    errors = np.sqrt((np.outer(np.diag(expected), np.diag(expected)) + expected**2) / len(vectors))
    assert (np.abs(vectors.T @ vectors / len(vectors) - expected) <= 4.5 * errors + 1e-12).all()


def assert_moments(data, size, mean, within, between):
    y = data.drop(columns="cluster").to_numpy().reshape(-1, size, len(within))
    assert_covariance((y[:, 0] - y[:, 1]) / 2**0.5, within)
    assert_covariance(y.mean(axis=1) - mean, between + within / size)


def test_preset_moments():
    data = draw(
        preset="shared_and_configural", between_residual=0.05, clusters=40_000, cluster_size=4
    )
    shared = np.linspace(0.5, 0.1, 5)
    between = 0.25 * 0.49 + np.outer(shared, shared) + 0.05 * np.eye(5)
    assert_moments(data, 4, 0, 0.49 + 0.51 * np.eye(5), between)


def test_two_factor_preset_moments():
    data = draw(
        preset="configural",
        items=4,
        factors=2,
        factor_correlation=0.5,
        icc=[0.2, 0.5],
        loading=[0.6, 0.8, 0.6, 0.8],
        clusters=40_000,
        cluster_size=4,
    )
    loadings = np.kron(np.eye(2), [[0.6], [0.8]])
    within = loadings @ [[1, 0.5], [0.5, 1]] @ loadings.T + np.diag([0.64, 0.36] * 2)
    assert_moments(data, 4, 0, within, loadings @ [[0.25, 0.25], [0.25, 1]] @ loadings.T)


def test_syntax_moments_with_variables_of_one_level():
    syntax = "level: 1\ny ~ 0.5*x\nx ~ 2*1\nlevel: 2\ny ~ -1*z + 3*1\ny ~~ 0.5*y"
    data = draw(syntax=syntax, clusters=40_000, cluster_size=3)[["cluster", "y", "x", "z"]]
    within = np.array([[1.25, 0.5, 0], [0.5, 1, 0], [0, 0, 0]])
    assert_moments(data, 3, [4, 2, 0], within, np.array([[1.5, 0, -1], [0, 0, 0], [-1, 0, 1]]))


@pytest.mark.parametrize(
    ("size", "ratio", "n"),
    [(20, 0.2, 4), (5, 0.5, 3), (50, 0.29, 15), (20, 0.01, 1), (10**9, 1e-8, 10)],
)
def test_sampling_ratio_rounds_half_up(size, ratio, n):
    data = draw(preset="configural", clusters=3, cluster_size=size, sampling_ratio=ratio)
    assert data["cluster"].value_counts().tolist() == [n] * 3


def test_unequal_sizes():
    listed = draw(preset="configural", clusters=5, cluster_size={"values": [2, 7]})
    assert listed.groupby("cluster").size().tolist() == [2, 7, 2, 7, 2]
    source, streams = population(
        preset="configural", clusters=5000, cluster_size={"mean": 20, "cv": 0.5}
    )
    first, second = (frame.groupby("cluster").size() for frame in source.draw(streams(2)).frames())
    assert first.mean() == pytest.approx(20, abs=4 * 10 / 5000**0.5)
    assert first.std() == pytest.approx(10, abs=4 * 10 * (3.5 / 4 / 5000) ** 0.5)  # kurtosis 4.5
    assert not first.equals(second)


def truth(model, **settings):
    source, _ = population(**{"preset": "configural"} | SIZES | settings)
    model = {"syntax": model} if isinstance(model, str) else model
    return engines.get("sem").estimator(model, source.columns).for_population(source).truth(source)


def test_true_values_by_variance_marker_and_ties():
    tied = truth({"preset": "configural"}).values
    assert [
        tied[n] for n in ("fw=~y2", "fb=~y2.l2", "fb~~fb.l2", "icc", "y1~~y1.l2")
    ] == pytest.approx([0.7, 0.7, 0.25, 0.2, 0])
    assert truth({"preset": "unconstrained"}).values["fb=~y2.l2"] == pytest.approx(0.35)
    marker = truth(
        f"level: 1\nfw =~ {ITEMS}\ny1 ~~ y2\nlevel: 2\nfb =~ {ITEMS}",
        loading=[-0.5, 0.7, 0.7, 0.7, 0.7],
    ).values
    assert [marker[n] for n in ("fw=~y2", "fw~~fw", "fb~~fb.l2", "y1~~y2")] == pytest.approx(
        [-1.4, 0.25, 0.0625, 0]
    )


def test_wrongly_fixed_icc_keeps_the_generating_value():
    found = truth({"preset": "configural", "icc": 0.2}, icc=0.4)
    assert (found.values["icc"], found.values["fw=~y1"], found.null_true) == (
        pytest.approx(0.4),
        pytest.approx(0.7),
        False,
    )


def test_other_names_in_a_false_model_have_no_true_value_unless_it_is_stated():
    syntax = f"level: 1\nf =~ y1 + a*y2 + y3 + y4 + y5\nlevel: 2\nfb =~ {ITEMS}\ntwice := 2*a"
    assert truth(syntax).values["twice"] == 2
    syntax += "\ny1 ~~ 0.3*y1"
    assert not {"f=~y2", "twice"} & truth(syntax).values.keys()
    assert truth({"syntax": syntax, "truth": {"f=~y2": 1.0}}).values["twice"] == 2


def test_standardised_true_values():
    found = truth({"preset": "unconstrained", "standardized": True}, between_residual=0.1225).values
    assert (found["std(fw=~y1)"], found["std(fb=~y1.l2)"]) == pytest.approx((0.7, 0.5**0.5))


@pytest.mark.parametrize(
    ("model", "settings", "null_true", "nonregular"),
    [
        ({"preset": "configural"}, {}, True, False),
        (
            {"preset": "configural", "between_residuals": "zero"},
            {"between_residual": 0.001},
            False,
            False,
        ),
        ({"preset": "configural"}, {"preset": "shared_and_configural"}, False, False),
        ({"preset": "shared_and_configural"}, {"preset": "shared_and_configural"}, True, False),
        ({"preset": "shared_and_configural"}, {}, True, True),
        (
            {"preset": "shared_and_configural", "icc": 0.2, "between_residuals": "zero"},
            {},
            True,
            True,
        ),
        (
            {"preset": "shared_and_configural"},
            {"preset": "shared_and_configural", "shared_loading": 0.3},
            True,
            True,
        ),
        ({"preset": "configural"}, {"cluster_size": 1}, True, True),
    ],
)
def test_null_true_and_regularity(model, settings, null_true, nonregular):
    found = truth(model, **settings)
    assert (found.null_true, found.nonregular) == (null_true, nonregular)


def test_a_saturated_level_has_the_whole_covariances_as_true_values():
    found = truth({"preset": "shared", "standardized": True}).values
    assert [found[n] for n in ("y1~~y1", "y1~~y2", "std(y1~~y2)")] == pytest.approx([1, 0.49, 0.49])
    found = truth({"preset": "saturated_between"}, between_residual=0.05).values
    assert (found["y1~~y1.l2"], found["y1~~y2.l2"]) == pytest.approx((0.1725, 0.1225))


def truth_under(population_lines, model_lines, **options):
    def text(values, lines):
        first, second = (f"{values}y{i} + {values}y{i + 1}" for i in (1, 3))
        return f"level: 1\nf =~ {first}\ng =~ {second}\n{lines}\nlevel: 2\nb =~ {first} + {second}"

    source, _ = population(syntax=text("0.7*", population_lines), **SIZES)
    model = {"syntax": text("", model_lines)} | options
    return (
        engines.get("sem")
        .estimator(model, source.columns)
        .for_population(source)
        .truth(source)
        .values
    )


def test_true_values_go_by_meaning_where_a_name_has_another():
    found = truth_under("g ~ 0.75*f\nf ~ 2*1", "", std_lv=True)
    assert [found[n] for n in ("f~~g", "g=~y3", "y1~1.l2", "y3~1.l2")] == pytest.approx(
        [0.6, 0.875, 1.4, 1.05]
    )
    assert truth_under("g ~~ 0.6*f", "g ~ f")["g~f"] == 0.6
    assert "g~f" not in truth_under("g ~~ 0.6*f\ny1 ~~ 0.2*y3", "g ~ f")
    assert truth_under("", "g ~ f")["g~f"] == 0


def test_bounds_count_for_null_true():
    syntax = "level: 1\nf =~ 1*y1 + 1*y2 + 1*y3\nlevel: 2\ny1 ~~ 0.8*y2 + 0.8*y3\ny2 ~~ 0.5*y3"
    source, _ = population(syntax=syntax, **SIZES)
    models = ({"preset": "unconstrained", "variances": v} for v in ("free", "bounded"))
    nulls = [
        engines.get("sem")
        .estimator(m, source.columns)
        .for_population(source)
        .truth(source)
        .null_true
        for m in models
    ]
    assert nulls == [True, False]
