# Fit each model file in a folder to each data file there, and write lavaan's answers and times.
# Only the call to sem() is timed. It is spared the baseline and level-specific models.
suppressMessages(library(lavaan))
setwd(commandArgs(trailingOnly = TRUE)[1])

fit_one <- function(syntax, data) {
  suppressWarnings(sem(syntax, data, cluster = "cluster", estimator = "MLR",
                       baseline = FALSE, fit.by.level = FALSE))
}

# The largest slope and the least curvature of the fit function, over the distinct parameters.
stationarity <- function(fit) {
  free <- subset(parTable(fit), free > 0)
  free <- free[order(free$free), ]
  name <- ifelse(free$label == "", free$plabel, free$label)
  tie <- outer(name, unique(name), "==") * 1
  hessian <- t(tie) %*% lavTech(fit, "hessian") %*% tie
  c(max(abs(t(tie) %*% lavTech(fit, "gradient"))), min(eigen(hessian, symmetric = TRUE)$values))
}

models <- sapply(Sys.glob("*.lav"), function(file) paste(readLines(file), collapse = "\n"))
files <- Sys.glob("data_*.csv")
invisible(fit_one(models[[1]], read.csv(files[1])))  # loads lavaan's code
rows <- list()
for (file in files) {
  data <- read.csv(file)
  for (model in names(models)) {
    seconds <- system.time(fit <- try(fit_one(models[[model]], data), silent = TRUE), gcFirst = FALSE)
    converged <- !inherits(fit, "try-error") && lavInspect(fit, "converged")
    shape <- if (converged) tryCatch(stationarity(fit), error = function(e) c(NA, NA)) else c(NA, NA)
    rows[[length(rows) + 1]] <- data.frame(
      file = file, model = sub("[.]lav$", "", model), seconds = seconds[["elapsed"]],
      converged = converged, loglik_lavaan = if (converged) as.numeric(logLik(fit)) else NA,
      slope = shape[1], curvature = shape[2], version = as.character(packageVersion("lavaan")))
  }
}
write.csv(do.call(rbind, rows), "lavaan.csv", row.names = FALSE)
