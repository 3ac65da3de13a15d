"""Signals, dead workers and full disks lose no saved work. Each strikes at a chosen point."""

import os
import random
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
from conftest import SMALL, WINDOWS, assert_same_tables, cli, needs, run, small, wait_for

import simstudy
from simstudy.runner import dispatch

KILLED = signal.SIGTERM if WINDOWS else -signal.SIGKILL  # the exit code after psutil's kill
# The command line, with one replication in each task. A fault's own code goes in between.
PROGRAM = """
import itertools, os, pathlib, psutil, signal, threading, time
from simstudy import cli
from simstudy.runner import dispatch, execution, pool
dispatch.SECONDS_PER_TASK, calls = 0, itertools.count(1)
{fault}
cli.main()
"""
# After six tasks the workers never finish another, and only the first block has been saved.
STALL = """
execution.SAVE_SECONDS, received = float("inf"), []
submit, receive, work = pool.Pool.submit, execution.Saver.receive, pool.perform
def submitting(self, blocks):
    pool.perform = work if next(calls) <= 6 else lambda blocks: time.sleep(3600)
    return submit(self, blocks)
def receiving(self, outcomes):
    receive(self, outcomes)
    received.extend(outcomes)
    if len(received) == 7:
        pathlib.Path({flag!r}).touch()
pool.Pool.submit, execution.Saver.receive = submitting, receiving
"""
# On Windows only a process of the same console can press Ctrl-C in it.
CTRL_C = """
def press():
    while not os.path.exists({flag!r}):
        time.sleep(0.02)
    os.kill(0, signal.CTRL_C_EVENT)
threading.Thread(target=press, daemon=True).start()
"""
# The process dies just before its n-th step in the writing of a file.
DIE = """
execution.SAVE_SECONDS = 0
def mortal(step):
    def call(*arguments):
        if next(calls) == {steps}:
            psutil.Process().kill()
        return step(*arguments)
    return call
os.fsync, pathlib.Path.replace = mortal(os.fsync), mortal(pathlib.Path.replace)
"""
# The fifth task kills its worker.
KILL_WORKER = """
submit, work = pool.Pool.submit, pool.perform
def fatal(blocks):
    pathlib.Path({flag!r}).touch()
    psutil.Process().kill()
def submitting(self, blocks):
    pool.perform = fatal if next(calls) == 5 else work
    return submit(self, blocks)
pool.Pool.submit = submitting
"""


def start(design, out, workers, fault):
    program = PROGRAM.format(fault=fault)
    return subprocess.Popen(
        [sys.executable, "-c", program, "run", design, "--out", out, "--workers", str(workers)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        creationflags=subprocess.CREATE_NO_WINDOW if WINDOWS else 0,  # a console of its own
    )


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("how", "code", "saved"),
    [
        ("SIGINT", 130, 7),
        pytest.param("SIGTERM", 143, 7, marks=needs("SIGTERM that a process could catch")),
        ("kill", KILLED, 1),
    ],
)
def test_a_stopped_run_is_readable_and_resumes(how, code, saved, design_file, unbroken, tmp_path):
    out, flag, key = tmp_path / "out", tmp_path / "stalled", tmp_path / "ctrl-c"
    fault = STALL.format(flag=str(flag)) + CTRL_C.format(flag=str(key)) * WINDOWS
    process = start(design_file, out, 2, fault)
    wait_for(flag.exists)
    workers = psutil.Process(process.pid).children(recursive=True)
    assert len(alive(workers)) >= 2
    # Terminals and schedulers signal the whole group; a kill of the parent must take the workers.
    if how == "kill":
        psutil.Process(process.pid).kill()
    elif WINDOWS:
        key.touch()
    else:
        os.killpg(process.pid, signal.Signals[how])
    said = process.communicate(timeout=300)[1]
    wait_for(lambda: not alive(workers))
    assert process.returncode == code
    assert "Traceback" not in said

    with pytest.warns(UserWarning, match="incomplete"):
        partial = simstudy.load(out)
    assert partial.progress.done == saved
    assert partial.convergence()["replications"].sum() == len(partial.fits) == 2 * saved
    assert_same_tables(run(SMALL, out), unbroken)


def test_a_kill_at_each_step_of_saving_loses_nothing(design_file, unbroken, tmp_path):
    out = tmp_path / "out"
    for steps in [*range(1, 5), *random.Random(1).sample(range(9, 17), 8)]:  # manifest, then parts
        with start(design_file, out, 1, DIE.format(steps=steps)) as process:
            process.communicate(timeout=300)
        assert process.returncode == KILLED
    assert simstudy.status(out).done >= 7
    assert_same_tables(run(SMALL, out), unbroken)
    assert not list(out.glob("*/*.tmp"))


def test_a_dead_worker_is_replaced(design_file, unbroken, tmp_path):
    out, flag = tmp_path / "out", tmp_path / "killed"
    with start(design_file, out, 2, KILL_WORKER.format(flag=str(flag))) as process:
        process.communicate(timeout=300)
    assert (process.returncode, flag.exists()) == (0, True)
    assert_same_tables(simstudy.load(out), unbroken)


def test_replications_that_kill_or_hang_their_worker_are_isolated(unbroken, tmp_path):
    kills, hangs = (unbroken.data(r, clusters=30)["y1"][0] for r in (2, 3))

    def fragile(data):
        if data["y1"][0] == kills:
            os._exit(1)
        if data["y1"][0] == hangs:
            if not WINDOWS:  # as if stuck in C
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            time.sleep(600)
        return {"estimates": {"mean": data["y1"].mean()}}

    model = {"engine": "function", "function": fragile, "timeout": 3}
    results = run(
        small(models__fragile=model, grid__clusters=[30], replications=5), tmp_path, workers=2
    )
    errors = results.fits.query("status == 'error'")
    assert errors[["model", "replication", "message"]].to_numpy().tolist() == [
        ["fragile", r, dispatch.DIED] for r in (2, 3)
    ]
    assert results.tests.equals(unbroken.tests.query("clusters == 30 and replication <= 5"))


@needs("limit on the size of a process's files")
def test_a_full_disk_gives_a_message_and_leaves_the_store_readable(design_file, unbroken, tmp_path):
    import resource

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    done = cli("run", design_file, "--out", tmp_path / "out", "--workers", 1, preexec_fn=small_disk)
    assert done.returncode == 2
    assert re.search("Error: cannot write to .*Free some space", done.stderr)
    assert "Traceback" not in done.stderr
    progress = simstudy.status(tmp_path / "out")
    assert (0 < progress.done < 40, progress.damaged) == (True, [])
    assert_same_tables(run(SMALL, tmp_path / "out"), unbroken)
