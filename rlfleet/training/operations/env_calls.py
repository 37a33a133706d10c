"""The record of ``call_envs``. It travels to the workers, so it must not import torch."""

import contextlib
import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from rlfleet.envs.calls import Called, common_values, same_value
from rlfleet.errors import BadInput


class EnvCalls:
    """What a new worker needs to make its environments like those that were called.

    It repeats the latest call of each kind, in order. Then it sets each plain attribute that any
    call changed to its latest value, which covers changes that add up, as in ``next_level()``.
    Neither part grows when a call is made again with other values.

    Each change replaces these dicts, because another thread may be pickling the old ones.
    """

    def __init__(self) -> None:
        self.calls: dict[str, tuple[str, tuple[Any, ...]]] = {}
        self.attributes: dict[Any, Any] = {}

    def note(self, name: str, args: tuple[Any, ...], replies: Sequence[Called]) -> bool:
        """Remember a call, and return whether it has changed the environments."""
        touched = set().union(*(reply.touched for reply in replies))
        values = common_values([reply.values for reply in replies])
        kind = _kind(name, args, has_visible_effect=bool(touched))
        was_made = any(
            call[0] == name and same_value(call[1], args) for call in self.calls.values()
        )
        if touched:
            # A call that drains a log leaves the same value each time, and changes no task.
            known = {k for k, v in values.items() if same_value([v], self._recorded(k))}
            has_changed = touched != known
        else:
            # The environment may keep its state out of sight, as in C++ or in another process.
            answers = [x for reply in replies for x in reply.results if x is not None]
            has_changed = not was_made and (not answers or name == "set_wrapper_attr")
        earlier = {other: call for other, call in self.calls.items() if other != kind}
        self.calls = earlier | {kind: (name, copy.deepcopy(args))}
        self.attributes = {k: v for k, v in self.attributes.items() if k not in touched} | values
        return has_changed

    def repeat_in(self, worker: Any) -> Any:
        if self.calls:
            worker.repeat_calls(list(self.calls.values()), self.attributes)
        return worker

    def state_dict(self) -> dict[str, Any]:
        from rlfleet.training.operations.checkpoint_file import storable, with_arrays

        calls = []
        for kind, (name, args) in self.calls.items():
            plain = None
            with contextlib.suppress(BadInput):
                plain = with_arrays(storable(args))
            calls.append([kind, name, plain])
        return {"calls": calls, "attributes": self.attributes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        calls = {}
        for kind, name, args in state["calls"]:
            if args is not None:
                calls[kind] = name, args
            elif kind in self.calls:
                calls[kind] = self.calls[kind]
            else:
                logging.getLogger("rlfleet").warning(
                    f"The arguments of call_envs({name!r}) were not plain data, so the checkpoint "
                    "does not hold them. Make that call again."
                )
        self.calls = {k: call for k, call in self.calls.items() if k not in calls} | calls
        self.attributes = self.attributes | state["attributes"]

    def _recorded(self, key: Any) -> list[Any]:
        return [self.attributes[key]] if key in self.attributes else []


def _kind(name: str, args: tuple[Any, ...], has_visible_effect: bool) -> str:
    """Calls are of one kind if they set the same thing, as ``set_wrapper_attr("g", ...)`` do.

    The last argument is the value. The text before it and a dict's keys say what is set, and so do
    whole numbers, unless the attributes that the call changed are recorded anyway.
    """
    selectors = (str,) if has_visible_effect else (str, int)
    labels = [arg for arg in args[:-1] if isinstance(arg, selectors)]
    if args and isinstance(args[-1], Mapping):
        labels += sorted(map(str, args[-1]))
    return " ".join(map(str, [name, *labels]))
