"""The case bootstrap and Monte Carlo intervals, which need nothing of a method but its fits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from simstudy.core import Batch, Derived, Floats, Original, Resampling, Scheme, Truth, Units
from simstudy.engines.sem.fitting.fitted import Fitted
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.inference.covariates import SampledCovariates
from simstudy.engines.sem.inference.estimates import Outputs
from simstudy.engines.sem.observed.derive import formula_of
from simstudy.engines.sem.observed.selection import Request
from simstudy.engines.sem.settings import CLUSTER
from simstudy.models.lavaan.truth.completion import labels_behind
from simstudy.numerics.linalg.blocks import among


@dataclass(frozen=True, eq=False)
class SemResampling(Resampling):
    outputs: Outputs
    request: Request
    fitted: Callable[[Batch, Truth], Fitted]
    assess: Callable[..., Assessment]

    def refusal(self, scheme: Scheme) -> str | None:
        if scheme in (Scheme.cases, Scheme.monte_carlo):
            return None
        return (
            "only ML with continuous items, fixed slopes and up to two levels can be drawn from "
            "or transformed to the null. Use intervals from cases, and the model's own tests."
        )

    @property
    def sources(self) -> set[tuple[str, str]]:
        """What the derived columns read: each function, if any, with its column."""
        formulas = (formula_of(text) for _, text in self.request.derive)
        return {source for formula in formulas for source in formula.sources.values()}

    @property
    def clusters(self) -> tuple[str, ...]:
        """The column of the units: the sites, or the clusters, which cluster means need too."""
        means = any(function == "mean" for function, _ in self.sources)
        cluster = self.request.site or self.request.cluster or (CLUSTER if means else None)
        return (cluster,) if cluster else ()

    @property
    def columns(self) -> tuple[str, ...]:
        request = self.request
        names = {*request.layout.items, *self.clusters, *(column for _, column in self.sources)}
        return tuple(
            sorted(
                names.union(filter(None, [request.group, request.cluster]))
                - dict(request.derive).keys()
            )
        )

    def units(self, batch: Batch, r: int, general: Resampling | None) -> Units:
        group = self.request.group
        clusters = self.clusters or (general.clusters if isinstance(general, SemResampling) else ())
        rows = np.arange(*batch.arrays.offsets[r : r + 2])
        units = batch.codes(clusters[-1])[rows] if clusters else rows
        strata = batch.codes(group)[rows] if group else np.zeros(len(rows))
        known = ~np.isnan(units + strata)
        return Units.of(rows[known], units[known], strata[known], clusters)

    def derived(self, original: Original) -> Derived:
        outputs, structure = self.outputs, self.outputs.structure
        table, free = structure.table, structure.free_rows.tolist()
        fit = self.fitted(original.batch, original.truth)
        sizes = self.assess(fit).sizes if outputs.shares.names else []
        inputs = list(range(len(free)))
        if not outputs.depend_on_covariates:
            used = labels_behind(table, (line.name for line in table.definitions))
            inputs = [k for k, i in enumerate(free) if table.rows[i].label in used]
        places = structure.numbers[structure.free_rows[inputs]]
        centre, covariance = fit.theta[:, places], among(fit.covariance, places)
        if covariates := SampledCovariates.of(fit) if outputs.depend_on_covariates else None:
            centre = np.pad(centre, [(0, 0), (0, len(covariates.places))])
            covariance = covariates.after(covariance, places)

        def function(r: int, values: Floats) -> Floats:
            theta = np.repeat(fit.theta[r : r + 1], len(values), axis=0)
            theta[:, places] = values[:, : len(places)]
            if covariates:
                theta = covariates.moved(theta, values[:, len(places) :])
            return outputs.stored(theta, [own[..., r, None] for own in sizes])[:, len(free) :]

        count = function(0, centre[:1]).shape[1]
        return Derived(centre, covariance, list(range(len(free), len(free) + count)), function)
