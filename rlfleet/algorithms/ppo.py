"""Proximal policy optimisation (PPO), from Schulman et al. (2017), arXiv 1707.06347."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rlfleet.algorithms import presets
from rlfleet.algorithms.policy_gradient import (
    PolicyGradient,
    PolicyGradientConfig,
    as_diagnostics,
    clipped_surrogate,
    critic_fit,
    mean_weights,
    policy_change,
)
from rlfleet.experience.minibatches import pick, sequences
from rlfleet.experience.steps import Steps, flat_extras, join_compactly, rows
from rlfleet.returns import gae
from rlfleet.training.algorithm import iteration
from rlfleet.training.checked_fields import option
from rlfleet.training.core import PoolStarter, StepsHeld
from rlfleet.training.learner import Deferred
from rlfleet.training.metrics import Result
from rlfleet.training.sampler import BatchSize

# With fewer steps of each environment in a batch, the advantages rest almost wholly on the critic.
SHORTEST_ROLLOUT = 24


@dataclass
class PPOConfig(PolicyGradientConfig):
    """PPO's :doc:`settings </reference/settings>`."""

    presets = presets.PPO

    envs_per_worker: int = 8
    critic_lr_ratio: float = 3.0
    clip: float = 0.2
    batch_size: int = option(
        1024,
        "Steps in an iteration, over all workers. Unless you set it, it is raised to "
        f"{SHORTEST_ROLLOUT} steps for each environment.",
        least=1,
        live=True,
    )
    minibatch_size: int = option(
        256,
        "The most steps in one update. Unless you set it, it is raised to the number of "
        "environments.",
        least=1,
        live=True,
    )
    epochs: int = option(5, "Passes over each batch.", least=1, live=True)
    lam: float = option(
        0.98,
        "GAE's lambda, which trades bias (0) against variance (1).",
        least=0,
        most=1,
        live=True,
    )
    sequence_length: int = option(
        16, "With memory, how many steps the gradient is propagated back in time.", least=1
    )

    @classmethod
    def create(cls, values: Mapping[str, Any], own_model: bool = False) -> Self:
        config = super().create(values, own_model)
        envs = config.envs_per_worker * max(config.workers, config.learners)
        if "batch_size" not in values:
            config.batch_size = max(config.batch_size, SHORTEST_ROLLOUT * envs)
        if "minibatch_size" not in values:
            config.minibatch_size = max(config.minibatch_size, envs)
        return config


class Samples(NamedTuple):
    """Steps as rows, ``[N, ...]``, each with everything that the loss needs."""

    obs: Any
    actions: Tensor
    log_probs: Tensor
    targets: Tensor
    advantages: Tensor
    extras: dict[str, Any] = {}


class PPO(PolicyGradient):
    """All workers sample with one snapshot, and the learner makes several passes over that batch.

    Args:
        env: A Gymnasium id, or a function that returns an environment.
        model: A function from the observation and action spaces to your own network.
        optimizer: A function from parameter groups to a ``torch.optim`` optimiser.
        settings: See :doc:`/reference/settings`.
    """

    config_class = PPOConfig
    config: PPOConfig

    @iteration
    def training_iteration(self) -> Result:
        """Sample one batch, learn from it, and return a :doc:`result </reference/results>`."""
        fragments = self.sampler.take()
        self.record(fragments)
        with self.timers("batch"):
            batch = join_compactly([fragment.steps for fragment in fragments])
            samples = self.prepare(self.to_device(batch))
        for minibatch in self.learn_stage(self.minibatches(samples, self.real_rows(batch))):
            self.update(Deferred(self.loss, minibatch))
        self.metrics.trained_steps += int(batch.valid.sum())
        self.broadcast()
        return self.result()

    @torch.no_grad()
    def prepare(self, batch: Steps) -> Samples:
        """Add value targets and advantages, computed with the critic as it is before any update."""
        values = self.network.values(batch.obs, flat_extras(batch), self.config.minibatch_size)
        targets, advantages = gae(
            batch.rewards / self.reward_scale,
            values[:-1],
            values[1:],
            batch.terminated,
            batch.truncated,
            gamma=self.config.gamma,
            lam=self.config.lam,
        )
        fit = as_diagnostics(critic_fit(values[:-1], targets), mean_weights(batch.valid))
        self.learner.report(list(fit), self.team.mean(torch.stack([*fit.values()]), batch.valid))
        advantages = self.normalize_advantages(advantages, batch.valid)
        extras = batch.extras | {"valid": batch.valid} if self.network.recurrent else batch.extras
        return rows(Samples(batch.obs, batch.actions, batch.log_probs, targets, advantages, extras))

    def real_rows(self, batch: Steps) -> np.ndarray:
        """The numbers of the rows that are not filler steps or, with memory, sequences of rows."""
        if self.network.recurrent:
            return sequences(batch.valid.shape, self.config.sequence_length)
        return np.flatnonzero(batch.valid)

    def minibatches(self, samples: Samples, real: np.ndarray) -> Iterator[Samples]:
        """Shuffled minibatches, which use each of ``real`` once in each epoch.

        ``real`` lists the rows that are not filler steps or, with memory, sequences of rows.
        """
        steps, pieces = zip(*self.team.gather((real.size, len(real)), "minibatches"), strict=True)
        count = min(math.ceil(sum(steps) / self.config.minibatch_size), *pieces)
        for _ in range(self.config.epochs if count else 0):
            # The sizes are even, because a few leftover rows would give a very noisy update.
            for index in self.to_device(self.rng.permutation(real)).tensor_split(count):
                yield pick(samples, index)

    def loss(self, samples: Samples) -> dict[str, Tensor]:
        """The losses of one minibatch. The one named ``total`` is minimised."""
        obs, actions, old_log_probs, targets, advantages, extras = samples
        log_probs, entropies, values = self.network.evaluate(obs, actions, extras)
        log_ratios = log_probs - old_log_probs
        # Sequences keep their filler steps, and the means skip them.
        weights = mean_weights(extras["valid"]).flatten() if "valid" in extras else None
        losses = self.losses(
            policy=-_mean(clipped_surrogate(log_ratios, advantages, self.config.clip), weights),
            value=_mean((values - targets).square(), weights),
            entropy=_mean(entropies, weights),
        )
        return losses | as_diagnostics(policy_change(log_ratios, self.config.clip), weights)

    def started(self, processes: PoolStarter) -> None:
        config = self.config
        multiple = config.sequence_length if self.network.recurrent else 1
        lag = config.fixed_lag or 0
        self.start_sampler(lambda: BatchSize(config.batch_size, multiple=multiple), lag)

    def steps_held(self) -> dict[str, StepsHeld]:
        config = self.config
        envs = config.envs_per_worker * max(config.workers, 1)
        # A batch has at least one step or sequence, and one more observation, of each environment.
        shortest = config.sequence_length if self.network.recurrent else 1
        steps = max(config.batch_size, shortest * envs) + envs
        # The steps exist as they were taken, as fragments, as the batch, and in requests ahead.
        held = StepsHeld(steps * (3 + (config.fixed_lag or 0)), min(steps, config.minibatch_size))
        return {"batch_size, with envs_per_worker,": held}


def _mean(terms: Tensor, weights: Tensor | None) -> Tensor:
    return terms.mean() if weights is None else terms @ weights
