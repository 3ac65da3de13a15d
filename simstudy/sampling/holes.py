"""Choose the values that go missing."""

import numpy as np

from simstudy.core import Bools, Floats


def at_random(stream: np.random.Generator, share: float, cause: Floats, slope: float) -> Bools:
    """Mark `share` of the cases on average, with log odds that rise by `slope` per SD of `cause`.

    A binomial number of the cases with the highest logistic scores are taken, so the share holds
    whatever the shape of `cause`, and nothing but `cause` decides.
    """
    count = stream.binomial(len(cause), share)
    chance = stream.random(len(cause))
    with np.errstate(divide="ignore"):
        scores = np.log(chance / (1 - chance)) + cause * (slope / (cause.std() or 1.0))
    holes = np.zeros(len(cause), bool)
    if count:
        holes[np.argpartition(scores, -count)[-count:]] = True
    return holes
