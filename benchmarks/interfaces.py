"""Time whole commands for each kind of model, at a usual size and at ten times as many units.

python benchmarks/interfaces.py [ordinal bayes ...]

The studies are in interfaces.toml. Times are CPU times, with compiled kernels in the cache.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
import timeit
import tomllib
from pathlib import Path
from typing import Any

import tomli_w
from common import SIMSTUDY, machine, measure

STUDIES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
SCALES = (1, 10)
HEADER = "| Study | Rows | Warm fit | `fit` | Replications | `run` | `summary` | `report` | MB |"


def design_of(name: str, scale: int) -> dict[str, Any]:
    study = STUDIES[name]
    return {
        "seed": 1,
        "replications": study["replications"],
        "grid": {"scale": scale},
        "populations": {"p": study["population"]},
        "models": {"m": study["model"]},
    }


def model_of(name: str) -> tuple[str, dict[str, Any]]:
    """Return a study's syntax or preset, and its other settings."""
    settings = dict(STUDIES[name]["model"])
    return settings.pop("syntax", None) or settings.pop("preset"), settings


def prepare(name: str, scale: int, folder: Path) -> None:
    """Write a study's design, a data set and the time of its fit, and so compile its kernels."""
    import simstudy

    folder.mkdir()
    (folder / "design.toml").write_text(tomli_w.dumps(design_of(name, scale)))
    first = simstudy.run(folder / "design.toml", folder / "first", 1, 1, progress=False)
    data = first.data(1)
    data.to_csv(folder / "data.csv", index=False)
    model, settings = model_of(name)
    fit = timeit.Timer(lambda: simstudy.fit(model, data, **settings), timer=time.process_time)
    seconds = fit.timeit(1)
    if seconds < 0.5:
        seconds = min(fit.repeat(2, 1))
    (folder / "warm.json").write_text(json.dumps([len(data), seconds]))


def command(*arguments: object) -> tuple[float, float]:
    """Return a command's CPU seconds, and its peak memory in MB."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    memory = measure(*SIMSTUDY, *arguments)[1]
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, memory


def row(name: str, folder: Path) -> list[str]:
    rows, warm = json.loads((folder / "warm.json").read_text())
    model, settings = model_of(name)
    options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    out = folder / "results"
    found = [
        command("fit", model, folder / "data.csv", *options),
        command("run", folder / "design.toml", "--out", out, "--workers", 1),
        command("summary", out, "--table", "performance"),
        command("report", out),
    ]
    fit, *study = (f"{seconds:.1f} s" for seconds, _ in found)
    milliseconds = f"{1e3 * warm:,.{1 if warm < 0.01 else 0}f} ms"
    replications, memory = STUDIES[name]["replications"], max(memory for _, memory in found)
    return [f"`{name}`", f"{rows:,}", milliseconds, fit, str(replications), *study, f"{memory:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(STUDIES)}; by default all")
    parser.add_argument("--prepare", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(STUDIES):
        parser.error(f"there is no study {', '.join(sorted(unknown))}")
    cases = [(name, scale) for name in arguments.names or STUDIES for scale in SCALES]
    if arguments.prepare:
        for name, scale in cases:
            prepare(name, scale, arguments.prepare / f"{name}{scale}")
        return
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    print(machine())
    print(f"--help: {min(command('--help')[0] for _ in range(3)):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        # This process stays small, since a child's peak memory is never below its parent's.
        measure(sys.executable, __file__, *arguments.names, "--prepare", folder)
        print(HEADER, "|---" * (HEADER.count("|") - 1) + "|", sep="\n")
        for name, scale in cases:
            print(f"| {' | '.join(row(name, Path(folder, f'{name}{scale}')))} |", flush=True)


if __name__ == "__main__":
    main()
