"""The pieces that a report is made of."""

import base64
from typing import Any, NamedTuple

from simstudy.report.canvas import Figure


class Block(NamedTuple):
    kind: str  # text, heading, list, code, table or figure
    content: Any
    folded: str = ""  # if given, the block is hidden behind these words


class Section(NamedTuple):
    title: str
    blocks: list[Block]


class Picture(NamedTuple):
    png: str
    width: int  # in CSS pixels
    caption: str


def picture(figure: Figure, caption: str) -> Block:
    png = base64.b64encode(figure.rendered("png")).decode()
    return Block("figure", Picture(png, round(105 * figure.get_figwidth()), caption))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
