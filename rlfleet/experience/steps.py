"""The data that a worker sends to the learner: arrays of steps, inside a fragment."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlfleet import nested
from rlfleet.experience.frames import SharedFrames
from rlfleet.models.normalizer import Moments
from rlfleet.nested import Nest


class Steps(NamedTuple):
    """``T`` steps of ``B`` environments, as arrays or as tensors.

    The step after the end of an episode only resets the environment. We call it a *filler step*:
    its action is ignored, and no loss may learn from it.

    Attributes:
        obs: ``[T + 1, B, ...]`` at each leaf, as the policy saw them, so after normalisation.
            Step ``t`` acts on row ``t`` and produces row ``t + 1``. With ``share_frames``, they
            have a compact form, which ``np.asarray``, :func:`join` and ``to_device`` expand.
        actions: ``[T, B, ...]``.
        log_probs: ``[T, B]``, under the behaviour policy. Empty if its actor gives none.
        rewards: ``[T, B]``.
        terminated: ``[T, B]``. The episode ended, and no further reward follows.
        truncated: ``[T, B]``. The episode was cut short, for example by a time limit.
        valid: ``[T, B]``. False on filler steps.
        extras: A dict of what the actor stored with each step, ``[T, B, ...]`` at each leaf.
    """

    obs: Nest
    actions: Any
    log_probs: Any
    rewards: Any
    terminated: Any
    truncated: Any
    valid: Any
    extras: dict[str, Nest] = {}


def join(parts: Sequence[Steps]) -> Steps:
    """Make one batch from the steps of several fragments, by joining them along ``B``."""
    return nested.map_leaves(np.asarray, join_compactly(parts))


def join_compactly(parts: Sequence[Steps]) -> Steps:
    """Do as :func:`join` does, but leave shared frames for the learner's device to expand."""

    def concatenate(*arrays: Any) -> Any:
        if all(isinstance(array, SharedFrames) for array in arrays):
            return SharedFrames.concatenate(arrays)
        return np.concatenate(arrays, 1)

    return parts[0] if len(parts) == 1 else nested.map_leaves(concatenate, *parts)


def rows(steps: Nest) -> Nest:
    """Reshape every leaf from ``[T, B, ...]`` to ``[T * B, ...]``."""
    return nested.map_leaves(lambda x: x.reshape(-1, *x.shape[2:]), steps)


def flat_extras(batch: Steps) -> dict[str, Nest]:
    """The extras as rows. A recurrent network also needs ``valid``, to find the episode starts."""
    extras = rows(batch.extras)
    return extras | {"valid": batch.valid} if "state" in extras else extras


@dataclass
class Fragment:
    """The result of one call to a worker: some steps, and statistics of those steps alone.

    Attributes:
        steps: The :class:`Steps`. With ``aggregators``, they are fetched only if you read this.
        version: The version of the snapshot that chose the actions.
        env_steps: How many steps it holds, without the filler steps.
        episode_returns: The returns of the episodes that ended in it.
    """

    steps: Steps
    version: int
    env_steps: int
    episode_returns: list[float]
    obs_moments: list[Moments | None] | None = None  # of the raw observations, if normalised
    return_moments: Moments = Moments()  # of the discounted returns, which set the reward scale
    episode_lengths: list[int] = field(default_factory=list)
    episode_infos: list[dict[str, float]] = field(default_factory=list)
    episode_eras: list[int] = field(default_factory=list)  # Snapshot.era as each one began
    parcel: Any = None  # holds the steps while they are on their way to an aggregator

    if not TYPE_CHECKING:  # otherwise a type checker would accept any misspelt attribute

        def __getattr__(self, name: str) -> Any:
            if name != "steps":
                raise AttributeError(f"A Fragment has no attribute {name!r}.")
            self.steps = self.parcel.open()
            return self.steps
