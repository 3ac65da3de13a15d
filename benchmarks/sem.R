# Fit one model to each replication in a file, and write lavaan's log-likelihoods and times.
# Only the call to sem() is timed. It is spared the baseline and level-specific models.
# Rscript sem.R DATA MODEL OUT [option=value ...]
suppressMessages(library(lavaan))
arguments <- commandArgs(trailingOnly = TRUE)
pairs <- strsplit(arguments[-(1:3)], "=")
options <- setNames(lapply(pairs, function(pair) type.convert(pair[2], as.is = TRUE)), sapply(pairs, `[`, 1))

fit_one <- function(syntax, data, options) {
  suppressWarnings(do.call(sem, c(list(syntax, data, cluster = "cluster", estimator = "MLR",
                                       baseline = FALSE, fit.by.level = FALSE), options)))
}

# This loads lavaan's code.
invisible(fit_one("level: 1\n f =~ y1 + y2 + y3\nlevel: 2\n g =~ y1 + y2 + y3", Demo.twolevel, list()))
syntax <- paste(readLines(arguments[2]), collapse = "\n")
all <- read.csv(arguments[1])
rows <- lapply(split(all, all$replication), function(data) {
  seconds <- system.time(fit <- fit_one(syntax, data, options), gcFirst = FALSE)
  data.frame(replication = data$replication[1], seconds = seconds[["elapsed"]],
             cpu = seconds[["user.self"]] + seconds[["sys.self"]],
             loglik = as.numeric(logLik(fit)), version = as.character(packageVersion("lavaan")))
})
write.csv(do.call(rbind, rows), arguments[3], row.names = FALSE)
