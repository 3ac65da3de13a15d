"""A real scheduler and two worker processes, on loopback."""

import os
import signal
import subprocess

import pytest
from conftest import SIMSTUDY, SMALL, assert_same_tables, run, small, wait_for

import simstudy

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        cluster.get_client() as client,
    ):
        yield client


def test_a_worker_is_killed_in_mid_run(client, design_file, tmp_path):
    out, victim = tmp_path / "out", min(client.run(os.getpid).values())
    command = [
        *SIMSTUDY,
        "run",
        design_file,
        "--out",
        out,
        "--replications",
        "8000",
        "--scheduler",
        client.scheduler.address,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_for(lambda: any(out.glob("fits/part-*")))
        os.kill(victim, signal.SIGKILL)
        assert not simstudy.status(out).complete
    assert process.returncode == 0
    assert_same_tables(simstudy.load(out), run(SMALL, tmp_path / "here", replications=8000))


def test_a_replication_that_always_kills_its_worker(client, unbroken, tmp_path):
    fatal = unbroken.data(2, clusters=30)["y1"][0]

    def fragile(data):
        return os._exit(1) if data["y1"][0] == fatal else {}

    models = {"fragile": {"engine": "function", "function": fragile}}
    design = small(models=models, comparisons=None, grid__clusters=[30], replications=3)
    assert run(design, tmp_path, workers=None, client=client).fits["status"].tolist() == [
        "ok",
        "error",
        "ok",
    ]


def test_workers_and_a_cluster_exclude_each_other(client, tmp_path):
    with pytest.raises(ValueError, match="only one of"):
        run(SMALL, tmp_path, workers=2, client=client)
