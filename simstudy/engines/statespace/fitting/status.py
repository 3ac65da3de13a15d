"""Each fit's status, the message that names its cause, and its warnings."""

import numpy as np

from simstudy.core import CONVERGED, FELL_BACK, Ints, Status, Texts
from simstudy.engines.statespace.fitting.search import Maxima
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.objectives.barrier import Shocks
from simstudy.engines.statespace.observed.sample import Sample
from simstudy.engines.statespace.settings import ModelSettings
from simstudy.numerics.optimise.endings import FAILURES, endings
from simstudy.numerics.optimise.query import End

OWN_FAILURES = {
    End.infeasible: "The start values imply an explosive process, or a covariance matrix that is "
    "not positive definite. Check the fixed values and start().",
}
UNBOUNDED = (
    "The likelihood has no maximum: it rises without limit as the innovations or residuals of {} "
    "get an impossible covariance matrix. Use fewer lags, more occasions, or variances other than "
    '"free".'
)
SURPASSED = "This is a local maximum: another search led higher, but to no maximum."
FAR = 1000
SHOCKS = "The covariance matrix of the innovations and residuals of {}"
SINGULAR = SHOCKS + " is on its boundary: it is singular."
IMPROPER = SHOCKS + " is not positive semidefinite."


def classify(
    structure: Structure, maxima: Maxima, sample: Sample, settings: ModelSettings
) -> tuple[Ints, Texts, Texts]:
    (found, on_boundary, improper, surpassed), faults = maxima, sample.faults
    names, variances = structure.first_names, structure.variances
    statuses = endings(found, names, settings.max_iterations, FAILURES | OWN_FAILURES)
    estimates, names = found.theta[:, variances], [names[k] for k in variances]

    unbounded, shocks = found.end == End.unbounded, Shocks(structure)
    culprits = np.zeros((len(unbounded), shocks.size), bool)
    if (suspect := on_boundary | improper | unbounded).any():
        culprits[suspect] = shocks.at_fault(structure.values(found.theta[suspect]))
    statuses.status[on_boundary], statuses.status[improper] = Status.boundary, Status.inadmissible
    statuses.blame(culprits & unbounded[:, None], Status.not_converged, shocks.names, UNBOUNDED)
    statuses.blame(culprits & on_boundary[:, None], Status.boundary, shocks.names, SINGULAR)
    statuses.zero_variances(on_boundary[:, None] & (estimates == 0), names)
    statuses.blame(culprits & improper[:, None], Status.inadmissible, shocks.names, IMPROPER)
    statuses.negative_variances(improper[:, None] & (estimates < 0), names)
    failed = ~np.isin(statuses.status, CONVERGED)
    for i, name in enumerate(structure.observed):
        if (name, 0) in structure.state and failed.any():
            mean, variance = sample.moments.mean[..., i], sample.moments.variance[..., i]
            statuses.message = statuses.message.put(
                failed & ((variance > 0) & (mean**2 > FAR**2 * variance)).any(axis=1),
                f"The mean of '{name}' is over {FAR} SDs from zero, so its effects can hardly be "
                "told from intercepts. Centre it.",
            )
    for code, fault in enumerate(faults.labels):
        statuses.mark(faults.codes == code, Status.error, fault)

    warnings = Texts.none(len(failed)).put(surpassed, SURPASSED)
    warnings = warnings.put(on_boundary & (settings.variances == "auto"), FELL_BACK)
    return statuses.status, statuses.message, warnings
