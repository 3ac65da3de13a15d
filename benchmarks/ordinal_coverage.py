"""Measure how often two-level WLSMV intervals cover, for each kind of parameter.

python benchmarks/ordinal_coverage.py [--replications 2000]

There are five items in 200 clusters of 20. Each column is a population, and each row a model's
parameters of one kind, in %. The exit code is 1 if any is further from 93 to 97% than three Monte
Carlo errors. Without between residuals, where true values lie on a bound, it may be higher.
"""

import argparse
import sys
import tempfile

import pandas as pd

import simstudy

THRESHOLDS = {"binary": [0], "five": [-1.5, -0.5, 0.5, 1.5]}
BETWEEN = [(0.2, 0.05), (0.2, 0.0), (0.0, 0.05), (0.0, 0.0)]  # the factor's ICC, and the residuals
MODELS = {
    "configural": {"diagnostics": ["icc", "reliability"]},
    "unconstrained": {},
    "saturated_between": {},
}


def coverage(thresholds: list[float], icc: float, residual: float, count: int) -> pd.Series:
    population = {"preset": "configural", "items": 5, "clusters": 200, "cluster_size": 20}
    population |= {"thresholds": thresholds, "icc": icc, "between_residual": residual}
    models = {
        preset: {"preset": preset, "ordered": True, "standardized": True} | more
        for preset, more in MODELS.items()
        if icc or preset != "unconstrained"  # whose between loadings would not be identified
    }
    design = {"seed": 15, "replications": count, "populations": {"p": population}, "models": models}
    with tempfile.TemporaryDirectory() as folder:
        rows = simstudy.run(design, folder, workers=1, progress=False).estimates
    rows = rows.dropna(subset=["true", "lower"])
    kinds = rows["parameter"].astype(str).str.replace(r"(y\d)~~\1", "y~~itself", regex=True)
    kinds = kinds.str.replace(r"(?<=[yt])\d", "", regex=True)
    covered = rows["true"].between(rows["lower"], rows["upper"])
    return 100 * covered.groupby([rows["model"].astype(str), kinds]).mean()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=400)
    count = parser.parse_args().replications
    table = pd.DataFrame(
        {
            (name, icc, residual): coverage(thresholds, icc, residual, count)
            for icc, residual in BETWEEN
            for name, thresholds in THRESHOLDS.items()
        }
    ).rename_axis(columns=["answers", "icc", "residual"])
    print(table.round(1).to_string(na_rep=""))
    slack = 300 * (0.05 * 0.95 / count) ** 0.5
    inside = table.loc[:, table.columns.get_level_values("residual") > 0]
    return int((table < 93 - slack).any(axis=None) or (inside > 97 + slack).any(axis=None))


if __name__ == "__main__":
    sys.exit(main())
