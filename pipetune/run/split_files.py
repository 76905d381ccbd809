"""What a run folder keeps of its splits, for a resume, for runs that start from its model, and for `export --int8`."""

from __future__ import annotations

import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from pipetune.data_utils.history import History, SplitRecord
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.sniffing.reading import Reading, specs_in
from pipetune.options.training import Options
from pipetune.run.folder import RunFolder
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import SETTINGS_KEY
from pipetune.utilities.writing import FORMAT_VERSION, whole_file, write_json, write_rows

# It stands beside the model, and not in it, since it tells which texts it was trained on.
SPLITS = "splits.npz"
READING = "reading.json"  # the `ReadSpec` of each file, with its reasons

_COMPUTED = "computed_"  # begins the name of each of `SplitRecord.computed`
_MOST_TEXTS = 500
_LEVELS_BELOW_A_RUN = 3  # as in RUN/checkpoints/update-N/model.safetensors


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as stored:
            arrays = dict(stored)
        if arrays["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} is from a newer pipetune. Upgrade pipetune to open it.")
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"{path} cannot be read ({error}). Restore it, or delete it.") from None
    return arrays


def starting_run(options: Options) -> Path | None:
    """Returns the run folder that holds the weights that this run starts from, if one does."""
    return run_holding(options.pretrained_ckpt_path or options.model)


def run_holding(start: str | None) -> Path | None:
    """Returns the run folder that holds the weights at this path, if one does."""
    path = Path(os.path.expanduser(start or "")).resolve()
    if not start or not path.exists():
        return None
    for depth, folder in enumerate([path, *path.parents][: _LEVELS_BELOW_A_RUN + 1]):
        is_inside = depth == 0 or path.relative_to(folder).parts[0] in ("model", "checkpoints")
        if is_inside and (folder / "config.yml").is_file() and (folder / "metrics.jsonl").is_file():
            return folder
    return None


def stored_history(run: Path) -> History | None:
    """Returns the history that a run began with, if it has stored one."""
    if not (run / SPLITS).is_file():
        return None
    stored = _read(run / SPLITS)
    flags = bool(stored["began_in_format_1"]), bool(stored["is_incomplete"])
    computed = {name[len(_COMPUTED) :]: array for name, array in stored.items() if name.startswith(_COMPUTED)}
    return History(stored["learnt_before"], stored.get("validation_rows"), *flags, computed=computed)


def write_reading(folder: Path, reading: Reading | None) -> None:
    if reading and any(spec.file for spec in reading.specs):
        write_json(folder / READING, reading.as_records())


def read_specs(options: Options, checkpoint_config: Mapping[str, Any]) -> list[ReadSpec]:
    """Returns how a resumed run has read its files. One of format 1 noted only their columns, in its checkpoints."""
    path = Path(os.path.expanduser(str(options.resume)), READING)
    if not path.is_file():
        return specs_in((checkpoint_config.get(SETTINGS_KEY) or {}).get("reading", []), "the checkpoint's config")
    try:
        return specs_in(json.loads(path.read_bytes()), str(path))
    except (OSError, json.JSONDecodeError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read ({error}). Restore it, or delete it.") from None


def history_after(run: Path) -> History | None:
    """Returns the history of a run that starts from this one's model, if this one has stored its rows."""
    if not (run / SPLITS).is_file():
        return None
    stored = _read(run / SPLITS)
    return History(stored["learnt"], is_incomplete=bool(stored["is_incomplete"]))


def write_splits(folder: Path, history: History, record: SplitRecord) -> None:
    arrays = {
        "format_version": np.array(FORMAT_VERSION),
        "began_in_format_1": np.array(history.is_format_1),
        "is_incomplete": np.array(history.is_incomplete),
        "learnt_before": history.learnt,
        "learnt": record.learnt,
        **{_COMPUTED + name: array for name, array in record.computed.items()},
    }
    if record.validation_rows is not None:
        arrays["validation_rows"] = record.validation_rows
    packed = io.BytesIO()
    np.savez(packed, **arrays)  # type: ignore[arg-type]
    with whole_file(folder / SPLITS) as stream:
        stream.buffer.write(packed.getvalue())


def write_validation_texts(folder: Path, columns: Sequence[Sequence[str]]) -> None:
    """Writes rows from all over the split."""
    if not columns:
        return
    count = len(columns[0])
    rows = np.unique(np.linspace(0, count - 1, min(count, _MOST_TEXTS)).astype(int)).tolist()
    names = ("text", "text_pair")
    with whole_file(RunFolder(folder).validation_texts) as stream:
        write_rows(stream, ({name: texts[row] for name, texts in zip(names, columns)} for row in rows), ".jsonl")
