"""Starting a run's rollout workers."""

from typing import Any

from rlfleet.training.core import WORKER, AlgorithmCore
from rlfleet.training.hardware import resolve_device
from rlfleet.training.operations.env_calls import EnvCalls
from rlfleet.training.operations.processes import RunProcesses
from rlfleet.workers.pool import Pool


def start(core: AlgorithmCore, processes: RunProcesses, calls: EnvCalls) -> Pool:
    make = core.worker_factory()
    release = core.source.release
    seed = core.seed_for(WORKER)
    # Workers that act on the CPU must not unpickle anything that imports torch.
    move = None if core.config.worker_device == "cpu" else _move_policy
    placement = core.config.worker_device, core.config.capture

    def make_worker(index: int, generation: int) -> Any:
        worker = make(index, (*seed, index, generation))
        release()  # a subclass's own worker may have no use for the trial's simulator
        if move:
            move(worker, *placement)
        return calls.repeat_in(worker)

    return processes.share("worker", make_worker, core.config.workers)


def _move_policy(worker: Any, device: str, capture: bool | None) -> None:
    from rlfleet.models.device_forward import move_actor

    move_actor(worker.policy.actor, resolve_device(device, "worker_device"), capture)
