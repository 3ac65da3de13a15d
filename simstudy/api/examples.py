"""The designs that come with the package."""

import os
import re
from itertools import takewhile
from pathlib import Path

from simstudy.core.errors import check_known
from simstudy.store.files import write_new

PACKAGE = Path(__file__).parents[1]
# A wheel holds a copy of the repository's folder.
FOLDER = PACKAGE / "designs" if (PACKAGE / "designs").is_dir() else PACKAGE.parent / "designs"


def examples() -> dict[str, str]:
    """Return each shipped design's name, and how its opening comment begins."""
    return {path.stem: _opening(_text(path)) for path in sorted(FOLDER.glob("*.toml"))}


def example_files(name: str) -> dict[str, str]:
    """Return the text of a shipped design, and then of each file that it needs, by name."""
    known, stem = examples(), name.removesuffix(".toml")
    check_known(stem, known, f"there is no example '{name}'.")
    needed = [FOLDER / f"{stem}.toml"]
    others = sorted(path for path in FOLDER.iterdir() if path.is_file() and path.suffix != ".toml")
    for path in needed:  # it grows
        text = _text(path)
        for other in others:
            named = rf"""["']{re.escape(other.name)}["':]"""
            imported = rf"(?m)^\s*(from|import) {re.escape(other.stem)}\b"
            if other not in needed and (re.search(named, text) or re.search(imported, text)):
                needed.append(other)
    return {path.name: _text(path) for path in needed}


def example(name: str, out: str | os.PathLike[str] = ".") -> Path:
    """Write a shipped design and its files to the folder `out`; return the design's path."""
    return write_new(Path(out), example_files(name))[0]


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _opening(text: str) -> str:
    """Return the first comment line, with the rest of a sentence that it leaves unfinished."""
    comment = takewhile(lambda line: line.startswith("#"), text.splitlines())
    first, *rest = [line.lstrip("#").strip() for line in comment] or [""]
    if first.endswith((".", "?")):
        return first
    return f"{first} {re.split(r'(?<=[.?]) (?=[A-Z])', ' '.join(rest))[0]}".strip()
