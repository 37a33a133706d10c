"""Stable-Baselines3's PPO."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from benchmarks import envs
from benchmarks.contenders import pong_network
from benchmarks.contenders.tally import Job, Tally, emit, linear_schedules, read_job


class VectorPong(VecEnv):
    """ale-py's vector environment, with the interface that Stable-Baselines3 expects."""

    def __init__(self, job: Job) -> None:
        self.games = envs.vector_pong(job["n_envs"], job["frame_size"], job["env_threads"])
        spaces = self.games.single_observation_space, self.games.single_action_space
        super().__init__(job["n_envs"], *spaces)

    def reset(self) -> np.ndarray:
        return self.games.reset(seed=self._seeds[0])[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.games.send(actions)

    def step_wait(self) -> Any:
        frames, rewards, terminated, truncated, info = self.games.recv()
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for index in np.flatnonzero(truncated & ~terminated):
            infos[index]["TimeLimit.truncated"] = True
            infos[index]["terminal_observation"] = info["final_obs"][index]
        return frames, rewards.astype(np.float32), terminated | truncated, infos

    def close(self) -> None:
        self.games.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.games, attr_name)] * self.num_envs

    def _unsupported(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("The games of a vector environment cannot be reached singly.")

    set_attr = env_method = env_is_wrapped = _unsupported


class PongEncoder(BaseFeaturesExtractor):
    def __init__(self, observation_space: Any) -> None:
        frame_size = observation_space.shape[-1]
        super().__init__(observation_space, pong_network.WIDTH[frame_size])
        self.layers = pong_network.encoder(frame_size)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.layers(frames)


class Stop(BaseCallback):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    def _on_step(self) -> bool:
        self.tally.add(info["episode"]["r"] for info in self.locals["infos"] if "episode" in info)
        if self.tally.reached or self.n_calls % self.model.n_steps == 0:
            return not self.tally.report(self.num_timesteps, self.num_timesteps)
        return True


def main() -> None:
    job = read_job()
    torch.set_num_threads(job["threads"])
    options = job["ppo"] | linear_schedules(job)
    if job["env"] == "pong":
        env = VectorPong(job)
        policy = "CnnPolicy"
        options["n_steps"] = job["n_steps"]
        options["policy_kwargs"] = {"features_extractor_class": PongEncoder, "net_arch": []}
    else:
        vector = SubprocVecEnv if job["workers"] else DummyVecEnv
        make = envs.BY_NAME[job["env"]]
        env = make_vec_env(make, job["n_envs"], seed=job["seed"], vec_env_cls=vector)
        policy = "MlpPolicy"
    model = PPO(policy, env, seed=job["seed"], device=job.get("device", "cpu"), **options)
    emit(parameters=sum(p.numel() for p in model.policy.parameters()))
    model.learn(job["n_timesteps"], callback=Stop(Tally(job)))
    env.close()


if __name__ == "__main__":
    main()
