"""Run the tests that need a GPU, and measure training on it. Use an otherwise idle machine.

parts, each row of which is printed and saved as it finishes:
  tests   the tests of devices and of capture that use CUDA
  small   five runs with small networks: on the CPU, eagerly on the GPU, and captured
  pong    Pong at full size, beside Sample Factory, Stable-Baselines3 and the emulators alone

A peer that this interpreter cannot import is installed in .venv-peers.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import gpu_rows, store, venvs
from benchmarks.measure import ROOT, Failed, environment, measure, plain_exits
from benchmarks.peers import Contender

TESTS = ["tests/test_devices.py", "tests/test_*capture.py"]
TESTS_LIMIT_S = 240
SECONDS = {"small": 3, "pong": 10}
START_UP_LIMIT_S = {"small": 60, "pong": 120}


def tables(device: str, smoke: bool) -> dict[str, gpu_rows.Rows]:
    return {"small": gpu_rows.small(device), "pong": gpu_rows.pong(device, smoke)}


def matches(path: str, names: Sequence[str]) -> bool:
    """Whether one of ``names`` is this row, or a part or a run that holds it."""
    return any(f"{path}/".startswith(f"{name}/") for name in names)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    paths = [f"{part}/{row}" for part, rows in tables("cuda", False).items() for row in rows]
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        epilog="rows:\n  " + "\n  ".join(paths),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", metavar="NAME", help="parts or rows, such as: pong small/sac")
    add("--seconds", type=float, help=f"how long to time each row (default: {SECONDS})")
    add("--commit", help="the commit to record, for a copy of the project that has no .git")
    add("--smoke", action="store_true", help="check the programs at a tiny size, even with no GPU")
    add("--out", type=Path, help="default: benchmarks/gpu.json; runs/gpu.json for a partial run")
    args = parser.parse_args(argv)
    for name in args.only or []:
        if not any(matches(path, [name]) for path in ["tests", *paths]):
            parser.error(f"There is no part or row {name!r}. --help lists them.")
    if args.seconds is not None and not args.seconds > 0:
        parser.error("--seconds must be above 0.")
    partial = args.smoke or args.only
    args.out = args.out or (ROOT / "runs" / "gpu.json" if partial else store.GPU)
    if args.smoke and args.out.resolve() == store.GPU:
        parser.error("A smoke run measures nothing, so it cannot write the published results.")
    return args


def gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def provenance(args: argparse.Namespace, gpu: str | None) -> dict[str, Any]:
    words = ["python -m benchmarks.gpu"]
    if args.only:
        words += ["--only", *args.only]
    if args.seconds:
        words.append(f"--seconds {args.seconds:g}")
    if args.smoke:
        words.append("--smoke")
    facts = store.provenance(" ".join(words))
    facts["hardware"]["gpu"] = gpu
    if args.commit:
        facts["commit"] = args.commit
    return facts


def run_tests() -> dict[str, Any]:
    files = sorted(path.relative_to(ROOT) for pattern in TESTS for path in ROOT.glob(pattern))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "cuda", *files]
    variables = environment(gpu=True)
    # Not a pipe, which a test's worker could hold open after the time limit.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            status = subprocess.call(
                command, cwd=ROOT, env=variables, stdout=log, stderr=log, timeout=TESTS_LIMIT_S
            )
        except subprocess.TimeoutExpired:
            status = None
        log.seek(0)
        output = log.read().strip()
    if status is None:
        output += f"\nstopped after {TESTS_LIMIT_S} s"
    if status != 0:
        print(output, file=sys.stderr, flush=True)
    return {"passed": status == 0, "summary": output.rpartition("\n")[2]}


def run_row(who: Contender, seconds: float, start_up_limit_s: float) -> dict[str, Any]:
    """Measure one row in a process of its own. A failure is recorded, and is not raised."""
    row = {"name": who.name, "settings": who.settings}
    venv = None if importlib.util.find_spec(who.imports.partition(".")[0]) else who.venv
    job = json.dumps({**who.settings, "seed": 0, "seconds": seconds})
    try:
        command = venvs.python(venv), "-m", f"benchmarks.contenders.{who.module}", job
        trace = measure(command, start_up_limit_s + seconds, gpu=True)
        row["steps_per_s"] = trace.steps_per_s()
        row["versions"] = venvs.versions(venv)
    except Failed as error:
        return {**row, "failed": str(error)}
    about = {key: trace.about.get(key) for key in ("parameters", "captured", "timers")}
    return {**row, **about, "whole_s": round(trace.wall_s, 1)}


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    store.load(args.out)  # a damaged file should stop us now, not after the first row
    gpu = gpu_name()
    if not gpu and not args.smoke:
        raise Failed("torch finds no CUDA device. To check the programs on a CPU, pass --smoke.")
    facts = provenance(args, gpu)
    only = args.only or ["tests", *SECONDS]
    began = time.monotonic()
    failed = []
    for part, everyone in tables("cuda" if gpu else "cpu", args.smoke).items():
        # A table is replaced as a whole, because only the rows of one run can be compared.
        rows = {}
        for name, who in everyone.items():
            if not matches(f"{part}/{name}", only):
                continue
            row = rows[name] = run_row(who, args.seconds or SECONDS[part], START_UP_LIMIT_S[part])
            store.save(args.out, part, {**facts, "rows": rows})
            if "failed" in row:
                failed.append(f"{part}/{name}")
            shown = {key: row.get(key) for key in ("steps_per_s", "captured", "timers", "whole_s")}
            print(f"{part}/{name}: {row.get('failed') or json.dumps(shown)}", flush=True)
    if "tests" in only:
        outcome = run_tests()
        store.save(args.out, "tests", {**facts, **outcome})
        print(f"tests: {outcome['summary']}", flush=True)
        if not outcome["passed"]:
            failed.append("tests")
    print(f"It took {time.monotonic() - began:.0f} s. Saved in {args.out}.")
    if failed:
        print(f"These failed: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    with plain_exits("Interrupted. The rows that finished are saved."):
        sys.exit(main())
