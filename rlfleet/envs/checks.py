"""The trial of an environment, which finds common mistakes before any training starts."""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import FrameStackObservation

from rlfleet.envs import atari
from rlfleet.envs.copies import LAYERS, held_by, layers, on_each_copy
from rlfleet.envs.masks import KEY, MaskReader
from rlfleet.envs.reading import read_outcomes
from rlfleet.envs.spaces import ObservationReader
from rlfleet.errors import BadInput

Env = gymnasium.Env[Any, Any]

INTERFACE = (
    "Check that it does not follow the old gym interface. reset must take the keywords seed and "
    "options, and return (observation, info). step must return five values: observation, reward, "
    "terminated (the task ended), truncated (time ran out) and info."
)


class Findings(NamedTuple):
    """What a trial found out about an environment."""

    observation_space: Any
    action_space: Any
    time_limit: int | None = None
    is_atari: bool = False
    reset_will_do: bool = True  # whether a reset with a seed is as good as a new environment
    follows_reset_mask: bool = False  # whether that has been shown, with autoreset disabled


def trial(make: Callable[[], Env], masked: bool) -> Findings:
    """Make two copies of an environment, and take one step in the first.

    Raises:
        BadInput: If the environment cannot be trained on correctly.
    """
    with contextlib.closing(_made(make)) as env:
        spaces = copy.deepcopy((env.observation_space, env.action_space))
        limit = env.spec.max_episode_steps if env.spec else None
        refuse_wrappers(masked, env)
        _try_a_step(env, masked)
    with contextlib.closing(_made(make)) as other:
        refuse_sharing(env, other)
    return Findings(*spaces, limit, atari.is_game(env))


def refuse_wrappers(masked: bool, env: Env, index: int = 0) -> None:
    """Refuse the wrappers around one copy that are known to spoil a run."""
    atari.refuse_first_life_only(env)
    if masked:
        _refuse_stacked_mask(env)


def called(make: Callable[..., Any], *args: int) -> Any:
    try:
        return make(*args)
    except (TypeError, gymnasium.error.Error) as error:
        raise BadInput(f"The environment could not be made: {error}") from error


def _made(make: Callable[[], Env]) -> Env:
    env = called(make)
    if isinstance(env, VectorEnv) or not isinstance(env, gymnasium.Env):  # EnvPool's are both
        raise BadInput(
            f"The function returned a {type(env).__name__}, not one gymnasium.Env. Subclass "
            "gymnasium.Env. For a vector environment, give the function the parameters num_envs "
            "and seed, and leave both out of env_kwargs."
        )
    return env


def refuse_sharing(env: Any, other: Any) -> None:
    for first, second in zip(layers(env), layers(other), strict=False):
        if first is second:
            raise shared(first)


def shared(layer: Any) -> BadInput:
    return BadInput(
        f"Every copy of the environment uses the same {type(layer).__name__} object, "
        "so their episodes would mix. Make a new one in each call: `lambda: MyEnv()`, "
        "not `lambda: env`."
    )


@contextlib.contextmanager
def refusing_statistics(env: Any) -> Iterator[None]:
    """Put this around a step, to refuse wrappers whose running statistics change in it."""
    before = [_all_statistics(env), *on_each_copy(env, _all_statistics)]
    yield
    after = [_all_statistics(env), *on_each_copy(env, _all_statistics)]
    for old, new in zip(before, after, strict=True):
        for key, (name, statistics) in old.items():
            # Frozen statistics are the same in every copy.
            if key in new and new[key] != (name, statistics):
                raise BadInput(
                    f"{name} keeps statistics in each copy of the environment. Evaluation, "
                    "checkpoints and new workers would not have them, so the policy would act "
                    "wrongly there. Remove it, and use normalize_obs=True for observations or "
                    "scale_rewards=True for rewards."
                )


def _all_statistics(env: Any, index: int = 0) -> dict[int, tuple[str, list[str]]]:
    return {id(layer): (type(layer).__name__, _statistics(layer)) for layer in layers(env)}


def _statistics(layer: Env) -> list[str]:
    """Return the running means and counts in a wrapper, or in its ``RunningMeanStd`` objects."""
    found = []
    for holder in [layer, *(x for x in held_by(layer) if not isinstance(x, LAYERS))]:
        fields = getattr(holder, "__dict__", {})
        # A plain environment may have a mean and a variance as part of its task.
        wraps = isinstance(layer, gymnasium.Wrapper | VectorWrapper)
        suspect = wraps or holder is not layer and "count" in fields
        if suspect and re.match("(?=.*mean).*(var|std|m2|sq)", " ".join(fields)):
            found += [repr(x) for name, x in fields.items() if "mean" in name or name == "count"]
    return found


def _refuse_stacked_mask(env: Env) -> None:
    mask = _mask_space(env)
    for layer in layers(env):
        stacks = isinstance(layer, FrameStackObservation) and layer.stack_size > 1
        if stacks and mask is not None and _mask_space(layer) == mask:
            raise BadInput(
                f"FrameStackObservation has stacked observation[{KEY!r}] too, so it holds a mask "
                "for each frame. Add an ObservationWrapper after it that keeps only the newest "
                f"mask, observation[{KEY!r}][-1]."
            )


def _mask_space(env: Env) -> Any:
    space = env.observation_space
    return space.get(KEY) if isinstance(space, gymnasium.spaces.Dict) else None


def _try_a_step(env: Env, masked: bool) -> None:
    try:
        observation, info = env.reset(seed=0)
        if not isinstance(info, dict):
            raise TypeError(f"reset returned a {type(info).__name__} as its info")
        ObservationReader(env.observation_space).one(observation)
        action = _any_action(env, observation, info, masked)
        with refusing_statistics(env):
            _, reward, terminated, truncated, _ = env.step(action)
    except BadInput:
        raise
    except (TypeError, ValueError) as error:
        raise BadInput(
            f"The environment's first reset or step failed with {error!r}. {INTERFACE}"
        ) from error
    read_outcomes([reward], [terminated], [truncated], 1)


def _any_action(env: Env, observation: Any, info: Any, masked: bool) -> Any:
    # Follow a mask even without action_mask=True, because the user's own model may apply it.
    try:
        reader = MaskReader(env.action_space)
        return reader.first_legal(reader.find(env, observation, info))
    except BadInput:
        if masked:
            raise
    env.action_space.seed(0)
    return env.action_space.sample()
