"""Maximum likelihood for models with random slopes, which have no saturated model."""

from typing import Self

from simstudy.core import Batch, Report, Truth
from simstudy.engines.sem.fitting.slopes.fit import SlopesFit
from simstudy.engines.sem.fitting.slopes.search import fit_slopes
from simstudy.engines.sem.methods.likelihood import ByLikelihood
from simstudy.engines.sem.methods.maximum_likelihood import MaximumLikelihood
from simstudy.engines.sem.model.cautions import slope_notes
from simstudy.engines.sem.observed.reduction import samples_of
from simstudy.models.lavaan.syntax.slopes import paths_of


class RandomSlopes(ByLikelihood[SlopesFit]):
    @property
    def family(self) -> type:
        return MaximumLikelihood

    def fit_model(self, batch: Batch, truth: Truth) -> SlopesFit:
        samples = list(samples_of(batch, self.request).values())
        return fit_slopes(self.structure, samples, self.settings, truth.values)

    def report_of(self, fit: SlopesFit, batch: Batch) -> Report:
        from simstudy.engines.sem.output.slopes import SlopesSingle

        return SlopesSingle(fit, self.outputs, self.assess(fit), batch, self.request).report()

    def notes(self) -> list[str]:
        size = f"{self.structure.npar} free parameters, and no test of fit"
        return [size, *slope_notes(self.structure.table)]

    def r_script(self, data_file: str) -> str | None:
        """With random slopes lavaan has no groups, regresses no outcome of level 2 only, and lets
        nothing covary with a covariate."""
        layout, rows = self.structure.layout, self.structure.table.rows
        given = layout.all_covariates
        outcomes = {*layout.items[layout.varying :]} - given
        regressed = any(row.op == "~" and row.lhs in outcomes for row in rows)
        covaries = any(row.op == "~~" and (row.lhs in given) != (row.rhs in given) for row in rows)
        return None if regressed or covaries or self.settings.group else super().r_script(data_file)

    def footprint(self, rows: float) -> float:
        return 8 * (12 * self.structure.free**2 + rows * (len(self.structure.items) + 1) ** 2 / 4)

    def _zeroed_by(self, restricted: Self) -> list[int]:
        """Add the bounded variances of the slopes that `restricted` lacks, or holds constant."""
        structure, places = self.structure, set(super()._zeroed_by(restricted))
        space = structure.space(self.settings.search.bounded)
        constant = {
            (row.group, row.lhs)
            for row in restricted.structure.table.rows
            if row.is_variance and row.level == 2 and row.value == 0
        }
        varying = {
            (path.row.group, path.outcome, path.predictor)
            for group in restricted.structure.table.groups.values()
            for path in paths_of(group)
            if path.row.random and (path.row.group, path.row.random) not in constant
        }
        lost = {
            (path.row.group, 2, path.row.random)
            for group in structure.table.groups.values()
            for path in paths_of(group)
            if (path.row.group, path.outcome, path.predictor) not in varying
        }
        for k in space.kept.tolist():
            row = structure.rows_of[k]
            if row.is_variance and (row.group, row.level, row.lhs) in lost and space.lower[k] == 0:
                places.add(k)
        return sorted(places)
