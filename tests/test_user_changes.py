"""A change made through an object that we hand out either takes effect or raises."""

import copy
import io
import json

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn
from toys import ALGORITHMS, QUICK, Counter, same_weights, start

import rlfleet
from rlfleet.errors import BadInput

SMALL = {"batch_size": 64, "epochs": 1}
OBSERVATIONS = np.random.default_rng(0).normal(0, 0.2, (200, 4)).astype(np.float32)


def changed(algo, before):
    return {name for name, w in algo.snapshot().weights.items() if (w != before[name]).any()}


def test_a_policy_that_was_handed_out_follows_training(tmp_path):
    with start("PPO") as algo:
        policy = algo.policy
        untrained = policy.act_batch(OBSERVATIONS)
        algo.train(max_steps=3000)
    algo.save(tmp_path / "run.pt")
    expected = rlfleet.load_policy(tmp_path / "run.pt").act_batch(OBSERVATIONS)
    assert (policy.act_batch(OBSERVATIONS) == expected).all() and (untrained != expected).any()


@pytest.mark.parametrize(
    ("name", "settings"),
    [("PPO", {}), ("PPO", {"preset": "control", "epochs": 1}), ("IMPALA", {"workers": 1})],
)
def test_edited_weights_collect_the_first_batch(name, settings):
    with start(name, **settings) as algo:
        with torch.no_grad():
            algo.network.model.actor[-1].bias[1] = 50  # always push right, and fall in 10 steps
        assert algo.training_iteration()["length_mean"] < 11


def test_a_networks_state_dict_carries_its_normaliser_through_a_file():
    with start("PPO") as teacher, start("IMPALA", seed=1) as student:
        teacher.train(max_steps=3000)
        torch.save(teacher.network.state_dict(), file := io.BytesIO())
        student.network.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        actions = [algo.policy.act_batch(OBSERVATIONS) for algo in (teacher, student)]
    assert student.normalizer.moments[0].count == teacher.normalizer.moments[0].count > 0
    assert np.array_equal(*actions)


@pytest.mark.parametrize("fit", [True, False], ids=["normalised inputs", "raw inputs"])
def test_a_cloned_policy_keeps_its_inputs_when_ppo_takes_over(fit):
    def make():  # the pole's angle and its speed, in units far from 1
        space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
        env = gymnasium.make("CartPole-v1", max_episode_steps=100)
        return gymnasium.wrappers.TransformObservation(env, lambda o: 3 * o[2:] + 2, space)

    raw = 3 * OBSERVATIONS[:, 2:] + 2
    labels = torch.from_numpy(raw.sum(1) > 4).long()
    with rlfleet.PPO(make, workers=0, seed=0, lr=0) as algo:
        inputs = algo.network_inputs(raw, fit_normalizer=True) if fit else torch.from_numpy(raw)
        optimizer = torch.optim.Adam(algo.network.parameters(), 0.01)
        for _ in range(200):
            optimizer.zero_grad()
            nn.functional.cross_entropy(algo.network(inputs)[0], labels).backward()
            optimizer.step()
        assert algo.train(max_steps=3000)[-1]["return_mean"] > 90
        assert algo.config.normalize_obs == fit


@pytest.mark.parametrize("optimizer", [None, torch.optim.AdamW])
def test_freezing_and_unfreezing_take_effect_and_survive_a_restore(optimizer, tmp_path):
    with start("PPO", optimizer=optimizer, **SMALL) as algo:
        algo.training_iteration()
        algo.network.model.actor.requires_grad_(False)
        algo.save(tmp_path / "run.pt")
    with rlfleet.restore(tmp_path / "run.pt", optimizer=optimizer) as algo:
        before = algo.snapshot().weights
        algo.training_iteration()
        assert changed(algo, before) == {name for name in before if "critic" in name}
        algo.network.requires_grad_(True)
        algo.training_iteration()
        assert changed(algo, before) == set(before)


@pytest.mark.parametrize("optimizer", [None, torch.optim.SGD])
def test_a_scheduler_combines_with_the_runs_own_schedule(optimizer):
    used = []
    with start("PPO", optimizer=optimizer, lr_schedule="linear", **SMALL) as algo:
        ours = algo.learner.optimizer
        scheduler = torch.optim.lr_scheduler.ExponentialLR(ours, 0.5)
        ours.register_step_pre_hook(lambda o, *_: used.append(o.param_groups[0]["lr"]))
        history = algo.train(max_steps=300, callbacks=[lambda *_: scheduler.step()])
    starts = [0] + [result["env_steps"] for result in history[:-1]]
    expected = [1e-3 * 0.5**i * (1 - steps / 300) for i, steps in enumerate(starts)]
    assert used == pytest.approx(expected) == [r["diagnostics"]["lr"] for r in history]


def test_edited_hyperparameters_survive_a_restore_unless_it_sets_them(tmp_path):
    with start("PPO", **SMALL) as algo:
        algo.learner.optimizer.param_groups[0].update(lr=0.02, weight_decay=0.1)
        assert algo.training_iteration()["diagnostics"]["lr"] == 0.02
        algo.save(tmp_path / "run.pt")
    for settings, lr in ({}, 0.02), ({"lr": 0.3}, 0.3):
        with rlfleet.restore(tmp_path / "run.pt", **settings) as restored:
            assert restored.training_iteration()["diagnostics"]["lr"] == lr
            assert restored.learner.optimizer.param_groups[0]["weight_decay"] == 0.1


def test_changes_that_cannot_take_effect_raise():
    def make(options):
        return Counter(**options)

    settings = {"env_kwargs": {"options": {"length": 3}}, "optimizer": torch.optim.SGD}
    with rlfleet.PPO(make, workers=0, **settings, **SMALL) as algo:
        algo.config.env_kwargs["options"]["length"] = 9
        with pytest.raises(BadInput, match="env_kwargs cannot change.*call_envs"):
            algo.training_iteration()
        algo.config.momentum = 0.1
        with pytest.raises(BadInput, match="only to the default optimiser"):
            algo.training_iteration()
        algo.config.momentum = 0.9
        assert algo.training_iteration()["length_mean"] == 3
        algo.network.model.critic = nn.Linear(1, 1)
        with pytest.raises(BadInput, match="has been replaced"):
            algo.training_iteration()


def test_what_a_callback_adds_to_a_result_is_logged(tmp_path):
    def add(algo, result):
        result |= {"level": np.int64(result["iteration"]), "extra": {"norm": torch.tensor(0.5)}}

    with start("PPO", **SMALL) as algo:
        algo.train(max_steps=100, callbacks=[add], out=tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(row["level"], row["extra"]) for row in rows] == [(i, {"norm": 0.5}) for i in (1, 2)]


class Unnamed(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.trunk, self.pi, self.v = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 1)
        self.spare = nn.Linear(1, 1)

    def forward(self, observations):
        features = self.trunk(observations)
        return self.pi(features), self.v(features)


def test_a_value_head_of_any_name_gets_the_critics_learning_rate():
    with start("IMPALA", model=Unnamed, critic_lr_ratio=0, optimizer=torch.optim.AdamW) as algo:
        before = algo.snapshot().weights
        algo.training_iteration()
    # Weight decay would have moved the spare layer, which the loss does not use.
    assert {name.split(".")[1] for name in changed(algo, before)} == {"trunk", "pi"}


def test_each_separate_optimiser_changes_only_its_own_parameters(tmp_path):
    class Split(rlfleet.PPO):
        separate_optimizers = ("model.v",)

    def step(algo, *optimizer):
        before = algo.snapshot().weights
        algo.update({"total": sum(x.sum() for x in algo.network(torch.ones(2, 4)))}, *optimizer)
        return {name.split(".")[1] for name in changed(algo, before)}

    with Split("CartPole-v1", model=Unnamed, workers=0) as algo:
        assert step(algo, "model.v") == {"v"} and step(algo) == {"trunk", "pi"}
        assert "model.v/total" in algo.metrics.losses[0]
        algo.save(tmp_path / "run.pt")
    with rlfleet.restore(tmp_path / "run.pt", model=Unnamed, algorithm=Split) as restored:
        step(algo, "model.v"), step(restored, "model.v")
    assert same_weights(algo, restored)


class GloballyNoisy(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation + np.float32(
            np.random.normal(0, 0.01) + 0.01 * self.action_space.sample()
        )


def test_a_seed_fixes_global_generators_on_every_back_end():
    class Noisy(rlfleet.PPO):
        def setup(self):
            self.offset = torch.randn(())

        def losses(self, policy, value, entropy):
            return super().losses(policy * (self.offset + torch.rand(())), value, entropy)

    def run(backend):
        def make():
            return GloballyNoisy(gymnasium.make("CartPole-v1"))

        with Noisy(make, workers=1, backend=backend, seed=3, **SMALL) as algo:
            algo.train(max_steps=200)
            explored = algo.policy.act_batch(OBSERVATIONS, explore=True).tolist()
            return algo, explored, algo.evaluate(3, seed=1)

    (one, *first), (other, *second) = run("inline"), run("process")
    assert same_weights(one, other) and first == second


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_run_takes_no_step_that_it_does_not_use(name):
    taken = []

    class Counted(gymnasium.Wrapper):
        def step(self, action):
            taken.append(1)
            return super().step(action)

    def make():
        return Counted(gymnasium.make(ALGORITHMS[name]))

    settings = {"preset": "control", "epochs": 1} if name in ("IMPALA", "PPO") else {}
    settings |= QUICK.get(name, {})
    with getattr(rlfleet, name)(make, backend="inline", seed=0, **settings) as algo:
        taken.clear()
        for steps in 5000, 7000:
            assert algo.train(max_steps=steps)[-1]["env_steps"] == len(taken)


@pytest.mark.parametrize("part", ["network", "actor"])
@pytest.mark.parametrize(
    ("name", "settings"), [("PPO", {}), ("PPO", {"fixed_lag": 2}), ("IMPALA", {})]
)
def test_after_load_state_dict_returns_describe_only_the_new_policy(name, settings, part):
    with start(name, **settings) as algo:
        algo.train(stop_return=25, progress=False)
        algo.config.lr = 0
        module = algo.network if part == "network" else algo.network.model.actor
        weights = copy.deepcopy(module.state_dict())
        bias = [key for key in weights if key.endswith("bias") and "critic" not in key][-1]
        weights[bias][1] = 50  # always push right, and fall in about 10 steps
        module.load_state_dict(weights)
        history = algo.train(
            stop_return=25, max_steps=algo.metrics.env_steps + 4000, progress=False
        )
    means = [result["return_mean"] for result in history if result["return_mean"] is not None]
    assert len(history) > 1 and means and max(means) < 11


def test_nudging_the_weights_at_every_iteration_does_not_delay_the_stop():
    def shrink(algo, result):
        next(algo.network.parameters()).data.mul_(0.99)

    with rlfleet.PPO(Counter, workers=0, **SMALL, envs_per_worker=2) as algo:
        assert algo.train(3, 5000, callbacks=[shrink], progress=False)[-1]["env_steps"] < 500
