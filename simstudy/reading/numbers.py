"""Read text as numbers, with decimal points or commas and with thousands set apart."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

# What programs write for a missing number.
MISSING = ("NA", "N/A", "n/a", "NaN", "nan", ".", "NULL", "#N/A", "#NULL!")
TWO_WAYS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # 1.234 is either about one, or above a thousand
NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
OTHER = {".": ",", ",": "."}


def matches(texts: Any, pattern: str) -> Any:
    return pc.fill_null(pc.match_substring_regex(texts, pattern), False)


def count(flags: Any) -> int:
    return pc.sum(flags).as_py() or 0


def grouped(mark: str) -> str:
    """Return the pattern of a number whose thousands are set apart, under this decimal mark."""
    return rf"^[-+]?[1-9]\d{{0,2}}([{OTHER[mark]}{SPACES}]\d{{3}})+([{mark}]\d*)?$"


def shown_mark(texts: Any) -> str | None:
    """Return the decimal mark of most of the numbers that can be read one way only."""
    for sample in (texts[:1000], texts):
        sample = pc.unique(sample)
        sample = sample.filter(pc.invert(matches(sample, TWO_WAYS)))
        votes = {
            mark: count(matches(sample, rf"^[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?$"))
            + count(pc.and_(matches(sample, grouped(mark)), matches(sample, "[.,]")))
            for mark in OTHER
        }
        if votes["."] != votes[","]:
            return max(votes, key=votes.__getitem__)
    return None


def as_floats(texts: Any) -> Any | None:
    """Return the numbers, if every value is one."""
    try:
        pc.cast(texts[:100], pa.float64())  # most failures cost little this way
        return pc.cast(texts, pa.float64())
    except pa.ArrowInvalid:
        return None


def respelled(texts: Any, mark: str) -> tuple[Any, Any]:
    """Return the texts with each number spelled as Python does, and which of them are numbers."""
    apart = matches(texts, grouped(mark))
    plain = texts
    if count(apart):
        plain = pc.if_else(
            apart, pc.replace_substring_regex(texts, f"[{OTHER[mark]}{SPACES}]", ""), texts
        )
    if mark == ",":
        plain = pc.replace_substring(plain, ",", ".")
    is_number = matches(plain, NUMBER)
    return pc.if_else(is_number, plain, texts), is_number
