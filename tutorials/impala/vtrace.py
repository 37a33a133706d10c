r"""
V-trace: learning from stale data
=================================

How can a learner train on steps that an older policy collected? We measure the bias of ignoring the
difference and the variance of importance sampling, and then build V-trace, the correction that
IMPALA uses.

.. objectives::

   - Explain why off-policy data biases the n-step return, and why importance sampling is too noisy.
   - Compute V-trace's value targets and advantages, by hand and in code.
   - Predict what each of V-trace's two clipping thresholds changes.
   - Write a test that detects a broken off-policy correction.

.. prerequisites::

   You need value functions, bootstrapping and the TD error from :lesson:`actor_critic`, and
   importance ratios from :lesson:`ppo`. :lesson:`batched_inference` shows why workers hold their
   own copy of the policy, but everything here runs in one process.

.. diagram:: The worker acts with an older policy than the one that the learner is training.
   :alt: A worker acts with an old policy, mu. Its fragments go through V-trace, which gives the
      learner targets for the current policy, pi. The learner's snapshots reach the worker late.

   Worker: acts with an old policy μ | Learner: has the new policy π
   *V-trace: reweights steps by π / μ

   Learner --> Worker: snapshot
   Worker -> V-trace: fragment
   V-trace -> Learner: targets
"""

# %%
# A problem with a known answer
# -----------------------------
# IMPALA is a distributed actor-critic algorithm. Its *workers* collect steps, and its *learner*
# trains on them and sends back *snapshots*, which are copies of its weights. The learner keeps
# making updates while the workers sample. By the time a worker's **fragment**, a short run of
# steps, arrives, the policy that collected it is a few updates old. That number of updates is the
# **policy lag**, and it makes all of the learner's data **off-policy**. Two policies are therefore
# involved:
#
# - The **behaviour policy** :math:`\mu` is the old copy that chose the actions.
# - The **target policy** :math:`\pi` is the learner's current policy, whose values we want.
#
# To see exactly what goes wrong, we use a task whose true values we can calculate. The agent lives
# in a corridor of six cells, numbered 0 to 5. It moves left or right, and the walls stop it at each
# end. Every step that ends in cell 5 has a reward of 1. The episode never ends, and the discount
# factor is :math:`\gamma = 0.9`.
#
# A policy is just two probabilities, for left and right, and is the same in every cell. The target
# policy goes right with a probability of 0.9, and the behaviour policy with a probability of 0.3.
# That difference is far larger than in a healthy run, so that its effects are easy to see.

# fold: Imports
import itertools
from collections import deque
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.testing import assert_close

import rlfleet
from rlfleet.testing import exercise, expect

rlfleet.plots.use_style()
torch.set_num_threads(1)

# %%

CELLS, GAMMA = 6, 0.9
# The next cell and the reward, each indexed by [cell, action].
NEXT = (torch.arange(CELLS)[:, None] + torch.tensor([-1, 1])).clamp(0, CELLS - 1)
REWARD = (NEXT == CELLS - 1).double()
IDENTITY = torch.eye(CELLS).double()


def going_right(probability):
    return torch.tensor([1 - probability, probability], dtype=torch.float64)


PI, MU = going_right(0.9), going_right(0.3)

# %%
# The values of a policy satisfy the Bellman equation, which here is six linear equations, one for
# each cell. We can solve them directly.


# fold: Solve the Bellman equation, V = r + γ P V
def true_values(policy):
    transitions = policy @ IDENTITY[NEXT]
    return torch.linalg.solve(IDENTITY - GAMMA * transitions, REWARD @ policy)


print("value of pi:", true_values(PI).numpy().round(2))
print("value of mu:", true_values(MU).numpy().round(2))

# %%
# Both policies have higher values nearer to the reward. The values of :math:`\pi` are much higher
# than those of :math:`\mu`, which spends most of its time at the wrong end. Our goal is to learn
# the values of :math:`\pi`, in the first row of the output, from data that :math:`\mu` collected.
#
# Stale data gives the wrong values
# ---------------------------------
# A fragment has :math:`T` steps. Step :math:`t` starts in cell :math:`x_t`, takes action
# :math:`a_t` and receives reward :math:`r_t`. Tensors are **time-major**, with the shape
# ``[T, B]``: a row for each step, and a column for each of :math:`B` fragments. The worker also
# records ``log_mu``, the log-probability that its policy gave to each action. We will need it for
# the correction.


# fold: Sample fragments from every starting cell
def walk(starts, actions, mu):
    """Build the fragments that take ``actions`` [T, B] from the cells ``starts`` [B]."""
    cells = [starts]
    for action in actions:
        cells.append(NEXT[cells[-1], action])
    cells = torch.stack(cells)
    return {
        "cells": cells[:-1],
        "next_cells": cells[1:],
        "actions": actions,
        "rewards": REWARD[cells[:-1], actions],
        "log_mu": mu[actions].log(),
    }


def sample(mu, rng, length=8, each=4):
    """Sample ``each`` fragments from every starting cell, as a worker would."""
    actions = rng.choice(2, size=(length, CELLS * each), p=mu.numpy())
    return walk(torch.arange(CELLS).repeat_interleave(each), torch.tensor(actions), mu)


# %%
# The learner's critic is a table :math:`V`, with one entry for each cell. From a fragment, the
# learner computes a **value target** :math:`v_t` for each step, and moves :math:`V(x_t)` towards
# that number. From here on, "target" on its own means a value target, not the target policy. The
# usual on-policy target is the **n-step return**, which adds up the discounted rewards to the end
# of the fragment, and then bootstraps from the table:
#
# .. math:: v_t = r_t + \gamma\, v_{t+1}, \qquad v_T = V(x_T)
#
# For example, with rewards of 0 and 1, and :math:`V(x_2) = 5`, we get
# :math:`v_1 = 1 + 0.9 \times 5 = 5.5` and :math:`v_0 = 0 + 0.9 \times 5.5 = 4.95`.
#
# The function ``learn`` trains the table with any *estimator*, which is a function such as
# ``n_step`` that computes targets from fragments and the current table. To simplify the analysis,
# ``learn`` uses only the first target of each fragment. A real learner uses all of them.


def n_step(fragment, table):
    target, targets = table[fragment["next_cells"][-1]], []
    for reward in fragment["rewards"].flip(0):
        target = reward + GAMMA * target
        targets.append(target)
    return torch.stack(targets[::-1])


def learn(estimator, mu, seed, updates=600, lr=0.2):
    """Return the table after each update, [updates, CELLS]."""
    rng, tables = np.random.default_rng(seed), [torch.zeros(CELLS).double()]
    for _ in range(updates):
        targets = estimator(sample(mu, rng), tables[-1])[0].view(CELLS, -1).mean(1)
        tables.append(tables[-1] + lr * (targets - tables[-1]))
    return torch.stack(tables[1:])


# %%


# fold: Helpers that train five seeds and plot them
def five_seeds(estimator, mu):
    return torch.stack([learn(estimator, mu, seed) for seed in range(5)])  # [seed, update, cell]


def settled(runs):
    return runs[:, -200:]


def plot_runs(panels):
    _, axes = plt.subplots(1, len(panels), figsize=(7, 3.2), sharey=True)
    for ax, (title, runs) in zip(axes, panels.items(), strict=True):
        ax.plot(runs[:, :, 0].T, color="C0", linewidth=0.8, alpha=0.7)
        ax.axhline(true_values(PI)[0], color="C1", linestyle="--", label=r"true value of $\pi$")
        ax.axhline(true_values(MU)[0], color="C2", linestyle=":", label=r"true value of $\mu$")
        ax.set(title=title, xlabel="updates", ylim=(-1, 12))
    axes[0].set_ylabel("value of the first cell")
    ax.figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    plt.show()


# %%
# We train on fresh data from :math:`\pi` itself, and then on stale data from :math:`\mu`, with five
# seeds each.
#
# .. predict::
#
#    The learner wants the values of :math:`\pi`. On data from :math:`\mu`, will its estimates fail
#    to converge, converge slowly to the right values, or converge to something else?
#
#    .. answer::
#
#       They converge to the values of :math:`\mu`. The n-step return averages the rewards that were
#       actually received, and nothing in it refers to :math:`\pi`.

# alt: Estimates of the first cell's value against updates. On fresh data five seeds settle on
#   the true value of pi. On stale data they settle on the value of mu, near zero.
fresh, stale = five_seeds(n_step, PI), five_seeds(n_step, MU)
plot_runs({"Fresh data": fresh, "Stale data": stale})

assert (settled(fresh).mean(1) - true_values(PI)).abs().max() < 0.2
assert (settled(stale).mean(1) - true_values(MU)).abs().max() < 0.2

# %%
# Each thin line is one seed's estimate of the value of cell 0. On the left, they settle on the true
# value of :math:`\pi`. On the right, they are smooth and agree with each other, but they have
# settled on the value of :math:`\mu`. This error is a **bias**: more data would not remove it.
#
# Importance sampling has too much variance
# -----------------------------------------
# Compared with what :math:`\pi` would do, the data contains too few steps to the right, and too
# many to the left. The standard remedy is **importance sampling**, which weights the return from
# each step by that step's **importance ratio** :math:`w_t`. A step's action affects its own reward
# and everything after it, so the ratio multiplies both:
#
# .. math::
#
#    w_t = \frac{\pi(a_t \mid x_t)}{\mu(a_t \mid x_t)}, \qquad
#    v_t = w_t \,(r_t + \gamma\, v_{t+1})
#
# A step to the right has a ratio of :math:`0.9 / 0.3 = 3`, and a step to the left has a ratio of
# :math:`0.1 / 0.7 = 1/7`. In :lesson:`ppo` we called this ratio :math:`\rho`. Here we follow the
# IMPALA paper, and keep that letter for the clipped ratio below.


def log_ratios(fragment):
    return PI[fragment["actions"]].log() - fragment["log_mu"]


def importance_sampling(fragment, table):
    target, targets = table[fragment["next_cells"][-1]], []
    ratios = log_ratios(fragment).exp()
    for ratio, reward in zip(ratios.flip(0), fragment["rewards"].flip(0), strict=True):
        target = ratio * (reward + GAMMA * target)
        targets.append(target)
    return torch.stack(targets[::-1])


# %%

# fold: Train five seeds with importance sampling, and plot them
# alt: With importance sampling the estimates lie mostly below the true value of pi, with sudden
#   spikes that leave the chart.
weighted = five_seeds(importance_sampling, MU)
plot_runs({"Stale data": stale, "Stale data, importance sampling": weighted})

print(f"highest estimate, fresh data:          {fresh.max():8.1f}")
print(f"highest estimate, importance sampling: {weighted.max():8.1f}")
assert weighted.max() > 2 / (1 - GAMMA)

# %%
# On the right, the estimates are too low most of the time, and occasionally jump off the chart. No
# true value in this corridor can exceed :math:`1 / (1 - \gamma) = 10`, and the highest estimate is
# far above that limit.
#
# The estimator is unbiased, so its mean is exactly the value of :math:`\pi`. The problem is its
# standard deviation, which grows exponentially with :math:`T` because the ratios *multiply*. Our
# fragments have eight steps. Eight steps to the right have a combined ratio of :math:`3^8 = 6561`,
# and :math:`\mu` produces them about once in 15,000 fragments. Most updates contain no such heavily
# weighted fragment, so the estimate is usually too low. When one does arrive, its huge target
# causes a spike.


# fold: Check the mean and the standard deviation exactly, by listing every possible fragment
def every_fragment(mu, length=8):
    actions = torch.tensor(list(itertools.product([0, 1], repeat=length))).T
    return walk(torch.arange(CELLS).repeat_interleave(2**length), actions.repeat(1, CELLS), mu)


def moments(estimator, fragments, table):
    """The mean and the standard deviation of the first target, from each cell."""
    probabilities = fragments["log_mu"].sum(0).exp().view(CELLS, -1)
    targets = estimator(fragments, table)[0].view(CELLS, -1)
    mean = (probabilities * targets).sum(1)
    return mean, (probabilities * (targets - mean[:, None]) ** 2).sum(1).sqrt()


noise = {}
for length in 4, 8, 12:
    mean, deviation = moments(importance_sampling, every_fragment(MU, length), true_values(PI))
    noise[length] = deviation[0]
    assert_close(mean, true_values(PI))

assert noise[12] > 4 * noise[8] > 16 * noise[4]

# %%
# V-trace
# -------
# V-trace makes two changes to importance sampling. First, it applies the ratios to **TD errors**
# instead of whole returns:
#
# .. math:: \delta_t = r_t + \gamma V(x_{t+1}) - V(x_t)
#
# Multiplying a return by a small ratio pulls the target towards zero. V-trace instead adds the
# weighted TD errors to the current estimate :math:`V(x_t)`. A small ratio then only leaves the
# target near that estimate, which does much less harm.
#
# Second, V-trace clips the ratios from above, which gives **truncated importance sampling**. The
# ratio is used in two places, and each has its own clipping threshold, or *clip* for short:
#
# .. math:: \rho_t = \min(\bar\rho,\, w_t), \qquad c_t = \min(\bar c,\, w_t)
#
# :math:`\rho_t` multiplies the TD error of step :math:`t` itself. We call its threshold
# :math:`\bar\rho` the *first clip*. The **trace coefficient** :math:`c_t` controls how much of the
# *later* TD errors is passed back through step :math:`t`, much as :math:`\lambda` does in GAE. We
# call its threshold :math:`\bar c` the *trace clip*. IMPALA sets both to 1.
#
# The target is the current estimate plus a correction :math:`\Delta_t`. We compute the corrections
# backwards, starting from :math:`\Delta_T = 0` at the end of the fragment:
#
# .. math::
#
#    \Delta_t = \rho_t\, \delta_t + \gamma\, c_t\, \Delta_{t+1}, \qquad
#    v_t = V(x_t) + \Delta_t
#
# The policy gradient also needs an **advantage** for each action. V-trace uses the TD error with
# the improved estimate :math:`v_{t+1}` in place of :math:`V(x_{t+1})`, and multiplies it by
# :math:`\rho_t` because the action came from :math:`\mu`:
#
# .. math::
#
#    A_t = \rho_t\, \big(r_t + \gamma\, v_{t+1} - V(x_t)\big)
#    = \rho_t\, (\delta_t + \gamma\, \Delta_{t+1})
#
# Here is an example with two steps. Their ratios are 0.5 and 3, their rewards are 0 and 1, every
# value in the table is 2, and both clips are 1.
#
# #. The clipped ratios are :math:`\rho_0 = c_0 = 0.5` and :math:`\rho_1 = c_1 = 1`.
# #. The TD errors are :math:`\delta_0 = 0 + 1.8 - 2 = -0.2` and
#    :math:`\delta_1 = 1 + 1.8 - 2 = 0.8`.
# #. The last correction is :math:`\Delta_1 = 1 \times 0.8 = 0.8`.
# #. The first is :math:`\Delta_0 = 0.5 \times (-0.2) + 0.9 \times 0.5 \times 0.8 = 0.26`.
# #. The targets are :math:`v_0 = 2.26` and :math:`v_1 = 2.8`.
#
# If the data were on-policy, every ratio would be 1, and the same calculation would give
# :math:`v_0 = 2.52`, which is the n-step return. Our first action was one that :math:`\pi` takes
# only half as often as :math:`\mu`, so the target moved only half as far from 2.
#
# The code follows the equations. It also takes two flags, because real episodes end. After a
# *terminated* step, the next value is 0. After a *truncated* step, which only hit a time limit
# (this has nothing to do with truncating ratios), we still bootstrap. In both cases, the next row
# belongs to another episode, so its correction must not be passed back.


def vtrace(
    log_rhos, rewards, values, next_values, terminated, truncated, *, gamma, rho_clip=1, c_clip=1
):
    ratios = log_rhos.exp()  # w
    rhos = ratios.clamp(max=rho_clip)  # ρ = min(rho_clip, w)
    cs = ratios.clamp(max=c_clip)  # c = min(c_clip, w)
    td_errors = rewards + gamma * next_values * ~terminated - values  # δ = r + γ V(x') - V(x)

    targets, advantages = torch.empty_like(values), torch.empty_like(values)
    correction = torch.zeros_like(values[0])
    for t in reversed(range(len(rewards))):
        later = correction * ~(terminated[t] | truncated[t])  # Δ', within this episode
        correction = rhos[t] * td_errors[t] + gamma * cs[t] * later  # Δ = ρ δ + γ c Δ'
        targets[t] = values[t] + correction  # v = V(x) + Δ
        advantages[t] = rhos[t] * (td_errors[t] + gamma * later)  # A = ρ (δ + γ Δ')
    return targets, advantages


# %%
# We check this function against the worked example. We also compare it with the package's
# :func:`rlfleet.vtrace` on random inputs, in which episodes end in both ways.

# fold: Check the worked example, and compare with the package
ratios, rewards, values = torch.tensor([[0.5, 3], [0, 1], [2, 2]])
never = torch.zeros(2, dtype=torch.bool)
targets, _ = vtrace(ratios.log(), rewards, values, values, never, never, gamma=GAMMA)
print("targets of the worked example:", *(f"{target:.2f}" for target in targets))
assert_close(targets, torch.tensor([2.26, 2.8]))

rng = np.random.default_rng(0)
inputs = *torch.tensor(rng.normal(size=(4, 20, 50))), *torch.tensor(rng.random((2, 20, 50)) < 0.1)
for options in {"gamma": 0.99}, {"gamma": 0.9, "rho_clip": 2.0, "c_clip": 0.5}:
    assert_close(vtrace(*inputs, **options), rlfleet.vtrace(*inputs, **options))

# %%
# Now we learn from the same stale data as before, with both clips at 1.


def vtrace_targets(fragment, table, log_ratios=log_ratios, **clips):
    values, next_values = table[fragment["cells"]], table[fragment["next_cells"]]
    never = torch.zeros_like(values, dtype=torch.bool)
    inputs = log_ratios(fragment), fragment["rewards"], values, next_values, never, never
    return vtrace(*inputs, gamma=GAMMA, **clips)[0]


# %%

# fold: Train five seeds with V-trace, and plot them
# alt: Beside the spikes of importance sampling, the five V-trace runs rise smoothly to one value,
#   between those of mu and pi and nearer to pi.
# thumbnail
clipped = five_seeds(vtrace_targets, MU)
plot_runs({"Importance sampling": weighted, "V-trace": clipped})

assert settled(clipped).std(1).max() < settled(weighted).std(1).min()

# %%
# The spikes have gone, and so has much of the bias. Some bias remains, however: the seeds agree on
# a value that lies between those of :math:`\mu` and :math:`\pi`. We can say exactly what that value
# is.
#
# The first clip decides where you end up
# ---------------------------------------
# Learning stops changing the table, on average, when the expected value of :math:`\rho_t \delta_t`
# is zero in every cell. Such a table is called a **fixed point**. Action :math:`a` appears in the
# data with probability :math:`\mu(a)`, and its TD error is multiplied by
# :math:`\min(\bar\rho, \pi(a) / \mu(a))`. So in the expected value, its TD error has the weight
# :math:`\mu(a) \min(\bar\rho, \pi(a) / \mu(a)) = \min(\bar\rho\,\mu(a), \pi(a))`. Now divide both
# actions' weights by their sum. A weighted sum that was zero is still zero, so the fixed point is
# the same. The weights now add up to 1, so they are the probabilities of a policy,
# :math:`\pi_{\bar\rho}`:
#
# .. math::
#
#    \pi_{\bar\rho}(a) =
#    \frac{\min(\bar\rho\,\mu(a),\, \pi(a))}{\sum_b \min(\bar\rho\,\mu(b),\, \pi(b))}
#
# The expected TD error under a policy is zero in every cell only when the table holds that policy's
# values, so the fixed point is the values of :math:`\pi_{\bar\rho}`. A theorem in the IMPALA paper
# proves that V-trace converges to these values, provided that :math:`\bar c \le \bar\rho`. In our
# corridor, with :math:`\bar\rho = 1`, right contributes :math:`\min(0.3, 0.9) = 0.3` and left
# contributes :math:`\min(0.7, 0.1) = 0.1`. So V-trace evaluates a policy that goes right with a
# probability of :math:`0.3 / 0.4 = 0.75`.


def clipped_policy(mu, rho_clip):
    contributions = torch.minimum(rho_clip * mu, PI)
    return contributions / contributions.sum()


predicted = true_values(clipped_policy(MU, rho_clip=1))
print(f"the theorem's policy goes right with probability {clipped_policy(MU, 1)[1]:.2f}")
print("its value:      ", predicted.numpy().round(2))
print("V-trace learned:", settled(clipped).mean((0, 1)).numpy().round(2))
assert (settled(clipped).mean(1) - predicted).abs().max() < 0.3
assert (true_values(PI) - predicted).min() > 1

# %%
# The learned values match the prediction, apart from sampling noise. The formula shows that the
# first clip sets the bias. With :math:`\bar\rho = 3`, no ratio is clipped, and V-trace learns the
# values of :math:`\pi`. With :math:`\bar\rho` at 1/7 or less, both ratios are clipped to the same
# number, and it learns the values of :math:`\mu`.
#
# For the remaining experiments we remove the sampling noise. A *sweep* replaces every entry of the
# table by its exact expected target, computed over all possible fragments. The folded function
# ``converge`` repeats sweeps, and returns the fixed point, the number of sweeps needed to come
# within 0.01 of it, and the *noise*, which is the standard deviation of a target there.


# fold: Find an estimator's exact fixed point
def converge(estimator, mu):
    """The fixed point, the sweeps to come within 0.01 of it, and the targets' noise there."""
    fragments = every_fragment(mu)
    # Targets are linear in the table, so a sweep is V <- m V + b. Seven tables reveal m and b.
    b = moments(estimator, fragments, torch.zeros(CELLS).double())[0]
    m = torch.stack([moments(estimator, fragments, unit)[0] - b for unit in IDENTITY], dim=1)
    tables, m, b = [np.zeros(CELLS)], m.numpy(), b.numpy()
    while len(tables) < 2 or abs(tables[-1] - tables[-2]).max() > 1e-10:
        tables.append(m @ tables[-1] + b)
        if len(tables) > 10_000:
            raise RuntimeError("The sweeps do not settle. Is c_clip above rho_clip?")
    tables = torch.tensor(np.array(tables))
    sweeps = int(((tables - tables[-1]).abs().amax(1) > 0.01).sum())
    noise = moments(estimator, fragments, tables[-1])[1].mean()
    return {"values": tables[-1], "sweeps": sweeps, "noise": float(noise)}


# %%
# The trace clip sets the speed and the variance
# ----------------------------------------------
# The trace clip :math:`\bar c` does not appear in the formula for :math:`\pi_{\bar\rho}`. At the
# fixed point, the weighted TD errors average to zero in every cell, so it makes no difference how
# much of them is passed back. To see what :math:`\bar c` does change, we set :math:`\bar\rho = 3`,
# which removes the bias, and vary :math:`\bar c`.

# fold: Find the fixed point for five trace clips
by_trace = {}
print("c_clip   value of cell 0   sweeps   noise")
for c_clip in 0, 0.5, 1, 2, 3:
    found = by_trace[c_clip] = converge(partial(vtrace_targets, rho_clip=3, c_clip=c_clip), MU)
    print(f"{c_clip:6} {found['values'][0]:17.6f} {found['sweeps']:8} {found['noise']:7.2f}")
    assert_close(found["values"], true_values(PI), atol=1e-6, rtol=0)

for low, high in itertools.pairwise(by_trace.values()):
    assert high["sweeps"] < low["sweeps"] and high["noise"] > low["noise"]
assert by_trace[3]["noise"] > 10 * by_trace[1]["noise"]

# %%
# The value is the same in every row. A higher :math:`\bar c` needs fewer sweeps, because each
# target carries information about rewards from further ahead. It also has more noise. Look at how
# quickly the noise grows above :math:`\bar c = 1`. Up to that point a product of trace coefficients
# can only shrink, and beyond it the product can grow exponentially.
#
# You may wonder why IMPALA does not use a large :math:`\bar\rho` to remove the bias. That works in
# the corridor, where no ratio exceeds 3. A neural network, though, can give a rare action a ratio
# in the thousands, which would produce an enormous gradient. And in a healthy run, :math:`\mu` is
# only a few updates old, so the ratios are near 1 and clipping adds little bias.
#
# Try it
# ------
# How much the clips matter depends on how different the two policies are. We define the *policy
# gap* as the difference between their probabilities of going right, which has been
# :math:`0.9 - 0.3 = 0.6` so far. The code below finds the fixed point for many combinations of the
# gap and the two clips, and checks the theorem on each. We measure the bias as the distance from
# the fixed point to the values of :math:`\pi`, averaged over the cells.

# fold: Compute every combination, and plot the bias and the noise
GAPS, CLIPS = [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8], [0.25, 0.5, 1, 1.5, 2, 3, 10]
grid = {}
for gap, rho_clip, c_clip in itertools.product(GAPS, CLIPS, [0, *CLIPS]):
    if c_clip <= rho_clip:
        mu = going_right(0.9 - gap)
        found = converge(partial(vtrace_targets, rho_clip=rho_clip, c_clip=c_clip), mu)
        assert_close(found["values"], true_values(clipped_policy(mu, rho_clip)), atol=1e-6, rtol=0)
        grid[gap, rho_clip, c_clip] = found

explorer = {
    "pi": true_values(PI),
    "mu": [true_values(going_right(0.9 - gap)) for gap in GAPS],
    "gaps": GAPS,
    "results": [{"setting": setting, **found} for setting, found in grid.items()],
}

# alt: Bias and noise against the policy gap, for clips of 1, 2 and 10. At wide gaps clips of
#   1 and 2 have much bias and little noise, and clips of 10 have no bias and far more noise.
_, (left, right) = plt.subplots(1, 2, figsize=(7, 3.2))
for clip, style in (1, "o-"), (2, "s--"), (10, "^:"):
    results = [grid[gap, clip, clip] for gap in GAPS]
    bias = [(true_values(PI) - found["values"]).mean() for found in results]
    left.plot(GAPS, bias, style, label=rf"$\bar\rho = \bar c$ = {clip}")
    right.semilogy(GAPS, [found["noise"] for found in results], style)
left.set(xlabel="policy gap", ylabel="mean error of the values", title="Bias")
right.set(xlabel="policy gap", ylabel="standard deviation", title="Noise")
left.figure.legend(loc="outside lower center", ncols=3)
plt.show()

# %%
# .. interactive:: vtrace.js
#    :data: explorer
#
#    In the interactive figure, the dots are the values that V-trace learns. Move the slider of the
#    first clip, and the dots move between the values of the two policies. Move the trace clip, and
#    only the noise bars and the number of sweeps change. The theorem requires
#    :math:`\bar c \le \bar\rho`, so if you move one of these sliders past the other, the other
#    moves too.
#
# With no gap, clips of 1 or more make no difference. As the gap widens, low clips give more bias,
# and high clips give more noise. With clips of 1, the noise even falls as the gap widens. That is
# no gain: most sampled actions then have ratios far below 1, which shrink their TD errors, so a
# target stays close to the current value. It varies less because it corrects less, and convergence
# takes more sweeps.
#
# At a gap of 0.6 or more, every combination that we computed is worse than on-policy data in at
# least one of bias, noise and number of sweeps. V-trace makes stale data usable, but it is still
# worth keeping the policy lag small.

# fold: Check these claims against every combination
best = grid[0, 1, 1]
assert grid[0.7, 1, 1]["noise"] < best["noise"] and grid[0.7, 1, 1]["sweeps"] > best["sweeps"]
for (gap, _, _), found in grid.items():
    biased = (true_values(PI) - found["values"]).mean() > 0.01
    assert gap < 0.6 or biased or found["noise"] > best["noise"] or found["sweeps"] > best["sweeps"]

# %%
# The advantages improve a policy
# -------------------------------
# So far :math:`\pi` has been fixed, and we have used only the value targets. Now we let the policy
# learn, which makes this a complete off-policy actor-critic. The policy starts as :math:`\mu`. Each
# update moves the table towards the targets, and takes a gradient ascent step on the mean of
# :math:`A_t \log \pi(a_t)`. To simulate policy lag, we keep a queue of past policies, and sample
# with the one from ``lag`` updates ago.


# fold: An actor-critic whose worker acts with an old policy
def improve(lag, seed, updates=150):
    """Return the policy's true value in cell 0 after each update."""
    rng, table, logits = np.random.default_rng(seed), torch.zeros(CELLS).double(), MU.log()
    policies, curve = deque([MU], maxlen=lag + 1), []
    for _ in range(updates):
        fragment = sample(policies[0], rng)
        log_pi = logits.requires_grad_().log_softmax(0)[fragment["actions"]]
        log_rhos = log_pi.detach() - fragment["log_mu"]
        never = torch.zeros_like(log_rhos, dtype=torch.bool)  # no episode ends
        values = table[fragment["cells"]], table[fragment["next_cells"]]
        inputs = log_rhos, fragment["rewards"], *values, never, never
        targets, advantages = vtrace(*inputs, gamma=GAMMA)

        table = table + 0.2 * (targets[0].view(CELLS, -1).mean(1) - table)
        (gradient,) = torch.autograd.grad((advantages * log_pi).mean(), logits)
        logits = logits.detach() + 0.5 * gradient
        policies.append(logits.softmax(0))
        curve.append(true_values(policies[-1])[0])
    return torch.stack(curve)


# %%
# We compare a lag of 0 with a lag of 50, and judge each policy by its exact value, which the
# learner never sees.

# fold: Train five seeds at each lag, and plot them
# alt: The true value of the policy against updates, for five seeds at each of two lags. All rise
#   from near zero to near the value of always going right. With a lag of 50 they rise later.
optimum = true_values(going_right(1.0))[0]
curves = {lag: torch.stack([improve(lag, seed) for seed in range(5)]) for lag in (0, 50)}
_, ax = plt.subplots(figsize=(7, 3.2))
for (lag, runs), colour in zip(curves.items(), ["C0", "C1"], strict=True):
    ax.plot(runs.T, color=colour, linewidth=0.8)[0].set_label(f"lag {lag}")
ax.axhline(optimum, color="grey", linestyle="--", label="always right")
ax.set(xlabel="updates", ylabel="true value of the first cell")
ax.legend(loc="lower right")
plt.show()

assert all((runs[:, -1] > 0.9 * optimum).all() for runs in curves.values())
assert curves[50].mean() < curves[0].mean()

# %%
# Every seed learns to go right, and approaches the dashed line of the optimal policy. With a lag of
# 50, the first 50 updates all use data from the initial policy, which mostly goes left. Learning is
# slower, because the clip reduces the contribution of the rare steps to the right. The advantages
# still favour going right, so the policy gets there in the end. Do not expect a lag of 50 to be so
# harmless elsewhere. What V-trace has to correct is the gap between the two policies, and not the
# number of updates. Here the policy has one probability to learn, and going right stays the better
# action however far it moves. In harder tasks, the best direction changes as the policy learns, and
# stale data keeps pushing it in the old direction.
#
# The bug: V-trace that does nothing
# ----------------------------------
# V-trace needs two log-probabilities for each action, one under :math:`\pi` and one under
# :math:`\mu`. The learner has to run its network over the fragment anyway, so it is tempting to
# take *both* from that forward pass, and not send any from the worker. A replay buffer that
# refreshes its stored log-probabilities makes the same mistake.
#
# .. predict::
#
#    Suppose that ``log_mu`` is recomputed with the learner's current policy. Which values does
#    V-trace learn? Would a test with no policy lag notice?
#
#    .. answer::
#
#       Every ratio becomes 1, so V-trace reduces to the n-step return, and learns the values of
#       :math:`\mu`. With no lag, the true ratios are 1 as well, so such a test passes.


def recomputed_log_ratios(fragment):
    log_mu = PI[fragment["actions"]].log()  # the bug: this is the learner's policy
    return PI[fragment["actions"]].log() - log_mu


broken = partial(vtrace_targets, log_ratios=recomputed_log_ratios)
for gap in 0, 0.2, 0.6:
    mu = going_right(0.9 - gap)
    good, bad = converge(vtrace_targets, mu)["values"], converge(broken, mu)["values"]
    print(f"gap {gap:.1f}: correct {good[0]:.2f}, with the bug {bad[0]:.2f}")
    assert_close(bad, true_values(mu), atol=1e-6, rtol=0)

# %%
# Each row shows the learned value of cell 0. With no gap, the bug has no effect, and it does more
# damage as the gap grows. In a real system, this means code that works in one process and gets
# worse as you add workers, with no error and no NaN.
#
# To find the cause, look at the importance ratios. On stale data, they should be spread on both
# sides of 1.

fragment = sample(MU, np.random.default_rng(0))
for function in log_ratios, recomputed_log_ratios:
    ratios = function(fragment).exp()
    print(f"{function.__name__:22} from {ratios.min():.2f} to {ratios.max():.2f}")
assert not recomputed_log_ratios(fragment).any()

# %%
# Ratios of exactly 1 on stale data show that the policy is being compared with itself. The fix is
# what our worker already does: record each log-probability when the action is taken, send it with
# the fragment, and never recompute it.
#
# The test that keeps it fixed
# ----------------------------
# The usual test of V-trace checks that it equals the n-step return on on-policy data. That test is
# worth keeping, but every ratio in it is 1, so it cannot detect a wrong ratio. We add a second
# test, which uses off-policy data and compares the fixed point with the theorem.


def test_fresh_data_gives_the_n_step_return(estimator):
    fragment, table = sample(PI, np.random.default_rng(0)), torch.arange(CELLS).double()
    assert_close(estimator(fragment, table), n_step(fragment, table))


def test_stale_data_gives_the_value_of_the_clipped_policy(estimator):
    expected = true_values(clipped_policy(MU, rho_clip=1))
    assert_close(converge(estimator, MU)["values"], expected, atol=1e-6, rtol=0)


# %%
# We run both tests on the correct code, on our bug, and on another common bug, which inverts the
# ratio to :math:`\mu / \pi`.


# fold: Run both tests on the three estimators
def passes(test, estimator):
    try:
        test(estimator)
    except AssertionError:
        return False
    return True


inverted = partial(vtrace_targets, log_ratios=lambda fragment: -log_ratios(fragment))
estimators = {"correct": vtrace_targets, "recomputed": broken, "inverted": inverted}
print(f"{'':12} fresh test   stale test")
for name, estimator in estimators.items():
    on_fresh = passes(test_fresh_data_gives_the_n_step_return, estimator)
    on_stale = passes(test_stale_data_gives_the_value_of_the_clipped_policy, estimator)
    print(f"{name:12} {'passes' if on_fresh else 'FAILS':12} {'passes' if on_stale else 'FAILS'}")
    assert on_fresh and on_stale == (name == "correct")

# %%
# All three estimators pass the test on fresh data. Only the test on stale data tells the correct
# code from the bugs.
#
# Recap
# -----
# - With policy lag, the data comes from a **behaviour policy** :math:`\mu`, and uncorrected targets
#   give the values of :math:`\mu` instead of those of the **target policy** :math:`\pi`.
# - **Importance sampling** removes that bias, but its variance grows exponentially with the length
#   of the fragment.
# - **V-trace** applies clipped ratios to TD errors. :math:`\bar\rho` decides which policy's values
#   it learns, and :math:`\bar c` trades the speed of convergence against variance.
# - The behaviour policy's log-probabilities must be recorded when it acts, and an off-policy
#   correction must be tested on off-policy data.
#
# Questions
# ---------
# .. question::
#
#    :math:`\mu` goes right with a probability of 0.8, and :math:`\pi` with a probability of 0.9.
#    With :math:`\bar\rho = 1`, which policy does V-trace evaluate?
#
#    .. answer::
#
#       Right contributes :math:`\min(0.8, 0.9) = 0.8`, and left contributes
#       :math:`\min(0.2, 0.1) = 0.1`. The policy goes right with a probability of
#       :math:`0.8 / 0.9 = 0.89`, so with a small gap there is very little bias.
#
# .. question::
#
#    PPO also clips an importance ratio. How does its clip differ from V-trace's?
#
#    .. answer::
#
#       PPO differentiates through the ratio, and clips it to limit how far the *policy moves*.
#       V-trace treats the ratio as a constant, and clips it, from above only, to limit the
#       *variance* of its targets and advantages.
#
# .. question::
#
#    Can V-trace learn the value of an action that :math:`\mu` never takes?
#
#    .. answer::
#
#       No. Importance ratios can only reweight actions that appear in the data. If
#       :math:`\mu(a) = 0`, then :math:`\pi_{\bar\rho}(a) = 0` for every :math:`\bar\rho`.
#
# Exercises
# ---------
# .. exercise:: V-trace as the paper defines it
#    :difficulty: medium
#    :minutes: 15
#
#    The paper defines the target as a sum, from which our recursion follows. For a fragment in
#    which no episode ends, it is
#
#    .. math::
#
#       v_s = V(x_s) + \sum_{t=s}^{T-1} \gamma^{t-s}\, (c_s\, c_{s+1} \cdots c_{t-1})\,
#       \rho_t\, \delta_t
#
#    Write ``paper_targets`` from this formula. ``ratios`` holds the unclipped ratios, and both it
#    and ``rewards`` have the shape ``[T]``. ``values`` has the shape ``[T + 1]``, and ends with
#    :math:`V(x_T)`. Return the :math:`T` targets.


@exercise
def check_targets(paper_targets):
    for length, rho_clip, c_clip, hint in [
        (1, 1, 1, "With one step, the target is V(x) plus the TD error times the clipped ratio."),
        (3, 9, 9, "The product of traces stops before step t, and is 1 when t = s."),
        (4, 2, 0.8, "Each TD error gets its own rho, and the c of each step before it."),
    ]:
        ratios = torch.tensor([3.0, 0.5, 1.5, 2.5])[:length]
        rewards, values = torch.arange(1.0, length + 1), torch.arange(length + 1.0) ** 2
        never, clips = rewards < 0, {"rho_clip": rho_clip, "c_clip": c_clip}
        inputs = ratios.log(), rewards, values[:-1], values[1:], never, never
        given = {"ratios": ratios, "rewards": rewards, "values": values, "gamma": GAMMA, **clips}
        expected = vtrace(*inputs, gamma=GAMMA, **clips)[0]
        expect(paper_targets(*given.values()), expected, given=given, hint=hint)


# %%


def paper_targets(ratios, rewards, values, gamma, rho_clip, c_clip):
    raise NotImplementedError


check_targets(paper_targets)

# %%
# .. solution::
#
#    The sum takes on the order of :math:`T^2` operations, whereas the recursion takes :math:`T`. It
#    does show why :math:`\bar c` controls the variance: the trace coefficients are the only ratios
#    that are multiplied together.


def paper_targets(ratios, rewards, values, gamma, rho_clip, c_clip):
    rhos, cs = ratios.clamp(max=rho_clip), ratios.clamp(max=c_clip)
    td_errors = rewards + gamma * values[1:] - values[:-1]
    targets = values[:-1].clone()
    for s in range(len(rewards)):
        for t in range(s, len(rewards)):
            targets[s] += gamma ** (t - s) * cs[s:t].prod() * rhos[t] * td_errors[t]
    return targets


check_targets(paper_targets)

# wrong: one clip for both jobs
check_targets.assert_rejects(lambda *inputs: paper_targets(*inputs[:5], inputs[4]))
check_targets.assert_rejects(lambda *inputs: paper_targets(*inputs[:4], inputs[5], inputs[4]))
check_targets.assert_rejects(lambda *inputs: paper_targets(*inputs) - inputs[2][:-1])

# %%
# .. exercise:: A bug that both tests miss
#    :difficulty: medium
#    :minutes: 10
#
#    The estimator ``swapped`` exchanges the two clips. It passes both of our tests, because they
#    leave both clips at 1. Write ``test_clips(estimator)``, which passes for ``vtrace_targets`` and
#    raises an ``AssertionError`` for ``swapped``.


def swapped(fragment, table, rho_clip=1, c_clip=1):
    return vtrace_targets(fragment, table, rho_clip=c_clip, c_clip=rho_clip)


assert passes(test_fresh_data_gives_the_n_step_return, swapped)
assert passes(test_stale_data_gives_the_value_of_the_clipped_policy, swapped)

# %%


@exercise
def check_test(test):
    for estimator, verdict, hint in [
        (vtrace_targets, "passes", "Compare with the value of the clipped policy, not of pi."),
        (swapped, "fails", "With equal clips the two are the same function."),
    ]:
        got = "passes" if passes(test, estimator) else "fails"
        expect(got, verdict, given=f"your test, run on {estimator.__name__}", hint=hint)


# %%


def test_clips(estimator):
    raise NotImplementedError


check_test(test_clips)

# %%
# .. solution::
#
#    Give the two clips different values, and check that the fixed point is the one that
#    :math:`\bar\rho` predicts.


def test_clips(estimator):
    found = converge(partial(estimator, rho_clip=2, c_clip=1), MU)
    assert_close(found["values"], true_values(clipped_policy(MU, rho_clip=2)), atol=1e-6, rtol=0)


check_test(test_clips)

# wrong: leaves the clips equal
check_test.assert_rejects(test_stale_data_gives_the_value_of_the_clipped_policy)

# %%
# Further reading
# ---------------
# - Espeholt et al. (2018), `IMPALA <https://arxiv.org/abs/1802.01561>`_, introduces V-trace and
#   proves the theorem. The proof covers a table of values and two fixed policies, as in this
#   lesson. It gives no guarantee for a neural network.
# - Munos et al. (2016), `Safe and Efficient Off-Policy Reinforcement Learning
#   <https://arxiv.org/abs/1606.02647>`_, introduces Retrace, which clips the trace coefficients in
#   the same way to learn action values.
# - `V-trace in rlax <https://github.com/google-deepmind/rlax/blob/master/rlax/_src/vtrace.py>`_
#   is a short version in JAX, with a "leaky" variant that mixes clipped and unclipped ratios.
# - Next, :lesson:`training_iteration` uses V-trace with real workers. :lesson:`episode_boundaries`
#   explains the terminated and truncated flags in detail.
