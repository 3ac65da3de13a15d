"""One group of a batch as an ordinal model sees it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from simstudy.core import Batch, Floats, Texts
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.statistics import (
    Kind,
    Variables,
    covariance_matrices,
    statistics_of,
)
from simstudy.engines.sem.observed.polychorics import probit
from simstudy.engines.sem.observed.polychorics.stages import Polychorics, polychorics
from simstudy.engines.sem.observed.selection import Request, Rows, select


class OrdinalSample:
    """The first two stages, which all models of these rows and variables share."""

    def __init__(self, variables: Variables, layout: Layout, rows: Rows, clustered: bool) -> None:
        self.variables = variables
        self.layout = layout
        self.source = rows
        columns = {name: rows.values[i] for name, i in zip(layout.items, rows.columns, strict=True)}
        covariates = [columns[covariate.name] for covariate in variables.covariates]
        self._covariates = np.array(covariates).reshape(len(covariates), rows.offsets[-1])
        self.found: Polychorics = polychorics(
            variables,
            [np.ascontiguousarray(columns[item.name]) for item in variables.items],
            self._covariates,
            rows.offsets,
            rows.bounds if clustered else None,
        )
        self.rows = self.found.rows
        self.usable = self.found.faults.codes < 0
        self._first_clusters = np.searchsorted(rows.bounds, rows.offsets)
        self.cluster_count = np.diff(self._first_clusters).astype(float)

    @property
    def harmonic_size(self) -> Floats:
        inverses = np.add.reduceat(1 / np.diff(self.source.bounds), self._first_clusters[:-1])
        return self.cluster_count / inverses

    def weights(self, estimator: str) -> Floats:
        """W: the inverse variances, or for ULSMV the number of rows; 0 for a missing statistic."""
        present = ~np.isnan(self.found.values)
        if estimator == "ULSMV":
            return present * self.rows[:, None]
        variances = np.diagonal(self.found.covariance, axis1=1, axis2=2).astype(float)
        return present / np.where(present, variances, 1.0)

    @cached_property
    def covariate_moments(self) -> Moments:
        """Moments of all the model's variables, of which only the covariates' are filled in."""
        count, p = len(self.rows), len(self.layout.items)
        out = Moments(np.zeros((count, p)), tuple(np.zeros((2, count, p, p))))
        covariates = self.variables.covariates
        places = np.array([self.layout.items.index(own.name) for own in covariates], np.int64)
        offsets, bounds = self.source.offsets, self.source.bounds
        for level, matrices in enumerate(out.covariances, 1):
            own = np.flatnonzero([level in each.levels for each in covariates])
            for r in range(count if len(own) else 0):
                first, last = self._first_clusters[r : r + 2]
                units = np.arange(offsets[r], offsets[r + 1]) if level == 1 else bounds[first:last]
                values = self._covariates[np.ix_(own, units)]
                out.mean[r, places[own]] = values.mean(axis=1)
                ddof = int(self.variables.levels == 1 and len(units) > 1)  # as lavaan has it
                matrices[r][np.ix_(places[own], places[own])] = np.cov(values, ddof=ddof)
        return out

    @cached_property
    def moments(self) -> Moments:
        """The covariances of all variables that the statistics give, in within SDs of y*."""
        statistics = statistics_of(self.variables)
        mean, matrices = self.covariate_moments.map(np.copy)
        items, covariates = (
            np.array([self.layout.items.index(own.name) for own in named], np.int64)
            for named in self.variables[:2]
        )
        paths = np.tile(np.eye(mean.shape[1]), (len(mean), 1, 1))
        slopes = statistics.kind == Kind.slope
        cells = items[statistics.first[slopes]], covariates[statistics.second[slopes]]
        paths[:, *cells] = self.found.values[:, slopes]
        given = covariance_matrices(self.variables, self.found.values)
        for matrix, own in zip(matrices, given, strict=True):
            matrix[:] = paths @ matrix @ paths.swapaxes(1, 2)
            matrix[:, items[:, None], items] += own
        return Moments(mean, matrices)

    def with_warnings(self, warnings: Texts, where: str) -> Texts:
        """Add what the first two stages met. `where` names the group."""
        variables, values = self.variables, self.found.values
        statistics = statistics_of(variables)
        empty = self.found.empty & self.usable[:, None]
        for i in np.flatnonzero(empty.any(axis=0)):
            text = (
                f"An item has an empty category{where}: the first is '{variables.items[i].name}'."
            )
            warnings = warnings.add(empty[:, i] & (empty.argmax(axis=1) == i), text)
        lacking = np.isnan(values[:, statistics.associations]).any(axis=1) & self.usable
        warnings = warnings.add(lacking, f"Two items are never observed together{where}.")
        matrices = covariance_matrices(variables, values)
        kinds = ("within ", "between ") if variables.levels == 2 else ("",)
        for matrix, kind in zip(matrices, kinds, strict=False):
            variances = np.diagonal(matrix, axis1=1, axis2=2)
            limits = variances[:, :, None] * variances[:, None] * probit.LARGEST_CORRELATION**2
            at_limit = np.triu((matrix**2 >= limits * (1 - 1e-9)) & (limits > 0), 1)
            text = f"A {kind}correlation is at its bound of 0.999 or -0.999{where}."
            warnings = warnings.add(at_limit.any(axis=(1, 2)), text)
        ordinal = [i for i, own in enumerate(variables.items) if own.categories and 2 in own.levels]
        flat = (matrices[1][:, ordinal, ordinal] <= probit.LEAST_VARIANCE).any(axis=1)
        return warnings.add(flat, f"An item's between variance is at its bound of zero{where}.")


def ordinal_samples(batch: Batch, request: Request, variables: Variables) -> list[OrdinalSample]:
    """Return each group's statistics, once for all the models that use the same rows."""

    def compute() -> list[OrdinalSample]:
        clustered = request.cluster is not None
        groups = select(batch, request)
        return [OrdinalSample(variables, request.layout, rows, clustered) for rows in groups]

    return batch.once((ordinal_samples, request, variables), compute)


def fingerprint(samples: Sequence[OrdinalSample]) -> Floats:
    """Return what tells one data set from another, in any order of its rows and groups."""
    each = [np.r_[sample.rows, np.diag(sample.found.covariance[0])] for sample in samples]
    return np.sort(each, axis=0).ravel()
