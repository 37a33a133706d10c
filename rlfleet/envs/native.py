"""A vector environment or a batched simulator, which steps all its copies itself."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlfleet import nested
from rlfleet.envs import infos
from rlfleet.envs.conversions import to_tensor
from rlfleet.envs.copies import close_vector, seed_copies
from rlfleet.envs.masks import KEY, NO_MASK, MaskReader
from rlfleet.envs.reading import Step, read_outcomes
from rlfleet.envs.spaces import ObservationReader
from rlfleet.errors import BadInput
from rlfleet.nested import Nest

DECLARE = (
    'Set its metadata["autoreset_mode"] to the gymnasium.vector.AutoresetMode that it follows.'
)


def unwrapped(envs: Any) -> Any:
    return getattr(envs, "unwrapped", envs)


def is_envpool(envs: Any) -> bool:
    return hasattr(unwrapped(envs), "all_env_ids")  # its classes are generated, with no common base


def autoreset_mode(envs: Any) -> AutoresetMode:
    """Return the mode that a vector environment declares. A wrong guess would go unnoticed."""
    name = type(envs).__name__
    try:
        mode = AutoresetMode(getattr(envs, "metadata", {}).get("autoreset_mode"))
    except ValueError:
        raise BadInput(
            f"{name} does not say when it resets a copy whose episode has ended. {DECLARE}"
        ) from None
    built_with = getattr(
        envs, "autoreset_mode", None
    )  # a wrapper may change the mode, and has none
    if isinstance(built_with, AutoresetMode) and built_with != mode:
        raise BadInput(f"{name} declares {mode}, but it was made with {built_with}. {DECLARE}")
    return mode


class NativeEnvs:
    """Gives a vector environment the interface that :mod:`rlfleet.envs.vector` describes.

    Args:
        envs: The vector environment.
        observation_space: The observation space of one copy.
        read_mask: The reader of its action masks, if the run uses them.
        follows_reset_mask: Whether it is known to reset only the copies in a ``reset_mask``.
            Otherwise, such a reset must leave the other copies' observations as they were.
    """

    def __init__(
        self,
        envs: Any,
        observation_space: Any,
        read_mask: MaskReader | None,
        follows_reset_mask: bool = False,
    ) -> None:
        self.envs = envs
        self.mode = autoreset_mode(envs)
        self.resets_at_once = self.mode != AutoresetMode.NEXT_STEP
        self.read = ObservationReader(observation_space)
        self.read_mask = read_mask
        self.follows_reset_mask = follows_reset_mask
        self.masks: Any = None
        self.last_infos: dict[int, dict[str, float]] = {}

    def reset(self, seeds: Sequence[int] | np.ndarray) -> Nest:
        """Start new episodes. A vector environment takes one seed, so only the first is used."""
        seed = int(seeds[0])
        seed_copies(self.envs, seed)
        # EnvPool takes its seed when it is made, and warns about any other.
        raw, info = self.envs.reset(seed=None if is_envpool(self.envs) else seed)
        self.observations = self.read.batch(raw)
        self.device = infos.device_of(raw, self.read.layout)
        self.last_infos = {}
        self._read_masks(raw, info, np.ones(len(seeds), bool))
        return self.observations

    def step(self, actions: np.ndarray) -> Step:
        given = actions if self.device is None else to_tensor(actions, self.device)
        raw, rewards, terminated, truncated, info = self.envs.step(given)
        rewards, terminated, truncated = read_outcomes(rewards, terminated, truncated, len(actions))
        ended = terminated | truncated
        before = self.observations
        self.observations = self.reached = self.read(raw)
        if self.read_mask is not None:
            self._read_masks(raw, info, ~ended | (self.mode == AutoresetMode.SAME_STEP))
        if np.count_nonzero(ended):
            self._end_episodes(ended, raw, infos.as_dict(info), before)
        else:
            self.last_infos = {}
        return self.observations, rewards, terminated, truncated

    def call(self, name: str, *args: Any) -> list[Any]:
        """Call a method of the vector environment itself if it has one, or else of each copy."""
        for layer in self._layers():
            if hasattr(layer, name):
                return [getattr(layer, name)(*args)]
        inner = unwrapped(self.envs)
        # Ask first, because any error ends the subprocesses of an AsyncVectorEnv.
        if not hasattr(inner, "call") or not all(inner.call("has_wrapper_attr", name)):
            raise AttributeError(f"Neither {type(inner).__name__} nor its copies have {name!r}")
        return list(inner.call(name, *args))

    def close(self) -> None:
        close_vector(self.envs)

    def _layers(self) -> Iterator[Any]:
        layer = self.envs
        while layer is not None:
            yield layer
            layer = vars(layer).get("env")

    def _end_episodes(self, ended: np.ndarray, raw: Any, info: Any, before: Nest) -> None:
        """Read the last ``info`` of the copies that ``ended`` ``[N]``, and follow the mode."""
        rows = ended.nonzero()[0]
        copies = rows.tolist()
        if not self.resets_at_once and not self.last_infos.keys().isdisjoint(copies):
            raise self._other_mode("a copy ended an episode at the step that should only reset it")
        self.last_infos = {index: {} for index in copies}
        same_step = self.mode == AutoresetMode.SAME_STEP
        finals = None
        if info:
            numbers = infos.last_numbers(info, rows, len(ended))
            self.last_infos = dict(zip(copies, numbers, strict=True))
            stand_in = before if same_step else self.observations
            finals = infos.final_observations(info, rows, self.read, raw, stand_in)
        if same_step:
            # With no final observation, a time limit bootstraps from the one before it.
            finals = select(before, rows) if finals is None else finals
            self.reached = _replaced(self.observations, rows, finals)
        elif finals is not None and not equal(finals, select(self.observations, rows)):
            raise self._other_mode('it reset a copy at once, and gave info["final_obs"]')
        elif self.mode == AutoresetMode.DISABLED:
            self._reset_some(ended)

    def _reset_some(self, ended: np.ndarray) -> None:
        raw, info = self.envs.reset(options={"reset_mask": ended.copy()})
        after = self.read(raw)
        others = ~ended
        if not (
            self.follows_reset_mask or equal(select(after, others), select(self.reached, others))
        ):
            raise BadInput(
                f"{type(self.envs).__name__} has autoreset disabled, but its reset changed copies "
                'outside options["reset_mask"], which would join their episodes. Reset only the '
                "copies in that mask, and return the current observations of the others."
            )
        self.observations = nested.where(ended, after, self.reached)
        self._read_masks(raw, info, ended, self.masks)

    def _other_mode(self, evidence: str) -> BadInput:
        return BadInput(
            f"{type(self.envs).__name__} declares {self.mode}, but {evidence}. {DECLARE}"
        )

    def _read_masks(self, raw: Any, info: Any, rows: np.ndarray, others: Any = None) -> None:
        """Read the masks of ``rows`` ``[N]``. The rest keep ``others``, or allow every action."""
        if (read := self.read_mask) is None:
            return
        self.masks = np.tile(read.everything, (len(rows), 1)) if others is None else others
        if rows.any():
            self.masks[rows] = read.batch(self._find_masks(raw, info), rows.nonzero()[0])

    def _find_masks(self, raw: Any, info: Any) -> Any:
        for place in (raw, infos.as_dict(info)):
            if isinstance(place, Mapping) and KEY in place:
                return place[KEY]
        try:
            masks = self.call("action_masks")
        except AttributeError as error:
            raise BadInput(NO_MASK) from error
        one_call_gave_all = any(hasattr(layer, "action_masks") for layer in self._layers())
        return masks[0] if one_call_gave_all else masks


def equal(first: Nest, second: Nest) -> bool:
    """Whether two nests of arrays are the same. A NaN is reported elsewhere."""
    pairs = zip(nested.leaves(first), nested.leaves(second), strict=True)
    return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def select(batch: Nest, rows: np.ndarray) -> Nest:
    return nested.map_leaves(lambda leaf: leaf[rows], batch)


def _replaced(batch: Nest, rows: np.ndarray, values: Nest) -> Nest:
    """Return a copy of ``batch`` ``[N, ...]``, with ``values`` ``[K, ...]`` in ``rows`` ``[K]``."""
    result = nested.map_leaves(np.copy, batch)
    for leaf, new in zip(nested.leaves(result), nested.leaves(values), strict=True):
        leaf[rows] = new
    return result
