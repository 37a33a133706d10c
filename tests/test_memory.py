"""Policies with memory: the default network's, and a reader's own."""

import functools
import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tolerances import rounding
from torch import nn
from toys import AnySpaces, same_weights

import rlfleet
from rlfleet import nested
from rlfleet.cli import main
from rlfleet.errors import BadInput
from rlfleet.experience.steps import flat_extras, rows
from rlfleet.testing import device_guard

SMALL = {"workers": 0, "seed": 0, "envs_per_worker": 4, "batch_size": 64, "hidden": (8,)}
EACH = {"PPO": {"minibatch_size": 32, "epochs": 2}, "IMPALA": {"batches_per_iteration": 2}}
both = pytest.mark.parametrize("name", EACH)


class Recall(gymnasium.Env):
    """Shows a cue once, and one to three steps later pays 1 for naming it. Chance earns a half."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(2), self.np_random.integers(2, 5)
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.left -= 1
        over, cut = self.left == 0, self.np_random.random() < 0.5
        reward = float(over and action == self.cue)
        return np.zeros(1, np.float32), reward, over and not cut, over and cut, {}


class Own(nn.Module):
    """Its state is nested, has a part that is not a float, and starts from a learned value."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.norm, self.cell = nn.BatchNorm1d(1), nn.LSTMCell(1, 8)
        self.first = nn.Parameter(torch.randn(8))
        self.actor, self.critic = nn.Linear(8, spaces.flatdim(action_space)), nn.Linear(8, 1)

    def initial_state(self, count):  # partly on the CPU, wherever the model is
        lstm = self.first.expand(count, 8), torch.ones(count, 8)
        return {"lstm": lstm, "age": torch.zeros(count, dtype=torch.int64)}

    def forward(self, observations, state):
        h, c = self.cell(self.norm(observations), state["lstm"])
        features = h + state["age"][:, None]
        return (
            self.actor(features),
            self.critic(features),
            {"lstm": (h, c), "age": state["age"] + 1},
        )


class Clock(nn.Module):
    """Its value is the count of steps that it remembers, and it plays 1 when that is 0."""

    def __init__(self, *spaces):
        super().__init__()
        self.one = nn.Parameter(torch.ones(()))

    def initial_state(self, count):
        return torch.zeros(count, 1)

    def forward(self, observations, state):
        return 50 * torch.cat([state - 0.5, 0.5 - state], 1), self.one * state, state + 1


class PaysForOne(Recall):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


KINDS = {"gru": {"memory": "gru"}, "lstm": {"memory": "lstm"}, "own": {"model": Own}}
kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def start(name, env=Recall, **settings):
    return getattr(rlfleet, name)(env, **{**SMALL, **EACH[name], **settings})


def frozen(name, env=Recall, **settings):
    """A run that never moves, with weights so large that a wrong state would show."""
    algo = start(name, env, lr=0, **settings)
    with torch.no_grad():
        for parameter in algo.network.model.actor.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=torch.manual_seed(0)))
    algo.model = None  # nor do BatchNorm's statistics
    algo.broadcast()
    return algo


def disagreement(algo):
    """Between the learner's log-probabilities and the worker's, once both have the new weights."""
    return max([algo.training_iteration()["diagnostics"]["kl"] for _ in range(4)][2:])


def sample(algo, length):
    return algo.workers.map("sample", [(length,)])[0].steps


def relive(algo, steps):
    """The learner's log-probabilities, entropies and values for a worker's steps."""
    batch = algo.to_device(steps)
    found = algo.network.evaluate(rows(batch.obs), rows(batch.actions), flat_extras(batch))
    return [x.detach().view(-1, batch.valid.shape[1]).numpy() for x in found]


def ages(valid):
    """For a worker's first ``[T, B]`` steps, how far into its episode each observation is."""
    found = [np.zeros(valid.shape[1])]
    for real in valid:
        found.append((found[-1] + 1) * real)
    return np.array(found)


@both
@kinds
def test_before_any_update_the_learner_agrees_with_the_worker(name, kind):
    with frozen(name, **kind) as algo:
        assert disagreement(algo) < 1e-9


@kinds
def test_a_fragment_needs_the_state_that_it_began_with(kind):
    with frozen("PPO", envs_per_worker=16, **kind) as algo:
        sample(algo, 2)
        steps = sample(algo, 9)
        assert steps.terminated.any() and steps.truncated.any()
        assert np.allclose(relive(algo, steps)[0], steps.log_probs, atol=rounding())
        forgetful = steps._replace(extras=nested.map_leaves(np.zeros_like, steps.extras))
        assert not np.allclose(relive(algo, forgetful)[0], steps.log_probs, atol=1e-2)


@kinds
def test_nothing_of_an_episode_or_its_filler_step_reaches_the_next(kind):
    with frozen("PPO", envs_per_worker=1, **kind) as algo:
        steps = sample(algo, 12)
        start = np.flatnonzero(~steps.valid)[0] + 1
        changed = steps._replace(obs=steps.obs + (np.arange(13) < start)[:, None, None].astype("f"))
        for before, after in zip(relive(algo, steps), relive(algo, changed), strict=True):
            assert np.array_equal(before[start:], after[start:])
            assert not np.array_equal(before[:start], after[:start])


@pytest.mark.parametrize("length", [1, 2, 7])
def test_state_runs_through_fragments_and_starts_again_with_each_episode(length):
    with start("PPO", model=Clock) as algo:
        fragments = [sample(algo, length) for _ in range(10)]
        expected = ages(np.concatenate([steps.valid for steps in fragments]))
        for i, steps in enumerate(fragments):
            # The last row too, and each final observation: bootstraps need their episode's memory.
            these = expected[i * length : (i + 1) * length + 1]
            assert np.array_equal(steps.extras["state"][..., 0], these[:-1])
            assert np.array_equal(relive(algo, steps)[2], these)


def test_values_of_large_observations_are_the_same_when_worked_out_in_pieces():
    env = functools.partial(AnySpaces, spaces.Box(0, 1, (2**16,)), spaces.Discrete(2))
    with start("PPO", env, model=Clock, envs_per_worker=5) as algo:
        first, second = sample(algo, 7), sample(algo, 7)
        batch = algo.to_device(second)
        values = algo.network.values(batch.obs, flat_extras(batch), at_once=1)
        assert values.tolist() == ages(np.concatenate([first.valid, second.valid]))[7:].tolist()


@both
def test_the_loss_ignores_filler_steps(name):
    with frozen(name, memory="gru") as algo:
        steps = sample(algo, 16)
        changed = steps._replace(actions=np.where(steps.valid, steps.actions, 1 - steps.actions))
        totals = []
        for batch in map(algo.to_device, (steps, changed)):
            if name == "PPO":
                batch = next(algo.minibatches(algo.prepare(batch), np.arange(0, 64, 4)[None]))
            totals.append(algo.loss(batch)["total"].item())
        assert not steps.valid[:, 0].all() and totals[0] == pytest.approx(
            totals[1], rel=rounding(), abs=rounding()
        )


@pytest.mark.parametrize("length", [1, 5, 40])
def test_ppo_learns_from_each_step_once_an_epoch_in_sequences_of_the_given_length(length):
    with frozen("PPO", memory="gru", sequence_length=length, epochs=1) as algo:
        seen, loss = [], algo.loss
        algo.loss = lambda samples: seen.append(samples.extras["valid"]) or loss(samples)
        result = algo.training_iteration()
    assert {len(valid) for valid in seen} == {length}
    assert sum(valid.sum() for valid in seen) == result["env_steps"]
    assert result["diagnostics"]["kl"] < 1e-9


@both
@pytest.mark.parametrize("memory", ["gru", "lstm"])
@pytest.mark.slow
def test_memory_learns_what_no_policy_without_it_can(name, memory):
    settings = {"envs_per_worker": 32, "batch_size": 512, "memory_size": 16, "lr": 5e-3}
    settings |= {"minibatch_size": 256} if name == "PPO" else {}
    with start(name, memory=memory, **settings) as algo:
        algo.train(stop_return=0.9, max_steps=60_000, progress=False)
        assert algo.evaluate(100)["return_mean"] > 0.8


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("PPO", {"fixed_lag": 1}),
        ("IMPALA", {"fixed_lag": 1}),
        ("IMPALA", {"epochs": 2, "minibatches": 3, "clip": 0.2}),
        ("IMPALA", {"fragment_length": 1}),
    ],
    ids=str,
)
def test_memory_works_with_other_settings_and_a_normaliser(name, settings):
    with frozen(name, memory="lstm", normalize_obs=True, **settings) as algo:
        assert disagreement(algo) < 1e-9


def test_a_replayed_fragment_keeps_its_state():
    with frozen("IMPALA", memory="gru", replay_proportion=2, replay_capacity=2) as algo:
        assert disagreement(algo) < 1e-9
        assert algo.metrics.trained_steps > 2 * algo.metrics.env_steps


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), spaces.MultiDiscrete([2, 3])),
        (spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1, (2, 2))), spaces.Box(-1, 1, (2,))),
        (spaces.Tuple([spaces.MultiBinary(2)]), spaces.MultiBinary(3)),
    ],
    ids=["image", "dict", "tuple"],
)
@both
def test_memory_works_with_every_kind_of_space(name, observations, actions):
    with frozen(name, lambda: AnySpaces(observations, actions), memory="gru") as algo:
        assert disagreement(algo) < 1e-9


@both
def test_a_run_with_memory_repeats_exactly_whether_or_not_it_is_evaluated(name):
    with start(name, memory="gru") as one, start(name, memory="gru", eval_interval=50) as other:
        for algo in one, other:
            algo.train(max_steps=300, progress=False)
        assert same_weights(one, other)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend", "settings"),
    [
        ("PPO", "process", {"model": Own, "eval_workers": 1}),
        ("IMPALA", "process", {"memory": "lstm", "aggregators": 1, "fixed_lag": 1}),
        ("PPO", "rpc", {"memory": "gru"}),
        ("IMPALA", "ray", {"memory": "gru", "fixed_lag": 1}),
    ],
)
def test_state_and_masks_travel_on_every_back_end(name, backend, settings):

    class Masked(Recall):
        action_space = spaces.Discrete(3)

        def action_masks(self):
            return np.arange(3) != self.left % 3

        def step(self, action):
            assert self.action_masks()[action]
            return super().step(action)

    with frozen(name, Masked, workers=1, backend=backend, action_mask=True, **settings) as algo:
        assert disagreement(algo) < 1e-9
        assert algo.evaluate(2)["episodes"] == 2 and algo.faults == []


@both
@kinds
def test_no_state_is_left_on_the_cpu(name, kind):
    short = {"sequence_length": 4, "epochs": 1} if name == "PPO" else {"fragment_length": 4}
    with (
        device_guard() as device,
        start(name, device=device, batch_size=16, **short, **kind) as algo,
    ):
        assert algo.training_iteration()["diagnostics"]["kl"] < 0.1


def test_evaluation_carries_the_state_and_starts_each_episode_afresh():
    with start("PPO", PaysForOne, model=Clock) as algo:
        assert algo.evaluate(11)["returns"] == [1] * 11


@both
@kinds
def test_a_saved_policy_remembers_as_the_learner_does(name, kind, tmp_path):
    with start(name, normalize_obs=True, memory_size=5, lr=0.05, **kind) as algo:
        algo.training_iteration()
        algo.save(tmp_path / "run.pt")
    code = {"model": kind.get("model")}
    policy = rlfleet.load_policy(tmp_path / "run.pt", **code)
    state = algo.network.model.initial_state(1)
    for observation in np.float32([[1], [0], [0]]):
        logits, _, state = algo.network(torch.tensor(algo.normalizer(observation[None])), state)
        assert policy.act(observation) == logits.argmax()
    for ours, theirs in zip(nested.leaves(policy.state), nested.leaves(state), strict=True):
        assert np.allclose(ours, theirs.detach(), atol=rounding())
    with rlfleet.restore(tmp_path / "run.pt", Recall, **code) as restored:
        assert same_weights(algo, restored)
        restored.training_iteration()


def test_memory_is_inherited_by_a_warm_start_and_cannot_change_on_restoring(tmp_path):
    with start("PPO", memory="lstm", memory_size=5) as algo:
        algo.save(tmp_path / "run.pt")
    with start("PPO", init_from=tmp_path / "run.pt", seed=1) as child:
        assert same_weights(algo, child)
    for change in {"memory": "gru"}, {"memory": None}, {"memory_size": 6}:
        with pytest.raises(BadInput, match="but the weights were trained with"):
            rlfleet.restore(tmp_path / "run.pt", Recall, **change)


@both
def test_the_command_line_trains_evaluates_and_resumes_with_memory(name, tmp_path, capsys):
    run = tmp_path / "run"
    flags = f"--memory lstm --memory-size 5 --workers 0 --max-steps 1 --out {run}"
    assert main(f"train {name} CartPole-v1 {flags}".split()) == 0
    assert main(f"resume {run} --max-steps 2100".split()) == 0
    capsys.readouterr()
    assert main(f"evaluate {run} --episodes 2 --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 2
    assert rlfleet.load_policy(run).actor.first_state(3).shape == (3, 10)


@pytest.fixture
def policy():
    with start("PPO", model=Clock) as algo:
        return algo.policy


def test_a_policy_remembers_until_it_is_reset(policy):
    assert [policy.act([0]) for _ in range(3)] == [1, 0, 0]
    policy.reset()
    assert policy.act([0]) == 1


def test_each_row_of_a_batch_has_its_own_memory(policy):
    observations = np.zeros((3, 1))
    assert policy.act_batch(observations).tolist() == [1, 1, 1]
    policy.reset([False, True, False])
    assert policy.act_batch(observations).tolist() == [0, 1, 0]
    with pytest.raises(BadInput, match=r"Call reset\(\)"):
        policy.act_batch(observations[:2])
    policy.reset()
    assert policy.act_batch(observations[:2]).tolist() == [1, 1]


@pytest.mark.parametrize("rows", [[1], [0, 1, 2], [True], True, [[True] * 3]], ids=str)
def test_reset_refuses_rows_that_are_not_a_flag_for_each(policy, rows):
    policy.act_batch(np.zeros((3, 1)))
    with pytest.raises(BadInput, match="True or False for each of the 3"):
        policy.reset(rows)


def test_reset_does_nothing_to_a_policy_without_memory():
    with rlfleet.SlateQ("rlfleet/InterestEvolution-v0", workers=0) as algo:
        policy, observation = algo.policy, algo.source.make().reset(seed=0)[0]
        policy.load(algo.snapshot())
    before = policy.act(observation)
    policy.reset([True])
    assert np.array_equal(policy.act(observation), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"initial_state": lambda _, count: torch.zeros(1, count, 1)}, "with the batch first"),
        ({"initial_state": lambda _, count: None}, "must give tensors"),
        ({"initial_state": lambda _, count: np.zeros((count, 1))}, "must give tensors"),
        ({"forward": lambda _, x, state: (x.expand(-1, 2), x)}, "a triple"),
        ({"forward": lambda _, x, state: (x.expand(-1, 2), x, state[:, 0])}, "like its first"),
        ({"forward": lambda _, x: (x.expand(-1, 2), x)}, r"forward\(observations, state\)"),
        ({"initial_state": None}, "give it a method initial_state"),
    ],
)
def test_a_mistake_in_a_recurrent_model_is_named(change, message):
    with pytest.raises(BadInput, match=message):
        start("PPO", model=type("Mistaken", (Clock,), change), memory="gru")
