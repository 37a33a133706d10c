"""A recommender's users, whose interests drift and whose patience depends on what they watch.

The rules are those of RecSim's interest-evolution environment (Ie et al., 2019).
"""

from numbers import Integral
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlfleet.errors import BadInput
from rlfleet.nested import Nest, map_leaves

TOPIC_QUALITY = np.concatenate([np.linspace(-3, 0, 14), np.linspace(0, 3, 6)])
TOPICS = len(TOPIC_QUALITY)
QUALITY_STD = 0.1
TIME_BUDGET = 200.0
ITEM_LENGTH = 4.0
REFUND = 0.9 / 3.4  # budget given back for each unit of watch time and of quality
NO_CLICK_WEIGHT = 2.0
NO_CLICK_COST = 0.5
ONE_HOT = np.eye(TOPICS, dtype=np.float32)


def _require_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise BadInput(f"{name} is {value!r}, but it must be a whole number, 1 or more.")


class Users:
    """Simulates ``count`` users at once. Both environments below are built on this class."""

    def __init__(self, count: int, num_candidates: int, slate_size: int) -> None:
        _require_count("num_candidates", num_candidates)
        _require_count("slate_size", slate_size)
        if slate_size > num_candidates:
            raise BadInput(
                f"slate_size is {slate_size}, but there are only {num_candidates} candidates. "
                "Lower it, or raise num_candidates."
            )
        self.num_candidates = num_candidates
        self.slate_size = slate_size
        self.interests = np.zeros((count, TOPICS))
        self.budget = np.zeros(count)
        self.topics = np.zeros((count, num_candidates), np.int64)
        self.click = np.zeros((count, slate_size), np.int8)
        self.watch_time = np.zeros((count, slate_size), np.float32)
        self.action_space = spaces.MultiDiscrete([num_candidates] * slate_size)
        response: dict[str, spaces.Space] = {
            "click": spaces.MultiBinary(slate_size),
            "watch_time": spaces.Box(0, ITEM_LENGTH, (slate_size,)),
        }
        self.observation_space = spaces.Dict(
            user=spaces.Dict(interests=spaces.Box(-1, 1, (TOPICS,))),
            candidates=spaces.Dict(topics=spaces.Box(0, 1, (num_candidates, TOPICS))),
            response=spaces.Dict(response),
        )

    def replace(self, leaving: np.ndarray, rng: np.random.Generator) -> None:
        """Start a new user wherever ``leaving`` ``[count]`` is true."""
        self.interests[leaving] = rng.uniform(-1, 1, (leaving.sum(), TOPICS))
        self.budget[leaving] = TIME_BUDGET
        self.click[leaving] = self.watch_time[leaving] = 0

    def offer(self, rng: np.random.Generator) -> Nest:
        """Draw new candidates, and return the observations, ``[count, ...]`` at each leaf."""
        self.topics = rng.integers(TOPICS, size=self.topics.shape)
        return {
            "user": {"interests": self.interests.astype(np.float32)},
            "candidates": {"topics": ONE_HOT.take(self.topics, axis=0)},
            "response": {"click": self.click.copy(), "watch_time": self.watch_time.copy()},
        }

    def checked(self, action: Any, shape: tuple[int, ...]) -> np.ndarray:
        """Check the shape and indices of ``action``, and return slates ``[count, slate_size]``."""
        slates = np.asarray(action)
        if slates.shape != shape or slates.dtype.kind not in "iu":
            raise BadInput(
                f"The action must be integers of shape {shape}, one candidate index for each "
                f"slot, but it is {slates.dtype} of shape {slates.shape}."
            )
        outside = slates[(slates < 0) | (slates >= self.num_candidates)]
        if outside.size:
            raise BadInput(
                f"The action names candidate {outside[0]}, but the candidates are numbered "
                f"0 to {self.num_candidates - 1}."
            )
        return slates.reshape(-1, self.slate_size)

    def respond(self, slates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Show each user a slate ``[count, slate_size]``. Return the watch times ``[count]``."""
        everyone = np.arange(len(slates))
        topics = self.topics[everyone[:, None], slates]
        first_slot = (slates[:, :, None] == slates[:, None, :]).argmax(-1)
        shown = first_slot == np.arange(self.slate_size)  # an item listed twice is shown once
        edges = ((self.interests[everyone[:, None], topics] + 1) * shown).cumsum(-1)
        draw = rng.random(len(slates)) * (edges[:, -1] + NO_CLICK_WEIGHT)
        slot = (draw[:, None] >= edges).sum(-1)  # one past the last slot is no click
        clicked = slot < self.slate_size

        who = everyone[clicked]
        topic = topics[clicked, slot[clicked]]
        watched = np.where(clicked, self.budget.clip(0, ITEM_LENGTH), 0.0)
        # Only a watched item's quality has any effect, so the others' is never drawn.
        quality = TOPIC_QUALITY[topic] + QUALITY_STD * rng.standard_normal(len(who))
        self.budget[who] += watched[who] * (REFUND * quality - 1)
        self.budget[~clicked] -= NO_CLICK_COST

        interest = self.interests[who, topic]
        change = 0.3 * (1 - abs(interest)) * (1 - interest)
        grows = rng.random(len(who)) < (interest + 1) / 2
        self.interests[who, topic] = (interest + np.where(grows, change, -change)).clip(-1, 1)

        self.click[:] = slot[:, None] == np.arange(self.slate_size)
        self.watch_time[:] = self.click * watched[:, None]
        return watched


class InterestEvolution(gymnasium.Env):
    """A recommender in which each episode is one user's session.

    An action shows ``slate_size`` of ``num_candidates`` items, and the reward is the watch time.
    """

    def __init__(self, num_candidates: int = 10, slate_size: int = 3) -> None:
        self.users = Users(1, num_candidates, slate_size)
        self.observation_space = self.users.observation_space
        self.action_space = self.users.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Nest, dict]:
        super().reset(seed=seed)
        self.users.replace(np.ones(1, bool), self.np_random)
        return self._offer(), {}

    def step(self, action: Any) -> tuple[Nest, float, bool, bool, dict]:
        slates = self.users.checked(action, (self.users.slate_size,))
        watched = self.users.respond(slates, self.np_random)
        return self._offer(), float(watched[0]), bool(self.users.budget[0] <= 0), False, {}

    def _offer(self) -> Nest:
        return map_leaves(lambda leaf: leaf[0], self.users.offer(self.np_random))


class InterestEvolutionVector(VectorEnv):
    """The same recommender for ``num_envs`` users at once, with next-step autoreset."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        num_candidates: int = 10,
        slate_size: int = 3,
        max_episode_steps: int | None = None,
    ) -> None:
        _require_count("num_envs", num_envs)
        if max_episode_steps is not None:
            _require_count("max_episode_steps", max_episode_steps)
        self.num_envs = num_envs
        self.max_episode_steps = max_episode_steps or np.inf
        self.users = Users(num_envs, num_candidates, slate_size)
        self.single_observation_space = self.users.observation_space
        self.single_action_space = self.users.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.steps = np.zeros(num_envs, np.int64)
        self.ended = np.ones(num_envs, bool)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Nest, dict]:
        super().reset(seed=seed)
        self.users.replace(np.ones(self.num_envs, bool), self.np_random)
        self.steps[:] = self.ended[:] = 0
        return self.users.offer(self.np_random), {}

    def step(self, actions: Any) -> tuple[Nest, np.ndarray, np.ndarray, np.ndarray, dict]:
        slates = self.users.checked(actions, (self.num_envs, self.users.slate_size))
        watched = self.users.respond(slates, self.np_random)
        self.steps += 1
        if self.ended.any():
            self.users.replace(self.ended, self.np_random)
            watched[self.ended] = self.steps[self.ended] = 0
        terminated = self.users.budget <= 0
        truncated = self.steps >= self.max_episode_steps
        self.ended = terminated | truncated
        return self.users.offer(self.np_random), watched, terminated, truncated, {}
