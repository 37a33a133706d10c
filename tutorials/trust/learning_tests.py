r"""
Learning tests
==============

How do you write a test that fails when learning breaks, and only then? We choose a test's threshold
from evidence, and then plant seven bugs in PPO to see which kinds of test catch them.

.. objectives::

   - Choose a threshold that separates correct runs from baselines that have not learned.
   - Estimate how often a test will fail by chance, and reduce that with several seeds.
   - Write unit tests and probe environments for an RL algorithm.
   - Say which bugs each kind of test tends to miss.

.. prerequisites::

   You need PPO's loss from :lesson:`ppo`, and the difference between environment steps and seconds
   from :lesson:`throughput_and_sample_efficiency`. We also use the normal and binomial
   distributions.

.. diagram:: Each kind of test runs more of the system than the one above it, and says less about
   where a bug is.
   :alt: A unit test checks one function against numbers worked out by hand. A probe checks the
      whole loop against a known answer. A learning test checks a real task against a threshold.

   Unit test: one function | . | Exact numbers: worked out by hand
   Probe: the loop, on a tiny task | . | A known answer: within a tolerance
   *Learning test: the loop, on a real task | . | A threshold: chosen by you

   Unit test -> Exact numbers: must give
   Probe -> A known answer: must find
   Learning test -> A threshold: must pass
"""

# %%
# A task, a budget and a score
# ----------------------------
# Broken RL code usually runs without an error, and often still learns a little. The most direct
# protection is a **learning test**, a regression test that trains an agent and requires it to reach
# some return. To write one, we must choose a task, a budget, a threshold, and the random seeds.
#
# The test should be cheap enough to run after every change, so we train PPO on CartPole for only
# 12,000 environment steps. This budget deliberately ends while the return is still rising. Given
# long enough, even a damaged learner can reach the maximum, and the test would not notice the
# damage.
#
# We define a run's **score** as its best mean return over 100 consecutive training episodes. We
# also write out the hyperparameters, because a threshold is valid only for the hyperparameters with
# which the scores were measured.

# fold: Imports
import itertools
import math
from statistics import NormalDist

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch

import rlfleet
from rlfleet.algorithms.ppo import Samples
from rlfleet.envs.interest_evolution import TOPIC_QUALITY
from rlfleet.experience.steps import Steps
from rlfleet.testing import LearnedTooLittle, assert_learns, exercise, expect

rlfleet.plots.use_style()
torch.set_num_threads(1)

# %%

BUDGET = 12_000
SETTINGS = {
    **{"workers": 0, "envs_per_worker": 16, "hidden": (32, 32), "gamma": 0.98, "lam": 0.95},
    **{"batch_size": 512, "minibatch_size": 512, "epochs": 4, "clip": 0.2, "lr": 2e-3},
    **{"max_grad_norm": 0.5, "value_coef": 0.5, "entropy_coef": 0.01},
    **{"momentum": 0.9, "critic_lr_ratio": 3.0, "normalize_obs": False},
}


def score(seed, stop_return=None, **changes):
    with rlfleet.PPO("CartPole-v1", seed=seed, **(SETTINGS | changes)) as algo:
        history = algo.train(stop_return, max_steps=BUDGET, progress=False)
    in_budget = [r for r in history if r["episodes"] >= 100 and r["env_steps"] <= BUDGET]
    return max(result["return_mean"] for result in in_budget)


# %%
# A test that fails for no reason
# -------------------------------
# A common way to choose a threshold is to train a few times, and write down a typical score. With a
# fixed seed, the test then passes every time, until someone upgrades PyTorch or draws one more
# random number. Any such change has the same effect as picking a new seed. So we should know how
# the score varies from seed to seed.
#
# We set the threshold to the mean score of five seeds, and apply it to 20 seeds of correct code.

scores = np.array([score(seed) for seed in range(20)])
typical = scores[:5].mean()

print("scores:", *np.sort(scores).round().astype(int))
print(f"a threshold of {typical:.0f} fails {(scores < typical).sum()} of these 20 correct runs")
assert (scores < typical).sum() >= 2

# %%
# About half of all runs score below the mean, so many of the seeds fail. A test that sometimes
# fails although the code is correct is **flaky**, and such a failure is called a **flake**. People
# soon learn to rerun a flaky test, or to try seeds until it passes. From then on, it no longer
# protects anything.
#
# A test that passes for no reason
# --------------------------------
# The obvious response is to lower the threshold, but a low threshold may be reachable without
# learning. To find out, measure some **baselines**. Here that word means simple policies to compare
# with, and not the baseline that a policy gradient subtracts.
#
# Here is a real example. In the recommendation task of :lesson:`recommending_slates`, an agent
# shows a user 2 of 50 candidate items at each step. SlateQ is an algorithm that chooses the items
# by learning their long-term values. RLlib's learning test for SlateQ required a return of 162 on
# this task. We try three fixed rules. The first picks items at random. The second picks those that
# the user likes most. The third cheats, by picking the items whose topics have the highest quality,
# which is hidden from the agent.
#
# .. predict::
#
#    None of the three rules learns anything. How many of them pass the test?
#
#    .. answer::
#
#       Two of them pass, and even the random rule comes within 10% of the threshold.

# fold: Play the recommendation task with the three rules
rng = np.random.default_rng(0)


def one_episode_each(envs, act):
    obs, _ = envs.reset(seed=0)
    returns, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while playing.any():
        obs, rewards, terminated, truncated, _ = envs.step(act(obs))
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    envs.close()
    return returns


def recommend(rank, users):
    def act(obs):  # show the two candidates that rank highest
        return rank(obs["candidates"]["topics"], obs["user"]["interests"]).argsort(1)[:, -2:]

    envs = gym.make_vec("rlfleet/InterestEvolution-v0", users, num_candidates=50, slate_size=2)
    return one_episode_each(envs, act)


rules = {
    "random": recommend(lambda topics, likes: rng.random(topics.shape[:2]), 400),
    "most liked": recommend(lambda topics, likes: (topics @ likes[:, :, None])[..., 0], 400),
    "best quality": recommend(lambda topics, likes: topics @ TOPIC_QUALITY, 100),
}

# %%

# fold: Plot their mean returns
# alt: The return of three fixed rules. Random is just under the threshold of 162, most liked is
#   over it, and best quality earns more than twice as much.
means = {name: returns.mean() for name, returns in rules.items()}
errors = {name: 2 * returns.std() / len(returns) ** 0.5 for name, returns in rules.items()}
fig, ax = plt.subplots(figsize=(6.4, 2.4))
ax.barh(list(means), list(means.values()), xerr=list(errors.values()), height=0.6)
ax.axvline(162, color="C1", linestyle="--", label="threshold of 162")
ax.set(xlabel="mean return")
ax.invert_yaxis()
ax.legend(loc="upper right")
plt.show()

print(", ".join(f"{name} {mean:.0f}" for name, mean in means.items()))
assert 0.9 * 162 < means["random"] < 162 < means["most liked"] - errors["most liked"]
assert means["best quality"] > 2 * 162

# %%
# Each bar is a mean over users, and its error bar extends two standard errors to each side. Compare
# the bars with the dashed line. Random choices nearly reach it, and showing users what they like
# most passes it. SlateQ exists to improve on exactly that short-sighted rule, so a SlateQ whose
# long-term values were useless could pass this test.
#
# Choosing the threshold
# ----------------------
# A threshold must lie in a gap: *above every baseline, and below the scores of correct runs*.
#
# For CartPole, we use two baselines. The first is our own agent with a learning rate of 0. We score
# it like a trained run, by its best mean over 100 episodes. Its average return would be too low for
# a fair comparison, because the best of many noisy means is higher than their average, even for
# random actions. The second is a hand-written rule, which pushes the cart in the direction that the
# pole leans.
#
# The baselines mark the lower end of the gap. To stay below its upper end, we take the mean
# :math:`\mu` of the correct runs' scores, and subtract three times their standard deviation
# :math:`\sigma`:
#
# .. math:: \text{threshold} = \mu - 3\sigma
#
# For example, a mean of 80 and a standard deviation of 6 give a threshold of 62. If scores were
# normally distributed, about one correct run in 740 would fall below it. The factor of three is our
# own rule of thumb.

untrained = np.array([score(seed, lr=0.0, epochs=1) for seed in range(3)])
leaning = one_episode_each(gym.make_vec("CartPole-v1", 500), lambda obs: (obs[:, 2] > 0) * 1)
leaning = leaning.reshape(5, 100).mean(1)

normal = NormalDist.from_samples(scores)
THRESHOLD = math.floor(normal.mean - 3 * normal.stdev)

# %%

# fold: Plot the baselines, the correct runs and the threshold
# alt: Scores on one axis. The untrained agent and the leaning rule are well to the left of the
#   threshold, and the cluster of twenty trained seeds is to its right.
fig, ax = plt.subplots(figsize=(6.4, 2.6))
groups = {"untrained": untrained, "leaning rule": leaning, "trained": scores}
for row, values in enumerate(groups.values()):
    ax.plot(values, row + np.linspace(-0.2, 0.2, len(values)), "o", color="C0", alpha=0.6)
ax.axvline(THRESHOLD, color="C1", linestyle="--", label="threshold")
ax.axvline(typical, color="grey", linestyle=":", label="a typical score")
ax.set(xlabel="score", xlim=(0, None), yticks=range(3), yticklabels=groups)
ax.legend(loc="upper left")
plt.show()

print(f"correct runs score {normal.mean:.0f} ± {normal.stdev:.1f}, so the threshold is {THRESHOLD}")
assert 1.15 * max(*untrained, *leaning) < THRESHOLD < np.sort(scores)[1]

# %%
# Each dot is one score. Look for empty space on both sides of the dashed line. The dotted line, our
# first threshold, runs through the middle of the correct runs. If your own task has no gap between
# the baselines and the correct runs, no threshold will work, and you must change the budget or the
# task.
#
# How often will it flake?
# ------------------------
# Let :math:`p` be the probability that one correct run misses the threshold. A test can train
# :math:`n` seeds, and require at least :math:`k` of them to pass. The seeds are independent, so the
# number that pass has a **binomial distribution**. The test flakes when that number, :math:`i`, is
# below :math:`k`:
#
# .. math:: P(\text{flake}) = \sum_{i=0}^{k-1} \binom{n}{i}\, (1 - p)^i\, p^{\,n - i}
#
# For example, take :math:`p = 0.1`. With one seed, the test flakes 10% of the time. If all of three
# seeds must pass, it flakes with a probability of :math:`1 - 0.9^3`, or 27%. If two of three must
# pass, the probability is :math:`0.1^3 + 3 \times 0.9 \times 0.1^2`, or 2.8%.
#
# We can estimate :math:`p` from the normal distribution that we fitted to our 20 scores. But those
# scores were used to choose the threshold, so they cannot also validate it. We check the estimate
# on 20 new seeds.


def failure_probability(p, must_pass, seeds):
    return sum(math.comb(seeds, i) * (1 - p) ** i * p ** (seeds - i) for i in range(must_pass))


fresh = np.array([score(seed) for seed in range(100, 120)])

# %%

# fold: Plot the probability of a miss and of a flake, for a range of thresholds
levels = np.linspace(THRESHOLD - normal.stdev, normal.mean + 3 * normal.stdev, 200)
predicted = np.array([normal.cdf(level) for level in levels])
observed = (fresh[:, None] < levels).mean(0)

# alt: Two panels against the threshold. On the left, the fraction of new seeds that miss it
#   follows the fitted curve. On the right, requiring two seeds of three flakes far less often
#   than one seed does, and requiring all three flakes more often.
fig, (left, right) = plt.subplots(1, 2, sharex=True, figsize=(6.8, 3.3))
left.plot(levels, predicted, color="grey", label="fitted")
left.plot(levels, observed, color="C4", label="new seeds")
left.set(xlabel="threshold", ylabel="fraction of seeds that miss it")
for (k, n), style in {(3, 3): ":", (1, 1): "--", (2, 3): "-"}.items():
    right.semilogy(levels, failure_probability(predicted, k, n), style, label=f"{k} of {n}")
right.set(xlabel="threshold", ylabel="probability of a flake", ylim=(1e-6, 2))
left.legend(loc="upper left")
right.legend(loc="lower right")
plt.show()

assert abs(predicted - observed).max() < 0.55

# %%
# The left panel shows :math:`p` for each threshold, and the new seeds roughly follow the fitted
# curve. The right panel turns the fitted :math:`p` into the probability of a flake. Look at the low
# thresholds, where misses are rare. Requiring all three seeds nearly *triples* the flake rate of a
# single seed. Requiring two of three makes the flake rate far smaller, because two seeds must then
# be unlucky together.
#
# Do not trust the lowest flake rates in the right panel. Real runs occasionally collapse, which a
# normal distribution does not describe, and 20 seeds will usually miss an event that happens once
# in 100 runs. For a cautious estimate, we assume nothing about the distribution, and ask how large
# :math:`p` could plausibly be. The larger it is, the less likely we were to see so few misses. We
# take the value of :math:`p` at which the probability of so few misses falls to 5%. This is a 95%
# **upper confidence bound**. With no misses in 20 seeds, the bound solves
# :math:`(1 - p)^{20} = 0.05`, which gives :math:`p = 0.14`.

# fold: Print the expected number of test runs for each flake
misses = int((fresh < THRESHOLD).sum())
candidates = np.linspace(0, 1, 1001)
so_few = 1 - failure_probability(candidates, len(fresh) - misses, len(fresh))
estimates = {"normal fit": normal.cdf(THRESHOLD), "upper bound": candidates[so_few >= 0.05].max()}

print(f"{misses} of {len(fresh)} new seeds missed {THRESHOLD}")
print(f"{'runs per flake':14}{'1 of 1':>10}{'3 of 3':>10}{'2 of 3':>10}")
for name, p in estimates.items():
    probabilities = [failure_probability(p, k, n) for k, n in [(1, 1), (3, 3), (2, 3)]]
    print(f"{name:14}" + "".join(f"{1 / rate:10,.0f}" for rate in probabilities))
    assert probabilities[2] < probabilities[0] < probabilities[1]
assert misses <= 2

# %%
# Each entry is the number of times that you can expect to run the test for each flake, so higher is
# better. The two rows are far apart, which shows how little 20 seeds say about rare events. In both
# rows, two of three is the best of these rules.
#
# The test
# --------
# :func:`rlfleet.testing.assert_learns` takes the threshold, the budget and the number of seeds that
# must pass. It stops each run as soon as that run reaches the threshold, and it skips the remaining
# seeds once the result is certain, so it usually trains only twice. Under pytest, call it from any
# function whose name starts with ``test_``. In all our tests, the argument ``kind`` is the
# algorithm class to test.


def learns_cartpole(kind):
    rule = {"reach": THRESHOLD, "max_steps": BUDGET, "seeds": [200, 201, 202], "must_pass": 2}
    return assert_learns(kind, "CartPole-v1", **rule, **SETTINGS)


for outcome in learns_cartpole(rlfleet.PPO):
    print(f"seed {outcome['seed']}: {outcome['score']:.1f} after {outcome['env_steps']:,} steps")
    assert outcome["score"] == score(outcome["seed"], stop_return=THRESHOLD)

# %%
# Seven bugs
# ----------
# A test that passes on correct code is only useful if it also fails on broken code. We can check
# that by planting bugs on purpose, which is known as **mutation testing**. Each class below is
# :class:`rlfleet.PPO` with the effect of one common mistake.
#
# The first four are mistakes in the arithmetic. The method ``prepare`` computes the value targets
# and the advantages of a batch, and ``loss`` computes the loss of one minibatch. ``OneDoneFlag``
# treats a time limit as a true end of the task, so it does not bootstrap there. ``LateRewards``
# credits each reward to the following step. ``EntropySign`` penalizes entropy instead of rewarding
# it. ``StrayAxis`` gives the targets an extra axis, so broadcasting compares every value with every
# target.


class OneDoneFlag(rlfleet.PPO):
    def prepare(self, batch):  # treats truncation as termination
        return super().prepare(batch._replace(terminated=batch.terminated | batch.truncated))


class LateRewards(rlfleet.PPO):
    def prepare(self, batch):  # each reward is stored one row too late
        return super().prepare(batch._replace(rewards=batch.rewards.roll(1, 0)))


class EntropySign(rlfleet.PPO):
    def losses(self, policy, value, entropy):  # the bonus has become a penalty
        return super().losses(policy, value, -entropy)


class StrayAxis(rlfleet.PPO):
    def loss(self, samples):  # [N] minus [N, 1] compares every value with every target
        return super().loss(samples._replace(targets=samples.targets[:, None]))


# %%
# The other three are mistakes in how the parts fit together. ``RatioOfOne`` makes every importance
# ratio 1, which disables the clip. ``StaleWorkers`` keeps collecting data with the initial policy.
# ``OneEpoch`` reuses an exhausted iterator, so every epoch after the first is empty.


class RatioOfOne(rlfleet.PPO):
    def loss(self, samples):  # the "old" probabilities come from the current weights
        logits = self.network(samples.obs)[0].detach()
        log_probs, _ = self.network.distribution.evaluate(logits, samples.actions)
        return super().loss(samples._replace(log_probs=log_probs))


class StaleWorkers(rlfleet.PPO):
    def broadcast(self):  # workers get the first snapshot and no other
        if self.learner.version == 0:
            super().broadcast()


class OneEpoch(rlfleet.PPO):
    def minibatches(self, samples, real):  # the iterator is empty after one epoch
        count = math.ceil(len(real) / self.config.minibatch_size)
        one_pass = itertools.islice(super().minibatches(samples, real), count)
        for _ in range(self.config.epochs):
            yield from one_pass


BUGS = [OneDoneFlag, LateRewards, EntropySign, StrayAxis, RatioOfOne, StaleWorkers, OneEpoch]

try:
    learns_cartpole(OneEpoch)
except LearnedTooLittle as error:
    print(error)

# %%
# This is the learning test's report for ``OneEpoch``. The step counts can be slightly over the
# budget, because training proceeds in whole batches. The report says that something is wrong, but
# not where. Two other kinds of test are better at locating a bug.
#
# Unit tests
# ----------
# A **unit test** gives one function inputs for which you can compute the answer by hand. For PPO,
# that requires a network whose outputs we know. Ours gives both actions the same probability, and
# returns the first entry of the observation as its value.


class Transparent(torch.nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(2))

    def forward(self, obs):
        return self.logits.expand(len(obs), 2), obs[:, 0]


# %%


# fold: Define transparent, which builds PPO with this network, and losses_of
def transparent(kind):
    plain = {"gamma": 0.5, "lam": 1.0, "scale_rewards": False}
    return kind("CartPole-v1", model=Transparent, seed=0, **(SETTINGS | plain))


def losses_of(kind, value=0.0, target=0.0, ratio=1.0, advantage=0.0):
    """The losses for a minibatch of one step."""
    numbers = torch.tensor([[math.log(0.5 / ratio)], [target], [advantage]])
    with transparent(kind) as algo:
        losses = algo.loss(Samples(torch.full((1, 4), value), torch.tensor([0]), *numbers))
    return {name: loss.item() for name, loss in losses.items()}


# %%
# The helper ``transparent`` builds an algorithm with this network, :math:`\gamma = 0.5` and
# :math:`\lambda = 1`. The helper ``losses_of`` returns the losses of a minibatch with a single row,
# that is, one sample. We write one test for the targets, and one for each term of the loss:
#
# - Two steps have rewards of 1 and 3, and the second is truncated at an observation whose value is
#   4. Its target is :math:`3 + 0.5 \times 4 = 5`, so the first step's is :math:`1 + 0.5 \times 5 =
#   3.5`.
# - With an advantage of 1 and a ratio of 2, the clip limits the objective to 1.2, so the policy
#   loss is −1.2.
# - A value of 1 with a target of 4 gives a value loss of 9.
# - The entropy bonus is subtracted from the loss, so when the other terms are 0, the total loss
#   must be negative.


def targets_by_hand(kind):
    obs = torch.tensor([1.0, 2.0, 4.0]).view(3, 1, 1).expand(3, 1, 4)  # two steps, one environment
    rewards, truncated = torch.tensor([[1.0], [3.0]]), torch.tensor([[False], [True]])
    zeros = torch.zeros(2, 1)
    batch = Steps(obs, zeros.long(), zeros, rewards, zeros.bool(), truncated, ~zeros.bool())
    with transparent(kind) as algo:
        assert algo.prepare(batch).targets.tolist() == [3.5, 5.0]


def clip_caps_the_gain(kind):
    assert math.isclose(losses_of(kind, ratio=2.0, advantage=1.0)["policy"], -1.2, rel_tol=1e-5)


def value_loss_is_squared(kind):
    assert losses_of(kind, value=1.0, target=4.0)["value"] == 9


def entropy_is_a_bonus(kind):
    assert losses_of(kind)["total"] < 0


UNIT_TESTS = [targets_by_hand, clip_caps_the_gain, value_loss_is_squared, entropy_is_a_bonus]

# %%
# Probe environments
# ------------------
# A **probe environment** is so simple that you know exactly what the agent must learn, and it takes
# only a moment to learn it. Like a learning test, a probe runs the whole training loop. But each
# probe needs only one ability, so a failure tells you which part to inspect.
#
# Our probes have episodes of one step. The observation is a random cue, −1 or +1, and the reward is
# a function of the cue and the action, which we choose for each probe.


class Probe(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, reward, terminates=True):
        self.reward, self.terminates = reward, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = 1 if self.np_random.random() < 0.5 else -1
        return np.float32([self.cue]), {}

    def step(self, action):
        reward = self.reward(self.cue, action)
        return np.float32([self.cue]), reward, self.terminates, not self.terminates, {}


def train_on(kind, **probe):
    """Return the values learned for the two cues, and the workers' final mean return."""
    quick = {"batch_size": 128, "epochs": 3, "lr": 0.01, "gamma": 0.5, "scale_rewards": False}
    with kind(Probe, env_kwargs=probe, seed=0, **(SETTINGS | quick)) as algo:
        last = algo.train(max_steps=2500, progress=False)[-1]
    return algo.network(torch.tensor([[-1.0], [1.0]]))[1].detach().numpy(), last["return_mean"]


# %%
# The first probe tests the critic. Its reward equals the cue, so the two values must be −1 and +1.
#
# The second tests bootstrapping. Its reward is always 1, and its episodes are truncated and never
# terminate. So each target is the reward plus the discounted value of the final observation, which
# is the same cue. With :math:`\gamma = 0.5`, the value must satisfy :math:`V = 1 + 0.5 V`, which
# gives :math:`V = 2`.
#
# The third tests the actor. It rewards the action that matches the cue, so the return must rise
# from 0.5 towards 1.


def value_follows_cue(kind):
    values, _ = train_on(kind, reward=lambda cue, action: cue)
    assert abs(values - [-1, 1]).max() < 0.3


def value_bootstraps(kind):
    values, _ = train_on(kind, reward=lambda cue, action: 1, terminates=False)
    assert abs(values - 2).max() < 0.3


def action_follows_cue(kind):
    _, mean_return = train_on(kind, reward=lambda cue, action: float(action == (cue > 0)))
    assert mean_return > 0.85


PROBES = [value_follows_cue, value_bootstraps, action_follows_cue]

# %%
# Which test catches which bug?
# -----------------------------
# We now run every test on every bug, and on the correct code too.
#
# .. predict::
#
#    The learning test is the only one that trains on a real task. Will it catch all seven bugs? If
#    not, which will it miss?
#
#    .. answer::
#
#       It misses at least four: ``OneDoneFlag``, ``LateRewards``, ``EntropySign`` and
#       ``RatioOfOne``. PPO still learns CartPole with each of them.


# fold: Run all the tests on all the bugs, and draw the table
def fails(test, kind):
    try:
        test(kind)
    except AssertionError:
        return True
    return False


LAYERS = {"unit test": UNIT_TESTS, "probe": PROBES, "learning test": [learns_cartpole]}
caught = {
    kind: {name: [test for test in tests if fails(test, kind)] for name, tests in LAYERS.items()}
    for kind in [rlfleet.PPO, *BUGS]
}

# alt: A table of seven bugs against three kinds of test. Every bug is caught by at least one kind,
#   no kind catches them all, and the correct code passes everything.
# thumbnail
table = np.array([[bool(tests) for tests in row.values()] for row in caught.values()])
fig, ax = plt.subplots(figsize=(5.6, 3.8))
for (row, column), hit in np.ndenumerate(table):
    if hit:
        ax.barh(row, 0.92, height=0.84, left=column - 0.46, color="C0", alpha=0.35)
    ax.text(
        column, row, "caught" if hit else "passes", ha="center", va="center", alpha=0.6 + 0.4 * hit
    )
ax.set_xticks(range(3), LAYERS)
ax.set_yticks(range(len(table)), ["no bug", *(bug.__name__ for bug in BUGS)])
ax.set(xlim=(-0.5, 2.5), ylim=(len(table) - 0.5, -0.5), frame_on=False)
ax.tick_params(length=0, labeltop=True, labelbottom=False)
ax.grid(False)
plt.show()

for bug in BUGS:
    print(f"{bug.__name__:13}", ", ".join(t.__name__ for ts in caught[bug].values() for t in ts))
unit, probe, learning = ({bug for bug in BUGS if caught[bug][name]} for name in LAYERS)

assert not table[0].any()
assert unit | probe | learning == set(BUGS)
assert unit == {OneDoneFlag, LateRewards, EntropySign, RatioOfOne}
assert {OneDoneFlag, LateRewards, StrayAxis, StaleWorkers} <= probe
assert not {EntropySign, RatioOfOne, OneEpoch} & probe
assert {StaleWorkers, OneEpoch} <= learning
assert not {OneDoneFlag, LateRewards, EntropySign, RatioOfOne} & learning

# %%
# No column of the table is full, so no kind of test is enough by itself. But each bug is caught by
# at least one kind, and the correct code passes everything. The printed list names the tests that
# caught each bug.
#
# - **The learning test misses bugs that do little harm on CartPole.** CartPole pays the same reward
#   at every step, so it hardly matters which step gets which reward (``LateRewards``). Our short
#   runs almost never reach the time limit (``OneDoneFlag``). The task can also be learned without a
#   clip (``RatioOfOne``) or an entropy bonus (``EntropySign``). These bugs would show up only on a
#   harder task.
# - **Unit tests catch only what their author thought of.** We did test the value loss, but on a
#   single row, where the shapes ``[N]`` and ``[N, 1]`` give the same result. The bug in
#   ``StaleWorkers`` is not in any function that we tested.
# - **Probes catch wrong answers, but not slow learning.** ``OneEpoch`` computes everything
#   correctly, and only has a lower sample efficiency. Only the learning test detects that, and only
#   because its budget and threshold are tight.
#
# So keep all three kinds, and run the cheapest and most specific first: unit tests, then probes,
# and then the learning test. When only the learning test catches a bug, find the cause, and then
# add a unit test for it.
#
# Recap
# -----
# - A **learning test** needs a budget in environment steps, and a threshold in the gap between the
#   **baselines** and the correct runs.
# - A fixed seed hides the variation between runs. Measure it, and require most seeds to pass, but
#   not all, to make **flakes** rare.
# - **Unit tests** check the arithmetic, **probe environments** check one ability of the whole loop,
#   and a learning test checks sample efficiency.
# - Plant bugs to find out what your tests can really catch.
#
# Questions
# ---------
# .. question::
#
#    A learning test fails after a refactoring that should not affect learning. A colleague changes
#    the seed, and it passes. Is the code correct?
#
#    .. answer::
#
#       You cannot tell yet. A broken learner can pass on a lucky seed, just as a correct one can
#       fail on an unlucky seed. Train many seeds before and after the change, and compare their
#       scores.
#
# .. question::
#
#    Requiring one seed of ten to pass would almost never flake. Why is it a poor rule?
#
#    .. answer::
#
#       It also lets bugs through. If a broken learner passes on 20% of seeds, at least one of ten
#       passes with a probability of :math:`1 - 0.8^{10}`, or 89%.
#
# .. question::
#
#    A learner passes ``value_follows_cue``, but in ``value_bootstraps`` it learns a value of 1.
#    What is the most likely bug?
#
#    .. answer::
#
#       It treats truncation as termination, so its target is the reward alone.
#       :lesson:`episode_boundaries` covers this bug.
#
# Exercises
# ---------
# .. exercise:: Write a learning test
#    :difficulty: medium
#    :minutes: 15
#
#    Write ``learning_test(score_of, correct, baselines, seeds, must_pass)``. The list ``correct``
#    holds the scores of correct runs, and ``baselines`` holds those of policies that have not
#    learned. Use ``NormalDist.from_samples`` to set the threshold three standard deviations below
#    the mean of ``correct``, without rounding.
#
#    If a baseline reaches the threshold, return ``"no gap"``. Otherwise, call ``score_of(seed)`` on
#    the seeds in order, and stop as soon as the result is certain. Return ``"passed"`` if
#    ``must_pass`` seeds reach the threshold, and ``"failed"`` if not.


@exercise
def check_learning_test(learning_test):
    def score_of(seed):
        tried.append(seed)
        return results[seed]

    for results, baseline, verdict, runs, hint in [
        (
            [75, 71, 0],
            40,
            "passed",
            2,
            "The threshold is 70. After two passes, the result is certain.",
        ),
        ([69, 75, 95], 40, "passed", 3, "One unlucky seed must not fail the test."),
        ([69, 60, 95], 40, "failed", 2, "After two misses, a third seed cannot help."),
        ([200, 60, 69], 40, "failed", 3, "Count the seeds that pass. Do not average them."),
        ([95, 95, 95], 72, "no gap", 0, "A policy that has not learned would pass this test."),
    ]:
        tried = []
        given = {"correct": [90, 100, 110], "baselines": [20, baseline], "seeds": [0, 1, 2]}
        got = {"verdict": learning_test(score_of, *given.values(), 2), "runs": len(tried)}
        given |= {"must_pass": 2, "the seeds' scores": results}
        expect(got, {"verdict": verdict, "runs": runs}, given=given, hint=hint)


# %%


def learning_test(score_of, correct, baselines, seeds, must_pass):
    raise NotImplementedError


check_learning_test(learning_test)

# %%
# .. solution::
#
#    The result is certain once enough seeds have passed, or once too few remain.


def learning_test(score_of, correct, baselines, seeds, must_pass):
    curve = NormalDist.from_samples(correct)
    threshold = curve.mean - 3 * curve.stdev
    if max(baselines) >= threshold:
        return "no gap"
    passed = 0
    for tried, seed in enumerate(seeds, start=1):
        passed += score_of(seed) >= threshold
        if passed >= must_pass:
            return "passed"
        if passed + len(seeds) - tried < must_pass:
            break
    return "failed"


check_learning_test(learning_test)

# wrong: never looks at the baselines, or trains every seed first


def trains_every_seed(score_of, correct, baselines, seeds, must_pass):
    results = {seed: score_of(seed) for seed in seeds}
    return learning_test(results.get, correct, baselines, seeds, must_pass)


check_learning_test.assert_rejects(
    lambda f, correct, _, *rule: learning_test(f, correct, [0], *rule)
)
check_learning_test.assert_rejects(trains_every_seed)

# %%
# .. exercise:: Catch two more bugs with a unit test
#    :difficulty: hard
#    :minutes: 15
#
#    Write one unit test, ``test_both(kind)``, that passes for ``rlfleet.PPO`` and fails an
#    ``assert`` for both ``StrayAxis`` and ``OneEpoch``. It should not train anything.
#
#    .. hint:: Build ``Samples(obs, actions, log_probs, targets, advantages)`` with two rows, and
#       use ``with transparent(kind) as algo``. Then ``algo.minibatches(samples, np.arange(2))``
#       yields the minibatches of all the epochs, and ``algo.loss(minibatch)["value"]`` is the value
#       loss of one.


@exercise
def check_unit_test(test):
    for kind, verdict, hint in [
        (rlfleet.PPO, "passes", "Work out again what correct code gives."),
        (StrayAxis, "fails", "With equal rows, [N] and [N, 1] give the same loss."),
        (OneEpoch, "fails", "Every minibatch that it does yield is correct."),
    ]:
        got = "fails" if fails(test, kind) else "passes"
        expect(got, verdict, given=f"your test, run on {kind.__name__}", hint=hint)


# %%


def test_both(kind):
    raise NotImplementedError


check_unit_test(test_both)

# %%
# .. solution::
#
#    Use two different rows, each with a value that equals its target. There must be one minibatch
#    for each epoch, and each must have a value loss of 0. ``OneEpoch`` yields too few minibatches.
#    ``StrayAxis`` also compares each value with the other row's target, so its loss is not 0.


def test_both(kind):
    values, zeros = torch.tensor([1.0, 3.0]), torch.zeros(2)
    samples = Samples(values[:, None].expand(2, 4), zeros.long(), zeros, values, zeros)
    with transparent(kind) as algo:
        found = [
            algo.loss(part)["value"].item() for part in algo.minibatches(samples, np.arange(2))
        ]
    assert found == [0] * SETTINGS["epochs"]


check_unit_test(test_both)

# wrong: one row, as in the page's own test of the value loss
check_unit_test.assert_rejects(value_loss_is_squared)

# %%
# .. exercise:: How many seeds?
#    :difficulty: easy
#    :minutes: 10
#
#    On a noisier task, a correct run misses the threshold 15% of the time, and a broken one misses
#    it 90% of the time. Find the rule with the fewest seeds that flakes less than 1% of the time,
#    and also lets the bug through less than 1% of the time. You may use ``failure_probability``.


@exercise
def check_rule(must_pass, seeds):
    def errors(k, n):
        return failure_probability(0.15, k, n), 1 - failure_probability(0.90, k, n)

    (flakes, misses), given = errors(must_pass, seeds), {"must_pass": must_pass, "seeds": seeds}
    hint = "That is how often it flakes. Ask for fewer passes, or run more seeds."
    expect(flakes, "under 0.01", ok=flakes < 0.01, given=given, hint=hint)
    hint = "That is how often it lets the bug through. Ask for more passes."
    expect(misses, "under 0.01", ok=misses < 0.01, given=given, hint=hint)
    fewer = any(max(errors(k, n)) < 0.01 for n in range(seeds) for k in range(1, n + 1))
    hint = "This rule works, but so does one with fewer seeds."
    expect(seeds, "the fewest seeds that will do", ok=not fewer, given=given, hint=hint)


# %%

must_pass, seeds = ..., ...

check_rule(must_pass, seeds)

# %%
# .. solution::
#
#    We try every rule, starting with the fewest seeds. It takes many more than three, which is a
#    good reason to test on a task where the seeds agree.

must_pass, seeds = next(
    (k, n)
    for n in itertools.count(1)
    for k in range(1, n + 1)
    if failure_probability(0.15, k, n) < 0.01 and failure_probability(0.90, k, n) > 0.99
)
print(f"{must_pass} of {seeds}")
check_rule(must_pass, seeds)

# wrong: the page's own rule, or more seeds than are needed
check_rule.assert_rejects(2, 3)
check_rule.assert_rejects(5, 10)

# %%
# Further reading
# ---------------
# - `AgileRL's page on debugging <https://docs.agilerl.com/en/latest/debugging_rl/index.html>`_ has
#   a larger set of probe environments, and points to Andy Jones's advice on the subject.
# - Agarwal et al. (2021), `Deep Reinforcement Learning at the Edge of the Statistical Precipice
#   <https://psc-g.github.io/posts/research/rl/precipice/>`_, explains what a few seeds can and
#   cannot tell you when you compare algorithms.
# - The threshold of 162 is in `RLlib's configuration for SlateQ
#   <https://github.com/ray-project/ray/blob/11d3da56de1b1562e32a785d57e7ffceb5318bb1/rllib/tuned_examples/slateq/interest-evolution-50-candidates-recsim-env-slateq.yaml>`_.
#   That test runs on RecSim, whose rules our environment follows.
# - :lesson:`evaluation_state` and :lesson:`episode_boundaries` each cover a family of bugs that a
#   learning test on CartPole does not detect.
