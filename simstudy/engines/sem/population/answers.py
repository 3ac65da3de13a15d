"""What is recorded of the scores: Likert answers, floors and ceilings, and missing values."""

from itertools import pairwise
from typing import Any

import numpy as np

from simstudy.core import Floats
from simstudy.core.errors import InputError, check_known
from simstudy.engines.sem.population.latent_scores import Units, by_variable
from simstudy.engines.sem.population.moments import GroupModel
from simstudy.engines.sem.population.settings import Holes, Limits, SyntaxPopulation
from simstudy.sampling import hermite
from simstudy.sampling.holes import at_random
from simstudy.sampling.shapes import even_thresholds, likert


class Answers:
    """Turns scores into answers. `thresholds` are in the SDs of `first`, about its means."""

    def __init__(
        self, settings: SyntaxPopulation, first: GroupModel, items: tuple[str, ...]
    ) -> None:
        def given(setting: str) -> dict[str, Any]:
            if not getattr(settings, setting) or setting not in settings.model_fields_set:
                return {}
            found = by_variable(setting, getattr(settings, setting), items, "an observed variable")
            return {name: value for name, value in found.items() if value and value != Limits()}

        if isinstance(settings.missing, dict) and "share" in settings.missing.keys() - items:
            raise InputError(
                "missing: a share in a table needs depends_on. Add it, or give a number."
            )
        kinds = "categories", "thresholds", "raw_thresholds", "clip"
        stated = {setting: given(setting) for setting in kinds}
        for name in items:
            if len(both := [setting for setting in stated if name in stated[setting]]) > 1:
                raise InputError(
                    f"'{name}' has both {both[0]} and {both[1]}. Keep one, or name the variables "
                    "that each applies to, as in categories = { y1 = 5 }."
                )
        cuts = {name: even_thresholds(count) for name, count in stated["categories"].items()}
        cuts |= {name: np.array(values) for name, values in stated["thresholds"].items()}
        cuts |= {name: np.array(values, float) for name, values in stated["raw_thresholds"].items()}
        self.coarsened = frozenset(cuts)
        self.place = {name: i for i, name in enumerate(items)}
        self.thresholds: dict[str, Floats] = {}
        for name, values in cuts.items():
            if not (np.diff(values) > 0).all():
                raise InputError(f"the thresholds of '{name}' do not rise. List them in order.")
            i = self.place[name]
            sd = np.sqrt(sum(own[i, i] for own in first.covariances))
            raw = name in stated["raw_thresholds"]
            self.thresholds[name] = values if raw else first.mean[i] + sd * values
        self.limits: dict[str, Limits] = stated["clip"]
        for name, limits in self.limits.items():
            if limits.min is not None and limits.max is not None and limits.min >= limits.max:
                raise InputError(f"clip: the min of '{name}' is not below its max. Change one.")
        self.changed = self.coarsened | self.limits.keys()
        self.missing = _missing(given("missing"), isinstance(settings.missing, Holes), items)
        self.of_clusters = frozenset(items) - {*first.table.at(1).observed}
        self.of_sites = self.of_clusters - {*first.table.at(2).observed}

    @property
    def law(self) -> str:
        thresholds = {name: values.tolist() for name, values in sorted(self.thresholds.items())}
        return repr((thresholds, self.limits, self.missing))

    def moments(self, mean: Floats, *covariances: Floats) -> tuple[Floats, ...]:
        """Return the moments of the answers to normal scores that have these."""
        if not self.changed:
            return mean, *covariances
        # Two members of a unit have the covariances of its level and those above.
        shared = np.cumsum(covariances[::-1], axis=0)[::-1]
        sd = np.sqrt(np.diag(shared[0]))
        origin, unit, expansions = mean.copy(), sd.copy(), [hermite.LINEAR] * len(mean)
        for name, thresholds in self.thresholds.items():
            i = self.place[name]
            expansions[i] = hermite.of_categories(tuple((thresholds - mean[i]) / sd[i]))
            origin[i], unit[i] = 0.0, 1.0
        for name, limits in self.limits.items():
            i = self.place[name]
            low = -np.inf if limits.min is None else limits.min
            high = np.inf if limits.max is None else limits.max
            expansions[i] = hermite.of_limits((low - mean[i]) / sd[i], (high - mean[i]) / sd[i])
        seen = [
            hermite.covariances(expansions, own / np.outer(sd, sd)) * np.outer(unit, unit)
            for own in shared
        ]
        levels = (own - above for own, above in pairwise(seen))
        return origin + unit * [own.mean for own in expansions], *levels, seen[-1]

    def record(self, stream: np.random.Generator, scores: Floats, units: Units) -> None:
        """Change one group's scores (variables, rows) in place."""
        for name, thresholds in self.thresholds.items():
            scores[self.place[name]] = likert(scores[self.place[name]], thresholds)
        for name, limits in self.limits.items():
            column = scores[self.place[name]]
            np.clip(column, limits.min, limits.max, out=column)
        for name, rule in self.missing.items():
            whole = name in self.of_clusters  # such a variable is missing for a whole unit
            sizes = units.sizes
            if name in self.of_sites and units.sites is not None:
                sizes = np.add.reduceat(sizes, np.cumsum(units.sites) - units.sites)
            if isinstance(rule, Holes):
                cause = scores[self.place[rule.depends_on]]
                if whole:
                    cause = np.add.reduceat(cause, np.cumsum(sizes) - sizes) / sizes
                holes = at_random(stream, rule.share, cause, rule.slope)
            else:
                holes = stream.random(len(sizes) if whole else scores.shape[1]) < rule
            np.putmask(
                scores[self.place[name]], np.repeat(holes, sizes) if whole else holes, np.nan
            )


def _missing(
    rules: dict[str, float | Holes], for_all: bool, items: tuple[str, ...]
) -> dict[str, float | Holes]:
    """Check that what the holes depend on is complete, as it must be for them to be at random."""
    causes = dict.fromkeys(rule.depends_on for rule in rules.values() if isinstance(rule, Holes))
    for cause in causes:
        check_known(cause, items, f"missing: depends_on = '{cause}' is not an observed variable.")
        if cause in rules and (not for_all or len(items) == 1):
            raise InputError(
                f"missing: other values depend on '{cause}', so holes in it would not be at "
                "random. Keep it complete, or depend on another variable."
            )
    return {
        name: rule
        for name, rule in rules.items()
        if name not in causes and (not isinstance(rule, Holes) or rule.share)
    }
