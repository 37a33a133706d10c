"""The memory of the simulated device: each meta storage has a CPU storage that holds its values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlfleet import nested
from rlfleet.cuda import STAND_IN

CPU = torch.device("cpu")


def on_device(value: Any) -> bool:
    """Whether ``value`` is the simulated device, or a tensor on it."""
    device = value.device if isinstance(value, Tensor) else value
    return isinstance(device, torch.device) and device.type == STAND_IN.type


def on_host(value: Any) -> bool:
    """Whether ``value`` is a CPU tensor."""
    return isinstance(value, Tensor) and not on_device(value)


def mark_pinned(tensor: Tensor) -> Tensor:
    """Treat a CPU tensor's memory as pinned. Really pinning it would need a GPU."""
    storage: Any = tensor.untyped_storage()
    storage.pinned = True
    return tensor


def is_pinned(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "pinned")


def values_of(tensor: Tensor) -> torch.UntypedStorage:
    """Return the CPU storage behind a tensor on the device."""
    storage: Any = tensor.untyped_storage()
    if not hasattr(storage, "values"):
        raise RuntimeError("This meta tensor has no values: make it inside device_guard.")
    return storage.values


def run_on_cpu(kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call ``kernel`` on the values behind its arguments, and put its results on the device."""
    originals: dict[int, Tensor] = {}
    storages: dict[Any, Any] = {}  # from CPU storage to device storage, so that views stay views

    def unwrap(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return CPU if on_device(value) else value
        real = value
        if on_device(value):
            storages[values_of(value)] = value.untyped_storage()
            real = _view(values_of(value), value)
        originals[id(real)] = value
        return real

    def wrap(real: Any) -> Any:
        original = originals.get(id(real))
        if not isinstance(real, Tensor) or original is real:
            return real
        if kwargs.get("device") == CPU:  # CUDA pins the result of a non-blocking copy.
            return mark_pinned(real) if kwargs.get("non_blocking") else real
        values = real.untyped_storage()
        storage = storages.setdefault(values, torch.UntypedStorage(values.nbytes(), device="meta"))
        storage.values = values
        storage.data_ptr = values.data_ptr  # A meta storage's own address is always 0.
        if original is None:
            return _view(storage, real)
        # The operation was in place, and may have changed the shape.
        return original.set_(storage, real.storage_offset(), real.shape, real.stride())

    real_args, real_kwargs = nested.map_leaves(unwrap, (args, kwargs))
    return nested.map_leaves(wrap, kernel(*real_args, **real_kwargs))


def _view(storage: Any, like: Tensor) -> Tensor:
    # In inference mode, a view of an ordinary tensor is still an ordinary one.
    with torch.inference_mode(like.is_inference()):
        empty = torch.empty(0, dtype=like.dtype, device=storage.device)
        return empty.set_(storage, like.storage_offset(), like.shape, like.stride())
