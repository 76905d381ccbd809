"""The config, tokenizer and weights that the options name."""

from __future__ import annotations

import functools
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from pipetune.data_utils.tokens.tokenizer import Tokenizer
from pipetune.data_utils.tokens.tokenizer_files import FOLLOWS_TRANSFORMERS
from pipetune.model import mean_pooling, partial, sentence_folders
from pipetune.model.blocks import Block, parameters_of
from pipetune.model.families import ENCODERS, read_encoder_config
from pipetune.model.families.base import EncoderConfig
from pipetune.model.sentence_folders import ModulesStore, SentenceModel
from pipetune.model.weights import InitialWeights, SafetensorsStore, Tensors, TensorStore, comparable_name, save_tensors
from pipetune.options.migrations import migrated_model_config
from pipetune.options.publishing import without_paths
from pipetune.options.training import ENCODER_TASKS, Options, Pooling
from pipetune.utilities import hub
from pipetune.utilities.arithmetic import round_up
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import SETTINGS_KEY, ModelSource, refuse_partial_checkpoint
from pipetune.utilities.writing import FORMAT_VERSION, write_json

log = logging.getLogger(__name__)

GRAPHCORE_TOKENIZER = "bert-base-uncased"

_STALE_CONFIG_KEYS = ("_name_or_path", "num_labels", "_num_labels", "torch_dtype", "finetuning_task", "tokenizer_class")
# No embedder reads these, but transformers warns of a bare encoder that lacks them.
_BARE_POOLER = ("pooler.dense.weight", "pooler.dense.bias")
_MOST_SPARE_ROWS = 128  # word tables are padded to a multiple of up to this


def _saved_weights(path: str) -> ModelSource | Path:
    """A Hugging Face folder (a saved model and a checkpoint both are one), or the prefix of a TensorFlow checkpoint."""
    given = Path(os.path.expanduser(path))
    checkpoints = [*given.glob("checkpoints/update-*[0-9]"), *given.glob("update-*[0-9]")]
    folders = [given, given / "model", *sorted(checkpoints, reverse=True)]
    for folder in [given.parent] if given.name == "model.safetensors" else folders:
        if any(folder.glob("model.safetensors*")):
            return ModelSource(str(folder), "--pretrained-ckpt-path")
    for index in (Path(f"{given}.index"), given, *given.glob("*.index")):
        if index.suffix == ".index" and index.is_file():
            return given if given.is_dir() else index.with_suffix("")
    for folder in folders:
        refuse_partial_checkpoint(folder, f"--pretrained-ckpt-path {path}")
    raise UserError(
        f"--pretrained-ckpt-path {path} {'holds no weights' if given.exists() else 'does not exist'}. "
        "Give a run folder, a checkpoint, a saved model or a TensorFlow checkpoint."
    )


class Pretrained:
    """The model that a run starts from. Its config, tokenizer and weights are each fetched when first needed."""

    def __init__(
        self,
        options: Options,
        default_model: str,
        open_keras_checkpoint: Callable[[Path], TensorStore] | None = None,
        *,
        as_trained: bool = False,
    ) -> None:
        """`open_keras_checkpoint` is passed in because it needs TensorFlow.

        With `as_trained`, a saved model lacks what was added to it for mean pooling.
        """
        self._options, self._open_keras_checkpoint, self._as_trained = options, open_keras_checkpoint, as_trained
        self._saved = _saved_weights(options.pretrained_ckpt_path) if options.pretrained_ckpt_path else None
        self._source: ModelSource | None = None  # None for a `bert_config`
        if isinstance(self._saved, ModelSource) and not (options.model or options.bert_config):
            self._source = self._saved
        elif options.model or not options.bert_config:
            self._source = ModelSource(options.model or default_model)
        self.name = self._source.name if self._source else "bert_config"
        self.resumed_config: Mapping[str, Any] = {}  # that of the checkpoint, in a run that is resumed
        self._tokenizer_source = self._source or ModelSource(GRAPHCORE_TOKENIZER, "--tokenizer")
        if options.tokenizer:
            self._tokenizer_source = ModelSource(options.tokenizer, "--tokenizer")

    @property
    def folder(self) -> Path | None:
        """The model's own, if it is on this machine and not from the Hub."""
        return self._source.folder if self._source else None

    @property
    def is_default(self) -> bool:
        options = self._options
        return not (options.model or options.tokenizer or options.bert_config or options.pretrained_ckpt_path)

    def replace_default(self, name: str) -> None:
        self.name = name
        self._source = self._tokenizer_source = ModelSource(name)
        for fetched in ("config", "tokenizer", "store", "sentence_model"):
            self.__dict__.pop(fetched, None)

    @property
    def pinned_names(self) -> dict[str, str]:
        """The options that name the model, with the commits that the Hub's files came from."""
        names = {"model": self._source.pinned_name} if self._source else {}
        return {**names, "tokenizer": self._tokenizer_source.pinned_name} if self._options.tokenizer else names

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        if self._source:
            config = migrated_model_config(self._source.config(), self.name)
            if self._added_tensors(self._source):
                config.update(mean_pooling.layer_count(read_encoder_config(config, self.name), -1))
            return config
        config = {"model_type": "bert", **self._options.model_dump()["bert_config"]}
        given, needed = config["vocab_size"], self.tokenizer.vocabulary_size
        if given < needed:
            config["vocab_size"] = round_up(needed, self._options.embedding_serialization_factor or 1)
            message = "bert_config.vocab_size is %d, but the tokenizer has %d tokens; the word table grows to %d rows"
            log.warning(message, given, needed, config["vocab_size"])
        return config

    def _added_tensors(self, source: ModelSource | Path | None) -> list[str]:
        return mean_pooling.added_tensors(source) if self._as_trained and isinstance(source, ModelSource) else []

    @property
    def head_pooling(self) -> Pooling:
        """What a trained head among the weights reads."""
        config = self.head_config
        if self._added_tensors(self._saved or self._source):
            return "mean"
        family = ENCODERS.get(str(config.get("model_type")))
        return family.saved_pooling(config) if family else "first"

    @property
    def usual_pooling(self) -> Pooling:
        """Returns the pooling that these weights were trained with."""
        source, config = self._saved or self._source, self._config_for_the_run()
        # An adapter is for the pretrained model, which lacks the layer that a saved model would add.
        can_export = config.family.mean_pooling == "setting" or (config.family.mean_pooling and not config.lora_rank)
        if can_export and isinstance(source, ModelSource) and mean_pooling.was_pretrained_with_mean(source):
            return "mean"
        return self.head_pooling

    def _config_for_the_run(self) -> EncoderConfig:
        options = self._options
        config = read_encoder_config(self.config, self.name, options.dropout)
        if not options.do_training:
            return config
        if (options.freeze_layers or 0) > config.layers - bool(options.lora.rank):
            most = f"{config.layers - 1}, which leaves one for lora.rank" if options.lora.rank else config.layers
            raise UserError(
                f"freeze_layers is {options.freeze_layers}, but {self.name} has {config.layers} blocks. "
                f"Lower --freeze-layers to at most {most}."
            )
        rank = options.lora.rank or 0
        return replace(config, frozen_layers=options.freeze_layers, lora_rank=rank, lora_alpha=options.lora.scaled_by)

    def encoder_config(self) -> EncoderConfig:
        """The encoder's settings under the run's options."""
        options, config = self._options, self._config_for_the_run()
        zeroed = [] if options.use_qkv_bias else ["query", "key", "value"]
        if not options.use_projection_bias:
            zeroed.append("projection")
        if zeroed and (self._source or self._saved):
            roles = ", ".join(zeroed)
            log.warning("As the config asks, the pretrained %s biases are dropped, which changes the model", roles)
        return replace(config, zeroed_biases=tuple(zeroed))

    @property
    def settings(self) -> Mapping[str, Any]:
        """What pipetune noted when it saved this model."""
        return self.config.get(SETTINGS_KEY) or {}

    @property
    def head_config(self) -> Mapping[str, Any]:
        """The config that was saved with the weights, and so describes their head."""
        if isinstance(self._saved, ModelSource) and self._saved.find("config.json"):
            return migrated_model_config(self._saved.config(), self._saved.name)
        return {} if self._saved else self.config

    def has_head_for(self, purpose: str) -> bool:
        """Returns whether the model's class in transformers ends in `purpose`, such as TokenClassification."""
        return any(str(name).endswith(purpose) for name in self.head_config.get("architectures") or ())

    @property
    def _weights_source(self) -> ModelSource | None:
        source = self._saved or self._source
        return source if isinstance(source, ModelSource) else None

    @property
    def has_modules(self) -> bool:
        """Returns whether the encoder is followed by modules of Sentence Transformers."""
        return sentence_folders.has_modules(self._weights_source, self.head_config)

    @property
    def is_modular_cross_encoder(self) -> bool:
        return sentence_folders.is_cross_encoder(self._weights_source, self.head_config)

    @functools.cached_property
    def sentence_model(self) -> SentenceModel:
        encoder = read_encoder_config(self.config, self.name)
        return sentence_folders.read_sentence_model(self._weights_source, self.head_config, encoder)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        source = self._tokenizer_source
        tokenizer = Tokenizer(source)
        rows = self.config.get("vocab_size") if self._source else None
        if isinstance(rows, int) and rows - tokenizer.vocabulary_size > _MOST_SPARE_ROWS:
            log.warning(
                "The tokenizer of %s has %s tokens, but the model's vocab_size is %s. If its vocab.txt or "
                "tokenizer.json is cut short or is another model's, replace it, or name the right one with --tokenizer",
                *(source.name, f"{tokenizer.vocabulary_size:,}", f"{rows:,}"),
            )
        return tokenizer

    @functools.cached_property
    def store(self) -> TensorStore | None:
        if isinstance(self._saved, Path):
            assert self._open_keras_checkpoint is not None
            return self._open_keras_checkpoint(self._saved)
        source = self._saved or self._source
        if source is None:
            return None
        store = SafetensorsStore(source.name, source.weight_files())
        for name in self._added_tensors(source):
            del store.shapes[comparable_name(name)]
        return store

    def initial_weights(self, blocks: Sequence[Block], reinitialise: Sequence[str] = ()) -> InitialWeights:
        parameters, stddev = parameters_of(blocks), self.config.get("initializer_range", 0.02)
        may_grow = [] if self._source else [p.name for p in parameters if "word_embeddings" in p.name]
        return InitialWeights(parameters, self.store, self._options.seed, stddev, reinitialise, may_grow)

    def initial_weights_with_modules(self, blocks: Sequence[Block]) -> InitialWeights:
        """Returns the weights of blocks that end in those of the `sentence_model`."""
        source = self._weights_source
        if not (source and self.store):
            return self.initial_weights(blocks)
        store = ModulesStore(self.store, source, self.sentence_model)
        return InitialWeights(parameters_of(blocks), store, self._options.seed, stddev=0)

    @functools.cached_property
    def _unused_pooler(self) -> Tensors:
        store = self.store
        return [(name, store.read(name)) for name in _BARE_POOLER if store and name in store.shapes]

    def _write_adapter(
        self, folder: Path, tensors: Mapping[str, np.ndarray], config: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> None:
        """Writes what PEFT must add to the starting model to get the saved one, as far as PEFT can."""
        options, source, encoder = self._options, self._saved or self._source, self._config_for_the_run()
        if not (isinstance(source, ModelSource) and options.use_qkv_bias and options.use_projection_bias):
            log.info("The saved model has no adapter for PEFT: transformers has no model like the one that was adapted")
            return
        exported_pooling = encoder.saved_pooling({**self.head_config, **config})
        has_other_pooling = "pooling" in settings or exported_pooling != encoder.saved_pooling(self.head_config)
        architecture = "" if has_other_pooling or self._added_tensors(source) else config["architectures"][0]
        # A folder is not named, so that the saved model can be published.
        on_the_hub = {"base_model_name_or_path": hub.split_name(source.name)[0], "revision": source.commit}
        base = {} if source.folder else on_the_hub
        partial.write_adapter(folder / partial.ADAPTER_FOLDER, tensors, encoder, base, architecture)

    def export(
        self,
        folder: Path,
        tensors: Tensors,
        config: Mapping[str, Any],
        settings: Mapping[str, Any],
        model_limit: int,
        *,
        is_bare: bool = False,
    ) -> None:
        """Writes a Hugging Face folder, with `config` on top of the model's own.

        The tensors of an encoder that `is_bare` lose the prefix that they have under a head.
        """
        kept = {key: value for key, value in without_paths(self.config).items() if key not in _STALE_CONFIG_KEYS}
        ours = {
            "dtype": "float32",
            SETTINGS_KEY: {"format_version": FORMAT_VERSION, FOLLOWS_TRANSFORMERS: True, **settings},
        }
        write_json(folder / "config.json", {**kept, **config, **ours})
        if self._options.lora.rank and self._options.task in ENCODER_TASKS:
            by_name = dict(tensors)
            if by_name:  # a checkpoint's model folder has no weights
                self._write_adapter(folder, by_name, config, settings)
            tensors = partial.merged(by_name.items(), self._config_for_the_run())
        if is_bare:
            tensors = [(comparable_name(name), value) for name, value in tensors]
        save_tensors(folder / "model.safetensors", tensors)
        self.tokenizer.save(folder, model_limit)

    def export_with_modules(
        self, folder: Path, tensors: Tensors, model: SentenceModel, settings: Mapping[str, Any]
    ) -> None:
        """Writes a folder that Sentence Transformers loads, and transformers as a bare encoder."""
        of_modules = {parameter.name for parameter in model.head.parameters.values()}
        by_name = dict(tensors)
        sentence_folders.write_sentence_model(
            folder, model, {name: by_name[name] for name in by_name.keys() & of_modules}
        )
        of_encoder = [(name, value) for name, value in by_name.items() if name not in of_modules]
        if of_encoder:
            of_encoder += self._unused_pooler
        encoder = read_encoder_config(self.config, self.name)
        config = {"architectures": [encoder.family.architecture.replace("ForSequenceClassification", "Model")]}
        self.export(folder, of_encoder, config, settings, model.max_length or encoder.max_length, is_bare=True)
