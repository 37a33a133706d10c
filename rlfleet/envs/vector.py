"""Several copies of an environment, stepped together under next-step autoreset.

The step that ends an episode returns its final observation. The step after that is a *filler*:
it ignores its action, and returns the first observation of a new episode. Its reward means nothing.

A native vector environment may instead have ``resets_at_once``. It then has no filler steps: the
step that ends an episode returns the next one's first observation, and ``reached`` holds the
observations from before any reset.

After each step, ``last_infos`` maps the index of each copy whose episode ended to the numbers in
its ``info``. ``masks`` ``[N, choices]`` holds the legal actions at the latest observations, or is
None if the run uses no masks.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rlfleet import nested
from rlfleet.envs.copies import seed_spaces
from rlfleet.envs.native import NativeEnvs
from rlfleet.envs.reading import Step, numbers_in, read_leaf, read_outcomes
from rlfleet.envs.source import EnvSource
from rlfleet.envs.spaces import ObservationReader
from rlfleet.nested import Nest


def make_envs(source: EnvSource, count: int, seed: int = 0) -> "NativeEnvs | LoopEnvs":
    """Make ``count`` copies, as one native vector environment if the source has one."""
    native = source.make_native(count, seed)
    return LoopEnvs(source, count) if native is None else source.adapt(native)


class LoopEnvs:
    """Plain environments, kept in the list ``envs`` and stepped one after another.

    Gymnasium's SyncVectorEnv does the same, but it also merges the info dicts, which is slow,
    and which fails if a key holds different types in different copies.
    """

    resets_at_once = False

    def __init__(self, source: EnvSource, count: int) -> None:
        with contextlib.ExitStack() as made:  # if one fails, those before it are closed
            self.envs = [
                made.enter_context(contextlib.closing(source.make())) for _ in range(count)
            ]
            self.closing = made.pop_all()
        self.takes_ints = isinstance(source.action_space, Discrete)
        self.read = ObservationReader(source.observation_space)
        self.read_mask = source.read_mask
        self.masks: np.ndarray | None = None

    def reset(self, seeds: Sequence[int] | np.ndarray) -> Nest:
        """Start new episodes, with one seed for each environment and its spaces."""
        self.ended = [False] * len(self.envs)
        self.last_infos: dict[int, dict[str, float]] = {}
        firsts = []
        for env, seed in zip(self.envs, map(int, seeds), strict=True):
            seed_spaces(env, seed)
            firsts.append(env.reset(seed=seed))
        return self._batch(*zip(*firsts, strict=True))

    def step(self, actions: np.ndarray) -> Step:
        each = (
            actions.tolist() if self.takes_ints else [actions[i, ...] for i in range(len(actions))]
        )
        steps: list[Any] = []
        for env, ended, action in zip(self.envs, self.ended, each, strict=True):
            if ended:
                observation, info = env.reset()
                steps.append((observation, 0.0, False, False, info))
            else:
                steps.append(env.step(action))
        observations, paid, terminated, truncated, infos = zip(*steps, strict=True)
        outcomes = read_outcomes(paid, terminated, truncated, len(steps))
        self.ended = (outcomes[1] | outcomes[2]).tolist()
        self.last_infos = {i: numbers_in(infos[i]) for i, ended in enumerate(self.ended) if ended}
        return self._batch(observations, infos), *outcomes

    def call(self, name: str, *args: Any) -> list[Any]:
        """Call a method of each environment, through its wrappers."""
        return [env.get_wrapper_attr(name)(*args) for env in self.envs]

    def close(self) -> None:
        self.closing.close()

    def _batch(self, observations: Any, infos: Any) -> Nest:
        """Join the copies' observations into ``[N, ...]`` at each leaf, and read their masks."""
        if self.read_mask is not None:
            self.masks = self.read_mask.find_all(self.envs, self.ended, observations, infos)
        return nested.map_leaves(
            lambda leaf, dtype, *values: read_leaf(leaf, dtype, values),
            self.read.layout,
            self.read.dtypes,
            *observations,
        )
