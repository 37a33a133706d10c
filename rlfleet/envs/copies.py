"""Reaches inside an environment: its wrappers, and the copies in Gymnasium's vector environments.

The copies in a ``SyncVectorEnv`` or an ``AsyncVectorEnv`` need the same seeding and the same checks
as plain ones. Those of an ``AsyncVectorEnv`` live in other processes, where Gymnasium can call only
their own methods. So while a user's function builds one, we give each copy a method for our use.
"""

import contextlib
import copy
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.async_vector_env import AsyncState

from rlfleet.envs.conversions import is_tensor
from rlfleet.errors import BadInput
from rlfleet.randomness import seed_global_generators

LAYERS = (gymnasium.Env, VectorEnv)
SPACES = ("observation_space", "action_space", "single_observation_space", "single_action_space")
METHOD = "apply_for_rlfleet"

_building = threading.RLock()  # a build changes two of Gymnasium's classes while it lasts


def layers(env: Any) -> list[Any]:
    """Return ``env`` and every environment inside it, held by a wrapper or by any other class."""
    found = [env]
    seen = {id(env)}
    for layer in found:
        for inner in held_by(layer):
            if isinstance(inner, LAYERS) and id(inner) not in seen:
                found.append(inner)
                seen.add(id(inner))
    return found


def held_by(layer: Any) -> Iterator[Any]:
    """Yield an environment's attributes, and the first items of those that are containers."""
    for value in vars(layer).values():
        items = list(value.values()) if isinstance(value, dict) else value
        yield from items[:100] if isinstance(items, list | tuple) else [items]


def seed_spaces(env: Any, seed: int) -> None:
    """Give each space a seed of its own, or its samples would repeat the environment's draws."""
    rng = np.random.default_rng([seed, 1])
    for layer in layers(env):
        for name in SPACES:
            space: Any = getattr(layer, name, None)
            if hasattr(space, "seed"):
                space.seed(int(rng.integers(2**30)))


def build_vector(make: Callable[[], Any]) -> Any:
    """Call a function that makes a vector environment, and prepare the copies inside it."""
    with _building, _reachable_subprocesses(), _empty_class_metadata():
        envs = make()
        for layer in layers(envs) if hasattr(envs, "__dict__") else ():
            if getattr(layer, "metadata", None) is VectorEnv.metadata:
                layer.metadata = dict(layer.metadata)
    for vector in _gymnasium_vectors(envs):
        if vector.autoreset_mode == AutoresetMode.SAME_STEP:
            on_each_copy(vector, _protect_last_step)
    return envs


def on_each_copy(envs: Any, function: Callable[[Any, int], Any]) -> list[Any]:
    """Return ``function(copy, index)`` for each copy in a ``SyncVectorEnv`` or ``AsyncVectorEnv``.

    The function runs in the copy's process. Other vector environments have no copies to visit.
    """
    results: list[Any] = []
    for vector in _gymnasium_vectors(envs):
        if isinstance(vector, SyncVectorEnv):
            results += [function(env, index) for index, env in enumerate(vector.envs)]
        elif all(vector.call("has_wrapper_attr", METHOD)):
            results += vector.call(METHOD, function)
    for result in results:
        if isinstance(result, BadInput):
            raise result
    return results


def seed_copies(envs: Any, seed: int) -> None:
    """Seed what ``reset`` does not: the spaces, and the global generators of subprocesses."""
    seed_spaces(envs, seed)
    on_each_copy(envs, functools.partial(_seed_copy, seed, os.getpid()))


def close_vector(envs: Any) -> None:
    """Close a vector environment, without waiting for replies that a dead copy will never send."""
    for vector in _gymnasium_vectors(envs):
        if isinstance(vector, AsyncVectorEnv) and not vector.closed and _is_stuck(vector):
            for process in vector.processes:
                process.kill()
                process.join()
            vector.closed = True
    if hasattr(envs, "close"):
        envs.close()


def _is_stuck(vector: AsyncVectorEnv) -> bool:
    # Gymnasium forgets the pipe of a copy that raised an exception, and can then close the others.
    pairs = zip(vector.processes, vector.parent_pipes, strict=True)
    crashed = any(pipe is not None and not process.is_alive() for process, pipe in pairs)
    return crashed or vector._state != AsyncState.DEFAULT


def _gymnasium_vectors(envs: Any) -> list[Any]:
    found = layers(envs) if hasattr(envs, "__dict__") else []
    return [layer for layer in found if isinstance(layer, SyncVectorEnv | AsyncVectorEnv)]


@contextlib.contextmanager
def _empty_class_metadata() -> Iterator[None]:
    """ale-py writes its autoreset mode into ``VectorEnv.metadata``, which other classes inherit."""
    before = VectorEnv.metadata
    VectorEnv.metadata = {}
    try:
        yield
    finally:
        VectorEnv.metadata = before


@contextlib.contextmanager
def _reachable_subprocesses() -> Iterator[None]:
    """Inside this block, an ``AsyncVectorEnv`` makes each copy through :func:`_make_copy`."""
    original = AsyncVectorEnv.__init__

    def start(self: Any, env_fns: Any, *args: Any, **kwargs: Any) -> None:
        seed = int(np.random.randint(2**30))
        makers = [
            functools.partial(_make_copy, make, index, seed, os.getpid())
            for index, make in enumerate(env_fns)
        ]
        original(self, makers, *args, **kwargs)

    AsyncVectorEnv.__init__ = start  # type: ignore[method-assign]
    try:
        yield
    finally:
        AsyncVectorEnv.__init__ = original  # type: ignore[method-assign]


def _make_copy(make: Callable[[], Any], index: int, seed: int, parent: int) -> Any:
    if os.getpid() == parent:  # Gymnasium makes one here too, to read its spaces
        return make()
    seed_global_generators((seed, index))  # forked processes would all draw the same numbers
    env = make()
    setattr(env, METHOD, functools.partial(_apply, env, index))
    return env


def _apply(env: Any, index: int, function: Callable[[Any, int], Any]) -> Any:
    try:
        return function(env, index)
    except BadInput as error:  # raising it here would end the subprocess
        return error


def _seed_copy(seed: int, parent: int, env: Any, index: int) -> None:
    seed_spaces(env, seed + index)
    if os.getpid() != parent:
        seed_global_generators((seed, index))


def _protect_last_step(env: Any, index: int) -> None:
    """Gymnasium resets a copy before it reads the last step, which the reset may overwrite."""
    env.step = functools.partial(_step_and_copy, env.step)


def _step_and_copy(step: Callable[[Any], Any], action: Any) -> Any:
    observation, reward, terminated, truncated, info = step(action)
    if terminated or truncated:
        return _copied(observation), _copied(reward), terminated, truncated, _copied(info)
    return observation, reward, terminated, truncated, info


def _copied(value: Any, depth: int = 8) -> Any:
    """Copy containers and arrays, but not any other objects, which an ``info`` may hold."""
    if isinstance(value, Mapping) and depth:
        return {key: _copied(item, depth - 1) for key, item in value.items()}
    if type(value) in (list, tuple) and depth:
        return type(value)(_copied(item, depth - 1) for item in value)
    if is_tensor(value):
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, np.ndarray) else value
