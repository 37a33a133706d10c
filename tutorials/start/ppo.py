r"""
Proximal policy optimisation
============================

How can we take many gradient steps on one batch without ruining the policy? We reuse a batch with
importance sampling, watch training collapse, and prevent the collapse with PPO's clipped objective.

.. objectives::

   - Tell on-policy data from off-policy data, and correct the latter with importance sampling.
   - Implement the clipped surrogate objective of PPO, and say when it has no gradient.
   - Diagnose an update with the KL divergence and the entropy.
   - Explain what an entropy bonus and a KL penalty do to a policy.

.. prerequisites::

   You need the policy gradient from :lesson:`policy_gradients`, and advantages and the CartPole
   agent from :lesson:`actor_critic`. Everything here runs in one process.

.. diagram:: PPO makes several passes over each batch before it collects the next.
   :alt: The old policy plays a batch. In each epoch, the batch goes into the clipped objective,
      whose gradient updates the current policy. The current policy then becomes the old policy for
      the next batch.

   Old policy: fixed for this batch | . | Batch: actions, advantages
   Current policy | . | *Clipped objective

   Old policy -> Batch: plays
   Batch -> Clipped objective: each epoch
   Clipped objective -> Current policy: gradient
   Current policy --> Old policy: next batch
"""

# %%
# On-policy and off-policy data
# -----------------------------
# The actor-critic of the previous lesson took one gradient step on each batch, and then threw the
# batch away. Environment steps are often the most expensive part of RL, so we would like to make
# several passes over a batch. Each pass is called an **epoch**.
#
# The difficulty is that the policy gradient is an expectation over the actions of the *current*
# policy. Data that the current policy collected is **on-policy**. After one gradient step the
# policy has changed, so the batch now comes from a different policy, and is **off-policy**. It
# contains too many of some actions, and too few of others.
#
# Importance sampling
# -------------------
# **Importance sampling** estimates an expectation under one distribution from samples of another.
# Here a sample is one environment step, in which the agent took action :math:`a_t` in state
# :math:`x_t`. We multiply each sample by its **importance ratio**, the probability of the action
# under the current policy :math:`\pi_\theta` divided by its probability under the policy
# :math:`\pi_\text{old}` that collected it:
#
# .. math:: \rho_t = \frac{\pi_\theta(a_t \mid x_t)}{\pi_\text{old}(a_t \mid x_t)}
#
# For example, suppose that pushing right has an advantage of 1, and pushing left has an advantage
# of −1. The old policy chose each half of the time, and the current policy chooses right 80% of the
# time, so its expected advantage is :math:`0.8 - 0.2 = 0.6`. A plain mean over the old data gives
# 0. The ratios are :math:`0.8 / 0.5 = 1.6` for right and :math:`0.2 / 0.5 = 0.4` for left. With
# them, the old data gives :math:`0.5 \times 1.6 - 0.5 \times 0.4 = 0.6`, which is correct.
#
# Weighting the advantage of every sample in a batch by its ratio gives the **surrogate objective**,
# which we maximise:
#
# .. math:: L(\theta) = \mathbb{E}_t \big[ \rho_t\, A_t \big]
#
# Here :math:`\mathbb{E}_t` is the mean over the batch, and the advantages :math:`A_t` are computed
# once, before the first epoch. Since :math:`\nabla \rho = \rho\, \nabla \log \pi_\theta`, and
# :math:`\rho = 1` in the first epoch, the first gradient is
# :math:`\mathbb{E}_t [A_t\, \nabla \log \pi_\theta(a_t \mid x_t)]`, which is the ordinary policy
# gradient.
#
# It is called a surrogate because it only stands in for the improvement in return. The ratio
# corrects the choice of actions, but the states and the advantages still belong to the old policy.
# The surrogate is therefore accurate only while the two policies are close. The PPO paper writes
# the ratio as :math:`r_t(\theta)`; we keep :math:`r_t` for the reward.

# fold: Imports
import gymnasium
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import rlfleet
from rlfleet.algorithms.ppo import Samples
from rlfleet.testing import exercise, expect

rlfleet.plots.use_style()
torch.set_num_threads(1)

# %%

# fold: The networks, play, prepare and descend, from the previous lesson
GAMMA, LAM, EPISODES, LIMIT = 0.98, 0.95, 8, 200
TYPICAL = np.float32([2, 1, 0.1, 1])  # typical sizes of the four observations


def network(outputs):
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, outputs))


@torch.no_grad()
def play(actor, rng):
    envs = gymnasium.make_vec("CartPole-v1", EPISODES, max_episode_steps=LIMIT)
    obs, valid, rows = envs.reset(seed=int(rng.integers(2**31)))[0], np.ones(EPISODES, bool), []
    while valid.any():
        right = actor(torch.from_numpy(obs / TYPICAL)).softmax(1)[:, 1].numpy()
        actions = (rng.random(EPISODES) < right).astype(int)
        next_obs, rewards, terminated, truncated, _ = envs.step(actions)
        rows.append(
            (obs / TYPICAL, actions, rewards, next_obs / TYPICAL, terminated, truncated, valid)
        )
        obs, valid = next_obs, valid & ~(terminated | truncated)
    return [torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)]


@torch.no_grad()
def prepare(critic, obs, actions, rewards, next_obs, terminated, truncated, valid):
    """Return observations, actions, advantages and value targets, with one row for each step."""
    values = critic(obs)[..., 0], critic(next_obs)[..., 0]
    inputs = rewards * (1 - GAMMA), *values, terminated, truncated
    targets, advantages = rlfleet.gae(*inputs, gamma=GAMMA, lam=LAM)
    advantages = advantages[valid]
    advantages = (advantages - advantages.mean()) / advantages.std()
    return obs[valid], actions[valid], advantages, targets[valid]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


# %%
# Here is the CartPole agent with that objective. An iteration plays eight episodes of at most 200
# steps, trains the critic, and then takes one gradient step on the actor for each epoch. We compute
# each ratio as the exponential of a difference of log-probabilities, which is numerically safer
# than dividing probabilities.


def unclipped(ratios, advantages):
    return ratios * advantages


class Agent:
    def __init__(self, seed, epochs, objective):
        torch.manual_seed(seed)
        self.actor, self.critic, self.rng = network(2), network(1), np.random.default_rng(seed)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), lr=0.005, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), lr=0.03, fused=True)
        self.epochs, self.objective = epochs, objective

    def iteration(self):
        obs, actions, advantages, targets = prepare(self.critic, *play(self.actor, self.rng))
        for _ in range(5):
            descend(self.critic_optimizer, (self.critic(obs)[:, 0] - targets).square().mean())
        old = self.actor(obs).log_softmax(1).detach()
        for _ in range(self.epochs):
            ratios = (self.actor(obs).log_softmax(1) - old).gather(1, actions[:, None])[:, 0].exp()
            descend(self.actor_optimizer, -self.objective(ratios, advantages).mean())
        new = self.actor(obs).log_softmax(1).detach()
        return {"return": len(obs) / EPISODES, **diagnose(old, new)}


# %%
# KL divergence and entropy
# -------------------------
# The last line of ``iteration`` records two diagnostics. The **Kullback-Leibler (KL) divergence**
# measures how far the iteration moved the policy. It is 0 if nothing changed, and positive
# otherwise:
#
# .. math:: \mathrm{KL}(\pi_\text{old} \,\|\, \pi_\theta) = \sum_a \pi_\text{old}(a \mid x) \log
#    \frac{\pi_\text{old}(a \mid x)}{\pi_\theta(a \mid x)}
#
# The **entropy** measures how random the policy is, and so how much it still explores:
#
# .. math:: H(\pi_\theta) = -\sum_a \pi_\theta(a \mid x) \log \pi_\theta(a \mid x)
#
# We average both over the states of the batch. To get a sense of their scale, start from
# probabilities of (0.5, 0.5), whose entropy is :math:`\log 2 = 0.69`. Moving to (0.6, 0.4) gives a
# KL divergence of 0.02 and an entropy of 0.67. Moving to (0.99, 0.01) gives a KL divergence of 1.6
# and an entropy of 0.06.


def diagnose(old, new):
    """``old`` and ``new`` are the log-probabilities of both actions, [N, 2]."""
    kl, entropy = (old.exp() * (old - new)).sum(1), -(new.exp() * new).sum(1)
    return {"kl": float(kl.mean()), "entropy": float(entropy.mean())}


# %%


# fold: Train several seeds, and plot the results
def train(epochs, objective, seeds=range(8), iterations=12):
    """Return an array [seed, iteration] for each key of the results."""
    agents = [Agent(seed, epochs, objective) for seed in seeds]
    results = [[agent.iteration() for _ in range(iterations)] for agent in agents]
    return {key: np.array([[r[key] for r in run] for run in results]) for key in results[0][0]}


def plot(runs, *keys):
    labels = {"return": "mean return", "kl": "KL divergence per batch", "entropy": "entropy"}
    fig, axes = plt.subplots(1, len(keys), figsize=(7, 3.4), squeeze=False)
    for ax, key in zip(axes[0], keys, strict=True):
        for name, found in runs.items():
            color = {"1 epoch": "C2", "50 epochs": "C3"}.get(name, "C0")
            ax.plot(found[key].T, color=color, lw=1.2, alpha=0.8)[0].set_label(name)
        ax.set(xlabel="batches", ylabel=labels[key], xticks=range(0, 12, 2))
        if key == "kl":
            ax.set(yscale="log", ylim=(1e-4, 10))
    fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    plt.show()


# %%
# The failure: many epochs, and no limit
# --------------------------------------
# We train eight seeds for twelve batches, first with one epoch on each batch, and then with fifty.
#
# .. predict::
#
#    Fifty epochs take fifty times as many gradient steps on the same amount of data, and the
#    importance ratio corrects for the change in the policy. What will the learning curves look
#    like?
#
#    .. answer::
#
#       Many of them rise much faster at first, and then collapse. Some fall below the return of a
#       random policy.

one_epoch, fifty_epochs = train(1, unclipped), train(50, unclipped)

# %%

# fold: Plot the returns, and measure each seed's largest drop
# alt: Mean return against batches. With one epoch, the seeds improve slowly. With fifty, most rise
#   quickly and then fall far back.
runs = {"1 epoch": one_epoch, "50 epochs": fifty_epochs}
plot(runs, "return")

returns = fifty_epochs["return"]
drops = (1 - returns / np.maximum.accumulate(returns, axis=1)).max(1)
print("With 50 epochs, for each seed:")
print("largest drop: ", *(f"{drop:4.0%}" for drop in drops))
print("lowest return:", *(f"{lowest:4.0f}" for lowest in returns.min(1)))
assert one_epoch["return"][:, -1].mean() > 1.5 * one_epoch["return"][:, 0].mean()
assert returns[:, :4].max() > 2 * one_epoch["return"][:, :4].max()
assert np.median(drops) > 0.4
assert returns[:, -3:].mean() > one_epoch["return"][:, -3:].mean()

# %%
# Each line is one seed. With one epoch, the return is noisy and improves slowly on average. With
# fifty epochs, a seed can reach a high return within a few batches, but a single batch can then
# undo the progress. A drop is how far a seed's return has fallen below its best return so far, as a
# percentage of that best. The output shows the largest drop of each seed. A random policy earns
# about 22, and a return near 9 is what you get by always pushing the same way. Despite the drops,
# the fifty-epoch runs end higher on average than the one-epoch runs, which learn very slowly. The
# failure of the fifty-epoch runs is that they do not keep what they have learned. No error was
# raised, so we turn to the diagnostics for the cause.

# fold: Plot the KL divergence and the entropy
# alt: On the left, the KL divergence of each batch on a log scale. The first is over a hundred
#   times larger with fifty epochs than with one. On the right, the entropy is far lower with fifty
#   epochs.
plot(runs, "kl", "entropy")

assert np.median(fifty_epochs["kl"][:, 0]) > 100 * np.median(one_epoch["kl"][:, 0])
assert np.median(fifty_epochs["entropy"][:, -1]) < 0.25 < 0.5 < one_epoch["entropy"].min()

# %%
# On the left, the KL divergence of the first batch is typically over a hundred times larger with
# fifty epochs than with one. On the right, the entropy is already low after that first batch, and
# it stays low. This loss of randomness is known as **entropy collapse**. A policy that has become
# almost deterministic gets almost no gradient, so its KL divergence can then be very small too.
#
# The policy moves so far because :math:`\rho A` is linear in the probability of the action. The
# objective therefore keeps pushing that probability towards 1 if the advantage is positive, and
# towards 0 if it is negative. But the advantages are noisy estimates from only eight episodes, and
# they describe the old policy. Fifty epochs fit that noise, far outside the region where the
# surrogate is accurate. In supervised learning, the next batch would repair the damage. In RL, the
# damaged policy *collects* the next batch, and if it no longer tries the other action, it may never
# recover.
#
# The clipped objective
# ---------------------
# We need to keep the new policy close to the old one, within what is called a **trust region**.
# **Proximal policy optimisation** (PPO) does this by removing the incentive to move far. Its
# **clipped surrogate objective** is
#
# .. math:: L^\text{clip} = \mathbb{E}_t \Big[ \min\big(\rho_t A_t,\; \operatorname{clip}(\rho_t,\,
#    1 - \epsilon,\, 1 + \epsilon)\, A_t\big) \Big]
#
# The function clip limits the ratio to the interval from :math:`1 - \epsilon` to
# :math:`1 + \epsilon`. The hyperparameter :math:`\epsilon` is the **clip range**, and 0.2 is the
# usual value. The minimum then takes the more pessimistic of the clipped and unclipped terms.


def clipped(ratios, advantages, epsilon=0.2):
    return torch.min(ratios * advantages, ratios.clamp(1 - epsilon, 1 + epsilon) * advantages)


# %%

# fold: Plot the objective of one step against its ratio
# alt: The objective against the importance ratio. For a positive advantage, it rises and becomes
#   flat above a ratio of 1.2. For a negative advantage, it is flat below 0.8 and falls after that.
# thumbnail
fig, axes = plt.subplots(1, 2, figsize=(7, 3.2))
grid = torch.linspace(0.4, 1.6, 121)
for ax, advantage in zip(axes, (1, -1), strict=True):
    ax.axvspan(0.8, 1.2, color="grey", alpha=0.15, lw=0)
    ax.plot(grid, unclipped(grid, advantage), "C3--", lw=1.2, label="unclipped")
    ax.plot(grid, clipped(grid, advantage), "C0", label="clipped")
    ax.plot(1, advantage, "C0o")
    ax.set(title=f"advantage {advantage:+}", xlabel="importance ratio ρ")
    ax.set_xticks([0.4, 0.8, 1, 1.2, 1.6])
axes[0].set_ylabel("objective")
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2)
plt.show()

# %%
# The figure shows the objective of one sample, and the grey band marks the ratios from
# :math:`1 - \epsilon` to :math:`1 + \epsilon`. Every ratio starts at the dot, where
# :math:`\rho = 1`, and gradient ascent pushes it in the direction in which the solid line rises.
# Where that line is flat, the sample contributes no gradient. On the left, a good action is made
# more probable until its ratio reaches 1.2. On the right, a bad action is made less probable until
# its ratio reaches 0.8.
#
# Notice that each line is flat on one side only. With :math:`A = 1` and :math:`\rho = 1.5`, the
# objective is :math:`\min(1.5, 1.2) = 1.2`, a constant. With :math:`A = -1` and the same ratio, it
# is :math:`\min(-1.5, -1.2) = -1.5`, the unclipped term. In that case a bad action has become
# *more* probable, and the gradient is still there to correct it.
#
# Now we repeat the fifty epochs with the clipped objective, and change nothing else.

with_clip = train(50, clipped)

# %%

# fold: Plot the runs, and compare their final returns
# alt: On the left, mean return against batches. With the clip, every seed rises and ends high. On
#   the right, the KL divergence of each batch stays below 0.1 with the clip.
plot({"50 epochs": fifty_epochs, "PPO (50 epochs, clipped)": with_clip}, "return", "kl")

final = {
    name: found["return"][:, -3:].mean(1) for name, found in (runs | {"PPO": with_clip}).items()
}
print("Return in the last three batches:")
for name, returns in final.items():
    print(f"{name:10} mean {returns.mean():3.0f}, worst seed {returns.min():3.0f}")
assert final["PPO"].min() > 100 and with_clip["kl"].max() < 0.1
assert final["PPO"].mean() > max(2 * final["1 epoch"].mean(), 1.2 * final["50 epochs"].mean())

# %%
# With the clip (the row PPO in the output), every seed ends above 100, and no batch moves the
# policy by a KL divergence of as much as 0.1. From the same number of batches, PPO also reaches
# more than twice the mean return of training with one epoch.
#
# The test that keeps it fixed
# ----------------------------
# A test does not have to wait for a collapse. It can train on one batch for far too many epochs,
# and measure how far the policy moved. We test the KL divergence and not the ratios, because the
# clip is not a hard limit on them. One network computes the probabilities for all samples, so an
# update from the samples that still have a gradient can push the ratios of the other samples beyond
# the clip range.


def stays_close(objective):
    return train(200, objective, seeds=range(3), iterations=1)["kl"].max() < 0.1


assert stays_close(clipped)
assert not stays_close(unclipped)

# %%
# The entropy bonus and the KL penalty
# ------------------------------------
# So far, we have only measured the entropy and the KL divergence. Either can also be added to the
# objective. An **entropy bonus**, :math:`+\,c_H H(\pi_\theta)`, rewards the policy for staying
# random, and the coefficient :math:`c_H` sets its strength. The clip limits the change from one
# batch, but many small changes can still add up to a policy that has stopped exploring, and the
# bonus works against that.
#
# A **KL penalty**, :math:`-\,\beta\, \mathrm{KL}(\pi_\text{old} \,\|\, \pi_\theta)`, penalises
# moving away from the old policy, with a strength set by the coefficient :math:`\beta`. The PPO
# paper studies it as an alternative to the clip. Language-model training often uses a similar
# penalty towards a fixed reference model, as :lesson:`grpo` shows.
#
# The figure adds each of these terms to the unclipped surrogate objective, for a single state with
# two actions. The old policy chose the better action with a probability of 0.3, and that action's
# advantage is higher by 1. The coefficients are much larger than usual, to make their effect
# visible.

# fold: Plot the objective with each extra term
# alt: The objective against the probability of the better action. With no extra term, the maximum
#   is at 1. A larger entropy bonus moves it towards 0.5, and a larger KL penalty moves it towards
#   the old probability of 0.3.
p = np.linspace(0.001, 0.999, 999)
entropy = -(p * np.log(p) + (1 - p) * np.log(1 - p))
kl = 0.3 * np.log(0.3 / p) + 0.7 * np.log(0.7 / (1 - p))
fig, axes = plt.subplots(1, 2, figsize=(7, 3.6))
panels = [("Entropy bonus", entropy, 0.5, (-0.5, 2.1)), ("KL penalty", -kl, 0.3, (-1, 1))]
for ax, (title, term, anchor, limits) in zip(axes, panels, strict=True):
    peaks = []
    for coefficient in 0, 0.5, 2:
        objective = p - 0.3 + coefficient * term
        peaks.append(objective.argmax())
        ax.plot(p, objective, marker="o", markevery=peaks[-1:], label=f"coefficient {coefficient}")
    ax.axvline(anchor, color="grey", linestyle=":")
    ax.set(title=title, xlabel="probability of the better action", ylim=limits)
    assert p[peaks[0]] > p[peaks[1]] > p[peaks[2]] > anchor
axes[0].set_ylabel("objective")
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
plt.show()

# %%
# A dot marks the maximum of each curve. With a coefficient of 0, the best policy is deterministic.
# The entropy bonus pulls the maximum towards the uniform policy, at 0.5. The KL penalty pulls it
# towards the old policy, at 0.3.
#
# PPO in the package
# ------------------
# The complete PPO loss has three terms. It is minimised, so the two that we want to increase have a
# minus sign:
#
# .. math:: \text{loss} = -L^\text{clip} + c_V\, \mathbb{E}_t \big[ (V(x_t) - v_t)^2 \big] - c_H\,
#    \mathbb{E}_t \big[ H(\pi_\theta) \big]
#
# The middle term trains the critic: it is the squared error between the predicted value
# :math:`V(x_t)` and the value target :math:`v_t`. In :class:`rlfleet.PPO`, :math:`c_V` is
# :setting:`value_coef`, :math:`c_H` is :setting:`entropy_coef`, and :math:`\epsilon` is
# :setting:`clip`. The package has no KL penalty. Like the algorithm in the paper, it collects a
# fixed number of steps from several environments, and in each epoch it splits the batch into
# smaller **minibatches** and takes one gradient step on each. Our whole episodes and fifty
# full-batch epochs were simplifications; the package's default is five epochs. Let us check that
# its loss matches the equation.

with rlfleet.PPO("CartPole-v1", workers=0, clip=0.2, value_coef=0.5, entropy_coef=0.01) as algo:
    obs, actions = torch.randn(64, 4), torch.randint(2, (64,))
    advantages, targets = torch.randn(2, 64)
    logits, values = algo.network(obs)
    policy = torch.distributions.Categorical(logits=logits)
    old_log_probs = policy.log_prob(actions).detach() + 0.3 * torch.randn(64)
    theirs = algo.loss(Samples(obs, actions, old_log_probs, targets, advantages))

policy_loss = -clipped((policy.log_prob(actions) - old_log_probs).exp(), advantages).mean()
value_loss = (values.flatten() - targets).square().mean()
assert_close(policy_loss, theirs["policy"])
assert_close(policy_loss + 0.5 * value_loss - 0.01 * policy.entropy().mean(), theirs["total"])

# %%
# In your own runs, watch ``result["diagnostics"]["kl"]`` and ``result["losses"]["entropy"]``. If
# the KL divergence is large and the entropy drops at the same time, lower the learning rate or the
# number of epochs.
#
# Recap
# -----
# - After one gradient step, a batch is **off-policy**. The **importance ratio** corrects for the
#   changed action probabilities.
# - The **surrogate objective** is accurate only near the old policy. Maximising it without a limit
#   fits noise, and can destroy the policy.
# - PPO's **clip** removes a sample's gradient once its ratio has moved by :math:`\epsilon` in the
#   direction that its advantage favours.
# - The **KL divergence** measures how far the policy moved, and the **entropy** measures how much
#   it still explores.
#
# Questions
# ---------
# .. question::
#
#    What does the clip change if you take exactly one gradient step on each batch?
#
#    .. answer::
#
#       Nothing. Every ratio is 1 at that step, so the gradient is the ordinary policy gradient.
#
# .. question::
#
#    After its first gradient step on a batch, PPO is training on off-policy data. Why is it called
#    an on-policy algorithm?
#
#    .. answer::
#
#       It uses only data from the most recent policy, stays close to that policy, and then discards
#       the data. It is not designed to learn from the data of much older or unrelated policies.
#
# Exercises
# ---------
# .. exercise:: Which steps still have a gradient?
#    :difficulty: medium
#    :minutes: 10
#
#    Without calling ``clipped``, write ``has_gradient(ratios, advantages, epsilon)``. The first two
#    arguments have the shape ``[N]``, and no advantage is 0. Return a Boolean tensor that is true
#    for each environment step that contributes to the gradient of the clipped objective.


@exercise
def check_has_gradient(has_gradient):
    ratios = torch.tensor([0.5, 0.85, 1.15, 1.5] * 2, requires_grad=True)
    advantages = torch.tensor([1.0] * 4 + [-2.0] * 4)
    for epsilon in 0.2, 0.1:
        (slopes,) = torch.autograd.grad(clipped(ratios, advantages, epsilon).sum(), ratios)
        given = {"ratios": ratios.detach(), "advantages": advantages, "epsilon": epsilon}
        hint = "The objective is flat on one side only, which depends on the sign of the advantage."
        expect(has_gradient(*given.values()), slopes != 0, given=given, hint=hint)


# %%


def has_gradient(ratios, advantages, epsilon):
    raise NotImplementedError


check_has_gradient(has_gradient)

# %%
# .. solution::
#
#    Multiplying by the sign of the advantage measures how far the ratio has moved in the favoured
#    direction.


def has_gradient(ratios, advantages, epsilon):
    return advantages.sign() * (ratios - 1) < epsilon


check_has_gradient(has_gradient)

# wrong: clips both sides, ignores the sign, uses the advantage's size, or ignores epsilon
check_has_gradient.assert_rejects(lambda ratios, _, epsilon: (ratios - 1).abs() < epsilon)
check_has_gradient.assert_rejects(lambda ratios, _, epsilon: ratios < 1 + epsilon)
check_has_gradient.assert_rejects(lambda ratios, a, epsilon: a * (ratios - 1) < epsilon)
check_has_gradient.assert_rejects(lambda ratios, a, _: has_gradient(ratios, a, 0.2))

# %%
# .. exercise:: Estimate the KL divergence from samples
#    :difficulty: medium
#    :minutes: 10
#
#    A batch usually stores only the log-probability of the action that was taken, so the sum in
#    ``diagnose`` is not available. That sum is the expectation of :math:`-\log \rho` under the old
#    policy, so the mean of :math:`-\log \rho` over the batch is an unbiased estimate of the KL
#    divergence. However, single terms can be negative. Write
#    ``kl_terms(old_log_probs, log_probs)``, which returns one term for each step, ``[N]``. The
#    terms must have the same expectation under the old policy, and must never be negative.
#
#    .. hint:: Under the old policy, the expected ratio is 1. So you can add :math:`\rho - 1`
#       without changing the mean.


@exercise
def check_kl(kl_terms):
    for old, new in ([0.5, 0.5], [0.9, 0.1]), ([0.2, 0.3, 0.5], [0.6, 0.3, 0.1]):
        old, new = torch.tensor(old), torch.tensor(new)
        given = {"old_log_probs": old.log(), "log_probs": new.log()}
        terms = torch.as_tensor(kl_terms(*given.values()))
        expect(terms.shape, old.shape, given=given, hint="Return one term for each step.")
        hint = "Add a quantity whose expectation is 0, and which makes up for the negative terms."
        expect(terms, "no negative term", ok=terms.min() > -1e-6, given=given, hint=hint)
        hint = "This is the mean under the old policy. The ratio is new divided by old."
        expect((old * terms).sum(), (old * (old / new).log()).sum(), given=given, hint=hint)


# %%


def kl_terms(old_log_probs, log_probs):
    raise NotImplementedError


check_kl(kl_terms)

# %%
# .. solution::
#
#    Since :math:`\log \rho \le \rho - 1`, the term :math:`\rho - 1 - \log \rho` is never negative.
#    This is known as the **k3 estimator**, and it is what the package reports as ``kl``.


def kl_terms(old_log_probs, log_probs):
    log_ratios = log_probs - old_log_probs
    return log_ratios.exp() - 1 - log_ratios


check_kl(kl_terms)

# wrong: the plain estimate, the inverted ratio, a biased square, or a mean
check_kl.assert_rejects(lambda old, new: old - new)
check_kl.assert_rejects(lambda old, new: kl_terms(new, old))
check_kl.assert_rejects(lambda old, new: (old - new).square() / 2)
check_kl.assert_rejects(lambda old, new: kl_terms(old, new).mean())

# %%
# Further reading
# ---------------
# - Schulman et al. (2017), `Proximal Policy Optimization Algorithms
#   <https://arxiv.org/abs/1707.06347>`_, introduces the clipped objective, and compares it with a
#   KL penalty.
# - Next, :lesson:`agent_and_observers` spreads training over several processes. :lesson:`vtrace`
#   uses importance ratios for data that is already off-policy when it arrives, and
#   :lesson:`throughput_and_sample_efficiency` asks how many epochs are worth their time.
