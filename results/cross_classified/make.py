"""Write this study's tables and figure from its stored results.

simstudy run designs/cross_classified.toml && python results/cross_classified/make.py
"""

from pathlib import Path

import simstudy

FOLDER = Path(__file__).parent

results = simstudy.load(FOLDER)
(FOLDER / "convergence.csv").write_text(results.summary("convergence", "csv"), encoding="utf-8")
measures = ["mean_estimate", "relative_se_error", "power"]
text = simstudy.table(results.performance(), "csv", measures=measures)
(FOLDER / "performance.csv").write_text(text, encoding="utf-8")
results.plot.variance().save(FOLDER / "variance.png")
