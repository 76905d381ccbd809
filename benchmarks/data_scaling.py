"""Time and memory for reading, tokenising and packing a CSV file of short rows, with no model loaded."""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import pipetune
from benchmarks.harness import BERT_TINY, Figures, print_table, run_job
from pipetune.options.config_files import SHIPPED
from pipetune.run.setup import set_up


def prepare(path: str) -> Figures:
    started = time.perf_counter()
    setup = set_up(pipetune.load_options(model=BERT_TINY, num_epochs=1, dry_run=True, **{"data.train_file": path}))
    setup.task.describe()
    read, feed = time.perf_counter(), setup.feed
    for update in range(len(setup.order)):
        feed.micro_batches(update, range(setup.plan.batching.replicas))
    return {"reading": read - started, "packing": time.perf_counter() - read}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    words = sorted(filter(str.isalpha, set((SHIPPED / "samples/tickets/train.csv").read_text().split())))
    random, table = np.random.RandomState(0), []
    with tempfile.TemporaryDirectory() as folder:
        for count in parser.parse_args().rows:
            with open(Path(folder, "rows.csv"), "w", encoding="utf-8") as stream:
                stream.write("id,text,label\n")
                for row, length in enumerate(random.randint(4, 24, count)):
                    text = " ".join(words[index] for index in random.randint(len(words), size=length))
                    stream.write(f"{row},{text},{'abcd'[row % 4]}\n")
            own = run_job("data_scaling", "prepare", path=stream.name)
            table.append([f"{count:,}", f"{own['reading']:.1f}", f"{own['packing']:.1f}", f"{own['memory']:.2f}"])
    print_table("Rows of 4 to 23 words", ["rows", "reading and tokenising, s", "packing an epoch, s", "peak GB"], table)


if __name__ == "__main__":
    main()
