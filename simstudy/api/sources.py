"""The model and the data of a single fit, where they are files."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from simstudy.core import Batch, InputError
from simstudy.reading.options import ROW, Options
from simstudy.syntax.parser import MAX_CHARACTERS

LABELS = ("cluster", "group", "subject")  # settings that name a column of labels, and defaults


def model_text(path: os.PathLike[str]) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the model is not UTF-8 text. Save it as UTF-8.") from None


def split_reading(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the model's settings, and the options for reading its file."""
    reading = {key: value for key, value in settings.items() if key in Options.model_fields}
    return {key: value for key, value in settings.items() if key not in reading}, reading


def frame_for(model: dict[str, Any], path: Any, reading: dict[str, Any]) -> pd.DataFrame:
    """Read a file for a model, whose settings tell which columns count and which are labels."""
    from simstudy.reading.files import read_file

    syntax = re.sub("#.*", "", model.get("syntax", ""))
    labels = [model.get(key, key) for key in LABELS]
    grouping = " ".join(re.findall(r"\|([^|)]*)\)", syntax))  # as in (1 | school/class)
    mentioned = f"{syntax} {[value for key, value in model.items() if key != 'syntax']}"
    takes_all = not syntax and not isinstance(model.get("factors"), dict)

    def holds(text: str, name: str) -> bool:
        return bool(re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", text))

    def is_label(name: str) -> bool:
        return name in labels or holds(grouping, name)

    def is_used(name: str) -> bool:
        return takes_all or name in labels or holds(mentioned, name)

    frame, doubts = read_file(path, reading, is_used, is_label)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
    return frame


def batch_of(frame: pd.DataFrame) -> Batch:
    """Return a batch of one, which names rows as their file does if they were read from one."""
    if frame.index.name != ROW:
        return Batch.of([frame])
    batch = Batch.of([frame.reset_index(drop=True)])
    batch.lines = frame.index.to_numpy()
    return batch
