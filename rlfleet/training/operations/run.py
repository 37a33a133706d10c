"""A run: what happens before and after each iteration, and starting and stopping its workers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from rlfleet.errors import NotFinite
from rlfleet.models.custom import default_device
from rlfleet.randomness import PrivateRandomness
from rlfleet.training.core import AlgorithmCore
from rlfleet.training.metrics import Result
from rlfleet.training.operations import rollout_workers
from rlfleet.training.operations.edits import EditTracker
from rlfleet.training.operations.evaluating import Evaluations
from rlfleet.training.operations.learners.replicas import Replicas
from rlfleet.training.operations.processes import RunProcesses
from rlfleet.training.operations.run_state import RunState
from rlfleet.training.schedule import schedule_factor

A = TypeVar("A", bound=AlgorithmCore)


def iteration(method: Callable[[A], Result]) -> Callable[[A], Result]:
    """Marks a ``training_iteration``. It starts the clock, and applies what the user changed."""

    @functools.wraps(method)
    def wrapper(self: Any) -> Result:
        if self.iterating:  # a subclass's iteration has called its parent's
            return method(self)
        return self._run.iterate(functools.partial(method, self))

    return wrapper


class Run:
    """Operates one algorithm. ``building.py`` gives it its parts.

    Attributes:
        algorithm: A weak reference to the user's object, so that dropping that stops the workers.
        core: A weak proxy for the same object.
        replicas: The link to the other learners, if there are any.
    """

    algorithm: Callable[[], Any]
    core: AlgorithmCore
    processes: RunProcesses
    state: RunState
    edits: EditTracker
    evaluations: Evaluations
    replicas: Replicas | None = None
    randomness: PrivateRandomness
    threads: int
    policy_in_use = False  # whether the user holds algo.policy, which must then follow training
    _depth = 0

    def iterate(self, body: Callable[[], Result]) -> Result:
        """Run the body of a ``training_iteration``."""
        if self.processes.finished:
            raise RuntimeError("This run is closed. To train it further, save it and restore it.")
        core = self.core
        with self.running(), self.randomness:
            self._begin_iteration()
            core.iterating = True
            try:
                result = body()
            except BaseException:
                with contextlib.suppress(NotFinite, RuntimeError):  # report the first error
                    core.learner.read_reports()  # which takes skipped updates off the count
                raise
            finally:
                core.iterating = False
            if self.replicas:
                self.replicas.end_iteration()
            self.edits.end_iteration()
            if self.policy_in_use:
                core.initial_policy.load(core.snapshot())
            if core.config.eval_interval:
                self.evaluations.add_when_due(result, self.algorithm().evaluate)
            return result

    def start(self) -> None:
        """Start the workers, and any other learners."""
        core = self.core
        self.processes.open()
        core.workers = rollout_workers.start(core, self.processes, self.state.env_calls)
        self.evaluations.start()
        core.broadcast()
        core.started(self.processes)
        if self.replicas:
            self.replicas.start(self.threads)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Set torch's thread count, and leave no worker running after an error or a Ctrl-C.

        Only the outermost of these blocks stops the workers, so a run is saved before a slow close.
        """
        threads_before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        self._depth += 1
        try:
            if torch.get_default_device().type == "cpu":
                yield
            else:
                with default_device(self.core.device):
                    yield
        except BaseException:
            self.processes.are_running = False
            raise
        finally:
            self._depth -= 1
            torch.set_num_threads(threads_before)
            if not (self.processes.are_running or self._depth):
                self.processes.close()

    def _begin_iteration(self) -> None:
        """Apply whatever the user has changed since the last iteration."""
        core = self.core
        core.metrics.begin_iteration()
        if not self.processes.are_running:  # after an error or a Ctrl-C
            self.start()
        workers_are_behind = self.edits.begin_iteration()
        horizon = self.state.schedule_horizon
        core.schedule_factor = schedule_factor(core.config, core.metrics.env_steps, horizon)
        core.learner.lr_factor = core.schedule_factor * core.step_share
        if self.replicas:
            self.replicas.begin_iteration()
        if workers_are_behind:
            core.broadcast()
