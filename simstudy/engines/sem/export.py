"""A model as an R script for lavaan."""

import json

from simstudy.engines.sem.settings import ModelSettings


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # R reads JSON's escapes


def lavaan_script(syntax: str, settings: ModelSettings, data_file: str) -> str:
    options = {
        "cluster": _quoted(settings.cluster),
        "estimator": _quoted(settings.estimator),
        "std.lv": str(settings.std_lv).upper(),
        "optim.fix.saturated": "FALSE",
    } | ({"bounds": '"pos.var"'} if settings.variances == "bounded" else {})
    lines = ",\n".join(f"  {_quoted(line)}" for line in syntax.splitlines() if line.strip())
    arguments = ", ".join(f"{name} = {value}" for name, value in options.items())
    return f"""\
# Run this in its own folder. lavaan keeps the saturated between matrix semidefinite, so its
# chi-square is lower than simstudy's wherever that restriction binds.
library(lavaan)
data <- read.csv({_quoted(data_file)}, check.names = FALSE)
model <- paste(
{lines},
  sep = "\\n"
)
fit <- sem(model, data, {arguments})
print(summary(fit, fit.measures = TRUE, standardized = TRUE))
"""
