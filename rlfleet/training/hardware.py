"""What this process may use: its device, its CPUs and its memory."""

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import nn

from rlfleet import cuda
from rlfleet.cuda import STAND_IN, guarded
from rlfleet.errors import BadInput, nearest

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def resolve_device(name: str, setting: str = "device") -> torch.device:
    """The device that ``name`` means on this machine, or an error if it is not there."""
    present = {"cpu": 1}
    if name != "cpu":  # asking takes time, and initialises CUDA
        present["mps"] = int(torch.backends.mps.is_available())
        present["cuda"] = cuda.device_count()
    if name == "auto":
        name = next(kind for kind in ("cuda", "mps", "cpu") if present[kind])
    if name == STAND_IN.type:
        if guarded.get():
            return STAND_IN
        raise BadInput(
            f"{setting}='meta' holds no values, and works only inside "
            "rlfleet.testing.device_guard(). Use 'cpu', or 'auto' for the best one there is."
        )
    kind, _, index = name.partition(":")
    if kind not in present or not (name == kind or index.isdecimal()):
        meant = "cuda" if kind.lower() == "gpu" else name  # by spelling, "cpu" would be nearer
        raise BadInput(f"{setting} cannot be {name!r}. {nearest(meant, [*present, 'auto'])}")
    if int(index or 0) >= present[kind]:
        raise BadInput(
            f"{setting} is {name!r}, but torch {torch.__version__} finds {present[kind]} {kind} "
            f"devices here. Use {setting}='cpu', or 'auto' for the best one there is."
        )
    return torch.device(kind, int(index)) if index else torch.device(kind)


@functools.cache
def usable_cpus() -> int:
    """The CPUs that this process may use, under ``taskset`` and a container's CPU quota."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = [max(1, int(quota) // int(period)) for quota, period in _cgroup_limits("cpu.max")]
    return min([count, *quotas])


def default_threads(network: nn.Module, busy_cpus: int, learners: int) -> int:
    """One thread, unless the network is large enough to gain from the CPUs that workers leave.

    Torch's threads wait for each other after every operation. When another program takes a CPU
    from one of them, that wait lasts milliseconds, so short operations become many times slower.
    """
    size = sum(parameter.numel() for parameter in network.parameters())
    has_convolution = any(isinstance(module, nn.Conv2d) for module in network.modules())
    if size < (1e6 if has_convolution else 1e7):
        return 1
    return max(1, (usable_cpus() - busy_cpus) // learners)


def memory_limits(held: int = 0) -> Iterator[tuple[int, str]]:
    """Each bound on the bytes that a run which has ``held`` some can get, with its description."""
    yield psutil.virtual_memory().total, "this machine has"
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            cap, _ = process.rlimit(kind)
            if cap != psutil.RLIM_INFINITY:
                yield cap - taken + held, "this process's memory cap (ulimit) leaves"
    for (limit,) in (
        *_cgroup_limits("memory.max"),
        *_cgroup_limits("memory.limit_in_bytes", "memory"),
    ):
        yield int(limit), "this container or job is limited to"


def _cgroup_limits(name: str, controller: str = "") -> Iterator[list[str]]:
    """The words in each file ``name`` that sets a limit, in our control group or one above it."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.is_file() else []
    for group in {Path(line.split(":", 2)[2].lstrip("/")) for line in lines}:
        for folder in (group, *group.parents):
            file = CGROUPS / controller / folder / name
            words = file.read_text().split() if file.is_file() else []
            if words and words[0].isdigit():
                yield words
