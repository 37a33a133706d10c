"""One distribution for each kind of action space.

Each class has two halves that must agree, so they are kept together. ``sample`` runs in workers,
on NumPy arrays. ``evaluate`` runs in the learner, on tensors, with a gradient. The other methods
take arrays or tensors, so that an export runs the same code as a worker.
"""

from typing import Any

from gymnasium import spaces

from rlfleet.errors import BadInput
from rlfleet.models.distributions.categorical import Categorical
from rlfleet.models.distributions.factored import Bernoulli, MultiCategorical
from rlfleet.models.distributions.gaussian import Gaussian, SquashedGaussian
from rlfleet.models.distributions.protocol import Distribution, Rng

__all__ = ["Distribution", "Rng", "SquashedGaussian", "distribution_for"]


def distribution_for(space: Any) -> Distribution:
    if isinstance(space, spaces.Discrete):
        return Categorical(space)
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(space)
    if isinstance(space, spaces.MultiBinary):
        return Bernoulli(space)
    if isinstance(space, spaces.Box):
        return Gaussian(space)
    raise BadInput(
        f"The action space is a {type(space).__name__}, which is not supported. Use Gymnasium's "
        "Discrete, MultiDiscrete, MultiBinary or Box, through a gymnasium.ActionWrapper if need be."
    )
