"""The checkpoint file. It holds only tensors and plain data, so opening one runs no code."""

import contextlib
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlfleet.errors import BadInput
from rlfleet.nested import is_plain
from rlfleet.training.operations.atomic_files import replacing
from rlfleet.training.operations.migrations import FORMAT_VERSION, migrate_checkpoint
from rlfleet.training.operations.stored_tensors import StoredTensor, UnusualContent, load_structure

State = Mapping[str, Any]

LATEST = "checkpoint.pt"  # its name in a run folder
_ARRAY = "numpy.ndarray"  # the key of a dict that stands for an array


def write(path: str | os.PathLike[str], state: State) -> None:
    """A replay buffer can fill much of the memory, so arrays go to the file without a copy."""
    stored = storable(state, copy=False) | {"format": "rlfleet", "format_version": FORMAT_VERSION}
    with replacing(path) as file:
        try:
            torch.save(stored, file)
        except RuntimeError as error:  # torch reports a failed write, as on a full disk, as this
            raise error.__context__ or error from None


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Open a checkpoint of any format, or the latest one in a run folder, without its replay."""
    with opened(path, with_replay=False) as state:
        return state


@contextlib.contextmanager
def opened(path: str | os.PathLike[str], with_replay: bool = True) -> Iterator[dict[str, Any]]:
    """Open a whole checkpoint. The rows of a ring buffer stay in the file until they are sliced."""
    file = Path(path).expanduser()
    file = file / LATEST if file.is_dir() else file
    with file.open("rb") as content:  # only once, in case a running job replaces the file
        if not b"PK\x03\x04".startswith(content.read(4)):
            raise BadInput(f"{file} is not an rlfleet checkpoint: torch.save did not write it.")
        try:
            state = _load(content, file, with_replay)
        except (BadInput, MemoryError):
            raise
        except Exception:  # damage can show as nearly any kind of error
            raise _damaged(file) from None
        try:
            yield migrate_checkpoint(state)
        except zipfile.BadZipFile:
            raise _damaged(file) from None


def _load(content: Any, file: Path, with_replay: bool) -> dict[str, Any]:
    foreign = f"{file} is not an rlfleet checkpoint"
    archive = zipfile.ZipFile(content)
    try:
        state = load_structure(archive)
    except UnusualContent:  # a subclass may have saved a sparse tensor, for example
        if archive.testzip():  # torch.load skips the checksums
            raise
        content.seek(0)
        try:
            state = torch.load(content, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError) as error:
            if "memory" in str(error):
                raise MemoryError(f"There is not enough memory to read {file}.") from None
            raise BadInput(f"{foreign}: it holds something other than tensors and data.") from None
    if not isinstance(state, dict) or state.get("format") != "rlfleet":
        raise BadInput(f"{foreign}. If it is a bare state_dict, open it with torch.load.")
    if state["format_version"] > FORMAT_VERSION:
        raise BadInput(
            f"{file} has format version {state['format_version']}, which is newer than the "
            f"{FORMAT_VERSION} that this rlfleet reads. Upgrade rlfleet."
        )
    has_replay = with_replay and "replay" in state
    replay = state.pop("replay", None)
    state = with_arrays(state)
    if has_replay:
        is_ring = isinstance(replay, dict) and list(replay) == ["parts"]
        state["replay"] = with_arrays(replay, leave_in_file=is_ring)
    return state


def _damaged(file: Path) -> BadInput:
    return BadInput(f"{file} is truncated or damaged. Copy it again, or use an earlier one.")


def storable(value: Any, name: str = "", copy: bool = True) -> Any:
    """``value`` on the CPU, in the types that ``torch.load(weights_only=True)`` opens."""
    if isinstance(value, Mapping):
        return {
            storable(k, name): storable(v, f"{name}[{k!r}]" if name else k, copy)
            for k, v in value.items()
        }
    if type(value) in (list, tuple, set):
        return type(value)(storable(item, name, copy) for item in value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        array = value.copy() if copy else np.require(value, requirements=["C", "W"])
        return {_ARRAY: torch.from_numpy(array)}
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    value = value.item() if isinstance(value, np.generic) else value
    if not (is_plain(value) or type(value) is bytes):
        raise BadInput(
            f"The state's {name} holds a {type(value).__name__}, which no checkpoint could open "
            "again. Save it as tensors, arrays, numbers, text, lists and dicts."
        )
    return value


def with_arrays(value: Any, leave_in_file: bool = False) -> Any:
    """The reverse of :func:`storable`. It also reads the tensors that are still in the file."""
    if isinstance(value, StoredTensor):
        return value.read()
    if isinstance(value, dict):
        if _ARRAY not in value:
            return {key: with_arrays(item, leave_in_file) for key, item in value.items()}
        is_left = leave_in_file and isinstance(value[_ARRAY], StoredTensor)
        return value[_ARRAY] if is_left else with_arrays(value[_ARRAY]).numpy()
    if type(value) in (list, tuple):
        return type(value)(with_arrays(item, leave_in_file) for item in value)
    return value
