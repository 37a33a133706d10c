"""The trial of a vector environment. It needs only one, because a large one is slow to build."""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlfleet import nested
from rlfleet.envs import atari, checks
from rlfleet.envs.conversions import gymnasium_space
from rlfleet.envs.copies import close_vector, layers, on_each_copy
from rlfleet.envs.masks import MaskReader
from rlfleet.envs.native import NativeEnvs, equal, is_envpool, select, unwrapped
from rlfleet.errors import BadInput
from rlfleet.nested import Nest
from rlfleet.randomness import seed_global_generators

INTERFACE = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")
OPENING = 3  # how many steps are compared, to see whether a seed repeats an episode

# Every layer of every vector environment that has been built in this process, by its id.
_built: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def accepted(envs: Any, count: int) -> Any:
    """Return what a user's function made, if it is a new vector environment of ``count`` copies."""
    if not all(hasattr(envs, name) for name in INTERFACE):
        raise BadInput(
            "A function with a parameter num_envs must return a gymnasium.vector.VectorEnv, or "
            f"another object with {', '.join(INTERFACE)}. This one returned a "
            f"{type(envs).__name__}."
        )
    for layer in layers(envs):
        if _built.get(id(layer)) is layer:
            raise checks.shared(layer)
        _built[id(layer)] = layer
    if envs.num_envs != count:
        close_vector(envs)
        raise BadInput(
            f"The function made {envs.num_envs} copies when it was given num_envs={count}. Pass "
            "num_envs on, and choose the number with envs_per_worker."
        )
    return envs


def refuse_fixed_seed(envs: Any, seed: int, make: Callable[[int, int], Any]) -> None:
    """Refuse an EnvPool environment that was made with ``seed``, unless it follows that seed."""
    if not is_envpool(envs) or unwrapped(envs).config["seed"] == seed:
        return
    other = make(envs.num_envs, seed + 1)  # the function may derive a seed from ours
    close_vector(other)
    if unwrapped(envs).config["seed"] == unwrapped(other).config["seed"]:
        raise BadInput(
            "EnvPool takes its seed only when it is made, so every worker would play the same "
            "episodes. Give your function a parameter seed, and pass it on as seed=seed."
        )


def trial(envs: Any, masked: bool, seed: int, built_with_seed: bool) -> checks.Findings:
    """Reset a vector environment and step it, as :func:`rlfleet.envs.checks.trial` does one copy.

    Raises:
        BadInput: If the environment cannot be trained on correctly.
    """
    observation_space = copy.deepcopy(gymnasium_space(envs.single_observation_space))
    action_space = copy.deepcopy(gymnasium_space(envs.single_action_space))
    for layer in layers(envs):
        if isinstance(layer, SyncVectorEnv) and layer.num_envs > 1:
            checks.refuse_sharing(*layer.envs[:2])
    on_each_copy(envs, functools.partial(checks.refuse_wrappers, masked))
    read_mask = MaskReader(action_space) if masked else None
    native = NativeEnvs(envs, observation_space, read_mask, follows_reset_mask=True)

    first = _reset(native, seed)
    if (returned := len(nested.leaves(first)[0])) != envs.num_envs:
        raise BadInput(
            f"The vector environment returned {returned} observations for "
            f"num_envs={envs.num_envs}. It must step all its copies together, so leave out any "
            "batch_size."
        )
    with checks.refusing_statistics(envs):
        native.step(_any_actions(native, action_space))

    native.follows_reset_mask = _follows_reset_mask(native, action_space, seed)
    is_atari = atari.is_game(envs) or any(on_each_copy(envs, atari.is_game))
    return checks.Findings(
        observation_space,
        action_space,
        is_atari=is_atari,
        # ale-py is known to follow a reset's seed, and such a reset is as slow as a build.
        reset_will_do=is_atari or _reset_will_do(native, action_space, seed, built_with_seed),
        follows_reset_mask=native.follows_reset_mask,
    )


def _reset(native: NativeEnvs, seed: int) -> Nest:
    seed_global_generators(seed)
    return native.reset([seed] * native.envs.num_envs)


def _any_actions(native: NativeEnvs, action_space: Any) -> np.ndarray:
    if native.read_mask is not None:
        return np.array([native.read_mask.first_legal(mask) for mask in native.masks])
    action_space.seed(0)
    return np.array([action_space.sample() for _ in range(native.envs.num_envs)])


def _reset_will_do(native: NativeEnvs, action_space: Any, seed: int, built_with_seed: bool) -> bool:
    """Whether the seed of a reset decides the episodes, so that a new build would add nothing."""
    if is_envpool(native.envs):
        return False

    def opening(seed: int) -> Nest:
        first = _reset(native, seed)
        return first, [native.step(_any_actions(native, action_space)) for _ in range(OPENING)]

    played = opening(seed)
    if not equal(played, opening(seed)):
        return False
    # If every episode opens in the same way, only the build's seed may be making a difference.
    return not built_with_seed or not equal(played, opening(seed + 1))


def _follows_reset_mask(native: NativeEnvs, action_space: Any, seed: int) -> bool:
    """Whether the copies outside a ``reset_mask`` can be seen to fare differently from those in it.

    If so, their observations may change in a reset for a harmless reason, such as sensor noise.
    """
    count = native.envs.num_envs
    if native.mode != AutoresetMode.DISABLED:
        return False

    def last_copy_after(mask: np.ndarray) -> Nest:
        _reset(native, seed)
        native.step(_any_actions(native, action_space))
        raw, _ = native.envs.reset(options={"reset_mask": mask})
        return select(native.read(raw), np.array([count - 1]))

    spared = last_copy_after(np.arange(count) == 0)
    repeats = equal(spared, last_copy_after(np.arange(count) == 0))
    return repeats and not equal(spared, last_copy_after(np.ones(count, bool)))
