"""A sheet as plain text that fits a terminal."""

import textwrap
from collections.abc import Iterator
from itertools import groupby, zip_longest

from simstudy.summary.printing.layout import Column, Sheet

GAP = "  "
SECTION = 5  # rows that a section should have, on average


def _lined_up(pieces: list[str], widths: list[int]) -> str:
    """Set each piece flush right, or flush left if it follows another after a space."""
    padded = enumerate(zip(pieces + [""] * len(widths), widths, strict=False))
    return "".join(p.ljust(n) if i and p.startswith(" ") else p.rjust(n) for i, (p, n) in padded)


class _Block:
    """A column with its texts lined up, and its title broken after underscores and colons."""

    def __init__(self, column: Column) -> None:
        parts = [text.split("\t") for text in column.texts]
        widths = [max(map(len, pieces)) for pieces in zip_longest(*parts, fillvalue="")]
        texts = [_lined_up(own, widths) for own in parts]
        words = column.title.replace("_", "_\0").replace(": ", ":\0 ").split("\0")
        self.width, self.title = max(map(len, [*texts, *words])), [""]
        for word in words:
            if len(self.title[-1]) + len(word) > self.width:
                self.title.append("")
            self.title[-1] += word
        self.body = ["-" * self.width, *texts]

    def lines(self, height: int) -> list[str]:
        blank = [""] * (height - len(self.title))
        return [text.rjust(self.width) for text in (*blank, *self.title, *self.body)]


def _span(blocks: list[_Block]) -> int:
    return sum(block.width + len(GAP) for block in blocks)


def _side_by_side(left: list[_Block], rest: list[_Block], width: int) -> Iterator[str]:
    """Yield tables that fit the width, each with the label columns and as many others as fit."""
    while True:
        blocks, rest = [*left, *rest[:1]], rest[1:]
        while rest and _span(blocks) + rest[0].width <= width:
            blocks.append(rest.pop(0))
        height = max((len(block.title) for block in blocks), default=0)
        rows = zip(*(block.lines(height) for block in blocks), strict=True)
        yield "\n".join(GAP.join(row).rstrip() for row in rows)
        if not rest:
            return


def titled(title: str, labels: list[Column], entries: list[Column], width: int) -> str:
    tables = _side_by_side([*map(_Block, labels)], [*map(_Block, entries)], width)
    return "\n\n".join([*[f"== {title} =="] * bool(title), *tables])


def paragraph(text: str, width: int) -> str:
    return textwrap.fill(text, min(width, 100))


def sheet_text(sheet: Sheet, width: int) -> str:
    """Return the table. If it is too wide, its first labels become the titles of sections."""
    left, hoisted = [*map(_Block, sheet.labels)], 0
    count = len([*sheet.labels, *sheet.entries][0].texts)
    if _span(left) + _span([*map(_Block, sheet.entries)]) > width + len(GAP):
        while len(left) - hoisted > 1 and _span(left[hoisted:]) > width / 5:
            levels = zip(*(column.texts for column in sheet.labels[: hoisted + 1]), strict=True)
            if count < SECTION * len(list(groupby(levels))):
                break
            hoisted += 1

    def title(row: int) -> str:
        return ", ".join(f"{c.title} {c.texts[row]}" for c in sheet.labels[:hoisted])

    sections = []
    for name, group in groupby(range(count), title):
        rows = list(group)
        labels, entries = (
            [Column(column.title, column.texts[rows[0] : rows[-1] + 1]) for column in columns]
            for columns in (sheet.labels[hoisted:], sheet.entries)
        )
        sections.append(titled(name, labels, entries, width))
    return "\n\n".join(filter(None, [paragraph(sheet.note, width), *(sections or ["(no rows)"])]))
