"""The storage behind every replay buffer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlfleet import nested
from rlfleet.nested import Nest

CHUNK_BYTES = 2**24


class Ring:
    """Keeps the newest ``capacity`` rows, in arrays that are allocated once.

    Attributes:
        stored: A dict with ``[capacity, ...]`` at each leaf, which is empty before the first row.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.clear()

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def clear(self) -> None:
        self.added = 0
        self.stored: dict[str, Nest] = {}

    def append(self, fresh: Mapping[str, Nest]) -> None:
        """Store rows, ``[N, ...]`` at each leaf. Once it is full, they replace the oldest."""
        self.stored = self.stored or nested.map_leaves(
            lambda x: np.zeros((self.capacity, *x.shape[1:]), x.dtype), fresh
        )
        total = len(nested.leaves(fresh)[0])
        skipped = max(total - self.capacity, 0)
        places = (self.added + np.arange(total - skipped)) % self.capacity
        for stored, rows in zip(nested.leaves(self.stored), nested.leaves(fresh), strict=True):
            # A checkpoint's rows are read from the disk as they are sliced, so take few at a time.
            stride = max(1, CHUNK_BYTES // max(stored[:1].nbytes, 1))
            for start in range(0, len(places), stride):
                first = skipped + start
                stored[places[start : start + stride]] = rows[first : first + stride]
        self.added += len(places)

    def state_dict(self) -> dict[str, Any]:
        """Views of the stored rows, oldest first. The buffer is too large to copy."""
        cursor = self.added % self.capacity
        spans = (slice(cursor, len(self)), slice(cursor)) if self.added else ()
        return {"parts": [nested.map_leaves(lambda x, i=i: x[i], self.stored) for i in spans]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take what ``state_dict`` returned. A smaller buffer keeps the newest rows."""
        self.clear()
        for part in state["parts"]:
            self.append(part)
