import io
import sys

import pytest
from matplotlib.figure import Figure

from rlfleet.errors import BadInput
from rlfleet.plots import learning_curve
from rlfleet.training.operations.progress import Progress


def history(*returns):
    return [
        {"env_steps": 10 * i, "episodes": i, "wall_s": i / 2, "return_mean": value}
        for i, value in enumerate(returns, 1)
    ]


def test_a_curve_skips_results_from_before_the_first_episode():
    ax = learning_curve(history(None, 2, 3), x="wall_s", ax=Figure().subplots())
    assert ax.lines[0].get_xydata().tolist() == [[1, 2], [1.5, 3]] and ax.get_xlabel() == "time (s)"


def test_seeds_are_drawn_as_their_median_and_labels_stay_text():
    runs = {"_a $x^$": [history(1, 1), history(2, 5), history(9, 9, 9)], "none yet": []}
    ax = learning_curve(runs, ax=Figure().subplots())
    ax.figure.savefig(io.BytesIO())  # as maths, that label would fail to draw
    assert ax.lines[0].get_ydata().tolist() == [2, 5, 9] and len(ax.get_legend().texts) == 2


def test_seeds_that_end_a_few_steps_apart_draw_no_spike():
    ax = learning_curve([history(*[v] * (100 + v)) for v in (0, 1, 2)], ax=Figure().subplots())
    assert set(ax.lines[0].get_ydata()) == {1}


def test_an_unknown_axis_gets_the_nearest_name():
    with pytest.raises(BadInput, match="'env_steps'"):
        learning_curve(history(1), x="env_step")


def show_progress():
    with Progress(0, 30) as progress:
        for result in history(None, 2, 3):
            progress(None, result)


def test_progress_in_a_log_is_plain_lines_on_stderr(capsys):
    show_progress()
    out, err = capsys.readouterr()
    assert out == "" and "\r" not in err
    assert err.endswith("30 steps, 3 episodes, return 3, 1.5 s\n")


def test_progress_in_a_terminal_is_a_bar(monkeypatch):
    stream = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", stream)
    show_progress()
    assert "\r100%" in stream.getvalue() and "return 3" in stream.getvalue()


@pytest.mark.parametrize("total", [1000, None])
def test_a_notebooks_bar_is_full_when_training_reaches_its_goal_early(monkeypatch, total):
    monkeypatch.setattr("tqdm.auto.tqdm", pytest.importorskip("tqdm.notebook").tqdm)
    with Progress(0, total) as progress:
        for result in history(None, 2, 3):
            progress(None, result)
    label, widget, _ = progress.bar.container.children
    assert "100%" in label.value and widget.value == widget.max == 30
