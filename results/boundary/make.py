"""Write this study's tables and figure from its stored results.

simstudy run designs/boundary.toml && python results/boundary/make.py
"""

from pathlib import Path

import simstudy

FOLDER = Path(__file__).parent

results = simstudy.load(FOLDER)
for table in ("convergence", "rejection"):
    (FOLDER / f"{table}.csv").write_text(results.summary(table, "csv"), encoding="utf-8")
statistics = results.test_statistics(where={"test": "chisq"})
columns = ["between_residual", "clusters", "model", "df", "statistic_mean", "statistic_variance"]
statistics[columns].round(3).to_csv(FOLDER / "chisq.csv", index=False)

# Each EM fit beside Newton's fit of the same model to the same data.
keys = ["between_residual", "clusters", "replication"]
em, newton = (results.fits.query(f"model == '{model}'") for model in ("em", "bounded"))
both = em.merge(newton, on=keys, suffixes=("_em", "_newton"))
both["shortfall"] = both["loglik_newton"] - both["loglik_em"]
both.groupby(["between_residual", "status_em"], observed=True).agg(
    fits=("shortfall", "size"),
    median_iterations_em=("iterations_em", "median"),
    median_iterations_newton=("iterations_newton", "median"),
    median_shortfall=("shortfall", "median"),
    largest_shortfall=("shortfall", "max"),
).round(4).to_csv(FOLDER / "em.csv")

models = ["free", "free_psd", "bounded", "bounded_unrestricted"]
shown = {"between_residual": 0, "clusters": 200, "model": models, "test": "chisq"}
results.plot.qq(where=shown).save(FOLDER / "chisq.png")
