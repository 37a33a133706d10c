"""What a checkpoint holds: converting a run's parts to and from tensors and plain data."""

import logging
import secrets
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlfleet.envs import spaces
from rlfleet.envs.source import EnvLike, EnvSource
from rlfleet.errors import BadInput
from rlfleet.models.normalizer import Moments, Normalizer, pack_normalizer, unpack_normalizer
from rlfleet.nested import is_plain
from rlfleet.training.core import AlgorithmCore
from rlfleet.training.operations import task
from rlfleet.training.operations.checkpoint_file import State
from rlfleet.training.operations.env_calls import EnvCalls
from rlfleet.training.operations.saved_policy import load_weights
from rlfleet.training.team import Team


class Restored(NamedTuple):
    """The state that a run continues from. The other fields are for a further learner."""

    state: State
    team: Team | None = None
    source: EnvSource | None = None
    threads: int | None = None


class RunState:
    """Collects the state of an algorithm, and keeps what a checkpoint holds about its run.

    Attributes:
        run_id: Identifies the run's own folder.
        schedule_horizon: The largest ``max_steps`` so far, which is the schedule's default length.
    """

    def __init__(self, core: AlgorithmCore, env: EnvLike) -> None:
        self.core = core
        self.env = env
        self.task = task.describe(env, core.config.env_kwargs)
        self.run_id = secrets.token_hex(8)
        self.session = secrets.token_hex(8)  # is not saved, so a restore gets another
        self.schedule_horizon = 0
        self.env_calls = EnvCalls()

    def collect(self) -> dict[str, Any]:
        """Everything except the replay buffer, which is large."""
        core = self.core
        kind = core.__class__
        settings = core.config.values()
        left_out = [name for name, value in settings.items() if not is_plain(value)]
        state = {
            "algorithm": next(c for c in kind.__mro__ if "config_class" in vars(c)).__name__,
            "subclass": None if kind.__module__.startswith("rlfleet.") else kind.__name__,
            "env": self.env if isinstance(self.env, str) and ".py:" not in self.env else None,
            "env_identity": self.task,
            "custom_model": core.model is not None,
            "settings": settings | dict.fromkeys(left_out),
            "left_out": left_out,
            "observation_space": spaces.describe(core.source.observation_space),
            "action_space": spaces.describe(core.source.action_space),
            "weights": {name: torch.from_numpy(w) for name, w in core.learner.weights().items()},
            "normalizer": pack_normalizer(core.network.observation_normalizer),
            "optimizer": core.learner.state_dict(),
            "counters": core.metrics.state_dict(),
            "run_id": self.run_id,
            "schedule_horizon": self.schedule_horizon,
            "env_calls": self.env_calls.state_dict(),
        }
        for name in self._saved_names():
            if name in state or not hasattr(core, name):
                problem = "the checkpoint has its own" if name in state else "setup() made none"
                raise BadInput(f"{kind.__name__}.saved names {name!r}, but {problem} of that name.")
            state[name] = _pack(getattr(core, name))
        return state

    def collect_replay(self) -> dict[str, Any]:
        replay = self.core.replay
        return {"replay": replay.state_dict()} if hasattr(replay, "state_dict") else {}

    def load(self, state: State) -> None:
        core = self.core
        load_weights(core.network, state)
        core.network.observation_normalizer = unpack_normalizer(state["normalizer"])
        core.learner.load_state_dict(state["optimizer"])
        core.metrics.load_state_dict(state["counters"])
        self.run_id = state["run_id"]
        self.schedule_horizon = state["schedule_horizon"]
        self.env_calls.load_state_dict(state["env_calls"])
        names = self._saved_names()
        for name in names:
            if name in state:
                setattr(core, name, _unpack(state[name], getattr(core, name, None)))
            else:
                message = f"The checkpoint has no {name}, so that starts afresh."
                logging.getLogger("rlfleet").warning(message)
        if "replay" in state and "replay" not in names and core.replay is not None:
            core.replay.load_state_dict(state["replay"])

    def _saved_names(self) -> list[str]:
        """The base class's own, and those in ``saved`` of this class and of its parents."""
        names = ["step_share", "return_moments"]
        for owner in self.core.__class__.__mro__:
            own = vars(owner).get("saved", ())
            names += [own] if isinstance(own, str) else own
        return list(dict.fromkeys(names))


def _pack(value: Any) -> Any:
    """An attribute's state. Moments and normalisers become tensors and plain data."""
    if isinstance(value, Normalizer):
        return pack_normalizer(value)
    if isinstance(value, Moments):
        return value.as_tensors()
    return value.state_dict() if hasattr(value, "state_dict") else value


def _unpack(saved: Any, into: Any) -> Any:
    """The attribute's new value, given what :func:`_pack` made and its present value."""
    if isinstance(into, Moments):
        return Moments.from_tensors(saved)
    if isinstance(into, Tensor):  # in place, because an optimiser may refer to it
        into.data = saved.to(into.device)
    elif hasattr(into, "load_state_dict"):
        into.load_state_dict(saved)
    else:
        return saved
    return into
