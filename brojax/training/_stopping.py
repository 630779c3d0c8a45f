"""Holds back a reason to stop until the step has ended on every host, and has been saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from brojax._hosts import OtherHostError, from_each

_GO_ON, _FAILED = 0, -1  # Any other code is a signal's number.


class Stop:
    """Its reasons are Ctrl-C, SIGTERM, and an exception inside `deferring`."""

    def __init__(self) -> None:
        self.reason: BaseException | None = None
        self._code = _GO_ON

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._code != _FAILED:
                self.reason, self._code = error, _FAILED

    def is_due(self) -> bool:
        """Whether any host has a reason. Each of them has to ask."""
        for host, code in enumerate(from_each(self._code)):
            if code != _GO_ON and self.reason is None:
                self.reason = OtherHostError(host) if code == _FAILED else _exception_for(code)
        return self.reason is not None

    def note_signal(self, number: int, frame: object) -> None:
        if number == self._code == signal.SIGINT:
            raise KeyboardInterrupt
        self._code = self._code or number


@contextlib.contextmanager
def deferred_stops() -> Iterator[Stop]:
    """The reason is raised when the block ends. A second Ctrl-C acts at once."""
    stop = Stop()
    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, stop.note_signal)
                handlers.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield stop
    if stop.is_due():
        assert stop.reason is not None
        raise stop.reason


def _exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
