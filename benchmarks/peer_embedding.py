"""Sentence Transformers as the peer of benchmarks/embedding.py, with ONNX Runtime and OpenVINO in service.

Its own back ends for those two need Optimum, which does not install beside this version of transformers. So the graph
that they would run is run here, on batches of like lengths as in its `encode`, and with less Python around it.
"""

from __future__ import annotations

import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from benchmarks.harness import BATCH, CORES, MINILM, Figures, peak_memory
from benchmarks.turns import MOST_TURNS, answer, read_rows, requests, seconds

# They report their use unless told otherwise before their import.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")

_MINILM_AS_ONNX = "Xenova/all-MiniLM-L6-v2"
_MINILM_TOKENS = 256
_BATCH_SIZES = (4, 16, 64)
_CALIBRATION_BATCHES = 16

Encode = Callable[[Sequence[str], int], np.ndarray]  # of some texts and a batch size


def _trainer(rows: str, folder: str, **settings: Any) -> Any:
    """Returns a trainer with AdamW, decay 0.01, 10% warm-up and a linear decay, as pipetune has."""
    import datasets
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import losses

    records = read_rows(rows)
    model = library.SentenceTransformer(MINILM, device="cpu")
    loss = losses.CoSENTLoss(model) if "score" in records[0] else losses.MultipleNegativesRankingLoss(model)
    arguments = library.SentenceTransformerTrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        weight_decay=0.01,
        warmup_steps=0.1,
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    return library.SentenceTransformerTrainer(model, arguments, datasets.Dataset.from_list(records), loss=loss)


def similarity_score(rows: str, test_rows: str, epochs: int, rate: float, seed: int, bf16: bool) -> Figures:
    """Trains on scored pairs, and returns Spearman's correlation on others."""
    from scipy import stats

    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(rows, folder, num_train_epochs=epochs, learning_rate=rate, seed=seed, bf16=bf16)
        trainer.train()
    test = read_rows(test_rows)
    first, second = (trainer.model.encode([row[name] for row in test]) for name in ("sentence1", "sentence2"))
    return {"spearman": stats.spearmanr([row["score"] for row in test], (first * second).sum(1))[0]}


def train(rows: str, bf16: bool, compiled: bool) -> None:
    """Makes one epoch for each request, and answers with its rate."""
    import transformers

    count = len(read_rows(rows))

    class Turns(transformers.TrainerCallback):
        def __init__(self) -> None:
            self._requests = requests()

        def on_epoch_begin(self, *arguments: Any, **keywords: Any) -> None:
            next(self._requests)
            self._started = time.perf_counter()

        def on_epoch_end(self, *arguments: Any, **keywords: Any) -> None:
            answer({"rate": count / (time.perf_counter() - self._started), "memory": peak_memory()})

    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(rows, folder, num_train_epochs=MOST_TURNS, bf16=bf16, torch_compile=compiled)
        trainer.add_callback(Turns())
        trainer.train()


def _in_pytorch(precision: str) -> Encode:
    import sentence_transformers

    model = sentence_transformers.SentenceTransformer(MINILM, device="cpu", model_kwargs={"dtype": precision})
    return lambda texts, size: model.encode(list(texts), batch_size=size)


class _Batches:
    """Tokenises texts, and pads those of like lengths together."""

    def __init__(self) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_pretrained(MINILM)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MINILM_TOKENS)

    def __call__(self, texts: Sequence[str], size: int) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        ids = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(list(texts))]
        longest_first = np.argsort([-len(own) for own in ids])
        for start in range(0, len(ids), size):
            rows = longest_first[start : start + size]
            padded = np.zeros((len(rows), len(ids[rows[0]])), np.int64)
            for index, row in enumerate(rows):
                padded[index, : len(ids[row])] = ids[row]
            mask = (padded > 0).astype(np.int64)
            yield rows, {"input_ids": padded, "attention_mask": mask, "token_type_ids": np.zeros_like(padded)}


def _pooling(run: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Encode:
    batches = _Batches()

    def encode(texts: Sequence[str], size: int) -> np.ndarray:
        by_row: dict[int, np.ndarray] = {}
        for rows, inputs in batches(texts, size):
            sums = (inputs["attention_mask"][:, None].astype(np.float32) @ run(inputs))[:, 0]
            by_row.update(zip(rows.tolist(), sums / np.linalg.norm(sums, axis=1, keepdims=True)))
        return np.array([by_row[row] for row in range(len(texts))])

    return encode


def _graph() -> str:
    import huggingface_hub

    return huggingface_hub.hf_hub_download(_MINILM_AS_ONNX, "onnx/model.onnx")


def _in_onnx_runtime(precision: str) -> Encode:
    import onnxruntime
    from onnxruntime import quantization
    from onnxruntime.transformers import optimizer

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = CORES
    with tempfile.TemporaryDirectory() as folder:
        graph = str(Path(folder, "model.onnx"))
        optimizer.optimize_model(_graph(), "bert", opt_level=0).save_model_to_file(graph)
        if precision == "int8":
            quantization.quantize_dynamic(graph, graph, per_channel=True, extra_options={"DefaultTensorType": 1})
        session = onnxruntime.InferenceSession(graph, settings)
    return _pooling(lambda inputs: session.run(None, inputs)[0])


def _in_openvino(precision: str, texts: Sequence[str]) -> Encode:
    import openvino

    core = openvino.Core()
    model = core.read_model(_graph())
    if precision == "int8":
        import nncf

        calibration = nncf.Dataset([inputs for _, inputs in _Batches()(texts[:_CALIBRATION_BATCHES], 1)])
        model = nncf.quantize(model, calibration, model_type=nncf.ModelType.TRANSFORMER)
    hints = {"INFERENCE_PRECISION_HINT": "f32"} if precision == "float32" else {}
    compiled = core.compile_model(model, "CPU", {**hints, "INFERENCE_NUM_THREADS": CORES})
    return _pooling(lambda inputs: compiled(inputs)[0])


def embed(runtime: str, precision: str, files: dict[str, str], sample: int) -> None:
    """Embeds the texts that each request names, with the batch size that was fastest on a sample of them."""
    texts = {name: json.loads(Path(path).read_text()) for name, path in files.items()}
    if runtime == "PyTorch":
        encode = _in_pytorch(precision)
    elif runtime == "ONNX Runtime":
        encode = _in_onnx_runtime(precision)
    else:
        encode = _in_openvino(precision, next(iter(texts.values())))
    sizes: dict[str, int] = {}
    for request in requests():
        name = request["name"]
        own = texts[name]
        if name not in sizes:
            tried = own[: max(_BATCH_SIZES[1], len(own) // sample)]
            encode(tried, _BATCH_SIZES[0])
            sizes[name] = min(_BATCH_SIZES, key=lambda size: seconds(encode, tried, size))
        answer({"rate": len(own) / seconds(encode, own, sizes[name])})
