"""Workers as local processes. They communicate through pipes, so nothing listens on a port.

This is the only place where the package starts a worker's process. ``launch``, the ranks of a
local RPC group and a local Ray all run in a :class:`ProcessConnection`.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import IO, Any, cast

import psutil

from rlfleet.workers import process_tree
from rlfleet.workers.backends import shared_memory
from rlfleet.workers.backends.shared_memory import Layout, MemoryFile, SharedPayload
from rlfleet.workers.host import Host, Message, decode, encode

# Many workers share a few cores, so thread pools in each would only compete for them.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class ProcessConnection:
    """A host in a new interpreter, which does not import the caller's script.

    Args:
        env: Environment variables to set in the new process.
    """

    def __init__(self, **env: str) -> None:
        code = f"print(os.getpid()); from {__name__} import serve; serve()"
        # In a session of its own, it does not receive the terminal's Ctrl-C. The caller decides.
        self.supervisor = subprocess.Popen(
            process_tree.script_command(*process_tree.python_command(code)),
            env=os.environ | ONE_THREAD | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.requests = cast(IO[bytes], self.supervisor.stdin)
        self.replies = cast(IO[bytes], self.supervisor.stdout)
        self.spare_files: deque[MemoryFile] = deque(maxlen=4)
        self.process: psutil.Process | None = None
        self.started = False
        self.lock = threading.RLock()
        if sys.platform == "linux":
            import fcntl

            # With the default of 64 kB, a large message needs many switches between the processes.
            for pipe in (self.requests, self.replies):
                with contextlib.suppress(OSError):
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 2**20)

    @property
    def pid(self) -> int | None:
        process = self._wait_for_start()
        return process.pid if process else None

    def request(self, calls: list[Message]) -> Message:
        self._wait_for_start()
        file = None
        with contextlib.suppress(OSError, AttributeError):  # Only Linux has these files.
            file = self.spare_files.pop() if self.spare_files else MemoryFile()
        try:
            self.send(calls, file)
            reply = pickle.load(self.replies)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.close()
            status = self.supervisor.returncode
            raise ConnectionError(
                f"signal {status - 128}" if 128 < status < 192 else f"exit status {status}"
            ) from None
        if file and reply.payloads and isinstance(reply.payloads[0], Layout):
            reply.payloads[0] = payload = SharedPayload(file, reply.payloads[0])
            weakref.finalize(payload, self._reuse, file)
        elif file:
            self._reuse(file)
        return reply

    def send(self, calls: list[Message], file: MemoryFile | None = None) -> None:
        """Send calls without waiting for the reply. The worker may put its payload in ``file``."""
        _send(self.requests, (calls, file and file.address))

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function in the process, and wait for its result."""
        return decode(self.request([encode(Host.run, function, *args)]))

    def close(self) -> None:
        if process := self._wait_for_start():
            process_tree.kill_trees(process)
        self.supervisor.wait()
        self.spare_files = deque(maxlen=0)  # From now on, a file is freed and not reused.
        for pipe in (self.requests, self.replies):
            with contextlib.suppress(OSError):
                pipe.close()

    def _wait_for_start(self) -> psutil.Process | None:
        """Return the worker's process, which prints its id first, or None if it died at once."""
        with self.lock, contextlib.suppress(ValueError, psutil.Error):
            if not self.started:
                line = self.replies.readline()
                self.started = True
                self.process = psutil.Process(int(line))
        return self.process

    def _reuse(self, file: MemoryFile) -> None:
        self.spare_files.append(file)


class ProcessBackend:
    connect = ProcessConnection

    def close(self) -> None:
        pass


def start(count: int, address: str | None) -> ProcessBackend:
    return ProcessBackend()


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


def serve() -> None:
    """The worker's side: answer requests until the caller goes away."""
    # Move the pipes away from standard input and output, so that printing cannot corrupt them.
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb") as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        host = Host()
        with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
            while True:
                calls, address = pickle.load(requests)
                reply = host.handle(calls)
                if address and reply.payloads:
                    reply.payloads[0] = shared_memory.write(reply.payloads[0], *address)
                _send(replies, reply)
        os._exit(1)
