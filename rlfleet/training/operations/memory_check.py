"""Estimating the memory of a run, so that settings which cannot fit are refused at the start."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import flatdim

from rlfleet import nested
from rlfleet.envs.source import EnvSource
from rlfleet.envs.spaces import LEAVES, image_shape, layout_of, travel_dtype
from rlfleet.errors import BadInput
from rlfleet.models.acting import Policy
from rlfleet.training.config import Config
from rlfleet.training.core import AlgorithmCore, StepsHeld
from rlfleet.training.hardware import memory_limits, usable_cpus

ENV_BYTES = 5_000  # about what one of Gymnasium's smallest environments takes, with its wrappers


class MemoryCheck:
    """Compares a run's needs with the memory that there was before it had allocated anything.

    Args:
        held: The bytes that the process already holds for this run, as after reading a checkpoint.
    """

    def __init__(self, held: int = 0) -> None:
        self.limit, self.description = min(memory_limits(held))

    def of_environments(self, config: Config) -> None:
        self._require(_environment_needs(config))

    def of_network(self, core: AlgorithmCore) -> None:
        self._require(network_needs(core.source, core.config.hidden, core.recurrent_width()))

    def of_steps(self, core: AlgorithmCore) -> None:
        needs = {}
        if held := core.steps_held():
            core.initial_policy.load(core.snapshot())
            needs = step_needs(held, core.source, core.initial_policy, core.config.hidden)
        self._require(needs | _environment_needs(core.config))

    def _require(self, needs: Mapping[str, float]) -> None:
        """``needs`` maps the words for a setting to bytes."""
        total = sum(needs.values())
        if total > self.limit:
            largest = max(needs, key=needs.__getitem__)
            raise BadInput(
                f"{largest} needs {needs[largest] / 1e9:,.1f} GB, of {total / 1e9:,.1f} GB in all, "
                f"but {self.description} {self.limit / 1e9:,.1f} GB of memory. Lower it."
            )


def _environment_needs(config: Config) -> dict[str, float]:
    local_workers = min(max(config.workers, 1), usable_cpus())
    return {"envs_per_worker": ENV_BYTES * config.envs_per_worker * local_workers}


def network_needs(source: EnvSource, hidden: Sequence[int], memory_size: int) -> dict[str, float]:
    """The default network, with its gradient, its optimiser's state and its snapshots."""
    leaves = nested.leaves(layout_of(source.observation_space))
    inputs = sum(flatdim(leaf) for leaf in leaves if not image_shape(leaf))
    outputs = flatdim(source.action_space) if isinstance(source.action_space, LEAVES) else 0
    widths = [inputs + memory_size, *hidden, outputs]
    weights = 2 * sum(a * b for a, b in itertools.pairwise(widths)) + 6 * memory_size**2
    images = filter(None, map(image_shape, leaves))
    weights += sum(400 * height * width for _, height, width in images)
    name = f"hidden, with memory_size={memory_size}, {inputs:,} inputs and {outputs:,} outputs,"
    return {name: 6 * 4 * weights}


def step_needs(
    held: Mapping[str, StepsHeld], source: EnvSource, policy: Policy, hidden: Sequence[int]
) -> dict[str, float]:
    """The bytes of the steps that are ``held``, measured on one step that ``policy`` takes."""
    layout = layout_of(source.observation_space)
    obs = nested.map_leaves(lambda leaf: np.zeros((1, *leaf.shape), travel_dtype(leaf)), layout)
    mask: Any = source.read_mask and source.read_mask.everything[None]
    choice = policy.choose(obs, None, None, mask, np.zeros(1, bool))
    arrays = nested.leaves((obs, choice.actions, choice.log_probs, choice.extras))
    stored = 7 + sum(np.asarray(array).nbytes for array in arrays)  # with the reward and 3 flags
    # In a training step: the inputs as floats, and each layer's output and gradient.
    inputs = sum(flatdim(leaf) * (3 if image_shape(leaf) else 1) for leaf in nested.leaves(layout))
    learned = 4 * (inputs + 4 * sum(hidden) + 4 * flatdim(source.action_space))
    return {name: steps.stored * stored + steps.learned * learned for name, steps in held.items()}
