"""Time complete-data two-level studies of one model beside lavaan, over a range of sizes.

python benchmarks/sizes.py --rscript PATH [--cpu]

One model bears the whole cost of drawing and of the saturated fit, so these are the worst cases.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from common import ONE_THREAD, machine
from sem import CONFIGURAL, FIVE_ITEMS, Bench, Case

TARGET = 1000


def case(items: int, clusters: int, size: Any, replications: int, compared: int = 4) -> Case:
    factors = {"factors": max(items // 5, 1)}
    population = FIVE_ITEMS | factors | {"items": items, "clusters": clusters, "cluster_size": size}
    return Case(
        population, CONFIGURAL | factors, TARGET if items <= 10 else 100, replications, compared
    )


CASES = {
    "3 100x10": case(3, 100, 10, 4000),
    "4 20x2": case(4, 20, 2, 4000),
    "5 30x5": case(5, 30, 5, 4000),
    "5 200x20": case(5, 200, 20, 4000),
    "5 100x100": case(5, 100, 100, 2000),
    "5 100x1000": case(5, 100, 1000, 2000, 2),
    "5 2000x20": case(5, 2000, 20, 500, 2),
    "5 5000x5": case(5, 5000, 5, 500, 2),
    "8 60x8": case(8, 60, 8, 2000),
    "10 100x20": case(10, 100, 20, 2000),
    "10 100x5-30": case(10, 100, {"min": 5, "max": 30}, 500, 2),
    "20 100x20": case(20, 100, 20, 200, 1),
    "40 200x20": case(40, 200, 20, 48, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--cpu", action="store_true", help="use CPU time, on a busy machine")
    arguments = parser.parse_args()
    os.environ.update(ONE_THREAD)
    print(f"{machine()}\nItems, clusters x size")
    with tempfile.TemporaryDirectory() as temporary:
        bench = Bench(arguments.rscript, Path(temporary), arguments.cpu)
        for name, own in CASES.items():
            bench.study(name, own)


if __name__ == "__main__":
    main()
