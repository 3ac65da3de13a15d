"""Time a study in simstudy and in lavaan, one after the other, and compare their answers.

python benchmarks/headline.py --rscript PATH [--design FILE] [--compared 50] [--keep DIR]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from common import HEADLINE, ONE_THREAD, machine, measure, stopwatch

import simstudy

TINY_SLOPE = 1e-4  # of lavaan's fit function, which is minus the log-likelihood per row
SLACK = 1e-4  # in the log-likelihood
TIMED_RUN = """
import sys, time, simstudy
design, folder = sys.argv[1:]
simstudy.run(design, folder + "_warm", workers=1, replications=1, progress=False)
started = time.perf_counter()
simstudy.run(design, folder, workers=1, progress=False)
print(time.perf_counter() - started)
"""


def first_progress(
    design: Path, folder: Path, python: str = sys.executable, environment: dict | None = None
) -> float:
    """Return the seconds from starting the command until it reports a finished fit."""
    command = [python, "-P", "-m", "simstudy", "run", design, "--out", folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        with stopwatch() as seconds:
            next(line for line in process.stderr if re.match(r"[\d,]+ of [\d,]+ fits", line))
        process.terminate()
    return seconds[0]


def fit_in_lavaan(
    results: simstudy.Results, count: int, rscript: str, folder: Path
) -> pd.DataFrame:
    """Return our fits of each cell's first replications, with lavaan's beside them."""
    folder.mkdir()
    cells, files = results.cells.drop(columns=["cell", "cluster_n"]), []
    for number, cell in enumerate(cells.to_dict("records")):
        for replication in range(1, count + 1):
            data, name = results.data(replication, **cell), f"data_{number}_{replication}.csv"
            data.to_csv(folder / name, index=False)
            files.append(cell | {"replication": replication, "file": name})
    for name, syntax in results.syntax(**cell).items():
        (folder / f"{name}.lav").write_text(syntax + "\n")
    script = Path(__file__).with_name("lavaan.R")
    subprocess.run([rscript, script, folder], check=True, env=os.environ | ONE_THREAD)
    theirs = pd.read_csv(folder / "lavaan.csv").merge(pd.DataFrame(files))
    regular = results.tests.query("test == 'chisq'")[[*cells, "replication", "model", "nonregular"]]
    return results.fits.merge(theirs).merge(regular)


def report_agreement(both: pd.DataFrame, keys: list[str]) -> None:
    both["ours"] = both["status"].isin(["ok", "boundary", "inadmissible"])
    both["maximum"] = (both["slope"] < TINY_SLOPE) & (both["curvature"] > 0)
    both["gain"] = both["loglik"] - both["loglik_lavaan"]
    both["matched"] = both["maximum"] & both["ours"] & (both["gain"] > -SLACK)
    table = both.groupby([*keys, "model"], sort=False).agg(
        identified=("nonregular", lambda flags: not flags.any()),
        lavaan_s=("seconds", "mean"),
        lavaan_converged=("converged", "sum"),
        ours_converged=("ours", "sum"),
        lavaan_maxima=("maximum", "sum"),
        matched=("matched", "sum"),
    )
    table["share"] = table["matched"] / table["lavaan_maxima"]
    print(table.reset_index().to_string(index=False, float_format="{:.2f}".format))
    for identified, rows in table.groupby("identified"):
        print(
            f"{'Identified' if identified else 'Unidentified'} cells: we reach "
            f"{rows['matched'].sum()} of lavaan's {rows['lavaan_maxima'].sum()} maxima."
        )
    if len(rest := both[both["maximum"] & ~both["matched"]]):
        shown = [*keys, "model", "replication", "status", "gain", "curvature"]
        print("The rest (gain is our log-likelihood less lavaan's):")
        print(rest[shown].to_string(index=False, float_format="{:.2g}".format))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--design", type=Path, default=HEADLINE)
    parser.add_argument("--compared", type=int, default=50, help="data sets per cell for lavaan")
    parser.add_argument("--keep", type=Path, help="a CSV file for the fits of both programs")
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ["NUMBA_CACHE_DIR"] = str(scratch / "compiled")
        cold, warm = (first_progress(arguments.design, scratch / name) for name in ("cold", "warm"))
        print(f"First progress: {cold:.1f} s with compiling, {warm:.1f} s without.")

        _, memory, output = measure(
            sys.executable, "-c", TIMED_RUN, arguments.design, scratch / "run"
        )
        results = simstudy.load(scratch / "run")
        ours = float(output) / len(results.fits)
        print(
            f"simstudy: {len(results.fits):,} fits, {1e6 * ours:.0f} us a fit, {memory:.0f} MB.",
            flush=True,
        )

        both = fit_in_lavaan(results, arguments.compared, arguments.rscript, scratch / "lavaan")
        theirs = both["seconds"].mean()
        print(f"lavaan {both['version'][0]}: {len(both):,} fits, {theirs:.2f} s a fit.")
        print(f"simstudy fits {theirs / ours:,.0f} times as many a second.\n")
        report_agreement(both, list(results.cells.columns.drop(["cell", "cluster_n"])))
        if arguments.keep:
            both.to_csv(arguments.keep, index=False)


if __name__ == "__main__":
    main()
