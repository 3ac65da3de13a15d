"""Decide whether a column holds numbers or labels, and which of its values are missing."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from simstudy.core import Floats, InputError, Ints
from simstudy.reading import numbers
from simstudy.reading.header import name_of
from simstudy.reading.numbers import MISSING, OTHER, TWO_WAYS, count, matches
from simstudy.reading.options import Code

# With either sign: 7 to 9, 95 to 99, 995 to 999, and so on; and 66, 777, 8888 and their like.
USUAL_CODES = (
    *(7, 8, 9),
    *(10**digits - less for digits in range(2, 7) for less in range(1, 6)),
    *(int(digit * digits) for digits in range(2, 7) for digit in "678"),
)
ID = r"^(0\d+|\d{16,})$"
PLAIN = r"^-?(0|[1-9]\d{0,14})(\.0+|\.\d*[1-9])?$"  # as a label, no other text is this number


def is_text(values: Any) -> bool:
    kind = values.type
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_ascii(texts: Any) -> bool:
    return pc.all(pc.string_is_ascii(texts), min_count=0).as_py()


def without(values: Any, unwanted: Any) -> Any:
    found = pc.is_in(values, pa.array(unwanted, values.type))
    return pc.if_else(found, None, values) if count(found) else values


@dataclass
class Column:
    name: str
    values: Any  # of pyarrow; text is trimmed, and null where it is empty
    rows: Ints
    codes: list[Code]  # declared as missing
    is_label: bool  # whether it is known to tell units or groups apart
    own_codes: bool  # whether the codes were declared for this very column
    doubt: Callable[[str], None] | None  # takes warnings; None if the column will not be used
    strict: bool  # whether a model is about to use it

    @cached_property
    def texts(self) -> Any:
        """The values that may be numbers."""
        texts = without(self.values, [*MISSING, *self.word_codes])
        return texts if is_ascii(texts) else pc.replace_substring(texts, "\N{MINUS SIGN}", "-")

    @cached_property
    def mark(self) -> str | None:
        return numbers.shown_mark(self.texts) if is_text(self.values) else None

    @cached_property
    def word_codes(self) -> list[str]:
        return [code for code in self.codes if isinstance(code, str)]

    @cached_property
    def number_codes(self) -> list[float]:
        texts = (str(code).replace(",", ".") for code in self.codes)
        return [float(text) for text in texts if re.match(numbers.NUMBER, text)]

    def place(self, flags: Any) -> str:
        i = int(np.argmax(np.asarray(flags)))
        value = self.values[i].as_py()
        shown = f"{value:.15g}" if isinstance(value, float) else str(value)[:80]
        return f"'{self.name}' holds '{shown}' in row {self.rows[i]}"

    def read(self, typed: bool, stated: str | None, usual: str | None) -> Any:
        """Return the column for pandas, given the stated and the file's usual decimal mark."""
        kind = self.values.type
        if is_text(self.values) and not typed:
            return self._labels() if self.is_label else self._parsed(stated, usual)
        if is_text(self.values):
            return self._words(self.values)
        if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            return self._measured(pc.cast(self.values, pa.float64()).to_numpy())
        if pa.types.is_integer(kind):
            if not self._beyond_floats():
                return self._measured(pc.cast(self.values, pa.float64()).to_numpy())
            return self._words(pc.cast(self.values, pa.string()))
        series = self.values.to_pandas()
        return (
            series.mask(series.isin(self.word_codes + self.number_codes)) if self.codes else series
        )

    def _beyond_floats(self) -> bool:
        return any(abs(end or 0) > 2**53 for end in pc.min_max(self.values).as_py().values())

    def _labels(self) -> Any:
        """Return numbers only if each is spelled the one way, so that no two labels merge."""
        spellings = pc.unique(self.texts).drop_null()
        if count(matches(spellings, PLAIN)) < len(spellings):
            return self._words(self.values)
        return self._measured(pc.cast(self.texts, pa.float64()).to_numpy())

    def _parsed(self, stated: str | None, usual: str | None) -> Any:
        texts, mark = self.texts, stated or self.mark or usual
        if not stated and self.doubt:
            self._check_one_way(mark)
        plain, floats = texts, None
        if mark != ",":
            floats = numbers.as_floats(plain)
        elif not count(pc.match_substring(texts, ".")):
            floats = numbers.as_floats(plain := pc.replace_substring(texts, ",", "."))
        if floats is None:
            plain, is_number = numbers.respelled(texts, mark or ".")
            if 2 * count(is_number) <= len(texts) - texts.null_count:
                return self._words(self.values)
            if (floats := numbers.as_floats(plain)) is None:
                self._name_stray(pc.and_not(pc.is_valid(texts), is_number))
                return self._words(self.values if count(matches(texts, ID)) else plain)
        if self._spelling_counts(plain, floats):
            return self._words(self.values)
        return self._measured(floats.to_numpy())

    def _name_stray(self, strays: Any) -> None:
        """Text among numbers would make a factor of a predictor."""
        message = (
            f"{self.place(strays)}, which is not a number. Correct it, declare it as a missing "
            "code, or name the column in labels."
        )
        if self.doubt and self.strict:
            raise InputError(message)
        if self.doubt:
            self.doubt(message)

    def _check_one_way(self, mark: str | None) -> None:
        """Refuse a value such as 1.234, unless the file shows what its mark means."""
        texts = self.texts
        if mark and not count(pc.match_substring(texts, OTHER[mark])):
            return
        unclear = matches(texts, TWO_WAYS)
        if mark:
            if count(pc.and_not(matches(texts, numbers.grouped(mark)), unclear)):
                return  # other values set their thousands apart
            unclear = pc.and_(unclear, matches(texts, f"[{OTHER[mark]}]"))
        if count(unclear):
            raise InputError(
                f"{self.place(unclear)}, whose mark may set apart decimals or thousands. Set "
                'decimal to "." or ",", whichever the file has for decimals.'
            )

    def _spelling_counts(self, plain: Any, floats: Any) -> bool:
        """Say whether these are labels, of which 007 and 7, or 1.1 and 1.10, are not the same."""
        if count(matches(plain[:1000], r"\.\d{3}")):
            return False
        spellings = pc.unique(pc.replace_substring_regex(pc.unique(plain), r"\.0*$", ""))
        if len(spellings) <= len(pc.unique(floats)):
            return False
        if count(matches(spellings, ID)):
            return True
        if self.doubt:
            self.doubt(
                f"'{self.name}' spells one number in several ways, as 1.1 and 1.10 do. They are "
                "read as equal. If they are ids, name the column in labels."
            )
        return False

    def _measured(self, values: Floats) -> Any:
        holes = np.isin(values, self._codes_that_apply(values))
        values = np.where(holes, np.nan, values) if holes.any() else values
        if self.doubt and not self.is_label:
            self._doubt_undeclared(values)
        whole = np.isfinite(values).all() and (values == np.rint(values)).all()
        return values.astype(np.int64) if whole and (np.abs(values) <= 2**53).all() else values

    def _codes_that_apply(self, values: Floats) -> list[float]:
        """A code such as 99 that is declared for the whole file leaves the cluster 99 alone."""
        if self.own_codes or not self.is_label:
            return self.number_codes
        kept = np.isin(values, [code for code in self.number_codes if code >= 0])
        if self.doubt and kept.any():
            self.doubt(
                f"{self.place(kept)}, which is read as a label. If it is missing there too, "
                "declare the code for that column."
            )
        return [code for code in self.number_codes if code < 0]

    def _doubt_undeclared(self, values: Floats) -> None:
        ends = np.fmin.reduce(values), np.fmax.reduce(values)
        if not self.doubt or not any(abs(end) in USUAL_CODES for end in ends):
            return
        usual = np.isin(np.abs(values), USUAL_CODES)
        rest = values[np.isfinite(values) & ~usual]
        if len(rest) and rest.min() == rest.max():
            rest = values[np.abs(values) < 10]
        if len(rest) and (reach := 2 * np.ptp(rest)):
            far = usual & ((values < rest.min() - reach) | (values > rest.max() + reach))
            for code in np.unique(values[far])[:5]:
                self.doubt(
                    f"{self.place(values == code)}, far from its other values. If that stands "
                    "for a missing value, declare it as a missing code."
                )

    def _words(self, texts: Any) -> Any:
        is_number = matches(texts, numbers.NUMBER) if self.number_codes else None
        if is_number is not None and count(is_number):
            values = pc.cast(pc.if_else(is_number, texts, None), pa.float64()).to_numpy()
            texts = pc.if_else(np.isin(values, self._codes_that_apply(values)), None, texts)
        words = [code for code in self.word_codes if not re.match(numbers.NUMBER, code)]
        texts = without(texts, words)
        if not is_ascii(texts):  # an accent may be one character or two
            spellings = pc.unique(texts).drop_null()
            composed = pa.array(map(name_of, spellings.to_pylist()), texts.type)
            texts = composed.take(pc.index_in(texts, spellings))
        if self.doubt:
            self._doubt_labels(texts, self.doubt)
        return pd.Series(texts, dtype="str")

    def _doubt_labels(self, texts: Any, doubt: Callable[[str], None]) -> None:
        if count(marked := pc.is_in(texts, pa.array(MISSING, texts.type))):
            doubt(
                f"{self.place(marked)}, which is read as a label. If it stands for a missing "
                "value, declare it as a missing code."
            )
        seen: dict[str, str] = {}
        for label in pc.unique(texts).drop_null().to_pylist() if self.is_label else ():
            if (other := seen.setdefault(label.casefold(), label)) != label:
                place = self.place(pc.fill_null(pc.equal(texts, label), False))
                return doubt(f"{place} and '{other}' above it. They are read as two labels.")
        return None
