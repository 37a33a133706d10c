"""A worker that is an ordinary object in this process, for debuggers and exact repeats."""

from concurrent.futures import Future
from typing import Any

from rlfleet.workers.shared_state import Broadcast, PoolState
from rlfleet.workers.waiting import InterruptibleFuture, interruptible


class InlineWorker:
    """Runs each call at once. Nothing is pickled or retried, and errors are raised unchanged."""

    pid = None
    lost = False
    longest_call = 0.0
    unfinished = 0
    seen_broadcast: object = None

    def __init__(self, pool: PoolState, index: int) -> None:
        self.pool = pool
        self.target = pool.factory(index, 0)

    def submit(self, method: str, *args: Any, after: Broadcast | None = None) -> Future[Any]:
        future = InterruptibleFuture()
        latest = after or self.pool.latest_broadcast
        with interruptible():
            if latest and latest is not self.seen_broadcast:
                getattr(self.target, latest.method)(*latest.args)
                self.seen_broadcast = latest
            result = getattr(self.target, method)(*args)
        future.set_result(result)
        return future

    def stop(self) -> None:
        target = self.target
        self.target = None
        if hasattr(target, "close"):
            target.close()
