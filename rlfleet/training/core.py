"""The core of every algorithm: its parts, what a subclass provides, and an iteration's stages."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rlfleet import cuda, nested
from rlfleet.envs.source import EnvSource
from rlfleet.experience.aggregator import Aggregator, AggregatorPool
from rlfleet.experience.rollout import RolloutWorker
from rlfleet.experience.steps import Fragment, join
from rlfleet.models.acting import Actor, Policy, Snapshot
from rlfleet.models.custom import ModelFactory, refresh_buffers
from rlfleet.models.normalizer import Moments
from rlfleet.training.config import Config
from rlfleet.training.fixed_lag import FixedLagSampler
from rlfleet.training.learner import Learner
from rlfleet.training.metrics import DIAGNOSTIC, Metrics, Result, Timers
from rlfleet.training.sampler import BatchSize, Sampler, StreamingSampler
from rlfleet.training.team import Team
from rlfleet.workers.pool import Pool
from rlfleet.workers.waiting import stop_if_requested

# Each use of randomness has its own stream, so that none of them disturbs another.
NETWORK, LEARNER, WORKER, AGGREGATOR, EVALUATION, POLICY = range(6)


class StepsHeld(NamedTuple):
    """The steps that one setting makes a run keep in memory."""

    stored: float
    learned: float = 0  # those that pass through the network at once


class PoolStarter(Protocol):
    """Starts further pools of workers, which stop when the rollout workers do."""

    def share(self, role: str, factory: Callable[[int, int], Any], total: int) -> Pool:
        """Start this learner's share of ``total`` workers."""

    def before_closing(self, callback: Callable[[], Any]) -> None:
        """Call this just before the pools that have been started so far are closed."""


class AlgorithmCore:
    """What an iteration works with. :class:`~rlfleet.training.algorithm.Algorithm` builds these."""

    config_class: ClassVar[type[Config]] = Config
    worker_class: ClassVar[type[RolloutWorker]] = RolloutWorker
    saved: tuple[str, ...] = ()
    separate_optimizers: tuple[str, ...] = ()

    config: Any
    source: EnvSource
    model: ModelFactory | None
    network: Any
    device: torch.device
    learner: Learner
    team: Team
    workers: Pool
    sampler: Sampler
    metrics: Metrics
    timers: Timers
    rng: np.random.Generator
    return_moments: Moments
    published: Snapshot  # the latest that was broadcast
    initial_policy: Policy  # the one that workers and evaluation copy
    replay: Any = None
    step_share = 1.0  # a factor on the learning rate, which an algorithm may set
    schedule_factor = 1.0  # the factor from lr_schedule, in this iteration
    iterating = False
    _unseen: Fragment | None = None  # one that the model's running statistics have yet to see

    # What a subclass provides.

    @classmethod
    def build_network(
        cls, config: Any, observation_space: Any, action_space: Any, model: ModelFactory | None
    ) -> Any:
        """Make the module to train. ``model`` is the user's ``model=``, or ``None``."""
        raise NotImplementedError

    @classmethod
    def build_actor(
        cls, config: Any, observation_space: Any, action_space: Any, network: Any
    ) -> Actor:
        """Make the :class:`~rlfleet.models.acting.Actor` that workers and evaluation copy."""
        raise NotImplementedError

    def training_iteration(self) -> Result:
        """Sample and learn for a while, and return a :doc:`result </reference/results>`."""
        raise NotImplementedError

    def worker_factory(self) -> Callable[[int, Any], Any]:
        """Return a function that makes a worker from its index and its seed.

        That function runs in the worker's process, so it must not refer to ``self``.
        """
        arguments = self.source, self.initial_policy, self.config.envs_per_worker
        make = functools.partial(self.worker_class, *arguments)
        gamma = self.config.gamma
        return lambda index, seed: make(seed, gamma)

    def setup(self) -> None:
        """Check what depends on the spaces, and make any further state. No worker runs yet."""

    def started(self, processes: PoolStarter) -> None:
        """Called when the workers have started, or have started again after an interruption."""

    def diagnostics(self) -> dict[str, float]:
        """The numbers for this iteration's ``result["diagnostics"]``."""
        lr = float(self.learner.optimizer.param_groups[0]["lr"]) * self.schedule_factor
        reported = nested.means(self.metrics.losses)
        found = {k.replace(DIAGNOSTIC, ""): x for k, x in reported.items() if DIAGNOSTIC in k}
        return {"captured": 0.0} | found | {"lr": lr}

    def steps_held(self) -> dict[str, StepsHeld]:
        """For the memory check: the steps that each setting makes the run hold."""
        return {}

    def parameter_group(self, parameter: str) -> str:
        """The key in :meth:`learning_rates` for the parameter of this name."""
        return "default"

    def learning_rates(self) -> dict[str, float]:
        return {"default": self.config.lr}

    def refresh_statistics(self, observations: nested.Nest) -> None:
        """Show a fragment's observations to layers such as BatchNorm in the user's model."""
        refresh_buffers(self.network, observations, self.device)

    def check_first_fragment(self, fragment: Fragment) -> None:
        """Look for mistakes that show only in real steps."""

    def recurrent_width(self) -> int:
        """For the memory check: the width of the default network's recurrent state."""
        return 0

    # The stages of an iteration.

    def start_sampler(
        self,
        size: Callable[[], BatchSize],
        lag: int | None,
        queued_batches: int = 1,
        aggregator: Aggregator | AggregatorPool | None = None,
    ) -> None:
        """In :meth:`started`: make ``self.sampler``, a :class:`~rlfleet.training.sampler.Sampler`.

        Args:
            size: Returns the size of the next batch, so that it can follow the live settings.
            lag: How many snapshots old each batch is. With ``None``, workers sample all the time.
            queued_batches: In that case, how many batches they may sample ahead.
            aggregator: What mixes replay into each batch, if anything does.
        """
        count = self.config.envs_per_worker
        arguments = size, self.workers, count, self.team, self.metrics, aggregator
        if lag is None:
            self.sampler = StreamingSampler(*arguments)
            self.stream = self.sampler.start(queued_batches)
        else:
            self.sampler = FixedLagSampler(*arguments)
            self.sampler.start(lag)

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        """Put this around a wait for workers, to time it as ``wait``."""
        return self.timers("wait")

    def record(self, fragments: Sequence[Fragment]) -> None:
        """Count fresh fragments and merge their statistics, just before learning from them."""
        if fragments and not (self.metrics.env_steps or self.team.rank):
            self.check_first_fragment(fragments[0])
        normalizer = self.network.observation_normalizer
        # New statistics change the policy as an update does, so they wait while updates are damped.
        is_adapting = normalizer and self.step_share >= 1
        for fragment in self.team.all_fragments(fragments):
            self.metrics.add_fragment(fragment, self.learner.version)
            self.return_moments += fragment.return_moments
            if is_adapting and fragment.obs_moments:
                normalizer = normalizer.merged(fragment.obs_moments)
        self.network.observation_normalizer = normalizer
        if self.model and fragments:
            self._unseen = fragments[-1]

    def to_device(self, batch: nested.Nest) -> nested.Nest:
        """Turn arrays into tensors on the learner's device. This is the only place that does."""
        return nested.to_device(batch, self.device)

    def variable(self, name: str) -> Tensor:
        """The number in the attribute ``name``, as a tensor on the learner's device.

        A loss must read a number that changes in this way, or a captured update would keep its
        old value. Settings need no such care.
        """
        return self.learner.variable(functools.partial(getattr, weakref.proxy(self), name))

    def update(self, losses: Mapping[str, Tensor], optimizer: str = "") -> None:
        """Take one gradient step on ``losses["total"]``. Every entry appears in the result.

        Args:
            losses: Scalar tensors by name, or ``Deferred(loss_function, batch)``, which can be
                captured. An entry named ``diagnostics/x`` appears as ``x`` among the diagnostics.
            optimizer: One of ``separate_optimizers``, to change only its parameters. Its entries
                appear in the result as ``"name/total"`` and so on. By default, the step changes
                all the other parameters.
        """
        stop_if_requested()  # if a signal has come, stop here, between two updates
        self.learner.update(losses, optimizer)
        if not self.iterating:  # no result is coming to read this one back
            self.metrics.losses += self.learner.read_reports()

    def snapshot(self) -> Snapshot:
        """All that workers, evaluation and checkpoints know of the policy."""
        settings = {}
        for name in self.config.live_names:
            value = getattr(self.config, name)
            if type(value) in nested.SCALARS:
                settings[name] = value
            elif nested.is_plain(value):
                settings[name] = copy.deepcopy(value)
        return Snapshot(
            self.learner.version,
            self.learner.weights(),
            self.network.observation_normalizer,
            self.metrics.env_steps,
            settings,
            self.metrics.era,
        )

    def broadcast(self) -> None:
        """Have every worker act with a new snapshot, from its next call on."""
        if self.device.type == "cuda":  # the updates have only been queued so far
            with self.timers("learn"):
                cuda.wait_for(self.device)
        with self.timers("broadcast"):
            if self._unseen and list(self.network.buffers()):
                self.refresh_statistics(join([self._unseen.steps]).obs)
            self._unseen = None
            self.published = self.snapshot()
            self.workers.broadcast("load", self.published)

    def result(self) -> Result:
        """End the iteration, and make its :doc:`result </reference/results>`."""
        self.metrics.losses += self.learner.read_reports()
        diagnostics = self.diagnostics()
        alive = min(len(self.workers.alive), self.config.workers)
        return self.metrics.end_iteration(self.team.end_iteration(self.metrics, alive), diagnostics)

    def seed_for(self, use: int) -> tuple[int, ...]:
        # The step count is part of the seed, so a restored run does not repeat its first episodes.
        return self.config.seed or 0, use, self.metrics.env_steps
