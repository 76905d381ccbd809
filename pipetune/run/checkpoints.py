"""Resumable state. A checkpoint is a saved model, plus the optimizer's moments and state.json.

Where some weights are frozen, it holds only the others, and a resume reads the rest from where the run began.
Tensors are float32 under their Hugging Face names, so any layout and back end can read them.
"""

from __future__ import annotations

import contextlib
import json
import logging
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from pipetune.backends.engine import WEIGHTS, Engine
from pipetune.model.blocks import Parameter, frozen_parameters, parameters_of
from pipetune.model.weights import SafetensorsStore, checksum_of, save_tensors
from pipetune.run.folder import RunFolder
from pipetune.run.setup import Setup
from pipetune.run.state import TrainerState
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import TRAINED_PART
from pipetune.utilities.writing import FORMAT_VERSION, PARTIAL_SUFFIX, remove_folder, whole_folder, write_json

log = logging.getLogger(__name__)

_STATE = "state.json"
_OUTCOMES = "validation_outcomes.npz"
_AS_TRAINED = "as_trained"  # the weights that model.safetensors holds in another form


class DamagedCheckpoint(Exception):
    """A checkpoint cannot be resumed from. The message is a clause that says why."""


def _checksum(path: Path) -> int:
    value = 0
    with open(path, "rb") as stream:
        while chunk := stream.read(2**22):
            value = zlib.crc32(chunk, value)
    return value


def _state_checksum(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: state[key] for key in state if key != "checksum"}, sort_keys=True).encode())


def _tensor_file(folder: Path, group: str) -> Path:
    return folder / f"{'model' if group == WEIGHTS else group}.safetensors"


def _frozen_checksum(setup: Setup) -> int:
    """Returns a checksum of the frozen weights as the run started, since an engine may have rounded its own."""
    frozen = {parameter.name for parameter in frozen_parameters(setup.workload.blocks)}
    return checksum_of(entry for entry in setup.task.initial_weights() if entry[0] in frozen)


@dataclass(frozen=True)
class Checkpoint:
    """One saved folder, with the content of its state.json."""

    folder: Path
    state: Mapping[str, Any]

    @classmethod
    def open(cls, folder: Path, *, verify: bool = True) -> Checkpoint:
        try:
            state = json.loads((folder / _STATE).read_text(encoding="utf-8"))
            version = state["format_version"]
            is_newer = version > FORMAT_VERSION
            if not is_newer and state["checksum"] != _state_checksum(state):
                raise DamagedCheckpoint(f"{_STATE} has changed")
            for name, expected in state["files"].items() if verify and not is_newer else ():
                if _checksum(folder / name) != expected:
                    raise DamagedCheckpoint(f"{name} is cut short or has changed")
        except FileNotFoundError as error:
            raise DamagedCheckpoint(f"{Path(error.filename).name} is missing") from None
        except (ValueError, KeyError, TypeError):
            raise DamagedCheckpoint(f"{_STATE} cannot be read") from None
        if is_newer:
            raise UserError(f"{folder} has format {version}, from a newer pipetune. Upgrade to open it.")
        return cls(folder, state)

    @property
    def trainer_state(self) -> TrainerState:
        state = TrainerState(**self.state["progress"])
        if self.state["format_version"] == 1:
            state.lacks_outcomes = state.best_update is not None
        return state

    @property
    def validation_outcomes(self) -> dict[int, np.ndarray]:
        """Returns the outcomes that cross-fitting had kept, by update."""
        if _OUTCOMES not in self.state["files"]:
            return {}
        with np.load(self.folder / _OUTCOMES) as stored:
            return {int(update): outcomes for update, outcomes in stored.items()}

    @property
    def is_partial(self) -> bool:
        return "frozen_checksum" in self.state

    def tensors(self, group: str, parameters: Sequence[Parameter]) -> Iterator[tuple[str, np.ndarray]]:
        """Yields a group's stored tensors. A partial checkpoint lacks the frozen ones."""
        files = [_tensor_file(self.folder, TRAINED_PART if group == WEIGHTS and self.is_partial else group)]
        if group == WEIGHTS and _tensor_file(self.folder, _AS_TRAINED).name in self.state["files"]:
            files.append(_tensor_file(self.folder, _AS_TRAINED))  # a later file's tensor replaces an earlier one's
        store = SafetensorsStore(str(self.folder), files)
        return (
            (p.name, store.read(p.name))
            for p in parameters
            if p.trainable or (group == WEIGHTS and not self.is_partial)
        )

    def restore(self, engine: Engine, setup: Setup) -> None:
        parameters = parameters_of(setup.workload.blocks)
        if self.is_partial:
            if _frozen_checksum(setup) != self.state["frozen_checksum"]:
                raise UserError(
                    f"The frozen weights of {setup.model_name} have changed since this run began, and its checkpoints "
                    "do not hold them. Restore that model, or start a new run."
                )
            trained = {parameter.name for parameter in parameters if parameter.trainable}
            engine.assign(WEIGHTS, (each for each in setup.task.initial_weights() if each[0] not in trained))
        for group in (WEIGHTS, *self.state["moments"]):
            engine.assign(group, self.tensors(group, parameters))
        engine.restore_counters(self.state["counters"])


class CheckpointManager:
    """Saves a run's checkpoints, keeps the newest and the best, and finds the one to resume from."""

    def __init__(self, run: RunFolder, setup: Setup) -> None:
        self.folder, self._setup = run.checkpoints(setup.options), setup
        self._of_frozen_weights: dict[str, int] = {}  # for state.json

    def path(self, update: int) -> Path:
        return self.folder / f"update-{update:08}"

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("update-" + "[0-9]" * 8), reverse=True)

    def prepare(self) -> None:
        """Notes the frozen weights' checksum before training, while the files are unchanged and memory is free."""
        if frozen_parameters(self._setup.workload.blocks):
            self._of_frozen_weights = {"frozen_checksum": _frozen_checksum(self._setup)}

    def _save_trained_part(self, folder: Path, engine: Engine) -> None:
        self._setup.task.export(folder, ())  # for the config and the tokenizer
        _tensor_file(folder, WEIGHTS).unlink(missing_ok=True)
        trained = {parameter.name for parameter in parameters_of(self._setup.workload.blocks) if parameter.trainable}
        save_tensors(
            _tensor_file(folder, TRAINED_PART), (each for each in engine.tensors(WEIGHTS) if each[0] in trained)
        )

    def save(self, engine: Engine, trainer_state: TrainerState, outcomes: Mapping[int, np.ndarray]) -> None:
        """`outcomes` are those of the validations that cross-fitting needs, by update."""
        task, moments = self._setup.task, self._setup.options.optimizer_opts.moment_names
        with whole_folder(self.path(trainer_state.update)) as folder, ThreadPoolExecutor(1 + len(moments)) as threads:
            # Side by side, since filling the page cache and checksums each keep a core busy.
            saving = [threads.submit(save_tensors, _tensor_file(folder, g), list(engine.tensors(g))) for g in moments]
            if self._of_frozen_weights:
                self._save_trained_part(folder, engine)
            else:
                task.export(folder, engine.tensors(WEIGHTS))
            if task.changed_by_export:
                as_trained = (entry for entry in engine.tensors(WEIGHTS) if entry[0] in task.changed_by_export)
                save_tensors(_tensor_file(folder, _AS_TRAINED), as_trained)
            for future in saving:
                future.result()
            if outcomes:
                np.savez(folder / _OUTCOMES, **{str(update): each for update, each in outcomes.items()})  # type: ignore[arg-type]
            files = sorted([*folder.glob("*.safetensors"), *folder.glob(_OUTCOMES)])
            state = {
                "format_version": FORMAT_VERSION,
                "progress": asdict(trainer_state),
                "counters": engine.counters(),
                "moments": list(moments),
                "layout": self._setup.plan.record(),
                "data": task.fingerprint(),
                **self._of_frozen_weights,
                "files": {file.name: checksum for file, checksum in zip(files, threads.map(_checksum, files))},
            }
            state = json.loads(json.dumps(state), parse_constant=lambda name: None)  # as it will be read back
            write_json(folder / _STATE, {**state, "checksum": _state_checksum(state)})
        self._rotate()

    def _rotate(self) -> None:
        """Keeps the newest, and the best as each of them knew it: a resume may fall back to any of them."""
        everything = self._newest_first()
        newest = everything[: self._setup.options.checkpoint.keep]
        kept = set(newest)
        for folder in newest:
            with contextlib.suppress(DamagedCheckpoint):
                kept.add(self.path(Checkpoint.open(folder, verify=False).trainer_state.best_update or 0))
        for folder in [*(set(everything) - kept), *self.folder.glob("*" + PARTIAL_SUFFIX)]:
            remove_folder(folder)

    def latest(self) -> tuple[Checkpoint | None, list[Path]]:
        """The checkpoint to resume from, and the damaged ones that are newer."""
        if any(self.folder.glob("*[0-9]" + PARTIAL_SUFFIX)):
            log.warning("A half-written checkpoint in %s is passed over", self.folder)
        damaged: list[Path] = []
        for folder in self._newest_first():
            try:
                return Checkpoint.open(folder), damaged
            except DamagedCheckpoint as error:
                log.warning("The checkpoint %s is damaged (%s); falling back past it", folder, error)
                damaged.append(folder)
        return None, damaged


def set_aside(damaged: Sequence[Path]) -> None:
    """Out of the way of rotation and of the next save, but not lost."""
    for folder in damaged:
        target = folder.with_name(folder.name + ".damaged")
        remove_folder(target)
        folder.rename(target)
