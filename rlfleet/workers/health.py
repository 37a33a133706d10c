"""Deciding whether a worker that has failed is worth replacing."""

import time
from collections import deque

FEW_RESULTS = 3
HEALTHY_RESULTS = 30
HEALTHY_S = 600.0
RECENT_CALLS = 100
MOST_EXTRA_TRIES = 10
# A process that dies after doing some work may have been killed from outside, through no fault of
# its own, so its death counts as only this fraction of a fault.
DEATH_WEIGHT = 0.25

FAULT, RESULT, PROGRESS = range(3)


class Health:
    """Counts the faults of one worker and its replacements since it was last healthy.

    A worker that has returned a result since its last fault is healthy if a recent call showed
    progress, and either its last ``FEW_RESULTS`` calls or over two thirds of its recent calls
    succeeded. It is also healthy after ``HEALTHY_RESULTS`` results or ``HEALTHY_S`` seconds
    without a fault.
    """

    def __init__(self) -> None:
        self.recent: deque[int] = deque(maxlen=RECENT_CALLS)
        self.tries = 0
        self.score = 0.0
        self.results = 0  # since the last fault
        self.last_fault = time.monotonic()
        # Faults that strike at random sometimes come several in a row. So each one that the worker
        # has recovered from earns it one more try.
        self.recoveries = 0

    def add_result(self, shows_progress: bool) -> None:
        self.results += 1
        self.recent.append(PROGRESS if shows_progress else RESULT)

    def add_fault(self, max_restarts: int, died: bool) -> bool:
        """Count a fault, and return whether it is one too many."""
        self.recent.append(FAULT)
        if self.results and self._is_healthy():
            self.recoveries = min(self.recoveries + bool(self.tries), MOST_EXTRA_TRIES)
            self.tries = 0
            self.score = 0.0
        self.tries += 1
        self.score += DEATH_WEIGHT if died and self.results else 1
        self.results = 0
        self.last_fault = time.monotonic()
        return self.score > max_restarts + self.recoveries

    def _is_healthy(self) -> bool:
        if self.results >= HEALTHY_RESULTS or time.monotonic() - self.last_fault >= HEALTHY_S:
            return True
        mostly_succeeds = 3 * self.recent.count(FAULT) < len(self.recent)
        return PROGRESS in self.recent and (self.results >= FEW_RESULTS or mostly_succeeds)
