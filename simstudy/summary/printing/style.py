"""How a table spells its names and numbers."""

import math
import unicodedata
from collections.abc import Sequence
from statistics import mode
from typing import Literal

from simstudy.settings import Schema, setting
from simstudy.summary.frames import level_text

# The measures that are shares of a whole, or relative to one.
PROPORTIONS = (
    *("converged", "admissible", "rate", "power", "coverage", "bias_eliminated_coverage"),
    *("relative_bias", "relative_se_error", "relative_precision", "chosen", "good_fit"),
    *("rate_difference", "power_difference", "coverage_difference"),
)


class Style(Schema):
    percent: bool = setting(False, "true or false")
    decimals: int | None = setting(None, "a whole number from 0 to 10", ge=0, le=10)
    errors: Literal["brackets", "note", "none"] = setting(
        "brackets", '"brackets", "note" or "none"'
    )
    labels: dict[str, str] = setting({}, 'a table of texts, such as {"clusters": "Schools"}')

    def _label(self, key: str, otherwise: str) -> str:
        """Text from a word processor has unbreakable spaces, and may have its accents apart."""
        if key not in self.labels:
            return otherwise
        text = unicodedata.normalize("NFC", self.labels[key])
        return level_text("".join(" " if unicodedata.category(c) == "Zs" else c for c in text))

    def name(self, column: object) -> str:
        return self._label(text := level_text(column), text)

    def level(self, column: object, value: object) -> str:
        """Return the label of "column=level", else that of a name such as a model's."""
        text = level_text(value)
        own = self._label(text, text) if isinstance(value, str) else text
        return self._label(f"{column}={text}", own)

    def condition(self, column: object, value: object) -> str:
        """Return "column = level", or the label that the level has of its own."""
        text = self.level(column, value)
        return text if text != level_text(value) else f"{self.name(column)} = {text}"

    def scale(self, measure: str) -> float:
        return 100 if self.percent and measure in PROPORTIONS else 1

    def title(self, measure: str) -> str:
        return self.name(measure) + " (%)" * (self.scale(measure) > 1)

    def numbers(
        self, measure: str, values: Sequence[float], errors: Sequence[float]
    ) -> list[tuple[str, str]]:
        """Return the text of each value and of its Monte Carlo error."""
        values, errors = ([self.scale(measure) * x for x in own] for own in (values, errors))
        if self.decimals is None:
            return rounded(values, errors, 1 if self.scale(measure) > 1 else 3)
        texts = (
            [_fixed(x, self.decimals) if x == x else "" for x in own] for own in (values, errors)
        )
        return list(zip(*texts, strict=True))


def _decimals(value: float, mcse: float) -> int | None:
    """Return the place of the error's first digit, or of its second if the first is 1 or 2."""
    if not (math.isfinite(mcse) and mcse > 1e-12 * abs(value)):
        return None
    return -math.floor(math.log10(mcse / 2.95))


def _fixed(value: float, decimals: int) -> str:
    return f"{round(value, decimals) + 0.0:.{max(decimals, 0)}f}"


def rounded(
    values: Sequence[float], errors: Sequence[float], if_exact: int = 3
) -> list[tuple[str, str]]:
    """Return each value and its error, without the digits that are only Monte Carlo noise."""
    places = [_decimals(value, mcse) for value, mcse in zip(values, errors, strict=True)]
    usual = mode([p for p in places if p is not None and 0 <= p <= 8] or [if_exact])
    texts = []
    for value, mcse, own in zip(values, errors, places, strict=True):
        if math.isnan(value):
            texts.append(("", ""))
        elif own is None:
            exact = math.isfinite(value) and round(value, usual) == value
            text = _fixed(value, usual) if exact else f"{value:.4g}"
            texts.append((text, _fixed(0, usual) if math.isfinite(mcse) else ""))
        elif abs(own) > 8:
            digits = max(0, own + math.floor(math.log10(abs(value) or mcse)))
            texts.append((f"{value:.{digits}e}", f"{mcse:.1e}"))
        else:
            texts.append((_fixed(value, own), _fixed(mcse, own)))
    return texts
