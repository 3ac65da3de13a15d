"""Time the sem engine beside lavaan, each on one thread, and compare their log-likelihoods.

python benchmarks/sem.py --rscript PATH [--cpu] [--only fiml ...]

The exit code is 1 if log-likelihoods differ. A missed speed target is only printed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from common import ONE_THREAD, machine, measure

import simstudy

SLACK = 1e-3  # in the log-likelihood
FIVE_ITEMS = {"preset": "configural", "clusters": 200, "cluster_size": 20, "between_residual": 0.05}
CONFIGURAL = {"preset": "configural"}
# lavaan ignores bounds = "pos.var" in a two-level model, and is far slower with bounds unless
# ceq.simple is set.
LOWER_BOUNDS = "".join(f"  y{i} ~~ lower(0)*y{i}\n" for i in range(1, 6))
COVARIATES_DRAWN = """
level: 1
  fw =~ 1*y1 + .8*y2 + .7*y3 + .9*y4
  fw ~ .5*x1 + .3*x2
level: 2
  fb =~ 1*y1 + .8*y2 + .7*y3 + .9*y4
  fb ~ .4*w
  fb ~~ .25*fb; y1 ~~ .05*y1; y2 ~~ .05*y2; y3 ~~ .05*y3; y4 ~~ .05*y4
"""
COVARIATES = """
level: 1
  fw =~ y1 + y2 + y3 + y4
  fw ~ x1 + x2
level: 2
  fb =~ y1 + y2 + y3 + y4
  fb ~ w
"""


class Case(NamedTuple):
    population: dict[str, Any]
    model: dict[str, Any]
    target: int  # times as fast as lavaan
    replications: int
    compared: int  # the first replications, which lavaan fits too
    options: tuple[str, ...] = ()  # lavaan's
    more_syntax: str = ""  # for lavaan's between level


CASES = {
    "unequal": Case(
        FIVE_ITEMS | {"cluster_size": {"mean": 20, "cv": 0.5}}, CONFIGURAL, 300, 1000, 6
    ),
    "groups": Case(
        FIVE_ITEMS | {"groups": 2, "clusters": 100},
        CONFIGURAL | {"group": "group", "group_equal": ["loadings"]},
        *(300, 1000, 6, ("group=group",)),
    ),
    "covariates": Case(
        {"syntax": COVARIATES_DRAWN, "clusters": 200, "cluster_size": 20},
        *({"syntax": COVARIATES}, 300, 1000, 6),
    ),
    "bounded": Case(
        FIVE_ITEMS | {"between_residual": 0},
        CONFIGURAL | {"variances": "bounded"},
        *(300, 1000, 6, ("ceq.simple=TRUE",), LOWER_BOUNDS),
    ),
    "fiml": Case(FIVE_ITEMS | {"missing": 0.1}, CONFIGURAL, 100, 100, 2, ("missing=ml",)),
    "30_items": Case(
        FIVE_ITEMS | {"items": 30, "factors": 6, "factor_correlation": 0.3},
        *(CONFIGURAL | {"factors": 6}, 100, 40, 2),
    ),
}
SINGLE = Case(FIVE_ITEMS, CONFIGURAL, 20, 6, 6)
MILLION = SINGLE._replace(
    population=FIVE_ITEMS
    | {"clusters": 20_000, "cluster_size": {"values": [*range(10, 50), *range(51, 91)]}}
)


class Bench(NamedTuple):
    rscript: str
    folder: Path
    cpu: bool

    def timed(self, work: Callable[[], Any]) -> tuple[float, Any]:
        clock = time.process_time if self.cpu else time.perf_counter
        started, result = clock(), work()
        return clock() - started, result

    def run(self, case: Case, replications: int) -> simstudy.Results:
        design = {
            "seed": 1,
            "replications": replications,
            "populations": {"p": case.population},
            "models": {"m": case.model | {"estimator": "MLR"}},
        }
        out = self.folder / "results"
        return simstudy.run(design, out, workers=1, progress=False, overwrite=True)

    def beside_lavaan(
        self, name: str, case: Case, results: simstudy.Results, ours: float, logliks: list[float]
    ) -> bool:
        """Print the ratio of the times; return whether the log-likelihoods agree."""
        data, model, out = (self.folder / file for file in ("data.csv", "model.lav", "lavaan.csv"))
        sets = [results.data(r).assign(replication=r) for r in range(1, case.compared + 1)]
        pd.concat(sets).to_csv(data, index=False)
        model.write_text(syntax_for(case, sets[0].drop(columns="replication")) + "\n")
        measure(self.rscript, Path(__file__).with_suffix(".R"), data, model, out, *case.options)
        lavaan = pd.read_csv(out)
        theirs = lavaan["cpu" if self.cpu else "seconds"].mean()
        gap = (lavaan["loglik"] - logliks[: case.compared]).abs().max(skipna=False)
        print(
            f"{name:<11} {1e3 * ours:7.2f} ms a fit; lavaan {lavaan['version'][0]} {theirs:5.2f} s;"
            f" {theirs / ours:5.0f} times (target {case.target}"
            f"{'' if theirs / ours >= case.target else ', MISSED'}); log-likelihoods of"
            f" {len(lavaan)} {'agree' if gap <= SLACK else 'DIFFER'}, within {gap:.0e}",
            flush=True,
        )
        return gap <= SLACK

    def study(self, name: str, case: Case) -> bool:
        self.run(case, 2)
        seconds, results = self.timed(lambda: self.run(case, case.replications))
        if (converged := results.convergence()["converged"].iloc[0]) < 1:
            print(f"{name}: {converged:.1%} of the fits converged.")
        logliks = results.fits.sort_values("replication")["loglik"].tolist()
        return self.beside_lavaan(name, case, results, seconds / case.replications, logliks)

    def fit(self, data: pd.DataFrame) -> tuple[float, simstudy.Fit]:
        return self.timed(lambda: simstudy.fit("configural", data, estimator="MLR"))

    def single(self) -> bool:
        results = self.run(SINGLE, SINGLE.replications)
        sets = [results.data(r + 1) for r in range(SINGLE.compared)]
        self.fit(sets[0])
        seconds, fits = zip(*map(self.fit, sets), strict=True)
        logliks = [fit.statistics["loglik"] for fit in fits]
        return self.beside_lavaan("single", SINGLE, results, statistics.mean(seconds), logliks)

    def million(self) -> bool:
        """Fit shuffled rows; the log-likelihood must be that of the study's sorted ones."""
        results = self.run(MILLION, 1)
        seconds, fit = self.fit(results.data(1).sample(frac=1, random_state=1))
        print(
            f"{'million':<11} {fit.statistics['rows_used']:,} shuffled rows in {seconds:.2f} s "
            f"(target 5 s{'' if seconds < 5 else ', MISSED'}); status {fit.status}"
        )
        return fit.converged and abs(fit.statistics["loglik"] - results.fits["loglik"][0]) <= SLACK


def syntax_for(case: Case, data: pd.DataFrame) -> str:
    """Return the model for lavaan, with a preset written out for these data."""
    settings = dict(case.model)
    text = settings.get("syntax") or simstudy.fit(settings.pop("preset"), data, **settings).syntax
    return text.replace("level: 2\n", "level: 2\n" + case.more_syntax)


def main() -> int:
    names = [*CASES, "single", "million"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--cpu", action="store_true", help="use CPU time, on a busy machine")
    arguments = parser.parse_args()
    os.environ.update(ONE_THREAD)
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        bench = Bench(arguments.rscript, Path(temporary), arguments.cpu)
        others = {"single": bench.single, "million": bench.million}
        agreed = [others[n]() if n in others else bench.study(n, CASES[n]) for n in arguments.only]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
