"""A pretrained encoder with a head for some labels: what training, `predict` and `evaluate` share."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.backends.plan import Workload
from pipetune.data_utils.batching.batches import Collator
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.tokens.examples import Examples
from pipetune.data_utils.tokens.tokenizing import encode_texts
from pipetune.model import mean_pooling
from pipetune.model.blocks import Block
from pipetune.model.encoder import classifier_blocks
from pipetune.model.families.base import EncoderConfig
from pipetune.model.ops import Array
from pipetune.model.partial import merged
from pipetune.model.pretrained import Pretrained
from pipetune.model.scope import Scope
from pipetune.model.weights import InitialWeights, Tensors
from pipetune.options.training import Pooling
from pipetune.tasks.checks import check_vocabulary
from pipetune.tasks.classification.collator import ClassificationCollator
from pipetune.tasks.classification.labels import head_fits, label_config, labels_of_model, with_decision_rule
from pipetune.tasks.classification.scaling import TargetScale
from pipetune.tasks.task import HostEngine, predict_logits
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import SETTINGS_KEY

WINDOWS_PER_EXAMPLE = 32  # in training an example's windows share a micro-batch, so they must fit in memory together


def _unchanged(scope: Scope[EncoderConfig], pooled: Array) -> Array:
    """Takes the place of the head."""
    return pooled


def _mean_over_windows(collator: Collator, examples: Examples, width: int, engine: InferenceEngine) -> np.ndarray:
    """Returns [examples, width]. `collator` has each window as an example, so a text may have any number of them."""
    counts = examples.segment_counts
    outputs = predict_logits(collator, range(int(counts.sum())), width, engine)
    if len(outputs) == len(examples):
        return outputs
    return (np.add.reduceat(outputs, examples.example_starts[:-1]) / counts[:, None]).astype(np.float32)


@dataclass(frozen=True)
class Classifier:
    """Turns texts into examples, and examples into logits."""

    pretrained: Pretrained
    config: EncoderConfig
    labels: LabelSpace
    max_length: int
    long_texts: str
    pooling: Pooling = "first"
    max_windows: int | None = None
    groups_windows: bool = False  # whether the head averages an example's windows, as training on long texts needs

    def __post_init__(self) -> None:
        if self.pooling == "mean" and not self.config.family.mean_pooling:
            raise UserError(
                f"pooling is mean, but no saved form of a model of type {self.config.model_type} could compute that in "
                "transformers. Leave --pooling out."
            )

    @property
    def reads_embeddings(self) -> bool:
        """Whether the head reads the mean of the tokens, with no pooler between: a sentence encoder's embedding."""
        return self.pooling == "mean" and self.config.family.mean_pooling == "layer"

    @property
    def remedy_for_cut_rows(self) -> str:
        if self.long_texts == "windows":
            return "a higher --max-windows reads more"
        return "--long-texts windows reads them whole"

    @property
    def blocks(self) -> list[Block]:
        make = mean_pooling.mean_classifier_blocks if self.reads_embeddings else classifier_blocks
        return make(replace(self.config, pooling=self.pooling), len(self.labels.names), grouped=self.groups_windows)

    def workload(self, encoded: Sequence[Examples] = ()) -> Workload:
        """`encoded` is all of the run's data, the training examples first."""
        if not encoded:
            return Workload(self.blocks, self.max_length, WINDOWS_PER_EXAMPLE if self.groups_windows else 1)
        lengths = np.concatenate([np.diff(examples.segment_starts) for examples in encoded])
        return Workload(
            self.blocks,
            self.max_length,
            most_segments=int(encoded[0].segment_counts.max()) if self.groups_windows else 1,
            segment_lengths=(int(lengths.min()), int(lengths.max())),
            tokens_per_example=float(encoded[0].lengths.mean()),
        )

    @property
    def head_names(self) -> list[str]:
        return [parameter.name for parameter in self.blocks[-1].parameters.values()]

    @property
    def keeps_head(self) -> bool:
        """Returns whether the pretrained model has a head for these labels."""
        model_labels = labels_of_model(self.pretrained.head_config, self.labels.problem)
        return head_fits(model_labels, self.labels) and self.pretrained.head_pooling == self.pooling

    @property
    def labels_as_exported(self) -> LabelSpace:
        """`labels`, with the temperature and the thresholds that were fitted for the head, if that is kept."""
        config = self.pretrained.head_config
        model_labels = labels_of_model(config, self.labels.problem)
        if model_labels is None or not self.keeps_head:
            return self.labels
        fitted = with_decision_rule(model_labels, config.get(SETTINGS_KEY) or {}, self.pretrained.name)
        other = fitted.other if fitted.other in self.labels.names else None
        return replace(self.labels, temperature=fitted.temperature, thresholds=fitted.thresholds, other=other)

    def initial_weights(self, scale: TargetScale | None = None) -> InitialWeights:
        weights = self.pretrained.initial_weights(self.blocks, [] if self.keeps_head else self.head_names)
        if scale is None or weights.store is None or set(weights.new) & set(self.head_names):
            return weights
        if scale.suits([weights.store.read(name) for name in self.head_names]):
            return replace(weights, changes=dict.fromkeys(self.head_names, scale.imported))
        return replace(weights, reinitialise=self.head_names)

    def encode(self, split: Split) -> Examples:
        examples = split.tokens
        if examples is None:
            tokenizer = self.pretrained.tokenizer
            examples = encode_texts(
                tokenizer, split.texts, self.max_length, self.long_texts, max_windows=self.max_windows
            )
        elif examples.lengths.max() > self.max_length:
            raise UserError(
                f"{split.source} holds rows of {examples.lengths.max()} tokens, which cannot be cut again to "
                f"{self.max_length}. Raise --max-seq-length, or write the records with a shorter length."
            )
        check_vocabulary(examples.token_ids, self.config.vocabulary, split.source, self.pretrained.name)
        return examples

    def collator(
        self, examples: Examples, targets: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> ClassificationCollator:
        return ClassificationCollator(examples, self.labels, targets, weights, self.groups_windows)

    def logits(self, examples: Examples, engine: InferenceEngine) -> np.ndarray:
        windows, _ = examples.divided(1)
        return _mean_over_windows(self.collator(windows), examples, len(self.labels.names), engine)

    @property
    def plain(self) -> Classifier:
        """The same model as it is applied: with its adapters merged, and each window on its own."""
        return replace(self, config=replace(self.config, lora_rank=0), groups_windows=False)

    def _merged(self, weights: Tensors) -> Tensors:
        return merged(weights, self.config) if self.config.lora_rank else weights

    def started(self, weights: Tensors, on_host: HostEngine) -> contextlib.closing[InferenceEngine]:
        """Returns an engine for the `plain` model, with these weights."""
        plain = self.plain
        collator = plain.collator(Examples.concatenate([]))
        return contextlib.closing(on_host(plain.workload(), collator, self._merged(weights)))

    def features(self, examples: Examples, weights: Tensors, on_host: HostEngine) -> np.ndarray:
        """[examples, width]: what the head reads, averaged over a text's windows."""
        plain = self.plain
        *encoder, head = plain.blocks
        workload = replace(plain.workload(), blocks=[*encoder, replace(head, function=_unchanged, parameters={})])
        windows, _ = examples.divided(1)
        collator = plain.collator(windows)
        with contextlib.closing(on_host(workload, collator, self._merged(weights))) as engine:
            return _mean_over_windows(collator, examples, self.config.width, engine)

    def export(self, folder: Path, tensors: Tensors, settings: Mapping[str, Any]) -> None:
        config = {"architectures": [self.config.family.architecture], **label_config(self.labels)}
        input_settings = {
            "max_seq_length": self.max_length,
            "long_texts": self.long_texts,
            "max_windows": self.max_windows,
        }
        config.update(self.config.pooling_entries(self.pooling))
        if self.reads_embeddings:
            input_settings["pooling"] = "mean"
            config.update(mean_pooling.layer_count(self.config, +1))
            longer = replace(self.config, layers=self.config.layers + 1, lora_rank=0)
            tensors = chain(tensors, mean_pooling.exported_constants(longer))
        self.pretrained.export(folder, tensors, config, {**input_settings, **settings}, self.max_length)
