"""A replay buffer of sequences: uniform samples of the newest experience, in fixed memory."""

import numpy as np

from rlfleet import nested
from rlfleet.experience.ring import Ring
from rlfleet.experience.steps import Steps


class ReplayBuffer(Ring):
    """A ring buffer of ``capacity`` sequences, each one environment's column of a fragment."""

    def add(self, steps: Steps) -> None:
        """Store the sequences of ``steps``. Once the buffer is full, they replace the oldest."""
        if self.stored and self.stored["rewards"].shape[1] != len(steps.rewards):
            self.clear()  # these sequences are from before fragment_length changed
        self.append(nested.map_leaves(lambda x: x.swapaxes(0, 1), steps._asdict()))

    def sample(self, count: int, rng: np.random.Generator) -> Steps:
        """A batch of ``count`` random sequences, side by side."""
        places = rng.integers(len(self), size=count)
        return nested.map_leaves(lambda x: x[places].swapaxes(0, 1).copy(), Steps(**self.stored))
