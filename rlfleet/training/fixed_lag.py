"""Sampling that overlaps with learning and is still repeatable (Huang et al., arXiv 2310.00036)."""

import itertools
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from rlfleet.experience.steps import Fragment
from rlfleet.training.sampler import Sampler
from rlfleet.workers.backends import WorkerLost
from rlfleet.workers.shared_state import Broadcast


class Request(NamedTuple):
    """One fragment to be sampled."""

    snapshot: Broadcast | None
    length: int


class FixedLagSampler(Sampler):
    """Requests each batch ``lag`` batches ahead, from fixed workers and with a fixed snapshot.

    Timing therefore decides when a batch arrives, but never what is in it. A lag of 0 is plain
    synchronous sampling.
    """

    def start(self, lag: int) -> None:
        self.lag = lag
        self.turns = itertools.count()
        self.batches: deque[list[Request]] = deque()
        self.futures: deque[Future[Fragment]] = deque()  # of the oldest of those requests

    def fetch(self, count: int, length: int, left: float) -> list[Fragment]:
        """Request a batch with the latest snapshot, and wait for the oldest batch."""
        while len(self.batches) <= self.lag:
            self.batches.append([Request(self.workers.latest_broadcast, length)] * count)
        requests = list(itertools.chain(*self.batches))
        oldest = self.batches.popleft()
        needed = max(len(oldest), int(min(len(requests), left)))
        self.futures.extend(map(self._submit, requests[len(self.futures) : needed]))
        return [self._result(request) for request in oldest]

    def _submit(self, request: Request) -> Future[Fragment]:
        alive = self.workers.alive
        worker = alive[next(self.turns) % len(alive)]
        return worker.submit(*self.call, request.length, after=request.snapshot)

    def _result(self, request: Request) -> Fragment:
        future = self.futures.popleft()
        while True:
            try:
                return future.result()
            except WorkerLost:  # another worker samples it, with the same snapshot
                future = self._submit(request)
