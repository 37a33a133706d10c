"""Run one command, and watch it from outside: its clock, its progress and its memory."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from benchmarks.contenders.tally import reaches

ROOT = Path(__file__).resolve().parent.parent
# These would give one library another's thread count, or have it compile its source at each start.
UNSET = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHONDONTWRITEBYTECODE")


class Failed(Exception):
    """A benchmark could not be set up or run. The message says why."""


class TimedOut(Failed):
    """A command was stopped at its time limit."""


@contextlib.contextmanager
def plain_exits(interrupted: str | None = None) -> Iterator[None]:
    """End a command with a message, and no traceback, if it fails or if Ctrl-C has a message."""
    try:
        yield
    except Failed as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        if interrupted is None:
            raise
        sys.exit(interrupted)


@dataclass
class Trace:
    """What one command did. Each report has ``at``, the seconds since the command began."""

    reports: list[dict[str, Any]] = field(default_factory=list)
    memory: list[tuple[int, float]] = field(default_factory=list)  # (steps so far, MiB)
    about: dict[str, Any] = field(default_factory=dict)
    wall_s: float = 0.0
    status: int = 0
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=25))

    def read(self, lines: Iterable[str], began: float) -> None:
        for line in lines:
            try:
                message = json.loads(line)
            except ValueError:
                message = None
            if not isinstance(message, dict):
                self.tail.extend(line.rstrip().splitlines())
            elif "env_steps" not in message:
                self.about.update(message)
            elif message["env_steps"]:
                self.reports.append({**message, "at": time.perf_counter() - began})

    def peak_mib(self, until_steps: float = float("inf")) -> float:
        return round(max((mib for steps, mib in self.memory if steps <= until_steps), default=0), 1)

    def to_goal(self, goal: float) -> dict[str, Any]:
        """The figures of a run to a mean return. One that missed has only lower bounds on times."""
        hit = next((report for report in self.reports if reaches(report, goal)), None)
        last = hit or self.reports[-1]
        times = {
            "whole_s": round(self.wall_s, 3),
            "training_s": round(last["at"] - self.reports[0]["at"], 3),
        }
        return {
            **(times if hit else {**dict.fromkeys(times), "more_than": times}),
            "env_steps": last["env_steps"],
            "return_mean": last["return_mean"],
            "peak_mib": self.peak_mib(),
        }

    def steps_per_s(self, until_steps: float = float("inf")) -> float:
        """The lower of the speeds of sampling and of training: a dropped step does not count."""
        reports = [report for report in self.reports if report["env_steps"] <= until_steps]
        return round(min(rate(reports, "env_steps"), rate(reports, "trained_steps")), 1)


def rate(reports: Sequence[dict[str, Any]], key: str) -> float:
    """The speed of a count, from its first change to its last, since counts move in jumps.

    The first report is not a change, which leaves out each library's first iteration.
    """
    changes = [new for old, new in zip(reports, reports[1:], strict=False) if new[key] != old[key]]
    if len(changes) < 2:
        raise Failed(f"{key} changed {len(changes)} times in the run: too few to give a speed.")
    return (changes[-1][key] - changes[0][key]) / (changes[-1]["at"] - changes[0]["at"])


def tree_mib(processes: Iterable[psutil.Process]) -> float:
    """Memory of all the processes. On Linux (PSS), a page that they share is counted once."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
    return total / 2**20


def environment(tree: Path = ROOT, gpu: bool = False) -> dict[str, str]:
    """The variables for a command that imports ``rlfleet`` from ``tree``."""
    path = os.pathsep.join(filter(None, [str(tree), str(ROOT), os.environ.get("PYTHONPATH")]))
    kept = {name: value for name, value in os.environ.items() if name not in UNSET}
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "0") if gpu else ""
    return {**kept, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": devices}


def measure(
    command: Sequence[str],
    timeout_s: float,
    statuses: Sequence[int] = (0,),
    tree: Path = ROOT,
    gpu: bool = False,
) -> Trace:
    """Run ``command`` in an empty folder, and leave none of its processes behind."""
    trace, over = Trace(), threading.Event()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        began = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment(tree, gpu),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        root = psutil.Process(process.pid)
        seen = {root}

        def family() -> list[psutil.Process]:
            with contextlib.suppress(psutil.Error):
                seen.update(root.children(recursive=True))
            return [member for member in list(seen) if member.is_running()]

        def watch() -> None:
            pause = 0.1
            while not over.wait(pause):
                start = time.thread_time()
                mib = tree_mib(family())
                trace.memory.append((trace.reports[-1]["env_steps"] if trace.reports else 0, mib))
                # Reading page tables is work. Take at most 3% of a core from any library.
                pause = max(0.1, 33 * (time.thread_time() - start))

        def end() -> None:
            for member in family():
                with contextlib.suppress(psutil.Error):
                    member.kill()  # psutil checks that the id is still this process's

        threads = [
            threading.Thread(target=watch, daemon=True),
            threading.Thread(target=trace.read, args=(process.stdout, began), daemon=True),
        ]
        deadline = threading.Timer(timeout_s, end)  # wait(timeout) would poll, and blur the clock
        try:
            for thread in (*threads, deadline):
                thread.start()
            trace.status = process.wait()
            trace.wall_s = time.perf_counter() - began
        finally:
            deadline.cancel()
            over.set()
            end()
            process.wait()
            psutil.wait_procs(family(), 5)  # or they would still be dying in the next run
            for thread in threads:
                thread.join(10)
    name = " ".join(command[1:3])
    if trace.wall_s >= timeout_s:
        why = f"{name} was stopped after {timeout_s:.1f} s and {len(trace.reports)} reports."
        raise TimedOut("\n".join([f"{why} Its last output:", *trace.tail]))
    if trace.status not in statuses or not (trace.reports or trace.about):
        why = f"{name} ended with status {trace.status} after {len(trace.reports)} reports."
        raise Failed("\n".join([f"{why} Its last output:", *trace.tail]))
    return trace
