"""Holds back a reason to stop until the step has ended on every host, and has been saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from brojax.sharding._hosts import OtherHostError, from_each

_GO_ON, _FAILED = 0, -1  # Any other code is a signal's number.


class Stop:
    """Its reasons are Ctrl-C, SIGTERM, and an exception inside `deferring`."""

    def __init__(self) -> None:
        self.reason: BaseException | None = None
        self._signals: list[int] = []
        self._error: Exception | None = None

    @property
    def is_a_failure(self) -> bool:
        return isinstance(self.reason, Exception)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def is_due(self) -> bool:
        """Whether any host has a reason. Each of them has to ask."""
        codes = from_each(_FAILED if self._error else next(iter(self._signals), _GO_ON))
        if _FAILED in codes:
            self.reason = self._error or OtherHostError(codes.index(_FAILED))
        elif (number := max(codes)) != _GO_ON:
            self.reason = (
                KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
            )
        return self.reason is not None

    def note_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt
        self._signals.append(number)


@contextlib.contextmanager
def deferred_stops() -> Iterator[Stop]:
    """The reason is raised when the block ends. A second Ctrl-C acts at once."""
    stop = Stop()
    with _handling(stop.note_signal, signal.SIGINT, signal.SIGTERM):
        yield stop
    if stop.is_due():
        assert stop.reason is not None
        raise stop.reason


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Even a second Ctrl-C waits until the block has ended."""
    held: list[int] = []
    with _handling(lambda number, frame: held.append(number), signal.SIGINT):
        yield
    for number in held:
        signal.raise_signal(number)


@contextlib.contextmanager
def _handling(handler: Callable[[int, object], None], *numbers: int) -> Iterator[None]:
    with contextlib.ExitStack() as handlers:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            previous = signal.signal(number, handler)
            handlers.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield
