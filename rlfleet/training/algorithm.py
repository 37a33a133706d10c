"""The base class of every algorithm: its core, and the methods that a user calls."""

import contextlib
import os
import signal
from collections.abc import Iterable
from typing import Any, Self

from rlfleet import nested
from rlfleet.envs.source import EnvLike
from rlfleet.models.acting import Policy
from rlfleet.models.custom import ModelFactory
from rlfleet.models.normalizer import Normalizer
from rlfleet.training.config import Goal
from rlfleet.training.core import AlgorithmCore
from rlfleet.training.metrics import Result
from rlfleet.training.operations import building, checkpoint_file, loop
from rlfleet.training.operations.checkpoint_file import State
from rlfleet.training.operations.progress import Progress
from rlfleet.training.operations.run import Run, iteration
from rlfleet.training.operations.run_folder import RunFolder
from rlfleet.training.operations.run_state import Restored
from rlfleet.training.optimizer_set import OptimizerFactory
from rlfleet.workers.backends import WorkerLost

__all__ = ["Algorithm", "iteration"]


class Algorithm(AlgorithmCore):
    """A subclass provides a config class, a network, an actor and ``training_iteration``.

    Attributes:
        config_class: Its :class:`~rlfleet.training.config.Config`.
        saved: The names of further attributes that a checkpoint must hold. Each may be anything
            with a ``state_dict``, a tensor, an array or plain data.
        separate_optimizers: The names of the network's submodules or parameters that each have an
            optimiser of their own. See :meth:`update`.
        replay: A replay buffer, or ``None``. If it has a ``state_dict``, checkpoints hold it.
        network: What ``build_network`` made, on the learner's device. It takes normalised
            observations. Changes to its weights, and to which of them are trainable, take effect
            at the next iteration.
        learner: The :class:`~rlfleet.training.learner.Learner`.
        workers: The :class:`~rlfleet.workers.pool.Pool` of rollout workers.
        source: The :class:`~rlfleet.envs.source.EnvSource`.
        metrics: The :class:`~rlfleet.training.metrics.Metrics`.
        timers: ``with self.timers("any name"):`` adds to that entry of ``result["timers"]``.
        rng: A NumPy generator for the learner, seeded from the run's seed.
        team: The :class:`~rlfleet.training.team.Team` of learners.
    """

    def __init__(
        self,
        env: EnvLike,
        *,
        model: ModelFactory | None = None,
        optimizer: OptimizerFactory | None = None,
        restored: Restored | None = None,
        **settings: Any,
    ) -> None:
        self.env = env
        self.model = model
        self._run = Run()
        building.build(self._run, self, env, optimizer, restored, settings)

    def train(
        self,
        stop_return: float | None = None,
        max_steps: int | None = None,
        *,
        progress: bool = True,
        callbacks: Iterable[loop.Callback] = (),
        out: str | os.PathLike[str] | None = None,
    ) -> list[Result]:
        """Run iterations until a limit is met or a callback says so, and return their results.

        Args:
            stop_return: Stop when the mean return of the last 100 episodes reaches this. All 100
                must come after the last restore, the last change by ``call_envs``, and the last
                ``load_state_dict``.
            max_steps: Stop after the iteration that takes ``env_steps`` to this number. It counts
                from the start of the run, across calls and restores.
            progress: Show a progress bar in a terminal or notebook, or occasional lines in a log.
            callbacks: Each is called as ``f(algo, result)`` after each iteration. It may add
                entries to the result, and it stops the run by returning ``True``.
            out: A :ref:`run folder <run-folder>` to write: a new one, or this run's own. It is
                saved however training ends, and a signal takes effect after that.
        """
        goal = Goal(stop_return, max_steps)
        callbacks = loop.checked(callbacks)
        if not callbacks:
            goal.require_an_end()
        history: list[Result] = []
        callbacks.insert(0, lambda _, result: history.append(result))
        if progress:
            callbacks.append(Progress(self.metrics.env_steps, goal.max_steps))
        folder = None if out is None else RunFolder(out, self._run, goal)
        signals = loop.train(self._run, goal, callbacks, folder, catch_signals=out is not None)
        if signals:
            self._run.processes.close()
            signal.raise_signal(signals[0])
        return history

    def evaluate(
        self, episodes: int = 10, explore: bool | None = None, *, seed: int | None = None
    ) -> dict[str, Any]:
        """Play exactly ``episodes`` episodes with the current policy. Training is not affected.

        Args:
            episodes: How many to play.
            explore: Sample actions as training does. By default they are greedy, except in Atari
                games, where a greedy policy can wait for ever for the game to start.
            seed: The same seed gives the same episodes, with any number of evaluation workers.
                By default, each call plays new ones.

        Returns:
            A dict of ``return_mean``; its standard error ``return_stderr``, which is ``None`` for
            one episode; the list ``returns``; ``episodes``; ``cut_episodes``, the number that
            were cut at ``eval_max_length``; ``length_mean``; and ``info``.
        """
        self._reconcile_edits()
        with self._run.running():
            return self._run.evaluations.play(episodes, explore, seed)

    def call_envs(self, name: str, *args: Any) -> list[Any]:
        """Call a method of every training environment, through its wrappers, and list the results.

        Its effect lasts: a worker that replaces a lost one, and the workers of a restored run,
        catch up with it before they sample. A call that only reads is not a change. Evaluation
        environments are not called.
        """
        run = self._run
        if run.processes.finished:
            raise RuntimeError("This run is closed, so it has no environments to call.")
        if not run.processes.are_running:
            with run.running():
                run.start()
        replies = []
        for future in [worker.submit("call_envs", name, args) for worker in self.workers.alive]:
            with contextlib.suppress(WorkerLost):
                replies.append(future.result())
        if run.state.env_calls.note(name, args, replies):
            self.metrics.note_new_environments()
        results = [result for reply in replies for result in reply.results]
        others = run.replicas.ask_others("call_envs", name, *args) if run.replicas else []
        return sum(others, results)

    def network_inputs(self, observations: Any, *, fit_normalizer: bool = False) -> nested.Nest:
        """Turn raw observations into the tensors that ``network`` takes, on the learner's device.

        Args:
            observations: A list of observations, or arrays ``[N, ...]`` at each leaf.
            fit_normalizer: First add them to the normaliser's statistics. Do this once before you
                train the network yourself, as in behaviour cloning.
        """
        raw = self.initial_policy.read.many(observations)
        if self.normalizer and fit_normalizer:
            self.normalizer = self.normalizer.updated(raw)
        return self.to_device(self.normalizer(raw) if self.normalizer else raw)

    @property
    def policy(self) -> Policy:
        """The :class:`~rlfleet.models.acting.Policy`, with the current weights and normaliser."""
        self._run.policy_in_use = True
        self._reconcile_edits()
        self.initial_policy.load(self.snapshot())
        return self.initial_policy

    @property
    def normalizer(self) -> Normalizer | None:
        """The :class:`~rlfleet.models.normalizer.Normalizer`, or ``None``. You may replace it."""
        return self.network.observation_normalizer

    @normalizer.setter
    def normalizer(self, normalizer: Normalizer | None) -> None:
        self.network.observation_normalizer = normalizer

    @property
    def worker_pids(self) -> list[int]:
        """The ids of this machine's worker processes, with the rollout workers first.

        They are those that ``workers``, ``eval_workers``, ``aggregators`` and ``learners`` ask for.
        """
        others = self._run.replicas.pids if self._run.replicas else {}
        pools = self._run.processes.pools.items()
        workers = [pid for role, pool in pools for pid in pool.pids + others.get(role, [])]
        return workers + others.get("learner", [])

    @property
    def faults(self) -> list[dict[str, Any]]:
        return self._run.processes.faults

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a :doc:`checkpoint </reference/checkpoints>`, completely or not at all."""
        checkpoint_file.write(path, self._run.state.collect_replay() | self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """All that a checkpoint holds, except ``replay``. Extend it if ``saved`` is not enough."""
        self._reconcile_edits()
        return self._run.state.collect()

    def load_state_dict(self, state: State) -> None:
        """Take what ``state_dict`` returned, or a whole checkpoint. This runs after ``setup``."""
        self._run.state.load(state)

    def close(self) -> None:
        """Stop the workers, as leaving a ``with`` block does. You can still evaluate and save."""
        self._run.processes.finished = True
        self._run.processes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _reconcile_edits(self) -> None:
        if not self.iterating:
            self._run.edits.reconcile()
