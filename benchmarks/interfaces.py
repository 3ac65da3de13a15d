"""Time whole commands for each engine, at a usual size and at ten times as many units.

python benchmarks/interfaces.py [--only sem ...]
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
from common import SIMSTUDY, machine, measure

# This process stays small, since a child's peak memory is never below its parent's.
WARM_FIT = """
import pathlib, sys, timeit, simstudy
folder, engine = pathlib.Path(sys.argv[1]), sys.argv[2]
data = simstudy.run(folder / "design.toml", folder / "warm", 1, 1, overwrite=True).data(1)
data.to_csv(folder / "data.csv", index=False)
fit = lambda: simstudy.fit(folder / "model.txt", data, engine)
print(len(data), min(timeit.repeat(fit, number=1, repeat=3)))
"""
VAR = "f =~ {0}y1 + {0}y2 + {0}y3 + {0}y4 + {0}y5 + {0}y6\nf ~ {1}lag(f)"
SERIES = """
level: 1
  y ~ rv("ar")*lag(y)
  y ~~ rv("logv")*y
level: 2
"""


class Study(NamedTuple):
    population: Callable[[int], dict[str, Any]]  # at a multiple of the usual size
    syntax: str
    replications: int


STUDIES = {
    "sem": Study(
        lambda k: {
            "preset": "configural",
            "clusters": 150 * k,
            "cluster_size": {"min": 5, "max": 25},
            "between_residual": 0.1,
        },
        "level: 1\nfw =~ y1 + y2 + y3 + y4 + y5\nlevel: 2\nfb =~ y1 + y2 + y3 + y4 + y5",
        1000,
    ),
    "mixed": Study(
        lambda k: {
            "syntax": "y ~ x + (1 + x | team)",
            "units": {"team": 60 * k, "row": 12},
            "predictors": {"x": "row"},
            "values": {
                "(Intercept)": 1,
                "x": 0.3,
                "var((Intercept)|team)": 0.3,
                "var(x|team)": 0.1,
                "cov((Intercept),x|team)": 0,
                "var(Residual)": 1,
            },
        },
        "y ~ x + (1 + x | team)",
        1000,
    ),
    "statespace": Study(
        lambda k: {"syntax": VAR.format("0.8*", "0.4*"), "subjects": 2 * k, "occasions": 120},
        VAR.format("", ""),
        300,
    ),
    "dsem": Study(
        lambda k: {
            "syntax": SERIES + "ar ~ 0.3*1; ar ~~ 0.02*ar; logv ~~ 0.3*logv",
            "subjects": 50 * k,
            "occasions": 50,
        },
        SERIES + "y ~~ ar + logv",
        5,
    ),
}


def time_engine(engine: str, scale: int, folder: Path) -> None:
    study, design, out = STUDIES[engine], folder / "design.toml", folder / f"{engine}{scale}"
    table = {
        "seed": 1,
        "replications": study.replications,
        "populations": {"p": {"engine": engine, **study.population(scale)}},
        "models": {"m": {"engine": engine, "syntax": study.syntax}},
    }
    design.write_text(tomli_w.dumps(table))
    (folder / "model.txt").write_text(study.syntax)
    rows, warm = measure(sys.executable, "-c", WARM_FIT, folder, engine)[2].split()[-2:]
    commands = {
        "run": (design, "--out", out, "--workers", 1),
        "fit": (folder / "model.txt", folder / "data.csv", "--engine", engine),
        "summary": (out, "--table", "performance"),
        "report": (out,),
    }
    found = {name: measure(*SIMSTUDY, name, *rest)[:2] for name, rest in commands.items()}
    times = "; ".join(
        f"{name} {seconds:.1f} s, {memory:.0f} MB" for name, (seconds, memory) in found.items()
    )
    print(f"{engine}, {int(rows):,} rows: one warm fit {1e3 * float(warm):.1f} ms")
    print(f"    {study.replications} replications: {times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=STUDIES)
    print(machine())
    print(f"--help: {min(measure(*SIMSTUDY, '--help')[0] for _ in range(3)):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        for engine in parser.parse_args().only:
            for scale in (1, 10):
                time_engine(engine, scale, Path(folder))


if __name__ == "__main__":
    main()
