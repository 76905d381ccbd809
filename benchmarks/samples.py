"""The few updates that a speed run times, chosen so that they stand for the whole training set."""

from __future__ import annotations

import json
from dataclasses import dataclass
from itertools import compress, groupby
from pathlib import Path
from typing import Any, ClassVar, Sequence

import numpy as np

from benchmarks.harness import run_job
from pipetune.data_utils.batching.order import Order, PhaseOrder, ShuffleSampler
from pipetune.data_utils.splits.glue import load_glue
from pipetune.data_utils.tokens.tokenizer import Tokenizer
from pipetune.data_utils.tokens.tokenizing import encode_texts
from pipetune.utilities.model_source import ModelSource

BATCH, SEED = 32, 1


def _evenly_spaced(count: int, among: int) -> np.ndarray:
    return ((np.arange(count) + 0.5) * among / count).astype(int)


def _lengths(model: str, columns: Sequence[Sequence[str]], longest: int = 4096) -> np.ndarray:
    return encode_texts(Tokenizer(ModelSource(model)), columns, longest, "head").lengths


@dataclass(frozen=True)
class Rows:
    records: list[dict[str, Any]]
    lengths: np.ndarray  # in tokens

    XQUAD: ClassVar[str] = "answers/xquad/xquad.en.json"

    @classmethod
    def of_glue(cls, task: str, split: str, dataset_dir: str | None, model: str) -> Rows:
        dataset = load_glue(task, dataset_dir, [split])
        rows = dataset.phases[0] if split == "train" else dataset.held_out[split]
        assert rows.targets is not None
        columns = {**dict(zip(("sentence1", "sentence2"), rows.texts)), "label": rows.targets.tolist()}
        records = [dict(zip(columns, values)) for values in zip(*columns.values())]
        return cls(records, _lengths(model, rows.texts, 128))

    @classmethod
    def of_wnut(cls, data: Path, model: str) -> Rows:
        lines = (data / "tokens/wnut17/wnut17train.conll").read_text("utf-8").split("\n")
        sentences = [list(cells) for has_words, cells in groupby(map(str.split, lines), bool) if has_words]
        records = [{"tokens": [word for word, _ in own], "tags": [tag for _, tag in own]} for own in sentences]
        return cls(records, _lengths(model, [[" ".join(record["tokens"]) for record in records]]))

    @classmethod
    def of_xquad(cls, data: Path, model: str) -> Rows:
        records = []
        for article in json.loads((data / cls.XQUAD).read_text("utf-8"))["data"]:
            for paragraph in article["paragraphs"]:
                for asked in paragraph["qas"]:
                    (answer,) = asked["answers"]
                    texts = {"title": article["title"], "question": asked["question"], "context": paragraph["context"]}
                    records.append({**texts, "answer": answer["text"], "answer_start": answer["answer_start"]})
        return cls(records, _lengths(model, [[record[name] for record in records] for name in ("question", "context")]))

    def up_to(self, length: int) -> Rows:
        fits = self.lengths <= length
        return Rows(list(compress(self.records, fits)), self.lengths[fits])

    def write(self, path: Path, rows: Sequence[int] | np.ndarray | None = None) -> str:
        chosen = self.records if rows is None else [self.records[row] for row in rows]
        path.write_text("".join(json.dumps(record) + "\n" for record in chosen))
        return str(path)

    def shuffled_updates(self, timed: int) -> np.ndarray:
        """One update to warm up, and `timed` that have the whole set's spread of lengths."""
        random = np.random.RandomState(SEED)
        by_length = np.lexsort((random.rand(len(self.lengths)), self.lengths))
        sample = by_length[_evenly_spaced(timed * BATCH, len(by_length))]
        return np.concatenate([random.choice(len(by_length), BATCH, replace=False), random.permutation(sample)])

    def grouped_updates(self, timed: int, folder: Path) -> np.ndarray:
        """The same from the batches of length grouping: evenly spaced from the shortest batch to the longest."""
        (folder / "lengths.json").write_text(json.dumps(self.lengths.tolist()))
        order = np.array(run_job("peer", "grouped_order", lengths=str(folder / "lengths.json"))["order"])
        batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
        batches = batches[np.argsort(self.lengths[batches].sum(1))]
        return batches[[0, *_evenly_spaced(timed, len(batches))]].ravel()

    def sorted_batches(self, count: int) -> np.ndarray:
        """`count` evenly spaced batches of the whole set sorted by length."""
        order = np.argsort(self.lengths, kind="stable")[: len(self.lengths) // BATCH * BATCH].reshape(-1, BATCH)
        return order[_evenly_spaced(count, len(order))].ravel()


def unshuffled(rows: np.ndarray) -> np.ndarray:
    """The order of a file that pipetune's shuffle turns into `rows`, so that both trainers make the same updates."""
    order = Order([PhaseOrder(ShuffleSampler(np.arange(len(rows))), len(rows), BATCH)], SEED)
    placed = np.empty_like(rows)
    placed[np.concatenate([order.examples(update) for update in range(len(order))])] = rows
    return placed
