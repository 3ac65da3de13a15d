# Fit a formula to each data set in a CSV file, and write the criteria and the seconds taken.
# Rscript mixed.R DATA FORMULA OUT PACKAGE, where lmerTest adds Satterthwaite's df to lme4's fit.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(arguments[4], character.only = TRUE))
data <- read.csv(arguments[1])
sets <- split(data, data$replication)

one <- function(set) {
  started <- Sys.time()
  fit <- suppressWarnings(suppressMessages(lmer(as.formula(arguments[2]), set)))
  last <- if (arguments[4] == "lmerTest") tail(coef(summary(fit)), 1)[, c(1, 2, 3)] else rep(NA, 3)
  data.frame(
    seconds = as.numeric(Sys.time() - started, units = "secs"), criterion = REMLcrit(fit),
    singular = isSingular(fit), est = last[1], se = last[2], df = last[3]
  )
}

if (length(sets) > 1) invisible(one(sets[[1]])) # to warm up
write.csv(do.call(rbind, lapply(sets, one)), arguments[3], row.names = FALSE)
