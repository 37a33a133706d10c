"""A checked recipe for an environment, which works in any process."""

import contextlib
import functools
import inspect
import logging
import operator
import os
import secrets
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from rlfleet.envs import atari, checks, lookup, vector_checks
from rlfleet.envs.copies import build_vector, close_vector
from rlfleet.envs.masks import MaskReader
from rlfleet.envs.native import NativeEnvs, autoreset_mode
from rlfleet.errors import BadInput
from rlfleet.randomness import PrivateRandomness

EnvLike = str | Callable[..., gymnasium.Env[Any, Any] | VectorEnv]

# The simulators that trials have built and no worker has taken yet, by process and by source.
_kept: dict[tuple[int, str], Any] = {}


class EnvSource:
    """Makes copies of one environment. The constructor tries it once, and notes its spaces.

    A source carries an id's whole registration, because a worker's registry may not have the id.

    Args:
        env: A Gymnasium id, ``module:Id``, ``file.py:name``, or a function that makes one copy.
            A function with a parameter ``num_envs`` makes a vector environment.
        kwargs: Keyword arguments for the environment.
        action_mask: Whether to read the legal actions at each step.
        run: Calls the trial, a picklable function of no arguments, and returns its result. The
            constructor runs no environment code outside it, so it can use another process.
        count: How many copies a worker steps. A vector environment is tried with this many.
        atari_frame_size: Step an ale-py id in its vector environment, with frames of this size.
        seed: Seeds the trial of a vector environment, which can take minutes to build. With a seed,
            the trial keeps it open, and the first worker in the trial's process takes it over.
            Call ``release`` in that process if no worker may come.

    Attributes:
        observation_space: The observation space of one copy.
        action_space: The action space of one copy.
        vector_size: ``count`` if the environment exists only as a vector, and otherwise 0.
        is_atari: Whether it is one of ale-py's games.
    """

    def __init__(
        self,
        env: EnvLike,
        kwargs: Mapping[str, Any] | None = None,
        action_mask: bool = False,
        run: Callable[[Callable[[], Any]], Any] = operator.call,
        count: int = 1,
        atari_frame_size: int | None = None,
        seed: Any = None,
    ) -> None:
        self.recipe = lookup.find(env)
        self.kwargs = dict(kwargs or {})
        self.registry = lookup.pack_registry()
        self.token = secrets.token_hex(8)  # the same in a pickled copy of this source
        if atari_frame_size and isinstance(self.recipe, EnvSpec):
            self.recipe = atari.factory_for(self.recipe, atari_frame_size, self.kwargs)
        is_vector = "num_envs" in _parameters(self.recipe) and "num_envs" not in self.kwargs
        if is_vector and "seed" in self.kwargs:
            raise BadInput("Each worker needs a seed of its own. Take seed out of env_kwargs.")
        self.vector_size = count if is_vector else 0
        if is_vector:
            found, objection = run(functools.partial(self._vector_trial, action_mask, seed))
        else:
            found, objection = run(functools.partial(self._trial, action_mask))
        self.observation_space = found.observation_space
        self.action_space = found.action_space
        self.time_limit = found.time_limit
        self.is_atari = found.is_atari
        self.reset_will_do = found.reset_will_do
        self.follows_reset_mask = found.follows_reset_mask
        self.has_equivalent = objection is None
        if objection:
            logging.getLogger("rlfleet").warning(
                f"{env} has a vector implementation, but {objection}, so plain copies are stepped "
                "one by one. To use it anyway, pass a function with a parameter num_envs. For "
                "Atari, use preset='atari'."
            )
        self.read_mask = MaskReader(self.action_space) if action_mask else None

    def make(self) -> gymnasium.Env[Any, Any]:
        """Return a new copy of the environment."""
        if self.vector_size:
            raise BadInput("This environment exists only as a vector. Use make_native(count).")
        if isinstance(self.recipe, EnvSpec):
            kwargs = {"disable_env_checker": True, **self.kwargs}
            return self._call(gymnasium.make, self.recipe, **kwargs)
        return self._call(self.recipe, **self.kwargs)

    def make_native(self, count: int, seed: int = 0) -> VectorEnv | None:
        """Return a vector environment of ``count`` copies, or None if there is no such one."""
        if self.vector_size:
            kwargs = self.kwargs | {"num_envs": count}
            if self._takes_seed():
                kwargs["seed"] = seed
            envs = build_vector(lambda: self._call(self.recipe, **kwargs))
            return vector_checks.accepted(envs, count)
        return self._registered_vector(count, self.time_limit) if self.has_equivalent else None

    def adapt(self, native: Any) -> NativeEnvs:
        """Give one of this source's vector environments the interface that workers step."""
        return NativeEnvs(native, self.observation_space, self.read_mask, self.follows_reset_mask)

    def take_kept(self, count: int) -> NativeEnvs | None:
        """Hand over the simulator of ``count`` copies that the trial kept in this process."""
        if count != self.vector_size:
            self.release()  # there may be room for only one
        kept = _kept.pop((os.getpid(), self.token), None)
        return None if kept is None else self.adapt(kept)

    def release(self) -> None:
        """Close the simulator that the trial kept in this process, unless a worker has taken it."""
        if (kept := _kept.pop((os.getpid(), self.token), None)) is not None:
            close_vector(kept)

    def _takes_seed(self) -> bool:
        parameters = _parameters(self.recipe).values()
        return any(p.name == "seed" or p.kind == p.VAR_KEYWORD for p in parameters)

    def _call(self, make: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return make(*args, **kwargs)
        except gymnasium.error.UnregisteredEnv:  # it uses an id that this process lacks
            lookup.unpack_registry(self.registry)
            return make(*args, **kwargs)

    def _vector_trial(self, masked: bool, seed: Any) -> tuple[checks.Findings, str]:
        """Do as :meth:`_trial` does, with a single build of a vector environment."""
        number = int(np.random.default_rng(0 if seed is None else seed).integers(2**30))
        with PrivateRandomness(number), contextlib.ExitStack() as cleanup:
            envs = checks.called(self.make_native, self.vector_size, number)
            cleanup.callback(close_vector, envs)
            vector_checks.refuse_fixed_seed(envs, number, self.make_native)
            found = vector_checks.trial(envs, masked, number, self._takes_seed())
            if seed is not None:
                cleanup.pop_all()
                _kept[os.getpid(), self.token] = envs
        return found, ""

    def _trial(self, masked: bool) -> tuple[checks.Findings, str | None]:
        """Return the findings, and why not to use the id's vector implementation."""
        found = checks.trial(self.make, masked)
        spec = self.recipe
        if masked or not isinstance(spec, EnvSpec) or not spec.vector_entry_point:
            return found, ""
        if spec.additional_wrappers or spec.max_episode_steps and not found.time_limit:
            return found, "it would have other wrappers or another time limit"
        try:
            with contextlib.closing(self._registered_vector(2, found.time_limit)) as envs:
                autoreset_mode(envs)
                same = (envs.single_observation_space, envs.single_action_space) == found[:2]
        except Exception as error:  # the plain one accepts arguments that this one does not
            return found, f"it failed with {error!r}"
        return found, None if same else "it has other observations or actions"

    def _registered_vector(self, count: int, time_limit: int | None) -> VectorEnv:
        # Pass the limit that the plain environment ended up with. Only gymnasium.make knows that
        # None means the id's own limit, and that -1 means no limit.
        kwargs = {name: x for name, x in self.kwargs.items() if name != "max_episode_steps"}
        kwargs |= {"max_episode_steps": time_limit} if time_limit else {}
        args = self.recipe, count, "vector_entry_point"
        with warnings.catch_warnings(action="ignore"):
            return build_vector(lambda: self._call(gymnasium.make_vec, *args, **kwargs))


class TrialHost:
    """The object of a worker process that runs a trial, and may be left with its simulator."""

    def __init__(self, trial: Callable[[], Any]) -> None:
        self.findings = trial()

    def report(self) -> tuple[Any, bool]:
        return self.findings, bool(_kept)

    def close(self) -> None:
        while _kept:
            close_vector(_kept.popitem()[1])


def _parameters(recipe: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(recipe).parameters
    except (TypeError, ValueError):  # a registration, or a class that is written in C
        return {}
