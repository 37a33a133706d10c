"""Distributions for several discrete choices at once, which are made independently."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from rlfleet.envs.spaces import categories
from rlfleet.models.distributions.categorical import Categorical
from rlfleet.models.distributions.protocol import Rng
from rlfleet.nested import Array, cast, library

if TYPE_CHECKING:
    from torch import Tensor


class MultiCategorical(Categorical):
    """Several independent choices, given their concatenated logits."""

    def __init__(self, space: spaces.MultiDiscrete) -> None:
        super().__init__(space)
        self.one = Categorical(space)
        ends = itertools.accumulate(categories(space), initial=0)
        self.parts = list(itertools.starmap(slice, itertools.pairwise(ends)))

    def mode(self, outputs: Array) -> Array:
        return library(outputs).stack([self.one.mode(outputs[:, p]) for p in self.parts], 1)

    def sample(self, outputs: Array, rng: Rng | None) -> tuple[Array, Array]:
        samples = [self.one.sample(outputs[:, part], rng) for part in self.parts]
        actions, log_probs = zip(*samples, strict=True)
        return np.stack(actions, 1), np.sum(log_probs, 0)

    def evaluate(self, outputs: Tensor, actions: Tensor) -> tuple[Any, Any]:
        logits = [outputs[:, part] for part in self.parts]
        log_probs, entropies = zip(*map(self.one.evaluate, logits, actions.unbind(1)), strict=True)
        return sum(log_probs), sum(entropies)


class Bernoulli:
    """Independent switches, given one logit for each."""

    def __init__(self, space: spaces.MultiBinary) -> None:
        self.space = space

    def mode(self, outputs: Array) -> Array:
        return outputs > 0

    def sample(self, outputs: Array, rng: Rng | None) -> tuple[Array, Array]:
        on = self.mode(outputs if rng is None else outputs - rng.logistic(size=outputs.shape))
        return on.astype(np.float32), -np.logaddexp(0, np.where(on, -outputs, outputs)).sum(1)

    def evaluate(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        from torch.nn.functional import softplus

        outputs = outputs.clamp(-1e4, 1e4)  # a masked switch has an infinite logit
        log_total = softplus(outputs)
        entropies = log_total - outputs.sigmoid() * outputs
        return (actions * outputs - log_total).sum(1), entropies.sum(1)

    def masked(self, outputs: Array, mask: Array) -> Array:
        """``mask`` is ``[N, 2 * switches]``, or ``[N, switches]`` if off is always legal."""
        where = library(outputs).where
        if mask.shape[1] == outputs.shape[1]:
            return where(mask, outputs, -math.inf)
        may_be_off = mask[:, 0::2]
        may_be_on = mask[:, 1::2]
        return where(may_be_on, where(may_be_off, outputs, math.inf), -math.inf)

    def to_env(self, actions: Array) -> Array:
        return cast(actions.reshape(-1, *self.space.shape), self.space.dtype)
