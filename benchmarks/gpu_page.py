"""The stored run of ``benchmarks.gpu``, as reStructuredText."""

from typing import Any

from benchmarks.gpu_rows import SMALL_RUNS
from benchmarks.markup import listed, origin, plain, table

Row = dict[str, Any]


def speed(row: Row) -> str:
    if "failed" in row:
        return "failed"
    return f"{row['steps_per_s']:,.0f}" if row else "not run"


def ratio(row: Row, baseline: float | None) -> str:
    return f"{row['steps_per_s'] / baseline:.2f}" if baseline and "steps_per_s" in row else "–"


def captured(row: Row) -> str:
    return "–" if row.get("captured") is None else f"{row['captured']:.0%}"


def time_shares(row: Row) -> str:
    timers = row.get("timers") or {}
    total = sum(timers.values())
    shares = {name: f"{seconds / total:.0%}" for name, seconds in timers.items() if seconds}
    return listed(shares) or "–"


def small(rows: dict[str, Row]) -> str:
    lines = []
    for run, (title, *_) in SMALL_RUNS.items():
        cpu, eager, graph = (rows.get(f"{run}/{way}", {}) for way in ("cpu", "eager", "captured"))
        if cpu or eager or graph:
            ratios = [ratio(row, cpu.get("steps_per_s")) for row in (eager, graph)]
            lines.append([title, speed(cpu), speed(eager), speed(graph), *ratios, captured(graph)])
    header = ["Steps per second", "CPU", "GPU, eager", "GPU, captured"]
    return table([*header, "Eager / CPU", "Captured / CPU", "Updates replayed"], lines)


def pong(rows: dict[str, Row]) -> str:
    theirs = [row for name, row in rows.items() if name.startswith("sample-factory")]
    baseline = max((row.get("steps_per_s", 0) for row in theirs), default=None)
    lines = [
        [row["name"], speed(row), ratio(row, baseline), captured(row), time_shares(row)]
        for row in rows.values()
    ]
    header = ["Pong", "Steps per second", "Relative to Sample Factory"]
    return table([*header, "Updates replayed", "Learner's time"], lines)


def report(stored: dict[str, Any], part: str) -> str:
    """``part`` is ``small``, ``pong`` or ``tests``."""
    if part not in stored:
        return "Not measured yet: ``make bench-gpu``.\n\n"
    facts = stored[part]
    source = f"Stored from {origin(facts)}"
    if part == "tests":
        return f"The tests that use CUDA: {plain(facts['summary'])}. {source}\n\n"
    versions: dict[str, str] = {}
    for row in facts["rows"].values():
        versions = row.get("versions", {}) | versions
    names = ["torch"] if part == "small" else ["torch", "sample-factory", "stable-baselines3"]
    shown = listed({name: versions.get(name) for name in names})
    text = {"small": small, "pong": pong}[part](facts["rows"]) + source
    return text + (f" Versions: {plain(shown)}.\n\n" if shown else "\n\n")
