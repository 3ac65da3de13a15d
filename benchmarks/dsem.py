"""Time the dsem sampler against NumPyro's NUTS on the central case, and as the series grow."""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from common import ONE_THREAD, machine, stopwatch
from dsem_calibration import CASES

import simstudy
from simstudy.engines import dsem
from simstudy.engines.dsem.sampler.chain import Chain
from simstudy.numerics.mcmc.chains import sample_posterior
from simstudy.numerics.mcmc.diagnostics import diagnose

MODEL = {"syntax": CASES["central"].syntax}
CENTRAL = (
    MODEL["syntax"].split("level: 2")[0]
    + """level: 2
    a11 + a22 ~ 0.3*1; a12 + a21 ~ 0.1*1
    a11 ~~ 0.02*a11; a22 ~~ 0.02*a22; a12 ~~ 0.01*a12; a21 ~~ 0.01*a21
    v1 ~~ 0.25*v1; v2 ~~ 0.25*v2; y1 ~~ 0.3*y2
    o1 ~ 0.3*y1 + 1*a11 + 0.5*v1; o2 ~ 0.3*y2 + 0.5*v2
    """
)
POPULATION = {"syntax": CENTRAL, "subjects": 100, "occasions": 100}
XLA = {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false"}


def warm_chains(occasions: int) -> tuple[list[Chain], dict[str, np.ndarray]]:
    """Return chains after warm-up on one data set, and its columns by person and occasion."""
    rng = np.random.default_rng(1)
    batch = dsem.population(POPULATION | {"occasions": occasions}).draw([rng])
    model = dsem.estimator(MODEL, batch.columns)
    chains = model.start(batch, 0, rng)[1]
    for chain in chains:
        chain.advance(model.settings.warmup)
    return chains, {name: batch.numbers(name).reshape(-1, occasions) for name in batch.columns}


def timed_draws(chains: list[Chain], sweeps: int) -> tuple[np.ndarray, float]:
    started = time.process_time()
    held = np.stack([chain.advance(sweeps) for chain in chains], axis=1)
    return held, time.process_time() - started


def versus(names: Sequence[str], ours: np.ndarray, seconds: float, file: Path) -> str:
    """Compare draws, and their least bulk ESS a second, with those that NUTS saved."""
    found = np.load(file)
    theirs = np.array([found[name] for name in names])[:, None]
    rate, size = diagnose(ours).ess_bulk.min() / seconds, diagnose(theirs).ess_bulk.min()
    peer, sd = size / found["seconds"], ours.std(axis=(1, 2))
    gap = np.abs(np.median(theirs, axis=(1, 2)) - np.median(ours, axis=(1, 2))) / sd
    return (
        f"least bulk ESS {size:.0f}, or {peer:.0f} a second, against simstudy's {rate:.0f}. Ratio "
        f"{rate / peer:.1f}, target 10. The {len(names)} medians agree to {gap.max():.2f} SD, and "
        f"SDs to {np.abs(theirs.std(axis=(1, 2)) / sd - 1).max():.0%}."
    )


def against_nuts(python: str, folder: Path, variants: list[list[str]]) -> None:
    chains, data = warm_chains(100)
    ours, seconds = timed_draws(chains, 5000)
    outcomes = [data["o1"][:, 0], data["o2"][:, 0]]
    structure, precision = chains[0].structure, chains[0].prior.precision
    sds = {r.name: precision[structure.cell(r)] ** -0.5 for r in structure.free if r.op == "~"}
    np.savez(folder / "data.npz", y=[data["y1"], data["y2"]], outcomes=outcomes, **sds)
    script = Path(__file__).with_name("dsem_numpyro.py")
    for flags in variants:
        command = [python, script, folder / "data.npz", folder / "nuts.npz", *flags]
        subprocess.run(command, check=True, env=os.environ | ONE_THREAD | XLA)
        found = versus([row.name for row in structure.free], ours, seconds, folder / "nuts.npz")
        print(f"NUTS on {'cross-products' if flags else 'rows'}: {found}")


def several_series(counts: Sequence[int] = (1, 2, 3)) -> None:
    """Time a VAR(1) in which every mean, slope and log variance is random, and all covary."""
    for count in counts:
        pairs = [(j, k) for j in range(count) for k in range(count)]
        within = [f'y{j} ~ rv("a{j}{k}")*lag(y{k})' for j, k in pairs]
        within += [f'y{j} ~~ rv("v{j}")*y{j}' for j in range(count)]
        between = [f"a{j}{k} ~ {0.1 + 0.2 * (j == k)}*1; a{j}{k} ~~ 0.01*a{j}{k}" for j, k in pairs]
        between += [f"v{j} ~~ 0.25*v{j}" for j in range(count)]
        head = "\n".join(["level: 1", *within, "level: 2\n"])
        rng = np.random.default_rng(1)
        batch = dsem.population(POPULATION | {"syntax": head + "\n".join(between)}).draw([rng])
        model = dsem.estimator({"syntax": head + "y0 ~~ y0"}, batch.columns)
        chains = model.start(batch, 0, rng)[1]
        started = time.process_time()
        sweeps = sample_posterior(chains, model.names, model.settings).sweeps
        seconds = time.process_time() - started
        print(
            f"{count} series, {len(model.names)} parameters: {seconds:.2f} s a fit, of {sweeps} "
            f"sweeps at {1e6 * seconds / sweeps / len(chains):.0f} microseconds"
        )


def whole_fits(folder: Path, count: int = 10) -> None:
    design = {
        "seed": 1,
        "replications": count,
        "populations": {"central": POPULATION | {"engine": "dsem"}},
        "models": {"central": MODEL | {"engine": "dsem"}},
    }
    with stopwatch() as seconds:
        results = simstudy.run(design, folder / "study", workers=1, progress=False)
    ess = results.indices.query("index == 'ess_bulk'").value.sum()
    print(
        f"simstudy.run, with drawing, warm-up, diagnostics and writing: {seconds[0] / count:.2f} s "
        f"a fit, least bulk ESS {ess / seconds[0]:.0f} a second"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="an interpreter that has NumPyro")
    parser.add_argument("--rows-only", action="store_true", help="skip NUTS on cross-products")
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(machine())
    for occasions in (25, 100, 1000, 10_000):
        seconds = timed_draws(warm_chains(occasions)[0], 1000)[1]
        print(f"{occasions:>6} occasions: {seconds / 4000 * 1e6:.0f} microseconds a sweep")
    several_series()
    with tempfile.TemporaryDirectory() as folder:
        whole_fits(Path(folder))
        if options.python:
            variants = [[]] if options.rows_only else [[], ["--products"]]
            against_nuts(options.python, Path(folder), variants)


if __name__ == "__main__":
    main()
