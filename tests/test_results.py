"""Reading a run folder's results, flattening them for a logger, and plotting them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import start

from rlfleet.errors import BadInput
from rlfleet.plots import learning_curve
from rlfleet.results import flatten, load_results


def run_folder(path, *returns, tail=""):
    path.mkdir()
    results = [{"env_steps": 10 * i, "return_mean": x} for i, x in enumerate(returns, 1)]
    (path / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in results) + tail)
    return path


def test_a_run_folder_holds_what_train_returned(tmp_path):
    with start("PPO", batch_size=64, epochs=1) as algo:
        history = algo.train(max_steps=200, out=tmp_path / "run", progress=False)
    assert load_results(tmp_path / "run") == history


def test_an_unfinished_last_line_is_ignored(tmp_path):
    assert len(load_results(run_folder(tmp_path / "run", 1, 2, tail='{"env_st'))) == 2


def test_a_folder_that_is_not_a_run_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "missing", run_folder(tmp_path / "run", tail="text\n")):
        with pytest.raises(BadInput, match="Pass a run folder"):
            load_results(path)


def test_loading_results_imports_neither_torch_nor_matplotlib():
    code = "import sys, rlfleet.results; assert not {'torch', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_curve_takes_folders_and_keeps_the_longest_seed(tmp_path):
    short, long = run_folder(tmp_path / "a", 1), run_folder(tmp_path / "b", 3, 5)
    for runs, expected in [
        (str(long), [3, 5]),
        ([short, str(long)], [2, 5]),
        ({"one": long}, [3, 5]),
        ({"mixed": [load_results(short), long]}, [2, 5]),
    ]:
        ax = learning_curve(runs, ax=Figure().subplots())
        assert ax.lines[0].get_ydata().tolist() == expected


def test_flatten_keeps_every_kind_of_number_and_nothing_else():
    loss = torch.tensor(0.5, requires_grad=True)
    numbers = {"int": 3, "np": np.float32(0.25), "array": np.array(2), "tensor": loss}
    flags = {"plain": True, "np": np.False_, "tensor": torch.tensor(True)}
    others = {"none": None, "text": "1", "np": np.str_("1"), "list": [1], "row": np.ones(1)}
    flat = flatten({**numbers, "info": {"flags": flags, 7: 1.5}, "others": others, "empty": {}})
    assert flat == {
        **{"int": 3, "np": 0.25, "array": 2, "tensor": 0.5, "info/7": 1.5},
        **{"info/flags/plain": 1, "info/flags/np": 0, "info/flags/tensor": 1},
    }
    assert {type(number) for number in flat.values()} == {int, float}


def test_flatten_gives_the_names_that_tensorboard_shows(tmp_path):
    with start("PPO", batch_size=64, epochs=1) as algo:
        history = algo.train(max_steps=200, out=tmp_path / "run", progress=False)
    (events,) = tmp_path.rglob("events.out.tfevents.*")
    shown = EventAccumulator(str(events)).Reload().Tags()["scalars"]
    assert "losses/policy" in shown
    assert set(shown) == {name for result in history for name in flatten(result)}


@pytest.mark.slow
def test_mlflow_stores_every_number_whatever_its_key(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    keys = ["speed (m/s)", "speed [m/s]", "cost $", "cost %", "", ".", "..", "a//b", "/a", "a/"]
    keys += ["../up", "line\n", "\ud800", "größe", ("agent", 0), "episode/r"]
    flat = flatten({"info": {key: index for index, key in enumerate(keys)}, "solved": False})
    assert len(flat) == len(keys) + 1
    assert {"info/größe", "info/episode/r", "info/cost _"} <= flat.keys()

    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    run_id = client.create_run("0").info.run_id
    for name, number in flat.items():
        client.log_metric(run_id, name, number)
    assert client.get_run(run_id).data.metrics == flat
