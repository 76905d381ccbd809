"""TensorBoard events."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any, Mapping

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from pipetune.run.callbacks.base import RunCallback


class TensorBoardLogger(RunCallback):
    """Writes each record as scalars under `train/` or `validation/`."""

    def __init__(self, folder: Path) -> None:
        self._writer = EventFileWriter(str(folder), flush_secs=10)
        self._has_begun = False

    def on_record(self, record: Mapping[str, Any]) -> None:
        when = {"wall_time": time.time(), "step": record["update"]}
        if not self._has_begun:  # makes TensorBoard forget what an earlier process logged from this update on
            self._writer.add_event(Event(session_log=SessionLog(status=SessionLog.START), **when))
            self._has_begun = True
        values = []
        for name, value in record.items():
            if name not in ("update", "epoch"):
                tag = name.replace("val_", "validation/", 1) if name.startswith("val_") else f"train/{name}"
                values.append(Summary.Value(tag=tag, simple_value=value))
        self._writer.add_event(Event(summary=Summary(value=values), **when))

    def on_close(self, succeeded: bool) -> None:
        self._writer.close()
