"""What the algorithms that learn from a replay buffer share: one loop, and a target network."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from rlfleet.experience.steps import Steps
from rlfleet.models.targets import follow
from rlfleet.training.algorithm import Algorithm, iteration
from rlfleet.training.learner import Deferred
from rlfleet.training.metrics import Result


class OffPolicy(Algorithm):
    """A subclass makes ``replay`` and ``target_network`` in ``setup``, and has a ``tau``."""

    saved: tuple[str, ...] = ("target_network",)
    target_network: Any

    @iteration
    def training_iteration(self) -> Result:
        """Store fresh steps, learn from replay, and return a :doc:`result </reference/results>`."""
        fragments = self.sampler.take()
        self.record(fragments)
        with self.timers("batch"):
            for fragment in fragments:
                self.remember(fragment.steps)
        for batch in self.replay_batches():
            with self.timers("learn"):
                self.update(Deferred(self.loss, batch))
                follow(self.target_network, self.network, self.config.tau)
        self.broadcast()
        return self.result()

    def remember(self, steps: Steps) -> None:
        """Add a fragment's steps to the replay buffer."""
        self.replay.add(steps)

    def replay_batches(self) -> Iterator[Any]:
        """This iteration's batches, on the learner's device. It counts their ``trained_steps``."""
        raise NotImplementedError

    def loss(self, batch: Any) -> dict[str, Tensor]:
        raise NotImplementedError
