"""Reads the results that a run folder holds, and flattens a result for a logger."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlfleet.errors import BadInput


def load_results(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Return the results in a run folder, as the list that ``train`` returned.

    The run may still be training, or may have been killed: an unfinished last line is ignored.
    """
    path = Path(folder, "metrics.jsonl").expanduser()
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except (OSError, ValueError) as error:
        raise BadInput(
            f"Cannot read the results in {path}: {error}. Pass a run folder, which is one that "
            "train(out=...) or `rlfleet train` wrote."
        ) from None


def flatten(result: Mapping[str, Any]) -> dict[str, float]:
    """Return a result's numbers under the names that TensorBoard shows, such as ``losses/policy``.

    NumPy numbers and tensors with no dimensions become Python numbers, and a boolean becomes 0
    or 1. ``None``, text, lists and arrays are left out.

    MLflow accepts only letters, digits, spaces, ``_``, ``-`` and ``.`` between the slashes of a
    name, so any other character becomes ``_``. If a name is already taken, ``_`` is added to it.
    """
    numbers: dict[str, float] = {}
    for path, number in _numbers(result):
        name = "/".join(map(_accepted, path.split("/")))
        while name in numbers:
            name += "_"
        numbers[name] = number
    return numbers


def _numbers(result: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in result.items():
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{key}", int(value) if isinstance(value, bool) else value


def _accepted(part: str) -> str:
    # MLflow also reads a name as a path, which must not be empty, "." or ".." at any level.
    if not part.strip("."):
        return "_"
    return re.sub(r"[^\w. -]", "_", part)
