"""What each command does."""

import contextlib
import json
import re
import secrets
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any, TextIO

import torch

from rlfleet import nested
from rlfleet.algorithms.from_checkpoint import policy_from, run_from
from rlfleet.cli.arguments import RunOptions, algorithm_named
from rlfleet.envs.lookup import from_file
from rlfleet.envs.source import EnvSource
from rlfleet.errors import BadInput, nearest
from rlfleet.experience import evaluation
from rlfleet.models import export_files
from rlfleet.models.acting import Policy
from rlfleet.training.algorithm import Algorithm
from rlfleet.training.config import EvaluationOptions
from rlfleet.training.metrics import Result
from rlfleet.training.operations import checkpoint_file, loop, saved_policy, task
from rlfleet.training.operations.checkpoint_file import LATEST, State
from rlfleet.training.operations.migrations import migrate_settings
from rlfleet.training.operations.progress import Progress
from rlfleet.training.operations.result_logs import METRICS
from rlfleet.training.operations.run_folder import SETTINGS, RunFolder, require_unused
from rlfleet.training.operations.settings_toml import CODE, absolute, read_settings, relocated
from rlfleet.training.other_libraries import suggest
from rlfleet.workers.pool import Pool

Flags = dict[str, Any]


def train(flags: Flags, out: TextIO, as_json: bool) -> int:
    folder = flags.pop("out", None)
    unsaved = flags.pop("no_out")
    given = _configured(Path(flags.pop("config")), flags) if "config" in flags else flags
    kind, run, settings = _split(given)
    if folder is None and not unsaved:
        env = re.sub(r"[^\w.-]+", "-", Path(given["env"]).name)
        name = f"{kind.__name__.lower()}-{env}-{time.strftime('%Y%m%d-%H%M%S')}"
        folder = f"runs/{name}-{secrets.token_hex(2)}"
    elif folder:
        require_unused(Path(folder).expanduser())
    with kind(given["env"], **settings) as algo:
        return _run(algo, run, given, folder, out, as_json)


def resume(flags: Flags, out: TextIO, as_json: bool) -> int:
    folder = Path(flags.pop("folder")).expanduser()
    if not (folder / SETTINGS).is_file() or not (folder / LATEST).is_file():
        raise BadInput(f"{folder} is not a run folder: it has no {SETTINGS} or no {LATEST}.")
    with checkpoint_file.opened(folder) as state:
        given = _settings(folder / SETTINGS, flags, state)
        kind, run, settings = _split(given)
        # A setting that was taken out of the file goes back to its default.
        kept = given.keys() & {"preset", "workers", "envs_per_worker", "learners"}
        settings = kind.config_class.create({k: given[k] for k in kept}).values() | settings
        for name in {"device", "worker_device"} - flags.keys():
            if settings[name] == state["settings"].get(name):  # it need not be on this machine
                del settings[name]
        _follow_moved_environment(folder, state)
        algo = run_from(state, given["env"], settings.pop("model"), kind, settings)
        state.clear()  # the run has its own copy
    with algo:
        return _run(algo, run, given, folder, out, as_json)


def _follow_moved_environment(folder: Path, state: dict[str, Any]) -> None:
    """An environment file that was moved or copied with the run is still the run's own task."""
    written = read_settings(folder / SETTINGS)
    written = {key: written[key] for key in written.keys() & {"env", "run_folder"}}
    identity = state["env_identity"]
    if ".py:" not in str(written.get("env")):
        return
    is_unknown = state["format_version"] < 4 and "id" not in identity
    if is_unknown or written["env"] == f"{identity.get('file')}:{identity.get('name')}":
        with contextlib.suppress(BadInput):  # then the user has had to say where it is
            identity |= task.named(relocated(written, folder)["env"])


def evaluate(flags: Flags, out: TextIO, as_json: bool) -> int:
    options = EvaluationOptions.create(
        {k: flags[k] for k in flags.keys() & EvaluationOptions.fields()}
    )
    state, run, policy = _open(flags)
    saved = state["settings"]
    env = flags.get("env") or state["env"] or run.get("env")
    if not isinstance(env, str) or "env_kwargs" in state["left_out"] and "env" not in flags:
        raise BadInput("This checkpoint does not describe its environment. Give --env.")
    count = saved["envs_per_worker"]
    size = saved.get("atari_frame_size")
    source = EnvSource(env, saved["env_kwargs"], policy.masked, count=count, atari_frame_size=size)
    saved_policy.adopt_spaces(source, state)
    with Pool(
        None, lambda *_: evaluation.Evaluator(source, policy, saved["eval_max_length"]), 1
    ) as pool:
        scores = evaluation.evaluate(pool, source, count, 1.0, **options.values())
    error = f" (standard error {scores['return_stderr']:.2g})" if options.episodes > 1 else ""
    low = min(scores["returns"])
    high = max(scores["returns"])
    line = f"Mean return {scores['return_mean']:.4g}{error} over {options.episodes} episodes"
    line += f", from {low:.4g} to {high:.4g}."
    print(json.dumps(scores) if as_json else line, file=out)
    return 0


def export(flags: Flags, out: TextIO, as_json: bool) -> int:
    file = flags["file"]
    module = _open(flags)[2].as_module()
    export_files.write(module, file)
    found = {"file": file, "inputs": module.input_names, "outputs": module.output_names}
    line = f"Wrote {file}, from {', '.join(found['inputs'])} to {', '.join(found['outputs'])}."
    print(json.dumps(found) if as_json else line, file=out)
    return 0


def _run(
    algo: Algorithm, run: RunOptions, given: Flags, path: Any, out: TextIO, as_json: bool
) -> int:
    metrics = algo.metrics
    stops = []

    def print_result(algo: Algorithm, result: Result) -> bool:
        try:
            print(json.dumps(result), file=out, flush=True)
        except OSError:
            stops.append("a closed pipe")
        return bool(stops)

    files = {key: absolute(given[key]) for key in CODE if ".py:" in str(given.get(key))}
    folder = path and RunFolder(path, algo._run, run, files)
    if folder and not as_json:
        print(f"Saving the run in {path}.", file=out, flush=True)
    report = print_result if as_json else Progress(metrics.env_steps, run.max_steps)
    signals = loop.train(algo._run, run, [report], folder, catch_signals=True)
    stops += [number.name for number in signals]
    missed = run.stop_return is not None and not metrics.reached(run.stop_return)
    words = [f"Stopped by {stops[0]}" if stops else "Finished", f"at {metrics.env_steps:,} steps"]
    words += [f"with a mean return of {fmean(metrics.returns):.4g}"] if metrics.returns else []
    words += [f"without reaching {run.stop_return:g} over 100 episodes"] if missed else []
    saved = f"The run is in {path}." if path else "Nothing was saved."
    with contextlib.suppress(OSError):  # the terminal may be gone
        print(f"{' '.join(words)}. {saved}", file=sys.stderr if as_json else out, flush=True)
    return int(missed)


def _open(flags: Flags) -> tuple[State, Flags, Policy]:
    """A checkpoint, the settings of any run folder that it is in, and its policy."""
    path = Path(flags["folder"]).expanduser()
    try:
        state = checkpoint_file.read(path)
    except OSError as error:
        raise BadInput(f"Cannot read a checkpoint at {path}: {error.strerror}.") from None
    file = (path if path.is_dir() else path.parent) / SETTINGS
    is_in_folder = file.is_file() and file.with_name(METRICS).is_file()
    run = _settings(file, flags, state) if is_in_folder else flags
    names = {key: value for key, value in run.items() if value is not ...}
    model = _model(names.get("model")) if state["custom_model"] else None
    own = state["subclass"] and names.get("algorithm")
    return state, run, policy_from(state, model, own and algorithm_named(own))


def _configured(file: Path, flags: Flags) -> Flags:
    """The settings from ``--config``. A run folder's are read in the format of its checkpoint."""
    state = None
    if file.with_name(METRICS).is_file():
        with contextlib.suppress(FileNotFoundError):
            state = checkpoint_file.read(file.parent)
    return _settings(file, flags, state)


def _settings(file: Path, flags: Flags, state: State | None) -> Flags:
    """The settings in a file, overridden by the flags. ``state`` is of the run that wrote it."""
    settings = read_settings(file)
    if state:
        settings = migrate_settings(settings, state)
    if state or file.with_name(METRICS).is_file():
        settings = relocated(settings | {k: None for k in CODE if k in flags}, file.parent)
    settings.pop("run_folder", None)
    kwargs = settings.get("env_kwargs")
    if isinstance(kwargs, dict):
        flags = flags | {"env_kwargs": kwargs | flags.get("env_kwargs", {})}
    return settings | flags


def _split(given: Flags) -> tuple[Any, RunOptions, Flags]:
    """The algorithm's class, the options of the command, and the keywords for the class."""
    for key in (key for key, value in given.items() if ... in nested.leaves(value)):
        form = " file.py:name" if key in CODE else ""
        raise BadInput(
            f"This run's {key} came from a script or a notebook. Give --{key.replace('_', '-')}"
            f"{form}, or continue from Python: "
            f"rlfleet.restore(DIR, {key}=...).train(out=DIR, ...)"
        )
    name = given.get("algorithm")
    if name is None:
        raise BadInput("Name an algorithm and an environment: rlfleet train ppo CartPole-v1")
    kind = algorithm_named(name)
    known = ["algorithm", "env", *RunOptions.fields(), *kind.config_class.fields()]
    for key in given.keys() - known:
        raise BadInput(f"{name} has no setting {key!r}. {suggest(key, known)}")
    if not isinstance(given.get("env"), str):
        raise BadInput(
            f"Name an environment too: rlfleet train {name} CartPole-v1, or give --env file.py:name"
        )
    run = RunOptions.create({key: given[key] for key in given.keys() & RunOptions.fields()})
    run.require_an_end()
    settings = {key: given[key] for key in given.keys() & kind.config_class.fields()}
    return (
        kind,
        run,
        settings | {"model": _model(run.model), "optimizer": _optimizer(run.optimizer)},
    )


def _model(name: str | None) -> Any:
    if name is not None and ".py:" not in name:
        raise BadInput(f"model is {name!r}, but it must have the form file.py:function.")
    return name and from_file(name)


def _optimizer(name: str | None) -> Any:
    if name is None or ".py:" in name:
        return name and from_file(name)
    known = {k.lower(): value for k, value in vars(torch.optim).items() if isinstance(value, type)}
    if name.lower() not in known:
        raise BadInput(f"torch.optim has no optimizer {name!r}. {nearest(name, known)}")
    return known[name.lower()]
