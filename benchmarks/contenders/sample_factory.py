"""Sample Factory's asynchronous PPO."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
from sample_factory.algo.runners.runner import AlgoObserver, Runner
from sample_factory.algo.utils.context import global_model_factory
from sample_factory.algo.utils.make_env import BatchedListToDictWrapper
from sample_factory.algo.utils.misc import EPISODIC
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.model.actor_critic import create_actor_critic
from sample_factory.model.encoder import Encoder
from sample_factory.train import make_runner

from benchmarks import envs
from benchmarks.contenders import pong_network
from benchmarks.contenders.tally import Job, Tally, emit, read_job

# Sample Factory reads this attribute through its wrapper, which worked before Gymnasium 1.0.
if not hasattr(gym.Wrapper, "__getattr__"):
    BatchedListToDictWrapper.num_agents = property(lambda self: self.env.num_agents)


class VectorPong(gym.Env):
    """ale-py's vector environment, as one environment with an agent for each game."""

    def __init__(self, job: Job, *_: Any, **__: Any) -> None:
        # With double buffering, each worker steps two groups of games in turn.
        self.num_agents = job["n_envs"] // (2 * job["workers"])
        self.games = envs.vector_pong(self.num_agents, job["frame_size"], job["env_threads"])
        self.observation_space = self.games.single_observation_space
        self.action_space = self.games.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        # ale-py gives its games consecutive seeds, and Sample Factory its groups.
        return self.games.reset(seed=seed and seed * self.num_agents)[0], {}

    def step(self, actions: np.ndarray) -> Any:
        frames, rewards, terminated, truncated, _ = self.games.step(actions)
        return frames, rewards.astype(np.float32), terminated, truncated, {}


class PongEncoder(Encoder):
    def __init__(self, cfg: Any, observation_space: Any) -> None:
        super().__init__(cfg)
        self.frame_size = observation_space["obs"].shape[-1]
        self.layers = pong_network.encoder(self.frame_size)

    def forward(self, observations: Any) -> Any:
        return self.layers(observations["obs"])

    def get_out_size(self) -> int:
        return pong_network.WIDTH[self.frame_size]


def make_env(name: str, *_: Any, **__: Any) -> gym.Env:
    return envs.BY_NAME[name]()


class Stop(AlgoObserver):
    def __init__(self, tally: Tally) -> None:
        self.tally = tally

    def on_episodes(self, runner: Runner, message: dict[str, Any], policy: int) -> None:
        self.tally.add(np.atleast_1d(message[EPISODIC]["reward"]))

    def on_training_step(self, runner: Runner, iteration: int) -> None:
        steps = runner.env_steps.get(0, 0)
        if not runner.stopped and self.tally.report(steps, steps):
            runner.cfg.train_for_env_steps = 0  # it stops when it has passed this


def main() -> None:
    job = read_job()
    options = {
        **job["options"],
        "env": job["env"],
        "device": "gpu" if job.get("device") == "cuda" else "cpu",
        "seed": job["seed"],
        "num_workers": max(job["workers"], 1),
        "serial_mode": job["workers"] == 0,
    }
    argv = [f"--{name}={value}" for name, value in options.items()]
    if job["env"] == "pong":
        register_env("pong", functools.partial(VectorPong, job))
        global_model_factory().register_encoder_factory(PongEncoder)
    else:
        register_env(job["env"], make_env)
    _, runner = make_runner(parse_full_cfg(parse_sf_args(argv)[0], argv))
    stop = Stop(Tally(job))
    runner.register_observer(stop)
    runner.register_episodic_stats_handler(stop.on_episodes)
    if status := runner.init():
        raise SystemExit(status)
    info = runner.env_info
    network = create_actor_critic(runner.cfg, info.obs_space, info.action_space)
    emit(parameters=sum(p.numel() for p in network.parameters()))
    raise SystemExit(runner.run())


if __name__ == "__main__":
    main()
