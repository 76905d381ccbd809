"""The planner's estimate of a GPU's memory beside the figure of XLA's compiler, for unlike runs.

It needs the compiler and no card: run it in the environment of `make test-cuda`. It downloads the models' configs.
"""

from __future__ import annotations

import argparse
import contextlib
from typing import Any, Mapping

import pipetune
from benchmarks.harness import BERT_BASE, MODERNBERT, T5_SMALL, print_table
from pipetune.backends.xla import memory
from pipetune.backends.xla.ahead_of_time import AheadOfTimeLauncher
from pipetune.backends.xla.engine import XlaEngine
from pipetune.backends.xla.plan import XlaPlan
from pipetune.run.setup import set_up

_DISTILBERT = "distilbert/distilbert-base-uncased"
# Without data, every text has `max_seq_length` tokens.
CASES: dict[str, dict[str, Any]] = {
    "short": {"model": BERT_BASE, "topology": "h100", "max_seq_length": 24},
    "long": {"model": BERT_BASE, "topology": "a100", "max_seq_length": 512},
    "modernbert": {"model": MODERNBERT, "topology": "h100", "max_seq_length": 8192},
    "t5": {"model": T5_SMALL, "topology": "l4", "task": "text_to_text", "max_seq_length": 256, "max_target_length": 64},
    "deberta": {"model": "cross-encoder/nli-deberta-v3-xsmall", "topology": "l4", "max_seq_length": 256},
    "recomputed": {
        "model": BERT_BASE,
        "topology": "t4",
        "max_seq_length": 256,
        "global_batch.size": 64,
        "enable_recomputation": True,
    },
    "sharded": {
        "model": "FacebookAI/xlm-roberta-base",
        "topology": "a100x4",
        "max_seq_length": 128,
        "shard_optimizer_state": True,
    },
    "float32": {
        "model": _DISTILBERT,
        "topology": "l4",
        "max_seq_length": 128,
        "global_batch.size": 512,
        "precision": "float32",
    },
    "stages": {
        "model": _DISTILBERT,
        "topology": "l4x2",
        "max_seq_length": 128,
        "global_batch.size": 64,
        "layout": "exact",
        "pipeline.stages": 2,
    },
}


def measure(case: Mapping[str, Any]) -> tuple[str, float, float]:
    """Returns the layout, and the estimate and the compiler's figure in bytes."""
    without_data: dict[str, Any] = {"data.train_file": "absent.csv", "compile_only": True, "do_validation": False}
    setup = set_up(pipetune.load_options(**case, **without_data))
    with contextlib.closing(setup.start_engine()) as engine:
        engine.compile_training(setup.feed)
    assert (
        isinstance(setup.plan, XlaPlan)
        and isinstance(engine, XlaEngine)
        and isinstance(engine.launcher, AheadOfTimeLauncher)
    )
    return setup.plan.headline, memory.peak_bytes(setup.plan, setup.options), engine.launcher.peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    rows = []
    for name in parser.parse_args().cases:
        layout, estimated, compiled = measure(CASES[name])
        rows.append([name, f"{estimated / 2**30:.2f}", f"{compiled / 2**30:.2f}", f"{estimated / compiled:.2f}"])
        print(*rows[-1], layout, flush=True)
    print_table("Memory on the fullest card, in GB", ["case", "estimate", "compiler", "ratio"], rows)


if __name__ == "__main__":
    main()
