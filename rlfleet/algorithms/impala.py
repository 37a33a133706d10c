"""IMPALA, from Espeholt et al. (2018), arXiv 1802.01561.

The class reads from top to bottom: first the paper's algorithm, then our own addition, which is
settling, and last its set-up. With the setting ``clip``, it trains with the loss in ``appo.py``.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlfleet import nested
from rlfleet.algorithms import appo, presets
from rlfleet.algorithms.policy_gradient import (
    PolicyGradient,
    PolicyGradientConfig,
    as_diagnostics,
    critic_fit,
    mean_weights,
    policy_change,
)
from rlfleet.errors import BadInput
from rlfleet.experience.minibatches import columns
from rlfleet.experience.steps import Fragment, Steps, flat_extras, rows
from rlfleet.returns import vtrace
from rlfleet.training.algorithm import iteration
from rlfleet.training.checked_fields import option
from rlfleet.training.core import AGGREGATOR, PoolStarter, StepsHeld
from rlfleet.training.learner import Deferred
from rlfleet.training.metrics import Result
from rlfleet.training.sampler import BatchSize, make_aggregator


@dataclass
class IMPALAConfig(PolicyGradientConfig):
    """IMPALA's :doc:`settings </reference/settings>`."""

    presets = presets.IMPALA

    preset: str | None = option(
        None,
        "Hyperparameters for a family of tasks. Any that you give override them.",
        choices=tuple(presets),
    )
    envs_per_worker: int = 8
    lr: float = 8e-4
    momentum: float = 0.5  # momentum is one more delay on top of the policy lag, so we use little
    # Shorter fragments rely so much on the critic that a lander learns to hover.
    fragment_length: int = option(64, "Steps of each environment in a fragment.", least=1)
    batch_size: int = option(
        512, "Fresh steps in a batch, rounded up to whole fragments.", least=1, live=True
    )
    batches_per_iteration: int = option(
        4, "Batches between one result and the next.", least=1, live=True
    )
    broadcast_interval: int = option(
        1, "Updates between one snapshot and the next.", least=1, live=True
    )
    queued_batches: int = option(
        1, "Batches that workers may sample ahead, beyond one fragment each.", least=0, most=1000
    )
    correction: str = option(
        "vtrace",
        "The off-policy correction.",
        choices=("vtrace", "one_step", "none"),
        live=True,
    )
    rho_clip: float = option(
        1.0, "V-trace's cap on the importance ratio that weights each TD error.", above=0, live=True
    )
    c_clip: float = option(
        1.0, "V-trace's cap on the importance ratio in the trace.", least=0, live=True
    )
    replay_proportion: float = option(0.0, "Replayed fragments for each fresh one.", least=0)
    replay_capacity: int = option(64, "Fragments kept for replay, in all.", least=1)
    aggregators: int = option(
        0, "Processes that assemble batches. With 0, the learner does it.", least=0
    )
    # The rest are our own additions. The paper makes one update from each batch.
    clip: float | None = option(
        None,
        "Train with APPO's loss, which has this clip range, in place of the IMPALA paper's.",
        above=0,
        live=True,
    )
    epochs: int = option(1, "Passes over each batch.", least=1, live=True)
    minibatches: int = option(1, "Updates in each pass over a batch.", least=1, live=True)
    settle_below: float = option(
        0.02,
        "Lower the learning rate once advantages are below this fraction of a typical return. "
        "0 turns this off.",
        least=0,
        live=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fixed_lag is not None and self.broadcast_interval != 1:
            raise BadInput("fixed_lag needs a snapshot after each batch: broadcast_interval=1.")


class Variant(NamedTuple):
    """How to learn from a batch. Each function takes the algorithm and a batch."""

    prepare: Callable[[Any, Steps], Steps]
    loss: Callable[[Any, Steps], dict[str, Tensor]]


class IMPALA(PolicyGradient):
    """Workers sample continuously, and the learner corrects for their policy lag with V-trace.

    Args:
        env: A Gymnasium id, or a function that returns an environment.
        model: A function from the observation and action spaces to your own network.
        optimizer: A function from parameter groups to a ``torch.optim`` optimiser.
        settings: See :doc:`/reference/settings`.
    """

    config_class = IMPALAConfig
    config: IMPALAConfig

    @iteration
    def training_iteration(self) -> Result:
        """Learn from a few batches, and return a :doc:`result </reference/results>`."""
        interval = self.config.broadcast_interval
        for _ in range(self.config.batches_per_iteration):
            fragments, batch = self.next_batch()
            self.record(fragments)
            before = self.learner.version
            for part in self.learn_stage(self.passes(self.to_device(batch))):
                self.update(Deferred(self.loss, part))
            self.metrics.trained_steps += int(batch.valid.sum())
            if self.learner.version // interval > before // interval:
                self.broadcast()
        result = self.result()
        self.settle(result["diagnostics"])
        return result

    def next_batch(self) -> tuple[list[Fragment], Steps]:
        """The next batch, and the fresh fragments in it."""
        return self.sampler.take_batch()

    def passes(self, batch: Steps) -> Iterator[Steps]:
        """The parts of a batch to make updates from. By default, that is the whole batch once."""
        batch = self.variant.prepare(self, batch)
        for _ in range(self.config.epochs):
            if self.config.minibatches == 1:
                yield batch
            else:
                order = self.to_device(self.rng.permutation(batch.rewards.shape[1]))
                yield from columns(batch, order, self.config.minibatches)

    def loss(self, batch: Steps) -> dict[str, Tensor]:
        """The losses of one batch. The one named ``total`` is minimised."""
        return self.variant.loss(self, batch)

    @property
    def variant(self) -> Variant:
        """The one place that chooses between the paper's loss and APPO's."""
        return PAPER if self.config.clip is None else APPO

    def vtrace_loss(self, batch: Steps) -> dict[str, Tensor]:
        """The paper's loss: a policy gradient and a value loss, both from V-trace."""
        log_probs, entropies, values = self.network_outputs(batch)
        log_ratios = log_probs - batch.log_probs
        targets, advantages = self.vtrace_targets(batch, log_ratios, values)
        objective = advantages * log_probs
        return self.mean_losses(batch.valid, objective, values[:-1], targets, entropies, log_ratios)

    def network_outputs(self, batch: Steps, bootstrap: bool = True) -> list[Tensor]:
        """Log-probabilities and entropies ``[T, B]``, and values ``[T + bootstrap, B]``."""
        obs = batch.obs if bootstrap else nested.map_leaves(lambda x: x[:-1], batch.obs)
        found = self.network.evaluate(rows(obs), rows(batch.actions), flat_extras(batch))
        return [x.view(-1, batch.rewards.shape[1]) for x in found]

    @torch.no_grad()
    def vtrace_targets(
        self, batch: Steps, log_ratios: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The value targets and the advantages, each ``[T, B]``."""
        config = self.config
        rhos = 1.0 if config.correction == "none" else log_ratios.exp().clamp(max=config.rho_clip)
        targets, advantages = vtrace(
            log_ratios if config.correction == "vtrace" else torch.zeros_like(log_ratios),
            batch.rewards / self.variable("reward_scale"),
            values[:-1],
            values[1:],
            batch.terminated,
            batch.truncated,
            gamma=config.gamma,
            rho_clip=config.rho_clip,
            c_clip=config.c_clip,
        )
        if config.correction == "one_step":  # it corrects the policy gradient, but not the values
            advantages = advantages * rhos
        return targets, self.normalize_advantages(advantages, batch.valid, rhos)

    def mean_losses(
        self,
        valid: Tensor,
        objective: Tensor,
        values: Tensor,
        targets: Tensor,
        entropies: Tensor,
        log_ratios: Tensor,
    ) -> dict[str, Tensor]:
        """Average each term ``[T, B]`` over the steps that are not filler steps."""
        weights = mean_weights(valid)
        losses = self.losses(
            policy=-(weights * objective).sum(),
            value=(weights * (values - targets).square()).sum(),
            entropy=(weights * entropies).sum(),
        )
        terms = policy_change(log_ratios, self.config.clip) | critic_fit(values, targets)
        return losses | as_diagnostics(terms, weights)

    def settle(self, diagnostics: dict[str, float]) -> None:
        """Scale the next iteration's learning rate down if the advantages have become tiny.

        Once a task is solved, the advantages are mostly the critic's noise. Advantage normalisation
        and Adam would scale that noise up to full-sized updates, until the policy collapses.

        The normaliser rests too. A good policy visits few states, so its standard deviations would
        keep shrinking, and each update would move the policy further than the one before.
        """
        diagnostics["step_share"] = self.step_share
        small = self.config.settle_below * self.return_moments.size / self.reward_scale
        advantage_std = diagnostics.get("advantage_std", math.inf)
        self.step_share = min(1.0, advantage_std / small) if small else 1.0

    def setup(self) -> None:
        self.replay = make_aggregator(self.config, self.team, self.seed_for(AGGREGATOR))

    def started(self, processes: PoolStarter) -> None:
        config = self.config

        def size() -> BatchSize:
            batches = config.batches_per_iteration
            return BatchSize(config.batch_size, config.fragment_length, per_iteration=batches)

        self.start_sampler(size, config.fixed_lag, config.queued_batches, self.replay)
        if config.aggregators:
            self.replay.start(processes.share("aggregator", self.replay.make, config.aggregators))
            processes.before_closing(self.replay.stop)

    def steps_held(self) -> dict[str, StepsHeld]:
        config = self.config
        count = math.ceil(config.batch_size / (config.fragment_length * config.envs_per_worker))
        fragment = (config.fragment_length + 1) * config.envs_per_worker
        fresh = count * fragment
        batch = fresh * (1 + config.replay_proportion)
        queued = config.queued_batches if config.fixed_lag is None else config.fixed_lag
        in_flight = fresh * (1 + queued) + fragment * config.workers
        replayed = config.replay_capacity * fragment * bool(config.replay_proportion)
        shape = list(self.source.observation_space.shape or ())
        stacked = shape[0] if config.share_frames and len(shape) > 2 else 1
        return {
            "batch_size, with fragment_length and envs_per_worker,": StepsHeld(
                batch + in_flight, batch / config.minibatches
            ),
            "replay_capacity": StepsHeld(replayed / stacked),
        }


PAPER = Variant(prepare=lambda algo, batch: batch, loss=lambda algo, batch: algo.vtrace_loss(batch))
APPO = Variant(appo.prepare, appo.loss)
