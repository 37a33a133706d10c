"""Soft actor-critic (SAC), from Haarnoja et al. (2018), arXiv 1812.05905."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import flatdim
from torch import Tensor

from rlfleet.algorithms.off_policy import OffPolicy
from rlfleet.experience.rollout import RawObservationWorker
from rlfleet.experience.steps import Steps
from rlfleet.experience.transitions import TransitionBuffer, Transitions
from rlfleet.models.acting import Actor, SamplingActor
from rlfleet.models.custom import ModelFactory, refresh_buffers
from rlfleet.models.soft_actor_critic import SoftActorCritic
from rlfleet.models.targets import follow, target_copy
from rlfleet.nested import Nest
from rlfleet.training.checked_fields import option
from rlfleet.training.config import Config
from rlfleet.training.core import PoolStarter, StepsHeld
from rlfleet.training.sampler import BatchSize

VALUE_SIZE = 10  # the root mean square of the discounted return, once rewards are scaled


@dataclass
class SACConfig(Config):
    """SAC's :doc:`settings </reference/settings>`."""

    shape = (*Config.shape, "initial_temperature")  # the temperature is saved with the weights

    envs_per_worker: int = 1
    max_grad_norm: float = 100.0
    hidden: tuple[int, ...] = (128, 128)
    normalize_obs: bool = True
    updates_per_step: float = option(
        0.5,
        "The update-to-data ratio: gradient steps for each environment step.",
        above=0,
        most=1000,
        live=True,
    )
    steps_per_iteration: int = option(
        128, "Fresh steps in an iteration, rounded up to whole fragments.", least=1, live=True
    )
    batch_size: int = option(256, "Replayed steps in a batch.", least=1, live=True)
    replay_capacity: int = option(1_000_000, "Steps kept for replay.", least=2)
    learning_starts: int = option(
        1000, "Steps that the replay buffer must hold before the first update.", least=0, live=True
    )
    n_step: int = option(
        2, "Rewards in a target before it bootstraps.", least=1, most=100, live=True
    )
    tau: float = option(
        0.01,
        "The fraction of the way that the target network moves at each update.",
        above=0,
        most=1,
        live=True,
    )
    initial_temperature: float = option(
        0.05, "The weight of the entropy bonus at the start of a run.", above=0
    )
    temperature_lr_ratio: float = option(
        3.0, "Multiplies lr for the temperature. With 0, it is fixed.", least=0, live=True
    )
    target_entropy: float | None = option(
        None,
        "The entropy to aim for. By default, -1 for each dimension of an action.",
        live=True,
    )
    scale_rewards: bool = option(
        True, "Divide rewards by the root mean square of the discounted return.", live=True
    )
    fixed_lag: int = option(
        1, "Sample while learning, always this many snapshots behind.", least=0, most=1000
    )


class SAC(OffPolicy):
    """Workers fill a replay buffer, and the learner makes a fixed number of updates for each step.

    Args:
        env: A Gymnasium id, or a function that returns an environment. Its actions must be a
            bounded ``Box``.
        model: A function from the observation and action spaces to your own network.
        optimizer: A function from parameter groups to a ``torch.optim`` optimiser.
        settings: See :doc:`/reference/settings`.
    """

    config_class = SACConfig
    config: SACConfig
    network: SoftActorCritic
    # The normaliser keeps changing, so the buffer holds raw observations.
    worker_class = RawObservationWorker
    saved = ("updates_due",)

    def remember(self, steps: Steps) -> None:
        super().remember(steps)
        self.updates_due += self.config.updates_per_step * int(steps.valid.sum())

    def replay_batches(self) -> Iterator[Transitions]:
        """One batch for each update that is due, once the buffer holds enough."""
        config = self.config
        if not self.learner.version:  # the user may have set the first weights
            follow(self.target_network, self.network, 1.0)
        is_ready = len(self.replay) >= min(config.learning_starts, config.replay_capacity)
        while is_ready and self.updates_due >= 1:
            with self.timers("batch"):
                batch = self.replay_batch()
            yield batch
            self.updates_due -= 1
            self.metrics.trained_steps += config.batch_size

    def replay_batch(self) -> Transitions:
        """Draw transitions, and scale them with the statistics as they are now."""
        config = self.config
        batch = self.replay.sample(config.batch_size, self.rng, config.n_step, config.gamma)
        obs, next_obs = map(self._normalized, (batch.obs, batch.next_obs))
        rewards = batch.rewards / self.reward_scale
        return self.to_device(batch._replace(obs=obs, rewards=rewards, next_obs=next_obs))

    def loss(self, batch: Transitions) -> dict[str, Tensor]:
        """The losses of the critics, the policy and the temperature. Each trains its own part."""
        network = self.network
        noise = torch.randn((2, *batch.actions.shape), device=batch.actions.device)
        temperature = network.log_temperature.detach().exp()
        with torch.no_grad():
            actions, log_probs = network.sample(batch.next_obs, noise[0])
            next_values = self.target_network.q_values(batch.next_obs, actions).amin(0)
            targets = batch.rewards + batch.discounts * (next_values - temperature * log_probs)
        obs = network.encode(batch.obs)  # once, for the critics and the policy
        value = (network.q_values(obs, batch.actions) - targets).square().mean()

        actions, log_probs = network.sample(obs, noise[1])
        policy = (temperature * log_probs - network.lowest_value(obs, actions)).mean()

        # The temperature falls while the entropy is above its target, and rises while it is below.
        entropy = -log_probs.detach().mean()
        goal = self.config.target_entropy
        excess = entropy - (-flatdim(self.source.action_space) if goal is None else goal)
        total = value + policy + (network.log_temperature * excess).sum()
        return {"total": total, "policy": policy, "value": value, "entropy": entropy}

    @property
    def reward_scale(self) -> float:
        """The unit of the values and of the temperature. It lets one default suit any reward."""
        return self.return_moments.size / VALUE_SIZE if self.config.scale_rewards else 1.0

    def diagnostics(self) -> dict[str, float]:
        temperature = self.network.log_temperature.detach().exp().cpu().item()
        own = {"temperature": temperature, "updates": self.learner.version}
        return own | super().diagnostics()

    @classmethod
    def build_network(
        cls, config: Any, observation_space: Any, action_space: Any, model: ModelFactory | None
    ) -> SoftActorCritic:
        both = observation_space, action_space
        return SoftActorCritic(*both, config.hidden, config.initial_temperature, model)

    @classmethod
    def build_actor(
        cls, config: Any, observation_space: Any, action_space: Any, network: SoftActorCritic
    ) -> Actor:
        return SamplingActor(network.for_workers(), action_space, network.distribution)

    def parameter_group(self, parameter: str) -> str:
        return "temperature" if parameter == "log_temperature" else "default"

    def learning_rates(self) -> dict[str, float]:
        lr = self.config.lr
        return {"default": lr, "temperature": lr * self.config.temperature_lr_ratio}

    def refresh_statistics(self, observations: Nest) -> None:
        def forward(obs: Nest) -> None:
            self.network.q_values(obs, self.network.distribution.mode(self.network(obs)))

        refresh_buffers(self.network, self._normalized(observations), self.device, forward)

    def steps_held(self) -> dict[str, StepsHeld]:
        config = self.config
        envs = max(config.workers, 1) * config.envs_per_worker
        fresh = max(config.steps_per_iteration, 2 * config.n_step * envs) + 2 * envs
        return {
            "replay_capacity": StepsHeld(config.replay_capacity),
            "batch_size": StepsHeld(2 * config.batch_size, 3 * config.batch_size),
            "steps_per_iteration, with envs_per_worker,": StepsHeld(fresh * (3 + config.fixed_lag)),
        }

    def setup(self) -> None:
        self.replay = TransitionBuffer(self.config.replay_capacity)
        self.target_network = target_copy(self.network)
        self.updates_due = 0.0

    def started(self, processes: PoolStarter) -> None:
        config = self.config

        def size() -> BatchSize:
            # A return stops at the end of its fragment, so a fragment must be longer than n_step.
            return BatchSize(config.steps_per_iteration, shortest=2 * config.n_step)

        self.start_sampler(size, config.fixed_lag)

    def _normalized(self, observations: Nest) -> Nest:
        return self.normalizer(observations) if self.normalizer else observations
