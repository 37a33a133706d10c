"""What every distribution over actions provides."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import numpy as np

from rlfleet.nested import Array

if TYPE_CHECKING:
    from torch import Tensor

Rng = np.random.Generator


class Distribution(Protocol):
    """A distribution over actions. ``outputs`` ``[N, P]`` holds its parameters."""

    def sample(self, outputs: Array, rng: Rng | None) -> tuple[Array, Array]:
        """Return actions ``[N, ...]`` and log-probabilities ``[N]``. With no ``rng``, the mode.

        If no action is legal, the log-probability is ``-inf``.
        """

    def mode(self, outputs: Array) -> Array:
        """Return the most likely actions ``[N, ...]``."""

    def evaluate(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities of ``actions`` and the entropies, each ``[N]``."""

    def to_env(self, actions: Array) -> Array:
        """Convert sampled actions to members of the action space, ``[N, *space.shape]``."""
