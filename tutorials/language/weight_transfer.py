r"""
Sending weights, and checking the copy
======================================

The learner must copy gigabytes of weights to its samplers after every update. How do we know that
the copy is right, and how few bytes can we send?

:lesson:`weight_sync` asked *when* a sampler should load new weights, and took the copy for granted.
This lesson is about the copy, which is called **weight transfer**. We first break it in ways that
raise no error, and build two tests that notice. We then halve the bytes by rounding the weights,
which forces us to change both tests, and finally send only the values that changed.

.. objectives::

   - Detect a sampler that has the wrong weights, with a checksum and with importance ratios.
   - Verify a copy that has a lower precision than the original.
   - Explain when sending only the changed values saves bytes.
   - Estimate the bytes and seconds that one transfer costs for a large model.

.. prerequisites::

   This lesson continues :lesson:`async_grpo`, which introduces samplers, snapshots, policy lag and
   importance ratios. It helps to have read :lesson:`weight_sync`.

.. diagram:: The check covers the whole path, from the learner's model to the sampler's.
   :alt: The learner's model is packed into a message, which is loaded into the sampler's model. A
      checksum of each of the two models goes to a comparison.

   *Learner's model | Message: all the weights, or a delta | =Sampler's model
   . | Compare: are they equal? | .

   Learner's model -> Message: pack
   Message -> Sampler's model: load
   Learner's model --> Compare: checksum
   Sampler's model --> Compare: checksum
"""

# %%
# What we send
# ------------
# We use the tiny model of :lesson:`grpo`, from :mod:`rlfleet_lessons.language`, which learns to
# name the largest of several numbers. Its weights are a ``state_dict``: a dictionary from each
# parameter's name to its tensor. The simplest way to send them is as a **flat buffer**, which holds
# all the values, one tensor after another, with no names or shapes. We need no long training run
# here, only the weights from before and after an update.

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

import rlfleet
from rlfleet_lessons.language import HELD_OUT, draw_tasks, log_probs, pretrain, rollout, seed_all

# %%

# fold: Pretrain the tiny model, and define a function that makes a few policy-gradient updates
rlfleet.plots.use_style()
torch.set_num_threads(1)
tiny = pretrain()
PROMPTS, SEEDS = 8, range(3)


def train(start, lr, updates):
    """Return copies of the model from before and after the last of these on-policy updates."""
    model = copy.deepcopy(start)
    optimizer = torch.optim.Adam(model.net.parameters(), lr, fused=True)
    for _ in range(updates):
        previous = copy.deepcopy(model)
        batch = rollout(model, draw_tasks(PROMPTS))
        optimizer.zero_grad()
        (-(batch["advantages"] * log_probs(model, batch))[batch["mask"]].mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.net.parameters(), 1.0)
        optimizer.step()
    return previous, model


# %%


def flatten(weights):
    return torch.cat([tensor.flatten() for tensor in weights.values()])


flat = flatten(tiny.net.state_dict())
print(f"{len(tiny.net.state_dict())} tensors, {len(flat):,} values, {flat.nbytes:,} bytes")

# %%
# Failure 1: the sampler has the wrong weights
# --------------------------------------------
# A real sampler is an inference engine such as vLLM. It has its own implementation of the model,
# and receives the weights in many pieces. We reproduce three ways in which that goes wrong. To
# control the timing exactly, we run both the learner and the sampler in one process.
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
# To reproduce the first fault, we write the flat buffer to a file. ``overwrite`` calls the function
# ``meanwhile`` after it writes each tensor. We use that callback to read the file, as a sampler
# might do in the middle of the write.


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

_, learner = train(tied, tiny.lr, updates=1)
old, new = tied.net.state_dict(), learner.net.state_dict()


def sampler_with(weights):
    model = copy.deepcopy(tiny)
    model.net.load_state_dict(weights)
    return model


# %%

messages = {
    "correct": new,
    "half-written": reads_during(overwrite, old, new)[len(new) // 2],
    "renamed": {f"module.{name}": tensor for name, tensor in new.items()},
    "tied": dict(learner.net.named_parameters()),
}

# %%
# The sampler loads each message with ``strict=False``, which ignores names that are missing or
# unknown. Code that sends only some of the parameters, such as the trained layers, often does this.
#
# We apply two tests. The first is a **checksum**, a short number that is computed from all the
# bytes of the weights, and that almost certainly changes if any of them does. The second is the
# **ratio test**. The sampler claims to have the learner's version, so its policy :math:`\mu` must
# equal the learner's policy :math:`\pi`, and every token that it samples must have
# :math:`\pi / \mu = 1`.


def checksum_of(weights):
    return zlib.crc32(flatten(weights).view(torch.uint8).numpy())


def checksum(model):
    return checksum_of(model.net.state_dict())


@torch.no_grad()
def fresh_log_ratios(sampler, model):
    """Sample a batch, and return each token's log π - log μ. The learner's policy is `model`."""
    seed_all(0)
    batch = rollout(sampler, HELD_OUT)
    return (log_probs(model, batch) - batch["log_probs"])[batch["mask"]]


# %%
# .. predict::
#
#    The usual way to verify a download is to compare checksums of the *message*, as it was sent and
#    as it was received. How many of the three faults will that catch?
#
#    .. answer::
#
#       It catches only the half-written snapshot. The other two messages arrive exactly as they
#       were sent, and go wrong when they are loaded. A checksum of the loaded *model* catches all
#       three, and so does the ratio test.

# fold: Load each message with strict=False, and apply the tests
sent = messages | {"half-written": new}
verdict = {True: "match", False: "differ"}
print("              checksums of the  largest")
print("              message  model    |ratio - 1|")
for name, message in messages.items():
    sampler = sampler_with(old)
    sampler.net.load_state_dict(message, strict=False)
    intact = checksum_of(message) == checksum_of(sent[name])
    same = checksum(sampler) == checksum(learner)
    error = fresh_log_ratios(sampler, learner).expm1().abs().max()
    print(f"{name:13} {verdict[intact]:8} {verdict[same]:8} {error:.3f}")
    assert same == (error < 1e-3) == (name == "correct")
    assert intact == (name != "half-written")

# %%
# None of the messages raises an error, and every sampler carries on generating text. In the renamed
# case, the sampler has loaded nothing. It would sample from the initial model for the whole run
# while it reported the newest version, so the logged lag would look healthy and the reward would
# never rise. The other two faults are harder to notice, because much of the sampler's model does
# improve.
#
# The messages with a renamed or a tied parameter are intact, so their own checksums match. A useful
# checksum must therefore cover *the sampler's model after loading*.
#
# The fix
# -------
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
        load_checked(sampler_with(old), message, checksum(learner))
    except RuntimeError:
        return False
    return True


*during, afterwards = reads_during(publish, old, new)
assert all(torch.equal(flatten(weights), flatten(old)) for weights in during)
assert accepted(afterwards)
assert [name for name, message in messages.items() if accepted(message)] == ["correct"]

# %%
# The assertions show that a reader never sees part of a write, and that only the correct message is
# accepted. The ratio test is useful even if you have checksums. It works when the sampler arranges
# its tensors differently from the learner, so that checksums cannot be compared, and it needs only
# numbers that the learner computes anyway. It does need completions at a lag of 0, of which the
# asynchronous runs in :lesson:`weight_sync` had few or none. In such a system, pause the learner
# now and then to collect some.
#
# Half the bytes with bfloat16
# ----------------------------
# Samplers usually run in **bfloat16**, a 16-bit format that halves both their memory and the bytes
# to send. It has the range of float32, but only 8 significant bits instead of 24. For example, 0.1
# becomes 0.1001, and the result of every layer is rounded in the same way. If the learner computes
# in float32, the two sides have different policies even after a perfect transfer. This is the
# **training-inference mismatch** of :lesson:`async_grpo`.


def in_bfloat16(model):
    rounded = copy.deepcopy(model)
    for parameter in rounded.net.parameters():
        parameter.data = parameter.data.bfloat16()
    return rounded


log_ratios = fresh_log_ratios(in_bfloat16(tiny), tiny)
spread, largest = log_ratios.std(), log_ratios.abs().max()
print(f"log π - log μ of a token: standard deviation {spread:.4f}, largest {largest:.4f}")
assert fresh_log_ratios(tiny, tiny).abs().max() < 1e-3 < largest
assert checksum(in_bfloat16(tiny)) != checksum(tiny)

# %%
# These differences are small, and importance weights correct for them. They matter more when
# completions are long, because the log-ratio of a completion is the sum of its tokens' log-ratios.
# If those are independent with a standard deviation of :math:`\sigma`, the sum over :math:`T`
# tokens has a standard deviation of :math:`\sigma \sqrt{T}`. With :math:`\sigma = 0.005` and 10,000
# tokens, that is 0.5, so ratios of 1.6 and 0.6 are ordinary. This is one reason why libraries offer
# to truncate the ratio of each token separately.
#
# Failure 2: rounding hides a missed update
# -----------------------------------------
# A correct bfloat16 copy fails both of our tests, so we must change them. The obvious change to the
# ratio test is to allow a tolerance. We call the mean of :math:`|\log \pi - \log \mu|` the *gap*.
# As a baseline, we measure the gap after a transfer that we trust. The alarm goes off if a later
# gap is twice the baseline.
#
# To try that alarm, we make five updates at each of four learning rates, on three seeds. One
# bfloat16 sampler loads the fifth update, and another misses it. The highest rate, 0.002, is the
# one that our tiny model trains with. RL on large models uses rates of around :math:`10^{-6}`.
#
# .. predict::
#
#    The alarm is meant to catch the sampler that missed the update. Will it do so at all four
#    learning rates?
#
#    .. answer::
#
#       No. At the rates that large models use, one update changes the policy less than rounding
#       does, and the two samplers have almost the same gap.

# fold: Measure and plot the gap of both samplers
# alt: The gap between sampler and learner against the learning rate, on logarithmic axes. It is
#   level for a sampler that loaded the update. For one that missed it, the gap is the same at low
#   rates, and rises far above it at high rates.
# thumbnail
RATES, pairs = (1e-6, 1e-5, 1e-4, tiny.lr), {}
loaded, missed = np.zeros((2, len(RATES), len(SEEDS)))
for row, rate in enumerate(RATES):
    for seed in SEEDS:
        seed_all(seed)
        before, after = pairs[rate, seed] = train(tiny, rate, updates=5)
        loaded[row, seed] = fresh_log_ratios(in_bfloat16(after), after).abs().mean()
        missed[row, seed] = fresh_log_ratios(in_bfloat16(before), after).abs().mean()

fig, ax = plt.subplots(figsize=(6.4, 3.4))
for label, gap, style in ("missed the update", missed, "C1s"), ("loaded the update", loaded, "C0o"):
    ax.loglog(RATES, gap.mean(1), f"{style}-", label=label)
    ax.loglog(RATES, gap, f"{style[:2]}.", markersize=4)
ax.loglog(RATES, 2 * loaded.mean(1), "--", color="gray", label="alarm")
ax.set(xlabel="learning rate", ylabel="mean |log π − log μ|", ylim=(1e-3, 0.1))
ax.legend()
plt.show()

alarms = (missed > 2 * loaded).sum(1)
print("learning rate  loaded  missed  alarms")
for rate, good, bad, count in zip(RATES, loaded.mean(1), missed.mean(1), alarms, strict=True):
    print(f"{rate:<14g} {good:.4f}  {bad:.4f}  {count} of {len(SEEDS)}")
assert not alarms[:2].any() and alarms[-1] == len(SEEDS)

# %%
# The lines are means, and the small dots are the seeds. The alarm goes off on every seed at our own
# learning rate, and on none at the rates that large models use. Rounding puts a floor under the
# gap, and a small update disappears beneath it. Near that floor, the sampler that missed the update
# can even have the smaller gap, by chance. A sampler that keeps missing updates falls further
# behind, so it may set off the alarm eventually, but a pass says little about the latest transfer.
#
# The fix is to adapt the checksum instead, which needs no tolerance. Rounding is deterministic, so
# the learner can round a copy of its own weights, and send the checksum of that. This tells the two
# samplers apart at every learning rate. If your sampler rearranges its tensors, compute its
# checksum on tensors that it leaves as they are.

for before, after in pairs.values():
    expected = checksum(in_bfloat16(after))
    sampler = in_bfloat16(before)
    assert checksum(sampler) != expected
    load_checked(sampler, after.net.state_dict(), expected)  # loading rounds to bfloat16
print(f"The checksum caught all {len(pairs)} missed updates, and accepted every loaded one.")

# %%
# Send only what changed
# ----------------------
# Rounding has a useful side too. The learner keeps its weights in float32, and an update changes
# nearly all of them. But a change that is smaller than the spacing between bfloat16 values often
# disappears when we round. A **delta** sends only the positions and the new values of the bfloat16
# weights that changed.
#
# For example, near 0.02 the bfloat16 values are :math:`2^{-13} \approx 0.00012` apart. Adam moves a
# weight by roughly the learning rate or less. At a rate of :math:`10^{-6}`, a weight near 0.02
# therefore needs about 120 updates in the same direction to move from one bfloat16 value to the
# next. With a 4-byte position and a 2-byte value for each change, a model of :math:`N` parameters
# in which a fraction :math:`f` changes needs
#
# .. math:: B_\text{delta} = 6 f N \quad \text{bytes, instead of} \quad B_\text{full} = 2 N.
#
# So a delta is smaller if :math:`f < 1/3`. It sends the new values and not the differences, which
# makes the result exact, with no rounding error to accumulate. An int32 can index only about two
# billion parameters, so a larger model needs a separate delta for each tensor.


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
changed = []
for seed in SEEDS:
    for rate in RATES:
        held, flat = (flatten(model.net.state_dict()).bfloat16() for model in pairs[rate, seed])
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
# needs. The learner keeps its own copy of that buffer. Pickling is what the ``Pool`` of the earlier
# lessons does with each snapshot.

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
# The tiny model is too small to time, so we enlarge and repeat its tensors to make about three
# million parameters. The old and new values are those of one real update at a learning rate of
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


pair = [model.net.state_dict() for model in pairs[1e-6, 0]]
ranks = rlfleet.launch(functools.partial(compare_formats, pair=pair), 3)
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
# samplers, as a ``Pool`` does, its link carries :math:`n \times B` bytes. In a well-implemented
# broadcast, the receivers pass each piece on to one another, so the time stays near :math:`B / W`.
# The table assumes eight samplers, and a delta in which 2% of the values change.

# fold: Work out the cost of one transfer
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
# vLLM is an inference engine, and the other three are training libraries. A sampler is *colocated*
# if it takes turns with the learner on the same GPUs. The libraries change often, so check the
# version that you use.
#
# .. list-table::
#    :header-rows: 1
#
#    * - Library
#      - How the weights travel
#    * - `vLLM <https://docs.vllm.ai/en/latest/training/async_rl/>`_
#      - An NCCL broadcast, or shared GPU memory when colocated. There is also a sparse format.
#    * - `slime <https://github.com/THUDM/slime>`_
#      - NCCL broadcasts in buckets, or shared GPU memory when colocated. Deltas are optional.
#    * - `verl <https://github.com/volcengine/verl>`_
#      - A choice of transfer back ends, called *checkpoint engines*, which include an NCCL
#        broadcast and deltas.
#    * - `TRL <https://github.com/huggingface/trl>`_
#      - A packed NCCL broadcast to a vLLM server, or a direct copy when colocated.
#
# Recap
# -----
# - A transfer can fail without an error. Write snapshots atomically, load them strictly, and
#   compare **checksums** of the loaded models.
# - The **ratio test** needs no access to the sampler's weights. With a **bfloat16** sampler, it
#   cannot see an error that is smaller than the rounding, but a checksum of the rounded weights
#   can.
# - A full transfer in bfloat16 costs two bytes for each parameter. A **broadcast** keeps that cost
#   from growing with the number of samplers.
# - At small learning rates, a **delta** costs a small fraction of a full transfer. At large ones,
#   it costs more than the whole model.
#
# Questions
# ---------
# .. question::
#
#    In the first batch of a run, every ratio is 1. Does that show that weight transfer works?
#
#    .. hint:: Where did the sampler's first weights come from?
#
#    .. answer::
#
#       No. Both sides loaded the same checkpoint, so they agree even if no transfer ever changes
#       anything. Run the test after at least one update, or fill the sampler with random weights
#       before the first transfer.
#
# .. question::
#
#    A model has 30 billion parameters, and 3% of its bfloat16 values change in each update. How
#    long do a full bfloat16 broadcast and a delta take at 10 Gbit/s?
#
#    .. answer::
#
#       The full buffer is :math:`2 \times 30 = 60` GB, which takes :math:`60 / 1.25 = 48` seconds.
#       The delta is :math:`6 \times 0.03 \times 30 = 5.4` GB, which takes 4.3 seconds.
#
# .. question::
#
#    At a learning rate of :math:`10^{-6}`, almost none of the bfloat16 values change in an update.
#    Why not save memory by keeping the learner's weights in bfloat16 too?
#
#    .. answer::
#
#       Most of each update would be rounded away and lost, so most weights would never move. In
#       float32, the small changes add up until they reach the next bfloat16 value.
#
# Exercises
# ---------
# .. exercise:: Pack tensors into buckets
#    :difficulty: easy
#    :minutes: 10
#
#    Write ``buckets(sizes, limit)``, which splits a list of tensor sizes into consecutive lists,
#    one for each broadcast. Start a new bucket only when the next tensor would take the current one
#    over ``limit``. A tensor that is larger than the limit gets a bucket to itself.

from rlfleet.testing import exercise, expect


@exercise
def check_buckets(buckets):
    hint = "Keep the order, fill a bucket up to the limit, and never return an empty bucket."
    for wanted in [[2, 3], [4, 1]], [[3], [3, 1], [2]], [[9], [1, 1], [7]]:
        sizes = [size for bucket in wanted for size in bucket]
        found = buckets(list(sizes), 5)
        given = {"sizes": sizes, "limit": 5}
        expect(found, str(wanted), ok=found == wanted, given=given, hint=hint)


# %%


def buckets(sizes, limit):
    raise NotImplementedError


check_buckets(buckets)

# %%
# .. solution::
#
#    The limit trades memory for latency. Each bucket needs a flat copy of its tensors, and each one
#    pays the fixed cost of a broadcast.


def buckets(sizes, limit):
    packed = []
    for size in sizes:
        if not packed or sum(packed[-1]) + size > limit:
            packed.append([])
        packed[-1].append(size)
    return packed


check_buckets(buckets)

# wrong: sends each tensor separately, or never fills a bucket exactly
check_buckets.assert_rejects(lambda sizes, limit: [[size] for size in sizes])
check_buckets.assert_rejects(lambda sizes, limit: buckets(sizes, limit - 1))

# %%
# .. exercise:: Catch up after a missed delta
#    :difficulty: medium
#    :minutes: 10
#
#    A ``Pool`` keeps only its latest broadcast, so a slow sampler can skip a version. That is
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
# - Hugging Face's article on `delta weight sync <https://huggingface.co/blog/delta-weight-sync>`_
#   explains why so few bfloat16 values change.
# - slime's `page on the same subject
#   <https://github.com/THUDM/slime/blob/main/docs/en/advanced/delta-weight-sync.md>`_ shows how to
#   encode the positions in fewer bytes.
# - The lesson :lesson:`faults_and_checkpoints` uses an atomic write to protect a checkpoint from a
#   crash.
