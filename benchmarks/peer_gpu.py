"""`Trainer` at its best on a GPU: bfloat16, fused AdamW, and batches that other processes pad ahead of time."""

from __future__ import annotations

import json
import signal
import time
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import torch
import transformers

from benchmarks.harness import Figures


class _Setting(NamedTuple):
    sampling: str
    compile_mode: str | None = None
    padding_multiple: int | None = None


_SETTINGS = {
    "dynamic padding": _Setting("random"),
    "length grouping": _Setting("group_by_length"),
    "torch.compile": _Setting("group_by_length", "default"),
    # A graph is recorded for each shape, so the lengths are rounded up to a few.
    "CUDA graphs": _Setting("group_by_length", "reduce-overhead", padding_multiple=16),
}


class _EpochClock(transformers.TrainerCallback):
    """Times the latest epoch from the end of its first update, which waits for the loader."""

    def __init__(self, on_cpu: bool) -> None:
        self._on_cpu = on_cpu
        self._started = 0.0
        self.seconds = 0.0

    def _now(self) -> float:
        if not self._on_cpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_epoch_begin(self, *arguments: Any, **keywords: Any) -> None:
        self._started = 0.0

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        self._started = self._started or self._now()

    def on_epoch_end(self, *arguments: Any, **keywords: Any) -> None:
        self.seconds = self._now() - self._started


def train(options: Mapping[str, Any], setting: str, micro_batches: int, on_cpu: bool, seconds: int) -> Figures:
    """Does the run that pipetune's `options` describe, and returns the examples a second of its last epoch.

    The process ends after `seconds`.
    """
    signal.alarm(seconds)
    chosen = _SETTINGS[setting]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model"])
    loading = {}
    is_modernbert = transformers.AutoConfig.from_pretrained(options["model"]).model_type == "modernbert"
    if is_modernbert and transformers.utils.is_flash_attn_2_available():
        loading["attn_implementation"] = "flash_attention_2"
    network = transformers.AutoModelForSequenceClassification.from_pretrained(options["model"], **loading)
    rows = [json.loads(line) for line in Path(options["data.train_file"]).read_text().splitlines()]
    token_ids = tokenizer([row["sentence1"] for row in rows])["input_ids"]
    features = [{"input_ids": ids, "labels": row["label"]} for ids, row in zip(token_ids, rows)]
    arguments = transformers.TrainingArguments(
        options["output_dir"],
        per_device_train_batch_size=options["global_batch.size"] // micro_batches,
        gradient_accumulation_steps=micro_batches,
        num_train_epochs=options["num_epochs"],
        weight_decay=0.01,
        use_cpu=on_cpu,
        bf16=True,
        optim="adamw_torch_fused",
        train_sampling_strategy=chosen.sampling,
        torch_compile=chosen.compile_mode is not None,
        torch_compile_mode=chosen.compile_mode,
        dataloader_num_workers=0 if on_cpu else 4,
        logging_nan_inf_filter=False,  # it would make the host wait for each loss
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=chosen.padding_multiple)
    clock = _EpochClock(on_cpu)
    trainer = transformers.Trainer(network, arguments, collator, train_dataset=features, callbacks=[clock])
    trainer.train()
    trainer.save_model()
    return {"rate": (len(features) - options["global_batch.size"]) / clock.seconds}
