"""Signals, dead workers and full disks lose no saved work."""

import os
import random
import re
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
from conftest import SMALL, assert_same_tables, cli, run, small, wait_for

import simstudy
from simstudy.runner import dispatch

REPLICATIONS = 36_000  # enough that a run is still going when it is stopped
# The command line, but saving so often that a kill is likely to fall inside a write.
EAGER = """
from simstudy import cli
from simstudy.runner import dispatch, execution
execution.SAVE_SECONDS, dispatch.SECONDS_PER_TASK = 0, 0.01
cli.main()
"""


def start(design, out, *options, program=("-m", "simstudy")):
    command = [
        sys.executable,
        *program,
        "run",
        design,
        "--out",
        out,
        "--replications",
        REPLICATIONS,
        *options,
    ]
    return subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def parts(folder):
    return len(list(folder.glob("fits/part-*")))


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(SMALL, tmp_path_factory.mktemp("whole"), replications=REPLICATIONS)


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_r3_a_stopped_run_is_readable_and_resumes(number, code, design_file, whole, tmp_path):
    out = tmp_path / "out"
    process = start(design_file, out, "--workers", 2)
    watched = psutil.Process(process.pid)
    wait_for(lambda: sum(child.cpu_times().user for child in watched.children()) > 3.5)
    workers, stopped = watched.children(recursive=True), time.monotonic()
    # Terminals and schedulers signal the whole group; a kill of the parent must take the workers.
    (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
    said = process.communicate(timeout=10)[1]
    wait_for(lambda: not alive(workers), 5)
    assert (process.returncode, time.monotonic() - stopped < 10) == (code, True)
    assert "Traceback" not in said

    with pytest.warns(UserWarning, match="incomplete"):
        partial = simstudy.load(out)
    assert (
        partial.convergence()["replications"].sum()
        == len(partial.fits)
        == 2 * partial.progress.done
    )
    assert partial.progress.done > (
        0 if number == signal.SIGKILL else 1
    )  # more than the first block
    assert_same_tables(run(SMALL, out, replications=REPLICATIONS), whole)


def test_twenty_kills_at_random_moments(design_file, whole, tmp_path):
    out, rng = tmp_path / "out", random.Random(1)
    for _ in range(20):
        before = parts(out)
        with start(design_file, out, "--workers", 1, program=("-c", EAGER)) as process:
            wait_for(lambda before=before: parts(out) > before)
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
        assert not simstudy.status(out).complete
    results = run(SMALL, out, replications=REPLICATIONS)
    assert_same_tables(results, whole)
    assert not list(out.rglob("*.tmp"))


def test_a_dead_worker_is_replaced(design_file, whole, tmp_path):
    with start(design_file, tmp_path / "out", "--workers", 2) as process:
        watched = psutil.Process(process.pid)
        wait_for(lambda: any(child.cpu_times().user > 1 for child in watched.children()))
        max(watched.children(), key=lambda child: child.cpu_times().user).kill()
        process.communicate(timeout=100)
    assert process.returncode == 0
    assert_same_tables(simstudy.load(tmp_path / "out"), whole)


def test_replications_that_kill_or_hang_their_worker_are_isolated(unbroken, tmp_path):
    kills, hangs = (unbroken.data(r, clusters=30)["y1"][0] for r in (2, 3))

    def fragile(data):
        if data["y1"][0] == kills:
            os._exit(1)
        if data["y1"][0] == hangs:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])  # as if stuck in C
            time.sleep(600)
        return {"estimates": {"mean": data["y1"].mean()}}

    model = {"engine": "function", "function": fragile, "timeout": 0.5}
    results = run(
        small(models__fragile=model, grid__clusters=[30], replications=5), tmp_path, workers=2
    )
    errors = results.fits.query("status == 'error'")
    assert errors[["model", "replication", "message"]].to_numpy().tolist() == [
        ["fragile", r, dispatch.DIED] for r in (2, 3)
    ]
    assert results.tests.equals(unbroken.tests.query("clusters == 30 and replication <= 5"))


def test_a_full_disk_gives_a_message_and_leaves_the_store_readable(design_file, unbroken, tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    done = cli("run", design_file, "--out", tmp_path / "out", "--workers", 1, preexec_fn=small_disk)
    assert done.returncode == 2
    assert re.search("Error: cannot write to .*Free some space", done.stderr)
    assert "Traceback" not in done.stderr
    progress = simstudy.status(tmp_path / "out")
    assert (0 < progress.done < 40, progress.damaged) == (True, [])
    assert_same_tables(run(SMALL, tmp_path / "out"), unbroken)
