"""pipetune against Hugging Face and PyTorch, in turn on a quiet machine. Prints medians and their ratios."""

from __future__ import annotations

import argparse
import os
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np

from benchmarks import ours
from benchmarks.harness import (
    BERT_BASE,
    BERT_TINY,
    MODERNBERT,
    T5_SMALL,
    in_turn,
    print_table,
    run_job,
    run_python,
    train_pipetune,
    with_range,
)
from benchmarks.samples import BATCH, SEED, Rows, unshuffled
from pipetune.model.encoder import classifier_blocks
from pipetune.model.families import read_encoder_config
from pipetune.utilities.model_source import ModelSource

PEERS = ("full", "dynamic", "grouping", "compiled")
TASKS = ("sst2", "mrpc")
WINDOW = 384
RECIPE = {
    "backend": "cpu",
    "max_seq_length": 128,
    "num_epochs": 1,
    "seed": SEED,
    "global_batch.size": BATCH,
    "optimizer_opts.learning_rate.max_learning_rate": 1e-4,
}
TIMED = {**RECIPE, "model": BERT_BASE, "do_validation": False}


@dataclass(frozen=True)
class Bench:
    data: Path | None
    repeats: int
    updates: int
    peers: Sequence[str]
    folder: Path

    @property
    def glue(self) -> str | None:
        return str(self.data / "glue") if self.data else None

    def rows(self, task: str, split: str = "train") -> Rows:
        return Rows.of_glue(task, split, self.glue, BERT_BASE)

    def training(self) -> None:
        config = read_encoder_config(ModelSource(BERT_BASE).config(), BERT_BASE)
        flops_per_token = 3 * sum(block.flops_per_token for block in classifier_blocks(config, 2))
        for task in TASKS:
            rows = self.rows(task)
            shuffled, grouped = rows.shuffled_updates(self.updates), rows.grouped_updates(self.updates, self.folder)
            # Fully padded updates all cost the same, so one of them is enough.
            peers = {"full padding": shuffled[: 2 * BATCH], "dynamic padding": shuffled, "length grouping": grouped}
            peers["length grouping, compiled"] = grouped
            wanted = [name for name, word in zip(peers, PEERS) if word in self.peers]
            options = {**TIMED, "data.train_file": rows.write(self.folder / "ours.jsonl", unshuffled(shuffled))}
            contestants = {"pipetune": partial(train_pipetune, options)}
            for name in wanted:
                path = rows.write(self.folder / name, peers[name])
                settings = {"padding": "max_length" if "full" in name else False, "compiled": "compiled" in name}
                contestants[name] = partial(run_job, "peer", "train", model=BERT_BASE, rows=path, **settings)
            medians = in_turn({**contestants, "products": partial(run_job, "peer", "matrix_rate")}, self.repeats)
            best, table = medians.pop("products")["highest rate"], []
            for name, own in medians.items():
                tokens = rows.lengths[peers.get(name, shuffled)[BATCH:]].mean()
                useful = own["rate"] * tokens * flops_per_token / 1e9
                table.append(
                    [
                        *(name, with_range(own, "rate", 2), f"{medians['pipetune']['rate'] / own['rate']:.2f}x"),
                        *(f"{tokens:.1f}", f"{useful:.0f} ({useful / best:.0%})"),
                        *(f"{own['memory']:.2f}", f"{own['wall']:.0f}"),
                    ]
                )
            title = (
                f"Training BERT-base on {task}, whose mean is {rows.lengths.mean():.1f} tokens. Best matrix product: "
                f"{best:.0f} GFLOP/s. --dry-run estimates {ours.estimated_memory(options):.2f} GB."
            )
            columns = ["", "examples/s", "pipetune's lead", "tokens/example", "useful GFLOP/s", "peak GB", "wall s"]
            print_table(title, columns, table)

    def _duel(self, title: str, unit: str, contestants: dict[str, Any]) -> None:
        medians = in_turn(contestants, self.repeats)
        first = next(iter(medians.values()))
        rows = [
            [name, with_range(own, "rate", 2), f"{first['rate'] / own['rate']:.2f}x", f"{own['memory']:.2f}"]
            for name, own in medians.items()
        ]
        print_table(title, ["", unit, "the first's lead", "peak GB"], rows)

    def _same_updates(self, model: str) -> tuple[dict[str, Any], Any]:
        """On SST-2: our options, and the peer with dynamic padding."""
        rows = Rows.of_glue("sst2", "train", self.glue, model)
        chosen = rows.shuffled_updates(self.updates)
        options = {
            **TIMED,
            "model": model,
            "data.train_file": rows.write(self.folder / "ours.jsonl", unshuffled(chosen)),
        }
        return options, partial(run_job, "peer", "train", model=model, rows=rows.write(self.folder / "peer", chosen))

    def modernbert(self) -> None:
        options, peer = self._same_updates(MODERNBERT)
        contestants = {"pipetune": partial(train_pipetune, options), "dynamic padding": peer}
        self._duel("Training ModernBERT-base on SST-2", "examples/s", contestants)

    def partial_training(self) -> None:
        options, peer = self._same_updates(BERT_BASE)
        contestants = {
            "LoRA of rank 8": partial(train_pipetune, {**options, "lora.rank": 8}),
            "six blocks frozen": partial(train_pipetune, {**options, "freeze_layers": 6}),
            "all weights": partial(train_pipetune, options),
            "PEFT, dynamic padding": partial(peer, lora_rank=8),
            "Trainer, dynamic padding": peer,
        }
        self._duel("Training a part of BERT-base on SST-2", "examples/s", contestants)

    def _windowed(self, title: str, rows: Rows, job: str, peer_updates: int) -> None:
        """Each row is one window, so that both trainers make the same updates."""
        chosen = rows.shuffled_updates(self.updates)
        own = rows.write(self.folder / "ours.jsonl", unshuffled(chosen))
        theirs = rows.write(self.folder / "peer", chosen[: (1 + peer_updates) * BATCH])
        contestants = {
            "pipetune": partial(train_pipetune, {**TIMED, "max_seq_length": WINDOW, "data.train_file": own}),
            "Trainer": partial(run_job, "peer_spans", job, model=BERT_BASE, rows=theirs),
        }
        self._duel(f"{title}; the mean is {rows.lengths[chosen[BATCH:]].mean():.1f} tokens", "examples/s", contestants)

    def spans(self) -> None:
        if self.data is None:
            print("spans is left out: it needs WNUT 17 and XQuAD under --data.")
            return
        sentences, questions = Rows.of_wnut(self.data, BERT_BASE), Rows.of_xquad(self.data, BERT_BASE).up_to(WINDOW)
        self._windowed("BERT-base on WNUT 17, against dynamic padding", sentences, "train_tagger", self.updates)
        # Fully padded updates all cost the same, so one of them is enough.
        self._windowed("BERT-base on XQuAD, against padding to 384", questions, "train_reader", 1)

    def prediction(self) -> None:
        for task, batches in zip(TASKS, (7, 4)):
            rows = self.rows(task, "validation")
            chosen = rows.sorted_batches(batches)
            path, warm_up = (
                rows.write(self.folder / "a.jsonl", chosen),
                rows.write(self.folder / "b.jsonl", chosen[:64]),
            )
            options = {"model": BERT_BASE, "backend": "cpu", "data.validation_file": path, "data.test_file": warm_up}
            contestants = {
                "pipetune": partial(run_job, "ours", "predict", options={**options, "max_seq_length": 128}),
                "PyTorch, sorted": partial(run_job, "peer", "predict", model=BERT_BASE, rows=path),
            }
            self._duel(f"Prediction with BERT-base on {task}", "rows/s", contestants)

    def command(self) -> None:
        train, validation = (self.rows("sst2", s).write(self.folder / f"{s}.jsonl") for s in ("train", "validation"))
        options = {**RECIPE, "model": BERT_TINY, "data.train_file": train, "data.validation_file": validation}
        contestants = {
            "pipetune": partial(train_pipetune, options),
            "dynamic padding": partial(run_job, "peer", "train", model=BERT_TINY, rows=train, validation=validation),
        }
        medians = in_turn(contestants, self.repeats)
        rows = [
            [name, with_range(own, "wall"), f"{own['wall'] / medians['pipetune']['wall']:.2f}x", f"{own['rate']:.0f}"]
            for name, own in medians.items()
        ]
        title = "The whole command: BERT-Tiny, one epoch of SST-2, validation and export"
        print_table(title, ["", "wall s", "pipetune's lead", "examples/s"], rows)

    def pipeline(self) -> None:
        rows = self.rows("mrpc")
        options = {
            **TIMED,
            "data.train_file": rows.write(self.folder / "ours.jsonl", unshuffled(rows.shuffled_updates(self.updates))),
            "layout": "exact",
            "global_batch.grad_acc_steps_per_replica": 16,
        }
        contestants = {
            schedule: partial(train_pipetune, {**options, "pipeline": {"stages": 2, "schedule": schedule}})
            for schedule in ("1f1b", "sequential")
        }
        self._duel("Two stages of one thread each: BERT-base, MRPC, 16 micro-batches", "examples/s", contestants)

    def recomputation(self) -> None:
        def contestant(length: int, recomputes: bool) -> Any:
            layout = {"layout": "exact", "global_batch.micro_batch_size": 4, "enable_recomputation": recomputes}
            own = {**TIMED, **layout, "data.train_file": path, "max_seq_length": length, "global_batch.size": 4}
            return partial(run_job, "ours", "make_updates", options=own, count=1)

        records = [{"text": "many words " * 300, "label": index % 2} for index in range(4)]
        path = Rows(records, np.full(4, 512)).write(self.folder / "long.jsonl")
        contestants = {
            "short": contestant(4, False),
            "kept": contestant(512, False),
            "recomputed": contestant(512, True),
        }
        medians = in_turn(contestants, self.repeats)
        without = medians.pop("short")["memory"]
        rows = [[name, f"{own['memory']:.2f}", f"{own['memory'] - without:.2f}"] for name, own in medians.items()]
        print_table("BERT-base on four rows of 512 tokens", ["activations", "peak GB", "over rows of 4 tokens"], rows)

    def text_to_text(self) -> None:
        if self.data is None:
            print("text_to_text is left out: it needs Multi30k under --data.")
            return

        def sentences(split: str) -> Rows:
            folder = Path(str(self.data), "translation", "multi30k")
            sides = [(folder / f"{split}.{side}").read_text("utf-8").split("\n")[:-1] for side in ("en", "de")]
            records = [{"source": source, "target": target} for source, target in zip(*sides)]
            return Rows(records, np.array([len(record["source"] + record["target"]) for record in records]))

        train, validation, prefix = sentences("train"), sentences("val"), "translate English to German: "
        common = {**TIMED, "task": "text_to_text", "model": T5_SMALL, "prefix": prefix}
        peer, chosen = partial(run_job, "peer", model=T5_SMALL, prefix=prefix), train.shuffled_updates(self.updates)
        path = train.write(self.folder / "ours.jsonl", unshuffled(chosen))
        contestants = {
            "pipetune": partial(train_pipetune, {**common, "data.train_file": path}),
            "Seq2SeqTrainer": partial(peer, "train_text_to_text", rows=train.write(self.folder / "peer", chosen)),
        }
        self._duel("Training t5-small on Multi30k", "examples/s", contestants)

        path = validation.write(self.folder / "a.jsonl", range(256))
        files = {"data.validation_file": path, "data.test_file": validation.write(self.folder / "b.jsonl", range(4))}
        contestants = {
            "pipetune": partial(run_job, "ours", "predict", options={**common, **files, "do_validation": True}),
            "generate": partial(peer, "generate", rows=path),
        }
        self._duel("Greedy generation with t5-small, 256 sentences of Multi30k", "sentences/s", contestants)


PARTS: dict[str, Callable[[Bench], None]] = {
    part.__name__: part
    for part in (
        *(Bench.training, Bench.modernbert, Bench.partial_training, Bench.prediction, Bench.command),
        *(Bench.spans, Bench.pipeline, Bench.recomputation, Bench.text_to_text),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), help="See docs/benchmarks.md.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="Of the training part.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--updates", type=int, default=4, help="Timed updates per run, after one to warm up.")
    arguments = parser.parse_args()
    # A machine compiles the kernels once, so that is kept out of the runs and shown by itself.
    kernels = "-c", "import pipetune.backends.cpu.fused"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = str(Path(folder, "kernels"))
        first, second = (run_python(*kernels)[1]["wall"] for _ in range(2))
        print(f"Compiling the CPU kernels took {first - second:.0f} s, which no figure below includes.")
        for part in arguments.parts:
            PARTS[part](Bench(arguments.data, arguments.repeats, arguments.updates, arguments.peers, Path(folder)))


if __name__ == "__main__":
    main()
