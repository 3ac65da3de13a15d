import io
import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress

import pandas as pd
import pytest
from conftest import ROOT, SIMSTUDY, cli, draw, needs

import simstudy
from simstudy.cli import main
from simstudy.design.resolve import resolve


def read_all(reader, shown):
    """Empty a terminal as it fills, however long the bar runs."""
    with suppress(OSError):  # once it is closed
        while chunk := os.read(reader, 4096):
            shown += chunk


@needs("pseudo-terminal")
def test_the_flagship_runs_with_a_bar_and_prints_tables_that_fit(tmp_path):
    reader, terminal = os.openpty()
    command = [
        *SIMSTUDY,
        "run",
        ROOT / "designs" / "shared_vs_configural.toml",
        "--replications",
        "3",
    ]
    environment = os.environ | {"COLUMNS": "80", "TERM": "xterm"}
    shown = bytearray()
    reading = threading.Thread(target=read_all, args=(reader, shown), daemon=True)
    reading.start()
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
        check=True,
    )
    os.close(terminal)
    reading.join()
    assert b"Running" in shown
    assert "CONVERGENCE" in done.stdout
    assert "chisq_diff_scaled" in done.stdout
    assert len(done.stdout.splitlines()) < 70
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert (
        len(pd.read_parquet(tmp_path / "results" / "shared_vs_configural" / "fits")) == 48 * 7 * 3
    )


def test_summaries_import_no_compiler(unbroken):
    code = (
        "import sys, simstudy; results = simstudy.load(sys.argv[1]); results.summary(); "
        "results.performance(); results.test_statistics(); "
        "print([name for name in ('numba', 'scipy.stats', 'simstudy.api') if name in sys.modules])"
    )
    shown = subprocess.check_output([sys.executable, "-c", code, unbroken.folder], text=True)
    assert shown.strip() == "['simstudy.api']"


def test_summary_as_csv_and_status(unbroken):
    table = pd.read_csv(
        io.StringIO(
            cli("summary", unbroken.folder, "--table", "rejection", "--format", "csv").stdout
        )
    )
    assert table["rate"].tolist() == pytest.approx(unbroken.rejection_rates()["rate"].tolist())
    assert cli("status", unbroken.folder).returncode == 0


@pytest.mark.parametrize(
    ("old", "new", "out", "cause"),
    [
        ("items", "itmes", "out", "Did you mean 'items'"),
        ("0.05", "0,05", "out", "line 11"),
        ("", "", "small.toml/out", "cannot write to"),
    ],
)
def test_bad_input_exits_2_with_one_message(old, new, out, cause, design_file, tmp_path):
    design_file.write_text(design_file.read_text().replace(old, new))
    done = cli("run", design_file, "--out", tmp_path / out)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert cause in done.stderr


def test_export(unbroken, tmp_path):
    arguments = "export", unbroken.folder, "--replication", 3, "--out", tmp_path
    assert "Also give: clusters" in cli(*arguments).stderr
    assert cli(*arguments, "clusters=60", "--model", "free").returncode == 0
    data = pd.read_csv(tmp_path / "replication_3.csv")
    assert data.equals(unbroken.data(3, clusters=60))
    assert '"fb ~~ NA*fb + vb*fb"' in (tmp_path / "replication_3_free.R").read_text().replace(
        '"  ', '"'
    )
    assert "holds something else" in cli(*arguments, "clusters=30").stderr


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R with lavaan")
def test_the_exported_script_gives_our_fit_in_lavaan(unbroken, tmp_path):
    if subprocess.run(["Rscript", "-e", "library(lavaan)"], capture_output=True).returncode:
        pytest.skip("needs lavaan")
    script = unbroken.export(tmp_path, 3, {"clusters": 60}, "zero")[1]
    code = f"source('{script.name}'); cat(format(as.numeric(logLik(fit)), digits = 12))"
    theirs = subprocess.check_output(["Rscript", "-e", code], cwd=tmp_path, text=True).split()[-1]
    ours = unbroken.fits.query("clusters == 60 and replication == 3 and model == 'zero'")["loglik"]
    assert float(theirs) == pytest.approx(ours.item(), abs=1e-4)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line in this process; return its exit code, output and errors."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["simstudy", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def survey(tmp_path):
    data = draw(preset="configural", items=4, clusters=40, cluster_size=5, between_residual=0.2)
    data = data.rename(columns={"cluster": "school"})
    data.loc[7, "y1"] = None
    data.to_csv(tmp_path / "survey.csv", index=False, na_rep="-99")
    options = "--cluster", "school", "--missing-codes", "y1,y2=-99", "--set", "missing=listwise"
    return data, (tmp_path / "survey.csv", *options)


def test_fit_takes_a_preset_syntax_or_a_file(command, survey, tmp_path):
    data, arguments = survey
    expected = simstudy.fit("shared", data, cluster="school", missing="listwise", estimator="MLR")
    (tmp_path / "model.lav").write_text(expected.syntax, encoding="utf-8-sig")
    for model in ("shared", expected.syntax, tmp_path / "model.lav"):
        code, out, err = command("fit", model, *arguments, "--estimator", "MLR", "--format", "csv")
        assert (code, err.startswith(f"Status: {expected.status}")) == (0, True)
        shown = ["parameter", "est", "se", "pvalue"]
        table = pd.read_csv(io.StringIO(out))[shown]
        pd.testing.assert_frame_equal(table, expected.parameters[shown], rtol=1e-13)
    out = command("fit", "shared", *arguments, "--estimator", "MLR")[1]
    assert out == expected.summary() + "\n"
    out = command("fit", "shared", *arguments, "--format", "csv", "--table", "statistics")[1]
    assert "rows_used,199\n" in out


def test_a_fit_that_does_not_converge_exits_1(command, survey):
    code, out, _ = command("fit", "configural", *survey[1], "--set", "max_iterations=1")
    assert (code, out.startswith("Status: not_converged")) == (1, True)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("absent.lav", (), "absent.lav: cannot read it"),
        ("shared", ("--set", "estimater=ML"), "Did you mean 'estimator'"),
        ("shared", ("--set", "cluster=y1"), "given twice"),
        ("shared", ("--set", "free_loadings=[y1]"), "not valid TOML"),
        ("shared", ("--set", "syntax=y1 ~ y2"), "syntax"),
        ("shared", ("--missing-codes", "9"), "some codes only"),
    ],
)
def test_fit_refuses_bad_input(model, options, cause, command, survey):
    code, out, err = command("fit", model, *survey[1], *options)
    assert (code, out, cause in err) == (2, "", True)


@pytest.mark.parametrize("path", sorted((ROOT / "designs").glob("*.toml")), ids=lambda p: p.stem)
def test_each_example_is_listed_printed_and_saved_with_its_files(path, command, tmp_path):
    text = path.read_text(encoding="utf-8")
    listed = dict(line.split(maxsplit=1) for line in command("example")[1].splitlines())
    assert listed[path.stem].startswith(text.splitlines()[0].removeprefix("# "))
    assert command("example", path.stem)[:2] == (0, text)
    assert command("example", path.stem, "--out", tmp_path)[0] == 0
    assert resolve(tmp_path / path.name).cells


def test_an_example_replaces_nothing(command, tmp_path):
    (tmp_path / "ignoring_clusters.py").write_text("mine")
    assert "holds something else" in command("example", "ignoring_clusters", "--out", tmp_path)[2]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert "Did you mean 'ignoring_clusters'" in command("example", "ignoring")[2]


def test_imports_point_down():
    linter = (
        "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    )
    assert subprocess.run([sys.executable, "-c", linter], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    ("module", "heavy"),
    [("cli", "numpy"), ("runner.work", "pandas"), ("engines.sem", "scipy.stats")],
)
def test_start_up_stays_light(module, heavy):
    code = f"import sys, simstudy.{module}; sys.exit('{heavy}' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
