"""Any summary table as CSV."""

import pandas as pd


def _inert(value: object) -> object:
    """Keep a spreadsheet from reading text as a formula."""
    return (
        f"'{value}"
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )


def csv_text(table: pd.DataFrame) -> str:
    texts = {name: table[name].map(_inert) for name in table.select_dtypes(["object", "str"])}
    safe = table.assign(**texts).rename(columns=_inert)
    return safe.to_csv(index=False, lineterminator="\n", float_format="%.10g")
