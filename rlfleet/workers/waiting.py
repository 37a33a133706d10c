"""Waits that a signal can interrupt, and that say what they are waiting for.

A signal handler calls :func:`request_stop`. That raises :class:`Stop` only while the main thread
waits for a worker, so it never interrupts an optimiser step or a checkpoint halfway.
"""

import contextlib
import logging
import math
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

log = logging.getLogger("rlfleet")

QUIET_S = 20.0  # A wait is first logged after this long.


class Stop(BaseException):
    """A wait was interrupted by :func:`request_stop`."""


class _ThreadState(threading.local):
    """Signal handlers run in the main thread, so other threads never see a request to stop."""

    stop_requested = False
    waiting = False


_state = _ThreadState()


def request_stop() -> None:
    """Interrupt this thread's current wait, and each later one until :func:`cancel_stop`."""
    _state.stop_requested = True
    if _state.waiting:
        _state.waiting = False  # The exception may arrive just as the block is cleaning up.
        raise Stop


def cancel_stop() -> None:
    """Allow waits again."""
    _state.stop_requested = False


def stop_if_requested() -> None:
    """Mark a point at which it is safe to stop."""
    if _state.stop_requested:
        raise Stop


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Mark a block that :func:`request_stop` may end at any point. Blocks can be nested."""
    outer = _state.waiting
    try:
        _state.waiting = True
        if _state.stop_requested:
            raise Stop
        yield
    finally:
        _state.waiting = outer


@contextlib.contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Hold Ctrl-C until the block ends. Start a process in here, with the step that records it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *_: received.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if received:
            raise KeyboardInterrupt


class Finished(deque[Future[Any]]):
    """Futures in the order in which they finished.

    An interruption of :meth:`wait` loses none of them and leaves no lock held, which is not true
    of ``concurrent.futures.wait``.
    """

    def __init__(self) -> None:
        self.wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def add(self, future: Future[Any]) -> None:
        """Pass this to ``add_done_callback``."""
        self.append(future)
        self.wakeups.put(None)

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait until there is at least one, or for about ``seconds``. Return whether there is."""
        deadline = time.monotonic() + seconds
        with interruptible():
            while not self and time.monotonic() < deadline:
                with contextlib.suppress(queue.Empty):
                    self.wakeups.get(timeout=0.5)  # Windows delivers Ctrl-C only between waits.
        return bool(self)


class InterruptibleFuture(Future[Any]):
    """The result of a call to a worker."""

    def result(self, timeout: float | None = None) -> Any:
        if timeout is not None:
            with interruptible():
                return super().result(timeout)
        finished = Finished()
        self.add_done_callback(finished.add)
        finished.wait()
        finished.clear()  # Break the reference cycle, so that a large result is freed promptly.
        return super().result()


@contextlib.contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Log a warning if the block is slow to end, and again each time that the wait doubles."""
    done = threading.Event()

    def remind() -> None:
        waited = 0.0
        while not done.wait(waited or QUIET_S):
            waited += waited or QUIET_S
            log.warning("Waited %g s so far for %s.", waited, what)

    with contextlib.suppress(RuntimeError):  # No thread can start while Python is exiting.
        threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        done.set()
