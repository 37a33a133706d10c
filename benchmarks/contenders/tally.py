"""The stopping rule and the progress lines that every contender shares.

The lines have the keys that ``rlfleet train --json`` prints, so that one clock, outside the
process, times every library. This module runs in the peers' environments: standard library only.
"""

import json
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

WINDOW = 100
Job = dict[str, Any]


def read_job() -> Job:
    return json.loads(sys.argv[1])


def linear_schedules(job: Job) -> dict[str, Callable[[float], float]]:
    """For Stable-Baselines3: each value in ``job["linear"]``, falling to 0 over the run."""
    return {name: lambda left, first=first: left * first for name, first in job["linear"].items()}


def reaches(report: Mapping[str, Any], goal: float) -> bool:
    """Whether a full window of training episodes has a mean return of ``goal`` or more."""
    return report["episodes"] >= WINDOW and report["return_mean"] >= goal


def emit(**fields: Any) -> None:
    # The first newline ends whatever the library was printing.
    sys.stdout.write(f"\n{json.dumps(fields, default=str)}\n")
    sys.stdout.flush()


class Tally:
    """Counts episodes, and says when to stop: at ``goal``, or ``seconds`` after the first steps."""

    def __init__(self, job: Job) -> None:
        self.goal: float | None = job.get("goal")
        self.seconds: float = job["seconds"]
        self.returns: deque[float] = deque(maxlen=WINDOW)
        self.episodes = 0
        self.reached = False
        self.started: float | None = None
        self.counts: set[int] = set()

    def add(self, returns: Iterable[float]) -> None:
        """Judge after every episode, so that a library that reports seldom misses no peak."""
        for value in returns:
            if self.reached:
                return
            self.returns.append(float(value))
            self.episodes += 1
            self.reached = self.goal is not None and reaches(self.score(), self.goal)

    def score(self) -> dict[str, Any]:
        mean = sum(self.returns) / len(self.returns) if self.returns else None
        return {"episodes": self.episodes, "return_mean": mean}

    def report(self, env_steps: int, trained_steps: int) -> bool:
        """Print a progress line, and return whether the run is over."""
        if not env_steps:
            return False
        if self.started is None:
            self.started = time.monotonic()
        emit(env_steps=int(env_steps), trained_steps=int(trained_steps), **self.score())
        self.counts.add(trained_steps)
        elapsed = time.monotonic() - self.started
        # A speed needs a few readings, and some libraries update their counts seldom.
        return self.reached or elapsed >= self.seconds + (0 if len(self.counts) > 3 else 120)
