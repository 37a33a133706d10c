r"""
Why a GPU sits idle
===================

Why is my GPU idle, and even slower than one CPU core? Every call to a GPU has a fixed cost, which
we find in a real trace, put into a model, and mostly remove with a CUDA graph.

.. objectives::

   - Read a trace of launches and kernels, and time asynchronous code correctly.
   - Predict the batch size at which a GPU overtakes a CPU.
   - Capture an update as a CUDA graph, and keep its learning-rate schedule working.
   - Decide where a policy's inference should run.

.. prerequisites::

   You need the update of :lesson:`ppo`, and devices and the simulated device from
   :lesson:`nested_observations_on_gpu`. You do not need a GPU.

.. diagram:: The host queues kernels, and the GPU runs them. If the queue is empty, the GPU is idle.
   :alt: The host launches kernels into a stream, which is a queue. The GPU takes them from the
      stream in order. The host gets a result back only by waiting for the GPU.

   *Host: runs Python | . | Stream: a queue
   . | . | GPU: runs kernels

   Host -> Stream: launch
   Stream -> GPU: in order
   GPU --> Host: result, after a wait
"""

# %%
# Launches and kernels
# --------------------
# A GPU does not run your Python. The CPU, which is called the **host**, runs it, and turns each
# tensor operation into one or more **kernels**, which are functions that run on the GPU. To
# **launch** a kernel is to add it to a queue, called a **stream**. Launching each kernel when
# Python reaches its operation is PyTorch's usual mode, **eager execution**.
#
# This lesson needs timings from a real GPU. If you have one, the next cell measures it, which can
# take a minute. Otherwise it loads a stored run on an NVIDIA H100, which
# ``python -m benchmarks.gpu_measure`` repeats. The text describes the H100 run, so compare your own
# numbers with it.

# fold: Imports
import contextlib
import warnings

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import rlfleet
from rlfleet.testing import count_waits, device_guard, exercise, expect
from rlfleet_lessons import gpu

rlfleet.plots.use_style()
torch.set_num_threads(1)
warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")

# %%

h100 = gpu.stored()
if torch.cuda.is_available():
    run = gpu.measure()
    print(f"Measured just now: {run['gpu']}, torch {run['torch']}")
else:
    run = h100
    print(f"No GPU here. Stored run: {run['gpu']}, torch {run['torch']}")

# %%
# Our workload is one update of PPO: the loss, the backward pass, gradient clipping and a step of
# Adam. The network is a small multilayer perceptron (MLP) for CartPole, with two hidden layers of
# 64 units. The batch has 256 steps, and is already on the GPU. We recorded the update with
# ``torch.profiler``, which gives a **trace**: the start and duration of every launch and kernel.
#
# .. predict::
#
#    The **utilisation** of a GPU is the fraction of the time in which it is running a kernel. What
#    is the H100's utilisation if it does nothing but these updates, one after another?
#
#    .. answer::
#
#       It is under 10%, although the GPU never has to wait for an environment or for data.

# fold: Plot the trace, and add up its kernels
# alt: Two timelines, each with a row for the host and a row for the GPU. Over the whole update,
#   the GPU's row is almost empty. In a close-up, each launch is followed by a much shorter kernel
#   and then by a long gap.
# thumbnail
traces = run["traces"]
if not all(trace["gpu"] for trace in traces.values()):
    print("The profiler saw no kernels on this GPU, so the traces are the H100's.")
    traces = h100["traces"]


def draw(ax, trace, title, origin=0):
    """Draw each event ``[name, start, duration]``, in microseconds after ``origin``."""
    calls = [event for event in trace["host"] if "Synchronize" not in event[0]]
    waits = [event for event in trace["host"] if "Synchronize" in event[0]]
    for events, row, color in (calls, 1, "C1"), (waits, 1, "C6"), (trace["gpu"], 0, "C0"):
        spans = [(start - origin, duration) for _, start, duration in events]
        ax.broken_barh(spans, (row - 0.35, 0.7), color=color, lw=0.2)
    ax.set_yticks([1, 0], ["host", "GPU"])
    ax.set_title(title, loc="left")
    ax.grid(False)


def times(results, kind, network):
    """Return the batch sizes, and the microseconds that each took in each way of running."""
    rows = [row for row in results[kind] if row["network"] == network]
    keys = "batch", "cpu", "eager", "graph"
    return {key: np.array([row[key] for row in rows]) for key in keys}


def at(measured, way, batch):
    return measured[way][measured["batch"] == batch].item()


def busy(trace):
    return sum(duration for _, _, duration in trace["gpu"])


fig, (whole, close) = plt.subplots(2, 1, figsize=(7, 3.8))
draw(whole, traces["eager"], "One eager update, under the profiler")
draw(close, traces["eager"], "Ten of its kernels")
starts = sorted(start for _, start, _ in traces["eager"]["gpu"])
close.set(xlim=(starts[14] - 15, starts[23] + 10), xlabel="time (µs)")
plt.show()

small = times(run, "updates", "mlp")
print(f"kernels in one update:       {len(traces['eager']['gpu'])}")
print(f"time in those kernels:       {busy(traces['eager']):.0f} µs")
print(f"update, with no profiler:    {at(small, 'eager', 256):.0f} µs")
print(f"utilisation:                 {busy(traces['eager']) / at(small, 'eager', 256):.0%}")
print(f"update, on one CPU thread:   {at(small, 'cpu', 256):.0f} µs")
h100_small = times(h100, "updates", "mlp")
assert busy(h100["traces"]["eager"]) < 0.1 * at(h100_small, "eager", 256)
assert at(h100_small, "cpu", 256) < at(h100_small, "eager", 256)

# %%
# Each orange bar is a launch, and each blue line is a kernel. The three bursts are the forward
# pass, the backward pass and the optimiser's step. The GPU finishes a typical kernel in a
# microsecond or two. It then has nothing to do while the host works through Python, autograd and
# the next launch. The profiler slows the host, which stretches the gaps, so we computed the
# utilisation from an update that was timed without it. A workload like this is **launch-bound**:
# the host sets its speed, and a faster GPU would only be idle for longer. One CPU thread does the
# same update in less time.
#
# Asynchronous execution
# ----------------------
# A launch returns without waiting for its kernel, so the host can run ahead of the GPU. This is
# **asynchronous execution**, and it means that a timer around GPU code may measure only the
# launches. To time the work, **synchronise**, which makes the host wait until the GPU has finished
# all that is queued. Also leave out the first call, which loads libraries and allocates memory.
#
# .. code-block:: python
#
#    update()                      # warm up
#    torch.cuda.synchronize()      # finish the earlier work
#    began = time.perf_counter()
#    update()
#    torch.cuda.synchronize()      # finish this work
#    seconds = time.perf_counter() - began
#
# Many ordinary operations synchronise without saying so, because the host needs a value that the
# GPU has not computed yet. On a GPU, ``torch.cuda.set_sync_debug_mode("warn")`` reports them. Here
# we count them with :func:`~rlfleet.testing.count_waits` on the simulated device, whose rules are
# tested against what an H100 did.

operations = {
    "x.sum().item()": lambda x: x.sum().item(),
    "if x.sum() > 0": lambda x: bool(x.sum() > 0),
    "x[x > 0]": lambda x: x[x > 0],
    "Categorical(logits=x)": lambda x: Categorical(logits=x),
    "torch.where(x > 0, x, 0)": lambda x: torch.where(x > 0, x, 0),
    "Categorical(..., validate_args=False)": lambda x: Categorical(logits=x, validate_args=False),
}
waited = {}
with device_guard() as device:
    x = torch.randn(8, 4, device=device)
    for name, operation in operations.items():
        with count_waits() as waits:
            operation(x)
        waited[name] = len(waits) > 0
        print(f"{name:39}{'waits' if waits else 'does not wait'}")
assert list(waited.values()) == [True] * 4 + [False] * 2

# %%
# The first two need a value in Python. Indexing with a mask needs the number of true elements,
# which is the size of its result. ``Categorical`` checks that its logits are valid. After each wait
# the stream is empty, so the GPU idles until the next launch. In a launch-bound update the stream
# is nearly always empty anyway, so removing the waits gains little by itself. But the CUDA graphs
# that we use below cannot contain any.
#
# A model of the cost
# -------------------
# The number of launches does not depend on the batch size :math:`n`, but the arithmetic does. So we
# model the time of an update as a **fixed cost** :math:`a`, plus a cost :math:`b` for each sample:
#
# .. math:: T(n) = a + b\, n
#
# A GPU usually has the larger :math:`a` and a far smaller :math:`b`. Setting the two times equal
# gives the **break-even batch size**, above which the GPU is faster:
#
# .. math:: n^* = \frac{a_\text{GPU} - a_\text{CPU}}{b_\text{CPU} - b_\text{GPU}}
#
# For example, let the CPU take 1,000 µs plus 1 µs for each sample, and the GPU 2,000 µs for any
# batch. They break even at :math:`(2000 - 1000) / (1 - 0) = 1000` samples. The straight line is our
# own simplification. The host launches while the GPU computes, so the GPU's real time is closer to
# the larger of the two terms than to their sum.
#
# We fit the line by least squares on the *relative* error, so that the largest batches do not
# decide everything. Beside the MLP, we fit DQN's convolutional network (CNN) on Atari images.


def fit(batches, microseconds):
    b, a = np.polyfit(batches, microseconds, deg=1, w=1 / microseconds)
    return a, b


def break_even(measured):
    a_cpu, b_cpu = fit(measured["batch"], measured["cpu"])
    a_gpu, b_gpu = fit(measured["batch"], measured["eager"])
    return (a_gpu - a_cpu) / (b_cpu - b_gpu)


# %%

# fold: Plot the times with their fits, and compare the prediction with the measurements
# alt: The time of an update against the batch size, on log scales. For the MLP, the GPU's line is
#   flat, and the CPU's rises through it near a batch of 1,000. For the convolutional network, the
#   CPU is slower at every batch size.
NETWORKS = {"mlp": "MLP", "dqn": "CNN"}
WAYS = {
    "cpu": ("one CPU thread", "C2"),
    "eager": ("GPU, eager", "C1"),
    "graph": ("GPU, graph", "C0"),
}


def plot_updates(*ways):
    fig, axes = plt.subplots(1, 2, figsize=(7, 3.6), sharey=True)
    for ax, (network, title) in zip(axes, NETWORKS.items(), strict=True):
        measured = times(run, "updates", network)
        grid = np.geomspace(1, measured["batch"][-1])
        for way in ways:
            label, color = WAYS[way]
            a, b = fit(measured["batch"], measured[way])
            ax.loglog(measured["batch"], measured[way], "o", color=color, ms=5, label=label)
            ax.loglog(grid, a + b * grid, color=color, lw=1.2)
        ax.set(title=title, xlabel="batch size")
    axes[0].set_ylabel("time of an update (µs)")
    fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    plt.show()


plot_updates("cpu", "eager")
for network, title in NETWORKS.items():
    measured = times(run, "updates", network)
    print(title)
    for way in "cpu", "eager":
        a, b = fit(measured["batch"], measured[way])
        print(f"  {WAYS[way][0]:15} a = {a:4.0f} µs, b = {b:.3f} µs")
    crossing = break_even(measured)
    print(
        "  the model: the GPU wins", f"above {crossing:,.0f}" if crossing > 1 else "at every size"
    )
    wins = measured["batch"][measured["eager"] < measured["cpu"]]
    print("  measured:  the GPU", f"first wins at {wins[0]:,}" if len(wins) else "never wins")

gpu_wins = h100_small["eager"] < h100_small["cpu"]
assert list(gpu_wins) == list(h100_small["batch"] > break_even(h100_small))
assert break_even(times(h100, "updates", "dqn")) < 1

# %%
# Dots are measurements, and lines are fits. With the MLP, the H100 takes about as long for 65,536
# samples as for one. The model puts the break-even between the measured sizes of 1,024 and 4,096,
# and that is where the winner changes. Typical minibatches in RL have a few hundred samples, so
# they are below it. With the CNN, the GPU wins at every size. On the CPU, a sample costs hundreds
# of times as much with the CNN as with the MLP. The CPU also has a larger fixed cost than the GPU
# here, because every update changes the CNN's 1.7 million weights.
#
# The model is useful if it predicts sizes that it was not fitted to. We try that on the CPU that
# is running this lesson, by fitting three batch sizes and predicting three others.


def time_here(batch):
    return gpu.microseconds(gpu.random_update("mlp", batch, "cpu"), "cpu", budget=1)


fitted = np.array([16, 1024, 4096])
a, b = fit(fitted, np.array([time_here(batch) for batch in fitted.tolist()]))
print(f"This CPU: a = {a:.0f} µs, b = {b:.2f} µs")
print(" batch  predicted (µs)  measured (µs)")
for batch in 256, 2048, 65_536:
    print(f"{batch:6,}{a + b * batch:16,.0f}{time_here(batch):15,.0f}")

# %%
# Expect good predictions between the fitted sizes. Far beyond them the model tends to be too
# optimistic, probably because a large batch no longer fits in the CPU's caches.
#
# Copies have a fixed cost too
# ----------------------------
# A batch must first reach the GPU, and a copy follows the same model. Its fixed cost is the
# **latency**, and its cost for each byte is one over the **bandwidth**. Ordinary host memory is
# **pageable**, which means that the operating system may move it, so CUDA first copies it into a
# buffer that cannot move. A tensor made with ``pin_memory=True`` is in such **pinned memory**
# already. With ``non_blocking=True``, the host can also carry on while the copy runs, provided that
# it does not overwrite the tensor in the meantime.

# fold: Fit the model to copies, and apply it to a batch of Atari observations
sizes = np.array([row["bytes"] for row in run["transfers"]])
observations = 512 * 4 * 84 * 84
print(f"{'':9}{'latency':>9}{'bandwidth':>11}{'as float32':>12}{'as uint8':>10}")
for memory in "pageable", "pinned":
    a, b = fit(sizes, np.array([row[memory] for row in run["transfers"]]))
    as_floats = (a + b * 4 * observations) / 1000
    as_bytes = (a + b * observations) / 1000
    print(f"{memory:9}{a:6.0f} µs{1e-3 / b:6.0f} GB/s{as_floats:9.1f} ms{as_bytes:7.1f} ms")
assert h100["transfers"][-1]["pageable"] > 4 * h100["transfers"][-1]["pinned"]

# %%
# The last two columns predict the time to copy 512 Atari observations, each of four 84 by 84
# frames. As pageable floats, they take longer to copy than the H100 takes to update the CNN on
# them. Pinning raises the bandwidth several times, and sending bytes divides the size by four. So
# keep images as ``uint8``, and convert them on the GPU, with ``images.to(device).float() / 255``.
# Small tensors pay only the latency, so for them it is the number of copies that counts.
#
# CUDA graphs
# -----------
# Every update launches the same kernels on different numbers. A **CUDA graph** records those
# kernels once, which is called **capture**. A **replay** then runs them all with a single launch,
# and runs no Python. CUDA cannot capture on the default stream, so we create a second one. The
# function must first run once in the ordinary way, because a first call does set-up that must not
# be replayed, such as creating the optimiser's state. ``wait_stream`` keeps the work of the two
# streams in order.


def capture(function):
    """Call the function once, and return a function that replays its kernels."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        function()  # This records the kernels, and does not run them.
    return graph.replay


# %%

# fold: Plot the trace of a replay
# alt: The timeline of one replay. The host makes one launch and then waits. The GPU runs nearly
#   all of its kernels back to back, and is still working after the launch has returned.
fig, ax = plt.subplots(figsize=(7, 2))
launched = min(start for name, start, _ in traces["graph"]["host"] if "Launch" in name)
draw(ax, traces["graph"], "One replay, under the profiler", origin=launched)
ax.set(xlim=(-10, None), xlabel="time (µs)")
plt.show()

# %%
# The replay has one launch, which the profiler has made much longer than usual. The kernels are the
# same as before, but most of them now run back to back. Grey bars are the host waiting in
# ``synchronize``. A timer that stopped when the launch returned would have missed most of the
# kernels.

# fold: Plot the times of an update again, with the graph
# alt: The time of an update against the batch size, with a third line for the graph. It lies about
#   ten times below the eager line for small batches, and below the CPU's line everywhere.
plot_updates("cpu", "eager", "graph")
for network, title in NETWORKS.items():
    measured = times(run, "updates", network)
    gains = [f"{at(measured, 'eager', n) / at(measured, 'graph', n):.1f}" for n in (16, 1024)]
    print(f"{title}: the graph is {gains[0]} times as fast at 16, and {gains[1]} at 1,024")
assert (h100_small["graph"] < h100_small["cpu"]).all()
assert len(h100["traces"]["graph"]["gpu"]) == len(h100["traces"]["eager"]["gpu"])

# %%
# The graph cuts the fixed cost roughly tenfold, and the H100 now beats the CPU at every size. A
# graph removes launches and leaves the arithmetic as it is, so it gains little where the GPU was
# already busy, as with the CNN at 1,024 samples.
#
# A graph holds kernels, their numeric arguments and the *addresses* of their tensors. So shapes
# cannot change, and each new batch must be copied into the same tensors. A function that
# synchronises cannot be captured, since no kernel runs during capture, and the value that it waits
# for would never come. That mistake raises an error. The next one does not.
#
# The failure: a schedule that does nothing
# -----------------------------------------
# PPO often uses **learning rate annealing**, which lowers the rate to 0 so that the last updates
# average out the noise. We isolate its effect with a linear critic that fits noisy returns. The
# true weights are all 1, so we can measure its error. With no GPU, it runs on the simulated device,
# which records and replays operations as CUDA does.

# fold: Use the GPU if there is one, and otherwise the simulated device


def second_device():
    if torch.cuda.is_available():
        return contextlib.nullcontext(torch.device("cuda"))
    return device_guard()


# %%


class Learner:
    def __init__(self, device, lr):
        self.weights = nn.Parameter(torch.zeros(4, device=device))
        self.optimizer = torch.optim.Adam([self.weights], lr=lr, fused=True, capturable=True)
        self.obs = torch.zeros(16, 4, device=device)
        self.returns = torch.zeros(16, device=device)

    def load_batch(self):
        obs = torch.randn(16, 4)
        self.obs.copy_(obs)
        self.returns.copy_(obs.sum(1) + torch.randn(16))

    def set_lr(self, lr):
        self.optimizer.param_groups[0]["lr"] = lr

    def update(self):
        self.optimizer.zero_grad()
        (self.obs @ self.weights - self.returns).square().mean().backward()
        self.optimizer.step()


# %%
# The training loop makes its first update at the full rate, capturing it if asked to. It then
# loads a batch, sets the rate and updates, 200 times. It returns the weights after each update.


def train(kind, captured, seed):
    torch.manual_seed(seed)
    with second_device() as device:
        learner = kind(device, lr=0.3)
        learner.load_batch()
        update = learner.update
        if captured:
            update = capture(update)
        else:
            update()
        history = []
        for lr in np.linspace(0.3, 0, 200).tolist():
            learner.load_batch()
            learner.set_lr(lr)
            update()
            history.append(learner.weights.tolist())
        assert learner.optimizer.param_groups[0]["lr"] == 0
    return np.array(history)


# %%
# .. predict::
#
#    Both runs get the same batches, and the assertion shows that both optimisers report a final
#    learning rate of 0. Will the captured run end with the same weights as the eager one?
#
#    .. answer::
#
#       No. It keeps updating at the first learning rate, and ends with a much larger error.

eager = np.array([train(Learner, False, seed) for seed in range(8)])
frozen = np.array([train(Learner, True, seed) for seed in range(8)])

# %%

# fold: Plot the error, and the size of each update
# alt: On the left, the critic's error against updates. The eager runs keep improving, and the
#   captured runs level off. On the right, the size of an update falls towards 0 in the eager runs,
#   and levels off in the captured runs.


def errors(histories):
    return np.square(histories - 1).sum(-1)


def report(name, histories):
    final = errors(histories)[:, -1]
    print(
        f"{name:9} final error {final.mean():.3f} (seeds: {final.min():.2g} to {final.max():.2g})"
    )


fig, (left, right) = plt.subplots(1, 2, figsize=(7, 3.4))
for name, histories, color in ("eager", eager, "C0"), ("captured", frozen, "C3"):
    moves = np.linalg.norm(np.diff(histories, axis=1), axis=-1)
    for ax, values in (left, errors(histories)), (right, moves):
        ax.plot(values.mean(0), color=color, lw=1.5, label=name)
        ax.fill_between(
            range(values.shape[1]), values.min(0), values.max(0), color=color, alpha=0.15
        )
    report(name, histories)
left.set(xlabel="updates", ylabel="squared error of the weights", yscale="log")
right.set(xlabel="updates", ylabel="size of the update", ylim=(0, 0.4))
fig.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=2)
plt.show()
assert errors(frozen)[:, -1].mean() > 4 * errors(eager)[:, -1].mean()

# %%
# Lines are the means of eight seeds, and bands are their range. The captured runs stop improving,
# and end with about ten times the mean error. The right panel shows why: their updates level off,
# while the eager ones shrink to 0. During capture, Adam passed the Python float 0.3 to its kernel,
# and the graph stored that number. ``set_lr`` changes a dict that no replay reads. A logger reads
# that dict, so the logged schedule looks correct.
#
# The fix and its test
# --------------------
# A replay does read the current contents of every tensor on the GPU. So we keep the learning rate
# in one, and change it in place. Assigning a new tensor would not work, because the graph has the
# address of the old one.


class FixedLearner(Learner):
    def __init__(self, device, lr):
        super().__init__(device, torch.full((), lr, device=device))

    def set_lr(self, lr):
        self.optimizer.param_groups[0]["lr"].fill_(lr)


def capture_changes_nothing(kind):
    return np.allclose(train(kind, True, seed=0), train(kind, False, seed=0), atol=1e-4)


report("fixed", np.array([train(FixedLearner, True, seed) for seed in range(8)]))
assert capture_changes_nothing(FixedLearner)
assert not capture_changes_nothing(Learner)

# %%
# The captured runs now end where the eager ones did. The test compares the two over a run in which
# the rate *changes*; a comparison of the first update alone would pass with the bug. The same trap
# awaits an entropy coefficient, a clip range, and noise that is drawn with NumPy. Random numbers
# that torch draws on the GPU are safe, and are new in each replay.
#
# In the package, the setting :setting:`capture` says whether an algorithm's updates are replayed as
# graphs, and ``diagnostics["captured"]`` is the fraction of them that were.
#
# Where should inference run?
# ---------------------------
# Choosing actions has the same kind of fixed cost, and smaller batches. The table gives the
# microseconds from observations in host memory to actions in host memory, so the GPU's times
# include both copies.

# fold: Print the time to choose one batch of actions
print("network  batch     CPU  eager  graph")
for network, batch in ("mlp", 16), ("mlp", 1024), ("dqn", 1), ("dqn", 16), ("dqn", 256):
    cpu, eagerly, graph = (at(times(run, "inference", network), way, batch) for way in WAYS)
    print(f"{NETWORKS[network]:7}{batch:7,}{cpu:8,.0f}{eagerly:7,.0f}{graph:7,.0f}")
acting = times(h100, "inference", "dqn")
assert at(acting, "cpu", 16) > 10 * at(acting, "eager", 16)
assert at(acting, "graph", 256) < 16 * at(acting, "graph", 16) / 4

# %%
# **On the workers' CPUs,** as in IMPALA, suits a small network. For 16 environments, the MLP is
# faster there than on the eager GPU, and even a graph is only some tens of microseconds faster than
# the CPU.
#
# **On the GPU, from each worker,** suits a convolutional network, which is over ten times as fast
# there for 16 environments. Each process needs its own memory on the GPU, and by default processes
# take turns on it, so use a few workers with many environments each. The package's setting for this
# is :setting:`worker_device`.
#
# **In a central server,** as in SEED RL, suits a large network with workers on many machines that
# have no GPU. The server joins their observations into one batch, which shares the fixed cost: 256
# observations take far less than 16 times as long as 16 do. In return, every environment step makes
# a round trip. :lesson:`batched_inference` builds such a server.
#
# Recap
# -----
# - Small networks are **launch-bound**: the GPU runs each **kernel** faster than the host can
#   launch the next.
# - GPU code is **asynchronous**. Synchronise when you time it, and avoid hidden waits elsewhere.
# - A fixed cost plus a cost for each sample predicts the **break-even batch size**. Copies follow
#   the same model, so send bytes, from **pinned memory**.
# - A **CUDA graph** removes most of the fixed cost. A replay runs no Python, so whatever changes
#   must be in a tensor on the GPU, and must be changed in place.
#
# Questions
# ---------
# .. question::
#
#    A profiler says that ``loss.item()`` takes most of your training loop's time, with a large
#    network. Will the loop be much faster without that line?
#
#    .. answer::
#
#       Probably not. ``item`` is the first call that waits, so it is charged for all the kernels
#       that were queued before it. They take as long without it.
#
# .. question::
#
#    An update of the MLP on 256 samples is launch-bound. What happens to its time on the GPU if you
#    double the width of the layers? What if you double their number?
#
#    .. answer::
#
#       Wider layers need about the same launches, so the time hardly changes. More layers need more
#       launches, so it rises.
#
# .. question::
#
#    After capture, a loop loads each batch with ``learner.obs = obs.to(device)``. What does a
#    replay train on?
#
#    .. answer::
#
#       It reads the old address, which holds the batch from the capture, or other data if that
#       memory has been reused. Use ``learner.obs.copy_(obs)``.
#
# Exercises
# ---------
# .. exercise:: Simulate a stream
#    :difficulty: medium
#    :minutes: 15
#
#    Write ``finish_time(operations)``, which returns the time at which the GPU finishes. Each
#    operation is a tuple ``(launch, kernel, waits)``. The host spends the time ``launch`` on it.
#    The GPU then spends the time ``kernel``, as soon as it has finished the earlier kernels. If
#    ``waits`` is true, the host does not go on until this kernel has finished. Both start at 0.
#
#    .. hint:: Keep two clocks, one for the host and one for the GPU.


@exercise
def check_finish_time(finish_time):
    cases = [
        ([(20, 2, False)] * 3, 62, "A kernel cannot start before its launch has ended."),
        ([(20, 50, False)] * 3, 170, "The host launches the next kernel while this one runs."),
        ([(20, 50, True)] * 3, 210, "After a wait, the host's clock is that of the GPU."),
        ([(5, 90, False), (5, 1, True), (30, 4, False)], 130, "A wait covers earlier kernels too."),
    ]
    for operations, expected, hint in cases:
        expect(finish_time(operations), expected, given={"operations": operations}, hint=hint)


# %%


def finish_time(operations):
    raise NotImplementedError


check_finish_time(finish_time)

# %%
# .. solution::
#
#    With no waits, the total is close to the larger of the two sums. With a wait after every
#    kernel, it is both sums together.


def finish_time(operations):
    host = device = 0
    for launch, kernel, waits in operations:
        host += launch
        device = max(device, host) + kernel
        if waits:
            host = device
    return device


check_finish_time(finish_time)

# wrong: never overlaps, takes the larger sum, or ignores the waits
check_finish_time.assert_rejects(lambda ops: sum(launch + kernel for launch, kernel, _ in ops))
check_finish_time.assert_rejects(lambda ops: np.sum(ops, axis=0).max())
check_finish_time.assert_rejects(lambda ops: finish_time([(*op[:2], False) for op in ops]))

# %%
# .. exercise:: Make a loss capturable
#    :difficulty: medium
#    :minutes: 10
#
#    A loss averages over the valid steps of a batch, with ``values[valid].mean()``. Write
#    ``masked_mean(values, valid)``, which gives the same result and never waits for the device.
#    Both arguments have the shape ``[N]``, and at least one step is valid. The values of the other
#    steps may be NaN.


@exercise
def check_masked_mean(masked_mean):
    with device_guard() as device:
        values = torch.tensor([1.0, 2.0, 6.0, 9.0], device=device)
        valid = torch.tensor([True, True, True, False], device=device)
        given = "values = [1, 2, 6, 9], of which the first three are valid"
        with count_waits() as waits:
            mean = masked_mean(values, valid)
        hint = "Keep every shape independent of the values, and every number in a tensor."
        expect(len(waits), "0 waits", ok=not waits, given=given, hint=hint)
        expect(float(mean), 3.0, given=given, hint="Divide by the number of valid steps.")
        values[3] = torch.nan
        given = "the same, with NaN in place of the 9"
        expect(float(masked_mean(values, valid)), 3.0, given=given, hint="NaN times 0 is NaN.")


# %%


def masked_mean(values, valid):
    raise NotImplementedError


check_masked_mean(masked_mean)

# %%
# .. solution::
#
#    Every shape is now fixed, and the count of valid steps stays on the device.


def masked_mean(values, valid):
    return torch.where(valid, values, 0).sum() / valid.sum()


check_masked_mean(masked_mean)

# wrong: indexes with the mask, reads the count, divides by N, or multiplies by the mask
check_masked_mean.assert_rejects(lambda values, valid: values[valid].mean())
check_masked_mean.assert_rejects(lambda x, valid: x.where(valid, 0).sum() / valid.sum().item())
check_masked_mean.assert_rejects(lambda values, valid: values.where(valid, 0).mean())
check_masked_mean.assert_rejects(lambda values, valid: (values * valid).sum() / valid.sum())

# %%
# Further reading
# ---------------
# - NVIDIA's `checklist for CUDA graphs in PyTorch
#   <https://docs.nvidia.com/dl-cuda-graph/torch-cuda-graph/quick-checklist.html>`_ lists the
#   operations that synchronise, and the other conditions for capture.
# - `LeanRL <https://github.com/pytorch-labs/LeanRL>`_ applies CUDA graphs and ``torch.compile`` to
#   PPO, SAC and TD3, and reports what each gains.
# - `SEED RL <https://github.com/google-research/seed_rl>`_ (Espeholt et al., 2019) runs both
#   training and inference on the learner.
# - Next, :lesson:`environments_on_the_gpu` moves the environments to the GPU too.
