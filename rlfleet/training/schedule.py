"""Learning-rate schedules."""

import math
from collections.abc import Callable
from typing import Any

from rlfleet.errors import BadInput

#: Each maps the fraction of the schedule that has passed to the factor on the learning rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda passed: 1.0,
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
}
PRESET_HORIZON = 1_000_000  # the length of a preset's schedule in a run that has no max_steps


def schedule_factor(config: Any, env_steps: int, horizon: int, until: int | None = None) -> float:
    """The factor on the learning rate after ``env_steps``.

    Args:
        horizon: The largest ``max_steps`` that the run has been given, or 0.
        until: The step to which training is about to continue, if that is known.
    """
    if config.lr_schedule == "constant":
        return 1.0
    length = config.schedule_steps or horizon or (PRESET_HORIZON if config.preset else 0)
    if not length:
        raise BadInput(
            f"lr_schedule is {config.lr_schedule!r}, but nothing says over how many steps. Give "
            "schedule_steps, or give train a max_steps."
        )
    if config.schedule_steps and (until or env_steps + 1) > length:
        raise BadInput(
            f"The learning rate reaches 0 at schedule_steps={length:,}, so nothing could be "
            "learned after that step. Raise schedule_steps, or stop there with max_steps."
        )
    while length <= env_steps:  # training goes on with no new max_steps
        length *= 2
    return SCHEDULES[config.lr_schedule](env_steps / length)
