"""The sampler: where an algorithm's fresh steps come from.

It hides how far workers run ahead of the learner, when they should stop because ``max_steps`` is
near, whether aggregators assemble the batches, and which part of a batch each learner takes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rlfleet.experience.aggregator import Aggregator, AggregatorPool
from rlfleet.experience.steps import Fragment, Steps, join_compactly
from rlfleet.training.metrics import Metrics
from rlfleet.training.team import Team
from rlfleet.workers.pool import Pool, Stream


class BatchSize(NamedTuple):
    """The size of the batches that an algorithm wants.

    Attributes:
        steps: The fresh steps in a batch, over all learners. It is rounded up to whole fragments.
        fragment_length: The steps of each environment in a fragment. With ``None``, each worker
            sends one fragment, which is long enough to fill the batch.
        multiple: Such a length is a multiple of this.
        shortest: It is also at least this.
        per_iteration: How many batches an iteration takes.
    """

    steps: int
    fragment_length: int | None = None
    multiple: int = 1
    shortest: int = 1
    per_iteration: int = 1


class Sampler:
    """Takes batches from the workers. A subclass decides when each fragment is sampled."""

    def __init__(
        self,
        size: Callable[[], BatchSize],
        workers: Pool,
        envs_per_worker: int,
        team: Team,
        metrics: Metrics,
        aggregator: Aggregator | AggregatorPool | None,
    ) -> None:
        self.size = size
        self.workers = workers
        self.envs_per_worker = envs_per_worker
        self.team = team
        self.metrics = metrics
        self.aggregator = aggregator
        # Steps that go on to another process stay wrapped, so that the learner need not read them.
        wrapped = isinstance(aggregator, AggregatorPool)
        self.call = ("in_parcel", "sample") if wrapped else ("sample",)

    def take(self) -> list[Fragment]:
        """Wait for this learner's fresh fragments of one batch."""
        size = self.size()
        count, length = self.plan(size)
        is_limited = self.metrics.step_limit < math.inf
        left = self._fragments_left(size, count, length) if is_limited else math.inf
        with self.metrics.timers("wait"):
            fragments = self.fetch(count, length, left)
        if not self.aggregator:  # an aggregator may take some batches ahead
            self.metrics.batches += 1
        return fragments

    def take_batch(self) -> tuple[list[Fragment], Steps]:
        """Those fragments, and the batch that is made of them and of any replay."""
        with self.metrics.timers("batch"):
            if not self.aggregator:
                fragments = self.take()
                return fragments, join_compactly([fragment.steps for fragment in fragments])
            count, _ = self.plan(self.size())
            batch = self.aggregator.next_batch(self.take, lambda: len(self.waiting()) >= count)
            self.metrics.batches += 1
            return batch

    def plan(self, size: BatchSize) -> tuple[int, int]:
        """How many of a batch's fragments this learner takes, and their length."""
        if size.fragment_length:
            total = math.ceil(size.steps / (size.fragment_length * self.envs_per_worker))
            return len(self.team.part(total)), size.fragment_length
        count = len(self.workers.alive)
        envs = sum(self.team.gather(count, "sample")) * self.envs_per_worker
        length = size.multiple * math.ceil(size.steps / (size.multiple * envs))
        return count, max(length, size.shortest)

    def fetch(self, count: int, length: int, left: float) -> list[Fragment]:
        """Wait for ``count`` fragments. Workers sample no more than ``left``, counting these."""
        raise NotImplementedError

    def waiting(self) -> list[Fragment]:
        """The fragments that could be taken now, as far as timing may affect what is taken."""
        return []

    def _fragments_left(self, size: BatchSize, count: int, length: int) -> float:
        """The fewest fragments that this learner will still use. A run completes its iteration."""
        steps_left = self.metrics.step_limit - self.metrics.env_steps
        fragment_steps = length * self.envs_per_worker
        # Filler steps do not count towards the limit.
        steps_left += sum(fragment_steps - fragment.env_steps for fragment in self.waiting())
        batches_left = math.ceil(steps_left / (fragment_steps * count * self.team.size))
        due_now = max(size.per_iteration - self.metrics.batches, 1)
        later_iterations = max(math.ceil((batches_left - due_now) / size.per_iteration), 0)
        return count * (due_now + later_iterations * size.per_iteration)


class StreamingSampler(Sampler):
    """Workers sample all the time with the latest snapshot, and the first to finish is taken."""

    def start(self, queued_batches: int) -> Stream:
        """Let the workers sample that many batches ahead, beyond one fragment each."""
        count, length = self.plan(self.size())
        self.stream = Stream(
            self.workers, *self.call, length, ahead=queued_batches * count, limit=0
        )
        return self.stream

    def fetch(self, count: int, length: int, left: float) -> list[Fragment]:
        self.stream.limit = left
        return self.stream.take(count)

    def waiting(self) -> list[Fragment]:
        return self.stream.peek()


def make_aggregator(config: Any, team: Team, seed: Any) -> Aggregator | AggregatorPool | None:
    """What assembles this learner's batches under IMPALA's settings, if they need anything."""
    proportion = config.replay_proportion
    share = len(team.part(config.replay_capacity)) // len(team.part(config.aggregators))

    def make(index: int, generation: int = 0) -> Aggregator:
        return Aggregator(proportion, max(share, 1), (*seed, index))

    if config.aggregators:
        return AggregatorPool(make, config.close_timeout)
    return make(team.rank) if proportion else None
