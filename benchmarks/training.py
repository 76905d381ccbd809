"""What the training benchmarks train, and the settings of `Trainer` that they race against."""

from __future__ import annotations

import contextlib
import itertools
import json
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Callable, Collection, Mapping

from benchmarks.harness import (
    BATCH,
    BERT_BASE,
    BERT_TINY,
    MINILM,
    MODERNBERT,
    SEED,
    T5_SMALL,
    Figures,
    far_behind,
    say,
)
from benchmarks.samples import T5_PREFIX, Rows
from benchmarks.turns import Worker

RECIPE = {
    "backend": "cpu",
    "max_seq_length": 128,
    "num_epochs": 1,
    "seed": SEED,
    "global_batch.size": BATCH,
    "optimizer_opts.learning_rate.max_learning_rate": 1e-4,
}
WINDOW = 384  # tokens, for tags and answers
# A setting with less than this share of the best setting's rate, in one typical update, is timed no further.
WORTH_TIMING = 0.7
_MOST_TRIES = 3
_ENOUGH_SECONDS = 1.5
SETTING_WORDS = ("bfloat16", "float32", "eager", "compiled", "grouping", "dynamic")


@dataclass(frozen=True)
class Case:
    """A model, its training set, and the number of updates in a turn."""

    title: str
    model: str
    rows: Rows
    updates: int
    task: str = "classification"
    more_options: Mapping[str, Any] = field(default_factory=dict)

    def options(self, folder: Path) -> dict[str, Any]:
        """Writes the rows of one turn, and returns pipetune's options for them."""
        path = self.rows.write(folder / "turn.jsonl", self.rows.sample(self.updates * BATCH))
        return {**RECIPE, "task": self.task, "model": self.model, "data.train_file": path, **self.more_options}


def _glue_case(title: str, model: str, task: str, updates: int, data: Path | None) -> Case:
    return Case(title, model, Rows.of_glue(task, "train", str(data / "glue") if data else None, model), updates)


def _banking77_case(data: Path) -> Case:
    # The default, a probe, would change no update's cost, and takes seconds before the first.
    options = {"data.problem": "single_label", "head_start": "random"}
    return Case("MiniLM on banking77", MINILM, Rows.of_banking77(data, MINILM), 16, more_options=options)


def _multi30k_case(data: Path) -> Case:
    return Case(
        "t5-small on Multi30k", T5_SMALL, Rows.of_multi30k(data, "train"), 2, "text_to_text", {"prefix": T5_PREFIX}
    )


def _wnut_case(data: Path) -> Case:
    rows = Rows.of_wnut(data, BERT_BASE)
    return Case("BERT-base on WNUT 17", BERT_BASE, rows, 4, "token_classification", {"max_seq_length": WINDOW})


def _xquad_case(data: Path) -> Case:
    rows = Rows.of_xquad(data, BERT_BASE).up_to(WINDOW)  # one window each, so that both sides learn the same
    return Case("BERT-base on XQuAD", BERT_BASE, rows, 1, "question_answering", {"max_seq_length": WINDOW})


_GLUE_CASES = {
    "sst2": partial(_glue_case, "BERT-base on SST-2", BERT_BASE, "sst2", 4),
    "mrpc": partial(_glue_case, "BERT-base on MRPC", BERT_BASE, "mrpc", 2),
    "modernbert": partial(_glue_case, "ModernBERT-base on SST-2", MODERNBERT, "sst2", 4),
    "tiny": partial(_glue_case, "BERT-Tiny on SST-2", BERT_TINY, "sst2", 64),
}
_OTHER_CASES = {"minilm": _banking77_case, "t5": _multi30k_case, "wnut": _wnut_case, "xquad": _xquad_case}
CASES = (*_GLUE_CASES, *_OTHER_CASES)


def load_case(name: str, data: Path | None, updates: int | None = None) -> Case | None:
    """Returns None, and says so, if the case needs `data` and has none. GLUE is downloaded."""
    if name in _GLUE_CASES:
        case = _GLUE_CASES[name](data)
    elif data:
        case = _OTHER_CASES[name](data)
    else:
        print(f"{name} is left out: it needs its data set under --data.")
        return None
    return replace(case, updates=updates or case.updates)


@dataclass(frozen=True)
class Setting:
    """One way to run `Trainer`."""

    bf16: bool
    compiled: bool
    is_grouped: bool

    @property
    def words(self) -> tuple[str, str, str]:
        return (
            "grouping" if self.is_grouped else "dynamic",
            "bfloat16" if self.bf16 else "float32",
            "compiled" if self.compiled else "eager",
        )

    def __str__(self) -> str:
        batching = "length grouping" if self.is_grouped else "dynamic padding"
        return ", ".join([batching, *self.words[1:]])


def settings_without(skipped: Collection[str]) -> list[Setting]:
    """Returns every setting that has none of these `SETTING_WORDS`."""
    settings = itertools.starmap(Setting, itertools.product((True, False), repeat=3))
    return [setting for setting in settings if not set(setting.words) & set(skipped)]


class Peers:
    """`Trainer` in several settings. Those that differ only in their batches share a process."""

    def __init__(self, case: Case, settings: Collection[Setting], folder: Path, lora_rank: int = 0) -> None:
        """The processes load their models in the background."""
        lengths = folder / "lengths.json"
        lengths.write_text(json.dumps(case.rows.lengths.tolist()))
        arguments = {
            "task": case.task,
            "model": case.model,
            "rows": case.rows.write(folder / "whole.jsonl"),
            "lengths": str(lengths),
            "most_updates": case.updates,
            "prefix": case.more_options.get("prefix", ""),
            "lora_rank": lora_rank,
        }
        self._library = "PEFT" if lora_rank else "Trainer"
        self._updates = case.updates
        self._settings = settings
        self._workers = {
            (bf16, compiled): Worker("peer_training", "train", {**arguments, "bf16": bf16, "compiled": compiled})
            for bf16, compiled in {(setting.bf16, setting.compiled) for setting in settings}
        }

    def _turn(self, setting: Setting, updates: int) -> Figures:
        """A turn in which something was compiled is made again."""
        worker = self._workers[setting.bf16, setting.compiled]
        while True:
            figures = worker.turn(is_grouped=setting.is_grouped, updates=updates)
            if not figures.pop("compilations"):
                return figures

    def _best_update(self, setting: Setting) -> Figures:
        """A short update is noisy, and its first run pays for new shapes, so it gets further tries."""
        tries = [self._turn(setting, updates=1)]
        while len(tries) < _MOST_TRIES and sum(BATCH / figures["rate"] for figures in tries) < _ENOUGH_SECONDS:
            tries.append(self._turn(setting, updates=1))
        return max(tries, key=lambda figures: figures["rate"])

    def warm_up(self) -> None:
        """Makes a first update in each process, which compiles and allocates the optimizer's state."""
        for worker in self._workers.values():
            worker.wait_for_start()
        for worker in self._workers.values():
            worker.turn(is_grouped=True, updates=1)

    def screen(self) -> tuple[dict[str, Callable[[], Figures]], dict[str, Figures]]:
        """Times one typical update of each setting. Returns those worth more turns, and the others' figures."""
        named = {f"{self._library}, {setting}": setting for setting in self._settings}
        figures = {}
        for name, setting in named.items():
            figures[name] = self._best_update(setting)
            say(f"one update, {name}: rate {figures[name]['rate']:.4g}")
        slow = far_behind({name: own["rate"] for name, own in figures.items()}, WORTH_TIMING)
        contestants: dict[str, Callable[[], Figures]] = {
            name: partial(self._turn, setting, self._updates) for name, setting in named.items() if name not in slow
        }
        return contestants, {name: own for name, own in figures.items() if name in slow}

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for worker in self._workers.values():
                closing.callback(worker.close)
