"""CPU time and memory to read a training file, at two sizes."""

from __future__ import annotations

import argparse
import csv
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Iterator

from benchmarks.harness import Figures, print_table, run_job

_WORDS = 'the parcel invoice was late, wrong and "broken" again café please refund my order today'.split()  # noqa: SIM905


def _rows(count: int) -> Iterator[dict[str, str]]:
    chance = random.Random(0)
    for row in range(count):
        yield {"id": str(row), "text": " ".join(chance.choices(_WORDS, k=15)), "label": chance.choice("abcde")}


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(_rows(count))), path)
        return
    with open(path, "w", encoding="utf-8", newline="") as stream:
        if path.suffix == ".csv":
            writer = csv.DictWriter(stream, ["id", "text", "label"])
            writer.writeheader()
            writer.writerows(_rows(count))
        elif path.suffix == ".tsv":
            stream.write("id\ttext\tlabel\n")
            stream.writelines("\t".join(row.values()) + "\n" for row in _rows(count))
        elif path.suffix == ".json":
            json.dump(list(_rows(count)), stream)
        else:
            stream.writelines(json.dumps(row) + "\n" for row in _rows(count))


def reading(path: str) -> Figures:
    from pipetune.data_utils.splits.loading import load_dataset
    from pipetune.options.loading import load_options

    options = load_options(None, **{"data.train_file": path, "do_validation": False})
    started = time.process_time()
    rows = len(load_dataset(options).phases[0])
    return {"rows": rows, "seconds": time.process_time() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    most = parser.parse_args().rows
    table = []
    with tempfile.TemporaryDirectory() as folder:
        for suffix in (".csv", ".tsv", ".jsonl", ".json", ".parquet"):
            for count in (most // 10, most):
                path = Path(folder, f"rows{suffix}")
                write(path, count)
                figures = run_job("reading", "reading", path=str(path))
                table.append([suffix, int(figures["rows"]), round(figures["seconds"], 2), round(figures["memory"], 2)])
    print_table("Reading a training file", ["format", "rows", "CPU seconds", "peak GB"], table)


if __name__ == "__main__":
    main()
