"""Tables, plain text and the origin of a stored run, as reStructuredText."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

BUSY_PERCENT = 15  # above this, something else was running


def plain(value: Any) -> str:
    """Text in which nothing is mark-up."""
    return re.sub(r"([^\w\s])", r"\\\1", " ".join(str(value).split())).replace("_", "\\_")


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = ["   * - " + "\n     - ".join(map(plain, row)) for row in [header, *rows]]
    return ".. list-table::\n   :header-rows: 1\n\n" + "\n".join(lines) + "\n\n"


def listed(values: Mapping[str, Any], between: str = " ") -> str:
    return ", ".join(
        f"{key} ({listed(value, between)})" if isinstance(value, dict) else f"{key}{between}{value}"
        for key, value in values.items()
        if value is not None
    )


def machine(facts: dict[str, Any]) -> str:
    box = facts["hardware"]
    parts = [box["cpu"], f"{box['cores']} cores", f"{box['memory_gib']} GiB", box["system"]]
    return ", ".join(filter(None, [*parts, box.get("gpu")]))


def origin(facts: dict[str, Any], wall_clock: bool = True) -> str:
    """Where a run comes from. Other work on the machine matters only to wall-clock times."""
    commit = f", at commit {facts['commit']}" if facts["commit"] else ""
    if facts.get("modified"):
        commit += " with local changes"
    text = f"on {facts['date']}{commit}: {machine(facts)}."
    if wall_clock and facts["busy_percent"] > BUSY_PERCENT:
        text += f" Other work was using {facts['busy_percent']}% of the machine at the start."
    return f":literal:`{plain(facts['command'])}` {plain(text)}"


def origins(runs: Iterable[dict[str, Any]]) -> str:
    """One sentence for many long runs, whose results in steps need no quiet machine."""
    places = dict.fromkeys(f"on {run['date']}, on {machine(run)}" for run in runs)
    return f"Stored from ``python -m benchmarks.long NAME`` {plain('; and '.join(places))}.\n\n"
