"""Cutting a batch into minibatches: of single steps, of sequences, or of whole columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rlfleet import nested
from rlfleet.experience.steps import Steps


def sequences(shape: tuple[int, ...], length: int) -> np.ndarray:
    """The row numbers ``[S, length]`` of consecutive steps, in a flattened ``[T, B]`` batch."""
    return np.arange(shape[0] * shape[1]).reshape(shape).T.reshape(-1, length)


def pick(samples: Any, index: Any) -> Any:
    """The rows ``index`` ``[N]``, or the rows of the sequences ``[S, length]``, time-major."""
    flat = index if index.ndim == 1 else index.T.flatten()
    part = nested.map_leaves(lambda x: x.index_select(0, flat), samples)
    if index.ndim == 2:
        part.extras["valid"] = part.extras["valid"].view(index.T.shape)
    return part


def single_steps(batch: Steps) -> Steps:
    """The same steps, rearranged into columns that are one step long: ``[1, T * B]``."""
    flat = nested.map_leaves(lambda x: x.flatten(0, 1)[None], batch._replace(obs=()))
    # Two overlapping views would save this copy, but index_select would then make it every time.
    pairs = nested.map_leaves(lambda x: torch.stack([x[:-1], x[1:]]).flatten(1, 2), batch.obs)
    return flat._replace(obs=pairs)


def columns(batch: Steps, order: Any, count: int) -> Iterator[Steps]:
    """Split a batch into ``count`` batches of whole columns, taken in this ``order`` ``[B]``."""
    for index in order.tensor_split(min(count, len(order))):
        yield nested.map_leaves(lambda x, index=index: x.index_select(1, index), batch)


def real_steps(minibatch: Any) -> float:
    """How many steps of a minibatch are not filler steps. Plain rows contain no filler steps."""
    valid = getattr(minibatch, "valid", getattr(minibatch, "extras", {}).get("valid"))
    return len(nested.leaves(minibatch)[0]) if valid is None else float(valid.sum())
