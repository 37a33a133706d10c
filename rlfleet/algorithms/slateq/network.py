"""SlateQ's default network, and the wrapper that lets the user's own replace it."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from rlfleet import nested
from rlfleet.algorithms.slateq.acting import (
    NumpyTwoTowers,
    slate_sizes,
    states_and_items,
    two_towers,
)
from rlfleet.envs.spaces import layout_of
from rlfleet.models.custom import (
    ModelFactory,
    TorchForward,
    example_batch,
    in_float32,
    numpy_if_equal,
    require_outputs,
)
from rlfleet.models.forward import Forward
from rlfleet.models.networks import mlp
from rlfleet.nested import Nest

Outputs = tuple[Tensor, Tensor, Tensor]

EMBEDDING = 16  # the number of learned features that are added to an item's own


class TwoTowers(nn.Module):
    """Turns the user and each item into vectors, and scores a pair by their dot product."""

    def __init__(self, layout: Nest, example: Nest, hidden: Sequence[int]) -> None:
        super().__init__()
        self.layout = layout
        state, item = (part.shape[-1] for part in states_and_items(layout, example))
        width = item + EMBEDDING
        self.nets: Any = nn.ModuleDict(
            {
                "embed": mlp([item, EMBEDDING]),
                "gain": mlp([1, 1 + width], last_gain=0.01),
                "value": mlp([state, *hidden, 1 + width], last_gain=0.01),
                "choice": mlp([state, *hidden, width], last_gain=0.01),
            }
        )

    def forward(self, observations: Nest, shown: Tensor | None = None) -> Outputs:
        states, items = states_and_items(self.layout, observations)
        if shown is not None:
            items = items.gather(1, shown[..., None].expand(-1, -1, items.shape[2]))
        return two_towers(self.nets, states, items)


class ItemValues(nn.Module):
    """Maps observations ``[N, ...]`` to baselines ``[N]``, and gains and logits ``[N, C]``.

    The baseline is the value of no click, and a click on an item is worth the baseline plus that
    item's gain. A logit is the log of the odds of that click against no click.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        hidden: Sequence[int] = (64,),
        model: ModelFactory | None = None,
    ) -> None:
        super().__init__()
        count, _ = slate_sizes(observation_space, action_space)
        self.layout = layout_of(observation_space)
        example = nested.to_device(example_batch(self.layout), "cpu")
        if model is None:
            self.model: nn.Module = TwoTowers(self.layout, example, hidden)
        else:
            self.model = model(observation_space, action_space)
            require_outputs(
                self.model,
                [example],
                [(baselines, [3, count], [3, count]) for baselines in ([3], [3, 1])],
                f"a triple, for SlateQ: baselines [N], gains [N, {count}] and click logits "
                f"[N, {count}]",
            )

    def forward(self, observations: Nest, shown: Tensor | None = None) -> Outputs:
        """With slates ``shown`` ``[N, K]``, return the gains and logits of only those items."""
        if type(self.model) is TwoTowers:  # it scores items one by one, so it can skip the rest
            return self.model(observations, shown)
        baselines, gains, logits = in_float32(self.model(observations))
        if shown is not None:
            gains = gains.gather(1, shown)
            logits = logits.gather(1, shown)
        return baselines.reshape(-1), gains, logits

    def for_workers(self) -> Forward:
        """Return a copy for workers: in NumPy for the unchanged default model, or else in torch."""
        build = functools.partial(NumpyTwoTowers, self.layout)
        return numpy_if_equal(TorchForward(self), build, (ItemValues, TwoTowers), self.layout)
