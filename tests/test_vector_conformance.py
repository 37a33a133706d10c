"""Every kind of vector environment, in every autoreset mode, keeps the promises of a single one."""

import dataclasses
import functools
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

import rlfleet
from rlfleet.envs.source import EnvSource
from rlfleet.envs.vector import make_envs
from rlfleet.errors import BadInput
from rlfleet.experience.evaluation import Evaluator, evaluate
from rlfleet.experience.rollout import RolloutWorker
from rlfleet.models.acting import Choice, Policy
from rlfleet.models.normalizer import Normalizer
from rlfleet.testing import device_guard
from rlfleet.workers.pool import Pool

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


class Ticket(gymnasium.Env):
    """Observes its step and three random numbers, and pays 1 a step for 1 to 4 steps.

    The numbers come from NumPy's global generator, at construction and at each reset, and from the
    action space. It reuses its observation and its info, and allows one action at each step.
    """

    observation_space = spaces.Box(0, 9, (4,))

    def __init__(self):
        self.action_space = spaces.Discrete(3)
        self.state = np.array([0, np.random.rand(), 0, 0], np.float32)
        self.info = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[[0, 2, 3]] = 0, np.random.rand(), self.action_space.np_random.random()
        return self.state, self.describe()

    def step(self, action):
        assert action == self.state[0] % 3, "an illegal action"
        self.state[0] += 1
        over = bool(self.state[0] == length_of(self.state))
        odd = bool(self.state[0] % 2)
        return self.state, 1.0, over and odd, over and not odd, self.describe()

    def describe(self):
        self.info.update(steps=int(self.state[0]), action_mask=np.arange(3) == self.state[0] % 3)
        return self.info


def length_of(observation):
    return 1 + (4 * observation[..., 2]).astype(int)


class Own(VectorEnv):
    """A user's own class, which reuses its array of observations."""

    def __init__(self, makers, autoreset_mode):
        self.envs = [make() for make in makers]
        self.num_envs = len(self.envs)
        self.mode = autoreset_mode
        self.metadata = {"autoreset_mode": autoreset_mode}
        self.single_observation_space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space
        self.buffer = np.zeros((self.num_envs, 4), np.float32)

    def reset(self, *, seed=None, options=None):
        self.ended = np.zeros(self.num_envs, bool)
        for i in np.flatnonzero(options["reset_mask"] if options else ~self.ended):
            self.buffer[i] = self.envs[i].reset()[0]
        return self.buffer, self.describe()

    def step(self, actions):
        outcomes = []
        for i, env in enumerate(self.envs):
            if self.ended[i] and self.mode == NEXT:
                self.buffer[i], *outcome = env.reset()[0], 0.0, False, False
            else:
                self.buffer[i], *outcome, _ = env.step(int(actions[i]))
            outcomes.append(outcome)
        rewards, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
        self.ended = terminated | truncated
        info = self.describe()
        if self.mode == SAME and self.ended.any():
            last = {"final_obs": self.buffer.copy(), "final_info": info}
            info = self.reset(options={"reset_mask": self.ended})[1] | last
        return self.buffer, rewards, terminated, truncated, info

    def describe(self):
        infos = [env.unwrapped.describe() for env in self.envs]
        return {key: np.array([info[key] for info in infos]) for key in infos[0]}


class Tensors(VectorWrapper):
    """Takes and returns only tensors on one device, and uses the older name for final_obs."""

    def __init__(self, makers, autoreset_mode, device="cpu"):
        super().__init__(Own(makers, autoreset_mode))
        self.device = torch.device(device)

    def convert(self, value):
        if isinstance(value, dict):
            rename = {"final_obs": "final_observation"}
            return {rename.get(key, key): self.convert(x) for key, x in value.items()}
        tensor = torch.from_numpy(value).to(self.device)
        if tensor.dtype == torch.float64:  # the rewards
            return tensor.bfloat16()
        return tensor.requires_grad_(tensor.is_floating_point())

    def reset(self, **kwargs):
        return tuple(map(self.convert, self.env.reset(**kwargs)))

    def step(self, actions):
        assert actions.device == self.device
        return tuple(map(self.convert, self.env.step(actions.cpu().numpy())))


def listed(makers, autoreset_mode):
    return DictInfoToList(SyncVectorEnv(makers, autoreset_mode=autoreset_mode))


class PaysAtResets(VectorWrapper):
    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        return observations, rewards + 2, *rest


class FirstLegal:
    def first_state(self, count):
        return ()

    def step(self, observations, rng, state, masks):
        return Choice(masks.argmax(1), np.zeros(len(masks), np.float32))

    def to_env(self, actions):
        return actions


def source_of(kind, mode, count=3, one=Ticket, wrap=lambda envs: envs, **options):
    def make(num_envs):
        return wrap(kind([one] * num_envs, autoreset_mode=mode))

    return EnvSource(make, action_mask=True, count=count, **options)


def policy_for(source):
    policy = Policy(source.observation_space, source.action_space, FirstLegal(), masked=True)
    policy.normalizer = Normalizer.empty(source.observation_space)
    return policy


def sample(source, seed=0, length=40):
    worker = RolloutWorker(source, policy_for(source), source.vector_size, seed)
    try:
        return worker.sample(length)
    finally:
        worker.close()


def scores(source, episodes, evaluators=1, seed=0):
    with Pool(None, lambda *_: Evaluator(source, policy_for(source), 50), evaluators) as pool:
        return evaluate(pool, source, source.vector_size, 1.0, episodes, False, seed)


def transitions(steps):
    return steps.obs[:-1][steps.valid], steps.obs[1:][steps.valid]


@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED], ids=lambda mode: mode.value)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv, listed, Own, Tensors])
def test_a_vector_environment_keeps_every_promise(kind, mode):
    source = source_of(kind, mode, wrap=PaysAtResets)
    fragment = sample(source)  # Ticket refuses an action that its mask forbids
    steps = fragment.steps

    # Each transition is real, so one that ends an episode leads to the final observation.
    before, after = transitions(steps)
    np.testing.assert_array_equal(after, before + [1, 0, 0, 0])
    last = after[:, 0] == length_of(after)
    assert (steps.terminated[steps.valid] == last & (after[:, 0] % 2 == 1)).all()
    assert (steps.terminated | steps.truncated)[steps.valid][last].all()

    # Episodes and their last infos are counted, and filler steps count in nothing.
    lengths = np.array(fragment.episode_lengths)
    assert sorted(lengths) == sorted(after[last, 0]) and len(set(lengths)) == 4
    assert fragment.episode_infos == [{"steps": length} for length in lengths]
    assert fragment.episode_returns == (3 * lengths).tolist()
    assert not steps.rewards[~steps.valid].any()
    assert fragment.env_steps == len(before) == fragment.return_moments.count
    assert fragment.return_moments.mean == pytest.approx(np.mean(300 * (1 - 0.99 ** after[:, 0])))
    # The normaliser sees each observation once. An episode may have begun at the very end.
    counted = np.unique(np.concatenate([before, after]), axis=0)
    moments = fragment.obs_moments[0]
    assert 0 <= moments.count - len(counted) <= 3
    assert moments.count * moments.mean[0] == pytest.approx(counted[:, 0].sum())

    # A seed decides every source of randomness, and no two copies draw the same numbers.
    assert len(np.unique(steps.obs[0, :, 1:])) == 9
    np.testing.assert_array_equal(sample(source).steps.obs, steps.obs)
    assert (sample(source, seed=1, length=1).steps.obs[0, :, 1:] != steps.obs[0, :, 1:]).all()

    found = scores(source, 7)
    assert found == scores(source, 7, evaluators=2) and len(found["returns"]) == 7
    assert found["return_mean"] / 3 == pytest.approx(found["length_mean"])
    assert found["info"] == {"steps": found["length_mean"]}

    with pytest.raises(BadInput, match="NormalizeReward keeps statistics"):
        source_of(kind, mode, one=lambda: gymnasium.wrappers.NormalizeReward(Ticket()))


@pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED], ids=lambda mode: mode.value)
def test_tensors_on_another_device_give_the_same_fragment_as_arrays(mode):
    expected = sample(source_of(Own, mode, wrap=VectorWrapper))
    with device_guard() as device:
        found = sample(source_of(functools.partial(Tensors, device=device), mode))
    np.testing.assert_equal(found.steps, expected.steps)
    assert found.episode_infos == expected.episode_infos


def test_a_policy_takes_observations_and_masks_on_another_device():
    with rlfleet.PPO(Ticket, workers=0, action_mask=True, envs_per_worker=1) as algo:
        policy = algo.policy
        with device_guard() as device:
            batch = torch.rand(3, 4).bfloat16().to(device).requires_grad_()
            masks = torch.eye(3).to(device)
            for given in batch, list(batch):
                assert policy.act_batch(given, mask=masks).tolist() == [0, 1, 2]
            inputs = algo.network_inputs(batch)
            assert torch.equal(inputs, batch.detach().float().cpu())


# Environments that break their declared mode.


def declaring(mode):
    def wrap(envs):
        envs.metadata = {"autoreset_mode": mode}
        return envs

    return wrap


class NeverResets(Own):
    def step(self, actions):
        ones = np.ones(self.num_envs)
        return self.buffer, ones, ones > 0, ones < 0, self.describe()


class ResetsAll(Own):
    def reset(self, *, seed=None, options=None):
        return super().reset()


@pytest.mark.parametrize(
    ("kind", "mode", "declared", "cause"),
    [
        (Own, SAME, NEXT, "reset a copy at once"),
        (Own, SAME, DISABLED, "reset a copy at once"),
        (NeverResets, NEXT, NEXT, "should only reset it"),
        (ResetsAll, DISABLED, DISABLED, "outside options..reset_mask"),
        (SyncVectorEnv, NEXT, SAME, "was made with"),
    ],
)
def test_an_environment_that_breaks_its_mode_is_refused(kind, mode, declared, cause):
    with pytest.raises(BadInput, match=cause):
        sample(source_of(kind, mode, wrap=declaring(declared)))


def test_noise_in_the_observations_is_not_mistaken_for_an_ignored_reset_mask():
    class Noisy(Own):
        def reset(self, **kwargs):
            observations, info = super().reset(**kwargs)
            return observations + [0, np.random.rand(), 0, 0], info

    assert max(sample(source_of(Noisy, DISABLED)).episode_lengths) == 4


# Batched simulators.


@pytest.mark.parametrize("final", ["absent", "overwritten"])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_without_a_final_observation_the_one_before_it_is_bootstrapped_from(final, convert):
    class Forgetful(Own):
        def step(self, actions):
            observations, *rest, info = super().step(actions)
            observations = convert(observations)
            info["final_obs"] = None if final == "absent" else observations[:]
            return observations, *rest, info

    before, after = transitions(sample(source_of(Forgetful, SAME)).steps)
    last = before[:, 0] + 1 == length_of(before)
    np.testing.assert_array_equal(after[last], before[last])
    np.testing.assert_array_equal(after[~last], before[~last] + [1, 0, 0, 0])


@dataclasses.dataclass
class Box:  # a simulator's own class, with the name of Gymnasium's
    shape: tuple
    low: float = -np.inf
    high: float = np.inf
    dtype: str = "float32"


class Simulator:
    """No Gymnasium class. It observes (copy, time), and copy i ends after each periods[i] steps."""

    metadata = {"autoreset_mode": SAME}
    single_observation_space = Box((2,))
    single_action_space = spaces.Discrete(3)

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.periods = torch.full((num_envs,), 1000)
        self.periods[[5, 9, 700]] = torch.tensor([1, 2, 3])

    def action_masks(self):
        return torch.ones(self.num_envs, 3)

    def reset(self, seed=None):
        self.state = torch.stack([torch.arange(self.num_envs), torch.zeros(self.num_envs)], 1)
        return self.state, {}

    def step(self, actions):
        self.state[:, 1] += 1
        ended = self.state[:, 1] % self.periods == 0
        info = {
            "final_obs": self.state[ended],
            "period": self.periods,
            "log": {"x": torch.ones(())},
        }
        return self.state, self.state[:, 1], ended & False, ended, info


@pytest.mark.parametrize("length", [1, 2, 7, 24])
def test_the_copies_that_reset_most_shorten_no_other_and_lose_no_step(length):
    source = EnvSource(Simulator, action_mask=True, count=4096)
    policy = policy_for(source)
    policy.normalizer = None
    fragment = RolloutWorker(source, policy, 4096, 0).sample(length)
    steps = fragment.steps
    assert steps.valid.shape == (length, 4096 + 255) and fragment.env_steps == 4096 * length
    before, after = transitions(steps)
    assert len(np.unique(before, axis=0)) == len(before) == 4096 * length
    np.testing.assert_array_equal(after, before + [0, 1])
    np.testing.assert_array_equal(steps.rewards[steps.valid], after[:, 1])
    # Within a column, a step is cut short exactly where a filler step follows it.
    assert (steps.truncated[:-1] == steps.valid[:-1] & ~steps.valid[1:]).all()
    assert fragment.episode_infos == [{"period": n, "log/x": 1} for n in fragment.episode_lengths]


@pytest.mark.parametrize("algorithm", [rlfleet.PPO, rlfleet.IMPALA])
def test_memory_agrees_between_worker_and_learner_in_the_spare_columns(algorithm):
    class Lenient(Ticket):
        def step(self, action):
            return super().step(self.state[0] % 3)

    def make(num_envs):
        return Own([Lenient] * num_envs, SAME)

    settings = {"workers": 0, "seed": 0, "envs_per_worker": 40, "batch_size": 1280, "lr": 0}
    with algorithm(make, memory="gru", normalize_obs=False, **settings) as algo:
        with torch.no_grad():
            algo.network.model.actor[-1].weight.mul_(100)  # so that the state matters
        assert max(algo.training_iteration()["diagnostics"]["kl"] for _ in range(3)) < 1e-8


# Building.


class Logged(Own):
    def __init__(self, num_envs, log):
        super().__init__([Ticket] * num_envs, SAME)
        self.log = log

    def close_extras(self):
        self.log.append("closed")


@pytest.fixture
def log():
    return []


def logged(log, count=4, takes=lambda num_envs: True, **options):
    def make(num_envs):
        if not takes(num_envs):
            raise ValueError("It cannot be that small.")
        log.append(num_envs)
        return Logged(num_envs, log)

    return EnvSource(make, action_mask=True, count=count, **options)


def test_the_first_worker_takes_over_the_simulator_that_the_trial_built(log):
    source = logged(log, seed=(1, 2))
    copied = pickle.loads(cloudpickle.dumps(source))
    first = sample(copied)
    source.release()
    assert log == [4, "closed"]
    sample(source)  # a second worker builds its own
    assert log == [4, "closed", 4, "closed"]
    np.testing.assert_equal(sample(logged([], seed=(1, 2))).steps, first.steps)
    assert (sample(logged([], seed=(1, 3))).steps.obs[0, :, 1] != first.steps.obs[0, :, 1]).all()


def test_a_simulator_that_no_worker_takes_is_closed(log):
    logged(log)
    assert log == [4, "closed"]
    source = logged(log, seed=0)
    assert log[2:] == [4]
    source.release()
    source.release()
    assert log[2:] == [4, "closed"]


def test_evaluation_builds_no_more_copies_and_no_more_often_than_it_needs(log):
    source = logged(log)
    log.clear()
    with Pool(None, lambda *_: Evaluator(source, policy_for(source), 50), 1) as pool:
        found = [
            evaluate(pool, source, 4, 1.0, episodes, False, seed)["returns"]
            for episodes, seed in [(1, 0), (14, 0), (14, 1), (14, 0)]
        ]
    assert log == [1, "closed", 4, "closed"]
    assert found[1] == found[3] != found[2]


def test_evaluation_uses_all_the_copies_of_a_simulator_that_cannot_be_smaller(log):
    assert len(scores(logged(log, takes=lambda num_envs: num_envs == 4), 1)["returns"]) == 1


def test_a_simulator_that_takes_its_seed_only_when_built_is_built_for_each_group():
    class Stubborn(Own):
        def __init__(self, num_envs, seed):
            super().__init__([Ticket] * num_envs, NEXT)
            self.rng = np.random.default_rng(seed)

        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return observations, self.rng.random(self.num_envs), *rest

    source = EnvSource(Stubborn, action_mask=True, count=2)
    found = scores(source, 6)["returns"]
    assert found == scores(source, 6, evaluators=3)["returns"] and len(set(found)) == 6


def test_copies_or_builds_that_share_one_object_are_refused():
    ticket = Ticket()
    with pytest.raises(BadInput, match="same Ticket object"):
        source_of(SyncVectorEnv, NEXT, one=lambda: ticket)
    envs = Own([Ticket] * 3, NEXT)
    with pytest.raises(BadInput, match="same Own object"):
        sample(EnvSource(lambda num_envs: envs, action_mask=True, count=3))


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_closing_does_not_wait_for_a_subprocess_that_has_died(victim):
    envs = make_envs(source_of(AsyncVectorEnv, NEXT), 3)
    envs.reset([0, 0, 0])
    processes = envs.envs.processes
    os.kill(processes[victim].pid, signal.SIGSTOP)
    envs.envs.step_async(np.zeros(3, int))
    os.kill(processes[victim].pid, signal.SIGKILL)
    with pytest.raises((EOFError, ConnectionError)):
        envs.envs.step_wait()
    began = time.monotonic()
    envs.close()
    assert time.monotonic() - began < 5 and not any(x.is_alive() for x in processes)


WITHOUT_TORCH = """
import sys, gymnasium, numpy
from rlfleet.envs.source import EnvSource
from rlfleet.envs.vector import make_envs
import rlfleet.experience.evaluation

def make(num_envs):
    return gymnasium.make_vec("CartPole-v1", num_envs, "sync", {"autoreset_mode": "SameStep"})

for env in "CartPole-v1", "MountainCar-v0", make:
    envs = make_envs(EnvSource(env, count=2), 2)
    envs.reset([0, 1])
    for _ in range(30):
        envs.step(numpy.zeros(2, int))
assert "torch" not in sys.modules
"""


def test_environments_without_tensors_never_import_torch():
    env = os.environ | {"PYTHONPATH": str(Path(rlfleet.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], env=env, check=True)
