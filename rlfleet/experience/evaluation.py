"""Evaluation: whole episodes with a fixed snapshot, in environments that training never uses."""

import math
import time
import warnings
from collections.abc import Generator
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from rlfleet.envs.reading import require_finite
from rlfleet.envs.source import EnvSource
from rlfleet.envs.vector import LoopEnvs, make_envs
from rlfleet.experience.rollout import EnvRunner
from rlfleet.models.acting import Policy, Snapshot
from rlfleet.nested import means
from rlfleet.randomness import PrivateRandomness, seed_global_generators
from rlfleet.workers.pool import Pool

MOST_GROUPS = 8  # a short evaluation is cut into about this many groups, for workers to share


class Job(NamedTuple):
    """One worker's part of an evaluation."""

    starts: range  # the number of the first episode in each of its groups
    group_size: int
    episodes: int  # in the whole evaluation, so the last group may have fewer to play
    seed: int
    explore: bool


class Episode(NamedTuple):
    number: int
    total: float
    length: int
    info: dict[str, float]
    cut: bool


def evaluate(
    evaluators: Pool,
    source: EnvSource,
    most_envs: int,
    slice_s: float,
    episodes: int,
    explore: bool | None,
    seed: int,
) -> dict[str, Any]:
    """Share the episodes among a pool of :class:`Evaluator`, and summarise them.

    Episodes are played in groups, side by side. A network rounds differently in batches of other
    sizes, so the groups do not depend on the number of workers, and neither do the results.

    If ``explore`` is None, actions are sampled in ale-py's games, and are greedy otherwise. A
    greedy policy can wait for ever for a ball that only an action would launch.
    """
    explore = source.is_atari if explore is None else explore
    if source.vector_size:
        size = min(source.vector_size, episodes)
    else:
        size = min(most_envs, math.ceil(episodes / MOST_GROUPS))
    starts = range(0, episodes, size)
    count = min(len(evaluators.alive), len(starts))
    calls = [(Job(starts[i::count], size, episodes, seed, explore), slice_s) for i in range(count)]
    while None in (replies := evaluators.map("advance", calls)):
        pass
    played = sorted(episode for reply in replies for episode in reply)
    _, returns, lengths, infos, cut = zip(*played, strict=True)
    if any(cut):
        message = f"{sum(cut)} of {episodes} evaluation episodes were cut at eval_max_length steps."
        warnings.warn(f"{message} Give the environment a time limit, or raise it.", stacklevel=3)
    return {
        "return_mean": fmean(returns),
        "return_stderr": stdev(returns) / math.sqrt(episodes) if episodes > 1 else None,
        "returns": list(returns),
        "episodes": episodes,
        "cut_episodes": sum(cut),
        "length_mean": fmean(lengths),
        "info": means(infos),
    }


class Evaluator(EnvRunner):
    """Plays evaluation episodes, and cuts any that are longer than ``max_length``."""

    def __init__(self, source: EnvSource, policy: Policy, max_length: int) -> None:
        self.source = source
        self.policy = policy.copy()
        self.max_length = max_length
        self.randomness = PrivateRandomness(0)
        self.job: Job | None = None
        self.envs = None
        self.group_size = 0  # what ``envs`` was made for
        self.copies = 0  # how many it has, which may be more

    def load(self, snapshot: Snapshot) -> None:
        self._drop_job()
        self.policy.load(snapshot)
        self.max_length = snapshot.settings["eval_max_length"]

    def advance(self, job: Job, seconds: float) -> list[Episode] | None:
        """Work on ``job`` for some ``seconds``, and return its episodes if it is finished.

        Working in slices keeps a long evaluation from looking like a worker that hangs.
        """
        if job != self.job:
            self._drop_job()
            self.job = job
            self.episodes: list[Episode] = []
            self.steps = self._play(job)
        deadline = time.monotonic() + seconds
        with self.randomness:
            return None if any(time.monotonic() > deadline for _ in self.steps) else self.episodes

    def close(self) -> None:
        self._drop_job()
        self._close_envs()

    def _drop_job(self) -> None:
        if self.job:
            self.job = None
            self.steps.close()

    def _close_envs(self) -> None:
        envs = self.envs
        self.envs = None
        if envs is not None:
            envs.close()

    def _play(self, job: Job) -> Generator[None, None, None]:
        """Play the job's groups, and yield after each step."""
        source = self.source
        keep = False
        try:
            if not source.vector_size:
                self._make_envs(job.group_size, job.seed)
            elif source.reset_will_do and (self.envs is None or self.group_size != job.group_size):
                # It serves later evaluations too, so it must not depend on this one's seed.
                self._make_envs(job.group_size, 0)
            for start in job.starts:
                if not source.reset_will_do:
                    self._make_envs(job.group_size, _episode_seed(job, start))
                yield from self._play_group(job, start)
            keep = bool(source.vector_size) and source.reset_will_do  # it may be slow to build
        finally:
            if not keep:
                self._close_envs()

    def _make_envs(self, group_size: int, seed: int) -> None:
        self._close_envs()
        self.group_size = group_size
        self.copies = group_size
        seed_global_generators(seed)
        if not self.source.vector_size:
            self.envs = LoopEnvs(self.source, group_size)
            return
        try:
            self.envs = make_envs(self.source, group_size, seed)
        except Exception:  # some cannot be made smaller, such as one with a row for each player
            if group_size == self.source.vector_size:
                raise
            self.copies = self.source.vector_size
            self.envs = make_envs(self.source, self.copies, seed)

    def _play_group(self, job: Job, start: int) -> Generator[None, None, None]:
        # Each copy plays one episode to its end. Keeping the first episodes to finish would favour
        # short ones.
        numbers = range(start, start + self.copies)
        seeds = [_episode_seed(job, number) for number in numbers]
        rng = np.random.default_rng(seeds)
        seed_global_generators(rng)
        self.reset(seeds)
        wanted = min(job.group_size, job.episodes - start)
        playing = np.arange(self.copies) < wanted
        totals = np.zeros(self.copies)
        lengths = np.zeros(self.copies, int)
        infos: list[dict[str, float]] = [{}] * self.copies
        while playing.any() and lengths.max() < self.max_length:
            require_finite(self.last, "observation")
            _, rewards, terminated, truncated = self.step(rng if job.explore else None)
            rewards = np.where(playing, rewards, 0)
            require_finite(rewards, "reward")
            totals += rewards
            lengths += playing
            for i, info in self.envs.last_infos.items():
                infos[i] = info if playing[i] else infos[i]
            playing &= ~(terminated | truncated)
            yield
        columns = totals.tolist(), lengths.tolist(), infos, playing.tolist()
        self.episodes += map(Episode, numbers[:wanted], *columns)


def _episode_seed(job: Job, number: int) -> int:
    return int(np.random.default_rng((job.seed, number)).integers(2**30))
