"""Changing the training environments during a run, as a curriculum does."""

import os

import gymnasium
import numpy as np
import pytest
from toys import Counter, start

import rlfleet
from rlfleet import nested
from rlfleet.errors import BadInput

SMALL = {"batch_size": 64, "epochs": 1, "envs_per_worker": 2, "seed": 0}


class Levels(Counter):
    """An episode lasts as many steps as the level was at its start."""

    def __init__(self, level=2):
        super().__init__()
        self.level = level

    def set_level(self, level):
        self.level = level

    def get_level(self):
        return self.level

    def reset(self, **kwargs):
        self.length = self.level
        return super().reset(**kwargs)


def make(**kwargs):
    return gymnasium.wrappers.TimeLimit(Levels(**kwargs), 1000)


def lengths(algo):
    return {n for f in algo.workers.map("sample", [(20,)] * 2) for n in f.episode_lengths}


def test_a_call_reaches_every_environment_and_survives_a_lost_worker_and_a_restore(tmp_path):
    with rlfleet.PPO(make, workers=2, **SMALL) as algo:
        assert algo.call_envs("set_level", 4) == [None] * 4
        algo.call_envs("set_level", 5)
        algo.training_iteration()
        os.kill(algo.worker_pids[0], 9)
        assert lengths(algo) == {5} and len(algo.faults) == 1
        assert algo.call_envs("get_level") == [5] * 4
        assert algo.evaluate(2)["returns"] == [2, 2]
        algo.save(tmp_path / "run.pt")
    with rlfleet.restore(tmp_path / "run.pt", make, workers=0) as restored:
        assert lengths(restored) == {5}
    with rlfleet.restore(tmp_path / "run.pt", make, workers=0, env_kwargs={"level": 7}) as changed:
        assert lengths(changed) == {7}


@pytest.mark.parametrize("name", ["PPO", "IMPALA"])
def test_returns_from_before_a_change_never_stop_a_run(name):
    with getattr(rlfleet, name)(lambda: Levels(9), workers=0, **SMALL) as algo:
        algo.train(stop_return=9)
        algo.call_envs("set_level", 4)
        limit = algo.metrics.env_steps + 2000
        assert algo.train(stop_return=4.01, max_steps=limit)[-1]["env_steps"] >= limit


def test_reading_or_repeating_a_call_does_not_delay_the_stop():
    def poll(algo, result):
        algo.call_envs("get_level"), algo.call_envs("set_level", 3)

    with rlfleet.PPO(make, workers=0, **SMALL) as algo:
        assert algo.train(3, 5000, callbacks=[poll])[-1]["env_steps"] < 1000


def test_it_works_on_an_id_that_has_a_native_vector_environment():
    with start("PPO", **SMALL) as algo:
        algo.call_envs("set_wrapper_attr", "x_threshold", 0.0)  # every cart is out of bounds
        assert algo.training_iteration()["length_mean"] == 1


def test_a_wrong_name_is_refused_and_is_not_repeated_in_a_new_worker():
    with rlfleet.PPO(make, workers=1, **SMALL) as algo:
        with pytest.raises(BadInput, match="set_levle"):
            algo.call_envs("set_levle", 3)
        assert algo.faults == []
        os.kill(algo.worker_pids[0], 9)
        assert algo.training_iteration()["length_mean"] == 2


@pytest.mark.slow
def test_a_call_reaches_the_environments_of_every_learner():
    with rlfleet.PPO(make, learners=2, workers=0, **SMALL) as algo:
        algo.call_envs("set_level", 5)
        assert algo.call_envs("get_level") == [5] * 4
        assert algo.train(stop_return=5, max_steps=5000)[-1]["return_mean"] == 5


class Workshop(Counter):
    """Has methods of every style. ``hidden`` stands for state that lives in a simulator's C++."""

    def __init__(self):
        super().__init__()
        self.level, self.wind, self.walls, self.log = 0, 0.0, [], []
        self.motors, self.options = np.zeros(2), {}
        hidden = {}
        self.store, self.fetch = lambda k, v: hidden.update({k: v}), lambda: dict(hidden)

    def next_level(self):
        self.level += 1
        return self.level

    def add_wind(self, more):
        self.wind += more

    def add_wall(self, place):
        self.walls.append(place)

    def set_motor(self, index, power):
        self.motors[index] = power

    def set_progress(self, done, total):
        self.wind = done / total

    def configure(self, options):
        self.options |= options

    def set_hidden(self, key, value):
        self.store(key, value)

    def get(self, name):
        return getattr(self, name)

    def drain_log(self):
        drained, self.log = self.log, []
        return drained

    def describe(self):
        return self.level, self.wind, self.walls, self.motors.tolist(), self.options, self.fetch()

    def step(self, action):
        self.log.append(action)
        return super().step(action)


def vector_of(kind):
    return lambda num_envs: kind([Workshop] * num_envs)


CHANGES = [
    *[("next_level",)] * 3,
    ("add_wind", 1.0),
    ("add_wind", 2.0),
    ("add_wall", (1, 2)),
    ("add_wall", (3, 4)),
    ("set_motor", 0, 5.0),
    ("set_motor", 1, 6.0),
    ("configure", {"a": 1}),
    ("configure", {"b": 2}),
    ("set_hidden", "x", 1),
    ("set_hidden", 7, 2),
    ("set_hidden", "x", 3),
]
CHANGED = 3, 3.0, [(1, 2), (3, 4)], [5.0, 6.0], {"a": 1, "b": 2}, {"x": 3, 7: 2}
WORKSHOPS = {
    "plain": Workshop,
    "sync": vector_of(gymnasium.vector.SyncVectorEnv),
    "async": vector_of(gymnasium.vector.AsyncVectorEnv),
}


@pytest.mark.parametrize("kind", WORKSHOPS)
def test_every_style_of_change_survives_a_lost_worker_and_a_restore(kind, tmp_path):
    with rlfleet.PPO(WORKSHOPS[kind], workers=1, **SMALL) as algo:
        for call in CHANGES:
            algo.call_envs(*call)
        os.kill(algo.worker_pids[0], 9)
        assert algo.call_envs("describe") == [CHANGED] * 2 and len(algo.faults) == 1
        algo.save(tmp_path / "run.pt")
    with rlfleet.restore(
        tmp_path / "run.pt", WORKSHOPS[kind], workers=0, envs_per_worker=3
    ) as algo:
        assert algo.call_envs("describe") == [CHANGED] * 3


def test_the_record_does_not_grow_with_the_number_of_calls():
    sizes = []
    with rlfleet.PPO(Workshop, workers=0, **SMALL) as algo:
        for i in range(1, 30):
            algo.call_envs("next_level"), algo.call_envs("set_progress", i, 100)
            algo.call_envs("set_wrapper_attr", "length", i), algo.call_envs("set_hidden", "x", i)
            algo.call_envs("get", "level"), algo.call_envs("get", "wind")
            sizes.append(len(nested.leaves(algo.state_dict()["env_calls"])))
    assert sizes[-1] == sizes[1]


@pytest.mark.parametrize("kind", ["plain", "async"])
@pytest.mark.parametrize(
    ("calls", "is_change"),
    [
        ([("get", "level"), ("get", "wind"), ("get_wrapper_attr", "level")], False),
        ([("has_wrapper_attr", "a"), ("has_wrapper_attr", "b"), ("describe",)], False),
        ([("drain_log",)], False),
        ([("set_wrapper_attr", "wind", 1.0), ("set_wrapper_attr", "level", 2)], False),
        ([("next_level",)], True),
        ([("add_wind", 1.0)], True),
        ([("set_hidden", "x", 1), ("set_hidden", "x", 2)], True),
    ],
)
def test_only_calls_that_keep_changing_the_task_delay_the_stop(kind, calls, is_change):
    def call(algo, result):
        for each in calls:
            algo.call_envs(*each)

    with rlfleet.PPO(WORKSHOPS[kind], workers=0, **SMALL) as algo:
        last = algo.train(3, 700, callbacks=[call], progress=False)[-1]
    assert (last["env_steps"] >= 700) == is_change
