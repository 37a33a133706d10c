"""Measure IMPALA's steps per second on CartPole at a git commit and in the working tree.

The two take turns, so that a change in the machine's speed affects both alike. Run it on a machine
that is doing nothing else. Nothing is stored.
"""

import argparse
import compileall
import json
import statistics
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import envs, venvs
from benchmarks.measure import ROOT, Failed, measure, plain_exits

ENVIRONMENTS = {"Vector CartPole": envs.VECTOR_CARTPOLE, "CartPole, one by one": "cartpole"}


def export_package(commit: str, folder: Path) -> None:
    archive = folder / "package.zip"
    venvs.call("git", "-C", ROOT, "archive", "-o", archive, "--end-of-options", commit, "rlfleet")
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)


def steps_per_s(tree: Path, env: str, seed: int, seconds: float) -> float:
    job = json.dumps({"env": env, "seed": seed, "seconds": seconds})
    command = [sys.executable, "-m", "benchmarks.contenders.ours", job]
    trace = measure(command, seconds + 300, tree=tree)
    if Path(trace.about["package"]) != tree / "rlfleet":
        raise Failed(f"The run imported {trace.about['package']}, and not the package in {tree}.")
    return trace.steps_per_s()


def compare(trees: Sequence[Path], env: str, rounds: int, seconds: float) -> list[list[float]]:
    """The speeds of each tree, one for each round. The tree that goes first alternates."""
    speeds: dict[Path, list[float]] = {tree: [] for tree in trees}
    for seed in range(rounds):
        for tree in reversed(trees) if seed % 2 else trees:
            speeds[tree].append(steps_per_s(tree, env, seed, seconds))
    return list(speeds.values())


def spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("commit", help="the commit to compare the working tree with")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each tree (default: 5)")
    parser.add_argument("--seconds", type=float, default=5, help="length of a run (default: 5)")
    args = parser.parse_args()
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("--rounds and --seconds must be above 0.")
    with tempfile.TemporaryDirectory() as folder:
        trees = [Path(folder).resolve(), ROOT]
        export_package(args.commit, trees[0])
        for tree in trees:
            compileall.compile_dir(tree / "rlfleet", quiet=1)
        for name, env in ENVIRONMENTS.items():
            before, after = compare(trees, env, args.rounds, args.seconds)
            ratios = [new / old for old, new in zip(before, after, strict=True)]
            print(f"{name}: steps per second, as the median (and range) of {args.rounds} runs")
            print(f"  {args.commit:<14}{spread(before, ',.0f')}")
            print(f"  {'working tree':<14}{spread(after, ',.0f')}")
            print(f"  {'ratio':<14}{spread(ratios, '.2f')}", flush=True)


if __name__ == "__main__":
    with plain_exits():
        main()
