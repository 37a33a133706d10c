"""What copies, kernel launches and batches cost on a GPU, for the lessons about GPUs.

:func:`measure` times this machine's GPU, and :func:`stored` returns a run on an H100. Every time is
a median, in microseconds. ``python -m benchmarks.gpu_measure`` writes the stored file.
"""

import datetime
import importlib.resources
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Call = Callable[[], object]
Device = torch.device | str
Row = dict[str, Any]

_LANES = {"host": ("cuda_runtime", "cuda_driver"), "gpu": ("kernel", "gpu_memcpy", "gpu_memset")}


def stored() -> Row:
    """Return the stored run: one NVIDIA H100, beside one thread of an Intel Xeon."""
    return json.loads(importlib.resources.files(__package__).joinpath("h100.json").read_text())


def microseconds(function: Call, device: Device, budget: float = 0.15) -> float:
    """Return the median time of a call, with the wait for ``device``. The first call is left out.

    It makes at least four calls, and goes on for ``budget`` seconds.
    """
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < 4 or time.perf_counter() < deadline:
        began = time.perf_counter()
        function()
        if torch.device(device).type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return round(statistics.median(times[1:]) * 1e6, 1)


def capture(function: Call, warm_ups: int = 3) -> Call:
    """Call ``function`` ``warm_ups`` times, and return a function that replays its CUDA graph.

    Keep ``function`` for as long as you replay it, because the graph does not own its inputs.
    """
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(warm_ups):
            function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph.replay


def mlp() -> nn.Module:
    """Return a network for CartPole. Its outputs are two logits and a value."""
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)
    )


def dqn_network() -> nn.Module:
    """Return DQN's convolutional network for Atari. Its outputs are six logits and a value."""
    return nn.Sequential(
        nn.Conv2d(4, 32, 8, 4),
        nn.ReLU(),
        nn.Conv2d(32, 64, 4, 2),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(3136, 512),
        nn.ReLU(),
        nn.Linear(512, 7),
    )


class _Workload(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # The shape of one observation.
    dtype: torch.dtype
    batches: list[int]


_WORKLOADS = {
    "mlp": _Workload(mlp, (4,), torch.float32, [4**power for power in range(9)]),
    "dqn": _Workload(dqn_network, (4, 84, 84), torch.uint8, [4**power for power in range(6)]),
}


def ppo_loss(
    outputs: Tensor, actions: Tensor, old_log_probs: Tensor, advantages: Tensor, targets: Tensor
) -> Tensor:
    """Return PPO's loss. ``outputs`` is ``[N, actions + 1]``, and the others are ``[N]``."""
    log_probs = outputs[:, :-1].log_softmax(1)
    values = outputs[:, -1]
    ratios = (log_probs.gather(1, actions[:, None])[:, 0] - old_log_probs).exp()
    objective = torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
    entropy = -(log_probs.exp() * log_probs).sum(1).mean()
    return 0.5 * (values - targets).square().mean() - objective - 0.01 * entropy


def ppo_update(network: nn.Module, lr: float) -> Callable[..., None]:
    """Return a function that takes one step of Adam on :func:`ppo_loss`, with gradient clipping.

    Its arguments are the observations, and then the last four arguments of the loss.
    """
    on_gpu = next(network.parameters()).device.type != "cpu"
    optimizer = torch.optim.Adam(network.parameters(), lr, fused=True, capturable=on_gpu)

    def update(observations: Tensor, *rest: Tensor) -> None:
        optimizer.zero_grad()
        ppo_loss(network(observations.float()), *rest).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()

    return update


def random_update(network: str, batch: int, device: Device) -> Call:
    """Return one update of ``"mlp"`` or ``"dqn"``, on a random batch that is on ``device``."""
    workload = _WORKLOADS[network]
    update = ppo_update(workload.build().to(device), lr=1e-4)
    numbers = torch.randn(3, batch, device=device)
    observations = (2 * torch.rand(batch, *workload.shape, device=device)).to(workload.dtype)
    actions = torch.randint(2, (batch,), device=device)
    return lambda: update(observations, actions, *numbers)


def _time_copy(size: int) -> Row:
    target = torch.empty(size, dtype=torch.uint8, device="cuda")

    def timed(pinned: bool) -> float:
        source = torch.ones(size, dtype=torch.uint8, pin_memory=pinned)
        return microseconds(lambda: target.copy_(source, non_blocking=True), "cuda")

    return {"bytes": size, "pageable": timed(False), "pinned": timed(True)}


def _time_three_ways(on_cpu: Call, on_gpu: Call) -> Row:
    replay = capture(on_gpu)
    return {
        "cpu": microseconds(on_cpu, "cpu"),
        "eager": microseconds(on_gpu, "cuda"),
        "graph": microseconds(replay, "cuda"),
    }


def _time_inference(network: str, batch: int) -> Row:
    """Time the way from observations in host memory to actions in host memory."""
    workload = _WORKLOADS[network]
    observations = torch.ones(batch, *workload.shape, dtype=workload.dtype, pin_memory=True)
    actions = torch.zeros(batch, dtype=torch.int64, pin_memory=True)

    def acting_on(device: Device) -> Call:
        policy = workload.build().to(device)

        @torch.no_grad()
        def act() -> None:
            inputs = observations.to(device, non_blocking=True).float()
            actions.copy_(policy(inputs).argmax(1), non_blocking=True)

        return act

    times = _time_three_ways(acting_on("cpu"), acting_on("cuda"))
    return {"network": network, "batch": batch} | times


def _time_update(network: str, batch: int) -> Row:
    updates = [random_update(network, batch, device) for device in ("cpu", "cuda")]
    return {"network": network, "batch": batch} | _time_three_ways(*updates)


def _trace(function: Call) -> Row:
    """Return the host's CUDA calls and the GPU's kernels, each as ``[name, start, duration]``."""
    function()
    with torch.profiler.profile() as profiler:
        function()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = [event for event in json.loads(path.read_text())["traceEvents"] if "dur" in event]
    first = min((event["ts"] for event in events if event.get("cat") in _LANES["host"]), default=0)
    return {
        lane: [
            [event["name"][:40], round(event["ts"] - first, 1), round(event["dur"], 1)]
            for event in events
            if event.get("cat") in categories
        ]
        for lane, categories in _LANES.items()
    }


def measure() -> Row:
    """Time copies, inference and updates on this machine's GPU, and trace one small update.

    It needs CUDA. The CPU's times use as many threads as torch is set to use.
    """
    sizes = [(name, batch) for name, workload in _WORKLOADS.items() for batch in workload.batches]
    update = random_update("mlp", 256, "cuda")
    return {
        "date": str(datetime.date.today()),
        "torch": str(torch.__version__),
        "gpu": torch.cuda.get_device_name(),
        "transfers": [_time_copy(4**power) for power in range(5, 15)],
        "inference": [_time_inference(*size) for size in sizes],
        "updates": [_time_update(*size) for size in sizes],
        # The traces come last, so that the profiler cannot slow any timing.
        "traces": {"eager": _trace(update), "graph": _trace(capture(update))},
    }
