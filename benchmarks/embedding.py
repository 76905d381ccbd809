"""An embedder's scores, speed and memory, beside those of Sentence Transformers. The model is all-MiniLM-L6-v2."""

from __future__ import annotations

import argparse
import contextlib
import csv
import json
import random
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import pipetune
from benchmarks.accuracy import SEEDS, Recipes, Row, spread
from benchmarks.harness import (
    BATCH,
    BERT_TINY,
    MINILM,
    Figures,
    absolute,
    in_turn,
    print_table,
    run_job,
    run_pipetune,
    run_python,
    with_range,
)
from benchmarks.turns import EpochTurns, Worker, answer, requests, seconds

_RATE = "optimizer_opts.learning_rate.max_learning_rate"
_REPORTS_RECIPE = {"num_epochs": 2, _RATE: 5e-5, "max_seq_length": 256, "validation.every": "end"}
_SIMILARITY_EPOCHS = 1
_SIMILARITY_RATE = 5e-5
_TIMED_UPDATES = {"reports": 2, "stsb": 12}
_EMBEDDED_TEXTS = {"passages": 48, "sentences": 768}
_SEARCHED_SHARE = 3  # a peer tries its batch sizes on one in so many of the texts
_TURNS = 3
_RUNTIMES = {
    "float32": ("PyTorch", "ONNX Runtime", "OpenVINO"),
    "bfloat16": ("PyTorch", "OpenVINO"),
    "int8": ("ONNX Runtime", "OpenVINO"),
}

Contestants = Mapping[str, Callable[[], Figures]]


def embed(model: str, options: dict[str, Any], files: dict[str, str]) -> None:
    """A worker that embeds the texts that each request names."""
    texts = {name: json.loads(Path(path).read_text()) for name, path in files.items()}
    with pipetune.load(model, logging="ERROR", **options) as embedder:
        for request in requests():
            own = texts[request["name"]]
            answer({"rate": len(own) / seconds(embedder.embed, own)})


def _speed_rows(title: str, contestants: Contestants) -> Iterator[Row]:
    """The first contestant is ours. Each has been warmed up."""
    ours, *rivals = contestants
    figures = in_turn(contestants, _TURNS)
    for name, own in figures.items():
        lead = f"{figures[ours]['rate'] / own['rate']:.2f}x" if name in rivals else ""
        yield f"{title}: {name}", "a second, and our lead", f"{with_range(own, 'rate')} {lead}"


class Embedding(Recipes):
    def __init__(self, data: Path, runs: Path, seeds: Sequence[int], with_compiled: bool) -> None:
        super().__init__(data, runs)
        self._seeds = seeds
        self._with_compiled = with_compiled
        reports = data / "retrieval/annual-reports"
        self._reports = {
            "data.train_file": reports / "train_dataset.json",
            "data.validation_file": reports / "val_dataset.json",
        }

    def _report_pairs(self) -> list[dict[str, Any]]:
        found = json.loads(self._reports["data.train_file"].read_text())
        return [
            {"query": query, "passage": found["corpus"][found["relevant_docs"][name][0]]}
            for name, query in found["queries"].items()
        ]

    def _scored_pairs(self, split: str) -> list[dict[str, Any]]:
        with open(self._data / f"retrieval/stsb/stsb-en-{split}.csv", newline="", encoding="utf-8") as stream:
            rows = list(csv.reader(stream))
        return [{"sentence1": first, "sentence2": second, "score": float(score)} for first, second, score in rows]

    def _written(self, name: str, records: Sequence[Mapping[str, Any]]) -> str:
        path = self._runs / f"{name}.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(path)

    def _search_rows(self, name: str, options: Mapping[str, Any]) -> Iterator[Row]:
        runs = [self._train(f"{name} {seed}", {**options, "seed": seed}) for seed in self._seeds]
        yield name, "ndcg_at_10", spread([run["validation"]["ndcg_at_10"] for run in runs])
        for baseline in runs[0]["baselines"]["validation"]:
            yield (
                f"  {baseline}",
                "ndcg_at_10",
                spread([run["baselines"]["validation"][baseline]["ndcg_at_10"] for run in runs]),
            )

    def reports(self) -> Iterator[Row]:
        yield from self._search_rows("reports", self._reports)

    def peers_recipe(self) -> Iterator[Row]:
        yield from self._search_rows("reports by the peer's recipe", {**self._reports, **_REPORTS_RECIPE})

    def similarity(self) -> Iterator[Row]:
        train, test = (self._written(f"stsb-{split}", self._scored_pairs(split)) for split in ("train", "test"))
        recipe = {
            "task": "embedding",
            "num_epochs": _SIMILARITY_EPOCHS,
            _RATE: _SIMILARITY_RATE,
            "do_validation": False,
        }
        files = {"data.train_file": train, "data.test_file": test}
        runs = [self._train(f"stsb {seed}", {**recipe, **files, "seed": seed}) for seed in self._seeds]
        yield "STS-B", "spearman", spread([run["test"]["spearman"] for run in runs])
        yield "  The untrained model", "spearman", f"{runs[0]['untrained']['test']['spearman']:.4f}"
        peer = partial(run_job, "peer_embedding", "similarity_score", rows=train, test_rows=test, bf16=True)
        scores = [peer(epochs=_SIMILARITY_EPOCHS, rate=_SIMILARITY_RATE, seed=seed)["spearman"] for seed in self._seeds]
        yield "  Sentence Transformers", "spearman", spread(scores)

    def training(self) -> Iterator[Row]:
        """Both sides read 256 tokens of a passage. A turn is an epoch over the same few random pairs."""
        distinct_passages = list({pair["passage"]: pair for pair in self._report_pairs()}.values())
        settings = [(True, False), (False, False), *([(True, True)] if self._with_compiled else [])]
        for name, pairs in {"reports": distinct_passages, "stsb": self._scored_pairs("train")}.items():
            updates = _TIMED_UPDATES[name]
            rows = self._written(f"timed-{name}", random.Random(0).sample(pairs, updates * BATCH))
            with contextlib.ExitStack() as stack:
                ours = EpochTurns({"task": "embedding", "data.train_file": rows, "max_seq_length": 256}, updates)
                stack.callback(ours.close)
                contestants: dict[str, Callable[[], Figures]] = {f"pipetune, {ours.precision}": ours.turn}
                for bf16, compiled in settings:
                    peer = Worker("peer_embedding", "train", {"rows": rows, "bf16": bf16, "compiled": compiled})
                    stack.callback(peer.close)
                    peer.turn()
                    setting = ("bfloat16" if bf16 else "float32") + (", compiled" if compiled else "")
                    contestants[f"Sentence Transformers, {setting}"] = peer.turn
                yield from _speed_rows(f"Pairs of {name}", contestants)

    def _in_int8(self) -> str:
        folder = self._runs / "int8"
        if not folder.exists():
            pipetune.export(MINILM, folder, int8=True)
        return str(folder)

    def embedding(self) -> Iterator[Row]:
        """Tokenising is on the clock."""
        everything = {
            "passages": sorted({pair["passage"] for pair in self._report_pairs()}),
            "sentences": [pair["sentence1"] for pair in self._scored_pairs("train")],
        }
        files = {name: str(self._runs / f"{name}.json") for name in everything}
        for name, texts in everything.items():
            Path(files[name]).write_text(json.dumps(random.Random(0).sample(texts, _EMBEDDED_TEXTS[name])))
        for precision, runtimes in _RUNTIMES.items():
            model = self._in_int8() if precision == "int8" else MINILM
            options = {"precision": "mixed_bfloat16"} if precision == "bfloat16" else {}
            workers = {"pipetune": Worker("embedding", "embed", {"model": model, "options": options, "files": files})}
            for runtime in runtimes:
                arguments = {"runtime": runtime, "precision": precision, "files": files, "sample": _SEARCHED_SHARE}
                workers[runtime] = Worker("peer_embedding", "embed", arguments)
            with contextlib.ExitStack() as stack:
                for worker in workers.values():
                    stack.callback(worker.close)
                    worker.wait_for_start()
                for name in files:
                    contestants = {runtime: partial(worker.turn, name=name) for runtime, worker in workers.items()}
                    for warm_up in contestants.values():
                        warm_up()
                    yield from _speed_rows(f"{name}, {precision}", contestants)

    def int8(self) -> Iterator[Row]:
        for name, model in {"float32": MINILM, "int8": self._in_int8()}.items():
            scores = pipetune.evaluate(model, self._reports["data.validation_file"], logging="ERROR")
            yield f"reports, untrained, {name}", "ndcg_at_10", f"{scores['ndcg_at_10']:.4f}"

    def large_updates(self) -> Iterator[Row]:
        rows = self._written("stsb-train", self._scored_pairs("train"))
        unscored = self._written("stsb-unscored", [{**pair, "score": 1} for pair in self._scored_pairs("train")])
        for name, path in {"scored pairs": rows, "in-batch negatives": unscored}.items():
            for size, updates in [(BATCH, 8), (1024, 2)]:
                options = {"task": "embedding", "data.train_file": path, "do_validation": False}
                _, figures = run_pipetune(
                    {**options, "global_batch.size": size, "total_num_train_samples": size * updates}
                )
                yield f"STS-B, {name}, {size} an update", "peak GB", f"{figures['memory']:.2f}"

    def streaming(self) -> Iterator[Row]:
        """BERT-Tiny keeps this short. The memory that might grow with the rows is not the model's."""
        for count in (50_000, 1_000_000):
            source = self._runs / "short.csv"
            output = self._runs / "short.npy"
            source.write_text("id,text\n" + "".join(f"r{row},order {row % 997} is late\n" for row in range(count)))
            flags = ["--model", BERT_TINY, "--input", str(source), "--output", str(output), "--overwrite"]
            _, figures = run_python("-m", "pipetune", "embed", *flags)
            output.unlink()
            yield f"{count:,} short rows", "peak GB, seconds", f"{figures['memory']:.2f}, {figures['wall']:.0f}"


PARTS = "reports", "peers_recipe", "similarity", "training", "embedding", "int8", "large_updates", "streaming"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=absolute, required=True, help="See docs/benchmarks.md.")
    parser.add_argument("--runs", type=absolute, default="runs/embedding", help="Runs in it are not repeated.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--no-compiled", action="store_true", help="Leaves out the peer with torch.compile.")
    arguments = parser.parse_args()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    benchmark = Embedding(arguments.data, arguments.runs, arguments.seeds, not arguments.no_compiled)
    for part in arguments.parts:
        print_table(part, ["run", "measure", "value"], list(getattr(benchmark, part)()))


if __name__ == "__main__":
    main()
