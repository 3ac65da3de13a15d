"""Test two models against each other in one parameter space."""

from typing import Any, NamedTuple

import numpy as np

from simstudy.core import CONVERGED, FELL_BACK, BatchFit, Bools, Comparison, Status
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.observed.sample import Sample
from simstudy.engines.statespace.output.outputs import solve
from simstudy.engines.statespace.settings import ModelSettings
from simstudy.numerics.comparison import likelihood_ratio


class Solved(NamedTuple):
    """A model's fits, with what it takes to fit it again."""

    structure: Structure
    sample: Sample
    settings: ModelSettings
    fit: BatchFit

    @property
    def fell_back(self) -> Bools:
        """Where a bound binds that was not asked for, if only for one subject."""
        return np.array([self.fit.warnings[r] == FELL_BACK for r in range(len(self.fit.status))])

    def measures(self, bounded: Bools) -> dict[str, Any]:
        """Return the measures and statuses, and where `bounded` those of a proper maximum."""
        own = {**self.fit.measures, "status": self.fit.status}
        improper = bounded & (self.fit.status == Status.inadmissible)
        if not improper.any():
            return own
        sample = self.sample._replace(faults=self.sample.faults.put(~improper, "Not refitted."))
        settings = self.settings.model_copy(update={"variances": "bounded"})
        again = solve(self.structure, sample, settings, {})[0]
        return own | {
            "loglik": np.where(improper, again.measures["loglik"], own["loglik"]),
            "status": np.where(improper, again.status, own["status"]),
        }


def difference(restricted: Solved, general: Solved) -> Comparison:
    """A bounded fit and a free one are not nested, so where either fell back both have bounds."""
    converged = np.isin([restricted.fit.status, general.fit.status], CONVERGED).all(axis=0)
    bounded = converged & (restricted.fell_back | general.fell_back)
    return likelihood_ratio(restricted.measures(bounded), general.measures(bounded))
