"""Figures, the HTML report, and the notebook."""

import base64
import json
import re
import tomllib
from dataclasses import replace
from html import unescape
from pathlib import Path

import matplotlib
import nbformat
import numpy as np
import pytest
from conftest import ROOT, run, small
from fabricated import fits, folder_of, single
from nbclient import NotebookClient
from typer.testing import CliRunner

import simstudy
from simstudy.api.replay import described
from simstudy.cli import app
from simstudy.core import BatchFit, Texts, Truth
from simstudy.design.resolve import resolve
from simstudy.report.design_text import design_text
from simstudy.report.diagrams import assumed_variances, diagram

ODD = r"_<script>$\oops$ & co"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    rng = np.random.default_rng(1)

    def make(model, part, size, effect):
        x = rng.normal(0.5 * (effect == ODD), size**-0.5, 100)
        status = ["not_converged"] * 20 * (size == 20) + ["ok"] * 100
        batch = fits({ODD: x}, size**-0.5, status[:100], statistic=size * x**2, df=1)
        return batch, Truth({ODD: 0.5 * (effect == ODD)}, effect == "none")

    grid = {"size": [100, 20, 50], "effect": ["none", ODD]}
    return folder_of(tmp_path_factory.mktemp("report"), make, 100, grid, ("plain", ODD))


def curve(axes, model="plain"):
    (line,) = (line for line in axes.lines if line.get_label() == model)
    return line.get_xydata()


def test_lines_show_the_summary_in_natural_order_with_nulls_apart(results):
    table = results.rejection_rates(where={"model": "plain"}).sort_values("size")
    errors, power = results.plot.rejection_rates().axes
    assert "Type I error" in errors.get_title() and "power" in power.get_title()
    for axes, null in ((errors, True), (power, False)):
        np.testing.assert_allclose(curve(axes), table[table.null_true == null][["size", "rate"]])
    assert [0.05, 0.05] in [list(line.get_ydata()) for line in errors.lines]
    hollow = [line for line in errors.lines if line.get_markerfacecolor() == "white"]
    assert [line.get_xdata().tolist() for line in hollow] == [[20], [20]]


def test_heat_map_nested_loop_and_bars_place_each_cell(results):
    table = results.performance().sort_values("size", kind="stable")
    grid = table.bias.to_numpy().reshape(6, 2)
    np.testing.assert_allclose(results.plot.heatmap("bias").axes[0].images[0].get_array(), grid)
    steps = [
        line
        for line in results.plot.nested_loop("bias").axes[0].lines
        if len(line.get_xdata()) == 12
    ]
    np.testing.assert_allclose([line.get_ydata()[::2] for line in steps], grid.T)
    bars = results.plot.statuses(by="size").axes[0].patches
    assert [bar.get_width() for bar in bars] == pytest.approx([0.8, 0.8, 0.2, 0.2])


def test_zip_and_qq_plots_draw_the_replications(results):
    where = {"size": 20, "effect": "none", "model": "plain"}
    axes = results.plot.zip(ODD, where=where).axes[0]
    segments = np.array(axes.collections[0].get_segments())
    covered = (segments[:, 0, 0] <= 0) & (segments[:, 1, 0] >= 0)
    assert len(covered) == 80 and covered.mean() == results.performance(where=where).coverage[0]
    assert covered.tolist() == sorted(covered, reverse=True)
    x, y = results.plot.qq(where=where).axes[0].lines[0].get_data()
    own = results.tests.query("size == 20 and effect == 'none' and model == 'plain'")
    assert y.tolist() == sorted(own.statistic[20:])
    assert np.median(x) == pytest.approx(0.4549, abs=1e-3)  # of a chi-square with 1 df


def test_names_are_no_formulas_in_any_figure(results, tmp_path):
    plot, where = results.plot, {"size": 20, "effect": ODD}
    figures = [
        *(plot.statuses(by="effect"), plot.coverage(x="effect", by="effect"), plot.power(ODD)),
        *(plot.nested_loop("rate"), plot.heatmap("rate"), plot.zip(ODD, where=where)),
        plot.qq(where=where),
    ]
    for figure in figures:  # an unescaped name would fail to parse as it is drawn
        figure.save(tmp_path / "figure.svg")
        assert r"$\oops$" in unescape((tmp_path / "figure.svg").read_text("utf-8")).replace(
            "\\$", "$"
        )


def test_the_report_is_one_file_with_the_right_numbers_in_each_section(results):
    path = Path(CliRunner().invoke(app, ["report", str(results.folder)]).stdout.strip())
    page = path.read_text("utf-8")
    assert path == results.folder / "report.html"
    assert "<script" not in page and "&lt;script&gt;" in page
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    images = [link.removeprefix("data:image/png;base64,") for link in links if link[0] != "#"]
    assert len(images) >= 5 and all(base64.b64decode(i).startswith(b"\x89PNG") for i in images)
    sections = dict(re.findall(r"<h2[^>]*>(.*?)</h2>(.*?)(?=<h2|</body)", page, re.DOTALL))
    rates = results.rejection_rates()
    for title, null in (("Type I error", True), ("Power", False)):
        shown = [float(x) for x in re.findall(r">([\d.]+)<small>", sections[title])]
        assert shown == pytest.approx(rates.rate[rates.null_true == null].tolist(), abs=0.00501)
    design = tomllib.loads(unescape(re.findall("<pre>(.*?)</pre>", page, re.DOTALL)[-1]))
    assert design["grid"]["effect"] == ["none", ODD]


def test_a_study_of_nothing_but_errors_still_has_a_report(tmp_path):
    results = folder_of(tmp_path, lambda *_: (BatchFit.failed(5, "no <luck>"), Truth()), 5)
    assert "no &lt;luck&gt;" in results.report().read_text("utf-8")
    assert results.performance()[["n", "n_failed"]].to_numpy().tolist() == [[0, 5]]


def test_a_report_says_why_tests_are_undefined(tmp_path):
    batch = fits(statistic=[1, np.nan, np.nan])
    batch.tests["chisq"] = replace(batch.tests["chisq"], message=Texts.of([None, "Flat.", "Flat."]))
    page = single(tmp_path, batch).report().read_text("utf-8")
    assert "Why 2 tests of usable fits had no p-value" in page and "Flat." in page


@pytest.mark.filterwarnings("ignore:Proactor event loop")  # of zmq, on Windows
def test_the_notebook_runs_and_shows_its_objects(tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "tour.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.get("data", {}) for output in outputs]
    html = "".join(data.get("text/html", "") for data in shown)
    for text in ("The study is complete", "Status: ", "is the smallest", '<progress value="2400"'):
        assert text in html
    assert sum("image/png" in data for data in shown) >= 4
    assert not [output.text for output in outputs if output.get("name") == "stderr"]


def test_figures_follow_the_style_and_take_labels_and_a_size(results):
    cycle = matplotlib.cycler(color=["red", "blue"])
    with matplotlib.rc_context({"axes.prop_cycle": cycle, "font.size": 24}):
        figure = results.plot.rejection_rates(labels={"size": "N", "plain": "Plain"}, size=(5, 3))
    (line,) = (line for line in figure.axes[0].lines if line.get_label() == "plain")
    assert line.get_color() == "red" and figure.axes[0].title.get_fontsize() > 19
    assert figure.get_size_inches().tolist() == [5, 3] and figure.get_supxlabel() == "N"
    assert figure.legends[0].get_texts()[0].get_text() == "Plain"
    with pytest.raises(ValueError, match="a width and a height"):
        results.plot.qq(size=5)


def test_an_axis_keeps_one_label_when_the_user_sets_it(results):
    figure = results.plot.rejection_rates()
    figure.axes[0].set_xlabel("Pupils")
    figure.rendered("png", 20)
    assert (figure.get_supxlabel(), figure.get_supylabel()) == ("", "rejection rate (chisq)")


@pytest.mark.filterwarnings("error")
def test_a_sign_that_the_usual_font_lacks_is_set_in_another(results):
    """matplotlib ships STIX, which has this script capital, and warns of a missing glyph."""
    figure = results.plot.statuses(labels={"plain": "\N{MATHEMATICAL SCRIPT CAPITAL A}"})
    assert figure.rendered("png", 20).startswith(b"\x89PNG")


def test_the_report_says_what_was_simulated(tmp_path):
    saturated = "level: 1\ny1 ~~ y2\nlevel: 2\ny1 ~~ y2"
    design = small()
    design["models"] |= {"full": {"syntax": saturated}}
    results = run(design | {"replications": 4}, tmp_path)
    page = unescape(results.report().read_text(encoding="utf-8"))
    sections = dict(re.findall(r"<h2[^>]*>(.*?)</h2>(.*?)(?=<h2|</body)", page, re.DOTALL))
    assert "fw =~ 0.7*y1" in sections["What was simulated"]
    assert sections["What was simulated"].count("<img") == len(design["models"]) + len(
        design["populations"]
    )
    assert ">full<" not in sections["Type I error"]
    for said in (
        "With 4 replications",
        "at most 11 percentage points",
        "The estimands were",
        "numpy",
        "preset = configural",
        "estimator = ML",
    ):
        assert said in sections["Methods paragraph"]


def test_a_diagram_has_each_path_with_its_estimate_and_the_unstated_covariances(unbroken, tmp_path):
    data = unbroken.data(1, **{k: v[0] for k, v in small()["grid"].items() if isinstance(v, list)})
    data = data.rename(columns={"y4": "x"}).assign(**{"x.gender": np.arange(len(data)) % 2})
    fit = simstudy.fit("f =~ y1 + y2 + y3\nf + x ~ x.gender", data)
    source, estimates = fit.diagram().source, fit.parameters.set_index("parameter")["est"]
    edges = re.findall(r'"cluster0 (\S+)" -> "cluster0 (\S+)".*?label=" (\S+) "', source, re.DOTALL)
    names = {"f y1": "f=~y1", "f y2": "f=~y2", "f y3": "f=~y3", "x f": "f~~x"}
    names |= {"x.gender f": "f~x.gender", "x.gender x": "x~x.gender"}
    assert {f"{a} {b}": text for a, b, text in edges} == {
        edge: f"{estimates[name]:.2f}" for edge, name in names.items()
    }
    fit.diagram(standardized=True).save(tmp_path / "model.pdf")
    assert (tmp_path / "model.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(ValueError, match="lavaan's syntax"):
        simstudy.fit("y1 ~ 1 + (1 | cluster)", data, "mixed").diagram()


def test_a_diagram_keeps_a_mediator_in_one_piece_and_a_lagged_factor_latent():
    chain = diagram('level: 1\nm ~ x\ny ~ rv("b")*whole(m)\nlevel: 2\nm ~~ y', {}).source
    assert '"cluster0 m" -> "cluster0 y"' in chain
    lagged = diagram("f =~ y1 + y2\nf ~ lag(f) + lag(y1)", {}).source
    assert lagged.count("ellipse") == 2
    assert '" -0.004 "' in diagram("y ~ x", {"y~x": -0.004}).source


def test_the_overview_of_a_large_study_gives_pooled_rates_and_ranges(tmp_path):
    def make(model, part, size):
        return fits(statistic=[9.0] * size + [0.1] * (100 - size), df=1), Truth(null_true=size < 10)

    results = folder_of(tmp_path, make, 100, {"size": list(range(1, 60))}, ("plain",))
    text = " ".join(results.summary("overview").split())
    assert "plain 5.0 [1.0, 9.0] 34.5 [10.0, 59.0]" in text


def test_the_overview_marks_a_model_whose_fits_all_failed_in_a_cell(tmp_path):
    def make(model, part, size):
        status = "error" if (model, size) == ("frail", 1) else "ok"
        return fits(statistic=[9.0] + [0.1] * 19, df=1, status=status), Truth(null_true=True)

    results = folder_of(tmp_path, make, 20, {"size": list(range(1, 60))}, ("frail", "sound"))
    text = " ".join(results.summary("overview").split())
    assert "frail 5.0 ! sound 5.0 Each" in text


def test_the_report_and_the_first_screen_use_labels_throughout(tmp_path):
    labels = {"main": "Teams", "free": "Loose", "zero": "Strict", "residuals": "Cluster bias"}
    labels |= {"clusters": "Schools", "chisq_diff": "LRT", "coverage": "Hit rate"}
    results = run(small(replications=3, labels=labels), tmp_path)
    page = results.report().read_text("utf-8")
    for said in ("<h3>Population Teams", "<h3>Model Strict", "<h3>Hit rate", "of LRT, by cell"):
        assert said in page
    shown = set(re.findall(r"<t[dh][^>]*>\s*([^<]*?)\s*<", page))
    assert {"Loose", "Cluster bias", "LRT"} <= shown and not shown & labels.keys()
    screen = results.summary("overview").split("ERRORS")[0]
    assert "Loose" in screen and not re.search(r"\b(free|zero|clusters)\b", screen)


def test_the_reports_diagrams_have_the_values_that_defaults_give():
    syntax = "f =~ 0.7*y1 + 0.6*y2 + 0.5*y3\nf ~ 0.3*x\ny1 ~~ 0.4*y1"
    marker = {"syntax": "f =~ y1 + y2 + y3"}
    design = {"seed": 1, "replications": 1, "populations": {"p": {"syntax": syntax, "rows": 50}}}
    study = resolve(design | {"models": {"marker": marker, "unit": marker | {"std_lv": True}}})
    population, *models = described(study, study)
    source = diagram(population.syntax, {}, assumed_variances(population.syntax)).source
    variances = dict(re.findall(r'"(\w+)\\n\((.*?)\)"', source))
    assert variances == {"f": "1", "y1": "0.4", "y2": "1", "y3": "1", "x": "1"}
    sources = [diagram(m.syntax, dict.fromkeys(m.parameters), m.scales).source for m in models]
    assert [(own.count('" 1 "'), own.count(r"f\n(1)")) for own in sources] == [(1, 0), (0, 1)]
    assert "lag(y)" not in "".join(assumed_variances("y ~ 0.3*lag(y)"))


def test_the_reports_design_file_keeps_the_order_of_levels():
    units = {"school": 9, "room": {"min": 2, "max": 4}, "pupil": 5, "row": {"values": [1, 2]}}
    population = {"units": units, "syntax": 'a\n"b"', "values": {"var(x|g)": 0.5}, "none": {}}
    design = {"seed": 1, "exclude": [{"a": [1]}], "populations": {"λ 1": population}}
    design["grid"] = {"shape": [{"name": "deep", "units": units}], "flag": [True, False]}
    assert json.dumps(tomllib.loads(design_text(design))) == json.dumps(design)


def test_the_first_screen_of_a_saturated_model_has_its_estimates_and_no_empty_rates(tmp_path):
    design = {"seed": 1, "replications": 5, "models": {"m": {"syntax": "y ~ b*x; half := b/2"}}}
    design["populations"] = {"p": {"syntax": "y ~ 0.5*x", "rows": 40}}
    text = run(design, tmp_path).summary("overview")
    assert "REJECTION" not in text and re.search(r"half +5 +0.25 ", text)


def test_a_trial_may_vary_its_icc_and_its_methods_give_the_formulas_and_sizes(tmp_path):
    population = {
        "engine": "mixed",
        "syntax": "y ~ 1 + (1 | clinic)",
        "units": {"clinic": "{clusters}", "row": 7},
        "values": {"var((Intercept)|clinic)": "{icc}", "var(Residual)": "{1 - icc}"},
    }
    design = {
        "seed": 1,
        "replications": 2,
        "grid": {"clusters": [6, 8], "icc": [0.1, 0.3]},
        "populations": {"clinics": population},
        "models": {"lmm": {"engine": "mixed", "syntax": "y ~ (1 | clinic)"}},
    }
    results = simstudy.run(design, tmp_path / "trial", workers=1)
    iccs = results.performance(where={"parameter": "icc(clinic)"})
    assert iccs["true"].tolist() == pytest.approx(iccs["icc"].tolist())
    results.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "clinics (syntax = y ~ 1 + (1 | clinic), units = {row = 7})" in page
    assert "lmm (mixed engine, syntax = y ~ (1 | clinic))" in page
