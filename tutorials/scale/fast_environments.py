r"""
Fast environments
=================

Will a faster environment make your training faster, and by how much? We step many copies of a task
in three ways, and measure where a run spends its time. Then we find and fix a common bug, in which
a training loop learns from the automatic reset between two episodes as if it were a real step.

.. objectives::

   - Measure the fraction of a run that the environment takes, and predict a speed-up from it with
     Amdahl's law.
   - Choose among a Python loop, subprocesses and a native vector environment.
   - Record which operations an update spends its time on with ``torch.profiler``.
   - Keep the automatic resets between episodes out of your training data.

.. prerequisites::

   You need PPO from :lesson:`ppo`, and termination and truncation from
   :lesson:`episode_boundaries`. :lesson:`pixels` introduces convolutional policies.

.. diagram:: Three ways to step many copies of an environment. The policy sees the same batch of
   observations from each.
   :alt: A policy sends a batch of actions to a Python loop, to subprocesses, or to a native vector
      environment.

   . | *Policy: one action for each copy | .
   Python loop: copy after copy | =Subprocesses: one copy in each | Native: all in one call

   Policy <-> Python loop
   Policy <-> Subprocesses
   Policy <-> Native
"""

# %%
# Three kinds of vector environment
# ---------------------------------
# A **vector environment** holds several copies of a task. Its ``step`` takes one action for each
# copy, and returns arrays with one row for each copy. There are three common ways to build one.
#
# - A **Python loop** calls each copy's ``step`` in turn. Gymnasium calls this ``SyncVectorEnv``.
# - With **subprocesses**, each copy lives in a process of its own, so the copies can run on
#   different cores. Every step then needs a message to each process and a reply. This is
#   ``AsyncVectorEnv``.
# - A **native vector environment** is written to step all the copies in one call, in NumPy, C++ or
#   GPU code. Python's overhead is paid once for the batch, and not once for each copy.
#
# We try them on two tasks. A step of CartPole is a few lines of arithmetic, and Gymnasium has a
# native version in NumPy. A step of Pong emulates four frames of an Atari console and then shrinks
# the picture. The package ale-py, which provides the Atari games, has a native version that does
# all of this in C++ on several threads.

# requires: ale-py opencv-python-headless
# fold: Imports
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import ale_py
import gymnasium
import matplotlib.pyplot as plt
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import rlfleet
from rlfleet.envs.source import EnvSource
from rlfleet.experience.rollout import RolloutWorker
from rlfleet.testing import exercise, expect

rlfleet.plots.use_style()
torch.set_num_threads(1)
gymnasium.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)

# %%


def cartpole():
    return gymnasium.make("CartPole-v1")


def pong():
    env = gymnasium.make("ALE/Pong-v5", frameskip=1)  # the wrapper skips frames itself
    return FrameStackObservation(AtariPreprocessing(env), 4)


def make_vector(task, kind, num_envs):
    single, name = (cartpole, "CartPole-v1") if task == "CartPole" else (pong, "ALE/Pong-v5")
    if kind == "loop":
        return SyncVectorEnv([single] * num_envs)
    if kind == "subprocesses":
        return AsyncVectorEnv([single] * num_envs, context="fork")
    return gymnasium.make_vec(name, num_envs, vectorization_mode="vector_entry_point")


KINDS = "loop", "subprocesses", "native"

# %%
# Subprocesses pay off only if a step takes much longer than a message. Suppose that a step takes 10
# microseconds (µs) on CartPole and 1,000 µs on Pong, and that a message and its reply take 50 µs.
# Two cores can at best halve the time of a step, which saves 5 µs on CartPole and 500 µs on Pong.
# So only Pong can gain.


def step_time(envs, steps):
    """The median time that one copy's step takes, with random actions."""
    envs.reset(seed=0)
    times = []
    for _ in range(steps):
        actions, start = envs.action_space.sample(), time.perf_counter()
        envs.step(actions)
        times.append(time.perf_counter() - start)
    envs.close()
    return median(times) / envs.num_envs


SIZES = {"CartPole": (16, 500), "Pong": (4, 200)}  # copies, and steps to time
step_times = {
    (task, kind): step_time(make_vector(task, kind, copies), steps)
    for task, (copies, steps) in SIZES.items()
    for kind in KINDS
}

# %%

# fold: Plot the time of a step
# alt: Two bar charts of the time for one step of one copy, for CartPole and for Pong, each with a
#   bar for the loop, the subprocesses and the native vector environment.
# thumbnail
fig, axes = plt.subplots(1, 2, figsize=(7, 2.4), sharey=True, layout="constrained")
for ax, (task, (copies, _)) in zip(axes, SIZES.items(), strict=True):
    micros = [1e6 * step_times[task, kind] for kind in KINDS]
    ax.bar_label(
        ax.barh(KINDS, micros), fmt="{:,.1f}" if task == "CartPole" else "{:,.0f}", padding=3
    )
    ax.set(title=f"{task}, {copies} copies", xlabel="µs for one step of one copy")
    ax.margins(x=0.25)
axes[0].invert_yaxis()
plt.show()
print(f"This machine has {os.cpu_count()} cores.")

# %%
# Shorter bars are better, and the two panels have different scales. On CartPole, the messages cost
# more than the work, so subprocesses are slower than the loop. On Pong, most of the time goes to
# the emulator, which is C++ in all three cases. Subprocesses and the native version's threads can
# both spread that work over the cores, if the cores are idle. But a real message costs more than we
# supposed above, because its process must wake up and the frames must be copied. So with only two
# cores, subprocesses can be slower than the loop even on Pong.
#
# Where a run spends its time
# ---------------------------
# A run also chooses actions and learns, and a faster environment shortens neither. To **profile** a
# program is to measure where its time goes. Each training iteration returns a
# :doc:`result </reference/results>`, whose ``timers`` give the time spent on learning. To measure
# the time inside the environment's ``step``, we write a small wrapper, ``Timed``.
#
# To give ``rlfleet`` a vector environment, pass a function with a parameter named ``num_envs``.
# Each worker, the part of a run that steps environments, calls it once. With ``workers=0``,
# everything runs in this process, one stage after another, so the stages' times add up to the
# total. At the end, :meth:`~rlfleet.IMPALA.call_envs` calls the wrapper's ``seconds`` method to
# read the environment's time.


class Timed(gymnasium.vector.VectorWrapper):
    total = 0.0

    def step(self, actions):
        start = time.perf_counter()
        outcome = self.env.step(actions)
        self.total += time.perf_counter() - start
        return outcome

    def seconds(self):
        return self.total


def profile(kind, iterations=5):
    """Train PPO on CartPole, and return the seconds that each stage takes in an iteration."""

    def make(num_envs, seed):
        return Timed(make_vector("CartPole", kind, num_envs))

    with rlfleet.PPO(make, workers=0, envs_per_worker=16, seed=0) as algo:
        start = time.perf_counter()
        results = [algo.training_iteration() for _ in range(iterations)]
        total, (environment,) = time.perf_counter() - start, algo.call_envs("seconds")
    learning = sum(result["timers"]["learn"] for result in results)
    stages = {"environment": environment, "learning": learning}
    stages["acting and the rest"] = total - environment - learning
    return {stage: seconds / iterations for stage, seconds in stages.items()}


# The kinds take turns, and we keep each one's fastest run, which other programs disturbed least.
rounds = [{kind: profile(kind) for kind in KINDS} for _ in range(3)]
profiles = {kind: min((r[kind] for r in rounds), key=lambda x: sum(x.values())) for kind in KINDS}

# %%

# fold: Plot the stages of an iteration
# alt: A stacked bar for each kind of vector environment shows the milliseconds that an iteration
#   spends in the environment, in learning, and in acting and the rest.
fig, ax = plt.subplots(figsize=(7, 2.6), layout="constrained")
left = np.zeros(len(KINDS))
for stage in profiles["loop"]:
    widths = [1e3 * profiles[kind][stage] for kind in KINDS]
    ax.barh(KINDS, widths, left=left, label=stage)
    left += widths
ax.invert_yaxis()
ax.set(xlabel="milliseconds for an iteration of 1,024 steps")
fig.legend(ncols=3, loc="outside upper center")
plt.show()

# %%
# Compare the environment's segment with the whole bar for the loop, because that segment is all
# that a faster environment can save. Learning does the same amount of work in all three runs, so
# any difference between its segments comes from the state of the machine, such as its load.
#
# Amdahl's law
# ------------
# Suppose that one part of a program takes a fraction :math:`p` of its time, and that we make this
# part :math:`s` times as fast. The rest still takes :math:`1 - p` of the original time, and the
# part now takes :math:`p / s`. So the whole program's speed-up is
#
# .. math:: S = \frac{1}{(1 - p) + p / s}
#
# This is **Amdahl's law**. For example, if the environment takes 30% of a run and becomes 10 times
# as fast, then :math:`S = 1 / (0.7 + 0.03) = 1.37`. Even an environment that took no time at all
# would give only :math:`1 / 0.7 = 1.43`. The law covers a slow-down too, with :math:`s < 1`.
#
# We take :math:`p` from the run with the loop. For :math:`s`, we divide the loop's step time on
# CartPole, which we measured earlier, by that of each other kind. Then we compare the predicted
# speed-up with the measured speed-up of the runs that we have just timed.


def amdahl(p, s):
    return 1 / (1 - p + p / s)


totals = {kind: sum(stages.values()) for kind, stages in profiles.items()}
p = profiles["loop"]["environment"] / totals["loop"]
print(f"With the loop, p = {p:.2f}, so no environment can give more than {1 / (1 - p):.2f}.")
for kind in "subprocesses", "native":
    s = step_times["CartPole", "loop"] / step_times["CartPole", kind]
    measured = totals["loop"] / totals[kind]
    print(f"{kind}: s = {s:.2f}, predicted S = {amdahl(p, s):.2f}, measured S = {measured:.2f}")
assert round(amdahl(0.3, 10), 2) == 1.37 and 0 < p < 1

# %%
# Compare :math:`s` with the predicted :math:`S` for the native environment. Its steps are faster
# than the loop's, but the predicted gain is small, because the environment is only a part of the
# run. The law assumes that the other stages take the same time in every run. On a busy machine,
# their variation can exceed the whole gain, so the measured :math:`S` can be far from the
# prediction, and even below 1.
#
# So measure :math:`p` before you rewrite an environment. The law applies to stages that take turns.
# When workers collect steps at the same time as the learner updates the network, the slower of the
# two alone sets the pace, as :lesson:`capacity_planning` shows.
#
# Inside an update: the PyTorch profiler
# --------------------------------------
# When learning is the largest stage, the next question is which operations it spends its time on.
# ``torch.profiler`` records a **trace**: the start and the duration of every **operator**, or
# tensor operation, that runs inside a ``with`` block. ``record_function`` adds labels of your own.
#
# We trace a forward and a backward pass of a small convolutional network on a minibatch of 256
# observations. The network comes from ``preset="atari"``, the settings that ``rlfleet`` provides
# for Atari games. The first pass is slower, because PyTorch allocates memory and chooses an
# implementation for each operator, so we run one pass before we start to record.

with rlfleet.PPO("ALE/Pong-v5", preset="atari", workers=0, envs_per_worker=1, seed=0) as algo:
    network, shape = algo.network, algo.policy.observation_space.shape
frames = torch.randint(256, (256, *shape), dtype=torch.uint8)


def forward_and_backward():
    with torch.profiler.record_function("forward"):
        logits, values = network(frames)
    with torch.profiler.record_function("backward"):
        (logits.sum() + values.sum()).backward()  # the work is the same for any loss


forward_and_backward()
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
    forward_and_backward()

operators = sorted(trace.key_averages(), key=lambda row: -row.self_cpu_time_total)
whole = sum(row.self_cpu_time_total for row in operators)
print(f"{'operator':<30}{'calls':>6}{'self time':>11}")
for row in operators[:6]:
    print(f"{row.key:<30}{row.count:>6}{row.self_cpu_time_total / whole:>11.0%}")

# %%
# Operators call other operators. An operator's **total time** includes those calls, and its
# **self time** leaves them out. Sort by self time, because it counts each moment only once. The
# table shows the six largest self times, as percentages of the whole trace.
#
# The prefix ``aten::`` stands for ATen, PyTorch's tensor library. Names with ``convolution`` in
# them belong to the two convolutional layers, and ``copy_`` copies a tensor or converts its type.
# The matrix products of the linear layers, ``mm`` and ``addmm``, may be too small to appear. Our
# labels ``forward`` and ``backward`` can appear too, with the time spent between their operators.
#
# The same trace can be drawn as a timeline, with each call below the one that made it. To explore
# one yourself, save it with ``trace.export_chrome_trace("trace.json")``, and open that file in
# `Perfetto <https://ui.perfetto.dev>`_.

# fold: Draw the trace as a timeline
# alt: A timeline of the trace. The top row has the forward and the backward pass, and the rows
#   below have the operators that each calls, coloured as convolutions, matrix products or other
#   work.


def depth(event):
    return 0 if event.cpu_parent is None else 1 + depth(event.cpu_parent)


def family(name):
    if "conv" in name.lower():
        return "convolutions"
    return "matrix products" if any(x in name.lower() for x in ("mm", "linear")) else "other"


events = [event for event in trace.events() if depth(event) < 3]
began = min(event.time_range.start for event in events)
colours = {"convolutions": "C0", "matrix products": "C1", "other": "C2"}
fig, ax = plt.subplots(figsize=(7, 2.4), layout="constrained")
for event in events:
    start, width = (event.time_range.start - began) / 1e3, event.time_range.elapsed_us() / 1e3
    if depth(event):
        ax.barh(depth(event), width, left=start, color=colours[family(event.name)])
    elif event.name in ("forward", "backward"):
        ax.barh(0, width, left=start, fill=False, edgecolor="black")
        ax.text(start + width / 2, 0, event.name, ha="center", va="center")
handles = [plt.Rectangle((0, 0), 1, 1, color=colour) for colour in colours.values()]
fig.legend(handles, colours, ncols=3, loc="outside upper center")
ax.set(xlabel="milliseconds", ylabel="depth of the call", yticks=[0, 1, 2], ylim=(2.6, -0.6))
ax.grid(False)
plt.show()

with tempfile.TemporaryDirectory() as folder:
    trace.export_chrome_trace(str(path := Path(folder, "trace.json")))
    assert "aten::convolution" in path.read_text()
assert {row.key: row.count for row in operators}["aten::convolution"] == 2

# %%
# Look for the widest bars first. If they are convolutions, use smaller images or fewer filters.
# Many thin bars with gaps between them mean that Python's overhead dominates, and a larger
# minibatch spreads that overhead over more observations. On a GPU, add ``ProfilerActivity.CUDA`` to
# ``activities``, because the CPU's times show only how long it takes to queue work for the GPU.
#
# The step that never happened
# ----------------------------
# The copies in a vector environment end their episodes at different times, so the vector
# environment resets each copy automatically. This is **autoreset**. Gymnasium's default mode, which
# ale-py also uses, is **next-step autoreset**. The step that ends an episode returns the final
# observation. The *next* call of ``step`` ignores that copy's action, and returns the first
# observation of a new episode with a reward of 0.
#
# A training loop that was written for a single environment treats that reset as a **transition**,
# a real move from one state to the next. We show the effect with tabular **Q-learning**. It keeps
# a table :math:`Q(x, a)` of the return that it expects after action :math:`a` in state :math:`x`.
# After a transition to :math:`x'` with reward :math:`r`, our loop moves that entry halfway towards
# the target :math:`r + \max_{a'} Q(x', a')`, or towards :math:`r` alone if the episode has
# terminated. We use no discount. The **greedy policy** takes the action with the largest entry, and
# the loop follows it except on 20% of steps, when it explores with a random action.
#
# The task is CliffWalking, a grid in which each move has a reward of :math:`-1`. A fall from the
# cliff has a reward of :math:`-100`, and sends the agent back to the start. The shortest path to
# the goal has 13 moves, and we truncate episodes after 25. The task is deterministic, so we know
# the right values exactly: in a state that is :math:`d` moves from the goal, the best action has
# the value :math:`-d`.


# For each state and action: [(probability, next state, reward, terminated)].
RULES = gymnasium.make("CliffWalking-v1").unwrapped.P


def cliffs(num_envs, seed=None, mode="NextStep"):
    def single():
        return gymnasium.make("CliffWalking-v1", max_episode_steps=25)

    return SyncVectorEnv([single] * num_envs, autoreset_mode=mode)


def q_learning(seed, skip_resets, steps=2000, copies=8):
    envs, rng, q = cliffs(copies), np.random.default_rng(seed), np.zeros((48, 4))
    states, resetting = envs.reset(seed=seed)[0], np.zeros(copies, bool)
    transitions, tables = [], []
    for _ in range(steps):
        explore = rng.random(copies) < 0.2
        actions = np.where(explore, rng.integers(4, size=copies), q[states].argmax(1))
        after, rewards, terminated, truncated, _ = envs.step(actions)
        use = ~resetting if skip_resets else np.ones(copies, bool)
        s, a, targets = states[use], actions[use], (rewards + ~terminated * q[after].max(1))[use]
        q[s, a] += 0.5 * (targets - q[s, a])
        transitions += zip(s, a, rewards[use], after[use], strict=True)
        tables.append(q.copy())
        states, resetting = after, terminated | truncated
    return np.array(tables), transitions


# %%
# .. predict::
#
#    With ``skip_resets=False``, the loop learns from every row that ``step`` returns, including the
#    resets. Only a small fraction of the rows are resets. Does it still learn to reach the goal
#    reliably?
#
#    .. answer::
#
#       No. Its values improve at first, and nothing raises an error, which makes the bug easy to
#       miss. But the values then drift away from the right ones, and the greedy policy reaches the
#       goal only occasionally.

SEEDS = range(3)
runs = {"every row": [q_learning(seed, skip_resets=False) for seed in SEEDS]}
runs["resets skipped"] = [q_learning(seed, skip_resets=True) for seed in SEEDS]

# %%

# fold: Plot how good the policy and the values are
# alt: Two panels against steps. When resets are skipped, the greedy policy comes to reach the goal
#   every time, and the error of the values falls to 0. When every row is used, the policy reaches
#   the goal only occasionally, and the error falls and then grows.
PATH = [36, *range(24, 36)]  # the states on the shortest path
PATH_ACTIONS = [0, *[1] * 11, 2]  # up, right eleven times, down


def reaches_goal(q):
    state = 36
    for _ in range(25):
        ((_, state, _, done),) = RULES[state][q[state].argmax()]
        if done:
            return True
    return False


fig, axes = plt.subplots(1, 2, figsize=(7, 2.9), layout="constrained")
final = {}
for (label, results), colour in zip(runs.items(), ["C1", "C0"], strict=True):
    tables = np.array([tables for tables, _ in results])
    errors = abs(tables[:, :, PATH, PATH_ACTIONS] - np.arange(-13, 0)).mean(-1)
    reached = np.array([[reaches_goal(q) for q in run] for run in tables])
    final[label] = reached[:, -500:].mean(), errors[:, -500:].mean(1)
    for ax, values in zip(axes, (reached, errors), strict=True):
        means = values.reshape(len(SEEDS), -1, 100).mean(-1)
        lines = ax.plot(8 * np.arange(100, 2001, 100), means.T, color=colour)
    lines[0].set_label(label)
axes[0].set(
    xlabel="environment steps",
    ylabel="fraction of the time",
    title="Greedy policy reaches the goal",
)
axes[1].set(
    xlabel="environment steps", ylabel="mean absolute error", title="Values on the shortest path"
)
axes[1].legend()
plt.show()
for label, (fraction, errors) in final.items():
    print(f"{label}: reaches the goal {fraction:.0%} of the time, value error {errors.mean():.2f}")
assert final["resets skipped"][1].max() < 0.01 < final["every row"][1].min()
assert final["resets skipped"][0] == 1 and 0 < final["every row"][0] < 0.5

# %%
# Each line is one seed, and the printed numbers are averages over the last quarter of the runs. The
# left panel shows how often the greedy policy, checked after every update, reaches the goal. The
# right panel shows how far the table's entries along the shortest path are from the right values.
# When resets are skipped, the error falls to 0. When every row is used, it falls and then grows.
#
# These curves do not show the cause, so we check the training data. CliffWalking exposes the next
# state and the reward for every state and action, and we saved them as ``RULES``. We
# can therefore look up whether each transition that the loop used was possible.


def impossible(transitions):
    def possible(state, action, reward, after):
        ((_, true_after, true_reward, _),) = RULES[state][action]
        return (after, reward) == (true_after, true_reward)

    return [transition for transition in transitions if not possible(*transition)]


_, used = runs["every row"][0]
false = impossible(used)
print(f"every row: {len(false):,} of {len(used):,} transitions are impossible")
print("next states:", {int(x[3]) for x in false}, "rewards:", {float(x[2]) for x in false})
print(f"resets skipped: {len(impossible(runs['resets skipped'][0][1]))} are impossible")
assert {(r, after) for _, _, r, after in false} == {(0, 36)}
assert not any(impossible(transitions) for _, transitions in runs["resets skipped"])

# %%
# Every impossible transition leads to state 36, the start, with a reward of 0. These false
# transitions are the resets. Suppose that an episode is truncated one move from the goal. The loop
# then learns that its next action leads back to the start, so an entry that should be :math:`-1` is
# pulled towards the value of the start, which should be :math:`-13`. The error spreads backwards
# along the path and lowers the value of the start itself, so the next false target is lower still.
#
# After a termination, the false transition begins at the goal. This does no harm to a table,
# because no target uses the goal's entries. It would affect a neural network, because an update for
# one state changes the parameters that every state uses.
#
# The fix is the mask ``~resetting`` in ``q_learning``: remember which copies ended an episode at
# the previous step, and leave their rows out. If your environment does not expose its rules, replay
# the actions that your loop stored for one copy in a single environment with the same seed, and
# check that the observations and rewards match the stored ones.
#
# The other autoreset modes
# -------------------------
# A Gymnasium vector environment declares its mode in ``metadata["autoreset_mode"]``, and each mode
# requires something different of your loop. To **bootstrap** from an observation is to use its
# estimated value in a target, as Q-learning does with :math:`x'`.
#
# .. list-table::
#    :header-rows: 1
#    :widths: 20 40 40
#
#    * - Mode
#      - The step that ends an episode returns
#      - Your loop must
#    * - Next step
#      - The final observation
#      - Leave out the following step.
#    * - Same step
#      - The first observation of the next episode
#      - Bootstrap from the final observation, which is in ``info["final_obs"]``.
#    * - Disabled
#      - The final observation
#      - Reset the copies that ended, by calling ``reset`` with the option ``reset_mask``.
#
# The workers of ``rlfleet`` read the mode, and store their data in the same way for all three.
# After each episode comes a **filler step**, a row that holds the final observation but is not a
# transition. The mask ``steps.valid`` is false there, and every loss skips that row. For each mode,
# we collect a **fragment**, the block of consecutive steps that a worker sends to the learner, and
# check that all its valid steps are possible.

for mode in "NextStep", "SameStep", "Disabled":
    with rlfleet.PPO(cliffs, env_kwargs={"mode": mode}, workers=0, seed=0) as algo:
        worker = RolloutWorker(EnvSource(cliffs, {"mode": mode}), algo.policy, 4, seed=0)
    steps = worker.sample(100).steps
    columns = steps.obs[:-1], steps.actions, steps.rewards, steps.obs[1:]
    valid = list(zip(*(column[steps.valid] for column in columns), strict=True))
    print(f"{mode}: {len(valid)} valid steps, {len(impossible(valid))} impossible")
    assert len(valid) > 380 and not impossible(valid)

# %%
# Pong on two cores
# -----------------
# ``preset="atari"`` combines what we have seen. Each worker steps ale-py's native vector
# environment. With the usual frames of 84 by 84 pixels, learning would be by far the largest stage
# on a CPU, so the preset uses frames of 42 by 42 pixels and a network with two small convolutional
# layers, of which the first sees the differences between frames. These choices are ours. The rest
# is standard:
#
# - The agent acts on every fourth frame, and sees a stack of the last four frames that it acted on.
# - With **sticky actions**, the emulator repeats the previous action in place of the chosen one
#   with a probability of 0.25, as ``ALE/Pong-v5`` specifies. This randomness stops an agent from
#   memorising one winning sequence of actions.
# - The learner sees rewards clipped to between :math:`-1` and 1. The reported return is the real
#   score of a whole game, which in Pong lies between :math:`-21` and 21.
#
# The command below trains with IMPALA, an algorithm whose workers keep collecting steps while the
# learner updates the network.
#
# .. code-block:: console
#
#    $ rlfleet train impala ALE/Pong-v5 --preset atari --max-steps 1.3e6
#
# Training takes too long to repeat whenever this page is built, so the following are stored runs.
# Two of them use PPO. The one with seed 1 is much longer, and it ran on a faster CPU.
#
# .. benchmark:: atari Pong
#
# A score above 0 means that the agent wins more points than the built-in opponent. IMPALA's three
# seeds differ widely, so one run alone would say little about an algorithm. Published scores of
# about 20 were measured without sticky actions, which makes the game easier.
#
# Recap
# -----
# - A **native vector environment** steps all its copies in one call. **Subprocesses** help only
#   when a step costs much more than a message.
# - By **Amdahl's law**, speeding up a fraction :math:`p` of a run makes the whole run at most
#   :math:`1 / (1 - p)` times as fast. Profile first.
# - In a ``torch.profiler`` **trace**, sort the operators by **self time**.
# - Under **next-step autoreset**, the step after an episode's end is not a transition. Learning
#   from it raises no error but can ruin the values and the policy, so check the training data.
#
# Questions
# ---------
# .. question::
#
#    A run spends 20% of its time in the environment and 70% in learning. You can make the
#    environment 100 times as fast, or learning twice as fast. Which gains more?
#
#    .. answer::
#
#       Learning does. It gives :math:`1 / (0.3 + 0.35) = 1.54`, and the environment gives
#       :math:`1 / (0.8 + 0.002) = 1.25`.
#
# .. question::
#
#    Under next-step autoreset, what fraction of the rows are false transitions if episodes last 4
#    steps? What if they last 1,000?
#
#    .. answer::
#
#       Each episode adds one, so the fractions are 1 in 5 and 1 in 1,001. The bug can go unnoticed
#       on a task with long episodes, and then do real harm on one with short episodes.
#
# .. question::
#
#    Under same-step autoreset, a loop ignores ``info["final_obs"]``. Are its targets wrong after a
#    termination, after a truncation, or after both?
#
#    .. answer::
#
#       Only after a truncation, where it bootstraps from the first observation of the next episode.
#       After a termination, the target does not use the next observation.
#
# Exercises
# ---------
# .. exercise:: Mark the real steps
#    :difficulty: medium
#    :minutes: 10
#
#    A loop collects ``T`` steps of ``B`` copies under next-step autoreset, and then learns from
#    them all at once. Write ``real_steps(terminated, truncated, ended_before)``. The first two are
#    boolean arrays of shape ``[T, B]``. The third has shape ``[B]``, and says which copies ended an
#    episode at the last step of the previous collection. Return a boolean array of shape ``[T, B]``
#    that is true for real transitions.


@exercise
def check_real_steps(real_steps):
    terminated = np.array([[0, 0], [1, 0], [0, 0], [0, 1]], bool)
    truncated = np.array([[0, 1], [0, 0], [0, 0], [0, 0]], bool)
    for before in [False, False], [True, False]:
        given = {"terminated": terminated, "truncated": truncated, "ended_before": np.array(before)}
        wanted = np.array([[not before[0], 1], [1, 0], [0, 1], [1, 1]], bool)
        hint = "A row is a reset if the row before it ended an episode, in either way."
        expect(real_steps(*given.values()), wanted, given=given, hint=hint)


# %%


def real_steps(terminated, truncated, ended_before):
    raise NotImplementedError


check_real_steps(real_steps)

# %%
# .. solution::
#
#    A step is a reset if the step before it ended an episode. So we shift the flags one step later
#    in time, use ``ended_before`` for the first step, and negate the result.


def real_steps(terminated, truncated, ended_before):
    ended = terminated | truncated
    return ~np.concatenate([ended_before[None], ended[:-1]])


check_real_steps(real_steps)

# wrong: drops the last real step, forgets truncation, or forgets the previous collection
check_real_steps.assert_rejects(lambda terminated, truncated, before: ~(terminated | truncated))
check_real_steps.assert_rejects(lambda ended, _, before: real_steps(ended, ended, before))
check_real_steps.assert_rejects(lambda a, b, before: real_steps(a, b, before & False))

# %%
# .. exercise:: How fast must the environment be?
#    :difficulty: easy
#    :minutes: 5
#
#    The environment takes a fraction ``p`` of a run, and you want the whole run to be ``goal``
#    times as fast. Write ``needed(p, goal)``, which returns the speed-up that the environment
#    needs, or ``float("inf")`` if no speed-up is enough.


@exercise
def check_needed(needed):
    for fraction, goal, wanted in (0.75, 2, 3), (0.9, 4, 6), (1.0, 5, 5):
        hint = "Solve Amdahl's law for s."
        expect(needed(fraction, goal), wanted, given={"p": fraction, "goal": goal}, hint=hint)
    found, hint = needed(0.3, 2), "The other 70% alone take more than half of the original time."
    expect(found, "inf", ok=found == float("inf"), given={"p": 0.3, "goal": 2}, hint=hint)


# %%


def needed(p, goal):
    raise NotImplementedError


check_needed(needed)

# %%
# .. solution::


def needed(p, goal):
    left = 1 / goal - (1 - p)  # the time that remains for the environment
    return p / left if left > 0 else float("inf")


check_needed(needed)

# wrong: scales the goal by the fraction, or returns a negative speed-up
check_needed.assert_rejects(lambda p, goal: goal / p)
check_needed.assert_rejects(lambda p, goal: p / (1 / goal - (1 - p)))

# %%
# Further reading
# ---------------
# - :section:`algorithms#vector-environments` says what the package needs from a vector environment,
#   and :section:`recipes#envpool` has a recipe for EnvPool, a collection of native ones.
# - Gymnasium's `AtariPreprocessing
#   <https://gymnasium.farama.org/_modules/gymnasium/wrappers/atari_preprocessing>`_ describes each
#   stage of the standard Atari preprocessing.
# - The `torch.profiler reference <https://docs.pytorch.org/docs/2.15/profiler.html>`_ explains how
#   to record a few steps of a long run.
