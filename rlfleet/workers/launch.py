"""Run one function in several new processes that are ready for ``torch.distributed``."""

import contextlib
import faulthandler
import inspect
import linecache
import numbers
import os
import pickle
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

from rlfleet.errors import BadInput, WorkerError
from rlfleet.workers import torch_rpc
from rlfleet.workers.backends.process import ProcessConnection
from rlfleet.workers.backends.variables import interface_of
from rlfleet.workers.sending import NAMES, adopt_names, dumps

T = TypeVar("T")

STREAMS = "stdout", "stderr"
_warned = threading.Event()  # Set once a launch has shown that RPC is deprecated.


def launch(fn: Callable[[int, int], T], world_size: int) -> list[T]:
    """Call ``fn(rank, world_size)`` in ``world_size`` processes, and return the results by rank.

    In ``fn``, ``rpc.init_rpc(name, rank=rank, world_size=world_size)`` needs no address or port.
    The ranks meet through a temporary file and listen on loopback only. Each gets a copy of the
    functions, classes and variables that ``fn`` uses, so these may come from a notebook cell, and
    a script needs no ``__main__`` guard. Bind further arguments with ``functools.partial``.

    What a rank prints appears here, line by line. If a rank raises or dies, the others are stopped
    and a ``WorkerError`` gives its traceback. However the call ends, no rank is left running.
    A rank ends as soon as ``fn`` returns, so close any file that ``fn`` writes.
    """
    if isinstance(world_size, bool) or not isinstance(world_size, numbers.Integral):
        raise BadInput(f"world_size is {world_size!r}, but must be a whole number of processes.")
    if world_size < 1:
        raise BadInput(f"world_size is {world_size}, but must be at least 1.")
    job = _pickle_job(fn)

    def run(rank: int, connection: ProcessConnection) -> T:
        try:
            quiet = rank > 0 or _warned.is_set()
            result = connection.run(_run_rank, job, rank, world_size, folder, quiet)
        except ConnectionError as error:
            crash = Path(folder, f"{rank}.crash")
            details = crash.read_text(errors="replace") if crash.exists() else ""
            raise ConnectionError(
                f"Rank {rank} died before it returned a result ({error}).\n\n{details}"
            ) from None
        # A rank that raised stays alive until the end, so that the others do not fail as well.
        if isinstance(result, str):
            raise WorkerError(f"Rank {rank} failed:\n\n{result}")
        connection.close()
        return pickle.loads(result)

    def relay_output() -> None:
        # This runs on the caller's thread, so that a notebook shows the output in the right cell.
        for name, file in outputs.items():
            if text := file.read():
                print(text, end="", file=getattr(sys, name), flush=True)
                if torch_rpc.DEPRECATION in text:
                    _warned.set()

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rlfleet-"))
        outputs = {
            name: stack.enter_context(
                Path(folder, name).open("w+", encoding="utf-8", errors="replace", newline="")
            )
            for name in STREAMS
        }
        stack.callback(relay_output)
        threads = stack.enter_context(ThreadPoolExecutor(world_size))
        futures = []
        for rank in range(world_size):
            connection = ProcessConnection()
            stack.callback(connection.close)
            futures.append(threads.submit(run, rank, connection))
        while True:
            done, running = wait(futures, 0.05, FIRST_EXCEPTION)
            relay_output()
            if any(future.exception() for future in done):
                # A death makes the other ranks raise, but is noticed later. Report the cause.
                errors = [e for future in wait(futures, 0.5).done if (e := future.exception())]
                raise WorkerError(str(max(errors, key=lambda e: isinstance(e, ConnectionError))))
            if not running:
                return [future.result() for future in futures]


def _pickle_job(fn: Callable[[int, int], Any]) -> bytes:
    try:
        with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(fn, follow_wrapped=False).bind(0, 1)
    except TypeError as error:
        raise BadInput(f"launch calls fn(rank, world_size), but fn is {fn!r}: {error}.") from None
    # A notebook's cells are not in any file. Without their text, a traceback would show no code.
    cells = {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
    try:
        return dumps((fn, NAMES, cells))
    except Exception as error:
        raise BadInput(
            f"{fn!r} uses something that cannot be sent to another process ({error}). "
            "Create that inside the function."
        ) from error


def _run_rank(job: bytes, rank: int, world_size: int, folder: str, quiet: bool) -> bytes | str:
    """Run the job in this process, and return its pickled result or the text of its traceback."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(dict.fromkeys(torch_rpc.INTERFACE_VARIABLES, interface_of("127.0.0.1")))
    # All ranks append whole lines to the same two files, which keeps the lines in order.
    streams = [getattr(sys, name) for name in STREAMS]
    for name, stream in zip(STREAMS, streams, strict=True):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(
            encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False
        )
    faulthandler.enable(Path(folder, f"{rank}.crash").open("w"))  # noqa: SIM115
    try:
        from torch import distributed

        from rlfleet._torch_private import in_rpc_group

        if distributed.is_available():
            torch_rpc.use_file_rendezvous(folder, "env", "tcp")
        torch_rpc.filter_warnings(deprecation=quiet)
        fn, names, cells = pickle.loads(job)
        adopt_names(names)
        linecache.cache.update(cells)
        result = fn(rank, world_size)
        if in_rpc_group():
            distributed.rpc.shutdown()  # Otherwise the ranks that did call it would wait forever.
        # Prefer names, because a class that returns by value overwrites the caller's methods.
        with contextlib.suppress(Exception):
            return pickle.dumps(result)
        return dumps(result)
    except BaseException:
        return traceback.format_exc()
    finally:
        for stream in streams:
            stream.flush()
