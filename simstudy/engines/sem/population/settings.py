"""The settings of `sem` populations."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from simstudy.core import InputError, Settings
from simstudy.engines.sem.population.moments import population_of_syntax
from simstudy.engines.sem.settings import ADDED, ICC, AddedLines, ItemCount, Share
from simstudy.models.lavaan.syntax.parser import tidy
from simstudy.sampling.binary import TWO_VALUES, TwoValues
from simstudy.sampling.sizes import MAX_SIZE, SIZES, Sizes, mean_size
from simstudy.settings import Schema, setting, zero_for

MAX_GROUPS = 1000
LARGE = 100.5  # observed members of a cluster, on average
Variance = Annotated[float, Field(ge=0)]
Several = Annotated[int, Field(ge=2, le=MAX_SIZE)]
Number = Annotated[float, Field(strict=True, ge=-1e100, le=1e100)]
Moment = Annotated[float, Field(strict=True, ge=-1000, le=1000)]
Spread = Annotated[float, Field(strict=True, ge=0, le=1e100)]
Chance = Annotated[float, Field(strict=True, ge=0, lt=1)]
Categories = Literal[0] | Annotated[int, Field(ge=2, le=1000)]
Thresholds = Annotated[list[Number], Field(max_length=1000), zero_for([])]
ByItem = float | list[float]
VarianceByItem = Variance | list[Variance]
Shape = Moment | dict[str, Moment | dict[str, Moment]]

BY_ITEM = "a number, or a list with one for each item"
VARIANCE = "a variance, 0 or more, or a list with one for each item"
PER_GROUP = "; or a list or table with one for each group"
SHAPE = "a number, or a table by variable or level, such as { y1 = 2 } or { within = 2 }"
FIRST_FIT = {"union_mode": "left_to_right"}  # { mean = 20, cv = 1 } is no table by name

ONE_LEVEL = {"rows"}
TWO_LEVELS = {
    *("clusters", "cluster_size", "sampling_ratio", "aggregation", "loading_sd"),
    *("icc", "between_residual", "shared_loading"),
}
THREE_LEVELS = {"sites", "site_icc", "site_residual"}


class Limits(Schema):
    min: Number | None = None
    max: Number | None = None


class Holes(Schema):
    share: Chance
    depends_on: str
    slope: Moment = 1.0


class SyntaxPopulation(Schema):
    """What every population has."""

    syntax: str | None = setting(None, "lavaan syntax, as text")
    rows: Several | list[Several] | dict[str, Several] | None = setting(
        None, f"a whole number of rows, 2 or more{PER_GROUP}"
    )
    sites: Several | list[Several] | dict[str, Several] | None = setting(
        None, f"a whole number of sites, 2 or more{PER_GROUP}"
    )
    clusters: Sizes | list[Sizes] | dict[str, Sizes] | None = setting(
        None,
        f"a whole number of clusters, 2 or more{PER_GROUP}. With sites, it counts those in each, "
        "and may be a table as for cluster_size",
        **FIRST_FIT,
    )
    cluster_size: Sizes | list[Sizes] | dict[str, Sizes] | None = setting(
        None, SIZES + PER_GROUP, **FIRST_FIT
    )
    sampling_ratio: float = setting(1.0, "a share above 0 and up to 1, such as 0.2", gt=0, le=1)
    aggregation: Literal["latent", "finite"] = setting("latent", '"latent" or "finite"')
    groups: (
        Annotated[int, Field(ge=1, le=MAX_GROUPS)]
        | Annotated[list[str | int], Field(min_length=1, max_length=MAX_GROUPS)]
        | None
    ) = setting(None, f'a number of groups (up to {MAX_GROUPS}), or labels such as ["a", "b"]')
    standardized: bool | Literal["within", "between", "site"] | list[str] = setting(
        False, 'true, false, "within", "between", "site", or a list of variables'
    )
    binary: TwoValues = setting({}, TWO_VALUES)
    skewness: Shape = setting(0.0, SHAPE)
    kurtosis: Shape = setting(0.0, SHAPE)
    loading_sd: Spread | dict[str, Spread] = setting(
        0.0, "a standard deviation, or a table by item such as { y1 = 0.1 }"
    )
    categories: Categories | dict[str, Categories] = setting(
        0, "a whole number from 2 to 1000 (0 for continuous), or a table such as { y1 = 5 }"
    )
    thresholds: Thresholds | dict[str, Thresholds] = setting(
        [],
        "a rising list such as [-1, 0, 1] (0 for continuous), or a table of such lists by variable",
    )
    raw_thresholds: Thresholds | dict[str, Thresholds] = setting(
        [], "a rising list in the variable's own units, or a table of such lists by variable"
    )
    clip: Limits | dict[str, Limits] = setting(
        Limits(), "a table such as { min = -1, max = 2 }, or { y1 = { max = 2 } }", **FIRST_FIT
    )
    missing: Chance | Holes | dict[str, Chance | Holes] = setting(
        0.0,
        'a share from 0 up to but not including 1, or { share = 0.2, depends_on = "x" }, or a '
        "table of these by variable",
        **FIRST_FIT,
    )

    @property
    def labels(self) -> tuple[str, ...]:
        """The groups' labels, if there are groups."""
        if isinstance(self.groups, int):
            return tuple(str(number + 1) for number in range(self.groups))
        return tuple(map(str, self.groups or ()))

    @property
    def by_statistics(self) -> bool:
        """Whether clusters are large, normal and complete, so that their statistics are drawn."""
        if self.rows:
            return False
        sizes = (self.in_group("cluster_size", label) for label in self.labels or ("",))
        large = all(mean_size(own) * self.sampling_ratio > LARGE for own in sizes)
        others = (
            "binary skewness kurtosis loading_sd categories thresholds raw_thresholds clip missing"
        )
        return large and not self.stated().keys() & others.split()

    def in_group(self, name: str, label: str) -> Any:
        """Return one group's value of a setting that may be a table by group."""
        value = getattr(self, name)
        if isinstance(value, list) and name in ("rows", "sites", "clusters", "cluster_size"):
            if len(value) != len(self.labels) or not value:
                raise InputError(
                    f"{name} lists {len(value)} values, for {len(self.labels)} groups. Give one "
                    "value, or one for each of `groups`. To compare values, list them in [grid]."
                )
            return value[self.labels.index(label)]
        if not isinstance(value, dict):
            return value
        if not self.labels:
            expected = type(self).model_fields[name].description
            raise InputError(f"{name} = {value} is not valid. It must be {expected}.")
        if value.keys() != set(self.labels):
            raise InputError(
                f"{name} has values for {', '.join(value) or 'no group'}, but the groups are "
                f"{', '.join(self.labels[:20])}. Give one value, or one for each group."
            )
        return value[label]


class ConfiguralPopulation(SyntaxPopulation):
    preset: Literal["configural", "shared_and_configural"] = setting(
        ..., '"configural" or "shared_and_configural", unless the population has `syntax`'
    )
    items: ItemCount | Annotated[list[ItemCount], Field(min_length=1, max_length=100)] = setting(
        5, "the number of items in all (up to 400), or a list with each factor's number"
    )
    factors: ItemCount = setting(1, "a whole number of factors, 1 or more")
    add: AddedLines = setting(AddedLines(), ADDED)
    factor_correlation: (
        Annotated[float, Field(ge=-1, le=1)] | dict[str, Annotated[float, Field(ge=-1, le=1)]]
    ) = setting(0.0, "a correlation, from -1 to 1")
    loading: ByItem | dict[str, ByItem] = setting(0.7, BY_ITEM)
    icc: Share | list[Share] | dict[str, Share | list[Share]] = setting(0.2, ICC)
    within_residual: VarianceByItem | dict[str, VarianceByItem] | None = setting(None, VARIANCE)
    between_residual: VarianceByItem | dict[str, VarianceByItem] = setting(0.0, VARIANCE)
    site_icc: Share | list[Share] | dict[str, Share | list[Share]] = setting(0.1, ICC)
    site_residual: VarianceByItem | dict[str, VarianceByItem] = setting(0.0, VARIANCE)


class SharedPopulation(ConfiguralPopulation):
    shared_loading: ByItem | dict[str, ByItem] | None = setting(None, BY_ITEM)


def schema_of(table: Settings) -> type[SyntaxPopulation]:
    if "syntax" in table:
        return SyntaxPopulation
    return ConfiguralPopulation if table.get("preset") == "configural" else SharedPopulation


def keys_of(table: Settings, offered: set[str]) -> set[str]:
    """Return the settings that a grid can set. Those of the other number of levels are not."""
    keys, syntax = set(schema_of(table).model_fields), str(table.get("syntax", ""))
    if "preset" in table:
        keys.remove("standardized")
    with_sites = "sites" in offered and "preset" in table and "rows" not in table
    if not (with_sites or "sites" in table or re.search(r"(?im)(^|;)\s*level\s*:\s*3", syntax)):
        keys -= THREE_LEVELS if syntax or "preset" in table or "sites" not in offered else set()
    if "rows" in table:
        return keys - TWO_LEVELS
    if "clusters" in table or re.search(r"(?im)(^|;)\s*level\s*:(?!=)", syntax):
        return keys - ONE_LEVEL
    if {"rows", "clusters"} <= offered:
        return keys - (TWO_LEVELS if "~" in syntax else ONE_LEVEL)
    return keys - TWO_LEVELS if "rows" in offered else keys


def read_population(table: Settings) -> SyntaxPopulation:
    """Validate a population's table, and see that it has the sizes of its number of levels."""
    schema = schema_of(table)
    for key in sorted(table.keys() & SharedPopulation.model_fields.keys() - {*schema.model_fields}):
        owner = "a preset" if "syntax" in table else 'preset = "shared_and_configural"'
        raise InputError(f"'{key}' is a setting of {owner}. Remove it.")
    settings = schema.read(table)
    if len(set(settings.labels)) < len(settings.labels) or not all(map(str.strip, settings.labels)):
        raise InputError("groups has an empty or repeated label. Give each group its own.")
    if isinstance(settings, ConfiguralPopulation):
        if settings.standardized:
            raise InputError("a preset sets its own variances. Remove standardized.")
        clustered = "rows" not in table or settings.preset == "shared_and_configural"
        nested = clustered and "sites" in table
    elif settings.syntax is None:
        raise InputError("syntax is empty. Give lavaan syntax, as text.")
    else:
        levels = population_of_syntax(tidy(settings.syntax), settings.labels)[1]
        clustered, nested = levels > 1, levels == 3
    for key in sorted(table.keys() & THREE_LEVELS) if not nested else ():
        remedy = "write a 'level: 3' block" if settings.syntax else "give sites and clusters"
        raise InputError(
            f"'{key}' is a setting of three-level populations. Remove it, or {remedy}."
        )
    for key in sorted(table.keys() & (ONE_LEVEL if clustered else TWO_LEVELS)):
        raise InputError(
            "this population has clusters. Give clusters and cluster_size in place of rows."
            if clustered
            else f"'{key}' is a setting of two-level populations, and this one has one level. "
            + ("Remove it, or rows." if "rows" in table else "Give rows, or write 'level:' blocks.")
        )
    for key in ("sites",) * nested + ("clusters", "cluster_size") if clustered else ("rows",):
        if getattr(settings, key) is None:
            raise InputError(
                f"'{key}' is missing. It must be {schema.model_fields[key].description}."
            )
    stated = settings.clusters
    each = (
        stated.values()
        if isinstance(stated, dict)
        else stated
        if isinstance(stated, list)
        else [stated]
    )
    if clustered and not nested and not all(isinstance(own, int) and own > 1 for own in each):
        raise InputError(
            f"clusters = {table['clusters']} is not valid. It must be a whole number of clusters, "
            f"2 or more{PER_GROUP}."
        )
    return settings
