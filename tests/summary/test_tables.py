"""Tables in each format, and the summary command."""

import io
import re
import shutil

import docx
import numpy as np
import openpyxl
import pandas as pd
import pytest
from conftest import run, small
from fabricated import fits, folder_of
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import simstudy
from simstudy.api.summarising import METHODS
from simstudy.cli import app
from simstudy.core import BatchFit, Truth
from simstudy.summary.printing.formats import FORMATS
from simstudy.summary.printing.style import rounded

ODD = r"=a|b_c *d* <i> $e$ & 5% ~ \f {g} [h]"
RATES = pd.DataFrame(
    {
        "size": [10, 10, 20, 20],
        "model": ["a", "b"] * 2,
        "replications": 1000,
        "n": [1000, 1000, 1000, 500],
        "rate": [0.0512, 0.3456, 0.0488, 0.7],
        "mcse": [0.007, 0.015, 0.0068, 0.0205],
        "null_true": [True, False] * 2,
    }
)


@pytest.mark.parametrize(
    ("value", "mcse", "texts"),
    [
        (0.123456, 0.0047, ("0.123", "0.005")),
        (0.123456, 0.0012, ("0.1235", "0.0012")),
        (12345.6, 432.0, ("12300", "400")),
        (-0.0001, 0.04, ("0.00", "0.04")),
        (1.0, 0.0, ("1.000", "0.000")),
        (0.00001234, np.nan, ("1.234e-05", "")),
        (1.2345e-11, 4e-13, ("1.23e-11", "4.0e-13")),
        (np.nan, np.nan, ("", "")),
    ],
)
def test_values_are_rounded_to_their_error(value, mcse, texts):
    assert rounded([value], [mcse]) == [texts]


def test_wide_tables_keep_errors_counts_and_flags():
    lines = simstudy.table(RATES, wide="model").splitlines()
    assert "n = 1,000 unless shown" in lines[0]
    assert [" ".join(line.split()) for line in lines[-2:]] == [
        "10 0.051 (0.007) T 0.346 (0.015) P",
        "20 0.049 (0.007) T 0.700 (0.021) P! n=500",
    ]
    wide = pd.read_csv(io.StringIO(simstudy.table(RATES, "csv", wide="size")))
    assert wide["size=10: rate"].tolist() == [0.0512, 0.3456]
    assert wide["size=20: n"].tolist() == [1000, 500]
    short = pd.read_csv(io.StringIO(simstudy.table(RATES, "csv", rounded=True)))
    assert short.rate.tolist() == [0.051, 0.346, 0.049, 0.7]


def test_text_stays_text():
    table = RATES[:1].assign(model=ODD)
    page = MarkdownIt().enable(["table", "strikethrough"]).render(simstudy.table(table, "markdown"))
    assert ODD.replace("&", "&amp;").replace("<i>", "&lt;i&gt;") + "</td>" in page
    assert (
        r"=a\textbar{}b\_c {*}d{*} \textless{}i\textgreater{} \$e\$ \& 5\% $\sim$ "
        r"\textbackslash{}f \{g\} {[}h{]}"
    ) in simstudy.table(table, "latex")
    assert pd.read_csv(io.StringIO(simstudy.table(table, "csv"))).model[0] == f"'{ODD}"
    assert simstudy.table(table, "csv", wide="model").startswith(f"size,'{ODD}")
    assert "\x1b" not in simstudy.table(table.assign(model="\x1b[2J"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rng = np.random.default_rng(1)

    def make(model, part, size, n_groups):
        if (model, size) == ("b", 10):
            return BatchFit.failed(30, "no luck"), Truth()
        x = rng.normal(size=30)
        batch = fits({"x": x}, statistic=x**2, indices={"cfi": x}, aic=x, bic=x)
        return batch, Truth({"x": 0}, True)

    grid = {"size": [10, 20], "n_groups": ["few", "many"]}
    return folder_of(tmp_path_factory.mktemp("tables"), make, 30, grid, "ab").folder


def summary(folder, options):
    return CliRunner().invoke(
        app, ["summary", str(folder), *options.split()], catch_exceptions=False
    )


@pytest.mark.parametrize("table", METHODS)
def test_every_table_prints_in_every_format(folder, table):
    needs = {"differences": "--reference a", "eta_squared": "--measure bias"}.get(table, "")
    for format, layout in zip(
        FORMATS, ["", "--wide model", "--by size", "--wide model"], strict=True
    ):
        if table == "eta_squared":
            layout = layout.replace("--by size", "")
        text = summary(folder, f"--table {table} --format {format} {needs} {layout}").stdout
        assert ("no luck" if table == "messages" else "size") in text
        assert "nan" not in text.lower() and "<NA>" not in text


def test_the_command_pools_and_filters_like_the_function(folder):
    options = "--table performance --format csv --by size --where model=a --where size=20 --common"
    printed = pd.read_csv(io.StringIO(summary(folder, options).stdout))
    rows = simstudy.load(folder).estimates.query("model == 'a' and size == 20")
    assert printed.bias.tolist() == pytest.approx([rows.est.mean()]) and printed.n[0] == 60
    assert "n_groups" not in summary(folder, "--by size").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format latex", "Choose it with --table"),
        ("--table perfomance", "Did you mean 'performance'"),
        ("--table convergence --include ok", "does not take include"),
        ("--table indices --alpha 0.1", "does not take alpha"),
        ("--table differences", "needs a reference"),
        ("--table performance --wide sise", "Did you mean 'size'"),
        ("--table performance --measure bais", "Did you mean 'bias'"),
        ("--table performance --where parameter=y", "no parameter 'y'. Choose from: x"),
        ("--table performance --where test=chisq", "no column 'test'"),
        ("--where size=15", "Choose from: 10, 20"),
        ("--table convergence --format word", "Name it with --out"),
        ("--table convergence --format csv --percent", "does not take percent"),
        ("--table convergence --errors bars", '"brackets", "note" or "none"'),
        ("--percent", "Choose it with --table"),
        ("--where size", "NAME=VALUE"),
    ],
)
def test_options_that_do_not_apply_are_refused(folder, options, message):
    with pytest.raises(simstudy.InputError, match=message):
        summary(folder, options)


CROSSED = pd.concat([RATES.assign(icc=icc, test="chisq") for icc in (0.1, 0.3)])
CROSSED = CROSSED[["icc", *RATES.columns[:2], "test", *RATES.columns[2:]]].assign(
    outside_bradley=pd.array([False, None, True, None] * 2, "boolean")
)
FOR_PAPER = {"wide": ["icc", "size"], "percent": True, "decimals": 1, "errors": "note"}
FOR_PAPER["labels"] = {"size": "Size", "icc=0.1": "Low", "a": "=λ & co"}


def test_a_latex_table_has_spans_bold_footnotes_and_its_constants_in_the_note():
    lines = [
        " ".join(line.split())
        for line in simstudy.table(CROSSED, "latex", **FOR_PAPER).splitlines()
    ]
    a, b = r"\rlap{\textsuperscript{a}}", r"\rlap{\textsuperscript{b}}"
    assert lines[3:9] == [
        r"& \multicolumn{2}{c}{Low} & \multicolumn{2}{c}{icc = 0.3} \\",
        r"\cmidrule(lr){2-3} \cmidrule(lr){4-5}",
        "Model" + " & Size = 10 & Size = 20" * 2 + r" \\",
        r"\midrule",
        r"=$\lambda$ \& co" + rf" & 5.1{a} & \textbf{{4.9}}{a}" * 2 + r" \\",
        "b" + f" & 34.6 & 70.0{b}" * 2 + r" \\",
    ]
    for said in ("Test = chisq", "1,000 replications", "at most 2.1", "a}Type I", "on 500 repl"):
        assert said in lines[-1]


def test_word_and_excel_files_hold_the_same_table(tmp_path):
    for name in ("rates.docx", "rates.xlsx"):
        simstudy.table(CROSSED, to=tmp_path / name, **FOR_PAPER)
    document = docx.Document(tmp_path / "rates.docx")
    rows = document.tables[0].rows
    assert [cell.text for cell in rows[0].cells] == ["", "Low", "Low", "icc = 0.3", "icc = 0.3"]
    assert [cell.text for cell in rows[3].cells] == ["b", *["34.6", "70.0b"] * 2]
    assert [cell.paragraphs[0].runs[0].bold for cell in rows[2].cells[1:3]] == [False, True]
    assert "Test = chisq" in document.paragraphs[-1].text
    sheet = openpyxl.load_workbook(tmp_path / "rates.xlsx").active
    assert sorted(map(str, sheet.merged_cells.ranges)) == ["B1:C1", "D1:E1"]
    assert (sheet["A3"].value, sheet["A3"].data_type) == ("=λ & co", "s")
    assert (sheet["B4"].value, sheet["B4"].number_format, sheet["C4"].value) == (
        34.6,
        "0.0",
        "70.0b",
    )


def test_each_wide_factor_is_kept_in_text_and_csv(folder):
    assert "icc=0.3, size=20: rate" in simstudy.table(CROSSED, "csv", ["icc", "size"])
    text = summary(folder, "--table convergence --wide size --wide model --format markdown").stdout
    assert "size = 20, b, Converged" in text


def test_labels_are_added_to_a_finished_study_without_a_new_fit(unbroken, tmp_path):
    shutil.copytree(unbroken.folder, tmp_path, dirs_exist_ok=True)
    parts = set(tmp_path.rglob("part-*"))
    labels = {"clusters": "Schools", "clusters=30": "Few", "zero": "No residuals", "icc": "ICC"}
    run(small(labels=labels), tmp_path)
    assert set(tmp_path.rglob("part-*")) == parts
    icc = simstudy.load(tmp_path).performance(where={"parameter": "icc"})
    text = simstudy.table(icc, "markdown", "clusters", "bias")
    for said in ("| Few ", "Schools = 60", "| No residuals", "Parameter = ICC"):
        assert said in text
    with pytest.raises(ValueError, match="labels: clusters has no level '31'"):
        run(small(labels={"clusters=31": "Few"}), tmp_path)


def test_a_spanning_title_without_text_keeps_its_columns_in_latex():
    rates = RATES.assign(chosen=0.5, chosen_mcse=0.01)
    text = simstudy.table(rates, "latex", wide="model", labels={"a": ""})
    assert r" & \multicolumn{2}{c}{} & \multicolumn{2}{c}{b} \\" in text


def test_a_label_that_names_nothing_is_reported(unbroken, tmp_path):
    shutil.copytree(unbroken.folder, tmp_path, dirs_exist_ok=True)
    wrong = {"clustres": "clusters", "fw=~y11": "fw=~y1", "model=zreo": None, "Schools": None}
    right = ["fw=~y2", "chisq", "rmsea", "model=free", "residuals", "cluster_n=6", "main", "items"]
    summaries = [
        getattr(unbroken, name)()
        for name in METHODS.values()
        if name not in ("differences", "eta_squared")
    ]
    summaries += [unbroken.differences("free"), unbroken.eta_squared("rate")]
    columns = {name for summary in summaries for name in summary}
    right += [name for name in columns if not re.search("mcse$|_n$|^n_", name)]
    with pytest.warns(UserWarning, match="labels") as said:
        run(small(labels=dict.fromkeys([*wrong, *right], "Text")), tmp_path)
    for warning, (key, meant) in zip(said, wrong.items(), strict=True):
        assert f"is called '{key}'" in str(warning.message)
        assert not meant or f"Did you mean '{meant}'" in str(warning.message)
    checked = simstudy.check(small(labels=dict.fromkeys([*wrong, *right], "Text")))
    assert re.findall("Warning: labels: .* is called '(.*?)'", checked) == list(wrong)


def test_check_knows_the_names_of_cells_that_it_does_not_try(monkeypatch):
    monkeypatch.setattr("simstudy.api.checking.TIMED", 1)
    design = {
        "seed": 1,
        "replications": 2,
        "grid": {"x": ["a", "b"]},
        "populations": {"p": {"syntax": "y ~ 0.3*{x}", "rows": 50}},
        "models": {"m": {"syntax": "y ~ {x}"}},
        "labels": {"y~a": "A", "y~b": "B", "y~c": "C"},
    }
    assert re.findall("is called '(.*?)'", simstudy.check(design)) == ["y~c"]


def test_the_first_screen_does_not_repeat_a_constant_cluster_size(unbroken):
    assert "cluster_" not in unbroken.summary("overview")


@pytest.mark.parametrize(("rows", "pages"), [(32, 1), (33, 2), (100, 4)])
def test_a_tall_latex_table_is_cut_into_pages_that_each_have_the_head(rows, pages):
    rates = pd.DataFrame({"size": np.repeat(range(rows), 2), "model": ["a", "b"] * rows})
    rates = rates.assign(n=1000, rate=0.5, mcse=0.01, chosen=0.5, chosen_mcse=0.01)
    text = simstudy.table(rates, "latex", wide="model", labels={"a": "λ₁"})
    panels = text.split(r"\begin{tabular}")[1:]
    assert len(panels) == text.count(r"{$\lambda$\textsubscript{1}}") == pages
    assert max(own.count(r"\\") for own in panels) <= 34
    assert re.findall(r"(?m)^(\d+) +&", text) == [str(size) for size in range(rows)]
    assert text.count("Note.") == text.count(r"\linespread{1}") == 1
    assert ("captionof" in text) == (pages > 1)


def test_a_wide_latex_table_is_set_in_panels_that_keep_a_span_together():
    cells = [(size, model) for size in range(10, 70, 10) for model in "abc"]
    rates = pd.DataFrame(cells, columns=["size", "model"]).merge(
        pd.Series(["first", "second"], name="test"), how="cross"
    )
    rates = rates.assign(n=1000, rate=rates.index / 100, mcse=0.01)
    options = {"wide": ["size", "model"], "decimals": 2}
    panels = simstudy.table(rates, "latex", **options).split(r"\begin{tabular}")[1:]
    assert [re.findall(r"{3}{c}{size = (\d+)}".replace("{", r"\{"), own) for own in panels] == [
        ["10", "20"],
        ["30", "40"],
        ["50", "60"],
    ]
    rows = [re.search("second.*", own)[0] for own in panels]
    assert re.findall(r"(\S+) \(", "".join(rows)) == [f"{x:.2f}" for x in rates.rate[1::2]]
    whole = simstudy.table(rates, "latex", width=1000, **options)
    assert whole.count(r"\begin{tabular}") == whole.count(r"\resizebox") == 1
    assert "graphicx" in whole.splitlines()[0]


@pytest.mark.parametrize("format", ["text", "markdown", "latex"])
def test_a_label_from_a_word_processor_reads_as_a_typed_one(format):
    pasted = {"size": "E\u0301cole\u00a0size", "a": "95\u202f%", "size=10": "n\u2009=\u200910"}
    typed = {"size": "École size", "a": "95 %", "size=10": "n = 10"}
    tables = [simstudy.table(RATES, format, labels=labels) for labels in (pasted, typed)]
    assert tables[0] == tables[1]
    assert "École size" in tables[0]
