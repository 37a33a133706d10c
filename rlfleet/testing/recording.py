"""Record the simulated device's operations, and replay them, as a CUDA graph does with kernels.

CUDA runs no kernel during capture. Here each operation does run, because that gives the shapes of
its results, and :meth:`Recording.undo` then takes back its effects. All tensors in this file are
the CPU tensors behind those of the device.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from rlfleet import nested
from rlfleet._torch_private import without_modes


def draws_random_numbers(operation: Any) -> bool:
    """Whether the operation advances the generator."""
    return torch.Tag.nondeterministic_seeded in operation.tags


@dataclasses.dataclass
class _Step:
    operation: Any
    args: Any
    kwargs: dict[str, Any]
    outputs: dict[int, torch.UntypedStorage]  # The memory of each new result, by its position.


class Recording:
    """A list of operations, each with the memory that it reads and writes."""

    def __init__(self) -> None:
        self.is_random = False
        self._steps: list[_Step] = []
        self._before: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._made: set[torch.UntypedStorage] = set()

    def record(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        """Run an operation, and keep it for replays."""
        inputs = {x.untyped_storage() for x in nested.leaves((args, kwargs)) if torch.is_tensor(x)}
        # Every input is saved, since batch normalisation writes to some without declaring it.
        for storage in inputs.difference(self._made, self._before):
            self._before[storage] = storage.clone()
        with torch.random.fork_rng(devices=[]):
            result = operation(*args, **kwargs)
        outputs = {
            position: x.untyped_storage()
            for position, x in enumerate(nested.leaves(result))
            if isinstance(x, Tensor) and x.untyped_storage() not in inputs
        }
        self._made.update(outputs.values())
        if not (operation.is_view or torch.Tag.inplace_view in operation.tags):
            self._steps.append(_Step(operation, args, kwargs, outputs))
        return result

    def undo(self) -> None:
        """Restore the tensors that existed, and spoil the new ones, which no kernel has written."""
        with without_modes():
            for storage, before in self._before.items():
                if storage.nbytes() == before.nbytes():  # An empty ``out`` argument has grown.
                    storage.copy_(before)
            for storage in self._made:
                # These bytes are NaN as a float, and -1 as an integer.
                torch.empty(0, dtype=torch.uint8).set_(storage).fill_(0xFF)
        self._before.clear()

    def replay(self) -> None:
        """Run the operations again, on what their memory holds now."""
        with without_modes(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for step in self._steps:
                results = nested.leaves(step.operation(*step.args, **step.kwargs))
                for position, storage in step.outputs.items():
                    storage.copy_(results[position].untyped_storage())
