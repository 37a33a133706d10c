"""A worker's copy of the network on a GPU, for ``worker_device``."""

import logging
from typing import Any

import torch

from rlfleet import cuda, nested
from rlfleet.errors import BadInput
from rlfleet.models.custom import TorchForward, default_device, is_built_in
from rlfleet.models.forward import Weights
from rlfleet.nested import Nest


class DeviceForward:
    """Takes and returns NumPy arrays, and replays the forward pass between them as a CUDA graph.

    Args:
        forward: The network, which this object moves to ``device``.
        capture: Whether to use a graph. With ``None``, it does if the network is the package's own.
    """

    def __init__(self, forward: TorchForward, device: torch.device, capture: bool | None) -> None:
        self.forward = forward
        self.device = device
        self.module = forward.module.to(device)
        wanted = is_built_in(self.module) if capture is None else capture
        self.recorder = cuda.Recorder(device) if wanted and cuda.has_graphs(device) else None
        self.graphs: dict[tuple[Any, ...], cuda.Graph] = {}

    def load(self, weights: Weights) -> None:
        self.forward.load(weights)  # in place, so the graphs read the new weights

    @torch.no_grad()
    def __call__(self, *arrays: Nest) -> Any:
        inputs = nested.to_device(arrays, "cpu")
        shapes = tuple(x.shape for x in nested.leaves(inputs))
        if shapes in self.graphs:
            outputs = self.graphs[shapes].replay(inputs)
        elif self.recorder:
            outputs = self._run_and_capture(self.recorder, inputs, shapes)
        else:
            outputs = self._run(inputs)
        return nested.map_leaves(lambda x: x.to("cpu", copy=True).numpy(), outputs)

    def _run(self, inputs: Nest) -> Nest:
        with default_device(self.device):
            return self.forward.on_tensors(*nested.to_device(inputs, self.device))

    def _run_and_capture(self, recorder: cuda.Recorder, inputs: Nest, key: tuple[Any, ...]) -> Nest:
        """Run eagerly, and keep a graph for later calls if its first replay gives the same."""
        before = cuda.generator_state(self.device)
        with recorder.warming_up():
            expected = self._run(inputs)
        after = cuda.generator_state(self.device)
        try:
            graph = recorder.capture(self._run, inputs)
            cuda.set_generator_state(self.device, before)
            pairs = zip(nested.leaves(graph.replay(inputs)), nested.leaves(expected), strict=True)
            if not all(
                torch.allclose(*pair, rtol=1e-4, atol=1e-6, equal_nan=True) for pair in pairs
            ):
                raise cuda.CaptureFailed("a replay gave other outputs than the model itself")
            self.graphs[key] = graph
        except cuda.CaptureFailed as error:
            self.recorder = None
            logging.getLogger("rlfleet").warning(f"A worker acts without a CUDA graph: {error}")
        cuda.set_generator_state(self.device, after)
        return expected


def require_movable(actor: Any) -> None:
    if not hasattr(getattr(actor, "forward", None), "in_torch"):
        raise BadInput(
            f"worker_device moves the actor's network, but {type(actor).__name__} has no attribute "
            "forward that is a TorchForward. Give it one, or leave worker_device as 'cpu'."
        )


def move_actor(actor: Any, device: torch.device, capture: bool | None) -> None:
    """Call this in the worker's own process, because a CUDA graph cannot be pickled."""
    if device.type != "cpu":
        actor.forward = DeviceForward(actor.forward.in_torch(), device, capture)
