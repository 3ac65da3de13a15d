"""A paper's table as Markdown or LaTeX. Text stays text in each."""

import math
import re
import unicodedata
from itertools import accumulate, pairwise

from simstudy.summary.printing.paper import Entry, Paper, Span

GREEK = {
    chr(code): unicodedata.name(chr(code)).split()[-1].lower().replace("lamda", "lambda")
    for code in range(0x3B1, 0x3CA)
    if code not in (0x3BF, 0x3C2)  # omicron and the final sigma have no command
}
GREEK |= {capital: GREEK[capital.lower()].capitalize() for capital in "ΓΔΘΛΞΠΣΦΨΩ"}
LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # or \\ would take them as its own
    | {letter: f"$\\{name}$" for letter, name in GREEK.items()}
    | {chr(0x2080 + digit): rf"\textsubscript{{{digit}}}" for digit in range(10)}
    | {raised: rf"\textsuperscript{{{digit}}}" for digit, raised in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")}
    | {
        "\\": r"\textbackslash{}",
        "~": r"$\sim$",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "≤": r"$\le$",
        "≥": r"$\ge$",
        "≠": r"$\ne$",
        "≈": r"$\approx$",
        "∞": r"$\infty$",
        "\N{MINUS SIGN}": "$-$",
    }
)
# Widths in digits. A panel that is wider than the line shrinks, by at most about 30%.
NARROW_PAGE, WIDE_PAGE, COLUMN_GAP = 60, 100, 2.4
SHRINK = r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
PAGE_LINES = 34  # with the head and its rules, they fill an article's page at 12 points
NO_FLOAT = "% This may run over pages, which a table environment prevents: use \\captionof{table}."


def _padded(rows: list[list[str]]) -> list[list[str]]:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    return [list(map(str.ljust, row, widths)) for row in rows]


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&$^@])", r"\\\1", text)


def _markdown_entry(entry: Entry) -> str:
    value = _markdown_text(entry.value)
    value = f"**{value}**" if entry.bold else value
    mark = entry.footnotes and f"<sup>{entry.footnotes}</sup>"
    return value + entry.error + mark


def markdown(table: Paper) -> str:
    """Markdown has one row of titles, so each repeats those that span it."""
    spread = ([span.text for span in row for _ in range(span.width)] for row in table.head)
    titles = [_markdown_text(", ".join(filter(None, own))) for own in zip(*spread, strict=True)]
    head, *body = _padded([titles, *([*map(_markdown_entry, row)] for row in table.body)])
    dashes = ["-" * (len(title) - 1) for title in head]
    rule = [f":{own}" if i < table.stub else f"{own}:" for i, own in enumerate(dashes)]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))
    notes = [f"<sup>{letter}</sup> {text}" for letter, text in table.footnotes.items()]
    note = table.note and f"*Note.* {_markdown_text(table.note)}"
    return "\n\n".join(filter(None, [lines, note, " ".join(notes)]))


def _latex_text(text: str) -> str:
    escaped = text.translate(LATEX).replace("--", "-{}-")
    return re.sub(r"^-(?=\d)", "$-$", escaped)


def _latex_entry(entry: Entry) -> str:
    value = "--" if entry.value == "-" else _latex_text(entry.value)
    value = rf"\textbf{{{value}}}" if entry.bold else value
    mark = entry.footnotes and rf"\rlap{{\textsuperscript{{{entry.footnotes}}}}}"
    return value + entry.error + mark


def _latex_spans(row: list[Span]) -> list[str]:
    cells = (
        rf"\multicolumn{{{s.width}}}{{c}}{{{_latex_text(s.text)}}}" * bool(s.text or s.width > 1)
        for s in row
    )
    ends = zip(row, accumulate(span.width for span in row), strict=True)
    rules = (rf"\cmidrule(lr){{{end - s.width + 1}-{end}}}" for s, end in ends if s.text)
    return [" & ".join(cells) + r" \\", " ".join(rules)]


def _length(text: str) -> float:
    """Return about how many digits wide a text is set."""
    return sum(
        0.6 if c in " .,()[]|fijlt" else 1.45 if c.isupper() or c in "%=~m" else 1 for c in text
    )


def _table_width(table: Paper) -> float:
    widths = [
        COLUMN_GAP + max(map(_length, [title.text, *(e.value + e.error for e in own)]))
        for title, *own in zip(table.head[-1], *table.body, strict=True)
    ]
    for row in table.head[:-1]:
        for span, end in zip(row, accumulate(span.width for span in row), strict=True):
            lacking = COLUMN_GAP + _length(span.text) - sum(widths[end - span.width : end])
            widths[end - 1] += max(lacking, 0)
    return sum(widths)


def _panels(table: Paper, columns: range, width: float, depth: int = 0) -> list[range]:
    """Cut the columns into runs that fit the width, between the widest spans that allow it."""
    if depth == len(table.head) or _table_width(table.panel(columns)) <= width:
        return [columns]
    ends = [end for end in accumulate(span.width for span in table.head[depth]) if end in columns]
    panels: list[range] = []
    may_join = False
    for start, stop in pairwise(sorted({columns.start, *ends, columns.stop})):
        if may_join and _table_width(table.panel(joined := range(panels[-1].start, stop))) <= width:
            panels[-1] = joined
        else:
            panels += (own := _panels(table, range(start, stop), width, depth + 1))
            may_join = len(own) == 1
    return panels


def _pages(table: Paper) -> list[Paper]:
    """Cut the rows into even runs that each fit a page. A longtable could not shrink to a line."""
    rows = len(table.body)
    count = math.ceil(rows / max(PAGE_LINES - len(table.head), 1)) or 1
    ends = [math.ceil(rows * page / count) for page in range(count + 1)]
    return [table._replace(body=table.body[start:stop]) for start, stop in pairwise(ends)]


def _tabular(table: Paper) -> list[str]:
    titles = [_latex_text(span.text) for span in table.head[-1]]
    rows = _padded([titles, *([*map(_latex_entry, row)] for row in table.body)])
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    alignment = "l" * table.stub + "r" * (len(titles) - table.stub)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    lines += [line for row in table.head[:-1] for line in _latex_spans(row)]
    lines += [head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return [SHRINK, *lines[:-1], lines[-1] + "}"] if _table_width(table) > NARROW_PAGE else lines


def latex(table: Paper, width: int | None = None) -> str:
    """A table of over `width` characters, or over a page's lines, is set in stacked panels."""
    columns = range(table.stub, len(table.head[-1]))
    runs = _panels(table, columns, width or WIDE_PAGE)
    pages = [page for own in runs for page in _pages(table.panel(own))]
    panels = [_tabular(page) for page in pages]
    height = sum(len(page.head) + len(page.body) for page in pages)
    packages = "booktabs" + ", graphicx" * any(SHRINK in panel for panel in panels)
    lines = ["\n\\par\\medskip\n".join(map("\n".join, panels))]
    if 2 * height > PAGE_LINES:  # a manuscript's double spacing would push rows off the page
        lines = [r"{\linespread{1}\selectfont", *lines, r"\par}"]
    lines = [f"% Needs \\usepackage{{{packages}}}", *[NO_FLOAT] * (height > PAGE_LINES), *lines]
    notes = [rf"\textit{{Note.}} {_latex_text(table.note)}"] * bool(table.note)
    notes += [rf"\textsuperscript{{{k}}}{_latex_text(text)}" for k, text in table.footnotes.items()]
    lines += [rf"\par\smallskip{{\footnotesize\raggedright {' '.join(notes)}\par}}"] * bool(notes)
    return "\n".join(lines)
