# Simulate mixed.csv, and write lmerTest's fits of it to lme4.csv. Run this in its own folder.
suppressMessages(library(lmerTest))
set.seed(6)
d <- expand.grid(time = 0:5, subject = 1:36)
d$site <- (d$subject - 1) %/% 4 + 1
d$rater <- sample(8, nrow(d), replace = TRUE)
d$f <- sample(c("low", "mid", "top"), nrow(d), replace = TRUE)
d$x <- round(rnorm(nrow(d), 3, 2), 2)
effect <- function(g, sd) rnorm(max(g), 0, sd)[g]
d$y <- round(
  250 + 10 * d$time + 4 * d$x + 8 * (d$f == "top") + effect(d$subject, 25) + effect(d$site, 20) +
    effect(d$subject, 6) * d$time + effect(d$site, 4) * d$x + effect(d$rater, 12) +
    rnorm(nrow(d), 0, 20), 1
)
d <- d[-sample(nrow(d), 25), ]
write.csv(d, "mixed.csv", row.names = FALSE)

models <- c(
  "y ~ time + (1 | subject) + (0 + time | subject)", "y ~ time + (time | subject)",
  "y ~ time * f + scale(x) + (1 | site/subject)", "y ~ 0 + f + f:x + I(time^2) + (1 | rater)",
  "y ~ time + x + (time | subject) + (x | site) + (1 | rater)",
  "y ~ x + factor(time) + f + factor(time):f + (1 | subject) + (1 | rater)"
)
tight <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
rows <- list()
for (model in models) for (reml in c(TRUE, FALSE)) {
  fit <- lmer(as.formula(model), d, REML = reml, control = tight)
  fixed <- coef(summary(fit))
  parts <- as.data.frame(VarCorr(fit))
  level <- sub("\\.[0-9]$", "", parts$grp)
  named <- ifelse(is.na(parts$var1), "var(Residual)", ifelse(
    is.na(parts$var2), sprintf("var(%s|%s)", parts$var1, level),
    sprintf("cov(%s,%s|%s)", parts$var1, parts$var2, level)
  ))
  modes <- as.data.frame(ranef(fit))
  modes <- modes[modes$grp == "3", ]
  blank <- rep(NA, nrow(parts))
  rows[[length(rows) + 1]] <- data.frame(
    model, reml, loglik = as.numeric(logLik(fit)),
    parameter = c(rownames(fixed), named, sprintf("mode(%s|%s)", modes$term, modes$grpvar)),
    est = c(fixed[, 1], parts$vcov, modes$condval), se = c(fixed[, 2], blank, modes$condsd),
    df = c(fixed[, 3], blank, rep(NA, nrow(modes)))
  )
}
table <- do.call(rbind, rows)
table[5:7] <- signif(table[5:7], 7)
write.csv(table, "lme4.csv", row.names = FALSE, na = "")
