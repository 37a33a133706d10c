"""Private copies of the global random number generators."""

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]


_WITHOUT_TORCH = [
    Generator(random.getstate, random.setstate, random.seed),
    Generator(np.random.get_state, np.random.set_state, np.random.seed),
]


class PrivateRandomness:
    """Inside ``with``, the global generators of Python, NumPy and torch follow ``seed``.

    Environments and models often draw from those generators. Swapping their states in and out
    makes such code repeatable, and leaves the rest of the program's random numbers undisturbed.
    """

    def __init__(self, seed: Any) -> None:
        self.number = _as_number(seed)
        self.states: list[Any] = []

    def __enter__(self) -> None:
        self.generators = global_generators()
        self.outside = [generator.get_state() for generator in self.generators]
        for generator, state in zip(self.generators, self.states, strict=False):
            generator.set_state(state)
        # This is the first use, or torch or a GPU has come into use since the last.
        for generator in self.generators[len(self.states) :]:
            generator.seed(self.number)

    def __exit__(self, *exception: object) -> None:
        self.states = [generator.get_state() for generator in self.generators]
        for generator, state in zip(self.generators, self.outside, strict=True):
            generator.set_state(state)


def global_generators() -> list[Generator]:
    """Those of Python and NumPy, then torch's for the CPU and each GPU, once they are in use."""
    torch = sys.modules.get("torch")  # most workers never import it
    of_torch = [torch.default_generator, *torch.cuda.default_generators] if torch else []
    return _WITHOUT_TORCH + [Generator(g.get_state, g.set_state, g.manual_seed) for g in of_torch]


def seed_global_generators(seed: Any) -> None:
    number = _as_number(seed)
    for generator in global_generators():
        generator.seed(number)


def _as_number(seed: Any) -> int:
    return int(np.random.default_rng(seed).integers(2**32))
