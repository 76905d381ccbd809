"""The peer for tags and answers. It finds its own targets and spans, so that it checks ours."""

from __future__ import annotations

import tempfile
from typing import Any, Sequence

import torch
import transformers

from benchmarks.peer import training_arguments
from benchmarks.turns import read_rows

_WINDOWS = {"truncation": "only_second", "max_length": 384, "stride": 128, "return_overflowing_tokens": True}
_LONGEST_ANSWER, _UNTAGGED = 30, -100


def tagger_features(tokenizer: Any, row: dict[str, Any], tag_names: Sequence[str]) -> dict[str, Any]:
    encoded = tokenizer(row["tokens"], is_split_into_words=True)
    labels = [_UNTAGGED if word is None else tag_names.index(row["tags"][word]) for word in encoded.word_ids()]
    return {**encoded, "labels": labels}


def answer_features(tokenizer: Any, row: dict[str, Any]) -> list[dict[str, Any]]:
    windows = tokenizer(row["question"].strip(), row["context"], **_WINDOWS)
    features = []
    characters = row["answer_start"], row["answer_start"] + len(row["answer"]) - 1
    for index in range(len(windows["input_ids"])):
        edges = [windows.char_to_token(index, character, sequence_index=1) for character in characters]
        start, end = (0, 0) if None in edges else edges
        inputs = {name: windows[name][index] for name in tokenizer.model_input_names}
        features.append({**inputs, "start_positions": start, "end_positions": end})
    return features


def _trainer(model: str, rows: str, folder: str, **settings: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return transformers.Trainer(
        transformers.AutoModelForQuestionAnswering.from_pretrained(model),
        training_arguments(transformers.TrainingArguments, folder, **settings),
        train_dataset=[feature for row in read_rows(rows) for feature in answer_features(tokenizer, row)],
        processing_class=tokenizer,
    )


def _best_answer(network: Any, tokenizer: Any, row: dict[str, Any]) -> str:
    windows, spans = tokenizer(row["question"].strip(), row["context"], return_offsets_mapping=True, **_WINDOWS), []
    for index, offsets in enumerate(windows["offset_mapping"]):
        outputs = network(**{name: torch.tensor([windows[name][index]]) for name in tokenizer.model_input_names})
        starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()
        inside = [place for place, side in enumerate(windows.sequence_ids(index)) if side == 1]
        for place, first in enumerate(inside):
            lasts = inside[place : place + _LONGEST_ANSWER]
            spans += [(starts[first] + ends[last], offsets[first][0], offsets[last][1]) for last in lasts]
    _, start, end = max(spans)
    return row["context"][start:end]


def _answers(network: Any, tokenizer: Any, rows: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    with torch.inference_mode():
        return {"answers": [_best_answer(network.eval(), tokenizer, row) for row in rows]}


def answer(model: str, rows: str) -> dict[str, list[str]]:
    network = transformers.AutoModelForQuestionAnswering.from_pretrained(model)
    return _answers(network, transformers.AutoTokenizer.from_pretrained(model), read_rows(rows))


def train_and_answer(model: str, rows: str, validation: str, epochs: int, rate: float, seed: int) -> Any:
    transformers.set_seed(seed)  # before the head is drawn
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(model, rows, folder, num_train_epochs=epochs, learning_rate=rate, seed=seed)
        trainer.train()
        return _answers(trainer.model, trainer.processing_class, read_rows(validation))
