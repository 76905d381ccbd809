"""The `xla` back end on one GPU beside `Trainer`, one case a call.

It needs no network and no data. The models have random weights, and the texts are made-up words in rows of real
lengths, which is all that speed depends on. Each figure is saved as it comes, and a call stops within eight minutes.
The same call then goes on with the figures that are missing.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
from safetensors.numpy import load_file, save_file

import pipetune
from benchmarks.harness import Figures, print_table, run_job
from pipetune.model.blocks import parameters_of
from pipetune.model.encoder import classifier_blocks
from pipetune.model.families import read_encoder_config
from pipetune.model.weights import InitialWeights

_SECONDS_PER_CALL = 450
_OURS = "pipetune"
PEERS = ["dynamic padding", "length grouping", "CUDA graphs", "torch.compile"]  # the settings of peer_gpu.py

# Tokens per training example under BERT's vocabulary, at these percentiles.
_PERCENTILES = [0, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99, 100]
_LENGTHS = {
    "sst2": [3, 4, 6, 7, 8, 10, 13, 16, 20, 27, 33, 44, 66],
    "mrpc": [19, 36, 41, 45, 50, 53, 57, 61, 64, 70, 74, 83, 103],
    "full": [512] * len(_PERCENTILES),
}
_DOCUMENTS = NormalDist(np.log(665), 1)  # of the logarithm of their tokens
_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_WORDS = 400  # that the texts use

_SIZE_NAMES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
_BASE_SIZES = {"bert": (30522, 768, 12, 12, 3072), "modernbert": (50368, 768, 22, 12, 1152)}
_TINY_SIZES = (500, 128, 2, 2, 512)
_MINUTE_SIZES = (500, 32, 2, 2, 64)
_SPECIAL_IDS = {"pad_token_id": 0, "cls_token_id": 2, "bos_token_id": 2, "sep_token_id": 3, "eos_token_id": 3}
_MOST_ERROR = {"float32": 1e-3, "mixed_bfloat16": 0.1, "mixed_float16": 0.02}  # of the worst tensor, relative


class Case(NamedTuple):
    """A race. With two epochs it times the second, and with one the whole process."""

    family: str
    lengths: str
    batch_size: int
    updates: int = 200  # in an epoch. Length grouping is at its best from about this many on
    epochs: int = 2
    peers_micro_batches: int = 1  # padded documents do not fit in one


CASES = {
    "sst2:32": Case("bert", "sst2", 32),
    "mrpc:32": Case("bert", "mrpc", 32),
    "sst2:256": Case("bert", "sst2", 256),
    "mrpc:256": Case("bert", "mrpc", 256),
    "512:32": Case("bert", "full", 32, updates=100),
    "modernbert:32": Case("modernbert", "documents", 32, updates=25, peers_micro_batches=8),
    "cold-start": Case("bert", "sst2", 32, updates=2105, epochs=1),
}


def train(options: Mapping[str, Any], seconds: int) -> Figures:
    """Runs pipetune, and returns the examples a second of its last epoch. The process ends after `seconds`."""
    signal.alarm(seconds)
    run = Path(pipetune.train(pipetune.load_options(**options))["run_dir"])
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    examples_before = 0
    timed_examples = 0
    timed_seconds = 0.0
    for record in records:
        examples = record["num_samples"] - examples_before
        examples_before = record["num_samples"]
        if record["epoch"] > options["num_epochs"] - 1:
            timed_examples += examples
            timed_seconds += examples / record["throughput"]
    return {"rate": timed_examples / timed_seconds}


@dataclass(frozen=True)
class Bench:
    """Makes models and data in `folder`, and runs the contestants on them."""

    folder: Path
    on_cpu: bool

    @property
    def device(self) -> dict[str, Any]:
        return {"backend": "cpu", "xla": True} if self.on_cpu else {"backend": "gpu"}

    def longest(self, family: str) -> int:
        return 8192 if family == "modernbert" and not self.on_cpu else 512

    def model(self, family: str, sizes: Sequence[int]) -> str:
        sizes = _MINUTE_SIZES if self.on_cpu else sizes
        config = {"model_type": family, **dict(zip(_SIZE_NAMES, sizes)), **_SPECIAL_IDS}
        config.update(max_position_embeddings=self.longest(family), tokenizer_class="BertTokenizer")
        folder = self.folder / family
        folder.mkdir()
        parameters = parameters_of(classifier_blocks(read_encoder_config(config, family), 2))
        save_file(dict(InitialWeights(parameters, None, 0, 0.02)), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
        words = [f"w{index}" for index in range(sizes[0] - len(_SPECIAL_TOKENS))]
        (folder / "vocab.txt").write_text("\n".join([*_SPECIAL_TOKENS, *words]) + "\n")
        return str(folder)

    def rows(self, case: Case) -> str:
        random = np.random.RandomState(0)
        quantiles = random.rand(case.updates * case.batch_size)
        if case.lengths == "documents":
            lengths = np.exp([_DOCUMENTS.inv_cdf(quantile) for quantile in quantiles])
        else:
            lengths = np.interp(100 * quantiles, _PERCENTILES, _LENGTHS[case.lengths])
        path = self.folder / f"{case.lengths}.jsonl"
        with path.open("w") as stream:
            for index, length in enumerate(lengths.round().astype(int).clip(3, self.longest(case.family))):
                text = " ".join(f"w{word}" for word in random.randint(_WORDS, size=length - 2))
                # With even classes, an untrained model's gradients would cancel, and leave only rounding to compare.
                print(json.dumps({"sentence1": text, "label": int(index % 8 == 0)}), file=stream)
        return str(path)

    def options(self, case: Case, sizes: Sequence[int]) -> dict[str, Any]:
        return {
            "model": self.model(case.family, sizes),
            "data.train_file": self.rows(case),
            "max_seq_length": self.longest(case.family),
            "global_batch.size": case.batch_size,
            "num_epochs": case.epochs,
            "do_validation": False,
            "output_dir": str(self.folder),
        }

    def gradient_errors(self, case: Case) -> Figures:
        """Returns the worst tensor's error in each precision, against the CPU's gradients in float32."""
        options = {**self.options(case, _TINY_SIZES), "dropout": 0}

        def gradients(device: Mapping[str, Any], precisions: Sequence[str]) -> list[dict[str, np.ndarray]]:
            paths = {precision: str(self.folder / f"{precision}.safetensors") for precision in precisions}
            run_job("ours", "save_gradients", options={**options, **device}, paths=paths)
            return [load_file(path) for path in paths.values()]

        (expected,) = gradients({"backend": "cpu", "xla": False}, ["float32"])
        errors = {}
        for precision, found in zip(_MOST_ERROR, gradients(self.device, list(_MOST_ERROR))):
            relative = [np.linalg.norm(found[name] - value) / np.linalg.norm(value) for name, value in expected.items()]
            errors[precision] = float(np.max(relative))
        return errors

    def contest(self, contestant: str, case: Case, options: Mapping[str, Any], seconds: int) -> Figures:
        """Runs one contestant in a process of its own, with empty caches of compiled code."""
        for name in ("JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
            os.environ[name] = tempfile.mkdtemp(dir=self.folder)
        if contestant == _OURS:
            ours = {**options, **self.device, "precision": "mixed_bfloat16"}
            return run_job("gpu", "train", options=ours, seconds=seconds)
        settings = {"setting": contestant, "micro_batches": case.peers_micro_batches, "on_cpu": self.on_cpu}
        return run_job("peer_gpu", "train", options=options, seconds=seconds, **settings)


class Results:
    """The figures of one case by contestant, in a JSON file that may also hold other cases."""

    def __init__(self, path: Path, case: str) -> None:
        self._path = path
        self._all = json.loads(path.read_text()) if path.exists() else {}
        self.figures: dict[str, Figures] = self._all.setdefault(case, {})

    def add(self, contestant: str, figures: Figures) -> None:
        self.figures[contestant] = figures
        self._path.write_text(json.dumps(self._all, indent=2) + "\n")
        print(f"  {contestant}: {figures}", flush=True)


def check_gradients(bench: Bench, results: Results) -> None:
    """Compares one update without dropout. ModernBERT's long rows go through flash attention."""
    for case in (Case("bert", "mrpc", 32, updates=1), Case("modernbert", "documents", 4, updates=1)):
        if case.family not in results.figures:
            results.add(case.family, bench.gradient_errors(case))
    rows = [
        [family, precision, f"{error:.1e}", _MOST_ERROR[precision]]
        for family, errors in results.figures.items()
        for precision, error in errors.items()
    ]
    print_table("Gradients against the CPU's in float32", ["model", "precision", "worst tensor's error", "limit"], rows)
    if not all(errors[name] <= limit for errors in results.figures.values() for name, limit in _MOST_ERROR.items()):
        raise SystemExit("The gradients differ from the CPU's.")


def race(bench: Bench, case: Case, peers: Sequence[str], results: Results, deadline: float) -> None:
    options = bench.options(case, _BASE_SIZES[case.family])
    for contestant in (_OURS, *peers):
        if contestant in results.figures:
            continue
        seconds = max(1, int(deadline - time.monotonic()))
        try:
            results.add(contestant, bench.contest(contestant, case, options, seconds))
        except SystemExit as failure:
            if time.monotonic() + 1 >= deadline:
                raise SystemExit(
                    f"The time ran out during '{contestant}'. Run the same command to go on. If it had the whole call "
                    "to itself, leave it out of --peers, or take fewer --updates."
                ) from None
            if contestant == _OURS:
                raise
            print(f"  {contestant} has no figure: {failure}", flush=True)


def print_race(name: str, case: Case, figures: Mapping[str, Figures]) -> None:
    is_cold = case.epochs == 1
    rows = [[contestant, f"{own['wall' if is_cold else 'rate']:.0f}"] for contestant, own in figures.items()]
    speeds = {contestant: 1 / own["wall"] if is_cold else own["rate"] for contestant, own in figures.items()}
    ours = speeds.pop(_OURS)
    if speeds:
        rows.append(["lead over the fastest of these", f"{ours / max(speeds.values()):.2f}x"])
    unit = "seconds from a cold start to a saved model" if is_cold else "examples a second in the second epoch"
    print_table(f"{name}, in bfloat16", ["", unit], rows)


def main(arguments: Sequence[str] | None = None) -> None:
    deadline = time.monotonic() + _SECONDS_PER_CALL
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["gradients", *CASES], help="A name such as sst2:32 ends with the batch size.")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-benchmark.json"), help="Where figures are kept.")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="The settings of Trainer to run.")
    parser.add_argument("--updates", type=int, help="Per epoch, in place of the case's own number.")
    parser.add_argument("--cpu", action="store_true", help="Try the script on a CPU, with a minute model.")
    given = parser.parse_args(arguments)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    # Trials are kept under other names, so that they never stand in for the real figures.
    name = given.case + (f", {given.updates} updates" if given.updates else "")
    name += ", a minute model on the CPU, which tests this script and no more" if given.cpu else ""
    given.output.parent.mkdir(parents=True, exist_ok=True)
    results = Results(given.output, name)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), given.cpu)
        if given.case == "gradients":
            check_gradients(bench, results)
            return
        case = CASES[given.case]
        race(bench, case._replace(updates=given.updates or case.updates), given.peers, results, deadline)
        print_race(name, case, results.figures)


if __name__ == "__main__":
    main()
