"""Write this study's tables and figure from its stored results.

simstudy run designs/contextual_effect.toml && python results/contextual_effect/make.py
"""

from pathlib import Path

import simstudy

FOLDER = Path(__file__).parent
WITHIN, BETWEEN, MEMBERS = 0.2, 0.7, 50

results = simstudy.load(FOLDER)
table = results.performance(where={"parameter": "contextual"})

# The large-sample bias of each model. In finite clusters a share 1 / MEMBERS of the within variance
# belongs to the cluster's score, and is no sampling error.
icc, n = table["x_icc"].astype(float), table["cluster_n"].astype(float)
own = (table["aggregation"] == "finite") * (1 - icc) / MEMBERS
error = (1 - icc) / n - own
observed = (WITHIN - BETWEEN) * error / (icc + error)
latent = (BETWEEN - WITHIN) * own / (icc - own)
table["formula"] = (table["model"] == "observed") * observed + (table["model"] == "latent") * latent

columns = ["aggregation", "x_icc", "clusters", "cluster_n", "model", "formula", "bias", "bias_mcse"]
columns += ["median_bias", "rmse", "coverage"]
table[columns].round(4).to_csv(FOLDER / "bias.csv", index=False)
figure = results.plot.lines("median_bias", "contextual", "sampling_ratio", where={"clusters": 200})
figure.save(FOLDER / "bias.png")
