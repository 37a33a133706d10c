"""Functions over arrays and tensors, and over nested structures (pytrees) of them.

A nest is made of dicts, tuples, named tuples and lists. Workers compute with NumPy and the learner
with torch, so the functions here take either.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

Nest = Any
Array = Any  # np.ndarray or torch.Tensor

SCALARS = (str, int, float, bool, type(None))


def map_leaves(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply ``function`` to each leaf of ``nest``, with the matching leaves of ``others``."""
    if isinstance(nest, np.ndarray):  # checked first, because workers call this at every step
        return function(nest, *others)
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, nest[key], *(o[key] for o in others)) for key in nest}
    if isinstance(nest, tuple | list):
        items = [map_leaves(function, *group) for group in zip(nest, *others, strict=True)]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return function(nest, *others)


def named_leaves(nest: Nest, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with the expression that reaches it, such as ``name['user'][0]``."""
    if isinstance(nest, Mapping | tuple | list):
        for key, item in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from named_leaves(item, f"{name}[{key!r}]")
    else:
        yield name, nest


def leaves(nest: Nest) -> list[Any]:
    """Return the leaves, in the order that :func:`map_leaves` visits them."""
    found: list[Any] = []
    map_leaves(found.append, nest)
    return found


def stack(nests: Sequence[Nest]) -> Nest:
    """Stack matching arrays along a new first axis."""
    return map_leaves(lambda *arrays: np.array(arrays), *nests)


def concatenate(nests: Sequence[Nest], axis: int = 0) -> Nest:
    """Join matching arrays along ``axis``."""
    if len(nests) == 1:
        return nests[0]
    return map_leaves(lambda *arrays: np.concatenate(arrays, axis), *nests)


def where(rows: Any, nest: Nest, other: Nest) -> Nest:
    """At every leaf, take the rows of ``nest`` where ``rows`` ``[N]`` is true, else ``other``'s."""
    pick = library(rows).where
    return map_leaves(lambda a, b: pick(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b), nest, other)


def library(array: Any) -> Any:
    """Return the module, NumPy or torch, that ``array`` belongs to."""
    if isinstance(array, np.ndarray):
        return np
    import torch

    return torch


def cast(x: Array, dtype: Any) -> Array:
    """Convert an array or a tensor to the NumPy dtype ``dtype``."""
    if isinstance(x, np.ndarray):
        return x.astype(dtype, copy=False)
    return x.to(getattr(library(x), np.dtype(dtype).name))


def constants(values: Sequence[Any], like: Array) -> Any:
    """Make NumPy values of one shape and dtype usable in arithmetic with ``like`` ``[N, ...]``."""
    if isinstance(like, np.ndarray):
        return values
    # Each gets a batch axis, because ONNX's optimiser would take a tiny scalar for zero.
    return library(like).tensor(np.array(values)[:, None], device=like.device).unbind()


def one_hot(x: Array, sizes: Sequence[int]) -> Array:
    """Convert categories ``[..., K]`` to booleans ``[..., sum(sizes)]``."""
    xp = library(x)
    placement = {} if xp is np else {"device": x.device}
    parts = [x[..., i, None] == xp.arange(size, **placement) for i, size in enumerate(sizes)]
    return xp.concatenate(parts, axis=-1)


def is_plain(value: Any) -> bool:
    """Whether ``value`` holds only numbers, text, ``None``, lists, tuples and dicts."""
    # The types must be exact, because a checkpoint cannot hold NumPy's float64 or an enum.
    if type(value) in (list, tuple, dict):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in SCALARS


def means(records: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each key, over the records that have it."""
    columns = defaultdict(list)
    for record in records:
        for key, value in record.items():
            columns[key].append(value)
    return {key: fmean(values) for key, values in columns.items()}


def to_device(nest: Nest, device: torch.device | str) -> Nest:
    """Turn every array, at any depth, into a tensor on ``device``. Other leaves pass through.

    float64 becomes float32, which networks expect and MPS requires. Bytes stay bytes.
    """
    import torch

    # CUDA stages pageable memory before the call returns, so there is no need to wait for the copy.
    asynchronous = str(device).startswith(("cuda", "meta"))

    def move(leaf: Any) -> Any:
        is_array = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf"
        if is_array:
            # torch refuses negative strides, and warns of arrays that it cannot write to.
            if not leaf.flags.carray:
                leaf = np.array(leaf, order="C")
            leaf = torch.from_numpy(np.asarray(leaf))
        elif hasattr(leaf, "rebuilt"):  # stacked frames travel without their repeats
            return leaf.rebuilt(move)
        elif not isinstance(leaf, torch.Tensor):
            return leaf
        dtype = torch.float32 if leaf.dtype == torch.float64 else leaf.dtype
        return leaf.to(device, dtype, non_blocking=asynchronous and is_array)

    return map_leaves(move, nest)
