"""Time the mixed engine beside lmerTest and lme4, each on one thread.

python benchmarks/mixed.py --rscript PATH            the speed targets
python benchmarks/mixed.py --rscript PATH --agree    500 criteria with slopes at two levels
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
from common import ONE_THREAD, machine, measure, stopwatch

import simstudy

THREE_LEVELS = {
    "syntax": "y ~ effort + safety + (1 | org/team)",
    "units": {"org": 10, "team": 5, "row": 10},
    "predictors": {"effort": "row", "safety": "team"},
    "values": {"(Intercept)": 5, "effort": 0.35, "safety": 0.25, "var(Residual)": 0.64}
    | {"var((Intercept)|org)": 0.25, "var((Intercept)|team:org)": 0.16},
}
SLOPES = THREE_LEVELS | {
    "syntax": "y ~ effort + safety + (1 + effort | org/team)",
    "values": THREE_LEVELS["values"] | {"var(effort|org)": 0.04, "var(effort|team:org)": 0.04},
}
CROSSED = {
    "syntax": "y ~ task + (1 | team) + (1 | dept)",
    "crossed": True,
    "units": {"team": 20, "dept": 10, "row": 200},
    "predictors": {"task": "row"},
    "values": {"task": 0.4, "var((Intercept)|team)": 0.25, "var((Intercept)|dept)": 0.16},
}
LARGE = CROSSED | {"units": {"team": 3000, "dept": 1000, "row": 100_000}}
TARGETS = {
    "three-level intercepts": (THREE_LEVELS, 200),
    "slopes at two levels": (SLOPES, 100),
    "crossed": (CROSSED, 50),
}
ONE_FIT = """
import sys, time, pandas, simstudy
data = pandas.read_csv(sys.argv[1])
simstudy.fit(sys.argv[2], data[:1000], engine="mixed")  # loads the engine, as library() does lme4
started = time.perf_counter()
fit = simstudy.fit(sys.argv[2], data, engine="mixed")
seconds = time.perf_counter() - started
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(seconds, int(peak) * 1024e-6, fit.statistics["reml_criterion"], fit.status)
"""


def run(population: dict[str, Any], replications: int, folder: Path) -> Any:
    design = {
        "seed": 1,
        "replications": replications,
        "populations": {"p": {"engine": "mixed", **population}},
        "models": {"m": {"engine": "mixed", "syntax": population["syntax"]}},
    }
    return simstudy.run(design, folder / "results", workers=1, progress=False, overwrite=True)


def in_r(rscript: str, results: Any, syntax: str, count: int, folder: Path, package: str) -> Any:
    """Return R's fits of a study's first data sets, and the seconds that its whole process took."""
    data = pd.concat(results.data(r).assign(replication=r) for r in range(1, count + 1))
    data.to_csv(folder / "data.csv", index=False)
    script = Path(__file__).with_suffix(".R")
    seconds = measure(rscript, script, folder / "data.csv", syntax, folder / "r.csv", package)[0]
    return pd.read_csv(folder / "r.csv"), seconds


def speed(rscript: str, folder: Path) -> None:
    for name, (population, target) in TARGETS.items():
        run(population, 50, folder)
        with stopwatch() as seconds:
            results = run(population, 20_000, folder)
        theirs = in_r(rscript, results, population["syntax"], 100, folder, "lmerTest")[0]
        ours, peer = seconds[0] / 20_000, theirs["seconds"].mean()
        print(
            f"{name}: {ours * 1e6:.0f} µs a fit, lmerTest {peer * 1e3:.1f} ms: {peer / ours:.0f} "
            f"times (target {target}); {results.convergence()['converged'].item():.2%} converged"
        )
    results, syntax = run(LARGE, 1, folder), LARGE["syntax"]
    theirs, their_process = in_r(rscript, results, syntax, 1, folder, "lme4")
    process, _, output = measure(sys.executable, "-c", ONE_FIT, folder / "data.csv", syntax)
    (ours, memory, criterion, status), peer = output.split(), theirs["seconds"].item()
    print(
        f"100,000 rows, 3,000 by 1,000: {float(ours):.2f} s, lme4 {peer:.2f} s: "
        f"{float(ours) / peer:.2f} of its time (target 0.5), in {float(memory):.0f} MB (target "
        f"1,000); whole processes {process:.1f} s and {their_process:.1f} s; {status}, criterion "
        f"{float(criterion) - theirs['criterion'].item():+.1e} from lme4's"
    )


def agreement(rscript: str, folder: Path) -> None:
    results = run(SLOPES, 500, folder)
    theirs = in_r(rscript, results, SLOPES["syntax"], 500, folder, "lme4")[0]
    fits = results.fits.sort_values("replication", ignore_index=True)
    gap = -2 * fits["loglik"] - theirs["criterion"]
    good = (gap <= 1e-4) & fits["status"].isin(["ok", "boundary"])
    print(
        f"converged, and no worse than lme4 by over 1e-4: {good.sum()} of 500 (target 495)\n"
        f"better by over 1e-4: {(gap < -1e-4).sum()}; gaps {gap.min():.2g} to {gap.max():.2g}\n"
        f"singular: {(fits['status'] == 'boundary').sum()}, in lme4 {theirs['singular'].sum()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--agree", action="store_true", help="compare criteria, not times")
    arguments = parser.parse_args()
    os.environ.update(ONE_THREAD)
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        (agreement if arguments.agree else speed)(arguments.rscript, Path(folder))


if __name__ == "__main__":
    main()
