"""A digest of a value's content, which is the same in every process and on every machine."""

import enum
import functools
import hashlib
import os
import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch

_DEEPEST = 12  # objects may refer to themselves


def fingerprint(value: Any, depth: int = 0) -> str:
    """Values get the same digest if they mean the same.

    So the order of a dict's keys does not count, nor whether a sequence is a list or a tuple, nor
    whether 2 is an int, a float or one of NumPy's numbers.
    """
    digest = hashlib.sha256()
    for part in _parts(value, depth + 1) if depth < _DEEPEST else ():
        digest.update(part.encode(errors="replace") if isinstance(part, str) else part)
        digest.update(b"\0")
    return digest.hexdigest()


def _parts(value: Any, depth: int) -> Iterator[Any]:
    inner = functools.partial(fingerprint, depth=depth)
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, np.generic | np.ndarray) and (value.ndim == 0 or value.dtype.hasobject):
        value = value.tolist()
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) or isinstance(value, float) and value.is_integer():
        value = int(value)

    if value is None or isinstance(value, int | float | complex | str | bytes):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield f"array {value.dtype} {value.shape}"
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    elif isinstance(value, Mapping):
        yield from ("dict", *sorted(map(inner, value.items())))
    elif isinstance(value, Set):
        yield from ("set", *sorted(map(inner, value)))
    elif isinstance(value, list | tuple):
        yield from ("list", *map(inner, value))
    elif isinstance(value, types.FunctionType):
        # Its code is left out, as that of an environment is. A lambda has nothing else to name it.
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        code = value.__code__ if value.__name__ == "<lambda>" else None
        yield from (value.__name__, inner([cells, value.__defaults__, code]))
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, inner([value.co_consts, value.co_names]))
    elif isinstance(value, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc):
        yield value.__name__
    else:
        yield from (type(value).__name__, inner(_state_of(value)))


def _state_of(value: Any) -> Any:
    """What pickle would store for an object, or nothing for one such as a lock or a socket."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return None
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
