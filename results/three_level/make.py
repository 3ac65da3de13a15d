"""Write this study's tables and figure from its stored results.

simstudy run designs/three_level.toml && python results/three_level/make.py
"""

from pathlib import Path

import simstudy

FOLDER = Path(__file__).parent
PREDICTORS = {"parameter": ["effort", "safety", "climate"]}

results = simstudy.load(FOLDER)
for table in ("convergence", "rejection"):
    (FOLDER / f"{table}.csv").write_text(results.summary(table, "csv"), encoding="utf-8")
measures = ["power", "relative_se_error"]
text = simstudy.table(results.performance(where=PREDICTORS), "csv", measures=measures)
(FOLDER / "type_1_error.csv").write_text(text, encoding="utf-8")
results.plot.lines("power", x="organisations", where=PREDICTORS).save(FOLDER / "type_1_error.png")
