"""The rollout worker, which steps environments with a policy and returns fragments."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlfleet import nested
from rlfleet.envs.calls import Called, call_and_watch, set_attributes
from rlfleet.envs.reading import require_finite
from rlfleet.envs.source import EnvSource
from rlfleet.envs.vector import LoopEnvs, make_envs
from rlfleet.experience.filler import FillerSteps
from rlfleet.experience.frames import SharedFrames
from rlfleet.experience.steps import Fragment, Steps, rows
from rlfleet.models.acting import Choice, Policy, Snapshot
from rlfleet.models.normalizer import Moments
from rlfleet.nested import Nest
from rlfleet.randomness import PrivateRandomness
from rlfleet.workers.parcels import Parcel


class EnvRunner:
    """A policy acting in several environments. Training and evaluation both step through this."""

    policy: Policy
    envs: Any

    def reset(self, seeds: Any) -> None:
        """Start a new episode in each environment, with one seed for each."""
        self.last = self.envs.reset(seeds)
        self.state: Nest = None  # what a recurrent actor carries from step to step
        self.all_live = np.ones(len(seeds), bool)
        self.live = self.all_live  # False where the next step is a filler step

    def step(self, rng: np.random.Generator | None) -> tuple[Choice, Any, Any, Any]:
        """Take one step in each environment. Without ``rng``, the actions are greedy.

        Returns:
            The policy's choice, then the rewards, ``terminated`` and ``truncated``, each ``[B]``.
        """
        choice = self.policy.choose(self.last, rng, self.state, self.envs.masks, self.live)
        actions = self.policy.to_env(choice.actions)
        self.last, rewards, terminated, truncated = self.envs.step(actions)
        self.state = choice.state
        self.live = ~(terminated | truncated) if self.envs.last_infos else self.all_live
        if self.envs.resets_at_once:  # no filler step follows, so the next episode starts now
            self.state = nested.where(self.live, self.state, self.policy.first_state(len(rewards)))
            self.live = self.all_live
        return choice, rewards, terminated, truncated


class RolloutWorker(EnvRunner):
    """Steps ``count`` environments with the last snapshot that it was given.

    Attributes:
        policy: Its own copy of the policy.
        envs: The environments. ``envs.step(actions)`` steps them all.
        last: Their latest observations, before normalisation.
    """

    def __init__(
        self, source: EnvSource, policy: Policy, count: int, seed: Any, gamma: float = 0.99
    ) -> None:
        self.source = source
        self.policy = policy.copy()
        self.count = count
        self.gamma = gamma
        self.rng = np.random.default_rng(seed)
        self.randomness = PrivateRandomness(self.rng.spawn(1)[0])
        self.era = 0
        self.settings: Mapping[str, Any] = {}
        build_seed = int(self.rng.spawn(1)[0].integers(2**30))
        with self.randomness:
            self._start(source.take_kept(count) or make_envs(source, count, build_seed))

    def load(self, snapshot: Snapshot) -> None:
        """Act with this snapshot from now on."""
        self.policy.load(snapshot)
        self.era = snapshot.era
        self.settings = snapshot.settings
        self.gamma = snapshot.settings.get("gamma", self.gamma)

    def sample(self, length: int) -> Fragment:
        """Take ``length`` steps in each environment, counting filler steps."""
        fillers = FillerSteps(self.count, length) if self.envs.resets_at_once else None
        with self.randomness:
            taken, infos = self._collect(length, fillers)
        learned = taken.rewards.clip(-1, 1) if self.settings.get("clip_rewards") else taken.rewards
        returns, lengths, discounted, eras = self._add_up(taken, learned)
        steps = taken._replace(rewards=learned.astype(np.float32))
        if fillers:
            steps = fillers.insert(steps)
        return Fragment(
            steps._replace(obs=self._for_learner(steps.obs)),
            self.policy.version,
            int(taken.valid.sum()),
            returns,
            self._measure(taken.obs, fillers),
            Moments.of(discounted[taken.valid]),
            lengths,
            infos,
            eras,
        )

    def sample_with(self, snapshot: Snapshot, length: int) -> Fragment:
        """Load a snapshot and sample, in one call."""
        self.load(snapshot)
        return self.sample(length)

    def in_parcel(self, method: str, *args: Any) -> Fragment:
        """Sample with ``method``, and wrap the steps so that the learner need not read them."""
        fragment = getattr(self, method)(*args)
        fragment.parcel = Parcel(vars(fragment).pop("steps"))
        return fragment

    def call_envs(self, name: str, args: tuple[Any, ...]) -> Called:
        """Call a method of each environment, through its wrappers."""
        with self.randomness:
            if not isinstance(self.envs, LoopEnvs) and not self.source.vector_size:
                # An id's vector implementation has no single environments to call.
                self.envs.close()
                self._start(LoopEnvs(self.source, self.count))
            return call_and_watch(self.envs, name, args)

    def repeat_calls(self, calls: Iterable[Any], attributes: Mapping[Any, Any]) -> None:
        """Catch up with the ``call_envs`` that came before this worker started."""
        for name, args in calls:
            self.call_envs(name, args)
        set_attributes(self.envs, attributes)
        with self.randomness:
            self._start(self.envs)  # an environment may apply a change only when it is reset

    def close(self) -> None:
        """Close the environments."""
        self.envs.close()

    def _start(self, envs: Any) -> None:
        self.envs = envs
        self.last_measured = False
        self.reset(self.rng.integers(2**30, size=self.count).tolist())
        # For each episode in progress: its return, length and discounted sum so far.
        self.sums = np.zeros((3, self.count))
        self.episode_eras = np.zeros(self.count, int)  # that of each one's first step

    def _collect(
        self, length: int, fillers: FillerSteps | None
    ) -> tuple[Steps, list[dict[str, float]]]:
        """Return steps with raw observations and rewards, and each ended episode's last info."""
        observations = [self.last]
        outcomes = []
        stored = []
        infos: list[dict[str, float]] = []
        for _ in range(length):
            valid = self.live
            choice, rewards, terminated, truncated = self.step(self.rng)
            observations.append(self.last)
            outcomes.append((choice.actions, rewards, terminated, truncated, valid))
            stored.append((choice.log_probs, choice.extras))
            infos += self.envs.last_infos.values()
            if fillers:
                fillers.add(self.envs.reached, terminated | truncated)
                if fillers.is_full():
                    break
        obs = nested.stack(observations)
        log_probs, extras = nested.stack(stored)
        actions, rewards, terminated, truncated, valid = map(np.array, zip(*outcomes, strict=True))
        rewards[~valid] = 0  # a vector wrapper may have changed the rewards of filler steps too
        require_finite(obs, "observation")
        require_finite(rewards.astype(np.float32), "reward")
        return Steps(obs, actions, log_probs, rewards, terminated, truncated, valid, extras), infos

    def _for_learner(self, raw: Nest) -> Nest:
        """The observations as the policy saw them, with shared frames if the run asks for that."""
        seen = self.policy.normalize(raw)
        shared = self.settings.get("share_frames") and getattr(seen, "ndim", 0) > 3
        return SharedFrames.of(seen) if shared else seen

    def _add_up(
        self, taken: Steps, learned: np.ndarray
    ) -> tuple[list[float], list[int], np.ndarray, list[int]]:
        """Follow each episode through these steps, with ``learned`` as the learner's rewards.

        Returns:
            The returns and the lengths of the episodes that ended, each step's discounted sum
            ``[T, B]``, and the era in which each of those episodes began.
        """
        ended = taken.terminated | taken.truncated
        self.episode_eras[self.sums[1] == 0] = self.era
        sums = np.stack([taken.rewards, taken.valid, learned], 1)  # [T, 3, B]
        carried = ~ended[:, None] * np.array([[1], [1], [self.gamma]])
        for row, fraction in zip(sums, carried, strict=True):
            row += self.sums
            self.sums = row * fraction
        totals, lengths, discounted = sums.swapaxes(0, 1)
        eras = np.where(ended.cumsum(0) == 1, self.episode_eras, self.era)
        self.episode_eras[ended.any(0)] = self.era
        returns = totals[ended].tolist()
        return returns, lengths[ended].astype(int).tolist(), discounted, eras[ended].tolist()

    def _measure(self, obs: Nest, fillers: FillerSteps | None) -> list[Moments | None] | None:
        """The moments of the observations that the environments have produced, each one once."""
        first = int(self.last_measured)  # a fragment starts with the previous one's last
        self.last_measured = True
        if self.policy.normalizer is None:
            return None
        new = rows(nested.map_leaves(lambda x: x[first:], obs))
        if fillers:
            new = nested.concatenate([new, *fillers.final_observations])
        return self.policy.normalizer.measure(new)


class RawObservationWorker(RolloutWorker):
    """Sends observations as the environment gave them, for a learner that normalises them later."""

    def _for_learner(self, raw: Nest) -> Nest:
        return raw
