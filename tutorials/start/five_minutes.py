"""
Train an agent in five minutes
==============================

What does distributed reinforcement learning look like when it works? In this lesson you train an
agent in three processes with a few lines of code, watch it balance a pole, and see where the course
goes.

.. objectives::

   - Train, save and evaluate an agent with ``rlfleet``.
   - Say what the workers and the learner do, and what they send to each other.
   - Read a learning curve, and explain why it differs from the evaluation score.

.. prerequisites::

   You should know Python and a little PyTorch. This page explains the reinforcement learning that
   it uses.

.. diagram:: Two workers and one learner run at the same time, each in its own process.
   :alt: Two workers step environments and send fragments of experience to a learner, which sends
      snapshots of its parameters back.

   =Workers: step environments with a copy of the policy
   *Learner: improves the policy

   Workers -> Learner: fragments of experience
   Learner --> Workers: snapshots of the parameters
"""

# %%
# The task
# --------
# In **reinforcement learning** (RL), a program called an **agent** learns by trial and error. An
# **environment** shows the agent an **observation**. The agent's **policy**, here a small neural
# network, chooses an **action**. The environment then returns a **reward** and the next
# observation. This exchange is one **environment step**, and the steps from a start to an end make
# up an **episode**. The sum of an episode's rewards is its **return**. Training searches for a
# policy with a high mean return.
#
# Our environment is CartPole, in which a pole stands on a cart. The observation is four numbers:
# the cart's position and velocity, and the pole's angle and angular velocity. The action pushes the
# cart left or right. An episode ends when the pole leans by more than 12 degrees, when the cart
# leaves the track, or after 500 steps. Every step has a reward of 1, so a pole that falls on step
# 23 gives a return of 23, and the best possible return is 500.
#
# In a notebook, run the next cell and let it finish. Loading PyTorch takes a few seconds, and if
# you press Stop during that time you must restart the kernel. You can safely stop any later cell.

# fold: Import the libraries, and load PyTorch
import tempfile

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.animation import FuncAnimation

import rlfleet
from rlfleet.testing import exercise, expect

rlfleet.plots.use_style()

# Parts of PyTorch load only when they are first used. One throwaway iteration loads them here.
with rlfleet.IMPALA("CartPole-v1", workers=0) as warm_up:
    warm_up.training_iteration()

# %%
# Train
# -----
# RL has no fixed data set. The policy has to produce its own training data by playing, and that
# often takes longer than learning from the data. Distributed RL therefore divides the work between
# two kinds of process:
#
# - A **worker** plays in several environments at once, using its own copy of the policy. It records
#   a short run of steps, called a **fragment**, and sends it to the learner.
# - The **learner** joins fragments into a **batch** and takes a gradient step on it, which we call
#   an **update**. It then sends the workers a **snapshot**, a copy of the network's new parameters.
#
# :class:`rlfleet.IMPALA` is an algorithm with this design. The next cell starts two workers and
# uses the current process as the learner. It trains until the mean return reaches 50, and then
# until it reaches 450. At both points it evaluates the agent in two ways, which we compare below.
# It also saves the agent before and after training. Leaving the inner ``with`` block shuts the
# workers down.

history, scores = [], {}
with tempfile.TemporaryDirectory() as folder:
    with rlfleet.IMPALA("CartPole-v1", workers=2, seed=0) as algo:
        algo.save(f"{folder}/before.pt")
        for goal in (50, 450):
            history += algo.train(stop_return=goal, max_steps=1_000_000)
            scores[goal] = {
                "training": history[-1]["return_mean"],
                "sampled": algo.evaluate(episodes=20, explore=True)["return_mean"],
                "greedy": algo.evaluate(episodes=20)["return_mean"],
            }
        algo.save(f"{folder}/after.pt")

    policies = {when: rlfleet.load_policy(f"{folder}/{when}.pt") for when in ("before", "after")}

assert scores[450]["training"] >= 450
assert scores[450]["greedy"] >= 300

# %%
# Every page of this course is a program that checks its claims with ``assert`` statements like
# these two. The site is built by running all the pages, so the numbers and figures that you see
# come from a real run. Yours will differ a little even with the same seed, because the order in
# which the workers finish depends on the operating system.
#
# The learning curve
# ------------------
# ``history`` is a list with one dict of results for each **iteration**, which is one round of
# collecting fragments and learning from them. The key ``return_mean`` holds the mean return of the
# last 100 training episodes, or ``None`` until the first episode has ended. A plot of it against
# the number of environment steps is called a **learning curve**.

# alt: Mean return against environment steps. It rises from under 50 to the dashed goal of 450.
# thumbnail
rlfleet.plots.learning_curve(history, goal=450)
plt.show()

# %%

# fold: Print the first and last results
first = next(result for result in history if result["return_mean"] is not None)
last = history[-1]
print(f"The mean return rose from {first['return_mean']:.0f} to {last['return_mean']:.0f}")
print(f"in {last['env_steps']:,} environment steps and {last['wall_s']:.1f} s.")
assert first["return_mean"] < 50

# %%
# The curve starts below 50, because a new network pushes almost at random. Training stops when the
# curve reaches the dashed line.
#
# Training score and evaluation score
# -----------------------------------
# At each goal we called ``evaluate``, which plays new episodes without learning from them.
#
# .. predict::
#
#    We first paused training as soon as the mean return reached 50. Roughly what did
#    ``algo.evaluate(episodes=20)`` score at that moment?
#
#    .. answer::
#
#       It scored far more than 50, usually several times as much. The two numbers measure different
#       policies, as explained below.

# fold: Print the three scores at each goal
labels = {
    "training": "last 100 training episodes",
    "sampled": "evaluation, sampled actions",
    "greedy": "evaluation, greedy actions",
}
print(f"{'':27}{'early':>7}{'final':>7}")
for kind, label in labels.items():
    print(f"{label:27}{scores[50][kind]:7.0f}{scores[450][kind]:7.0f}")
assert scores[50]["greedy"] > max(scores[50]["sampled"], scores[50]["training"])

# %%
# Read down the early column. There are two reasons why its scores differ, apart from the random
# variation in a mean of only 20 evaluation episodes.
#
# First, **the training score describes the past**. It averages 100 episodes, most of which were
# played by earlier versions of the policy. While the policy is improving, the average lags behind
# it. This lag is why the training score in the first row is usually lower than the current policy's
# score with sampled actions in the second.
#
# Second, **training and evaluation choose actions differently**. The network outputs a probability
# for each action, such as 0.8 for right and 0.2 for left. During training, the worker *samples*
# from those probabilities, so it pushes left one time in five. This **exploration** is how the
# agent discovers better actions, but it also causes mistakes. By default, evaluation is **greedy**:
# it always takes the most probable action. Passing ``explore=True`` makes evaluation sample its
# actions instead. The second and third rows therefore show the same network with and without
# exploration. Early in training, it often prefers the better action only slightly, so sampling
# costs it much of its score. By the end it is more certain, and both rows are usually at or near
# the limit of 500.
#
# Greedy actions usually score higher, but not on every task. When you report a score, say which
# kind it is.
#
# Watch it play
# -------------
# A saved policy can be used without any workers. ``policy.act`` takes an observation and returns
# the greedy action. Let us play one episode with the untrained policy and one with the trained
# policy, from the same starting state. The untrained policy's result need not match the start of
# the learning curve, which is a mean over many episodes with sampled actions.


def play(policy):
    """Play one episode, and return its observations."""
    env = gymnasium.make("CartPole-v1")
    observations, done = [env.reset(seed=0)[0]], False
    while not done:
        observation, _, terminated, truncated, _ = env.step(policy.act(observations[-1]))
        observations.append(observation)
        done = terminated or truncated
    return observations


episodes = {when: play(policy) for when, policy in policies.items()}
for when, observations in episodes.items():
    print(f"{when} training: {len(observations) - 1} steps")

# %%
# The animation shows the first 200 steps of both episodes, which is four seconds of simulated time.
# A pole changes colour when its episode ends. Compare how long each policy keeps its pole up.

# fold: Animate the two episodes
fig, axes = plt.subplots(1, 2, figsize=(6.4, 2.6))


def draw(step):
    for ax, (when, episode) in zip(axes, episodes.items(), strict=True):
        shown = min(step, len(episode) - 1)
        x, _, angle, _ = episode[shown]
        ended = shown == len(episode) - 1
        ax.clear()
        ax.axhline(-0.12, color="grey", linewidth=1)
        ax.add_patch(plt.Rectangle((x - 0.25, -0.11), 0.5, 0.22, color="C0"))
        ax.plot([x, x + np.sin(angle)], [0, np.cos(angle)], "C3" if ended else "C1", linewidth=6)
        ax.text(0, -0.4, f"ended at step {shown}" if ended else f"step {shown}", ha="center")
        ax.set(xlim=(-1.2, 1.2), ylim=(-0.5, 1.2), aspect="equal", title=f"{when} training")
        ax.axis("off")


# alt: Two carts with poles, one pushed by the policy from before training and one by the policy
#   from after it. Under each is its count of steps, which stops when its episode ends.
plt.close(fig)
FuncAnimation(fig, draw, frames=range(0, 200, 4), interval=80)

# %%
# The same from a terminal
# ------------------------
# The ``rlfleet`` command does the same without any Python. The first line trains, and writes its
# results and checkpoints (saved copies of the agent) to the folder ``runs/cartpole``. The second
# evaluates the agent in that folder.
#
# .. code-block:: console
#
#    $ rlfleet train impala CartPole-v1 --workers 2 --stop-return 450 --out runs/cartpole
#    $ rlfleet evaluate runs/cartpole --episodes 20
#
# Why use IMPALA?
# ---------------
# CartPole does not need three processes. In :lesson:`agent_and_observers`, a much simpler algorithm
# called REINFORCE learns it in far fewer environment steps. That lesson has hyperparameters chosen
# for CartPole, and it stops on the mean of only 10 episodes, so its score catches up with its
# policy sooner than our mean of 100 does. Both differences favour REINFORCE, so the comparison is
# not fair. Still, IMPALA is not designed to save environment steps. It is designed to save time:
#
# - REINFORCE must wait for whole episodes before each update. IMPALA learns from short fragments,
#   so it also works when episodes last for hours or never end.
# - REINFORCE needs data from the current policy, so it alternates between collecting data, which is
#   also called *sampling*, and learning. IMPALA can use data from a slightly older policy, so
#   sampling and learning run at the same time, and a slow worker delays nobody else.
#
# For example, suppose that one environment step takes 10 ms. A million steps then take nearly three
# hours in one process, and under two minutes on 100 workers, provided that the learner keeps up. An
# algorithm that can keep those workers busy finishes before the single process does, even if it
# needs ten times as many steps. The fewer steps an algorithm needs to reach a given return, the
# higher its **sample efficiency**. The number of steps that it processes each second is its
# **throughput**. We use CartPole because it lets you see the whole system work in seconds.
#
# Recap
# -----
# - Workers step environments and send fragments. The learner updates the network and sends
#   snapshots back.
# - The training score is a mean over past episodes with sampled actions. The evaluation score
#   measures the current policy, by default with greedy actions.
# - Distributed RL raises throughput. It does not, by itself, reduce the number of steps needed.
#
# Questions
# ---------
# .. question::
#
#    A policy's last 100 training episodes are 20 old ones with a return of 250, and 80 newer ones
#    with a return of 500. What is ``return_mean``, and what do you expect from ``evaluate``?
#
#    .. answer::
#
#       ``return_mean`` is :math:`0.2 \times 250 + 0.8 \times 500 = 450`. Evaluation uses only the
#       current policy, so expect about 500.
#
# .. question::
#
#    Why do the workers not use greedy actions during training, if those score higher?
#
#    .. answer::
#
#       A greedy policy always takes the same action for the same observation, so the learner could
#       never find out whether the other action would have been better.
#
# Exercises
# ---------
# In the notebook, write your answer in place of ``raise NotImplementedError`` and run its cell. The
# check tells you whether the answer is right, and gives a hint if it is not.
#
# .. exercise:: Train another algorithm
#    :difficulty: easy
#    :minutes: 5
#
#    :class:`rlfleet.PPO` is another algorithm, which :lesson:`ppo` explains, and it is used in the
#    same way as IMPALA. Write ``train_ppo(goal, path)``. It should train PPO on CartPole until the
#    mean return reaches ``goal``, save the trained agent at ``path``, and return the history. Pass
#    ``workers=0`` to run everything in this process.


@exercise
def check_training(train_ppo):
    with tempfile.TemporaryDirectory() as folder:
        given = {"goal": 100, "path": f"{folder}/ppo.pt"}
        reached = train_ppo(*given.values())[-1]["return_mean"] or 0
        hint = "Give train the goal as stop_return, and enough steps to get there."
        expect(reached, "a return of 100 or more", ok=reached >= 100, given=given, hint=hint)
        with rlfleet.restore(given["path"], workers=0) as algo:
            name, steps = type(algo).__name__, algo.training_iteration()["env_steps"]
    expect(name, "PPO", given=given, hint="That file holds another algorithm.")
    hint = "The file holds an untrained agent. Save it after training."
    expect(steps, "a run of over 5,000 steps", ok=steps > 5000, given=given, hint=hint)


# %%


def train_ppo(goal, path):
    raise NotImplementedError


check_training(train_ppo)

# %%
# .. solution::


def train_ppo(goal, path):
    with rlfleet.PPO("CartPole-v1", workers=0, seed=0) as algo:
        history = algo.train(stop_return=goal, max_steps=200_000, progress=False)
        algo.save(path)
    return history


check_training(train_ppo)

# wrong: saves the agent before training it


def saves_too_soon(goal, path):
    with rlfleet.PPO("CartPole-v1", workers=0, seed=0) as algo:
        algo.save(path)
        return algo.train(stop_return=goal, max_steps=200_000, progress=False)


check_training.assert_rejects(saves_too_soon)

# %%
# Where the course goes
# ---------------------
# The rest of the course builds the system that you have just run. Each lesson writes one part of
# it, breaks that part in a way that happens in practice, finds the cause, and adds a test for the
# fix. The next lesson, :lesson:`policy_gradients`, explains why the agent learns at all.
#
# The home page has :ref:`every lesson in order <the-path>`, and shorter :ref:`routes
# <short-routes>` with only those that you need for one goal. If you already have a task to solve,
# go to :lesson:`your_own_environment`. If a run is already failing, look it up in
# :doc:`/reference/symptoms`.
#
# Further reading
# ---------------
# - Espeholt et al. (2018), `IMPALA <https://arxiv.org/abs/1802.01561>`_, introduces the algorithm
#   that you ran. The paper calls workers *actors*.
