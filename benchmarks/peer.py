"""The peer: Hugging Face's trainers and PyTorch, with their own defaults wherever the recipe is silent."""

from __future__ import annotations

import tempfile
import time
from typing import Any, Sequence

import numpy as np
import torch
import transformers

from benchmarks.harness import BATCH, Figures
from benchmarks.turns import read_rows


def _encode(tokenizer: Any, rows: Sequence[dict[str, Any]], **settings: Any) -> Any:
    columns = [[row[name] for row in rows] for name in ("sentence1", "sentence2") if name in rows[0]]
    return tokenizer(*columns, truncation=True, max_length=128, **settings)


def as_features(encoded: Any, **more: Sequence[Any]) -> list[dict[str, Any]]:
    columns = {**encoded, **more}
    return [dict(zip(columns, values)) for values in zip(*columns.values())]


def classifier_features(tokenizer: Any, rows: Sequence[dict[str, Any]], padding: bool | str = False) -> list[Any]:
    return as_features(_encode(tokenizer, rows, padding=padding), labels=[row["label"] for row in rows])


def labelled_features(tokenizer: Any, path: str, padding: bool | str = False) -> list[dict[str, Any]]:
    return classifier_features(tokenizer, read_rows(path), padding)


def training_arguments(kind: Any, folder: str, **settings: Any) -> Any:
    recipe = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "learning_rate": 1e-4, "weight_decay": 0.01}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return kind(folder, use_cpu=True, warmup_steps=0.1, **{**recipe, **quiet, **settings})


def whole_job(model: str, rows: str, validation: str, is_grouped: bool, bf16: bool, compiled: bool) -> Figures:
    """Trains for one epoch, saves the model and scores it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    settings = {
        "train_sampling_strategy": "group_by_length" if is_grouped else "random",
        "per_device_eval_batch_size": BATCH,
        "bf16": bf16,
        "torch_compile": compiled,
    }
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            network,
            training_arguments(transformers.TrainingArguments, folder, **settings),
            train_dataset=labelled_features(tokenizer, rows),
            processing_class=tokenizer,
        )
        trainer.train()
        trainer.save_model()
        predicted = trainer.predict(labelled_features(tokenizer, validation))
    return {"accuracy": float(np.mean(predicted.predictions.argmax(1) == predicted.label_ids))}


def predict(model: str, rows: str) -> Figures:
    """`rows` are sorted by length already."""
    tokenizer, own = transformers.AutoTokenizer.from_pretrained(model), read_rows(rows)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model).eval()

    def run(part: Sequence[dict[str, Any]]) -> None:
        for start in range(0, len(part), 32):
            classifier(**_encode(tokenizer, part[start : start + 32], padding=True, return_tensors="pt"))

    with torch.inference_mode():
        run(own[:32])
        started = time.perf_counter()
        run(own)
    return {"rate": len(own) / (time.perf_counter() - started)}


def generate(model: str, rows: str, prefix: str) -> Figures:
    """Greedy, on batches of 32 that are sorted by length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model).eval()
    texts = sorted((prefix + row["source"] for row in read_rows(rows)), key=lambda text: len(tokenizer.encode(text)))

    def run(part: Sequence[str]) -> None:
        for start in range(0, len(part), 32):
            inputs = tokenizer(list(part[start : start + 32]), padding=True, return_tensors="pt")
            tokenizer.batch_decode(network.generate(**inputs, max_new_tokens=128, num_beams=1, do_sample=False))

    run(texts[:4])
    started = time.perf_counter()
    run(texts)
    return {"rate": len(texts) / (time.perf_counter() - started)}
