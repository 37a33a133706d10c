import threading

import gymnasium
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from toys import AnySpaces, Counter, start

import rlfleet
from rlfleet.errors import BadInput
from rlfleet.training.operations.processes import RunProcesses


@pytest.fixture(autouse=True)
def no_worker_may_start(monkeypatch):
    """Only the environment's trial, in a process of its own, may come before a refusal."""
    share = RunProcesses.share

    def only_inline(fleet, role, factory, total):
        assert not total, "A worker started."
        return share(fleet, role, factory, total)

    monkeypatch.setattr(RunProcesses, "share", only_inline)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wrokers": 2}, "Did you mean 'workers'"),
        ({"workers": -1}, "at least 0"),
        ({"workers": 1.5}, "whole number"),
        ({"workers": True}, "number"),
        ({"workers": 5000}, "5,000 workers on one machine"),
        ({"aggregators": 5000}, "on one machine"),
        ({"gamma": 1.01}, "at most 1"),
        ({"lr": float("nan")}, "finite"),
        ({"lr": "0.1"}, "number"),
        ({"normalize_obs": "no"}, "true or false"),
        ({"hidden": [64, 0]}, "at least 1"),
        ({"backend": "proces"}, "Did you mean 'process'"),
        ({"correction": "v-trace"}, "Did you mean 'vtrace'"),
        ({"replay_proportion": 1, "replay_capacity": 10**12}, "replay_capacity needs .* GB"),
        ({"envs_per_worker": 10**12}, "GB"),
        ({"envs_per_worker": 10**7}, "envs_per_worker.* GB"),
        ({"address": "auto"}, "backend='ray'"),
        ({"model": "big"}, "function"),
        ({"env_kwargs": {"gravity": 1}}, "gravity"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_at_once(settings, message):
    with pytest.raises(BadInput, match=message):
        start("IMPALA", **{"workers": 2, **settings})


class OldStep(Counter):
    def step(self, action):
        return self.count, 1.0, False, {}


class OldReset(Counter):
    def reset(self):
        return self.count


class WrongShape(Counter):
    observation_space = spaces.Box(0, 1, (2,))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("no_such_module:Thing-v0", "Cannot import 'no_such_module'"),
        ("missing.py:make", "no file missing.py"),
        (Counter(), "lambda"),
        (lambda: 3, "not one gymnasium.Env"),
        (OldStep, "five values"),
        (lambda: gymnasium.wrappers.TimeLimit(OldStep(), 5), "five values"),
        (OldReset, "old gym interface"),
        (WrongShape, "does not fit its space"),
        (
            lambda: AnySpaces(spaces.Dict(name=spaces.Text(3)), spaces.Discrete(2)),
            r"observation\['name'\] has the space Text.*ObservationWrapper",
        ),
        (
            lambda: AnySpaces(spaces.Discrete(2), spaces.Tuple([spaces.Discrete(2)])),
            "action space is a Tuple.*ActionWrapper",
        ),
    ],
)
def test_an_environment_that_cannot_work_is_told_what_to_change(env, message):
    with pytest.raises(BadInput, match=message):
        rlfleet.PPO(env)


def test_a_registered_environment_with_the_old_step_is_told_so(monkeypatch):
    spec = EnvSpec("Old-v0", OldStep, max_episode_steps=9)
    monkeypatch.setitem(gymnasium.registry, "Old-v0", spec)
    with pytest.raises(BadInput, match="five values"):
        rlfleet.PPO("Old-v0")


def test_an_environment_that_cannot_be_pickled_is_told_why():
    lock = threading.Lock()
    with pytest.raises(BadInput, match="cannot be sent to a worker"):
        rlfleet.PPO(lambda: lock and Counter())


def test_train_and_evaluate_check_their_arguments():
    with start("PPO") as algo:
        with pytest.raises(BadInput, match="never end"):
            algo.train()
        with pytest.raises(BadInput, match="at least 1"):
            algo.evaluate(0)
