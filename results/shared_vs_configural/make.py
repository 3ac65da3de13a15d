"""Write the flagship study's summary tables and its figure from its stored results.

simstudy run designs/shared_vs_configural.toml && python results/shared_vs_configural/make.py
"""

from pathlib import Path

import simstudy

FOLDER = Path(__file__).parent

results = simstudy.load(FOLDER)
for table in ("convergence", "rejection"):
    (FOLDER / f"{table}.csv").write_text(results.summary(table, "csv"), encoding="utf-8")
icc = results.performance(where={"parameter": "icc"})
measures = ["median_bias", "rmse", "coverage"]
(FOLDER / "icc.csv").write_text(simstudy.table(icc, "csv", measures=measures), encoding="utf-8")
(FOLDER / "summary.txt").write_text(results.summary(width=120), encoding="utf-8")
results.plot.rejection_rates(
    x="sampling_ratio",
    kind="type_1_error",
    where={
        "population": "configural",
        "between_residual": 0,
        "cluster_size": 20,
        "model": ["configural_free", "configural_zero", "unconstrained_free"],
        "test": ["chisq", "chisq_scaled", "chisq_score"],
    },
).save(FOLDER / "type_1_error.png")
