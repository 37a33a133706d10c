"""The examples in the README and the reference run as they stand."""

import ast
import re
import sys
import textwrap
from pathlib import Path

import gymnasium
import optuna
import pytest

import rlfleet

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
RST_BLOCK = r"^\.\. code-block:: python\n\n((?:(?:   .*)?\n)+)"


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("README.md", r"^```python\n((?s:.*?))^```"),
        ("source/reference/api.rst", RST_BLOCK),
        ("source/reference/algorithms.rst", RST_BLOCK),
        ("source/reference/building_blocks.rst", RST_BLOCK),
        ("source/reference/memory_and_masks.rst", RST_BLOCK),
        ("source/reference/export.rst", RST_BLOCK),
        ("source/reference/gpus.rst", RST_BLOCK),
        pytest.param("source/reference/learners.rst", RST_BLOCK, marks=pytest.mark.slow),
    ],
    ids=[
        "readme",
        "api",
        "algorithms",
        "building_blocks",
        "memory_and_masks",
        "export",
        "gpus",
        "learners",
    ],
)
def test_the_examples_run(name, pattern, tmp_path, monkeypatch):
    blocks = re.findall(pattern, (ROOT / name).read_text(), re.MULTILINE)
    assert blocks
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    names = {"__name__": "__main__"}
    exec("\n".join(map(textwrap.dedent, blocks)), names)
    for test in [value for key, value in names.items() if key.startswith("test_")]:
        test()


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "source/reference/api.rst").read_text()
    public = [*rlfleet.__all__, *(f"testing.{name}" for name in rlfleet.testing.__all__)]
    assert [name for name in public if f":: rlfleet.{name}" not in text] == []


@pytest.mark.parametrize(("length", "state"), [(200, "COMPLETE"), (10**6, "PRUNED")])
def test_the_tuning_lessons_sweep_waits_for_the_first_episode_to_end(length, state):
    def train(seed, callbacks, **settings):
        settings |= {"workers": 0, "envs_per_worker": 16, "batch_size": 2048, "epochs": 1}
        with rlfleet.PPO(lambda: gymnasium.make("Pendulum-v1", length), **settings) as algo:
            history = algo.train(max_steps=8_000, callbacks=callbacks, progress=False)
        assert history[0]["return_mean"] is None
        return history[-1]

    lesson = ast.parse((ROOT / "tutorials/practice/tuning.py").read_text())
    (objective,) = (node for node in lesson.body if getattr(node, "name", "") == "objective")
    names = {"optuna": optuna, "run": train}
    exec(ast.unparse(objective), names)
    study = optuna.create_study()
    study.optimize(names["objective"], n_trials=1)
    assert study.trials[0].state.name == state


def test_the_reading_path_lists_exactly_the_files_that_an_iteration_runs_through():
    package, ran = Path(rlfleet.__file__).parent, set()
    with rlfleet.IMPALA("Acrobot-v1", workers=0, seed=0) as algo:
        algo.training_iteration()
        sys.setprofile(lambda frame, *_: ran.add(Path(frame.f_code.co_filename)))
        try:
            algo.training_iteration()
        finally:
            sys.setprofile(None)
    page = (ROOT / "source/reference/architecture.rst").read_text()
    path, later = page.split("A reading path")[1].split("Where to look next")
    listed = {package / name for name in re.findall(r"``([\w/]+\.py)``", path)}
    assert listed == {file for file in ran if file.is_relative_to(package)}
    assert 3500 < sum(len(file.read_text().splitlines()) for file in listed) < 4500
    assert all(
        (package / name).exists() for name in re.findall(r"``(\w+[\w/]*(?:\.py|/))``", later)
    )
