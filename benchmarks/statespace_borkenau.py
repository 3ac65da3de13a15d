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
    there = peer.smooth(ours["est"].to_numpy(), cov_type="approx")
    onward, afresh = (peer.maximum(start).llf - loglik for start in (there.params, None))
    # On the boundary our errors respect the constraint, and statsmodels' do not.
    errors = np.abs(there.bse / ours["se"] - 1).max() if fit.status == "ok" else np.nan
    print(
        f"{', '.join(factors)}: {fit.status}, log-likelihood {loglik:.4f}. statsmodels differs by "
        f"{there.llf - loglik:.0e} there, by {onward:.0e} after going on from there, and by "
        f"{afresh:.0e} from its own start; standard errors by {errors:.0e} at most."
    )
    is_highest = abs(there.llf - loglik) < 1e-6 and max(onward, afresh) < 1e-5
    return fit.converged and is_highest and not errors > 1e-4


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    groups = json.loads((folder / "facts.json").read_text())["item_groups"]
    series = pd.read_csv(folder / "data.csv")
    with one_thread():
        choices = [*combinations(groups, 1), *combinations(groups, 2), tuple(groups)]
        confirmed = [confirm(series, {name: groups[name] for name in names}) for names in choices]
    print(f"{sum(confirmed)} of {len(confirmed)} maxima confirmed")
    sys.exit(not all(confirmed))
