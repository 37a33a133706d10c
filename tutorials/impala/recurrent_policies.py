r"""
Recurrent policies
==================

How do you train a policy with memory, when its episodes reach the learner in short fragments? We
build a recurrent policy, and then see what happens when its hidden state is lost, never reset, or
out of date.

.. objectives::

   - Recognise a partially observable task, and say why it needs memory.
   - Unroll a recurrent network over a fragment, with stored states and resets.
   - Test that the learner and the workers compute the same policy.
   - Explain why stored states become stale, and correct them with burn-in.

.. prerequisites::

   You need importance ratios from :lesson:`vtrace`, and fragments and policy lag from
   :lesson:`training_iteration`. It helps to have met a recurrent network before. Everything here
   runs in one process.

.. diagram:: A fragment carries the policy's memory (its hidden state) and marks episode starts.
   :alt: The worker carries a hidden state from step to step. It sends the learner a fragment with
      its first state and its episode starts. The learner runs the steps again, and sends back
      weights.

   Worker: carries its state from step to step
   *Fragment: steps, episode starts, first state | . | .
   Learner: runs the steps again, with a gradient

   Worker -> Fragment
   Fragment -> Learner
   Learner --> Worker: snapshot
"""

# %%
# A task that needs memory
# ------------------------
# So far, each observation has told the agent everything that it needs to choose an action. When the
# observation leaves out some of that information, the task is **partially observable**. Such a task
# is formally called a **partially observable Markov decision process** (POMDP). The best action
# then depends on earlier observations too, so the policy needs memory.
#
# We use a task whose best scores, with and without memory, can be computed exactly. A prize lies
# behind one of two doors, and stays there for an episode of 32 steps. At each step, the agent
# observes a hint, −1 for left or +1 for right, which is true with a probability of :math:`p =
# 0.65`. It then guesses a door, and earns 1 if the guess is correct. It never observes the reward.
#
# A policy without memory can only follow the current hint or contradict it. If it follows the hint
# with a probability of :math:`f`, its expected reward per step is
#
# .. math:: p f + (1 - p)(1 - f) \le p
#
# So no such policy earns more than 0.65 per step, however large its network is. With memory, the
# best guess is the majority of all the hints so far. After three hints, for example, the majority
# is correct if all three or exactly two are true, which has a probability of :math:`0.65^3 + 3
# \times 0.65^2 \times 0.35 = 0.72`. The code computes this probability for every step of an
# episode, with a random guess after a tie.

# fold: Imports
import math
from collections import deque
from typing import NamedTuple

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import rlfleet
from rlfleet.testing import exercise, expect

rlfleet.plots.use_style()
torch.set_num_threads(1)

# %%

P, LENGTH = 0.65, 32


def majority_is_right(n):
    probabilities = [math.comb(n, k) * P**k * (1 - P) ** (n - k) for k in range(n + 1)]
    # After a tie, a random guess is right half of the time.
    return sum(c * (0.5 if 2 * k == n else 2 * k > n) for k, c in enumerate(probabilities))


BEST = np.array([majority_is_right(n) for n in range(1, LENGTH + 1)])
print(f"best reward per step: {BEST[0]:.3f} with no memory, {BEST.mean():.3f} with it")

# %%
# We also generate a fixed set of 2,000 test episodes, so that policies are compared on the same
# hints.


# fold: Generate the test episodes, and check that a majority vote earns what we computed
def hints_about(doors):
    """Return a hint of -1 or +1 for each door (0 or 1), with an extra last axis of size 1."""
    told = torch.where(torch.rand(doors.shape) < P, doors, 1 - doors)
    return 2.0 * told[..., None] - 1


torch.manual_seed(0)
TEST_DOORS = torch.randint(2, (2000,))
TEST_HINTS = hints_about(TEST_DOORS.expand(LENGTH, -1))  # [step, episode, 1]

counting = ((TEST_HINTS.cumsum(0)[..., 0] > 0) == TEST_DOORS).float().mean()
assert abs(counting - BEST.mean()) < 0.02

# %%
# Unrolling a recurrent network
# -----------------------------
# A **recurrent neural network** (RNN) keeps a **hidden state** :math:`h`, a vector that summarises
# the episode so far. At each step, a learned function :math:`g`, called the *cell*, combines the
# previous hidden state with the new observation :math:`x_t`. The policy and the value are then
# computed from :math:`h_t`, and not from :math:`x_t` alone:
#
# .. math:: h_t = g\big(x_t,\; (1 - b_t)\, h_{t-1}\big)
#
# Here :math:`b_t` is 1 on the first step of an episode, and 0 otherwise, so every episode starts
# from a hidden state of zeros. For example, the cell :math:`g(x, h) = h + x` counts hints. The
# hints +1, +1, −1 give it the hidden states 1, 2, 1, whose sign is the majority. Our network must
# learn something similar. Its cell is a **gated recurrent unit** (GRU), which uses learned gates to
# decide how much of the old hidden state to keep and how much to replace. The hidden state has 16
# numbers.


class Net(nn.Module):
    def __init__(self, *spaces):
        super().__init__()
        self.cell = nn.GRUCell(1, 16)
        self.actor, self.critic = nn.Linear(16, 2), nn.Linear(16, 1)

    def initial_state(self, count):
        return torch.zeros(count, 16)

    def forward(self, hints, state):
        state = self.cell(hints, state)
        return self.actor(state), self.critic(state), state


# %%
# To **unroll** the network is to apply the cell to :math:`T` consecutive steps, here for :math:`B`
# environments at once. Their episodes start at different times, so before each step we clear the
# hidden state of only those environments that are starting a new episode. Multiplying by zero also
# stops the gradient from flowing into the previous episode.


def unroll(net, hints, starts, state):
    """Map hints [T, B, 1], starts [T, B] and a state [B, 16] to logits, values and a state."""
    states = []
    for hint, start in zip(hints, starts, strict=True):
        state = net.cell(hint, state * ~start[:, None])
        states.append(state)
    states = torch.stack(states)  # only the cell needs the loop
    return net.actor(states), net.critic(states)[..., 0], state


def log_prob(logits, actions):
    return logits.log_softmax(-1).gather(-1, actions[..., None])[..., 0]


# %%
# The worker
# ----------
# Our fragments have only 4 steps, so most of them begin in the middle of an episode. The learner
# cannot recompute the hidden state at that point, because the earlier hints are not in the
# fragment. The worker therefore includes the hidden state that it had before the fragment's first
# step. This is called the **stored state**.

T, B = 4, 128


class Fragment(NamedTuple):
    hints: torch.Tensor  # [T, B, 1]
    starts: torch.Tensor  # [T, B], true on an episode's first step
    state: torch.Tensor  # [B, 16], from before the first step
    actions: torch.Tensor  # [T, B], like the rest
    log_probs: torch.Tensor
    rewards: torch.Tensor


# %%
# The worker keeps its hidden state from one fragment to the next. In this task, a guess does not
# affect the next hint, so the worker can draw four hints and unroll over them. In other tasks it
# would take one step at a time. The worker runs ``B`` environments, and we stagger their episodes
# so that they start at different times, as they soon would in a real run.


class Worker:
    def __init__(self, unroll):
        self.unroll, self.state = unroll, torch.zeros(B, 16)
        self.age, self.door = torch.arange(B) % LENGTH, torch.randint(2, (B,))

    @torch.no_grad()
    def sample(self, net):
        starts, doors = torch.empty(T, B, dtype=torch.bool), torch.empty(T, B, dtype=torch.int64)
        for t in range(T):
            starts[t], self.age = self.age == 0, (self.age + 1) % LENGTH
            doors[t] = self.door = torch.where(starts[t], torch.randint(2, (B,)), self.door)
        hints, before = hints_about(doors), self.state
        logits, _, self.state = self.unroll(net, hints, starts, before)
        actions = (torch.rand(T, B) < logits.softmax(-1)[..., 1]).long()
        rewards = (actions == doors).float()
        return Fragment(hints, starts, before, actions, log_prob(logits, actions), rewards)


# %%
# The learner
# -----------
# The learner unrolls the network over the fragment again, this time with gradients. Backpropagating
# through an unroll is called **backpropagation through time** (BPTT). Ours is **truncated BPTT**,
# because the stored state is a constant, and the gradient stops at the start of the fragment.
#
# A guess affects only its own reward, so we can use a discount factor of 0. V-trace's advantage
# then simplifies to :math:`\rho\,(r - V)`, where :math:`r` is the reward, :math:`V` is the value,
# and :math:`\rho` is the importance ratio, clipped at 1. That ratio is the probability of the
# action under the learner's policy, divided by its probability under the worker's.
#
# We will vary the arguments of ``train`` in later experiments. The function ``first_state`` chooses
# the hidden state that the learner starts from. It also receives the previous fragment, which only
# the last experiment needs. The argument ``lag`` is the policy lag, the number of updates for which
# a fragment waits in a queue.


def stored(net, fragment, previous):
    return fragment.state


def train(seed, first_state=stored, unroll=unroll, lag=0, updates=200):
    torch.manual_seed(seed)
    net, worker = Net(), Worker(unroll)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    queue = deque(worker.sample(net) for _ in range(lag + 1))
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - update / updates)
        queue.append(worker.sample(net))
        previous, fragment = queue.popleft(), queue[0]
        state = first_state(net, fragment, previous)
        logits, values, _ = unroll(net, fragment.hints, fragment.starts, state)
        log_probs, errors = log_prob(logits, fragment.actions), fragment.rewards - values
        rhos = (log_probs - fragment.log_probs).exp().clamp(max=1)
        loss = 0.5 * errors.square() - (rhos * errors).detach() * log_probs
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
    return net


# %%
# To score a network, we play the test episodes in two rounds of 1,000, one directly after the
# other, always guessing the door that the policy gives the higher probability. We count only the
# second round. Every scored episode thus follows another episode, as it would in real use, and any
# memory left over from that episode can affect the score.
#
# .. predict::
#
#    No gradient ever flows back more than 4 steps. A majority of four hints is correct 72% of the
#    time. Can the network do better than that late in an episode?
#
#    .. answer::
#
#       Yes, much better. Truncation limits how far the *gradient* goes back, but the stored state
#       still carries information *forward* through the whole episode.


# fold: Define the scoring and the plot
@torch.no_grad()
def accuracy(net, unroll=unroll):
    """Return the fraction of correct guesses at each step of an episode, [LENGTH]."""
    hints = torch.cat(TEST_HINTS.chunk(2, dim=1))
    starts = (torch.arange(2 * LENGTH) % LENGTH == 0)[:, None]
    logits, _, _ = unroll(net, hints, starts, net.initial_state(1000))
    return (logits[LENGTH:].argmax(-1) == TEST_DOORS[1000:]).float().mean(1).numpy()


def plot_accuracy(results):
    steps, (_, ax) = np.arange(1, LENGTH + 1), plt.subplots()
    for label, seeds in results.items():
        ax.plot(steps, np.median(seeds, 0), label=label)
        ax.fill_between(steps, np.min(seeds, 0), np.max(seeds, 0), alpha=0.2)
        print(f"{label:14} reward per step, by seed:", np.mean(seeds, 1).round(3))
    ax.plot(steps, BEST, "k--", linewidth=1, label="best with memory")
    ax.plot(steps, np.full(LENGTH, P), "k:", linewidth=1, label="best without memory")
    ax.set(xlabel="step of the episode", ylabel="fraction of correct guesses", ylim=(0.45, 1))
    ax.legend(loc="lower right", ncols=2)
    plt.show()


# %%

# alt: Correct guesses against the step of the episode. The trained network starts near 0.65, the
#   best score without memory, and climbs close to the best possible curve.
SEEDS = range(4)
nets = [train(seed) for seed in SEEDS]
with_stored = np.array([accuracy(net) for net in nets])
plot_accuracy({"stored state": with_stored})
assert with_stored.mean(1).min() > P + 0.15 and with_stored.mean() > BEST.mean() - 0.04

# %%
# In each plot of this kind, a coloured line is the median of four seeds, and its band is their
# range. The network starts near 0.65, and follows the best possible curve long after step 4. It can
# lie slightly above that curve, because the test episodes are a finite sample. Four steps of
# gradient are enough to learn the rule "add the new hint, and keep the rest".
#
# Such short fragments are enough because every hint is useful immediately. Suppose instead that an
# observation, a *cue*, mattered only for a much later reward. The gradient could then connect the
# reward to the cue only if one fragment contained both.
#
# Failure: a state of zeros
# -------------------------
# Suppose that fragments have no field for the hidden state, because the code was written for a
# network without memory. The easy workaround is to start the learner from zeros in every fragment,
# while the worker still carries its hidden state through the episode.
#
# .. predict::
#
#    The learner now never sees the effect of more than four hints. Will the scores reveal the bug?
#
#    .. answer::
#
#       They barely reveal it. We score the policy as the worker runs it, with its hidden state
#       carried through the episode. It still scores far above what four hints allow, and not far
#       below the correct version.


def zeros(net, fragment, previous):
    return net.initial_state(B)


with_zeros = np.array([accuracy(train(seed, zeros)) for seed in SEEDS])

# %%

# fold: Plot both versions
# alt: Correct guesses against the step of the episode. With a state of zeros, the curve is not far
#   from the one with a stored state, and well above the best score without memory.
plot_accuracy({"stored state": with_stored, "zeros": with_zeros})
print(f"best reward per step within one fragment, starting from zeros: {BEST[:T].mean():.3f}")
assert with_zeros.mean() > BEST[:T].mean() + 0.08

# %%
# The two curves are close, so this bug would pass most learning tests. Yet the learner is training
# a different policy from the one that acts. The learner's version sees only one, two, three and
# then four hints in each fragment. The last printed line averages the best accuracy over those four
# steps, so it is the most that this version could earn. The parameters that count four hints happen
# to keep counting when the worker runs them for longer. Nothing trained them to do so, and on your
# task they may not.
#
# Since the return does not reveal the bug, we check a quantity whose correct value we know. *When
# the learner and the worker have the same parameters, every importance ratio must be 1.*


@torch.no_grad()
def ratios(net, first_state=stored, unroll=unroll):
    """Return the importance ratios, [T, B], of a new fragment from the middle of a run."""
    worker = Worker(unroll)
    *_, previous, fragment = (worker.sample(net) for _ in range(10))
    state = first_state(net, fragment, previous)
    logits, _, _ = unroll(net, fragment.hints, fragment.starts, state)
    return (log_prob(logits, fragment.actions) - fragment.log_probs).exp()


def agrees(ratios):
    return bool((ratios - 1).abs().max() < 1e-4)


# %%

# fold: Print the fraction of wrong ratios at each step of a fragment
for first_state in zeros, stored:
    wrong = ((ratios(nets[0], first_state) - 1).abs() > 0.1).float().mean(1)
    print(f"{first_state.__name__:7} ratios more than 10% from 1, at each step:", end="")
    print(*(f"{fraction:4.0%}" for fraction in wrong))

# %%
# With zeros, many ratios are wrong from the very first step of the fragment, which shows that the
# worker and the learner start the fragment from different hidden states. V-trace cannot distinguish
# this mismatch from policy lag, so it silently scales down the gradient of many of those steps.
#
# The fix is to use the stored state. The test needs no training, but it must not use the worker's
# first fragment, for which zeros are correct.

assert not agrees(ratios(Net(), zeros))
assert agrees(ratios(Net(), stored))

# %%
# Failure: a state that is never reset
# ------------------------------------
# The opposite mistake is to ignore ``starts``, which happens if you pass a whole fragment to
# ``nn.GRU`` in one call, because that module cannot reset its state partway through a sequence. The
# hidden state then carries over from one episode into the next, in both the worker and the learner.
#
# .. predict::
#
#    Where in an episode will this hurt most? Could the agent do worse there than a policy without
#    memory?
#
#    .. answer::
#
#       It hurts most on the first steps, and yes, it does worse. Its hidden state is full of
#       evidence about the previous episode's door, which outweighs the first new hints.


def unroll_without_resets(net, hints, starts, state):
    return unroll(net, hints, torch.zeros_like(starts), state)


without_resets = np.array(
    [accuracy(train(seed, unroll=unroll_without_resets), unroll_without_resets) for seed in SEEDS]
)

# %%

# fold: Plot both versions
# alt: Correct guesses against the step of the episode. Without resets, the first step is below the
#   best score without memory, and the curve is lower on average than the one with resets.
# thumbnail
plot_accuracy({"with resets": with_stored, "never reset": without_resets})
assert without_resets[:, 0].mean() < P - 0.04 and without_resets.mean() < with_stored.mean() - 0.01

# %%
# Look at the left edge, where the agent without resets falls below the dotted line. Nothing tells
# it when an episode starts, so it can discard the previous episode's hints only by gradually
# forgetting all old hints. It then forgets useful hints as well, which lowers its accuracy later in
# the episode too.
#
# The ratio test cannot detect this bug, because the worker and the learner make the same mistake.
# We need a second test: *changing the previous episode must not change any output in the current
# one.*


@torch.no_grad()
def forgets(unroll):
    net, hints = Net(), TEST_HINTS[:6, :B]
    starts = (torch.arange(6) == 3)[:, None]
    other_past = torch.cat([-hints[:3], hints[3:]])
    one, other = (unroll(net, h, starts, net.initial_state(B))[0] for h in (hints, other_past))
    return torch.equal(one[3:], other[3:])


assert agrees(ratios(Net(), unroll=unroll_without_resets))
assert not forgets(unroll_without_resets)
assert forgets(unroll)

# %%
# Stale states, and burn-in
# -------------------------
# A stored state was computed with the worker's parameters, but the learner uses it with its own,
# newer ones. As training changes the network, the same 16 numbers come to mean something different.
# This is called **representational drift**, and it makes stored states **stale**. An importance
# ratio corrects for actions that an old policy chose, but not for a hidden state that it computed.
#
# The remedy used by R2D2, a distributed Q-learning agent with a recurrent network, is **burn-in**.
# The learner starts its unroll some steps early, and uses those steps only to compute a hidden
# state with its current parameters. They contribute no loss and no gradient. We burn in over the 4
# steps of the previous fragment, starting from that fragment's stored state.


@torch.no_grad()
def burn_in(net, fragment, previous):
    return unroll(net, previous.hints, previous.starts, previous.state)[2]


assert agrees(ratios(Net(), burn_in))  # with no lag, it reproduces the stored state

# %%
# We train with a stored state, with zeros and with burn-in, at policy lags of 0, 4 and 64 updates.

# fold: Train each method at each lag, and plot the scores
LAGS = [0, 4, 64]
scores = {}  # for each method, [lag, seed]
for method, no_lag in {stored: with_stored, zeros: with_zeros, burn_in: with_stored}.items():
    lagged = [[accuracy(train(seed, method, lag=lag)) for seed in SEEDS] for lag in LAGS[1:]]
    scores[method] = np.mean([no_lag, *lagged], axis=2)
# alt: Reward per step at lags of 0, 4 and 64 updates. Burn-in stays near the best possible at
#   every lag. At a lag of 64, a stored state alone is lower, and so are zeros.
fig, ax = plt.subplots()
for i, (method, table) in enumerate(scores.items()):
    places, label = np.arange(len(LAGS)) + 0.05 * (i - 1), method.__name__.replace("_", "-")
    ax.plot(places, np.median(table, 1), label=label, color=f"C{i}")
    ax.plot(places, table, ".", color=f"C{i}")
    print(f"{label:8} median at lags {LAGS}:", np.median(table, 1).round(3))
ax.axhline(BEST.mean(), color="k", linestyle="--", linewidth=1, label="best with memory")
ax.set_xticks(range(len(LAGS)), LAGS)
ax.set(xlabel="policy lag (updates)", ylabel="reward per step")
ax.legend(loc="lower left")
plt.show()

assert scores[burn_in].mean(1).min() > BEST.mean() - 0.05
assert scores[burn_in][-1].mean() > max(scores[stored][-1].mean(), scores[zeros][-1].mean())

# %%
# Each dot is one seed, and the lines join the medians. At a lag of 0, burn-in is the same
# computation as the stored state, so we reuse those runs. Look at the right-hand side. At a lag of
# 64, the stored state alone scores lower, and four steps of burn-in recover most of the lost
# reward, because the current parameters correct the hidden state before any loss is computed.
# Starting from zeros also scores lower at this lag, although that learner uses no stored state, so
# stale states are not the only way in which lag can hurt. The benefit of burn-in agrees with the
# results of R2D2, which learns from a replay buffer, and combines stored states with burn-in.
#
# A lag of 64 is extreme here, since it is a third of the whole run. Burn-in also has a cost,
# because it doubles the number of steps in our learner's forward pass. The package stores the
# hidden state and does no burn-in, because its lag is usually a few updates. If you turn on replay
# with a large capacity, watch ``policy_lag`` in the results.
#
# The same in the package
# -----------------------
# To use the package, we rewrite the task as a Gymnasium environment, ``Doors``. Our ``Net`` already
# has the two methods that the package requires of a recurrent model, ``initial_state`` and
# ``forward``, so we can pass it as ``model=``.


# fold: The task as a Gymnasium environment
class Doors(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door, self.age = self.np_random.integers(2), 0
        return self.hint(), {}

    def step(self, action):
        self.age += 1
        return self.hint(), float(action == self.door), self.age == LENGTH, False, {}

    def hint(self):
        told = self.door if self.np_random.random() < P else 1 - self.door
        return np.float32([2 * told - 1])


# %%
# First we check that the package and our ``unroll`` agree. One of its workers collects a fragment
# that runs from the middle of one episode into the next, and we recompute the log-probabilities
# from the stored state. In the package's fragments, an episode starts after each :term:`filler
# step`, the step in which the environment only resets and ``valid`` is false.

with rlfleet.PPO(Doors, model=Net, workers=0, seed=0) as algo:
    _, fragment = algo.workers.map("sample", [(20,), (20,)])
    steps, net = algo.to_device(fragment.steps), algo.network.model

starts = torch.cat([torch.zeros_like(steps.valid[:1]), ~steps.valid[:-1]])
logits, _, _ = unroll(net, steps.obs[:-1], starts, steps.extras["state"][0])
assert starts.any()
assert_close(log_prob(logits, steps.actions), steps.log_probs)

# %%
# Usually you do not need your own model. The setting :setting:`memory` makes the default network
# recurrent, in PPO or IMPALA. For IMPALA, also pass ``preset="memory"``, which selects
# hyperparameters that suit a recurrent network.

settings = {"memory": "gru", "memory_size": 16, "hidden": (16,), "gamma": 0, "lr": 5e-3}
with rlfleet.IMPALA(Doors, preset="memory", workers=0, seed=0, **settings) as algo:
    algo.train(max_steps=60_000, progress=False)
    policy = algo.policy

# %%
# When you use a trained policy yourself, you must reset its hidden state. The policy sees only
# observations, so it cannot know when an episode ends. Call
# :meth:`~rlfleet.models.acting.Policy.reset` before each episode. To see why, we play the test
# episodes once after a reset, and then again without a reset. The second time, we shift the
# episodes by one place in the batch, so that each starts with the hidden state left by an unrelated
# episode.


def play(hints, doors):
    return np.array([(policy.act_batch(hint.numpy()) == doors.numpy()).mean() for hint in hints])


policy.reset()
after_reset = play(TEST_HINTS, TEST_DOORS)
no_reset = play(TEST_HINTS.roll(1, dims=1), TEST_DOORS.roll(1))

print(
    f"with reset: {after_reset[0]:.2f} on the first step, {after_reset.mean():.2f} over the episode"
)
print(f"without:    {no_reset[0]:.2f} on the first step, {no_reset.mean():.2f} over the episode")
assert after_reset.mean() > P + 0.15 and no_reset[0] < P - 0.05

# %%
# Without the reset, the first guess is again worse than that of a policy without memory.
# :doc:`/reference/memory_and_masks` describes the other options for recurrent policies.
#
# Recap
# -----
# - A **partially observable** task needs memory, which a recurrent policy keeps in its **hidden
#   state**.
# - The learner unrolls each fragment from its **stored state**. The gradient stops at the start of
#   the fragment, but the memory does not.
# - Two tests catch the common bugs. Importance ratios must be 1 when the parameters are equal, and
#   an episode must not depend on the one before it.
# - With a large policy lag, stored states become **stale**, and **burn-in** refreshes them.
#
# Questions
# ---------
# .. question::
#
#    A cue appears on step 1, and matters only for a choice on step 50. Fragments have 16 steps and
#    a stored state. Why might the agent fail to learn the task?
#
#    .. answer::
#
#       The gradient from step 50 stops at the start of its fragment, so it never reaches the step
#       that saw the cue. Nothing directly teaches the network to store the cue. Use fragments that
#       are long enough to contain both steps.
#
# .. question::
#
#    For a feed-forward policy, PPO shuffles single environment steps into minibatches. Why can it
#    not do that for a recurrent policy?
#
#    .. answer::
#
#       The unroll needs consecutive steps. With single steps, no gradient would flow through time.
#       PPO must shuffle whole sequences, each with its stored state. In the package, their length
#       is :setting:`sequence_length`.
#
# .. question::
#
#    Why does the ratio test pass for a hidden state that is never reset?
#
#    .. answer::
#
#       It checks only that the worker and the learner compute the same policy, and they do. It
#       cannot tell whether that is the policy that you intended.
#
# Exercises
# ---------
# .. exercise:: Unroll an LSTM from done flags
#    :difficulty: medium
#    :minutes: 15
#
#    Most code records where episodes *end*, and not where they start. Write ``unroll_lstm(cell,
#    inputs, ended, state)`` for an ``nn.LSTMCell``, the cell of a **long short-term memory** (LSTM)
#    network. Its state is a pair ``(h, c)``, and ``cell(x, state)`` returns the next pair.
#    ``inputs`` has the shape ``[T, B, features]``. ``ended`` has the shape ``[T, B]``, and is true
#    on an episode's last step. There are no filler steps.
#
#    Return the outputs ``h`` as one tensor ``[T, B, width]``, and the pair that the next fragment
#    should store.


@exercise
def check_unroll_lstm(unroll_lstm):
    torch.manual_seed(0)
    cell, inputs, state = nn.LSTMCell(1, 2), torch.randn(3, 2, 1), tuple(torch.randn(2, 2, 2))
    cell.requires_grad_(False)
    ended = torch.tensor([[True, False], [False, False], [False, True]])
    outputs, after = unroll_lstm(cell, inputs, ended, state)
    given, fresh = {"ended": ended}, cell(inputs[1])
    hint = "An episode's last step still needs its memory. Clear it after that step."
    expect(outputs[0], cell(inputs[0], state)[0], given=given, hint=hint)
    hint = "In column 0, step 1 starts an episode. Both h and c must be zeros before it."
    expect(outputs[1, 0], fresh[0][0], given=given, hint=hint)
    hint = "Column 1 goes on until step 2, whatever happens in column 0."
    unbroken = cell(inputs[2], cell(inputs[1], cell(inputs[0], state)))
    expect(outputs[2, 1], unbroken[0][1], given=given, hint=hint)
    hint = "Column 0 goes on in the next fragment. Column 1 starts an episode there."
    wanted = [[part[0], torch.zeros(2)] for part in cell(inputs[2], fresh)]
    expect(after, wanted, given=given, hint=hint)


# %%


def unroll_lstm(cell, inputs, ended, state):
    raise NotImplementedError


check_unroll_lstm(unroll_lstm)

# %%
# .. solution::
#
#    Take the output first, and clear both parts of the state afterwards. An episode that ends on a
#    fragment's last step then needs no special handling, because the next fragment stores zeros.


def unroll_lstm(cell, inputs, ended, state):
    outputs = []
    for x, last in zip(inputs, ended, strict=True):
        h, c = cell(x, state)
        outputs.append(h)
        state = h * ~last[:, None], c * ~last[:, None]
    return torch.stack(outputs), state


check_unroll_lstm(unroll_lstm)


# wrong: clears before the last step, or clears only h
def mistaken(cell, inputs, ended, state, early):
    outputs, (h, c) = [], state
    for x, goes_on in zip(inputs, ~ended[..., None], strict=True):
        h, c = cell(x, (h * goes_on, c * goes_on) if early else (h, c))
        outputs.append(h)
        h = h if early else h * goes_on
    return torch.stack(outputs), (h, c)


check_unroll_lstm.assert_rejects(lambda *given: mistaken(*given, early=True))
check_unroll_lstm.assert_rejects(lambda *given: mistaken(*given, early=False))

# %%
# .. exercise:: Would frame stacking be enough?
#    :difficulty: easy
#    :minutes: 10
#
#    A simpler form of memory is **frame stacking**, which gives a feed-forward network its last
#    ``k`` observations, with zeros for those before the episode began. Write
#    ``best_with_stack(k)``, which returns the best mean reward per step that such a policy can earn
#    over an episode. You may use ``majority_is_right``.


@exercise
def check_best_with_stack(best_with_stack):
    for k, ceiling in (1, 0.65), (4, 0.713984), (16, 0.841518):
        hint = "At step n, how many real hints are in the stack?"
        expect(best_with_stack(k), ceiling, given={"k": k}, hint=hint)
    enough = next((k for k in range(1, LENGTH) if best_with_stack(k) >= with_stored.mean()), LENGTH)
    print(f"It takes a stack of {enough} to match our GRU, whose gradient went back {T} steps.")


# %%


def best_with_stack(k):
    raise NotImplementedError


check_best_with_stack(best_with_stack)

# %%
# .. solution::
#
#    The best policy takes the majority of the hints that it can see. When a few frames are enough,
#    as they are for estimating a velocity, prefer stacking. It has no hidden state to store, reset
#    or burn in.


def best_with_stack(k):
    return np.mean([majority_is_right(min(n, k)) for n in range(1, LENGTH + 1)])


check_best_with_stack(best_with_stack)

# wrong: has a full stack from the first step
check_best_with_stack.assert_rejects(majority_is_right)

# %%
# Further reading
# ---------------
# - Kapturowski et al. (2019), `Recurrent Experience Replay in Distributed Reinforcement Learning
#   <https://willdabney.com/publication/r2d2/>`_, introduces R2D2. It studies how policy lag makes
#   hidden states stale, with Q-learning on Atari and DMLab.
# - `POPGym <https://pypi.org/project/popgym/>`_ is a set of small tasks that need memory, on which
#   you can try your own recurrent policies.
# - Next, :lesson:`recommending_slates` runs a different algorithm on the same workers.
