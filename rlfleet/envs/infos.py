"""Reads a vector environment's ``info``: the numbers and final observations of ended episodes.

An ``info`` is a dict with a value for every copy under each key, where ``info["_key"]`` ``[N]``
may say which copies have a value for ``"key"``. It can also be a list with a dict for each copy.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlfleet import nested
from rlfleet.envs.conversions import is_tensor, same_memory, to_numpy
from rlfleet.envs.reading import LARGEST, numbers_in, read_leaf
from rlfleet.envs.spaces import ObservationReader
from rlfleet.errors import BadInput
from rlfleet.nested import Nest

FINAL_KEYS = ("final_obs", "final_observation")


def as_dict(info: Any) -> Mapping[Any, Any]:
    """Turn a list of dicts into a dict of lists, which hold None for a copy that lacks the key."""
    if isinstance(info, list | tuple):
        keys = dict.fromkeys(key for one in info for key in one)
        return {key: [one.get(key) for one in info] for key in keys}
    return info or {}


def last_numbers(info: Mapping[Any, Any], rows: np.ndarray, count: int) -> list[dict[str, float]]:
    """Return the numbers of each of the copies ``rows`` ``[K]``, whose episodes have just ended."""
    parts = [{key: value for key, value in info.items() if key not in FINAL_KEYS}]
    if "final_info" in info:  # the rest describes the next episode, but for RecordEpisodeStatistics
        parts = [{key: info[key] for key in ("episode", "_episode") if key in info}]
        parts.append(info["final_info"])
    found: list[dict[str, float]] = [{} for _ in rows]
    for part in parts:
        if isinstance(part, Mapping):
            for place, name, value in _numbers(part, np.arange(len(rows)), rows, count):
                found[place][name] = value
        else:  # a dict for each copy
            for numbers, row in zip(found, rows, strict=True):
                numbers |= numbers_in(part[row])
    return found


def _numbers(
    info: Mapping[Any, Any], places: np.ndarray, rows: np.ndarray, count: int, depth: int = 4
) -> Iterator[tuple[int, str, float]]:
    """Yield a place, a name and a value for each number of the copies ``rows[places]``."""
    for key, value in info.items() if depth else ():
        if str(key).startswith("_"):
            continue
        present = np.asarray(to_numpy(info.get(f"_{key}")))
        having = places[present[rows[places]].astype(bool)] if present.shape == (count,) else places
        if isinstance(value, Mapping):
            for place, name, number in _numbers(value, having, rows, count, depth - 1):
                yield place, f"{key}/{name}", number
        elif _has_one_for_each_copy(value):
            for place in having.tolist() if len(value) == count else ():
                for name, number in numbers_in({key: value[rows[place]]}, depth).items():
                    yield place, name, number
        elif (values := _one_number_each(value, count)) is not None:
            for place, number in zip(having.tolist(), values[rows[having]].tolist(), strict=True):
                if abs(number) < LARGEST:
                    yield place, str(key), number


def _has_one_for_each_copy(value: Any) -> bool:
    """Whether ``value`` is a sequence of Python objects, and not a batch of numbers."""
    of_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    return of_objects or isinstance(value, list | tuple)


def _one_number_each(value: Any, count: int) -> np.ndarray | None:
    """Return ``[N]``, if ``value`` holds a number for each copy or one number for them all."""
    shape = tuple(getattr(value, "shape", ()))
    if shape and (shape[0] != count or math.prod(shape) != count):
        return None  # so a large tensor never leaves its device
    array = np.asarray(to_numpy(value))
    if array.dtype.kind not in "biuf" or array.shape != shape:
        return None
    return np.broadcast_to(array.astype(np.float64).ravel(), count)


def final_observations(
    info: Mapping[Any, Any], rows: np.ndarray, read: ObservationReader, raw: Any, before: Nest
) -> Nest | None:
    """Return the final observations ``[K, ...]`` of the copies ``rows``, if ``info`` has them.

    Args:
        info: The step's info.
        rows: ``[K]``, the copies whose episodes ended at this step.
        read: The reader for one copy's observation space.
        raw: The observations that the step returned.
        before: ``[N, ...]``, those that it acted on. They stand in for a final observation that
            is in the same memory as ``raw``, because the reset has overwritten it.
    """
    finals = next((info[key] for key in FINAL_KEYS if info.get(key) is not None), None)
    if finals is None:
        return None

    def from_batch(leaf: Any, dtype: Any, returned: Any, earlier: Any, final: Any) -> Any:
        if same_memory(final, returned):
            return earlier[rows]
        array = np.asarray(to_numpy(final))
        ended = array[rows] if len(array) == len(earlier) else array  # some give only those rows
        return read_leaf(leaf, dtype, ended).reshape(len(rows), *leaf.shape)

    def from_copies(leaf: Any, dtype: Any, returned: Any, earlier: Any, *final: Any) -> Any:
        if same_memory(final[0], returned[rows[0]]):
            return earlier[rows]
        return read_leaf(leaf, dtype, final).reshape(len(rows), *leaf.shape)

    known = read.layout, read.dtypes, raw, before
    try:
        if _has_one_for_each_copy(finals) and not isinstance(finals, type(read.layout)):
            return nested.map_leaves(from_copies, *known, *(finals[row] for row in rows))
        return nested.map_leaves(from_batch, *known, finals)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise BadInput(
            f'info["final_obs"] does not hold an observation for each copy that ended ({error!r}). '
            f"Each one must be laid out as {read.layout}."
        ) from None


def device_of(observations: Any, layout: Nest) -> Any:
    """Return the device of a batch of observations, or None if they are not tensors."""
    leaves: list[Any] = []
    nested.map_leaves(lambda _, value: leaves.append(value), layout, observations)
    return next((leaf.device for leaf in leaves if is_tensor(leaf)), None)
