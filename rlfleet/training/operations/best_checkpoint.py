"""Choosing the state of a run that its ``best.pt`` holds."""

import filecmp
import itertools
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rlfleet.errors import BadInput
from rlfleet.training.core import AlgorithmCore
from rlfleet.training.metrics import WINDOW, Result
from rlfleet.training.operations import checkpoint_file
from rlfleet.training.operations.atomic_files import replacing

BEST = "best.pt"


class Played(NamedTuple):
    """A state of the run, and the training episodes of the iteration that started from it."""

    state: dict[str, Any]
    return_mean: float
    episodes: int  # the run's count at the end of that iteration


class BestCheckpoint:
    """Keeps the best state in memory, without any replay buffer, and writes it on request.

    Scores are compared only within one contest: the same evaluation episodes, or training episodes
    between two changes by ``call_envs``. A restore starts a contest too, as the code may differ.

    The mean return of the last 100 training episodes lags behind the policy, and can still be
    rising after a collapse. So that score is credited to the weights that played the best iteration
    among those episodes, and not to the latest weights.

    Args:
        folder: Returns the present path of the run folder.
        state_dict: The algorithm's method of that name.
        session: Differs between a run and its restored copy.
    """

    def __init__(
        self,
        folder: Callable[[], Path],
        core: AlgorithmCore,
        state_dict: Callable[[], dict[str, Any]],
        session: str,
    ) -> None:
        self.folder = folder
        self.core = core
        self.state_dict = state_dict
        self.session = session
        self.best = self.written = self._read()
        self.unwritten: dict[str, Any] | None = None
        self.recent_best: Played | None = None
        self.before_iteration()

    def before_iteration(self) -> None:
        self.playing = None if self.core.config.eval_interval else self._state()

    def after_iteration(self, result: Result) -> None:
        config = self.core.config
        if not config.eval_interval:
            self._offer_training_return()
        elif result["evaluation"]:
            contest = ["evaluation", config.eval_episodes, config.eval_max_length]
            self._offer(contest, result["evaluation"]["return_mean"], self._state())
            self.write()  # evaluations are rare, so this can be on the disk before its score is

    def write(self) -> None:
        if self.unwritten is None:
            return
        file = self.folder() / BEST
        if self.written["contest"] not in (None, self.best["contest"]) and file.exists():
            self._keep_copy(file)  # it may still be the better policy
        checkpoint_file.write(file, self.unwritten | {"best": self.best})
        self.written = self.best
        self.unwritten = None

    def _offer_training_return(self) -> None:
        metrics = self.core.metrics
        if not (self.playing and metrics.returns):
            return
        count = metrics.episodes - self.playing["counters"]["episodes"]
        if count <= 0:
            return
        mean = fmean(list(metrics.returns)[-count:])
        best = self.recent_best
        is_outdated = not best or metrics.episodes - best.episodes >= min(
            WINDOW, metrics.episodes_in_era
        )
        if not best or is_outdated or mean >= best.return_mean:
            best = self.recent_best = Played(self.playing, mean, metrics.episodes)
        if metrics.reached(-math.inf):
            self._offer(["training", metrics.env_changes], fmean(metrics.returns), best.state)

    def _offer(self, contest: list[Any], score: float, state: dict[str, Any]) -> None:
        contest = [self.session, *contest]
        if contest != self.best["contest"]:
            self.write()
        elif score < self.best["score"]:
            return
        self.best = {"contest": contest, "score": score, "steps": state["counters"]["env_steps"]}
        self.unwritten = state

    def _keep_copy(self, file: Path) -> None:
        """Copy it, and do not rename it, so that the folder is never without a ``best.pt``."""
        stem = f"best_at_{self.written['steps']}"
        for suffix in itertools.chain([""], (f"_{i}" for i in itertools.count(2))):
            copy = file.with_name(f"{stem}{suffix}.pt")
            if not copy.exists():
                with file.open("rb") as source, replacing(copy) as target:
                    shutil.copyfileobj(source, target)
                return
            if filecmp.cmp(file, copy, shallow=False):
                return

    def _state(self) -> dict[str, Any]:
        state = {name: part for name, part in self.state_dict().items() if name != "replay"}
        return checkpoint_file.storable(state)

    def _read(self) -> dict[str, Any]:
        try:
            saved = checkpoint_file.read(self.folder() / BEST)
        except (FileNotFoundError, BadInput):
            return {"contest": None}
        return {"contest": [], "steps": saved["counters"]["env_steps"]} | saved.get("best", {})
