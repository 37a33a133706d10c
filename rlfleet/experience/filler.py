"""Inserting filler steps, for vector environments that reset a copy as soon as its episode ends.

Every algorithm reads one layout, in which a filler step follows each episode and holds its final
observation. A copy of a vector environment cannot skip a step, so we insert those steps afterwards.
A column with fewer episodes comes out shorter. It is cut there, as a time limit would cut it, and
padded with more filler steps. The learner bootstraps at the cut, as at the end of a fragment.

Among thousands of copies, a few end far more episodes than the rest, and fill their columns early.
So a fragment of many copies has some spare columns, in which such copies continue.
"""

import numpy as np

from rlfleet import nested
from rlfleet.envs.reading import require_finite
from rlfleet.experience.steps import Steps
from rlfleet.nested import Nest

COPIES_PER_SPARE_COLUMN = 16


class FillerSteps:
    """Follows the real steps of ``count`` copies, and lays them out in ``length`` rows."""

    def __init__(self, count: int, length: int) -> None:
        self.length = length
        self.spare = (count - 1) // COPIES_PER_SPARE_COLUMN
        self.rows_used = np.zeros(count, int)
        self.reached: list[Nest] = []
        self.final_observations: list[Nest] = []  # [K, ...] for each step at which K copies ended

    def add(self, reached: Nest, ended: np.ndarray) -> None:
        """Note a step: the observations ``[B, ...]`` before any reset, and ``ended`` ``[B]``."""
        self.reached.append(reached)
        if ended.any():
            self.final_observations.append(nested.map_leaves(lambda x: x[ended], reached))
        self.rows_used += 1 + ended

    def is_full(self) -> bool:
        """Whether another step would need more spare columns than there are."""
        return bool(np.count_nonzero(self.rows_used >= self.length) > self.spare)

    def insert(self, steps: Steps) -> Steps:
        """Return ``[length, B + spare]``, with every one of the real ``steps`` ``[S, B]`` in it.

        After an episode's end, ``steps.obs`` holds the next episode's first observation.
        """
        reached = nested.stack(self.reached)
        require_finite(reached, "observation")
        real, latest, copies = self._layout(steps.terminated | steps.truncated)
        count = len(steps.rewards)
        obs = nested.map_leaves(
            lambda before, after: np.concatenate([before[:count], after])[
                latest + count * ~real, copies
            ],
            steps.obs,
            reached,
        )
        per_step = steps._replace(obs=(), valid=())
        spread = nested.map_leaves(lambda x: x[latest[:-1], copies], per_step)
        valid = real[:-1]
        cut = ~real[1:] & ~spread.terminated
        cut[-1] = False  # the fragment ends here anyway
        return spread._replace(
            obs=obs,
            rewards=spread.rewards * valid,
            terminated=spread.terminated & valid,
            truncated=(spread.truncated | cut) & valid,
            valid=valid,
        )

    def _layout(self, ended: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Decide what goes where, given ``ended`` ``[S, B]``.

        Returns:
            ``real`` ``[length + 1, B + spare]``, which is false for filler steps; ``latest``, of
            that shape, the last real step at or before each row; and the copy in each column.
        """
        count, width = ended.shape
        places = np.arange(count)[:, None] + ended.cumsum(0) - ended
        real = np.zeros((2 * self.length + 1, width), bool)  # room for a filler after every step
        real[places, np.arange(width)] = True
        latest = real.cumsum(0) - 1
        longest = np.argsort(-places[-1], kind="stable")[: self.spare]
        copies = np.concatenate([np.arange(width), longest])
        first_rows = np.repeat([0, self.length], [width, self.spare])
        rows = first_rows + np.arange(self.length + 1)[:, None]
        return real[rows, copies], latest[rows, copies], copies
