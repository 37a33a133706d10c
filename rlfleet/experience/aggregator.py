"""Making IMPALA's batches from fresh and replayed fragments, in this process or in others."""

import contextlib
import itertools
import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from fractions import Fraction
from typing import Any

import numpy as np

from rlfleet.errors import WorkerError
from rlfleet.experience.frames import SharedFrames
from rlfleet.experience.steps import Fragment, Steps, join_compactly
from rlfleet.workers.backends import WorkerLost
from rlfleet.workers.parcels import Parcel, ParcelLost
from rlfleet.workers.pool import Pool

log = logging.getLogger("rlfleet")

Take = Callable[[], list[Fragment]]  # waits for the fresh fragments of one batch


class Aggregator:
    """Makes batches in which every fresh fragment appears once, with replayed ones beside it.

    Args:
        proportion: The number of replayed fragments for each fresh one.
        capacity: How many of the newest fragments it keeps for replay.
        seed: Seeds the choice among them.
    """

    def __init__(self, proportion: float, capacity: int, seed: Any) -> None:
        self.proportion = Fraction(str(proportion))  # exact, so that ten times 0.1 is one
        self.stored: deque[Steps] = deque(maxlen=capacity if proportion else 0)
        self.owed = Fraction(0)
        self.rng = np.random.default_rng(seed)

    def batch(self, fresh: Sequence[Steps]) -> Steps:
        """The fresh steps, then replayed ones, which keep their behaviour log-probabilities."""
        # A fraction of a fragment, or replay that is due before anything is stored, carries over.
        self.owed += self.proportion * len(fresh)
        replayed = []
        if self.stored:
            count, self.owed = divmod(self.owed, 1)
            replayed = [self.stored[i] for i in self.rng.integers(len(self.stored), size=count)]
        self.stored.extend(fresh)
        return join_compactly([*fresh, *replayed])

    def next_batch(self, take: Take, is_ready: Callable[[], bool]) -> tuple[list[Fragment], Steps]:
        fragments = take()
        return fragments, self.batch([fragment.steps for fragment in fragments])

    def batch_parcels(self, fresh: Sequence[Parcel]) -> Parcel:
        return Parcel(self.batch([parcel.open() for parcel in fresh]))

    def state_dict(self) -> dict[str, Any]:
        return {"fragments": list(map(_as_plain_data, self.stored))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for values in state["fragments"]:
            if len(values) > len(Steps._fields):
                values = SharedFrames(values[0], values[-1]), *values[1:-1]
            self.stored.append(Steps(*values))


def _as_plain_data(steps: Steps) -> tuple[Any, ...]:
    """The fields of ``steps``, followed by the index of its frames if they are shared."""
    if isinstance(steps.obs, SharedFrames):
        return steps.obs.frames, *steps[1:], steps.obs.index
    return tuple(steps)


class AggregatorPool:
    """Aggregators in other processes, which prepare the next batches while the learner learns.

    Args:
        make: Builds the aggregator of this index.
        timeout: Seconds that a checkpoint waits for an aggregator's replay buffer.
    """

    def __init__(self, make: Callable[..., Aggregator], timeout: float) -> None:
        self.make = make
        self.timeout = timeout
        self.pool: Pool | None = None
        self.held: list[Any] = []  # their replay buffers, while they are not running

    def start(self, pool: Pool) -> None:
        self.pool = pool
        self.turns = itertools.count()
        self.pending: deque[tuple[list[Fragment], Future[Parcel]]] = deque()
        for i, worker in enumerate(pool.workers):
            worker.submit("load_state_dict", {"fragments": self.held[i :: len(pool.workers)]})
        self.held = []

    def stop(self) -> None:
        """Collect the replay buffers before the pool closes, for a later save or a new start."""
        self.held = self.state_dict()["fragments"]
        self.pool = None

    def next_batch(self, take: Take, is_ready: Callable[[], bool]) -> tuple[list[Fragment], Steps]:
        """The oldest batch, and its fresh fragments. ``is_ready`` says ``take`` need not wait."""
        assert self.pool is not None
        while True:
            while not self.pending or len(self.pending) <= len(self.pool.workers) and is_ready():
                fragments = take()
                alive = self.pool.alive
                worker = alive[next(self.turns) % len(alive)]
                parcels = [fragment.parcel for fragment in fragments]
                self.pending.append((fragments, worker.submit("batch_parcels", parcels)))
            fragments, future = self.pending.popleft()
            with contextlib.suppress(WorkerLost, ParcelLost):
                return fragments, future.result().open()
            with contextlib.suppress(ParcelLost):  # we still hold the parcels, so ask another
                parcels = [fragment.parcel for fragment in fragments]
                return fragments, self.pool.map("batch_parcels", [(parcels,)])[0].open()
            log.warning("A batch was lost with its machine, and its steps are not counted.")

    def state_dict(self) -> dict[str, Any]:
        """The replay buffers of the aggregators that answer. A hung one must not prevent a save."""
        if self.pool is None:
            return {"fragments": self.held}
        fragments = []
        for worker in self.pool.workers:
            with contextlib.suppress(WorkerError, TimeoutError):
                # A request to stop must not interrupt this wait, because the run saves as it stops.
                reply = Future.result(worker.submit("state_dict"), self.timeout)
                fragments += reply["fragments"]
        return {"fragments": fragments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.held = state["fragments"]
