r"""
Action masks
============

What should an agent do when most of its actions are illegal? We compare a penalty with an action
mask, and then find out what happens when the worker applies the mask and the learner does not.

.. objectives::

   - Mask a softmax policy, and say what the mask does to its gradient.
   - Explain why a penalty for illegal actions works worse as the number of actions grows.
   - Detect a missing or misplaced mask by checking the importance ratios before any update.
   - Give an environment's mask to the package's PPO or IMPALA.

.. prerequisites::

   You need the importance ratio and the clipped objective from :lesson:`ppo`. Everything here runs
   in one process.

.. diagram:: The mask is part of the policy, so it must reach the learner too.
   :alt: The environment gives the worker an observation and a mask. The worker sends each
      environment step to the learner together with its mask.

   Environment: knows the rules
   Worker: samples a legal action
   *Learner: needs the same mask

   Environment -> Worker: observation, mask
   Worker -> Learner: step, mask
"""

# %%
# A task with many illegal actions
# --------------------------------
# In many tasks, the available actions depend on the state. A chess piece cannot move onto a piece
# of its own side, and a scheduler cannot assign a machine that is already in use. A policy network
# has a fixed number of outputs, so some of them stand for **illegal actions**, which the literature
# also calls *invalid actions*.
#
# Our example is a dispatcher. A job arrives from one of four districts, and the agent sends one of
# :math:`N` drivers to it. Only four drivers are free, and they are chosen at random for each job.
# Each driver earns a fixed reward between 0 and 1 in each district, and the agent has to discover
# these rewards. Sending a busy driver is illegal, and earns a **penalty**, a reward of −1.
#
# An episode is a single job, so it has one environment step. A task of this kind is called a
# **contextual bandit**. The observation contains the district and a flag for each driver that says
# whether the driver is free. So even an agent without a mask has all the information that it needs
# to learn to avoid busy drivers.

# fold: Imports
import math
from typing import NamedTuple

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.testing import assert_close

import rlfleet
from rlfleet.models.networks import mlp
from rlfleet.testing import exercise, expect

rlfleet.plots.use_style()
torch.set_num_threads(1)

# %%

DISTRICTS, FREE = 4, 4
PAY = torch.rand(DISTRICTS, 128, generator=torch.Generator().manual_seed(0))


def jobs(count, drivers):
    """Return observations, masks that are true for free drivers, and every action's reward."""
    districts = torch.randint(DISTRICTS, (count,))
    free = torch.rand(count, drivers).topk(FREE).indices
    masks = torch.zeros(count, drivers, dtype=torch.bool).scatter(1, free, True)
    observations = torch.cat([torch.eye(DISTRICTS)[districts], masks], 1)
    return observations, masks, PAY[districts, :drivers].where(masks, -1)


# %%
# What a mask does
# ----------------
# A policy over discrete actions produces one score :math:`z_a`, called a **logit**, for each action
# :math:`a`. The softmax function turns the logits into probabilities. An **action mask** is a
# vector with :math:`m_a = 1` for each legal action and :math:`m_a = 0` for each illegal one. The
# masked policy :math:`\pi_m` is a softmax over the legal actions only:
#
# .. math:: \pi_m(a) = \frac{m_a\, e^{z_a}}{\sum_b m_b\, e^{z_b}}
#
# For example, four equal logits give each action a probability of 0.25. With the mask (1, 0, 1, 0),
# the probabilities become (0.5, 0, 0.5, 0). In code, we replace each illegal logit with
# :math:`-\infty` before the softmax, because :math:`e^{-\infty} = 0`. Setting the logit to 0 would
# not work, because :math:`e^0 = 1`, so the action would keep a positive probability.
#
# The masked policy is an ordinary probability distribution, so the policy gradient needs no
# correction, provided that we differentiate :math:`\log \pi_m`. When action :math:`a` was taken,
# the gradient with respect to the logit of an action :math:`b` is
#
# .. math:: \frac{\partial \log \pi_m(a)}{\partial z_b} = [a = b] - \pi_m(b)
#
# where :math:`[a = b]` is 1 for the action that was taken, and 0 for the others. An illegal action
# is never taken and has a probability of 0, so its logit receives no gradient. In our example,
# taking the first action should give the gradient (0.5, 0, −0.5, 0).


def masked(logits, masks):
    return logits.masked_fill(~masks, -math.inf).log_softmax(-1)


def unmasked(logits, masks):
    return logits.log_softmax(-1)


logits = torch.zeros(4, requires_grad=True)
log_probs = masked(logits, torch.tensor([True, False, True, False]))
log_probs[0].backward()

print("probabilities:        ", log_probs.exp().tolist())
print("gradient of action 0: ", logits.grad.tolist())
assert_close(logits.grad, torch.tensor([0.5, 0, -0.5, 0]))

# %%
# A small PPO
# -----------
# We write PPO in two halves, as it would run in a distributed system. The *worker* samples actions
# and stores their log-probabilities. The *learner* later recomputes those log-probabilities to form
# the importance ratios. The arguments ``worker`` and ``learner`` are each either ``masked`` or
# ``unmasked``, so that we can choose separately which side applies the mask.


class Batch(NamedTuple):
    observations: torch.Tensor  # [B, DISTRICTS + drivers]
    masks: torch.Tensor  # [B, drivers]
    actions: torch.Tensor  # [B, 1]
    log_probs: torch.Tensor  # [B, 1]
    rewards: torch.Tensor  # [B, 1]


@torch.no_grad()
def sample(net, drivers, worker, count=256):
    observations, masks, rewards = jobs(count, drivers)
    log_probs = worker(net(observations), masks)
    actions = log_probs.exp().multinomial(1)
    chosen = log_probs.gather(1, actions), rewards.gather(1, actions)
    return Batch(observations, masks, actions, *chosen)


def ratios(net, batch, learner):
    """Return each action's probability on the learner, divided by that on the worker."""
    log_probs = learner(net(batch.observations), batch.masks).gather(1, batch.actions)
    return (log_probs - batch.log_probs).exp()


# %%
# The learner trains for four epochs on each batch, with the clipped objective. Because an episode
# has only one step, we simplify PPO by leaving out the critic. The advantage is the reward,
# normalised over the batch. The function ``mlp`` builds linear layers with tanh between them.


def new_network(drivers):
    return mlp([DISTRICTS + drivers, 64, drivers], last_gain=0.01)


def train(seed, drivers, worker, learner, iterations=80):
    torch.manual_seed(seed)
    net, history = new_network(drivers), []
    optimizer = torch.optim.Adam(net.parameters(), lr=3e-3, fused=True)
    for _ in range(iterations):
        batch = sample(net, drivers, worker)
        advantages = (batch.rewards - batch.rewards.mean()) / (batch.rewards.std() + 1e-8)
        for _ in range(4):
            ratio = ratios(net, batch, learner)
            gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            optimizer.zero_grad()
            (-gain.mean()).backward()
            optimizer.step()
        history.append(batch.rewards.mean().item())
    return net, history


# %%
# A penalty compared with a mask
# ------------------------------
# We train four seeds with the penalty alone and four with the mask, for fleets of 8, 32 and 128
# drivers. Every run sees the same number of jobs. As reference points, we also compute the mean
# reward of always choosing the best free driver, and of choosing a free driver at random.
#
# With 128 drivers, only 4 of an unmasked policy's 128 actions, or about 3%, are legal.


# fold: Train and evaluate both methods at each fleet size
def score(net, drivers, worker):
    """Return the mean reward and the fraction of illegal actions, on new jobs."""
    rewards = sample(net, drivers, worker, count=4000).rewards
    return rewards.mean().item(), (rewards == -1).float().mean().item()


SEEDS, SIZES = range(4), [8, 32, 128]
METHODS = {"mask": masked, "penalty": unmasked}

runs, scores, best, random_reward = {}, {}, {}, {}
for size in SIZES:
    for name, method in METHODS.items():
        runs[name, size] = [train(seed, size, method, method) for seed in SEEDS]
        scores[name, size] = np.array([score(net, size, method) for net, _ in runs[name, size]])
    _, masks, rewards = jobs(20_000, size)
    best[size], random_reward[size] = rewards.amax(1).mean().item(), rewards[masks].mean().item()

# %%

# fold: Plot the reward and the fraction of illegal actions
# alt: Two panels against the number of drivers. With a mask, the reward stays near the best
#   possible and no action is illegal. With a penalty, the reward falls below that of a random free
#   driver as the fleet grows, and the fraction of illegal actions rises.
# thumbnail
fig, (left, right) = plt.subplots(1, 2, figsize=(6.4, 3.6), sharex=True)
for i, name in enumerate(METHODS):
    table = np.array([scores[name, size] for size in SIZES])
    for ax, values in (left, table[..., 0]), (right, table[..., 1]):
        ax.plot(SIZES, np.median(values, 1), color=f"C{i}", label=name)
        ax.plot(SIZES, values, ".", color=f"C{i}")
    print(f"{name:8} reward with {SIZES} drivers:", np.median(table[..., 0], 1).round(2))
left.plot(SIZES, list(best.values()), "k--", linewidth=1, label="best free driver")
left.plot(SIZES, list(random_reward.values()), "k:", linewidth=1, label="random free driver")
left.set(xscale="log", xlabel="drivers", ylabel="mean reward")
right.set(xlabel="drivers", ylabel="fraction of illegal actions")
left.set_xticks(SIZES, SIZES)
left.minorticks_off()
fig.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=2)
plt.show()

for size in SIZES:
    assert scores["mask", size][:, 0].min() > best[size] - 0.1
    assert scores["mask", size][:, 1].max() == 0
assert scores["penalty", 8][:, 0].min() > best[8] - 0.1
assert scores["penalty", 128][:, 0].max() < random_reward[128] - 0.2

# %%
# Each dot is one seed, and the lines join the medians. With 8 drivers, the penalty does nearly as
# well as the mask. As the fleet grows, the masked policy stays close to the best possible reward,
# while the penalised policy gets worse. With 128 drivers, the penalised policy is below the dotted
# line, which marks the reward of a random free driver.
#
# The right panel shows the main reason for that low reward. With 128 drivers, many of the penalised
# policy's actions are still illegal. An illegal action tells the agent only that one driver was
# busy, and says nothing about which free driver earns the most. More training would help, but much
# of that training would be spent on learning a rule that we already know. Even then, a penalty only
# makes an illegal action unlikely, whereas a mask makes it impossible.
#
# The failure: a mask on the worker only
# --------------------------------------
# Here is a common way to get masking half right. An illegal action crashes the simulator, so
# someone adds a mask to the code that samples actions. The crashes stop, and nobody changes the
# loss.
#
# .. predict::
#
#    The worker now takes only legal actions, and the learner computes its log-probabilities without
#    the mask. Will training raise an error, fail to learn, or work?
#
#    .. answer::
#
#       Training raises no error, and the policy improves, but it ends with a lower reward than in
#       the correct run. This makes the bug easy to mistake for poor hyperparameters.

worker_only = [train(seed, 128, worker=masked, learner=unmasked) for seed in SEEDS]

# %%

# fold: Plot both learning curves, and compare the final rewards
# alt: Reward against jobs, with 128 drivers. With the mask on both sides, it climbs towards the
#   best possible. With the mask on the worker only, it rises at first, then slows and ends lower.
groups = {"mask on both sides": runs["mask", 128], "on the worker only": worker_only}
curves = {
    name: [[{"env_steps": 256 * i, "return_mean": r} for i, r in enumerate(h)] for _, h in seeds]
    for name, seeds in groups.items()
}
ax = rlfleet.plots.learning_curve(curves, goal=best[128])
ax.set(xlabel="jobs", ylabel="mean reward of a batch")
plt.show()

broken_scores = np.array([score(net, 128, masked) for net, _ in worker_only])
print("Final reward of each seed")
print("mask on both sides:", scores["mask", 128][:, 0].round(2))
print("on the worker only:", broken_scores[:, 0].round(2))
assert broken_scores[:, 1].max() == 0
assert (
    random_reward[128] + 0.05 < broken_scores[:, 0].mean() < scores["mask", 128][:, 0].mean() - 0.04
)

# %%
# Each line is the median of four seeds, and the band is their range. The dashed line is the reward
# of the best free driver. The broken runs take no illegal action, and they do improve. Without the
# correct runs beside them, nothing in this figure would suggest a bug.
#
# Finding the cause
# -----------------
# PPO has an invariant that we can check. At the start of the first epoch, the learner has the same
# parameters as the worker that sampled the batch. So **before any update, every importance ratio
# must be 1**. Let us print the ratios of an untrained network.

for size in SIZES:
    net = new_network(size)
    batch = sample(net, size, worker=masked)
    found = ratios(net, batch, learner=unmasked)
    print(f"{size:3} drivers: ratios from {found.min():.3f} to {found.max():.3f}")

    legal_probability = (net(batch.observations).softmax(1) * batch.masks).sum(1, keepdim=True)
    assert_close(found, legal_probability)
    assert found.max() < 0.8

# %%
# The ratios are close to :math:`4 / N`, and nowhere near 1. To compute the probability of action
# :math:`a`, both sides start from :math:`e^{z_a}`. However, the learner's unmasked policy
# :math:`\pi` divides this number by a sum over all actions, and the worker's masked policy divides
# it by a sum over the legal ones. In the ratio :math:`\rho`, the factor :math:`e^{z_a}` cancels:
#
# .. math:: \rho = \frac{\pi(a)}{\pi_m(a)} = \frac{\sum_b m_b\, e^{z_b}}{\sum_b e^{z_b}}
#
# This is the total probability that the unmasked policy gives to legal actions, and it does not
# depend on which action was taken. With 128 equal logits, the worker computes 1/4 and the learner
# computes 1/128, so the ratio is about 0.03.
#
# Recall that the clipped objective is flat, and so has no gradient, when the advantage is negative
# and the ratio is below 0.8. Normally, such a ratio means that earlier updates have already made a
# bad action much less likely. Here, every ratio is below 0.8 before the first update. Let us count
# how many environment steps still have a gradient, separately for good actions (positive advantage)
# and bad actions (negative advantage).


def fraction_with_gradient(learner):
    """Return the fraction for positive advantages, and the fraction for negative ones."""
    net = new_network(128)
    batch = sample(net, 128, masked)
    advantages = batch.rewards - batch.rewards.mean()
    ratio = ratios(net, batch, learner).detach().requires_grad_()
    torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum().backward()
    has_gradient = (ratio.grad != 0).float()
    return has_gradient[advantages > 0].mean().item(), has_gradient[advantages < 0].mean().item()


print("Steps that have a gradient")
for learner in masked, unmasked:
    good, bad = fraction_with_gradient(learner)
    print(f"{learner.__name__:8}: good actions {good:4.0%}, bad actions {bad:4.0%}")
assert fraction_with_gradient(masked) == (1, 1) and fraction_with_gradient(unmasked) == (1, 0)

# %%
# At the start of training, the broken learner ignores every action that was worse than average. It
# learns only from the good actions, and even their gradient is wrong. The correct update for a good
# action lowers only the logits of the other free drivers. The broken update also lowers the logits
# of the busy drivers, who could not have been chosen.
#
# The same bug harms IMPALA in a different way. IMPALA corrects for data from an older policy with
# :lesson:`V-trace <vtrace>`, which weights each step's temporal-difference error by its importance
# ratio. Ratios far below 1 shrink these errors, as if fresh data came from a very different policy.
#
# The fix, and its test
# ---------------------
# The fix is to store each mask with its environment step, and to apply it again on the learner. Be
# careful about *which* mask you store. After ``env.step``, the environment reports the mask of the
# next observation, and storing that one is an off-by-one error. The invariant gives us a test that
# catches both a missing mask and an off-by-one mask, and that needs no training. Below,
# ``one_step_late`` imitates the off-by-one error by giving each job the mask of the next job.


def agrees(worker, learner):
    net = new_network(32)
    batch = sample(net, 32, worker)
    return bool((ratios(net, batch, learner) - 1).abs().max() < 1e-5)


def one_step_late(logits, masks):
    return masked(logits, masks.roll(-1, dims=0))


assert not agrees(masked, unmasked)
assert not agrees(masked, one_step_late)
assert agrees(masked, masked)

# %%
# Masks in the package
# --------------------
# To use a mask with the package, have the environment supply it under the key ``"action_mask"``,
# either in ``info`` or in a dict observation. Here is our task as a Gymnasium environment. It
# raises an error for an illegal action. Its observation is only the district, because a driver's
# reward does not depend on who else is free. The network can learn one ranking of the drivers for
# each district, and the mask then removes the busy ones.


class Dispatch(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(DISTRICTS), gym.spaces.Discrete(128)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.district, self.free = self.np_random.integers(DISTRICTS), np.zeros(128, bool)
        self.free[self.np_random.choice(128, FREE, replace=False)] = True
        return self.district, {"action_mask": self.free}

    def step(self, action):
        if not self.free[action]:
            raise ValueError(f"Driver {action} is busy.")
        return self.district, PAY[self.district, action].item(), True, False, {}


# %%
# With :setting:`action_mask` turned on, PPO and IMPALA store each mask with its step, and apply it
# on both sides. We train PPO, and then sample a fragment, a short sequence of consecutive steps, to
# confirm that our ``masked`` function reproduces the log-probabilities that the package's worker st
# ored. The fragment's last observation has no action yet, so ``obs[:-1]`` leaves it out.

with rlfleet.PPO(Dispatch, action_mask=True, workers=0, seed=0, lr=3e-3) as algo:
    algo.train(max_steps=10_000, progress=False)
    reward = algo.evaluate(episodes=500)["return_mean"]
    steps = algo.to_device(algo.workers.map("sample", [(8,)])[0].steps)
    logits, _ = algo.network(steps.obs[:-1].flatten())

ours = masked(logits.view(8, -1, 128), steps.extras["mask"]).gather(2, steps.actions[..., None])
assert_close(ours[..., 0], steps.log_probs)

print(f"greedy policy: {reward:.2f}, best free driver: {best[128]:.2f}")
assert reward > best[128] - 0.1

# %%
# You can apply the ratio test to a run of your own without reading its batches. With a learning
# rate of 0, the parameters never change. The diagnostic ``kl`` in the
# :doc:`result </reference/results>` estimates the Kullback-Leibler (KL) divergence between the
# worker's policy and the learner's. If every ratio is 1, then ``kl`` is 0, apart from rounding
# error.

for algorithm in rlfleet.PPO, rlfleet.IMPALA:
    with algorithm(Dispatch, action_mask=True, workers=0, seed=0, lr=0) as algo:
        assert algo.training_iteration()["diagnostics"]["kl"] < 1e-8

# %%
# Finally, remember that a masked policy has never been trained to avoid illegal actions. It still
# needs its mask in evaluation and in deployment, so call ``policy.act(observation, mask=...)``.
# :doc:`/reference/memory_and_masks` lists the forms that a mask can take.
#
# Recap
# -----
# - An **action mask** sets the logits of illegal actions to :math:`-\infty`. Those actions are
#   never sampled, and their logits receive no gradient.
# - A **penalty** makes the agent learn the rules from experience, which costs more as the fraction
#   of legal actions falls.
# - The mask is part of the policy. The worker, the learner and the deployed policy must all apply
#   it.
# - While the worker and the learner have the same parameters, every importance ratio must be 1. Any
#   other value means that the two sides are computing different policies.
#
# Questions
# ---------
# .. question::
#
#    An unmasked policy has the probabilities (0.1, 0.6, 0.3), and the second action is illegal.
#    What is the masked policy? What ratio would a learner without the mask compute?
#
#    .. answer::
#
#       The legal actions have a total probability of 0.4, so the masked policy is (0.25, 0, 0.75).
#       The ratio is 0.4 for either legal action, since 0.1 / 0.25 = 0.3 / 0.75 = 0.4.
#
# .. question::
#
#    Instead of masking, a worker samples from the unmasked policy again and again until it gets a
#    legal action. Both sides use the unmasked log-probability. Does the ratio test pass, and is the
#    gradient correct?
#
#    .. answer::
#
#       The test passes, but the gradient is wrong. Resampling draws actions from :math:`\pi_m`,
#       while the loss differentiates :math:`\log \pi`. The test shows only that the two sides
#       agree. The stored probability must also be the one with which the action was really drawn.
#
# .. question::
#
#    When is a penalty the better choice?
#
#    .. answer::
#
#       Use a penalty when you cannot tell in advance which actions are illegal, or when the mask
#       will not be available in deployment. It is also the right tool for an action that is allowed
#       but costly, because the agent can then weigh the cost against the benefit.
#
# Exercises
# ---------
# .. exercise:: Mask an action with two parts
#    :difficulty: medium
#    :minutes: 15
#
#    Suppose that an action consists of a driver and a vehicle, which are chosen independently.
#    ``sizes`` lists the number of choices for each part, such as ``[3, 2]``. ``logits`` and
#    ``masks`` have the shape ``[B, sum(sizes)]``, with the parts concatenated. ``actions`` has the
#    shape ``[B, len(sizes)]``, and each part counts its choices from 0. Write
#    ``joint_log_prob(logits, masks, actions, sizes)``, which returns the log-probability of each
#    whole action, ``[B]``.
#
#    .. hint:: ``logits.split(sizes, 1)`` gives one tensor for each part.


@exercise
def check_joint_log_prob(joint_log_prob):
    logits = torch.tensor([[1.0, 2, 5, 1, 3], [1, 1, 2, 4, 4]]).log()
    actions = torch.tensor([[1, 1], [2, 0]])
    separate = "Each part has its own softmax, and the probabilities of the parts multiply."
    before = "Apply the mask before the softmax."
    for masks, probabilities, hint in [
        ([[1] * 5] * 2, [2 / 8 * 3 / 4, 2 / 4 * 4 / 8], separate),
        ([[1, 1, 0, 1, 1], [1, 0, 1, 1, 0]], [2 / 3 * 3 / 4, 2 / 3], before),
    ]:
        masks = torch.tensor(masks).bool()
        given = {"exp(logits)": logits.exp(), "masks": masks, "actions": actions, "sizes": [3, 2]}
        got = joint_log_prob(logits, masks, actions, [3, 2])
        expect(got, torch.tensor(probabilities).log(), given=given, hint=hint)


# %%


def joint_log_prob(logits, masks, actions, sizes):
    raise NotImplementedError


check_joint_log_prob(joint_log_prob)

# %%
# .. solution::
#
#    The probabilities of independent choices multiply, so their logarithms add. A mask of this form
#    cannot forbid one particular pair of a driver and a vehicle. If you need that, make each pair a
#    separate action.


def joint_log_prob(logits, masks, actions, sizes):
    parts = zip(logits.split(sizes, 1), masks.split(sizes, 1), actions.T, strict=True)
    return sum(masked(z, m).gather(1, a[:, None])[:, 0] for z, m, a in parts)


check_joint_log_prob(joint_log_prob)

# wrong: one softmax over both parts, or no mask
check_joint_log_prob.assert_rejects(
    lambda z, m, a, sizes: masked(z, m).gather(1, a + torch.tensor([0, sizes[0]])).sum(1)
)
check_joint_log_prob.assert_rejects(lambda z, m, a, sizes: joint_log_prob(z, m | True, a, sizes))
check_joint_log_prob.assert_rejects(lambda z, m, a, sizes: joint_log_prob(z, m, a, sizes) / 2)
check_joint_log_prob.assert_rejects(lambda z, m, a, sizes: joint_log_prob(z, m, a, sizes).sum())

# %%
# .. exercise:: An entropy bonus that is not NaN
#    :difficulty: medium
#    :minutes: 10
#
#    The entropy bonus from :lesson:`ppo` needs :math:`-\sum_a \pi_m(a) \log \pi_m(a)`. For an
#    illegal action, that term is :math:`0 \times -\infty`, which is NaN in floating-point
#    arithmetic. Write ``entropy(logits, masks)``. Both arguments have the shape ``[B, actions]``.
#    Return one entropy for each row, ``[B]``, with the correct value and the correct gradient.
#
#    .. hint:: ``tensor.where(masks, 0)`` replaces the entries of the illegal actions with 0.


@exercise
def check_entropy(entropy):
    logits = torch.tensor([[1.0, 9, 3, 2], [2, 2, 2, 2], [5, 1, 1, 7]]).log().requires_grad_()
    masks = torch.tensor([[1, 0, 1, 0], [1, 1, 1, 1], [0, 0, 1, 0]]).bool()
    given = {"exp(logits)": logits.exp().detach(), "masks": masks}
    got = torch.as_tensor(entropy(logits, masks))
    expect(got.shape, (3,), given=given, hint="Return one entropy for each row.")
    hint = "Only the legal actions count, and their probabilities add up to 1 in each row."
    wanted = [math.log(4) - 0.75 * math.log(3), math.log(4), 0.0]
    expect(got.detach(), wanted, given=given, hint=hint)
    expect(got.requires_grad, True, given=given, hint="The result must have a gradient.")
    slope = 3 / 16 * math.log(3)
    wanted = [[slope, 0, -slope, 0], [0.0] * 4, [0.0] * 4]
    hint = "This is the gradient. A NaN that you remove after the product is still in the gradient."
    expect(torch.autograd.grad(got.sum(), logits)[0], wanted, given=given, hint=hint)


# %%


def entropy(logits, masks):
    raise NotImplementedError


check_entropy(entropy)

# %%
# .. solution::
#
#    Replace each infinite log-probability with 0 *before* multiplying. If you replace the NaN after
#    multiplying, the entropy is correct, but its gradient is still NaN. Masking with a large
#    negative number, such as :math:`-10^{30}`, also works. Its drawback is that a state with no
#    legal action then silently gives a uniform policy over the illegal actions.


def entropy(logits, masks):
    log_probs = masked(logits, masks)
    return -(log_probs.exp() * log_probs.where(masks, 0)).sum(1)


check_entropy(entropy)

# wrong: ignores the mask, cleans up after the product, reduces over the batch, or detaches
check_entropy.assert_rejects(lambda z, m: entropy(z, m | True))
check_entropy.assert_rejects(lambda z, m: -(masked(z, m).exp() * masked(z, m)).nansum(1))
check_entropy.assert_rejects(lambda z, m: entropy(z, m).sum(0, keepdim=True))
check_entropy.assert_rejects(lambda z, m: entropy(z, m).mean().expand(len(z)))
check_entropy.assert_rejects(lambda z, m: entropy(z, m[:1].expand_as(m)))
check_entropy.assert_rejects(lambda z, m: entropy(z, m).detach())

# %%
# Further reading
# ---------------
# - Huang and Ontañón (2020), `A Closer Look at Invalid Action Masking in Policy Gradient Algorithms
#   <https://arxiv.org/abs/2006.14171>`_, justify masking in theory, and test it in a strategy game
#   as the number of illegal actions grows.
# - :lesson:`recurrent_policies` uses the same ratio test to find a lost hidden state.
# - Next, :lesson:`your_own_algorithm` builds a new algorithm on the package's workers.
