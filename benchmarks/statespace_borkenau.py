"""Fit Borkenau and Ostendorf's series of one person, and let statsmodels confirm each maximum.

python benchmarks/statespace_borkenau.py FOLDER    (with data.csv, and item_groups in facts.json)
"""

import json
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from statespace_peer import FactorVar, syntax

import simstudy
from simstudy.numerics.threads import one_thread


def confirm(data: pd.DataFrame, factors: dict[str, list[str]]) -> bool:
    fit = simstudy.fit(syntax(factors), data, engine="statespace", time="day", std_lv=True)
    peer, loglik = FactorVar(data, factors), fit.statistics["loglik"]
    ours = fit.parameters.set_index("parameter").loc[peer.param_names]
    there = peer.loglike(ours["est"].to_numpy()) - loglik
    onward, afresh = peer.maximum(ours["est"].to_numpy(), "approx"), peer.maximum()
    errors = np.abs(onward.bse / ours["se"] - 1).max()
    print(
        f"{', '.join(factors)}: {fit.status}, log-likelihood {loglik:.4f}. statsmodels differs by "
        f"{there:.0e} there, by {onward.llf - loglik:.0e} after going on from there, and by "
        f"{afresh.llf - loglik:.0e} from its own start; standard errors by {errors:.0e} at most."
    )
    return (
        fit.converged
        and abs(there) < 1e-5
        and max(onward.llf, afresh.llf) < loglik + 1e-4
        and errors < 1e-3
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    groups = json.loads((folder / "facts.json").read_text())["item_groups"]
    series = pd.read_csv(folder / "data.csv")
    with one_thread():
        choices = [*combinations(groups, 1), *combinations(groups, 2), tuple(groups)]
        confirmed = [confirm(series, {name: groups[name] for name in names}) for names in choices]
    print(f"{sum(confirmed)} of {len(confirmed)} maxima confirmed")
    sys.exit(not all(confirmed))
