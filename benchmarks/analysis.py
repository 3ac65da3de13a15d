"""Time performance() over 50 million estimate rows, and the flagship study's report.

    python benchmarks/analysis.py [--flagship results/shared_vs_configural]

The rows are random numbers written through the store, and take 2 GB of temporary disk space.
Without --flagship, that study is run first. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import SIMSTUDY, machine, measure

FLAGSHIP = Path(__file__).parents[1] / "designs" / "shared_vs_configural.toml"
MODELS, PARAMETERS, ROWS = 5, 25, 50_000_000
BLOCK = 4000  # replications in a part, which then has the 500,000 rows that a run saves at a time
SUMMARISE = "import simstudy, sys; print(simstudy.load(sys.argv[1]).performance().n.sum())"


def write_rows(folder: Path, cells: int) -> None:
    from simstudy.core import BatchFit, Estimates, Outcome, Span, Texts, Truth
    from simstudy.design.resolve import resolve
    from simstudy.store.folder import open_for
    from simstudy.store.parts import write_outcomes

    replications = ROWS // (cells * MODELS * PARAMETERS)
    design = {
        "seed": 1,
        "replications": replications,
        "grid": {"clusters": range(50, 50 + cells), "cluster_size": 10},
        "populations": {"main": {"preset": "configural"}},
        "models": {f"m{i}": {"preset": "configural"} for i in range(MODELS)},
    }
    rng, names = np.random.default_rng(1), tuple(f"p{i}" for i in range(PARAMETERS))

    def fits(count: int) -> BatchFit:
        est, se, pvalue = rng.uniform(0.1, 0.9, (3, count, PARAMETERS))
        estimates = Estimates(names, est, se, est - 2 * se, est + 2 * se, pvalue)
        return BatchFit(np.zeros(count, int), Texts.none(count), Texts.none(count), {}, estimates)

    for cell in open_for(folder, resolve(design)).study.cells:
        truths = dict.fromkeys(cell.models, Truth(dict.fromkeys(names, 0.5)))
        for first in range(1, replications + 1, BLOCK):
            own = range(first, min(first + BLOCK, replications + 1))
            fitted = {name: fits(len(own)) for name in cell.models}
            write_outcomes(folder, [Outcome([Span(cell.key, own, cell.units, truths)], fitted, {})])


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flagship", type=Path, help="a finished run of the flagship study")
    parser.add_argument("--cells", type=int, default=200, help="a divisor of 400,000")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(Path(scratch, "rows"), options.cells)
        seconds, megabytes, output = measure(sys.executable, "-c", SUMMARISE, Path(scratch, "rows"))
        print(
            f"performance() over {int(output):,} rows in {options.cells} cell(s): {seconds:.1f} s "
            f"(target 30), {megabytes:.0f} MB (target 1000)"
        )
        met = int(output) == ROWS and seconds < 30 and megabytes < 1000
        folder = options.flagship or Path(scratch, "flagship")
        if options.flagship is None:
            measure(*SIMSTUDY, "run", FLAGSHIP, "--out", folder)
        _, _, headline = measure(*SIMSTUDY, "status", folder)
        page = Path(scratch, "report.html")
        seconds, megabytes, _ = measure(*SIMSTUDY, "report", folder, "--out", page)
        print(
            f"{headline}Its report: {seconds:.1f} s (target 20), {megabytes:.0f} MB, in a file of "
            f"{page.stat().st_size / 1e6:.1f} MB"
        )
    return met and seconds < 20


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
