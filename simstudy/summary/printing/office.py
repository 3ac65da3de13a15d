"""A paper's table as a Word or Excel file, with rules above and below its head and at its foot."""

import io
import re
from itertools import accumulate
from typing import Any

from simstudy.core import InputError
from simstudy.summary.printing.paper import Entry, Paper

MOST_CELLS, MOST_COLUMNS = 20_000, 63  # in Word, which has no more columns
MARGIN, CHARACTER = 72, 0.62  # in points, and as a share of the font's size
PADDING = 11  # the points that Word keeps free in a cell, at any size of font


def _text(entry: Entry, is_number: bool) -> str:
    value = re.sub(r"^-(?=\d)", "\N{MINUS SIGN}", entry.value) if is_number else entry.value
    return "\N{EN DASH}" if value == "-" else value


def _widths(table: Paper) -> list[int]:
    """Return each column's characters. Titles may break between words."""
    widths = []
    for title, *entries in zip(table.head[-1], *table.body, strict=True):
        texts = [entry.value + entry.error + entry.footnotes for entry in entries]
        widths.append(1 + max(6, *map(len, ["", *title.text.split(), *texts])))
    return widths


def _rule(cell: Any, side: str) -> None:
    from docx.oxml import OxmlElement
    from docx.oxml.ns import qn

    properties = cell._tc.get_or_add_tcPr()
    borders = properties.find(qn("w:tcBorders"))
    if borders is None:
        properties.append(borders := OxmlElement("w:tcBorders"))
    borders.append(OxmlElement(f"w:{side}", {qn("w:val"): "single", qn("w:sz"): "6"}))


def word(table: Paper) -> bytes:
    import docx
    from docx.enum.section import WD_ORIENT
    from docx.enum.text import WD_ALIGN_PARAGRAPH as ALIGN
    from docx.shared import Pt

    widths = _widths(table)
    if len(widths) > MOST_COLUMNS or len(widths) * len(table.body) > MOST_CELLS:
        raise InputError(
            f"a Word table has at most {MOST_COLUMNS} columns and {MOST_CELLS:,} cells. Choose "
            "fewer with where, by and measures, or write it for Excel."
        )
    document: Any = docx.Document()
    normal, page = document.styles["Normal"], document.sections[0]
    page.left_margin = page.right_margin = Pt(MARGIN)
    normal.paragraph_format.space_before = normal.paragraph_format.space_after = Pt(1)

    def fitting_size() -> float:
        room = page.page_width.pt - 2 * MARGIN - PADDING * len(widths)
        return float(room / (CHARACTER * sum(widths)))

    if fitting_size() < 10:
        page.orientation = WD_ORIENT.LANDSCAPE
        page.page_width, page.page_height = page.page_height, page.page_width
    size = max(6, min(10, int(fitting_size())))
    normal.font.name, normal.font.size = "Times New Roman", Pt(size)
    grid = document.add_table(0, len(widths))
    grid.autofit = False
    for column, width in zip(grid.columns, widths, strict=True):
        column.width = Pt(CHARACTER * size * width + PADDING)
    for depth, spans in enumerate(table.head):
        cells = grid.add_row().cells
        for span, end in zip(spans, accumulate(span.width for span in spans), strict=True):
            cell = cells[end - span.width].merge(cells[end - 1])
            cell.text = span.text
            cell.paragraphs[0].alignment = ALIGN.LEFT if end <= table.stub else ALIGN.CENTER
            for side in ["top"] * (depth == 0) + ["bottom"] * bool(span.text):
                _rule(cell, side)
    for row in table.body:
        for i, (entry, cell) in enumerate(zip(row, grid.add_row().cells, strict=True)):
            paragraph = cell.paragraphs[0]
            paragraph.alignment = ALIGN.LEFT if i < table.stub else ALIGN.CENTER
            paragraph.add_run(_text(entry, i >= table.stub)).bold = entry.bold
            paragraph.add_run(entry.error)
            paragraph.add_run(entry.footnotes).font.superscript = True
            if row is table.body[-1]:
                _rule(cell, "bottom")
    note = document.add_paragraph()
    note.add_run("Note. " * bool(table.note)).italic = True
    note.add_run(table.note)
    for letter, text in table.footnotes.items():
        note.add_run(f" {letter}").font.superscript = True
        note.add_run(text)
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def excel(table: Paper) -> bytes:
    """An entry with neither an error nor a footnote is stored as a number."""
    import xlsxwriter

    options = {"in_memory": True, "strings_to_formulas": False, "strings_to_urls": False}
    with xlsxwriter.Workbook(buffer := io.BytesIO(), options) as book:
        sheet, foot = book.add_worksheet("Table"), len(table.head) + len(table.body)
        raised, bold, plain = map(book.add_format, ({"font_script": 1}, {"bold": True}, {}))
        for r, spans in enumerate(table.head):
            for span, end in zip(spans, accumulate(span.width for span in spans), strict=True):
                rules = {"top": int(r == 0), "bottom": int(bool(span.text)), "text_wrap": True}
                look = book.add_format(rules | {"align": "left" if end <= table.stub else "center"})
                if span.width > 1:
                    sheet.merge_range(r, end - span.width, r, end - 1, "", look)
                sheet.write_string(r, end - span.width, span.text, look)
        for r, row in enumerate(table.body, len(table.head)):
            for c, entry in enumerate(row):
                value = _text(entry, c >= table.stub)
                own = {"bottom": int(r == foot - 1), "align": "left" if c < table.stub else "right"}
                number = c >= table.stub and re.fullmatch(r"-?\d+(?:\.(\d+))?", entry.value)
                if entry.error or entry.footnotes:
                    parts = [bold if entry.bold else plain, value] * bool(value)
                    parts += [plain, entry.error] * bool(entry.error)
                    parts += [raised, entry.footnotes] * bool(entry.footnotes)
                    sheet.write_rich_string(r, c, *parts, book.add_format(own))
                elif number:
                    own |= {"bold": entry.bold, "num_format": f"{0:.{len(number[1] or '')}f}"}
                    sheet.write_number(r, c, float(entry.value), book.add_format(own))
                else:
                    sheet.write_string(r, c, value, book.add_format(own | {"bold": entry.bold}))
        notes = [f"Note. {table.note}"] * bool(table.note)
        notes += [f"({letter}) {text}" for letter, text in table.footnotes.items()]
        sheet.write_column(foot, 0, notes)
        for c, width in enumerate(_widths(table)):
            sheet.set_column(c, c, max(width + 1, 10))
    return buffer.getvalue()
