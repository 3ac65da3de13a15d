# Writes lavaan.csv: lavaan's answers for each model in this folder, on simulated.csv.
# simulated.csv is replication 1 of simulated.toml, rounded to four decimals.
suppressMessages(library(lavaan))
data <- read.csv("simulated.csv")
measures <- c(loglik = "logl", "npar", "df", "chisq", chisq_scaled = "chisq.scaled", "cfi", "tli",
              "rmsea", "aic", "bic", "srmr_within", "srmr_between")
out <- NULL
for (file in Sys.glob("*.lav")) {
  fit <- sem(paste(readLines(file), collapse = "\n"), data, cluster = "cluster", estimator = "MLR",
             optim.fix.saturated = FALSE, fit.by.level = FALSE,
             em.h1.args = list(tol = 1e-11, max_iter = 50000))
  p <- parameterEstimates(fit, standardized = TRUE)
  name <- ifelse(p$op == ":=", p$lhs, paste0(p$lhs, p$op, p$rhs, ifelse(p$level == 2, ".l2", "")))
  out <- rbind(out,
    data.frame(model = file, name = name, est = p$est, se = p$se, std_all = p$std.all),
    data.frame(model = file, name = ifelse(names(measures) == "", measures, names(measures)),
               est = as.numeric(fitMeasures(fit)[measures]), se = NA, std_all = NA))
}
write.csv(format(out, digits = 10, trim = TRUE), "lavaan.csv", row.names = FALSE, quote = FALSE)
