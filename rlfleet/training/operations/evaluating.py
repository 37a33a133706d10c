"""A run's evaluations: those that the user asks for, and those at each ``eval_interval``."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from rlfleet.errors import WorkerError
from rlfleet.experience import evaluation
from rlfleet.training.config import EvaluationOptions
from rlfleet.training.core import EVALUATION, AlgorithmCore
from rlfleet.training.metrics import Result
from rlfleet.training.operations.processes import Factory, RunProcesses
from rlfleet.workers.waiting import Stop, log

Evaluate = Callable[..., dict[str, Any]]  # the algorithm's method, which a subclass may extend


class Evaluations:
    def __init__(self, core: AlgorithmCore, processes: RunProcesses) -> None:
        self.core = core
        self.processes = processes
        self.seeds = np.random.default_rng(core.seed_for(EVALUATION))
        self.failures = 0  # in a row

    def start(self) -> None:
        count = self.core.config.eval_workers
        if count and not self.core.team.rank:
            self.processes.add("evaluator", self._factory(), count)

    def play(self, episodes: int, explore: bool | None, seed: int | None) -> dict[str, Any]:
        config = self.core.config
        if seed is None:
            seed = self.seeds.integers(2**31).item()
        options = EvaluationOptions(episodes, explore, seed)
        pool = self.processes.evaluators(self._factory())
        pool.broadcast("load", self.core.snapshot())
        slice_s = min(1.0, config.worker_timeout / 4)
        return evaluation.evaluate(
            pool, self.core.source, config.envs_per_worker, slice_s, **options.values()
        )

    def add_when_due(self, result: Result, evaluate: Evaluate) -> None:
        """Fill in ``result["evaluation"]``, if the run has an ``eval_interval``."""
        metrics = self.core.metrics
        interval = self.core.config.eval_interval
        if interval is None or "evaluation" in result or self.core.team.rank:
            return
        result["evaluation"] = None
        if metrics.env_steps // interval == metrics.steps_before // interval:
            return
        start = time.perf_counter()
        with contextlib.suppress(Stop):  # the iteration itself is complete, and is still reported
            result["evaluation"] = self._evaluate_or_note_fault(evaluate)
        end = time.perf_counter()
        result["timers"]["evaluate"] += end - start
        result["wall_s"] = metrics.wall_s = metrics.wall_s + end - start
        result["steps_per_s"] = (metrics.env_steps - metrics.steps_before) / (end - metrics.began)

    def _evaluate_or_note_fault(self, evaluate: Evaluate) -> dict[str, Any] | None:
        """A simulator that fails on this policy's episodes costs one evaluation, not the run."""
        config = self.core.config
        try:
            # Always the same episodes, so that two scores differ only because the policy does.
            scores = evaluate(config.eval_episodes, seed=config.seed)
        except WorkerError as error:
            self.failures += 1
            if self.failures > config.max_restarts:
                raise
            log.warning("An evaluation was left out: %s", error)
            return None
        self.failures = 0
        return scores

    def _factory(self) -> Factory:
        arguments = self.core.source, self.core.initial_policy, self.core.config.eval_max_length
        return lambda index, generation: evaluation.Evaluator(*arguments)
