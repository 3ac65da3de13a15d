"""Call a user's function many times, each with a time limit and with its warnings kept."""

import faulthandler
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from simstudy.core import WORKER_FLAG, Settings, Texts, describe

GRACE = 3.0  # seconds past the limit, after which a worker that cannot be interrupted is ended
MAX_TEXT = 2000  # characters of a message or of one call's warnings


class _TimeUp(BaseException):
    """Not an Exception, so that the user's own `except Exception` lets it pass."""


class Failure(NamedTuple):
    message: str


class _Alarm:
    """Interrupts Python code by a signal; and ends a worker that is stuck beyond its reach."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.calling = False
        self._renew = 0.0
        self._signals = (
            hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
        )
        self._expendable = WORKER_FLAG in os.environ

    def __enter__(self) -> "_Alarm":
        if self._signals:
            self._previous = signal.signal(signal.SIGALRM, self._ring)
        return self

    def _ring(self, *_: object) -> None:
        if self.calling:
            raise _TimeUp

    def start(self, now: float) -> None:
        if self._signals:
            signal.setitimer(signal.ITIMER_REAL, self.limit, 0.5)
        if self._expendable and now > self._renew:  # this starts a thread, so not at every call
            faulthandler.dump_traceback_later(self.limit + GRACE, file=2, exit=True)
            self._renew = now + 1
        self.calling = True

    def __exit__(self, *_: object) -> None:
        if self._signals:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, self._previous or signal.SIG_DFL)
        if self._expendable:
            faulthandler.cancel_dump_traceback_later()


def call_each(
    function: Callable[..., Any], arguments: Iterable[tuple[Any, Settings]], limit: float
) -> tuple[list[Any], Texts]:
    """Return each call's value or its Failure, and its warnings."""
    values, warned = [], []
    late = Failure(
        f"Timeout: the call took over {limit:g} s. To allow more, run anew with a higher timeout."
    )
    with warnings.catch_warnings(record=True) as log, _Alarm(limit) as alarm:
        warnings.simplefilter("always")
        for first, settings in arguments:
            started = time.monotonic()
            try:
                try:
                    alarm.start(started)
                    value = function(first, **settings)
                finally:
                    alarm.calling = False
            except _TimeUp:
                value = late
            except (Exception, SystemExit) as error:
                value = Failure(describe(error)[:MAX_TEXT] + _place(error))
            values.append(late if time.monotonic() - started > limit else value)
            texts = {f"{w.category.__name__}: {w.message}": None for w in log}
            warned.append(" | ".join(texts)[:MAX_TEXT])
            log.clear()
    return values, Texts.of(warned)


def _place(error: BaseException) -> str:
    """Name the line of the user's function that the error came through."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)][1:2]
    return "".join(
        f" (in {code.co_name}, line {line - code.co_firstlineno + 1} of the function)"
        for code, line in frames
    )
