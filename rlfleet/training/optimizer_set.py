"""A learner's optimisers: making them, applying settings to them, and saving their state."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rlfleet.errors import BadInput
from rlfleet.nested import is_plain
from rlfleet.training.optimizer import Groups, QuickAdam

OptimizerFactory = Callable[[Groups], Optimizer]
#: For each group of parameters, by its name: the hyperparameters that the run's settings decide.
Hyperparameters = Mapping[str, Mapping[str, Any]]


class OptimizerSet(dict[str, Optimizer]):
    """The optimisers by name. The main one has the name ``""``.

    Args:
        group_of: From a parameter's name to its key in ``hyperparameters``.
        factory: The user's ``optimizer=``, or ``None`` for the default Adam.
        separate: The submodules or parameters that each have an optimiser of their own.
    """

    def __init__(
        self,
        network: nn.Module,
        group_of: Callable[[str], str],
        hyperparameters: Hyperparameters,
        factory: OptimizerFactory | None = None,
        separate: Sequence[str] = (),
    ) -> None:
        self.factory = factory
        self.applied = hyperparameters
        self.names: dict[Tensor, str] = {p: name for name, p in network.named_parameters()}
        self.kinds = {p: group_of(name) for p, name in self.names.items()}
        if not any(p.requires_grad for p in self.names):
            raise BadInput("The model has no parameters to train.")
        # Frozen parameters go into the optimisers too, so that they can be unfrozen later.
        groups: dict[str, dict[str, list[Tensor]]] = {}
        for p, name in self.names.items():
            p.data = p.data.contiguous()  # the fused kernel takes no other layout
            owner = next((part for part in separate if f"{name}.".startswith(f"{part}.")), "")
            groups.setdefault(owner, {}).setdefault(self.kinds[p], []).append(p)
        for owner, members in groups.items():
            own = [{"params": members[k], **v} for k, v in hyperparameters.items() if k in members]
            self[owner] = _build_own(factory, own) if factory else QuickAdam(own)
        self.unedited = self.editable()

    def groups(self) -> Groups:
        return [group for optimizer in self.values() for group in optimizer.param_groups]

    def configure(self, hyperparameters: Hyperparameters) -> None:
        """Apply the settings that have changed. What the user or a scheduler set stays as it is."""
        for i, group in enumerate(self.groups()):
            kind = self.kinds[group["params"][0]]
            for key, value in hyperparameters[kind].items():
                if value != self.applied[kind][key]:
                    if self.factory and key != "lr":
                        raise BadInput(
                            "momentum and adam_epsilon apply only to the default optimiser. Set "
                            "them back, and edit algo.learner.optimizer.param_groups instead."
                        )
                    group[key] = self.unedited[i, key] = value
        self.applied = hyperparameters

    def editable(self) -> dict[tuple[Any, str], Any]:
        """What a user can change in place: each group's hyperparameters, and what is trainable."""
        found: dict[Any, Any] = {("trainable", n): p.requires_grad for p, n in self.names.items()}
        for i, group in enumerate(self.groups()):
            found |= {(i, key): value for key, value in group.items() if is_plain(value)}
        return found

    def state_dict(self) -> dict[str, Any]:
        states = (item for optimizer in self.values() for item in optimizer.state.items())
        pairs = {key: (self.unedited.get(key), now) for key, now in self.editable().items()}
        return {
            "class": self._class_name(),
            "moments": {self.names[p]: state for p, state in states if p in self.names},
            "edits": {key: pair for key, pair in pairs.items() if pair[0] != pair[1]},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["class"] != self._class_name():
            raise BadInput(
                f"This run's optimizer was {state['class'] or 'the default'}, and a checkpoint "
                "holds no code. Pass the same one as optimizer=... or --optimizer, not "
                f"{self._class_name() or 'the default'}. To change it, start a new run with "
                "init_from."
            )
        # An edit gives way if the value that it replaced has changed, as in restore(path, lr=...).
        edits = {k: new for k, (old, new) in state["edits"].items() if self.unedited.get(k) == old}
        values = self.unedited | edits
        for i, group in enumerate(self.groups()):
            group.update({key[1]: value for key, value in values.items() if key[0] == i})
        for optimizer in self.values():
            for group in optimizer.param_groups:
                for p in group["params"]:
                    p.requires_grad_(values["trainable", self.names[p]])
                    for key, value in state["moments"].get(self.names[p], {}).items():
                        optimizer.state[p][key] = _placed(value, key, p, group)

    def _class_name(self) -> str | None:
        return type(self.get("") or next(iter(self.values()))).__name__ if self.factory else None


def _placed(value: Any, key: str, parameter: Tensor, group: Mapping[str, Any]) -> Any:
    """A copy of a part of the state. Unless it fuses kernels, torch counts steps on the CPU."""
    if not isinstance(value, Tensor):
        return value
    on_cpu = key == "step" and not (group.get("fused") or group.get("capturable"))
    return value.to("cpu" if on_cpu else parameter.device, copy=True)


def _build_own(factory: OptimizerFactory, groups: Groups) -> Optimizer:
    """Call a user's function, and check that the learner can use the optimiser that it returns."""
    wanted = "optimizer must be a function from parameter groups to a torch.optim optimiser"
    try:
        made = factory([{"params": group["params"], "lr": group["lr"]} for group in groups])
    except (TypeError, ValueError) as error:
        raise BadInput(
            f"{wanted}, such as torch.optim.RMSprop. Calling it raised {error!r}."
        ) from error
    if not isinstance(made, Optimizer) or isinstance(
        made, torch.optim.LBFGS | torch.optim.SparseAdam
    ):
        raise BadInput(
            f"{wanted} that needs one dense gradient for each step. This one returned a "
            f"{type(made).__name__}."
        )
    # The groups' own learning rates would silently override one that the optimiser was given.
    given = made.defaults.get("lr")
    unset = getattr(inspect.signature(type(made)).parameters.get("lr"), "default", given)
    if given is not unset and all(g.get("initial_lr", g["lr"]) != given for g in made.param_groups):
        raise BadInput(
            f"The optimizer was given lr={given}, but its parameter groups already hold the run's "
            f"learning rate. Pass lr={given} to the algorithm instead."
        )
    return made
