"""The rows of the two tables that ``benchmarks.gpu`` measures."""

from dataclasses import replace
from typing import Any

from benchmarks import envs, peers
from benchmarks.peers import Contender

Rows = dict[str, Contender]

#: Each run's title, algorithm, environment and settings.
SMALL_RUNS: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "ppo": ("PPO, CartPole", "PPO", envs.VECTOR_CARTPOLE, {}),
    "control": ("PPO, control preset, Pendulum", "PPO", "pendulum", {"preset": "control"}),
    "lstm": ("PPO, LSTM, CartPole", "PPO", envs.VECTOR_CARTPOLE, {"memory": "lstm"}),
    "impala": ("IMPALA, fixed_lag=1, CartPole", "IMPALA", envs.VECTOR_CARTPOLE, {"fixed_lag": 1}),
    "sac": ("SAC, Pendulum", "SAC", "pendulum", {}),
}
FRAME_SIZE = 84
EPOCHS = 4


def ours(title: str, algorithm: str, env: str, options: dict[str, Any]) -> Contender:
    # The warm-up leaves out the start of the workers, and the capture of the first graphs.
    settings = {"algorithm": algorithm, "env": env, "options": options, "warm_up_s": 1}
    return replace(peers.OURS, name=title, settings=settings)


def small(device: str) -> Rows:
    """Five runs with the default networks: on the CPU, eagerly on ``device``, and captured."""
    ways: dict[str, dict[str, Any]] = {
        "cpu": {"device": "cpu"},
        "eager": {"device": device, "capture": False},
        "captured": {"device": device},
    }
    return {
        f"{run}/{way}": ours(title, algorithm, env, options | where)
        for run, (title, algorithm, env, options) in SMALL_RUNS.items()
        for way, where in ways.items()
    }


def pong(device: str, smoke: bool = False) -> Rows:
    """Every trainer has the same emulators, network, batch, minibatches and epochs.

    The layouts are for 16 cores. A smoke run has the same code paths, with 4 environments.
    """
    n_envs = 4 if smoke else 128
    many, few = (1, 1) if smoke else (16, 4)
    threads = 2 if smoke else 8  # of each vector environment, where there are few workers
    batch_size = 16 if smoke else 4096
    minibatch_size = 8 if smoke else 512
    shared = {"env": "pong", "frame_size": FRAME_SIZE, "device": device}

    def rlfleet(title: str, workers: int, **more: Any) -> Contender:
        options = {
            "preset": "atari",
            "atari_frame_size": FRAME_SIZE,
            "image_encoder": "standard",
            "device": device,
            "batch_size": batch_size,
            "minibatch_size": minibatch_size,
            "epochs": EPOCHS,
            "workers": workers,
            "envs_per_worker": n_envs // workers,
        }
        return ours(title, "PPO", envs.VECTOR_PONG, options | more)

    def sample_factory(workers: int, env_threads: int) -> Contender:
        options = peers.SAMPLE_FACTORY_PONG.settings["options"] | {
            "rollout": batch_size // n_envs,
            "batch_size": minibatch_size,
            "num_batches_per_epoch": batch_size // minibatch_size,
            "num_epochs": EPOCHS,
            # A worker with several threads must not be held to its share of the cores.
            "set_workers_cpu_affinity": env_threads == 1,
        }
        layout = {"workers": workers, "n_envs": n_envs, "env_threads": env_threads}
        return replace(
            peers.SAMPLE_FACTORY_PONG,
            name=f"Sample Factory APPO, {workers} workers",
            settings={**shared, **layout, "options": options},
        )

    one_process = {**shared, "n_envs": n_envs, "env_threads": 2 * threads}
    sb3 = {
        **peers.SB3_PONG.settings,
        **one_process,
        "threads": 1,
        "n_steps": batch_size // n_envs,
        "ppo": {"batch_size": minibatch_size, "n_epochs": EPOCHS},
    }
    return {
        "rlfleet/cpu-workers": rlfleet(f"rlfleet PPO, {many} workers that act on the CPU", many),
        "rlfleet/gpu-workers": rlfleet(
            f"rlfleet PPO, {few} workers that act on the GPU",
            few,
            worker_device=device,
            env_kwargs={"num_threads": threads},
        ),
        "sample-factory/many-workers": sample_factory(many, 1),
        "sample-factory/few-workers": sample_factory(few, threads),
        "sb3": replace(peers.SB3_PONG, settings=sb3),
        "emulators": Contender("The emulators alone", "emulators", None, "ale_py", "", one_process),
    }
