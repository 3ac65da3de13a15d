"""Time two-level studies with unequal clusters, many items, missing values or many groups.

python benchmarks/cliffs.py [--only 24_unequal ...]

Times are CPU times of a warm `simstudy.run` or `simstudy.fit`, by MLR. The log-likelihoods and the
chi-squares show whether a change has moved a maximum.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from common import machine

import simstudy

UNEQUAL = {"cluster_size": {"min": 2, "max": 18}}
TIED = {"group": "group", "group_equal": ["loadings"]}


class Case(NamedTuple):
    items: int
    population: dict[str, Any]  # what differs from 100 complete clusters of 10
    replications: int  # 1 for a single fit
    target: int | None = None  # at most this many times the cost with equal, complete clusters
    model: dict[str, Any] | None = None


CASES = {
    "10_unequal": Case(10, UNEQUAL | {"between_residual": 0}, 96, 10),
    "24_unequal": Case(24, UNEQUAL, 16, 30),
    "16_missing": Case(16, {"missing": 0.1}, 8, 150),
    "30_equal": Case(30, {}, 1),
    "30_unequal": Case(30, UNEQUAL, 1),
    "30_missing": Case(30, {"missing": 0.1}, 1),
    "30_few_holes": Case(30, {"missing": 0.002}, 1),
    "30_unequal_few": Case(30, UNEQUAL | {"missing": 0.002}, 1),
    "30_both": Case(30, UNEQUAL | {"missing": 0.1}, 1),
    "20_groups": Case(5, {"groups": 20, "clusters": 30}, 1, model=TIED),
    "180_groups": Case(5, {"groups": 180, "clusters": 30}, 1, model=TIED),
}


def preset(case: Case) -> dict[str, Any]:
    factors = next(k for k in range(case.items // 5, case.items) if not case.items % k)
    return {"preset": "configural", "factors": factors}


def model_of(case: Case) -> dict[str, Any]:
    return preset(case) | {"estimator": "MLR"} | (case.model or {})


def study(
    case: Case, folder: Path, model: dict[str, Any] | None = None
) -> tuple[float, simstudy.Results]:
    """Return the CPU seconds of a replication, and the results."""
    usual = {"items": case.items, "clusters": 100, "cluster_size": 10, "between_residual": 0.05}
    design = {
        "seed": 1,
        "replications": case.replications,
        "populations": {"p": preset(case) | usual | case.population},
        "models": {"m": model or model_of(case)},
    }
    started = time.process_time()
    results = simstudy.run(design, folder, workers=1, progress=False, overwrite=True)
    return (time.process_time() - started) / case.replications, results


def single(case: Case, folder: Path) -> str:
    data = study(case, folder, {"syntax": "y1 ~~ y1"})[1].data(1)
    settings = model_of(case)
    preset = settings.pop("preset")
    simstudy.fit(preset, data, **settings)  # compiles what only such data need
    started = time.process_time()
    fit = simstudy.fit(preset, data, **settings)
    seconds = time.process_time() - started
    found = {
        name: fit.statistics[name] for name in ("loglik", "loglik_saturated", "scaling_factor")
    }
    return f"{1e3 * seconds:9.1f} ms; " + ", ".join(f"{k} {v:.7f}" for k, v in found.items())


def replicated(case: Case, folder: Path) -> str:
    seconds, results = study(case, folder)
    loglik = results.fits["loglik"].sum()
    chisq = results.tests.query("test == 'chisq'")["statistic"]
    kept = {k: v for k, v in case.population.items() if k == "between_residual"}
    ratio = seconds / study(Case(case.items, kept, 96), folder)[0]
    return (
        f"{1e3 * seconds:9.1f} ms; {ratio:.0f} times equal, complete clusters (target {case.target}"
        f"{', MISSED' if ratio > case.target else ''}); sum of logliks {loglik:.7f}, of"
        f" {chisq.count()} chi-squares {chisq.sum():.7f}"
    )


def report(name: str, case: Case, folder: Path) -> None:
    print(f"{name:<16}{(replicated if case.target else single)(case, folder)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "results"
        for population in ({}, UNEQUAL, {"missing": 0.1}):  # compile or load the kernels
            study(Case(8, population, 2), folder)
        single(Case(5, {"groups": 15, "clusters": 30}, 1, model=TIED), folder)
        for name in arguments.only:
            report(name, CASES[name], folder)


if __name__ == "__main__":
    main()
