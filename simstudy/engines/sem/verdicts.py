"""What a population says about a model's rows: their true values, and which nulls are true."""

import numpy as np

from simstudy.core import Floats, Truth
from simstudy.engines.sem import exact, level_fit
from simstudy.engines.sem.outputs import Outputs
from simstudy.engines.sem.population import SemPopulation
from simstudy.engines.sem.reliability import harmonic_mean, item_iccs
from simstudy.engines.sem.structure import Structure
from simstudy.engines.sem.truth import true_values
from simstudy.syntax.values import defined


def truth_of(outputs: Outputs, population: SemPopulation | None) -> Truth:
    """Without a population of this engine, only the model's own `truth` is known."""
    structure, settings, table = (
        outputs.structure.uncorrected,
        outputs.settings,
        outputs.structure.table,
    )
    values: dict[str, float] = {}
    nulls: dict[str, bool | None] = {}
    null_true, nonregular, bounded = None, False, settings.search.bounded
    if population:
        values = true_values(
            structure, population.text, population.settings.labels, settings.standardized
        )
        null_true, nonregular = exact.null_and_regularity(structure, population, values, bounded)
        levels = level_fit.structures(structure) if "level_fit" in settings.diagnostics else {}
        for level, (own, _) in levels.items():
            null = exact.null_and_regularity(own, population, values, bounded)[0]
            nulls |= dict.fromkeys((f"chisq_{level}", f"chisq_{level}_scaled"), null)
    values = values | settings.truth
    rows = np.array([[values.get(row.name, np.nan) for row in table.rows]])
    derived = dict(
        zip((line.name for line in table.definitions), defined(table, rows)[0], strict=True)
    )
    if population and outputs.shares.names:
        derived |= _shares(outputs, structure, population, rows)
    values = derived | values
    if population and population.coarsened & set(structure.items):
        values = {k: v for k, v in values.items() if _has_no_unit(k, bool(settings.preset))}
        values |= settings.truth
        rows = np.array([[values.get(row.name, np.nan) for row in table.rows]])
    nulls |= {name: hypothesis.holds(rows) for name, hypothesis in outputs.hypotheses.items()}
    known = {
        name: float(values[name]) for name in outputs.names if np.isfinite(values.get(name, np.nan))
    }
    return Truth(known, null_true, nonregular, nulls)


def _has_no_unit(name: str, of_preset: bool) -> bool:
    """Say whether a parameter means the same for Likert answers as for the scores behind them."""
    if name.startswith("std("):
        return "~1" not in name
    return name == "icc" or name.startswith(("icc_", "icc.", "icc(") if of_preset else "icc(")


def _shares(
    outputs: Outputs, structure: Structure, population: SemPopulation, rows: Floats
) -> dict[str, float]:
    if (moments := exact.generating_moments(structure, population)) is None:
        return {}
    theta, numbered = np.empty((1, structure.size)), structure.numbers >= 0
    theta[:, structure.numbers[numbered]] = rows[:, numbered]
    sizes = [np.array([harmonic_mean(own)]) for own in population.sizes_by_group.values()]
    shares = np.c_[outputs.shares.of_model(theta, sizes), item_iccs(structure, moments)]
    return dict(zip(outputs.shares.names, shares[0], strict=False))
