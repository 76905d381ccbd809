"""Trains each recipe of docs/benchmarks.md and prints its scores."""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import pipetune
from benchmarks.harness import BERT_TINY, T5_SMALL, print_table
from pipetune.data_utils.splits.glue import TASKS

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_RATES = "optimizer_opts.learning_rate"
SEEDS = (1, 2, 3)

Row = Sequence[Any]


def tiny(epochs: int, rate: float) -> dict[str, Any]:
    """The peer's recipe, in which the last model is scored."""
    recipe = {"model": BERT_TINY, "max_seq_length": 128, "global_batch.size": 32, "validation.every": "end"}
    return {**recipe, "num_epochs": epochs, f"{_RATES}.max_learning_rate": rate}


def split_files(folder: Path, **names: str) -> dict[str, Any]:
    return {f"data.{split}_file": folder / name for split, name in names.items()}


def spread(scores: Sequence[float]) -> str:
    return f"{statistics.mean(scores):.4f} ({', '.join(f'{score:.3f}' for score in scores)})"


class Recipes:
    def __init__(self, data: Path, runs: Path) -> None:
        self._data, self._runs = data, runs

    def _train(self, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
        """A run that is already in the folder is finished, not made again."""
        folder = self._runs / name.replace(" ", "_").replace(",", "")
        if (folder / "config.yml").exists():
            return pipetune.train({"resume": folder, "logging": "ERROR"})
        return pipetune.train({**options, "run_dir": folder, "logging": "ERROR"})

    def _row(self, name: str, options: Mapping[str, Any], metrics: Sequence[str], split: str = "validation") -> Row:
        scores = self._train(name, options)[split]
        return name, ", ".join(f"{metric} {scores[metric]:.4f}" for metric in metrics)

    def _over_seeds(self, name: str, options: Mapping[str, Any], metrics: Sequence[str]) -> Iterator[Row]:
        runs = [self._train(f"{name} {seed}", {**options, "seed": seed})["validation"] for seed in SEEDS]
        for metric in metrics:
            yield name, f"{metric} {spread([scores[metric] for scores in runs])}"

    def glue(self) -> Iterator[Row]:
        for task, recipe in {"sst2": tiny(1, 1e-4), "mrpc": tiny(4, 1e-4), "stsb": tiny(4, 3e-4)}.items():
            options = {**recipe, "glue_task": task, "dataset_dir": self._data / "glue"}
            yield from self._over_seeds(task, options, TASKS[task].metrics)

    def float16(self) -> Iterator[Row]:
        for precision in ("float32", "float16", "mixed_float16"):
            options = {**tiny(4, 3e-4), "glue_task": "stsb", "dataset_dir": self._data / "glue", "seed": 1}
            name = "stsb 1" if precision == "float32" else f"stsb 1, {precision}"
            yield self._row(name, {**options, "precision": precision}, ["pearson"])

    def xla(self) -> Iterator[Row]:
        options = {**tiny(1, 1e-4), "glue_task": "sst2", "dataset_dir": self._data / "glue", "backend": "cpu"}
        yield from self._over_seeds("sst2", options, ["accuracy"])
        for precision in ("float32", "mixed_bfloat16"):
            changes = {"xla": True, "precision": precision}
            yield from self._over_seeds(f"sst2, xla, {precision}", {**options, **changes}, ["accuracy"])

    def tables(self) -> Iterator[Row]:
        banking = split_files(self._data / "tables/banking77", train="train.csv", validation="test.csv")
        yield from self._over_seeds("banking77", {**tiny(6, 1e-3), **banking}, ["accuracy"])

        emotions = split_files(self._data / "tables/goemotions", train="train.tsv", validation="dev.tsv")
        yield self._row("GoEmotions", {**tiny(2, 1e-3), **emotions}, ["micro_f1", "macro_f1", "roc_auc"])

        records = split_files(self._data / "tfrecord/mrpc", train="train.tf_record", validation="eval.tf_record")
        yield self._row("mrpc 1, TFRecords", {**tiny(4, 1e-4), **records, "seed": 1}, ["accuracy", "f1"])

    def phases(self) -> Iterator[Row]:
        nusax = self._data / "tables/nusax"
        options = {
            **split_files(nusax, train="english/train.csv", validation="indonesian/test.csv"),
            "later_phases": [{"train_file": nusax / "indonesian/train.csv", "num_epochs": 2}],
            **{"model": MULTILINGUAL, "num_epochs": 2, "global_batch.size": 16, "validation.every": "end"},
        }
        for language, phase in zip(("English", "then Indonesian"), self._train("NusaX", options)["train"]["phases"]):
            yield f"NusaX, {language}", ", ".join(f"{n} {phase['validation'][n]:.4f}" for n in ("accuracy", "macro_f1"))

    def ranking(self) -> Iterator[Row]:
        """Of every five queries, three are for training, one for validation and one for the test."""
        folder, files = self._data / "ranking/cranfield", {}
        lines = (folder / "first-stage.run").read_text().splitlines(keepends=True)
        for option, rests in {"train_pairs": (1, 2, 3), "valid_run": (4,), "test_run": (0,)}.items():
            files[option] = self._runs / f"cranfield.{option}"
            files[option].write_text("".join(line for line in lines if int(line.split()[0]) % 5 in rests))
        stray = self._runs / "cranfield.stray"  # the run's author indexed a record marker as a document
        stray.write_text("doc\t.I\t\n")
        common = {
            **{"model": BERT_TINY, "qrels": folder / "qrels.txt", "global_batch.size": 16, "num_epochs": 2},
            **{"datafiles": [folder / "documents.tsv", folder / "queries.tsv", stray], "validation.every": "end"},
            **{"optimizer_opts.weight_decay_rate": 0, "optimizer_opts.max_grad_norm": 0, **files},
            _RATES: {"schedule_name": "constant", "max_learning_rate": 1e-4, "head_learning_rate": 1e-3},
        }
        metrics = ("p_at_20", "ndcg_at_20", "map", "mrr")
        for ranker in ("vanilla_bert", "cedr_knrm", "cedr_pacrr", "cedr_drmm"):
            cut = {"max_document_length": 800, "max_query_length": 64 if ranker == "vanilla_bert" else 20}
            trained = {**common, **cut, "ranker": ranker}
            untrained = {**trained, "do_training": False, "do_validation": False}
            yield self._row(f"{ranker}, untrained", untrained, metrics, "test")
            yield self._row(ranker, trained, metrics, "test")
        first_stage = self._train("vanilla_bert", {})["test"]["first_stage"]
        yield "first stage", ", ".join(f"{metric} {first_stage[metric]:.4f}" for metric in metrics)

    def translation(self) -> Iterator[Row]:
        folder = self._data / "translation/multi30k"
        options = {
            **{"task": "text_to_text", "model": T5_SMALL, "prefix": "translate English to German:"},
            **{"max_seq_length": 512, "max_target_length": 128},
            **split_files(folder, train="train.en", validation="val.en"),
            **{"train_target_file": folder / "train.de", "validation_target_file": folder / "val.de"},
            **{"total_num_train_samples": 200 * 32, "global_batch.size": 32, "validation.every": "end"},
            _RATES: {"schedule_name": "warmuplinear", "max_learning_rate": 5e-4, "warmup_updates": 20},
        }
        yield self._row("Multi30k, untouched", {**options, "do_training": False}, ["bleu"])
        yield self._row("Multi30k", options, ["bleu"])


PARTS: dict[str, Callable[[Recipes], Iterator[Row]]] = {
    part.__name__: part
    for part in (
        *(Recipes.glue, Recipes.float16, Recipes.xla, Recipes.tables),
        *(Recipes.phases, Recipes.ranking, Recipes.translation),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="See docs/benchmarks.md.")
    parser.add_argument("--runs", type=Path, default=Path("runs/accuracy"), help="Runs in it are not repeated.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        print_table(part, ["run", "scores"], list(PARTS[part](Recipes(arguments.data, arguments.runs))))


if __name__ == "__main__":
    main()
