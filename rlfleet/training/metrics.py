"""A run's counters and timers, and the result dict that is made from them."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from rlfleet.experience.steps import Fragment
from rlfleet.nested import means

Result = dict[str, Any]

WINDOW = 100  # the number of episodes in return_mean
STAGES = ("wait", "batch", "learn", "broadcast", "evaluate")
#: An entry of a loss whose name starts with this goes to the result's diagnostics.
DIAGNOSTIC = "diagnostics/"
_COUNTERS = ("iteration", "env_steps", "trained_steps", "episodes", "wall_s")
_WINDOWS = ("returns", "lengths", "infos")


class Timers:
    """The seconds spent in each stage of this iteration: ``with timers("learn"): ...``.

    Time spent in the stage ``wait`` does not also count towards a stage around it.
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STAGES, 0.0)

    @contextlib.contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        waited_before = self.seconds["wait"]
        try:
            yield
        finally:
            waited = 0.0 if stage == "wait" else self.seconds["wait"] - waited_before
            elapsed = time.perf_counter() - start - waited
            self.seconds[stage] = self.seconds.get(stage, 0.0) + elapsed


class Metrics:
    """A run's counters.

    Attributes:
        env_steps: As in a :doc:`result </reference/results>`.
        trained_steps: As in a result. An algorithm adds to it as it trains.
        returns: The returns of the last 100 episodes.
    """

    def __init__(self) -> None:
        self.iteration = self.env_steps = self.trained_steps = self.episodes = 0
        self.wall_s = 0.0
        self.returns: deque[float] = deque(maxlen=WINDOW)
        self.lengths: deque[int] = deque(maxlen=WINDOW)
        self.infos: deque[dict[str, float]] = deque(maxlen=WINDOW)
        # A new era begins when the user changes the environments or replaces the weights.
        self.era = 0
        self.env_changes = 0
        self.oldest_reported_era = 0
        self.episodes_in_era = 0  # the latest ones that were all played in the present era
        self.step_limit = math.inf  # the max_steps of the training loop, while one runs
        self.latest: Result | None = None
        self.timers = Timers()
        self.begin_iteration()

    def begin_iteration(self) -> None:
        self.began = time.perf_counter()
        self.steps_before = self.env_steps
        self.timers.seconds = dict.fromkeys(STAGES, 0.0)
        self.batches = 0  # that the sampler has handed over
        self.lags: list[int] = []
        self.losses: list[Mapping[str, float]] = []

    def note_new_environments(self) -> None:
        """Earlier episodes are still reported, but they no longer count towards a goal."""
        self.era += 1
        self.env_changes += 1
        self.episodes_in_era = 0

    def note_new_weights(self) -> None:
        """Earlier episodes describe another policy, and so do those that are under way."""
        self.era += 1
        self.oldest_reported_era = self.era
        self.episodes_in_era = 0
        for name in _WINDOWS:
            getattr(self, name).clear()

    def add_fragment(self, fragment: Fragment, version: int) -> None:
        self.env_steps += fragment.env_steps
        self.episodes += len(fragment.episode_returns)
        self.lags.append(version - fragment.version)
        eras = fragment.episode_eras or [self.era] * len(fragment.episode_returns)
        for i, era in enumerate(eras):
            self.episodes_in_era = self.episodes_in_era + 1 if era == self.era else 0
            if era >= self.oldest_reported_era:
                self.returns.append(fragment.episode_returns[i])
                self.lengths.extend(fragment.episode_lengths[i : i + 1])
                self.infos.extend(fragment.episode_infos[i : i + 1])

    def reached(self, goal: float | None) -> bool:
        """Whether the last 100 episodes have at least this mean return.

        All of them must come after the last restore, and after the last change by ``call_envs`` or
        by ``load_state_dict``.
        """
        return goal is not None and self.episodes_in_era >= WINDOW and fmean(self.returns) >= goal

    def end_iteration(self, workers_alive: int, diagnostics: Mapping[str, float]) -> Result:
        seconds = time.perf_counter() - self.began
        self.iteration += 1
        self.wall_s += seconds
        self.latest = {name: getattr(self, name) for name in _COUNTERS} | {
            "return_mean": fmean(self.returns) if self.returns else None,
            "length_mean": fmean(self.lengths) if self.lengths else None,
            "info": means(self.infos),
            "steps_per_s": (self.env_steps - self.steps_before) / seconds,
            "policy_lag": fmean(self.lags or [0]),
            "workers_alive": workers_alive,
            "timers": dict(self.timers.seconds),
            "losses": {k: x for k, x in means(self.losses).items() if DIAGNOSTIC not in k},
            "diagnostics": dict(diagnostics),
        }
        return self.latest

    def state_dict(self) -> dict[str, Any]:
        """The counters and the last 100 episodes, as plain data."""
        windows = {name: list(getattr(self, name)) for name in _WINDOWS}
        return {name: getattr(self, name) for name in _COUNTERS} | windows

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take what ``state_dict`` returned."""
        vars(self).update({name: state[name] for name in _COUNTERS})
        vars(self).update({name: deque(state[name], WINDOW) for name in _WINDOWS})
        self.episodes_in_era = min(self.episodes_in_era, len(self.returns))
