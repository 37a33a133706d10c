"""The peers' environments. They pin versions of Gymnasium and NumPy that ours cannot share."""

import functools
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import ROOT, Failed, environment

REQUIREMENTS = ROOT / "benchmarks" / "requirements"
SHOWN = [
    "rlfleet",
    "ray",
    "stable-baselines3",
    "torchrl",
    "sample-factory",
    "torch",
    "gymnasium",
    "numpy",
    "minatar",
    "ale-py",
    "popgym",
    "box2d",
    "mujoco",
    "rejax",
    "sbx-rl",
    "jax",
]
VERSIONS = """
import importlib.metadata, json, platform
found = {d.name.lower().replace("_", "-"): d.version for d in importlib.metadata.distributions()}
print(json.dumps({"python": platform.python_version(), **found}))
"""


def call(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=environment())
    if done.returncode:
        raise Failed(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout


@functools.cache
def python(name: str | None) -> str:
    """The interpreter of environment ``name``, installed if need be. ``None`` is our own."""
    if name is None:
        return sys.executable
    folder, pins = ROOT / f".venv-{name}", REQUIREMENTS / f"{name}.txt"
    interpreter = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    installed = folder / "installed.txt"
    unchecked = pins.with_suffix(".no-deps.txt")  # packages whose own pins we override
    wanted = "".join(path.read_text() for path in (pins, unchecked) if path.exists())
    if not installed.exists() or installed.read_text() != wanted:
        print(f"Installing {pins.name} in {folder.name}", flush=True)
        call(sys.executable, "-m", "venv", "--clear", folder)
        call(interpreter, "-m", "pip", "install", "--requirement", pins)
        if unchecked.exists():
            call(interpreter, "-m", "pip", "install", "--no-deps", "--requirement", unchecked)
        installed.write_text(wanted)
    return str(interpreter)


@functools.cache
def versions(name: str | None) -> dict[str, str]:
    found = json.loads(call(python(name), "-c", VERSIONS))
    return {package: found[package] for package in ("python", *SHOWN) if package in found}


@functools.cache
def warm(name: str | None, modules: str) -> None:
    """Import ``modules`` once, so that no timed run pays for a cold disk or for compiling."""
    call(python(name), "-c", f"import {modules}")
