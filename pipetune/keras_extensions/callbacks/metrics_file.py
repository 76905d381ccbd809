"""metrics.jsonl"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Mapping

from pipetune.keras_extensions.callbacks.base import RunCallback
from pipetune.utilities.writing import to_json


class MetricsFile(RunCallback):
    def __init__(self, path: Path, keep_bytes: int) -> None:
        """What lies beyond `keep_bytes` was logged after the checkpoint that the run resumes from, and comes again."""
        super().__init__()
        kept = path.read_bytes()[:keep_bytes] if path.exists() else b""
        self._stream = open(path, "ab")  # noqa: SIM115 - open for the whole run
        self._stream.truncate(kept.rfind(b"\n") + 1)

    def on_record(self, record: Mapping[str, Any]) -> None:
        self._stream.write(to_json(dict(record)).encode() + b"\n")
        self._stream.flush()

    def on_close(self, succeeded: bool) -> None:
        with contextlib.suppress(OSError):  # a full disk, which the failed write has already reported
            self._stream.close()
