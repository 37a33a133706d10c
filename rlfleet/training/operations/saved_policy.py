"""Using a checkpoint's weights, which suit only some spaces and settings."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from rlfleet.envs import spaces
from rlfleet.envs.source import EnvSource
from rlfleet.errors import BadInput
from rlfleet.training.config import Config
from rlfleet.training.operations import checkpoint_file
from rlfleet.training.operations.checkpoint_file import State
from rlfleet.training.operations.fingerprint import fingerprint


def load_weights(network: nn.Module, state: State) -> None:
    def plain(name: str) -> str:  # torch.compile adds this prefix, and changes nothing else
        return name.replace("_orig_mod.", "")

    names = {plain(name): name for name in network.state_dict()}
    try:
        network.load_state_dict({names.get(plain(n), n): w for n, w in state["weights"].items()})
    except RuntimeError as error:
        raise BadInput(f"The checkpoint's weights are for another model. {error}") from None


def adopt_spaces(source: EnvSource, state: State, any_bounds: bool = False) -> None:
    """Check that an environment suits saved weights, and read its observations as they expect.

    With ``any_bounds``, the bounds of observations may differ where the network does not use them.
    The bounds of actions and of images always count, because they scale its outputs and inputs.
    """

    def described(space: Any, kind: str) -> Any:  # in order, because the order of inputs matters
        if parts := getattr(space, "spaces", None):
            pairs = parts.items() if isinstance(parts, dict) else enumerate(parts)
            return [(key, described(part, kind)) for key, part in pairs]
        free = any_bounds and kind == "observation" and not spaces.byte_scale(space)
        ignored = ("flat", "dtype", "low", "high") if free else ("flat", "dtype")
        return fingerprint({k: x for k, x in spaces.describe(space).items() if k not in ignored})

    for kind in ("observation", "action"):
        saved = spaces.rebuild(state[f"{kind}_space"])
        space = getattr(source, f"{kind}_space")
        if described(saved, kind) != described(space, kind):
            raise BadInput(
                f"The checkpoint was trained on the {kind} space {saved}, but this environment "
                f"has {space}. Use an environment with the same space, or wrap this one to match."
            )
    if spaces.has_box_as_vector(state["observation_space"]):
        source.observation_space = spaces.rebuild(state["observation_space"])


def keeping_shape(config: type[Config], saved: State, given: State) -> dict[str, Any]:
    """The ``given`` settings, plus the ``saved`` ones that the saved weights depend on."""
    # A policy that was trained with masks has learned nothing about the illegal actions. One that
    # was trained without them can start to use them.
    names = (*config.shape, "action_mask") if saved.get("action_mask") else config.shape
    kept = {name: saved[name] for name in names if name in saved}
    for name in kept.keys() & given.keys():
        value = given[name]
        if (tuple(value) if isinstance(value, list) else value) != kept[name]:
            raise BadInput(
                f"{name} is {value}, but the weights were trained with {kept[name]}. Leave it "
                "out, and it is taken from the checkpoint."
            )
    return {**given, **kept}


def read_parent(settings: Mapping[str, Any]) -> State | None:
    """The checkpoint that ``init_from`` names, if there is one."""
    path = settings.get("init_from")
    try:
        return checkpoint_file.read(str(path)) if path else None
    except OSError as error:
        raise BadInput(f"Cannot read init_from={str(path)!r}: {error.strerror}.") from None
