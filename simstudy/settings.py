"""Validate a table of settings against a pydantic model, with messages that name the remedy."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, get_args

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from simstudy.core import Settings
from simstudy.core.errors import InputError, check_known


def plain(value: Any) -> Any:
    """Turn the tuples, ranges and numpy values of a dict design into what TOML would give."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    return value


def listed(given: Any) -> list[Any]:
    """Return one value or several as a list."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def setting(default: Any, expected: str, **limits: Any) -> Any:
    """Declare a field. `expected` completes the sentence "It must be ..."."""
    return Field(default, description=expected, **limits)


class Schema(BaseModel):
    """A table of settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _no_boolean_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("true and false are not numbers")
        return value

    @classmethod
    def read(cls, table: Settings) -> Self:
        """Validate `table`, or raise InputError for its first fault."""
        fields = cls.model_fields
        for key in table:
            check_known(key, fields, f"unknown key '{key}'.")
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            if key not in table:
                raise InputError(
                    f"'{key}' is missing. It must be {fields[key].description}."
                ) from None
            given = repr(table[key])
            given = given if len(given) <= 80 else given[:77] + "..."
            raise InputError(
                f"{key} = {given} is not valid. It must be {fields[key].description}."
            ) from None

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {
            name: own.default for name, own in cls.model_fields.items() if not own.is_required()
        }

    def stated(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults, as plain values."""
        return self.model_dump(mode="json", exclude_defaults=True)


def zero_for(off: Any) -> BeforeValidator:
    """Let 0 switch a setting off, so that a grid can list that beside its other values."""
    return BeforeValidator(lambda value: off if type(value) is int and value == 0 else value)
