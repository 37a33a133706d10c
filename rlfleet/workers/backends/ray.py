"""Workers as Ray actors: on the Ray that this process is in, on a cluster, or on a local Ray."""

import atexit
import contextlib
import os
import re
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import psutil

from rlfleet.errors import BadInput
from rlfleet.workers import process_tree
from rlfleet.workers.backends.process import ProcessConnection
from rlfleet.workers.backends.protocol import WorkerLost
from rlfleet.workers.backends.variables import restored_environment
from rlfleet.workers.host import Host, Message
from rlfleet.workers.parcels import ParcelLost, Payload
from rlfleet.workers.waiting import waiting_for

try:
    with restored_environment():  # Even the import sets a variable.
        import ray
except ImportError as error:
    raise BadInput(
        f"backend='ray' needs Ray ({error}). In your clone of rlfleet, run: pip install '.[ray]'"
    ) from None
else:
    from rlfleet.workers.backends import _ray_private


class RayPayload(NamedTuple):
    """A payload in the object store of the machine that made it. The learner owns the reference."""

    reference: Any

    def load(self) -> list[Any]:
        if not ray.is_initialized():  # Otherwise ray.get would start a new Ray.
            raise ParcelLost("Ray has been shut down.")
        try:
            return ray.get(self.reference)[0].load()
        except ray.exceptions.RayError as error:
            raise ParcelLost(f"Ray no longer has this value: {type(error).__name__}.") from None


class Actor:
    """A host in one of Ray's processes."""

    def __init__(self, path: list[str]) -> None:
        sys.path.extend(entry for entry in path if entry not in sys.path)
        process_tree.end_descendants_with_this_process()
        self.host = Host()
        # Ray would relay prints to the learner's standard output. They belong on standard error.
        self.output = tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace")  # noqa: SIM115
        sys.stdout = sys.stderr = self.output

    def identify(self) -> tuple[str, int, float]:
        return _identity(os.getpid())

    @ray.method(num_returns=2)
    def handle(self, calls: list[Message]) -> tuple[tuple[bytes, str], list[Payload]]:
        """The payloads are a second result, so that the learner does not have to fetch them."""
        data, payloads = self.host.handle(calls)
        self.output.seek(0)
        printed = self.output.read()
        self.output.truncate(0)
        return (data, printed), payloads


def _identity(pid: int) -> tuple[str, int, float]:
    """Tell a process from one with the same id on another machine or in another container."""
    return socket.gethostname(), pid, psutil.Process(pid).create_time()


class RayConnection:
    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.closed = False
        self.identity = actor.identify.remote()

    @property
    def pid(self) -> int | None:
        with contextlib.suppress(ConnectionError, psutil.Error):
            identity = self._get(self.identity, tries=300)
            if _identity(identity[1]) == identity:
                return identity[1]
        return None

    def request(self, calls: list[Message]) -> Message:
        if not self.open:
            raise ConnectionError("closed")
        # Ray copies an array once, into its object store, but it copies bytes several times.
        arrays = [call._replace(data=np.frombuffer(call.data, np.uint8)) for call in calls]  # type: ignore[arg-type]
        reply, payloads = self.actor.handle.remote(arrays)
        data, printed = self._get(reply)
        sys.stderr.write(printed)
        return Message(data, [RayPayload(payloads)])

    def close(self) -> None:
        was_open = self.open
        self.closed = True
        if was_open:
            ray.kill(self.actor)

    @property
    def open(self) -> bool:
        # After a ray.shutdown(), almost any call would start a new Ray with default settings.
        return not self.closed and ray.is_initialized()

    def _get(self, reference: Any, tries: int = sys.maxsize) -> Any:
        for _ in range(tries):
            if not self.open:
                break
            try:
                return ray.get(reference, timeout=0.2)
            except ray.exceptions.GetTimeoutError:
                continue
            except ray.exceptions.RayError as error:
                raise ConnectionError(type(error).__name__) from None
        raise ConnectionError("closed")


class RayBackend:
    """A process has one link to Ray, which runs share. If they made it, the last one ends it."""

    runs: set["RayBackend"] = set()
    link = contextlib.ExitStack()
    address: str | None = None
    lock = threading.RLock()

    def __init__(self, count: int, address: str | None) -> None:
        with self.lock:
            if not ray.is_initialized():
                self.link.close()
                self.link.enter_context(_linked(address or os.environ.get("RAY_ADDRESS"), count))
                RayBackend.address = address
            elif self.runs and address not in (None, self.address):
                raise BadInput(f"Another run is using another Ray. Close it to join {address}.")
            self.runs.add(self)
        atexit.register(self.close)  # This runs before Ray's own exit handler.
        # If each reserved a whole CPU, workers would wait forever on a full or shrunken cluster.
        # A small fraction still keeps them off the nodes that were started with --num-cpus=0.
        cpus = 0.01 if ray.available_resources().get("CPU", 0) >= 0.01 * count else 0
        self.actor_class = ray.remote(num_cpus=cpus, scheduling_strategy="SPREAD")(Actor)

    def connect(self) -> RayConnection:
        with self.lock:
            if self not in self.runs or not ray.is_initialized():
                raise WorkerLost("Ray has been shut down.")
            return RayConnection(self.actor_class.remote(list(map(os.path.abspath, sys.path))))

    def close(self) -> None:
        atexit.unregister(self.close)
        with self.lock:
            self.runs.discard(self)
            if not self.runs:
                self.link.close()


start = RayBackend


@contextlib.contextmanager
def _linked(address: str | None, count: int) -> Iterator[None]:
    """Connect this process to the Ray at ``address``, or to a new local one."""
    with contextlib.ExitStack() as stack:
        if local := address in (None, "local"):
            address = _start_local_ray(count, stack)
        elif address != "auto":
            _require_listener(str(address))
        stack.callback(_shut_down)
        with _undisturbed(), waiting_for(f"the Ray at {address} to let this process join"):
            try:
                _ray_private.join(address, local)
            except (ConnectionError, ValueError) as error:
                raise BadInput(f"Cannot join the Ray at {address}: {error}") from error
        yield


def _shut_down() -> None:
    with _undisturbed():
        ray.shutdown()


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Undo Ray's changes to the environment and to SIGTERM, which it also resets natively."""
    handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
    try:
        with restored_environment():
            yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _require_listener(address: str) -> None:
    """Refuse a wrong address at once. Ray itself would retry it for many minutes."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if not (url.hostname and url.port):
            raise ValueError("expected HOST:PORT or 'auto'")
        socket.create_connection((url.hostname, url.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise BadInput(
            f"No Ray answers at address {address!r} ({error}). "
            "Give the address that `ray start --head` printed."
        ) from None


def _start_local_ray(count: int, stack: contextlib.ExitStack) -> str:
    """Start Ray under a child, out of reach of this process's signals, and return its address."""
    # Ray's sockets go in this folder. Their paths must be short and safe on a command line.
    plain = re.fullmatch(r"[\w/.-]{1,20}", tempfile.gettempdir(), re.ASCII)
    parent = "/tmp" if os.name == "posix" and not plain else None
    folder = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True)
    )
    # The second variable keeps Ray on loopback.
    head = ProcessConnection(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    stack.callback(head.close)
    with waiting_for(f"a local Ray to start. Its logs are in {folder}"):
        return head.run(_ray_private.start_local, count, folder)
