"""Compare dsem posteriors with the Mplus output of Hamaker and of McNeish and Hamaker (2020).

FOLDER holds hamaker_dsem, hamaker_one_person and mcneish_hamaker, with data.csv and facts.json.
Published figures are rounded, so half a unit of their last digit is allowed for.
"""

import argparse
import json
import re
import time
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

import simstudy

SHARED = "level: 1\ncl ~ lag(cl) + te\nte ~ lag(te) + lag(cl)\n"
SLOPES = """level: 1
cl ~ rv("phicl")*lag(cl) + rv("betacl")*te
te ~ rv("phite")*lag(te) + rv("betate")*lag(cl)
"""
VARIANCES = SLOPES + 'cl ~~ rv("logvcl")*cl\nte ~~ rv("logvte")*te\n'
EFFECTS = "cl + te + phicl + betacl + phite + betate + logvcl + logvte"
URGE = 'level: 1\nurge ~ rv("phi")*lag(urge) + rv("beta")*dep\nlevel: 2\n' + "\n".join(
    f"{a} ~~ 0*{b}" for a, b in combinations(("urge", "dep", "phi", "beta"), 2)
)
SHOWN = ["mplus_median", "est", "mplus_lower", "lower", "mplus_upper", "upper"]
MODELS = {
    "model1_random_means": SHARED + "level: 2",
    "model2_random_slopes": SLOPES + "level: 2",
    "model3_random_log_variances": VARIANCES + "level: 2",
    "model6_predictor_and_outcome": VARIANCES + f"level: 2\n{EFFECTS} ~ n\nrs ~ {EFFECTS} + n",
    "bivariate": "y ~ lag(y) + x\nx ~ lag(y) + lag(x)",
    "ar1_with_covariate": URGE,
}


def compare(ours: pd.DataFrame, published: dict[str, dict[str, float]], title: str) -> None:
    theirs = pd.DataFrame(published).T.rename(lambda name: re.sub(r"(\w+)_lag1", r"lag(\1)", name))
    both = theirs.add_prefix("mplus_").join(ours.set_index("parameter"))
    assert both.est.notna().all(), both[both.est.isna()].index
    if "mplus_sd" not in both:
        print(both[SHOWN].round(3))
        return
    both["gap"] = np.maximum((both.est - both.mplus_median).abs() - 5e-4, 0) / both.mplus_sd
    both["sd_gap"] = np.maximum((both.se - both.mplus_sd).abs() - 5e-4, 0) / both.mplus_sd
    beyond = both[(both.gap > 0.25) | (both.sd_gap > 0.15)]
    print(
        f"  {title}: {len(both) - len(beyond)} of {len(both)} within 0.25 SD and 15%; largest gaps "
        f"{both.gap.max():.2f} SD and {both.sd_gap.max():.0%}"
    )
    if len(beyond):
        print(beyond[[*SHOWN, "mplus_sd", "se", "gap"]].round(3).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prior", default="flat")
    parser.add_argument("--only", default="", help="a part of a fit's name")
    parser.add_argument("--ess", type=int, default=1000)
    options = parser.parse_args()
    for name in ("hamaker_dsem", "hamaker_one_person", "mcneish_hamaker"):
        for published in json.loads((options.folder / name / "facts.json").read_text())["fits"]:
            if published["name"] not in MODELS or options.only not in published["name"]:
                continue
            data = pd.read_csv(options.folder / name / "data.csv")
            subject, values = published["options"].get("cluster"), published["values"]
            for column in published["options"].get("center_grand_mean", ()):
                data[column] -= data.groupby(subject)[column].first().mean()
            started = time.process_time()
            settings = {"subject": subject, "prior": options.prior, "ess": options.ess}
            fit = simstudy.fit(MODELS[published["name"]], data, engine="dsem", **settings)
            print(
                f"{published['name']}: {fit.status} after {fit.statistics['iterations']} "
                f"iterations, {time.process_time() - started:.1f} s. {fit.message}"
            )
            compare(fit.parameters, values["estimates"], "estimates")
            if "standardized_within" in values:
                compare(fit.standardized(), values["standardized_within"], "standardised")


if __name__ == "__main__":
    main()
