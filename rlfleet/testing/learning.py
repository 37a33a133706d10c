"""A regression test for learning, with its budget in steps and not in seconds."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any

from rlfleet.envs.source import EnvLike
from rlfleet.errors import BadInput
from rlfleet.training.algorithm import Algorithm
from rlfleet.training.checked_fields import whole_number
from rlfleet.training.config import Goal

Outcome = dict[str, Any]


class LearnedTooLittle(AssertionError):
    """Too many seeds used up their steps without reaching the return."""


class RanTooSlowly(AssertionError):
    """A seed reached the time limit first. That says nothing about how well it learns."""


def assert_learns(
    algorithm: Callable[..., Algorithm],
    env: EnvLike,
    *,
    reach: float,
    max_steps: int,
    seeds: Iterable[int] = (0, 1, 2),
    must_pass: int | None = None,
    episodes: int | None = None,
    time_limit_s: float = 600.0,
    **settings: Any,
) -> list[Outcome]:
    """Train on one seed after another, until enough have passed or too many have failed.

    Args:
        algorithm: Such as ``rlfleet.PPO``, or your subclass of it.
        env: A Gymnasium id, or a function that returns an environment.
        reach: The mean return, over the last 100 training episodes, that passes.
        max_steps: Each seed's budget.
        seeds: The seeds to try.
        must_pass: How many of them must pass. By default, all.
        episodes: Train for the whole budget, then judge this many greedy episodes instead.
        time_limit_s: For each seed. It only guards against hangs, so keep it generous.
        settings: For the algorithm.

    Returns:
        For each seed that ran, a dict of ``seed``, ``passed``, ``score`` and ``env_steps``.

    Raises:
        LearnedTooLittle: If too few seeds pass.
        RanTooSlowly: If a seed reaches the time limit.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    seeds = list(seeds)
    goal = Goal(reach, whole_number("max_steps", max_steps, least=1))
    needed = whole_number("must_pass", len(seeds) if must_pass is None else must_pass, least=1)
    if needed > len(set(seeds)):
        raise BadInput(f"{needed} seeds must pass, but only {len(set(seeds))} are given.")
    if "seed" in settings:
        raise BadInput("Give seeds=[...], not seed: one seed says little.")
    if episodes is not None:
        goal.stop_return = None
        episodes = whole_number("episodes", episodes, least=1)
    outcomes: list[Outcome] = []
    for seed in seeds:
        with algorithm(env, seed=seed, **settings) as algo:
            score = _within(time_limit_s, algo, goal, episodes)
        passed = score is not None and score >= reach
        steps = algo.metrics.env_steps
        outcomes.append({"seed": seed, "passed": passed, "score": score, "env_steps": steps})
        passes = sum(outcome["passed"] for outcome in outcomes)
        if passes == needed:
            return outcomes
        if passes + len(seeds) - len(outcomes) < needed:
            break
    raise LearnedTooLittle(
        f"Learned too little: {needed} of {len(seeds)} seeds must reach {reach:g} within "
        f"{max_steps:,} steps, and {len(outcomes) - passes} did not.\n"
        + "\n".join(map(_line, outcomes))
    )


def _score(algo: Algorithm, goal: Goal, episodes: int | None) -> float | None:
    """Return the evaluation's score, or else the best mean of 100 episodes within the budget."""
    history = algo.train(goal.stop_return, goal.max_steps, progress=False)
    if episodes is not None:
        return algo.evaluate(episodes)["return_mean"]
    inside = [r for r in history if r["episodes"] >= 100 and r["env_steps"] <= goal.max_steps]
    return max((result["return_mean"] for result in inside), default=None)


def _within(seconds: float, algo: Algorithm, goal: Goal, episodes: int | None) -> float | None:
    # Train in a thread, so that the limit holds even if a step never returns.
    future: Future[float | None] = Future()

    def run() -> None:
        try:
            future.set_result(_score(algo, goal, episodes))
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    if wait([future], seconds).done:
        return future.result()
    steps = algo.metrics.env_steps
    algo._run.processes.finished = True  # a run that is only slow stops at its next iteration
    thread.join(1)
    raise RanTooSlowly(
        f"Ran too slowly: seed {algo.config.seed} had taken {steps:,} of its {goal.max_steps:,} "
        f"steps at the limit of {seconds:g} s. It hung or the machine is busy; its learning "
        "was not judged."
    )


def _line(outcome: Outcome) -> str:
    score = outcome["score"]
    found = "fewer than 100 episodes" if score is None else f"return {score:.4g}"
    verdict = "passed" if outcome["passed"] else "failed"
    return f"  seed {outcome['seed']} {verdict}: {found}, {outcome['env_steps']:,} steps"
