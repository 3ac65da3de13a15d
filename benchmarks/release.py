"""Time this checkout beside another installation of simstudy, in turns.

python benchmarks/release.py PYTHON [--turns 3]

PYTHON is that of an environment with the other version, such as the last release.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import HEADLINE, machine
from headline import TIMED_RUN, first_progress

FLAGSHIP = Path(__file__).parents[1] / "designs/shared_vs_configural.toml"
FITS = 120_000  # of the headline work


def first_result(python: str, scratch: Path) -> float:
    """Return the flagship's seconds to its first finished fit, with nothing compiled."""
    cold = os.environ | {"NUMBA_CACHE_DIR": str(scratch / "compiled")}
    return first_progress(FLAGSHIP, scratch / "first", python=python, environment=cold)


def headline(python: str, scratch: Path) -> float:
    """Return the microseconds of a fit."""
    command = [python, "-P", "-c", TIMED_RUN, HEADLINE, scratch / "run"]
    return 1e6 * float(subprocess.run(command, check=True, capture_output=True).stdout) / FITS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    print(machine())
    for measure, unit in ((headline, "us a fit"), (first_result, "s")):
        found: dict[str, list[float]] = {arguments.python: [], sys.executable: []}
        for _ in range(arguments.turns):
            for python, times in found.items():
                with tempfile.TemporaryDirectory() as scratch:
                    times.append(round(measure(python, Path(scratch)), 1))
        theirs, ours = found.values()
        ratio = statistics.median(theirs) / statistics.median(ours)
        print(f"{measure.__name__}: {ours} {unit} against {theirs}: {ratio:.2f} times", flush=True)


if __name__ == "__main__":
    main()
