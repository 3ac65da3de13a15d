import io
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import SIMSTUDY, cli

ROOT = Path(__file__).parents[1]


def test_the_flagship_runs_with_a_bar_and_prints_tables_that_fit(tmp_path):
    reader, terminal = pty.openpty()
    command = [
        *SIMSTUDY,
        "run",
        ROOT / "designs" / "shared_vs_configural.toml",
        "--replications",
        "3",
    ]
    environment = os.environ | {"COLUMNS": "80", "TERM": "xterm"}
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
        check=True,
    )
    assert "Running" in os.read(reader, 100_000).decode()
    assert "CONVERGENCE" in done.stdout
    assert "chisq_diff_scaled" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert (
        len(pd.read_parquet(tmp_path / "results" / "shared_vs_configural" / "fits")) == 48 * 7 * 3
    )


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
    assert '"fb ~~ vb*fb"' in (tmp_path / "replication_3_free.R").read_text().replace('"  ', '"')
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
