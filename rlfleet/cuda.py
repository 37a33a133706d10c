"""The package's CUDA-specific calls, which are mostly those that make a CUDA graph.

A CUDA graph records the kernels that a function launches, and later replays them all with one
launch. A replay runs no Python: numbers keep the values that they had, and each kernel reads and
writes the addresses that it did. ``rlfleet.testing.device_guard`` simulates these calls.
"""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from rlfleet import nested
from rlfleet.nested import Nest

STAND_IN = torch.device("meta")  # plays the part of a GPU under rlfleet.testing.device_guard
guarded = ContextVar("guarded", default=False)


class CaptureFailed(RuntimeError):
    """A function cannot be replayed as a graph. Nothing was changed by the attempt."""


class Graph:
    """A captured call.

    Attributes:
        inputs: The tensors that the graph reads its arguments from.
        outputs: What the function returned. Any replay of the same recorder may overwrite them.
    """

    def __init__(self, graph: Any, inputs: Nest, outputs: Nest) -> None:
        self.graph = graph
        self.inputs = nested.leaves(inputs)
        self.outputs = outputs

    def replay(self, inputs: Nest) -> Nest:
        """Run the call on ``inputs``, which have the shapes that it was captured with."""
        for ours, given in zip(self.inputs, nested.leaves(inputs), strict=True):
            ours.copy_(given, non_blocking=True)
        self.graph.replay()
        return self.outputs


class Recorder:
    """Captures graphs on one device. They share the memory for their intermediate results."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = _side_stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Put this around a real call before a capture. Libraries set themselves up by stream."""
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            current.wait_stream(self.stream)

    def capture(self, function: Callable[[Nest], Nest], example: Nest) -> Graph:
        """Record ``function(example)``, without running any of its kernels."""
        inputs = nested.map_leaves(lambda x: x.to(self.device, copy=True), example)
        graph = torch.cuda.CUDAGraph()
        # The outer block restores the current stream, which a failed capture does not.
        with torch.cuda.stream(self.stream), _without_garbage_collection():
            try:
                with torch.cuda.graph(graph, pool=self.pool, stream=self.stream):
                    outputs = function(inputs)
            except Exception as error:
                self._repair_generator()
                reason = str(error.__context__ or error).partition("\n")[0]
                raise CaptureFailed(reason) from None
        return Graph(graph, inputs, outputs)

    def _repair_generator(self) -> None:
        """After a failed capture, drawing a random number raises until another capture succeeds."""
        empty = torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self.stream)
        with warnings.catch_warnings(action="ignore"), empty:
            pass


def has_graphs(device: torch.device) -> bool:
    return device.type in ("cuda", STAND_IN.type)


def generator_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device)


def set_generator_state(device: torch.device, state: torch.Tensor) -> None:
    torch.cuda.set_rng_state(state, device)


def device_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def make_current(device: torch.device) -> None:
    torch.cuda.set_device(device.index)


def wait_for(device: torch.device) -> None:
    torch.cuda.synchronize(device)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Each new stream reserves about 64 MiB for the libraries, so all recorders share one."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Freeing the graphs of an earlier run in the middle of a capture would make it fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
