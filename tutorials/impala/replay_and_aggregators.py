r"""
Replay and aggregators
======================

Can the learner train on a fragment more than once, and which process should assemble the batches?
This lesson builds a replay buffer that never delays fresh data, repeats the IMPALA paper's test of
its off-policy correction, and moves the assembly of batches out of the learner.

.. objectives::

   - Explain why sampling a whole batch from a replay buffer wastes fresh data.
   - Implement a mix-in replay buffer, including fractional amounts of replay.
   - Compare off-policy corrections with and without replay.
   - Decide when an aggregator process is worth using.

.. prerequisites::

   You need importance ratios and V-trace from :lesson:`vtrace`, and IMPALA's training loop from
   :lesson:`training_iteration`.

.. diagram:: Each fresh fragment goes straight into a batch, and is also stored for replay.
   :alt: Workers send fresh fragments to an aggregator, which stores them in a replay buffer, draws
      old ones from it, and gives the learner a batch of both.

   =Workers: step environments | .
   Aggregator: joins fresh and old | Replay buffer: the newest fragments
   *Learner: trains on batches | .

   Workers -> Aggregator: fresh
   Aggregator <-> Replay buffer
   Aggregator -> Learner: batch

When environment steps are expensive, we would like to learn more from each one. **Experience
replay** stores past fragments in a **replay buffer**, and trains on them again. A replayed fragment
was sampled by a policy that may be dozens of updates old, so it is much further **off-policy** than
a fresh fragment, which has only waited in the learner's queue. This makes replay a demanding test
of V-trace. In the diagram, the aggregator is the component that assembles the batches. It can run
inside the learner's process or, as we will see later, in a process of its own.
"""

# %%
# Uniform replay
# --------------
# The standard replay buffer, as used in DQN, keeps the newest data up to a fixed **capacity**, and
# draws every batch uniformly at random from all of it. Let us try that with fragments.
#
# The **replay proportion** :math:`p` is the number of replayed fragments that we want for each
# fresh one. A fraction :math:`p / (1 + p)` of the training data is then replayed. For example,
# :math:`p = 1` means half, and :math:`p = 0.5` means a third. In the code, ``join`` concatenates
# fragments into one batch.

# fold: Imports
import time
from collections import deque
from fractions import Fraction
from statistics import fmean

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import psutil
import torch

import rlfleet
from rlfleet.experience.aggregator import Aggregator
from rlfleet.experience.steps import join

rlfleet.plots.use_style()

# %%


class UniformReplay:
    def __init__(self, proportion, capacity, seed):
        self.proportion, self.stored = proportion, deque(maxlen=capacity)
        self.rng = np.random.default_rng(seed)

    def store(self, fresh):
        self.stored.extend(fresh)

    def draw(self, count):
        return [self.stored[i] for i in self.rng.integers(len(self.stored), size=count)]

    def batch(self, fresh):
        self.store(fresh)
        return join(self.draw(round(len(fresh) * (1 + self.proportion))))


# %%
# The bug: fresh data waits, or is never used
# -------------------------------------------
# Training with this buffer raises no error. The ``policy_lag`` in the results also looks normal,
# because it is measured when a fresh fragment arrives. To see the problem, we have to test the
# buffer on its own. The function ``audit`` feeds it dummy fragments that contain only their own
# number, one for each update, and records when each number first appears in a batch. The folded
# function ``report`` runs the audit and prints the proportion that was actually replayed, the
# fraction of fragments never used, and the mean wait before the first use.
#
# .. predict::
#
#    The buffer holds 64 fragments. For each update, we add one and draw two. A fragment is used
#    twice on average. What fraction of the fragments is never used at all?
#
#    .. answer::
#
#       Roughly one in seven. The calculation follows the output.


def audit(buffer, updates=2000):
    """For each fragment, how many updates passed before its first use. None means never."""
    first_use, uses = {}, 0
    for now in range(updates):
        for number in buffer.batch([np.array([[now]])]).ravel():
            first_use.setdefault(number, now - number)
            uses += 1
    # The last fragments are still stored, and may still be drawn.
    return [first_use.get(number) for number in range(updates - 200)], uses / updates - 1


# %%


# fold: Print the audit for three proportions, and check it
def report(buffer_class, proportion):
    waits, delivered = audit(buffer_class(proportion, capacity=64, seed=0))
    never, wait = waits.count(None) / len(waits), fmean(w for w in waits if w is not None)
    print(f"asked for {proportion}: replayed {delivered:.2f} for each fresh one;", end=" ")
    print(f"{never:.0%} never used; first use after {wait:.0f} updates")
    return never, wait, delivered


never, wait, _ = report(UniformReplay, 1)
assert abs(never - np.exp(-2)) < 0.03 and wait > 15

assert report(UniformReplay, 0.5)[2] == 1
assert report(UniformReplay, 2.5)[2] == 3

# %%
# The output shows two problems. The first is that fresh data is delayed or lost. A new fragment is
# just one of 64, so it typically waits many updates for its first use, and it may be evicted before
# it is ever drawn. With capacity :math:`C` and :math:`k` draws for each update, a fragment stays in
# the buffer for :math:`kC` draws, and each draw misses it with probability :math:`1 - 1/C`. So
#
# .. math::
#
#    P(\text{never used}) = \left(1 - \frac{1}{C}\right)^{kC} \approx e^{-k}
#
# For :math:`k = 2` this is about 0.135, close to the measured fraction. That much of the workers'
# effort is wasted, and a larger buffer does not help.
#
# The second problem is rounding. A batch contains a whole number of fragments, so a proportion of
# 0.5, which calls for 1.5 draws for each fresh fragment, is rounded to 2 draws. That is a
# proportion of 1. In the same way, when we ask for 2.5 we get 3.
#
# The fix: mix old fragments in
# -----------------------------
# A **mix-in replay buffer** puts every fresh fragment into the very next batch, and adds replayed
# fragments alongside it.
#
# To handle fractional proportions, it keeps a running total of the replays that it owes. Each fresh
# fragment adds :math:`p` to the total. Each batch replays the integer part, and the remainder
# carries over. With :math:`p = 0.5` and one fresh fragment in each batch, the total is 0.5 at the
# first batch, so nothing is replayed. It reaches 1 at the second batch, which replays one fragment
# and returns the total to 0. Over time, the proportion is exactly 0.5.


class MixInReplay(UniformReplay):
    owed = 0

    def batch(self, fresh):
        self.owed += Fraction(str(self.proportion)) * len(fresh)  # avoids rounding errors
        replayed = []
        if self.stored:
            count, self.owed = divmod(self.owed, 1)
            replayed = self.draw(count)
        self.store(fresh)  # after the draw, so that a batch never repeats a fresh fragment
        return join([*fresh, *replayed])


# %%
# The same audit now serves as a regression test. Every fragment must be used, with no delay, and
# the proportion must be exact.

for proportion in 0, 0.5, 1, 2.5:
    assert report(MixInReplay, proportion) == (0, 0, proportion)

# %%
# Notice that the buffer never modifies a stored fragment. In particular, the fragment keeps the
# log-probabilities of the **behaviour policy** :math:`\mu`, which chose its actions. V-trace needs
# them for the importance ratio :math:`\pi(a \mid x) / \mu(a \mid x)`, where :math:`\pi` is the
# learner's current policy. Suppose that an action had probability 0.8 when it was sampled, and has
# probability 0.2 now. Its ratio is 0.25, so it has much less influence on the update. If we
# "refreshed" the stored probability to 0.2, the ratio would be 1, and the correction would be lost.
#
# In the package, the mix-in buffer is the class ``Aggregator``, whichever process it runs in. The
# folded cell checks that it produces the same batches as ours, given the same seed.

# fold: Check our buffer against the package's
ours, packaged = MixInReplay(2.5, capacity=8, seed=0), Aggregator(2.5, capacity=8, seed=0)
for number in range(50):
    fresh = [np.array([[number]])]
    assert np.array_equal(ours.batch(fresh), packaged.batch(fresh))

# %%
# Does the correction matter?
# ---------------------------
# The IMPALA paper compares several ways to learn from off-policy data, with and without replay.
# :class:`rlfleet.IMPALA` offers three of them, through the setting :setting:`correction`:
#
# - ``"none"`` treats every fragment as if the current policy had sampled it.
# - ``"one_step"`` multiplies each action's advantage by its truncated importance ratio, but does
#   not correct the value targets.
# - ``"vtrace"`` corrects the value targets as well.
#
# In the paper's five 3D tasks, V-trace and the one-step correction performed about equally well
# when the lag was small, and both beat no correction. When half of each batch was replayed, V-trace
# was the best on four of the five tasks.
#
# We repeat this comparison on CartPole, with four seeds. With worker processes, the policy lag
# would depend on the machine, so we set ``workers=0``. A single worker then runs inside this
# process, and its policy is exactly ``queued_batches + 1`` updates behind the learner. Every run
# gets the same number of fresh environment steps and the same number of updates. We also turn off
# observation normalisation, because it speeds up learning on CartPole and makes the corrections
# much harder to tell apart.
#
# .. predict::
#
#    With replay, each batch is twice as large, but half of it is old. Will replay help or harm a
#    learner that uses no correction? What about one that uses V-trace?
#
#    .. answer::
#
#       Without a correction, the mean return is somewhat lower with replay than without it. V-trace
#       copes better with the replayed data, but on this task even V-trace gains little or nothing
#       from replay.

LAG, STEPS, SEEDS = 4, 64_000, range(4)
SETTINGS = {
    **{"workers": 0, "queued_batches": LAG - 1, "envs_per_worker": 32, "fragment_length": 16},
    **{"batch_size": 512, "lr": 8e-4, "momentum": 0.5, "critic_lr_ratio": 8, "entropy_coef": 0.01},
    **{"gamma": 0.99, "normalize_obs": False},
}


def train(seed, **settings):
    with rlfleet.IMPALA("CartPole-v1", seed=seed, **SETTINGS, **settings) as algo:
        history = algo.train(max_steps=STEPS, progress=False)
    assert history[-1]["policy_lag"] == LAG
    return history


CORRECTIONS = "vtrace", "one_step", "none"
runs = {
    (replay, correction): [
        train(seed, correction=correction, replay_proportion=replay) for seed in SEEDS
    ]
    for replay in (0, 1)
    for correction in CORRECTIONS
}

# %%

# fold: Plot the learning curves, and compare the final returns
# alt: Return against steps for three corrections. Without replay, on the left, the curves are
#   close. With replay, on the right, the uncorrected curve is below V-trace's for most of the
#   second half.
# thumbnail
fig, axes = plt.subplots(1, 2, figsize=(7, 3.5), sharey=True)
for replay, ax in enumerate(axes):
    rlfleet.plots.learning_curve({name: runs[replay, name] for name in CORRECTIONS}, ax=ax)
    ax.set_title(["no replay", "half of each batch replayed"][replay])
axes[1].set_ylabel("")
plt.show()

final = {key: np.array([run[-1]["return_mean"] for run in seeds]) for key, seeds in runs.items()}
mean = {key: returns.mean() for key, returns in final.items()}

print("final return: mean (lowest to highest seed)")
print(f"{'':9}{'no replay':>17}{'with replay':>18}{'change':>8}")
for name in CORRECTIONS:
    both = final[0, name], final[1, name]
    cells = [f"{r.mean():.0f} ({r.min():.0f} to {r.max():.0f})" for r in both]
    print(f"{name:9}{cells[0]:>17}{cells[1]:>18}{mean[1, name] / mean[0, name] - 1:+8.0%}")

assert mean[1, "vtrace"] > 1.1 * mean[1, "none"]
assert mean[1, "none"] < mean[0, "none"]
assert mean[0, "vtrace"] < 1.2 * mean[0, "none"]
assert mean[1, "vtrace"] < 1.2 * mean[1, "one_step"]
assert mean[1, "vtrace"] < 1.1 * mean[0, "vtrace"]

# %%
# Each line is the median of the four seeds, and its band shows their range. One of the paper's
# findings is reproduced: with replay, V-trace beats no correction on average. You can see this in
# the right-hand panel, and in the table's "with replay" column. The effect is modest, and a single
# uncorrected run can still do as well as a run with V-trace.
#
# The paper's other findings are not visible in an experiment of this size. Without replay, V-trace
# has no large advantage over no correction. With replay, it has no large advantage over the
# one-step correction, which may even come out ahead. Four seeds cannot establish a difference
# between means that is small compared with the ranges in the table.
#
# Also look at the last column, which is the change in return when replay is turned on. Without a
# correction, the mean return falls, although four seeds are too few to be sure of a small drop.
# Even with V-trace, replay brings no clear benefit here. It makes each batch larger but does not
# add any updates, and 512 fresh CartPole steps already give a good estimate of the gradient. Replay
# is more likely to help when fresh data is scarce or rewards are sparse. It is off by default in
# the package.
#
# Aggregators
# -----------
# So far, the learner has assembled its own batches. It receives every fragment, stores the replay
# buffer, and copies fragments together into batches. That is cheap for CartPole, but not for
# images. An Atari observation is four frames of 84 × 84 bytes, or 28 kB, so a batch of 1,024 steps
# is 29 MB.
#
# An **aggregator** is a separate process that does these three jobs for the learner. It is an
# engineering optimisation, and not part of the algorithm in the IMPALA paper.
#
# An aggregator helps only if the workers' data reaches it without passing through the learner. A
# worker therefore writes its steps to **shared memory**, or to Ray's object store, and sends the
# learner only a small **handle** that refers to them. The learner forwards the handle to the
# aggregator, and gets back a handle to the finished batch.
#
# We measure the effect with Atari-sized observations, and with half of each batch replayed. The
# folded cell defines ``Frames``, an environment that returns random images, and ``TinyModel``, a
# network that reads only one row of pixels. With these, most of the time goes on moving data.

# fold: An environment with large observations, and a very cheap network


class Frames(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = self.np_random.integers(0, 256, (4, 84, 84), np.uint8)
        return self.frames, {}

    def step(self, action):
        return self.frames, float(action), False, False, {}


class TinyModel(torch.nn.Linear):
    def __init__(self, observation_space, action_space):
        super().__init__(84, 3)

    def forward(self, frames):
        return super().forward(frames[:, 0, 0]).split([2, 1], 1)


# %%
# The folded class ``Metered`` is IMPALA with two measurements of the learner's process. One is the
# CPU time that it spends on anything other than the loss and the update. The other, available only
# on Linux, is the number of bytes that it reads from other processes. We also set
# :setting:`fixed_lag`, which the next lesson explains. It makes the runs reproducible, so we can
# check that the aggregator does not change what is learned.

# fold: IMPALA with measurements of CPU time and bytes read


class Metered(rlfleet.IMPALA):
    update_seconds = 0.0

    def loss(self, batch):
        self.update_seconds -= time.thread_time()
        return super().loss(batch)

    def update(self, losses):
        super().update(losses)
        self.update_seconds += time.thread_time()

    def meters(self):
        read = psutil.Process().io_counters().read_chars if psutil.LINUX else 0
        return np.array(
            [self.metrics.trained_steps, time.process_time() - self.update_seconds, read]
        )


# %%

bytes_read, parameters = {}, {}
for aggregators in 0, 1:
    settings = {"workers": 1, "replay_proportion": 1, "replay_capacity": 8, "fixed_lag": 1}
    with Metered(Frames, model=TinyModel, aggregators=aggregators, seed=0, **settings) as algo:
        algo.training_iteration()  # leave start-up out of the measurement
        before = algo.meters()
        algo.train(max_steps=8000, progress=False)
        steps, seconds, read = algo.meters() - before
    bytes_read[aggregators], parameters[aggregators] = read / steps, algo.network.model.weight
    print(f"aggregators={aggregators}: for each trained step, {1e6 * seconds / steps:.1f}", end=" ")
    print(f"microseconds outside learning, and {read / steps:,.0f} bytes read")

assert bytes_read[1] <= bytes_read[0] / 100
assert torch.equal(parameters[0], parameters[1])

# %%
# Compare the bytes read in the two lines. Without an aggregator, the learner reads about half an
# observation for each trained step, because the replayed half of each batch is already in its
# memory. With an aggregator, the learner reads at most a hundredth as much, because it no longer
# receives the images through a pipe. The second assertion shows that both runs learn exactly the
# same parameters. The CPU times depend on the machine and on its load.
#
# Whether the saving matters depends on how long an update takes. A real convolutional network on a
# CPU takes far longer to train on a step than the learner takes to receive it. So first check the
# ``timers`` in your own results, which show where the learner's time goes. An aggregator is
# worthwhile when a GPU makes the updates fast, and a spare core is available to run it. For small
# observations such as CartPole's, the extra messages cost more than they save.
# :section:`backends#aggregators` describes what each back end does. On Ray, for example, the
# learner still copies each batch once.
#
# Finally, we check that aggregators neither lose nor duplicate data. With a replay proportion of
# 0.5, the learner should train on about 1.5 times as many steps as the workers sampled, however
# many aggregators there are.

for aggregators in 0, 2:
    with rlfleet.IMPALA(
        "CartPole-v1", workers=1, aggregators=aggregators, replay_proportion=0.5, seed=0
    ) as algo:
        history = algo.train(max_steps=50_000, progress=False)
    steps, trained = history[-1]["env_steps"], history[-1]["trained_steps"]
    print(f"aggregators={aggregators}: {steps:,} fresh steps, {trained:,} trained")
    assert abs(trained / steps - 1.5) < 0.03

# %%
# Recap
# -----
# - **Experience replay** reuses old fragments. They must keep the log-probabilities of their
#   behaviour policy, so that V-trace can correct for the difference from the current policy.
# - Drawing whole batches uniformly from a buffer delays fresh data, and never uses some of it. A
#   **mix-in buffer** uses every fresh fragment immediately.
# - In our experiment, V-trace coped with replay better on average than no correction did, but
#   replay brought no clear benefit. Measure the effect of replay on your own task before you turn
#   it on.
# - An **aggregator** assembles batches in another process. It helps when observations are large and
#   updates are fast.
#
# Questions
# ---------
# .. question::
#
#    A mix-in buffer has a proportion of 0.25, and each batch has three fresh fragments. The buffer
#    is full and nothing is owed. How many fragments do the next four batches replay?
#
#    .. answer::
#
#       They replay 0, 1, 1 and 1. The running total is 0.75, then 1.5, then 1.25 and then 1, and
#       each batch subtracts the integer part. That makes 3 replayed fragments for 12 fresh ones.
#
# .. question::
#
#    A fragment has 64 steps from each of 8 environments, and each observation takes 28 kB. About
#    how much memory does a replay buffer of 64 fragments need?
#
#    .. answer::
#
#       It needs 64 × 8 × 64 × 28 kB, which is about 0.9 GB. With images, memory often limits the
#       capacity.
#
# .. question::
#
#    Your learner spends 200 ms on each update and 5 ms on assembling each batch. How much faster
#    could an aggregator make it?
#
#    .. answer::
#
#       It could save at most 5 ms out of 205, or about 2%. If a GPU reduced the update to 5 ms, the
#       same aggregator could almost double the throughput.
#
# Exercises
# ---------
# .. exercise:: A mix-in buffer that replays evenly
#    :difficulty: medium
#    :minutes: 15
#
#    Random draws replay some fragments many times and others never. Write a class ``EvenReplay``
#    that always replays the oldest fragments that it holds, and then discards them. In other
#    respects it should behave like ``MixInReplay``. Fresh fragments come first in the very next
#    batch, fractions carry over, only the newest ``capacity`` fragments are kept, and a fragment is
#    never replayed in the batch in which it is fresh. You may assume that the proportion is at most
#    1.

from rlfleet.testing import exercise, expect


@exercise
def check_even(buffer_class):
    for proportion, capacity, batches, hint in [
        (0, 9, [[0], [1], [2]], "Every fresh fragment goes in the very next batch."),
        (0.5, 9, [[0], [1, 0], [2], [3, 1]], "Carry fractions over. Replay the oldest, once."),
        (1, 9, [[0], [1, 0], [2, 1]], "Store the fresh fragments after you have drawn."),
        (0.25, 2, [[0], [1], [2], [3, 1]], "Hold only the newest `capacity` fragments."),
    ]:
        buffer = buffer_class(proportion, capacity)
        got = [buffer.batch([np.array([[now]])])[0] for now in range(len(batches))]
        given = f"proportion {proportion}, capacity {capacity}, and fragments 0, 1, ... one a batch"
        expect(got, batches, given=given, hint=hint)

    buffer = buffer_class(0.5, 9)
    got = [buffer.batch([np.array([[n]]) for n in pair])[0] for pair in [(0, 1), (2, 3), (4, 5)]]
    hint = "Each fresh fragment adds to the total, and replays that were not possible carry over."
    expect(got, [[0, 1], [2, 3, 0, 1], [4, 5, 2]], given="proportion 0.5, two a batch", hint=hint)


# %%


class EvenReplay:
    def __init__(self, proportion, capacity):
        raise NotImplementedError

    def batch(self, fresh):
        raise NotImplementedError


check_even(EvenReplay)

# %%
# .. solution::
#
#    Replaying now removes fragments from the buffer, so the buffer may hold fewer than are owed. We
#    replay as many as we can, and the rest carries over.


class EvenReplay:
    def __init__(self, proportion, capacity):
        self.proportion, self.owed = Fraction(str(proportion)), 0
        self.stored = deque(maxlen=capacity)

    def batch(self, fresh):
        self.owed += self.proportion * len(fresh)
        count = min(int(self.owed), len(self.stored))
        replayed = [self.stored.popleft() for _ in range(count)]
        self.owed -= count
        self.stored.extend(fresh)
        return join([*fresh, *replayed])


check_even(EvenReplay)

# wrong: rounds in each batch, and carries nothing over


class Rounding(EvenReplay):
    def batch(self, fresh):
        self.owed = 0
        return super().batch(fresh)


check_even.assert_rejects(Rounding)
check_even.assert_rejects(lambda proportion, capacity: MixInReplay(proportion, capacity, seed=0))

# %%
# .. exercise:: How stale is a replayed fragment?
#    :difficulty: easy
#    :minutes: 5
#
#    A ``MixInReplay`` buffer is full, and receives one fresh fragment for each update. Write
#    ``mean_age(capacity)``, which returns the mean number of updates since a replayed fragment
#    arrived.


@exercise
def check_age(mean_age):
    for capacity in 1, 4, 64:
        buffer = MixInReplay(4, capacity, seed=0)
        ages = [now - buffer.batch([np.array([[now]])])[0, 1:] for now in range(2000)]
        hint = "How old are the youngest and the oldest that can be drawn? The value is measured."
        given, measured = {"capacity": capacity}, np.mean(ages[capacity + 1 :])
        expect(mean_age(capacity), measured, given=given, hint=hint, tolerance=0.05)


# %%


def mean_age(capacity):
    raise NotImplementedError


check_age(mean_age)

# %%
# .. solution::
#
#    The stored fragments are between 1 and ``capacity`` updates old, and all are equally likely to
#    be drawn. So the capacity controls how far off-policy the data is, as well as how much memory
#    it uses. A larger buffer is not always better.


def mean_age(capacity):
    return (capacity + 1) / 2


check_age(mean_age)

# wrong: counts from an age of 0
check_age.assert_rejects(lambda capacity: capacity / 2)

# %%
# Further reading
# ---------------
# - `IMPALA <https://arxiv.org/abs/1802.01561>`_ (Espeholt et al., 2018). Its Table 2 is the
#   experiment that we repeated.
# - In the package, ``rlfleet/experience/aggregator.py`` contains the buffer and the code that sends
#   work to the aggregators.
# - The next lesson, :lesson:`repeatable_async`, makes asynchronous training give the same result on
#   every run.
