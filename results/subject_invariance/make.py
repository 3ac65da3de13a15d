"""Write the invariance study's summary tables and its figure from its stored results.

simstudy run designs/subject_invariance.toml && python results/subject_invariance/make.py
"""

from pathlib import Path

import simstudy

FOLDER = Path(__file__).parent

results = simstudy.load(FOLDER)
for table in ("convergence", "rejection"):
    (FOLDER / f"{table}.csv").write_text(results.summary(table, "csv"), encoding="utf-8")
results.plot.power(x="occasions").save(FOLDER / "power.png")
pooled = results.rejection_rates(by=["occasions"])
text = simstudy.table(pooled[pooled["null_true"].fillna(False)], "csv")
(FOLDER / "type_1_error.csv").write_text(text, encoding="utf-8")
