"""A restore keeps everything unless the user names another task, and needs no extra memory."""

import enum
import functools
import shutil
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from test_cli import cli, metrics  # noqa: F401
from toys import AnySpaces, start

import rlfleet
from rlfleet.errors import BadInput
from rlfleet.training.operations import checkpoint_file

# ruff: noqa: F811

SWING = """
import gymnasium

def make(**kwargs):
    return gymnasium.make("Pendulum-v1", max_episode_steps=10)

def other(**kwargs):
    return gymnasium.make("Pendulum-v1", max_episode_steps=10, g=3.0)
"""
IDLE = {"workers": 0, "updates_per_step": 1e-6, "hidden": (4,), "replay_capacity": 1000}


def swing(**kwargs):
    return gymnasium.make("Pendulum-v1", max_episode_steps=10)


def saved_run(env, path, **settings):
    with rlfleet.SAC(env, **IDLE, **settings) as algo:
        algo.call_envs("set_wrapper_attr", "m", 2.0)
        algo.train(max_steps=200, out=path, progress=False)


def is_kept(path, caplog, *env, **settings):
    """Whether the steps, the returns and the curriculum came back. They go together, and loudly."""
    with rlfleet.restore(path, *env, **settings) as algo:
        mass = algo.call_envs("get_wrapper_attr", "m")[0]
        found = {len(algo.replay) > 0, len(algo.metrics.returns) > 0, mass == 2.0}
    assert found == {"another task" not in caplog.text}
    return found.pop()


@dataclass
class Physics:
    g: float
    table: np.ndarray


class Terrain(enum.Enum):
    FLAT = 1
    ROUGH = 2


def big(middle):
    array = np.zeros(5000)
    array[2500] = middle  # where repr would print three dots
    return array


SAME = [
    ({"a": {"x": 1, "y": 2}, "b": 3}, {"b": 3, "a": {"y": 2, "x": 1}}),
    (None, {}),
    ({"a": 9, "b": (1, 2)}, {"a": 9.0, "b": [1, 2]}),
    ({"a": np.float32(0.5)}, {"a": 0.5}),
    ({"a": float("nan")}, {"a": float("nan")}),
    ({"a": Path("maps")}, {"a": "maps"}),
    ({"a": Physics(1, big(1))}, {"a": Physics(1, big(1))}),
    ({"a": lambda x: x + 1}, {"a": lambda y: y + 1}),
]
DIFFERENT = [
    ({"a": {"x": 1}}, {"a": {"x": 2}}),
    ({"a": 1}, {"a": "1"}),
    ({"a": 1}, None),
    ({"a": big(1)}, {"a": big(2)}),
    ({"a": torch.ones(2)}, {"a": torch.zeros(2)}),
    ({"a": np.int64(1)}, {"a": np.int64(2)}),
    ({"a": Path("one")}, {"a": Path("two")}),
    ({"a": Terrain.FLAT}, {"a": Terrain.ROUGH}),
    ({"a": Physics(1, big(1))}, {"a": Physics(1, big(2))}),
    ({"a": {1, 2}}, {"a": {1, 3}}),
    ({"a": min}, {"a": max}),
    ({"a": lambda x: x + 1}, {"a": lambda x: x + 2}),
    ({"a": functools.partial(max, 1)}, {"a": functools.partial(max, 2)}),
]


@pytest.mark.parametrize(("old", "new"), SAME + DIFFERENT)
def test_env_kwargs_are_compared_by_what_they_mean(old, new, tmp_path, caplog):
    with rlfleet.SAC(swing, env_kwargs=old, **IDLE) as algo:
        algo.call_envs("set_wrapper_attr", "m", 2.0)
        algo.training_iteration()
        algo.save(tmp_path / "run.pt")
    is_same = any(old is first and new is second for first, second in SAME)
    assert is_kept(tmp_path / "run.pt", caplog, swing, env_kwargs=new) == is_same


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("Pendulum-v1", "gymnasium:Pendulum-v1", True),
        ("Pendulum", "Pendulum-v1", True),
        ("Pendulum-v1", "a/swing.py:make", False),
        ("a/swing.py:make", "Pendulum-v1", False),
        ("a/swing.py:make", "./a/../a/swing.py:make", True),
        ("a/swing.py:make", "copy/swing.py:make", True),
        ("a/swing.py:make", "a/swing.py:other", False),
        ("a/swing.py:make", "b/swing.py:make", False),
    ],
)
def test_an_id_or_a_file_names_the_task(old, new, is_same, cli, caplog):
    for folder, text in {"a": SWING, "copy": SWING, "b": SWING.replace("10", "20")}.items():
        Path(folder).mkdir()
        Path(folder, "swing.py").write_text(text)
    saved_run(old, "run", steps_per_iteration=256)
    assert is_kept("run", caplog, new) == is_same


def rows(folder):
    with rlfleet.restore(folder, swing) as algo:
        return len(algo.replay)


def test_the_command_keeps_the_buffer_until_it_is_given_another_task(cli):
    Path("old").mkdir()
    Path("old/swing.py").write_text(SWING)
    kwargs = {"table": {"g": 9.0}, "limit": 50, "nothing": None, "pair": (1, 2)}
    saved_run("old/swing.py:make", "old/run", env_kwargs=kwargs)
    shutil.copytree("old", "new")
    Path("new/swing.py").write_text(SWING + "# edited\n")
    held = []
    for flags in ["", "--env-kwargs limit=50", "--env-kwargs limit=9", "--env new/swing.py:other"]:
        steps = metrics("new/run")[-1]["env_steps"] + 1
        assert cli(f"resume new/run --max-steps {steps} {flags}")[0] == 0
        with checkpoint_file.opened("new/run") as state:
            held.append(sum(len(part["valid"]) for part in state["replay"]["parts"]))
    one_iteration = held[1] - held[0]
    assert held[0] > 2.5 * one_iteration > 0 and max(held[2:]) < 1.5 * one_iteration


def test_a_run_from_a_gpu_opens_where_there_is_none_and_finds_one_again(cli, caplog):
    assert cli("train ppo CartPole-v1 --workers 0 --max-steps 1 --out a")[0] == 0
    state = torch.load("a/checkpoint.pt")
    state["settings"] |= {"device": "cuda:99", "worker_device": "cuda:99"}
    torch.save(state, "a/checkpoint.pt")
    file = Path("a/config.toml")
    file.write_text(file.read_text().replace('device = "cpu"', 'device = "cuda:99"'))
    with rlfleet.restore("a") as algo:
        assert algo.config.device == algo.config.worker_device == "auto"
    with pytest.raises(BadInput, match="cuda:99"):
        rlfleet.restore("a", device="cuda:99")
    assert cli("resume a --max-steps 1500")[0] == 0 and "is not here" in caplog.text


def wide():
    return AnySpaces(gymnasium.spaces.Box(0, 1, (20_000,)), gymnasium.spaces.Box(-1, 1, (1,)))


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_restore_holds_the_buffer_once_and_a_policy_never_reads_it(tmp_path):
    path = tmp_path / "run.pt"
    with rlfleet.SAC(wide, **IDLE | {"replay_capacity": 1500}) as algo:
        algo.train(max_steps=1600, progress=False)
        algo.save(path)
    size = algo.replay.stored["obs"].nbytes
    assert size < peak_bytes(lambda: rlfleet.restore(path, wide).close()) < 1.5 * size
    with path.open("r+b") as file:  # damage the buffer, which fills nearly all of the file
        file.seek(path.stat().st_size // 2)
        file.write(b"damaged")
    assert peak_bytes(lambda: rlfleet.load_policy(path)) < 0.2 * size
    with pytest.raises(BadInput, match="damaged"):
        rlfleet.restore(path, wide)


def test_the_memory_that_a_run_holds_is_not_counted_against_it_again(monkeypatch, tmp_path):
    from rlfleet.training.operations import memory_check

    free = [2e7]
    monkeypatch.setattr(memory_check, "memory_limits", lambda held: [(free[0], "the test allows")])
    with start("SAC", replay_capacity=400_000) as algo:
        algo.training_iteration()
        free[0] = 1e6  # the buffer has taken the rest
        algo.config.lr = 1e-4
        assert algo.training_iteration()["diagnostics"]["lr"] == 1e-4


def test_the_aggregators_replay_outlives_their_processes(tmp_path):
    with start("IMPALA", aggregators=1, replay_proportion=1, replay_capacity=3) as algo:
        algo.training_iteration()
    algo.save(tmp_path / "run.pt")
    with rlfleet.restore(tmp_path / "run.pt", aggregators=0) as restored:
        assert len(restored.replay.stored) == 3


def test_unusual_state_of_a_subclass_is_restored(tmp_path):
    class Own(rlfleet.PPO):
        saved = ("things",)
        things = None

    with Own("CartPole-v1", workers=0) as algo:
        counts = np.arange(3, dtype=np.uint32)
        algo.things = {"sparse": torch.eye(2).to_sparse(), "counts": counts, "raw": b"\xff"}
        algo.save(tmp_path / "run.pt")
    with rlfleet.restore(tmp_path / "run.pt", algorithm=Own) as restored:
        things = restored.things
    assert torch.equal(things["sparse"].to_dense(), torch.eye(2)) and things["raw"] == b"\xff"
    assert things["counts"].dtype == np.uint32 and things["counts"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["SAC", "SlateQ"])
def test_the_replay_buffer_of_format_3_comes_back_whole(name):
    path = Path(__file__).parent / "checkpoints/format_3" / name.lower() / "checkpoint.pt"
    stored = checkpoint_file.with_arrays(torch.load(path)["replay"])
    if name == "SAC":
        expected = np.concatenate([part["rewards"] for part in stored["parts"]])
    else:
        expected = stored["sequences"][3].T
    with rlfleet.restore(path, workers=0) as algo:
        assert expected.any() and np.array_equal(algo.replay.stored["rewards"], expected)
