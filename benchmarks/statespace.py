"""Time the `statespace` engine beside statsmodels, and as items, days and subjects grow.

python benchmarks/statespace.py [--items-only]
"""

import resource
import sys
import tempfile
import time

import numpy as np
from common import machine, stopwatch
from statespace_peer import FactorVar, syntax

import simstudy
from simstudy.numerics.threads import one_thread

FACTORS = {f: [f"{f}{i}" for i in range(1, 7)] for f in "ea"}
POPULATION = "\n".join(
    [
        *(f"{f} =~ {' + '.join(f'0.8*{item}' for item in own)}" for f, own in FACTORS.items()),
        *(f"{item} ~~ 0.5*{item}; {item} ~ 3*1" for own in FACTORS.values() for item in own),
        "e ~ 0.5*lag(e) + 0.2*lag(a); a ~ 0.3*lag(a); e ~~ 0.3*a",
    ]
)
MODEL = {"engine": "statespace", "syntax": syntax(FACTORS), "std_lv": True}
LADDER = ("configural", "weak", "strong", "strict", "ergodic")
PEER_FITS = 10


def ours(
    folder: str, replications: int, models: dict, **population: float
) -> tuple[float, simstudy.Results]:
    """Return the seconds of one replication, with drawing and writing, and the results."""
    design = {
        "seed": 7,
        "populations": {"diary": {"engine": "statespace", "syntax": POPULATION, **population}},
        "models": models,
    }
    for count in (2, replications):  # the first run warms up
        with stopwatch() as seconds:
            out = tempfile.mkdtemp(dir=folder)
            results = simstudy.run(design, out, replications=count, workers=1, progress=False)
    return seconds[0] / replications, results


def beside_statsmodels(folder: str, title: str, target: int, **holes: float) -> None:
    each, results = ours(folder, 3000, {"var1": MODEL}, occasions=90, **holes)
    converged = results.convergence()["converged"].item()
    print(f"{title}: {1000 * each:.2f} ms a fit, {converged:.1%} converged")
    data = [results.data(r + 1) for r in range(PEER_FITS)]
    FactorVar(data[0], FACTORS).maximum()
    for errors, name in (("approx", "observed-information"), ("opg", "outer-product")):
        with stopwatch() as seconds:
            peers = [FactorVar(frame, FACTORS).maximum(errors=errors) for frame in data]
            assert all(np.isfinite(peer.bse).all() for peer in peers)
        gaps = results.fits.sort_values("replication")["loglik"][:PEER_FITS] - [
            p.llf for p in peers
        ]
        print(
            f"  statsmodels with {name} errors: {seconds[0] / PEER_FITS:.2f} s; ratio "
            f"{seconds[0] / PEER_FITS / each:.0f} (target {target}); our log-likelihood is higher "
            f"by {gaps.min():.1e} to {gaps.max():.1e}"
        )


def growth(
    folder: str,
    title: str,
    models: dict,
    key: str,
    sizes: tuple[int, int],
    work: int,
    **population: float,
) -> None:
    runs = [ours(folder, work // size, models, **population, **{key: size}) for size in sizes]
    (small, _), (large, results) = runs
    print(
        f"{title}, {sizes[0]} and {sizes[1]} {key}: {1000 * small:.1f} and "
        f"{1000 * large:.1f} ms; ratio {large / small:.1f} "
        f"(target at most {sizes[1] / sizes[0]:g}); "
        f"{results.convergence()['converged'].min():.1%} converged"
    )


def many_items(folder: str) -> None:
    """Time a study's first replication, with its true values, and then one fit."""
    for items in (15, 15, 48, 150):  # the first warms up
        own = {f: [f"{f}{i}" for i in range(items // 3)] for f in "eaf"}
        lines = (f"{f} =~ 0.8*{' + 0.8*'.join(own[f])}; {f} ~ 0.4*lag({f})" for f in own)
        population = {"syntax": "\n".join(lines), "occasions": 200, "missing": 0.1}
        design = {
            "seed": 7,
            "populations": {"diary": {"engine": "statespace", **population}},
            "models": {"var1": MODEL | {"syntax": syntax(own)}},
        }
        started = time.process_time()
        results = simstudy.run(design, tempfile.mkdtemp(dir=folder), 1, 1, progress=False)
        study = time.process_time() - started
        data = results.data(1)
        started = time.process_time()
        status = simstudy.fit(syntax(own), data, engine="statespace", std_lv=True).status
        print(
            f"{items} items: {study:.2f} s for a study of one replication, and "
            f"{time.process_time() - started:.3f} s for a fit ({status}); at most "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB so far"
        )


def main() -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as folder, one_thread():
        many_items(folder)
        if "--items-only" in sys.argv:
            return
        beside_statsmodels(folder, "12 items, VAR(1), 90 days", 200)
        beside_statsmodels(folder, "With 10% of items missing", 100, missing=0.1)
        growth(folder, "Complete", {"var1": MODEL}, "occasions", (90, 900), 180_000)
        growth(folder, "10% missing", {"var1": MODEL}, "occasions", (90, 900), 90_000, missing=0.1)
        rungs = {rung: MODEL | {"invariance": rung} for rung in LADDER}
        growth(folder, "The whole ladder", rungs, "subjects", (3, 30), 1800, occasions=90)


if __name__ == "__main__":
    main()
