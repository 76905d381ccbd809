"""The few rows that a benchmark times, chosen so that they stand for the whole set."""

from __future__ import annotations

import csv
import json
from dataclasses import dataclass
from itertools import compress, groupby
from pathlib import Path
from typing import Any, ClassVar, Sequence

import numpy as np

from benchmarks.harness import BATCH, SEED, T5_SMALL
from pipetune.data_utils.splits.glue import load_glue
from pipetune.data_utils.tokens.tokenizer import Tokenizer
from pipetune.data_utils.tokens.tokenizing import encode_texts
from pipetune.utilities.model_source import ModelSource

T5_PREFIX = "translate English to German: "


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
    def of_banking77(cls, data: Path, model: str) -> Rows:
        with open(data / "tables/banking77/train.csv", newline="", encoding="utf-8") as stream:
            rows = list(csv.DictReader(stream))
        names = sorted({row["category"] for row in rows})
        records = [{"sentence1": row["text"], "label": names.index(row["category"])} for row in rows]
        return cls(records, _lengths(model, [[row["text"] for row in rows]], 128))

    @classmethod
    def of_multi30k(cls, data: Path, split: str) -> Rows:
        """The lengths are those of the sources, by which `Trainer` groups."""
        folder = data / "translation/multi30k"
        sources, targets = ((folder / f"{split}.{side}").read_text("utf-8").split("\n")[:-1] for side in ("en", "de"))
        records = [{"source": source, "target": target} for source, target in zip(sources, targets)]
        return cls(records, _lengths(T5_SMALL, [[T5_PREFIX + source for source in sources]]))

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

    def sample(self, count: int) -> np.ndarray:
        """Returns `count` rows that have the whole set's spread of lengths, in a random order."""
        random = np.random.RandomState(SEED)
        by_length = np.lexsort((random.rand(len(self.lengths)), self.lengths))
        return random.permutation(by_length[_evenly_spaced(count, len(by_length))])

    def sorted_batches(self, count: int) -> np.ndarray:
        """`count` evenly spaced batches of the whole set sorted by length."""
        order = np.argsort(self.lengths, kind="stable")[: len(self.lengths) // BATCH * BATCH].reshape(-1, BATCH)
        return order[_evenly_spaced(count, len(order))].ravel()
