"""Many environments, many actions, half precision, and simulators that are slow to build."""

import os

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from toys import AnySpaces, same_weights, start

import rlfleet
from rlfleet.algorithms.ppo import PPOConfig
from rlfleet.errors import BadInput


@pytest.mark.parametrize(
    ("given", "batch", "minibatch"),
    [
        ({}, 1024, 256),
        ({"workers": 0, "envs_per_worker": 1024}, 24 * 1024, 1024),
        ({"workers": 8, "envs_per_worker": 64, "preset": "control"}, 24 * 512, 512),
        ({"workers": 0, "learners": 2, "envs_per_worker": 512}, 24 * 1024, 1024),
        ({"envs_per_worker": 1024, "batch_size": 1024}, 1024, 2048),
        ({"envs_per_worker": 1024, "minibatch_size": 256}, 24 * 2048, 256),
    ],
)
def test_ppos_batch_follows_the_number_of_environments_unless_it_is_set(given, batch, minibatch):
    config = PPOConfig.create(given)
    assert (config.batch_size, config.minibatch_size) == (batch, minibatch)


def test_a_vector_that_cannot_fit_is_refused_before_it_is_built():
    with pytest.raises(BadInput, match="envs_per_worker needs"):
        rlfleet.PPO(lambda num_envs: pytest.fail("it was built"), workers=0, envs_per_worker=10**10)


def logged_builds(folder):
    def make(num_envs):
        class Logged(gymnasium.vector.VectorWrapper):
            def close(self):
                with open(folder / str(os.getpid()), "a") as log:
                    log.write("closed ")

        with open(folder / str(os.getpid()), "a") as log:
            log.write("built ")
        return Logged(gymnasium.make_vec("CartPole-v1", num_envs, "vector_entry_point"))

    return make


@pytest.mark.parametrize("workers", [0, 2])
def test_each_worker_builds_its_simulator_once_and_closes_it(workers, tmp_path):
    with rlfleet.PPO(logged_builds(tmp_path), workers=workers, epochs=1) as algo:
        algo.training_iteration()
    assert [log.read_text() for log in tmp_path.iterdir()] == ["built closed "] * max(workers, 1)
    assert algo.faults == []


@pytest.mark.parametrize("workers", [0, 1])
def test_the_trials_simulator_is_closed_if_the_run_is_refused(workers, tmp_path):
    with pytest.raises(BadInput, match="must return a torch.nn.Module"):
        rlfleet.PPO(logged_builds(tmp_path), workers=workers, model=lambda *_: None)
    assert [log.read_text() for log in tmp_path.iterdir()] == ["built closed "]


def test_the_worker_that_ran_the_trial_is_replaced_like_any_other(tmp_path):
    with rlfleet.PPO(logged_builds(tmp_path), workers=1, epochs=1) as algo:
        algo.training_iteration()
        os.kill(algo.worker_pids[0], 9)
        assert algo.training_iteration()["iteration"] == 2 and len(algo.faults) == 1


@pytest.mark.parametrize(
    "settings", [{"epochs": 5}, {"clip": 0.2, "epochs": 5, "minibatches": 4}, None]
)
def test_importance_ratios_over_thousands_of_actions_do_not_overflow(settings):
    def make():
        return AnySpaces(spaces.Box(-1, 1, (8,)), spaces.Box(-1, 1, (5000,)))

    kind = rlfleet.PPO if settings is None else rlfleet.IMPALA
    with kind(make, workers=0, seed=0, lr=0.01, batch_size=256, **settings or {}) as algo:
        assert algo.training_iteration()["diagnostics"]["kl"] > 20


class Autocast(nn.Module):
    def __init__(self, dtype, inputs, outputs):
        super().__init__()
        self.dtype, self.layer = dtype, nn.Linear(inputs, outputs)

    def forward(self, *inputs):
        with torch.autocast("cpu", self.dtype):
            return self.layer(torch.cat(inputs, 1))


class Halved(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.body = Autocast(dtype, 4, 3)

    def forward(self, x):
        return self.body(x).split([2, 1], 1)


class HalvedWithMemory(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.body = Autocast(dtype, 6, 5)

    def initial_state(self, count):
        return torch.zeros(count, 2)

    def forward(self, x, state):
        return self.body(x, state).tanh().split([2, 1, 2], 1)


class HalvedSAC(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.actor, self.values = Autocast(dtype, 3, 2), Autocast(dtype, 4, 2)

    def critic(self, observations, actions):
        return self.values(observations, actions).unbind(1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "model"),
    [("PPO", Halved), ("IMPALA", Halved), ("PPO", HalvedWithMemory), ("SAC", HalvedSAC)],
)
def test_a_model_under_autocast_trains_and_acts(name, model, dtype):
    settings = {"model": lambda *_: model(dtype), "batch_size": 128}
    with start(name, **settings) as algo, start(name, **settings) as untrained:
        assert np.isfinite(algo.training_iteration()["losses"]["total"])
        policy = algo.policy
        assert policy.action_space.contains(policy.act(policy.observation_space.sample()))
        assert not same_weights(algo, untrained)


def test_sac_encodes_each_image_once_for_each_network_that_needs_it():
    def make():
        return AnySpaces(spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.Box(-1, 1, (1,)))

    settings = {"workers": 0, "replay_capacity": 200, "updates_per_step": 1e-6}
    with rlfleet.SAC(make, **settings) as algo:
        algo.training_iteration()
        calls = []
        for network in algo.network, algo.target_network:
            network.model.encoders[0].register_forward_hook(lambda *_: calls.append(1))
        algo.loss(algo.replay_batch())
    assert len(calls) == 3  # the observation, and the next one in both networks
