"""Which operations make the host wait for a CUDA device, and which copy from pageable memory.

In each function, ``given`` maps the names of an operation's parameters to its arguments.
tests/reference/cuda_behaviour.json holds what a real GPU did in the ordinary cases.
"""

from typing import Any

import torch
from torch import Tensor

from rlfleet import nested
from rlfleet._torch_private import COPIES, INDEXING, READ_ON_HOST, TO_COPY
from rlfleet.testing.stand_in import is_pinned, on_device, on_host

# Torch tags each operation that returns a Python value, or whose result's shape depends on values.
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def waits_for_device(operation: Any, given: dict[str, Any]) -> bool:
    """Whether the operation returns only after the device has finished its queued work."""
    name = operation.overloadpacket.__name__
    if name in (*COPIES, TO_COPY):
        return bool(_copied_host_memory(name, given)) and not given.get("non_blocking")
    if name in INDEXING:
        has_mask = any(map(_is_mask, given["indices"]))  # Its true elements must be counted.
        return bool(_copied_host_memory(name, given)) or (has_mask and not _is_masked_fill(given))
    if name in READ_ON_HOST:
        return on_device(given.get(READ_ON_HOST[name]))
    return given.get("output_size") is None and not _NEEDS_VALUES.isdisjoint(operation.tags)


def copies_pageable_memory(operation: Any, given: dict[str, Any]) -> bool:
    """Whether the operation copies between the device and CPU memory that is not pinned."""
    return not all(_copied_host_memory(operation.overloadpacket.__name__, given))


def _copied_host_memory(name: str, given: dict[str, Any]) -> list[bool]:
    """Say, for each CPU tensor that is copied to or from the device, whether it is pinned."""
    copied = []
    if name == TO_COPY and on_host(given["self"]):
        copied = [given["self"]]
    elif name == TO_COPY and not on_device(given.get("device") or given["self"]):
        return [bool(given.get("non_blocking"))]  # Only then does torch pin the result.
    elif name in COPIES:
        pairs = zip(nested.leaves(given["self"]), nested.leaves(given["src"]), strict=True)
        copied = [x for pair in pairs if any(map(on_device, pair)) for x in pair]
    elif name in INDEXING and not _is_masked_fill(given):
        copied = [*given["indices"], given.get("values")]
    return [is_pinned(x) for x in copied if on_host(x) and x.numel()]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _is_masked_fill(given: dict[str, Any]) -> bool:
    """Whether this is ``x[mask] = number``, which torch turns into ``masked_fill_``."""
    indices = [index for index in given["indices"] if index is not None]
    values: Any = given.get("values")
    is_number = on_host(values) and values.numel() == 1 and not given.get("accumulate")
    return is_number and len(indices) == 1 and _is_mask(indices[0]) and on_device(indices[0])
