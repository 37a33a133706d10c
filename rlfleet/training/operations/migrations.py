"""Opening checkpoints and run folders of earlier formats. No other module knows about them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlfleet import nested
from rlfleet.errors import BadInput
from rlfleet.experience.steps import Steps
from rlfleet.training.operations.fingerprint import fingerprint
from rlfleet.training.optimizer import ADAM_STATE

FORMAT_VERSION = 4


def migrate_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """Bring a checkpoint to the present format. Its ``format_version`` stays as it was."""
    settings = state["settings"]
    optimizer = state["optimizer"]
    if state["format_version"] < 2:
        if state["algorithm"] == "IMPALA":
            settings["settle_below"] = 0.0
        state["left_out"] = ["env_kwargs"] if state["env_kwargs_left_out"] else []
        state |= {"run_id": f"seed {settings['seed']}", "subclass": None}
        state["counters"] |= {"lengths": [], "infos": []}
        optimizer["class"] = None
        _mark_flat_stacks(state["observation_space"])
    if state["format_version"] < 3:
        # These formats do not say whether the user set schedule_steps, so the schedule may stretch.
        state["schedule_horizon"] = settings.pop("schedule_steps", None) or 0
        state |= {"step_share": 1.0, "env_calls": {}}
        optimizer["edits"] = {}
        if optimizer["class"] is None:
            lists = optimizer["moments"].items()
            optimizer["moments"] = {n: dict(zip(ADAM_STATE, m, strict=True)) for n, m in lists}
    if state["format_version"] < 4:
        calls = [[name, name, args] for name, args in state["env_calls"].items()]
        state["env_calls"] = {"calls": calls, "attributes": {}}
        state["env_identity"] = (
            {"id": state["env"].rpartition(":")[2], "is_text": True} if state["env"] else {}
        )
        if "env_kwargs" not in state["left_out"]:
            state["env_identity"]["kwargs"] = fingerprint(settings["env_kwargs"] or {})
        state |= {name: _with_sequences_as_rows(value) for name, value in state.items()}
    return state


def migrate_settings(settings: dict[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a run folder's ``config.toml`` to the present format, given its checkpoint."""
    if state["format_version"] < 3:
        # If the two differ, the user has edited the file.
        if settings.get("schedule_steps") == state["schedule_horizon"]:
            del settings["schedule_steps"]
        # The file left out every setting that was or held None, and format 1 had no settle_below.
        saved = state["settings"].items()
        missing = {k: v for k, v in saved if None in nested.leaves(v) or k == "settle_below"}
        settings = missing | settings | {k: ... for k in state["left_out"] if k not in settings}
    return settings


def find_moved_file(file: Path, folder: Path, flag: str) -> Path:
    """Find a ``.py`` file for a folder of format 1, which does not record where it used to be."""
    tails = [Path(*file.parts[start:]) for start in range(1, len(file.parts))]
    places = (home / tail for home in (folder, *folder.parents) for tail in tails)
    nearest = next(filter(Path.is_file, places), file)
    if nearest != file and file.is_file():
        raise BadInput(
            f"This run used {file}, but {nearest} is nearer to its folder. Say which, with {flag}."
        )
    return nearest


def _with_sequences_as_rows(value: Any) -> Any:
    """Format 3 stored a ``ReplayBuffer`` time-major. A subclass may save one under any name."""
    if not (isinstance(value, dict) and list(value) == ["sequences"]):
        return value
    stored = value["sequences"]
    if stored is None:
        return {"parts": []}
    if not (isinstance(stored, tuple) and len(stored) == len(Steps._fields)):
        return value
    return {"parts": [nested.map_leaves(lambda x: x.swapaxes(0, 1), Steps(*stored)._asdict())]}


def _mark_flat_stacks(space: dict[str, Any]) -> None:
    """Format 1 read a Box of four dimensions as a vector, and its weights expect that."""
    parts = space.get("spaces", ())
    for part in parts.values() if isinstance(parts, dict) else parts:
        _mark_flat_stacks(part)
    if space["type"] == "Box" and len(space["shape"]) == 4:
        space["flat"] = True
