"""The `xla` back end on one GPU: first its results against the CPU's, then its speed beside `Trainer`.

It needs no network and no data. The models have random weights, and the texts are made-up words in rows that are as
long as those of SST-2 and MRPC, which is all that speed depends on.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.harness import print_table, run_job, run_pipetune
from pipetune.model.blocks import parameters_of
from pipetune.model.encoder import classifier_blocks
from pipetune.model.families import read_encoder_config
from pipetune.model.weights import InitialWeights

# Tokens per training example under BERT's vocabulary, at these percentiles.
_PERCENTILES = [0, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99, 100]
_LENGTHS = {
    "sst2": [3, 4, 6, 7, 8, 10, 13, 16, 20, 27, 33, 44, 66],
    "mrpc": [19, 36, 41, 45, 50, 53, 57, 61, 64, 70, 74, 83, 103],
}
_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_SIZES = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"
_BASE, _TINY, _MINUTE = (30522, 768, 12, 12, 3072), (30522, 128, 2, 2, 512), (500, 32, 1, 2, 64)
_MOST_ERROR = {"float32": 1e-3, "mixed_bfloat16": 0.1, "mixed_float16": 0.02}  # of the worst tensor, relative
CASES = ["sst2:32", "mrpc:32", "sst2:256", "mrpc:256"]


@dataclass(frozen=True)
class Bench:
    folder: Path
    on_cpu: bool
    updates: int  # in an epoch; the peer makes one epoch to warm up

    @property
    def device(self) -> dict[str, Any]:
        return {"backend": "cpu", "xla": True} if self.on_cpu else {"backend": "gpu"}

    def model(self, name: str, sizes: Sequence[int]) -> str:
        sizes = _MINUTE if self.on_cpu else sizes
        folder, config = self.folder / name, {"model_type": "bert", **dict(zip(_SIZES, sizes))}
        config["max_position_embeddings"] = 512
        folder.mkdir()
        parameters = parameters_of(classifier_blocks(read_encoder_config(config, name), 2))
        save_file(dict(InitialWeights(parameters, None, 0, 0.02)), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
        words = [f"w{index}" for index in range(sizes[0] - len(_SPECIAL_TOKENS))]
        (folder / "vocab.txt").write_text("\n".join([*_SPECIAL_TOKENS, *words]) + "\n")
        return str(folder)

    def rows(self, task: str, count: int) -> str:
        random, path = np.random.RandomState(0), self.folder / f"{task}-{count}.jsonl"
        words = (_MINUTE if self.on_cpu else _BASE)[0] - len(_SPECIAL_TOKENS)
        lengths = np.interp(100 * random.rand(count), _PERCENTILES, _LENGTHS[task]).round().astype(int)
        texts = (" ".join(f"w{word}" for word in random.randint(words, size=length - 2)) for length in lengths)
        # With even classes, an untrained model's gradients would cancel, and leave little but rounding to compare.
        records = ({"sentence1": text, "label": int(index % 8 == 0)} for index, text in enumerate(texts))
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(path)

    def check(self) -> bool:
        """One update's gradients, without dropout. The tests tie the CPU's to the `cpu` back end and to PyTorch."""
        options = {"model": self.model("tiny", _TINY), "data.train_file": self.rows("mrpc", 32), "dropout": 0}
        options["do_validation"] = False

        def gradients(device: Mapping[str, Any], precisions: Sequence[str]) -> list[dict[str, np.ndarray]]:
            paths = {precision: str(self.folder / f"{precision}.safetensors") for precision in precisions}
            run_job("ours", "save_gradients", options={**options, **device}, paths=paths)
            return [load_file(path) for path in paths.values()]

        (expected,), errors = gradients({"backend": "cpu", "xla": True}, ["float32"]), {}
        for precision, found in zip(_MOST_ERROR, gradients(self.device, list(_MOST_ERROR))):
            errors[precision] = np.max([np.linalg.norm(found[n] - v) / np.linalg.norm(v) for n, v in expected.items()])
        rows = [[precision, f"{error:.1e}", _MOST_ERROR[precision]] for precision, error in errors.items()]
        print_table("Gradients against the CPU's in float32", ["precision", "worst tensor's error", "limit"], rows)
        return all(error <= _MOST_ERROR[precision] for precision, error in errors.items())

    def race(self, cases: Sequence[str], compiles: Sequence[bool]) -> None:
        model, sizes = self.model("base", _BASE), {case: int(case.split(":")[1]) for case in cases}
        files = {case: self.rows(case.split(":")[0], self.updates * size) for case, size in sizes.items()}
        recipe = {"model": model, "precision": "mixed_bfloat16", "do_validation": False, "num_epochs": 2}
        rates: dict[str, dict[str, float]] = {"pipetune": {}}
        for case, path in files.items():
            results, figures = run_pipetune(
                {**recipe, **self.device, "data.train_file": path, "global_batch.size": sizes[case]}
            )
            rates["pipetune"][case] = rate = results["train"]["examples_per_second"]
            print(f"  pipetune, {case}: {rate:.0f} examples/s, {figures['wall']:.0f} s in all", file=sys.stderr)
        for compiled in compiles:
            jobs = {case: [files[case], sizes[case]] for case in cases}
            found: Any = run_job("peer_gpu", "race", model=model, cases=jobs, compiled=compiled, on_cpu=self.on_cpu)
            print(f"  Trainer: {found}", file=sys.stderr)
            rates.update(found["rates"])
        rows = [[name, *(f"{own[case]:.0f}" for case in cases)] for name, own in rates.items()]
        ours = rates.pop("pipetune")
        leads = [f"{ours[case] / max(own[case] for own in rates.values()):.2f}x" for case in cases]
        what = "A minute model on the CPU, which tests this script and no more" if self.on_cpu else "BERT-base"
        title = f"{what}. Examples a second in bfloat16, by task:examples an update"
        print_table(title, ["", *cases], [*rows, ["lead over the fastest of these", *leads]])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="Try the script on a CPU, with a minute model.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--peers", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    parser.add_argument("--updates", type=int, default=200, help="Per epoch. Length grouping is best from 200 on.")
    given, started = parser.parse_args(arguments), time.perf_counter()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), given.cpu, given.updates)
        if not bench.check():
            raise SystemExit("The gradients differ from the CPU's, so nothing was timed.")
        bench.race(given.cases, [peer == "compiled" for peer in given.peers])
    print(f"This took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
