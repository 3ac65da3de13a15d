"""Faults in what users give, and help with their messages."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A fault in what the user gave. Its message names the place and the remedy."""


class Unrepeatable(InputError):
    """A user's function gives results that its seed does not determine. It stops the run."""


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return a sentence that offers the nearest known word; else `otherwise`, or them all."""
    choices = list(dict.fromkeys(known))
    if near := difflib.get_close_matches(str(word), choices):
        near.sort(key=lambda own: sorted(own) != sorted(str(word)))  # swapped letters come first
        return f"Did you mean '{near[0]}'?"
    return otherwise or (f"Choose from: {', '.join(choices[:60])}." if choices else "Remove it.")


def check_known(name: str, known: Collection[str], fault: str) -> None:
    """Refuse a name that is not known. The message is `fault`, and then the nearest known name."""
    if name not in known:
        raise InputError(f"{fault} {suggest(name, known)}")


def check_among(place: str, kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    choices = list(known)
    for name in names:
        check_known(name, choices, f"{place}: there is no {kind} '{name}'.")


@contextmanager
def located(place: str) -> Iterator[None]:
    """Begin the message of any InputError with `place`, such as 'grid.icc: '."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}{error}") from None


def pass_on_interrupt(error: BaseException) -> None:
    """Raise the Ctrl-C or exit behind an error. numba wraps one that arrives during a kernel."""
    while isinstance(error, SystemError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, KeyboardInterrupt | SystemExit):
        raise error from None


def describe(error: BaseException) -> str:
    """Return an exception as a fit's message."""
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
