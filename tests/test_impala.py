import os
import sys
import time
from collections import Counter as Tally
from concurrent.futures import Future

import gymnasium
import numpy as np
import pytest
import torch
from tolerances import rounding
from toys import Counter, Faulty, same_weights, start

import rlfleet
from rlfleet.algorithms.impala import IMPALAConfig
from rlfleet.experience.aggregator import Aggregator
from rlfleet.workers.parcels import ParcelLost


def marked(number):
    return {"mark": np.full((2, 1), number)}


@pytest.mark.parametrize("proportion", [0, 0.1, 0.5, 1, 2.5])
def test_every_fresh_fragment_comes_at_once_and_replay_keeps_its_proportion(proportion):
    aggregator, replayed = Aggregator(proportion, capacity=5, seed=0), 0
    for number in range(100):
        fresh, *old = aggregator.batch([marked(number)])["mark"][0]
        assert fresh == number and all(number - 5 <= mark < number for mark in old)
        replayed += len(old)
    assert replayed == 100 * proportion
    assert len(aggregator.stored) == (5 if proportion else 0)


def test_replayed_fragments_keep_their_behaviour_probabilities():
    with start("IMPALA", replay_proportion=1, replay_capacity=1) as algo:
        _, first = algo.next_batch()
        before = first.log_probs.copy()
        algo.update(algo.loss(algo.to_device(first)))
        _, second = algo.next_batch()
    assert np.array_equal(second.log_probs[:, -before.shape[1] :], before)


class Numbered(Counter):
    """Never ends. Each observation is a number that no other step of any copy shows."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = seed % 1000 * 10_000
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 0.0, False, False, {}


@pytest.mark.parametrize("aggregators", [0, 2])
def test_no_fragment_is_lost_or_doubled_even_if_an_aggregator_is_killed(aggregators):
    starts = []

    class Spy(rlfleet.IMPALA):
        def loss(self, batch):
            starts.extend(int(x) for x in batch.obs[0, :2, 0])  # the two fresh fragments
            return super().loss(batch)

    sizes = {"envs_per_worker": 1, "fragment_length": 4, "batch_size": 8}
    with Spy(
        Numbered,
        seed=0,
        normalize_obs=False,
        aggregators=aggregators,
        replay_proportion=0.5,
        **sizes,
    ) as algo:
        result = algo.train(max_steps=400, progress=False)[-1]
        assert 0 <= 1.5 * result["env_steps"] - result["trained_steps"] <= 4 * aggregators
        if aggregators:
            os.kill(algo.worker_pids[-1], 9)
        result = algo.train(max_steps=1200, progress=False)[-1]
        assert [fault["worker"] for fault in algo.faults] == ["aggregator 1"] * bool(aggregators)
    assert result["env_steps"] == 4 * len(starts)
    for worker, count in Tally(x // 10_000 for x in starts).items():
        own = [x % 10_000 for x in starts if x // 10_000 == worker]
        assert own == list(range(0, 4 * count, 4))


@pytest.mark.parametrize(("workers", "queued", "lag"), [(0, 0, 1), (1, 1, 2), (3, 2, 5)])
def test_policy_lag_is_measured(workers, queued, lag):
    with start("IMPALA", workers=workers, backend="inline", queued_batches=queued) as algo:
        assert [algo.training_iteration() for _ in range(3)][-1]["policy_lag"] == lag


def test_a_longer_broadcast_interval_adds_lag():
    with start("IMPALA", broadcast_interval=4) as algo:
        assert [algo.training_iteration() for _ in range(3)][-1]["policy_lag"] == 2 + 1.5


def test_a_stuck_worker_does_not_hold_up_the_others(tmp_path):
    with rlfleet.IMPALA(lambda: Faulty("hang", once=tmp_path / "taken"), workers=2) as algo:
        while not (tmp_path / "taken").exists():
            algo.training_iteration()
        goal = algo.metrics.env_steps + 10_000
        assert algo.train(max_steps=goal, progress=False)[-1]["env_steps"] >= goal
        assert algo.faults == []


def test_workers_sample_ahead_of_an_idle_learner_up_to_the_bound_and_then_wait():
    with start("IMPALA", workers=2, queued_batches=3) as algo:
        algo.training_iteration()
        while any(worker.unfinished for worker in algo.workers.alive):
            time.sleep(0.01)
        time.sleep(0.2)
        assert algo.stream.ready == 2 + 3


def test_corrections_agree_on_fresh_data_and_differ_on_stale():
    losses = {}
    for correction in ("vtrace", "one_step", "none"):
        with start("IMPALA", correction=correction) as algo:
            batch = algo.to_device(algo.next_batch()[1])
            stale = batch._replace(log_probs=batch.log_probs + 0.6 * batch.actions)
            losses[correction] = [
                {name: loss.item() for name, loss in algo.loss(b).items() if "/" not in name}
                for b in (batch, stale)
            ]
    (fresh, vtrace), (fresh_one_step, one_step), (fresh_none, none) = losses.values()
    # Each return sums a fragment's 64 steps, and each step's ratio of 1 is itself rounded.
    same = pytest.approx(fresh, rel=rounding(), abs=rounding())
    assert fresh_one_step == same and fresh_none == same and none == fresh_none
    assert one_step["value"] == none["value"] != vtrace["value"]
    assert one_step["policy"] != none["policy"]


@pytest.mark.parametrize("correction", ["vtrace", "one_step"])
def test_an_action_that_the_policy_no_longer_takes_teaches_it_nothing(correction):
    with start("IMPALA", correction=correction) as algo:
        batch = algo.to_device(algo.next_batch()[1])
        abandoned = torch.zeros_like(batch.valid)
        abandoned[:, ::2] = True
        batch = batch._replace(log_probs=batch.log_probs + 50 * abandoned)  # ratios of e ** -50
        outputs = []
        algo.network.register_forward_hook(lambda _, inputs, result: outputs.append(result[0]))
        (gradient,) = torch.autograd.grad(algo.loss(batch)["policy"], outputs)
    sizes = gradient[: abandoned.numel()].abs().sum(1).view(abandoned.shape)
    assert sizes[abandoned].max() < 1e-12 and sizes[~abandoned].max() > 1e-4


@pytest.mark.parametrize("name", ["IMPALA", "SlateQ"])
def test_workers_with_the_default_network_never_import_torch(name):
    class Probe:
        def __reduce__(self):
            return refuse_torch, ()

    def refuse_torch():
        assert "torch" not in sys.modules
        return 1

    with start(name, workers=1, max_restarts=0) as algo:
        algo.training_iteration()
        assert algo.workers.map("sample", [(Probe(),)])[0].steps.rewards.shape[0] == 1


class Wide(Counter):
    """Its fragments are large enough to travel in shared memory."""

    observation_space = gymnasium.spaces.Box(0, 1e6, (1000,))

    def __init__(self):
        super().__init__()
        self.count = np.zeros(1000, np.float32)


WIDE_RUN = {"workers": 1, "aggregators": 1, "fragment_length": 16, "batch_size": 128, "seed": 0}


@pytest.mark.parametrize("fixed_lag", [None, 1])
def test_with_aggregators_the_learner_opens_no_fragment_unless_a_subclass_asks(fixed_lag):
    with rlfleet.IMPALA(Wide, replay_proportion=1, fixed_lag=fixed_lag, **WIDE_RUN) as algo:
        algo.training_iteration()
        fragments, batch = algo.next_batch()
        algo.record(fragments)
        assert not any("steps" in vars(fragment) for fragment in fragments)
        assert batch.obs.shape == (17, 16, 1000)
        assert np.array_equal(np.hstack([f.steps.obs for f in fragments]), batch.obs[:, :8])


def test_a_batch_whose_steps_are_lost_is_left_out_and_not_counted(caplog):
    class Gone:
        def open(self):
            raise ParcelLost

    with rlfleet.IMPALA(Wide, **WIDE_RUN) as algo:
        fragments, lost = algo.stream.take(2), Future()
        fragments[0].parcel = Gone()
        lost.set_exception(ParcelLost())
        algo.replay.pending.append((fragments, lost))
        result = algo.training_iteration()
    assert result["env_steps"] == result["trained_steps"] == 4 * 96
    assert "lost with its machine" in caplog.text and algo.faults == []


def test_an_aggregator_does_not_change_what_is_learned_with_replay():
    runs = []
    for count in 0, 1:
        with start("IMPALA", fixed_lag=1, replay_proportion=1, aggregators=count) as algo:
            algo.train(max_steps=4000)
        runs.append(algo)
    assert same_weights(*runs)


def test_memory_changes_no_other_setting():
    plain, recurrent = (IMPALAConfig.create(s).values() for s in ({}, {"memory": "gru"}))
    assert recurrent == plain | {"memory": "gru"}


@pytest.mark.parametrize("past_an_iteration", [-1, 0, 1, 500])
def test_the_step_budget_leaves_no_unused_fragment_and_changes_no_result(past_an_iteration):
    def train(max_steps):
        with rlfleet.IMPALA("CartPole-v1", workers=0, seed=0, queued_batches=3) as algo:
            history = algo.train(max_steps=max_steps, progress=False)
            assert algo.stream.ready == 0
        return [(r["env_steps"], r["policy_lag"], r["losses"]) for r in history]

    longer = train(10_000)
    shorter = train(longer[1][0] + past_an_iteration)
    assert shorter == longer[: 3 if past_an_iteration > 0 else 2]
