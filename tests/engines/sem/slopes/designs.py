"""Populations and models that the tests of random slopes share."""

from simstudy.core import Streams
from simstudy.engines import sem


def levels(within, between):
    return f"level: 1\n{within}\nlevel: 2\n{between}"


def population(syntax, **settings):
    return sem.population({"syntax": syntax, "clusters": 60, "cluster_size": 8} | settings)


def drawn(syntax, seed=1, **settings):
    return next(population(syntax, **settings).draw(Streams.numbered(seed)).frames())


def estimates(fit, column="est"):
    return fit.parameters.set_index("parameter")[column]


ONE_SLOPE = levels('y ~ rv("s")*x', "y ~~ s")
GROWING = levels(
    'y ~ rv("s")*x; y ~~ 0.5*y; x ~ 2*1',
    "s ~ 0.4*1 + 0.2*w; s ~~ 0.2*s; y ~~ 0.05*s + 0.8*y; w ~ 1*1",
)
FACTOR = levels(
    'fw =~ 0.7*y1 + 0.8*y2 + 0.6*y3; fw ~ rv("s")*x',
    "fb =~ 0.7*y1 + 0.8*y2 + 0.6*y3; s ~ 0.4*1; s ~~ 0.25*s; fb ~~ 0.1*s; z ~ 0.8*s + 0.3*w",
)
FACTOR_MODEL = levels(
    'fw =~ y1 + y2 + y3; fw ~ rv("s")*x', "fb =~ y1 + y2 + y3; fb ~~ s; z ~ s + w"
)


def mediation(mediator):
    """Return a 1-1-1 population whose slopes covary, and its model."""
    paths = f'm ~ rv("a")*x; y ~ rv("b")*{mediator} + '
    values = "a ~ 0.5*1; b ~ 0.4*1; a ~~ 0.16*a + 0.1*b; b ~~ 0.16*b; m ~~ 0.5*m; m ~ 1*1"
    labels = "a ~ ma*1; b ~ mb*1; a ~~ cab*b; y ~ m\nindirect := ma*mb + cab"
    return levels(paths + "0.2*x", values + "; y ~ 0.3*m"), levels(paths + "x", labels)
