"""APPO, or asynchronous PPO: IMPALA's workers and V-trace, with PPO's clipped loss.

The clip keeps the policy near to where it was, so the learner can make several passes over each
batch. ``IMPALA`` trains in this way when it is given a ``clip``, as it is by all of its presets.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlfleet.algorithms.policy_gradient import clipped_surrogate
from rlfleet.experience.minibatches import columns, single_steps
from rlfleet.experience.steps import Steps


def prepare(algo: Any, batch: Steps) -> Steps:
    """Fix a batch's targets for all the passes. Consecutive steps are correlated, so part them."""
    batch = with_fixed_targets(algo, batch)
    return batch if algo.network.recurrent else single_steps(batch)


@torch.no_grad()
def with_fixed_targets(algo: Any, batch: Steps) -> Steps:
    """Apply V-trace once, from the workers' policy to the learner's present one.

    The clip is then measured from that present policy. A clip around the workers' older policy
    would pull each update back towards where the previous one began.
    """
    order = algo.to_device(np.arange(batch.rewards.shape[1]))
    pieces = map(algo.network_outputs, columns(batch, order, algo.config.minibatches))
    log_probs, _, values = (torch.cat(parts, 1) for parts in zip(*pieces, strict=True))
    fixed = algo.vtrace_targets(batch, log_probs - batch.log_probs, values)
    return batch._replace(log_probs=log_probs, extras=batch.extras | {"vtrace": fixed})


def loss(algo: Any, batch: Steps) -> dict[str, Tensor]:
    if "vtrace" not in batch.extras:  # a subclass has passed a batch as it came
        batch = with_fixed_targets(algo, batch)
    targets, advantages = batch.extras["vtrace"]
    log_probs, entropies, values = algo.network_outputs(batch, bootstrap=False)
    log_ratios = log_probs - batch.log_probs
    objective = clipped_surrogate(log_ratios, advantages, algo.config.clip)
    return algo.mean_losses(batch.valid, objective, values, targets, entropies, log_ratios)
