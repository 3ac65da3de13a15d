"""Lay a data set's series and answers out in blocks of persons."""

import numpy as np

from simstudy.core import Floats
from simstudy.engines.dsem.latent.state import Panel
from simstudy.engines.dsem.model.process import Process
from simstudy.engines.dsem.observed.sample import Sample
from simstudy.models.timeseries.banded import empty_band
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH


def panel_of(process: Process, sample: Sample, item_means: Floats) -> Panel:
    """`item_means` (N, q) are the persons' own. Chains that take turns can share the result."""
    lengths, p = np.diff(sample.bounds), len(process.series)
    order = np.argsort(-lengths, stable=True)
    members = np.pad(order, (0, -len(order) % WIDTH), "edge").reshape(-1, WIDTH)
    sizes = np.minimum(len(order) - WIDTH * np.arange(len(members)), WIDTH)
    bounds = np.r_[0, np.cumsum(lengths[members[:, 0]])]
    block, lane = np.divmod(np.repeat(np.argsort(order), lengths), WIDTH)
    step = np.arange(len(block)) - np.repeat(sample.bounds[:-1], lengths) + bounds[block]

    def in_blocks(values: Floats) -> Floats:
        out = np.full((bounds[-1], values.shape[1], WIDTH), np.nan)
        out[step, :, lane] = values
        return out

    def aligned(values: np.ndarray) -> Floats:
        out = lanes.aligned(*values.shape[:-1])
        out[:] = np.nan_to_num(values)
        return out

    is_factor = np.isin(process.series, process.factors)
    series = in_blocks(np.where(is_factor, np.nan, sample.values)).reshape(-1, WIDTH)
    answers = in_blocks(sample.answers - np.repeat(item_means, lengths, axis=0)).swapaxes(0, 1)
    arrays = map(aligned, (np.isnan(series), series, ~np.isnan(answers), answers))
    hidden, known, answered, answers = arrays
    width = p * (process.lags + 1)
    band, cells = empty_band(int(lengths.max()) * p, width), lanes.aligned(width**2)
    return Panel(members, sizes, bounds, hidden, known, answered, answers, band, cells)
