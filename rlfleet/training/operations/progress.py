"""Showing progress: a bar in a terminal or notebook, and occasional lines in a log."""

import contextlib
import sys
import time
import warnings
from collections.abc import Mapping
from typing import Any, Self

LOG_EVERY_S = 10.0


class Progress:
    """A callback for the training loop."""

    def __init__(self, steps: int, total: int | None) -> None:
        self.steps = steps
        self.total = total
        self.line = ""
        self.logged_at = time.monotonic()

    def __enter__(self) -> Self:
        with warnings.catch_warnings(action="ignore"):  # it warns if a notebook has no widgets
            from tqdm.auto import tqdm
        # With disable=None, tqdm draws no bar when its output is a file or a pipe.
        self.bar = tqdm(
            initial=self.steps, total=self.total, unit=" steps", unit_scale=True, disable=None
        )
        return self

    def __call__(self, algo: object, result: Mapping[str, Any]) -> None:
        steps = result["env_steps"]
        mean = result["return_mean"]
        score = "return not yet known" if mean is None else f"return {mean:.4g}"
        if not self.bar.disable:
            self.bar.set_postfix_str(score, refresh=False)
            self.bar.update(min(steps, self.total or steps) - self.bar.n)
            return
        self.line = (
            f"{steps:,} steps, {result['episodes']:,} episodes, {score}, {result['wall_s']:.1f} s\n"
        )
        if time.monotonic() - self.logged_at >= LOG_EVERY_S:
            self._log()

    def __exit__(self, error_type: object, *rest: object) -> None:
        self._log()
        if error_type is None and self.bar.n:  # training is done, even if it had steps to spare
            self.bar.total = self.bar.n
            if hasattr(self.bar, "container"):  # a notebook's widget has its own copy of the total
                _, widget, _ = self.bar.container.children
                widget.max = self.bar.n
        self.bar.close()

    def _log(self) -> None:
        with contextlib.suppress(OSError):  # nobody is reading, which is no reason to stop
            print(self.line, end="", file=sys.stderr, flush=True)
        self.line = ""
        self.logged_at = time.monotonic()
