"""A replay buffer of single steps, from which it builds n-step transitions."""

from typing import Any, NamedTuple

import numpy as np

from rlfleet import nested
from rlfleet.experience.ring import Ring
from rlfleet.experience.steps import Steps, rows
from rlfleet.nested import Nest


class Transitions(NamedTuple):
    """``N`` transitions. The target of each is ``rewards + discounts * value(next_obs)``.

    Attributes:
        obs: ``[N, ...]`` at each leaf.
        actions: ``[N, ...]``.
        rewards: ``[N]``, the discounted sum of the next ``k`` rewards. ``k`` is ``n_step``, or less
            at the end of an episode or of a fragment.
        discounts: ``[N]``, ``gamma ** k``, or 0 if the episode terminated.
        next_obs: The observations ``k`` steps later.
    """

    obs: Nest
    actions: Any
    rewards: Any
    discounts: Any
    next_obs: Nest


class TransitionBuffer(Ring):
    """A ring buffer of ``capacity`` rows, which stores each observation once.

    An environment's steps are in consecutive rows, so a step's next observation is in the next row.
    The last observation of an episode or of a fragment takes a row that is not ``valid``.
    """

    def add(self, steps: Steps) -> None:
        """Store a fragment's steps. Once the buffer is full, they replace the oldest."""
        fields = {}
        for name in ("actions", "rewards", "terminated", "valid"):
            values = getattr(steps, name)
            fields[name] = np.concatenate([values, np.zeros_like(values[:1])])
        fresh = rows(nested.map_leaves(lambda x: x.swapaxes(0, 1), fields | {"obs": steps.obs}))
        needed = fresh["valid"] | np.roll(fresh["valid"], 1)
        self.append(nested.map_leaves(lambda x: x[needed], fresh))

    def sample(
        self, count: int, rng: np.random.Generator, n_step: int, gamma: float
    ) -> Transitions:
        """Draw ``count`` steps uniformly, and follow each for at most ``n_step`` steps."""
        stored = self.stored
        starts = rng.integers(len(self), size=count)
        while (again := ~stored["valid"][starts]).any():  # about half the rows, at worst
            starts[again] = rng.integers(len(self), size=again.sum())
        window = (starts[:, None] + np.arange(n_step)) % self.capacity
        included = np.logical_and.accumulate(stored["valid"][window], 1)
        rewards = (stored["rewards"][window] * included) @ gamma ** np.arange(n_step)
        lengths = included.sum(1)
        ends = (starts + lengths) % self.capacity
        discounts = gamma**lengths * ~stored["terminated"][ends - 1]
        obs, next_obs = (
            nested.map_leaves(lambda x, i=places: x[i], stored["obs"]) for places in (starts, ends)
        )
        return Transitions(obs, stored["actions"][starts], rewards, discounts, next_obs)
