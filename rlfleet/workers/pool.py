"""A group of workers of one kind, and the two ways to call them: all at once, or as a stream."""

import atexit
import contextlib
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Self

from rlfleet.errors import WorkerError
from rlfleet.workers.backends import Backend, WorkerLost
from rlfleet.workers.host import encode
from rlfleet.workers.inline import InlineWorker
from rlfleet.workers.remote import RemoteWorker
from rlfleet.workers.shared_state import Broadcast, PoolState
from rlfleet.workers.waiting import Finished, ctrl_c_deferred, waiting_for

Worker = InlineWorker | RemoteWorker

START_S = 120.0  # The least default time for a start, since imports are slow on a busy machine.


class Pool(PoolState):
    """A group of ``size`` objects, each built by ``factory(index, generation)`` in its own process.

    If a worker raises, dies or hangs, it is replaced, the call is made again on the replacement,
    and the fault is added to ``faults``. The objects are built in the background, and an error in
    building one is raised by its first call.

    Args:
        backend: The result of ``open_backend``. With ``None``, the objects live in this process.
        factory: Builds one object. ``generation`` counts replacements, so that a new worker can
            choose a new seed. The factory is pickled again for each worker and each replacement.
        size: The number of workers.
        name: What log messages and faults call a worker.
        timeout: The limit on one call, in seconds.
        max_restarts: How often a worker is replaced if it keeps failing after little work.
        faults: A list to append the faults to.
        start_timeout: The limit on starting a process, and then on building its object. The
            default is ``timeout``, and at least 120 seconds.
        close_timeout: The limit on one object's ``close`` method, in seconds.
        first: The index of the first worker.
        shows_progress: Says whether a result shows that the worker gets somewhere between its
            faults, as a fragment with a finished episode does.
    """

    def __init__(
        self,
        backend: Backend | None,
        factory: Callable[[int, int], Any],
        size: int,
        *,
        name: str = "worker",
        timeout: float = 300.0,
        max_restarts: int = 3,
        faults: list[dict[str, Any]] | None = None,
        start_timeout: float | None = None,
        close_timeout: float = 10.0,
        first: int = 0,
        shows_progress: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(
            factory=factory,
            name=name,
            timeout=timeout,
            start_timeout=start_timeout or max(timeout, START_S),
            close_timeout=close_timeout,
            max_restarts=max_restarts,
            faults=[] if faults is None else faults,
            shows_progress=shows_progress,
        )
        self.workers: list[Worker] = []
        indices = range(first, first + size)
        try:
            if backend is None:
                self.workers.extend(InlineWorker(self, i) for i in indices)
            else:
                encode("build", factory)  # If it cannot be pickled, fail before anything starts.
                with ctrl_c_deferred():
                    self.workers.extend(RemoteWorker(self, i, backend) for i in indices)
                    threading.Thread(
                        target=self._enforce_timeouts, args=[0.25], daemon=True
                    ).start()
                    atexit.register(self.close)  # This runs before the back end shuts down.
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> list[Worker]:
        """The workers that can take a call. Raises ``WorkerError`` if there are none."""
        alive = [worker for worker in self.workers if not worker.lost]
        if not alive:
            last = f" The last {self.faults[-1]['reason']}." if self.faults else ""
            raise WorkerError(f"Every {self.name} has gone.{last}")
        return alive

    @property
    def pids(self) -> list[int]:
        """The process ids of the workers that run on this machine."""
        return [pid for worker in self.workers if (pid := worker.pid)]

    def broadcast(self, method: str, *args: Any) -> None:
        """Have each worker, and any that replaces it, make this call before its next one.

        This does not wait. Only the latest broadcast is kept.
        """
        self.latest_broadcast = Broadcast(method, args)

    def map(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Make one call for each tuple of arguments, and return the results in the same order.

        The calls are dealt to the workers in turn.
        """
        results: dict[int, Any] = {}
        while missing := [i for i in range(len(arguments)) if i not in results]:
            finished = Finished()
            positions = {}
            for i, worker in zip(missing, itertools.cycle(self.alive)):
                future = worker.submit(method, *arguments[i])
                positions[future] = i
                future.add_done_callback(finished.add)
            for _ in missing:
                finished.wait()
                future = finished.popleft()
                with contextlib.suppress(WorkerLost):  # The next round gives it to another worker.
                    results[positions[future]] = future.result()
        return [results[i] for i in range(len(arguments))]

    def close(self) -> None:
        """Close each object and end its process. Ctrl-C during the wait ends them all at once."""
        atexit.unregister(self.close)
        try:
            for worker in self.workers:
                worker.stop()
            with waiting_for(f"each {self.name} to close. Ctrl-C ends them at once"):
                self._enforce_timeouts(0.01)
        finally:
            for worker in self._running():
                worker.connection.close()

    def _running(self) -> list[RemoteWorker]:
        # The garbage collector can close a pool on any thread, and a thread cannot wait for itself.
        others = set(threading.enumerate()) - {threading.current_thread()}
        return [w for w in self.workers if isinstance(w, RemoteWorker) and w.thread in others]

    def _enforce_timeouts(self, interval: float) -> None:
        """End any request that runs out of time, until every worker has stopped."""
        while running := self._running():
            for worker in running:
                worker.kill_if_overdue()
            time.sleep(interval)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Stream:
    """Repeats one call on every worker, and hands over the results as they finish.

    At any time, one call for each worker, plus ``ahead`` more, is running or waiting to be taken.
    Only taking a result starts another call, so a slow reader makes the workers wait.

    Attributes:
        limit: How many more results will be taken, if that is known. Calls beyond it start only
            when ``take`` needs them.
    """

    def __init__(
        self, pool: Pool, method: str, *args: Any, ahead: int = 0, limit: float = math.inf
    ) -> None:
        self.pool = pool
        self.call = (method, *args)
        self.limit = limit
        self.finished = Finished()
        self.owners: dict[Future[Any], Worker] = {}
        self.results: list[Any] = []  # These are kept for the next take if one is interrupted.
        self.idle = deque(itertools.islice(itertools.cycle(pool.alive), len(pool.alive) + ahead))
        self._submit()

    @property
    def ready(self) -> int:
        """The number of results that are waiting to be taken."""
        return len(self.finished) + len(self.results)

    def peek(self) -> list[Any]:
        """The results that are waiting to be taken, without taking them."""
        return self.results + [Future.result(f) for f in list(self.finished) if not f.exception()]

    def take(self, count: int) -> list[Any]:
        """Wait for the next ``count`` results, from whichever workers finish first."""
        self.limit = max(self.limit, count)
        self._submit()
        while len(self.results) < count:
            patience = 2 + 2 * max(worker.longest_call for worker in self.pool.workers)
            if self.finished or self.finished.wait(patience):
                future = self.finished.popleft()
                self.idle.append(self.owners.pop(future))
                with contextlib.suppress(WorkerLost):
                    self.results.append(Future.result(future))  # This one never raises Stop.
            else:  # A stuck worker may hold one of the last calls, so let the others go on.
                self.limit += len(self.owners)
            self._submit()
        taken = self.results[:count]
        self.results = self.results[count:]
        self.limit -= count
        return taken

    def _submit(self) -> None:
        """Start a call for each entry of ``idle``: on that worker, unless another is less busy."""
        while self.idle and len(self.owners) + len(self.results) < self.limit:
            worker = min(self.pool.alive, key=lambda w: (w.unfinished, w is not self.idle[0]))
            future = worker.submit(*self.call)
            self.idle.popleft()  # Only now, because an inline worker's call can be interrupted.
            self.owners[future] = worker
            future.add_done_callback(self.finished.add)
