"""What a pool and the handles to its workers share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlfleet.workers.host import Message, encode


@dataclass
class Broadcast:
    """A call that every worker makes before its next one. It is pickled once for all of them."""

    method: str
    args: tuple[Any, ...]

    @functools.cached_property
    def encoded(self) -> Message:
        return encode(self.method, *self.args)


@dataclass(eq=False)
class PoolState:
    """The fields are described under :class:`~rlfleet.workers.pool.Pool`."""

    factory: Callable[[int, int], Any]
    name: str
    timeout: float
    start_timeout: float
    close_timeout: float
    max_restarts: int
    faults: list[dict[str, Any]]
    shows_progress: Callable[[Any], Any] | None
    latest_broadcast: Broadcast | None = None
