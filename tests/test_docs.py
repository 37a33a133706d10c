"""The examples in the README and the reference run as they stand."""

import re
import textwrap
from pathlib import Path

import pytest

import rlfleet

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
RST_BLOCK = r"^\.\. code-block:: python\n\n((?:(?:   .*)?\n)+)"


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("README.md", r"^```python\n((?s:.*?))^```"),
        ("source/reference/api.rst", RST_BLOCK),
        ("source/reference/algorithms.rst", RST_BLOCK),
        ("source/reference/building_blocks.rst", RST_BLOCK),
        ("source/reference/memory_and_masks.rst", RST_BLOCK),
        ("source/reference/export.rst", RST_BLOCK),
        pytest.param("source/reference/learners.rst", RST_BLOCK, marks=pytest.mark.slow),
    ],
    ids=[
        "readme",
        "api",
        "algorithms",
        "building_blocks",
        "memory_and_masks",
        "export",
        "learners",
    ],
)
def test_the_examples_run(name, pattern, tmp_path, monkeypatch):
    blocks = re.findall(pattern, (ROOT / name).read_text(), re.MULTILINE)
    assert blocks
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    names = {"__name__": "__main__"}
    exec("\n".join(map(textwrap.dedent, blocks)), names)
    for test in [value for key, value in names.items() if key.startswith("test_")]:
        test()


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "source/reference/api.rst").read_text()
    public = [*rlfleet.__all__, *(f"testing.{name}" for name in rlfleet.testing.__all__)]
    assert [name for name in public if f":: rlfleet.{name}" not in text] == []
