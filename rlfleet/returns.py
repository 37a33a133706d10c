"""Targets and advantages, as pure functions of time-major tensors."""

import torch
from torch import Tensor


@torch.no_grad()
def vtrace(
    log_rhos: Tensor,
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: float,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace, from Espeholt et al. (2018), "IMPALA", arXiv 1802.01561.

    Args:
        log_rhos: ``[T, B]``. Log-probability of each action under the policy being learned,
            minus that under the policy that acted.
        rewards: ``[T, B]``.
        values: ``[T, B]``. Value of the observation that step ``t`` acted on.
        next_values: ``[T, B]``. Value of the observation that step ``t`` produced. At the end
            of an episode that is the final observation, never the one after the reset.
        terminated: ``[T, B]``. The episode ended, and nothing follows.
        truncated: ``[T, B]``. The episode was cut short, so the step bootstraps.
        gamma: The discount.
        rho_clip: Cap on the importance ratio of each TD error. It decides which policy's value
            the targets converge to.
        c_clip: Cap on the ratio that carries errors back in time. It decides the variance.

    Returns:
        ``(targets, advantages)``, each ``[T, B]``, with no gradient. The advantages are
        already weighted by the clipped ratio.
    """
    log_rhos, rewards, values, next_values, terminated, truncated = _checked(
        log_rhos=log_rhos,
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
    )
    _check_fraction(gamma=gamma)
    if not (rho_clip >= 0 and c_clip >= 0):
        raise ValueError(f"rho_clip and c_clip cannot be negative, got {rho_clip} and {c_clip}.")
    ratios = log_rhos.exp()
    rhos = ratios.clamp(max=rho_clip)
    cs = ratios.clamp(max=c_clip)
    errors, carry = _one_step(rewards, values, next_values, terminated, truncated, gamma)
    # v_t - V_t = rho_t * error_t + gamma * c_t * (v_{t+1} - V_{t+1})
    corrections = _sum_backwards(rhos * errors, carry * cs)
    # The advantage looks one step ahead, to the target v_{t+1} in place of V_{t+1}.
    ahead = torch.cat([corrections[1:], torch.zeros_like(corrections[:1])])
    return values + corrections, rhos * (errors + carry * ahead)


@torch.no_grad()
def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: float,
    lam: float,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation, from Schulman et al. (2015), arXiv 1506.02438.

    The tensors are ``[T, B]``, and mean what they do in :func:`vtrace`. ``lam`` runs from 0,
    which gives the one-step TD error, to 1, which gives the Monte Carlo return.

    Returns:
        ``(targets, advantages)``, each ``[T, B]``, with no gradient.
    """
    rewards, values, next_values, terminated, truncated = _checked(
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
    )
    _check_fraction(gamma=gamma, lam=lam)
    errors, carry = _one_step(rewards, values, next_values, terminated, truncated, gamma)
    advantages = _sum_backwards(errors, carry * lam)
    return values + advantages, advantages


def _one_step(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
) -> tuple[Tensor, Tensor]:
    """Return each step's TD error, and the fraction of the next step's error that reaches it."""
    # Only termination stops the bootstrap, but either kind of ending stops the trace.
    errors = rewards + gamma * next_values.masked_fill(terminated.bool(), 0) - values
    continues = torch.logical_or(terminated, truncated).logical_not()
    return errors, gamma * continues.to(errors.dtype)


def _sum_backwards(terms: Tensor, carry: Tensor) -> Tensor:
    """``out[t] = terms[t] + carry[t] * out[t + 1]``."""
    sums = list(terms.unbind())
    carries = carry.unbind()
    for t in reversed(range(len(sums) - 1)):
        sums[t] = torch.addcmul(sums[t], carries[t], sums[t + 1])
    return torch.stack(sums)


def _checked(**arrays: Tensor) -> list[Tensor]:
    # Broadcasting would turn a stray [T, B, 1] into wrong numbers with no error.
    tensors = [x if isinstance(x, Tensor) else torch.as_tensor(x) for x in arrays.values()]
    shape = tensors[0].shape
    if len(shape) != 2 or shape[0] == 0 or any(tensor.shape != shape for tensor in tensors):
        found = ", ".join(f"{n} {list(t.shape)}" for n, t in zip(arrays, tensors, strict=True))
        raise ValueError(f"Every tensor must have the same shape [T, B], with T >= 1. Got {found}.")
    return tensors


def _check_fraction(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 <= number <= 1:
            raise ValueError(f"{name} is {number}, but it must be between 0 and 1.")
