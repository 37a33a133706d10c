r"""
Throughput and sample efficiency
================================

A run missed its target in the time allowed. Does it learn badly, or does it only run slowly? We
compare two versions of PPO that learn identically at different speeds, and find out why with a
profiler.

.. objectives::

   - Split the time to reach a goal into sample efficiency and throughput, and measure each.
   - Find a bottleneck with stage timers and a profiler.
   - Predict how PPO's batch size, minibatch size and number of epochs affect both quantities.
   - Write tests that tell poor learning from a slow machine.

.. prerequisites::

   You need PPO's clipped objective from :lesson:`ppo`, and generalised advantage estimation (GAE)
   from :lesson:`actor_critic`. Everything here runs in one process.

.. diagram:: One PPO iteration. The workers wait while the learner trains on their batch.
   :alt: Workers sample a batch with one snapshot. The learner computes its advantages once, then
      makes several passes over it in minibatches, and sends a new snapshot to the workers.

   =Workers: sample with one snapshot | . | Advantages: computed once
   *Gradient steps: one for each minibatch | . | Epochs: shuffle, then split

   Workers -> Advantages: batch
   Advantages -> Epochs
   Epochs -> Gradient steps: minibatches
   Gradient steps --> Workers: snapshot
"""

# %%
# Two reasons for a slow run
# --------------------------
# **Sample efficiency** describes how much an agent learns from each environment step. We measure it
# by the number of environment steps, :math:`N`, that the agent needs to reach a given return.
# **Throughput**, :math:`R`, is the number of environment steps that the whole system processes per
# second. The **wall-clock time** that you wait depends on both:
#
# .. math:: \text{time to the goal} = \frac{N}{R}
#
# For example, an agent that needs 10,000 steps and runs at 5,000 steps per second takes 2 seconds.
# If a change makes it take 4 seconds, it may now need 20,000 steps, or it may now run at 2,500
# steps per second. In the first case, you should look at the loss and the hyperparameters. In the
# second, you should look at the code's speed and at the machine. The time alone cannot tell you
# which case you are in.
#
# PPO lets you trade one quantity for the other, through three hyperparameters. The workers collect
# ``batch_size`` environment steps. The learner makes ``epochs`` passes over them, and in each pass
# takes one gradient step for each **minibatch** of ``minibatch_size`` environment steps. It then
# sends the workers a *snapshot*, which is a copy of its new weights. With a batch of 512,
# minibatches of 256 and 4 epochs, an iteration has :math:`4 \times 512 / 256 = 8` gradient steps.
# More gradient steps per batch usually lower :math:`N`, but they take time, so they also lower
# :math:`R`.

# fold: Imports
import cProfile
import math
import pstats
import time

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import rlfleet
from rlfleet.experience.steps import join
from rlfleet.testing import LearnedTooLittle, RanTooSlowly, assert_learns, exercise, expect
from rlfleet.training.algorithm import iteration

rlfleet.plots.use_style()
torch.set_num_threads(1)

# %%
# One iteration of PPO
# --------------------
# We take the workers, the network and the optimiser from :class:`rlfleet.PPO`, and write the
# iteration ourselves, so that we can change one part of it. Two helpers contain the mathematics of
# the earlier lessons.
#
# ``columns_of`` computes the advantages and the value targets, once for each batch. Only that
# computation needs the steps in time order, so the function returns a table with one row for each
# environment step. Its five columns are the observations, actions, old log-probabilities, targets
# and advantages. ``loss_of`` computes PPO's loss for some rows of that table.


# fold: Define columns_of and loss_of, with GAE and the clipped objective
@torch.no_grad()
def columns_of(algo, batch):
    config, valid = algo.config, batch.valid  # valid is false on filler steps
    values = algo.network(batch.obs.flatten(0, 1))[1].view(batch.obs.shape[:2])  # [T + 1, B]
    rewards = batch.rewards / algo.reward_scale  # keeps the values near 1 in any task
    inputs = rewards, values[:-1], values[1:], batch.terminated, batch.truncated
    targets, advantages = rlfleet.gae(*inputs, gamma=config.gamma, lam=config.lam)
    targets, advantages = targets[valid], advantages[valid]
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    return batch.obs[:-1][valid], batch.actions[valid], batch.log_probs[valid], targets, advantages


def clipped_objective(ratios, advantages, clip):
    return torch.min(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def loss_of(algo, obs, actions, old_log_probs, targets, advantages):
    logits, values = algo.network(obs)
    log_probs, entropies = algo.network.distribution.evaluate(logits, actions)
    ratios = (log_probs - old_log_probs).exp()
    policy = -clipped_objective(ratios, advantages, algo.config.clip).mean()
    value, entropy = (values - targets).square().mean(), entropies.mean()
    total = policy + algo.config.value_coef * value - algo.config.entropy_coef * entropy
    return {"total": total, "policy": policy, "value": value, "entropy": entropy}


# %%
# The iteration has the four stages of :lesson:`training_iteration`, and a timer for each. The
# decorator ``@iteration`` starts the iteration's clock, and ``record`` counts environment steps and
# episodes.


class OurPPO(rlfleet.PPO):
    @iteration
    def training_iteration(self):
        with self.timers("wait"):
            length = self.config.batch_size // self.config.envs_per_worker
            fragments = self.workers.map("sample", [(length,)])  # there is one worker here
        self.record(fragments)
        with self.timers("batch"):
            columns = columns_of(self, self.to_device(join([f.steps for f in fragments])))
        with self.timers("learn"):
            for minibatch in self.make_minibatches(columns, self.shuffled(len(columns[0]))):
                self.update(loss_of(self, *minibatch))
        with self.timers("broadcast"):
            self.broadcast()
        return self.result()

    def shuffled(self, size):
        """Return the row numbers of each minibatch, for all the epochs."""
        count = math.ceil(size / self.config.minibatch_size)
        orders = [self.rng.permutation(size) for _ in range(self.config.epochs)]
        return [index for order in orders for index in np.array_split(order, count)]


# %%
# Two implementations
# -------------------
# The one missing method is ``make_minibatches``, which turns row numbers into minibatches. One way
# is to index each column directly. The other is the usual way in supervised learning, with a
# dataset and a ``DataLoader``. Both are correct.


class Indexed(OurPPO):
    def make_minibatches(self, columns, indices):
        return ([column[index] for column in columns] for index in map(torch.tensor, indices))


class Loader(OurPPO):
    def make_minibatches(self, columns, indices):
        return DataLoader(TensorDataset(*columns), batch_sampler=[i.tolist() for i in indices])


# %%

# fold: Set the hyperparameters, and check both versions against the package
COMMON = {
    **{"workers": 0, "envs_per_worker": 8, "hidden": (32, 32), "gamma": 0.98, "lam": 0.95},
    **{"lr": 1e-3, "max_grad_norm": 0.5, "clip": 0.2, "value_coef": 0.5, "entropy_coef": 0.01},
    **{"momentum": 0.9, "critic_lr_ratio": 3.0, "normalize_obs": False},
}
SIZES = {"batch_size": 512, "minibatch_size": 256, "epochs": 4}
KINDS, SEEDS, GOAL = {"Indexed": Indexed, "Loader": Loader}, range(3), 70


def start(kind, seed=0, **sizes):
    return kind("CartPole-v1", seed=seed, **COMMON, **(SIZES | sizes))


weights = []
for kind in Indexed, Loader, rlfleet.PPO:
    with start(kind) as algo:
        algo.training_iteration()
        weights.append(dict(algo.snapshot().weights))
torch.testing.assert_close(weights[0], weights[1], rtol=0, atol=0)
torch.testing.assert_close(weights[0], weights[2], rtol=0, atol=1e-4)

# %%
# The folded code checks that, after one iteration, the two have identical weights, and that these
# match those of ``rlfleet.PPO`` up to rounding. Now we train both on CartPole until they pass a
# return of 70, which is about three times that of random actions. The two implementations take
# turns, running one iteration each, so that any other load on the machine slows both equally.
#
# We plot the return against environment steps, and then against seconds.

# fold: Train three seeds with each implementation, and plot the returns
runs = {name: [[] for _ in SEEDS] for name in KINDS}
for seed in SEEDS:
    with start(Indexed, seed) as indexed, start(Loader, seed) as loader:
        for _ in range(100):
            runs["Indexed"][seed].append(indexed.training_iteration())
            runs["Loader"][seed].append(loader.training_iteration())
            if runs["Indexed"][seed][-1]["return_mean"] > 1.1 * GOAL:
                break

# alt: Two panels of return. Against steps, the two implementations lie exactly on each other.
#   Against seconds, Loader's lines lie to the right of Indexed's.
# thumbnail
fig, (left, right) = plt.subplots(1, 2, sharey=True, figsize=(6.4, 3.3))
for ax, x, label in (left, "env_steps", "environment steps"), (right, "wall_s", "time (s)"):
    for (name, histories), style in zip(runs.items(), ["C0-", "C1--"], strict=True):
        for history in histories:
            (line,) = ax.plot(*np.transpose([(r[x], r["return_mean"]) for r in history]), style)
        line.set_label(name)
    ax.axhline(GOAL, color="grey", linestyle=":")
    ax.set_xlabel(label)
left.set_ylabel("mean return")
left.legend(loc="lower right")
plt.show()

speeds = {name: np.median([r["steps_per_s"] for h in runs[name] for r in h]) for name in KINDS}
for name, speed in speeds.items():
    print(f"{name:8} {speed:7,.0f} environment steps per second")
for a, b in zip(*runs.values(), strict=True):
    assert [result["return_mean"] for result in a] == [result["return_mean"] for result in b]
    assert a[-1]["return_mean"] > GOAL

# %%
# Each line is one seed, and the dotted line is the goal. On the left, every dashed line lies on a
# solid one, so the two implementations have exactly the same sample efficiency. On the right,
# ``Loader`` looks like the worse learner, but only because its throughput is lower. When you
# compare two runs, always draw both plots.
#
# A test that blames the wrong thing
# ----------------------------------
# Suppose that we protect PPO with a regression test, which requires it to reach the goal within a
# time limit. We set the limit to the time that ``Indexed`` typically needs, plus a margin of 15%.
# Later, someone refactors the code into ``Loader``. Here is what that test would report for the
# runs above, at each implementation's median throughput.


# fold: Apply the time limit to both implementations
def first_at_goal(history):
    return next(result for result in history if result["return_mean"] >= GOAL)


limit = (
    1.15 * np.median([first_at_goal(h)["env_steps"] for h in runs["Indexed"]]) / speeds["Indexed"]
)
print(f"The test: reach a return of {GOAL} within {limit:.2f} s")
for name, histories in runs.items():
    allowed = limit * speeds[name]  # steps
    in_time = [[r["return_mean"] for r in h if r["env_steps"] <= allowed] for h in histories]
    best = np.median([max(returns, default=0) for returns in in_time])
    steps = np.median([first_at_goal(history)["env_steps"] for history in histories])
    verdict = "passed" if best >= GOAL else f"FAILED, return was only {best:.0f}"
    print(f"{name:8} {verdict:27} (needs {steps:,.0f} steps)")

# %%
# The last column shows that both need the same number of environment steps. Yet whenever ``Loader``
# is slower by more than the margin, the test reports that its return was too low. That message
# sends you looking for a bug in the loss, and there is none. A slow or busy machine would produce
# the same message. For that reason, this page prints times, but asserts nothing about them.
#
# Finding the cause
# -----------------
# Start with the timers, which each iteration reports in its :doc:`result </reference/results>`.
# They show which stage is the **bottleneck**, the one that limits throughput. ``wait`` is the time
# spent waiting for samples, ``batch`` is computing the advantages, ``learn`` is the gradient steps,
# and ``broadcast`` is sending out the new weights.

# fold: Plot the median time of each stage
# alt: Milliseconds in each stage of an iteration. The two implementations are close in every
#   stage but learn, where Loader takes longer.
fig, ax = plt.subplots(figsize=(6.4, 2.8))
stages = ["wait", "batch", "learn", "broadcast"]
for i, (name, histories) in enumerate(runs.items()):
    timers = [[r["timers"][stage] for stage in stages] for h in histories for r in h]
    ax.barh(np.arange(4) + 0.4 * i - 0.2, 1000 * np.median(timers, 0), height=0.4, label=name)
ax.set(xlabel="time in an iteration (ms)", yticks=range(4), yticklabels=stages)
ax.invert_yaxis()
ax.legend()
plt.show()

# %%
# Compare the two bars of each stage. The difference is in ``learn``, so faster sampling would not
# remove it.
#
# To look inside a stage, use a **profiler**. Python's ``cProfile`` records how often each function
# was called, and how much time was spent in it. We profile one iteration of each implementation,
# and list the functions whose *own time* increased the most from ``Indexed`` to ``Loader``. A
# function's own time excludes the time spent in the functions that it calls.


def profile(kind, **sizes):
    """Return {function: (calls, seconds)} for one iteration, and its environment steps."""
    with start(kind, **sizes) as algo, cProfile.Profile(time.process_time) as profiler:
        steps = algo.training_iteration()["env_steps"]
    entries = pstats.Stats(profiler).stats.items()
    return {function: (entry[1], entry[2]) for function, entry in entries}, steps


(before, steps), (after, _) = profile(Indexed), profile(Loader)

# %%

# fold: Print the largest differences, and count the reads from the dataset
extra = {function: np.subtract(after[function], before.get(function, 0)) for function in after}

print("extra ms  extra calls  function")
for function in sorted(extra, key=lambda function: -extra[function][1])[:4]:
    (path, _, name), (calls, seconds) = function, extra[function]
    place = path.replace("\\", "/").rpartition("/")[2].strip("~")
    print(f"{1000 * seconds:8.1f} {calls:12,.0f} ", f"{place} {name}".strip())

fetches = sum(
    calls
    for (path, _, name), (calls, _) in after.items()
    if path.endswith("dataset.py") and name == "__getitem__"
)
print(f"\n{steps} steps x {SIZES['epochs']} epochs: the dataset was read {fetches:,} times")
assert fetches == steps * SIZES["epochs"]

# %%
# Look at the call counts. The dataset's ``__getitem__`` ran once for every row in every epoch.
# (There are slightly fewer rows than ``batch_size``, because the steps that only reset an
# environment are left out.) Each ``<genexpr>`` is a generator expression, which is a loop inside
# PyTorch's data-loading code. By default, a ``DataLoader`` fetches *one row at a time*, in Python,
# and then stacks the rows together again. That overhead is negligible when each row is a photograph
# that must be decoded. When the rows are a few numbers and the network is small, the overhead can
# take longer than the gradient steps themselves.
#
# The two implementations therefore have different cost models. ``Indexed`` pays a nearly fixed cost
# for each *gradient step*, because the network is so small that the minibatch size hardly matters.
# ``Loader`` pays that too, and also a cost for each *row* in each epoch.
#
# Tuned hyperparameters do not carry over
# ---------------------------------------
# Here we could simply use ``Indexed``. But a difference in cost may also come from a framework or
# from the hardware, and then you cannot remove it. In that case, the best hyperparameters can
# differ between the implementations too. We show this with a **sweep**, which trains with several
# combinations of batch size, minibatch size and number of epochs.
#
# The two implementations need the same number of environment steps, so we train only ``Indexed`` to
# find that number. We then measure each implementation's cost per environment step, and multiply
# the two to estimate the cost of reaching the goal. We measure cost in CPU time, and also in Python
# function calls, which are a rougher measure but do not depend on the machine's load.
#
# .. predict::
#
#    Compare two ways to take more gradient steps on a batch of 512: sixteen small minibatches in
#    one epoch, or one large minibatch for four epochs. For which implementation is the second way a
#    worse choice?
#
#    .. answer::
#
#       It is worse for ``Loader``, which fetches every row four times. For ``Indexed``, four
#       gradient steps cost less than sixteen, so each iteration is cheaper. That saving can make up
#       for the extra environment steps that the second way needs to reach the goal.


# fold: Train six configurations on three seeds, and measure their costs
def steps_to_goal(seed, **sizes):
    with start(Indexed, seed, **sizes) as algo:
        last = algo.train(stop_return=GOAL, max_steps=100_000, progress=False)[-1]
    assert last["return_mean"] >= GOAL
    return last["env_steps"]


def seconds_per_step(**sizes):
    """Take the fastest of three iterations for each, because noise only adds time."""
    best = dict.fromkeys(KINDS, math.inf)
    with start(Indexed, **sizes) as indexed, start(Loader, **sizes) as loader:
        for name, algo in [("Indexed", indexed), ("Loader", loader)] * 3:
            began = time.process_time()
            algo.training_iteration()
            best[name] = min(best[name], (time.process_time() - began) / sizes["batch_size"])
    return best


def calls_per_step(kind, **sizes):
    with start(kind, **sizes) as algo, cProfile.Profile() as profiler:
        steps = algo.training_iteration()["env_steps"]
    return pstats.Stats(profiler).total_calls / steps


GRID = [  # batch_size, minibatch_size, epochs
    *[(512, 32, 1), (512, 512, 1), (512, 512, 4), (512, 512, 16)],
    *[(2048, 32, 1), (2048, 512, 4)],
]
needed, seconds, calls = {}, {name: {} for name in KINDS}, {name: {} for name in KINDS}
for point in GRID:
    sizes = dict(zip(SIZES, point, strict=True))
    needed[point] = np.array([steps_to_goal(seed, **sizes) for seed in SEEDS])
    for name, cost in seconds_per_step(**sizes).items():
        seconds[name][point] = needed[point] * cost
        calls[name][point] = needed[point] * calls_per_step(KINDS[name], **sizes)

# %%

# fold: Plot the environment steps and the time needed to reach the goal
# alt: For six configurations, the steps and the seconds needed to reach the goal. One large
#   minibatch in one epoch needs many steps. Loader's seconds are closest to Indexed's with one
#   epoch, and the gap widens with more epochs.
fig, (left, right) = plt.subplots(1, 2, sharey=True, figsize=(6.8, 4.2))
rows = np.repeat(range(len(GRID)), len(SEEDS))
left.plot(np.ravel([needed[point] for point in GRID]) / 1000, rows, "o", color="grey", alpha=0.6)
for name, marker in zip(KINDS, "os", strict=True):
    right.plot(np.ravel(list(seconds[name].values())), rows, marker, alpha=0.6, label=name)
left.set_yticks(range(len(GRID)), ["{}, {}, {}".format(*point) for point in GRID])
left.set(xlabel="environment steps (thousands)", ylabel="batch, minibatch, epochs", xlim=(0, None))
right.set(xlabel="CPU time (s)", xlim=(0, None))
left.invert_yaxis()
fig.legend(loc="outside upper right", ncols=2)
plt.show()

typical = {point: np.median(steps) for point, steps in needed.items()}
assert typical[512, 512, 1] > 1.5 * typical[512, 512, 4]  # more epochs, fewer steps
assert typical[512, 512, 1] > 1.5 * typical[512, 32, 1]  # smaller minibatches, fewer steps
assert typical[2048, 32, 1] > 1.1 * typical[512, 32, 1]  # a larger batch, more steps
assert typical[512, 512, 4] < 2 * typical[512, 512, 16]  # the gain from epochs fades

# %%
# Each row of the figure is one configuration, and each mark is one seed. The left panel shows
# sample efficiency. Start from the second row, which takes a single gradient step on each batch.
# Smaller minibatches (the first row) and more epochs (the third row) both reduce the environment
# steps needed. The gain diminishes, however: four times as many epochs again (the fourth row) does
# not even halve the steps needed. A larger batch (compare the fifth row with the first) tends to
# need more environment steps, because the policy that collects them is updated less often.
#
# The right panel shows the estimated CPU time to the goal, which is close to the time that you
# would wait on an idle machine. This time need not rank the configurations in the same order for
# both implementations. Here are the two configurations from the prediction.

# fold: Compare small minibatches with more epochs
SMALL, LARGE = (512, 32, 1), (512, 512, 4)
print(f"{'to the goal':12}{'small, 1 epoch':>26}{'large, 4 epochs':>26}")
for name in KINDS:
    cells = [
        f"{np.median(seconds[name][p]):.2f} s, {np.median(calls[name][p]) / 1e3:,.0f}k calls"
        for p in (SMALL, LARGE)
    ]
    print(f"{name:12}{cells[0]:>26}{cells[1]:>26}")

call_ratio = {name: np.median(calls[name][LARGE]) / np.median(calls[name][SMALL]) for name in KINDS}
for name in KINDS:
    print(f"{name:8} calls with large / calls with small: {call_ratio[name]:.1f}")
assert call_ratio["Loader"] > max(1, 1.5 * call_ratio["Indexed"])

# %%
# The last two lines give the cost of the large minibatches relative to the small ones. This ratio
# is much higher for ``Loader`` than for ``Indexed``. If you tune the hyperparameters on one
# implementation and reuse them on another, the second can look worse than it really is. A fair
# comparison tunes each separately.
#
# The tests that keep it fixed
# ----------------------------
# Test sample efficiency and throughput separately. To test *whether the agent learns*, give it a
# budget in environment steps, as :func:`rlfleet.testing.assert_learns` does. We give ``Indexed``
# the large minibatches and ``Loader`` the small ones, so each needs its own budget. The budget is
# 1.5 times the most environment steps that any seed needed with those hyperparameters in the sweep.
# We require two of three new seeds to reach the goal, and the test skips the third seed if the
# first two decide the outcome.

for kind, point in (Indexed, LARGE), (Loader, SMALL):
    budget = int(1.5 * needed[point].max())
    settings = COMMON | dict(zip(SIZES, point, strict=True))
    test = {"reach": GOAL, "max_steps": budget, "seeds": [10, 11, 12], "must_pass": 2}
    outcomes = assert_learns(kind, "CartPole-v1", **test, **settings)
    print(f"{kind.__name__:8} took {[o['env_steps'] for o in outcomes]} of {budget:,} steps")

# %%
# ``assert_learns`` also has a generous time limit, which is there only to catch a hang. The two
# kinds of failure raise different errors. Here is an agent that cannot learn, because its learning
# rate is 0, followed by a correct agent that is given far too little time.

# fold: Provoke both errors, and print them
for expected, change in [
    (LearnedTooLittle, {"lr": 0.0, "max_steps": 4000}),
    (RanTooSlowly, {"time_limit_s": 0.1, "max_steps": 10**6, "reach": 500}),
]:
    try:
        assert_learns(Loader, "CartPole-v1", **(test | settings | change))
    except expected as error:
        print(error, end="\n\n")
    else:
        raise AssertionError(f"expected {expected.__name__}")

# %%
# The first message lists the returns that fell short. Its step counts can exceed the budget,
# because training stops only at the end of an iteration. The second message says that learning was
# not judged, so nobody will search the loss for a bug.
#
# To test *whether the code is fast*, avoid measuring seconds, because timings are reliable only in
# a benchmark on an idle machine. Instead, count the work that the profiler showed to be the
# problem. Here, making a minibatch should take about the same number of function calls for 10 rows
# as for 1,000.


def fetches_in_bulk(kind):
    counts = []
    with start(kind) as algo:
        for size in 10, 1000:
            columns, indices = [torch.zeros(size, 4), torch.zeros(size)], [np.arange(size)]
            with cProfile.Profile() as profiler:
                list(algo.make_minibatches(columns, indices))
            counts.append(pstats.Stats(profiler).total_calls)
    return counts[1] < counts[0] + 100


assert fetches_in_bulk(Indexed)
assert not fetches_in_bulk(Loader)

# %%
# Recap
# -----
# - The time to reach a goal depends on **sample efficiency** and on **throughput**. Plot the return
#   against both environment steps and seconds.
# - Stage timers locate the **bottleneck**, and a **profiler** finds the function that causes it.
# - More gradient steps per batch save environment steps, with diminishing returns, and cost time.
#   The best balance depends on the implementation.
# - Give a test of learning a budget in environment steps, and test speed by counting operations.
#
# Questions
# ---------
# .. question::
#
#    A change doubles the throughput, but the agent now needs three times as many environment steps.
#    What happens to the time to the goal?
#
#    .. answer::
#
#       It grows by a factor of 1.5. A higher throughput does not by itself show that a change
#       helps.
#
# .. question::
#
#    An iteration spends 20 ms in ``wait`` and 80 ms in ``learn``. By how much can more workers
#    raise PPO's throughput, if the batch size stays the same?
#
#    .. answer::
#
#       They can raise it by 25% at most. Even if sampling took no time, the iteration would shrink
#       only from 100 ms to 80 ms. This limit is known as **Amdahl's law**.
#
# .. question::
#
#    After a library upgrade, training takes twice as long to reach the same return. Which plot do
#    you draw first, and what does it tell you?
#
#    .. answer::
#
#       Plot the return against environment steps, for several seeds before and after the upgrade.
#       If the curves match, only the throughput has changed, and the timers are the next thing to
#       read. If they do not, the learning itself has changed.
#
# Exercises
# ---------
# .. exercise:: Stop the epochs early
#    :difficulty: medium
#    :minutes: 20
#
#    PPO's clipping removes the incentive to move the policy far, but it is not a hard limit. Many
#    implementations of PPO therefore use **early stopping**, and abandon a batch once the policy
#    has moved too far. They usually measure the KL divergence. We use a simpler measure of our own,
#    the *drift*, which is the mean of :math:`|\rho - 1|` over a minibatch. The importance ratio
#    :math:`\rho` is an action's probability under the current policy, divided by its probability
#    under the policy that sampled it.
#
#    Write ``learn(algo, minibatches, max_drift)`` without calling ``loss_of`` or
#    ``clipped_objective``. Each minibatch has the five columns of ``columns_of``. If its drift
#    exceeds ``max_drift``, return. Otherwise, call ``algo.update({"total": loss})`` with PPO's
#    complete loss, and continue with the next minibatch.
#
#    .. hint:: ``algo.network(obs)`` returns the logits and the values, and
#       ``algo.network.distribution.evaluate(logits, actions)`` returns the log-probabilities and
#       the entropies. ``algo.config`` has ``clip``, ``value_coef`` and ``entropy_coef``.


@exercise
def check_learn(learn):
    def drift(obs, actions, old_log_probs, *_):
        log_probs, _ = algo.network.distribution.evaluate(algo.network(obs)[0], actions)
        return ((log_probs - old_log_probs).exp() - 1).abs().mean().item()

    class Checked(Indexed):
        def update(self, losses):
            minibatch = minibatches[self.learner.version]
            given = f"max_drift={max_drift}, at update {self.learner.version + 1}"
            far, hint = drift(*minibatch), "You updated past the limit. Test before each update."
            expect(far, "a drift within it", ok=far <= max_drift + 1e-6, given=given, hint=hint)
            hint = "There are three terms. If the first update was right, look at the clip."
            expect(losses["total"], loss_of(self, *minibatch)["total"], given=given, hint=hint)
            super().update(losses)

    for max_drift in math.inf, 0.02:
        with start(Checked, epochs=40) as algo:
            algo.record(fragments := algo.workers.map("sample", [(64,)]))
            columns = columns_of(algo, algo.to_device(fragments[0].steps))
            minibatches = list(algo.make_minibatches(columns, algo.shuffled(len(columns[0]))))
            learn(algo, minibatches, max_drift)
            done = algo.learner.version
            ok = done == len(minibatches) or drift(*minibatches[done]) > max_drift - 1e-6
            given, hint = {"max_drift": max_drift}, "You stopped with the ratios still in bounds."
            expect(f"{done} updates", "more", ok=ok, given=given, hint=hint)
            last = drift(*columns)
        print(f"max_drift {max_drift}: {done} updates, and the ratios end {last:.2f} from 1")


# %%


def learn(algo, minibatches, max_drift):
    raise NotImplementedError


check_learn(learn)

# %%
# .. solution::
#
#    Measuring the drift adds almost no work, because the loss needs the ratios anyway. Stopping
#    early saves the time of the remaining gradient steps.


def learn(algo, minibatches, max_drift):
    config = algo.config
    for obs, actions, old_log_probs, targets, advantages in minibatches:
        logits, values = algo.network(obs)
        log_probs, entropies = algo.network.distribution.evaluate(logits, actions)
        ratios = (log_probs - old_log_probs).exp()
        if (ratios - 1).abs().mean() > max_drift:
            return
        clipped = ratios.clamp(1 - config.clip, 1 + config.clip)
        loss = -torch.min(ratios * advantages, clipped * advantages).mean()
        loss = loss + config.value_coef * (values - targets).square().mean()
        algo.update({"total": loss - config.entropy_coef * entropies.mean()})


check_learn(learn)

# wrong: never stops, or never clips
from types import SimpleNamespace


def never_clips(algo, minibatches, max_drift):
    config = SimpleNamespace(**COMMON | {"clip": 1e9})
    unclipped = SimpleNamespace(config=config, network=algo.network, update=algo.update)
    learn(unclipped, minibatches, max_drift)


check_learn.assert_rejects(lambda algo, minibatches, _: learn(algo, minibatches, math.inf))
check_learn.assert_rejects(never_clips)

# %%
# .. exercise:: Make the loader fast
#    :difficulty: medium
#    :minutes: 10
#
#    A ``TensorDataset`` can be indexed with many rows at once. Write a ``BulkLoader`` whose
#    ``make_minibatches`` returns a ``DataLoader`` that fetches a whole minibatch in one call.
#
#    .. hint:: Look up what ``batch_size=None`` means in the documentation of ``DataLoader``.


@exercise
def check_bulk_loader(kind):
    given = {"columns": [torch.arange(10, 14), torch.arange(20, 24)]}
    given["indices"] = [np.array([3, 0, 1]), np.array([2])]
    with start(kind) as algo:
        loader = algo.make_minibatches(*given.values())
    got, ok = type(loader).__name__, isinstance(loader, DataLoader)
    expect(
        got,
        "a DataLoader",
        ok=ok,
        given=given,
        hint="Return a DataLoader, and not a list or a generator.",
    )
    hint = "Each array of indices is one minibatch, with a tensor for each column."
    expect(list(loader), [[[13, 10, 11], [23, 20, 21]], [[12], [22]]], given=given, hint=hint)
    hint = "The loader still reads a row at a time. A batch_sampler makes it do that."
    expect(fetches_in_bulk(kind), True, given="fetches_in_bulk, on your class", hint=hint)


# %%


class BulkLoader(OurPPO):
    def make_minibatches(self, columns, indices):
        raise NotImplementedError


check_bulk_loader(BulkLoader)

# %%
# .. solution::
#
#    With ``batch_size=None``, the loader passes each item of its sampler directly to the dataset.
#    We make each item a whole tensor of row numbers.


class BulkLoader(OurPPO):
    def make_minibatches(self, columns, indices):
        sampler = [torch.tensor(index) for index in indices]
        return DataLoader(TensorDataset(*columns), sampler=sampler, batch_size=None)


check_bulk_loader(BulkLoader)

# wrong: a batch sampler, which still reads row by row
check_bulk_loader.assert_rejects(Loader)

# %%
# .. exercise:: A slow simulator
#    :difficulty: easy
#    :minutes: 5
#
#    CartPole's steps take almost no time. Suppose that each took an extra ``step_seconds``. Write
#    ``best_configuration(steps, times, step_seconds)``, which returns the configuration with the
#    lowest median time to the goal. The dictionary ``steps`` maps each configuration to the
#    environment steps that it needed, as an array over seeds. The dictionary ``times`` holds the
#    corresponding seconds, without the extra cost. Does the choice of implementation still matter?


@exercise
def check_best(best_configuration):
    steps = {"a": np.array([900, 1000, 1100]), "b": np.array([400, 500, 9000])}
    times = {"a": np.array([1.0, 1.0, 1.0]), "b": np.array([3.0, 3.0, 3.0])}
    for step_seconds, best in (0, "a"), (0.001, "a"), (0.01, "b"):
        given = {"steps": steps, "times": times, "step_seconds": step_seconds}
        hint = "Add the simulator's time to each seed's, and then take the median."
        expect(best_configuration(*given.values()), best, given=given, hint=hint)
    for name in KINDS:
        free, slow = (best_configuration(needed, seconds[name], cost) for cost in (0, 0.01))
        time_then = np.median(seconds[name][slow] + 0.01 * needed[slow])
        print(f"{name:8} free steps: {free}; 10 ms per step: {slow}, in {time_then:.0f} s")


# %%


def best_configuration(steps, times, step_seconds):
    raise NotImplementedError


check_best(best_configuration)

# %%
# .. solution::
#
#    It hardly matters. When environment steps are expensive, the time depends almost entirely on
#    sample efficiency, which is the same for both implementations. The output shows each
#    configuration as (batch size, minibatch size, epochs).


def best_configuration(steps, times, step_seconds):
    return min(steps, key=lambda point: np.median(times[point] + step_seconds * steps[point]))


check_best(best_configuration)

# wrong: the mean, which one bad seed decides
check_best.assert_rejects(lambda n, t, cost: min(n, key=lambda p: np.mean(t[p] + cost * n[p])))

# %%
# Further reading
# ---------------
# - PPO is from Schulman et al. (2017), `Proximal Policy Optimization Algorithms
#   <https://arxiv.org/abs/1707.06347>`_, and GAE is from `Schulman et al. (2015)
#   <https://arxiv.org/abs/1506.02438>`_.
# - `RLlib met this problem <https://github.com/ray-project/ray/pull/31892>`_. Its PyTorch PPO had
#   the same sample efficiency as its TensorFlow one and half the throughput, so its timed test had
#   to be lengthened. The discussion points to hyperparameters that had been tuned for TensorFlow.
# - Next, :lesson:`learning_tests` shows how to choose a test's threshold, budget and seeds.
