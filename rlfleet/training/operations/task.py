"""Which task a run trains on, as far as the user has named it.

A restore drops the steps and returns of the old task only if both tasks have names, and the names
differ. A function from a script or a notebook has no name that could be compared.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rlfleet.envs import lookup
from rlfleet.training.operations.fingerprint import fingerprint
from rlfleet.training.operations.settings_toml import name_of

Task = Mapping[str, Any]


def describe(env: Any, env_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """The entry ``env_identity`` of a checkpoint."""
    return named(env) | {"kwargs": fingerprint(env_kwargs or {})}


def named(env: Any) -> dict[str, Any]:
    """An ``id``; or a ``file``, its ``content`` and a ``name`` in it; or nothing."""
    name = name_of(env)
    if not isinstance(name, str):
        return {}
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        path = Path(file)
        content = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
        return {"file": file, "content": content, "name": function, "is_text": isinstance(env, str)}
    spec = lookup.find(name)
    return {"id": spec.id if isinstance(spec, EnvSpec) else function, "is_text": True}


def difference(old: Task, new: Task) -> str | None:
    """Say how the new task differs from the old one, if the names show that it does."""
    if old.get("kwargs", new["kwargs"]) != new["kwargs"]:
        return "env_kwargs has other values"
    if "file" in old and "file" in new:
        is_same = old["name"] == new["name"] and _is_same_file(old, new)
    elif old.get("is_text") and new.get("is_text"):
        is_same = _is_same_id(old.get("id"), new.get("id"))
    else:
        return None
    return None if is_same else f"the environment was {_label(old)}, and is now {_label(new)}"


def _is_same_file(old: Task, new: Task) -> bool:
    """A file may have been edited, or copied, or moved with its project and then edited."""
    before = Path(old["file"])
    now = Path(new["file"])
    has_moved = before.name == now.name and not before.exists()
    return before == now or old["content"] == new["content"] or has_moved


def _is_same_id(old: str | None, new: str | None) -> bool:
    """Checkpoints of earlier formats may hold an id without its version."""
    return old is not None and new is not None and old in (new, new.rpartition("-v")[0])


def _label(task: Task) -> str:
    return task.get("id") or f"{task['file']}:{task['name']}"
