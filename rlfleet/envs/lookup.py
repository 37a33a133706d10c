"""Resolves an id, ``module:Id`` or ``file.py:name`` to a recipe that any process can use."""

import contextlib
import dataclasses
import hashlib
import importlib
import importlib.util
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import (
    EnvSpec,
    find_highest_version,
    load_env_creator,
    parse_env_id,
)

from rlfleet.errors import BadInput, nearest
from rlfleet.workers.sending import send_by_value

OLDER_ATARI_ID = r"(-v[04]|NoFrameskip)$"  # these have no namespace, as in PongNoFrameskip-v4

_loaded: dict[str, Any] = {}  # the module of each file, by a hash of its path and content


def find(env: Any) -> EnvSpec | Callable[..., Any]:
    """Return the registration or the function that ``env`` refers to."""
    if not isinstance(env, str):
        if callable(env):
            return env
        raise BadInput(
            f"The environment must be a Gymnasium id or a function that makes one, not a "
            f"{type(env).__name__}: each worker needs copies of its own. Pass `lambda: MyEnv()`."
        )
    home, _, name = env.rpartition(":")
    if home.endswith(".py"):
        return from_file(env)
    if home or name.startswith("ALE/"):
        _import(home or "ale_py")
    elif name not in gymnasium.registry and re.search(OLDER_ATARI_ID, name):
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")
    return _registered(name)


def _import(module: str) -> None:
    # `python -m` looks in the working folder and a console script does not. Make them agree.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        importlib.import_module(module)
    except (ModuleNotFoundError, TypeError) as error:
        raise BadInput(f"Cannot import {module!r} to register its environments: {error}") from None


def from_file(reference: str) -> EnvSpec | Callable[..., Any]:
    """Run the file of ``file.py:name``, and return its function or registration of that name."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise BadInput(f"There is no file {path}.")
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)  # so that it can import the modules beside it
    digest = hashlib.sha256(bytes(path.resolve()) + path.read_bytes()).hexdigest()[:12]
    if (module := _loaded.get(digest)) is None:
        # Use the file's own name if that is free, so that a process it spawns can import it.
        free = path.stem.isidentifier() and path.stem not in sys.modules
        usual = importlib.util.find_spec(path.stem) if free else None
        own = usual is not None and Path(usual.origin or "").resolve() == path.resolve()
        label = path.stem if own else f"rlfleet_file_{digest}"
        spec: Any = importlib.util.spec_from_file_location(label, path.resolve())
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        try:
            # Compile the source: cached bytecode misses a same-size edit within the same second.
            exec(spec.loader.source_to_code(path.read_bytes(), spec.origin), vars(module))
        except BaseException:
            del sys.modules[spec.name]
            raise
        send_by_value(label)  # so other hosts need not have the file
        _loaded[digest] = module
    names = vars(module)
    if callable(names.get(name)):
        return names[name]
    if name in gymnasium.registry:
        return _registered(name)
    functions = [key for key, value in names.items() if callable(value)]
    raise BadInput(f"{path} has no function {name!r}. {nearest(name, functions)}")


def _registered(name: str) -> EnvSpec:
    with contextlib.suppress(gymnasium.error.Error):
        namespace, base, version = parse_env_id(name)
        latest = find_highest_version(namespace, base) if version is None else None
        if latest is not None:
            name = f"{name}-v{latest}"
    if name not in gymnasium.registry:
        raise BadInput(
            f"No environment is registered as {name!r}. {nearest(name, gymnasium.registry)} "
            "For your own, write module:Id or file.py:function."
        )
    return _portable(gymnasium.registry[name])


def _portable(spec: EnvSpec) -> EnvSpec:
    """Replace entry points such as ``"__main__:MyEnv"``, which a worker could not import."""
    points = {"entry_point": spec.entry_point, "vector_entry_point": spec.vector_entry_point}
    followed: dict[str, Any] = {
        name: load_env_creator(point)
        for name, point in points.items()
        if isinstance(point, str) and point.partition(":")[0] in sys.modules
    }
    return dataclasses.replace(spec, **followed)


def pack_registry() -> dict[str, bytes]:
    """Pickle the registrations that are not Gymnasium's own, skipping any that cannot be."""
    packed = {}
    for name, spec in gymnasium.registry.items():
        if not str(spec.entry_point).startswith("gymnasium."):
            with contextlib.suppress(Exception):  # most of them have nothing to do with this run
                packed[name] = cloudpickle.dumps(_portable(spec))
    return packed


def unpack_registry(packed: dict[str, bytes]) -> None:
    """Add the registrations from :func:`pack_registry` that this process does not have."""
    for name in packed.keys() - gymnasium.registry.keys():
        with contextlib.suppress(Exception):
            gymnasium.registry[name] = pickle.loads(packed[name])
