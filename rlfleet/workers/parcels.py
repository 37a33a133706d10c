"""Large values that go from one worker to another, while the caller holds only a handle."""

import pickle
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlfleet.workers.sending import dumps


class ParcelLost(RuntimeError):
    """The machine that held a parcel's value has gone."""


class Payload(Protocol):
    """The values of all the parcels in one reply, wherever the connection has stored them."""

    def load(self) -> list[Any]:
        """Fetch and unpickle the values."""


class Parcel:
    """A value that is unpickled only where it is opened.

    A worker's method may put ``Parcel(value)`` anywhere in what it returns. The caller receives a
    handle, which it can open, or pass in the arguments of a call to another worker. The handle
    stays valid if the worker that made it dies, and the value is freed with the last handle.
    """

    def __init__(self, value: Any, payload: Payload | None = None, index: int = 0) -> None:
        self.value = value
        self.payload = payload
        self.index = index

    def open(self) -> Any:
        """Return the value. Its arrays are writable, and two calls may return the same memory.

        Raises:
            ParcelLost: If the value was on a machine that has gone.
        """
        return self.value if self.payload is None else self.payload.load()[self.index]

    def __reduce__(self) -> tuple[Any, ...]:
        # Outside a connection, as in a checkpoint or a deep copy, a handle would mean nothing.
        return Parcel, (self.open(),)


class Pickled(NamedTuple):
    """A payload in this process's memory: a pickle, and its arrays as out-of-band buffers."""

    data: bytes
    buffers: list[np.ndarray]

    def load(self) -> list[Any]:
        writable = [np.require(buffer, requirements="W") for buffer in self.buffers]
        return pickle.loads(self.data, buffers=writable)


def pack(values: list[Any]) -> Pickled:
    """Pickle values without copying their arrays."""
    buffers: list[pickle.PickleBuffer] = []
    data = dumps(values, buffer_callback=buffers.append)
    return Pickled(data, [np.asarray(buffer.raw()) for buffer in buffers])
