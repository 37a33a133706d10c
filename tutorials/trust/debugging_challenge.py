r"""
The debugging challenge
=======================

Can you find a bug that nobody has pointed out to you? Eight short training runs each contain one
bug. You get their diagnostics, their code, and a check that tests your fix. The first six bugs come
from a list of suspects. The last two are on no list, and you must find them by measuring.

.. objectives::

   - Read a run's diagnostics against those of a healthy run.
   - Go from a symptom to the stage of training that can cause it, before you read any code.
   - Tell a fix of the cause from a change that only hides the symptom.
   - Write a test that exposes a bug which you have never seen before.

.. prerequisites::

   This is the capstone of the lessons so far. You need :lesson:`ppo`, :lesson:`vtrace`,
   :lesson:`training_iteration`, :lesson:`learning_tests`, :lesson:`evaluation_state` and
   :lesson:`episode_boundaries`. Download the notebook to run the checks. Allow yourself about two
   and a half hours for the eight runs, and do them in any order.

.. diagram:: The agent that all eight runs share.
   :alt: A worker puts fragments in a queue, and the learner takes them out. The learner sends its
      network back to the worker, and a copy to an evaluator.

   Worker: plays CartPole | . | Queue: fragments that wait
   . | *Learner: targets, losses, updates | .
   . | Evaluator: plays greedily | .

   Worker -> Queue: fragment
   Queue -> Learner: collect
   Learner --> Worker: broadcast
   Learner --> Evaluator: export
"""

# %%
# How to debug a training run
# ---------------------------
# In the earlier lessons, a heading told you which bug was coming. In your own work, you will only
# have a run that looks a little wrong. Most RL bugs are **silent failures**: they raise no error,
# and the agent often still learns something. Changing hyperparameters at random can then improve
# the curve and leave the bug in place. This procedure is more reliable:
#
# #. **Compare with a healthy run.** Few diagnostics mean much alone. Use several seeds, so that you
#    know how large a difference chance can make.
# #. **Look for a number that is impossible,** and not only disappointing. An **invariant** is a
#    property that holds in every correct run. A low return has dozens of possible causes, but a
#    broken invariant has only a few.
# #. **Locate the stage** that produces this number, and read only that code.
# #. **Confirm the cause** with a test that fails now, and passes after the fix.
#
# The agent
# ---------
# The task is CartPole with a time limit of 100 steps. Its sensors report centimetres and degrees,
# so the network normalises its observations, with statistics that are measured once before
# training. The algorithm is PPO. A worker plays the task and puts its experience in a queue, where
# it waits until the learner trains on it. The worker is simulated and everything runs in one
# process, so a seed fixes the whole run.

# fold: Imports
import copy
import pickle
from collections import deque
from queue import LifoQueue, Queue
from typing import NamedTuple

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import rlfleet
from rlfleet.testing import exercise, expect

rlfleet.plots.use_style()
torch.set_num_threads(1)

# %%

GAMMA, LAM, CLIP, ENTROPY_COEF, EPOCHS, MINIBATCHES = 0.98, 0.95, 0.2, 0.01, 3, 2


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
        self.critic = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("std", torch.ones(4))

    def normalize(self, obs):
        return (obs - self.mean) / self.std

    def logits(self, obs):
        return self.actor(self.normalize(obs))

    def values(self, obs):
        return self.critic(self.normalize(obs))[..., 0]


# %%
# The worker sends a ``Fragment`` of :math:`T = 24` steps from each of :math:`B = 32` environments.
# The learner turns it into ``Samples``, which have one row for each environment step.


class Fragment(NamedTuple):
    obs: Tensor  # [T + 1, B, 4], and each other tensor is [T, B]
    actions: Tensor
    log_probs: Tensor
    rewards: Tensor  # 1 - GAMMA for each step
    terminated: Tensor
    truncated: Tensor
    valid: Tensor  # false for the filler step that follows the end of an episode
    version: int  # how many iterations the learner had finished at its last broadcast


class Samples(NamedTuple):
    obs: Tensor  # [N, 4], and each other tensor is [N]
    actions: Tensor
    log_probs: Tensor
    targets: Tensor
    advantages: Tensor


# %%

# fold: The environment, the worker and the evaluator, which have no bugs
LENGTH, ENVS, LIMIT = 24, 32, 100


def make_envs(count=ENVS):
    return gymnasium.make_vec("CartPole-v1", count, max_episode_steps=LIMIT)


def sensors(obs):
    """Centimetres from the left end of the track, and degrees from the horizontal."""
    return torch.from_numpy(obs * np.float32([100, 100, 57.3, 57.3]) + np.float32([240, 0, 90, 0]))


class Worker:
    def __init__(self, network, seed, count=ENVS):
        self.network, self.version, self.fragments_sampled = network, 0, 0
        self.envs, self.rng = make_envs(count), np.random.default_rng(seed)
        self.obs, self.valid = sensors(self.envs.reset(seed=seed)[0]), np.ones(count, bool)
        self.totals, self.returns = np.zeros(count), deque(maxlen=count)

    @torch.no_grad()
    def sample(self):
        count = len(self.obs)
        seen, rows = [self.obs], []
        for _ in range(LENGTH):
            log_probs = self.network.logits(self.obs).log_softmax(1).numpy()
            actions = (self.rng.random(count) < np.exp(log_probs[:, 1])).astype(np.int64)
            obs, rewards, terminated, truncated, _ = self.envs.step(actions)
            chosen = log_probs[np.arange(count), actions]
            rows.append((actions, chosen, rewards * (1 - GAMMA), terminated, truncated, self.valid))
            ended = terminated | truncated
            self.totals += rewards
            self.returns.extend(self.totals[ended])
            self.totals[ended] = 0
            self.obs, self.valid = sensors(obs), ~ended
            seen.append(self.obs)
        self.fragments_sampled += 1
        columns = [torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)]
        return Fragment(torch.stack(seen), *columns, self.version)


@torch.no_grad()
def evaluate(network):
    """The mean return of the greedy policy, over one episode in each environment."""
    envs, playing, returns = make_envs(), np.ones(ENVS, bool), np.zeros(ENVS)
    obs, _ = envs.reset(seed=1000)
    while playing.any():
        actions = network.logits(sensors(obs)).argmax(1).numpy()
        obs, rewards, terminated, truncated, _ = envs.step(actions)
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


torch.manual_seed(0)
UNTRAINED_OBS = Worker(Network(), seed=0).sample().obs  # for the normaliser's statistics


# %%
# Here is one iteration. The worker is fast enough to sample two fragments in the time that the
# learner needs for one.


class Loop:
    def iteration(self):
        fragment = self.collect()
        samples = self.prepare(fragment)
        log_ratios = []
        for minibatch in self.minibatches(samples):
            policy_loss, minibatch_log_ratios = self.policy_loss(minibatch)
            self.optimizer.zero_grad()
            (policy_loss + self.value_loss(minibatch)).backward()
            self.optimizer.step()
            log_ratios.append(minibatch_log_ratios.detach())
        result = self.diagnose(fragment, samples, torch.cat(log_ratios))
        self.version += 1
        self.broadcast()
        return result


# %%
# The class ``Agent`` completes this loop with the following methods.
#
# .. list-table::
#    :header-rows: 1
#    :widths: 30 70
#
#    * - Method
#      - What it does
#    * - ``make_queue()``
#      - Returns the queue, which becomes ``self.queue``.
#    * - ``collect()``
#      - Lets the worker sample, and returns the oldest fragment. The queue holds at most two,
#        and none is thrown away.
#    * - ``targets(fragment)``
#      - Returns GAE's value targets and advantages, each ``[T, B]``.
#    * - ``prepare(fragment)``
#      - Returns the ``Samples``, with normalised advantages.
#    * - ``minibatches(samples)``
#      - Yields shuffled minibatches, for every epoch.
#    * - ``policy_loss(samples)``
#      - Returns the clipped loss with its entropy bonus, and the log of each importance ratio.
#    * - ``value_loss(samples)``
#      - Returns the critic's mean squared error.
#    * - ``broadcast()``
#      - Copies the learner's network and version to the worker.
#    * - ``export()``
#      - Returns a copy of the network for the evaluator.
#
# ``Agent`` is correct, so comparing it line by line with a broken run would find the bug. At work
# you will rarely have a correct copy, so leave the next cell folded until you have finished.


# fold: The correct agent (leave this closed for now)
class Agent(Loop):
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.network, self.version = Network(), 0
        self.network.std[:], self.network.mean[:] = torch.std_mean(UNTRAINED_OBS, (0, 1))
        self.worker, self.queue = Worker(copy.deepcopy(self.network), seed), self.make_queue()
        actor = {"params": self.network.actor.parameters(), "lr": 0.003}
        critic = {"params": self.network.critic.parameters(), "lr": 0.01}
        self.optimizer = torch.optim.Adam([actor, critic], fused=True)

    def make_queue(self):
        return Queue(maxsize=2)

    def collect(self):
        for _ in range(2):
            if not self.queue.full():
                self.queue.put_nowait(self.worker.sample())
        return self.queue.get_nowait()

    @torch.no_grad()
    def targets(self, fragment):
        values = self.network.values(fragment.obs)
        inputs = fragment.rewards, values[:-1], values[1:], fragment.terminated, fragment.truncated
        return rlfleet.gae(*inputs, gamma=GAMMA, lam=LAM)

    def prepare(self, fragment):
        columns = fragment.obs[:-1], fragment.actions, fragment.log_probs, *self.targets(fragment)
        *rest, advantages = (column[fragment.valid] for column in columns)
        return Samples(*rest, (advantages - advantages.mean()) / (advantages.std() + 1e-8))

    def minibatches(self, samples):
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(samples.obs)).chunk(MINIBATCHES):
                yield Samples(*(column[rows] for column in samples))

    def policy_loss(self, samples):
        log_probs = self.network.logits(samples.obs).log_softmax(1)
        log_ratios = log_probs.gather(1, samples.actions[:, None])[:, 0] - samples.log_probs
        ratios, advantages = log_ratios.exp(), samples.advantages
        objective = torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        entropy = -(log_probs.exp() * log_probs).sum(1)
        return -(objective + ENTROPY_COEF * entropy).mean(), log_ratios

    def value_loss(self, samples):
        return (self.network.values(samples.obs) - samples.targets).square().mean()

    def broadcast(self):
        self.worker.network.load_state_dict(self.network.state_dict())
        self.worker.version = self.version

    def export(self):
        return copy.deepcopy(self.network)

    @torch.no_grad()
    def diagnose(self, fragment, samples, log_ratios):
        values = self.network.values(samples.obs)
        unexplained = (samples.targets - values).var() / samples.targets.var()
        return {
            "training return": np.mean(self.worker.returns),
            "policy lag": self.version - fragment.version,
            "KL divergence": float((log_ratios.exp() - 1 - log_ratios).mean()),
            "explained variance": float(1 - unexplained),
            "mean value": float(values.mean()),
        }


# %%

# fold: Train three seeds, and draw their diagnostics
PANELS = {
    "training return": {"ylim": (0, 105)},
    "evaluation return": {"ylim": (0, 105)},
    "policy lag": {},
    "KL divergence": {},
    "explained variance": {"ylim": (-0.6, 1)},
    "mean value": {"ylim": (0, 1.1)},
}


def train(kind, seeds=range(3), iterations=40):
    """An array [seed, point] for each diagnostic. A point is a mean over four iterations."""
    run = {key: [[] for _ in seeds] for key in PANELS}
    for row, agent in enumerate(map(kind, seeds)):
        while agent.version < iterations:
            results = [agent.iteration() for _ in range(4)]
            for key in results[0]:
                run[key][row].append(np.mean([result[key] for result in results]))
            if agent.version % 8 == 0:
                run["evaluation return"][row].append(evaluate(agent.export()))
    return {key: np.array(points) for key, points in run.items()}


def final(run, key):
    return run[key][:, -1]


def show(run=None):
    """Draw a run over the healthy one, and print the last point of each, as a mean over seeds."""
    fig, axes = plt.subplots(3, 2, figsize=(7, 6), sharex=True)
    for ax, (key, limits) in zip(axes.flat, PANELS.items(), strict=True):
        iterations = np.linspace(0, 40, healthy[key].shape[1] + 1)[1:]
        ax.plot(iterations, healthy[key].T, "C0--", lw=1.2)[0].set_label("healthy")
        if run:
            ax.plot(iterations, run[key].T, "C1", lw=1.6)[0].set_label("this run")
        ax.set(title=key, **limits)
    axes[1, 0].set_ylim(0, max(3, axes[1, 0].get_ylim()[1]))
    for ax in axes[-1]:
        ax.set_xlabel("iterations")
    fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    plt.show()
    print(f"{'at the end':18}  healthy" + (" this run" if run else ""))
    for key in PANELS:
        print(f"{key:18}", *(f"{final(r, key).mean():8.3f}" for r in (healthy, run) if r))


# %%
# A healthy run
# -------------
# Every run on this page trains three seeds for 40 iterations, and draws the same six diagnostics.
# Here they are for the correct agent.

# fold: Train the correct agent
# alt: Six diagnostics against iterations, for three healthy seeds. Both returns rise to about 100,
#   the policy lag is 1, the KL divergence stays small and positive, the explained variance rises,
#   and the mean value climbs towards 1.
# thumbnail
healthy = train(Agent)
show()
assert final(healthy, "training return").min() > 90
assert final(healthy, "evaluation return").min() > 90
assert (final(healthy, "policy lag") == 1).all() and healthy["KL divergence"].min() > 0
assert healthy["explained variance"].mean() > 0.5 and final(healthy, "mean value").mean() > 0.75

# %%
# The table gives the last point of each panel, averaged over the seeds. In the figure, each line is
# one seed, and each point is the mean of four iterations. Take a minute to see why each panel looks
# as it does.
#
# - The **training return** is the mean over the worker's recent episodes, in which it samples its
#   actions. It counts the environment's own reward of 1 per step. A random policy earns about 22,
#   and the most that is possible is 100.
# - The **evaluation return** comes from the exported network, which takes its most probable action.
#   It usually rises sooner, because this greedy policy makes no exploratory mistakes.
# - The **policy lag** is the learner's version, which counts its finished iterations, minus the
#   version written on the fragment. It is 0 in the first iteration and 1 afterwards, because each
#   later fragment waits in the queue for one iteration.
# - The **KL divergence** measures how far the learner's policy is from the policy that acted. It is
#   estimated from the importance ratios, each of which is an action's probability under the
#   learner's policy divided by its probability under the policy that acted. It is small, because
#   PPO's clipping removes the incentive to move a ratio far from 1.
# - The **explained variance** is :math:`1 - \mathrm{Var}(v - V) / \mathrm{Var}(v)`, where :math:`V`
#   is the critic's prediction and :math:`v` is its target. For targets (0, 1) and predictions
#   (0.25, 0.75), the errors are (-0.25, 0.25), so it is :math:`1 - 0.0625 / 0.25 = 0.75`. A perfect
#   critic scores 1, and one that explains none of the variation in the targets scores 0 or less.
# - The **mean value** is the mean of :math:`V` over the batch. The learner's rewards are scaled to
#   :math:`1 - \gamma = 0.02` per step. Its values ignore the time limit, and include the rewards
#   that would follow it. So a policy that never drops the pole has a value of
#   :math:`0.02\,(1 + \gamma + \gamma^2 + \dots) = 1`.
#
# The suspects
# ------------
# In each of runs 1 to 6, a colleague has rewritten a few of the agent's methods. One rewrite has a
# bug, and the others are correct, however odd they look. The bug is one of these ten, which are
# listed in alphabetical order. No bug is used twice.
#
# .. list-table::
#    :header-rows: 1
#    :widths: 30 70
#
#    * - Name
#      - The bug, and the lesson that covers it
#    * - ``"entropy sign"``
#      - The entropy bonus acts as a penalty (:lesson:`learning_tests`).
#    * - ``"filler steps"``
#      - The learner trains on the step between two episodes (:lesson:`episode_boundaries`).
#    * - ``"leaking trace"``
#      - Advantages include rewards from the next episode (:lesson:`agent_and_observers`).
#    * - ``"missing epochs"``
#      - Samples are used fewer times than they should be (:lesson:`learning_tests`).
#    * - ``"missing normaliser"``
#      - A copy of the policy lacks its observation statistics (:lesson:`evaluation_state`).
#    * - ``"old probabilities"``
#      - Ratios are not taken against the policy that acted (:lesson:`vtrace`).
#    * - ``"stale worker"``
#      - The worker does not get the learner's parameters (:lesson:`training_iteration`).
#    * - ``"stray axis"``
#      - Two tensors of different shapes are combined (:lesson:`learning_tests`).
#    * - ``"time limit"``
#      - Truncation is treated as termination (:lesson:`episode_boundaries`).
#    * - ``"unbounded queue"``
#      - Nothing makes the worker wait for the learner (:lesson:`training_iteration`).
#
# Each run's code is folded, so that you can read its curves first and choose which method to
# suspect. Then name the bug, and write a subclass that overrides the faulty method. A better curve
# is not enough to pass. The check has a unit test for each of the ten suspects. Your diagnosis is
# accepted if your colleague's agent fails the test of the suspect that you name. Your fix is
# accepted if your agent passes all ten tests and then learns the task. The check therefore rejects
# a change that only hides the symptom, and also a fix that introduces another bug.


# fold: The ten tests, and the check that runs them (leave this closed for now)
def close(found, wanted):
    """Equal, apart from the rounding of float32 sums over several hundred terms."""
    return found.shape == wanted.shape and torch.allclose(found, wanted, rtol=1e-4, atol=1e-5)


def with_gradient(agent, loss):
    parameters = list(agent.network.parameters())
    slopes = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([loss.detach().flatten(), *(slope.flatten() for slope in slopes)])


def is_a_fresh_copy(agent, get_copy, obs):
    """It acts as the learner does now, and does not follow the learner's later updates."""

    def change_the_learner():
        for parameter in agent.network.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)

    change_the_learner()
    network, wanted = get_copy(), agent.network.logits(obs)
    change_the_learner()
    return close(network.logits(obs), wanted)


def entropy_sign(agent, fragment, samples):
    samples = samples._replace(advantages=0 * samples.advantages)
    losses = agent.policy_loss(samples)[0], Agent.policy_loss(agent, samples)[0]
    return close(*(with_gradient(agent, loss) for loss in losses))


def filler_steps(agent, fragment, samples):
    return all(map(close, agent.prepare(fragment), Agent.prepare(agent, fragment)))


def leaking_trace(agent, fragment, samples):
    never = torch.zeros_like(fragment.valid)
    unbroken = fragment._replace(terminated=never, truncated=never)
    passed = all(map(close, agent.targets(unbroken), Agent.targets(agent, unbroken)))
    ends, rewards = never.clone(), fragment.rewards.clone()
    ends[5], rewards[6:] = True, 10
    for flag in "terminated", "truncated":
        ended = unbroken._replace(**{flag: ends})
        before, after = (agent.targets(f)[1][:6] for f in (ended, ended._replace(rewards=rewards)))
        passed &= close(before, after)
    return passed


def missing_epochs(agent, fragment, samples):
    numbered = samples._replace(actions=torch.arange(len(samples.obs)))
    rows = torch.cat([minibatch.actions for minibatch in agent.minibatches(numbered)])
    return rows.bincount().tolist() == [EPOCHS] * len(samples.obs)


def missing_normaliser(agent, fragment, samples):
    return is_a_fresh_copy(agent, agent.export, samples.obs)


def old_probabilities(agent, fragment, samples):
    samples = samples._replace(log_probs=samples.log_probs - 0.3 * torch.randn(len(samples.obs)))
    neutral = samples._replace(advantages=0 * samples.advantages)  # leaves only the entropy

    def outputs(kind):
        loss, log_ratios = kind.policy_loss(agent, samples)
        return with_gradient(agent, loss - kind.policy_loss(agent, neutral)[0]), log_ratios

    return all(map(close, outputs(type(agent)), outputs(Agent)))


def stale_worker(agent, fragment, samples):
    def broadcast():
        agent.version += 1
        agent.broadcast()
        return agent.worker.network

    fresh = all(is_a_fresh_copy(agent, broadcast, samples.obs) for _ in range(2))
    return fresh and agent.worker.version == agent.version


def stray_axis(agent, fragment, samples):
    losses = agent.value_loss(samples), Agent.value_loss(agent, samples)
    return close(*(with_gradient(agent, loss) for loss in losses))


def time_limit(agent, fragment, samples):
    # Every step ends an episode: by termination, by truncation, or by both at once.
    how = torch.randint(3, fragment.valid.shape)
    ended = fragment._replace(terminated=how != 0, truncated=how != 1)
    return all(map(close, agent.targets(ended), Agent.targets(agent, ended)))


def unbounded_queue(agent, fragment, samples):
    made = []

    def sample():
        made.append(fragment._replace(version=len(made)))
        return made[-1]

    agent.worker.sample = sample
    return all(agent.collect().version == i and len(made) <= i + 3 for i in range(100))


TESTS = {
    entropy_sign: "With advantages of 0, the loss must reward entropy.",
    filler_steps: "The samples must be the valid steps, with normalised advantages.",
    leaking_trace: "Advantages must be GAE's, and must not depend on a later episode.",
    missing_epochs: "Each sample must be used once in each epoch.",
    missing_normaliser: "An export must act as the learner did, and be a separate copy.",
    old_probabilities: "Ratios and their gradient must use the probabilities of the acting policy.",
    stale_worker: "After a broadcast, the worker must have a separate copy of the current policy.",
    stray_axis: "The value loss must be the mean of each sample's own squared error.",
    time_limit: "An episode's last step must bootstrap unless it terminated.",
    unbounded_queue: "Fragments must all arrive, in order, with at most two left waiting.",
}
SUSPECTS = {test.__name__.replace("_", " "): test for test in TESTS}
LOOK_AGAIN = "The run does not have this bug. Which diagnostic differs most from the healthy run?"
FRAGMENT = Agent(seed=0).worker.sample()


def passes(kind, test):
    agent = kind(seed=0)
    return test(agent, FRAGMENT, Agent.prepare(agent, FRAGMENT))


def has_bug(kind, cause):
    hint, known = f"Choose one of: {', '.join(SUSPECTS)}.", cause in list(SUSPECTS)
    expect(cause, "a name from the table", ok=known, given=kind.__name__, hint=hint)
    return not passes(kind, SUSPECTS[cause])


def check_fix(fixed):
    given = "your fixed agent"
    for name, test in SUSPECTS.items():
        got = f'it fails the test for "{name}"'
        expect(got, "it passes every test", ok=passes(fixed, test), given=given, hint=TESTS[test])
    score = final(train(fixed, seeds=[0], iterations=16), "evaluation return")[0]
    hint = "The ten tests pass, but the agent learns too little. Did you change anything else?"
    expect(score, "an evaluation return above 50", ok=score > 50, given=given, hint=hint)


def changed(kind, **methods):
    return type("Changed", (kind,), methods)


assert all(passes(Agent, test) for test in TESTS)

# %%
# .. predict::
#
#    Most people watch only the training return. In how many of runs 1 to 6 do you expect it to end
#    near 100 in spite of the bug?
#
#    .. answer::
#
#       It ends above 90 in three of them, and for some seeds in a fourth. CartPole is easy enough
#       for a damaged learner to solve. The same bugs can cost far more on a harder task.
#
# Run 1
# -----
# Your colleague says: "I tidied up three methods, and changed no settings. Could you review them?"


# fold: The code of run 1 (read the curves first)
class Run1(Agent):
    def minibatches(self, samples):
        orders = [torch.randperm(len(samples.obs)) for _ in range(EPOCHS)]
        for order in orders:
            for rows in order.tensor_split(MINIBATCHES):
                yield Samples._make(column[rows] for column in samples)

    def broadcast(self):
        self.worker.network = copy.deepcopy(self.network).requires_grad_(False)
        self.worker.version = self.version

    @torch.no_grad()
    def export(self):
        network = Network().eval()
        for target, source in zip(network.parameters(), self.network.parameters(), strict=True):
            target.copy_(source)
        return network


# %%

# fold: Train run 1, and draw it over the healthy run
# alt: Six diagnostics for run 1. Five of them look like those of the healthy run. The evaluation
#   return ends far below the training return.
run = train(Run1)
show(run)
assert final(run, "training return").min() > 90
assert final(run, "evaluation return").max() < 40
assert sum(not passes(Run1, test) for test in TESTS) == 1

# %%
# Solid lines are this run, and dashed lines are the healthy one. Go through the panels in turn, and
# note where the two differ by more than the seeds differ from each other. Try to name a suspect
# from the figure alone, and only then unfold the code above it.
#
# .. exercise:: Diagnose run 1
#    :difficulty: easy
#    :minutes: 10
#
#    Set ``cause_1`` to a name from the table of suspects, and override the faulty method in
#    ``Fixed1``. To see the curves of your agent, call ``show(train(Fixed1))``. Open the hints one
#    at a time, and only when you are stuck.
#
#    .. hint:: Training and evaluation use the same task, so overfitting cannot explain the gap.
#       What else differs between them?
#
#    .. hint:: The evaluator ends no better than a random policy, although the network that it was
#       copied from is good. Is the copy complete?
#
#    .. hint:: Compare the names in ``network.state_dict()`` with those in
#       ``network.named_parameters()``.


@exercise
def check_1(cause, fixed):
    expect(cause, "another suspect", ok=has_bug(Run1, cause), given="Run1", hint=LOOK_AGAIN)
    check_fix(fixed)


# %%

cause_1 = ...


class Fixed1(Run1):
    """Override the faulty method here."""


check_1(cause_1, Fixed1)

# %%
# .. solution::
#
#    ``export`` copies the parameters, but ``mean`` and ``std`` are buffers, so the copy keeps their
#    initial values of 0 and 1. The exported network then reads a position of 240 cm as 240 standard
#    deviations. The fix is to copy the ``state_dict``, which includes the buffers.
#
#    The invariant is that two copies of a policy give the same output for the same observation.
#    Returning ``self.network`` itself would also repair the curve, but the exported policy would
#    then change whenever the learner did.

cause_1 = "missing normaliser"


class Fixed1(Run1):
    def export(self):
        network = Network().eval()
        network.load_state_dict(self.network.state_dict())
        return network


check_1(cause_1, Fixed1)

# wrong: shares the network, measures new statistics, or also drops an epoch
check_1.assert_rejects(cause_1, Run1)


def new_statistics(self):
    network = Run1.export(self)
    network.mean[:], network.std[:] = self.worker.obs.mean(0), self.worker.obs.std(0)
    return network


check_1.assert_rejects(cause_1, changed(Run1, export=lambda self: self.network))
check_1.assert_rejects(cause_1, changed(Run1, export=new_statistics))
check_1.assert_rejects(cause_1, changed(Fixed1, minibatches=lambda self, samples: [samples]))
check_1.assert_rejects("overfitting", Fixed1)

# %%
# Run 2
# -----
# Your colleague says: "It takes longer to learn than I remember. Perhaps the learning rate needs a
# schedule."


# fold: The code of run 2 (read the curves first)
class Run2(Agent):
    max_lag = 1

    def make_queue(self):
        return Queue(maxsize=self.max_lag - 1)

    def collect(self):
        time_for = 2
        while time_for and not self.queue.full():
            self.queue.put_nowait(self.worker.sample())
            time_for -= 1
        return self.queue.get_nowait()

    def broadcast(self):
        snapshot = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        self.worker.network.load_state_dict(snapshot, assign=True)
        self.worker.version = self.version

    def value_loss(self, samples):
        errors = samples.targets - self.network.values(samples.obs)
        return errors @ errors / len(errors)


# %%

# fold: Train run 2, and draw it over the healthy run
# alt: Six diagnostics for run 2. The training return rises more slowly than in the healthy run, and
#   the policy lag rises in a straight line.
run = train(Run2)
show(run)
assert final(run, "training return").mean() < 90
assert (np.diff(run["policy lag"]) == 2).all()
assert sum(not passes(Run2, test) for test in TESTS) == 1

# %%
# .. exercise:: Diagnose run 2
#    :difficulty: easy
#    :minutes: 10
#
#    Set ``cause_2`` to a name from the table of suspects, and override the faulty method in
#    ``Fixed2``.
#
#    .. hint:: One diagnostic is the same for every seed, and does not level off. No learning rate
#       could do that.
#
#    .. hint:: The lag grows by one in every two iterations. Where could a fragment spend all that
#       time?
#
#    .. hint:: Under what condition does ``self.queue.full()`` return true?


@exercise
def check_2(cause, fixed):
    expect(cause, "another suspect", ok=has_bug(Run2, cause), given="Run2", hint=LOOK_AGAIN)
    check_fix(fixed)


# %%

cause_2 = ...


class Fixed2(Run2):
    """Override the faulty method here."""


check_2(cause_2, Fixed2)

# %%
# .. solution::
#
#    ``maxsize`` comes out as 0, which to a ``Queue`` means no limit, so ``full()`` is always false.
#    The worker adds two fragments for each one that the learner takes. The backlog uses more and
#    more memory, and the learner trains on ever older data. A bounded queue makes the worker wait,
#    which is called back-pressure.
#
#    The invariant is that the policy lag has an upper limit. Taking the newest fragment first would
#    make the lag look healthy, while the backlog kept growing.

cause_2 = "unbounded queue"


class Fixed2(Run2):
    def make_queue(self):
        return Queue(maxsize=2)


check_2(cause_2, Fixed2)

# wrong: takes the newest first, or sets a limit that is far too large
check_2.assert_rejects(cause_2, Run2)
check_2.assert_rejects(cause_2, changed(Run2, make_queue=lambda self: LifoQueue()))
check_2.assert_rejects(cause_2, changed(Run2, make_queue=lambda self: LifoQueue(2)))
check_2.assert_rejects(cause_2, changed(Run2, make_queue=lambda self: Queue(50)))
check_2.assert_rejects("stale worker", Fixed2)

# %%
# Run 3
# -----
# Your colleague says: "I rewrote a few methods, to understand them better. The agent still solves
# the task, so I would like to merge this."


# fold: The code of run 3 (read the curves first)
class Run3(Agent):
    @torch.no_grad()
    def targets(self, fragment):
        values = self.network.values(fragment.obs)
        discounts = GAMMA * ~fragment.terminated
        errors = fragment.rewards + discounts * values[1:] - values[:-1]
        advantages, ahead = torch.zeros_like(errors), 0
        for t in reversed(range(len(errors))):
            ahead = errors[t] + LAM * discounts[t] * ~fragment.truncated[t] * ahead
            advantages[t] = ahead
        return values[:-1] + advantages, advantages

    def value_loss(self, samples):
        features = self.network.normalize(samples.obs)
        errors = self.network.critic(features) - samples.targets
        return errors.pow(2).mean()

    def export(self):
        network = Network()
        network.load_state_dict(self.network.state_dict())
        return network


# %%

# fold: Train run 3, and draw it over the healthy run
# alt: Six diagnostics for run 3. Both returns rise, much as in the healthy run. The explained
#   variance stays far below the healthy lines.
run = train(Run3)
show(run)
assert final(run, "training return").mean() > 85
assert run["explained variance"].mean() < 0.2
assert sum(not passes(Run3, test) for test in TESTS) == 1

# %%
# .. exercise:: Diagnose run 3
#    :difficulty: medium
#    :minutes: 15
#
#    Set ``cause_3`` to a name from the table of suspects, and override the faulty method in
#    ``Fixed3``.
#
#    .. hint:: The mean value is about right, and the explained variance is about 0. What kind of
#       prediction has both properties?
#
#    .. hint:: The critic has learned to predict nearly the same value everywhere. Which loss would
#       have that as its minimum?
#
#    .. hint:: Print the shape of ``errors`` in each method that has one.


@exercise
def check_3(cause, fixed):
    expect(cause, "another suspect", ok=has_bug(Run3, cause), given="Run3", hint=LOOK_AGAIN)
    check_fix(fixed)


# %%

cause_3 = ...


class Fixed3(Run3):
    """Override the faulty method here."""


check_3(cause_3, Fixed3)

# %%
# .. solution::
#
#    The critic's output has the shape ``[N, 1]``, and the targets have the shape ``[N]``. PyTorch's
#    broadcasting rules give their difference the shape ``[N, N]``, so every prediction is compared
#    with every target. The best prediction is then the mean target, whatever the observation. The
#    policy still learns, because the advantages still contain the observed rewards, and a constant
#    is a valid baseline to subtract from them. The hand-written GAE is correct.
#
#    The invariant is that there is one error for each sample. An assertion on the shape costs one
#    line.

cause_3 = "stray axis"


class Fixed3(Run3):
    def value_loss(self, samples):
        errors = self.network.values(samples.obs) - samples.targets
        assert errors.shape == samples.targets.shape
        return errors.pow(2).mean()


check_3(cause_3, Fixed3)

# wrong: replaces the innocent method, puts the new axis first, or skips the normaliser
check_3.assert_rejects(cause_3, Run3)


def axis_first(self, samples):
    return Run3.value_loss(self, samples._replace(targets=samples.targets[None]))


def raw_observations(self, samples):
    return (self.network.critic(samples.obs)[:, 0] - samples.targets).square().mean()


check_3.assert_rejects(cause_3, changed(Run3, targets=Agent.targets))
check_3.assert_rejects(cause_3, changed(Run3, value_loss=axis_first))
check_3.assert_rejects(cause_3, changed(Run3, value_loss=raw_observations))
check_3.assert_rejects("leaking trace", Fixed3)

# %%
# Run 4
# -----
# Your colleague says: "I made a few things more efficient, and the results are disappointing.
# Should I raise the entropy bonus?"


# fold: The code of run 4 (read the curves first)
class Run4(Agent):
    def prepare(self, fragment):
        targets, advantages = self.targets(fragment)
        keep = fragment.valid.flatten()
        columns = fragment.obs[:-1], fragment.actions, fragment.log_probs, targets, advantages
        samples = Samples(*(column.flatten(0, 1)[keep] for column in columns))
        std, mean = torch.std_mean(samples.advantages)
        return samples._replace(advantages=(samples.advantages - mean) / (std + 1e-8))

    def make_queue(self):
        return Queue(2)

    def broadcast(self):
        snapshot = self.network.actor.state_dict()
        snapshot |= dict(self.network.named_buffers())
        self.worker.network.load_state_dict(snapshot, strict=False)
        self.worker.version = self.version


# %%

# fold: Train run 4, and draw it over the healthy run
# alt: Six diagnostics for run 4. The training return and the mean value stay flat. The evaluation
#   return ends above the training return, and the policy lag is 1.
run = train(Run4)
show(run)
assert run["training return"].max() < 35 < final(run, "evaluation return").mean()
assert (final(run, "policy lag") == 1).all()
assert sum(not passes(Run4, test) for test in TESTS) == 1

# %%
# .. exercise:: Diagnose run 4
#    :difficulty: medium
#    :minutes: 15
#
#    Set ``cause_4`` to a name from the table of suspects, and override the faulty method in
#    ``Fixed4``.
#
#    .. hint:: The training return stays flat, yet the evaluation return ends above it, which
#       suggests that the learner has learned something. Whose policy does each of the two measure?
#
#    .. hint:: The policy lag is computed from a version number. Does a new number prove that
#       anything else is new?
#
#    .. hint:: ``load_state_dict`` returns the keys that it could not match. Print them.


@exercise
def check_4(cause, fixed):
    expect(cause, "another suspect", ok=has_bug(Run4, cause), given="Run4", hint=LOOK_AGAIN)
    check_fix(fixed)


# %%

cause_4 = ...


class Fixed4(Run4):
    """Override the faulty method here."""


check_4(cause_4, Fixed4)

# %%
# .. solution::
#
#    The actor's own ``state_dict`` has keys such as ``0.weight``, where the whole network expects
#    ``actor.0.weight``. With ``strict=False``, the keys that do not match are ignored, so the
#    worker acts with its initial parameters for ever. The version number is still copied, so the
#    reported lag is wrong. The learner still trains on the initial policy's data, and clipping
#    keeps its action probabilities near that policy's. Even a small shift can change which action
#    is the most probable, so the evaluation return can rise.
#
#    The invariant is that the worker and the learner agree after a broadcast. Letting the two share
#    one network would also repair the curve here, but sharing cannot work once the worker is
#    another process.

cause_4 = "stale worker"


class Fixed4(Run4):
    def broadcast(self):
        self.worker.network.actor.load_state_dict(self.network.actor.state_dict())
        self.worker.version = self.version


check_4(cause_4, Fixed4)

# wrong: shares the network, forgets the version, or also trains on filler steps
check_4.assert_rejects(cause_4, Run4)


def share(self):
    self.worker.network, self.worker.version = self.network, self.version


def no_version(self):
    self.worker.network = self.export()


def every_step(self, fragment):
    return Run4.prepare(self, fragment._replace(valid=torch.ones_like(fragment.valid)))


check_4.assert_rejects(cause_4, changed(Run4, broadcast=share))
check_4.assert_rejects(cause_4, changed(Run4, broadcast=no_version))
check_4.assert_rejects(cause_4, changed(Fixed4, prepare=every_step))

# %%
# Run 5
# -----
# Your colleague says: "I cleaned up some code. Some seeds do better than others now, but I suppose
# that RL is just noisy."


# fold: The code of run 5 (read the curves first)
class Run5(Agent):
    def policy_loss(self, samples):
        policy = Categorical(logits=self.network.logits(samples.obs))
        with torch.no_grad():
            old_policy = Categorical(logits=self.network.logits(samples.obs))
        log_ratios = policy.log_prob(samples.actions) - old_policy.log_prob(samples.actions)
        ratios = log_ratios.exp()
        unclipped = -samples.advantages * ratios
        clipped = -samples.advantages * ratios.clamp(1 - CLIP, 1 + CLIP)
        losses = torch.max(unclipped, clipped) - ENTROPY_COEF * policy.entropy()
        return losses.mean(), log_ratios

    def broadcast(self):
        self.worker.network = self.export()
        self.worker.version = self.version

    def value_loss(self, samples):
        values = self.network.critic(self.network.normalize(samples.obs))
        return nn.functional.mse_loss(values, samples.targets[:, None])


# %%

# fold: Train run 5, and draw it over the healthy run
# alt: Six diagnostics for run 5. The returns rise, but some seeds may fall back. The KL
#   divergence is a flat line at the bottom of its panel.
run = train(Run5)
show(run)
assert abs(run["KL divergence"]).max() < 1e-6
assert sum(not passes(Run5, test) for test in TESTS) == 1

# %%
# .. exercise:: Diagnose run 5
#    :difficulty: medium
#    :minutes: 15
#
#    Set ``cause_5`` to a name from the table of suspects, and override the faulty method in
#    ``Fixed5``.
#
#    .. hint:: The return changes, so the policy changes. How small can the KL divergence be if that
#       is true?
#
#    .. hint:: A KL divergence of exactly 0 means that every importance ratio is 1. What does the
#       clip do then?
#
#    .. hint:: Which field of ``Samples`` does this agent never read?


@exercise
def check_5(cause, fixed):
    expect(cause, "another suspect", ok=has_bug(Run5, cause), given="Run5", hint=LOOK_AGAIN)
    check_fix(fixed)


# %%

cause_5 = ...


class Fixed5(Run5):
    """Override the faulty method here."""


check_5(cause_5, Fixed5)

# %%
# .. solution::
#
#    ``old_policy`` is computed from the current parameters, so it is the same as ``policy``. Every
#    ratio is 1, clipping never applies, and nothing corrects for the policy lag. The gradient is
#    not zero, because it flows through ``policy`` and not through ``old_policy``. So the agent
#    learns, but nothing limits how far one batch moves the policy. The KL divergence comes from the
#    same ratios, so the bug also disables the diagnostic that would have warned of large updates.
#
#    The invariant is that a ratio's denominator is the probability with which the action was
#    sampled. Recomputing the probabilities with the worker's network is not a fix, because the
#    worker has received new parameters since it sampled this fragment. Use ``samples.log_probs``,
#    which the worker stored when it acted.

cause_5 = "old probabilities"


class Fixed5(Run5):
    def policy_loss(self, samples):
        policy = Categorical(logits=self.network.logits(samples.obs))
        log_ratios = policy.log_prob(samples.actions) - samples.log_probs
        ratios = log_ratios.exp()
        unclipped = -samples.advantages * ratios
        clipped = -samples.advantages * ratios.clamp(1 - CLIP, 1 + CLIP)
        losses = torch.max(unclipped, clipped) - ENTROPY_COEF * policy.entropy()
        return losses.mean(), log_ratios


check_5(cause_5, Fixed5)

# wrong: asks the worker's network, repairs only the diagnostic, or also flips the entropy's sign
check_5.assert_rejects(cause_5, Run5)


def ask_the_worker(self, samples):
    policy = Categorical(logits=self.worker.network.logits(samples.obs).detach())
    return Agent.policy_loss(self, samples._replace(log_probs=policy.log_prob(samples.actions)))


def only_the_diagnostic(self, samples):
    return Run5.policy_loss(self, samples)[0], Agent.policy_loss(self, samples)[1]


def entropy_penalty(self, samples):
    loss, log_ratios = Agent.policy_loss(self, samples)
    entropy = Categorical(logits=self.network.logits(samples.obs)).entropy().mean()
    return loss + 2 * ENTROPY_COEF * entropy, log_ratios


check_5.assert_rejects(cause_5, changed(Run5, policy_loss=ask_the_worker))
check_5.assert_rejects(cause_5, changed(Run5, policy_loss=only_the_diagnostic))
check_5.assert_rejects(cause_5, changed(Run5, policy_loss=entropy_penalty))

# %%
# Run 6
# -----
# Your colleague says: "I simplified three methods. Surely there is nothing to find here?"


# fold: The code of run 6 (read the curves first)
class Run6(Agent):
    @torch.no_grad()
    def targets(self, fragment):
        values = self.network.values(fragment.obs)
        continues = ~(fragment.terminated | fragment.truncated)
        advantages, ahead = torch.zeros_like(fragment.rewards), 0
        for t in reversed(range(len(advantages))):
            error = fragment.rewards[t] + GAMMA * continues[t] * values[t + 1] - values[t]
            advantages[t] = ahead = error + GAMMA * LAM * continues[t] * ahead
        return values[:-1] + advantages, advantages

    def minibatches(self, samples):
        count = len(samples.obs)
        order = torch.cat([torch.randperm(count) for _ in range(EPOCHS)])
        for rows in order.tensor_split(EPOCHS * MINIBATCHES):
            yield Samples(*(column[rows] for column in samples))

    def value_loss(self, samples):
        values = self.network.critic(self.network.normalize(samples.obs)).squeeze(1)
        return nn.functional.mse_loss(values, samples.targets)


# %%

# fold: Train run 6, and draw it over the healthy run
# alt: Six diagnostics for run 6. Both returns rise to about 100, as in the healthy run. The mean
#   value levels off well below the healthy lines.
run = train(Run6)
show(run)
assert final(run, "training return").min() > 90
assert 0.5 < final(run, "mean value").mean() < final(healthy, "mean value").mean() - 0.1
assert sum(not passes(Run6, test) for test in TESTS) == 1

# %%
# .. exercise:: Diagnose run 6
#    :difficulty: hard
#    :minutes: 20
#
#    Set ``cause_6`` to a name from the table of suspects, and override the faulty method in
#    ``Fixed6``.
#
#    .. hint:: We calculated what one diagnostic should approach when the pole never falls. Does it?
#
#    .. hint:: The lines separate only once the episodes become long. What starts to happen then,
#       that did not happen before?
#
#    .. hint:: ``continues`` is used for two different purposes. Should they have the same
#       condition?


@exercise
def check_6(cause, fixed):
    expect(cause, "another suspect", ok=has_bug(Run6, cause), given="Run6", hint=LOOK_AGAIN)
    check_fix(fixed)


# %%

cause_6 = ...


class Fixed6(Run6):
    """Override the faulty method here."""


check_6(cause_6, Fixed6)

# %%
# .. solution::
#
#    ``continues`` turns off the bootstrap, which is the term ``GAMMA * values[t + 1]``, at a
#    truncation. So the critic is taught that no reward follows step 100. With :math:`m` steps left,
#    the value is then :math:`(1 - \gamma)(1 + \gamma + \dots + \gamma^{m-1}) = 1 - \gamma^m`.
#    Averaged over :math:`m` from 1 to 100, this value is 0.57, and the mean value levels off not
#    far above 0.57. The critic cannot see the step count, so it cannot predict the cut-off. The
#    last steps of a perfect episode therefore get negative advantages, as if the pole had fallen.
#
#    The invariant is that values do not depend on the time limit. The fix needs two conditions.
#    Only termination stops the bootstrap. Either kind of ending stops the trace, which is the sum
#    of later errors that ``ahead`` carries backwards. Removing ``truncated`` altogether would
#    repair the mean value, but would let advantages leak between episodes.

cause_6 = "time limit"


class Fixed6(Run6):
    @torch.no_grad()
    def targets(self, fragment):
        values = self.network.values(fragment.obs)
        bootstraps = ~fragment.terminated
        continues = bootstraps & ~fragment.truncated
        advantages, ahead = torch.zeros_like(fragment.rewards), 0
        for t in reversed(range(len(advantages))):
            error = fragment.rewards[t] + GAMMA * bootstraps[t] * values[t + 1] - values[t]
            advantages[t] = ahead = error + GAMMA * LAM * continues[t] * ahead
        return values[:-1] + advantages, advantages


check_6(cause_6, Fixed6)

# wrong: ignores truncation, always bootstraps, or bootstraps when both flags are set
check_6.assert_rejects(cause_6, Run6)


def with_flags(flags):
    def targets(self, fragment):
        terminated, truncated = flags(fragment.terminated, fragment.truncated)
        return Agent.targets(self, fragment._replace(terminated=terminated, truncated=truncated))

    return changed(Run6, targets=targets)


check_6.assert_rejects(cause_6, with_flags(lambda ended, cut: (ended, cut & False)))
check_6.assert_rejects(cause_6, with_flags(lambda ended, cut: (ended & False, ended | cut)))
check_6.assert_rejects(cause_6, with_flags(lambda ended, cut: (ended & ~cut, cut)))

# %%
# Bugs that are on no list
# ------------------------
# Your own bugs will not come with a table of suspects. The last two runs pass all ten tests, and no
# lesson has shown their bugs. The curves say that something is wrong, but they cannot say what, so
# you will have to take measurements of your own. Build an agent, call its methods one at a time,
# and look at the data that passes between them. Ask what must be true of that data, and compute
# whether it is.
#
# For each run, write a repair and a test. The test takes an agent's class, and returns ``True`` if
# the invariant that you have found holds. It must fail for your colleague's agent, and pass for
# yours. The check also runs it on a third agent, which breaks the same invariant in another way, so
# test what the code does, and not how it is written.

# fold: What the last two checks share
NOT_EXPOSED = "Your test must return False for this agent. Keep measuring until something is wrong."
NOT_REPAIRED = "Your repair has not removed the cause."


def check_test(test, fixed, relapse):
    hint = "Your repair is right, so your test must return True for it."
    expect(bool(test(fixed)), True, given="your test, on your fixed agent", hint=hint)
    hint = "Your repair is right, but your test misses a milder form of the bug. Test all the data."
    expect(bool(test(relapse)), False, given="your test, on another faulty agent", hint=hint)


# %%
# Run 7
# -----
# Your colleague says: "I spread the 32 environments over eight workers, and I join their fragments
# into one. The batch size and all the other settings are the same."


# fold: The code of run 7 (read the curves first)
class Fleet:
    """Several workers on one machine, which read one snapshot and send one joined fragment."""

    def __init__(self, network, seeds):
        self.network = network
        self.version = 0
        self.workers = [Worker(network, seed, ENVS // len(seeds)) for seed in seeds]

    @property
    def returns(self):
        return [total for worker in self.workers for total in worker.returns]

    def sample(self):
        for worker in self.workers:
            worker.network = self.network
        parts = [worker.sample()[:-1] for worker in self.workers]
        columns = [torch.cat(column, dim=1) for column in zip(*parts, strict=True)]
        return Fragment(*columns, self.version)


class Run7(Agent):
    def __init__(self, seed):
        super().__init__(seed)
        self.worker = self.start_workers(seed)

    def start_workers(self, seed):
        streams = np.random.SeedSequence(seed).spawn(8)
        return Fleet(self.export(), [stream.entropy for stream in streams])

    def prepare(self, fragment):
        steps, envs = fragment.valid.nonzero(as_tuple=True)
        columns = fragment.obs, fragment.actions, fragment.log_probs, *self.targets(fragment)
        *rest, advantages = (column[steps, envs] for column in columns)
        return Samples(*rest, (advantages - advantages.mean()) / (advantages.std() + 1e-8))

    def broadcast(self):
        parameters = nn.utils.parameters_to_vector(self.network.parameters()).detach()
        nn.utils.vector_to_parameters(parameters, self.worker.network.parameters())
        self.worker.version = self.version


# %%

# fold: Train run 7, and draw it over the healthy run
# alt: Six diagnostics for run 7. The training return and the mean value end lower than in
#   the healthy run. The policy lag is 1, and the KL divergence is about as large as usual.
run = train(Run7)
show(run)
assert run["training return"].mean() < healthy["training return"].mean()
assert (final(run, "policy lag") == 1).all()
assert all(passes(Run7, test) for test in TESTS)

# %%
# .. exercise:: Find the bug in run 7
#    :difficulty: hard
#    :minutes: 30
#
#    Write ``test_7``, and override the faulty method in ``Fixed7``. Keep the eight workers. A seed
#    must still fix the whole run.
#
#    .. hint:: It learns more slowly, although the lag and the size of its updates are normal. What
#       would make each update less useful?
#
#    .. hint:: The run behaves as if its batches were small, although their shapes are right. Take
#       one from ``Run7(seed=0).collect()``, and one from ``Agent``. How much information is in
#       each?
#
#    .. hint:: Plot the pole's angle, ``fragment.obs[:, :, 2]``, with one line for each environment.
#       Count the lines.


@exercise
def check_7(test, fixed):
    expect(bool(test(Run7)), False, given="your test, on Run7", hint=NOT_EXPOSED)
    given = "your fixed agent"
    agents = [fixed(seed) for seed in (0, 0, 1)]
    expect(len(agents[0].worker.workers), 8, given=given, hint="Keep the eight workers.")
    first, again, other = (agent.collect() for agent in agents)
    hint = "A seed must fix the whole run."
    expect(torch.equal(first.obs, again.obs), True, given="whether seed 0 repeats", hint=hint)
    same_start = torch.equal(first.obs[0], other.obs[0])
    hint = "The workers' seeds must depend on the run's seed."
    expect(same_start, False, given="whether seeds 0 and 1 start alike", hint=hint)
    starts = len(first.obs[0].unique(dim=0))
    expect(starts, ENVS, given="the number of distinct first observations", hint=NOT_REPAIRED)
    draws = {worker.rng.random() for worker in agents[0].worker.workers}
    expect(len(draws), 8, given="the number of distinct action streams", hint=NOT_REPAIRED)
    check_fix(fixed)

    class Relapse(fixed):
        def __init__(self, seed):
            super().__init__(seed)
            self.worker.workers[5] = copy.deepcopy(self.worker.workers[2])

    check_test(test, fixed, Relapse)


# %%


def test_7(kind):
    raise NotImplementedError


class Fixed7(Run7):
    """Override the faulty method here."""


check_7(test_7, Fixed7)

# %%
# .. solution::
#
#    All eight workers have the same seed. ``SeedSequence.spawn`` does make independent streams, but
#    they differ in their ``spawn_key``, and each one's ``entropy`` is the parent's seed. Workers
#    with the same seed and the same policy play the same episodes, so a fragment holds eight copies
#    of four trajectories. The run pays for 32 environments, and its gradients are as noisy as those
#    from four. Workers that are forked from one process can inherit the same random state, with the
#    same result.
#
#    The invariant is that no two environments produce the same trajectory. Both the environments
#    and the sampling of actions need their own streams. Using ``seed + rank`` also repairs this
#    run, but runs with neighbouring seeds then share most of their workers' seeds.


def test_7(kind):
    obs = kind(seed=0).collect().obs
    return obs.unique(dim=1).shape == obs.shape


class Fixed7(Run7):
    def start_workers(self, seed):
        streams = np.random.SeedSequence(seed).spawn(8)
        return Fleet(self.export(), [int(stream.generate_state(1)[0]) for stream in streams])


check_7(test_7, Fixed7)

# wrong: has one worker, ignores the seed, reseeds only the actions, or compares only two workers
check_7.assert_rejects(test_7, Run7)


def with_seeds(seeds):
    return changed(Run7, start_workers=lambda self, seed: Fleet(self.export(), seeds(seed)))


def only_the_actions(self, seed):
    fleet = Run7.start_workers(self, seed)
    for rank, worker in enumerate(fleet.workers):
        worker.rng = np.random.default_rng([seed, rank])
    return fleet


def first_two_differ(kind):
    obs = kind(seed=0).collect().obs
    return not torch.equal(obs[:, :4], obs[:, 4:8])


check_7.assert_rejects(test_7, with_seeds(lambda seed: [seed]))
check_7.assert_rejects(test_7, with_seeds(lambda seed: range(8)))
check_7.assert_rejects(test_7, changed(Run7, start_workers=only_the_actions))
check_7.assert_rejects(first_two_differ, Fixed7)
check_7.assert_rejects(lambda kind: True, Fixed7)

# %%
# Run 8
# -----
# Your colleague says: "I am preparing to move the worker to another machine, so everything that it
# sends or receives now travels as bytes. I tried the new code on a few steps, and it was fine."


# fold: The code of run 8 (read the curves first)
class Run8(Agent):
    def encode(self, fragment):
        flags = [fragment.actions.bool(), fragment.terminated, fragment.truncated, fragment.valid]
        message = {
            "obs": self.pack_obs(fragment.obs.numpy()),
            "flags": np.packbits(torch.stack(flags).numpy(), axis=0),
            "log_probs": fragment.log_probs.numpy().astype(np.float16),
            "rewards": fragment.rewards.numpy(),
            "version": fragment.version,
        }
        return pickle.dumps(message)

    def decode(self, data):
        message = pickle.loads(data)
        obs = torch.from_numpy(self.unpack_obs(message["obs"]))
        actions, *flags = torch.from_numpy(np.unpackbits(message["flags"], axis=0, count=4)).bool()
        log_probs = torch.from_numpy(message["log_probs"]).float()
        rewards = torch.from_numpy(message["rewards"])
        return Fragment(obs, actions.long(), log_probs, rewards, *flags, message["version"])

    def pack_obs(self, obs):
        return np.rint(obs * 128).astype(int).astype(np.int16)

    def unpack_obs(self, packed):
        return packed.astype(np.float32) / 128

    def collect(self):
        for _ in range(2):
            if not self.queue.full():
                self.queue.put_nowait(self.encode(self.worker.sample()))
        return self.decode(self.queue.get_nowait())

    def broadcast(self):
        arrays = {name: tensor.numpy() for name, tensor in self.network.state_dict().items()}
        arrays, self.worker.version = pickle.loads(pickle.dumps((arrays, self.version)))
        self.worker.network.load_state_dict({k: torch.tensor(v) for k, v in arrays.items()})


# %%

# fold: Train run 8, and draw it over the healthy run
# alt: Six diagnostics for run 8. Both returns rise to about 100, and the policy lag is 1. As
#   training goes on, the KL divergence tends to lie above the healthy lines, and the explained
#   variance below them.
run = train(Run8)
show(run)
assert final(run, "training return").min() > 90
assert run["KL divergence"].mean() > healthy["KL divergence"].mean()
assert all(passes(Run8, test) for test in TESTS)

# %%
# .. exercise:: Find the bug in run 8
#    :difficulty: hard
#    :minutes: 30
#
#    Write ``test_8``, and override whatever is at fault in ``Fixed8``. Keep the methods
#    ``encode`` and ``decode``, which the check calls. The messages must not become larger.
#
#    .. hint:: The KL divergence tends to be too high, and the explained variance too low. Which
#       input do the actor and the critic have in common?
#
#    .. hint:: Train an agent for 20 iterations, and sample a fragment from its worker. Before any
#       further update, every importance ratio should be 1. Is it, both before and after the
#       fragment is encoded and decoded?
#
#    .. hint:: Compare each field of that fragment with what the learner receives. Look at the
#       largest error, and at the values for which it occurs.


@exercise
def check_8(test, fixed):
    expect(bool(test(Run8)), False, given="your test, on Run8", hint=NOT_EXPOSED)
    agent = fixed(seed=0)
    reach = sensors(np.float32([[-2.5, -3.5, -0.25, -3.5], [2.5, 3.5, 0.25, 3.5]]))
    sent = FRAGMENT._replace(obs=torch.lerp(*reach, torch.rand(FRAGMENT.obs.shape)))
    message = agent.encode(sent)
    limit = int(1.05 * len(Run8(seed=0).encode(sent)))
    size, hint = len(message), "The messages must not become larger."
    expect(size, f"at most {limit} bytes", ok=size <= limit, given="a message", hint=hint)
    for name, before, after in zip(sent._fields, sent, agent.decode(message), strict=True):
        error = float(abs(np.float64(before) - np.float64(after)).max())
        allowed = 0.2 if name == "obs" else 0.002
        given = f"the largest error in {name}, anywhere on the track and at up to 350 cm/s"
        expect(error, f"below {allowed}", ok=error < allowed, given=given, hint=NOT_REPAIRED)
    check_fix(fixed)

    class Relapse(fixed):
        def encode(self, fragment):
            return super().encode(fragment._replace(obs=fragment.obs.clamp(-255, 255)))

    check_test(test, fixed, Relapse)


# %%


def test_8(kind):
    raise NotImplementedError


class Fixed8(Run8):
    """Override whatever is at fault here."""


check_8(test_8, Fixed8)

# %%
# .. solution::
#
#    The observations overflow. They travel as 16-bit integers in units of 1/128, which can hold
#    values only from -256 to just under 256. Positions are measured from the left end of the track,
#    so the cart starts near 240 cm, and a few steps look fine. Once it moves 16 cm to the right,
#    its position wraps around, and 260 arrives as -252. The learner then computes its probabilities
#    and values for a state that the worker never saw. A better policy keeps the pole up for longer,
#    which gives the cart more time to get that far.
#
#    The invariant is that the learner receives what the worker sent, to within rounding, in every
#    state that the task can reach. Units of 1/32 cover the whole track in the same two bytes.
#    Clamping the values would prevent the wrap-around, but the learner would still see the wrong
#    position.


def test_8(kind):
    agent = kind(seed=0)
    sent = agent.worker.sample()
    sent.obs[:, :, 0] = torch.linspace(0, 480, ENVS)  # the whole track
    received = agent.decode(agent.encode(sent))
    return (received.obs - sent.obs).abs().max() < 0.2


class Fixed8(Run8):
    def pack_obs(self, obs):
        units = np.rint(obs * 32)
        assert abs(units).max() < 2**15, "An observation is too large for 16 bits."
        return units.astype(np.int16)

    def unpack_obs(self, packed):
        return packed.astype(np.float32) / 32


check_8(test_8, Fixed8)

# wrong: clamps, sends 32 bits, rounds too coarsely, or tests only for a wrap-around
check_8.assert_rejects(test_8, Run8)


def with_format(pack, unpack):
    return changed(Run8, pack_obs=staticmethod(pack), unpack_obs=staticmethod(unpack))


def never_negative(kind):
    agent = kind(seed=0)
    sent = FRAGMENT._replace(obs=torch.full_like(FRAGMENT.obs, 400))
    return agent.decode(agent.encode(sent)).obs.min() > 0


clamped = changed(Run8, pack_obs=lambda self, obs: Run8.pack_obs(self, obs.clip(-255, 255)))
check_8.assert_rejects(test_8, clamped)
check_8.assert_rejects(test_8, with_format(np.float32, np.float32))
check_8.assert_rejects(test_8, with_format(np.int16, np.float32))
check_8.assert_rejects(never_negative, Fixed8)

# %%
# Recap
# -----
# - A good training return does not show that the code is correct, and a bad one does not show what
#   is wrong. Record several diagnostics, and keep a healthy run to compare them with.
# - Look for a broken **invariant**. It points to one stage of training, so you have only a few
#   lines to read.
# - A diagnostic is computed by code too, so a bug can make it look healthy.
# - When no known bug fits, measure the data itself as it passes from one stage to the next.
# - A fix is finished when a test of the cause fails without it and passes with it. The unit tests
#   on this page need no training, so they can run on every change.
#
# Questions
# ---------
# The answers to these questions discuss the bugs, so finish the runs first.
#
# .. question::
#
#    Make your own summary. For each run, which observation pointed most directly to its bug?
#
#    .. answer::
#
#       #. Evaluation was far worse than training, so the exported copy differed from the learner.
#       #. The policy lag grew without limit, so fragments were accumulating.
#       #. The explained variance stayed near 0, so the critic ignored its input.
#       #. Evaluation improved on most seeds while training did not, so the worker was not getting
#          the updates.
#       #. The KL divergence was exactly 0, so the ratios compared the policy with itself.
#       #. The mean value settled below the one that we had calculated, so the targets were biased.
#       #. No panel named the cause. Counting showed that a fragment had few distinct trajectories.
#       #. The KL divergence grew on some seeds, and a comparison showed that the learner's
#          observations were not those that the worker had sent.
#
# .. question::
#
#    A learning test trains the agent and checks its final return. Which of runs 1 to 6 would such
#    a test catch, if it required a training return of 80?
#
#    .. answer::
#
#       It would catch run 4, and usually run 2. It would catch run 5 only on some seeds, so it
#       would look like a flaky test. It would pass runs 1, 3 and 6. A learning test needs unit
#       tests beside it, as :lesson:`learning_tests` shows.
#
# .. question::
#
#    On a new task, you have no healthy run to compare with. What can you use in its place?
#
#    .. answer::
#
#       Run your code on a small task whose answer you know, or run a trusted implementation on your
#       task. You can also check many invariants without any reference run: copies of a policy must
#       agree, the lag must be bounded, and values must lie in the range that the rewards allow.
#
# Further reading
# ---------------
# - :doc:`/reference/symptoms` leads from what you see to its likely causes, for every failure in
#   this course.
# - `AgileRL's page on debugging <https://docs.agilerl.com/en/latest/debugging_rl/index.html>`_ has
#   probe environments, which are tiny tasks that each test one part of an agent.
# - :lesson:`tuning` uses the same kind of diagnostics when the code is correct, and the
#   hyperparameters are not.
