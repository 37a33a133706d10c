"""How the process back end moves the values of parcels on Linux.

With each request, the caller offers the worker an anonymous file in memory (``memfd_create``),
which the worker reaches through ``/proc``. The caller owns the file, so its contents survive the
worker, and the kernel frees them when the caller exits. Nothing is left behind in ``/dev/shm``.
"""

import contextlib
import mmap
import os
import secrets
import weakref
from typing import Any, NamedTuple

import numpy as np

from rlfleet.workers.parcels import Pickled

MIN_BYTES = 2**17  # Below this size, a pipe costs less than shared memory.
ALIGNMENT = 64


class Layout(NamedTuple):
    """A pickle, and the offsets in a file of its out-of-band buffers."""

    data: bytes
    spans: list[slice]
    size: int

    def over(self, memory: np.ndarray) -> Pickled:
        return Pickled(self.data, [memory[span] for span in self.spans])


class MemoryFile:
    """A file in memory. Allocating and mapping pages is slow, so connections reuse their files."""

    def __init__(self) -> None:
        name = f"rlfleet-{secrets.token_hex(8)}"
        self.fd = os.memfd_create(name)
        weakref.finalize(self, os.close, self.fd)
        if self.fd > os.sysconf("SC_OPEN_MAX") // 2:
            raise OSError("The remaining file descriptors are left for the rest of the program.")
        self.address = f"/proc/{os.getpid()}/fd/{self.fd}", name
        self.mapping: Any = b""


class SharedPayload:
    """A payload in one of this process's files. The file is in use while this object lives."""

    def __init__(self, file: MemoryFile, layout: Layout) -> None:
        self.file = file
        self.layout = layout

    def load(self) -> list[Any]:
        file = self.file
        size = self.layout.size
        if len(file.mapping) < size:
            file.mapping = mmap.mmap(file.fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        memory = np.frombuffer(file.mapping, np.uint8, size)
        weakref.finalize(memory, id, self)  # This holds a reference to self while any array lives.
        return self.layout.over(memory).load()

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker copies the file as the call arrives, because it may keep the parcel for longer.
        return _read, (self.file.address[0], self.layout)


def _read(path: str, layout: Layout) -> Pickled:
    return layout.over(np.fromfile(path, np.uint8, layout.size))


def write(payload: Pickled, path: str, name: str) -> Layout | Pickled:
    """In a worker, move a payload to the caller's file. Return it as it is if that cannot pay."""
    spans = []
    size = 0
    for buffer in payload.buffers:
        start = size + -size % ALIGNMENT if len(buffer) else size
        size = start + len(buffer)
        spans.append(slice(start, size))
    # The name differs if /proc belongs to another PID namespace.
    with contextlib.suppress(OSError):
        if size >= MIN_BYTES and name in os.readlink(path):
            with open(path, "r+b") as file:
                for span, buffer in zip(spans, payload.buffers, strict=True):
                    file.seek(span.start)
                    file.write(buffer.data)
            return Layout(payload.data, spans, size)
    return payload
