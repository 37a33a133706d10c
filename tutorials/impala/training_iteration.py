r"""
IMPALA's training iteration
===========================

How can workers and a learner run at the same time, so that nobody waits for the slowest worker? We
build IMPALA's training loop stage by stage, draw it on a timeline, and measure what the extra speed
costs.

.. objectives::

   - Implement the five stages of an asynchronous training loop.
   - Compare synchronous and asynchronous collection when one worker is slow.
   - Estimate the policy lag, and bound it with back-pressure.
   - Read an iteration's result to find out whether a run is healthy.

.. prerequisites::

   You need :lesson:`vtrace`, the losses from :lesson:`actor_critic`, the entropy bonus from
   :lesson:`ppo`, and futures from :lesson:`agent_and_observers`.

.. diagram:: The five stages of one iteration. The workers can sample during all of them.
   :alt: Workers send fragments to the collect stage. They are joined in a batch, the learner
      trains on it, and a snapshot is broadcast to the workers. The iteration ends with a report.

   =Workers: step environments | 1 Collect: whichever are ready
   . | 2 Batch: side by side
   4 Broadcast: without waiting | *3 Learn: with V-trace
   5 Report: a result dict | .

   Workers -> 1 Collect: fragments
   1 Collect -> 2 Batch
   2 Batch -> 3 Learn
   3 Learn -> 4 Broadcast
   4 Broadcast --> Workers: snapshot
   4 Broadcast -> 5 Report
"""

# %%
# Workers and fragments
# ---------------------
# In :lesson:`ppo`, sampling and learning took turns. If we spread that loop over several processes,
# the learner would be idle while the workers sample, and the workers would be idle while it learns.
# IMPALA's **actor-learner architecture** lets both work at the same time. The learner repeats five
# stages: it collects the fragments that are ready, joins them into a batch, makes an update,
# broadcasts the new parameters, and reports. We will write all five, and take the supporting code,
# such as the workers, the network and V-trace, from the ``rlfleet`` package.
#
# A **worker**, which the IMPALA paper calls an *actor*, holds several environments and a copy of
# the policy. We use two of its methods:
#
# - ``sample(length)`` steps each environment ``length`` times, and returns the steps as a
#   **fragment**.
# - ``load(snapshot)`` replaces the worker's parameters. A **snapshot** holds the learner's
#   parameters and a **version**, which is the number of updates made so far.
#
# Every fragment carries the version of the snapshot that collected it, so the learner can tell how
# old it is.

# fold: Imports
import queue
import time
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from statistics import fmean

import matplotlib.pyplot as plt
import numpy as np
import torch

import rlfleet
from rlfleet.envs.source import EnvSource
from rlfleet.experience.rollout import RolloutWorker
from rlfleet.experience.steps import join
from rlfleet.models.acting import Policy, SamplingActor, Snapshot
from rlfleet.models.actor_critic import ActorCritic
from rlfleet.nested import to_device
from rlfleet.testing import exercise, expect
from rlfleet.workers.backends import open_backend
from rlfleet.workers.pool import Pool

rlfleet.plots.use_style()
torch.set_num_threads(1)

# %%
# We use four workers (``WORKERS``), each with 16 CartPole environments and fragments of 16 steps
# (``LENGTH``). Our subclass of the package's worker records when it sampled, and can sleep during
# each fragment to imitate a slow simulator.
#
# A ``Pool`` builds the workers. ``worker.submit("sample", 16)`` asks one of them to call its
# ``sample`` method, and immediately returns a **future**, an object that will later hold the
# result. The pool's *back end* decides where the workers run. With ``"process"``, each has its own
# process. With ``"inline"``, they stay in this process and each call runs immediately, so that a
# run is exactly reproducible.

# fold: TimedWorker, and start_workers, which makes a pool of them
WORKERS, ENVS, LENGTH = 4, 16, 16
source = EnvSource("CartPole-v1")
SPACES = source.observation_space, source.action_space
policy = Policy(*SPACES, SamplingActor(ActorCritic(*SPACES).for_workers(), source.action_space))


class TimedWorker(RolloutWorker):
    def __init__(self, index, delay, seed):
        super().__init__(source, policy, ENVS, seed=(seed, index))
        self.index, self.delay = index, delay

    def sample(self, length):
        start = time.time()
        fragment = super().sample(length)
        time.sleep(self.delay)
        fragment.note = {"worker": self.index, "start": start, "end": time.time()}
        return fragment


def start_workers(backend, delays=(0,) * WORKERS, seed=0):
    def build(index, generation):  # generation counts restarts, which this page can ignore
        return TimedWorker(index, delays[index], seed)

    return Pool(open_backend(backend, WORKERS), build, WORKERS)


# %%
# An environment whose episode has just ended uses its next step to reset: it ignores the action,
# gives no reward, and returns the first observation of a new episode. We call this a **filler
# step**. It stays in the fragment so that the arrays remain rectangular, but it is not a real
# transition. The mask ``valid`` is false for it, and ``env_steps`` does not count it.
#
# Stage 1: collect
# ----------------
# A **collector** is the object that gets fragments from the workers. The simplest one is
# **synchronous**: it asks every worker for a fragment, and waits until all of them have answered.
# As each fragment arrives, ``receive`` counts its steps and keeps the returns of the last 100
# episodes for the report.


class Synchronous:
    def __init__(self, pool):
        self.pool, self.env_steps, self.episodes = pool, 0, 0
        self.returns = deque(maxlen=100)

    def receive(self, future):
        fragment = future.result()
        self.env_steps += fragment.env_steps
        self.episodes += len(fragment.episode_returns)
        self.returns.extend(fragment.episode_returns)
        return fragment

    def collect(self):
        futures = [worker.submit("sample", LENGTH) for worker in self.pool.workers]
        return [self.receive(future) for future in futures]


# %%
# IMPALA collects **asynchronously**. Each worker has one request *in flight*, which means that it
# has been submitted and the learner has not yet taken its result. When a request finishes, a
# callback puts it in the queue ``ready``. A batch needs ``count`` fragments, so the learner takes
# the first ``count`` from that queue, whichever workers they came from. Each time it takes one, it
# immediately asks that worker for another, so the worker samples while the learner trains.


class Asynchronous(Synchronous):
    def __init__(self, pool, count=2):
        super().__init__(pool)
        self.count, self.ready = count, queue.SimpleQueue()
        for worker in pool.workers:
            self.request(worker)

    def request(self, worker):
        future = worker.submit("sample", LENGTH)
        future.add_done_callback(lambda future: self.ready.put((worker, future)))

    def take(self):
        worker, future = self.ready.get()  # waits only if no worker at all is ready
        self.request(worker)
        return self.receive(future)

    def collect(self):
        return [self.take() for _ in range(self.count)]


# %%
# Stage 2: batch
# --------------
# A fragment's arrays are time-major, with the shape ``[T, B]``: a row for each step and a column
# for each environment. A **batch** is several fragments joined side by side and converted to
# tensors. Two of our ``[16, 16]`` fragments make a ``[16, 32]`` batch of 512 steps.
#
# Fragments must be joined along ``B``, and never along ``T``. V-trace treats each column as
# consecutive steps of one environment, so joining along ``T`` would credit one environment's
# rewards to another's actions.


def make_batch(fragments):
    return to_device(join([fragment.steps for fragment in fragments]), "cpu")


# %%
# Stage 3: learn
# --------------
# IMPALA is an actor-critic, so its network outputs action logits and a value for each observation.
# :func:`rlfleet.vtrace` supplies a value target :math:`v_t` and an advantage :math:`A_t` for each
# step, and both are treated as constants. The loss is the mean, over all valid steps, of three
# terms:
#
# .. math:: -A_t \log \pi(a_t \mid x_t) + c_V \big(V(x_t) - v_t\big)^2 - c_H\, H\big(\pi(\cdot \mid
#    x_t)\big)
#
# Here :math:`x_t` is the observation, :math:`a_t` is the action, :math:`\pi` and :math:`V` are the
# learner's policy and critic, and :math:`H` is the entropy. The first term is the **policy loss**,
# which makes actions with a positive advantage more probable. The second is the **value loss**,
# which moves the critic towards its targets. The third is the **entropy bonus**, which keeps the
# policy exploring. We use the coefficients :math:`c_V = 0.5` and :math:`c_H = 0.01`.
#
# We also normalise the advantages, so that the policy gradient does not depend on the scale of the
# rewards. That means subtracting their mean, and dividing by their standard deviation. The paper
# does not do this, and the following way to subtract the mean is **our own addition**. Each V-trace
# advantage has already been multiplied by its clipped importance ratio :math:`\rho_t = \min(1, \pi
# / \mu)`, where :math:`\pi` and :math:`\mu` are the probabilities of the action under the learner's
# and the worker's policy. This ratio is near 0 for an action that the current policy would no
# longer take. Subtracting the same mean from every step would move such an action's advantage away
# from 0 again. So we subtract the mean in proportion to :math:`\rho_t`, with both sums taken over
# the valid steps of the batch:
#
# .. math:: A_t \leftarrow A_t - \rho_t\, \frac{\sum_s A_s}{\sum_s \rho_s}
#
# For example, take three steps with ratios of 1, 1 and 0, and advantages of 4, 2 and 0. Subtracting
# the plain mean of 2 gives 2, 0 and −2, so the third step gets a large gradient although it should
# be ignored. Our formula subtracts :math:`6 / 2 = 3` from the first two steps only, and gives 1, −1
# and 0. When every ratio is 1, the two methods agree. We then divide by the standard deviation as
# usual.


def normalize(advantages, rhos):
    centred = advantages - rhos * advantages.sum() / rhos.sum()
    return centred / (centred.std(correction=0) + 1e-8)


# %%
# In the loss, ``batch.obs`` has one more row than the other arrays. That row is the observation
# after the last step, which we need for bootstrapping. ``batch.log_probs`` holds the
# log-probabilities that the worker recorded. Every mean leaves out the filler steps, and
# :lesson:`episode_boundaries` shows what goes wrong otherwise.

GAMMA, REWARD_SCALE, VALUE_COEF, ENTROPY_COEF = 0.99, 0.02, 0.5, 0.01


def impala_loss(network, batch):
    logits, values = network(batch.obs.flatten(0, 1))
    values = values.view(LENGTH + 1, -1)
    all_log_probs = logits.view(*values.shape, -1)[:-1].log_softmax(-1)
    log_probs = all_log_probs.gather(-1, batch.actions[..., None])[..., 0]
    log_rhos = log_probs.detach() - batch.log_probs  # log(π / μ)

    targets, advantages = rlfleet.vtrace(
        log_rhos,
        batch.rewards * REWARD_SCALE,  # so that values are of the order of 1
        values[:-1],
        values[1:],
        batch.terminated,
        batch.truncated,
        gamma=GAMMA,
    )
    advantages = normalize(advantages[batch.valid], log_rhos[batch.valid].exp().clamp(max=1))

    policy = -(advantages * log_probs[batch.valid]).mean()
    value = (values[:-1] - targets)[batch.valid].square().mean()
    entropy = -(all_log_probs.exp() * all_log_probs).sum(-1)[batch.valid].mean()
    total = policy + VALUE_COEF * value - ENTROPY_COEF * entropy
    return {"total": total, "policy": policy, "value": value, "entropy": entropy}


# %%
# Stage 4: broadcast
# ------------------
# The ``Learner`` owns the network and the optimiser. ``update`` takes one gradient step and
# increases the version. ``broadcast`` then sends a snapshot to the workers. Without it, they would
# keep acting with the initial policy, and the return would never rise.
#
# Two details make broadcasting safe. First, the snapshot is a *copy* of the parameters, because the
# next update changes them in place, possibly while they are still being sent. Second,
# ``pool.broadcast`` does not wait for the workers or interrupt them. Each worker loads the latest
# snapshot before it starts its next fragment, and skips any older one that it has missed. Every
# fragment is therefore collected by exactly one version of the policy.


class Learner:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.network, self.version = ActorCritic(*SPACES), 0
        # The critic has a higher learning rate, because the advantages depend on it.
        # The data is already stale, and momentum would reuse older gradients, so we turn it off.
        actor, critic = self.network.model.actor, self.network.model.critic
        groups = [{"params": actor.parameters()}, {"params": critic.parameters(), "lr": 4e-3}]
        self.optimizer = torch.optim.Adam(groups, lr=1e-3, betas=(0.0, 0.999), fused=True)

    def update(self, batch):
        losses = impala_loss(self.network, batch)
        self.optimizer.zero_grad()
        losses["total"].backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 0.5)
        self.optimizer.step()
        self.version += 1
        return {name: loss.item() for name, loss in losses.items()}

    def broadcast(self, pool):
        arrays = {name: p.numpy().copy() for name, p in self.network.state_dict().items()}
        pool.broadcast("load", Snapshot(self.version, arrays))


# %%
# Stage 5: report
# ---------------
# An iteration ends by returning a dict of results: counts of steps and episodes, the mean return,
# the losses, and the time spent in each stage. Most of this is bookkeeping, so the class is folded.
#
# The one new quantity is the **policy lag** of a fragment, which is the learner's version when it
# trains on the fragment, minus the version that collected it. If a worker sampled with version 7,
# and the learner has reached version 9 when it uses the fragment, the lag is 2. A lag of 0 means
# that the data is on-policy. The result holds the mean lag of the batch.


# fold: The Report class, which times the stages and builds the result
class Report:
    def __init__(self):
        self.began, self.trained_steps, self.timers, self.log = time.time(), 0, {}, []

    @contextmanager
    def timer(self, stage):
        start = time.time()
        yield
        self.timers[stage] = start, time.time()

    def result(self, collector, fragments, version, losses):
        lags = [version - fragment.version for fragment in fragments]
        self.trained_steps += sum(fragment.env_steps for fragment in fragments)
        notes = [{**fragment.note, "version": fragment.version} for fragment in fragments]
        self.log.append({"fragments": notes, "lags": lags, "learn": self.timers["learn"]})
        return {
            "iteration": len(self.log),
            "env_steps": collector.env_steps,
            "trained_steps": self.trained_steps,
            "episodes": collector.episodes,
            "return_mean": fmean(collector.returns) if collector.returns else None,
            "wall_s": time.time() - self.began,
            "policy_lag": fmean(lags),
            "timers": {stage: end - start for stage, (start, end) in self.timers.items()},
            "losses": losses,
        }


# %%
# The whole iteration
# -------------------
# We can now put the five stages together. Compare ``training_iteration`` with the diagram at the
# top of the page.


class Run:
    def __init__(self, pool, make_collector, learner):
        self.pool, self.learner = pool, learner
        learner.broadcast(pool)
        pool.map("sample", [(1,)] * WORKERS)  # start the clock only when every worker is up
        self.report = Report()
        self.collector = make_collector(pool)

    def training_iteration(self):
        timer, version = self.report.timer, self.learner.version
        with timer("wait"):
            fragments = self.collector.collect()
        with timer("batch"):
            batch = make_batch(fragments)
        with timer("learn"):
            losses = self.learner.update(batch)
        with timer("broadcast"):
            self.learner.broadcast(self.pool)
        return self.report.result(self.collector, fragments, version, losses)


# %%
# We train with four worker processes, until the mean return of the last 100 episodes reaches 450.
# The operating system decides which worker finishes first, so no two asynchronous runs are exactly
# the same.

# alt: Mean return against environment steps, rising from that of random play to the goal of 450.
with start_workers("process") as pool:
    run = Run(pool, Asynchronous, Learner(seed=0))
    history = [run.training_iteration()]
    while (history[-1]["return_mean"] or 0) < 450 and history[-1]["env_steps"] < 1_500_000:
        history.append(run.training_iteration())

rlfleet.plots.learning_curve(history, goal=450)
plt.show()

print(f"reached {history[-1]['return_mean']:.0f} in {history[-1]['env_steps']:,} steps")
assert history[-1]["return_mean"] >= 450

# %%
# The curve rises from the return of a random policy to the dashed goal, so we have a working
# IMPALA. While the policy is improving, the curve underestimates its current performance, because
# it averages episodes that have already ended, and good episodes take longest to end.
#
# IMPALA's choices, and ours
# --------------------------
# Four things define IMPALA: workers that act with their own copies of the policy, a learner that
# takes whichever fragments are ready, V-trace, and the three-term loss. The other choices on this
# page are ours, made so that a small network learns a small task in seconds. The authors' code
# clips the rewards instead of scaling them, shares one network between the actor and the critic,
# uses RMSProp, and sums the loss over the steps instead of averaging it. You therefore cannot copy
# a learning rate or an entropy coefficient from the paper into our loss.
#
# One slow worker
# ---------------
# Real workers are not equally fast. One may share a busy machine, or have a simulator that is slow
# to reset. A worker that holds the others up is called a **straggler**. To create one, we give
# three workers a delay of 40 ms for each fragment, and the fourth a delay of 300 ms. We run both
# collectors with four fragments in a batch, until the slow worker has delivered six fragments.
#
# .. predict::
#
#    Ignore everything except the delays. About how many updates does each collector allow in 300
#    ms?
#
#    .. answer::
#
#       The synchronous collector allows one, because every batch waits for the slow worker. With
#       the asynchronous collector, each fast worker delivers :math:`300 / 40 = 7.5` fragments and
#       the slow one delivers 1. That is :math:`3 \times 7.5 + 1 = 23.5` fragments, or about six
#       updates with four fragments in each. A real run usually makes fewer, because sampling and
#       learning also take time.

# fold: Train with each collector, and record the times
DELAYS, SLOW = (0.04, 0.04, 0.04, 0.3), 3


def delivered(report):
    return Counter(note["worker"] for entry in report.log for note in entry["fragments"])


def with_a_slow_worker(make_collector):
    with start_workers("process", DELAYS) as pool:
        run = Run(pool, make_collector, Learner(seed=0))
        while delivered(run.report)[SLOW] < 6:
            run.training_iteration()
    return run.report


reports = {
    "Synchronous": with_a_slow_worker(Synchronous),
    "Asynchronous": with_a_slow_worker(lambda pool: Asynchronous(pool, count=WORKERS)),
}

# %%
# We recorded when each fragment was sampled and when each update ran, so we can draw the first
# second of both runs. Each bar is one fragment on a worker's row, or one update on the learner's
# row.


# fold: Convert the records to a timeline, and draw it
def events(name, report):
    def span(start, end):
        return {"start": 1000 * (start - report.began), "end": 1000 * (end - report.began)}

    notes = [note for entry in report.log for note in entry["fragments"]]
    return {
        "name": name,
        "fragments": [note | span(note["start"], note["end"]) for note in notes],
        "updates": [{"lags": entry["lags"], **span(*entry["learn"])} for entry in report.log],
    }


timeline = {
    "runs": [events(name, report) for name, report in reports.items()],
    "workers": [f"worker {index}" for index in range(WORKERS)],
    "slow": SLOW,
    "span": 1000,
}

# alt: Two timelines of four workers and a learner. In the synchronous one, three workers sit idle
#   until the slow one finishes, and updates are rare. In the asynchronous one, all four sample
#   back to back, and updates are frequent.
# thumbnail
fig, axes = plt.subplots(2, figsize=(7, 4.8), sharex=True)
for ax, events_of_run in zip(axes, timeline["runs"], strict=True):
    for bar in events_of_run["fragments"] + events_of_run["updates"]:
        row = bar.get("worker", WORKERS)
        colour = {SLOW: "C1", WORKERS: "C2"}.get(row, "C0")
        width = bar["end"] - bar["start"]
        ax.barh(row, width - min(3, width / 3), 0.65, bar["start"], color=colour)
    ax.set_yticks(range(WORKERS + 1), [*timeline["workers"], "learner"])
    ax.set(title=events_of_run["name"], xlim=(0, timeline["span"]), ylim=(WORKERS + 0.5, -0.5))
    ax.grid(False)
ax.set_xlabel("time (ms)")
plt.show()

# %%
# .. interactive:: timeline.js
#    :data: timeline
#
#    Move through the two runs with the slider or the arrow keys, or click on a chart. In the lower
#    chart, stop just before a long orange bar ends, and compare that worker's version with the
#    learner's.
#
# Look at the empty space. In the synchronous run, the three fast workers finish early and then
# wait, so the whole system runs at the speed of the straggler. In the asynchronous run, they keep
# sampling, and the learner makes updates much more often.
#
# The cost is visible in the long orange bars of the asynchronous run. The learner makes several
# updates during each of them, so the slow worker's fragment is that many versions old when it
# arrives. Here is the mean lag of each worker's fragments.


# fold: Count each worker's fragments, and compute their mean lag
def lags_of(report):
    lags = [[] for _ in range(WORKERS)]
    for entry in report.log:
        for note, lag in zip(entry["fragments"], entry["lags"], strict=True):
            lags[note["worker"]].append(lag)
    return lags


for name, report in reports.items():
    print(f"{name}: {len(report.log)} updates")
    for worker, lags in enumerate(lags_of(report)):
        print(f"  worker {worker}: {len(lags):3} fragments, mean lag {fmean(lags):.1f}")

assert lags_of(reports["Synchronous"]) == [[0] * 6] * WORKERS
*fast, slow = lags_of(reports["Asynchronous"])
assert sum(map(len, fast)) > 1.5 * len(fast) * len(slow)
assert fmean(slow) > fmean(lag for lags in fast for lag in lags) > 0

# %%
# In the synchronous run, every lag is 0. The asynchronous run makes many more updates with the same
# workers, but its data is off-policy, especially that of worker 3. This is the trade that IMPALA
# makes, and the reason that it needs V-trace.
#
# The bug: a queue with no limit
# ------------------------------
# Our asynchronous collector seems to waste time. If more fragments are ready than one batch needs,
# it leaves them in the queue, and their workers stay idle until the learner takes them. An obvious
# improvement is to take every fragment that is ready, restart all of those workers, and keep the
# spare fragments in a backlog for later batches.


class Unbounded(Asynchronous):
    def __init__(self, pool):
        super().__init__(pool)
        self.backlog = deque()

    def collect(self):
        for _ in range(max(self.ready.qsize(), self.count - len(self.backlog))):
            self.backlog.append(self.take())
        return [self.backlog.popleft() for _ in range(self.count)]


# %%
# This does no harm while the learner keeps up with the workers. It matters when the learner becomes
# the bottleneck, for example after you add workers or enlarge the network. The inline back end
# reproduces that case: each fragment is ready as soon as it is requested, as if the workers were
# infinitely fast. We compare ``Unbounded`` with the original ``Asynchronous`` collector, which we
# label *bounded*, over 200 updates with three seeds each.
#
# .. predict::
#
#    In each iteration, the unbounded collector receives four fragments, and the learner trains on
#    the oldest two. What is the policy lag after 200 updates?
#
#    .. hint:: How many fragments has the learner used by then, and when was the last of them
#       collected?
#
#    .. answer::
#
#       It is about 100. At two fragments for each update, update 200 uses the 400th fragment. Four
#       arrive in each iteration, so that one was collected at around update :math:`400 / 4 = 100`.
#       The lag keeps growing by one for every two updates.


# fold: Train with both collectors on the inline back end
def train_inline(make_collector, updates, seed=0):
    with start_workers("inline", seed=seed) as pool:
        run = Run(pool, make_collector, Learner(seed))
        return [run.training_iteration() for _ in range(updates)]


runs = {
    name: [train_inline(collector, updates=200, seed=seed) for seed in range(3)]
    for name, collector in [("bounded", Asynchronous), ("unbounded", Unbounded)]
}

# %%

# fold: Plot the return and the lag, and measure each seed's largest drop
# alt: Left, return against trained steps: the bounded runs climb, and the unbounded runs climb,
#   then fall far back, and may recover later. Right, policy lag: flat when bounded, and
#   rising steadily when unbounded.
fig, (left, right) = plt.subplots(1, 2, figsize=(7, 3.4))
rlfleet.plots.learning_curve(runs, x="trained_steps", ax=left)
for histories in runs.values():
    right.plot([result["policy_lag"] for result in histories[0]])
right.set(xlabel="updates", ylabel="policy lag (updates)")
plt.show()


def largest_drop(history):
    """The largest fraction of its best return so far that a run ever loses."""
    returns = np.array([result["return_mean"] for result in history[10:]])
    return (1 - returns / np.maximum.accumulate(returns)).max()


drops = {name: [largest_drop(history) for history in histories] for name, histories in runs.items()}
for name, fractions in drops.items():
    print(f"{name:9} largest drop, by seed:", *(f"{fraction:4.0%}" for fraction in fractions))
assert np.median(drops["unbounded"]) > max(0.4, 1.5 * np.median(drops["bounded"]))

# %%
# On the left, each line is the median of three seeds, and its band shows their range. The unbounded
# runs start well, which makes this bug hard to catch in a short test. They then lose a large part
# of their return. The output shows each run's largest drop, as a percentage of its best return up
# to that point. They can recover later, so a final score may hide the collapse. They also collect
# twice as many environment steps for each update, so their throughput even looks better.
#
# The right panel shows the cause: the policy lag grows steadily. You can see the same thing in the
# last result of a run, by comparing the steps collected with the steps trained on.

# fold: Print the last result of each collector
for name, histories in runs.items():
    last = histories[0][-1]
    unused = last["env_steps"] - last["trained_steps"]
    print(f"{name:9} policy_lag {last['policy_lag']:5.1f}, unused steps {unused:7,}")

assert all(history[-1]["policy_lag"] == 2 for history in runs["bounded"])
assert all(history[-1]["policy_lag"] > 50 for history in runs["unbounded"])
assert last["env_steps"] > 1.9 * last["trained_steps"]

# %%
# Fragments arrive faster than the learner uses them, so the backlog grows without limit, and the
# learner always trains on its oldest part. V-trace reweights stale data, but it cannot supply data
# about the newest policy. With a lag of dozens of updates, the learner keeps pushing the policy in
# the same direction for dozens of updates before it sees any data that shows the effect of those
# changes. If the run continued, the backlog would also exhaust the memory.
#
# The fix is our original rule: **request a new fragment only when the learner trains on one**. A
# slow learner then makes the workers wait, instead of building up a backlog. In distributed systems
# this is called **back-pressure**. If your workers are often idle, use fewer of them or make the
# learner faster, and do not lengthen the queue.
#
# The test that keeps it fixed
# ----------------------------
# Back-pressure gives a guarantee that does not depend on timing. Each update adds 1 to the lag of
# every fragment in flight, and there are ``WORKERS`` of those. After :math:`N` updates, a total lag
# of :math:`N` times ``WORKERS`` has been added, and the fragments that the learner has used share
# at most that total. Each update consumes ``count`` fragments, so the learner has used :math:`N`
# times ``count`` of them. When we divide the total lag by this number, :math:`N` cancels:
#
# .. math:: \text{mean lag} \le \frac{\text{fragments in flight}}{\text{fragments in a batch}}
#
# With four workers and two fragments in a batch, the mean lag is at most 2. This is a form of
# **Little's law** from queueing theory. It bounds only the mean: a straggler's fragments can be
# much older, but there are few of them. The test below detects the bug within 20 updates. The bound
# also holds for our runs with real processes, however busy the machine was.


def lag_is_bounded(history, count=2):
    return fmean(result["policy_lag"] for result in history) <= WORKERS / count


assert lag_is_bounded(train_inline(Asynchronous, updates=20))
assert not lag_is_bounded(train_inline(Unbounded, updates=20))

assert lag_is_bounded(history)  # the run in four processes
assert fmean(lag for lags in [*fast, slow] for lag in lags) <= 1  # the run with a slow worker

# %%
# The same thing in the package
# -----------------------------
# :class:`rlfleet.IMPALA` has the same five stages, with a few additions. It makes several updates
# in each iteration, normalises the observations, and estimates the scale of the rewards. It lets
# the workers run ahead of the learner by at most :setting:`queued_batches` batches. That queue is
# short and bounded, and it reduces their idle time at the cost of a little more lag. It also lowers
# the learning rate once a task is solved, as :lesson:`tuning` explains. The folded cell checks that
# its loss equals ours on an off-policy batch.

# fold: Compare our loss with the package's
settings = {"gamma": GAMMA, "value_coef": VALUE_COEF, "entropy_coef": ENTROPY_COEF}
with start_workers("inline") as pool:
    run.learner.broadcast(pool)  # the trained policy acts, so the ratios are far from 1
    batch = make_batch(Synchronous(pool).collect())

with rlfleet.IMPALA("CartPole-v1", workers=0, seed=0, scale_rewards=False, **settings) as algo:
    theirs = algo.loss(batch._replace(rewards=batch.rewards * REWARD_SCALE))
    for name, ours in impala_loss(algo.network, batch).items():
        torch.testing.assert_close(ours, theirs[name], atol=1e-4, rtol=1e-4)

# %%
# Reading a result
# ----------------
# Every algorithm in the package returns a result like ours, with some more keys, which
# :doc:`/reference/results` defines. To judge a run, ask three questions.
#
# **Is it learning?** Look at ``return_mean``, which covers the last 100 episodes, and is ``None``
# until the first has ended. Do not judge by ``losses["total"]``. It need not fall, because both the
# data and the targets keep changing. Do watch ``losses["entropy"]``: if it is near zero early in
# the run, the policy has stopped exploring.
#
# **Where is the bottleneck?** ``timers`` shows how the learner spent this iteration, in seconds. If
# ``wait`` is the largest, the learner is waiting for data, and more workers will help if you have
# cores for them. If ``learn`` is the largest, more workers will only add lag.
#
# **Is the data fresh?** ``policy_lag`` should be small and steady. A lag that keeps growing means
# that a queue has no limit.
#
# Recap
# -----
# - An iteration has five stages: collect, batch, learn, broadcast and report.
# - **Synchronous** collection gives on-policy data, but runs at the speed of the slowest worker.
#   **Asynchronous** collection does not wait for it, and causes **policy lag**.
# - A queue with no limit lets the lag grow until training collapses. **Back-pressure** bounds the
#   mean lag by the fragments in flight divided by the fragments in a batch.
#
# Questions
# ---------
# .. question::
#
#    You have 64 workers, each with one request in flight, and a batch has 8 fragments. What is the
#    bound on the mean lag? What happens to it if you double the number of workers?
#
#    .. answer::
#
#       The bound is :math:`64 / 8 = 8` updates, and with 128 workers it is 16. To keep the lag the
#       same, you would also have to double the batch size.
#
# .. question::
#
#    A result shows ``wait`` at 0.01 s and ``learn`` at 0.5 s. Will more workers make training
#    faster?
#
#    .. answer::
#
#       No. The learner hardly waits for data, so it is the bottleneck. More workers would spend
#       longer idle, and their fragments would be older when they were used.
#
# Exercises
# ---------
# .. exercise:: The loop in one function
#    :difficulty: hard
#    :minutes: 20
#
#    Write ``impala(pool, learner, updates)`` without using the collector classes. It should make
#    ``updates`` updates, each on one fragment from whichever worker is ready. You may use
#    ``make_batch``, ``learner.update`` and ``learner.broadcast``. In the check, worker 0 never
#    answers, so your loop must not wait for it.


@exercise
def check_loop(impala):
    class Silent(Future):
        def result(self, timeout=None):
            hint = "Take a fragment only from a future that is done."
            expect("a wait for worker 0", "no such wait", ok=False, given=given, hint=hint)

    class Recording(Learner):
        def update(self, batch):
            trained.append(batch.obs.numpy().tobytes())
            return super().update(batch)

    def submit(real, *call):
        asked.append(real(*call))
        return asked[-1]

    asked, trained, given = [], [], "4 workers, one of them silent, and 20 updates"
    with start_workers("inline") as pool:
        Learner(seed=0).broadcast(pool)
        for worker in pool.workers[1:]:
            worker.submit = partial(submit, worker.submit)
        pool.workers[0].submit = lambda *call: Silent()
        impala(pool, Recording(seed=0), updates=20)

    hint = "Make exactly that many updates, each on a fragment that is new."
    expect(
        [len(trained), len(set(trained))],
        [20, 20],
        given=f"{given}; the counts are all updates and distinct batches",
        hint=hint,
    )
    hint = "Ask every worker at the start, and then one more time for each fragment that you take."
    expect(len(asked), "20 to 23 requests", ok=20 <= len(asked) <= 23, given=given, hint=hint)
    version = asked[-1].result().version
    hint = "The workers act with old parameters. Broadcast after each update."
    expect(version, "a last version of 15 or more", ok=version >= 15, given=given, hint=hint)


# %%


def impala(pool, learner, updates):
    raise NotImplementedError


check_loop(impala)

# %%
# .. solution::
#
#    Submit the worker's next request *before* the update, so that the worker samples while the
#    learner trains.


def impala(pool, learner, updates):
    ready = queue.SimpleQueue()

    def request(worker):
        worker.submit("sample", LENGTH).add_done_callback(lambda done: ready.put((worker, done)))

    learner.broadcast(pool)
    for worker in pool.workers:
        request(worker)
    for _ in range(updates):
        worker, future = ready.get()
        request(worker)
        learner.update(make_batch([future.result()]))
        learner.broadcast(pool)


check_loop(impala)

# wrong: goes round the workers in order, or never broadcasts


def in_order(pool, learner, updates):
    for worker in (pool.workers * updates)[:updates]:
        learner.update(make_batch([worker.submit("sample", LENGTH).result()]))
        learner.broadcast(pool)


def never_broadcasts(pool, learner, updates):
    learner.broadcast(pool)
    learner.broadcast = lambda pool: None
    impala(pool, learner, updates)


check_loop.assert_rejects(in_order)
check_loop.assert_rejects(never_broadcasts)

# %%
# .. exercise:: Drop the oldest fragments
#    :difficulty: easy
#    :minutes: 10
#
#    Some data sources, such as a robot or a live service, cannot be made to wait. Write a collector
#    ``Dropping`` that takes every fragment that is ready, as ``Unbounded`` does. It should return
#    the ``self.count`` fragments that arrived last, and discard the others.


@exercise
def check_dropping(make_collector):
    with start_workers("inline") as pool:
        Learner(seed=0).broadcast(pool)
        collector = make_collector(pool)
        for call in 1, 2, 3:
            expect(
                sorted(fragment.note["worker"] for fragment in collector.collect()),
                [2, 3],
                given=f"call {call} of collect, with fragments ready from workers 0, 1, 2 and 3",
                hint="These are the workers whose fragments you kept. Keep the last to arrive.",
            )
    results, given = train_inline(make_collector, updates=30), "30 updates on the inline back end"
    lag, hint = results[-1]["policy_lag"], "Nothing old may be left for a later batch."
    expect(lag, "a lag of at most 2", ok=lag_is_bounded(results), given=given, hint=hint)


# %%


class Dropping(Asynchronous):
    def collect(self):
        raise NotImplementedError


check_dropping(Dropping)

# %%
# .. solution::
#
#    This bounds the lag without making the workers wait. The cost is that some environment steps
#    are never used for training.


class Dropping(Asynchronous):
    def collect(self):
        fragments = [self.take() for _ in range(max(self.ready.qsize(), self.count))]
        return fragments[-self.count :]


check_dropping(Dropping)

# wrong: drops the newest, or none


class DropsTheNewest(Asynchronous):
    def collect(self):
        return [self.take() for _ in range(max(self.ready.qsize(), self.count))][: self.count]


check_dropping.assert_rejects(DropsTheNewest)
check_dropping.assert_rejects(Unbounded)
check_dropping.assert_rejects(Asynchronous)

# %%
# Further reading
# ---------------
# - Espeholt et al. (2018), `IMPALA <https://arxiv.org/abs/1802.01561>`_, introduces this
#   architecture, and scales it to thousands of machines.
# - `scalable_agent <https://github.com/google-deepmind/scalable_agent>`_ is the authors' code.
# - ``rlfleet/algorithms/impala.py`` is the package's version of this loop. ``Stream``, in
#   ``rlfleet/workers/pool.py``, is its asynchronous collector, which also survives the loss of a
#   worker.
# - Next, :lesson:`replay_and_aggregators` reuses old fragments when the learner is faster than its
#   workers.
