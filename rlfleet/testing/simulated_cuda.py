"""What ``torch.cuda``'s streams, events and graphs mean for the simulated device.

Each operation runs at once, so a stream is only a label, and nothing can be out of order.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rlfleet._torch_private import optimisers_accepting, replaced
from rlfleet.testing.recording import Recording
from rlfleet.testing.stand_in import STAND_IN

_pools = itertools.count(1)


def _check_device(device: Any) -> None:
    if isinstance(device, str | torch.device) and torch.device(device).type == "cpu":
        raise ValueError(f"Expected a cuda device, but got: {device}")


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        _check_device(device)
        self.device = STAND_IN

    def wait_stream(self, stream: "Stream") -> None:
        """One stream waits for another on the device, so the host does not wait."""

    def wait_event(self, event: "Event") -> None:
        pass

    def synchronize(self) -> None:
        state().wait("Stream.synchronize")


class Event:
    def __init__(self, blocking: bool = False) -> None:
        pass

    def record(self, stream: Stream | None = None) -> None:
        pass

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        state().wait("Event.synchronize")


@dataclasses.dataclass
class DeviceState:
    """The state of the simulated device, for one ``device_guard`` block."""

    default_stream: Stream
    stream: Stream
    recording: Recording | None = None  # It is set during a capture.
    capture_is_invalid: bool = False
    generator_is_broken: bool = False
    counters: dict[object, list[str]] = dataclasses.field(default_factory=dict)

    def wait(self, cause: str) -> None:
        """Count a wait for the device. During a capture, it is an error."""
        if self.recording:
            self.invalidate_capture(f"{cause} waits for the device.")
        for causes in self.counters.values():
            causes.append(cause)

    def invalidate_capture(self, reason: str) -> None:
        self.capture_is_invalid = True
        raise torch.AcceleratorError(
            f"CUDA error: operation not permitted when stream is capturing\n{reason}"
        )

    def draw(self) -> None:
        """Note that random numbers are about to be drawn."""
        if self.recording:
            self.recording.is_random = True
        elif self.generator_is_broken:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")

    def start_backward(self, outputs: list[torch.Tensor]) -> None:
        """Refuse to capture a backward pass that would need the default stream.

        The node that accumulates a parameter's gradient keeps its first stream for as long as any
        autograd graph holds it.
        """
        nodes: list[Any] = [output.grad_fn for output in outputs]
        seen = {None}
        while nodes:
            node = nodes.pop()
            if node in seen:
                continue
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            first_stream = node.metadata.setdefault("simulated stream", self.stream)
            if self.recording and first_stream is self.default_stream:
                self.invalidate_capture("An autograd graph from the default stream is still alive.")


_state: ContextVar[DeviceState | None] = ContextVar("simulated_device", default=None)


def state() -> DeviceState:
    found = _state.get()
    if found is None:
        raise RuntimeError("This needs the simulated device. Call it inside device_guard().")
    return found


@contextlib.contextmanager
def count_waits() -> Iterator[list[str]]:
    """List the calls in the block at which the host would wait for a CUDA device.

    Use it inside :func:`device_guard`. The list gets one operation's name for each wait::

        with device_guard() as device, count_waits() as waits:
            total = torch.ones(3, device=device).sum().item()
        assert len(waits) == 1

    Reading a value waits. So does an operation whose result's shape depends on values, such as
    indexing with a mask, and any copy to or from the CPU without ``non_blocking=True``.
    """
    counters = state().counters
    key = object()
    counters[key] = []
    try:
        yield counters[key]
    finally:
        del counters[key]


class CUDAGraph:
    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._pool: Any = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        device = state()
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode: {capture_error_mode}")
        if self._recording:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if device.stream is device.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool = pool or graph_pool_handle()
        device.recording = Recording()
        device.capture_is_invalid = False

    def capture_end(self) -> None:
        device = state()
        recording = device.recording
        if recording is None:
            raise RuntimeError("capture_end was called before capture_begin.")
        device.recording = None
        recording.undo()
        device.generator_is_broken = device.capture_is_invalid
        if device.capture_is_invalid:
            raise torch.AcceleratorError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        self._recording = recording

    def replay(self) -> None:
        if self._recording is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if state().recording:
            raise RuntimeError("A graph cannot be replayed during a capture.")
        if self._recording.is_random:
            state().draw()
        self._recording.replay()

    def pool(self) -> Any:
        return self._pool

    def reset(self) -> None:
        self._recording = None

    def __reduce__(self) -> Any:
        raise TypeError("cannot pickle 'CUDAGraph' object")


@contextlib.contextmanager
def graph(
    cuda_graph: CUDAGraph,
    pool: Any = None,
    stream: Stream | None = None,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    synchronize()
    before = current_stream()
    set_stream(stream or Stream())
    cuda_graph.capture_begin(pool, capture_error_mode)
    try:
        yield
    finally:
        cuda_graph.capture_end()  # If this raises, the stream stays set, as it does in torch.
        set_stream(before)


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pools)


def is_current_stream_capturing() -> bool:
    return state().recording is not None


def current_stream(device: Any = None) -> Stream:
    _check_device(device)
    return state().stream


def default_stream(device: Any = None) -> Stream:
    _check_device(device)
    return state().default_stream


def set_stream(stream: Stream) -> None:
    state().stream = stream


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    before = current_stream()
    set_stream(stream or before)
    try:
        yield
    finally:
        set_stream(before)


class device(contextlib.nullcontext[None]):
    def __init__(self, device: Any) -> None:
        _check_device(device)
        super().__init__()


def synchronize(device: Any = None) -> None:
    _check_device(device)
    state().wait("synchronize")


def get_rng_state(device: Any = "cuda") -> torch.Tensor:
    """The simulated device draws its random numbers from the CPU's generator."""
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Any = "cuda") -> None:
    torch.set_rng_state(new_state)


_REPLACEMENTS: tuple[Callable[..., Any], ...] = (
    CUDAGraph,
    Event,
    Stream,
    current_stream,
    default_stream,
    device,
    get_rng_state,
    graph,
    graph_pool_handle,
    is_current_stream_capturing,
    set_rng_state,
    set_stream,
    stream,
    synchronize,
)


@contextlib.contextmanager
def simulated_cuda() -> Iterator[None]:
    """Make ``torch.cuda``'s streams and graphs act on the simulated device, in this thread."""
    with contextlib.ExitStack() as stack:
        first = Stream()
        stack.callback(_state.reset, _state.set(DeviceState(default_stream=first, stream=first)))
        for ours in _REPLACEMENTS:
            real = getattr(torch.cuda, ours.__name__)
            stack.enter_context(replaced(torch.cuda, ours.__name__, _inside_guard(ours, real)))
        stack.enter_context(optimisers_accepting(STAND_IN.type))
        stack.enter_context(register_optimizer_step_pre_hook(_refuse_uncapturable))
        yield


def _inside_guard(ours: Any, real: Any) -> Any:
    """Return ``ours`` in a form that calls ``real`` outside the guard.

    Other threads see a replacement too, and a module that is imported in the block may keep it.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return (ours if _state.get() else real)(*args, **kwargs)

    if not isinstance(ours, type):
        return call

    class Either(type):  # A class must stay a class, for annotations and ``isinstance``.
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, (ours, real))

    return Either(ours.__name__, (), {})


def _refuse_uncapturable(optimiser: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Torch makes this check only where it finds a real GPU."""
    found = _state.get()
    is_capturable = all(group.get("capturable", True) for group in optimiser.param_groups)
    if found and found.recording and not is_capturable:
        raise RuntimeError(
            f"Attempting CUDA graph capture of step() for an instance of {type(optimiser).__name__}"
            " but param_groups' capturable is False."
        )
