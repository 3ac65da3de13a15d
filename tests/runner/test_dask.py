"""A real scheduler and two worker processes, on loopback."""

import os

import pytest
from conftest import SMALL, SMALL_TOML, cli, run, small

import simstudy

distributed = pytest.importorskip("distributed")
KILLS_ONCE = """
import pathlib, psutil

def fit(data, first, flag):
    if data["y1"][0] == first and not pathlib.Path(flag).exists():
        pathlib.Path(flag).touch()
        psutil.Process().kill()
    return {}
"""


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


def test_a_worker_is_killed_in_mid_run(client, design_file, unbroken, tmp_path):
    out, flag = tmp_path / "out", tmp_path / "killed"
    first = float(unbroken.data(10, clusters=30)["y1"][0])
    (tmp_path / "killing.py").write_text(KILLS_ONCE)
    design_file.write_text(
        f"{SMALL_TOML}\n[models.kills]\nengine = 'function'\nfunction = 'killing.py:fit'\n"
        f"first = {first!r}\nflag = '{flag}'"
    )
    done = cli("run", design_file, "--out", out, "--scheduler", client.scheduler.address)
    assert (done.returncode, flag.exists()) == (0, True)
    results = simstudy.load(out)
    assert results.fits.query("model == 'kills'")["status"].tolist() == ["ok"] * 40
    assert results.estimates.equals(unbroken.estimates)
    assert results.tests.equals(unbroken.tests)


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
