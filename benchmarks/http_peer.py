"""The peer of `pipetune serve`: FastAPI over ONNX Runtime's fused operators, with dynamic batching.

Each worker takes the oldest waiting text, and with it those nearest in length, so that it computes little padding.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, AsyncIterator

import numpy as np
import pydantic
import pydantic_core
import tokenizers

from benchmarks.harness import CORES, Figures
from benchmarks.serving_peers import FLOAT32, INT8, fused_graph

_HIDDEN = "last_hidden_state"


def _without_head(model: Any, width: int) -> Any:
    """Ends the fused graph before it picks the first token."""
    from onnx import TensorProto, helper

    graph = model.graph
    head = next(index for index, node in enumerate(graph.node) if node.op_type == "Gather")
    del graph.node[head:]
    graph.node[-1].output[0] = _HIDDEN
    graph.output[0].CopyFrom(helper.make_tensor_value_info(_HIDDEN, TensorProto.FLOAT, ["batch", "length", width]))
    return model


def convert(model: str, folder: str, embeds: bool) -> Figures:
    """Writes a folder for each precision, with the graph, the config and the tokenizer."""
    import onnx
    import transformers
    from onnxruntime.quantization import QuantType, quantize_dynamic

    network = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    config = transformers.AutoConfig.from_pretrained(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for precision in (FLOAT32, INT8):
        config.save_pretrained(Path(folder, precision))
        tokenizer.save_pretrained(Path(folder, precision))
    types = ["token_type_ids"] if config.model_type == "bert" else []
    graph = fused_graph(network, ["input_ids", "attention_mask", *types])
    onnx.save(_without_head(graph, config.hidden_size) if embeds else graph, Path(folder, FLOAT32, "model.onnx"))
    quantize_dynamic(
        Path(folder, FLOAT32, "model.onnx"),
        Path(folder, INT8, "model.onnx"),
        op_types_to_quantize=["MatMul", "Attention"],
        weight_type=QuantType.QInt8,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    return {}


class Request(pydantic.BaseModel):
    inputs: str


class Network:
    """From token ids to class probabilities, or to embeddings."""

    def __init__(self, folder: Path, threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]

    def __call__(self, rows: list[list[int]]) -> list[list[float]]:
        feed = {name: np.zeros((len(rows), max(map(len, rows))), np.int32) for name in self._inputs}
        for index, ids in enumerate(rows):
            feed["input_ids"][index, : len(ids)] = ids
            feed["attention_mask"][index, : len(ids)] = 1
        (outputs,) = self._session.run(None, feed)
        if outputs.ndim == 2:
            return np.exp(outputs - np.logaddexp.reduce(outputs, 1, keepdims=True)).tolist()
        sums = (feed["attention_mask"][:, None].astype(np.float32) @ outputs)[:, 0]
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True)).tolist()


def make_app(folder: Path, batch: int, workers: int) -> Any:
    """Each of the `workers` has its share of the cores, and takes up to `batch` texts at a time."""
    from fastapi import FastAPI, Response

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    network = Network(folder, CORES // workers)
    threads = ThreadPoolExecutor(workers)
    waiting: list[tuple[list[int], asyncio.Future[list[float]]]] = []

    async def work(arrived: asyncio.Event) -> None:
        while True:
            while not waiting:
                arrived.clear()
                await arrived.wait()
            length = len(waiting[0][0])
            taken = sorted(waiting, key=lambda item: abs(len(item[0]) - length))[:batch]
            for item in taken:
                waiting.remove(item)
            outputs = await asyncio.get_running_loop().run_in_executor(threads, network, [ids for ids, _ in taken])
            for (_, future), output in zip(taken, outputs):
                future.set_result(output)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.arrived = asyncio.Event()
        app.state.workers = [asyncio.create_task(work(app.state.arrived)) for _ in range(workers)]
        yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/predict", response_model=None)
    async def predict(request: Request) -> Any:
        future = asyncio.get_running_loop().create_future()
        waiting.append((tokenizer.encode(request.inputs).ids, future))
        app.state.arrived.set()
        return Response(pydantic_core.to_json(await future), media_type="application/json")

    @app.get("/health")
    async def health() -> str:
        return "ok"

    return app


def main() -> None:
    import uvicorn

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    app = make_app(arguments.folder, arguments.batch, arguments.workers)
    uvicorn.run(app, host=arguments.host, port=arguments.port, access_log=False)


if __name__ == "__main__":
    main()
