"""A batch of data sets as the engine sees them: checked, sorted by cluster and reduced."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from simstudy.core import Batch, Bools, Floats, InputError, Ints, Texts, check_columns
from simstudy.engines.sem.sample import Classes, Clusters, cluster_bounds, moment_estimates, reduce


def diagonal(matrices: Floats) -> Floats:
    return np.diagonal(matrices, axis1=-2, axis2=-1).copy()


def correlations(matrices: Floats) -> Floats:
    """Return correlation matrices, NaN where a variance is not positive."""
    variance = diagonal(matrices)
    sd = np.sqrt(np.where((variance > 0) & (variance < np.inf), variance, np.nan))
    return matrices / (sd[:, :, None] * sd[:, None, :])


def is_definite(matrices: Floats) -> Bools:
    return np.linalg.eigvalsh(np.nan_to_num(correlations(matrices)))[:, 0] > 1e-11


@dataclass(eq=False)
class Sample:
    """The statistics of R data sets, and what has been computed from them for any model."""

    items: tuple[str, ...]
    classes: Classes
    clusters: Clusters | None = None
    dropped: Ints | None = None  # rows, by listwise deletion
    shared: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.mean, self.within, self.between, self.mean_size = moment_estimates(self.classes)
        first = self.classes.offsets[:-1]
        self.rows = np.add.reduceat(self.classes.number, first)
        self.cluster_count = self.rows - self.classes.number[first]
        self.balanced = np.diff(self.classes.offsets) == 2

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def faults(self) -> Texts:
        """Why a data set cannot be fitted at all."""
        faults = Texts.none(len(self)).put(
            ~is_definite(self.within),
            "Within clusters the items are linearly dependent. Remove an item that the others "
            "determine, or use more rows per cluster.",
        )
        for item, variance in zip(self.items, diagonal(self.within).T, strict=True):
            faults = faults.put(
                variance == 0,
                f"'{item}' does not vary within any cluster. Remove it from the model.",
            ).put(
                ~np.isfinite(variance),
                f"'{item}' has missing or infinite values. FIML is not available in this version: "
                'to drop incomplete rows, use missing = "listwise".',
            )
        return faults.put(self.cluster_count < 2, "There are fewer than two clusters.")

    @cached_property
    def usable(self) -> Bools:
        return self.faults.codes < 0

    @cached_property
    def targets(self) -> tuple[Floats, Floats, Floats]:
        """Positive definite W and B near the sample's, and the items' SDs: the base of a start."""
        usable, unit = self.usable[:, None, None], np.eye(len(self.items))
        within, between = np.where(usable, self.within, unit), np.where(usable, self.between, unit)
        whiten = np.linalg.inv(np.linalg.cholesky(within))
        least = np.linalg.eigvalsh(whiten @ between @ whiten.swapaxes(1, 2))[:, 0]
        between = between + np.fmax(0.02 / self.mean_size - least, 0)[:, None, None] * within
        return within, between, np.sqrt(diagonal(within + between))


def sample_of(batch: Batch, items: tuple[str, ...], cluster: str, listwise: bool) -> Sample:
    """Reduce a batch, once for all the models that use the same columns."""
    key = Sample, items, cluster, listwise
    if key not in batch.shared:
        batch.shared[key] = _reduce(batch, items, cluster, listwise)
    return batch.shared[key]


def _reduce(batch: Batch, items: tuple[str, ...], cluster: str, listwise: bool) -> Sample:
    check_columns((*items, cluster), batch.columns)
    values, offsets = batch.arrays.values, batch.arrays.offsets
    columns = np.array([batch.columns.index(name) for name in (*items, cluster)])
    if any(name in batch.arrays.labels for name in items):
        values = np.stack([*(batch.numbers(name) for name in items), values[columns[-1]]])
        columns = np.arange(len(columns))
    if listwise and not (complete := ~np.isnan(values[columns]).any(axis=0)).all():
        values, offsets = values.compress(complete, axis=1), np.r_[0, np.cumsum(complete)][offsets]
    if not np.diff(offsets).all():
        raise InputError("the data have no complete rows.")

    bounds = cluster_bounds(values[columns[-1]], offsets)
    if not len(bounds):
        ids, sets = values[columns[-1]], np.repeat(np.arange(len(batch)), np.diff(offsets))
        if len(empty := np.flatnonzero(np.isnan(ids))):
            row = empty[0] - offsets[sets[empty[0]]] + 1
            raise InputError(
                f"'{cluster}' is empty in row {row} of the data. Fill it in, or drop incomplete "
                'rows with missing = "listwise".'
            )
        values = values.take(np.lexsort((ids, sets)), axis=1)
        bounds = cluster_bounds(values[columns[-1]], offsets)
    clusters, classes = reduce(values, columns[:-1], bounds, offsets)
    return Sample(items, classes, clusters, np.diff(batch.arrays.offsets) - np.diff(offsets))
