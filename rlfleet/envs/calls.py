"""A worker's side of ``call_envs``: making the call, and seeing which attributes it changed."""

import copy
import functools
import hashlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rlfleet import nested
from rlfleet.envs.copies import LAYERS, layers, on_each_copy
from rlfleet.envs.vector import LoopEnvs
from rlfleet.errors import BadInput

#: Whether it belongs to a whole vector, the position of its wrapper or environment, and its name.
Key = tuple[bool, int, str]

WATCHED_COPIES = 4  # every copy gets the same call, and reading thousands of them would be slow
VECTOR = -1  # stands in for a copy's index


class Called(NamedTuple):
    """What a call did in one worker.

    Attributes:
        results: What each environment returned.
        touched: The attributes that changed.
        values: The new values of those that are plain data, and the same in each copy.
    """

    results: list[Any]
    touched: set[Key]
    values: dict[Key, Any]


def call_and_watch(envs: Any, name: str, args: tuple[Any, ...]) -> Called:
    """Call a method of ``envs``, which is a ``LoopEnvs`` or a ``NativeEnvs``."""
    before = _visit(envs, _digests)
    try:
        results = envs.call(name, *args)
    except Exception as error:  # restarting the worker would only repeat the call
        raise BadInput(f"call_envs({name!r}) failed with {error!r}.") from error
    touched = set()
    for old, new in zip(before, _visit(envs, _digests), strict=True):
        touched |= {key for key, digest in new.items() if old.get(key) != digest}
    of_vector, *of_copies = _visit(envs, functools.partial(_data, touched))
    return Called(results, touched, of_vector | common_values(of_copies[:WATCHED_COPIES]))


def set_attributes(envs: Any, values: Mapping[Key, Any]) -> None:
    _visit(envs, functools.partial(_set, values))


def common_values(records: Sequence[Mapping[Key, Any]]) -> dict[Key, Any]:
    """The entries that all the records have, with the same value."""
    first, *others = records or [{}]
    return {k: v for k, v in first.items() if all(k in o and same_value(o[k], v) for o in others)}


def same_value(first: Any, second: Any) -> bool:
    return _digest(first) == _digest(second)


def _visit(envs: Any, function: Callable[[Any, int], Any]) -> list[Any]:
    """Apply a function to the vector environment, and then to each copy in its own process."""
    if isinstance(envs, LoopEnvs):
        return [{}, *(function(env, index) for index, env in enumerate(envs.envs))]
    return [function(envs.envs, VECTOR), *on_each_copy(envs.envs, function)]


def _owners(root: Any, index: int) -> list[Any]:
    found = layers(root) if hasattr(root, "__dict__") else []
    if index != VECTOR:
        return found[::-1]  # from the inside, so that a further wrapper moves no position
    return found[:1] + [layer for layer in found[1:] if not isinstance(layer, gymnasium.Env)]


def _attributes(root: Any, index: int) -> dict[Key, Any]:
    found = {}
    for position, owner in enumerate(_owners(root, index) if index < WATCHED_COPIES else ()):
        for name, value in vars(owner).items():
            first = value[0] if isinstance(value, list | tuple) and value else value
            if not isinstance(first, LAYERS):
                found[index == VECTOR, position, name] = value
    return found


def _digests(root: Any, index: int) -> dict[Key, Any]:
    return {key: _digest(value) for key, value in _attributes(root, index).items()}


def _data(keys: set[Key], root: Any, index: int) -> dict[Key, Any]:
    attributes = _attributes(root, index).items()
    return {k: copy.deepcopy(value) for k, value in attributes if k in keys and _is_data(value)}


def _set(values: Mapping[Key, Any], root: Any, index: int) -> None:
    owners = _owners(root, index)
    for (is_of_vector, position, name), value in values.items():
        if is_of_vector != (index == VECTOR) or position >= len(owners):
            continue
        attributes = vars(owners[position])
        present = attributes.get(name)
        if name not in attributes or same_value(present, value):
            continue
        if not isinstance(present, np.ndarray):
            attributes[name] = copy.deepcopy(value)
        elif present.shape == np.shape(value):
            present[...] = value  # in place, because a simulator may read this memory
        elif not is_of_vector:  # a vector's array has another shape if num_envs has changed
            attributes[name] = copy.deepcopy(value)


def _digest(value: Any) -> Any:
    """Equal for equal values. What cannot be pickled is equal only to itself."""
    try:
        # A pickle also records which of its parts are one object, so plain data uses its text.
        content = repr(value).encode() if nested.is_plain(value) else pickle.dumps(value)
    except Exception:
        return id(value)
    return hashlib.sha256(content).digest()


def _is_data(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return nested.is_plain(list(value) if type(value) is set else value)
