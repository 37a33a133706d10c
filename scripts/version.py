"""The package's version, which rises with each commit so that nobody has to remember to raise it.

Hatchling and ``conf.py`` both run this file. It needs only the standard library and git.
"""

import subprocess
from datetime import UTC, datetime
from pathlib import Path

SERIES = "0.3"


def last_change(root: Path) -> float:
    """When the source last changed, in seconds since the epoch."""
    if (root / ".git").exists():
        # A shallow clone has no tags and no count of commits, but it does have this time.
        command = ["git", "log", "-1", "--no-show-signature", "--format=%ct"]
        return int(subprocess.check_output(command, cwd=root))
    # An archive of a commit gives each of its files the time of that commit.
    files = [root / "pyproject.toml", *root.glob("rlfleet*/**/*.py")]
    return max(path.stat().st_mtime for path in files)


def version() -> str:
    root = Path(__file__).resolve().parents[1]
    return f"{SERIES}.{datetime.fromtimestamp(last_change(root), UTC):%Y%m%d%H%M%S}"
