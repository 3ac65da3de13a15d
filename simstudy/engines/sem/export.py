"""A model as an R script for lavaan."""

import json
from collections.abc import Iterable

from simstudy.engines.sem.derive import MEANS
from simstudy.engines.sem.population_moments import CLUSTER
from simstudy.engines.sem.selection import Request
from simstudy.engines.sem.settings import ModelSettings
from simstudy.engines.sem.structure import syntax_of
from simstudy.syntax.expression import TOKEN

R_FUNCTIONS = {"min": "pmin", "max": "pmax"}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # R reads JSON's escapes


def _vector(texts: Iterable[str]) -> str:
    return f"c({', '.join(map(_quoted, texts))})"


def _formula(text: str, cluster: str) -> str:
    """Write a formula of `derive` in R."""
    means = {
        f".{kind}.{name}": f"ave(data[[{_quoted(name)}]], "
        + f"data[[{_quoted(cluster)}]], " * (kind == "mean")
        + "FUN = function(x) mean(x, na.rm = TRUE))"
        for kind, name in MEANS.findall(text)
    }
    text, parts = MEANS.sub(r".\1.\2", text), []
    for token in TOKEN.finditer(text):
        if token["name"] and not text[token.end() :].lstrip().startswith("("):
            parts.append(means.get(token[0], f"data[[{_quoted(token[0])}]]"))
        else:
            parts.append(R_FUNCTIONS.get(token[0], token[0]))
    return " ".join(parts)


def lavaan_script(
    syntax: str, settings: ModelSettings, request: Request, data_file: str
) -> str | None:
    """Return the script, or None for a correction that lavaan lacks."""
    if settings.population_size:
        return None
    blocks = syntax_of(syntax).groups
    options = {
        "cluster": request.cluster and _quoted(request.cluster),
        "group": request.group and _quoted(request.group),
        "group.label": blocks
        and f"if (setequal({_vector(blocks)}, groups)) {_vector(blocks)} else groups",
        "group.equal": settings.equal
        and _vector(kind.replace("_", ".") for kind in settings.equal),
        "estimator": _quoted(settings.estimator),
        "std.lv": str(settings.std_lv).upper(),
        "missing": not request.listwise and 'if (anyNA(data)) "ml" else "listwise"',
        "optim.fix.saturated" if request.layout.levels == 2 else "meanstructure": "FALSE"
        if request.layout.levels == 2
        else "TRUE",
        "bounds": settings.search.bounded and '"pos.var"',
    }
    made = [
        f"data[[{_quoted(name)}]] <- {_formula(text, request.cluster or CLUSTER)}\n"
        for name, text in request.derive
    ]
    made += [f"groups <- as.character(unique(data[[{_quoted(request.group or '')}]]))\n"] * bool(
        blocks
    )
    lines = ",\n".join(f"  {_quoted(line)}" for line in syntax.splitlines() if line.strip())
    arguments = ", ".join(f"{name} = {value}" for name, value in options.items() if value)
    return f"""\
# Run this in its own folder. lavaan keeps the saturated between matrix semidefinite, so its
# chi-square is lower than simstudy's wherever that restriction binds.
library(lavaan)
data <- read.csv({_quoted(data_file)}, check.names = FALSE)
{"".join(made)}model <- paste(
{lines},
  sep = "\\n"
)
fit <- sem(model, data, {arguments})
print(summary(fit, fit.measures = TRUE, standardized = TRUE))
"""
