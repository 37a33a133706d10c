"""Observation normalisation, from running means and variances that can be merged exactly."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from rlfleet import nested
from rlfleet.envs.spaces import layout_of, travel_dtype
from rlfleet.nested import Array, Nest, constants

CLIP = 10.0  # in standard deviations
#: A relative standard deviation of at most this is only the rounding error of float32.
ROUNDING = 2 * np.finfo(np.float32).eps


@dataclass(frozen=True)
class Moments:
    """A count, a mean, and the sum of squared deviations from that mean."""

    count: int = 0
    mean: Any = 0.0
    squares: Any = 0.0

    @classmethod
    def of(cls, rows: np.ndarray) -> "Moments":
        """Return the moments of ``rows`` ``[N, ...]`` over its first axis."""
        if len(rows) == 0:
            return cls()
        mean = rows.mean(0, dtype=np.float64)
        return cls(len(rows), mean, np.square(rows - mean).sum(0))

    @property
    def variance(self) -> Any:
        return self.squares / self.count if self.count else 1.0

    @property
    def size(self) -> float:
        """The root mean square, for moments of scalars, or 1 while that is 0."""
        return float(np.sqrt(self.variance + self.mean**2)) or 1.0

    def as_tensors(self) -> dict[str, Any]:
        """The form in which a checkpoint stores these moments."""
        import torch

        mean, squares = (torch.from_numpy(np.array(x)) for x in (self.mean, self.squares))
        return {"count": self.count, "mean": mean, "squares": squares}

    @classmethod
    def from_tensors(cls, saved: dict[str, Any]) -> "Moments":
        return cls(saved["count"], saved["mean"].cpu().numpy(), saved["squares"].cpu().numpy())

    def __add__(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of rows together. The sets must not overlap."""
        count = self.count + other.count
        fraction = other.count / max(count, 1)
        gap = other.mean - self.mean
        between = gap * gap * self.count * fraction
        return Moments(count, self.mean + gap * fraction, self.squares + other.squares + between)


class Normalizer:
    """Standardises each feature of an observation, and clips it to 10 standard deviations.

    A normaliser never changes: new statistics make a new one. It scales the ``Box`` leaves,
    except images of bytes and masks. It matches leaves by position, so give it dict keys in the
    space's order. ``algo.network_inputs`` does that for you.

    Attributes:
        moments: The :class:`Moments` of each leaf, or ``None`` for a leaf that is not scaled.
    """

    def __init__(self, moments: list[Moments | None]) -> None:
        self.moments = moments
        self.scales = [_scale(m) if m else None for m in moments]

    @classmethod
    def empty(cls, layout: Nest) -> "Normalizer":
        """Return a normaliser that has seen nothing, for an observation space or its layout."""
        leaves = nested.named_leaves(layout_of(layout) if isinstance(layout, Space) else layout)
        return cls([Moments() if is_scaled(*leaf) else None for leaf in leaves])

    def __call__(self, observations: Nest) -> Nest:
        """Normalise raw observations, which may be arrays or tensors."""
        if type(observations) is np.ndarray:  # workers call this at every step
            return _standardize(observations, self.scales[0])
        scales = iter(self.scales)
        return nested.map_leaves(lambda x: _standardize(x, next(scales)), observations)

    def updated(self, observations: Nest) -> "Normalizer":
        """Return a normaliser that has also seen raw observations, ``[N, ...]`` at each leaf."""
        return self.merged(self.measure(observations))

    def measure(self, observations: Nest) -> list[Moments | None]:
        """Return the moments of these raw observations alone, ``[N, ...]`` at each leaf."""
        pairs = zip(self.moments, nested.leaves(observations), strict=True)
        return [m and Moments.of(rows) for m, rows in pairs]

    def merged(self, new: list[Moments | None]) -> "Normalizer":
        """Return a normaliser that has also seen the observations that ``new`` was measured on."""
        return Normalizer([a and b and a + b for a, b in zip(self.moments, new, strict=True)])


def _scale(moments: Moments) -> tuple[Any, ...]:
    """Return the mean, what rounding it to float32 loses, and the factor, all in float32."""
    mean, std = np.broadcast_arrays(moments.mean, np.sqrt(moments.variance))
    # A fixed epsilon would flatten a feature whose whole range is tiny, so the limit is relative.
    # The 1e-30 only keeps the factor within the range of float32.
    constant = (std <= ROUNDING * abs(mean)) | (std < 1e-30)
    spread = np.where(constant, np.maximum(abs(mean), 1), std)
    return tuple(np.array([mean, mean - mean.astype(np.float32), 1 / spread], np.float32))


def _standardize(x: Array, scale: tuple[Any, ...] | None) -> Array:
    if scale is None:
        return x
    is_array = isinstance(x, np.ndarray)
    mean, remainder, factor = scale if is_array else constants(scale, x)
    floats = x.astype(np.float32, copy=False) if is_array else x.float()
    scaled = (floats - mean - remainder) * factor
    # On a few rows, NumPy's clip takes twice as long as a minimum and a maximum.
    return np.minimum(np.maximum(scaled, -CLIP), CLIP) if is_array else scaled.clip(-CLIP, CLIP)


def is_scaled(path: str, leaf: Any) -> bool:
    """Every Box is scaled, except images of bytes, and flags that a model may use as a mask."""
    if not isinstance(leaf, Box) or travel_dtype(leaf) != np.float32:
        return False
    flags = leaf.dtype.kind in "biu" or "mask" in path.lower()
    return not (flags and leaf.low.min() >= 0 and leaf.high.max() <= 1 or "action_mask" in path)


def badly_scaled(layout: Nest, observations: Nest) -> str | None:
    """Describe the first leaf of ``observations`` ``[N, ...]`` that is far from unit scale."""
    for (path, leaf), rows in zip(
        nested.named_leaves(layout, "observation"), nested.leaves(observations), strict=True
    ):
        if is_scaled(path, leaf) and rows.size:
            size = np.sqrt(np.square(rows, dtype=np.float64).mean(0).max())
            if size > 50 or 0 < size < 2e-3:
                return f"{path} has values of about {size:.3g}"
    return None


def pack_normalizer(normalizer: Normalizer | None) -> list[Any] | None:
    """Return the form in which a checkpoint stores a normaliser."""
    return None if normalizer is None else [m and m.as_tensors() for m in normalizer.moments]


def unpack_normalizer(saved: list[Any] | None) -> Normalizer | None:
    return Normalizer([m and Moments.from_tensors(m) for m in saved]) if saved else None


def keep_normalizer_with_weights(network: Any) -> None:
    """Make ``network.state_dict()`` carry ``network.observation_normalizer``.

    Weights mean nothing without the normaliser that they were trained with, so copying them from
    one run to another must copy it too. It travels in the state dict's metadata, where torch keeps
    each module's version, so the keys of the state dict are unchanged.
    """
    network.register_state_dict_post_hook(_store_normalizer)
    network.register_load_state_dict_pre_hook(_load_normalizer)


def _store_normalizer(network: Any, weights: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata["normalizer"] = pack_normalizer(network.observation_normalizer)


def _load_normalizer(network: Any, weights: Any, prefix: str, metadata: Any, *rest: Any) -> None:
    if "normalizer" in metadata:
        network.observation_normalizer = unpack_normalizer(metadata["normalizer"])
