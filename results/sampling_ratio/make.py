"""Write this study's tables and figure from its stored results.

simstudy run designs/sampling_ratio.toml && python results/sampling_ratio/make.py
"""

from pathlib import Path

import simstudy

FOLDER = Path(__file__).parent
PARAMETERS = {"parameter": ["fw=~y1", "icc"]}
MEASURES = ["relative_bias", "rmse", "coverage"]

results = simstudy.load(FOLDER)
(FOLDER / "convergence.csv").write_text(results.summary("convergence", "csv"), encoding="utf-8")
for name, by in (("cells", None), ("pooled", ["cluster_size", "sampling_ratio"])):
    table = results.performance(by, where=PARAMETERS)
    text = simstudy.table(table, "csv", measures=MEASURES, rounded=True)
    (FOLDER / f"{name}.csv").write_text(text, encoding="utf-8")
by = ["cluster_size", "sampling_ratio"]
results.plot.lines("rmse", x="sampling_ratio", by=by, where=PARAMETERS).save(FOLDER / "rmse.png")
