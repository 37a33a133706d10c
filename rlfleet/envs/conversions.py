"""Converts the less usual forms that environments use: tensors, boxed numbers and other spaces.

Nothing here imports torch. If an environment has made a tensor, torch is already imported.
"""

import numbers
import sys
from typing import Any

import numpy as np
from gymnasium import spaces

from rlfleet.errors import BadInput


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(value: Any) -> Any:
    """Bring a tensor on any device to NumPy, in one transfer. Any other value passes through."""
    if not is_tensor(value):
        return value
    tensor = value.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bfloat16
        tensor = tensor.float()
    return tensor.numpy()


def to_tensor(array: np.ndarray, device: Any) -> Any:
    return sys.modules["torch"].tensor(array, device=device)


def same_memory(first: Any, second: Any) -> bool:
    """Whether writing to one array or tensor would change the other."""
    if is_tensor(first) and is_tensor(second):
        same_storage = first.untyped_storage() is second.untyped_storage()
        return same_storage and first.storage_offset() == second.storage_offset()
    arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return arrays and np.shares_memory(first, second)


def number(value: Any) -> float | None:
    """Return the one real number that ``value`` holds, or None if it holds anything else."""
    if isinstance(value, tuple | list) and len(value) == 1:
        return number(value[0])
    try:
        value = value.item() if hasattr(value, "item") else value  # an array or a tensor
        return float(value) if isinstance(value, numbers.Number) else None  # type: ignore[arg-type]
    except (ValueError, TypeError, RuntimeError, OverflowError):  # many, complex or too large
        return None


def column(name: str, values: Any, dtype: type, count: int) -> np.ndarray:
    """Return ``count`` rewards or flags as a new array ``[N]``.

    Each value may be a Python number, or an array, tensor or list that holds one number.
    """
    values = to_numpy(values)
    try:
        array = np.array(values)
        if array.dtype.kind in "biuf" and array.size == count:
            converted: np.ndarray = array.astype(dtype).reshape(count)
            if dtype is not bool or (converted == array.reshape(count)).all():
                return converted
    except (ValueError, TypeError, RuntimeError):
        pass  # mixed forms are read one by one, which is slower
    if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0 or len(values) != count:
        raise BadInput(f"step gave {values!r} as {name}, for {count} environments.")
    found = [number(value) for value in values]
    for value, read in zip(values, found, strict=True):
        if read is None or dtype is bool and read not in (0, 1):
            wanted = "True or False" if dtype is bool else "one real number"
            raise BadInput(f"step gave {value!r} as {name}, which must be {wanted}.")
    return np.array(found, dtype)


def gymnasium_space(space: Any) -> Any:
    """Return Gymnasium's equivalent of a space from old ``gym`` or from a simulator's own classes.

    Those classes have the same names and attributes as Gymnasium's. Others pass through.
    """
    if isinstance(space, spaces.Space):
        return space
    match type(space).__name__:
        case "Dict":  # from pairs, because Gymnasium would sort the keys of a dict
            return spaces.Dict([(key, gymnasium_space(x)) for key, x in space.spaces.items()])
        case "Tuple":
            return spaces.Tuple(map(gymnasium_space, space.spaces))
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Box":
            low = np.full(space.shape, space.low, space.dtype)
            high = np.full(space.shape, space.high, space.dtype)
            return spaces.Box(low, high, dtype=np.dtype(space.dtype).type)
    return space
