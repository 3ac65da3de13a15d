"""Set fits of published mixed models beside the published figures.

python benchmarks/mixed_published.py FOLDER...    each holds data.csv and facts.json
"""

import json
import sys
from pathlib import Path

import pandas as pd

import simstudy


def parameter_name(published: str) -> str:
    terms, _, level = published.partition("|")
    first, _, second = terms.partition("~~")
    if not level:
        return "var(Residual)" if published == "Residual" else published
    return f"var({first}|{level})" if first == second else f"cov({first},{second}|{level})"


def main() -> None:
    for folder in map(Path, sys.argv[1:]):
        data = pd.read_csv(folder / "data.csv")
        for case in json.loads((folder / "facts.json").read_text())["fits"]:
            fit = simstudy.fit(case["model"], data, engine="mixed", **case["options"])
            values, ours = case["values"], fit.parameters.set_index("parameter")
            rows = [(k, values[k], fit.statistics[k]) for k in values if k in fit.statistics]
            for name, figures in values.get("estimates", {}).items():
                own = ours.loc[parameter_name(name)]
                rows += [(f"{own.name} {k}", figures[k], own[k]) for k in figures if k in own]
            print(f"\n{folder.name}, {case['name']} ({case['program']}): {fit.status}")
            for name, published, got in rows:
                print(f"  {name:<44}{published:>13}{got:>14.6f}")


if __name__ == "__main__":
    main()
