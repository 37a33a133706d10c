"""Reads what ``step`` returns into new NumPy arrays and plain numbers.

Everything is copied, because some environments write each step's results into the same arrays.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlfleet import nested
from rlfleet.envs.conversions import column, number, to_numpy
from rlfleet.errors import NotFinite
from rlfleet.nested import Nest

# Observations [N, ...], and rewards, terminated and truncated, each [N].
Step = tuple[Nest, np.ndarray, np.ndarray, np.ndarray]

LARGEST = 1e300  # a number in an info is reported only if it is smaller, so that sums stay finite


def read_leaf(leaf: Any, dtype: np.dtype[Any], value: Any) -> np.ndarray:
    """Copy values of the space ``leaf`` into an array of ``dtype``. Categories count from 0."""
    try:
        array = np.array(to_numpy(value) if hasattr(value, "detach") else value, dtype)
    except (TypeError, RuntimeError):  # a list of tensors that NumPy cannot read
        array = np.array(nested.map_leaves(to_numpy, value), dtype)
    if dtype.kind == "i":
        array -= leaf.start
    return array


def read_outcomes(
    rewards: Any, terminated: Any, truncated: Any, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Convert the rewards and the two flags of ``count`` environments to arrays ``[N]``."""
    try:
        paid = np.asarray(rewards)
        ends = np.array((terminated, truncated))
        usual_types = paid.dtype.kind in "if" and ends.dtype.kind == "b"
        if usual_types and paid.shape == (count,) and ends.shape == (2, count):
            return paid.astype(np.float64), ends[0], ends[1]
    except (ValueError, TypeError, RuntimeError):
        pass
    return (
        column("the reward", rewards, np.float64, count),
        column("terminated", terminated, bool, count),
        column("truncated", truncated, bool, count),
    )


def numbers_in(info: Any, depth: int = 4) -> dict[str, float]:
    """Return the finite numbers in one environment's ``info``, with nested keys joined by ``/``."""
    found: dict[str, float] = {}
    for key, value in info.items() if isinstance(info, Mapping) and depth else ():
        if isinstance(value, Mapping):
            found |= {f"{key}/{name}": x for name, x in numbers_in(value, depth - 1).items()}
        elif (read := number(value)) is not None and abs(read) < LARGEST:
            found[str(key)] = read
    return found


def require_finite(nest: Nest, name: str) -> None:
    """Raise ``NotFinite``, with the path of the leaf, if any value is NaN or infinite."""
    for i, array in enumerate(nested.leaves(nest)):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            path, _ = list(nested.named_leaves(nest, name))[i]
            found = "NaN" if np.isnan(array).any() else "infinite"
            raise NotFinite(
                f"The environment's {path} is {found}. Nothing was learned from it. Look for a "
                "division by zero, or a value too large for float32, in reset and step."
            )
