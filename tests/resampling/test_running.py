"""A bootstrap study in workers and shards, its memory, and Ctrl-C in the middle of one."""

import ctypes
import os
import signal
import tracemalloc

import numba
import numpy as np
import pytest
from conftest import assert_same_tables, run

from resampling.cases import MEDIATION
from simstudy.resampling import bootstrap
from simstudy.runner import work, workshop

TEAMS = {"preset": "configural", "items": 4, "clusters": 24, "cluster_size": {"values": [3, 5]}}
FACTORS = {"preset": "configural", "resamples": 40}
MIXED = {"engine": "mixed", "syntax": "y1 ~ y2 + (1 | cluster)", "resamples": 40}
PARAMETRIC = {"resampling": "parametric"}
EVERY_SCHEME = {
    "seed": 5,
    "replications": 9,
    "populations": {"p": TEAMS},
    "models": {
        "monte_carlo": FACTORS | {"intervals": "monte_carlo"},
        "cases": FACTORS | {"intervals": "bias_corrected", "bootstrap_test": True},
        "drawn": FACTORS | PARAMETRIC | {"between_residuals": "zero", "bootstrap_test": True},
        "mixed_cases": MIXED | {"intervals": "percentile"},
        "mixed_drawn": MIXED | PARAMETRIC | {"intervals": "percentile"},
    },
    "comparisons": {"residuals": ["drawn", "cases"]},
}


def mediation(replications, resamples):
    full = {"syntax": MEDIATION, "intervals": "percentile", "resamples": resamples}
    direct = {"syntax": "m ~ x; y ~ m", "bootstrap_test": True, "resamples": 20}
    return {
        "seed": 5,
        "replications": replications,
        "populations": {"p": {"syntax": "m ~ 0.4*x; y ~ 0.4*m", "rows": 60}},
        "models": {"full": full, "direct": direct},
        "comparisons": {"path": ["direct", "full"]},
    }


def test_workers_shards_and_batch_mates_change_no_digit(tmp_path, monkeypatch):
    monkeypatch.setattr(workshop, "BATCH_SECONDS", 1e6)  # the most data sets in a batch
    whole = run(EVERY_SCHEME, tmp_path / "whole")
    assert whole.tests.query("test == 'chisq_diff_boot'")["pvalue"].nunique() > 3
    assert whole.estimates.groupby("model", observed=True)["lower"].count().min() > 30
    assert_same_tables(run(EVERY_SCHEME, tmp_path / "workers", workers=2), whole)
    monkeypatch.setattr(workshop, "BATCH_SECONDS", 0)  # each alone
    for shard in ("3/3", "1/3", "2/3"):
        parts = run(EVERY_SCHEME, tmp_path / "shards", shard=shard)
    assert_same_tables(parts, whole)


def test_memory_does_not_grow_with_replications_times_resamples(tmp_path, monkeypatch):
    monkeypatch.setattr(workshop, "BATCH_SECONDS", 1e6)
    monkeypatch.setattr(work, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(bootstrap, "BYTES_AT_ONCE", 1_000_000)

    def peak(replications, resamples):
        design = mediation(replications, resamples)
        design |= {"models": {"full": design["models"]["full"]}, "comparisons": {}}
        tracemalloc.start()
        try:
            run(design, tmp_path / f"{replications}_{resamples}")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1, 40)  # loads the kernels
    one_estimate_of_each = 8 * 60 * 5000
    assert peak(60, 5000) - peak(2, 5000) < one_estimate_of_each / 2


@pytest.fixture(scope="module")
def signalled_kernel():
    """Return a function whose signal arrives in compiled code, which numba turns into an error."""
    send = ctypes.CDLL(None)["raise"]
    send.argtypes, send.restype = [ctypes.c_int], ctypes.c_int

    @numba.njit
    def kernel(number):
        send(number)
        return np.zeros(1), np.zeros(1)

    kernel(0)
    return kernel


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("number", "stop", "at"),
    [
        (signal.SIGINT, KeyboardInterrupt, 1),  # as the models are tried
        (signal.SIGINT, KeyboardInterrupt, 9),  # in a model's resamples
        (signal.SIGTERM, SystemExit, 9),
        (signal.SIGINT, KeyboardInterrupt, 11),  # in a comparison's
    ],
)
def test_a_signal_in_a_kernel_stops_at_once_and_spoils_no_fit(
    number, stop, at, signalled_kernel, tmp_path, monkeypatch
):
    design, apart, calls = mediation(5, 40), bootstrap._apart, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == at:
            signalled_kernel(int(number))
        return apart(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(workshop, "BATCH_SECONDS", 0)
        patch.setattr(bootstrap, "_apart", interrupted)
        with pytest.raises(stop):
            run(design, tmp_path / "stopped")
    assert len(calls) == at
    assert_same_tables(run(design, tmp_path / "stopped"), run(design, tmp_path / "whole"))
