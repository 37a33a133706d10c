"""Learning curves, and the Matplotlib style of the course."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from rlfleet.errors import BadInput, nearest
from rlfleet.results import load_results

#: From Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = {
    "blue": "#0072B2",
    "orange": "#E69F00",
    "green": "#009E73",
    "red": "#D55E00",
    "purple": "#CC79A7",
    "sky": "#56B4E9",
    "grey": "#7F7F7F",
}
_X_LABELS = {
    "env_steps": "environment steps",
    "trained_steps": "trained steps",
    "wall_s": "time (s)",
    "episodes": "episodes",
    "iteration": "iterations",
}

History = Sequence[Mapping[str, Any]]
Run = History | str | os.PathLike[str]


def use_style() -> None:
    """Make Matplotlib's figures look like those of the course."""
    style: Any = {
        "animation.html": "jshtml",  # plays in a notebook with no video encoder
        "axes.prop_cycle": matplotlib.rcsetup.cycler(color=list(COLORS.values())),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.titlesize": 12,
        "grid.alpha": 0.25,
        "figure.figsize": (6.4, 3.6),
        "figure.constrained_layout.use": True,
        "font.size": 11,
        "legend.frameon": False,
        "lines.linewidth": 2,
    }
    matplotlib.rcParams.update(style)


def learning_curve(
    runs: Run | Sequence[Run] | Mapping[str, Any],
    *,
    x: str = "env_steps",
    goal: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot ``return_mean`` as training goes on.

    Args:
        runs: One run, as a history from ``train`` or as a run folder. A list of runs, one for each
            seed, is drawn as their median with a band from their minimum to their maximum. Where
            some seeds have ended, the others continue. A dict maps labels to runs or to lists.
        x: ``"env_steps"``, ``"wall_s"``, ``"trained_steps"``, ``"episodes"`` or ``"iteration"``.
        goal: A return to mark with a line.
        ax: Where to draw. By default, a new figure.
    """
    if x not in _X_LABELS:
        raise BadInput(f"Cannot plot against {x!r}. {nearest(x, _X_LABELS)}")
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    groups: Mapping[str, Any] = runs if isinstance(runs, Mapping) else {"": runs}
    lines = []
    for group in groups.values():
        grid, returns = _on_one_grid(_histories(group), x)
        lines += ax.plot(grid, np.ma.median(returns, 0))
        if len(returns) > 1:
            color = lines[-1].get_color()
            ax.fill_between(grid, returns.min(0), returns.max(0), color=color, alpha=0.2, lw=0)
    if goal is not None:
        ax.axhline(goal, color=COLORS["grey"], linestyle="--", linewidth=1)
    if isinstance(runs, Mapping):
        ax.legend(lines, [str(label).replace("$", r"\$") for label in groups])
    ax.set(xlabel=_X_LABELS[x], ylabel="mean return, last 100 episodes")
    if x.endswith("steps"):
        ax.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
    return ax


def _histories(runs: Any) -> list[History]:
    if isinstance(runs, str | os.PathLike):
        return [load_results(runs)]
    if not runs or isinstance(runs[0], Mapping):
        return [runs]
    return [history for run in runs for history in _histories(run)]


def _on_one_grid(histories: Sequence[History], x: str) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate the runs' returns at common values of ``x``, masked outside each run's range."""
    points = [
        [(r[x], r["return_mean"]) for r in run if r["return_mean"] is not None] for run in histories
    ]
    curves: list[np.ndarray] = [np.array(run).T for run in points if run]
    if not curves:
        return np.empty(0), np.ma.empty((1, 0))
    grid = np.unique(np.concatenate([xs for xs, _ in curves]))
    # Similar seeds start and end a few steps apart. Dropping them there would draw a spike.
    near = 0.05 * grid[-1]
    returns = []
    for xs, ys in curves:
        left = None if xs[0] - grid[0] <= near else np.nan
        right = None if grid[-1] - xs[-1] <= near else np.nan
        returns.append(np.interp(grid, xs, ys, left, right))
    return grid, np.ma.masked_invalid(returns)
