"""Coverage and bias with 80 persons and 25 occasions, under the default priors."""

import argparse
import tempfile
import tomllib
from pathlib import Path

from dsem import CENTRAL, MODEL

import simstudy

DESIGN = Path(__file__).parents[1] / "designs" / "location_scale.toml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--central", action="store_true", help="two series, in place of one")
    options = parser.parse_args()
    design = tomllib.loads(DESIGN.read_text()) | {"grid": {"subjects": 80, "occasions": 25}}
    if options.central:
        design["populations"]["diary"]["syntax"] = CENTRAL
        design["models"]["location_scale"] |= MODEL | {"ess": 100, "rhat": 1.05}
    with tempfile.TemporaryDirectory() as folder:
        results = simstudy.run(design, folder, replications=options.replications, workers=1)
        table = results.performance()
    columns = ["parameter", "n", "true", "bias", "bias_mcse", "coverage", "coverage_mcse"]
    print(table[columns].round(4).to_string(index=False))
    print(
        f"{table.coverage.between(0.92, 0.98).sum()} of {len(table)} cover 92 to 98%; "
        f"{(table.coverage < 0.92).sum()} less. The mean is {table.coverage.mean():.1%}."
    )


if __name__ == "__main__":
    main()
