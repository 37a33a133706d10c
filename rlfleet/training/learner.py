"""The learner: the network on its device, and the gradient step."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rlfleet.errors import BadInput, NotFinite
from rlfleet.models.forward import Weights
from rlfleet.training.optimizer import StepControls
from rlfleet.training.optimizer_set import OptimizerSet
from rlfleet.training.team import Team

Losses = Mapping[str, Any]


class Deferred(MutableMapping[str, Any]):
    """The losses ``function(batch)``, which are computed only when something reads them.

    Given this, ``update`` may replay the whole update as a CUDA graph, and not call ``function``.
    An override of ``update`` can still treat it as the dict of losses.
    """

    def __init__(self, function: Callable[[Any], Losses], batch: Any) -> None:
        self.function = function
        self.batch = batch
        self.was_read = False

    @functools.cached_property
    def _losses(self) -> dict[str, Any]:
        self.was_read = True
        return dict(self.function(self.batch))

    def __getitem__(self, name: str) -> Any:
        return self._losses[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._losses[name] = value

    def __delitem__(self, name: str) -> None:
        del self._losses[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._losses)

    def __len__(self) -> int:
        return len(self._losses)

    def __or__(self, other: Losses) -> dict[str, Any]:
        return {**self, **other}


class Report(NamedTuple):
    """Named numbers that are still on the device, and the learner's version when they were made."""

    names: list[str]
    values: Tensor
    version: int
    known: dict[str, float] = {}  # further numbers, which the host already has


class Learner:
    """Takes gradient steps with clipped gradients, by default with Adam.

    Attributes:
        version: The number of gradient steps so far.
        optimizer: The default Adam, or what ``optimizer=`` made. You may edit its
            ``param_groups``, or attach a ``torch.optim.lr_scheduler`` to it.
        optimizers: All of them by name, if the algorithm has ``separate_optimizers``. The main
            one has the name ``""``.
    """

    def __init__(
        self, network: nn.Module, device: torch.device, optimizers: OptimizerSet, team: Team
    ) -> None:
        self.network = network
        self.device = device
        self.optimizers = optimizers
        self.optimizer: Optimizer = optimizers.get("") or next(iter(optimizers.values()))
        self.team = team
        # If the state dict is just the parameters, there is no need to build it for each snapshot.
        named = dict(network.named_parameters())
        self.only_parameters = named if list(named) == list(network.state_dict()) else None
        self.version = 0
        self.lr_factor = 1.0
        self.max_grad_norm = math.inf
        self.reports: list[Report] = []
        # This is NaN from the first update that is not finite until the reports are read.
        self.poison = torch.zeros((), device=device)
        # Only the default Adam can clip and skip a step by itself, and not on Apple's GPUs.
        self.steps_on_device = not optimizers.factory and device.type != "mps"

    def update(self, losses: Losses, owner: str = "") -> None:
        """Take one step of the optimiser ``owner`` on ``losses["total"]``."""
        if isinstance(losses, Deferred) and not losses.was_read:
            losses = losses.function(losses.batch)
        names, values = self.backward(losses, owner)
        self.step(values, owner)
        self.reports.append(Report(names, values, self.version))
        self.version += 1

    def backward(self, losses: Losses, owner: str) -> tuple[list[str], Tensor]:
        """Compute the gradients. Return the losses' names and values, and last the gradient's norm.

        Parameters that are frozen, or that the loss does not depend on, get no gradient.
        """
        if not isinstance(losses, Mapping) or "total" not in losses:
            raise BadInput(
                'update takes a dict of scalar tensors, and minimises the one named "total". It '
                "also takes Deferred(loss_function, batch), where the function returns that dict."
            )
        scalars = [
            x if type(x) is Tensor and not x.ndim else self._scalar(x) for x in losses.values()
        ]
        parameters = [p for group in self.optimizers[owner].param_groups for p in group["params"]]
        for p in parameters:
            p.grad = None
        trainable = [p for p in parameters if p.requires_grad]
        if not trainable:
            raise BadInput("Every parameter is frozen, so there is nothing to train.")
        losses["total"].backward(inputs=trainable)
        names = [f"{owner}/{name}" if owner else name for name in (*losses, "grad_norm")]
        with torch.no_grad():
            scalars = self.team.average_gradients(trainable, scalars)
            gradient = torch.cat([p.grad.ravel() for p in trainable if p.grad is not None])
            return names, torch.stack([*scalars, torch.linalg.vector_norm(gradient)]).float()

    def step(self, values: Tensor, owner: str) -> None:
        """Clip the gradients and step, unless these or any earlier ``values`` were not finite."""
        optimizer: Any = self.optimizers[owner]
        groups = optimizer.param_groups
        self.poison += (0 * values).sum()  # zero times infinity is NaN too
        divisor = (values[-1] / self.max_grad_norm).clamp(min=1)
        if self.steps_on_device:
            rates = [self.variable(lambda g=g: g["lr"] * self.lr_factor) for g in groups]
            controls = [StepControls(rates, divisor, self.poison.isnan().float())]
        elif self.poison.isnan():
            return
        else:
            controls = []
            for p in (p for group in groups for p in group["params"] if p.grad is not None):
                p.grad /= divisor
        # Our factor applies during the step only, so that it combines with the user's scheduler.
        unscaled = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * self.lr_factor
        try:
            optimizer.step(*controls)
        finally:
            for group, lr in zip(groups, unscaled, strict=True):
                group["lr"] = lr

    def variable(self, read: Callable[..., float]) -> Tensor:
        """``read()`` as a tensor on the device. A captured update reads it before each replay."""
        return torch.full((), read(), dtype=torch.float32, device=self.device)

    def report(self, names: list[str], values: Tensor) -> None:
        """Add numbers from outside any loss to this iteration's result."""
        self.reports.append(Report(names, values, self.version))

    def read_reports(self) -> list[dict[str, float]]:
        """Fetch the reports from the device in one transfer, and raise if one is not finite."""
        reports = self.reports
        self.reports = []
        if not reports:
            return []
        numbers = iter(torch.cat([report.values for report in reports]).cpu().tolist())
        rows = [dict(zip(r.names, numbers, strict=False)) | r.known for r in reports]
        for report, row in zip(reports, rows, strict=True):
            if bad := {name: value for name, value in row.items() if not math.isfinite(value)}:
                self.version = report.version  # this update and all later ones were skipped
                self.poison.zero_()
                raise NotFinite(
                    f"The loss is NaN or infinite at update {self.version + 1}: {bad}. The weights "
                    "are unchanged. Check the model, the learning rate and the size of the inputs."
                )
        return rows

    def weights(self, copy: bool = True) -> Weights:
        """The network's ``state_dict`` in NumPy, which any worker can read.

        Without ``copy``, the arrays may share their memory with the network.
        """
        state = self.only_parameters or self.network.state_dict()
        # NumPy has no bfloat16, and float32 holds it exactly.
        tensors = {
            name: w.detach().float() if w.dtype == torch.bfloat16 else w.detach()
            for name, w in state.items()
        }
        if self.device.type == "cpu":
            return {name: w.numpy().copy() if copy else w.numpy() for name, w in tensors.items()}
        # Each transfer waits for the device, so the tensors of each type go together.
        arrays: dict[str, np.ndarray] = {}
        for dtype in {w.dtype for w in tensors.values()}:
            alike = {name: w for name, w in tensors.items() if w.dtype == dtype}
            flat = torch.cat([w.reshape(-1) for w in alike.values()]).cpu()
            parts = zip(alike, flat.split([w.numel() for w in alike.values()]), strict=True)
            arrays |= {name: part.view(alike[name].shape).numpy() for name, part in parts}
        return {name: arrays[name] for name in state}

    def state_dict(self) -> dict[str, Any]:
        """The number of updates, each parameter's optimiser state, and the user's edits."""
        return {"updates": self.version, **self.optimizers.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take what ``state_dict`` returned. A parameter that has no saved state starts afresh."""
        self.optimizers.load_state_dict(state)
        self.version = state["updates"]

    def _scalar(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.full((), float(value), device=self.device)
        if value.numel() != 1:
            raise BadInput(f"A loss has the shape {list(value.shape)}. Take its mean.")
        return value.reshape(())
