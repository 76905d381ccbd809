"""The config, tokenizer and weights that the options name."""

from __future__ import annotations

import functools
import logging
import os
import re
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from pipetune.data_utils.tokenizer import Tokenizer
from pipetune.model.blueprint import Parameter
from pipetune.model.weights import SafetensorsStore, StartingWeights, TensorStore
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import ModelSource
from pipetune.utilities.writing import FORMAT_VERSION, write_json

log = logging.getLogger(__name__)

GRAPHCORE_TOKENIZER = "bert-base-uncased"
SETTINGS_KEY = "pipetune"  # in an export's config.json

_STALE_CONFIG_KEYS = ("_name_or_path", "num_labels", "_num_labels", "torch_dtype", "finetuning_task")


def _saved_weights(path: str) -> ModelSource | Path:
    """A Hugging Face folder (an export and a checkpoint both are one), or the prefix of a TensorFlow checkpoint."""
    given = Path(path).expanduser()
    checkpoints = [*given.glob("checkpoints/update-*[0-9]"), *given.glob("update-*[0-9]")]
    folders = [given, given / "model", *sorted(checkpoints, reverse=True)]
    for folder in [given.parent] if given.name == "model.safetensors" else folders:
        if any(folder.glob("model.safetensors*")):
            return ModelSource(str(folder), "--pretrained-ckpt-path")
    indexes = sorted(given.glob("*.index"), key=lambda index: index.stat().st_mtime)
    for index in (Path(f"{given}.index"), *([given] if given.suffix == ".index" else []), *reversed(indexes)):
        if index.is_file():
            return given if given.is_dir() else index.with_suffix("")
    raise UserError(
        f"--pretrained-ckpt-path {path} {'holds no weights' if given.exists() else 'does not exist'}. "
        "Give a run folder, a checkpoint, an export or a TensorFlow checkpoint."
    )


class Pretrained:
    """Only the config is fetched at once."""

    def __init__(self, options: Options, default_model: str) -> None:
        self._options = options
        self._saved = _saved_weights(options.pretrained_ckpt_path) if options.pretrained_ckpt_path else None
        self._source: ModelSource | None = None
        if options.bert_config and not options.model:
            self.name, self.config = "bert_config", {"model_type": "bert", **options.bert_config.model_dump()}
            self._fit_vocabulary()
            return
        own = self._saved if isinstance(self._saved, ModelSource) and not options.model else None
        self._source = own or ModelSource(options.model or default_model)
        self.name, self.config = self._source.name, self._source.config()
        if self.settings.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise UserError(f"{self.name} was saved by a newer pipetune. Upgrade pipetune to open it.")

    def _fit_vocabulary(self) -> None:
        needed = self.tokenizer.vocabulary_size
        if self.config["vocab_size"] < needed:
            factor = self._options.embedding_serialization_factor or 1
            grown = -(-needed // factor) * factor
            log.warning(
                "bert_config.vocab_size is %d, but the tokenizer has %d tokens; the word table grows to %d rows",
                *(self.config["vocab_size"], needed, grown),
            )
            self.config["vocab_size"] = grown

    @property
    def is_random(self) -> bool:
        return self._source is None and self._saved is None

    @property
    def settings(self) -> Mapping[str, Any]:
        """What pipetune noted when it exported this model."""
        return self.config.get(SETTINGS_KEY) or {}

    @property
    def head_config(self) -> Mapping[str, Any]:
        """The config that was saved with the weights, and so describes their head."""
        if isinstance(self._saved, ModelSource) and self._saved.find("config.json"):
            return self._saved.config()
        return {} if self._saved else self.config

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        named = self._options.tokenizer
        source = (
            ModelSource(named, "--tokenizer")
            if named
            else self._source or ModelSource(GRAPHCORE_TOKENIZER, "--tokenizer")
        )
        return Tokenizer(source)

    @functools.cached_property
    def store(self) -> TensorStore | None:
        if isinstance(self._saved, Path):
            from pipetune.keras_extensions.graphcore_checkpoint import GraphcoreCheckpoint

            return GraphcoreCheckpoint(self._saved)
        source = self._saved or self._source
        return SafetensorsStore(source.name, source.weight_files()) if source else None

    def starting_weights(self, parameters: Sequence[Parameter], renew: Sequence[str] = ()) -> StartingWeights:
        grown = [p.name for p in parameters if "word_embeddings" in p.name] if self._source is None else []
        deviation = self.config.get("initializer_range", 0.02)
        return StartingWeights(
            parameters, self.store, seed=self._options.seed, deviation=deviation, renew=renew, may_grow=grown
        )

    def export(
        self,
        folder: Path,
        tensors: Iterable[tuple[str, np.ndarray]],
        *,
        config: Mapping[str, Any],
        settings: Mapping[str, Any],
        model_limit: int,
    ) -> None:
        """Writes a Hugging Face folder, with `config` on top of the model's own."""
        kept = {key: value for key, value in self.config.items() if key not in _STALE_CONFIG_KEYS}
        ours = {"dtype": "float32", SETTINGS_KEY: {"format_version": FORMAT_VERSION, **settings}}
        write_json(folder / "config.json", {**kept, **config, **ours})
        save_tensors(folder / "model.safetensors", tensors)
        self.tokenizer.save(folder, model_limit)


def save_tensors(path: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    arrays = {name: np.ascontiguousarray(value, np.float32) for name, value in tensors}
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(arrays, str(path), metadata={"format": "pt"})  # the layout of the matrices is PyTorch's
    except SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))  # so that a full disk is known for one
        if number is None:
            raise
        raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error
    path.chmod(usual_mode)  # the library's file is readable by its owner alone
