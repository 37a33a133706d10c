"""The two logs of a run folder: ``metrics.jsonl``, and its copy for TensorBoard."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from rlfleet.errors import BadInput
from rlfleet.results import flatten
from rlfleet.training.metrics import Result
from rlfleet.training.operations.atomic_files import naming, replacing

METRICS = "metrics.jsonl"


class ResultLog:
    """Appends whole lines to ``metrics.jsonl``, and follows that file if its folder is renamed."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / METRICS
        with naming(self.path):
            self.file = self.path.open("a+b", buffering=0)

    def folder(self) -> Path:
        """Where the log is now. If it has been deleted, it is written again where it was."""
        if not self._is_at(self.path):
            paths = [Path(file.path) for file in psutil.Process().open_files()]
            moved = [path for path in paths if path.name == METRICS and self._is_at(path)]
            if moved:
                self.path = moved[0]
            else:
                self._write_again()
        return self.path.parent

    def append(self, result: Result) -> None:
        line = f"{json.dumps(result, default=_as_json)}\n".encode()
        with naming(self.path):
            size = self.file.seek(0, os.SEEK_END)
            try:
                while line:  # a disk that is nearly full takes only a part
                    line = line[self.file.write(line) :]
            except BaseException:
                self.file.truncate(size)
                raise

    def flush_to_disk(self) -> None:
        with naming(self.path):
            os.fsync(self.file.fileno())

    def keep_until(self, iteration: int) -> None:
        """Cut off any later results, and any line that was left unfinished."""
        size = 0
        for line in self.lines():
            with contextlib.suppress(ValueError):
                if json.loads(line)["iteration"] > iteration:
                    break
            size += len(line)
        self.file.truncate(size)

    def lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as lines:
            yield from (line for line in lines if line.endswith(b"\n"))

    def close(self) -> None:
        self.file.close()

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(self.file.fileno()), path.stat())
        except OSError:
            return False

    def _write_again(self) -> None:
        if self.path.exists():
            raise BadInput(f"{self.path} has been replaced, so this run can no longer write there.")
        self.file.seek(0)
        with replacing(self.path) as copy:
            shutil.copyfileobj(self.file, copy)
        self.file.close()
        self.file = self.path.open("a+b", buffering=0)


class TensorBoardLog:
    """Writes event files. They only repeat the results, so trouble with them ends no run."""

    def __init__(self, first_step: int) -> None:
        self.purge_from: int | None = first_step
        self.name: str | None = None

    def append(self, folder: Path, result: Result) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        now = time.time()
        folder = folder / "tensorboard"
        events = []
        try:
            if self.name is None or not (folder / self.name).exists():
                folder.mkdir(exist_ok=True)
                self.name = f"events.out.tfevents.{now:.6f}.rlfleet"
                events.append(Event(wall_time=now, file_version="brain.Event:2"))
            if (
                self.purge_from is not None
            ):  # TensorBoard then hides earlier events from that step on
                start = SessionLog(status=SessionLog.START)
                events.append(Event(wall_time=now, step=self.purge_from, session_log=start))
            values = [{"tag": tag, "simple_value": x} for tag, x in flatten(result).items()]
            events.append(
                Event(wall_time=now, step=result["env_steps"], summary=Summary(value=values))
            )
            with (folder / self.name).open("ab") as file:
                for event in events:
                    RecordWriter(file).write(event.SerializeToString())
            self.purge_from = None
        except OSError:
            self.name = None  # a record that was cut short would hide all those after it


def _as_json(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # which arrays, tensors and NumPy's numbers have
        raise BadInput(
            f"The result holds a {type(value).__name__}, which cannot be logged. A callback may "
            "add numbers, text, arrays, lists and dicts."
        )
    return value.tolist()
