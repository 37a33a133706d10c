"""Choosing the best slate from the values of its items (Ie et al., 2019, arXiv 1905.12767).

Everything is relative to no click. A user picks item ``i`` of a slate with odds ``weights[i]``
against picking nothing, and that click is worth ``gains[i]`` more than no click.

Workers pass NumPy arrays, and the learner passes tensors on any device. ``weights`` and ``gains``
are ``[..., candidates]``, and a slate is ``[..., size]`` distinct indices.
"""

from collections.abc import Callable

import numpy as np

from rlfleet.errors import BadInput
from rlfleet.nested import Array, library

# Each round of `exact` at least quarters a bound on its error, so this many leave only rounding.
ROUNDS = 32


def take(values: Array, slate: Array) -> Array:
    """Return the entries of ``values`` ``[..., candidates]`` that ``slate`` lists."""
    if isinstance(values, np.ndarray):
        return np.take_along_axis(values, slate, -1)
    return values.gather(-1, slate)


def value(weights: Array, gains: Array, slate: Array) -> Array:
    """Return the expected gain ``[...]`` from showing ``slate``."""
    shown = take(weights, slate)
    return (shown * take(gains, slate)).sum(-1) / (1 + shown.sum(-1))


def top_k(weights: Array, gains: Array, size: int) -> Array:
    """Return the items with the largest ``weights * gains``, ignoring that they compete.

    The authors' code ranks by ``weights * Q``, where ``Q`` is the whole value of a click. This
    subtracts the value of no click from ``Q`` first, so that the slate does not change when a
    constant is added to every value. To get their ranking, pass ``Q`` as ``gains``.
    """
    _check(weights, gains, size)
    return _largest(weights * gains, size)


def greedy(weights: Array, gains: Array, size: int) -> Array:
    """Fill one slot at a time, with the item that adds the most value to the slate so far."""
    _check(weights, gains, size)
    xp = library(weights)
    worth = weights * gains
    places = xp.ones_like(weights, dtype=xp.int64).cumsum(-1) - 1
    numerator = worth
    denominator = 1 + weights
    picks = []
    for _ in range(size):
        pick = _largest(numerator / denominator, 1)
        numerator = xp.where(places == pick, -xp.inf, numerator + take(worth, pick))
        denominator = denominator + take(weights, pick)
        picks.append(pick)
    return xp.concatenate(picks, axis=-1)


def exact(weights: Array, gains: Array, size: int) -> Array:
    """Return the best of all slates, by Dinkelbach's method, without enumerating them.

    A slate is worth more than ``v`` exactly when ``weights * (gains - v)`` sums to more than ``v``
    over its items. Sorting maximises that sum, so it finds a better slate if there is one.
    """
    slate = top_k(weights, gains, size)
    best = value(weights, gains, slate)
    # Asking a GPU whether to stop would make it wait, and an exported graph cannot ask.
    may_stop = isinstance(weights, np.ndarray) or (
        weights.device.type == "cpu" and not library(weights).compiler.is_compiling()
    )
    for _ in range(ROUNDS):
        slate = _largest(weights * (gains - best[..., None]), size)
        found = value(weights, gains, slate)
        if may_stop and not (found > best).any():
            break
        best = library(weights).maximum(found, best)
    return slate


OPTIMIZERS: dict[str, Callable[[Array, Array, int], Array]] = {
    "top_k": top_k,
    "greedy": greedy,
    "exact": exact,
}


def _largest(scores: Array, count: int) -> Array:
    if isinstance(scores, np.ndarray):
        return (-scores).argsort(-1)[..., :count]
    return scores.topk(count).indices


def _check(weights: Array, gains: Array, size: int) -> None:
    if weights.shape != gains.shape:
        raise BadInput(
            f"weights has shape {tuple(weights.shape)} and gains {tuple(gains.shape)}, "
            "but both must be [..., candidates]."
        )
    if not 1 <= size <= weights.shape[-1]:
        raise BadInput(f"size is {size}, but must be from 1 to the {weights.shape[-1]} candidates.")
