"""Split the headline work's time into stages, and compare each with the random numbers alone.

python benchmarks/stages.py
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from common import HEADLINE, machine, stopwatch

import simstudy
from simstudy.engines.sem.fitting import problem
from simstudy.engines.sem.inference import estimates as outputs
from simstudy.engines.sem.inference import goodness
from simstudy.engines.sem.methods.maximum_likelihood import MaximumLikelihood
from simstudy.engines.sem.population import draws as population_draws
from simstudy.runner import execution
from simstudy.sampling.ziggurat import standard_normal

REPLICATIONS, NUMBERS, MODELS = 3000, (200 + 200 * 20) * 5, 6
# A stage's time leaves out that of the stages that it calls, unless it counts as a whole.
STAGES = [
    ("drawing", population_draws.ByRows, "fill", False),
    ("reducing", sys.modules["simstudy.engines.sem.estimator"], "samples_of", False),
    ("start values", problem.Problem, "start", False),
    ("first search", problem.Problem, "maximise", False),
    ("second search", problem.Problem, "search_again", True),
    ("sandwich and score test", problem.Problem, "scores_by_group", False),
    ("saturated and baseline fits", goodness.reference, "saturated", True),
    ("saturated and baseline fits", goodness, "baseline", True),
    ("tests, indices and intervals", outputs.Outputs, "batch_fit", False),
    ("tests, indices and intervals", MaximumLikelihood, "assess", False),
    ("writing Parquet", execution, "write_outcomes", False),
]
seconds: Counter[str] = Counter()
running: list[tuple[str, bool]] = [("statuses, seeds and the runner", False)]


def timed(name: str, function: Callable[..., Any], whole: bool) -> Callable[..., Any]:
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if running[-1][1]:
            return function(*arguments, **keywords)
        running.append((name, whole))
        started = time.perf_counter()
        try:
            return function(*arguments, **keywords)
        finally:
            taken = time.perf_counter() - started
            seconds[running.pop()[0]] += taken
            seconds[running[-1][0]] -= taken

    return wrapper


def random_numbers(draw: Callable[..., Any]) -> float:
    """Return the microseconds that a fit's share of them takes."""
    stream = np.random.Generator(np.random.SFC64(0))
    with stopwatch() as taken:
        for _ in range(REPLICATIONS):
            draw(stream, (NUMBERS,))
    return 1e6 * taken[0] / REPLICATIONS / MODELS


def main() -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        simstudy.run(HEADLINE, f"{folder}/warm", workers=1, replications=200, progress=False)
        for name, owner, attribute, whole in STAGES:
            setattr(owner, attribute, timed(name, getattr(owner, attribute), whole))
        with stopwatch() as taken:
            results = simstudy.run(HEADLINE, f"{folder}/run", 1, REPLICATIONS, progress=False)
        seconds[running[0][0]] += taken[0]
        fits = len(results.fits)
    floor, numpys = (
        random_numbers(standard_normal),
        random_numbers(np.random.Generator.standard_normal),
    )
    print(f"The random numbers alone: {floor:.1f} us a fit ({numpys:.1f} by numpy).")
    for name, own in [*seconds.most_common(), ("all", taken[0])]:
        print(f"{name:<32}{1e6 * own / fits:7.1f} us a fit {1e6 * own / fits / floor:6.1f} times")


if __name__ == "__main__":
    main()
