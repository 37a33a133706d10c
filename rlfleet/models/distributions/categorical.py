"""The distribution for a ``Discrete`` action."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from rlfleet.models.distributions.protocol import Rng
from rlfleet.nested import Array, cast, constants, library

if TYPE_CHECKING:
    from torch import Tensor

# Replaces -inf, so that an illegal action has a probability of 0 and a gradient of 0.
NEVER = -1e30


class Categorical:
    """One choice, given its logits."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.start = [np.int64(space.start)]
        self.needs_no_conversion = not space.shape and space.start == 0 and space.dtype == np.int64

    def mode(self, outputs: Array) -> Array:
        return outputs.argmax(1)

    def sample(self, outputs: Array, rng: Rng | None) -> tuple[Array, Array]:
        # The Gumbel-max trick: the largest of the logits plus noise is a sample of their softmax.
        actions = self.mode(outputs if rng is None else outputs + rng.gumbel(size=outputs.shape))
        chosen = outputs[np.arange(len(outputs)), actions]
        return actions, chosen - np.logaddexp.reduce(outputs, axis=1, initial=2 * NEVER)

    def evaluate(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        # Along the first axis, softmax over a few logits is several times faster on a CPU.
        log_probs = outputs.clamp(min=NEVER).T.log_softmax(0)
        return log_probs.gather(0, actions[None])[0], -(log_probs.exp() * log_probs).sum(0)

    def masked(self, outputs: Array, mask: Array) -> Array:
        """Rule out the choices for which ``mask`` ``[N, choices]`` is false."""
        return library(outputs).where(mask, outputs, -math.inf)

    def to_env(self, actions: Array) -> Array:
        if self.needs_no_conversion:
            return actions
        shaped = actions.reshape(-1, *self.space.shape)
        return cast(shaped + constants(self.start, actions)[0], self.space.dtype)
