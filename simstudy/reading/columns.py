"""Turn a file's cells into columns of numbers or of labels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from simstudy.core import InputError
from simstudy.reading import numbers
from simstudy.reading.checks import Fault
from simstudy.reading.layout import name_of
from simstudy.reading.options import ROW, Cells, Options, without_codes

ID = r"^(0\d+|\d{16,})$"
TEXT = (pa.string(), pa.large_string())
TWO_WAYS = (
    'whose mark may set apart decimals or thousands. Set decimal to "." or ",", whichever the '
    "file has for decimals."
)
MERGED = (
    "and spells one number in several ways, as 1.1 and 1.10 do. They are read as equal. If they "
    "are ids, name the column in labels."
)


class Data(NamedTuple):
    frame: pd.DataFrame
    faults: dict[str, Fault]  # met in reading, by column; they count only if it is used


def data_of(cells: Cells, options: Options, is_label: Callable[[str], bool]) -> Data:
    cells = _filled(cells)
    faults, read = {}, {}
    codes = {name: options.codes_of(name, is_label(name)) for name in cells.names}
    texts = {
        i: _candidates(values, codes[cells.names[i]])
        for i, values in enumerate(cells.columns)
        if values.type in TEXT and not cells.typed
    }
    marks = {i: numbers.shown_mark(texts[i]) for i in texts if not is_label(cells.names[i])}
    shown = set(marks.values()) - {None}
    usual = shown.pop() if len(shown) == 1 else None if shown else cells.decimal
    for i, (name, values) in enumerate(zip(cells.names, cells.columns, strict=True)):
        found = numbers.parsed_labels(texts[i]) if i in texts and i not in marks else None
        if i in marks:
            mark = options.decimal or marks[i] or usual
            found = numbers.parsed(texts[i], mark or ".")
            if not options.decimal and (row := numbers.ambiguous(texts[i], mark)) >= 0:
                faults[name] = Fault(row, texts[i][row].as_py(), TWO_WAYS)
            elif found is not None and (spelled := numbers.merged_spellings(texts[i], found)):
                if numbers.count(numbers.matches(spelled, ID)):
                    found = None
                elif found.type not in TEXT:
                    faults[name] = Fault(0, values[0].as_py(), MERGED, is_sure=False)
        column = _series(values if found is None else found)
        column = without_codes(column, codes[name], is_label(name))
        is_whole = column.dtype == float and column.eq(column.round().clip(-(2**53), 2**53)).all()
        read[i] = column.astype(np.int64) if is_whole else column
    frame = pd.DataFrame(read, copy=False)
    frame.columns, frame.index = cells.names, pd.Index(cells.rows, name=ROW)
    return Data(frame, faults)


def _filled(cells: Cells) -> Cells:
    """Trim the text, and drop columns without a name and rows without a value."""
    columns = [
        numbers.without(pc.utf8_trim_whitespace(values), [""]) if values.type in TEXT else values
        for name, values in zip(cells.names, cells.columns, strict=True)
        if name
    ]
    kept = np.any([np.asarray(pc.is_valid(values)) for values in columns], axis=0)
    if not kept.any():
        raise InputError("it has no rows of data.")
    columns = columns if kept.all() else [values.filter(kept) for values in columns]
    names = [name for name in cells.names if name]
    return cells._replace(names=names, columns=columns, rows=cells.rows[kept])


def _candidates(values: Any, codes: list[Any]) -> Any:
    """Return the values that may be numbers."""
    texts = numbers.without(values, [*numbers.MISSING, *(c for c in codes if isinstance(c, str))])
    return texts if _is_ascii(texts) else pc.replace_substring(texts, "\N{MINUS SIGN}", "-")


def _is_ascii(texts: Any) -> bool:
    return pc.all(pc.string_is_ascii(texts), min_count=0).as_py()


def _series(values: Any) -> pd.Series:
    kind = values.type
    if kind in TEXT and not _is_ascii(values):  # an accent may be one character or two
        spellings = pc.unique(values).drop_null()
        values = pa.array(map(name_of, spellings.to_pylist())).take(pc.index_in(values, spellings))
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        try:
            values = pc.cast(values, pa.float64())
        except pa.ArrowInvalid:  # ids with more digits than a float has
            values = pc.cast(values, pa.string())
    return values.to_pandas(date_as_object=False)
