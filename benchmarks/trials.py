"""Time mixed's trials beside nlme and lmerTest, in CPU seconds a replication, on one thread.

python benchmarks/trials.py --rscript PATH [--peers FOLDER] [--mcpower PYTHON]

The folder has the scripts that time the peers: glmm.R, and mcpower_mixed.py.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import ONE_THREAD, machine

import simstudy
from simstudy import run

REPLICATIONS = 10_000
REPEATS = 3  # of which the quickest counts, for MCPower too
EMERGENCE = {
    "syntax": "y ~ time + (time | team) + (1 | team:member)",
    "dispersion": "~ time",
    "units": {"team": 50, "member": 5, "row": 3},
    "predictors": {"time": {"level": "row", "values": [0, 1, 2]}},
    "values": {"(Intercept)": 3.5, "time": 0.1, "var((Intercept)|team)": 0.45**2}
    | {"var(time|team)": 0.25**2, "var((Intercept)|team:member)": 0.35**2}
    | {"log_var(Residual):(Intercept)": -0.7, "log_var(Residual):time": -0.35},
}
CLUSTERS = {
    "syntax": "y ~ x + arm + (1 | cluster)",
    "units": {"cluster": 20, "row": 10},
    "predictors": {"x": "row", "arm": {"level": "cluster", "values": [1, 0]}},
    "values": {"(Intercept)": -0.5, "x": 0.4, "arm": 0.5, "var((Intercept)|cluster)": 0.49},
}
# By the peer's name for it: the population, the model's settings, the peer, and the target.
IN_R = {
    "emergence": (EMERGENCE, {"dispersion": "~ time"}, "nlme", 150),
    "kenward_roger": (CLUSTERS, {"df_method": "kenward_roger"}, "lmerTest", 600),
}
INTERCEPT = {
    "syntax": "y ~ x + z + (1 | g)",
    "units": {"g": 50, "row": 20},
    "predictors": {"x": "row", "z": "row"},
    "values": {"x": 0.2, "z": 0.1, "var((Intercept)|g)": 0.25},
}
IN_MCPOWER = {
    "intercept": INTERCEPT,
    "slopes": INTERCEPT
    | {"syntax": "y ~ x + z + (x | g)", "values": INTERCEPT["values"] | {"var(x|g)": 0.1}},
    "crossed": INTERCEPT
    | {"syntax": "y ~ x + z + (1 | g) + (1 | h)", "units": {"g": 40, "h": 30, "row": 1200}}
    | {"crossed": True, "values": INTERCEPT["values"] | {"var((Intercept)|h)": 0.11}},
}


def timed(population: dict[str, Any], model: dict[str, Any], replications: int) -> float:
    """Return the seconds to draw, fit, test and store one data set."""
    design = {
        "seed": 1,
        "populations": {"p": {"engine": "mixed", **population}},
        "models": {"m": {"engine": "mixed", "syntax": population["syntax"], **model}},
    }
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        results = run(design, folder, 1, replications, progress=False)
        seconds = time.process_time() - started
        assert results.convergence()["converged"].item() == 1
    return seconds / replications


def ours(population: dict[str, Any], model: dict[str, Any], replications: int) -> float:
    timed(population, model, 50)  # which loads the kernels
    return min(timed(population, model, replications) for _ in range(REPEATS))


def theirs(*command: object) -> float:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


def show(name: str, own: float, peer: str, seconds: float, target: int) -> None:
    print(
        f"{name}: {own * 1e6:.3g} µs a fit, {peer} {seconds * 1e3:.3g} ms: "
        f"{seconds / own:.3g} times (target {target})",
        flush=True,
    )


def against_mcpower(python: str, script: Path) -> None:
    """Each side also starts afresh, in turns, and is timed from after its package's import."""
    compileall.compile_dir(Path(simstudy.__file__).parent, quiet=1)  # as installing it does
    for name, population in IN_MCPOWER.items():
        warm = ours(population, {}, REPLICATIONS)
        commands = (python, script, name, REPLICATIONS), (sys.executable, __file__, "--first", name)
        turns = [[theirs(*command) for command in commands] for _ in range(REPEATS)]
        peer, first = map(min, zip(*turns, strict=True))
        show(name, warm, "MCPower", peer, 2)
        show(f"{name}, a process's first run", first, "MCPower", peer, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rscript", default="Rscript", help="with nlme, lmerTest and pbkrtest")
    parser.add_argument("--peers", type=Path, default=Path(__file__).parents[2] / "shared/peers")
    parser.add_argument("--mcpower", help="a Python with MCPower")
    parser.add_argument("--first", choices=IN_MCPOWER, help="only print this one's first run")
    arguments = parser.parse_args()
    if arguments.first:
        print(timed(IN_MCPOWER[arguments.first], {}, REPLICATIONS))
        return
    os.environ.update(ONE_THREAD)
    print(machine())
    for name, (population, model, peer, target) in IN_R.items():
        seconds = theirs(arguments.rscript, arguments.peers / "glmm.R", name, 40)
        show(name, ours(population, model, REPLICATIONS), peer, seconds, target)
    if arguments.mcpower:
        against_mcpower(arguments.mcpower, arguments.peers / "mcpower_mixed.py")


if __name__ == "__main__":
    main()
