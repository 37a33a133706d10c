"""A run folder survives a kill or a full disk at any write, and the loss of its parts."""

import builtins
import errno
import io
import os
import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_cli import cli, metrics  # noqa: F401
from toys import start

import rlfleet
from rlfleet.errors import BadInput
from rlfleet.training.operations import checkpoint_file, run_folder

# ruff: noqa: F811

SMALL = {"batch_size": 64, "epochs": 1, "hidden": (4,), "lr": 0.05, "envs_per_worker": 2}
EVALUATED = SMALL | {"eval_interval": 1, "eval_episodes": 1, "eval_max_length": 500}


@pytest.fixture(autouse=True)
def save_often_and_draw_nothing(monkeypatch):
    monkeypatch.setattr(run_folder, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(run_folder.RunFolder, "draw", lambda self: None)


class Disk:
    """Calls ``on_change`` before each rename in a folder, and half-way through each write."""

    def __init__(self, patch, folder, on_change):
        real_open, real_replace = io.open, os.replace

        class File(io.FileIO):
            def write(self, data):
                data = bytes(data)
                half = super().write(data[: len(data) // 2])
                on_change()
                return half + super().write(data[half:])

        def watched_open(file, mode="r", buffering=-1, *args, **kwargs):
            if "r" in mode or not str(file).startswith(str(folder)):
                return real_open(file, mode, buffering, *args, **kwargs)
            on_change()
            raw = File(file, mode.replace("b", ""))
            return raw if buffering == 0 else io.BufferedWriter(raw, 2**20)

        def watched_replace(source, target):
            on_change()
            real_replace(source, target)

        patch.setattr(io, "open", watched_open)
        patch.setattr(builtins, "open", watched_open)
        patch.setattr(os, "replace", watched_replace)


def first_run(folder):
    with start("PPO", **EVALUATED) as algo:
        algo.train(max_steps=100, out=folder, progress=False)


def later_run(folder):
    with rlfleet.restore(folder) as algo:
        algo.train(max_steps=algo.metrics.env_steps + 100, out=folder, progress=False)


def require_sound(folder):
    """It opens, holds the best policy that its log shows, and can be continued."""
    if not (folder / "checkpoint.pt").exists():
        first_run(folder)
    scores = [result["evaluation"]["return_mean"] for result in rlfleet.load_results(folder)]
    kept = {f.name: checkpoint_file.read(f)["best"]["score"] for f in folder.glob("best*.pt")}
    assert not scores or "best.pt" in kept and max(kept.values()) >= max(scores)
    assert (folder / "config.toml").exists()
    later_run(folder)
    iterations = [result["iteration"] for result in rlfleet.load_results(folder)]
    assert iterations == sorted(set(iterations)) and not list(folder.glob(".*.partial"))
    assert iterations[-1] == checkpoint_file.read(folder)["counters"]["iteration"]


def test_a_kill_at_any_write_or_rename_leaves_a_sound_folder(tmp_path, monkeypatch):
    folder, copies = tmp_path / "run", []

    def keep_what_a_kill_would_leave():
        copies.append(shutil.copytree(folder, tmp_path / f"killed_{len(copies)}"))

    with monkeypatch.context() as patch:
        Disk(patch, folder, keep_what_a_kill_would_leave)
        first_run(folder)
        later_run(folder)
    assert len(copies) > 50 and list(folder.glob("best_at_*.pt"))
    for copy in copies:
        require_sound(copy)


@pytest.mark.parametrize("stays_full", [False, True])
def test_a_full_disk_at_any_write_or_rename_leaves_a_sound_folder(
    stays_full, tmp_path, monkeypatch
):
    for failing in range(1000):
        folder, changes = tmp_path / str(failing), []

        def fail(failing=failing, changes=changes):
            changes.append(1)
            if len(changes) - 1 == failing or stays_full and len(changes) > failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            Disk(patch, folder, fail)
            try:
                first_run(folder)
                later_run(folder)
            except (OSError, BadInput) as error:
                assert "No space" in str(error)
        require_sound(folder)
        if len(changes) <= failing:
            break
    assert 50 < failing < 999


def test_a_folder_with_the_users_own_settings_file_is_not_taken(tmp_path):
    (tmp_path / "config.toml").write_text("lr = 0.1")
    with pytest.raises(BadInput, match="already in use"):
        first_run(tmp_path)


def test_only_the_latest_checkpoint_holds_the_replay_buffer(tmp_path):
    class Own(rlfleet.SAC):
        saved = ("replay",)

    settings = {"eval_interval": 1, "eval_episodes": 1, "workers": 0, "updates_per_step": 1e-6}
    for kind in rlfleet.SAC, Own:
        folder = tmp_path / kind.__name__
        with kind("Pendulum-v1", **settings) as algo:
            algo.train(max_steps=1, out=folder, progress=False)
        with rlfleet.restore(folder, algorithm=kind) as algo:
            algo.train(max_steps=200, out=folder, progress=False)
        holders = {file.name: "replay" in torch.load(file) for file in folder.glob("*.pt")}
        assert holders.pop("checkpoint.pt") and list(holders.values()) == [False, False]
        rlfleet.restore(folder / "best.pt", algorithm=kind).close()


@pytest.mark.parametrize("command", ["evaluate a/best.pt --episodes 1", "export a/best.pt p.pt2"])
def test_a_command_opens_only_the_checkpoint_that_it_uses_and_only_once(command, cli, monkeypatch):
    first_run("a")
    opened, real_open = [], Path.open
    monkeypatch.setattr(Path, "open", lambda p, *a, **k: opened.append(p) or real_open(p, *a, **k))
    assert cli(command)[0] == 0
    assert [path.name for path in opened if path.suffix == ".pt"] == ["best.pt"]


def train_and(action, folder):
    def act(algo, result):
        if result["iteration"] == 2:
            action()

    with start("PPO", **SMALL) as algo:
        return algo.train(max_steps=300, out=folder, callbacks=[act], progress=False)


@pytest.mark.parametrize("is_blocked", [False, True])
def test_a_run_goes_on_without_tensorboards_folder(is_blocked, tmp_path):
    def remove():
        shutil.rmtree(tmp_path / "tensorboard")
        if is_blocked:
            (tmp_path / "tensorboard").touch()

    history = train_and(remove, tmp_path)
    assert rlfleet.load_results(tmp_path) == history
    if not is_blocked:
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
        assert len(events.Scalars("losses/total")) == len(history) - 1


@pytest.mark.parametrize("fate", ["renamed", "deleted"])
def test_a_folder_that_is_renamed_or_deleted_in_mid_run_ends_whole(fate, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    history = train_and(lambda: old.rename(new) if fate == "renamed" else shutil.rmtree(old), old)
    (folder,) = tmp_path.iterdir()
    assert folder == (new if fate == "renamed" else old) and metrics(folder) == history
    assert checkpoint_file.read(folder)["counters"]["iteration"] == len(history)
    later_run(folder)
