"""Target networks: slowly moving copies of a network, from which value targets are computed."""

import copy
from typing import TypeVar

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

M = TypeVar("M", bound=nn.Module)


def target_copy(network: M) -> M:
    return copy.deepcopy(network).requires_grad_(False).eval()


@torch.no_grad()
def follow(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Move ``target`` the fraction ``tau`` of the way to ``network`` (Polyak averaging)."""
    average = get_ema_multi_avg_fn(decay=1 - tau)  # one kernel for all the parameters
    average(list(target.parameters()), list(network.parameters()), None)
    for kept, fresh in zip(target.buffers(), network.buffers(), strict=True):
        kept.copy_(fresh)
