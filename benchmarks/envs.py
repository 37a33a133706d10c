"""The benchmarks' environments. Every library is given the same function from ``BY_NAME``.

A library that is given an id builds the environment in its own way. Stable-Baselines3, for example,
sets ``render_mode``, and LunarLander then simulates exhaust particles, which makes it much slower.
"""

import time
from pathlib import Path
from typing import Any

import gymnasium as gym

SLEEP_S = 0.005
# The ids that rlfleet may be given. It then steps every copy in one call, and the page says so.
IDS = VECTOR_CARTPOLE, VECTOR_PONG = "CartPole-v1", "ALE/Pong-v5"


def cartpole() -> gym.Env:
    return gym.make("CartPole-v1")


def lunar_lander() -> gym.Env:
    return gym.make("LunarLander-v3")


def pendulum() -> gym.Env:
    return gym.make("Pendulum-v1")


def continuous_lander() -> gym.Env:
    return gym.make("LunarLanderContinuous-v3")


def breakout() -> gym.Env:
    from minatar.gym import BaseEnv

    return BaseEnv("breakout", use_minimal_action_set=True)  # MinAtar/Breakout-v1


def space_invaders() -> gym.Env:
    from minatar.gym import BaseEnv

    return BaseEnv("space_invaders", use_minimal_action_set=True)


def vector_pong(num_envs: int, frame_size: int, threads: int) -> Any:
    """ALE/Pong-v5 for a peer, stepped and preprocessed in C++ as the atari preset has it.

    The peers expect an environment to reset in the step that ends its episode.
    """
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(
        "pong",
        num_envs,
        num_threads=threads,
        repeat_action_probability=0.25,
        img_height=frame_size,
        img_width=frame_size,
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
    )


class Sleep(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(SLEEP_S)
        return self.env.step(action)


def sleepy() -> gym.Env:
    """CartPole that waits at every step, as a simulator on another machine would."""
    return Sleep(cartpole())


def repeat_previous() -> gym.Env:
    """Name the suit of a card that was dealt a few steps ago. Guessing earns -0.5, and recall 1."""
    from popgym.envs.repeat_previous import RepeatPreviousEasy

    return RepeatPreviousEasy()


class LogReturns(gym.Wrapper):
    """Appends each episode's return to a file, which many processes may share."""

    def __init__(self, env: gym.Env, log: Path) -> None:
        super().__init__(env)
        self.file = log.open("ab", buffering=0)
        self.total = 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.total = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        _, reward, terminated, truncated, _ = step = self.env.step(action)
        self.total += float(reward)
        if terminated or truncated:
            self.file.write(f"{self.total}\n".encode())
        return step

    def close(self) -> None:
        self.file.close()
        super().close()


_MAKERS = cartpole, lunar_lander, pendulum, continuous_lander
_MAKERS += breakout, space_invaders, sleepy, repeat_previous
BY_NAME = {make.__name__: make for make in _MAKERS}
