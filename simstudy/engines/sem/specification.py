"""Check a model's settings against each other, and compile them for the groups that data have."""

from simstudy.core import InputError, Settings, suggest
from simstudy.engines.sem.derive import formula_of
from simstudy.engines.sem.em import check_movable
from simstudy.engines.sem.population_moments import CLUSTER
from simstudy.engines.sem.settings import ModelSettings
from simstudy.engines.sem.start import factor_order
from simstudy.engines.sem.structure import Structure, structure_of, syntax_of
from simstudy.syntax.groups import EQUAL
from simstudy.syntax.parser import tidy
from simstudy.syntax.relations import IS_NAME

PRESET_ONLY = ("factors", "free_loadings", "between_residuals", "icc")
ONE_SOURCE = "give either 'preset' or 'syntax', and not both."


def checked_settings(table: Settings) -> ModelSettings:
    """Return the settings with what they imply, and without what says nothing."""
    if isinstance(columns := table.get("cluster"), list | tuple) and len(columns) > 1:
        raise InputError(
            "several cluster columns mean three levels or more, and sem models have up to two. "
            'Name one column, or for a regression use engine = "mixed".'
        )
    settings = ModelSettings.read(table)
    implied: dict[str, object] = {}
    if (settings.preset is None) == (settings.syntax is None):
        raise InputError(ONE_SOURCE)
    if settings.preset and settings.std_lv:
        raise InputError("a preset sets its own scale. Remove std_lv.")
    for key in PRESET_ONLY:
        if key in table and not settings.preset:
            raise InputError(
                f"'{key}' is a setting of a preset. Write it in the syntax, and remove it."
            )
    _check_names(settings)
    if settings.algorithm == "em":
        if table.get("variances") == "free" or settings.population_size:
            raise InputError(
                'EM keeps the between matrix definite, which variances = "free" and '
                'population_size do not. Remove that setting, or use algorithm = "newton".'
            )
        implied["variances"] = "bounded"
    if settings.preset or syntax_of(tidy(settings.syntax or "")).levels:
        implied["cluster"] = None if settings.cluster == CLUSTER else settings.cluster
    elif settings.cluster:
        if table.get("estimator") == "ML":
            raise InputError(
                "'cluster' without 'level:' blocks means cluster-robust MLR. Remove estimator = "
                '"ML", or cluster.'
            )
        implied["estimator"] = "MLR"
    usual = settings.model_copy(update={"max_iterations": None, "tolerance": None}).search
    implied |= {
        key: None for key in usual._fields[1:] if getattr(settings, key) == getattr(usual, key)
    }
    settings = settings.model_copy(update=implied | {"group_equal": list(settings.equal)})
    if settings.syntax is not None:
        text = tidy(settings.syntax)
        compile_model(text, settings, presumed_groups(text, settings))
    return settings


def _check_names(settings: ModelSettings) -> None:
    for kind in settings.equal:
        if kind not in EQUAL:
            raise InputError(f"group_equal cannot tie '{kind}'. {suggest(kind, EQUAL)}")
    if settings.equal and not settings.group:
        raise InputError("group_equal needs groups. Set group to the column that holds them.")
    if settings.group and settings.group == settings.cluster:
        raise InputError(f"'{settings.group}' is both the group and the cluster. Change one.")
    for key, names in (("derive", settings.derive), ("wald", settings.wald)):
        for name in names:
            if not IS_NAME(name):
                raise InputError(
                    f"{key}: '{name}' is not a name. Use letters, digits, _ and . only."
                )
    for name, text in settings.derive.items():
        try:
            formula_of(text)
        except InputError as error:
            raise InputError(f"derive.{name}: {error}") from None


def presumed_groups(text: str | None, settings: ModelSettings) -> tuple[str, ...]:
    """Return labels to check a model with until data give theirs: as the syntax implies, or two."""
    if not settings.group:
        return ()
    syntax = syntax_of(text) if text else None
    counts = [len(each) for row in syntax.parameters for each in row.by_group] if syntax else []
    return (syntax and syntax.groups) or tuple(str(i + 1) for i in range([*counts, 2][0]))


def compile_model(text: str, settings: ModelSettings, groups: tuple[str, ...]) -> Structure:
    structure = structure_of(
        text, settings.std_lv, groups, settings.equal, settings.population_size
    )
    for own in structure.table.groups.values():
        for level in (1, 2):
            factor_order(own.at(level))
    if syntax_of(text).levels and structure.layout.levels == 1:
        raise InputError("level 2 has no variable of its own or in common with level 1. Name one.")
    for name in structure.items[: structure.layout.only_within * bool(settings.population_size)]:
        raise InputError(
            f"population_size needs each cluster's own mean of '{name}', which is named at level 1 "
            "only. Name it at level 2 too."
        )
    structure.space(settings.search.bounded)
    if settings.algorithm == "em":
        check_movable(structure)
    return structure
