"""The spaces that SlateQ expects, and how a worker chooses slates. This module needs no torch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from rlfleet import nested
from rlfleet.algorithms.slateq import slates
from rlfleet.envs.spaces import byte_scale, categories, layout_of
from rlfleet.errors import BadInput, NotFinite
from rlfleet.models.acting import Snapshot
from rlfleet.models.distributions import Rng
from rlfleet.models.forward import Forward, NumpyMLP, Weights
from rlfleet.nested import Array, Nest, cast, one_hot

EXPECTED = """SlateQ expects, for slates of K items from C candidates:
  action_space = MultiDiscrete([C] * K)
  observation_space = Dict(
      user=Dict(...),        # any features of the user
      candidates=Dict(...),  # features of the items: every leaf has the shape [C, ...]
      response=Dict(click=MultiBinary(K), ...),  # the slot of the last slate that was clicked
  )"""


def slate_sizes(observation_space: Any, action_space: Any) -> tuple[int, int]:
    """Check that the spaces are a recommender's, and return the numbers of candidates and slots."""

    def require(condition: Any, fault: str) -> None:
        if not condition:
            raise BadInput(f"{fault}. {EXPECTED}")

    layout = layout_of(observation_space)
    found = list(layout) if isinstance(layout, dict) else [type(observation_space).__name__]
    require(set(found) == {"user", "candidates", "response"}, f"The observation holds {found}")
    counts = categories(action_space)
    from_zero = len(set(counts)) == 1 == len(action_space.shape) and not action_space.start.any()
    require(from_zero and len(counts) <= counts[0], f"The action space is {action_space}")
    count = counts[0]
    size = len(counts)
    require(nested.leaves(layout["candidates"]), "The candidates have no features")
    for path, leaf in nested.named_leaves(layout["candidates"], "observation['candidates']"):
        require(leaf.shape[:1] == (count,), f"{path} has the shape {leaf.shape}, with C = {count}")
    click = layout["response"].get("click") if isinstance(layout["response"], dict) else None
    fault = f"observation['response']['click'] is {click or 'missing'}, with K = {size}"
    require(getattr(click, "shape", None) == (size,), fault)
    return count, size


def features(layout: Nest, observations: Nest, axes: int) -> Array:
    """Flatten each leaf after its first ``axes`` axes, one-hot encode, and concatenate them."""

    def encode(leaf: Any, x: Array) -> Array:
        if sizes := categories(leaf):
            x = one_hot(x.reshape(*x.shape[:axes], -1), [max(sizes)] * math.prod(x.shape[axes:]))
        elif scale := byte_scale(leaf):
            x = x * scale
        return cast(x, np.float32).reshape(*x.shape[:axes], -1)

    parts = nested.leaves(nested.map_leaves(encode, layout, observations))
    return parts[0] if len(parts) == 1 else nested.library(parts[0]).concatenate(parts, axis=-1)


def states_and_items(layout: Nest, observations: Nest) -> tuple[Array, Array]:
    """Return the features of each user ``[N, S]``, and of their candidates ``[N, C, I]``."""
    state = {key: layout[key] for key in ("user", "response")}
    items = features(layout["candidates"], observations["candidates"], 2)
    return features(state, observations, 1), items


def two_towers(
    nets: Mapping[str, Callable[[Array], Array]], states: Array, items: Array
) -> tuple[Array, Array, Array]:
    """Run the default model on ``states`` ``[N, S]`` and ``items`` ``[N, C, I]``.

    It takes arrays or tensors, and returns baselines ``[N]``, and gains and logits ``[N, C]``.
    """
    xp = nested.library(items)
    width = items.shape[-1]
    value = nets["value"](states)
    shared = nets["gain"](xp.ones_like(states[:1, :1]))
    # A gain has a part that all users share and a personal part. The personal part has many more
    # weights to fill with noise, so a learned factor keeps it small unless the data supports it.
    personal = xp.exp((5 * shared[:, :1] - 2.5).clip(max=0.5))
    appeal = shared[:, 1:] + personal * value[:, 1:]
    queries = xp.stack([appeal, nets["choice"](states)], 1)
    # An item's vector is its own features, then learned ones. Joining them would cost a copy.
    own = items.swapaxes(1, 2)
    learned = nets["embed"](items).clip(min=0).swapaxes(1, 2)
    scores = queries[..., :width] @ own + queries[..., width:] @ learned
    # Values differ far more between states than between items, so the baseline is scaled up.
    return 10 * value[:, 0], scores[:, 0], scores[:, 1]


class NumpyTwoTowers:
    """A NumPy copy of the default model."""

    def __init__(self, layout: Nest, weights: Weights) -> None:
        names = ("embed", "gain", "value", "choice")
        self.layout = layout
        self.nets = {name: NumpyMLP(weights, f"model.nets.{name}.") for name in names}

    def __call__(self, observations: Nest) -> tuple[Array, Array, Array]:
        return two_towers(self.nets, *states_and_items(self.layout, observations))


def odds(logits: Array) -> Array:
    """Return each item's odds against no click, clipped so that float32 can sum them."""
    return nested.library(logits).exp(logits.clip(-20, 20))


@dataclass
class SlateActor:
    """Shows the slate optimiser's slate, or a random one with probability ``epsilon``."""

    forward: Forward
    action_space: spaces.MultiDiscrete
    optimizer: str
    final_epsilon: float
    epsilon_steps: int
    epsilon: float = 1.0

    def load(self, snapshot: Snapshot) -> None:
        self.forward.load(snapshot.weights)
        self.optimizer = snapshot.settings.get("serving_slates", self.optimizer)
        self.final_epsilon = snapshot.settings.get("epsilon", self.final_epsilon)
        self.epsilon_steps = snapshot.settings.get("epsilon_steps", self.epsilon_steps)
        progress = min(1, snapshot.env_steps / self.epsilon_steps) if self.epsilon_steps else 1
        self.epsilon = 1 + progress * (self.final_epsilon - 1)

    def act(self, observations: Nest, rng: Rng | None) -> tuple[np.ndarray, None]:
        _, gains, logits = outputs = self.forward(observations)
        if not np.isfinite(gains).all() or np.isnan(logits).any():
            raise NotFinite("The model's output is NaN or infinite.")
        chosen = self._best(outputs).copy()
        if rng is not None:
            exploring = rng.random(len(chosen)) < self.epsilon
            shuffled = rng.random((exploring.sum(), gains.shape[1])).argsort()
            chosen[exploring] = shuffled[:, : chosen.shape[1]]
        return chosen, None

    def to_env(self, actions: Array) -> Array:
        return cast(actions, self.action_space.dtype)

    def greedy(self, outputs: Any, masks: None) -> Array:
        """Return the environment's slates ``[N, K]``. An export calls this with tensors."""
        return self.to_env(self._best(outputs))

    def _best(self, outputs: Any) -> Array:
        _, gains, logits = outputs
        return slates.OPTIMIZERS[self.optimizer](odds(logits), gains, len(self.action_space))
