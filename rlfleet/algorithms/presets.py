"""One set of hyperparameters for each algorithm and family of tasks.

``control`` is for small vectors of sensor readings, ``pixels`` for small games on a screen,
``atari`` for ale-py's games, and IMPALA's ``memory`` for recurrent networks.
"""

from typing import Any

Presets = dict[str, dict[str, Any]]

_CONTROL = {
    "normalize_obs": True,
    "gamma": 0.995,
    "lr": 6e-4,
    "lr_schedule": "linear",
    "critic_lr_ratio": 2.0,
    "entropy_coef": 0.0,
    "batch_size": 2048,
}
# Environment steps are cheap compared with updates here. Without a large entropy bonus, the policy
# converges to the first strategy that it finds.
_PIXELS = {
    "envs_per_worker": 32,
    "gamma": 0.99,
    "lr": 2e-3,
    "lr_schedule": "linear",
    "critic_lr_ratio": 1.0,
    "entropy_coef": 0.1,
    "batch_size": 2048,
}
# Frames are half the usual width and height, and the network is small, so that a CPU is enough.
_ATARI = {
    "atari_frame_size": 42,
    "share_frames": True,
    "clip_rewards": True,
    "image_encoder": "compact",
    "envs_per_worker": 16,
    "gamma": 0.99,
    "lr": 1e-3,
    "lr_schedule": "linear",
    "critic_lr_ratio": 1.0,
    "entropy_coef": 0.01,
    # The actor and the critic share the encoder, and the critic's gradient is the less noisy one.
    "value_coef": 2.0,
    "batch_size": 2048,
}
# The clip chooses APPO's loss, which allows several updates from each batch.
_APPO = {"clip": 0.2, "momentum": 0.9, "settle_below": 0.0, "batches_per_iteration": 1}

PPO: Presets = {
    "control": _CONTROL | {"minibatch_size": 256, "epochs": 8, "lam": 0.95, "fixed_lag": 1},
    "pixels": _PIXELS | {"minibatch_size": 512, "epochs": 2, "lam": 0.8},
    "atari": _ATARI | {"minibatch_size": 256, "epochs": 3, "lam": 0.85, "fixed_lag": 1},
}
IMPALA: Presets = {
    "control": _CONTROL
    | _APPO
    | {"fragment_length": 128, "queued_batches": 0, "epochs": 6, "minibatches": 8}
    # With a longer horizon, a hopper finds that standing still pays better than trying to hop.
    | {"gamma": 0.992, "rho_clip": 2.0},
    # c_clip shortens the trace, as PPO's lam does.
    "pixels": _PIXELS | _APPO | {"fragment_length": 32, "minibatches": 4, "c_clip": 0.8},
    "atari": _ATARI
    | _APPO
    | {"fragment_length": 64, "queued_batches": 0, "epochs": 3, "minibatches": 8, "c_clip": 0.85},
    # A recurrent network processes a fragment's steps one after another, so short and wide
    # fragments cost less. With a single unclipped pass, its return oscillates widely.
    "memory": _APPO
    | {"envs_per_worker": 32, "fragment_length": 16, "batch_size": 1024, "queued_batches": 0}
    | {"epochs": 3, "minibatches": 2, "gamma": 0.99, "c_clip": 0.9, "critic_lr_ratio": 3.0},
}
