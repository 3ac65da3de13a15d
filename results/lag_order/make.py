"""Write the lag-order study's summary tables from its stored results.

simstudy run designs/lag_order.toml && python results/lag_order/make.py
"""

from pathlib import Path

import numpy as np

import simstudy

FOLDER = Path(__file__).parent
KEYS = ["population", "effect", "occasions", "replication"]

results = simstudy.load(FOLDER)
(FOLDER / "convergence.csv").write_text(results.summary("convergence", "csv"), encoding="utf-8")
(FOLDER / "rejection.csv").write_text(results.summary("rejection", "csv"), encoding="utf-8")

# The test adds one lag at a time, and stops at the first that is not significant.
fits, tests = (table.fillna({"effect": 0}) for table in (results.fits, results.tests))
pvalues = tests.pivot(index=KEYS, columns="model", values="pvalue")[["lag_1", "lag_2", "lag_3"]]
picked = (pvalues.dropna() < 0.05).cumprod(axis=1).sum(axis=1).to_frame("test")
for criterion in ("aic", "bic"):
    lowest = fits.pivot(index=KEYS, columns="model", values=criterion).idxmin(axis=1)
    picked[criterion] = lowest.str.removeprefix("var").astype(int)
picks = picked.melt(var_name="method", value_name="order", ignore_index=False).reset_index()
gap = picks["order"] - picks["population"].str.removeprefix("order_").astype(int)
picks = picks.assign(too_low=gap < 0, right=gap == 0, too_high=gap > 0)
groups = picks.groupby([*KEYS[:-1], "method"], observed=True)
shares = groups[["too_low", "right", "too_high"]].mean().assign(n=groups.size())
shares["right_mcse"] = np.sqrt(shares["right"] * (1 - shares["right"]) / shares["n"])
shares.round(4).to_csv(FOLDER / "picks.csv")
