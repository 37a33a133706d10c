"""The messages between a caller and a worker, and the worker's side of the conversation."""

import contextlib
import faulthandler
import io
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from rlfleet.errors import BadInput, NotFinite, WorkerError
from rlfleet.workers import process_tree
from rlfleet.workers.parcels import Parcel, ParcelLost, Payload, pack
from rlfleet.workers.sending import Names, Script, dumps


class Message(NamedTuple):
    """A pickled call or reply. The values of its parcels travel beside it, as ``payloads``.

    A reply has at most one payload, which the connection moves to where it is cheapest to keep.
    """

    data: bytes
    payloads: list[Any]

    def load(self) -> Any:
        unpickler: Any = _Unpickler(io.BytesIO(self.data))
        payloads = self.payloads
        unpickler.persistent_load = lambda key: Parcel(None, payloads[key[0]], key[1])
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    """In some versions of Python, only a subclass's instances accept a ``persistent_load``."""


def encode(method: str | Callable[..., Any], *args: Any) -> Message:
    """Encode a call of a method of the worker's object, by name, or of a method of ``Host``."""
    payloads: list[Payload] = []

    def attach(obj: Any) -> tuple[int, int] | None:
        if type(obj) is Parcel and obj.payload is not None:
            payloads.append(obj.payload)
            return len(payloads) - 1, obj.index
        return None

    try:
        return Message(dumps((method, args), attach), payloads)
    except (TypeError, RuntimeError, pickle.PickleError) as error:
        raise BadInput(
            f"The environment or model cannot be sent to a worker: {error}. Create files, locks "
            "and connections inside the function that builds it, or use workers=0."
        ) from error


def decode(reply: Message) -> Any:
    """Return the result in a reply, or raise the error in it."""
    error_type, value = reply.load()
    if error_type is not None:
        raise error_type(value)
    return value


class Host:
    """Holds the worker's object, and runs the calls that arrive. Every back end uses this class."""

    target: Any = None

    def handle(self, calls: list[Message]) -> Message:
        """Run the calls in order, and reply with the last result or the first error."""
        values: list[Any] = []

        def attach(obj: Any) -> tuple[int, int] | None:
            if type(obj) is Parcel:
                values.append(obj.open())
                return 0, len(values) - 1
            return None

        try:
            for call in calls:
                method, args = call.load()
                result = (
                    method(self, *args) if callable(method) else getattr(self.target, method)(*args)
                )
            return Message(dumps((None, result), attach), [pack(values)] if values else [])
        except (BadInput, NotFinite, ParcelLost) as error:
            return Message(dumps((type(error), str(error))), [])
        except Exception:
            # Send text, because tracebacks and many exceptions cannot be pickled.
            return Message(dumps((WorkerError, traceback.format_exc())), [])
        finally:
            process_tree.report_children()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function that needs no object."""
        return function(*args)

    def build(
        self, factory: Callable[..., Any], index: int, generation: int, script: Script, names: Names
    ) -> None:
        """Take the place of the caller's script, and build the object."""
        script.adopt(names)
        self.target = factory(index, generation)

    def close(self, timeout: float, last: bool) -> None:
        """Close the object. If it is the ``last`` in this process, kill the helpers that remain.

        After ``timeout`` seconds, the process prints where it is stuck and exits. That works even
        if native code holds the GIL.
        """
        target = self.target
        self.target = None
        with contextlib.suppress(RuntimeError):  # With no memory left, it cannot start its thread.
            faulthandler.dump_traceback_later(timeout, exit=True, file=2)
        try:
            if hasattr(target, "close"):
                target.close()
        finally:
            faulthandler.cancel_dump_traceback_later()
            if last:
                process_tree.kill_trees(psutil.Process())
