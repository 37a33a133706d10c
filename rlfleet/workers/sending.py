"""Pickling that carries a script's own functions, classes and models to another process."""

import functools
import importlib
import importlib.machinery
import io
import marshal
import multiprocessing
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

Names = dict[str, dict[str, Any]]  # Maps a module's name to some of its globals.

#: Put this last in a pickle. It is unpickled as the ``Names`` of everything that was sent by value.
NAMES = object()

_CACHED = type(functools.cache(len))
_unfindable: set[str] = set()


loads = pickle.loads


def dumps(obj: Any, persistent_id: Callable[[Any], Any] | None = None, **options: Any) -> bytes:
    """Pickle ``obj``, including the code of any function or class from a script or a notebook."""
    buffer = io.BytesIO()
    pickler: Any = Pickler(buffer, protocol=5, **options)
    if persistent_id:
        pickler.persistent_id = persistent_id
    pickler.dump(obj)
    return buffer.getvalue()


class Pickler(cloudpickle.Pickler):
    """cloudpickle, extended to the objects in users' models that it gets wrong."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is NAMES:
            return dict, (self._names(),)
        if type(obj) is np.ndarray:  # A read-only array would arrive read-only.
            return NotImplemented if obj.flags.writeable else obj.copy().__reduce_ex__(5)
        # cloudpickle drops file names from code, and then tracebacks show no source.
        if isinstance(obj, types.CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, type | types.FunctionType | _CACHED):
            _send_by_value_if_unfindable(obj.__module__)
        # cloudpickle knows only plain modules, but torch.ops and others are of subclasses.
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:
            name = obj.__name__
            if sys.modules.get(name) is obj:
                return importlib.import_module, (name,)
        if isinstance(obj, functools.cached_property):  # It holds a lock.
            return type(obj), (obj.func,), {"attrname": obj.attrname}
        if isinstance(obj, _CACHED) and _by_value(obj):  # cloudpickle would send its name.
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        reduced = super().reducer_override(obj)
        by_name = isinstance(obj, types.FunctionType) and reduced is NotImplemented
        if "torch" in sys.modules and not by_name:
            from rlfleet._torch_private import reduce_unpicklable

            return reduce_unpicklable(obj) or reduced
        return reduced

    def _names(self) -> Names:
        sent = self.memo.copy()
        names = {
            name: {k: v for k, v in vars(module).copy().items() if callable(v) and id(v) in sent}
            for name in ("__main__", *_unfindable)
            if (module := sys.modules.get(name)) is not None
        }
        return {name: members for name, members in names.items() if members}


def _by_value(obj: Any) -> bool:
    modules = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return obj.__module__ in modules or "<locals>" in obj.__qualname__


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


@functools.cache
def _send_by_value_if_unfindable(name: str) -> None:
    """cloudpickle assumes that a worker can import any module, even one loaded from a path."""
    module = sys.modules.get(name)
    top = str(name).partition(".")[0]
    if module is not None and name != "__main__" and hasattr(module, "__file__"):
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        if not any(finder.find_spec(top, None) for finder in finders):
            send_by_value(name)


def send_by_value(name: str) -> None:
    """From now on, pickle the code of this module's functions and classes, not their names."""
    cloudpickle.register_pickle_by_value(sys.modules[name])
    _unfindable.add(name)


def adopt_names(names: Names) -> None:
    """Add what arrived by value to its module, for RPC and multiprocessing, which use names."""
    for name, members in names.items():
        if name not in sys.modules:
            sys.modules[name] = types.ModuleType(name)
            send_by_value(name)
        vars(sys.modules[name]).update(members)


class Script:
    """How the learner was started, which decides how multiprocessing starts a helper."""

    replaced: list[types.ModuleType] = []  # Keeps Ray's or torchrun's running script alive.

    def __init__(self) -> None:
        main = sys.modules["__main__"]
        self.file = getattr(main, "__file__", None)
        self.module = getattr(getattr(main, "__spec__", None), "name", None)
        self.argv = sys.argv
        self.method = multiprocessing.get_start_method(allow_none=True)

    def adopt(self, names: Names) -> None:
        """In a worker, imitate the learner's ``__main__`` module without running the script."""
        self.replaced.append(sys.modules["__main__"])
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main = types.ModuleType("__main__")
        adopt_names(names)
        sys.argv = self.argv
        multiprocessing.set_start_method(self.method, force=True)
        # A helper that multiprocessing spawns imports this file to find the script's functions.
        if "__main__" in names and self.file and os.path.isfile(self.file):
            main.__file__ = self.file
            main.__spec__ = self.module and importlib.machinery.ModuleSpec(self.module, None)


def in_helpers_import() -> bool:
    """Whether multiprocessing spawned this process, and it is still importing the script."""
    script = sys.modules["__mp_main__"]
    return script.__name__ == "__mp_main__" and script is not sys.modules["__main__"]
