"""The folder of one run, and the lock that gives it to one process."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shlex
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, Iterator, Mapping

import filelock
import yaml

from pipetune.options.training import Options
from pipetune.run.table_copies import with_tables_saved
from pipetune.utilities.analysis import ErrorAnalysis
from pipetune.utilities.errors import UserError, is_disk_full
from pipetune.utilities.model_source import VALIDATION_TEXTS
from pipetune.utilities.scratch import SCRATCH_PREFIX
from pipetune.utilities.writing import to_json, whole_file

_LOCK = ".lock"
_FOLDS_DATA = "folds.json"
_TUNING = "tuning"


class RunFolder:
    """Where each part of a run is kept."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path))
        self.config = self.path / "config.yml"
        self.metrics = self.path / "metrics.jsonl"
        self.results = self.path / "results.json"
        self.model = self.path / "model"
        self.report = self.path / "report.html"
        self.resamples = self.path / "resamples.json"
        self.predictions = self.path / "predictions"
        self.validation_texts = self.path / VALIDATION_TEXTS  # on which `export --int8` checks the answers
        self.folds_data = self.path / _FOLDS_DATA  # digests of the data that a cross-validation began with
        self.tuning = self.path / _TUNING  # the trials of `pipetune tune`, which come before the run
        self.tuning_verdict = self.tuning / "verdict.json"

    @property
    def resume_command(self) -> str:
        """A fold goes on as a part of its cross-validation."""
        is_fold = re.fullmatch(r"fold-\d+", self.path.name) and (self.path.parent / _FOLDS_DATA).is_file()
        return f"pipetune train --resume {shlex.quote(str(self.path.parent if is_fold else self.path))}"

    def fold(self, number: int) -> RunFolder:
        return RunFolder(self.path / f"fold-{number}")

    def checkpoints(self, options: Options) -> Path:
        if options.save_ckpt_path:
            return Path(os.path.expanduser(options.save_ckpt_path)) / self.path.resolve().name
        return self.path / "checkpoints"

    def finished_results(self) -> dict[str, Any] | None:
        with contextlib.suppress(OSError, ValueError):
            results = json.loads(self.results.read_text(encoding="utf-8"))
            if results.get("finished"):
                return results
        return None

    def write_config(self, values: Mapping[str, Any]) -> None:
        with whole_file(self.config) as stream:
            yaml.safe_dump(with_tables_saved(values, self.path), stream, sort_keys=False, allow_unicode=True)

    def write_resamples(self, analyses: Mapping[str, ErrorAnalysis]) -> None:
        """What `pipetune compare` needs for a paired test."""
        by_split = {split: asdict(analysis.resamples) for split, analysis in analyses.items() if analysis.resamples}
        with whole_file(self.resamples) as stream:
            stream.write(to_json(by_split) + "\n")

    def check_unused(self) -> None:
        if self.config.exists():
            advice = "" if self.finished_results() else f" To continue that run: {self.resume_command}"
            raise UserError(
                f"{self.path} already holds a run, which is never overwritten. Choose another --run-dir.{advice}"
            )
        if self.path.exists() and (self.path.is_file() or not all(map(_comes_before_a_run, self.path.iterdir()))):
            raise UserError(f"--run-dir {self.path} is not an empty folder. Name a new one, or use --output-dir.")


def _comes_before_a_run(path: Path) -> bool:
    """Returns True for a search, and for what a run leaves if it is killed before its config is written."""
    return path.name in (_LOCK, _TUNING) or path.name.startswith(SCRATCH_PREFIX)


def _new_folder(options: Options, task_name: str) -> Path:
    parts = dict.fromkeys([options.name or task_name, task_name, time.strftime("%Y%m%d_%H%M%S")])
    name = re.sub(r"[^\w.+-]+", "_", "-".join(parts))[-200:]
    for attempt in itertools.count(1):
        path = Path(os.path.expanduser(options.output_dir)) / (name if attempt == 1 else f"{name}-{attempt}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


@contextlib.contextmanager
def _unwritable_explained(place: object, other_place: str) -> Iterator[None]:
    """`other_place` says how to have the run write elsewhere."""
    try:
        yield
    except filelock.Timeout:  # which is an OSError too
        raise UserError(f"Another process is running in {place}. Wait for it, or stop it.") from None
    except OSError as error:
        fix = "Free some space" if is_disk_full(error) else "Make it writable"
        raise UserError(f"Cannot write to {place}: {error.strerror}. {fix}, or {other_place}.") from None


def _check_writable(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(b" ")


@contextlib.contextmanager
def open_run_folder(options: Options, task_name: str) -> Iterator[RunFolder]:
    """Makes or reopens the folder, and holds it. The lock dies with the process, however that ends."""
    exact = options.resume or options.run_dir
    other_place = f"choose another {'--run-dir' if exact else '--output-dir'}"
    if options.resume:
        other_place = "copy the folder to another place and --resume the copy"
    with _unwritable_explained(exact or options.output_dir, other_place):
        folder = RunFolder(exact or _new_folder(options, task_name))
        _check_writable(folder.path)
        if options.resume and not options.save_ckpt_path:
            _check_writable(folder.checkpoints(options))
        lock = filelock.FileLock(folder.path / _LOCK)
        lock.acquire(timeout=0)
    try:
        if options.save_ckpt_path:
            copying = "copy it to another place and give that to" if options.resume else "choose another"
            with _unwritable_explained(options.save_ckpt_path, f"{copying} --save-ckpt-path"):
                checkpoints = folder.checkpoints(options)
                _check_writable(checkpoints if options.resume else checkpoints.parent)
        if not options.resume:
            folder.check_unused()
            elsewhere = folder.checkpoints(options)
            if elsewhere.is_dir() and any(elsewhere.iterdir()):
                raise UserError(f"{elsewhere} holds another run's checkpoints. Choose another --save-ckpt-path.")
        yield folder
    finally:
        lock.release()
