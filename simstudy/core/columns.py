"""The column names that results keep for themselves."""

from simstudy.core.fits import MEASURES, Status

# The columns of summaries that come with <name>_mcse, and most with <name>_n.
_SUMMARY_MEASURES = (
    *("converged", "admissible", "mean_estimate", "bias", "relative_bias", "empirical_se"),
    *("model_se", "relative_se_error", "mse", "rmse", "coverage", "bias_eliminated_coverage"),
    *("width", "power", "median_bias", "robust_se", "median_se", "median_absolute_error"),
    *("median_width", "statistic_mean", "statistic_variance", "q50", "q90", "q95", "q99"),
    *("index_mean", "index_median", "good_fit", "chosen", "relative_precision"),
    *(f"{name}_difference" for name in ("bias", "mse", "coverage", "width", "power", "rate")),
)

# Columns of the result tables and summaries, which a factor cannot be named after.
RESULT_COLUMNS = frozenset(
    (
        *("cell", "population", "cluster_n", "explosive_share", "replication", "model"),
        *("status", "message", "warnings", *MEASURES),
        *("test", "statistic", "df", "df2", "pvalue", "null_true", "nonregular"),
        *("parameter", "est", "se", "lower", "upper", "true", "index", "value", "replications"),
        *("n", "n_failed", "rejections", "rate", "mcse", "outside_bradley", "criterion"),
        *("reference", "reference_true", "reference_null_true", "good_fit_rule", "term"),
        *("term_df", "eta_squared", "chance_eta_squared"),
        *(f"expected_{name}" for name in ("mean", "variance", "q50", "q90", "q95", "q99")),
        *(name + suffix for name in _SUMMARY_MEASURES for suffix in ("", "_mcse", "_n")),
        *(f"n_{status.name}" for status in Status),
    )
)
