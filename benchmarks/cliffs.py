"""Time two-level studies with unequal clusters, many items, missing values or many groups.

python benchmarks/cliffs.py [--only 24_unequal ...]
python benchmarks/cliffs.py --few-holes [--seed 2]

Times are CPU times of a warm `simstudy.run` or `simstudy.fit`, by MLR. The log-likelihoods and the
chi-squares show whether a change has moved a maximum. `--few-holes` times 0.2% and 1% missing
against complete data, for 5 to 30 items, one level and two, ML and MLR.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import machine

import simstudy

UNEQUAL = {"cluster_size": {"min": 2, "max": 18}}
TIED = {"group": "group", "group_equal": ["loadings"]}


class Case(NamedTuple):
    items: int
    population: dict[str, Any]  # what differs from 100 complete clusters of 10
    replications: int  # 1 for a single fit
    target: float | None = None  # at most this many times the cost without what is hard in it
    model: dict[str, Any] | None = None


CASES = {
    "10_unequal": Case(10, UNEQUAL | {"between_residual": 0}, 96, 10),
    "24_unequal": Case(24, UNEQUAL, 16, 30),
    "16_missing": Case(16, {"missing": 0.1}, 8, 150),
    "30_equal": Case(30, {}, 1),
    "30_unequal": Case(30, UNEQUAL, 1),
    "30_missing": Case(30, {"missing": 0.1}, 1),
    "30_few_holes": Case(30, {"missing": 0.002}, 1, 1.25),
    "30_unequal_few": Case(30, UNEQUAL | {"missing": 0.002}, 1, 1.25),
    "30_both": Case(30, UNEQUAL | {"missing": 0.1}, 1),
    "20_groups": Case(5, {"groups": 20, "clusters": 30}, 1, model=TIED),
    "180_groups": Case(5, {"groups": 180, "clusters": 30}, 1, model=TIED),
}
REPLICATIONS = {5: 256, 10: 96, 16: 32, 30: 8}  # by items, with few holes


def preset(case: Case) -> dict[str, Any]:
    factors = next(k for k in range(case.items // 5, case.items) if not case.items % k)
    return {"preset": "configural", "factors": factors}


def model_of(case: Case) -> dict[str, Any]:
    return preset(case) | {"estimator": "MLR"} | (case.model or {})


def population_of(case: Case) -> dict[str, Any]:
    usual = {"items": case.items, "clusters": 100, "cluster_size": 10, "between_residual": 0.05}
    return preset(case) | usual | case.population


def run(
    population: dict[str, Any], model: dict[str, Any], count: int, folder: Path, seed: int = 1
) -> simstudy.Results:
    design = {
        "seed": seed,
        "replications": count,
        "populations": {"p": population},
        "models": {"m": model},
    }
    return simstudy.run(design, folder, workers=1, progress=False, overwrite=True)


def study(case: Case, folder: Path) -> tuple[float, simstudy.Results]:
    """Return the CPU seconds of a replication, and the results."""
    started = time.process_time()
    results = run(population_of(case), model_of(case), case.replications, folder)
    return (time.process_time() - started) / case.replications, results


def one_fit(
    population: dict[str, Any], model: dict[str, Any], folder: Path, seed: int = 1
) -> Callable[[], simstudy.Fit]:
    data = run(population, {"syntax": "y1 ~~ y1"}, 1, folder, seed).data(1)
    settings = dict(model)
    return partial(
        simstudy.fit, settings.pop("preset", 0) or settings.pop("syntax"), data, **settings
    )


def least_times(jobs: list[Callable[[], Any]], turns: int) -> Any:
    """Return the least CPU seconds of each job. They take turns."""
    seconds = np.empty((turns, len(jobs)))
    for turn, (k, job) in product(range(turns), enumerate(jobs)):
        started = time.process_time()
        job()
        seconds[turn, k] = time.process_time() - started
    return seconds.min(axis=0)


def against(ratio: float, what: str, target: float) -> str:
    return f"{ratio:.3g} times {what} (target {target}{', MISSED' if ratio > target else ''}); "


def single(case: Case, folder: Path) -> str:
    population = population_of(case)
    jobs = [one_fit(population, model_of(case), folder)]
    fit = jobs[0]()  # compiles what only such data need
    if case.target:
        jobs.append(one_fit(population | {"missing": 0}, model_of(case), folder))
    seconds = least_times(jobs, 10 if case.target else 2)
    ratio = against(seconds[0] / seconds[1], "complete data", case.target) if case.target else ""
    names = "loglik", "loglik_saturated", "scaling_factor"
    found = ", ".join(f"{name} {fit.statistics[name]:.7f}" for name in names)
    return f"{1e3 * seconds[0]:9.1f} ms; {ratio}{found}"


def replicated(case: Case, folder: Path) -> str:
    assert case.target
    study(case, folder)  # compiles what only such data need
    seconds, results = study(case, folder)
    loglik = results.fits["loglik"].sum()
    chisq = results.tests.query("test == 'chisq'")["statistic"]
    kept = {k: v for k, v in case.population.items() if k == "between_residual"}
    ratio = seconds / min(study(Case(case.items, kept, 96), folder)[0] for _ in range(2))
    return (
        f"{1e3 * seconds:9.1f} ms; {against(ratio, 'equal, complete clusters', case.target)}"
        f"sum of logliks {loglik:.7f}, of {chisq.count()} chi-squares {chisq.sum():.7f}"
    )


def report(name: str, case: Case, folder: Path) -> None:
    print(
        f"{name:<16}{(replicated if case.replications > 1 else single)(case, folder)}", flush=True
    )


def of_one_level(case: Case) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a population of 1,000 rows with as many items and factors, and its model."""
    factors = np.split(np.arange(1, case.items + 1), preset(case)["factors"])
    loadings = [f"f{f} =~ " + " + ".join(f"y{i}" for i in own) for f, own in enumerate(factors)]
    values = [line.replace(" y", " 0.7*y") for line in loadings]
    values += [f"y{i} ~~ 0.51*y{i}" for own in factors for i in own]
    values += [f"f{f} ~~ 0.3*f{g}" for f in range(len(factors)) for g in range(f)]
    return {"syntax": "\n".join(values), "rows": 1000}, {"syntax": "\n".join(loadings)}


def few_holes(folder: Path, seed: int) -> None:
    print("levels     items   one fit: ms   0.2%     1%   a study: ms   0.2%     1%")
    for levels, estimator, items in product((2, 1), ("ML", "MLR"), REPLICATIONS):
        case = Case(items, {}, REPLICATIONS[items])
        population, model = (
            (population_of(case), preset(case)) if levels == 2 else of_one_level(case)
        )
        model["estimator"] = estimator
        each = [population | {"missing": share} for share in (0, 0.002, 0.01)]
        fits = least_times([one_fit(own, model, folder, seed) for own in each], 7)
        studies = [partial(run, own, model, case.replications, folder, seed) for own in each]
        line = f"{levels:>6} {estimator:<4}{items:>5}"
        for seconds in (fits, least_times(studies, 3) / case.replications):
            line += f"{1e3 * seconds[0]:14.2f}" + "".join(
                f"{s / seconds[0]:7.2f}" for s in seconds[1:]
            )
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--few-holes", action="store_true")
    parser.add_argument("--seed", type=int, default=1, help="of --few-holes")
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "results"
        if arguments.few_holes:
            return few_holes(folder, arguments.seed)
        for name in arguments.only:
            report(name, CASES[name], folder)


if __name__ == "__main__":
    main()
