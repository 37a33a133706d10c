"""Vector factories give the same transitions as the same environment stepped singly."""

import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

import rlfleet
from rlfleet.envs import atari
from rlfleet.envs.source import EnvSource
from rlfleet.errors import BadInput
from rlfleet.experience.evaluation import Evaluator, evaluate
from rlfleet.experience.frames import SharedFrames
from rlfleet.experience.steps import join
from rlfleet.models.actor_critic import ActorCritic
from rlfleet.models.networks import as_floats
from rlfleet.workers.pool import Pool

MODES = [mode.value for mode in AutoresetMode]
HERE = {"workers": 0, "seed": 0, "envs_per_worker": 4, "normalize_obs": False}
every_mode = pytest.mark.parametrize("mode", MODES)


class Walk(gymnasium.Env):
    """Observes (copy, episode, step). Lengths differ, and every other episode is truncated."""

    observation_space = spaces.Dict({"at": spaces.Box(0, 1e4, (3,))})
    action_space = spaces.Discrete(3)

    def __init__(self, copy, masks=None):
        self.copy = copy
        self.masks = masks
        self.episode = -1
        self.bonus = 0

    def reset(self, *, seed=None, options=None):
        self.episode = self.episode + 1 if seed is None else 0  # a seed starts it all again
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        assert not self.masks or self.action_masks()[action], "an illegal action"
        self.t += 1
        over = self.t == self.length(self.copy, self.episode)
        flags = over and self.episode % 2 == 0, over and self.episode % 2 == 1
        return self.observe(), self.t + 10 * action + self.bonus, *flags, self.info()

    @staticmethod
    def length(copy, episode):
        return 1 + (3 * copy + episode) % (2 + 3 * copy)

    def observe(self):
        return {"at": np.array([self.copy, self.episode, self.t], np.float32)}

    def info(self):
        return {"t": self.t} | (
            {"action_mask": self.action_masks()} if self.masks == "info" else {}
        )

    def action_masks(self):
        return np.arange(3) == (self.t + self.episode) % 3

    def set_bonus(self, bonus):
        self.bonus = bonus


def walks(num_envs, seed, mode="NextStep", masks=None, kind=SyncVectorEnv):
    return kind([lambda i=i: Walk(i, masks) for i in range(num_envs)], autoreset_mode=mode)


def cartpoles(num_envs, seed, mode="SameStep"):
    return gymnasium.make_vec("CartPole-v1", num_envs, "sync", {"autoreset_mode": mode})


def fragments(algo, length, count):
    return [algo.workers.map("sample", [(length,)])[0] for _ in range(count)]


@every_mode
@pytest.mark.parametrize("length", [1, 2, 7, 32])
def test_every_transition_is_real_and_none_is_lost(mode, length):
    with rlfleet.PPO(walks, env_kwargs={"mode": mode}, **HERE) as algo:
        sampled = fragments(algo, length, 64 // length)
    returns = []
    for copy in range(4):
        single, total = Walk(copy), 0
        observation, _ = single.reset()
        for steps in (fragment.steps for fragment in sampled):
            assert steps.valid.shape == (length, 4)
            assert not (steps.rewards + steps.terminated + steps.truncated)[~steps.valid].any()
            for t in steps.valid[:, copy].nonzero()[0]:
                assert (steps.obs["at"][t, copy] == observation["at"]).all()
                observation, reward, terminated, truncated, _ = single.step(steps.actions[t, copy])
                assert (steps.obs["at"][t + 1, copy] == observation["at"]).all()
                # Where only padding follows, the column is cut, so the learner bootstraps there.
                cut = t + 1 < length and not steps.valid[t + 1, copy] and not terminated
                assert steps.rewards[t, copy] == reward
                assert steps.terminated[t, copy] == terminated
                assert steps.truncated[t, copy] == (truncated or cut)
                total += reward
                if terminated or truncated:
                    assert t + 1 == length or not steps.valid[t + 1, copy]
                    returns.append(total)
                    (observation, _), total = single.reset(), 0
        assert single.episode > 2
    assert sorted(returns) == sorted(x for f in sampled for x in f.episode_returns)
    assert [x["t"] for f in sampled for x in f.episode_infos] == [
        x for f in sampled for x in f.episode_lengths
    ]


class Once(gymnasium.Env):
    """One step from 0 to 1 that pays 1, or from 1 to 1 that pays 2. Time always runs out."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.np_random.integers(2)
        return np.full(1, self.start, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1.0 + self.start, False, True, {}


@every_mode
@pytest.mark.parametrize("algorithm", [rlfleet.PPO, rlfleet.IMPALA])
def test_a_truncated_episode_bootstraps_from_its_final_observation(algorithm, mode):
    def make(num_envs):
        return SyncVectorEnv([Once] * num_envs, autoreset_mode=mode)

    small = {"fragment_length": 16} if algorithm is rlfleet.IMPALA else {}
    with algorithm(make, gamma=0.5, batch_size=64, **HERE, **small) as algo:
        algo.train(max_steps=4000, progress=False)
        values = algo.network(torch.tensor([[0.0], [1.0]]))[1] * algo.reward_scale
    # Bootstrapping from the next episode's first observation would give 2.5 and 3.5.
    assert values.tolist() == pytest.approx([3, 4], abs=0.2)


@every_mode
@pytest.mark.parametrize("masks", ["info", "method"])
def test_masks_and_memory_agree_between_worker_and_learner(mode, masks):
    settings = {"action_mask": True, "memory": "gru", "batch_size": 128}
    with rlfleet.PPO(walks, env_kwargs={"mode": mode, "masks": masks}, **HERE, **settings) as algo:
        algo.training_iteration()  # Walk refuses an illegal action
        assert algo.evaluate(4)["length_mean"] == np.mean([Walk.length(i, 0) for i in range(4)])
    for algorithm in rlfleet.PPO, rlfleet.IMPALA:
        with algorithm(walks, env_kwargs={"mode": mode}, memory="gru", lr=0, **HERE) as algo:
            with torch.no_grad():
                algo.network.model.actor[-1].weight.mul_(100)  # so that the state matters
            for _ in range(3):
                kl = algo.training_iteration()["diagnostics"]["kl"]
            assert kl < 1e-8


@every_mode
def test_a_seed_decides_training_and_evaluation(mode):
    def run(seed):
        with rlfleet.PPO(cartpoles, env_kwargs={"mode": mode}, **HERE | {"seed": seed}) as algo:
            return algo.training_iteration()["return_mean"], algo.evaluate(6, seed=3)["returns"]

    assert run(0) == run(0) != run(1)


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_call_envs_reaches_each_copy(kind):
    with rlfleet.PPO(lambda num_envs: walks(num_envs, 0, "SameStep", kind=kind), **HERE) as algo:
        assert algo.call_envs("set_bonus", 1000) == [None] * 4
        (fragment,) = fragments(algo, 8, 1)
        assert fragment.steps.rewards[fragment.steps.valid].min() > 1000
        with pytest.raises(BadInput, match="set_level"):
            algo.call_envs("set_level", 1)
        assert fragments(algo, 8, 1)[0].env_steps  # the mistake did no harm


def test_a_lost_worker_and_a_restore_keep_the_environment(tmp_path):
    settings = {"workers": 1, "eval_workers": 2, "envs_per_worker": 3, "batch_size": 96}
    with rlfleet.PPO(cartpoles, seed=0, **settings) as algo:
        algo.training_iteration()
        os.kill(algo.worker_pids[0], signal.SIGKILL)
        steps = algo.training_iteration()["env_steps"]
        assert len(algo.faults) == 1
        scores = algo.evaluate(7, explore=True, seed=1)["returns"]
        algo.save(tmp_path / "run.pt")
    with rlfleet.restore(tmp_path / "run.pt", cartpoles, workers=0, eval_workers=0) as algo:
        assert algo.evaluate(7, explore=True, seed=1)["returns"] == scores
        assert algo.training_iteration()["env_steps"] > steps


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["rpc", "ray"])
def test_the_command_line_takes_a_vector_factory_on_other_back_ends(backend, tmp_path):
    (tmp_path / "fast.py").write_text(
        "import gymnasium\n\n"
        "def make(num_envs, seed):\n"
        "    return gymnasium.make_vec('CartPole-v1', num_envs, 'sync',"
        " {'autoreset_mode': 'SameStep'})\n"
    )

    def command(line):
        env = os.environ | {"PYTHONPATH": str(Path(rlfleet.__file__).parents[1])}
        line = [sys.executable, "-m", "rlfleet", *line.split(), "--json"]
        out = subprocess.check_output(line, cwd=tmp_path, env=env, timeout=200)
        return json.loads(out.splitlines()[-1])

    train = f"train impala fast.py:make --backend {backend} --workers 1 --max-steps 2000 --out run"
    assert command(train)["env_steps"] >= 2000
    assert command("evaluate run --episodes 3")["episodes"] == 3


def undeclared(num_envs):
    envs = cartpoles(num_envs, 0)
    envs.metadata = {}
    return envs


@pytest.mark.parametrize(
    "make, settings, cause",
    [
        (lambda: cartpoles(2, 0), {}, "parameters num_envs"),
        (lambda num_envs: gymnasium.make("CartPole-v1"), {}, "must return a gymnasium.vector"),
        (lambda num_envs: cartpoles(3, 0), {}, "made 3 copies"),
        (undeclared, {}, "autoreset_mode"),
        (cartpoles, {"env_kwargs": {"seed": 1}}, "Take seed out"),
        (cartpoles, {"action_mask": True}, "gave no mask"),
        (
            lambda num_envs: gymnasium.wrappers.vector.NormalizeObservation(
                cartpoles(num_envs, 0, "NextStep")
            ),
            {},
            "NormalizeObservation keeps statistics",
        ),
        ("CartPole-v1", {"preset": "atari"}, "CartPole-v1 is not one"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(make, settings, cause):
    with pytest.raises(BadInput, match=cause):
        rlfleet.PPO(make, **HERE | settings)


def test_a_plain_environment_may_take_num_envs_from_env_kwargs():
    with rlfleet.PPO(lambda num_envs: Walk(num_envs), env_kwargs={"num_envs": 2}, **HERE) as algo:
        assert algo.training_iteration()["return_mean"] > 0


def test_envpool_is_seeded_and_keeps_its_episode_boundaries():
    envpool = pytest.importorskip("envpool", reason="EnvPool is an optional extra")

    def make(num_envs, seed, **more):
        return envpool.make_gymnasium("Pendulum-v1", num_envs=num_envs, seed=seed, **more)

    with rlfleet.PPO(make, **HERE) as algo:
        (fragment,) = fragments(algo, 250, 1)
        assert algo.evaluate(5, seed=1)["returns"] == algo.evaluate(5, seed=1)["returns"]
        assert len(set(algo.evaluate(8, seed=2)["returns"])) == 8
    steps, single = fragment.steps, gymnasium.make("Pendulum-v1").unwrapped
    assert fragment.episode_lengths == [200] * 4 and steps.truncated[199].all()
    assert (~steps.valid).nonzero()[0].tolist() == [200] * 4
    for t, copy in zip(*steps.valid.nonzero(), strict=True):
        cos, sin, speed = steps.obs[t, copy]
        single.state = np.array([np.arctan2(sin, cos), speed])
        after = single.step(2 * steps.actions[t, copy].clip(-1, 1))[0]
        if abs(after[2]) < 8:  # at the speed limit, EnvPool's physics differs from Gymnasium's
            np.testing.assert_allclose(steps.obs[t + 1, copy], after, atol=1e-4)
    with pytest.raises(BadInput, match="same episodes"):
        rlfleet.PPO(lambda num_envs: make(num_envs, 1), **HERE)
    with pytest.raises(BadInput, match="batch_size"):
        rlfleet.PPO(make, env_kwargs={"batch_size": 2}, **HERE)
    with pytest.raises(BadInput, match="parameters num_envs"):
        rlfleet.PPO(lambda: make(4, 0), **HERE)


# Atari.

ATARI = {"preset": "atari", "workers": 0, "seed": 0, "envs_per_worker": 2, "batch_size": 128}


def test_atari_learns_from_clipped_rewards_and_reports_the_score_of_a_whole_game():
    with rlfleet.PPO("ALE/SpaceInvaders-v5", **ATARI | {"envs_per_worker": 1}) as algo:
        assert algo.source.recipe.keywords["repeat_action_probability"] == 0.25
        with algo._run.running():
            (fragment,) = fragments(algo, 1500, 1)
    steps = fragment.steps
    end = steps.terminated[:, 0].argmax()
    assert set(steps.rewards.flat) == {0, 1}
    assert fragment.episode_returns[0] >= 5 * steps.rewards[: end + 1].sum() > 0  # 5 or more each
    assert fragment.episode_infos[0]["lives"] == 0
    assert steps.obs.frames.nbytes < 0.26 * join([steps]).obs.nbytes


@pytest.mark.parametrize("sides", [(42, 42), (23, 17)])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_compact_encoder_convolves_scaled_differences_and_edges(sides, bfloat16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": bfloat16})
    torch.manual_seed(0)
    space = gymnasium.spaces.Box(0, 255, (4, *sides), np.uint8)
    network = ActorCritic(space, gymnasium.spaces.Discrete(3), image_encoder="compact")
    frames = torch.randint(256, (5, *space.shape), dtype=torch.uint8)
    (encoder,) = network.model.encoders
    first, *rest = encoder.convolutions
    x, newest = frames / 255, first.weight[:, -1:]
    kernels = torch.cat([first.weight[:, :-1], newest - newest.mean((2, 3), keepdim=True)], 1)
    x = torch.conv2d(torch.cat([8 * x.diff(dim=1), 4 * x[:, -1:]], 1), kernels, first.bias, 2)
    expected = encoder.linear(torch.nn.Sequential(*rest)(x).permute(0, 2, 3, 1).flatten(1)).relu()
    found = network.model.encode(as_floats(network.scales, frames))
    # bfloat16 has 8 significant bits, and float32 has 24.
    assert (found - expected).norm() < (2**-6 if bfloat16 else 2**-17) * expected.norm()


def test_the_memory_check_counts_a_shared_frame_once():
    with rlfleet.IMPALA("ALE/Pong-v5", replay_proportion=1, **ATARI) as algo:
        shared = algo.steps_held()["replay_capacity"].stored
        algo.config.share_frames = False
        assert algo.steps_held()["replay_capacity"].stored == 4 * shared > 0


def test_shared_frames_are_rebuilt_exactly():
    rng = np.random.default_rng(0)
    film = rng.integers(256, size=(13, 3, 5, 5), dtype=np.uint8)
    stacks = np.stack([film[t : t + 4].swapaxes(0, 1) for t in range(10)])
    assert len(SharedFrames.of(stacks).frames) == 13 * 3
    stacks[4, 1], stacks[9, 2, 0] = 0, 7  # a reset, and a stack that does not continue
    np.testing.assert_array_equal(SharedFrames.of(stacks), stacks)


def test_an_atari_run_keeps_its_replay_compact_and_restores(tmp_path):
    with rlfleet.IMPALA("ALE/Pong-v5", replay_proportion=1, **ATARI) as algo:
        algo.train(max_steps=256, progress=False)
        algo.save(tmp_path / "run.pt")
        before, policy = algo.replay.stored[0], algo.policy
    with rlfleet.restore(tmp_path / "run.pt") as algo:
        assert isinstance(algo.replay.stored[0].obs, SharedFrames)
        np.testing.assert_array_equal(algo.replay.stored[0].obs, before.obs)
        algo.train(max_steps=512, progress=False)
    obs = join([before]).obs[:, 0]
    assert (rlfleet.load_policy(tmp_path / "run.pt").act_batch(obs) == policy.act_batch(obs)).all()
    assert (policy.as_module()(torch.from_numpy(obs)).numpy() == policy.act_batch(obs)).all()


def atari_id(monkeypatch, max_episode_steps=None, **options):
    import ale_py  # noqa: F401

    pong = gymnasium.spec("ALE/Pong-v5")
    kwargs = {name: x for name, x in (pong.kwargs | options).items() if x is not ...}
    spec = EnvSpec("Own-v9", pong.entry_point, max_episode_steps=max_episode_steps, kwargs=kwargs)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return spec.id


@pytest.mark.parametrize(("frameskip", "steps"), [(4, 24), (2, 24), (1, 6)])
def test_the_atari_preset_follows_an_ids_time_limit(frameskip, steps, monkeypatch):
    name = atari_id(monkeypatch, 24, frameskip=frameskip)
    with rlfleet.PPO(name, **ATARI | {"envs_per_worker": 1}) as algo:
        assert algo.evaluate(1)["length_mean"] == steps


def test_an_id_that_names_only_the_game_has_the_single_environments_sticky_actions(monkeypatch):
    spec = gymnasium.spec(atari_id(monkeypatch, repeat_action_probability=...))
    assert atari.factory_for(spec, 42, {}).keywords["repeat_action_probability"] == 0.25


@pytest.mark.parametrize(
    "option", [{"mode": 1}, {"difficulty": 1}, {"frameskip": (2, 5)}, {"sound_obs": True}]
)
def test_the_atari_preset_refuses_an_option_that_it_cannot_follow(option, monkeypatch):
    with pytest.raises(BadInput, match=f"{next(iter(option))}="):
        rlfleet.PPO(atari_id(monkeypatch, **option), **ATARI)


@pytest.mark.parametrize("option", ["episodic_life", "life_loss_info", "reward_clipping"])
def test_an_option_that_spoils_the_score_of_a_game_is_refused(option):
    with pytest.raises(BadInput, match=f"{option}.*whole game"):
        rlfleet.PPO("ALE/Breakout-v5", env_kwargs={option: True}, **ATARI)


def test_a_wrapper_that_ends_a_game_at_its_first_life_is_refused():
    def make():
        game = gymnasium.make("ale_py:ALE/Breakout-v5", frameskip=1)
        return gymnasium.wrappers.AtariPreprocessing(game, terminal_on_life_loss=True)

    with pytest.raises(BadInput, match="terminal_on_life_loss"):
        EnvSource(make)


def test_an_older_atari_id_is_found_before_ale_py_is_imported():
    code = "from rlfleet.envs.lookup import find; print(find('PongNoFrameskip-v4').kwargs['game'])"
    env = os.environ | {"PYTHONPATH": str(Path(rlfleet.__file__).parents[1])}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "pong\n"


def test_evaluation_samples_in_atari_games_and_is_greedy_elsewhere():
    def lengths(algo):
        with Pool(None, lambda *_: Evaluator(algo.source, algo.policy, 3000), 1) as pool:
            return [
                evaluate(pool, algo.source, 1, 1.0, 1, explore, 0)["length_mean"]
                for explore in (None, False, True)
            ]

    limits = {"max_num_frames_per_episode": 2000, "num_threads": 2}
    for env, settings in [
        ("ALE/Breakout-v5", ATARI | {"env_kwargs": limits}),
        ("CartPole-v1", HERE),
    ]:
        with rlfleet.PPO(env, **settings | {"envs_per_worker": 1}) as algo:
            with torch.no_grad():  # the greedy action is always the first, which never fires
                algo.network.model.actor[-1].weight.zero_()
            default, greedy, sampled = lengths(algo)
        assert default == (greedy if env == "CartPole-v1" else sampled) and greedy != sampled


def test_ale_py_does_not_declare_a_mode_for_other_classes():
    from ale_py.vector_env import AtariVectorEnv

    class Silent(VectorEnv):
        single_observation_space = Once.observation_space
        single_action_space = Once.action_space

        def __init__(self, num_envs):
            self.num_envs = num_envs

    AtariVectorEnv("pong", 1, num_threads=1).close()
    with pytest.raises(BadInput, match="does not say when it resets"):
        EnvSource(Silent, count=2)


def test_an_unused_vector_implementation_is_mentioned(caplog):
    with caplog.at_level(logging.WARNING, "rlfleet"):
        rlfleet.PPO("ALE/Pong-v5", workers=0, envs_per_worker=1, batch_size=8).close()
    assert "has other observations" in caplog.text and "preset='atari'" in caplog.text
