"""True values that are found for many populations at once are those of each alone."""

import numpy as np
import pytest

from simstudy.engines import sem
from simstudy.engines.sem.truth import population_fit

FACTORS = """
level: 1
  fw =~ {0}*y1 + {1}*y2 + 0.8*y3 + 0.8*y4
  y1 ~~ {5}*y2
level: 2
  fb =~ {0}*y1 + {2}*y2 + 0.8*y3 + 0.8*y4
  fb ~~ {3}*fb
  fb ~ {5}*w
  y1 ~~ {4}*y1
  y2 ~~ 0.1*y2
  y3 ~~ 0.1*y3
  y4 ~~ 0.1*y4
  y4 ~ {6}*1
"""
PATHS = """
  m ~ {0}*x + {5}*c
  y ~ {1}*m + {4}*x + {5}*c
  x ~ {6}*1
  x ~~ {3}*c
"""
LEVELS = """
level: 1
  y ~ {1}*x
level: 2
  y ~ {2}*x
  y ~~ {3}*y
  x ~~ {4}*x
"""
CHOICES = [[0.6, -0.7], [0.5, 0.8], [0.5, 0.8], [0.0, 0.3], [0.0, 0.2], [0.0, 0.25], [0.0, 1.0]]
TWO = "level: 1\n fw =~ {0}y1 + a*y2 + y3 + y4\nlevel: 2\n fb =~ {0}y1 + {1}y2 + y3 + y4\n"
CLUSTERS = {"clusters": 50, "cluster_size": 6}
FINITE = CLUSTERS | {"aggregation": "finite", "sampling_ratio": 0.5}
GROUPS = {"rows": 100, "groups": 2}
CASES = {
    "tied loadings": (FACTORS, CLUSTERS, {"syntax": TWO.format("", "a*") + "twice := 2*a"}),
    "free signs": (FACTORS, CLUSTERS, {"syntax": TWO.format("", ""), "std_lv": True}),
    "finite clusters": (FACTORS, FINITE, {"syntax": TWO.format("", "") + "fb ~ w"}),
    "bounded": (FACTORS, FINITE, {"syntax": TWO.format("", ""), "variances": "bounded"}),
    "each level": (FACTORS, CLUSTERS, {"syntax": TWO.format("", ""), "diagnostics": ["level_fit"]}),
    "omitted cause": (PATHS, {"rows": 100}, {"syntax": "m ~ a*x\n y ~ b*m\n ab := a*b"}),
    "equality": (PATHS, {"rows": 100}, {"syntax": "m ~ a*x + c\n y ~ b*m + x + c\n a == 1.2*b"}),
    "standardised": (PATHS, {"rows": 100}, {"syntax": "y ~ x + c", "standardized": True}),
    "groups": (PATHS, GROUPS, {"syntax": "y ~ m + x\n m ~ x", "group": "group"}),
    "blended": (LEVELS, CLUSTERS, {"syntax": "y ~ x"}),
}


@pytest.mark.parametrize("case", CASES)
def test_populations_that_are_solved_together_get_their_own_truths(case):
    syntax, sizes, model = CASES[case]
    rng = np.random.default_rng(1)
    texts = [syntax.format(*(rng.choice(own) for own in CHOICES)) for _ in range(24)]
    populations = [sem.population({"syntax": text, **sizes}) for text in texts]
    together, apart = (
        sem.estimator(model, populations[0].columns).for_population(populations[0])
        for _ in range(2)
    )
    alone = [apart.truth(population) for population in populations]
    assert list(together.truths(populations)) == alone
    assert len(set(map(repr, alone))) > 3


def test_tied_loadings_take_their_sign_from_any_level_that_has_one():
    syntax = (
        "level: 1\n y1 ~~ 1*y1; y2 ~~ 1*y2; y3 ~~ 1*y3\nlevel: 2\n fb =~ {}*y1 + 0.8*y2 + 0.6*y3"
    )
    populations = [sem.population({"syntax": syntax.format(a), **CLUSTERS}) for a in (-0.5, 0.5)]
    tied = "level: 1\n fw =~ a*y1 + b*y2 + c*y3; fw ~~ NA*fw\nlevel: 2\n fb =~ a*y1 + b*y2 + c*y3"
    model = sem.estimator({"syntax": tied, "std_lv": True}, populations[0].columns)
    found = [[own.values[f"fb=~y{i}.l2"] for i in (1, 2, 3)] for own in model.truths(populations)]
    assert found == [[-0.5, 0.8, 0.6], [0.5, 0.8, 0.6]]


def test_a_grid_of_values_is_searched_at_once_and_has_its_generating_values(monkeypatch):
    searched, search = [], population_fit.search
    monkeypatch.setattr(population_fit, "search", lambda *a: searched.append(a) or search(*a))
    loadings = np.linspace(0.5, 0.8, 30).round(4).tolist()
    settings = {"preset": "configural", "between_residual": 0.05, **CLUSTERS}
    populations = [sem.population(settings | {"loading": value}) for value in loadings]
    model = {"preset": "configural", "between_residuals": "zero"}
    truths = list(sem.estimator(model, populations[0].columns).truths(populations))
    assert len(searched) == 1
    assert [truth.values["fw=~y2"] for truth in truths] == loadings
    assert {truth.null_true for truth in truths} == {False}
