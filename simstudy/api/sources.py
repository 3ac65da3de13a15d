"""The model and the data of a single fit, which come from a user and are checked."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from simstudy.core import Batch, InputError
from simstudy.models.lavaan.syntax.parser import MAX_CHARACTERS
from simstudy.reading.checks import Fault, Role, faults_of, numbering
from simstudy.reading.options import OF_ANY_DATA, ROW, Options, without_codes
from simstudy.settings import listed, plain


def model_text(path: os.PathLike[str]) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the model is not UTF-8 text. Save it as UTF-8.") from None


def split_reading(settings: dict[str, Any], data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the model's settings, and the options for reading its data."""
    known = OF_ANY_DATA if isinstance(data, pd.DataFrame) else Options.model_fields
    reading = {key: value for key, value in settings.items() if key in known}
    return {key: value for key, value in settings.items() if key not in reading}, reading


def _holds(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", text))


class Source:
    """A file or data frame for one model. Each column is checked when the engine first reads it."""

    def __init__(self, model: dict[str, Any], data: Any, reading: dict[str, Any]) -> None:
        from simstudy.reading.files import read_file

        options = Options.read(plain(reading))
        earlier = getattr(data, "attrs", {}).get("simstudy", {})  # what read_data was told
        self.model, self.syntax = model, re.sub("#.*", "", model.get("syntax", ""))
        self.as_is = {*listed(options.as_is), *earlier.get("as_is", ())}
        self.labels = {*listed(options.labels), *earlier.get("labels", ())}
        for key in ("cluster", "group") if "preset" in model else ("cluster", "group", "subject"):
            if key in model or not _holds(self.syntax, key):
                self.labels.update(listed(model.get(key, key)))
        if "cluster" not in model and re.search(r"(?i)level\s*:\s*3", self.syntax):
            self.labels.add("site")
        self.checked: set[str] = set()
        self.unread: dict[str, Fault] = {}
        if isinstance(data, pd.DataFrame):
            self.frame = self._without_codes(data, options)
        else:
            self.frame, self.unread = read_file(data, options, self._is_label)
        from_file = self.frame.index.name == ROW
        self.batch = Batch.of([self.frame.reset_index(drop=True) if from_file else self.frame])
        self.batch.lines = self.frame.index.to_numpy() if from_file else None
        self.batch.inspect = self._inspect
        if "syntax" not in model and "preset" not in model:  # a function may use any column
            for name in self.batch.columns:
                self._check(name, Role.UNKNOWN)

    def _is_label(self, name: str) -> bool:
        text = f"{self.syntax} {self.model.get('correlation', '')}"
        grouping = re.findall(r"\|([^|)~]*)\)", text)  # as in (1 | school/class)
        return name in self.labels or _holds(" ".join(grouping), name)

    def _has_text_categories(self, name: str) -> bool:
        stated = self.model.get("categories")
        own = stated.get(name) if isinstance(stated, dict) else stated
        return isinstance(own, list | tuple) and any(isinstance(each, str) for each in own)

    def _without_codes(self, frame: pd.DataFrame, options: Options) -> pd.DataFrame:
        options.check_columns(names := list(map(str, frame.columns)))
        frame = frame.copy(deep=False)
        for i, name in enumerate(names if options.missing_codes != [] else ()):
            is_label = self._is_label(name)
            codes = options.codes_of(name, is_label)
            frame.isetitem(i, without_codes(frame.iloc[:, i], codes, is_label).array)
        return frame

    def _faults(self, name: str, role: Role) -> Iterator[Fault]:
        fault = self.unread.get(name)
        if fault and (fault.is_sure or name not in self.as_is):
            yield fault
        if name in self.as_is:
            return
        column = self.frame.iloc[:, self.batch.columns.index(name)]
        factors = " ".join(re.findall(r"(?:factor|ordered|\bC)\(([^,)]*)", self.syntax))
        is_text = self._is_label(name) or _holds(factors, name) or self._has_text_categories(name)
        if role != Role.NUMBERS and is_text:
            role = Role.LABELS
        takes_all = "preset" in self.model and not isinstance(self.model.get("factors"), dict)
        if takes_all and role == Role.NUMBERS:
            yield from numbering(
                column, self.batch.codes(listed(self.model.get("cluster", "cluster"))[0])
            )
        yield from faults_of(column, role)

    def _check(self, name: str, role: Role) -> None:
        """Refuse or warn. Where it is unknown whether a column counts, only a misreading stops."""
        for fault in self._faults(name, role):
            message = fault.message(name, self.batch.place(fault.row))
            if fault.is_sure and (role != Role.UNKNOWN or fault is self.unread.get(name)):
                raise InputError(message)
            warnings.warn(message, stacklevel=4)

    def _inspect(self, name: str, as_numbers: bool) -> None:
        if name not in self.checked:
            self._check(name, Role.NUMBERS if as_numbers else Role.EITHER)
            self.checked.add(name)
