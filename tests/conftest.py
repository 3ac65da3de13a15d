"""Small designs, and helpers that several test files use."""

import copy
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import simstudy
from simstudy.design import seeds
from simstudy.design.build import population_of
from simstudy.design.resolve import resolve

ROOT = Path(__file__).parents[1]
TABLES = ("fits", "tests", "estimates", "indices")
SIMSTUDY = (sys.executable, "-m", "simstudy")
WINDOWS = sys.platform == "win32"

SMALL = {
    "seed": 11,
    "replications": 20,
    "grid": {"clusters": [30, 60], "cluster_size": 6},
    "populations": {"main": {"preset": "configural", "items": 4, "between_residual": 0.05}},
    "models": {
        "free": {"preset": "configural", "estimator": "MLR"},
        "zero": {"preset": "configural", "between_residuals": "zero", "estimator": "MLR"},
    },
    "comparisons": {"residuals": ["zero", "free"]},
}
SMALL_TOML = """\
seed = 11
replications = 20

[grid]
clusters = [30, 60]
cluster_size = 6

[populations.main]
preset = "configural"
items = 4
between_residual = 0.05

[models.free]
preset = "configural"
estimator = "MLR"

[models.zero]
preset = "configural"
between_residuals = "zero"
estimator = "MLR"

[comparisons]
residuals = ["zero", "free"]
"""


@pytest.hookimpl(tryfirst=True)
def _is_apart(item):
    return bool({"mixed", "statespace", "dsem"} & set(item.path.relative_to(ROOT).parent.parts))


def pytest_collection_modifyitems(items):
    """Give one process the engines other than sem, so that each engine is compiled only once.

    The tests that use every engine come last, when the kernels are in the cache.
    """
    items.sort(key=lambda item: (item.path.parent == ROOT / "tests", not _is_apart(item)))
    for item in items:
        apart = _is_apart(item)
        item.add_marker(pytest.mark.xdist_group("engines" if apart else item.module.__name__))
        if not apart:  # so that no subprocess meets a cold cache
            item.fixturenames.insert(0, "unbroken")


def needs(what):
    """Skip a test on Windows, which lacks this."""
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {what}")


def small(**changes):
    """Return the small design; a change is named by its path, as models__free__icc=0.2."""
    design = copy.deepcopy(SMALL)
    for path, value in changes.items():
        *tables, key = path.split("__")
        table = design
        for name in tables:
            table = table[name]
        if value is None:
            del table[key]
        else:
            table[key] = value
    return design


def run(design, out, **options):
    return simstudy.run(design, out, **{"workers": 1, "progress": False} | options)


def population(**settings):
    """Return a population, and a function that gives the streams of its first replications."""
    design = {"seed": 3, "replications": 1, "populations": {"p": settings}}
    cell = resolve(design | {"models": {"m": {"preset": "shared"}}}).cells[0]
    return population_of(cell), lambda count: seeds.streams(3, cell, range(1, count + 1))


def draw(**settings):
    source, streams = population(**settings)
    return next(source.draw(streams(1)).frames())


def assert_same_tables(first, second):
    for table in TABLES:
        pd.testing.assert_frame_equal(
            getattr(first, table), getattr(second, table), check_exact=True
        )


def cli(*arguments, **options):
    command = [*SIMSTUDY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=200, **options)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The small design, run in one process. It also compiles the kernels for every subprocess."""
    return run(SMALL, tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def design_file(tmp_path):
    path = tmp_path / "small.toml"
    path.write_text(SMALL_TOML)
    return path
