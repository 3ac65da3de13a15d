"""The answer of a search for a sample size."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from simstudy.summary.frames import level_text
from simstudy.summary.measures import mcse_column
from simstudy.summary.printing import formats
from simstudy.summary.printing.layout import is_thin
from simstudy.summary.printing.style import Style, rounded
from simstudy.summary.printing.terminal import problems_text
from simstudy.summary.printing.text import paragraph

if TYPE_CHECKING:
    from simstudy.report.canvas import Figure


class Question(NamedTuple):
    vary: str
    model: str
    parameter: str | None
    test: str | None
    measure: str
    target: float
    alpha: float

    @property
    def name(self) -> str:
        return self.parameter or self.test or ""


class Plan:
    """The smallest `value` that reaches a target, or None, with its 95% Monte Carlo `interval`.

    A limit is None where it lies beyond the range searched. `curve` has each value that was tried.
    """

    def __init__(
        self, question: Question, points: pd.DataFrame, found: Sequence[Any], messages: pd.DataFrame
    ) -> None:
        """`found` holds the value, and the limits of its interval."""
        self._question = question
        self._messages = messages
        self.value: float | None = found[0]
        self.interval: tuple[float | None, float | None] = found[1], found[2]
        self.reached = self.value is not None
        measure = question.measure
        columns = [question.vary, "replications", "n", "n_failed", "value", "mcse"]
        names = {"value": measure, "mcse": mcse_column(measure)}
        self.curve = points[columns + ["null_true"] * (measure == "power")].rename(columns=names)
        self.curve = self.curve.reset_index(drop=True)

    def _verdict(self) -> str:
        q, curve, (low, high) = self._question, self.curve, self.interval
        level = f" at alpha = {q.alpha:g}" * (q.measure == "power")
        goal = f"{q.measure} {q.target:g} for {q.name} in {q.model}{level}"
        first, last = (level_text(curve[q.vary].iloc[i]) for i in (0, -1))
        if self.value is None:
            text = f"The target, {goal}, was not reached with {q.vary} from {first} to {last}. "
            text += f"At {last}, {self._measure_at(-1) or 'no fit gave a result'}."
            return text + " That is within Monte Carlo error of the target." * (low is not None)
        upper = f"beyond {last}" if high is None else level_text(high)
        if level_text(self.value) == first:
            text = (
                f"The lower end of the range, {q.vary} = {first}, already reaches {goal}: there "
                f"{self._measure_at(0)}. To find the smallest value that does, search a lower "
                "range with --between."
            )
            if upper != first:
                text += f" Within Monte Carlo error, the need may be as high as {upper}."
        else:
            text = (
                f"{q.vary} = {level_text(self.value)} is the smallest value that reaches {goal} "
                f"(95% Monte Carlo interval: {level_text(low)} to {upper})."
            )
            if level_text(low) == first:
                text += f" Nothing below {first} was tried, and a smaller value may do."
        nearest = (curve[q.vary] - self.value).abs().nsmallest(2).index
        if is_thin(curve, q.measure)[nearest].any():
            text += (
                f" Near it, under 90% of the fits are usable, and {q.measure} counts only those."
            )
        if "null_true" in curve and curve["null_true"][curve["n"] > 0].isna().any():
            text += " This is power only if the null hypothesis is false, which is not known here."
        return text

    def _measure_at(self, row: int) -> str:
        """Say what the measure is at a point of the curve, or nothing if no fit gave it."""
        measure, point = self._question.measure, self.curve.iloc[row]
        (value, mcse), *_ = rounded([float(point[measure])], [float(point[mcse_column(measure)])])
        return value and f"{measure} is {value} (Monte Carlo SE {mcse or 'unknown'})"

    def plot(self) -> "Figure":
        """Return the curve, with the target, the answer and its interval."""
        from simstudy.report import charts  # matplotlib is slow to import
        from simstudy.report.canvas import GREY, PALE, literal

        q, (low, high) = self._question, self.interval
        label, table = f"{q.measure} ({literal(q.name)})", self.curve.assign(model=q.model)
        chart = charts.Chart(table, q.measure, label, [q.vary], [], [q.model], Style(), q.target)
        figure = charts.lines(chart, q.vary)
        if self.value is not None and low is not None:
            axes = figure.axes[0]
            axes.axvspan(low, table[q.vary].max() if high is None else high, color=PALE, zorder=0)
            axes.axvline(self.value, color=GREY, linewidth=0.8)
            axes.set_title(literal(f"{q.vary} = {level_text(self.value)}"), fontsize=9)
        return figure

    def __repr__(self) -> str:
        width = formats.terminal_width(None)
        parts = [paragraph(self._verdict(), width), formats.table(self.curve).rstrip()]
        return "\n\n".join(filter(None, [*parts, problems_text(self._messages, width)]))

    def _repr_html_(self) -> str:
        from simstudy.report.markup import card

        return card(self._verdict(), problems_text(self._messages, 500).splitlines(), [self.curve])
