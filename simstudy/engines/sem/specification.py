"""Check a model's settings against each other, and compile them for the groups that data have."""

from simstudy.core import Settings
from simstudy.core.errors import InputError, check_known, located
from simstudy.engines.sem.fitting.causes import check_variances
from simstudy.engines.sem.fitting.em import check_movable
from simstudy.engines.sem.fitting.start import factor_order
from simstudy.engines.sem.model.added import Added
from simstudy.engines.sem.model.estimators import implied_by_estimator
from simstudy.engines.sem.model.ordinal import ordinal_structure
from simstudy.engines.sem.model.structure import Structure, structure_of, syntax_of
from simstudy.engines.sem.observed.categories import ByItem, ordinal_of
from simstudy.engines.sem.observed.derive import formula_of
from simstudy.engines.sem.settings import CLUSTER, SITE, ModelSettings
from simstudy.models.lavaan.syntax.groups import EQUAL
from simstudy.models.lavaan.syntax.modifiers import IS_NAME
from simstudy.models.lavaan.syntax.parser import tidy
from simstudy.models.lavaan.syntax.slopes import has_slopes
from simstudy.models.lavaan.syntax.table import Options
from simstudy.numerics.mcmc.settings import PriorSettings

PRESET_ONLY = (
    "add",
    "factors",
    "free_loadings",
    "between_residuals",
    "icc",
    "site_residuals",
    "site_icc",
)
TABLES = "factors", "categories", "derive", "wald", "truth"  # the settings that have keys
ONE_SOURCE = "give either 'preset' or 'syntax', and not both."

LAVAANS_OPTIONS = {
    "meanstructure": "Means are always modelled, so remove it.",
    "fixed.x": "To model covariates, state their variances and covariances, as in 'x ~~ x + z'.",
    "std.ov": "Standardise the columns, or read the standardised solution.",
    "orthogonal.x": "Fix those covariances in the syntax, as in 'f ~~ 0*g'.",
    "orthogonal.y": "Fix those covariances in the syntax, as in 'f ~~ 0*g'.",
    "group.label": "Groups count in order of first appearance, and 'group:' blocks go by label.",
    "int.ov.free": "Set growth = true, or state the intercepts in the syntax.",
    "int.lv.free": "Set growth = true, or state the intercepts in the syntax.",
    "auto.fix.first": "Free a marker in the syntax, as in 'f =~ NA*y1 + y2 + y3'.",
    "effect.coding": "Free and label the loadings, and add a line such as 'a + b + c == 3'.",
    "constraints": "Write them in the syntax.",
    "information": "Standard errors come from the observed information.",
    "se": 'Sandwich errors come with estimator = "MLR", and a bootstrap with intervals.',
    "test": 'Scaled tests come with estimator = "MLR", and a bootstrap with bootstrap_test.',
    "sample.cov": "Models are fitted to rows of data.",
    "bootstrap": 'Set resamples, with intervals = "percentile" or bootstrap_test = true.',
    "sampling.weights": "Sampling weights are not supported.",
}


def checked_settings(table: Settings) -> ModelSettings:
    """Return the settings with what they imply, and without what says nothing."""
    _check_lavaans_options(table)
    if isinstance(table.get("ordered"), str):  # one item, as R writes it
        table = {**table, "ordered": [table["ordered"]]}
    settings = ModelSettings.read({**table, **_cluster_of(table)})
    if (settings.preset is None) == (settings.syntax is None):
        raise InputError(ONE_SOURCE)
    if settings.preset and settings.growth:
        raise InputError("a preset is no growth model. Remove growth, or write syntax.")
    if settings.preset and settings.std_lv:
        raise InputError("a preset sets its own scale. Remove std_lv.")
    for key in PRESET_ONLY:
        if key in table and not settings.preset:
            raise InputError(
                f"'{key}' is a setting of a preset. Write it in the syntax, and remove it."
            )
    for key in table.keys() & PriorSettings.model_fields.keys():
        if settings.estimator != "Bayes":
            raise InputError(
                f"'{key}' is a setting of estimator = \"Bayes\". Set that, or remove it."
            )
    _check_names(settings)
    _check_sites(settings, table)
    implied = implied_by_estimator(settings)
    if settings.algorithm == "em":
        if table.get("variances") == "free" or settings.population_size:
            raise InputError(
                'EM keeps the between matrix definite, which variances = "free" and '
                'population_size do not. Remove that setting, or use algorithm = "newton".'
            )
        implied["variances"] = "bounded"
    if settings.preset or syntax_of(tidy(settings.syntax or "")).levels:
        implied["cluster"] = None if settings.cluster == CLUSTER else settings.cluster
    elif settings.cluster and not settings.ordered:
        if table.get("estimator") in ("ML", "Bayes"):
            raise InputError(
                "'cluster' without 'level:' blocks means cluster-robust MLR. Remove estimator = "
                f'"{settings.estimator}", or cluster.'
            )
        implied["estimator"] = "MLR"
    usual = settings.model_copy(update={"max_iterations": None, "tolerance": None}).search
    implied |= {
        key: None
        for key in usual._fields[1:]
        if getattr(settings, key) == getattr(usual, key) and settings.estimator != "Bayes"
    }
    settings = settings.model_copy(
        update=implied | {"group_equal": list(settings.equal), "group_partial": settings.partial}
    )
    if settings.syntax is not None:
        text = tidy(settings.syntax)
        compile_model(text, settings, presumed_groups(text, settings))
    return settings


def _cluster_of(table: Settings) -> Settings:
    """Return `cluster` spelled one way: a name for one column, and a list for two."""
    columns, syntax = table.get("cluster"), table.get("syntax")
    if isinstance(columns, list | tuple):
        if len(columns) > 2:
            raise InputError(
                f"{len(columns)} cluster columns mean {len(columns) + 1} levels, and sem models "
                'have up to three. For a regression use engine = "mixed".'
            )
        return {"cluster": columns[0] if len(columns) == 1 else list(columns)}
    if columns is None and isinstance(syntax, str) and syntax_of(tidy(syntax)).levels == 3:
        return {"cluster": [CLUSTER, SITE]}
    return {}


def _check_sites(settings: ModelSettings, table: Settings) -> None:
    site = settings.site_column
    if settings.syntax and (syntax_of(tidy(settings.syntax)).levels == 3) != bool(site):
        raise InputError(
            "two cluster columns need three 'level:' blocks. Write them, or name one column."
            if site
            else "three levels need two cluster columns, the lower first, as in cluster = "
            '["class", "school"].'
        )
    if site and site == settings.cluster_column:
        raise InputError(f"cluster names '{site}' twice. Name the columns of level 2 and level 3.")
    for key in ("population_size", "ordered"):
        if site and getattr(settings, key):
            raise InputError(f"{key} is for up to two levels, and this model has three. Remove it.")
    wanted = [key for key in ("site_residuals", "site_icc") if key in table]
    for name, text in settings.derive.items():
        wanted += [
            f"derive.{name}" for f, _ in formula_of(text).sources.values() if f == "site_mean"
        ]
    if wanted and not site:
        raise InputError(
            f"{wanted[0]} needs three levels. Give cluster two columns, the lower first, as in "
            '["cluster", "site"].'
        )


def _check_lavaans_options(table: Settings) -> None:
    """Explain an option that is spelled as in R. TOML reads `std.lv` as a table `std`."""
    keys = list(table)
    for key, value in table.items():
        if isinstance(value, dict) and key not in TABLES:
            keys += [f"{key}.{inner}" for inner in value]
    for key in keys:
        if key not in ModelSettings.model_fields:
            if (ours := key.replace(".", "_")) in ModelSettings.model_fields:
                raise InputError(f"'{key}' is R's spelling. Write {ours}.")
            if advice := LAVAANS_OPTIONS.get(key.replace("_", ".")):
                raise InputError(f"lavaan's option '{key}' is no setting here. {advice}")


def _check_names(settings: ModelSettings) -> None:
    for kind in settings.equal:
        check_known(kind, EQUAL, f"group_equal cannot tie '{kind}'.")
    for key, given in (("group_equal", settings.equal), ("group_partial", settings.partial)):
        if given and not settings.group:
            raise InputError(f"{key} needs groups. Set group to the column that holds them.")
    clusters = settings.cluster and settings.cluster_column, settings.site_column
    if settings.group and settings.group in clusters:
        raise InputError(f"'{settings.group}' is both the group and the cluster. Change one.")
    for key, names in (("derive", settings.derive), ("wald", settings.wald)):
        for name in names:
            if not IS_NAME(name):
                raise InputError(
                    f"{key}: '{name}' is not a name. Use letters, digits, _ and . only."
                )
    for name, text in settings.derive.items():
        with located(f"derive.{name}: "):
            formula_of(text)


def presumed_groups(text: str | None, settings: ModelSettings) -> tuple[str, ...]:
    """Return labels to check a model with until data give theirs: as the syntax implies, or two."""
    if not settings.group:
        return ()
    syntax = syntax_of(text) if text else None
    rows = syntax.parameters if syntax else Added(settings.add).rows
    counts = [len(each) for row in rows for each in row.by_group]
    return (syntax and syntax.groups) or tuple(str(i + 1) for i in range([*counts, 2][0]))


def compile_model(
    text: str, settings: ModelSettings, groups: tuple[str, ...], categories: ByItem | None = None
) -> Structure:
    if has_slopes(syntax_of(text).parameters):
        _check_with_slopes(settings)
    options = Options(
        settings.std_lv,
        settings.growth,
        settings.orthogonal,
        settings.equal,
        tuple(settings.partial),
        ordinal_of(syntax_of(text), settings, categories or {}),
    )
    structure = (
        ordinal_structure(text, groups, options)
        if options.ordinal
        else structure_of(text, groups, options, settings.population_size)
    )
    for own in structure.table.groups.values():
        for level in own.levels:
            factor_order(own.at(level))
    for level in range(2, syntax_of(text).levels + 1):
        if not structure.layout.at(level):
            raise InputError(
                f"level {level} has no variable of its own or in common with level 1. Name one."
            )
    for name in structure.items[: structure.layout.only_within * bool(settings.population_size)]:
        raise InputError(
            f"population_size needs each cluster's own mean of '{name}', which is named at level 1 "
            "only. Name it at level 2 too."
        )
    check_variances(structure)
    structure.space(settings.search.bounded)
    if settings.algorithm == "em":
        check_movable(structure)
    return structure


def _check_with_slopes(settings: ModelSettings) -> None:
    """Refuse what needs one covariance matrix for each level."""
    if settings.estimator not in ("ML", "MLR"):
        raise InputError(
            f'estimator = "{settings.estimator}" does not support rv() and whole(). Use "ML" or '
            '"MLR", with continuous items.'
        )
    for key in ("algorithm", "diagnostics", "population_size", "saturated", "standardized"):
        if key in settings.stated():
            raise InputError(
                f"'{key}' cannot be set for a model with rv() or whole(), whose covariances vary "
                "with its predictors. Remove that setting."
            )
