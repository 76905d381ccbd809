"""pipetune against Hugging Face and PyTorch, in turn on a quiet machine. Prints medians and their ratios."""

from __future__ import annotations

import argparse
import contextlib
import tempfile
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from benchmarks.harness import (
    BERT_BASE,
    BERT_TINY,
    T5_SMALL,
    Figures,
    absolute,
    in_turn,
    positive,
    print_table,
    run_job,
    train_pipetune,
    with_range,
)
from benchmarks.matmul import measure_peaks
from benchmarks.samples import T5_PREFIX, Rows
from benchmarks.training import CASES, RECIPE, SETTING_WORDS, Case, Peers, Setting, load_case, settings_without
from benchmarks.turns import EpochTurns
from pipetune.model.encoder import classifier_blocks
from pipetune.model.families import read_encoder_config
from pipetune.utilities.model_source import ModelSource

TIMED = {**RECIPE, "model": BERT_BASE, "do_validation": False}
LORA_RANK = 8


def _training_flops(case: Case) -> float:
    """Returns the FLOPs that an encoder's forward and backward passes take for an average example, unpadded."""
    config = read_encoder_config(ModelSource(case.model).config(), case.model)
    return 3 * sum(block.flops_per_token for block in classifier_blocks(config, 2)) * case.rows.lengths.mean()


@dataclass(frozen=True)
class Bench:
    data: Path | None
    cases: Sequence[str]
    settings: Sequence[Setting]  # of the peer
    repeats: int
    updates: int | None
    folder: Path

    @cached_property
    def peaks(self) -> dict[str, float]:
        return measure_peaks()

    def rows(self, task: str, split: str = "train") -> Rows:
        return Rows.of_glue(task, split, str(self.data / "glue") if self.data else None, BERT_BASE)

    def case(self, name: str) -> Case | None:
        return load_case(name, self.data, self.updates)

    def _race(self, case: Case, ours: Mapping[str, Mapping[str, Any]], lora_rank: int = 0) -> dict[str, Figures]:
        """Times pipetune with each of the changes of options in `ours`, and then the peer, whose fastest come first."""
        options = case.options(self.folder)
        with contextlib.ExitStack() as closing:
            peers = closing.enter_context(contextlib.closing(Peers(case, self.settings, self.folder, lora_rank)))
            contestants = {}
            for name, changes in ours.items():
                run = closing.enter_context(contextlib.closing(EpochTurns({**options, **changes}, case.updates)))
                contestants[f"{name} ({run.precision})"] = run.turn
            peers.warm_up()
            rivals, screened_out = peers.screen()
            medians = in_turn({**contestants, **rivals}, self.repeats, rivals)
        figures = {name: medians[name] for name in contestants}
        for name in sorted(rivals, key=lambda name: -medians[name]["rate"]):
            figures[name] = medians[name]
        return {**figures, **{f"{name} (one update)": own for name, own in screened_out.items()}}

    def _share_of_peak(self, name: str, gflops: float) -> str:
        peak = self.peaks["bfloat16" if "bfloat16" in name else "float32"]
        return f"{gflops:.0f} ({gflops / peak:.0%})"

    def training(self) -> None:
        ours = {"pipetune, no option": {}, "pipetune": {"precision": "float32"}}
        for case in filter(None, map(self.case, self.cases)):
            figures = self._race(case, ours)
            names = list(figures)
            columns = ["", "examples/s", "the first's lead", "peak GB"]
            table = self._lead_table(figures)
            if case.task != "text_to_text":
                flops = _training_flops(case)
                columns.append("useful GFLOP/s (of the type's peak)")
                for row, name in zip(table, names):
                    row.append(self._share_of_peak(name, figures[name]["rate"] * flops / 1e9))
            title = f"Training {case.title}, whose mean is {case.rows.lengths.mean():.1f} tokens."
            if self.settings:
                fastest = names[len(ours)]
                lead = figures[names[0]]["rate"] / figures[fastest]["rate"]
                title += f" pipetune's lead over the fastest peer ({fastest}): {lead:.2f}x."
            print_table(title, columns, table)

    def compile(self) -> None:
        """Fills the cache of `torch.compile`, which needs no quiet machine and shortens the other parts."""
        for case in filter(None, map(self.case, self.cases)):
            for setting in self.settings:
                if setting.compiled and setting.is_grouped:
                    with contextlib.closing(Peers(case, [setting], self.folder)) as peers:
                        peers.warm_up()

    @staticmethod
    def _lead_table(figures: Mapping[str, Figures]) -> list[list[str]]:
        first = next(iter(figures.values()))
        return [
            [name, with_range(own, "rate", 2), f"{first['rate'] / own['rate']:.2f}x", f"{own['memory']:.2f}"]
            for name, own in figures.items()
        ]

    def _print_leads(self, title: str, unit: str, figures: Mapping[str, Figures]) -> None:
        print_table(title, ["", unit, "the first's lead", "peak GB"], self._lead_table(figures))

    def partial_training(self) -> None:
        case = self.case("sst2")
        assert case
        ours: dict[str, dict[str, Any]] = {
            f"LoRA of rank {LORA_RANK}": {"lora.rank": LORA_RANK},
            "six blocks frozen": {"freeze_layers": 6},
            "all weights": {},
        }
        self._print_leads(f"Training a part of {case.title}", "examples/s", self._race(case, ours, LORA_RANK))

    def prediction(self) -> None:
        for task, batches in {"sst2": 7, "mrpc": 4}.items():
            rows = self.rows(task, "validation")
            chosen = rows.sorted_batches(batches)
            path = rows.write(self.folder / "timed.jsonl", chosen)
            warm_up = rows.write(self.folder / "warm-up.jsonl", chosen[:64])
            options = {"model": BERT_BASE, "backend": "cpu", "data.validation_file": path, "data.test_file": warm_up}
            contestants = {
                "pipetune": partial(run_job, "ours", "predict", options={**options, "max_seq_length": 128}),
                "PyTorch, sorted": partial(run_job, "peer", "predict", model=BERT_BASE, rows=path),
            }
            self._print_leads(f"Prediction with BERT-base on {task}", "rows/s", in_turn(contestants, self.repeats))

    def command(self) -> None:
        rows = self.rows("sst2")
        train = rows.write(self.folder / "train.jsonl")
        validation = self.rows("sst2", "validation").write(self.folder / "validation.jsonl")
        options = {**RECIPE, "model": BERT_TINY, "data.train_file": train, "data.validation_file": validation}

        def peer(setting: Setting) -> Figures:
            figures = run_job("peer", "whole_job", model=BERT_TINY, rows=train, validation=validation, **vars(setting))
            return {**figures, "rate": len(rows.records) / figures["wall"]}

        rivals = {f"Trainer, {setting}": partial(peer, setting) for setting in self.settings}
        medians = in_turn({"pipetune": partial(train_pipetune, options), **rivals}, self.repeats, rivals)
        table = [
            [name, with_range(own, "wall"), f"{own['wall'] / medians['pipetune']['wall']:.2f}x"]
            for name, own in medians.items()
        ]
        title = "The whole command: BERT-Tiny, one epoch of SST-2, validation and export"
        print_table(title, ["", "wall s", "pipetune's lead"], table)

    def pipeline(self) -> None:
        case = self.case("mrpc")
        assert case
        options = {**case.options(self.folder), "layout": "exact", "global_batch.grad_acc_steps_per_replica": 16}
        with contextlib.ExitStack() as closing:
            contestants = {}
            for schedule in ("1f1b", "sequential"):
                run = EpochTurns({**options, "pipeline": {"stages": 2, "schedule": schedule}}, case.updates)
                contestants[schedule] = closing.enter_context(contextlib.closing(run)).turn
            medians = in_turn(contestants, self.repeats)
        self._print_leads(f"Two stages of one thread each: {case.title}, 16 micro-batches", "examples/s", medians)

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

    def generation(self) -> None:
        if self.data is None:
            print("generation is left out: it needs Multi30k under --data.")
            return
        sentences = Rows.of_multi30k(self.data, "val")
        path = sentences.write(self.folder / "timed.jsonl", range(256))
        options = {
            **RECIPE,
            "task": "text_to_text",
            "model": T5_SMALL,
            "prefix": T5_PREFIX,
            "data.validation_file": path,
            "data.test_file": sentences.write(self.folder / "warm-up.jsonl", range(4)),
        }
        contestants = {
            "pipetune": partial(run_job, "ours", "predict", options=options),
            "generate": partial(run_job, "peer", "generate", model=T5_SMALL, rows=path, prefix=T5_PREFIX),
        }
        title = "Greedy generation with t5-small, 256 sentences of Multi30k"
        self._print_leads(title, "sentences/s", in_turn(contestants, self.repeats))


PARTS = ("compile", "training", "partial_training", "prediction", "command", "pipeline", "recomputation", "generation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=absolute, help="See docs/benchmarks.md.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="Of the parts compile and training.")
    parser.add_argument(
        "--skip", nargs="+", choices=SETTING_WORDS, default=(), help="Leaves out these settings of the peer."
    )
    parser.add_argument("--no-peer", action="store_true", help="Trains with pipetune alone.")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--updates", type=positive, help="Timed updates in a turn. Unset: by the case.")
    arguments = parser.parse_args()
    settings = [] if arguments.no_peer else settings_without(arguments.skip)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.data, arguments.cases, settings, arguments.repeats, arguments.updates, Path(folder))
        for part in arguments.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
