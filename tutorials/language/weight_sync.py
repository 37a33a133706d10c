r"""
Getting new weights to the samplers
===================================

The learner has new weights, but the samplers are in the middle of their answers. When should they
switch, and what happens to an answer that is only half written?

Copying the learner's parameters to the samplers is called **weight synchronisation**, or weight
sync. A large model has many gigabytes of weights, and one answer can take minutes to generate, so
this step decides how much of a cluster stands idle. We build three designs and measure them. Then
we find that a sampler can have exactly the learner's weights and still disagree with it. The next
lesson, :lesson:`weight_transfer`, is about the copy itself.

.. objectives::

   - Estimate the time per update when samplers stop, drain, or load new weights in flight.
   - Measure the idle time of each design, and the lag of each token.
   - Explain what an in-flight weight update does to the KV cache, and how to undo it.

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
import time

import matplotlib.pyplot as plt
import numpy as np
import torch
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
# .. math:: w = \min\Big(C,\; \prod_t \frac{\pi(y_t \mid x_t)}{\mu_t(y_t \mid x_t)}\Big).
#
# Here :math:`y_t` is a token, :math:`x_t` is the text before it, :math:`\pi` is the learner's
# policy, and the cap :math:`C` is 2. The sampler's policy :math:`\mu_t` has the index :math:`t`
# because it can now change from one token to the next. This needs no new code, because the
# probability of a completion is still the product of the probabilities that the sampler recorded.
# On this page, *weights* alone always means the model's parameters, and :math:`w` is an *importance
# weight*.

CAP = 2.0


class Learner:
    def __init__(self, start):
        self.model, self.version = copy.deepcopy(start), 0
        self.optimizer = torch.optim.Adam(self.model.net.parameters(), start.lr, fused=True)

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
# during an update. It keeps one request outstanding for each sampler, and its argument ``ahead``
# adds more, here four for each sampler. It requests another step only when the learner takes a
# result, so the samplers wait if the learner falls behind. This is called **back-pressure**, and it
# limits the lag. The learning rate falls during the second half of a run, which makes the final
# accuracy less noisy.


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
# We train with each design on three seeds, and record what every slot does in every decoding step.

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
# samplers work during updates. The empty slots cost less here than they would in practice, because
# our longest completions are not much longer than the mean. Real lengths have a **long tail**: most
# answers are short, and a few are many times longer. The longer that tail is, the more time a
# sampler spends draining. The second exercise measures this.
#
# The lag of each token
# ---------------------
# The price of keeping the samplers busy is policy lag. If version :math:`v_t` sampled token
# :math:`t`, and the learner trains on it at version :math:`v`, the token's lag is :math:`v - v_t`.
# For example, suppose that a completion's tokens have the versions [7, 7, 8, 8], and the learner is
# at version 8. Their lags are [1, 1, 0, 0]. With draining, all four tokens would have come from
# version 7, and all four lags would be 1.
#
# .. predict::
#
#    With in-flight updates, a sampler loads each snapshot before its very next decoding step. Will
#    the learner then train almost entirely on tokens with a lag of 0?
#
#    .. answer::
#
#       No. Lag is counted when the learner *uses* a token, and not when the token is sampled. Every
#       token that is sampled during an update is out of date as soon as that update ends, and
#       finished groups can wait through further updates for their turn.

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
assert all((lags(run)[0] > 0).mean() > 1 / 3 for run in runs["in flight"])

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
# Each dot is one seed. Stopping has no lag at all, whereas both asynchronous designs have a mean
# lag of around one update, or more on a busy machine. With draining, the last token of a completion
# is as stale as the first. With in-flight updates, the last token has a lower mean lag than the
# first, because the sampler often loads newer weights in between. The mean lag over all tokens is
# therefore usually lower than with draining, even if the first token's lag is not. The row for all
# tokens gives long completions more weight than short ones, and the other two rows count each
# completion once. That is why the three rows can differ even with draining.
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
# Failure: the stale KV cache
# ---------------------------
# Our in-flight update replaced the weights, but left each group's KV cache alone. The alternative
# is to discard the cache and **recompute** it, by running all the text so far through the new
# weights. That costs a pass over every unfinished completion at every sync. Is it needed?
#
# To find out, we sample completions from the initial model, and pretend that new weights arrive
# just after the first token. ``continued`` lets one model fill the cache with the prompt, and
# another compute the log-probabilities of the later tokens. We call the mean absolute difference
# between the sampler's and the learner's log-probabilities the *gap*. ``gaps`` measures it for
# three samplers: one with the old weights, one with the new weights and the old cache, and one with
# the new weights and a recomputed cache.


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
#    A sampler has just loaded the learner's weights, so its next token has a lag of 0. It keeps its
#    cache. How much of the gap that it had with the old weights is left?
#
#    .. answer::
#
#       A substantial part is left, although the two models are now identical. The cache is the
#       model's only view of the prompt, and the old weights wrote it.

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

print(f"Overall, the old cache leaves {old_cache.sum() / old_weights.sum():.0%} of the gap.")
assert recomputed.max() < 1e-4 < old_cache.min()
assert (old_cache.mean(1) < old_weights.mean(1)).all()
assert old_cache.sum() > old_weights.sum() / 5

# %%
# The small dots are the seeds, and the printed percentage combines all three numbers of updates in
# the figure. As an example of the scale, a gap of 0.1 means that the two probabilities of a token
# differ by about 10%. Loading the new weights removes only part of the gap, so a token can have a
# lag of 0 and an importance ratio that is not 1.
#
# The cause is that the keys and values in the cache were computed by the *old* weights. The next
# token comes from a mixture of the two versions, in which new weights attend to old keys and
# values. Recomputing the cache is the fix: its gap is zero, up to rounding, and the cell asserts
# that. You will add it to our sampler in the first exercise.
#
# Keeping the cache does not invalidate the importance weights. The sampler recorded the
# probabilities that it really sampled from, whatever mixture of versions produced them. The one
# effect is that the data is more off-policy than its lag suggests. PipelineRL accepts that, and
# keeps the cache. Our learning rate is over a thousand times what large models use, and our answers
# depend entirely on the cached prompt, so the gap may be smaller for your own model. Measure it
# before you decide.
#
# Checking the training runs
# --------------------------
# :lesson:`async_grpo` tests a sampler by checking that every ratio is 1 at a lag of 0. With a kept
# cache, that test applies only to completions whose tokens *all* have a lag of 0. Here we apply it
# to those completions in our nine training runs. We skip the first batch, which was sampled before
# any sync of new weights.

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
#    * - `vLLM <https://docs.vllm.ai/en/latest/training/async_rl/>`_
#      - The trainer chooses the mode of ``pause_generation``. ``"wait"`` drains, ``"keep"`` updates
#        in flight, and ``"abort"``, the default, ends the unfinished completions.
#      - ``clear_cache`` chooses whether it is recomputed or kept.
#    * - `slime <https://github.com/THUDM/slime>`_
#      - ``train.py`` is synchronous. ``train_async.py`` generates the next batch during the update,
#        and lets that batch finish before it syncs, which is a form of draining.
#      - It is cleared at each sync.
#    * - `verl <https://github.com/volcengine/verl>`_
#      - It is synchronous by default. Its fully asynchronous trainer interrupts completions, and
#        resumes them on the new weights, which it calls **partial rollout**.
#      - It is recomputed.
#    * - `TRL <https://github.com/huggingface/trl>`_
#      - ``GRPOTrainer`` is synchronous. ``AsyncGRPOTrainer`` updates in flight, with vLLM's
#        ``"keep"`` mode.
#      - ``AsyncGRPOTrainer`` keeps it.
#
# Recap
# -----
# - **Stopping** has no lag, but waits for the longest completion and for the learner. **Draining**
#   removes the second wait, and **in-flight updates** remove both.
# - The price is **policy lag**, even if a sampler loads each snapshot at once. With in-flight
#   updates, record the version and the log-probability of each token.
# - Keeping the **KV cache** saves time, but leaves part of the gap between the sampler and the
#   learner. Recomputing it removes the rest.
# - An asynchronous run has few completions at a lag of 0, so test its sync on purpose.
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
#    In the same system, you switch from stopping to in-flight updates, and then buy enough samplers
#    to generate each batch twice as fast. What happens to the time per update, and to the lag?
#
#    .. answer::
#
#       The time falls from 40 seconds to 30, and not to 20, because the learner is now the
#       bottleneck. The samplers produce more than it can use. Without back-pressure, finished
#       groups would pile up and their lag would grow without limit.
#
# .. question::
#
#    A sampler updates in flight, and labels each completion with the version that it holds when the
#    completion ends. What goes wrong?
#
#    .. answer::
#
#       The logged lag is too low, because the earlier tokens may come from older versions. Such a
#       completion can also be labelled with a lag of 0 and fail the test of its ratios, although
#       the sync has no fault. The importance weights are still right, since they use the recorded
#       log-probabilities and not the versions.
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
# Further reading
# ---------------
# - Piché and others, `PipelineRL: Faster On-policy Reinforcement Learning for Long Sequence
#   Generation <https://arxiv.org/abs/2509.19128>`_, introduces in-flight weight updates. Its `code
#   <https://github.com/ServiceNow/PipelineRL>`_ is open.
# - verl's page on its `fully asynchronous trainer
#   <https://github.com/volcengine/verl/blob/main/docs/advance/fully_async.md>`_ describes a system
#   that can stop, drain or use partial rollout, and reports its speed on real models.
# - The lesson :lesson:`weight_transfer` shows how to send a snapshot in fewer bytes, and how to
#   check that it arrived intact.
