"""Single fits: defaults, the invariance ladder, other programs, and bad input."""

import io

import numpy as np
import pandas as pd
import pytest
from conftest import run
from typer.testing import CliRunner

import simstudy
from engines.statespace.cases import ENGINE, column, diary, draw, fit, source, var
from simstudy import engines
from simstudy.api.likelihoods import refits_within_bounds
from simstudy.cli import app
from simstudy.core import Status, Truth

LADDER = ["configural", "weak", "strong", "strict", "ergodic"]
ONE = "e =~ e1 + e2 + e3\ne ~ lag(e)\n"


@pytest.fixture(scope="module")
def three():
    data = draw(
        diary() + "e ~ c(0, 1, -1)*1", subjects=3, occasions=80, missing=0.05, missed_days=0.1
    )
    return data.assign(subject=data.subject.map({1: "zoe", 2: "al", 3: "kim"}))


@pytest.fixture(scope="module")
def one(three):
    return three[three.subject == "zoe"].drop(columns="subject")


def loglik(fitted):
    assert fitted.status == "ok", fitted.message
    return fitted.statistics["loglik"]


def test_the_published_numbers_of_parameters(one, three):
    assert [fit(var(order), one).statistics["npar"] for order in range(3)] == [37, 41, 45]
    pair = three[three.subject != "kim"]
    ladder = fit(var(0) + "e ~ c(NA, 0)*lag(e)", pair).ladder()
    assert ladder.npar[:4].tolist() == [75, 65, 55, 43]
    assert ladder.status.tolist() == ["ok"] * 4 + ["not_applicable"]
    assert "differ in e~lag(e)" in ladder.message[4]
    blocks = f"group: al\n{var(0)}\ngroup: zoe\n{var(0)}e ~ lag(e)"
    pd.testing.assert_frame_equal(fit(blocks, pair).ladder()[:4], ladder[:4], atol=1e-6)


@pytest.mark.parametrize("extra", ["", "a ~ e\ne2 ~~ a2\ne =~ a3"])
def test_var0_equals_the_single_level_sem_fit(one, extra):
    data = one.dropna(subset=one.columns[1:], how="all")
    ours, theirs = fit(var(0) + extra, data), simstudy.fit(var(0) + extra, data)
    for name in ("loglik", "npar", "aic", "bic"):
        assert ours.statistics[name] == pytest.approx(theirs.statistics[name], abs=1e-7)
    for name in ("est", "se", "std_all"):
        pd.testing.assert_series_equal(
            column(ours, name).sort_index(), column(theirs, name).sort_index(), atol=1e-5
        )


def test_an_observed_autoregression_equals_statsmodels(one):
    from statsmodels.tsa.statespace.sarimax import SARIMAX

    peer = SARIMAX(one.e1.to_numpy(), np.c_[np.ones(80), one.time], order=(2, 0, 0))
    fitted = fit("f =~ e1\nf ~ lag(f) + lag(f, 2)\ne1 ~ time", one.dropna(how="all", subset="e1"))
    names = ["e1~1", "e1~time", "f~lag(f)", "f~lag(f,2)", "f~~f"]
    found = peer.fit(column(fitted)[names].to_numpy(), disp=False, cov_type="approx")
    assert loglik(fitted) == pytest.approx(found.llf, abs=1e-6)
    np.testing.assert_allclose(column(fitted, "se")[names], found.bse, rtol=1e-4)


def test_an_observed_var_equals_one_of_perfectly_measured_factors(one):
    plain = fit("e1 + a1 ~ lag(e1) + lag(a1)", one)
    latent = fit("f =~ e1\ng =~ a1\nf + g ~ lag(f) + lag(g)", one)
    assert loglik(plain) == pytest.approx(loglik(latent), abs=1e-8)
    assert column(plain, "se")["e1~~a1"] == pytest.approx(column(latent, "se")["f~~g"], rel=1e-4)


def test_units_scaling_and_row_order_change_nothing(three):
    first = fit(var(1), three)
    changed = three.sample(frac=1, random_state=1).assign(
        e2=lambda d: 1e5 + 1e3 * d.e2, time=lambda d: d.time - 500
    )
    second = fit(var(1), changed, std_lv=True)
    assert loglik(second) + three.e2.count() * np.log(1e3) == pytest.approx(loglik(first), abs=1e-7)
    kept = column(first).index != "e2~1"
    np.testing.assert_allclose(
        column(first, "std_all")[kept], column(second, "std_all")[kept], atol=1e-5
    )


def test_configural_is_each_subject_alone(three):
    joint = fit(var(1), three, invariance="configural")
    alone = {name: fit(var(1), own, std_lv=True) for name, own in three.groupby("subject")}
    assert loglik(joint) == pytest.approx(sum(map(loglik, alone.values())), abs=1e-7)
    for name in ("est", "se"):
        wanted = column(alone["al"], name)
        np.testing.assert_allclose(column(joint, name)[wanted.index + ".gal"], wanted, atol=1e-5)


def test_one_subjects_bounds_do_not_bind_the_others():
    data = draw(diary(3), subjects=20, occasions=30, missing=0.2)
    alone = [fit(var(1, 3), own, std_lv=True) for _, own in data.groupby("subject")]
    assert {each.status for each in alone} == {"ok", "boundary", "inadmissible"}
    joint = fit(var(1, 3), data, invariance="configural")
    assert (joint.status, "bounded" in joint.warnings) == ("inadmissible", True)
    wanted = sum(each.statistics["loglik"] for each in alone)
    assert joint.statistics["loglik"] == pytest.approx(wanted, abs=1e-6)


def test_the_ladder_tests_adjacent_rungs_whatever_the_scaling(three):
    fits = [fit(var(1), three, invariance=rung) for rung in LADDER]
    ladder = fits[-1].ladder()
    assert ladder.invariance.tolist() == LADDER
    assert ladder.npar.tolist() == [123, 103, 83, 59, 41]
    for i in range(1, 5):
        test = simstudy.compare(fits[i - 1], fits[i])
        assert (ladder.chisq_diff[i], ladder.pvalue[i]) == (test["chisq_diff"], test["pvalue"])
    assert ladder.pvalue[4] < 1e-6 < ladder.pvalue[1:4].min()
    assert loglik(fit(var(1), three)) == pytest.approx(ladder.loglik[4], abs=1e-7)
    written_out = var(1) + "e ~~ 1*e\na ~~ 1*a\ne + a ~ 0*1"
    markers = var(1).replace("=~ ", "=~ 1*")
    for model, data in ((written_out, three), (markers, three), (var(1), three[::-1])):
        other = fit(model, data, std_lv=True).ladder()
        np.testing.assert_allclose(
            other[["npar", "loglik"]].astype(float),
            ladder[["npar", "loglik"]].astype(float),
            atol=1e-6,
        )


@pytest.mark.parametrize("own", ["", "e ~ c(NA, NA, 0)*lag(e, 2)"])
def test_each_pair_has_its_own_ladder(three, own):
    pairs = fit(ONE + own, three).ladder(pairs=True)
    assert pairs[["first", "second"]][::5].to_numpy().tolist() == [
        ["zoe", "al"],
        ["zoe", "kim"],
        ["al", "kim"],
    ]
    alone = fit(ONE + own.replace("NA, ", "", 1), three[three.subject != "zoe"]).ladder()
    np.testing.assert_allclose(pairs.loglik[10:], alone.loglik, atol=1e-7)


def test_c_sets_a_parameter_apart_and_definitions_span_subjects(three):
    model = "e =~ e1 + e2 + e3\ne ~ c(b1, b2, b3)*lag(e)\ngap := b1 - b2"
    assert fit(model, three).statistics["npar"] == fit(ONE, three).statistics["npar"] + 2
    separate = column(fit(model, three, invariance="configural"), "se")
    assert separate["gap"] == pytest.approx(np.hypot(*separate[["e~lag(e).gzoe", "e~lag(e).gal"]]))
    partial = fit(ONE + "e2 ~ c(NA, NA, NA)*1", three, invariance="strong")
    assert simstudy.compare(partial, fit(ONE, three, invariance="strong"))["df_diff"] == 2


def test_a_covariate_may_be_missing_and_its_origin_does_not_matter():
    data = draw(diary(3) + "e ~ 0.5*x\ne2 ~ 0.6*x", occasions=150, missed_days=0.2)
    without, biased = fit(ONE + "e ~ x", data), fit(ONE + "e ~ x\ne2 ~ x", data)
    assert simstudy.compare(without, biased)["pvalue"] < 1e-4
    assert simstudy.compare(fit(ONE, data), without)["df_diff"] == 1
    moved = fit(ONE + "e ~ x", data.dropna().assign(x=lambda d: 50 + 3 * d.x))
    assert loglik(moved) == pytest.approx(loglik(without), abs=1e-7)


@pytest.mark.parametrize("kind", ["noise", "trend", "constant"])
@pytest.mark.parametrize("occasions", [4, 30])
def test_unseen_covariates_leave_no_visible_bias(kind, occasions):
    effect = "+ 0.7*x" if kind == "noise" else ""
    data = draw(
        f"e =~ 1*e1 + 1*e2 + 1*e3\ne ~ 0.6*lag(e) {effect}",
        occasions=occasions,
        subjects=8000 // occasions,
    )
    if kind != "noise":
        data["x"] = 0.1 * data.time if kind == "trend" else data.subject % 2
        data[["e1", "e2", "e3"]] += 0.7 / (1 - 0.6) * data[["x"]].to_numpy()
    fitted, names = fit(ONE + "e ~ x", data.sample(frac=0.8, random_state=1)), ["e~lag(e)", "e~x"]
    assert (abs(column(fitted)[names] - [0.6, 0.7]) < 3.5 * column(fitted, "se")[names]).all()


def test_a_trend_in_a_factor_equals_one_around_which_it_moves(one):
    data = one.dropna(subset="e1")
    around = fit("f =~ e1\nf ~ lag(f)\ne1 ~ b*time", data)
    inside = fit("f =~ e1\nf ~ a*lag(f) + b*time\nslope := b / (1 - a)", data)
    assert loglik(inside) == pytest.approx(loglik(around), abs=1e-7)
    assert column(inside, "se")["slope"] == pytest.approx(column(around, "se")["e1~time"], rel=1e-4)
    scores = inside.factor_scores().merge(data)
    np.testing.assert_allclose(scores.f + column(inside)["e1~1"], scores.e1, atol=1e-9)


def test_compared_models_need_the_same_covariates():
    """Or else z, which tells about the unseen x, would seem to have an effect."""
    data = draw(diary(3) + "e ~ 1*x\nx ~~ 0.8*z", occasions=400)
    data.loc[::4, "x"] = np.nan
    general = fit(ONE + "e ~ x\ne2 ~ z", data)
    with pytest.raises(ValueError, match=r"only one of the models has the covariate z.*0\*z"):
        simstudy.compare(fit(ONE + "e ~ x", data), general)
    test = simstudy.compare(fit(ONE + "e ~ x\ne1 ~ 0*z", data), general)
    wald = (column(general)["e2~z"] / column(general, "se")["e2~z"]) ** 2
    assert test["chisq_diff"] == pytest.approx(wald, rel=0.02)


def test_a_fit_says_which_unseen_covariates_count():
    data = draw(diary(3) + "e ~ 0.5*x", occasions=80)
    assert fit(ONE + "e ~ x", data).warnings == ""
    data = data.drop(index=[5, 6])
    assert fit(ONE + "e ~ x", data).warnings.startswith("'x' is unseen on 2 of 80 occasions")
    assert fit(ONE + "e ~ time\ne2 ~ x", data).warnings == ""
    data.loc[9, "x"] = np.nan
    assert "on 1 of 80" in fit(ONE + "e2 ~ x", data).warnings


def test_a_trend_is_no_population(one):
    with pytest.raises(ValueError, match="'day' is a trend"):
        fit(ONE + "e ~ day", one.rename(columns={"time": "day"}), time="day").population()


def test_a_failure_names_a_predictor_far_from_zero(one):
    fitted = fit("e1 ~ lag(e1)", one.assign(e1=one.e1 + 1e8))
    assert (fitted.converged, fitted.message[:16]) == (False, "The mean of 'e1'")


def test_messages_about_a_pair_name_its_columns(three):
    data = three.assign(e2=three.e2.where(three.subject != "kim", 3))
    row = fit(ONE, data).ladder(pairs=True).iloc[5]
    assert (row.second, "for subject second" in row.message) == ("kim", True)


def test_the_command_prints_the_ladder(three, tmp_path):
    three.assign(subject="=" + three.subject).to_csv(tmp_path / "diary.csv", index=False)

    def command(options):
        words = ["fit", ONE, str(tmp_path / "diary.csv"), "--engine", "statespace", "--table"]
        return CliRunner().invoke(app, words + options.split())

    text = command("ladder --with pairs=true --format csv").stdout
    table, wanted = pd.read_csv(io.StringIO(text)), fit(ONE, three).ladder(pairs=True)
    np.testing.assert_allclose(table.pvalue, wanted.pvalue, rtol=1e-6)
    assert text.splitlines()[1].startswith("'=zoe,'=al,configural,ok,20,")
    assert "<NA>" not in command("ladder").stdout
    for options, words in (
        ("population", "Choose from: parameters, statistics, ladder, factor_scores"),
        ("ladder --with pair=true", "takes pairs"),
        ("ladder --with pairs=no", "Use true or false"),
    ):
        assert words in str(command(options).exception)


def test_the_ladder_tests_only_nested_rungs(three):
    ladder = fit(var(0) + "e ~ 0.3*lag(a)", three).ladder()
    assert "nested" in ladder.message[1]
    assert ladder.pvalue.isna().tolist() == [True, True, False, False, False]


def test_a_fit_becomes_a_population(three):
    fitted = fit(var(1) + "e1 ~~ a1", three, invariance="strong")
    design = {
        "seed": 1,
        "replications": 1,
        "populations": {"pilot": fitted.population()},
        "models": {
            "m": {"engine": "statespace", "syntax": var(1) + "e1 ~~ a1", "invariance": "strong"}
        },
    }
    said = simstudy.check(design)
    assert "Null hypothesis: true in 1" in said
    assert "No true value" not in said


def test_statuses(one):
    assert fit(var(1), one, max_iterations=1).status == "not_converged"
    unscaled = fit("e =~ NA*e1 + e2 + e3\ne ~ lag(e)", one)
    assert unscaled.status == "not_identified"
    assert column(unscaled, "se")[unscaled.parameters.free.to_numpy()].isna().all()
    assert "explosive" in fit("e =~ e1 + e2\ne ~ 1.2*lag(e)", one).message
    scores = np.linalg.qr(np.c_[np.ones(60), np.random.default_rng(1).normal(size=(60, 3))])[0]
    root = np.linalg.cholesky(60 * np.array([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]]))
    data = pd.DataFrame(scores[:, 1:] @ root.T, columns=["y1", "y2", "y3"]).assign(time=range(60))
    heywood = fit("f =~ y1 + y2 + y3", data)
    assert (heywood.status, heywood.message) == ("inadmissible", "Negative variance: y1~~y1.")
    assert column(heywood)["y1~~y1"] == pytest.approx(-0.28, abs=1e-5)
    bounded, held = (
        fit("f =~ y1 + y2 + y3", data, variances="bounded"),
        fit("f =~ y1 + y2 + y3\ny1 ~~ 0*y1", data),
    )
    assert (bounded.status, bounded.message) == (
        "boundary",
        "Variance on its bound of zero: y1~~y1.",
    )
    assert bounded.statistics["loglik"] == pytest.approx(loglik(held), abs=1e-5)
    np.testing.assert_allclose(column(bounded)[column(held).index], column(held), atol=1e-5)
    errors = column(bounded, "se")
    assert errors.index[errors.isna()].tolist() == ["y1~~y1"]
    np.testing.assert_allclose(
        errors.dropna(), column(held, "se")[errors.dropna().index], rtol=1e-3
    )


def test_a_singular_process_equals_the_model_with_one_innovation():
    data = draw(
        var(0, 3).replace("+ ", "+ 1*").replace("=~ ", "=~ 1*") + "e ~ 0.6*lag(e)\ne ~~ 0.99*a",
        seed=1,
        occasions=80,
    )
    model = var(0, 3) + "e ~ lag(e)\na ~ lag(a)\n"
    assert fit(model, data).status == "inadmissible"
    bounded = fit(model, data, variances="bounded")
    single = fit(model + "z =~ e + a\ne ~~ 0*e\na ~~ 0*a", data)
    assert (bounded.status, "singular" in bounded.message) == ("boundary", True)
    assert bounded.statistics["loglik"] == pytest.approx(loglik(single), abs=1e-5)
    for name in ("est", "se"):
        assert column(bounded, name)["e~lag(e)"] == pytest.approx(
            column(single, name)["e~lag(e)"], rel=1e-3
        )


def test_variances_are_bounded_where_free_ones_give_no_maximum():
    data = draw(diary(3), seed=1, occasions=30, missing=0.2)
    free, default, bounded = (fit(var(2, 3), data, variances=v) for v in ("free", None, "bounded"))
    assert (free.status, "no maximum" in free.message) == ("not_converged", True)
    assert (default.status, "bounded" in default.warnings, bounded.warnings) == (
        "boundary",
        True,
        "",
    )
    assert default.statistics["loglik"] == bounded.statistics["loglik"]


def test_a_comparison_bounds_both_models_where_one_needs_it(tmp_path):
    population = {"syntax": diary(3).replace("0.8*", "0.5*"), "occasions": 30, "missing": 0.2}
    models = {
        f"{variances}{order}": ENGINE | {"syntax": var(order, 3), "variances": variances}
        for variances in ("auto", "bounded")
        for order in (0, 1)
    }
    design = {"seed": 1, "replications": 30, "populations": {"p": ENGINE | population}}
    design["comparisons"] = {name: [f"{name}0", f"{name}1"] for name in ("auto", "bounded")}
    results = run(design | {"models": models}, tmp_path)
    statuses = results.fits.pivot(index="replication", columns="model", values="status")
    mixed = statuses[["auto0", "auto1"]].apply(set, axis=1) == {"boundary", "inadmissible"}
    tests = results.tests.pivot(index="replication", columns="model", values="statistic")[mixed]
    assert tests["auto"].count() >= 3
    np.testing.assert_allclose(tests["auto"], tests["bounded"], atol=1e-3)

    pair = {"model": ["auto0", "auto1"]}
    refits = refits_within_bounds(results._select(None, True, pair), None)
    logliks = results.fits.set_index(["model", "replication"])["loglik"]
    assert refits
    for (_, name), own in refits.items():
        expected = logliks[name.replace("auto", "bounded")][list(own)]
        np.testing.assert_allclose(list(own.values()), expected, atol=1e-3)

    replication = tests["auto"].first_valid_index()
    data = results.data(replication=replication)
    alone = simstudy.compare(fit(var(0, 3), data), fit(var(1, 3), data))
    assert alone["chisq_diff"] == pytest.approx(tests.loc[replication, "auto"])


def test_so_does_the_ladder():
    data = draw(diary(3), subjects=8, occasions=30, missing=0.2)
    pairs = fit(var(1, 3), data).ladder(pairs=True)
    bounded = fit(var(1, 3), data, variances="bounded").ladder(pairs=True)
    fell_back, improper = (
        pairs["message"].str.contains("bounded"),
        pairs["status"] == "inadmissible",
    )
    either = fell_back | fell_back.shift(fill_value=False)
    mixed = either & (improper | improper.shift(fill_value=False)) & pairs["chisq_diff"].notna()
    assert mixed.sum() >= 3
    np.testing.assert_allclose(pairs["chisq_diff"][mixed], bounded["chisq_diff"][mixed], atol=1e-3)


def test_bounds_that_were_not_asked_for_are_always_told():
    population = source(diary(3).replace("0.8*", "0.45*"), occasions=25, missing=0.2)
    model = engines.get("statespace").estimator({"syntax": var(1, 3)}, population.columns)
    fits = model.fit(population.draw([np.random.default_rng(r) for r in range(40)]), Truth())
    told = ["bounded" in fits.warnings[r] for r in range(40)]
    assert any(told)
    assert told == (fits.status == Status.boundary).tolist()


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (lambda d: d.assign(time=d.time.replace(5, 4)), {}, "time 4 is repeated for subject zoe"),
        (lambda d: d.assign(time=d.time.replace(5, 4.5)), {}, "'time' is 4.5 in row 5"),
        (lambda d: d.rename(columns={"time": "day"}), {}, "Set time to"),
        (lambda d: d.rename(columns={"subject": "id"}), {}, "set subject to"),
        (lambda d: d.assign(time=pd.to_datetime(d.time, unit="D")), {}, "turn dates into days"),
        (lambda d: d, {"subject": "id"}, "no column 'id'"),
        (lambda d: d.drop(columns="subject"), {"invariance": "weak"}, "Set subject to"),
        (lambda d: d.assign(e2=3), {}, "'e2' does not vary"),
        (
            lambda d: d.assign(e2=d.e2.where(d.subject != "al", 3)),
            {"invariance": "weak"},
            "for subject al",
        ),
        (lambda d: d.assign(time=7 * d.time), {}, "Divide the time by 7"),
        (lambda d: d.assign(e2=6 - d.e1), {}, "'e1' and 'e2' correlate perfectly"),
        (lambda d: d.assign(e2=1e200 * d.e2), {}, "Rescale it"),
        (lambda d: d.assign(e2=np.nan), {}, "'e2' is empty"),
        (lambda d: d.assign(e2=np.inf), {}, "'e2' is infinite in row 1"),
        (lambda d: d, {"invariance": "weak", "std_lv": False}, "Remove std_lv"),
        (lambda d: d, {"estimator": "MLR"}, "unknown key 'estimator'"),
    ],
)
def test_bad_data_and_settings_are_named(three, change, settings, words):
    with pytest.raises(ValueError, match=words):
        fit(ONE, change(three), **settings)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (var(0) + "e ~ a\na ~ e", "cause each other"),
        ("level: 1\n" + ONE, "no 'level:' blocks"),
        (ONE + "e2 ~ c(1, 2)*1", "c\\(\\) has 2 entries"),
        ("time =~ e1 + e2 + e3", "'time' is the time column"),
        ("e =~ e1 + e2", "df is negative"),
        (f"group: zoe\n{ONE}group: al\n{ONE}group: kim\ne =~ e1 + e2", "kim does not model 'e3'"),
    ],
)
def test_bad_models_are_named(three, model, words):
    with pytest.raises(ValueError, match=words):
        fit(model, three)


def test_only_nested_models_are_compared(one):
    second = fit(var(0) + "e + a ~ lag(e, 2) + lag(a, 2)", one)
    with pytest.raises(ValueError, match="not nested"):
        simstudy.compare(fit(var(0) + "e ~ lag(e)", one), second)
    recursive = fit(var(1) + "a ~ e", one, std_lv=True)
    assert loglik(recursive) == pytest.approx(loglik(fit(var(1), one)), abs=1e-7)
    assert simstudy.compare(fit(var(0), one), recursive)["df_diff"] == 4
