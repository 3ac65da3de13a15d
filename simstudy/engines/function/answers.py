"""Gather what a user's `fit` returned for each data set into arrays."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simstudy.core import CONVERGED, BatchFit, Bools, Estimates, Floats, Status, Test, Texts
from simstudy.core.errors import InputError, check_known
from simstudy.engines.function.calls import MAX_TEXT, Failure
from simstudy.numerics.statistics import wald

# The fields of each kind of entry. A bare number is the first, and an estimate may be a tuple.
FIELDS = {
    "estimates": ("est", "se", "lower", "upper", "pvalue"),
    "tests": ("pvalue", "statistic", "df"),
    "indices": ("value",),
}
NUMBERS = ("loglik", "npar", "aic", "bic", "iterations", "rows_used")
KEYS = sorted((*FIELDS, *NUMBERS, "status", "message"))
Numbers = dict[tuple[str, str, str], float]  # by kind, name and field


def _numbers(answer: Any) -> Numbers:
    if not isinstance(answer, dict):
        raise InputError(
            f'it returned {type(answer).__name__}. Return a dict, such as {{"estimates": '
            '{"mean": (est, se)}, "tests": {"t": pvalue}}.'
        )
    found: Numbers = {}
    for kind, entries in answer.items():
        if kind in FIELDS:
            fields = FIELDS[kind]
            for name, entry in entries.items():
                if isinstance(entry, dict):
                    for field in entry:
                        check_known(field, fields, f"{kind}.{name} has the key '{field}'.")
                    pairs: Any = entry.items()
                elif isinstance(entry, tuple | list):
                    if kind != "estimates" or len(entry) > len(fields):
                        raise InputError(
                            f"{kind}.{name} must be a dict with any of {', '.join(fields)}."
                        )
                    pairs = zip(fields, entry, strict=False)
                else:
                    pairs = ((fields[0], entry),)
                for field, value in pairs:
                    number = found[kind, str(name), field] = (
                        math.nan if value is None else float(value)
                    )
                    if (field == "se" and number < 0) or (
                        field == "pvalue" and (number < 0 or number > 1)
                    ):
                        raise InputError(
                            f"{kind}.{name} has {field} = {number:g}, which is impossible."
                        )
        elif kind in NUMBERS:
            found["", "", kind] = float(entries)
        else:
            check_known(kind, KEYS, f"it has the key '{kind}'.")
    return found


def gather(answers: Sequence[Any], warnings: Texts, rows: Floats) -> BatchFit:
    count = len(answers)
    status, messages = np.zeros(count, np.int64), [""] * count
    columns: dict[tuple[str, str, str], list[float]] = defaultdict(lambda: [math.nan] * count)
    for r, answer in enumerate(answers):
        if isinstance(answer, Failure):
            status[r], messages[r] = Status.error, answer.message
            continue
        try:
            numbers = _numbers(answer)
            if "status" in answer:
                fault = f"there is no status '{answer['status']}'."
                check_known(answer["status"], Status.__members__, fault)
                status[r] = Status[answer["status"]]
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            status[r], messages[r] = Status.error, f"The function's answer is not valid: {error}"
            continue
        if "message" in answer:
            messages[r] = str(answer["message"] or "")[:MAX_TEXT]
        if "status" not in answer and numbers and all(map(math.isnan, numbers.values())):
            status[r] = Status.not_converged
            messages[r] = messages[r] or "The function returned only NaN."
        for key, number in numbers.items():
            columns[key][r] = number

    def column(kind: str, name: str, field: str) -> Floats:
        given = columns.get((kind, name, field))
        return np.full(count, np.nan) if given is None else np.array(given)

    names = {kind: tuple(sorted({n for k, n, _ in columns if k == kind})) for kind in FIELDS}
    estimates = {
        field: np.reshape(
            [column("estimates", n, field) for n in names["estimates"]], (-1, count)
        ).T
        for field in FIELDS["estimates"]
    }
    failed = ~np.isin(status, CONVERGED)
    return BatchFit(
        status,
        Texts.of(messages),
        warnings,
        _measures({name: column("", "", name) for name in NUMBERS}, rows, failed),
        _estimates(names["estimates"], estimates),
        {
            name: _test(failed, *(column("tests", name, f) for f in FIELDS["tests"]))
            for name in names["tests"]
        },
        {name: column("indices", name, "value") for name in names["indices"]},
        sparse=True,
    )


def _given_or(given: Floats, default: Floats) -> Floats:
    return np.where(np.isnan(given), default, given)


def _measures(given: dict[str, Floats], rows: Floats, failed: Bools) -> Mapping[str, Floats]:
    rows, deviance = _given_or(given["rows_used"], rows), -2 * given["loglik"]
    with np.errstate(all="ignore"):
        penalties = {"aic": 2 * given["npar"], "bic": np.log(rows) * given["npar"]}
    criteria = {k: _given_or(given[k], deviance + v) for k, v in penalties.items()}
    return (
        given | {"rows_used": rows} | {k: np.where(failed, np.nan, v) for k, v in criteria.items()}
    )


def _estimates(names: tuple[str, ...], given: dict[str, Floats]) -> Estimates:
    """Where neither an interval nor a p-value is given, both come from the normal distribution."""
    with np.errstate(all="ignore"):
        normal = wald(names, given["est"], given["se"])
    inferred = ("lower", "upper", "pvalue")
    silent = np.isnan([given[name] for name in inferred]).all(axis=0)
    filled = (np.where(silent, getattr(normal, name), given[name]) for name in inferred)
    return Estimates(names, given["est"], given["se"], *filled)


def _test(failed: Bools, pvalue: Floats, statistic: Floats, df: Floats) -> Test:
    message = Texts.none(len(pvalue)).put(np.isnan(pvalue), "The function gave no p-value.")
    message = message.put(failed, "The fit did not converge.")
    return Test(np.where(failed, np.nan, statistic), df, np.where(failed, np.nan, pvalue), message)
