"""A cluster-randomised trial, and two tests of its effect: on rows, and on cluster means."""

import numpy as np
import pandas as pd
from scipy import special


def draw(
    rng: np.random.Generator, clusters: int, size: int, icc: float, effect: float
) -> pd.DataFrame:
    cluster = np.repeat(np.arange(clusters), size)
    treated = cluster % 2
    level = rng.normal(0, icc**0.5, clusters)[cluster]
    y = effect * treated + level + rng.normal(0, (1 - icc) ** 0.5, len(cluster))
    return pd.DataFrame({"cluster": cluster, "treated": treated, "y": y})


def t_test(data: pd.DataFrame, on_means: bool) -> dict:
    y, treated = data["y"].to_numpy(), data["treated"].to_numpy()
    if on_means:
        cluster = data["cluster"].to_numpy()
        y, treated = (np.bincount(cluster, x) / np.bincount(cluster) for x in (y, treated))
    a, b = y[treated == 1], y[treated == 0]
    df = len(y) - 2
    est = a.mean() - b.mean()
    se = np.sqrt((len(a) * a.var() + len(b) * b.var()) / df * (1 / len(a) + 1 / len(b)))
    margin, pvalue = special.stdtrit(df, 0.975) * se, 2 * special.stdtr(df, -abs(est / se))
    return {
        "estimates": {"effect": (est, se, est - margin, est + margin, pvalue)},
        "tests": {"effect": {"statistic": est / se, "df": df, "pvalue": pvalue}},
    }
