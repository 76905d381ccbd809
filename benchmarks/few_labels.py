"""Runs with few labels or none, on banking77 and CLINC150: names, unlabelled text, to_label.csv, "other", a teacher."""

from __future__ import annotations

import argparse
import csv
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from benchmarks.accuracy import SEEDS, Recipes, Row, spread
from benchmarks.harness import print_table
from pipetune.data_utils.schemas.rows import Split
from pipetune.tasks.classification import guessing
from pipetune.tasks.classification.classifier import Classifier
from pipetune.tasks.task import HostEngine

TINY = "google/bert_uncased_L-2_H-128_A-2"
OTHER = "oos"
_ROUNDS = 4
_SKEW = 50
_BANKING_VALIDATION_ROWS = 1500
_TIMED_ROWS = 10_000
_MANY_ROWS = 1_000_000

Labelled = Sequence[Sequence[str]]  # rows of a text and its label


class Corpus(NamedTuple):
    """One data set. `outside` are texts in none of its classes: some to mix in, and some to score on."""

    name: str
    train: Labelled
    scored: Labelled
    outside: Sequence[str]
    scored_outside: Labelled = ()

    def by_class(self, seed: int) -> dict[str, list[Sequence[str]]]:
        """Returns each class's training rows, in a random order."""
        rows = defaultdict(list)
        for row in random.Random(seed).sample(self.train, len(self.train)):
            rows[row[1]].append(row)
        return dict(sorted(rows.items()))

    def few(self, count: int, seed: int) -> list[Sequence[str]]:
        return [row for rows in self.by_class(seed).values() for row in rows[:count]]


def _read(path: Path) -> list[list[str]]:
    with open(path, newline="", encoding="utf-8") as stream:
        return list(csv.reader(stream))[1:]


def corpora(data: Path, split: str) -> list[Corpus]:
    """banking77 has no validation file, so for that split some rows are cut from its training file."""
    clinc = json.loads((data / "tables/clinc150/data_full.json").read_text(encoding="utf-8"))
    train = _read(data / "tables/banking77/train.csv")
    scored = _read(data / "tables/banking77/test.csv")
    if split == "validation":
        random.Random(0).shuffle(train)
        scored = train[:_BANKING_VALIDATION_ROWS]
        train = train[_BANKING_VALIDATION_ROWS:]
    key = "val" if split == "validation" else "test"
    # Neither set has enough texts of its own outside its classes, so each borrows the other's.
    return [
        Corpus("banking77", train, scored, [text for text, _ in clinc["train"]]),
        Corpus("CLINC150", clinc["train"], clinc[key], [text for text, _ in train], clinc[f"oos_{key}"]),
    ]


def keep_frozen_vectors(path: Path) -> None:
    """Makes the runs of this process embed each unlabelled text only once, and keeps the vectors in a file."""
    embed = guessing.frozen_vectors
    known: dict[str, np.ndarray] = {}
    if path.exists():
        with np.load(path) as stored:
            known.update(zip(stored["texts"].tolist(), stored["vectors"]))

    def remembering(classifier: Classifier, rows: Split, on_host: HostEngine) -> np.ndarray:
        new_rows = [row for row, text in enumerate(rows.texts[0]) if text not in known]
        if new_rows:
            new = rows.take(new_rows)
            known.update(zip(new.texts[0], embed(classifier, new, on_host)))
            np.savez(path, texts=np.array(list(known)), vectors=np.stack(list(known.values())))
        return np.stack([known[text] for text in rows.texts[0]])

    guessing.frozen_vectors = remembering


class FewLabels(Recipes):
    def __init__(self, corpus: Corpus, runs: Path, seeds: Sequence[int]) -> None:
        super().__init__(runs, runs)
        self._corpus = corpus
        self._seeds = seeds
        self._texts = self._file("texts", [[text] for text, _ in corpus.train])
        self._test = self._file("test", corpus.scored)

    def _file(self, name: str, rows: Labelled) -> str:
        path = self._runs / f"{self._corpus.name}_{name.replace(' ', '_')}.csv"
        with open(path, "w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows([["text", "label"][: len(rows[0])], *rows])
        return str(path)

    def _run(self, name: str, seed: int, labelled: Labelled, data: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        """Without labelled rows, the run gets the class names."""
        name = f"{name} {seed}"
        given = {"train_file": self._file(name, labelled)} if labelled else {"classes": list(self._corpus.by_class(0))}
        results = self._train(f"{self._corpus.name} {name}", {"data": {**given, **data}, "seed": seed, **options})
        shutil.rmtree(Path(results["run_dir"], "checkpoints"), ignore_errors=True)
        return results

    def _scored(self, name: str, seed: int, labelled: Labelled, **options: Any) -> dict[str, Any]:
        return self._run(name, seed, labelled, {"unlabelled_file": self._texts, "test_file": self._test}, **options)

    def _accuracy(self, name: str, runs: Iterable[Mapping[str, Any]]) -> Row:
        return self._corpus.name, name, spread([run["test"]["accuracy"] for run in runs])

    def names(self) -> Iterator[Row]:
        yield self._accuracy("names and unlabelled text", (self._scored("names", seed, []) for seed in self._seeds))

    def three_rows(self) -> Iterator[Row]:
        runs = (self._scored("three", seed, self._corpus.few(3, seed)) for seed in self._seeds)
        yield self._accuracy("three rows a class, and unlabelled text", runs)

    def _after_rounds(self, seed: int) -> dict[str, Any]:
        """Each round labels as many of the first rows of to_label.csv as there are classes."""
        labels = {" ".join(text.split()): label for text, label in self._corpus.train}
        labelled = self._corpus.few(3, seed)
        count = len(labelled) // 3
        results = self._scored("three", seed, labelled)
        for number in range(1, _ROUNDS + 1):
            for text, _, _ in _read(Path(results["run_dir"], "to_label.csv"))[:count]:
                words = " ".join(text.split())
                labelled.append([text, labels.get(words) or labels[words[1:].strip()]])  # after an apostrophe
            test = {"test_file": self._test} if number == _ROUNDS else {}
            results = self._run(f"round {number}", seed, labelled, {"unlabelled_file": self._texts, **test})
        return results

    def _after_random_rows(self, seed: int) -> dict[str, Any]:
        labelled = self._corpus.few(3, seed)
        texts = {text for text, _ in labelled}
        others = [row for row in self._corpus.train if row[0] not in texts]
        added = random.Random(-seed).sample(others, _ROUNDS * len(labelled) // 3)
        return self._scored("random", seed, [*labelled, *added])

    def rounds(self) -> Iterator[Row]:
        yield self._accuracy("then four rounds of to_label.csv", map(self._after_rounds, self._seeds))
        yield self._accuracy("then as many random rows", map(self._after_random_rows, self._seeds))

    def _skewed_texts(self, seed: int) -> str:
        """The classes' sizes fall evenly on a log scale, and a third of all the texts are outside the classes."""
        classes = sorted(self._corpus.by_class(seed).values(), key=len, reverse=True)
        most = min(len(classes[0]), 2 * _SKEW)
        random.Random(seed).shuffle(classes)
        texts = []
        for rank, rows in enumerate(classes):
            size = round(most / _SKEW ** (rank / (len(classes) - 1)))
            texts += [text for text, _ in rows[-size:]]
        texts += random.Random(seed).sample(self._corpus.outside, len(texts) // 2)
        return self._file(f"skewed texts {seed}", [[text] for text in texts])

    def _skewed(self, name: str, count: int) -> Iterator[Row]:
        with_texts = []
        without = []
        for seed in self._seeds:
            labelled = self._corpus.few(count, seed)
            data = {"test_file": self._test}
            skewed = {**data, "unlabelled_file": self._skewed_texts(seed)}
            with_texts.append(self._run(f"{name} skewed", seed, labelled, skewed))
            without.append(self._run(f"{name} alone", seed, labelled, data))
        yield self._accuracy(f"{name}, and skewed text", with_texts)
        yield self._accuracy(f"{name} alone", without)

    def skewed(self) -> Iterator[Row]:
        return self._skewed("three rows a class", 3)

    def skewed_names(self) -> Iterator[Row]:
        return self._skewed("names", 0)

    def _rejecting(self, name: str, data: Mapping[str, Any]) -> Iterator[Row]:
        if self._corpus.scored_outside:
            test = self._file("test with other", [*self._corpus.scored, *self._corpus.scored_outside])
            data = {**data, "test_file": test, "other_class": OTHER}
            runs = [self._run(name, seed, self._corpus.few(10, seed), data)["test"] for seed in self._seeds]
            for metric in ("other_rejected", "in_scope_answered", "in_scope_accuracy"):
                yield self._corpus.name, f"{name}: {metric}", spread([run[metric] for run in runs])

    def other(self) -> Iterator[Row]:
        return self._rejecting("ten rows and unlabelled text", {"unlabelled_file": self._texts})

    def other_alone(self) -> Iterator[Row]:
        return self._rejecting("ten rows alone", {})

    def teacher(self) -> Iterator[Row]:
        runs = []
        for seed in self._seeds:
            labelled = self._corpus.few(10, seed)
            teacher = self._run("ten", seed, labelled, {"unlabelled_file": self._texts})
            runs.append(self._scored("student", seed, labelled, model=TINY, teacher=teacher["run_dir"]))
        yield self._accuracy("the ten-row teacher", (run["teacher"] for run in runs))
        yield self._accuracy("BERT-Tiny, its student", runs)
        for who in ("teacher", "student"):
            yield self._corpus.name, f"rows a second, {who}", f"{runs[0][who]['rows_per_second']:,.0f}"

    def _cost(self, name: str, *flags: str) -> Row:
        """Times a process of its own, which keeps no vectors."""
        folder = self._runs / "timed"
        shutil.rmtree(folder, ignore_errors=True)
        started = time.perf_counter()
        command = [sys.executable, "-m", "pipetune", "train", *flags, "--run-dir", str(folder), "--logging", "ERROR"]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        if status:
            raise SystemExit(f"The run with {name} has failed.")
        return self._corpus.name, name, f"{time.perf_counter() - started:.0f} s, {usage.ru_maxrss / 2**20:.2f} GiB"

    def _unlabelled_cost(self, count: int) -> Row:
        train = self._corpus.train
        texts = [[train[row % len(train)][0] + f" {row}" * (row >= len(train))] for row in range(count)]
        flags = ["--data.train-file", self._file("three timed", self._corpus.few(3, 1))]
        return self._cost(f"{count:,} unlabelled rows", *flags, "--data.unlabelled-file", self._file("many", texts))

    def seconds(self) -> Iterator[Row]:
        yield self._unlabelled_cost(_TIMED_ROWS)
        labelled = self._file("all", self._corpus.train[:_TIMED_ROWS])
        yield self._cost(f"{_TIMED_ROWS:,} labelled rows", "--data.train-file", labelled)

    def memory(self) -> Iterator[Row]:
        yield self._unlabelled_cost(_MANY_ROWS)


PARTS = (
    "names",
    "three_rows",
    "rounds",
    "skewed",
    "skewed_names",
    "other",
    "other_alone",
    "teacher",
    "seconds",
    "memory",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="See docs/benchmarks.md.")
    parser.add_argument("--runs", type=Path, default=Path("runs/few_labels"), help="Runs in it are not repeated.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sets", nargs="+", choices=["banking77", "CLINC150"], default=["banking77", "CLINC150"])
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--split", choices=["test", "validation"], default="test", help="The rows to score on.")
    parser.add_argument("--vectors", type=Path, help="A .npz file that keeps the frozen encoder's vectors.")
    arguments = parser.parse_args()
    runs = arguments.runs / arguments.split
    runs.mkdir(parents=True, exist_ok=True)
    if arguments.vectors:
        keep_frozen_vectors(arguments.vectors)
    chosen = [corpus for corpus in corpora(arguments.data, arguments.split) if corpus.name in arguments.sets]
    for part in arguments.parts:
        rows = [row for corpus in chosen for row in getattr(FewLabels(corpus, runs, arguments.seeds), part)()]
        print_table(part, ["data", "run", "value"], rows)


if __name__ == "__main__":
    main()
