"""Reads action masks, which say which actions are legal."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlfleet import nested
from rlfleet.envs.conversions import to_numpy
from rlfleet.envs.spaces import categories
from rlfleet.errors import BadInput

KEY = "action_mask"
NO_MASK = (
    f"action_mask is set, but the environment gave no mask. Put one in observation[{KEY!r}] or "
    f"info[{KEY!r}], in both reset and step, or give it a method action_masks()."
)


class MaskReader:
    """Converts any documented form of mask to a row of booleans, with an entry for each choice.

    The choices of a MultiDiscrete are concatenated. Each switch of a MultiBinary has two entries:
    whether it may be off, and whether it may be on.
    """

    def __init__(self, action_space: Any) -> None:
        self.space = action_space
        self.binary = isinstance(action_space, spaces.MultiBinary)
        self.sizes = [2] * spaces.flatdim(action_space) if self.binary else categories(action_space)
        if not self.sizes:
            raise BadInput(
                f"action_mask needs discrete actions, but the action space is {action_space}."
            )
        self.width = sum(self.sizes)
        self.starts = np.cumsum([0, *self.sizes[:-1]])
        self.everything = np.ones(self.width, bool)

    def find(self, env: Any, observation: Any, info: Any) -> np.ndarray:
        """Return the current mask ``[choices]`` of an episode that is not over."""
        for place in (observation, info):
            if isinstance(place, Mapping) and KEY in place:
                return self(place[KEY])
        if env.has_wrapper_attr("action_masks"):
            return self(env.get_wrapper_attr("action_masks")())
        raise BadInput(NO_MASK)

    def find_all(self, envs: Any, ended: Any, observations: Any, infos: Any) -> np.ndarray:
        """Return the masks ``[N, choices]`` of plain environments. One that ended allows all."""
        copies = zip(ended, envs, observations, infos, strict=True)
        return np.array([self.everything if over else self.find(*rest) for over, *rest in copies])

    def __call__(self, mask: Any) -> np.ndarray:
        return self._legal(_flat(mask)[None])[0]

    def batch(self, masks: Any, rows: np.ndarray) -> np.ndarray:
        """Return ``[K, choices]`` for ``rows`` ``[K]`` of a list or a batch of masks."""
        if isinstance(masks, list):
            return np.array([self(masks[row]) for row in rows])
        parts = [np.asarray(to_numpy(part))[rows] for part in nested.leaves(masks)]
        if parts[0].dtype == object:  # Gymnasium keeps tuples and tensors in an array of objects
            return np.array([self(mask) for mask in parts[0]])
        return self._legal(np.concatenate([part.reshape(len(rows), -1) for part in parts], 1))

    def _legal(self, masks: np.ndarray) -> np.ndarray:
        """Check flattened masks ``[K, entries]``, and return booleans ``[K, choices]``."""
        legal = masks != 0
        numeric = masks.dtype.kind in "biuf"
        if not numeric or (legal != masks).any():
            wrong = masks[(legal != masks).any(1).argmax() if numeric else 0].tolist()
            raise BadInput(f"An action mask holds 1 for legal and 0 for illegal, not {wrong}.")
        if self.binary and legal.shape[1] == len(self.sizes):  # the short form, where off is legal
            legal = np.stack([np.ones_like(legal), legal], 2).reshape(len(legal), -1)
        if legal.shape[1] != self.width:
            raise BadInput(
                f"The action mask has {legal.shape[1]} entries, but {self.space} needs "
                f"{self.width}."
            )
        possible = np.logical_or.reduceat(legal, self.starts, 1)
        if not possible.all():
            raise BadInput(
                f"The action mask {masks[possible.all(1).argmin()].tolist()} leaves no legal "
                "action, in an episode that is not over. End the episode there, or add an action "
                "that does nothing."
            )
        return legal

    def first_legal(self, mask: np.ndarray) -> Any:
        """Return an action that ``mask`` ``[choices]`` allows, ready for ``env.step``."""
        picks = np.array([part.argmax() for part in np.split(mask, self.starts[1:])])
        action = picks.reshape(self.space.shape) + getattr(self.space, "start", 0)
        return int(action) if not self.space.shape else action.astype(self.space.dtype)


def _flat(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and mask and hasattr(mask[0], "__len__"):  # sizes may differ
        return np.concatenate([_flat(part) for part in mask])
    return np.asarray(to_numpy(mask)).ravel()
