"""Where a Hugging Face model's files come from: a folder or the Hub, each file fetched when it is first needed."""

from __future__ import annotations

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipetune.utilities import hub
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed

log = logging.getLogger(__name__)

SETTINGS_KEY = "pipetune"  # in a saved model's config.json
TRAINED_PART = "trained"  # a checkpoint has this file in place of the model's, if some weights are frozen
VALIDATION_TEXTS = "validation_texts.jsonl"  # in a run folder, beside its model
GRAPH = "model.onnx"

_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_ADAPTER_CONFIG = "adapter_config.json"
_USUAL_GRAPHS = GRAPH, f"onnx/{GRAPH}"
_GRAPH_DATA_SUFFIXES = "_data", ".data"  # of the file with a large graph's weights, from Optimum and from PyTorch


def refuse_partial_checkpoint(folder: Path, given: str) -> None:
    """`given` is the flag and the value that led to `folder`."""
    if (folder / f"{TRAINED_PART}.safetensors").is_file():
        raise UserError(
            f"{given} holds only the weights that were not frozen. Finish that run with `pipetune train --resume`, "
            "and give its folder."
        )


def read_json(path: Path, kind: type = dict) -> Any:
    """Returns the object in a file, or the list if `kind` is `list`."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON ({error}). Restore the file, or download it again.") from None
    if not isinstance(content, kind):
        what = "object" if kind is dict else "list"
        raise UserError(f"{path} should hold a JSON {what}. Restore the file, or download it again.")
    return content


@dataclass
class ModelSource:
    """A model by its folder or its Hub `NAME[@REVISION]`. What goes wrong is a `UserError` that names `option`."""

    name: str
    option: str = "--model"
    commit: str | None = None  # of the first file from the Hub. All later ones come from it too

    @property
    def pinned_name(self) -> str:
        """A name that will always mean the files that were read."""
        return f"{hub.split_name(self.name)[0]}@{self.commit}" if self.commit else self.name

    @property
    def folder(self) -> Path | None:
        """The local folder, if it is one. A run folder stands for its saved model."""
        path = Path(os.path.expanduser(self.name))
        if path.is_dir():
            is_run = not (path / "config.json").exists() and (path / "model").is_dir()
            return path / "model" if is_run else path
        if path.is_file():
            raise UserError(f"{self.option} {self.name} is a file. Give the folder that holds config.json.")
        repository, _ = hub.split_name(self.name)
        if repository.startswith((".", "~")) or os.path.isabs(repository) or repository.count("/") > 1:
            raise UserError(f"{self.option} {self.name}: there is no such folder. Check the path.")
        return None

    def find(self, filename: str) -> Path | None:
        folder = self.folder
        if folder:
            return folder / filename if (folder / filename).is_file() else None
        repository, revision = hub.split_name(self.name)
        try:
            path = hub.download(repository, filename, revision=self.commit or revision)
        except hub.HubError as error:
            if error.not_found:
                return None
            raise self._unavailable(filename, str(error)) from None
        self.commit = hub.commit_of(path, filename)
        return path

    def minor_json(self, filename: str, kind: type = dict) -> Any:
        """A file that a model can do without. A cached model need not fail for want of the Hub's word on it."""
        try:
            path = self.find(filename)
        except UserError:
            log.warning("The Hub did not say whether %s has a %s, so it is taken to have none", self.name, filename)
            return kind()
        return read_json(path, kind) if path else kind()

    def _unavailable(self, filename: str, reason: str) -> UserError:
        return UserError(
            f"Could not get {filename} of {self.name}: {reason}. Or give {self.option} a folder that holds the model."
        )

    def check_cached(self, filename: str) -> None:
        """Explains a needed file's absence when offline, where it does not mean that the model lacks the file."""
        if not self.folder and hub.is_offline():
            raise self._unavailable(filename, f"{hub.NOT_CACHED}. Unset that for one run")

    def has(self, filename: str) -> bool:
        """Returns True if the model is known to have the file, which is not downloaded."""
        if self.folder:
            return (self.folder / filename).is_file()
        repository, revision = hub.split_name(self.name)
        return hub.has_file(repository, filename, revision=self.commit or revision)

    def _graph_names(self) -> list[str]:
        """Returns the ONNX graph of the usual name, or else all that a folder has."""
        usual = next(filter(self.has, _USUAL_GRAPHS), None)
        folder = self.folder
        if usual or not folder:
            return [usual] if usual else []
        graphs = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))
        return [graph.relative_to(folder).as_posix() for graph in graphs]

    def is_onnx(self) -> bool:
        """Returns True if the model has a graph in place of weights. Neither is downloaded to find that out."""
        return not (self.has(_WEIGHTS) or self.has(_WEIGHTS_INDEX)) and bool(self._graph_names())

    def onnx_graph(self) -> Path | None:
        """Returns the graph of an ONNX model. A model that also has the weights themselves is not one."""
        if self.find(_WEIGHTS) or self.find(_WEIGHTS_INDEX):
            return None
        names = self._graph_names()
        if len(names) > 1:
            raise UserError(f"{self.name} holds {listed(names)}. Name the one to use {GRAPH}.")
        if not names:
            return None
        for data in filter(self.has, (names[0] + suffix for suffix in _GRAPH_DATA_SUFFIXES)):
            self.find(data)
        return self.find(names[0])

    def _refuse_adapter(self) -> None:
        path = self.find(_ADAPTER_CONFIG) if self.has(_ADAPTER_CONFIG) else None
        if path is None:
            return
        base = read_json(path).get("base_model_name_or_path") or "the model that it was trained on"
        what = f"{self.option} {self.name} is a PEFT adapter, which holds only changes to {base}."
        above = self.folder.resolve().parent if self.folder else None
        if above and (above / _WEIGHTS).is_file() and (above / "config.json").is_file():
            raise UserError(f"{what} Give the whole model in {above}.")
        raise UserError(
            f"{what} Merge the two with `peft.PeftModel.from_pretrained(BASE_MODEL, ADAPTER).merge_and_unload()"
            f".save_pretrained(FOLDER)`, save the tokenizer there too, and give that folder to {self.option}."
        )

    def config(self) -> dict[str, Any]:
        path = self.find("config.json")
        if path:
            return read_json(path)
        self._refuse_adapter()
        if self.folder and self._graph_names():
            raise UserError(
                f"{self.option} {self.name} has an ONNX graph, but no config.json. Give the folder that has the "
                "model's config.json and tokenizer, or copy those here."
            )
        if self.folder:
            raise UserError(
                f"{self.option} {self.name} has no config.json. Give the folder of a model, or of a finished run."
            )
        self.check_cached("config.json")
        what = "a revision of a model" if hub.split_name(self.name)[1] else "a model"
        raise UserError(
            f"{self.option} {self.name} is neither a folder nor {what} on the Hugging Face Hub. Check the spelling."
        )

    def weight_files(self) -> list[Path]:
        single = self.find(_WEIGHTS)
        if single:
            return [single]
        index = self.find(_WEIGHTS_INDEX)
        if index is None:
            if self.folder:
                refuse_partial_checkpoint(self.folder, f"{self.option} {self.name}")
            self._refuse_adapter()
            if self._graph_names():
                kind = "folder" if self.folder else "model"
                raise UserError(
                    f"{self.name} is an ONNX {kind}, which can only predict: it has no {_WEIGHTS}. Give {self.option} "
                    "the model that it was exported from."
                )
            self.check_cached(_WEIGHTS)
            raise UserError(
                f"{self.name} has no model.safetensors. Weights in a pickle (pytorch_model.bin) can run code, so they "
                "are never loaded. If you trust the model, convert it with transformers, as in "
                "`AutoModel.from_pretrained(NAME).save_pretrained(FOLDER)` (AutoModelForSequenceClassification keeps "
                "a classifier's head, and a T5 needs AutoModelForSeq2SeqLM), copy the tokenizer's files there, and "
                f"give that folder to {self.option}."
            )
        shards = {name: self.find(name) for name in sorted(set(read_json(index).get("weight_map", {}).values()))}
        missing = [name for name, path in shards.items() if path is None]
        if missing:
            self.check_cached(missing[0])
            raise UserError(f"{self.name} lacks {', '.join(missing)}, which its index lists. Download it again.")
        return [path for path in shards.values() if path]
