"""Result files, and the facts about a run that go in them."""

import datetime
import json
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import psutil

from benchmarks.measure import ROOT, Failed

RESULTS = ROOT / "benchmarks" / "results.json"
GPU = ROOT / "benchmarks" / "gpu.json"
CURVES = ROOT / "benchmarks" / "curves"


def load(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text()) if path.exists() else {}
    except ValueError as error:
        raise Failed(f"{path} is not JSON ({error}). Restore it or delete it.") from None


def save(path: Path, key: str, value: Any) -> None:
    """Set one entry and keep the rest. An interrupted save leaves the old file whole."""
    text = json.dumps({**load(path), key: value}, indent=1, allow_nan=False)
    # A list of numbers goes on one line.
    text = re.sub(r"\[\n[-+\d\s.,enul]+\]", lambda found: json.dumps(json.loads(found[0])), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text + "\n")
    partial.replace(path)


def hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return {
        "cpu": model[1] if model else platform.processor() or platform.machine(),
        "cores": cores,
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
    }


def git(*arguments: str) -> str | None:
    """What the command prints, or ``None`` if it fails, as it does outside a clone."""
    try:
        done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True)
    except OSError:
        return None
    return None if done.returncode else done.stdout.strip()


def revision() -> dict[str, Any]:
    """The last commit that this checkout shares with ``main``, and whether the code differs.

    A branch's own commits are not cited, because rebasing or squashing the branch replaces them.
    """
    shared = git("merge-base", "HEAD", "main") or git("merge-base", "HEAD", "origin/main")
    if not shared:
        return {"commit": None}
    changed = git("diff", "--name-only", shared, "--", "*.py")
    new = git("ls-files", "--others", "--exclude-standard", "--", "*.py")
    return {"commit": git("rev-parse", "--short", shared), "modified": bool(changed or new)}


def provenance(command: str) -> dict[str, Any]:
    """When, where and how. Call it just before a run: it also samples how busy the machine is."""
    return {
        "command": command,
        "date": datetime.date.today().isoformat(),
        **revision(),
        "hardware": hardware(),
        "busy_percent": round(psutil.cpu_percent(0.5)),
    }
