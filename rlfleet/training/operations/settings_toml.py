"""Settings as a TOML file, and the names by which such a file refers to the user's code."""

import ast
import logging
import os
import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlfleet.errors import BadInput
from rlfleet.nested import is_plain
from rlfleet.training.operations import migrations

CODE = ("algorithm", "env", "model", "optimizer")  # the settings that may be file.py:name

# TOML has no None, no tuples and no keys but text. We write such a value as a Python literal, in a
# table with this one key. A value that only a script could make is written as `...`.
LITERAL = "python"


def read_settings(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BadInput(
            f"{path} is not UTF-8, which TOML requires. In your editor, choose Save As, and set "
            "the encoding to UTF-8."
        ) from None
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"line (\d+)", str(error))  # an error with none is at the end
        line = text.rstrip().split("\n")[: number and int(number[1])][-1]
        raise BadInput(
            f"{path} is not valid TOML in UTF-8: {error}. The line is {line.strip()!r}. Settings "
            'look like this: max_steps = 1_000_000, device = "cpu", normalize_obs = true.'
        ) from None
    settings = {key.replace("-", "_"): _decoded(value) for key, value in table.items()}
    if len(settings) < len(table):
        raise BadInput(f"{path} gives one setting twice, once with - and once with _.")
    return settings


def format_settings(settings: Mapping[str, Any]) -> bytes:
    import tomli_w

    # A setting that is a tuple is read back as one, so it can be written as a TOML array.
    plain = {k: list(v) if isinstance(v, tuple) else v for k, v in settings.items()}
    return tomli_w.dumps(_encoded(plain)).encode()


def _encoded(value: Any) -> Any:
    if type(value) is dict and all(type(key) is str for key in value) and set(value) != {LITERAL}:
        return {key: _encoded(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_encoded, value))
    if type(value) in (str, int, float, bool):
        return value
    return {LITERAL: repr(value) if is_plain(value) else "..."}


def _decoded(value: Any) -> Any:
    if type(value) is not dict:
        return list(map(_decoded, value)) if type(value) is list else value
    if set(value) != {LITERAL}:
        return {key: _decoded(item) for key, item in value.items()}
    try:
        return ast.literal_eval(value[LITERAL])
    except (ValueError, SyntaxError):
        raise BadInput(f"{value[LITERAL]!r} is not a Python literal, such as None.") from None


def name_of(code: Any) -> Any:
    """A name that loads ``code`` without running the user's script, or ``...`` if there is none."""
    if code is None or isinstance(code, str):
        return absolute(code)
    home = getattr(code, "__module__", None) or ""
    name = getattr(code, "__name__", "")
    if home.startswith(("rlfleet.algorithms", "torch.optim")):
        return name.lower() if home.startswith("rlfleet") else name
    module: Any = sys.modules.get(home)
    file = home != "__main__" and getattr(module, name, None) is code and not module.__package__
    return absolute(f"{module.__file__}:{name}") if file and hasattr(module, "__file__") else ...


def absolute(name: str | None) -> str | None:
    """``file.py:name`` with a path that works from any folder. Other names are unchanged."""
    file, _, function = (name or "").rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{function}" if file.endswith(".py") else name


def relocated(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A run folder's settings, with each file looked for where it was relative to the folder."""
    found = dict(settings)
    folder = folder.resolve()
    before = found.pop("run_folder", None)
    for key in CODE:
        text, _, name = str(found.get(key)).rpartition(":")
        file = Path(text)
        if text.endswith(".py") and file.is_absolute():
            if before:
                moved = (folder / os.path.relpath(file, before)).resolve()
            else:
                moved = migrations.find_moved_file(file, folder, f"--{key} FILE:{name}")
            if moved != file and moved.is_file():
                logging.getLogger("rlfleet").warning(f"The run has moved. Its {key} is in {moved}.")
                found[key] = f"{moved}:{name}"
    return found
