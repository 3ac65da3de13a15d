"""A large study on one screen: power by the design's size, and rates and ranges over cells."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from simstudy.design.study import Study
from simstudy.summary.frames import level_text
from simstudy.summary.measures import counts
from simstudy.summary.printing.layout import KINDS, Column, is_thin, kinds
from simstudy.summary.printing.style import Style
from simstudy.summary.printing.text import paragraph, titled
from simstudy.summary.rates import main_tests

SCREEN, LONGEST = 60, 68  # lines: as a rule, and where the study's answer needs more
MOST_ROWS = 20  # in a table of rates
FEW = 100  # replications, below which one rate can have an error of over 5 points
KEYS = ["population", "model", "test"]
THE_REST = (
    "`simstudy summary DIR --table performance` gives bias, coverage and power, and "
    "`simstudy report DIR` the figures."
)
MARKS = {"!": "a cell rests on under 90% of its replications", "~": "a model is not identified"}


def _spread(rows: pd.DataFrame, measure: str, keys: list[str]) -> pd.Series:
    def text(own: pd.DataFrame) -> str:
        values = own[measure]
        pooled = np.average(values, weights=counts(own, measure))
        low, middle, high = (f"{100 * x:.1f}" for x in (values.min(), pooled, values.max()))
        is_partial = is_thin(own, measure).any() or any(own.get("_lacks_a_cell", ()))
        flags = "!" * int(is_partial) + "~" * int(any(own.get("nonregular", ())))
        return f"{middle}\t{f' [{low}, {high}]' * (low != high)}\t{flags and f' {flags}'}"

    groups = rows.dropna(subset=measure).groupby(keys, sort=False, observed=True)
    return pd.Series({levels: text(own) for levels, own in groups}, dtype=object)


class _Screen:
    def __init__(self, study: Study, width: int) -> None:
        self.study, self.width, self.style = study, width, Style(labels=study.labels)

    def table(
        self,
        rows: pd.DataFrame,
        keys: list[str],
        entries: list[tuple[str, pd.Series]],
        most: int = MOST_ROWS,
    ) -> str:
        """Lay out entries that are indexed by `keys`, with a table for each population."""
        orders = {key: list(rows[key].unique()) for key in keys} | {"model": self.study.names}
        places = sorted(
            {place for _, own in entries for place in own.index},
            key=lambda place: [orders[k].index(x) for k, x in zip(keys, place, strict=True)],
        )
        parts, style = [], self.style
        for population in dict.fromkeys(place[0] for place in places[:most]):
            own = [place for place in places[:most] if place[0] == population]
            left = [
                Column(style.name(key), [style.level(key, place[i]) for place in own])
                for i, key in enumerate(keys)
            ]
            right = [Column(title, [texts.get(p, "") for p in own]) for title, texts in entries]
            right = [column for column in right if any(column.texts)]
            title = f"population {left[0].texts[0]}" * (len(orders["population"]) > 1)
            parts.append(titled(title, left[1:], right, self.width).replace("==\n\n", "==\n"))
        more = len(places) - most
        return "\n".join(parts + [f"... and {more:,} more rows"] * (more > 0))

    def convergence(self, rows: pd.DataFrame) -> str:
        shares = [(name, _spread(rows, name, KEYS[:2])) for name in ("converged", "admissible")]
        return "CONVERGENCE\n" + self.table(rows, KEYS[:2], shares)

    def _heading(self, title: str, rates: pd.DataFrame) -> tuple[str, list[str]]:
        """Return a title and the rows' keys. Where each model has one test, the title names it."""
        if rates.groupby("model")["test"].nunique().max() > 1:
            return paragraph(title, self.width), KEYS
        tests = ", ".join(self.style.level("test", name) for name in rates["test"].unique())
        return paragraph(f"{title} ({tests})", self.width), KEYS[:2]

    def rejections(self, rates: pd.DataFrame, alpha: float) -> str:
        if rates.empty:
            return ""
        title, keys = self._heading(f"REJECTION RATES AT ALPHA = {alpha:g}", rates)
        *usual, other = (  # apart, since three columns seldom fit
            (name.split(" rejection")[0], _spread(rates[kinds(rates) == kind], "rate", keys))
            for kind, name in KINDS.items()
        )
        tables = (self.table(rates, keys, entries) for entries in (usual, [other]))
        return "\n".join(filter(None, [title, *tables]))

    def powers(self, rates: pd.DataFrame, alpha: float) -> Iterator[str]:
        """Yield power with a column for each size, pooled over ever more of the other factors."""
        factors = [name for name in self.study.factors if name in rates]
        rates = rates.assign(**{name: rates[name].map(level_text) for name in factors})
        factors = [name for name in factors if rates[name].nunique() > 1]
        if not (sizes := [name for name in factors if _sets_the_size(self.study, name)]):
            return
        size = max(sizes, key=lambda name: rates[name].nunique())
        title = f"POWER AT ALPHA = {alpha:g}, BY {self.style.name(size)}"
        title, first = self._heading(title, rates)
        others = [name for name in factors if name != size]
        others.sort(key=lambda name: -rates.groupby(name)["rate"].mean().var())
        for kept in range(len(others), -1, -1):
            keys = [*first, *others[:kept]]
            if len(rates.drop_duplicates(keys)) < SCREEN:
                entries = [
                    (self.style.level(size, level), _spread(own, "rate", keys))
                    for level, own in rates.groupby(size, sort=False)
                ]
                yield f"{title}\n{self.table(rates, keys, entries, SCREEN)}"

    def key(self, text: str) -> str:
        marks = "".join(
            f"{mark}: {meaning}. " for mark, meaning in MARKS.items() if f" {mark}" in text
        )
        fewest = min(cell.replications for cell in self.study.cells)
        few = f"With {fewest} replications in a cell, chance widens a range. "
        marks = few * (fewest < FEW and " [" in text) + marks
        return f"Each entry: a %, over several cells pooled [lowest, highest]. {marks}"

    def with_key(self, *parts: str) -> str:
        text = "\n\n".join(filter(None, parts))
        key = (
            f"{self.key(text)}`simstudy summary DIR` gives each cell with its Monte Carlo error, "
            f"and `--by FACTOR` one factor's effect. {THE_REST}"
        )
        return f"{text}\n\n{paragraph(key, self.width)}"


def _sets_the_size(study: Study, factor: str) -> bool:
    """Say whether cells that differ in this factor alone differ in their number of rows."""
    rows: dict[tuple[object, ...], float] = {}
    for cell in study.cells:
        others = (level for name, level in cell.factors.items() if name != factor)
        if rows.setdefault((cell.population, *others), cell.rows) != cell.rows:
            return True
    return False


def _with_lacking_cells(rates: pd.DataFrame) -> pd.DataFrame:
    lacking = rates["rate"].isna().groupby([rates[key] for key in KEYS]).transform("any")
    return rates.assign(_lacks_a_cell=lacking).dropna(subset="rate")


def effects_text(effects: pd.DataFrame, study: Study, alpha: float, width: int) -> str:
    """Lay out the power of coefficients, to follow a small study's tests."""
    screen, effects = _Screen(study, width), _with_lacking_cells(effects)
    if not (text := next(screen.powers(effects, alpha), "")):
        entries = [("power", _spread(effects, "rate", KEYS))]
        text = f"POWER AT ALPHA = {alpha:g}\n{screen.table(effects, KEYS, entries)}"
    return f"{text}\n\n{paragraph(screen.key(text), width)}"


def overview_text(
    convergence: pd.DataFrame,
    rates: pd.DataFrame,
    effects: pd.DataFrame,
    study: Study,
    alpha: float,
    width: int,
) -> str:
    """The `effects`, which are the power of coefficients, join the tests if there is room."""
    screen, rates = _Screen(study, width), rates[main_tests(rates)].dropna(subset="test")
    first, choices = screen.convergence(convergence), [_with_lacking_cells(rates)]
    if len(effects):
        choices.insert(0, _with_lacking_cells(pd.concat([rates, effects], ignore_index=True)))
    for shown in choices:
        is_power = kinds(shown) == "P"
        rest = screen.rejections(shown[~is_power], alpha)
        for power in screen.powers(shown[is_power], alpha):
            if (text := screen.with_key(first, power, rest)).count("\n") < LONGEST:
                return text
    has_room = len(choices[0].drop_duplicates(KEYS)) <= MOST_ROWS
    return screen.with_key(first, screen.rejections(choices[0 if has_room else -1], alpha))
