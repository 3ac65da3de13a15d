"""Repeat Fritz and MacKinnon's (2007) sample sizes for an indirect effect, by `simstudy.power`.

python benchmarks/bootstrap_published.py TABLE [--all]

TABLE is a CSV file with the columns a, b and those of METHODS. The bootstraps are run for six of
its rows unless --all is given. The exit code is 1 if a size is further off than the errors allow.
Among so many 95% intervals some miss by chance, so a miss is judged by four times the replications.
"""

import argparse
import sys
from typing import NamedTuple

import pandas as pd

import simstudy


class Method(NamedTuple):
    intervals: str
    replications: int
    error: float  # of the published sizes, as a share
    fewer: int  # rows that ML needs, since its errors divide by n and those of least squares do not


METHODS = {
    "sobel": Method("wald", 4000, 0.01, 2),
    "distribution_of_product": Method("monte_carlo", 2000, 0.01, 2),
    "percentile_bootstrap": Method("percentile", 1000, 0.05, 0),
    "bias_corrected_bootstrap": Method("bias_corrected", 1000, 0.05, 0),
}
SOME = {(0.14, 0.14), (0.26, 0.26), (0.39, 0.26), (0.39, 0.39), (0.39, 0.59), (0.59, 0.59)}
UNRELIABLE = (0.59, 0.39, "bias_corrected_bootstrap")  # an average of 83, 83, 52 and 52


def plan(a: float, b: float, method: Method) -> simstudy.Plan:
    """The direct effect changes no estimate of a or b, so one value of it serves."""
    model = {"syntax": "m ~ a*x; y ~ b*m + x; ind := a*b", "intervals": method.intervals}
    design = {
        "seed": 2007,
        "replications": method.replications,
        "grid": {"rows": [20, round(16 / min(a, b) ** 2) + 20]},
        "populations": {"p": {"syntax": f"m ~ {a}*x; y ~ {b}*m + 0.39*x"}},
        "models": {"m": model},
    }
    return simstudy.power(design, "rows", parameter="ind", workers=1, progress=False)


def agrees_with(found: simstudy.Plan, published: float, method: Method) -> bool:
    low, high = found.interval
    slack = max(method.error * published, 1)
    return None not in (low, high) and low - slack <= published - method.fewer <= high + slack


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    missed = 0
    for name, method in METHODS.items():
        for a, b, published in pd.read_csv(arguments.table)[["a", "b", name]].itertuples(False):
            quick = (a, b) in SOME or "bootstrap" not in name
            if not (quick or arguments.all) or (a, b, name) == UNRELIABLE:
                continue
            found = plan(a, b, method)
            if not agrees_with(found, published, method):
                found = plan(a, b, method._replace(replications=4 * method.replications))
            agrees = agrees_with(found, published, method)
            low, high = found.interval
            missed += not agrees
            ours = f"{found.value} ({low} to {high})"
            print(f"{name} a={a} b={b}: {ours}, published {published}", *["OFF"] * (not agrees))
    print(f"{missed} size(s) are off.")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
