"""What holds for every algorithm."""

import gc
import json

import numpy as np
import psutil
import pytest
import torch
from tolerances import rounding
from torch import nn
from toys import ALGORITHMS, Counter, same_weights, start

import rlfleet
from rlfleet.errors import BadInput
from rlfleet.experience.steps import rows
from rlfleet.training.learner import Learner
from rlfleet.training.optimizer_set import OptimizerSet
from rlfleet.training.team import Team

KEYS = {"iteration", "env_steps", "trained_steps", "episodes", "return_mean", "wall_s"}
KEYS |= {"steps_per_s", "policy_lag", "workers_alive", "timers", "losses"}
KEYS |= {"length_mean", "info", "diagnostics"}
every_algorithm = pytest.mark.parametrize("name", ALGORITHMS)


@every_algorithm
def test_a_result_is_plain_json_with_the_same_keys(name):
    with start(name, workers=2) as algo:
        result = algo.training_iteration()
    assert set(result) == KEYS and json.loads(json.dumps(result, allow_nan=False)) == result
    assert set(result["timers"]) == {"wait", "batch", "learn", "broadcast", "evaluate"}
    assert result["iteration"] == 1 and result["workers_alive"] == 2


def test_return_mean_is_none_before_the_first_episode():
    with rlfleet.PPO(lambda: Counter(10_000), workers=0) as algo:
        assert algo.training_iteration()["return_mean"] is None


def test_stop_return_needs_a_full_window():
    with rlfleet.PPO(lambda: Counter(100), workers=0, epochs=1) as algo:
        history = algo.train(stop_return=1, progress=False)
    assert history[-2]["return_mean"] == 100
    assert history[-2]["episodes"] < 100 <= history[-1]["episodes"]


def test_max_steps_counts_from_the_start_of_the_run():
    with start("PPO") as algo:
        first = algo.train(max_steps=1500, progress=False)
        assert algo.train(max_steps=1500, progress=False) == []
        second = algo.train(max_steps=2500, progress=False)
    assert [result["iteration"] for result in first + second] == [1, 2, 3]


@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in ALGORITHMS), ("PPO", 2)])
def test_a_seed_repeats_a_run_exactly_whatever_evaluation_does(name, workers):
    runs = []
    for seed, extra in ((1, {}), (1, {"eval_interval": 2000, "eval_episodes": 2}), (2, {})):
        with start(name, seed=seed, workers=workers, normalize_obs=True, **extra) as algo:
            algo.train(max_steps=5000, progress=False)
        runs.append(algo)
    assert same_weights(runs[0], runs[1]) and not same_weights(runs[0], runs[2])


def test_a_run_leaves_global_state_alone():
    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[2], torch.get_num_threads()

    before = state()
    with start("IMPALA") as algo:
        algo.training_iteration()
    assert state() == before


def test_dropping_an_algorithm_stops_its_workers():
    algo = start("IMPALA", workers=2)
    algo.training_iteration()
    pids = algo.worker_pids
    del algo
    gc.collect()
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def test_an_interrupted_run_stops_its_workers_and_can_carry_on(monkeypatch):
    def interrupt(batch):
        raise KeyboardInterrupt

    with start("IMPALA", workers=2) as algo:
        pids = algo.worker_pids
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(algo, "loss", interrupt)
            algo.train(max_steps=10_000)
        assert not any(map(psutil.pid_exists, pids))
        assert algo.train(max_steps=10_000, progress=False)[-1]["workers_alive"] == 2
    with pytest.raises(RuntimeError, match="closed"):
        algo.training_iteration()


def test_the_learner_steps_as_torchs_adam_does():
    ours, theirs = nn.Linear(3, 2), nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    rates = {"weight": 0.1, "bias": 0.01}
    adam = {name: {"lr": lr, "betas": (0.7, 0.999)} for name, lr in rates.items()}
    learner = Learner(ours, torch.device("cpu"), OptimizerSet(ours, str, adam), Team())
    learner.max_grad_norm = 0.5
    groups = [{"params": p, "lr": rates[name]} for name, p in theirs.named_parameters()]
    optimizer = torch.optim.Adam(groups, betas=(0.7, 0.999), eps=1e-5)
    for x in torch.linspace(-2, 2, 60).view(5, 4, 3):
        learner.update({"total": ours(x).square().mean()})
        optimizer.zero_grad()
        theirs(x).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


class Moody(nn.Module):
    """Each of its layers does one thing in train mode, and another in eval mode."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        hidden = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 32))
        self.body = nn.Sequential(nn.BatchNorm1d(4), hidden, nn.Dropout(0.5), nn.Tanh())
        self.actor, self.critic = nn.Linear(32, action_space.n), nn.Linear(32, 1)
        self.unused = nn.Linear(1, 1)

    def forward(self, observations):
        features = self.body(observations)
        return self.actor(features), self.critic(features)


def log_ratios_before_an_update(algo):
    batch = algo.to_device(algo.workers.map("sample", [(8,)])[0].steps)
    log_probs, _, _ = algo.network.evaluate(rows(batch.obs), rows(batch.actions), {})
    return log_probs - rows(batch.log_probs)


@pytest.mark.parametrize("name", ["PPO", "IMPALA"])
def test_workers_and_learner_agree_on_a_model_with_batchnorm_and_dropout(name):
    with start(name, model=Moody) as algo:
        for _ in range(3):
            assert log_ratios_before_an_update(algo).abs().max() < rounding(2)
            algo.training_iteration()
        assert algo.network.model.body[0].running_var.max() < 0.99  # it still follows the data
        algo.network.train()
        assert log_ratios_before_an_update(algo).abs().max() > 0.01


def test_a_readers_model_trains_in_worker_processes_and_loads_again(tmp_path):
    with start("PPO", workers=1, model=Moody) as algo:
        assert algo.train(max_steps=15_000, progress=False)[-1]["return_mean"] > 40
        algo.save(tmp_path / "run.pt")
    observations = np.random.default_rng(0).normal(0, 0.2, (200, 4)).astype(np.float32)
    expected = algo.network(torch.from_numpy(observations))[0].argmax(1).numpy()
    policy = rlfleet.load_policy(tmp_path / "run.pt", model=Moody)
    assert set(expected) == {0, 1} and (policy.act_batch(observations) == expected).all()
    with pytest.raises(BadInput, match="model="):
        rlfleet.load_policy(tmp_path / "run.pt")


def test_restoring_into_a_model_that_differs_works_or_says_how(tmp_path):
    def frozen(*spaces):
        model = Moody(*spaces)
        model.actor.requires_grad_(False)
        return model

    def wider(*spaces):
        model = Moody(*spaces)
        model.unused = nn.Linear(2, 2)
        return model

    with start("PPO", model=frozen, batch_size=64) as algo:
        algo.training_iteration()
        algo.save(tmp_path / "run.pt")
    with rlfleet.restore(tmp_path / "run.pt", model=Moody) as thawed:
        assert same_weights(algo, thawed)
        thawed.training_iteration()
        assert not torch.equal(thawed.network.model.actor.bias, algo.network.model.actor.bias)
        thawed.save(tmp_path / "run.pt")
    with rlfleet.restore(tmp_path / "run.pt", model=frozen) as again:
        assert same_weights(again, thawed)
    with pytest.raises(BadInput, match="size mismatch for model.unused.weight"):
        rlfleet.restore(tmp_path / "run.pt", model=wider)


def test_a_model_with_the_wrong_outputs_is_told_the_right_ones():
    with pytest.raises(BadInput, match=r"\[N, 2\].*gave \[3, 5\]"):
        start("PPO", model=lambda observations, actions: nn.Linear(4, 5))
