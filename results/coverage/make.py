"""Write this study's tables and figure from its stored results.

simstudy run designs/coverage.toml && python results/coverage/make.py
"""

from pathlib import Path

import simstudy

FOLDER = Path(__file__).parent
PARAMETERS = ["fw=~y1", "y1~~y1", "y1~1.l2", "y1~~y1.l2", "fb~~fb.l2", "icc", "icc(fw)"]

results = simstudy.load(FOLDER)
for table in ("convergence", "rejection"):
    (FOLDER / f"{table}.csv").write_text(results.summary(table, "csv"), encoding="utf-8")
performance = results.performance(where={"parameter": PARAMETERS})
measures = ["coverage", "relative_bias", "relative_se_error"]
text = simstudy.table(performance, "csv", measures=measures, rounded=True)
(FOLDER / "coverage.csv").write_text(text, encoding="utf-8")
shown = {"parameter": ["fw=~y1", "y1~~y1.l2", "icc(fw)"]}
results.plot.lines("coverage", x="clusters", where=shown).save(FOLDER / "coverage.png")
