"""The supported observation spaces: how their values are read, stored and described."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import spaces

from rlfleet import nested
from rlfleet.envs.reading import read_leaf, require_finite
from rlfleet.errors import BadInput
from rlfleet.nested import Nest

LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class BoxAsVector(spaces.Box):
    """A Box that is read as a vector, even if it has the shape of an image."""


def layout_of(space: Any, name: str = "observation") -> Nest:
    """Return the space as plain dicts and tuples, with a simple space at each leaf."""
    if isinstance(space, spaces.Dict):
        return {key: layout_of(part, f"{name}[{key!r}]") for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(layout_of(part, f"{name}[{i}]") for i, part in enumerate(space.spaces))
    if isinstance(space, LEAVES):
        return space
    raise BadInput(
        f"{name} has the space {type(space).__name__}, which is not supported. Observations can "
        "be any nesting of Gymnasium's Dict and Tuple over Box, Discrete, MultiDiscrete and "
        "MultiBinary. Convert it in a gymnasium.ObservationWrapper."
    )


def image_shape(leaf: Any) -> tuple[int, int, int] | None:
    """Return ``(channels, height, width)`` if the leaf is an image, and otherwise None.

    An image is a Box that is at least 7 high and 7 wide. It has three dimensions, or two if it
    holds bytes. A Box of four dimensions is a stack of frames, whose channels are concatenated.
    """
    if not isinstance(leaf, spaces.Box) or isinstance(leaf, BoxAsVector):
        return None
    if len(leaf.shape) in (3, 4):
        height, width = leaf.shape[-3:-1] if channels_last(leaf) else leaf.shape[-2:]
    elif len(leaf.shape) == 2 and leaf.dtype in (np.uint8, np.bool_):
        height, width = leaf.shape
    else:
        return None
    return (leaf.low.size // (height * width), height, width) if min(height, width) >= 7 else None


def channels_last(leaf: spaces.Box) -> bool:
    """Guess whether channels come last: two equal sides are the image, or else the longer end."""
    first, middle, last = leaf.shape[-3:]
    return first == middle or (middle != last and last < first)


def travel_dtype(leaf: Any) -> np.dtype[Any]:
    """Return the dtype in which a leaf is stored and sent to the learner.

    That is int64 for categories, uint8 for images of bytes, and float32 for everything else.
    """
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return np.dtype(np.int64)
    if leaf.dtype in (np.uint8, np.bool_) and image_shape(leaf):
        return np.dtype(np.uint8)
    return np.dtype(np.float32)


def categories(leaf: Any) -> list[int]:
    """Return the number of values of each entry of a Discrete or MultiDiscrete, or else ``[]``."""
    if isinstance(leaf, spaces.Discrete):
        return [int(leaf.n)]
    return leaf.nvec.ravel().tolist() if isinstance(leaf, spaces.MultiDiscrete) else []


def byte_scale(leaf: Any) -> float | None:
    """Return the factor that scales an image of bytes to [0, 1], or None for any other leaf."""
    return 1 / max(1, int(leaf.high.max())) if travel_dtype(leaf) == np.uint8 else None


def unbatch(space: spaces.Space[Any], actions: np.ndarray) -> list[Any]:
    """Split actions ``[N, ...]`` into a list: of ints for a Discrete space, or else of arrays."""
    if isinstance(space, spaces.Discrete):
        return actions.tolist()
    return [actions[i, ...] for i in range(len(actions))]


class ObservationReader:
    """Copies observations into arrays of :func:`travel_dtype`, with categories counted from 0.

    An observation may hold tensors, on any device.
    """

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.layout = layout_of(space)
        self.dtypes = nested.map_leaves(travel_dtype, self.layout)

    def __call__(self, observation: Any) -> Nest:
        if isinstance(self.dtypes, np.dtype):  # a single leaf, which workers read at every step
            return read_leaf(self.layout, self.dtypes, observation)
        return nested.map_leaves(read_leaf, self.layout, self.dtypes, observation)

    def one(self, observation: Any) -> Nest:
        """Read a single observation as a batch of one, and check it against the space."""
        return nested.map_leaves(itemgetter(None), self._checked(observation, 0, "one observation"))

    def many(self, observations: Any) -> Nest:
        """Read and check a list of observations, or a batch with ``[N, ...]`` at each leaf."""
        if isinstance(observations, list) and observations:
            return nested.concatenate([self.one(observation) for observation in observations])
        return self.batch(observations)

    def batch(self, observations: Any) -> Nest:
        """Read and check a batch with ``[N, ...]`` at each leaf."""
        return self._checked(observations, 1, "[N, ...] at each leaf,")

    def _checked(self, observation: Any, batch_axes: int, expected: str) -> Nest:
        try:
            batch = self(observation)
            arrays = nested.leaves(batch)
            rows = [len(array) for array in arrays[:batch_axes]]
            for leaf, array in zip(nested.leaves(self.layout), arrays, strict=True):
                wanted = (*rows, *leaf.shape)
                if array.shape != wanted:
                    raise ValueError(f"shape {array.shape} in place of {wanted}")
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise BadInput(
                f"The observation does not fit its space ({error!r}). Expected {expected} "
                f"laid out as {self.layout}."
            ) from None
        require_finite(batch, "observation")
        return batch


def describe(space: Any) -> dict[str, Any]:
    """Describe a space in plain data, for a checkpoint."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {k: describe(s) for k, s in space.spaces.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe(part) for part in space.spaces]}
    kind = next(kind.__name__ for kind in LEAVES if isinstance(space, kind))
    found = {"type": kind, "shape": list(space.shape), "dtype": space.dtype.name}
    found |= {"flat": True} if isinstance(space, BoxAsVector) else {}
    for name in ("low", "high", "n", "nvec", "start"):
        if hasattr(space, name):
            values = np.asarray(getattr(space, name))
            uniform = name in ("low", "high") and np.unique(values).size == 1
            found[name] = values.flat[0].item() if uniform else values.tolist()
    return found


def has_box_as_vector(found: Mapping[str, Any]) -> bool:
    """Whether a space that :func:`describe` described holds a :class:`BoxAsVector`."""
    return any(isinstance(leaf, BoxAsVector) for leaf in nested.leaves(layout_of(rebuild(found))))


def rebuild(found: Mapping[str, Any]) -> spaces.Space[Any]:
    """Return the space that :func:`describe` described."""
    match found["type"]:
        case "Dict":  # from pairs, because Gymnasium would sort the keys of a dict
            return spaces.Dict([(key, rebuild(part)) for key, part in found["spaces"].items()])
        case "Tuple":
            return spaces.Tuple(map(rebuild, found["spaces"]))
        case "Discrete":
            return spaces.Discrete(found["n"], start=found["start"], dtype=found["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(found["nvec"], found["dtype"], start=found["start"])
        case "MultiBinary":
            return spaces.MultiBinary(found["n"])
    low, high = (np.full(found["shape"], found[end], found["dtype"]) for end in ("low", "high"))
    return (BoxAsVector if found.get("flat") else spaces.Box)(low, high, dtype=found["dtype"])
