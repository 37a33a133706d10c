"""The replay buffer of n-step transitions, against episodes whose every step is known."""

import tracemalloc

import numpy as np
import pytest
import torch

from rlfleet import nested
from rlfleet.experience.steps import Steps
from rlfleet.experience.transitions import TransitionBuffer
from rlfleet.training.operations import checkpoint_file

GAMMA = 0.5


def fragment(rng, first, length, width):
    """Every observation is a different number, and a step's reward and action repeat it."""
    obs = first + np.arange((length + 1) * width, dtype=np.float32).reshape(length + 1, width)
    terminated, truncated, valid = np.zeros((3, length, width), bool)
    live = rng.random(width) < 0.8
    for t in range(length):
        valid[t] = live
        terminated[t], truncated[t] = (rng.random((2, width)) < 0.15) & live
        live = ~(terminated[t] | truncated[t])
    return Steps({"x": obs}, obs[:-1, :, None], (), obs[:-1], terminated, truncated, valid)


def by_hand(steps, n_step):
    """Each real step's return, discount and later observation, by its observation."""
    found = {}
    for start, column in zip(*np.nonzero(steps.valid), strict=True):
        total, discount, t = 0.0, 1.0, start
        while t < min(start + n_step, len(steps.valid)):
            total += discount * steps.rewards[t, column]
            discount *= 0 if steps.terminated[t, column] else GAMMA
            t += 1
            if steps.terminated[t - 1, column] or steps.truncated[t - 1, column]:
                break
        found[steps.obs["x"][start, column]] = total, discount, steps.obs["x"][t, column]
    return found


def drawn(buffer, n_step=1):
    batch = buffer.sample(6000, np.random.default_rng(0), n_step, GAMMA)
    assert (batch.actions[:, 0] == batch.obs["x"]).all()
    outcomes = zip(batch.rewards, batch.discounts, batch.next_obs["x"], strict=True)
    return dict(zip(batch.obs["x"], outcomes, strict=True))


def filled(capacity, n_step=1):
    buffer, rng, expected = TransitionBuffer(capacity), np.random.default_rng(capacity), {}
    for index in range(12):
        steps = fragment(rng, 100 * index, rng.integers(2, 9), rng.integers(1, 4))
        buffer.add(steps)
        expected |= by_hand(steps, n_step)
    return buffer, expected


@pytest.mark.parametrize("n_step", [1, 2, 5])
@pytest.mark.parametrize("capacity", [2, 7, 50, 1000])
def test_every_transition_is_one_that_happened(capacity, n_step):
    buffer, expected = filled(capacity, n_step)
    found = drawn(buffer, n_step)
    assert found.items() <= expected.items()
    assert len(found) >= min(len(expected), capacity // 2)
    assert capacity < 1000 or found == expected


@pytest.mark.parametrize(("before", "after"), [(50, 50), (50, 1000), (1000, 1000), (1000, 20)])
def test_a_saved_buffer_keeps_its_newest_steps_at_any_capacity(before, after, tmp_path):
    buffer, _ = filled(before)
    checkpoint_file.write(tmp_path / "buffer.pt", {"replay": buffer.state_dict()})
    restored = TransitionBuffer(after)
    restored.load_state_dict(
        checkpoint_file.with_arrays(torch.load(tmp_path / "buffer.pt"))["replay"]
    )
    rows = [nested.concatenate(each.state_dict()["parts"]) for each in (buffer, restored)]
    assert len(restored) == min(len(buffer), after)
    for old, new in zip(*map(nested.leaves, rows), strict=True):
        assert np.array_equal(old[-len(new) :], new)
    assert drawn(restored).items() <= drawn(buffer).items()


def test_saving_neither_copies_the_buffer_nor_writes_its_empty_part(tmp_path):
    buffer = TransitionBuffer(2_000_000)
    buffer.add(fragment(np.random.default_rng(0), 0, 500, 1000))
    size = sum(x[: len(buffer)].nbytes for x in nested.leaves(buffer.stored))
    tracemalloc.start()
    checkpoint_file.write(tmp_path / "buffer.pt", {"replay": buffer.state_dict()})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 4 and size < (tmp_path / "buffer.pt").stat().st_size < 1.1 * size
