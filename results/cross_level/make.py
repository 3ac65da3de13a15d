"""Search for the number of teams in each cell, and draw the stored results' power curves.

simstudy run designs/cross_level.toml && python results/cross_level/make.py
"""

from pathlib import Path

import pandas as pd

import simstudy

FOLDER = Path(__file__).parent
DESIGN = FOLDER.parents[1] / "designs" / "cross_level.toml"
EFFECT = "effort:training"

results, rows = simstudy.load(FOLDER), []
for cell in results.cells[["team_size", "slope_variance"]].drop_duplicates().to_dict("records"):
    plan = simstudy.power(
        DESIGN, "teams", parameter=EFFECT, between=(10, 400), step=2, where=cell, workers=1
    )
    rows.append(cell | {"teams": plan.value, "lower": plan.interval[0], "upper": plan.interval[1]})
pd.DataFrame(rows).to_csv(FOLDER / "teams.csv", index=False)
text = simstudy.table(results.performance(where={"parameter": EFFECT}), "csv", measures=["power"])
(FOLDER / "power.csv").write_text(text, encoding="utf-8")
results.plot.power(EFFECT, x="teams").save(FOLDER / "power.png")
