"""Time the runner: two workers against one, its cost a replication, and a grid of 10,000 cells.

python benchmarks/runner.py [scaling] [overhead] [small_cells] [cells]
"""

import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
from common import HEADLINE, SIMSTUDY, machine, measure, stopwatch

import simstudy

MANY_CELLS = """
seed = 1
replications = 10
models.free.preset = "configural"
models.zero = {{ preset = "configural", between_residuals = "zero" }}
comparisons.residuals = ["zero", "free"]
populations.main.preset = "configural"

[grid]
{grid}
"""
TENS = [round(0.05 + 0.04 * i, 2) for i in range(10)]
GRIDS = {
    "100 populations at 100 sizes": {
        "icc": TENS,
        "between_residual": TENS,
        "clusters": list(range(30, 80, 5)),
        "cluster_size": list(range(3, 13)),
    },
    "10,000 populations": {
        "icc": [round(0.1 + 0.003 * i, 3) for i in range(100)],
        "loading": [round(0.5 + 0.003 * i, 3) for i in range(100)],
        "clusters": 50,
        "cluster_size": 5,
    },
}
# Their levels in each turn, which differ so that no turn finds the last one's true values.
SMALL_GRIDS = {
    "4 cells": (lambda _: {}, 2500),
    "1,000 cells that differ in size": (lambda _: {"clusters": list(range(75, 325))}, 10),
    "1,000 populations, by their residuals": (
        lambda turn: {"between_residual": [(5 * i + turn) / 50_000 for i in range(500)]},
        10,
    ),
    "1,000 populations, by their loadings": (
        lambda turn: {"loading": [(3750 + 5 * i + turn) / 6250 for i in range(250)]},
        10,
    ),
}


def scaling(scratch: Path) -> None:
    """Whole commands, start-up and summaries included."""
    seconds = {}
    for workers in (1, 2):
        command = "run", HEADLINE, "--out", scratch / "scaling", "--workers", workers
        seconds[workers], memory, _ = measure(*SIMSTUDY, *command, "--replications", 40_000)
        print(f"{workers} worker(s): {seconds[workers]:.1f} s, {memory:.0f} MB in one process")
        shutil.rmtree(scratch / "scaling")
    print(f"Two workers give {seconds[1] / seconds[2]:.2f} times one.")


def draw(rng: np.random.Generator) -> pd.DataFrame:
    return pd.DataFrame({"y": rng.standard_normal(10)})


def fit(data: pd.DataFrame) -> dict:
    return {"estimates": {"rows": (len(data), 1.0)}}


def overhead(scratch: Path, replications: int = 400_000) -> None:
    """A whole run with one worker, less a bare loop over the same two functions."""
    design = {
        "seed": 1,
        "replications": replications,
        "populations": {"p": {"engine": "function", "function": draw}},
        "models": {"m": {"engine": "function", "function": fit}},
    }
    rng = np.random.default_rng(1)
    with stopwatch() as bare:
        for _ in range(replications):
            fit(draw(rng))
    with stopwatch() as framed:
        simstudy.run(design, scratch / "overhead", workers=1, progress=False)
    own, added = (1e6 * s / replications for s in (bare[0], framed[0] - bare[0]))
    print(f"A trivial function model takes {own:.0f} us a replication; simstudy adds {added:.0f}.")


def small_cells(scratch: Path) -> None:
    """The headline work in 1,000 cells of 10 replications and in four of 2,500, as medians."""
    design = tomllib.loads(HEADLINE.read_text())
    simstudy.run(design, scratch / "warm", workers=1, replications=2, progress=False)
    times: dict[str, list[float]] = {name: [] for name in SMALL_GRIDS}
    for turn in range(5):
        for name, (levels, count) in SMALL_GRIDS.items():
            own = design | {"grid": design["grid"] | levels(turn)}
            with stopwatch() as seconds:
                simstudy.run(own, scratch / name, workers=1, replications=count, progress=False)
            times[name].append(1e6 * seconds[0] / 60_000)
            shutil.rmtree(scratch / name)
    for name, own in times.items():
        ratio = np.median(own) / np.median(times["4 cells"])
        print(f"{name}: {np.median(own):.0f} us a fit, {ratio:.2f} times large cells (target 2)")


def cells(scratch: Path) -> None:
    for name, grid in GRIDS.items():
        design, out = scratch / "many.toml", scratch / name
        design.write_text(MANY_CELLS.format(grid="\n".join(f"{k} = {v}" for k, v in grid.items())))
        commands = {
            "check": ("check", design),
            "run": ("run", design, "--out", out),
            "status": ("status", out),
            "run again": ("run", design, "--out", out),
        }
        times = (f"{k} {measure(*SIMSTUDY, *command)[0]:.1f} s" for k, command in commands.items())
        print(f"{name}: {', '.join(times)}; {sum(p.is_file() for p in out.rglob('*'))} files.")


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        measure(*SIMSTUDY, "check", HEADLINE)  # compiles
        for benchmark in (scaling, overhead, small_cells, cells):
            if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
                benchmark(Path(temporary))
