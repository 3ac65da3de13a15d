"""Job scripts. The tests that submit them run only where SIMSTUDY_TEST_SLURM is set."""

import os
import re
import subprocess

import pytest
from conftest import SMALL_TOML, assert_same_tables, cli, needs, wait_for

import simstudy

pytestmark = needs("Slurm")
on_slurm = pytest.mark.skipif(
    "SIMSTUDY_TEST_SLURM" not in os.environ, reason="needs a Slurm to submit to"
)
AWKWARD = 'it\'s "my" $(touch oops) 100%j'
# Holds up the tenth replication of the first cell for as long as a file exists.
WAITING = """
import pathlib, time

def fit(data, first, flag):
    while data["y1"][0] == first and pathlib.Path(flag).exists():
        pathlib.Path(flag + ".reached").touch()
        time.sleep(0.1)
    return {}
"""


@pytest.fixture
def awkward(tmp_path):
    (tmp_path / AWKWARD).mkdir()
    design = tmp_path / AWKWARD / "small one.toml"
    design.write_text(SMALL_TOML)
    return design, tmp_path / AWKWARD / "out put"


def test_paths_stay_text_in_the_script(awkward, unbroken, tmp_path):
    design, out = awkward
    script = simstudy.submit(
        design, 2, out, time="1:00", memory="1G", options=['--comment=a "b"'], dry_run=True
    )
    assert not out.exists()
    for line in (
        "--array=0-1",
        "--time=1:00",
        "--mem=1G",
        "--open-mode=append",
        r'--comment="a \"b\""',
    ):
        assert f"#SBATCH {line}\n" in script
    for task in "01":
        subprocess.run(
            ["bash", "-c", script], env=os.environ | {"SLURM_ARRAY_TASK_ID": task}, check=True
        )
    assert_same_tables(simstudy.load(out), unbroken)
    assert not [*tmp_path.rglob("oops"), *tmp_path.cwd().glob("oops")]
    assert "Nothing was submitted" in simstudy.submit(design, 2, out)


@pytest.mark.parametrize("option", ["--comment=a\ntouch oops", "partition", "--array=1"])
def test_bad_options_are_refused(option, design_file, tmp_path):
    with pytest.raises(ValueError, match="sbatch option|itself"):
        simstudy.submit(design_file, 2, tmp_path / "out", options=[option])


def submit(*arguments):
    done = cli("submit", *arguments)
    assert done.returncode == 0, done.stderr
    return re.search(r"job (\d+)", done.stdout)[1]


def states(job):
    listing = subprocess.check_output(
        ["squeue", "-h", "-r", "-t", "all", "-j", job, "-o", "%K %T"], text=True
    )
    return dict(line.split() for line in listing.splitlines())


def finish(job):
    wait_for(lambda: not {"PENDING", "RUNNING", "COMPLETING"} & set(states(job).values()), 200)
    return states(job)


@on_slurm
def test_array(awkward, unbroken):
    design, out = awkward
    assert set(
        finish(submit(design, "--shards", 3, "--out", out, '--option=--comment=a "b" #c')).values()
    ) == {"COMPLETED"}
    assert_same_tables(simstudy.load(out), unbroken)
    assert len(list((out / "logs").iterdir())) == 3


@on_slurm
def test_requeue_and_time_limit(unbroken, tmp_path):
    flag, out, design = tmp_path / "hold", tmp_path / "out", tmp_path / "waiting.toml"
    first = float(unbroken.data(10, clusters=30)["y1"][0])
    (tmp_path / "waiting.py").write_text(WAITING)
    design.write_text(
        f"{SMALL_TOML}\n[models.waits]\nengine = 'function'\nfunction = 'waiting.py:fit'\nfirst = "
        f"{first!r}\nflag = '{flag}'"
    )
    reached = flag.with_suffix(".reached")
    flag.touch()
    job = submit(design, "--shards", 2, "--out", out, "--time", "1")
    wait_for(lambda: reached.exists() and "COMPLETED" in states(job).values())
    (held,) = (task for task, state in states(job).items() if state == "RUNNING")

    subprocess.run(["scontrol", "requeue", f"{job}_{held}"], check=True)
    assert finish(job)[held] == "TIMEOUT"
    assert (out / "logs" / f"{job}_{held}.log").read_text().count("Finished work is saved") == 2
    progress = simstudy.status(out)
    assert (progress.missing_shards, progress.done > 20) == ([int(held)], True)

    flag.unlink()
    assert finish(submit(design, "--shards", 2, "--out", out)) == {held: "COMPLETED"}
    results = simstudy.load(out)
    assert results.complete
    assert results.estimates.equals(unbroken.estimates)
    assert results.tests.equals(unbroken.tests)
