"""Results folders with chosen numbers in them, written through the store without any fitting."""

import numpy as np
from scipy import stats

import simstudy
from simstudy.core import BatchFit, Estimates, Outcome, Span, Status, Test, Texts, Truth
from simstudy.design.resolve import resolve
from simstudy.store.folder import open_for
from simstudy.store.parts import write_outcomes


def never_called(rng, **settings):
    raise AssertionError("a summary ran the user's code")


def never_fitted(data, **settings):
    raise AssertionError("a summary ran the user's code")


def fits(est=None, se=0.2, status="ok", statistic=None, df=3, indices=None, **measures):
    """Return fits from estimates by parameter, with normal intervals and a chi-square test."""
    est = est or {}
    count = next(len(x) for x in (*est.values(), statistic, *measures.values()) if x is not None)
    values = np.array(list(est.values()), float).reshape(-1, count).T
    se = np.broadcast_to(np.reshape(se, (-1, 1)), values.shape).astype(float)
    margin, pvalue = stats.norm.ppf(0.975) * se, 2 * stats.norm.sf(np.abs(values / se))
    tests = {}
    if statistic is not None:
        statistic = np.array(statistic, float)
        p = stats.chi2.sf(statistic, df)
        tests["chisq"] = Test(statistic, np.full(count, float(df)), p, Texts.none(count))
    return BatchFit(
        np.array([Status[name] for name in np.broadcast_to(status, count)]),
        Texts.none(count),
        Texts.none(count),
        {name: np.array(value, float) for name, value in measures.items()},
        Estimates(tuple(est), values, se, values - margin, values + margin, pvalue),
        tests,
        {name: np.array(value, float) for name, value in (indices or {}).items()},
    )


def folder_of(path, make, replications, grid=None, models=("m",), parts=1):
    """Store `make(model, part, **levels)`, which returns fits and their Truth, and load it."""
    population = {"engine": "function", "function": never_called}
    design = {
        "seed": 1,
        "replications": replications,
        "grid": grid or {},
        "populations": {"p": population},
        "models": {
            name: {"engine": "function", "function": never_fitted, "number": i}
            for i, name in enumerate(models)
        },
    }
    study, size = open_for(path, resolve(design)).study, replications // parts
    for part in range(parts):
        outcomes = []
        for cell in study.cells:
            made = {model: make(model, part, **cell.factors) for model in models}
            own = range(1 + part * size, 1 + (part + 1) * size)
            batches, truths = ({name: pair[i] for name, pair in made.items()} for i in (0, 1))
            outcomes.append(Outcome([Span(cell.key, own, cell.units, truths)], batches, {}))
        write_outcomes(path, outcomes)
    return simstudy.load(path)


def single(path, batch, **true):
    return folder_of(path, lambda *_: (batch, Truth(true)), len(batch.status))
