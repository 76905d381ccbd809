"""Hugging Face's `Trainer` as a worker. Each turn is an epoch over a few batches that stand for a real epoch."""

from __future__ import annotations

import contextlib
import json
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.harness import BATCH, SEED, peak_memory
from benchmarks.peer import as_features, classifier_features, training_arguments
from benchmarks.peer_spans import answer_features, tagger_features
from benchmarks.turns import MOST_TURNS, answer, read_rows, requests


@dataclass(frozen=True)
class _Task:
    network: Any
    collator: Any
    encode: Callable[[Sequence[dict[str, Any]]], list[Any]]  # gives the features of each row
    micro_batches: int = 1


def _task(name: str, model: str, rows: Sequence[dict[str, Any]], prefix: str) -> _Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    padding = transformers.DataCollatorWithPadding(tokenizer)
    if name == "classification":
        classes = 1 + max(row["label"] for row in rows)
        network = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=classes)
        return _Task(network, padding, partial(classifier_features, tokenizer))
    if name == "token_classification":
        tags = sorted({tag for row in rows for tag in row["tags"]})
        network = transformers.AutoModelForTokenClassification.from_pretrained(model, num_labels=len(tags))
        collator = transformers.DataCollatorForTokenClassification(tokenizer)
        return _Task(network, collator, lambda chosen: [tagger_features(tokenizer, row, tags) for row in chosen])
    if name == "question_answering":
        # Each row is one window. An update is made in halves, to fit in memory.
        network = transformers.AutoModelForQuestionAnswering.from_pretrained(model)
        return _Task(network, padding, lambda chosen: [answer_features(tokenizer, row)[0] for row in chosen], 2)

    def encode_pairs(chosen: Sequence[dict[str, Any]]) -> list[Any]:
        sources = [prefix + row["source"] for row in chosen]
        return as_features(tokenizer(sources, text_target=[row["target"] for row in chosen]))

    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)
    return _Task(network, transformers.DataCollatorForSeq2Seq(tokenizer, network), encode_pairs)


def _epoch_batches(lengths: np.ndarray, is_grouped: bool) -> np.ndarray:
    """Returns the rows of each whole batch of one of `Trainer`'s epochs."""
    generator = torch.Generator().manual_seed(SEED)
    if is_grouped:
        order = np.array(get_length_grouped_indices(lengths.tolist(), BATCH, generator=generator))
    else:
        order = torch.randperm(len(lengths), generator=generator).numpy()
    return order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)


def typical_rows(batches: np.ndarray, lengths: np.ndarray, count: int) -> np.ndarray:
    """Cuts the batches into `count` bands by padded length, and returns the rows of the most average batch of each."""
    padded = lengths[batches].max(1)
    bands = np.array_split(np.argsort(padded, kind="stable"), count)
    chosen = [band[np.abs(padded[band] - padded[band].mean()).argmin()] for band in bands]
    return batches[chosen].ravel()


def _compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


class _Turns(transformers.TrainerCallback):
    """Waits for a request before each epoch, puts its batches into `features`, and answers with their rate."""

    def __init__(self, features: list[Any], features_for: Callable[..., list[Any]]) -> None:
        self._features = features
        self._features_for = features_for
        self._requests = requests()

    def on_epoch_begin(self, *arguments: Any, **keywords: Any) -> None:
        chosen = self._features_for(**next(self._requests))
        self._examples = len(chosen)
        self._features[:] = [chosen[index % len(chosen)] for index in range(len(self._features))]
        self._done = 0
        self._graphs = _compiled_graphs()
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak memory, which another turn may have set
        self._started = time.perf_counter()

    def on_step_end(self, arguments: Any, state: Any, control: Any, **keywords: Any) -> None:
        self._done += BATCH
        if self._done == self._examples:
            self._rate = self._examples / (time.perf_counter() - self._started)
            control.should_epoch_stop = True

    def on_epoch_end(self, *arguments: Any, **keywords: Any) -> None:
        answer({"rate": self._rate, "memory": peak_memory(), "compilations": _compiled_graphs() - self._graphs})


class _Trainer(transformers.Trainer):
    """Takes the features in their order."""

    def _get_train_sampler(self, *arguments: Any) -> Any:
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def _prepare_inputs(self, inputs: Any) -> Any:
        # torch.compile makes the length dynamic when it meets a second one. This skips the graph for the first.
        inputs = super()._prepare_inputs(inputs)
        for tensor in inputs.values():
            if self.args.torch_compile and tensor.ndim == 2:
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return inputs


def train(
    task: str,
    model: str,
    rows: str,
    lengths: str,
    most_updates: int,
    prefix: str,
    lora_rank: int,
    bf16: bool,
    compiled: bool,
) -> None:
    """Serves requests for some `updates` of an epoch over `rows` that `is_grouped` by length, or is not."""
    records = read_rows(rows)
    row_lengths = np.array(json.loads(Path(lengths).read_text()))
    parts = _task(task, model, records, prefix)
    network = parts.network
    if lora_rank:
        import peft

        network = peft.get_peft_model(network, peft.LoraConfig(task_type="SEQ_CLS", r=lora_rank))

    def features_for(is_grouped: bool, updates: int) -> list[Any]:
        chosen = typical_rows(_epoch_batches(row_lengths, is_grouped), row_lengths, updates)
        return parts.encode([records[row] for row in chosen])

    features = features_for(is_grouped=False, updates=most_updates)
    settings = {
        "per_device_train_batch_size": BATCH // parts.micro_batches,
        "gradient_accumulation_steps": parts.micro_batches,
        "num_train_epochs": 4 * MOST_TURNS,
        "bf16": bf16,
        "torch_compile": compiled,
    }
    with tempfile.TemporaryDirectory() as folder:
        arguments = training_arguments(transformers.TrainingArguments, folder, **settings)
        trainer = _Trainer(network, arguments, parts.collator, features)
    trainer.add_callback(_Turns(features, features_for))
    trainer.train()
