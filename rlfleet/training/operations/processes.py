"""The processes of one run: a back end, and a pool of workers for each role."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rlfleet.envs.source import TrialHost
from rlfleet.training.config import Config
from rlfleet.training.team import Team
from rlfleet.workers.backends import Backend, Connection, open_backend
from rlfleet.workers.backends.process import ProcessBackend
from rlfleet.workers.pool import Pool
from rlfleet.workers.remote import RemoteWorker
from rlfleet.workers.waiting import ctrl_c_deferred

T = TypeVar("T")
Factory = Callable[[int, int], Any]


class RunProcesses:
    """Starts pools of workers, and stops them all together. They can then be started again.

    Attributes:
        are_running: Whether the rollout workers have been started, and nothing has failed since.
        finished: Whether the run is closed. After that, only an evaluation starts a worker.
    """

    def __init__(self, config: Config, team: Team) -> None:
        self.config = config
        self.team = team
        self.faults: list[dict[str, Any]] = []
        self.pools: dict[str, Pool] = {}
        self.local_evaluator: Pool | None = None
        self.cleanup = contextlib.ExitStack()
        self.trial: Pool | None = None  # while it holds a simulator for the first worker
        self.are_running = False
        self.finished = False

    def open(self) -> None:
        """Stop any processes that are left, and open the back end."""
        config = self.config
        if self.trial:
            with ctrl_c_deferred():
                connection = cast(RemoteWorker, self.trial.workers[0]).detach()
                self.close()
                self.cleanup.callback(connection.close)
            self.backend: Backend | None = _WithFirstConnection(ProcessBackend(), connection)
        else:
            self.close()
            self.backend = open_backend(config.backend, config.processes, config.address)
        if self.backend is not None:
            self.cleanup.callback(self.backend.close)
        self.are_running = True

    def add(self, role: str, factory: Factory, size: int, first: int = 0) -> Pool:
        """Start ``size`` workers on the back end. A size of 0 means one, in this process."""
        backend = self.backend if size else None
        self.pools[role] = self._start(backend, role, factory, max(size, 1), first)
        return self.pools[role]

    def share(self, role: str, factory: Factory, total: int) -> Pool:
        """Start this learner's share of ``total`` workers, which keep their overall numbers."""
        part = self.team.part(total)
        return self.add(role, factory, len(part) if total else 0, part.start)

    def before_closing(self, callback: Callable[[], Any]) -> None:
        self.cleanup.callback(callback)

    def evaluators(self, factory: Factory) -> Pool:
        """The ``eval_workers``, or else one worker on this machine, started on first use."""
        if "evaluator" not in self.pools and not self.local_evaluator:
            self.local_evaluator = self._start_local("evaluator", factory)
        return self.local_evaluator or self.pools["evaluator"]

    def run_trial(self, trial: Callable[[], T]) -> T:
        """Try the environment in a worker, so that whatever it starts ends with that worker.

        If the trial keeps a simulator, its process goes on to become the first rollout worker.
        """
        if self.config.in_one_process:
            return trial()
        pool = self._start_local("environment trial", lambda *_: TrialHost(trial))
        pool.max_restarts = 0
        findings, has_simulator = pool.map("report", [()])[0]
        if has_simulator and self.config.backend == "process":
            self.trial = pool
        else:
            self.close()
        return findings

    def close(self) -> None:
        self.pools = {}
        self.local_evaluator = self.trial = None
        self.are_running = False
        self.cleanup.close()

    def _start_local(self, role: str, factory: Factory) -> Pool:
        """Start one worker on this machine, whatever the back end."""
        backend = open_backend("inline" if self.config.in_one_process else "process", 1)
        return self._start(backend, role, factory, 1, 0)

    def _start(
        self, backend: Backend | None, role: str, factory: Factory, size: int, first: int
    ) -> Pool:
        config = self.config
        # Workers in this process are built in the constructor, which must stay interruptible.
        with ctrl_c_deferred() if backend else contextlib.nullcontext():
            pool = Pool(
                backend,
                factory,
                size,
                name=role,
                timeout=config.worker_timeout,
                max_restarts=config.max_restarts,
                faults=self.faults,
                start_timeout=config.start_timeout,
                close_timeout=config.close_timeout * config.envs_per_worker,
                first=first,
                shows_progress=lambda result: getattr(result, "episode_returns", None),
            )
            return self.cleanup.enter_context(pool)


class _WithFirstConnection:
    """A back end whose first process is already running."""

    def __init__(self, backend: Backend, first: Connection) -> None:
        self.backend = backend
        self.unused = [first]

    def connect(self) -> Connection:
        return self.unused.pop() if self.unused else self.backend.connect()

    def close(self) -> None:
        self.backend.close()
