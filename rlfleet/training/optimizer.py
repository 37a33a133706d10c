"""The default optimiser."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam

Groups = list[dict[str, Any]]

ADAM_STATE = "exp_avg", "exp_avg_sq", "step"


class StepControls(NamedTuple):
    """Scalar tensors that steer a step on the device, so that the host need not wait for it.

    Attributes:
        learning_rates: One for each parameter group.
        divisor: The gradients are divided by this, which clips them.
        skip: 1.0 to change nothing, or 0.0 to take the step.
    """

    learning_rates: Sequence[Tensor]
    divisor: Tensor
    skip: Tensor


class QuickAdam(Optimizer):
    """Adam with a quick start. Schedulers and hooks work with it as with ``torch.optim.Adam``.

    That class imports torch's compiler, which takes about as long as learning CartPole. This one
    overrides the two methods that cause the import, and calls the same fused kernel.
    """

    def __init__(self, groups: Groups) -> None:
        defaults = {"betas": (0.9, 0.999), "eps": 1e-5, "weight_decay": 0.0, "fused": True}
        super().__init__(groups, defaults | {"amsgrad": False, "maximize": False})

    def add_param_group(self, group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | group)

    @torch.no_grad()
    def step(self, controls: StepControls | None = None) -> None:  # type: ignore[override]
        for i, group in enumerate(self.param_groups):
            used = [p for p in group["params"] if p.grad is not None]
            states = [self.state[p] or self._first_state(p) for p in used]
            means, squares, steps = ([state[key] for state in states] for key in ADAM_STATE)
            options = {k: group[k] for k in ("lr", *self.defaults) if k != "betas"}
            options["beta1"], options["beta2"] = group["betas"]
            if controls:
                options["lr"] = controls.learning_rates[i]
                options["grad_scale"] = controls.divisor
                options["found_inf"] = controls.skip
            adam(used, [p.grad for p in used], means, squares, [], steps, **options)

    def _first_state(self, p: Tensor) -> dict[str, Tensor]:
        zeros = torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device)
        self.state[p] = dict(zip(ADAM_STATE, zeros, strict=True))
        return self.state[p]
