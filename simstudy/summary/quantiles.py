"""Medians and other quantiles of pooled cells, which need all their replications at once."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from simstudy.core import Floats
from simstudy.summary.measures import Measurer, measured
from simstudy.summary.panels import Panel
from simstudy.summary.selection import Selection

VALUES = 10_000_000  # of each array, in memory at once


class Quantiles(NamedTuple):
    """How to measure a group whose cells are laid end to end, as one sample."""

    name: str  # the column that names a unit: "parameter", "test" or "index"
    read: Callable[[Selection], Iterable[Panel]]
    measurer: Measurer

    def of_groups(self, selection: Selection, units: pd.DataFrame) -> Iterable[pd.DataFrame]:
        """Yield the measures by `group` of `units`, in a pass over the rows for each few names."""
        units = units.dropna(subset=self.name)
        length = units["cell"].map(selection.last)
        units = units.assign(length=length, end=length.groupby(units["group"]).cumsum())
        by_name = units.groupby(self.name, sort=False)
        turns = (by_name["group"].nunique() * by_name["end"].max()).cumsum() // VALUES
        for _, own in units.groupby(units[self.name].map(turns)):
            names = own[self.name].unique().tolist()
            yield self._measured(self.read(selection.named(**{self.name: names})), own)

    def _measured(self, panels: Iterable[Panel], units: pd.DataFrame) -> pd.DataFrame:
        row, groups = pd.factorize(units["group"])
        width = units["end"].max()
        units = units.assign(first=row * width + units["end"] - units["length"])
        arrays: dict[str, Floats] = {}
        for panel in panels:
            own = panel.units[["cell", "model", self.name]].merge(units, how="left")
            for key, values in panel.arrays.items():
                if key not in arrays:
                    arrays[key] = np.full((len(groups), width), np.nan)
                unit, replication = np.nonzero(~np.isnan(values))
                places = own["first"].to_numpy(np.int64)[unit] + replication
                arrays[key].ravel()[places] = values[unit, replication]
        return measured(arrays, self.measurer).set_index(groups)
