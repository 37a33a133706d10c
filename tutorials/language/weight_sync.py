r"""
Getting new weights to the samplers
===================================

The learner has new weights, but the samplers are in the middle of their answers. When should they
switch, how do we know that the weights arrived intact, and how many bytes must we send?

Copying the learner's parameters to the samplers is called **weight synchronisation**, or weight
sync. A large model has many gigabytes of weights, and one answer can take minutes to generate, so
this step decides how much of a cluster stands idle. We build three designs and measure them. Then
we reproduce two failures that raise no error, and compare the ways to send the weights.

.. objectives::

   - Compare three designs for weight sync by their idle time and the lag of each token.
   - Explain what an in-flight weight update does to the KV cache.
   - Detect a sampler that has the wrong weights, and correct for one that has a lower precision.
   - Estimate the bytes and seconds that one sync costs for a large model.

.. prerequisites::

   This lesson continues :lesson:`async_grpo`, which introduces samplers, snapshots, policy lag and
   truncated importance weights. The KV cache is explained in :lesson:`grpo`.

.. diagram:: A snapshot usually arrives while a sampler has unfinished completions.
   :alt: The learner sends a snapshot to the samplers, where it is pending until it is loaded. The
      samplers' slots generate groups of completions, and send the finished ones to the learner.

   *Learner: makes an update | . | Pending snapshot: load it now, or later?
   . | =Samplers: one token at a time | .

   Learner --> Pending snapshot: new weights
   Pending snapshot --> Samplers: load
   Samplers -> Learner: finished groups
"""

# %%
# Three designs
# -------------
# A sampler, which libraries also call a *generator* or an *inference engine*, works on many
# completions at once. Each **decoding step** adds one token to all of them. On a GPU, a step with a
# few completions takes almost as long as a step with many, because much of its time goes on reading
# the weights from memory. We therefore think of a sampler as a fixed number of **slots**, each of
# which works on one prompt at a time. An empty slot is wasted capacity. Giving a slot a new prompt
# as soon as it is free, without waiting for the other slots, is called **continuous batching**.
#
# There are three common ways to fit a weight sync into this process.
#
# 1. **Stop.** The samplers finish one batch and stop. The learner updates, sends its weights, and
#    starts them again. This is synchronous training.
# 2. **Drain.** The samplers keep working while the learner updates. When new weights arrive, a
#    sampler starts no more prompts, and lets each completion finish on the old weights. It loads
#    the new ones when all of its slots are empty.
# 3. **In flight.** A sampler loads the new weights between two decoding steps, and carries on with
#    the same completions. This is called an **in-flight weight update**, and is the design of
#    `PipelineRL <https://arxiv.org/abs/2509.19128>`_.
#
# We can estimate their speed before we run them. Suppose that a batch has one prompt for each slot.
# Let :math:`d` be the time of a decoding step, :math:`U` the time of the learner's update, and
# :math:`L` the length of a completion in tokens. If we ignore the time to copy the weights, the
# time from one update to the next is
#
# .. math::
#
#    T_\text{stop} &= d \, L_\text{max} + U, \\
#    T_\text{in flight} &= \max(d \, L_\text{mean},\; U).
#
# The first design waits for the *longest* completion and then for the learner. The third keeps
# every slot full, so it pays only for the *mean* length, and the learner works at the same time.
# Draining lies between them: the samplers keep working during the update, but each one waits for
# the longest completion at every sync.
#
# For example, take lengths of 3, 4 and 5 tokens, with :math:`d = 15` ms and :math:`U = 45` ms.
# Stopping costs :math:`15 \times 5 + 45 = 120` ms for each update, and in-flight updates cost
# :math:`\max(15 \times 4, 45) = 60` ms.
#
# A sampler that can be interrupted
# ---------------------------------
# We use the task and the tiny model of :lesson:`grpo`, from :mod:`rlfleet_lessons.language`. The
# model must name the largest of several numbers. Correct answers such as ``" 7."``, ``" 70."`` and
# ``" 700."`` have three, four and five tokens, because each character, including the leading space,
# is one token. These are the lengths in the example above.
#
# **The accelerators in this lesson are emulated.** Our model is so small that its speed on a CPU
# says little about a real system, in which every process has its own GPU. We therefore sleep at the
# end of each decoding step until it has taken 15 ms, and at the end of each update until it has
# taken 45 ms. The processes, the messages and the learning are real.

SAMPLERS, SLOTS = 2, 4  # each slot holds the group of completions for one prompt
PROMPTS, UPDATES = SAMPLERS * SLOTS, 21
STEP_SECONDS, UPDATE_SECONDS = 0.015, 0.045

# %%

# fold: Imports
# requires: transformers
import copy
import functools
import os
import pickle
import tempfile
import time
import zlib

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.distributed as dist
import transformers

import rlfleet
from rlfleet.models.acting import Snapshot
from rlfleet.workers.backends import open_backend
from rlfleet.workers.pool import Pool, Stream
from rlfleet_lessons.language import (
    GROUP,
    HELD_OUT,
    accuracy,
    decode,
    draw_tasks,
    group_advantages,
    log_probs,
    pretrain,
    prompt,
    rollout,
    seed_all,
    verify,
)

# %%

# fold: Pretrain the tiny model, and define helpers that score groups and join them into a batch
rlfleet.plots.use_style()
torch.set_num_threads(1)
tiny = pretrain()


def sleep_until(moment):
    time.sleep(max(0, moment - time.time()))


def score(model, group):
    """Return a finished group as arrays, with its rewards and advantages."""
    mask = group.attention[:, -len(group.versions) :]
    batch = {"ids": group.ids, "attention": group.attention, "mask": mask}
    batch["log_probs"] = torch.cat(group.log_probs, 1)
    batch["versions"] = torch.tensor(group.versions).expand_as(mask)
    rewards = torch.tensor([[verify(group.task, text) for text in decode(model, batch)]])
    batch |= {"rewards": rewards.T, "advantages": group_advantages(rewards).T}
    return {name: values.numpy() for name, values in batch.items()}


def join(groups):
    """Stack the groups' rows, and pad them on the left with zeros, which the masks leave out."""
    batch = {}
    for name in groups[0]:
        parts = [torch.tensor(group[name]) for group in groups]
        width = max(part.shape[1] for part in parts)
        padded = [torch.nn.functional.pad(part, (width - part.shape[1], 0)) for part in parts]
        batch[name] = torch.cat(padded)
    return batch


# %%
# The ``generate`` function of the earlier lessons runs until every completion has ended. To change
# the weights part of the way through, we need to take its loop apart. A ``Group`` holds the
# unfinished completions of one prompt with their KV cache, and ``advance`` adds one token to each.
# A group occupies one slot until all of its completions have ended, or until it reaches the limit
# of six tokens.
#
# A completion may now come from several versions of the weights, so one version number for the
# whole completion is no longer enough. We record the version and the log-probability of *each
# token*, at the moment when it is sampled.


class Group:
    def __init__(self, model, task):
        self.ids, self.attention = model.encode([prompt(task)] * GROUP)
        self.cache = transformers.DynamicCache()
        self.unread = self.ids  # the tokens that are not in the cache yet
        self.active = torch.ones(GROUP, 1, dtype=torch.bool)
        self.task, self.log_probs, self.versions = task, [], []

    @torch.inference_mode()
    def advance(self, model, version):
        logits = model.logits(self.unread, self.attention, 1, self.cache)
        distribution = logits[:, 0].log_softmax(1)
        self.unread = token = torch.multinomial(distribution.exp(), 1)
        self.log_probs.append(distribution.gather(1, token))
        self.versions.append(version)
        self.ids = torch.cat([self.ids, token], 1)
        self.attention = torch.cat([self.attention, self.active], 1)
        self.active = self.active & ~model.stops[token]

    def finished(self, limit=6):
        return len(self.versions) == limit or not self.active.any()


# %%
# The three designs differ in only two decisions, which a sampler makes before each decoding step.
# May it load a snapshot that is pending? And may it start new prompts in its empty slots?

DESIGNS = "stop", "drain", "in flight"


def decide(design, pending, empty):
    """Return (load, start). `pending`: a snapshot is waiting. `empty`: no slot is in use."""
    if design == "stop":  # start one round of prompts for each snapshot
        return pending, pending
    if design == "drain":  # a pending snapshot holds back new prompts until the slots are empty
        return pending and empty, empty or not pending
    return pending, True


# %%
# A sampler's ``step`` method makes those decisions, and then runs one decoding step. It returns the
# groups that have finished, and a record of what it did, from which we will draw the timelines.


class Sampler:
    def __init__(self, model, index):
        self.model, self.index = model, index

    def reset(self, design, seed):
        seed_all(100 * seed + self.index)
        self.design, self.pending, self.slots = design, None, {}

    def receive(self, snapshot):
        self.pending = snapshot

    def step(self):
        began = time.time()
        load, start = decide(self.design, self.pending is not None, not self.slots)
        if load:
            weights = {name: torch.tensor(array) for name, array in self.pending.weights.items()}
            self.model.net.load_state_dict(weights)
            self.version, self.pending = self.pending.version, None
        for slot in range(self.index * SLOTS, (self.index + 1) * SLOTS):
            if start and slot not in self.slots:
                self.slots[slot] = Group(self.model, *draw_tasks(1))
        for group in self.slots.values():
            group.advance(self.model, self.version)
        lengths = {slot: len(group.versions) for slot, group in self.slots.items()}
        done = [slot for slot, group in self.slots.items() if group.finished()]
        groups = [score(self.model, self.slots.pop(slot)) for slot in done]
        sleep_until(began + STEP_SECONDS)
        record = {"lengths": lengths, "version": self.version, "span": (began, time.time())}
        return record | {"groups": groups}


# %%
# The learner is that of :lesson:`async_grpo`. It multiplies the policy gradient of each completion
# by a truncated importance weight,
#
# .. math:: w = \min\Big(C,\; \prod_t \frac{\pi(y_t \mid s_t)}{\mu_t(y_t \mid s_t)}\Big).
#
# Here :math:`y_t` is a token, :math:`s_t` is the text before it, :math:`\pi` is the learner's
# policy, and the cap :math:`C` is 2. The sampler's policy :math:`\mu_t` has the index :math:`t`
# because it can now change from one token to the next. This needs no new code, because the
# probability of a completion is still the product of the probabilities that the sampler recorded.
# On this page, *weights* alone always means the model's parameters, and :math:`w` is an *importance
# weight*.

CAP = 2.0


class Learner:
    def __init__(self, start, lr=None):
        self.model, self.version = copy.deepcopy(start), 0
        self.optimizer = torch.optim.Adam(self.model.net.parameters(), lr or start.lr, fused=True)

    def update(self, batch):
        """Take one gradient step, and return the log of each token's importance ratio."""
        mask, current = batch["mask"], log_probs(self.model, batch)
        log_ratios = (current.detach() - batch["log_probs"]) * mask
        importance = log_ratios.sum(1, keepdim=True).exp().clamp(max=CAP)
        self.optimizer.zero_grad()
        (-(importance * batch["advantages"] * current)[mask].mean()).backward()
        torch.nn.utils.clip_grad_norm_(self.model.net.parameters(), 1.0)
        self.optimizer.step()
        self.version += 1
        return log_ratios

    def snapshot(self):
        weights = self.model.net.state_dict()
        return Snapshot(self.version, {name: w.numpy().copy() for name, w in weights.items()})


# %%
# One loop runs all three designs. Each sampler is a worker process in a ``Pool``.
# :meth:`Pool.broadcast <rlfleet.workers.pool.Pool.broadcast>` delivers a snapshot before each
# sampler's next call, which here means before its next decoding step. With *stop*, the learner asks
# for decoding steps only while it waits for a batch. In the other two designs, a
# :class:`~rlfleet.workers.pool.Stream` requests steps in advance, so that the samplers have work
# during an update. It allows five outstanding steps for each sampler: one, plus the four that
# ``ahead`` adds. It requests another step only when the learner takes a result, so the samplers
# wait if the learner falls behind. This is called **back-pressure**, and it limits the lag. The
# learning rate falls during the second half of a run, which makes the final accuracy less noisy.


def train(pool, design, seed):
    learner, ready, steps, updates = Learner(tiny), [], [], []
    pool.map("reset", [(design, seed)] * SAMPLERS)
    pool.broadcast("receive", learner.snapshot())
    stream = None if design == "stop" else Stream(pool, "step", ahead=4 * SAMPLERS)
    for done in range(UPDATES):
        while len(ready) < PROMPTS:
            for step in stream.take(1) if stream else pool.map("step", [()] * SAMPLERS):
                ready += step["groups"]
                steps.append(step)
        began = time.time()
        batch, ready = join(ready[:PROMPTS]), ready[PROMPTS:]
        batch["lags"] = learner.version - batch["versions"]
        learner.optimizer.param_groups[0]["lr"] = tiny.lr * min(1, 2 - 2 * done / UPDATES)
        batch["log_ratios"] = learner.update(batch)
        sleep_until(began + UPDATE_SECONDS)
        pool.broadcast("receive", learner.snapshot())
        updates.append(batch | {"span": (began, time.time())})
    return {"steps": steps, "updates": updates, "model": learner.model}


# %%
# Idle time
# ---------
# We train with each design on three seeds.
#
# .. predict::
#
#    With draining, the samplers do not stop for the learner's update. Will their slots always be
#    full?
#
#    .. answer::
#
#       No. While a snapshot is pending, a slot that finishes early stays empty until the sampler's
#       last completion has ended. Only in-flight updates fill every slot in every decoding step.

SEEDS, runs = range(3), {design: [] for design in DESIGNS}
backend = open_backend("process", SAMPLERS)
with Pool(backend, lambda index, _: Sampler(tiny, index), SAMPLERS, name="sampler") as pool:
    for seed in SEEDS:
        for design in DESIGNS:
            runs[design].append(train(pool, design, seed))

# %%

# fold: Draw the three timelines
# alt: Three timelines, each with eight slots and a learner. With stop, the slots and the learner
#   take turns. With drain, they overlap, but the slots have gaps before a change of colour. With
#   in-flight updates, the slots are full and the colour changes in the middle of a completion.
# thumbnail
FIRST = UPDATES // 2
ends = {design: [update["span"][1] for update in runs[design][0]["updates"]] for design in DESIGNS}
window = 1000 * (ends["stop"][FIRST + 3] - ends["stop"][FIRST])
fig, axes = plt.subplots(3, sharex=True, figsize=(6.4, 6))
for ax, design in zip(axes, DESIGNS, strict=True):
    run, zero = runs[design][0], ends[design][FIRST]
    bars = [  # lane, start and end, version, whether it is the first token
        (slot + slot // SLOTS / 2, step["span"], step["version"], length == 1)
        for step in run["steps"]
        for slot, length in step["lengths"].items()
    ]
    bars += [(PROMPTS + 1.2, u["span"], i + 1, False) for i, u in enumerate(run["updates"])]
    lane, span, version, first = map(np.array, zip(*bars, strict=True))
    left, right = 1000 * (span - zero).T
    shown = (right > 0) & (left < window)
    colors = np.array(["C0", "C1", "C2", "C4"])[(version - FIRST - 1) % 4]
    ax.barh(lane[shown], 0.92 * (right - left)[shown], 0.8, left[shown], color=colors[shown])
    ax.plot((left + 0.46 * (right - left))[first], lane[first], "k.", markersize=4)
    ax.set_yticks([1.5, 6, PROMPTS + 1.2], ["sampler 0", "sampler 1", "learner"])
    ax.set(title=design, xlim=(0, window), ylim=(PROMPTS + 2, -0.8))
    ax.grid(False)
ax.set_xlabel("time (ms)")
plt.show()

# %%
# These are measured timelines, from the middle of the first seed's runs. Each sampler has four
# rows, one for each slot. A small bar is one decoding step, which adds a token to each completion
# in the slot, and a dot marks the first step for a new prompt. The colour shows which version of
# the weights sampled the tokens. Each of the learner's updates has the colour of the version that
# it produces, and the four colours repeat.
#
# With *stop*, the slots are empty during every update. With *drain*, the samplers work during
# updates, but gaps open before a change of colour, while a sampler waits for its last completion.
# With *in flight*, the colour changes in the middle of completions, and no slot waits for another.
# In every design, a gap across all four rows of a sampler is time between two decoding steps, when
# the sampler is passing messages or waiting for a request.
#
# The table below gives the mean and the range over the seeds. *Empty slots* is the fraction of a
# sampler's slots that are unused while it runs a decoding step. *Slots idle* is the fraction of the
# elapsed time for which a slot is unused. It also includes the time between steps, so it is above
# zero even with in-flight updates. *Learner idle* is the fraction of the elapsed time that the
# learner spends between updates.

# fold: Measure the idle time


def timing(run):
    """Measure from the end of the first update, which leaves out the start of the run."""
    steps = [step for step in run["steps"] if step["lengths"]]
    used = np.array([len(step["lengths"]) for step in steps])
    updates = np.array([update["span"] for update in run["updates"]])
    start, end = updates[0, 1], updates[-1, 0]
    sampling = np.diff(np.clip([step["span"] for step in steps], start, end))[:, 0]
    return {
        "empty slots (%)": 100 * (1 - used.mean() / SLOTS),
        "slots idle (%)": 100 * (1 - used @ sampling / (PROMPTS * (end - start))),
        "learner idle (%)": 100 * (1 - np.diff(updates.clip(start, end)).sum() / (end - start)),
        "ms per update": 1000 * np.diff(updates[:, 1]).mean(),
    }


def table(measure, digits=0):
    """Print a measurement of each run, and return it as {row: [designs, seeds]}."""
    found = [[measure(run) for run in runs[design]] for design in DESIGNS]
    rows = {row: np.array([[run[row] for run in d] for d in found]) for row in found[0][0]}
    cell = f"{{:.{digits}f}} ({{:.{digits}f}}-{{:.{digits}f}})".format
    print(" " * 17, *(f"{design:>16}" for design in DESIGNS))
    for row, values in rows.items():
        print(f"{row:17}", *(f"{cell(v.mean(), v.min(), v.max()):>16}" for v in values))
    return rows


stop, drain, in_flight = table(timing)["empty slots (%)"]
assert (stop > 0).all() and (drain > 0).all() and (in_flight == 0).all()

# %%
# Compare the last row with our estimates of 120 ms for stopping and 60 ms for in-flight updates.
# The measured times are usually longer, because messages take time, and one wrong completion can
# keep its group's slot occupied up to the limit of six tokens. On a busy machine, a step can also
# take more than its 15 ms, and the designs move closer together.
#
# Draining can leave as many slots empty as stopping does, but it usually saves time, because the
# samplers work during updates. The empty slots cost little here, because our longest completions
# are not much longer than the mean. Real lengths have a **long tail**: most answers are short, and
# a few are many times longer. The longer that tail is, the more time a sampler spends draining. The
# second exercise measures this.
#
# The lag of each token
# ---------------------
# The price of keeping the samplers busy is policy lag. If version :math:`v_t` sampled token
# :math:`t`, and the learner trains on it at version :math:`v`, the token's lag is :math:`v - v_t`.
# For example, suppose that a completion's tokens have the versions [7, 7, 8, 8], and the learner is
# at version 8. Their lags are [1, 1, 0, 0]. With draining, all four tokens would have come from
# version 7, and all four lags would be 1.

# fold: Measure and plot the lags


def lags(run):
    tokens, first, last = [], [], []
    for batch in run["updates"]:
        tokens.append(batch["lags"][batch["mask"]])
        for row in tokens[-1].split(batch["mask"].sum(1).tolist()):
            first.append(row[0].item())
            last.append(row[-1].item())
    return torch.cat(tokens).numpy(), np.array(first), np.array(last)


def mean_lags(run):
    names = "lag, all tokens", "lag, first token", "lag, last token"
    return dict(zip(names, map(np.mean, lags(run)), strict=True))


everything, first, last = table(mean_lags, digits=1).values()
assert not everything[0].any() and (everything[1:] > 0).all()
assert (first[1] == last[1]).all() and (first[2] > last[2]).all()

# alt: Bars show the fraction of tokens at each lag, with a dot for each seed. With stop, every
#   token has a lag of 0. With drain and with in-flight updates, many have a lag of 1 or more.
COLORS = dict(zip(DESIGNS, ("C6", "C1", "C0"), strict=True))
fig, ax = plt.subplots(figsize=(6.4, 2.8))
for shift, design in zip((-0.27, 0, 0.27), DESIGNS, strict=True):
    counts = np.array([np.bincount(lags(run)[0].clip(max=3), minlength=4) for run in runs[design]])
    percent, x = 100 * counts / counts.sum(1, keepdims=True), np.arange(4) + shift
    ax.bar(x, percent.mean(0), 0.27, color=COLORS[design], label=design)
    ax.plot(x, percent.T, "k.", markersize=4)
ax.set_xticks(range(4), ["0", "1", "2", "3 or more"])
ax.set(xlabel="lag of a token (updates)", ylabel="tokens (%)")
ax.legend()
plt.show()

# %%
# Each dot is one seed. Stopping has no lag at all. With draining, the last token of a completion is
# as stale as the first. With in-flight updates, the last token has a lower mean lag than the first,
# because the sampler often loads newer weights in between. The mean lag over all tokens is
# therefore usually lower than with draining, even if the first token's lag is not. That mean counts
# a long completion more than a short one, whereas the other two count each completion once, so it
# need not lie between them.
#
# What asynchrony gains
# ---------------------
# Faster updates are only useful if each update still teaches the model as much. We plot the same
# rewards twice, against the number of updates and against time.

# fold: Plot the learning curves, and measure the held-out accuracy
# alt: Mean reward for the three designs, with a band for the range over seeds. Left, against
#   updates, all three rise in a similar way. Right, the same curves against seconds.
fig, axes = plt.subplots(1, 2, sharey=True)
for design in DESIGNS:
    updates = [run["updates"] for run in runs[design]]
    rewards = np.array([[batch["rewards"].mean() for batch in run] for run in updates])
    rewards = rewards.reshape(len(SEEDS), -1, 3).mean(2)  # each point averages three updates
    finish = np.array([[batch["span"][1] for batch in run[2::3]] for run in updates])
    seconds = finish - [[run["steps"][0]["span"][0]] for run in runs[design]]
    for ax, x in zip(axes, (range(3, UPDATES + 1, 3), seconds.mean(0)), strict=True):
        ax.plot(x, rewards.mean(0), color=COLORS[design], label=design)
        ax.fill_between(x, rewards.min(0), rewards.max(0), color=COLORS[design], alpha=0.15, lw=0)
axes[0].set(xlabel="updates", ylabel="mean reward", xlim=0)
axes[1].set(xlabel="seconds", xlim=0)
axes[1].legend(loc="lower right")
plt.show()

seed_all(0)
before = 100 * accuracy(tiny).mean()
print(f"Held-out accuracy before training: {before:.0f}%")
for design in DESIGNS:
    after = np.array([100 * accuracy(run["model"]).mean() for run in runs[design]])
    print(f"{design + ':':10}", *map("{:.0f}%".format, after), f"(mean {after.mean():.0f}%)")
    assert after.mean() > before + 25

# %%
# The lines are means over the seeds, and the bands show their range. All three designs learn, and
# three seeds are too few to rank them by what they learn from each update. An asynchronous curve
# can trail in the left panel even if its learner is as good, because the plotted rewards come from
# completions that were sampled with older weights. The held-out accuracy, which is printed for each
# seed, measures the learner's final weights. It is not on the same scale as the reward, which gives
# partial credit for an answer that starts correctly.
#
# At a lag of about one update, with importance weights, staleness costs little on this task. The
# right panel shows the gain: the asynchronous designs usually finish the same number of updates
# sooner, because they leave the hardware idle for less time.
#
# The size of our gain depends on the durations that we chose for a decoding step and an update, so
# it is not a prediction for your cluster. The PipelineRL paper reports learning about twice as fast
# as conventional RL, on long reasoning tasks with 128 GPUs. Note also that the *stop* design leaves
# the learner's hardware unused while the samplers work. Many synchronous systems avoid that by
# **colocating** the sampler and the learner, which then take turns on the same GPUs. They still
# wait for the longest completion.
#
# The stale KV cache
# ------------------
# Our in-flight update replaced the weights, but left each group's KV cache alone. The keys and
# values in that cache were computed by the *old* weights. The next token therefore comes from a
# mixture of the two versions, in which new weights attend to old keys and values. The alternative
# is to discard the cache and **recompute** it, by running all the text so far through the new
# weights. That is exact, but costs a pass over every unfinished completion at every sync.
#
# To measure the difference, we sample completions from the initial model, and pretend that new
# weights arrive just after the first token. ``continued`` lets one model fill the cache with the
# prompt, and another compute the log-probabilities of the later tokens. We call the mean absolute
# difference between the sampler's and the learner's log-probabilities the *gap*. ``gaps`` measures
# it for three samplers: one with the old weights, one with the new weights and the old cache, and
# one with the new weights and a recomputed cache.


@torch.no_grad()
def continued(cached_by, model, batch):
    """Return the log-probabilities of each completion's tokens, from the second one on."""
    ids, attention, length = batch["ids"], batch["attention"], batch["mask"].shape[1]
    cache = transformers.DynamicCache()
    cached_by.logits(ids[:, :-length], attention[:, :-length], 1, cache)
    logits = model.logits(ids[:, -length:-1], attention[:, :-1], length - 1, cache)
    return logits.log_softmax(2).gather(2, ids[:, 1 - length :, None])[..., 0]


@torch.no_grad()
def gaps(old, new, batch):
    """Return the mean of |log π - log μ| for three samplers. The learner's policy π is `new`."""
    learner, mask = log_probs(new, batch)[:, 1:], batch["mask"][:, 1:]
    samplers = (old, old), (old, new), (new, new)
    return [(learner - continued(*pair, batch))[mask].abs().mean().item() for pair in samplers]


# %%
# .. predict::
#
#    A sampler has the learner's weights, but keeps its old cache. Will its log-probabilities equal
#    the learner's? Will they be closer than if it had kept the old weights too?
#
#    .. answer::
#
#       They are closer, but not equal. The cache is the model's only view of the prompt, and the
#       old weights wrote it.

# fold: Train for a few updates, and plot the three gaps
# alt: The gap between the log-probabilities of sampler and learner, against the number of updates.
#   It grows fastest with the old weights, more slowly with new weights and the old cache, and stays
#   at zero with a recomputed cache.
AGES, found = (1, 2, 4), []
for seed in SEEDS:
    seed_all(seed)
    learner, batch = Learner(tiny), rollout(tiny, HELD_OUT, group=2)
    while learner.version < max(AGES):
        learner.update(rollout(learner.model, draw_tasks(PROMPTS)))
        if learner.version in AGES:
            found.append(gaps(tiny, learner.model, batch))
old_weights, old_cache, recomputed = found = np.reshape(found, (len(SEEDS), len(AGES), 3)).T

fig, ax = plt.subplots(figsize=(6.4, 3))
labels = "old weights", "new weights, old cache", "new weights, recomputed cache"
print("The gap after one update:")
for label, gap, color, marker in zip(labels, found, ("C1", "C0", "C2"), "so^", strict=True):
    ax.plot(AGES, gap.mean(1), color=color, marker=marker, label=label)
    ax.plot(AGES, gap, ".", color=color, markersize=4)
    print(f"{label:30} {gap[0].mean():.3f}")
ax.set(xlabel="updates between the old and the new weights", xticks=AGES)
ax.set_ylabel("mean |log π − log μ|")
ax.legend()
plt.show()

print(f"The old cache leaves {old_cache.sum() / old_weights.sum():.0%} of the gap.")
assert recomputed.max() < 1e-4 < old_cache.min()
assert (old_cache.mean(1) < old_weights.mean(1)).all()

# %%
# The small dots are the seeds, and the printed percentage combines all three points of each line.
# As an example of the scale, a gap of 0.1 means that the two probabilities of a token differ by
# about 10%. Loading the new weights removes only part of the gap, and recomputing the cache removes
# the rest. PipelineRL keeps the old cache, although in our model that leaves a substantial part of
# the gap. Our learning rate is over a thousand times what large models use, and our answers depend
# entirely on the cached prompt, so the gap may be smaller for your own model. Measure it before you
# decide.
#
# The old cache does not invalidate the importance weights. The sampler recorded the probabilities
# that it really sampled from, whatever mixture of versions produced them. However, with a kept
# cache, a token can have a lag of 0 and a ratio that is not 1. The next section tests a sync by
# checking that the ratios are 1 at a lag of 0, so that test applies only to completions that come
# entirely from the current version.
#
# Failure 1: the sampler has the wrong weights
# --------------------------------------------
# So far, the pool has delivered each snapshot whole, to a model with the same parameter names. A
# real inference engine has its own implementation of the model, and receives the weights in many
# pieces. We now reproduce three ways in which that goes wrong. To control the timing exactly, we
# run both the learner and the sampler in one process.
#
# - **A half-written snapshot.** The learner overwrites a file, or a buffer in shared memory, one
#   tensor at a time. The sampler reads it in the middle, and gets parts of two versions. This is
#   also called a *torn read*.
# - **A renamed parameter.** Wrappers change parameter names. For example,
#   ``DistributedDataParallel`` adds the prefix ``module.``, and the sampler does not know those
#   names.
# - **A tied parameter.** Many small language models use one matrix both to embed the input tokens
#   and to compute the output logits, which is called **weight tying**. ``named_parameters()`` lists
#   that matrix only once. If the sampler stores it twice, its second copy is never updated.
#
# To reproduce the first fault, we write the snapshot to a file as a **flat buffer**: all the
# values, one tensor after another, with no names or shapes. ``overwrite`` calls the function
# ``meanwhile`` after it writes each tensor. We use that callback to read the file, as a sampler
# might do in the middle of the write.


def flatten(weights):
    return torch.cat([tensor.flatten() for tensor in weights.values()])


def read(path, like):
    """Split the file into tensors with the names and shapes of those in `like`."""
    flat = torch.from_numpy(np.fromfile(path, np.float32))
    parts = flat.split([tensor.numel() for tensor in like.values()])
    return {name: part.view_as(like[name]) for name, part in zip(like, parts, strict=True)}


def overwrite(path, weights, meanwhile):
    with open(path, "r+b" if os.path.exists(path) else "wb", buffering=0) as file:
        for tensor in weights.values():
            file.write(tensor.numpy().tobytes())
            meanwhile()


def reads_during(write, old, new):
    """Return what a sampler would read at each moment while `write` replaces `old` with `new`."""
    with tempfile.TemporaryDirectory() as folder:
        path, seen = os.path.join(folder, "weights"), []
        flatten(old).numpy().tofile(path)
        write(path, new, lambda: seen.append(read(path, old)))
        return [*seen, read(path, old)]


# %%
# We give the learner a model with tied weights, and make one update. The sampler starts from the
# weights before that update, but stores the tied matrix as two separate copies. We then build four
# messages that the sampler could receive: a correct one, and one for each fault.

# fold: Make a tied model, and keep its old and new weights from before and after one update
seed_all(0)
tied = copy.deepcopy(tiny)
tied.net.lm_head.weight = tied.net.model.embed_tokens.weight
optimizer, batch = torch.optim.Adam(tied.net.parameters(), 1e-2), rollout(tiny, draw_tasks(PROMPTS))
for _ in range(40):  # tying discards the output layer, so the model relearns the answers' format
    optimizer.zero_grad()
    (-log_probs(tied, batch)[batch["mask"]].mean()).backward()
    optimizer.step()

learner = Learner(tied)
learner.update(rollout(tied, draw_tasks(PROMPTS)))
old, new = tied.net.state_dict(), learner.model.net.state_dict()


def sampler_with(weights):
    model = copy.deepcopy(tiny)
    model.net.load_state_dict(weights)
    return model


# %%

messages = {
    "correct": new,
    "half-written": reads_during(overwrite, old, new)[len(new) // 2],
    "renamed": {f"module.{name}": tensor for name, tensor in new.items()},
    "tied": dict(learner.model.net.named_parameters()),
}

# %%
# The sampler loads each message with ``strict=False``, which ignores names that are missing or
# unknown. Code that sends only some of the parameters, such as the trained layers, often does this.
#
# We apply two tests. The first is the **ratio at a lag of 0**: the sampler claims to have the
# learner's version, so every importance ratio must be 1. The second is a **checksum**, a short
# number that is computed from all the bytes of the weights, and that almost certainly changes if
# any of them does.
#
# .. predict::
#
#    Which of the three faulty messages will raise an error when it is loaded? Which will the two
#    tests catch?
#
#    .. answer::
#
#       None raises an error, and the sampler carries on generating text. Both tests catch all
#       three.


def checksum(model):
    return zlib.crc32(flatten(model.net.state_dict()).view(torch.uint8).numpy())


@torch.no_grad()
def fresh_log_ratios(sampler, model):
    """Sample a batch, and return each token's log π - log μ. The learner's policy is `model`."""
    seed_all(0)
    batch = rollout(sampler, HELD_OUT)
    return (log_probs(model, batch) - batch["log_probs"])[batch["mask"]]


print("message       checksums  largest |ratio - 1|")
for name, message in messages.items():
    sampler = sampler_with(old)
    sampler.net.load_state_dict(message, strict=False)
    same = checksum(sampler) == checksum(learner.model)
    error = fresh_log_ratios(sampler, learner.model).expm1().abs().max()
    print(f"{name:13} {'match' if same else 'differ':10} {error:.3f}")
    assert same == (error < 1e-3) == (name == "correct")

# %%
# In the renamed case, the sampler has loaded nothing. It would sample from the initial model for
# the whole run while it reported the newest version, so the logged lag would look healthy and the
# reward would never rise. The other two faults are harder to notice, because much of the sampler's
# model does improve.
#
# Note that the checksum covers *the sampler's model after loading*. A checksum of the message would
# miss the renamed and the tied parameter, since those messages arrive exactly as they were sent.
#
# The fix changes both the learner and the sampler. The learner writes to a temporary file and then
# renames it, which is an **atomic write**: a reader gets either the old file or the new one. The
# learner also sends the ``state_dict()`` of its unwrapped model, which lists a tied matrix under
# both names. The sampler loads it strictly, and refuses to continue unless the checksums match.


def publish(path, weights, meanwhile):
    overwrite(f"{path}.partial", weights, meanwhile)
    os.replace(f"{path}.partial", path)


def load_checked(model, weights, expected):
    model.net.load_state_dict(weights)  # raises if a name is missing or unknown
    if checksum(model) != expected:
        raise RuntimeError("The loaded weights differ from the learner's. Send them again.")


def accepted(message):
    try:
        load_checked(sampler_with(old), message, checksum(learner.model))
    except RuntimeError:
        return False
    return True


*during, afterwards = reads_during(publish, old, new)
assert all(torch.equal(flatten(weights), flatten(old)) for weights in during)
assert accepted(afterwards)
assert [name for name, message in messages.items() if accepted(message)] == ["correct"]

# %%
# The ratio test is useful even if you have checksums. It works when the sampler arranges its
# tensors differently from the learner, so that checksums cannot be compared, and it needs only
# numbers that the learner computes anyway. Here we apply it to our nine training runs, on every
# completion whose tokens all had a lag of 0. We skip the first batch, which was sampled before any
# sync of new weights.

# fold: Check the ratios of the training runs
for design in DESIGNS:
    fresh = torch.cat(
        [
            batch["log_ratios"][(batch["lags"] * batch["mask"]).sum(1) == 0].abs().amax(1)
            for run in runs[design]
            for batch in run["updates"][1:]
        ]
    )
    found = f", largest |log ratio| {fresh.max():.6f}" if len(fresh) else ""
    print(f"{design:10}{len(fresh):6,} completions at a lag of 0{found}")
    assert (fresh < 1e-3).all() and (len(fresh) or design != "stop")

# %%
# The synchronous runs pass. The asynchronous runs have few or no completions at a lag of 0, so the
# test says almost nothing about them. In such a system, run it on purpose: pause the learner after
# an update, wait until the samplers have loaded it, and test the next new completions.
#
# Failure 2: the sampler runs in bfloat16
# ---------------------------------------
# Samplers usually run in **bfloat16**, a 16-bit format that halves both their memory and the bytes
# to send. It has the range of float32, but only 8 significant bits instead of 24. For example, 0.1
# becomes 0.1001, and the result of every layer is rounded in the same way. If the learner computes
# in float32, the two sides have different policies even after a perfect sync. Data that should be
# on-policy is then slightly off-policy, which is the **training-inference mismatch** of
# :lesson:`async_grpo`. Here we measure its size, and what it does to the gradient.

rounded = copy.deepcopy(tiny)
for parameter in rounded.net.parameters():
    parameter.data = parameter.data.bfloat16()

log_ratios = fresh_log_ratios(rounded, tiny)
spread, largest = log_ratios.std(), log_ratios.abs().max()
print(f"log π - log μ of a token: standard deviation {spread:.4f}, largest {largest:.4f}")
assert fresh_log_ratios(tiny, tiny).abs().max() < 1e-3 < largest

# %%
# The ratios differ from 1 at a lag of 0, so they fail our test even though the sync has no fault.
# The gap is small enough to hide in the noise of a sampled gradient, so we compute the *expected*
# gradient exactly. We consider only the first digit of the answer, because that token decides which
# number the model names, and give it a reward of 1 if it is right. The vocabulary has only 16
# tokens, so we can sum over every token :math:`y` that the sampler could draw:
#
# .. math:: g = \sum_y \mu(y) \, w(y) \, A(y) \, \nabla \log \pi(y).
#
# Here :math:`A` is the advantage. With **truncated importance sampling** (TIS), the importance
# weight is :math:`w = \min(C, \pi / \mu)`. Below the cap, :math:`\mu w = \pi`, so :math:`g` is the
# true policy gradient. For example, if the sampler gives a token a probability of 0.51 and the
# learner gives it 0.50, the token is drawn 2% too often, and :math:`w = 0.98` cancels the excess.


def first_digit(model):
    """[prompts, vocabulary]: the log-probabilities of the token after the leading space."""
    ids, attention = model.encode([prompt(task) + " " for task in HELD_OUT])
    return model.logits(ids, attention, 1)[:, 0].log_softmax(1)


def expected_gradient(sampler, recorded_by):
    """`sampler` draws the tokens, and `recorded_by` supplies the denominator of the ratio."""
    log_pi, mu = first_digit(tiny), first_digit(sampler).detach().exp()
    right, _ = tiny.encode([str(max(task))[0] for task in HELD_OUT])
    rewards = torch.zeros_like(mu).scatter(1, right, 1.0)
    advantages = rewards - (mu * rewards).sum(1, keepdim=True)
    importance = (log_pi - first_digit(recorded_by)).detach().exp().clamp(max=CAP)
    objective = (mu * importance * advantages * log_pi).sum()
    gradients = torch.autograd.grad(objective, list(tiny.net.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients])


# %%
# .. predict::
#
#    Many trainers do not keep the sampler's log-probabilities. They compute the "old" ones again
#    with the learner's model, before the update. Does the importance weight then correct for the
#    rounding?
#
#    .. answer::
#
#       No. The numerator and the denominator then come from the same model, so every importance
#       weight is 1. The ratios look perfect, and the gradient keeps its bias.

truth, errors = expected_gradient(tiny, recorded_by=tiny), {}
for name, source in ("the learner", tiny), ("the sampler", rounded):
    errors[name] = (expected_gradient(rounded, source) - truth).norm() / truth.norm()
    print(f"With log μ from {name}, the gradient is off by {errors[name]:.3%}")
assert errors["the sampler"] < errors["the learner"] / 20

# %%
# Without the correction, the error is a **bias**, so a larger batch does not reduce it. With the
# sampler's own log-probabilities, TIS removes it. Our ``Learner`` already uses those.
#
# The bias is small for this model, and no ratio comes near the cap. The mismatch becomes serious
# when completions are long. The log-ratio of a completion is the sum of its tokens' log-ratios. If
# those are independent with a standard deviation of :math:`\sigma`, the sum over :math:`T` tokens
# has a standard deviation of :math:`\sigma \sqrt{T}`. With :math:`\sigma = 0.005` and 10,000
# tokens, that is 0.5, so ratios of 1.6 and 0.6 are ordinary, and some exceed 2. The cap then
# truncates those ratios, which limits the variance but adds some bias. This is one reason why
# libraries also offer to truncate the ratio of each token separately.
#
# Send only what changed
# ----------------------
# Rounding has a useful side too. The learner keeps its weights in float32, and an update changes
# nearly all of them. But a change that is smaller than the spacing between bfloat16 values often
# disappears when we round. A **delta** sends only the positions and the new values of the bfloat16
# weights that changed.
#
# For example, near 0.02 the bfloat16 values are :math:`2^{-13} \approx 0.00012` apart. Adam moves a
# weight by roughly the learning rate or less, and RL on large models uses learning rates of around
# :math:`10^{-6}`. A weight near 0.02 therefore needs about 120 updates in the same direction to
# move from one bfloat16 value to the next. With a 4-byte position and a 2-byte value for each
# change, a model of :math:`N` parameters in which a fraction :math:`f` changes needs
#
# .. math:: B_\text{delta} = 6 f N \quad \text{bytes, instead of} \quad B_\text{full} = 2 N.
#
# So a delta is smaller if :math:`f < 1/3`. It sends the new values and not the differences, which
# makes the result exact, with no rounding error to accumulate. Four bytes cannot index all the
# parameters of a large model, so such a model needs a separate delta for each tensor.


def make_delta(held, flat):
    """Both are flat bfloat16 buffers. We compare their bits, so that the copy is exact."""
    positions = (held.view(torch.int16) != flat.view(torch.int16)).nonzero()[:, 0]
    return [positions.int(), flat[positions]]


def apply_delta(held, delta):
    positions, values = delta
    held[positions] = values
    return held


# %%
# .. predict::
#
#    Our tiny model trains with a learning rate of 0.002. Will a delta save bytes?
#
#    .. answer::
#
#       No. At that learning rate most of the bfloat16 values change, and the positions make the
#       delta larger than the whole model.

# fold: Measure the fraction that changes in the fifth update, at four learning rates
RATES, changed, pairs = (1e-6, 1e-5, 1e-4, tiny.lr), [], {}
for seed in SEEDS:
    for rate in RATES:
        seed_all(seed)
        trial = Learner(tiny, rate)
        for _ in range(5):
            previous = copy.deepcopy(trial.model.net.state_dict())
            trial.update(rollout(trial.model, draw_tasks(PROMPTS)))
        pairs[rate] = previous, trial.model.net.state_dict()
        held, flat = (flatten(weights).bfloat16() for weights in pairs[rate])
        delta = make_delta(held, flat)
        assert torch.equal(apply_delta(held, delta), flat)
        changed.append(len(delta[0]) / len(flat))
changed = np.reshape(changed, (len(SEEDS), len(RATES)))

print("learning rate  values changed (range)  delta / full")
for rate, f in zip(RATES, changed.T, strict=True):
    cell = f"{f.mean():.1%} ({f.min():.1%}-{f.max():.1%})"
    print(f"{rate:<14g} {cell:23} {3 * f.mean():.2f}")
assert (changed[:, 0] < 0.03).all() and (changed[:, -1] > 1 / 3).all()

# %%
# The lower the learning rate is, the fewer values change. At :math:`10^{-6}`, our model's delta is
# a small fraction of the full buffer. Reports on large models are similar: Hugging Face measured
# about 1% of the values changing in each update, and the documentation of slime, an RL training
# library, gives about 3%.
#
# Count the bytes
# ---------------
# We now compare five formats: a pickle of all the weights, each tensor sent separately, a flat
# buffer in float32, a flat buffer in bfloat16, and a delta. ``pack`` turns the learner's weights
# into a list of tensors to send, and ``unpack`` turns that list into a flat buffer on the sampler.
# Both also get ``held``, the bfloat16 buffer that the sampler had before, which only the delta
# needs. Pickling is what our pool did with each snapshot.

FORMATS = "pickle", "each tensor", "flat float32", "flat bfloat16", "delta"


def pack(form, weights, held):
    if form == "pickle":
        return [torch.frombuffer(bytearray(pickle.dumps(weights)), dtype=torch.uint8)]
    if form == "each tensor":
        return list(weights.values())
    if form == "flat float32":
        return [flatten(weights)]
    flat = flatten(weights).bfloat16()
    return make_delta(held, flat) if form == "delta" else [flat]


def unpack(form, parts, held):
    if form == "pickle":
        return flatten(pickle.loads(parts[0].numpy()))
    if form == "each tensor":
        return torch.cat([part.flatten() for part in parts])
    return apply_delta(held, parts) if form == "delta" else parts[0]


# %%
# To send the tensors, we use a **broadcast** from ``torch.distributed``. This is a different
# operation from ``Pool.broadcast``. Each process has a number, which is called its *rank*. All the
# processes make the same call, and the tensor of rank 0, our learner, is copied to all the others.
# A receiver must allocate its tensors first, so we send their shapes and types ahead of them. We
# use Gloo, PyTorch's communication back end for CPUs, between processes on this machine. On GPUs
# you would use NVIDIA's NCCL, which copies from one GPU's memory to another's.


def broadcast(parts):
    header = [[(part.shape, part.dtype) for part in parts]]
    dist.broadcast_object_list(header, src=0)
    if dist.get_rank() > 0:
        parts = [torch.empty(shape, dtype=dtype) for shape, dtype in header[0]]
    for part in parts:
        dist.broadcast(part, src=0)
    return parts


# %%
# The tiny model is too small to time, so we repeat its tensors to make about three million
# parameters. The old and new values are those of one real update at a learning rate of
# :math:`10^{-6}`. Each measured time includes packing the weights, sending them to two samplers and
# unpacking them, and each sampler checks that it ends up with the learner's weights.

# fold: Send the weights in each format, with rlfleet.launch


def compare_formats(rank, world_size, pair):
    dist.init_process_group("gloo")
    old, new = (
        {f"{i}.{name}": w.flatten().repeat(16) for i in range(16) for name, w in weights.items()}
        for weights in pair
    )
    results = {}
    for name in FORMATS:
        seconds = []
        for _ in range(3):
            held = flatten(old).bfloat16()
            dist.barrier()
            began = time.perf_counter()
            parts = broadcast(pack(name, new, held) if rank == 0 else [])
            received = unpack(name, parts, held) if rank > 0 else None
            dist.barrier()
            seconds.append(time.perf_counter() - began)
        exact = rank == 0 or torch.equal(received, flatten(new).to(received.dtype))
        results[name] = len(parts), sum(part.nbytes for part in parts), sorted(seconds)[1], exact
    dist.destroy_process_group()
    return results


ranks = rlfleet.launch(functools.partial(compare_formats, pair=pairs[1e-6]), 1 + SAMPLERS)
print("format         tensors  megabytes     ms")
for name, (count, size, seconds, _) in ranks[0].items():
    print(f"{name:14} {count:7} {size / 1e6:10.2f} {1000 * seconds:6.0f}")
assert all(exact for results in ranks for *_, exact in results.values())
sizes = {name: size for name, (_, size, _, _) in ranks[0].items()}
assert sizes["pickle"] > sizes["each tensor"] == sizes["flat float32"] == 2 * sizes["flat bfloat16"]
assert sizes["delta"] < sizes["flat bfloat16"] / 10

# %%
# The first three formats send almost the same number of bytes, so they differ only in overhead.
# Pickling makes extra copies of the data on both sides. Every broadcast has a fixed latency, which
# we pay many times if we send each tensor separately, but only once for a flat buffer. A flat copy
# of a large model may not fit in GPU memory, so libraries pack the tensors into several flat
# **buckets**.
#
# Only the last two formats reduce the bytes. The delta's time does not fall as far as its size,
# because the learner must still round and compare every weight. Between processes on one machine,
# it can even be slower than the full buffer, so a delta pays off only when the network is the
# bottleneck. The times are medians of three, and vary with the machine.
#
# Seven and seventy billion parameters
# ------------------------------------
# Sending :math:`B` bytes over a link with a bandwidth of :math:`W` bytes per second takes at least
# :math:`B / W` seconds. For example, 7 billion parameters in bfloat16 are 14 GB. A link of 10
# Gbit/s carries 1.25 GB per second, so one copy takes 11.2 seconds.
#
# The number of samplers matters too. If the learner sends a separate pickle to each of :math:`n`
# samplers, as our pool does, its link carries :math:`n \times B` bytes. In a well-implemented
# broadcast, the receivers pass each piece on to one another, so the time stays near :math:`B / W`.
# The table assumes eight samplers, and a delta in which 2% of the values change.

# fold: Work out the cost of one sync
COSTS = {  # the bytes that leave the learner for each parameter
    "8 pickles, float32": 8 * 4,
    "broadcast, float32": 4,
    "broadcast, bfloat16": 2,
    "broadcast, delta": 6 * 0.02,
}
for billions in 7, 70:
    print(f"{billions} billion".ljust(21), "     GB  10 Gbit/s  400 Gbit/s")
    for name, cost in COSTS.items():
        size = billions * cost
        print(f"{name:21} {size:7.1f} {size / 1.25:8.1f} s {size / 50:9.2f} s")
    print()

# %%
# These are lower bounds for one link. They leave out packing and loading the weights, and a large
# model that is split across machines can use several links at once. Compare them with the time
# between your updates. On the fast network of a GPU cluster, a full bfloat16 broadcast takes
# seconds at most, even for the larger model. At 10 Gbit/s, the same broadcast takes almost two
# minutes, and a delta brings that back to seconds.
#
# What the libraries do
# ---------------------
# We read the source or documentation of vLLM and slime, and the source of verl 0.9.1 and TRL 1.20.
# vLLM is an inference engine, which plays the role of our sampler. The other three are training
# libraries, whose *trainer* is our learner and controls the inference engine. They all change
# often, so check the version that you use.
#
# .. list-table::
#    :header-rows: 1
#
#    * - Library
#      - Design
#      - KV cache
#      - How the weights travel
#    * - `vLLM <https://docs.vllm.ai/en/latest/training/async_rl/>`_
#      - The trainer chooses the mode of ``pause_generation``. ``"wait"`` drains, ``"keep"`` updates
#        in flight, and ``"abort"``, the default, ends the unfinished completions.
#      - ``clear_cache`` chooses whether it is recomputed or kept.
#      - An NCCL broadcast, or shared GPU memory when colocated. There is also a sparse format.
#    * - `slime <https://github.com/THUDM/slime>`_
#      - ``train.py`` is synchronous. ``train_async.py`` generates the next batch during the update,
#        and lets that batch finish before it syncs, which is a form of draining.
#      - It is cleared at each sync.
#      - NCCL broadcasts in buckets, or shared GPU memory when colocated. Deltas are optional.
#    * - `verl <https://github.com/volcengine/verl>`_
#      - It is synchronous by default. Its fully asynchronous trainer interrupts completions, and
#        resumes them on the new weights, which it calls **partial rollout**.
#      - It is recomputed.
#      - A choice of transfer back ends, called *checkpoint engines*, which include an NCCL
#        broadcast and deltas.
#    * - `TRL <https://github.com/huggingface/trl>`_
#      - ``GRPOTrainer`` is synchronous. ``AsyncGRPOTrainer`` updates in flight, with vLLM's
#        ``"keep"`` mode.
#      - ``AsyncGRPOTrainer`` keeps it.
#      - A packed NCCL broadcast to a vLLM server, or a direct copy when colocated.
#
# Recap
# -----
# - **Stopping** has no lag, but waits for the longest completion and for the learner. **Draining**
#   removes the second wait, and **in-flight updates** remove both.
# - With in-flight updates, record the version and the log-probability of each token. Keeping the
#   **KV cache** saves time, but leaves part of the gap between the sampler and the learner.
# - A sync can fail without an error. Write snapshots atomically, load them strictly, compare
#   **checksums** of the loaded models, and check the ratios at a lag of 0.
# - A bfloat16 sampler is off-policy even at a lag of 0. **Truncated importance sampling** corrects
#   for that, if it uses the sampler's own log-probabilities.
# - A full sync in bfloat16 costs two bytes for each parameter. At small learning rates, a **delta**
#   costs a few percent of that.
#
# Questions
# ---------
# .. question::
#
#    Completions have a mean length of 2,000 tokens, and the longest in a batch has 16,000. A
#    decoding step takes 20 ms, and an update takes 30 seconds. What is the time from one update to
#    the next if the samplers stop, and with in-flight updates?
#
#    .. answer::
#
#       Stopping takes :math:`0.02 \times 16000 + 30 = 350` seconds. In-flight updates take
#       :math:`\max(0.02 \times 2000, 30) = 40` seconds. Most of the gain comes from not waiting for
#       the longest completion. That completion now spans eight updates, so its first tokens have a
#       lag of about 8.
#
# .. question::
#
#    In the first batch of a run, every ratio is 1. Does that show that weight sync works?
#
#    .. hint:: Where did the sampler's first weights come from?
#
#    .. answer::
#
#       No. Both sides loaded the same checkpoint, so they agree even if no sync ever changes
#       anything. Run the test after at least one update, or fill the sampler with random weights
#       before the first sync.
#
# .. question::
#
#    The learner's weights are in float32, and the sampler's are in bfloat16. How can you compare
#    their checksums?
#
#    .. answer::
#
#       Round a copy of the learner's weights to bfloat16, and take the checksum of that. The ratios
#       at a lag of 0 will still differ a little from 1, so measure their spread on a sync that you
#       trust, and raise an alarm when it grows.
#
# Exercises
# ---------
# .. exercise:: Recompute the cache in flight
#    :difficulty: medium
#    :minutes: 10
#
#    Write ``refresh(group)``, which a sampler would call on each unfinished ``Group`` when it loads
#    new weights. The group must keep the tokens that it has sampled, and its next ``advance`` must
#    use nothing that the old weights computed.
#
#    .. hint:: You do not need the model. ``advance`` runs it on whatever is in ``unread``.

from rlfleet.testing import exercise, expect


@exercise
def check_refresh(refresh):
    seed_all(0)
    group, newer = Group(tiny, HELD_OUT[-1]), copy.deepcopy(tiny)
    for parameter in newer.net.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    group.advance(tiny, version=0)
    sampled, given = group.ids.clone(), "a group with one token from the old weights"
    refresh(group)
    expect(group.ids, sampled, given=given, hint="Keep the tokens that were already sampled.")
    total = group.cache.get_seq_length() + group.unread.shape[1]
    hint = "Every token must be either in the cache or in `unread`, and not in both."
    expect(total, sampled.shape[1], given=given, hint=hint)
    group.advance(newer, version=1)
    batch = join([score(newer, group)])
    mask, wanted = batch["mask"][:, -1], log_probs(newer, batch)[:, -1].detach()
    hint = "The next token's log-probability must be the learner's. Is the old cache still in use?"
    expect(batch["log_probs"][mask, -1], wanted[mask], given=given, hint=hint, tolerance=1e-4)


# %%


def refresh(group):
    raise NotImplementedError


check_refresh(refresh)

# %%
# .. solution::
#
#    We empty the cache, and mark all the text as unread. The recorded log-probabilities of the
#    earlier tokens stay as they are, because the old weights really did sample those tokens.


def refresh(group):
    group.cache, group.unread = transformers.DynamicCache(), group.ids


check_refresh(refresh)

# wrong: keeps the cache, or empties it and forgets the text
check_refresh.assert_rejects(lambda group: None)
check_refresh.assert_rejects(lambda group: setattr(group, "cache", transformers.DynamicCache()))

# %%
# .. exercise:: Measure the cost of a long tail
#    :difficulty: medium
#    :minutes: 15
#
#    Write ``decoding_steps(lengths, slots)``, the number of decoding steps that continuous batching
#    needs to finish completions of these lengths. They start in the order given, each in the first
#    slot that becomes free. The check then draws lengths with a long tail, and compares your result
#    with a sampler that drains after every round of prompts.


@exercise
def check_steps(decoding_steps):
    hint = "Keep the step at which each slot becomes free, and always use the earliest."
    for lengths, slots, steps in ([3, 4, 5], 3, 5), ([9, 2, 2, 2], 2, 9), ([1, 1, 1, 5], 2, 6):
        given = {"lengths": lengths, "slots": slots}
        expect(decoding_steps(lengths, slots), steps, given=given, hint=hint)
    rounds = np.random.default_rng(0).lognormal(7, 1, (50, 32)).astype(int) + 1
    drained, continuous = rounds.max(1).sum(), decoding_steps(rounds.flatten().tolist(), 32)
    print(f"With 32 slots and a long tail, draining takes {drained / continuous:.1f} times as long")
    print("as continuous batching.")


# %%


def decoding_steps(lengths, slots):
    raise NotImplementedError


check_steps(decoding_steps)

# %%
# .. solution::


def decoding_steps(lengths, slots):
    free_at = [0] * slots
    for length in lengths:
        free_at[free_at.index(min(free_at))] += length
    return max(free_at)


check_steps(decoding_steps)

# wrong: assumes that no slot is ever empty, or deals the completions to the slots in turn
check_steps.assert_rejects(lambda lengths, slots: -(-sum(lengths) // slots))
check_steps.assert_rejects(lambda lengths, n: max(sum(lengths[i::n]) for i in range(n)))

# %%
# .. exercise:: Catch up after a missed delta
#    :difficulty: medium
#    :minutes: 10
#
#    Our pool keeps only its latest broadcast, so a slow sampler can skip a version. That is
#    harmless with full snapshots, but a delta is only valid for the version just before it. Write
#    ``merge(first, second)``, which combines two consecutive deltas into one. A delta is a list of
#    two tensors, the positions and the values, and no position may appear twice in the result.


@exercise
def check_merge(merge):
    versions = torch.tensor([[1, 2, 3, 4], [5, 2, 6, 4], [5, 2, 7, 8]], dtype=torch.bfloat16)
    first, second = make_delta(*versions[:2]), make_delta(*versions[1:])
    merged, given = merge(first, second), {"first": str(first), "second": str(second)}
    hint = "Include each position that changed in either delta, once."
    expect(sorted(merged[0].tolist()), [0, 2, 3], given=given, hint=hint)
    found = apply_delta(versions[0].clone(), merged).tolist()
    hint = "Where both deltas change a position, the later value must win."
    expect(found, versions[2].tolist(), given=given, hint=hint)


# %%


def merge(first, second):
    raise NotImplementedError


check_merge(merge)

# %%
# .. solution::
#
#    We keep all of the second delta, and the entries of the first whose positions the second does
#    not overwrite. Merging helps only a sampler that has an earlier version. A new sampler, such as
#    the replacement for one that crashed, needs a full snapshot.


def merge(first, second):
    kept = ~torch.isin(first[0], second[0])
    return [torch.cat([early[kept], late]) for early, late in zip(first, second, strict=True)]


check_merge(merge)

# wrong: sends only the latest delta, or lets the earlier value win
check_merge.assert_rejects(lambda first, second: second)
check_merge.assert_rejects(lambda first, second: merge(second, first))

# %%
# Further reading
# ---------------
# - Piché and others, `PipelineRL: Faster On-policy Reinforcement Learning for Long Sequence
#   Generation <https://arxiv.org/abs/2509.19128>`_, introduces in-flight weight updates. Its `code
#   <https://github.com/ServiceNow/PipelineRL>`_ is open.
# - verl's page on its `fully asynchronous trainer
#   <https://github.com/volcengine/verl/blob/main/docs/advance/fully_async.md>`_ describes a system
#   that can stop, drain or use partial rollout, and reports its speed on real models.
# - Hugging Face's article on `delta weight sync <https://huggingface.co/blog/delta-weight-sync>`_
#   explains why so few bfloat16 values change, and slime's `page on the same subject
#   <https://github.com/THUDM/slime/blob/main/docs/en/advanced/delta-weight-sync.md>`_ shows how to
#   encode the positions in fewer bytes.
