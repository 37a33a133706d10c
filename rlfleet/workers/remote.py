"""The handle to a worker in another process, which replaces it when it dies, hangs or raises."""

import math
import queue
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

from rlfleet.errors import WorkerError
from rlfleet.workers.backends import Backend, Connection, WorkerLost
from rlfleet.workers.health import Health
from rlfleet.workers.host import Host, Message, decode, encode
from rlfleet.workers.sending import NAMES, Script
from rlfleet.workers.shared_state import Broadcast, PoolState
from rlfleet.workers.waiting import InterruptibleFuture, log, waiting_for

# When the pool closes, a call that is under way gets twice the longest so far, plus at most this.
CALL_GRACE_S = 10.0


class Call(NamedTuple):
    future: Future[Any]
    message: Message
    after: Broadcast | None


class RemoteWorker:
    """Accepts calls at any time. A thread sends them one by one, and retries them after a fault.

    Attributes:
        generation: How many times the worker has been replaced.
        lost: Whether it has died and will not be replaced.
    """

    def __init__(self, pool: PoolState, index: int, backend: Backend) -> None:
        self.pool = pool
        self.index = index
        self.backend = backend
        self.generation = self.submitted = self.finished = 0
        self.built = self.lost = self.timed_out = self.detached = False
        self.seen_broadcast: object = None
        self.start_error: Exception | None = None
        self.health = Health()
        self.longest_call = 0.0
        self.stopped_at = math.inf
        # For the request under way: when it began, its limit, and its limit once the pool closes.
        self.timing = math.inf, 0.0, 0.0
        self.calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self.connection = backend.connect()
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    @property
    def pid(self) -> int | None:
        return None if self.lost else self.connection.pid

    @property
    def unfinished(self) -> int:
        """The number of calls that are queued or running."""
        return self.submitted - self.finished

    @property
    def stopping(self) -> bool:
        return self.stopped_at < math.inf

    def submit(self, method: str, *args: Any, after: Broadcast | None = None) -> Future[Any]:
        """Queue a call of one of the object's methods.

        It follows the broadcast ``after``, or by default whichever is the latest when it starts.
        """
        if self.stopping:
            raise WorkerError(f"{self} has been stopped.")
        future = InterruptibleFuture()
        self.calls.put(Call(future, encode(method, *args), after))
        self.submitted += 1
        return future

    def stop(self) -> None:
        """Drop the queued calls, and start closing the object. This does not wait."""
        self.stopped_at = time.monotonic()
        self.calls.put(None)

    def detach(self) -> Connection:
        """Stop, but leave the process running, and return its connection for another pool."""
        self.detached = True
        self.stop()
        self.thread.join()
        return self.connection

    def kill_if_overdue(self) -> None:
        """End a request that has run out of time, by closing its connection."""
        connection = self.connection
        began, limit, grace = self.timing
        if time.monotonic() > min(began + limit, max(began, self.stopped_at) + grace):
            self.timed_out = True
            connection.close()

    def _serve(self) -> None:
        try:
            self._build()
        except Exception as error:
            self.start_error = error  # The first call deals with it, since it has a caller to tell.
        for call in iter(self.calls.get, None):
            try:
                result = self._call(call)
            except Exception as error:
                self.finished += 1
                call.future.set_exception(error)
            else:
                self.finished += 1
                call.future.set_result(result)
        if self.start_error:
            log.warning("%s %s before it had started.", self, _describe(self.start_error))
        if not self.detached:
            self._close_object()
            self.connection.close()

    def _call(self, call: Call) -> Any:
        """Make a call, on as many replacements as it takes."""
        while not (self.lost or self.stopping):
            try:
                start_error = self.start_error
                self.start_error = None
                if start_error:
                    raise start_error
                if self.built:
                    return self._attempt(call)
                self._build()
            except ConnectionError as error:
                self._after_death(error)
            except WorkerError as error:
                self._after_exception(error)
        raise WorkerLost(f"{self} has gone.")

    def _build(self) -> None:
        pool = self.pool
        build = encode(Host.build, pool.factory, self.index, self.generation, Script(), NAMES)
        stages = {
            "start its process": encode(Host.run, int),
            "build its environments or model": build,
        }
        for stage, call in stages.items():
            with waiting_for(f"{self} to {stage}"):
                setting = f"(start_timeout), trying to {stage}"
                self._request([call], pool.start_timeout, pool.close_timeout, setting)
        self.built = True
        self.seen_broadcast = None

    def _attempt(self, call: Call) -> Any:
        pool = self.pool
        began = time.monotonic()
        # Read the broadcast only now, so that a call that waited in the queue gets the latest.
        latest = call.after or pool.latest_broadcast
        calls = [call.message]
        if latest and latest is not self.seen_broadcast:
            calls.insert(0, latest.encoded)
        self.seen_broadcast = latest
        grace = 2 * self.longest_call + min(pool.close_timeout, CALL_GRACE_S)
        result = self._request(calls, pool.timeout, grace, "(worker_timeout)")
        self.longest_call = max(self.longest_call, time.monotonic() - began)
        # A job that runs in slices returns None until it is done, and a fault undoes those slices.
        if result is not None:
            self.health.add_result(bool(pool.shows_progress and pool.shows_progress(result)))
        return result

    def _request(self, calls: list[Message], limit: float, grace: float, setting: str) -> Any:
        self.timed_out = False
        self.timing = time.monotonic(), limit, grace
        try:
            return decode(self.connection.request(calls))
        except ConnectionError as error:
            hung = f"hung for over {limit:g} s {setting}"
            raise ConnectionError(hung if self.timed_out else f"died ({error})") from None
        finally:
            self.timing = math.inf, 0.0, 0.0

    def _close_object(self) -> None:
        if not self.built:
            return
        self.built = False
        timeout = self.pool.close_timeout
        began = time.monotonic()
        try:
            # The host enforces the limit itself. Ours is for a process that is frozen.
            self._request([encode(Host.close, timeout, self.stopping)], timeout + 1, math.inf, "")
        except Exception as error:
            reason = f"{_describe(error)} while closing"
            if time.monotonic() - began >= timeout:
                reason = f"was cut short while closing (after {timeout:g} s, the close_timeout)"
            if self.stopping:  # Otherwise this is part of a fault that is reported anyway.
                self._report(reason)

    def _after_death(self, error: ConnectionError) -> None:
        self.connection.close()
        self.built = False
        if self.stopping:
            why = "a call outlasted close_timeout" if self.timed_out else error
            self._report(f"was cut short before it could close ({why})")
        elif self.health.add_fault(self.pool.max_restarts, died=not self.timed_out):
            self.lost = True
            raise WorkerError(
                f"{self} {error}, and {self.health.tries} tries in a row have failed."
            )
        else:
            self.lost = not self._reconnect()
            self._report(str(error), replaced=not self.lost)

    def _after_exception(self, error: WorkerError) -> None:
        if self.health.add_fault(self.pool.max_restarts, died=False):
            raise WorkerError(f"{self} failed on try {self.health.tries}:\n\n{error}") from None
        self._close_object()
        if not self.stopping:
            # A new process also cures a leak. Where there is none, the old one builds a new object.
            self._reconnect()
            self._report(_describe(error), replaced=True)

    def _reconnect(self) -> bool:
        """Move to a new process, and return whether the back end could start one."""
        self.generation += 1
        try:
            old = self.connection
            self.connection = self.backend.connect()
        except WorkerLost:
            return False
        old.close()
        return True

    def _report(self, reason: str, replaced: bool = False) -> None:
        fault = {"worker": str(self), "reason": reason, "replaced": replaced, "time": time.time()}
        self.pool.faults.append(fault)
        log.warning("%s %s. It %s.", self, reason, "is restarted" if replaced else "has gone")

    def __str__(self) -> str:
        return f"{self.pool.name} {self.index}"


def _describe(error: Exception) -> str:
    """One line for a fault. The last line of a traceback names the exception."""
    last_line = str(error).strip().rpartition("\n")[2]
    return last_line if isinstance(error, ConnectionError) else f"raised {last_line}"
