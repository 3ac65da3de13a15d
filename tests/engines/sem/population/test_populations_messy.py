"""Single levels, groups, shapes, Likert items, holes and finite clusters, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from conftest import draw, population
from scipy.optimize import brentq
from scipy.special import expit, ndtr

import simstudy
from engines.sem.population.test_populations import assert_covariance, assert_moments
from simstudy import engines
from simstudy.core import Batch, Streams
from simstudy.design.resolve import resolve
from simstudy.sampling.shapes import bend, fleishman, normal_correlations

PRESET = {"preset": "configural", "items": 3, "between_residual": 0.1}
WITHIN, BETWEEN = 0.49 + 0.51 * np.eye(3), 0.1225 + 0.1 * np.eye(3)
SMALL = PRESET | {"clusters": 6, "cluster_size": 4}
ITEMS = ["y1", "y2", "y3"]
MEDIATION = "m1 ~ .6*x; m2 ~ .5*x; y ~ .4*m1 + -.3*m2"


def built(**settings):
    engine = engines.get("sem")
    return engine.population(engine.population_settings(settings, None))


def assert_mean(values, expected):
    """The mean of independent values lies within 4.5 of its standard errors."""
    values = np.asarray(values, float)
    errors = values.std(axis=0) / len(values) ** 0.5
    assert (np.abs(values.mean(axis=0) - expected) <= 4.5 * errors + 1e-12).all()


def assert_shape(part, covariance, skewness, kurtosis):
    z = part / np.sqrt(np.diag(covariance))
    assert_mean(z, 0)
    assert_mean(part[:, :, None] * part[:, None, :], covariance)
    assert_mean(z**3, skewness)
    assert_mean(z**4 - 3, kurtosis)


def test_draws_of_a_normal_population_are_pinned():
    source = built(**SMALL)
    values = source.draw(Streams.numbered(5)).arrays.values
    stream = np.random.default_rng(5)
    centres = np.linalg.cholesky(BETWEEN) @ stream.standard_normal((3, 6))
    rows = centres.repeat(4, axis=1) + np.linalg.cholesky(WITHIN) @ stream.standard_normal((3, 24))
    np.testing.assert_allclose(values[1:], rows, atol=1e-13)


def test_one_level():
    source = built(syntax="y ~ 0.5*x + 2*1", rows=50_000)
    data = next(source.draw(Streams.numbered(1)).frames())
    assert list(data) == ["y", "x"]
    assert_covariance(data.to_numpy() - [2, 0], np.array([[1.25, 0.5], [0.5, 1]]))
    assert not source.groups[""].between.any()
    assert (source.sizes_by_group[""] == 1).all()
    assert built(preset="configural", items=3, rows=9).groups[""].within == pytest.approx(WITHIN)


def test_a_grid_sets_only_the_sizes_of_a_populations_own_levels():
    design = {
        "seed": 1,
        "replications": 1,
        "grid": {"rows": [50, 60], "clusters": [5, 6, 7], "cluster_size": 4},
        "populations": {"one": {"syntax": "y ~ 0.5*x"}, "two": {"preset": "configural"}},
        "models": {"m": {"preset": "shared"}},
    }
    assert [cell.population for cell in resolve(design).cells] == ["one"] * 2 + ["two"] * 3


def test_standardized_mediation():
    table, _, (within, _) = built(syntax=MEDIATION, standardized=True, rows=10).groups[""]
    values = {row.name: row.value for row in table.rows}
    assert [values[f"{n}~~{n}"] for n in ("m1", "m2", "y")] == pytest.approx([0.64, 0.75, 0.822])
    assert np.diag(within) == pytest.approx(1)


def test_standardized_by_level_variable_and_group():
    syntax = "level: 1\nf =~ c(.6, .8)*y1 + .5*y2\nf ~ .5*x\nlevel: 2\ny1 ~~ .2*y1\ny2 ~ 1*y1"
    sizes = {"syntax": syntax, "groups": ["b", "a"], "clusters": 5, "cluster_size": 3}
    groups = built(standardized="within", **sizes).groups
    assert [groups[g].within[0, 1] for g in "ba"] == pytest.approx([0.3, 0.4])
    assert np.diag(groups["a"].within) == pytest.approx(1)
    assert np.diag(groups["a"].between) == pytest.approx([0.2, 1.2, 0])
    named = built(standardized=["y2"], **sizes).groups["b"]
    assert np.diag(named.within) == pytest.approx([1.45, 1, 1])
    assert np.diag(named.between) == pytest.approx([0.2, 1, 0])


def test_bent_correlations_are_exact_by_quadrature():
    cubics = np.array([fleishman(2, 7), fleishman(-1, 3)])
    rho = normal_correlations(np.array([[1, 0.6], [0.6, 1]]), cubics)[0, 1]
    nodes, weights = np.polynomial.hermite_e.hermegauss(12)
    weights /= weights.sum()
    first = bend(nodes, cubics[0])
    second = bend(rho * nodes[:, None] + (1 - rho**2) ** 0.5 * nodes, cubics[1])
    assert (weights * first) @ second @ weights == pytest.approx(0.6, abs=1e-12)
    assert [weights @ first**k for k in (1, 2, 3, 4)] == pytest.approx([0, 1, 2, 10], abs=1e-9)


def test_shapes_of_each_level():
    shape = {"skewness": {"y1": 1.0, "y2": -0.5}, "kurtosis": {"y1": 2.0, "y2": 1.0}}
    sizes = {"clusters": 60_000, "cluster_size": 2}
    within, between = (
        draw(**PRESET | sizes | {k: {level: v} for k, v in shape.items()} | other)[ITEMS][::2]
        for level, other in (
            ("within", {"icc": 0, "between_residual": 0}),
            ("between", {"loading": 1e-4, "within_residual": 1e-8, "icc": 1 - 1e-7}),
        )
    )
    assert_shape(within.to_numpy(), WITHIN, [1, -0.5, 0], [2, 1, 0])
    assert_shape(between.to_numpy(), 0.1 + 0.1 * np.eye(3), [1, -0.5, 0], [2, 1, 0])


def test_one_shape_for_both_levels_and_a_singular_between_matrix():
    data = draw(
        preset="configural", items=3, skewness=1, kurtosis=2, clusters=60_000, cluster_size=2
    )
    y = data[ITEMS].to_numpy().reshape(-1, 2, 3)
    assert_mean(y[:, 0, :, None] * y[:, 1, None, :], 0.1225)
    assert_mean(y[:, 0] ** 2 * y[:, 1], 0.1225**1.5)
    assert_mean(y[:, 0] ** 3, 1 + 0.1225**1.5)


@pytest.mark.parametrize(("size", "ratio"), [(5, 0.6), (3, 1), (10**9, 3e-9)])
def test_finite_clusters(size, ratio):
    sizes = {"clusters": 30_000, "cluster_size": size, "sampling_ratio": ratio}
    data = draw(**PRESET | sizes, aggregation="finite")
    assert_moments(data, 3, 0, WITHIN, BETWEEN - WITHIN / size)


def test_loadings_vary_over_clusters():
    syntax = "level: 1\nf =~ .7*y1 + .7*y2\nf ~~ 2*f\nz ~ .5*y1\nlevel: 2\ny1 ~~ 0*y1"
    data = draw(syntax=syntax, loading_sd={"y1": 0.5}, clusters=60_000, cluster_size=2)
    y = data[["y1", "y2", "z"]].to_numpy().reshape(-1, 2, 3)
    expected = np.array([[2.48, 0.98, 1.24], [0.98, 1.98, 0.49], [1.24, 0.49, 1.62]])
    assert_mean(y[:, 0, :, None] * y[:, 0, None, :], expected)
    # Two members share their loading: E[(1.4 loading)^2] = 1.96 (0.49 + 0.25).
    assert_mean(y[:, :, :2].prod(axis=(1, 2)), 1.96 * 0.74)


def test_likert_items_and_clipping():
    syntax = "a ~~ 4*a; a ~ 3*1; b ~~ 1*b; c ~ 1*1; d ~~ 1*d"
    source = built(
        syntax=syntax,
        rows=40_000,
        categories={"a": 5},
        thresholds={"b": [0, 1]},
        clip={"c": {"min": 0, "max": 1.5}},
    )
    data = next(source.draw(Streams.numbered(2)).frames())
    assert_mean(data[["a"]].to_numpy() <= [1, 2, 3, 4, 5], ndtr([-1.5, -0.5, 0.5, 1.5, np.inf]))
    assert_mean(data[["b"]].to_numpy() <= [1, 2, 3], ndtr([0, 1, np.inf]))
    assert_mean(data[["c"]].to_numpy() == [0, 1.5], ndtr([-1, -0.5]))
    assert data["d"].is_unique
    assert source.answers.coarsened == {"a", "b"}


def test_groups_share_their_thresholds():
    source = built(syntax="y ~ c(0, 1)*1", groups=2, rows=20_000, categories=2)
    data = next(source.draw(Streams.numbered(3)).frames())
    assert_mean(data["y"].to_numpy().reshape(2, -1).T == 2, ndtr([0, 1]))


def test_missing_completely_at_random():
    holes = draw(**PRESET, clusters=5000, cluster_size=5, missing={"y1": 0.1, "y2": 0.3}).isna()
    assert_mean(holes, [0, 0.1, 0.3, 0])
    assert_mean(holes["y1"] & holes["y2"], 0.03)


@pytest.mark.parametrize("shape", [{}, {"skewness": 2, "kurtosis": 7}, {"categories": 2}])
def test_missing_at_random_has_its_share_and_slope(shape):
    rule = {"share": 0.2, "depends_on": "x", "slope": -1.5}
    source = built(syntax="y ~ 0.5*x; x ~~ 4*x", rows=50_000, missing=rule, **shape)
    data = next(source.draw(Streams.numbered(4)).frames())
    holes, z = data["y"].isna().to_numpy(), (data["x"] / data["x"].std()).to_numpy()
    assert_mean(holes, 0.2)
    chance = expit(brentq(lambda a: expit(a - 1.5 * z).mean() - holes.mean(), -20, 20) - 1.5 * z)
    assert_mean((holes - chance) * (z - z.mean()), 0)
    if not shape:  # the regression on the cause is as it was
        assert_mean((data["y"] - 0.5 * data["x"]).dropna(), 0)


@pytest.mark.parametrize("rule", [0.3, {"share": 0.3, "depends_on": "y"}])
def test_a_between_variable_goes_missing_for_whole_clusters(rule):
    syntax = "level: 1\ny ~~ 1*y\nlevel: 2\ny ~ 0.5*w"
    data = draw(syntax=syntax, clusters=5000, cluster_size=3, missing={"w": rule})
    shares = data["w"].isna().groupby(data["cluster"]).mean()
    assert set(shares) == {0, 1}
    assert_mean(shares, 0.3)


BLOCKS = "\n".join(
    f"group: {label}\nlevel: 1\n{within}\nlevel: 2\ny ~ {mean}*1\nx ~~ 0.5*x"
    for label, within, mean in (("a", "x ~~ 1*x\ny ~ -1*x", 3), ("b", "y ~ 0.5*x", 1))
)
LISTS = "level: 1\ny ~ c(0.5, -1)*x\nlevel: 2\ny ~ c(1, 3)*1\nx ~~ 0.5*x"


@pytest.mark.parametrize("syntax", [BLOCKS, LISTS])
def test_groups_have_their_own_values_sizes_and_clusters(syntax):
    sizes = {"clusters": {"a": 8000, "b": 9000}, "cluster_size": [2, {"values": [3]}]}
    source = built(syntax=syntax, groups=["b", "a"], **sizes)
    batch = source.draw(Streams.numbered(6))
    data = next(batch.frames())
    assert data["cluster"].nunique() == 17_000
    for label, size, slope, mean in (("b", 2, 0.5, 1), ("a", 3, -1, 3)):
        own = data.loc[data["group"] == label, ["cluster", "y", "x"]]
        within = np.array([[1 + slope**2, slope], [slope, 1]])
        assert len(own) == size * sizes["clusters"][label]
        assert_moments(own, size, [mean, 0], within, np.diag([1, 0.5]))
    np.testing.assert_array_equal(Batch.of([data]).arrays.values, batch.arrays.values)


@pytest.mark.parametrize("labels", [["2", "1"], ["02", "01"], ["a#1", "b;~"]])
def test_presets_differ_by_group(labels):
    first, second = labels
    groups = built(**SMALL, groups=labels, icc={second: 0.5, first: 0.2}).groups
    assert [groups[label].between[0, 1] for label in labels] == pytest.approx([0.1225, 0.49])


def test_blocks_go_by_their_labels_as_written():
    syntax = "group: 01\ny ~ 1*1\ngroup: 02\ny ~ 2*1"
    groups = built(syntax=syntax, groups=["02", "01"], rows=5).groups
    assert {label: moments.mean[0] for label, moments in groups.items()} == {"01": 1, "02": 2}


OPTIONS = [
    {},
    {"skewness": 1, "kurtosis": 2},
    {"kurtosis": {"within": 2}},
    {"kurtosis": {"between": 2}},
    {"missing": 0.2},
    {"missing": {"share": 0.2, "depends_on": "y1"}},
    {"groups": ["b", "a"], "cluster_size": {"min": 2, "max": 6}},
    {"groups": 2},
    {"categories": 5},
    {"thresholds": [0, 1]},
    {"clip": {"max": 1}},
    {"loading_sd": 0.2},
    {"aggregation": "finite"},
    {"aggregation": "finite", "cluster_size": 8, "sampling_ratio": 0.5},
]


@pytest.mark.parametrize("settings", OPTIONS)
def test_a_data_set_does_not_depend_on_its_batch(settings):
    source, streams = population(**SMALL | settings)
    together, alone = (list(source.draw(Streams(streams(3)[k:])).frames())[-1] for k in (0, 2))
    pd.testing.assert_frame_equal(together, alone, check_exact=True)


def test_every_setting_counts_in_the_distribution_unless_it_changes_nothing():
    assert len({built(**SMALL | settings).distribution for settings in OPTIONS}) == len(OPTIONS)
    idle = {"skewness": {"y1": 0}, "missing": {"y2": 0}, "loading_sd": {"y1": 0}, "categories": 0}
    assert built(**SMALL | idle).distribution == built(**SMALL).distribution


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rows": 9}, "two-level populations"),
        ({"skewness": {"y9": 1}}, "skewness: 'y9' is not an observed variable"),
        ({"skewness": {"within": 1, "y1": 1}}, "mixes levels and variables"),
        ({"skewness": {"y1": {"within": 1}}}, "name the level first"),
        ({"skewness": {"y1": True}}, "is not valid"),
        ({"skewness": 3}, "no cubic"),
        ({"kurtosis": {"y1": 5}, "between_residual": 0}, "'y1' and 'y2' cannot have their corr"),
        (
            {"kurtosis": 5, "preset": "shared_and_configural", "between_residual": 0},
            "cannot keep all their correlations at level 2",
        ),
        ({"kurtosis": 1, "aggregation": "finite"}, "would change the skewness"),
        ({"kurtosis": 1, "loading_sd": 0.1}, "would change the skewness"),
        ({"aggregation": "finite", "between_residual": 0}, "cluster means of 'y2'"),
        ({"categories": 1}, "from 2 to 1000"),
        ({"categories": 5, "thresholds": [0]}, "both categories and thresholds"),
        ({"categories": 5, "clip": {"max": 4}}, "both categories and clip"),
        ({"thresholds": [1, 0]}, "do not rise"),
        ({"clip": {"min": 1, "max": 1}}, "not below its max"),
        ({"missing": {"share": 0.1}}, "needs depends_on"),
        ({"groups": 1000, "items": 400}, "over the limit"),
        ({"missing": 1}, "share from 0"),
        ({"missing": "fiml"}, "share from 0"),
        ({"missing": {"share": 0.1, "depends_on": "x"}}, "'x' is not an observed variable"),
        ({"missing": {"y1": {"share": 0.1, "depends_on": "y2"}, "y2": 0.1}}, "not be at random"),
        ({"loading_sd": {"fw": 0.1}}, "'fw' is not an item"),
        ({"groups": ["a", "a"]}, "repeated label"),
        ({"groups": 2, "clusters": [5, 6, 7]}, "3 values, for 2 groups"),
        ({"groups": ["a", "b"], "icc": {"a": 0.1}}, "the groups are a, b"),
        ({"cluster_size": {"mean": 5}}, "cluster_size = .* is not valid"),
        ({"standardized": True}, "its own variances"),
    ],
)
def test_refused_with_a_preset(settings, message):
    with pytest.raises(simstudy.InputError, match=message):
        built(**SMALL | settings)


@pytest.mark.parametrize(
    ("syntax", "settings", "message"),
    [
        ("y ~ .5*x", {"rows": None}, "'rows' is missing"),
        (LISTS, {"groups": 2}, "in place of rows"),
        ("level: 1\ny ~ .5*x", {}, "remove the 'level:' line"),
        ("y ~ c(1, 2)*x", {}, "written for groups"),
        ("y ~ c(1, 2)*x", {"groups": 3}, "2 entries"),
        ("y ~ 1*group", {"groups": 2}, "Rename that variable"),
        ("group: 1\ny ~ 1*x\ngroup: 2\ny ~ 1*z", {"groups": 2}, "group 1 lacks the variable 'z'"),
        ("y ~~ c(0, 2)*x", {"groups": 2}, "in the group 2, the variances"),
        ("y ~ .5*x", {"skewness": {"between": 1}}, "no variable varies between"),
        ("y ~ .8*x + .8*z", {"standardized": True}, "y~~y would be -0.28"),
        ("y ~ .6*x; y ~~ .5*y", {"standardized": True}, "needs y~~y = 0.64"),
        ("y ~ .6*x", {"standardized": ["z"]}, "no variable 'z'"),
    ],
)
def test_refused_with_syntax(syntax, settings, message):
    with pytest.raises(simstudy.InputError, match=message):
        built(**{"syntax": syntax, "rows": 9} | settings)
