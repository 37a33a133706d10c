"""The training loop, which ``train`` and the command line both use."""

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rlfleet.errors import BadInput
from rlfleet.training.config import Goal
from rlfleet.training.metrics import Result
from rlfleet.training.operations.run import Run
from rlfleet.training.operations.run_folder import RunFolder
from rlfleet.training.schedule import schedule_factor
from rlfleet.workers.waiting import Stop, cancel_stop, request_stop

Callback = Callable[[Any, Result], Any]  # takes the algorithm and a result

# Ctrl-C, kill, a closed terminal, Ctrl-\, and what job schedulers send before a time limit.
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")
FORCING_SIGNALS = 3  # this many end the run at once


def train(
    run: Run, goal: Goal, callbacks: list[Callback], folder: RunFolder | None, catch_signals: bool
) -> list[signal.Signals]:
    """Iterate until the goal is met, a callback returns True or a signal comes.

    A callback that is a context manager is entered before the first iteration, and is left
    however the loop ends.

    Returns:
        The signals that came.
    """
    algo = run.algorithm()
    metrics = run.core.metrics
    step_limit = math.inf if goal.max_steps is None else goal.max_steps
    signals: list[signal.Signals] = []

    def finished() -> bool:
        if metrics.reached(goal.stop_return):
            run.edits.reconcile()  # those returns may be of weights that have just been replaced
        return metrics.env_steps >= step_limit or metrics.reached(goal.stop_return)

    if not finished():  # refuse a schedule that cannot work now, and not hours later
        horizon = run.state.schedule_horizon = max(run.state.schedule_horizon, goal.max_steps or 0)
        schedule_factor(run.core.config, metrics.env_steps, horizon, until=goal.max_steps)
    with run.running(), contextlib.ExitStack() as stack:
        if catch_signals:
            stack.enter_context(_stopping_on_signals(signals))
        if folder:
            stack.enter_context(folder.writing(lambda: len(signals) >= FORCING_SIGNALS))
        for callback in callbacks:
            if isinstance(callback, contextlib.AbstractContextManager):
                stack.enter_context(callback)
        stack.callback(cancel_stop)
        stack.callback(setattr, metrics, "step_limit", math.inf)
        metrics.step_limit = step_limit
        with contextlib.suppress(Stop):
            while not (finished() or signals):
                result = run.core.training_iteration()
                run.evaluations.add_when_due(result, algo.evaluate)
                if folder:  # before a callback can change the weights
                    folder.keep_if_best(result)
                answers = [callback(algo, result) for callback in callbacks]
                if folder:  # after the callbacks, which may add to the result
                    folder.record(result)
                if any(answer is True or answer is np.True_ for answer in answers):
                    break
    return signals


def checked(callbacks: Any) -> list[Callback]:
    found: list[Any] = list(callbacks) if isinstance(callbacks, Iterable) else [None]
    if not all(map(callable, found)):
        raise BadInput("callbacks must be a list of functions, each of the form f(algo, result).")
    return found


@contextlib.contextmanager
def _stopping_on_signals(received: list[signal.Signals]) -> Iterator[None]:
    """Turn each signal that would end the process into a stop at the next wait or update."""

    def handle(number: int, frame: object) -> None:
        received.append(signal.Signals(number))
        if len(received) >= FORCING_SIGNALS:
            raise KeyboardInterrupt  # stop at once, without saving
        request_stop()

    with contextlib.ExitStack() as stack:
        stack.callback(cancel_stop)
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in SIGNALS if hasattr(signal, name)):
                # A program's own handler stays, and so does the SIGHUP that nohup ignores.
                handler = signal.getsignal(number)
                usual = handler in (signal.SIG_DFL, signal.default_int_handler)
                if usual or handler is signal.SIG_IGN and number == signal.SIGINT:
                    stack.callback(signal.signal, number, signal.signal(number, handle))
        yield
