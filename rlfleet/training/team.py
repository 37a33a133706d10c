"""What an iteration asks of the run's learners, and the answers when there is only one."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from torch import Tensor

from rlfleet.experience.steps import Fragment
from rlfleet.training.metrics import Metrics

T = TypeVar("T")


class Team:
    """A run's learners, as one of them sees them. Outside an iteration, each acts alone.

    Attributes:
        rank: This learner's number. The one in your own process has rank 0.
        size: The number of learners.
    """

    rank = 0
    size = 1

    def gather(self, value: T, stage: str = "gather") -> list[T]:
        """Every learner's ``value``, by rank. They must all call this at the same point."""
        return [value]

    def part(self, total: int) -> range:
        """The numbers of this learner's share of ``total`` things. Each gets at least one."""
        each, over = divmod(max(total, self.size), self.size)
        first = self.rank * each + min(self.rank, over)
        return range(first, first + each + (self.rank < over))

    def all_fragments(self, own: Sequence[Fragment]) -> Sequence[Fragment]:
        """Every learner's fresh fragments, for counting. Their steps may be left out."""
        return own

    def in_step(self, minibatches: Iterable[T]) -> Iterable[T]:
        """These minibatches, for as long as every learner has one."""
        return minibatches

    def mean(self, means: Tensor, valid: Tensor) -> Tensor:
        """Turn ``means`` over this learner's ``valid`` steps into means over all learners."""
        return means

    def average_gradients(self, parameters: Sequence[Tensor], losses: list[Tensor]) -> list[Tensor]:
        """Average the gradients over the learners, in place, and return the averaged losses."""
        return losses

    def end_iteration(self, metrics: Metrics, workers_alive: int) -> int:
        """Add the other learners' counts to ``metrics``, and count all the workers."""
        return workers_alive
