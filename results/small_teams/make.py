"""Write this study's tables and figure from its stored results.

simstudy run designs/small_teams.toml && python results/small_teams/make.py
"""

from pathlib import Path

import simstudy

FOLDER = Path(__file__).parent

results = simstudy.load(FOLDER)
for table in ("convergence", "rejection"):
    (FOLDER / f"{table}.csv").write_text(results.summary(table, "csv"), encoding="utf-8")
icc = results.performance(where={"parameter": "icc_f1"})
measures = ["bias", "empirical_se", "coverage", "median_width", "power"]
text = simstudy.table(icc, "csv", measures=measures, rounded=True)
(FOLDER / "icc.csv").write_text(text, encoding="utf-8")
results.plot.statuses(where={"categories": 5}).save(FOLDER / "statuses.png")
