"""The folder of one run, and the lock that gives it to one process."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import shlex
import time
from pathlib import Path
from typing import Any, Iterator, Mapping

import filelock
import yaml

from pipetune.options.training import Options
from pipetune.utilities.errors import UserError
from pipetune.utilities.writing import PARTIAL_SUFFIX, whole_file

_LOCK = ".lock"


class RunFolder:
    """Where each part of a run is kept."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yml"
        self.metrics = self.path / "metrics.jsonl"
        self.results = self.path / "results.json"
        self.model = self.path / "model"
        self.report = self.path / "report.html"
        self.resume_command = f"pipetune train --resume {shlex.quote(str(self.path))}"

    def checkpoints(self, options: Options) -> Path:
        if options.save_ckpt_path:
            return Path(options.save_ckpt_path).expanduser() / self.path.resolve().name
        return self.path / "checkpoints"

    def finished_results(self) -> dict[str, Any] | None:
        with contextlib.suppress(OSError, ValueError):
            results = json.loads(self.results.read_text(encoding="utf-8"))
            if results.get("finished"):
                return results
        return None

    def write_config(self, values: Mapping[str, Any]) -> None:
        with whole_file(self.config) as stream:
            yaml.safe_dump(dict(values), stream, sort_keys=False, allow_unicode=True)

    def check_unused(self) -> None:
        if self.config.exists():
            advice = "" if self.finished_results() else f" To continue that run: {self.resume_command}"
            raise UserError(
                f"{self.path} already holds a run, which is never overwritten. Choose another --run-dir.{advice}"
            )
        leftovers = (_LOCK, self.config.name + PARTIAL_SUFFIX)
        if self.path.exists() and (self.path.is_file() or any(p.name not in leftovers for p in self.path.iterdir())):
            raise UserError(f"--run-dir {self.path} is not an empty folder. Name a new one, or use --output-dir.")


def _new_folder(options: Options, task_name: str) -> Path:
    parts = dict.fromkeys([options.name or task_name, task_name, time.strftime("%Y%m%d_%H%M%S")])
    name = re.sub(r"[^\w.+-]+", "_", "-".join(parts))[-200:]
    for attempt in itertools.count(1):
        path = Path(options.output_dir).expanduser() / (name if attempt == 1 else f"{name}-{attempt}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


@contextlib.contextmanager
def open_run_folder(options: Options, task_name: str) -> Iterator[RunFolder]:
    """Makes or reopens the folder, and holds it. The lock dies with the process, however that ends."""
    exact = options.resume or options.run_dir
    try:
        folder = RunFolder(exact or _new_folder(options, task_name))
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.checkpoints(options).parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder.path / _LOCK)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(
            f"Another process is running in {exact}. Wait for it, stop it, or use another --run-dir."
        ) from None
    except OSError as error:
        option = "--run-dir" if exact else "--output-dir"
        raise UserError(f"Cannot write to {error.filename}: {error.strerror}. Choose another {option}.") from None
    try:
        if not options.resume:
            folder.check_unused()
            elsewhere = folder.checkpoints(options)
            if elsewhere.is_dir() and any(elsewhere.iterdir()):
                raise UserError(f"{elsewhere} holds another run's checkpoints. Choose another --save-ckpt-path.")
        yield folder
    finally:
        lock.release()
