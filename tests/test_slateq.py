import json
import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rlfleet
from rlfleet import nested
from rlfleet.algorithms.slateq import slates
from rlfleet.algorithms.slateq.acting import odds
from rlfleet.errors import BadInput, NotFinite
from rlfleet.experience.replay import ReplayBuffer
from rlfleet.experience.steps import Steps, rows
from rlfleet.testing import assert_learns, device_guard

ENV = "rlfleet/InterestEvolution-v0"
SMALL = {"workers": 0, "seed": 0, "envs_per_worker": 8, "steps_per_iteration": 1, "batch_size": 64}


class Menu(gymnasium.Env):
    """A recommender unlike ours: real-valued and categorical features, and large rewards.

    A diner orders by taste, for ten courses, and leaves on ordering the kind of dish that they
    are allergic to. So what a dish is worth depends on who is looking at it.
    """

    observation_space = spaces.Dict(
        user=spaces.Dict(taste=spaces.Box(-1, 1, (2,)), allergy=spaces.Discrete(3, start=1)),
        candidates=spaces.Dict(
            flavour=spaces.Box(-1, 1, (6, 2), np.float64), kind=spaces.MultiDiscrete([3] * 6)
        ),
        response=spaces.Dict(click=spaces.MultiBinary(2)),
    )
    action_space = spaces.MultiDiscrete([6, 6], dtype=np.int32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        taste = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        self.user, self.course = {"taste": taste, "allergy": self.np_random.integers(1, 4)}, 0
        return self.offer(np.zeros(2, np.int8)), {}

    def offer(self, click):
        rng = self.np_random
        self.dishes = {"flavour": rng.uniform(-1, 1, (6, 2)), "kind": rng.integers(3, size=6)}
        return {"user": self.user, "candidates": self.dishes, "response": {"click": click}}

    def step(self, slate):
        logits = [*(3 * self.dishes["flavour"][slate] @ self.user["taste"]), 0]
        click = np.arange(2) == (logits + self.np_random.gumbel(size=3)).argmax()
        ill = bool((self.dishes["kind"][slate][click] + 1 == self.user["allergy"]).any())
        self.course += 1
        return self.offer(click.astype(np.int8)), 500.0 * click.sum(), ill, self.course == 10, {}


class OwnModel(nn.Module):
    """Like the example in the reference, and with buffers, which must travel too."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.baseline = nn.Sequential(nn.BatchNorm1d(20), nn.Linear(20, 1))
        self.gain, self.logit = nn.Linear(20, 1), nn.Linear(1, 1)

    def forward(self, obs):
        interests, topics = obs["user"]["interests"], obs["candidates"]["topics"]
        liking = topics @ interests[..., None]
        return self.baseline(interests), self.gain(topics)[..., 0], self.logit(liking)[..., 0]


class Fixed(nn.Module):
    """No click is worth 10. A click on item i has odds of 1, and is worth 10 + i."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.gains = nn.Parameter(torch.arange(4.0))

    def forward(self, obs):
        gains = self.gains.expand(len(obs["user"]["interests"]), 4)
        return torch.full((len(gains),), 10.0), gains, torch.zeros_like(gains)


def fixed(**settings):
    sizes = {"num_candidates": 4, "slate_size": 2}
    return rlfleet.SlateQ(ENV, model=Fixed, env_kwargs=sizes, gamma=0.5, **SMALL, **settings)


def three_steps(algo, clicks=((1, 0), (0, 0), (0, 1)), **changes):
    """One user is shown items 0 and 1, 0 and 2, then 1 and 3, for rewards of 1, 2 and 3."""
    obs = nested.map_leaves(lambda leaf: np.zeros((4, 1, *leaf.shape)), algo.policy.read.layout)
    obs["response"]["click"][1:, 0] = clicks
    columns = {"actions": [[0, 1], [0, 2], [1, 3]], "log_probs": [0.0] * 3, "valid": [True] * 3}
    columns |= {"rewards": [1.0, 2, 3], "terminated": [False] * 3, "truncated": [False] * 3}
    return algo.to_device(
        Steps(obs, **{name: np.array(x)[:, None] for name, x in (columns | changes).items()})
    )


def weights_of(module):
    return {name: tensor.cpu().clone() for name, tensor in module.state_dict().items()}


def observations(env, count=64):
    env.reset(seed=0)
    env.action_space.seed(0)
    return [env.step(env.action_space.sample())[0] for _ in range(count)]


BEST = 10 + (2 + 3) / 3  # items 2 and 3, and no click, are equally likely


@pytest.mark.parametrize(
    ("settings", "changes", "expected"),
    [
        ({"lam": 0}, {}, [1 + BEST / 2, 2 + BEST / 2, 3 + BEST / 2]),
        ({"lam": 0, "target": "sarsa"}, {}, [1 + (10 + 2 / 3) / 2, 2 + (10 + 4 / 3) / 2]),
        ({"lam": 1}, {}, [1 + 2 / 2 + 3 / 4 + BEST / 8, 2 + 3 / 2 + BEST / 4, 3 + BEST / 2]),
        ({"lam": 1}, {"terminated": [True, False, True]}, [1, 2 + 3 / 2, 3]),
        (
            {"lam": 1},
            {"truncated": [True, True, False]},
            [1 + BEST / 2, 2 + BEST / 2, 3 + BEST / 2],
        ),
    ],
    ids=["q_learning", "sarsa", "several_steps", "terminated", "truncated"],
)
def test_targets_equal_those_worked_by_hand(settings, changes, expected):
    with fixed(**settings) as algo:
        algo.network.model.gains.data += 100  # only the target network may count
        assert algo.targets(three_steps(algo, **changes))[:, 0].tolist() == pytest.approx(expected)


def test_only_clicked_items_on_real_steps_learn_a_value():
    with fixed(lam=0) as algo:
        losses = algo.loss(three_steps(algo, valid=[False, True, True]))
        (gradient,) = torch.autograd.grad(losses["value"], algo.network.model.gains)
    errors = np.array([10 - (2 + BEST / 2), 13 - (3 + BEST / 2)])  # no click, then item 3
    assert losses["value"].item() == pytest.approx((errors**2).mean())
    assert gradient.tolist() == pytest.approx([0, 0, 0, errors[1]])
    assert losses["choice"].item() == pytest.approx(np.log(3))


def test_target_network_trails_the_learning_one_by_tau():
    with rlfleet.SlateQ(ENV, tau=0.25, batches_per_iteration=1, **SMALL) as algo:
        before = weights_of(algo.network)
        algo.training_iteration()
    for name, after in weights_of(algo.network).items():
        assert not torch.equal(after, before[name])
        expected = 0.75 * before[name] + 0.25 * after
        torch.testing.assert_close(algo.target_network.state_dict()[name], expected)


@pytest.mark.parametrize("name", slates.OPTIMIZERS)
def test_each_optimizer_setting_picks_that_optimizer(name):
    gains, weights = torch.tensor([0.8, 1, 1, 0.2]), torch.tensor([2, 1, 1, 6.0])

    class Disputed(Fixed):  # top-k shows items 0 and 3, greedy 0 and 1 or 2, and exact 1 and 2
        def forward(self, obs):
            baselines, zeros = super().forward(obs)[::2]
            return baselines, zeros + gains, zeros + weights.log()

    worth = {"top_k": 2.8 / 9, "greedy": 2.6 / 4, "exact": 2 / 3}
    settings = SMALL | {"env_kwargs": {"num_candidates": 4, "slate_size": 2}, "lam": 0, "gamma": 1}
    for setting in ("training_slates", "serving_slates"):
        with rlfleet.SlateQ(ENV, model=Disputed, **settings, **{setting: name}) as algo:
            slate = torch.tensor(algo.policy.act(algo.source.observation_space.sample()))
            found = {
                "training_slates": algo.targets(three_steps(algo))[0, 0].item() - 11,
                "serving_slates": slates.value(weights, gains, slate).item(),
            }
        expected = dict.fromkeys(found, worth["exact"]) | {setting: worth[name]}
        assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("env_steps", "share"), [(0, 1.0), (500, 0.6), (5000, 0.2)])
def test_exploration_falls_to_epsilon_and_never_lists_an_item_twice(env_steps, share):
    with fixed(epsilon=0.2, epsilon_steps=1000) as algo:
        algo.metrics.env_steps = env_steps
        algo.policy.load(algo.snapshot())
    one = algo.policy.read.one(algo.source.observation_space.sample())
    many = nested.concatenate([one] * 4000)
    explored, greedy = (algo.policy.actor.act(many, r)[0] for r in (np.random.default_rng(0), None))
    assert (np.sort(greedy) == [2, 3]).all()
    assert (explored[:, 0] != explored[:, 1]).all()
    assert (explored.sum(1) != 5).mean() == pytest.approx(share * 5 / 6, abs=0.03)


@pytest.mark.parametrize("env", [ENV, Menu])
def test_workers_numpy_network_agrees_with_the_learners(env):
    with rlfleet.SlateQ(env, lr=0.05, hidden=(8, 8), **SMALL) as algo:
        algo.train(max_steps=300, progress=False)
    algo.policy.load(algo.snapshot())
    batch = algo.replay.sample(4, algo.rng)
    obs, shown = rows((nested.map_leaves(lambda x: x[:-1], batch.obs), batch.actions))
    everything = algo.network(algo.to_device(obs))
    for theirs, ours in zip(algo.policy.actor.forward(obs), everything, strict=True):
        torch.testing.assert_close(torch.tensor(theirs), ours, atol=1e-4, rtol=1e-4)
    few = algo.network(*algo.to_device((obs, shown)))
    for some, whole in zip(few[1:], everything[1:], strict=True):
        torch.testing.assert_close(some, whole.gather(1, torch.tensor(shown)))


def test_a_worker_acts_without_importing_torch():
    with rlfleet.SlateQ(ENV, **SMALL) as algo:
        sent = pickle.dumps((algo.policy, algo.snapshot()))
    program = (
        "import pickle, sys\n"
        "policy, snapshot = pickle.load(sys.stdin.buffer)\n"
        "policy.load(snapshot)\n"
        "policy.act(policy.observation_space.sample(), explore=True)\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], input=sent, check=True)


def test_replay_keeps_the_newest_sequences_whole_in_fixed_memory():
    def numbered(first, count):
        ids = 100 * np.arange(first, first + count) + np.arange(4)[:, None]
        return Steps({"deep": (ids,)}, *[ids[:-1]] * 6)

    replay, rng = ReplayBuffer(5), np.random.default_rng(0)
    for first, count, kept in [(0, 3, range(3)), (3, 3, range(1, 6)), (6, 7, range(8, 13))]:
        replay.add(numbered(first, count))
        batch = replay.sample(200, rng)
        assert set(batch.rewards[0] // 100) == set(kept)
        np.testing.assert_array_equal(batch.obs["deep"][0][1:], batch.rewards + 1)
        assert replay.stored["rewards"].shape == (5, 3)


def test_a_seed_repeats_exactly_without_workers():
    def run(seed):
        with rlfleet.SlateQ(ENV, **SMALL | {"seed": seed}) as algo:
            return [result["losses"] for result in algo.train(max_steps=500, progress=False)]

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("settings", [{"normalize_obs": True}, {"model": OwnModel}])
def test_a_checkpoint_restores_both_networks_and_the_policy(settings, tmp_path):
    path, model = tmp_path / "run.pt", settings.get("model")
    with rlfleet.SlateQ(ENV, **SMALL, **settings) as algo:
        algo.train(max_steps=500, progress=False)
        algo.save(path)
    with rlfleet.restore(path, model=model) as again:
        for name in ("network", "target_network"):
            saved, loaded = (weights_of(getattr(run, name)) for run in (algo, again))
            torch.testing.assert_close(loaded, saved, atol=0, rtol=0)
        assert again.reward_scale == algo.reward_scale != 1
        assert again.training_iteration()["env_steps"] > algo.metrics.env_steps
    algo.policy.load(algo.snapshot())
    policy, env = rlfleet.load_policy(path, model=model), gymnasium.make(ENV)
    for obs in observations(env, 20):
        assert policy.act(obs, explore=True) in env.action_space
        np.testing.assert_array_equal(policy.act(obs), algo.policy.act(obs))


def test_worker_processes_train_and_evaluate_with_sarsa():
    settings = SMALL | {"workers": 2, "eval_workers": 1, "normalize_obs": True, "target": "sarsa"}
    with rlfleet.SlateQ(ENV, **settings) as algo:
        result = algo.train(max_steps=1000, progress=False)[-1]
        assert len(algo.evaluate(5)["returns"]) == 5
    assert json.loads(json.dumps(result, allow_nan=False))["workers_alive"] == 2
    assert {"value", "choice"} <= set(result["losses"])


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Menu, {}),
        (ENV, {"training_slates": "greedy"}),
        (ENV, {"target": "sarsa", "model": OwnModel}),
    ],
)
def test_a_second_device_gives_the_losses_of_the_cpu(env, settings):
    with rlfleet.SlateQ(env, **SMALL, **settings) as algo:
        expected = algo.training_iteration()["losses"]
    with device_guard() as device, rlfleet.SlateQ(env, device=device, **SMALL, **settings) as algo:
        assert algo.training_iteration()["losses"] == pytest.approx(expected, rel=1e-3)


def test_a_thousand_candidates_train_and_serve_slates_of_ten():
    sizes = {"num_candidates": 1000, "slate_size": 10}
    with rlfleet.SlateQ(ENV, env_kwargs=sizes, replay_capacity=256, **SMALL) as algo:
        algo.training_iteration()
    algo.policy.load(algo.snapshot())
    assert len(set(algo.policy.act(gymnasium.make(ENV, **sizes).reset(seed=0)[0]))) == 10


def menu_with(action_space=Menu.action_space, **parts):
    """Menu, declaring other spaces."""

    class Changed(Menu):
        def offer(self, click):
            return self.observation_space.sample()

        def step(self, slate):
            return self.offer(None), 0.0, False, False, {}

    kept = {key: part for key, part in ({**Menu.observation_space} | parts).items() if part}
    Changed.observation_space, Changed.action_space = spaces.Dict(kept), action_space
    return Changed


@pytest.mark.parametrize(
    ("env", "fault"),
    [
        ("CartPole-v1", r"observation holds \['Box'\]"),
        (menu_with(candidates=None, doc=spaces.Box(0, 1, (6, 2))), "observation holds .*'doc'"),
        (menu_with(spaces.Discrete(6)), r"action space is Discrete\(6\)"),
        (menu_with(spaces.Box(0, 1, (2,))), "action space is Box"),
        (menu_with(spaces.MultiDiscrete([6, 5])), "action space is MultiDiscrete"),
        (menu_with(spaces.MultiDiscrete([6, 6], start=[1, 1])), "action space is MultiDiscrete"),
        (menu_with(spaces.MultiDiscrete([6] * 7)), "action space is MultiDiscrete"),
        (menu_with(candidates=spaces.Box(0, 1, (2, 6))), r"shape \(2, 6\), with C = 6"),
        (menu_with(response=spaces.MultiBinary(2)), "'click'] is missing"),
        (menu_with(response=spaces.Dict(click=spaces.MultiBinary(3))), r"MultiBinary\(3\).*K = 2"),
    ],
)
def test_another_layout_is_refused_with_the_expected_one(env, fault):
    with pytest.raises(BadInput, match=rf"(?s){fault}.*candidates=Dict.*click=MultiBinary\(K\)"):
        rlfleet.SlateQ(env, **SMALL)


def test_two_clicks_on_one_slate_are_refused():
    with pytest.raises(BadInput, match="one item or none"):
        rlfleet.SlateQ(menu_with(), **SMALL).training_iteration()


def test_clicks_that_the_normaliser_would_rescale_are_refused():
    env = menu_with(response=spaces.Dict(click=spaces.Box(0, 1, (2,))))
    with pytest.raises(BadInput, match="MultiBinary"):
        rlfleet.SlateQ(env, normalize_obs=True, **SMALL)


def test_a_replay_buffer_larger_than_memory_is_refused_at_once():
    with pytest.raises(BadInput, match="replay_capacity needs .* GB"):
        rlfleet.SlateQ(ENV, replay_capacity=10**12)


def test_a_model_with_other_outputs_is_told_the_expected_ones():
    class TwoOutputs(OwnModel):
        def forward(self, obs):
            return super().forward(obs)[:2]

    with pytest.raises(BadInput, match=r"gains \[N, 10\].*gave \(\[3, 1\], \[3, 10\]\)"):
        rlfleet.SlateQ(ENV, model=TwoOutputs, **SMALL)


def test_a_model_that_gives_nan_stops_the_run():
    class Broken(OwnModel):
        def forward(self, obs):
            baselines, gains, logits = super().forward(obs)
            return baselines, gains * torch.nan, logits

    with pytest.raises(NotFinite, match="model's output"):
        rlfleet.SlateQ(ENV, model=Broken, **SMALL).training_iteration()


@pytest.mark.slow
def test_defaults_reach_245_with_ten_candidates_and_slates_of_three():
    # The myopic policy earns 168.
    assert_learns(
        rlfleet.SlateQ,
        ENV,
        reach=245,
        max_steps=300_000,
        episodes=256,
        seeds=(0, 1, 2),
        must_pass=2,
    )


@pytest.mark.slow
def test_sarsa_with_normalised_observations_beats_the_myopic_policy():
    settings = {"target": "sarsa", "serving_slates": "greedy", "normalize_obs": True, "workers": 0}
    assert_learns(
        rlfleet.SlateQ, ENV, reach=195, max_steps=100_000, episodes=128, seeds=(0,), **settings
    )


@pytest.mark.slow
def test_defaults_learn_another_recommender_and_its_users_choices():
    with rlfleet.SlateQ(Menu, workers=0, seed=0) as algo:
        algo.train(max_steps=50_000, progress=False)
        # Serving by taste alone earns about 1,460, and also avoiding the allergy about 3,830.
        assert algo.evaluate(300)["return_mean"] > 3000
    obs = rows(algo.to_device(algo.replay.sample(50, algo.rng).obs))
    learned = odds(algo.network(obs)[2].detach()).log()
    true = 3 * (obs["candidates"]["flavour"] @ obs["user"]["taste"][..., None])[..., 0]
    assert (learned - true).abs().mean() < true.abs().mean() / 2
