"""Time WLSMV studies beside lavaan, in CPU time on one thread, and compare their tests.

python benchmarks/ordinal.py --rscript PATH [--peer SCRIPT]

lavaan fits the first of the same data sets. A `--peer` is timed too: an R script that takes a
case's name and a number of replications, and prints its seconds a fit. The exit code is 1 if the
tests differ. A missed speed target is only printed.
"""

import argparse
import os
import sys
import tempfile
import time
from math import comb
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from common import ONE_THREAD, machine, measure

import simstudy

FIVE_POINTS = [-1.5, -0.5, 0.5, 1.5]


class Case(NamedTuple):
    items: int
    levels: int
    thresholds: list[float]
    replications: int
    compared: int = 0  # the first replications, which lavaan fits too
    target: int = 0  # times as fast as lavaan
    slack: float = 0.0  # of the scaled test, as a share. lavaan's two-level quadrature is coarse.

    def design(self, replications: int) -> dict[str, Any]:
        population = {"preset": "configural", "items": self.items, "thresholds": self.thresholds}
        model: dict[str, Any] = {"ordered": True}
        if self.levels == 1:
            population["rows"] = 500
            model["syntax"] = "f =~ " + " + ".join(f"y{i + 1}" for i in range(self.items))
        else:
            population |= {"clusters": 100, "cluster_size": 20, "between_residual": 0.05}
            model["preset"] = "configural"
        tables = {"populations": {"p": population}, "models": {"m": model}}
        return {"seed": 1, "replications": replications, **tables}


CASES = {
    "single": Case(10, 1, FIVE_POINTS, 3000, 12, 200, 1e-3),
    "single_binary": Case(10, 1, [0], 3000, 12, 200, 1e-3),
    "five": Case(5, 2, FIVE_POINTS, 400, 3, 100, 0.02),
    "binary": Case(5, 2, [0], 600, 5, 100, 0.02),
}
OF_PEER = ("single", "five", "binary")
# Each is held against the case of that name.
MANY_ITEMS = {"single": Case(30, 1, FIVE_POINTS, 1000), "five": Case(30, 2, FIVE_POINTS, 24)}
REPEATS = 3  # of both sizes in turn, of which the least time counts


def timed(case: Case, folder: Path) -> tuple[float, simstudy.Results]:
    """Return the seconds a fit of a warm study, with drawing and writing."""
    options = {"out": folder / "results", "workers": 1, "progress": False, "overwrite": True}
    simstudy.run(case.design(2), **options)
    started = time.process_time()
    results = simstudy.run(case.design(case.replications), **options)
    return (time.process_time() - started) / case.replications, results


def by_lavaan(case: Case, results: simstudy.Results, rscript: str, folder: Path) -> pd.DataFrame:
    data, model, out = (folder / name for name in ("data.csv", "model.lav", "lavaan.csv"))
    sets = [results.data(r + 1).assign(replication=r) for r in range(case.compared)]
    pd.concat(sets).to_csv(data, index=False)
    settings = case.design(1)["models"]["m"]
    first = sets[0].drop(columns="replication")
    text = settings.get("syntax") or simstudy.fit("configural", first, ordered=True).syntax
    model.write_text(text + "\n")
    measure(rscript, Path(__file__).with_suffix(".R"), data, model, out)
    return pd.read_csv(out)


def ratio(theirs: float, ours: float, target: int) -> str:
    missed = "" if theirs / ours >= target else ", MISSED"
    return f"{theirs:5.3f} s; {theirs / ours:4.0f} times (target {target}{missed})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--peer", type=Path)
    arguments = parser.parse_args()
    os.environ.update(ONE_THREAD)
    print(machine())
    seconds, agreed = {}, True
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, case in CASES.items():
            seconds[name], results = timed(case, folder)
            lavaan = by_lavaan(case, results, arguments.rscript, folder)
            ours = results.tests.query("test == 'chisq_scaled'").sort_values("replication")
            gaps = lavaan["chisq_scaled"] / ours["statistic"].to_numpy()[: case.compared] - 1
            gap = gaps.abs().max(skipna=False)
            agreed &= gap <= case.slack
            print(
                f"{name:<14}{1e3 * seconds[name]:6.2f} ms a fit; lavaan {lavaan['version'][0]} "
                f"{ratio(lavaan['cpu'].mean(), seconds[name], case.target)}; scaled tests "
                f"{'agree' if gap <= case.slack else 'DIFFER'}, within {gap:.0e}",
                flush=True,
            )
            if arguments.peer and name in OF_PEER:
                printed = measure(arguments.rscript, arguments.peer, name, case.compared)[2]
                print(f"{'':<14}the peer {ratio(float(printed), seconds[name], case.target)}")
        for name, case in MANY_ITEMS.items():
            both = [[timed(own, folder)[0] for own in (CASES[name], case)] for _ in range(REPEATS)]
            few, many = map(min, zip(*both, strict=True))
            pairs = comb(case.items, 2) / comb(CASES[name].items, 2)
            print(
                f"{name:<14}{1e3 * many:6.1f} ms a fit with {case.items} items: {many / few:.1f} "
                f"times as long, for {pairs:.1f} times the pairs{', MISSED' * (many / few > pairs)}"
            )
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
