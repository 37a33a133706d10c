import contextlib
import os
import signal
import time

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from toys import ALGORITHMS, Faulty, same_weights, start

import rlfleet
from rlfleet import nested
from rlfleet.errors import NotFinite, WorkerError
from rlfleet.workers import health
from rlfleet.workers.backends import open_backend
from rlfleet.workers.pool import Pool

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_killed_worker_is_replaced_reported_and_given_the_current_snapshot(name, caplog):
    with start(name, workers=1) as algo:
        algo.train(max_steps=20_000, progress=False)
        (pid,) = algo.worker_pids
        os.kill(pid, signal.SIGKILL)
        history = algo.train(max_steps=30_000, progress=False)
        assert algo.worker_pids != [pid] and history[-1]["workers_alive"] == 1
    assert max(result["policy_lag"] for result in history) <= 4
    assert [(fault["worker"], fault["replaced"]) for fault in algo.faults] == [("worker 0", True)]
    assert "worker 0 died" in caplog.text


def test_a_replacement_gets_a_fresh_seed():
    with start("PPO", workers=1) as algo:
        first = algo.workers.map("sample", [(1,)])[0].steps.obs[0]
        os.kill(algo.worker_pids[0], signal.SIGKILL)
        second = algo.workers.map("sample", [(1,)])[0].steps.obs[0]
    assert np.abs(second).max() <= 0.05 and not np.isin(second, first).any()  # new first states


@pytest.mark.parametrize(("fault", "reason"), [("hang", "hung"), ("raise", "ZeroDivisionError")])
def test_a_run_survives_one_hang_or_exception(fault, reason, tmp_path):
    def make():
        return Faulty(fault, once=tmp_path / "taken")

    with rlfleet.PPO(make, workers=2, worker_timeout=3) as algo:
        assert algo.train(max_steps=2000, progress=False)[-1]["workers_alive"] == 2
    assert len(algo.faults) == 1 and reason in algo.faults[0]["reason"]


def test_the_run_still_learns_with_a_worker_killed_every_five_iterations():
    def kill(algo, result):
        if result["iteration"] % 5 == 0:
            for pid in algo.worker_pids[len(algo.faults) % 2 :][:1]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    # On a slow machine, a replacement may be killed several times before it has started.
    with start("IMPALA", workers=2, max_restarts=1000) as algo:
        algo.train(stop_return=400, max_steps=2_000_000, progress=False, callbacks=[kill])
    assert algo.metrics.reached(400) and len(algo.faults) >= 2


@pytest.mark.parametrize("algorithm", ["IMPALA", "PPO"])
def test_an_environment_that_always_fails_stops_the_run_with_its_traceback(algorithm):
    algo = getattr(rlfleet, algorithm)(lambda: Faulty("raise", 2), workers=2)
    pids = algo.worker_pids
    with pytest.raises(WorkerError, match=r'(?s)try 4.*toys.py".*the simulator broke'):
        algo.train(max_steps=10**7, progress=False)
    assert len(algo.faults) <= 6 and not any(map(psutil.pid_exists, pids))


def test_an_environment_that_always_fails_after_a_few_fragments_stops_the_run():
    algo = rlfleet.PPO(lambda: Faulty("raise", 200), workers=1, max_restarts=1)
    with algo, pytest.raises(WorkerError, match="(?s)try 2.*the simulator broke"):
        algo.train(max_steps=10**6, progress=False)


def fails_after(calls, fault, result=True):
    """A pool of one worker, each generation of which answers ``calls`` calls and then fails."""

    class Worker:
        def __init__(self, index, generation):
            self.left = calls

        def work(self):
            self.left -= 1
            if self.left >= 0:
                return result
            if fault == "hang":
                time.sleep(3600)
            return os._exit(3) if fault == "exit" else 1 / 0

    timeout = 2 if fault == "hang" else 300
    return Pool(open_backend("process", 1), Worker, 1, max_restarts=1, timeout=timeout)


@pytest.mark.parametrize(("fault", "restarts"), [("raise", 1), ("hang", 1), ("exit", 4)])
def test_a_worker_that_keeps_failing_after_little_work_is_given_up(fault, restarts):
    with fails_after(3, fault) as pool, pytest.raises(WorkerError, match="try 2|tries in a row"):
        for _ in range(100):
            pool.map("work", [()])
    assert len(pool.faults) == restarts


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_calls_that_return_none_are_no_sign_of_health(fault):
    pool = fails_after(2 * health.HEALTHY_RESULTS, fault, result=None)
    with pool, pytest.raises(WorkerError, match="try 2|2 tries"):
        for _ in range(10 * health.HEALTHY_RESULTS):
            pool.map("work", [()])


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_failures_with_many_results_between_them_never_stop_the_run(fault):
    with fails_after(health.HEALTHY_RESULTS, fault) as pool:
        while len(pool.faults) < 6:
            pool.map("work", [()])


def test_failures_with_a_long_time_between_them_never_stop_the_run(monkeypatch):
    monkeypatch.setattr(health, "HEALTHY_S", 0)
    with fails_after(1, "raise") as pool:
        while len(pool.faults) < 3:
            pool.map("work", [()])


def test_a_replacement_is_built_from_the_factorys_current_state():
    state = {"level": 1}

    def build(index, generation):
        return [state["level"]]

    with Pool(open_backend("process", 1), build, 1) as pool:
        assert pool.map("copy", [()]) == [[1]]
        state["level"] = 2
        os.kill(pool.pids[0], signal.SIGKILL)
        assert pool.map("copy", [()]) == [[2]]


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_an_evaluation_that_always_fails_after_its_first_slice_stops_the_run(fault):
    def make():
        env = Faulty(fault, at=4)
        env.length, env.delay = 10, 0.4
        return env

    algo = rlfleet.PPO(make, workers=0, eval_workers=1, envs_per_worker=1, max_restarts=1)
    with algo, pytest.raises(WorkerError, match="try 2|2 tries"):
        algo.evaluate(1)


def stuck_after_the_trial(method, folder):
    def make():
        env = Faulty(None)
        (folder / str(os.getpid())).touch()
        if len(list(folder.iterdir())) > 1:  # the trial had the first process
            setattr(env, method, lambda **_: time.sleep(3600))
        return env

    return make


def test_start_timeout_limits_a_reset_that_hangs(tmp_path):
    make = stuck_after_the_trial("reset", tmp_path)
    algo = rlfleet.PPO(make, workers=1, start_timeout=10, max_restarts=0)
    with algo, pytest.raises(WorkerError, match=r"worker 0 hung for over 10 s \(start_timeout\)"):
        algo.training_iteration()


def test_close_timeout_limits_a_close_that_hangs(tmp_path):
    make = stuck_after_the_trial("close", tmp_path)
    with rlfleet.PPO(make, workers=1, envs_per_worker=1, close_timeout=2) as algo:
        algo.training_iteration()
    assert ["after 2 s, the close_timeout" in fault["reason"] for fault in algo.faults] == [True]


def test_a_model_with_spectral_norm_trains_with_workers():
    class Model(torch.nn.Module):
        def __init__(self, *spaces):
            super().__init__()
            self.layer = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(4, 3))

        def forward(self, x):
            return self.layer(x).split([2, 1], dim=1)

    with start("PPO", model=Model, workers=1, max_restarts=0) as algo:
        assert [algo.training_iteration()["iteration"] for _ in range(2)] == [1, 2]


def test_an_environment_that_always_crashes_its_process_stops_the_run():
    algo = rlfleet.PPO(lambda: Faulty("exit"), workers=1, max_restarts=1)
    with algo, pytest.raises(WorkerError, match="exit status 3"):
        algo.training_iteration()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("fault", "found"), [("observation", "NaN"), ("reward", "infinite")])
def test_a_value_that_is_not_finite_is_named_before_it_reaches_anything(workers, fault, found):
    with rlfleet.PPO(lambda: Faulty(fault, 150), workers=workers, normalize_obs=True) as algo:
        algo.training_iteration()
        before = algo.snapshot()
        with pytest.raises(NotFinite, match=f"{fault} is {found}"):
            algo.training_iteration()
    assert algo.learner.version == before.version and algo.normalizer is before.normalizer
    assert algo.faults == []


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_nan_loss_is_named_and_leaves_the_weights_alone(name):
    with start(name) as algo, start(name) as untouched:
        loss = algo.loss
        algo.loss = lambda batch: {"total": loss(batch)["total"] * np.nan}
        with pytest.raises(NotFinite, match="loss is NaN"):
            algo.training_iteration()
        assert same_weights(algo, untouched)


class Hiccups(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        if self.np_random.random() < 1 / 1000:
            raise RuntimeError("a hiccup")
        return super().step(action)


def test_a_simulator_that_fails_at_random_trains_on_while_most_fragments_succeed():
    with rlfleet.PPO(Hiccups, workers=1, batch_size=128, epochs=1, seed=0) as algo:
        algo.train(max_steps=10_000, progress=False)
    assert len(algo.faults) > algo.config.max_restarts + 1


def faults_until_given_up(outcomes):
    """Each letter is a call that gives progress, gives a mere result, or fails."""
    record, count = health.Health(), 0
    for letter in outcomes:
        if letter != "x":
            record.add_result(shows_progress=letter == "p")
            continue
        count += 1
        if record.add_fault(max_restarts=3, died=False):
            return count
    return None


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ("pppx" * 200, None),  # a leak, which a new process cures
        (("rrrrrx" * 2 + "rrrrpx") * 100, None),  # long episodes
        ("rpxx" + "pppx" * 100, None),  # bad luck at the start
        ("rrrrrx" * 100, 4),  # no episode ever ends
        ("px" * 100, 4),  # half of the work is lost
        ("p" * 500 + "x" * 100, 4),  # it breaks for good
        ("pppppx" * 100 + "x" * 100, 100 + 3 + health.MOST_EXTRA_TRIES),
    ],
    ids=range(7),
)
def test_a_worker_is_replaced_only_while_it_mostly_works_and_finishes_episodes(outcomes, expected):
    assert faults_until_given_up(outcomes) == expected


def test_faults_in_a_tenth_of_all_calls_do_not_end_a_long_run():
    outcomes = np.random.default_rng(0).choice(list("prx"), 200_000, p=[0.2, 0.7, 0.1])
    assert faults_until_given_up(outcomes) is None


def test_a_run_leaves_no_nan_in_a_checkpoint_when_one_update_among_many_is_not_finite(tmp_path):
    class Unlucky(rlfleet.PPO):
        def loss(self, samples):
            losses = super().loss(samples)
            return losses | {
                "total": losses["total"] * (np.inf if self.learner.version == 7 else 1)
            }

    algo = Unlucky("CartPole-v1", workers=0, seed=0)
    with algo, pytest.raises(NotFinite, match="at update 8"):
        algo.train(max_steps=5000, out=tmp_path, progress=False)
    saved = torch.load(tmp_path / "checkpoint.pt")
    moments = saved["optimizer"]["moments"].values()
    assert saved["optimizer"]["updates"] == 7 and {m["step"].item() for m in moments} == {7}
    assert all(x.isfinite().all() for x in nested.leaves([saved["weights"], list(moments)]))
