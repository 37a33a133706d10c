"""SlateQ, from Ie et al. (2019), arXiv 1905.12767."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rlfleet import nested
from rlfleet.algorithms.off_policy import OffPolicy
from rlfleet.algorithms.slateq import slates
from rlfleet.algorithms.slateq.acting import SlateActor, odds
from rlfleet.algorithms.slateq.network import ItemValues
from rlfleet.envs.spaces import layout_of
from rlfleet.errors import BadInput
from rlfleet.experience.replay import ReplayBuffer
from rlfleet.experience.steps import Steps, rows
from rlfleet.models.acting import Actor
from rlfleet.models.custom import ModelFactory
from rlfleet.models.normalizer import Moments
from rlfleet.models.targets import target_copy
from rlfleet.returns import gae
from rlfleet.training.checked_fields import option
from rlfleet.training.config import Config
from rlfleet.training.core import PoolStarter, StepsHeld
from rlfleet.training.sampler import BatchSize

_OPTIMIZERS = tuple(slates.OPTIMIZERS)


@dataclass
class SlateQConfig(Config):
    """SlateQ's :doc:`settings </reference/settings>`."""

    envs_per_worker: int = 64
    gamma: float = 0.999
    lr: float = 5e-3
    max_grad_norm: float = 100.0
    hidden: tuple[int, ...] = (64,)
    fragment_length: int = option(16, "Steps of each environment in a fragment.", least=2)
    steps_per_iteration: int = option(
        2048, "Fresh steps in an iteration, rounded up to whole fragments.", least=1, live=True
    )
    batches_per_iteration: int = option(
        2, "Batches between one result and the next.", least=1, live=True
    )
    batch_size: int = option(1024, "Replayed steps in a batch.", least=1, live=True)
    replay_capacity: int = option(50_000, "Steps kept for replay.", least=1)
    target: str = option(
        "q_learning",
        "Bootstrap from the best slate (Q-learning), or from the one that was shown (SARSA).",
        choices=("q_learning", "sarsa"),
        live=True,
    )
    lam: float = option(
        0.7,
        "The lambda of the lambda-return. 0 gives one-step targets.",
        least=0,
        most=1,
        live=True,
    )
    tau: float = option(
        0.5,
        "The fraction of the way that the target network moves at each update.",
        above=0,
        most=1,
        live=True,
    )
    training_slates: str = option(
        "exact", "The slate optimiser for Q-learning's targets.", choices=_OPTIMIZERS, live=True
    )
    serving_slates: str = option(
        "exact", "The slate optimiser that chooses what to show.", choices=_OPTIMIZERS, live=True
    )
    epsilon: float = option(
        0.1, "The final probability of showing a random slate.", least=0, most=1, live=True
    )
    epsilon_steps: int = option(
        20_000,
        "Environment steps over which epsilon falls from 1 to its final value.",
        least=0,
        live=True,
    )

    @property
    def fragments_per_iteration(self) -> int:
        return math.ceil(self.steps_per_iteration / (self.fragment_length * self.envs_per_worker))

    def sequences(self, steps: int) -> int:
        """The number of the replay buffer's sequences that hold this many steps."""
        return math.ceil(steps / self.fragment_length)


class SlateQ(OffPolicy):
    """Learns what users click and what each click is worth, and shows the best slate.

    Args:
        env: A Gymnasium id, or a function that returns an environment, with the spaces
            described in :doc:`/reference/slateq`.
        model: A function from the observation and action spaces to your own network.
        optimizer: A function from parameter groups to a ``torch.optim`` optimiser.
        settings: See :doc:`/reference/settings`.
    """

    config_class = SlateQConfig
    config: SlateQConfig
    network: ItemValues
    saved = ("reward_moments",)

    def replay_batches(self) -> Iterator[Steps]:
        config = self.config
        for _ in range(config.batches_per_iteration):
            with self.timers("batch"):
                batch = self.replay.sample(config.sequences(config.batch_size), self.rng)
                on_device = self.to_device(batch)
            yield on_device
            self.metrics.trained_steps += int(batch.valid.sum())

    def loss(self, batch: Steps) -> dict[str, Tensor]:
        targets = self.targets(batch)
        # An observation holds the response to the slate before it.
        seen = batch.obs, batch.actions, batch.obs["response"]["click"][1:], batch.valid
        obs, shown, clicks, valid = rows(_first(len(targets), seen))
        baselines, gains, logits = self.network(obs, shown)

        # Only the outcome that happened is trained: the clicked item, or else the baseline alone.
        errors = baselines + (clicks * gains).sum(1) - targets.flatten()
        weights = odds(logits)
        choice_losses = weights.sum(1).log1p() - (clicks * weights.log()).sum(1)

        weights_of_mean = valid / valid.sum().clamp(min=1)  # a mean that skips filler steps
        value = (weights_of_mean * errors.square()).sum()
        choice = (weights_of_mean * choice_losses).sum()
        return {"total": value / 2 + choice, "value": value, "choice": choice}

    @torch.no_grad()
    def targets(self, batch: Steps) -> Tensor:
        """The target for each step's outcome, ``[T, B]``, or ``[T - 1, B]`` for SARSA."""
        config = self.config
        length, width, size = batch.actions.shape
        if config.target == "sarsa":  # no slate has been shown at the last observation yet
            obs, chosen = rows((_first(length, batch.obs), batch.actions))
            baselines, gains, logits = self.target_network(obs)
        else:
            baselines, gains, logits = self.target_network(rows(batch.obs))
            chosen = slates.OPTIMIZERS[config.training_slates](odds(logits), gains, size)
        values = (baselines + slates.value(odds(logits), gains, chosen)).view(-1, width)
        outcomes = batch.rewards / self.variable("reward_scale"), batch.terminated, batch.truncated
        rewards, *ends = _first(len(values) - 1, outcomes)
        # The value targets of GAE are the lambda-returns.
        return gae(rewards, values[:-1], values[1:], *ends, gamma=config.gamma, lam=config.lam)[0]

    def remember(self, steps: Steps) -> None:
        clicks = steps.obs["response"]["click"][1:][steps.valid]
        if (clicks.sum(-1) > 1).any() or ((clicks != 0) & (clicks != 1)).any():
            raise BadInput(
                "SlateQ assumes that a user clicks one item or none, so observation['response']"
                "['click'] must be all zeros or hold a single 1. Report only the first click."
            )
        self.reward_moments += Moments.of(steps.rewards[steps.valid])
        super().remember(steps)

    @property
    def reward_scale(self) -> float:
        """The unit of the values: the root mean square of the rewards so far."""
        return self.reward_moments.size

    @classmethod
    def build_network(
        cls, config: Any, observation_space: Any, action_space: Any, model: ModelFactory | None
    ) -> ItemValues:
        return ItemValues(observation_space, action_space, config.hidden, model)

    @classmethod
    def build_actor(
        cls, config: Any, observation_space: Any, action_space: Any, network: ItemValues
    ) -> Actor:
        exploration = config.epsilon, config.epsilon_steps
        return SlateActor(network.for_workers(), action_space, config.serving_slates, *exploration)

    def steps_held(self) -> dict[str, StepsHeld]:
        config = self.config
        length = config.fragment_length + 1
        batch = config.sequences(config.batch_size) * length
        fragments = 2 * config.fragments_per_iteration + config.workers
        return {
            "replay_capacity": StepsHeld(config.sequences(config.replay_capacity) * length),
            "batch_size": StepsHeld(batch, batch),
            "steps_per_iteration, with envs_per_worker,": StepsHeld(
                fragments * config.envs_per_worker * length
            ),
        }

    def setup(self) -> None:
        config = self.config
        layout = layout_of(self.source.observation_space)
        if config.normalize_obs and isinstance(layout["response"]["click"], spaces.Box):
            raise BadInput("normalize_obs would rescale the clicks. Make their space MultiBinary.")
        self.replay = ReplayBuffer(config.sequences(config.replay_capacity))
        self.target_network = target_copy(self.network)
        self.reward_moments = Moments()

    def started(self, processes: PoolStarter) -> None:
        config = self.config
        self.start_sampler(
            lambda: BatchSize(config.steps_per_iteration, config.fragment_length), lag=None
        )


def _first(count: int, steps: nested.Nest) -> nested.Nest:
    return nested.map_leaves(lambda x: x[:count], steps)
