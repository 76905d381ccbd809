"""The peers in service: ONNX Runtime and OpenVINO, on graphs made from the transformers model.

Each library is imported where it is used, so that a timed process holds one runtime and no PyTorch.
"""

from __future__ import annotations

import json
import os
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, List, Sequence

import numpy as np
import tokenizers

from benchmarks.harness import CORES, Figures
from benchmarks.prediction import Texts, read_texts, serve

# All three report their use unless told otherwise before their import. These switches write no file.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")

ONNX_RUNTIME = "ONNX Runtime"
OPENVINO = "OpenVINO"
FLOAT32 = "float32"
BFLOAT16 = "bfloat16"
INT8 = "int8"
# Each peer takes the fastest of the graphs that a model has. With "+bf16", OpenVINO runs in bfloat16 whatever is not
# quantised. ONNX Runtime has no bfloat16 on x86.
GRAPHS = {
    (ONNX_RUNTIME, FLOAT32): ("fused", "unfused"),
    (ONNX_RUNTIME, INT8): ("fused-int8", "fused-int8-per-channel", "unfused-int8", "unfused-int8-per-channel"),
    (OPENVINO, FLOAT32): ("sdpa", "eager"),
    (OPENVINO, BFLOAT16): ("sdpa+bf16", "eager+bf16"),
    (OPENVINO, INT8): ("sdpa-int8", "sdpa-int8+bf16", "eager-int8", "eager-int8+bf16"),
}
_SUFFIXES = {ONNX_RUNTIME: ".onnx", OPENVINO: ".xml"}
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_SEARCHED_TOKENS = 400  # in each timed call of the search
TOLERANCE = 1e-3  # of float32 logits, against transformers'

Batch = Dict[str, np.ndarray]
Runner = Callable[[Sequence[Batch]], List[np.ndarray]]


def _columns(texts: Texts) -> list[list[str]]:
    return [list(column) for column in zip(*texts)]


def _traceable(model: str, attention: str, inputs: Sequence[str]) -> Any:
    """The transformers model, from tensors in the order of `inputs` to logits."""
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = transformers.AutoModelForSequenceClassification.from_pretrained(
                model, attn_implementation=attention, dtype=torch.float32, use_safetensors=True
            )

        def forward(self, *tensors: Any) -> Any:
            return self.network(**dict(zip(inputs, tensors))).logits

    return Logits().eval()


def _has_berts_layer(config: Any) -> bool:
    """Whether `fused_graph` can write this model."""
    if config.model_type == "distilbert":
        return config.activation == "gelu"
    return config.model_type == "bert" and config.hidden_act == "gelu"


def fused_graph(network: Any, inputs: Sequence[str]) -> Any:
    """BERT or DistilBERT in ONNX Runtime's own operators. Its optimizer's patterns miss transformers' attention."""
    from onnx import TensorProto, helper, numpy_helper

    config, base = network.config, network.base_model
    if config.model_type == "bert":
        pooler, activation, types = base.pooler.dense, "Tanh", base.embeddings.token_type_embeddings.weight
        paths = ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"]
        paths += ["attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"]
        blocks = base.encoder.layer
    else:
        pooler, activation, types = network.pre_classifier, "Relu", None
        paths = ["attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"]
        paths += ["sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"]
        blocks = base.transformer.layer
    nodes: list[Any] = []
    constants: list[Any] = []

    def constant(*parts: Any) -> str:
        """Weights side by side."""
        value = np.concatenate([part.detach().numpy() for part in parts], axis=-1)
        constants.append(numpy_helper.from_array(value, f"weight_{len(constants)}"))
        return constants[-1].name

    def node(kind: str, *arguments: str, **attributes: Any) -> str:
        name = f"{kind}_{len(nodes)}"
        nodes.append(helper.make_node(kind, arguments, [name], name, **attributes))
        return name

    fused = partial(node, domain="com.microsoft")

    def product(x: str, dense: Any) -> str:
        return node("MatMul", x, constant(dense.weight.T))

    def added_and_normalised(x: str, dense: Any, skip: str, norm: Any) -> str:
        weights = constant(norm.weight), constant(norm.bias), constant(dense.bias)
        return fused("SkipLayerNormalization", product(x, dense), skip, *weights, epsilon=norm.eps)

    embeddings, norm = base.embeddings, base.embeddings.LayerNorm
    x = fused(
        "EmbedLayerNormalization",
        *("input_ids", "" if types is None else "token_type_ids"),
        *(constant(embeddings.word_embeddings.weight), constant(embeddings.position_embeddings.weight)),
        *("" if types is None else constant(types), constant(norm.weight), constant(norm.bias), "attention_mask"),
        epsilon=norm.eps,
    )
    nodes[-1].output.append("lengths")
    for block in blocks:
        *projections, mix, first_norm, widen, narrow, second_norm = map(block.get_submodule, paths)
        weights = constant(*(own.weight.T for own in projections)), constant(*(own.bias for own in projections))
        attended = fused("Attention", x, *weights, "lengths", num_heads=config.num_attention_heads)
        x = added_and_normalised(attended, mix, x, first_norm)
        x = added_and_normalised(fused("BiasGelu", product(x, widen), constant(widen.bias)), narrow, x, second_norm)
    constants.append(numpy_helper.from_array(np.array(0, np.int64), "first"))
    x = node(activation, node("Add", product(node("Gather", x, "first", axis=1), pooler), constant(pooler.bias)))
    node("Add", product(x, network.classifier), constant(network.classifier.bias))
    nodes[-1].output[0] = "logits"
    graph = helper.make_graph(
        nodes,
        "fused",
        [helper.make_tensor_value_info(name, TensorProto.INT32, ["batch", "length"]) for name in inputs],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", config.num_labels])],
        constants,
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def _check_fusions(path: Path, blocks: int, precision: str) -> None:
    """In the graph that the runtime executes, after its own rewriting."""
    import onnx
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(Path(folder, "executed.onnx")), 3
        onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        found = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    wanted = {"EmbedLayerNormalization": 1, "SkipLayerNormalization": 2 * blocks, "BiasGelu": blocks}
    wanted |= (
        {"QAttention": blocks, "DynamicQuantizeMatMul": 3 * blocks} if precision == INT8 else {"Attention": blocks}
    )
    assert all(found[kind] >= count for kind, count in wanted.items()), f"{path} runs {found}, and needs {wanted}"


def _write_onnx(model: str, folder: Path, example: dict[str, Any]) -> None:
    """Where we have written no fused graph, ONNX Runtime's optimizer for transformers fuses what it can."""
    import onnx
    import torch
    from onnxruntime.transformers.optimizer import optimize_model

    inputs = list(example)
    module = _traceable(model, "eager", inputs)
    config = module.network.config
    torch.onnx.export(
        module,
        tuple(example.values()),
        folder / "unfused.onnx",
        input_names=inputs,
        output_names=["logits"],
        dynamic_axes={**{name: {0: "batch", 1: "length"} for name in inputs}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    if _has_berts_layer(config):
        onnx.save(fused_graph(module.network, inputs), folder / "fused.onnx")
        _check_fusions(folder / "fused.onnx", config.num_hidden_layers, FLOAT32)
    else:
        optimized = optimize_model(str(folder / "unfused.onnx"), "bert", config.num_attention_heads, config.hidden_size)
        optimized.save_model_to_file(str(folder / "fused.onnx"))


def _quantise_onnx(config: Any, folder: Path) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    for graph in GRAPHS[ONNX_RUNTIME, INT8]:
        quantize_dynamic(
            folder / f"{graph.partition('-')[0]}.onnx",
            folder / f"{graph}.onnx",
            op_types_to_quantize=["MatMul", "Attention"],  # looking up embeddings gains no speed from int8
            per_channel=graph.endswith("per-channel"),
            weight_type=QuantType.QInt8,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        if graph.startswith("fused") and _has_berts_layer(config):
            _check_fusions(folder / f"{graph}.onnx", config.num_hidden_layers, INT8)


def _write_openvino(model: str, config: Any, folder: Path, example: dict[str, Any]) -> None:
    import openvino
    import transformers

    has_sdpa = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]._supports_sdpa
    for attention in GRAPHS[OPENVINO, FLOAT32] if has_sdpa else ["eager"]:
        graph = openvino.convert_model(
            _traceable(model, attention, list(example)),
            example_input=tuple(example.values()),
            input=[(openvino.PartialShape([-1, -1]), openvino.Type.i32)] * len(example),
        )
        for port, name in zip(graph.inputs, example):
            port.get_tensor().set_names({name})
        openvino.save_model(graph, folder / f"{attention}.xml", compress_to_fp16=False)


def _quantise_openvino(folder: Path, calibration: Sequence[Batch]) -> None:
    import nncf
    import openvino

    for name in graphs_in(folder, OPENVINO, FLOAT32):
        graph = openvino.Core().read_model(folder / f"{name}.xml")
        quantised = nncf.quantize(
            graph, nncf.Dataset(calibration), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration)
        )
        openvino.save_model(quantised, folder / f"{name}-int8.xml", compress_to_fp16=False)


def graphs_in(folder: Path, runtime: str, precision: str) -> list[str]:
    """Returns the `GRAPHS` that were written for a model."""
    suffix = _SUFFIXES[runtime]
    return [graph for graph in GRAPHS[runtime, precision] if (folder / (graph.partition("+")[0] + suffix)).exists()]


def _encoded(tokenizer: Any, config: Any, texts: Texts) -> Batch:
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if config.model_type == "bert" else [])]
    arrays = tokenizer(*_columns(texts), padding=True, return_token_type_ids=True, return_tensors="np")
    return {name: arrays[name].astype(np.int32) for name in inputs}


def convert(runtime: str, model: str, folder: str, training_rows: str) -> Figures:
    """Writes a runtime's float32 graphs, the tokenizer, and model.json, which has transformers' logits of some rows."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    config = transformers.AutoConfig.from_pretrained(model)
    target = Path(folder)
    target.mkdir(parents=True, exist_ok=True)
    checked = read_texts(training_rows)[:12]
    example = {name: torch.from_numpy(array) for name, array in _encoded(tokenizer, config, checked).items()}
    with torch.no_grad():
        logits = _traceable(model, "eager", list(example))(*example.values()).tolist()
        if runtime == ONNX_RUNTIME:
            _write_onnx(model, target, example)
        else:
            _write_openvino(model, config, target, example)
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.enable_truncation(config.max_position_embeddings)
    backend.save(str(target / "tokenizer.json"))
    description = {
        "inputs": list(example),
        "labels": [str(config.id2label[index]) for index in range(config.num_labels)],
        "pad_id": tokenizer.pad_token_id,
        "checked": checked,
        "logits": logits,
    }
    (target / "model.json").write_text(json.dumps(description))
    return {}


def quantise(runtime: str, model: str, folder: str, training_rows: str) -> Figures:
    """Adds the int8 graphs to a folder that `convert` wrote."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    config = transformers.AutoConfig.from_pretrained(model)
    if runtime == ONNX_RUNTIME:
        _quantise_onnx(config, Path(folder))
    else:
        _quantise_openvino(Path(folder), [_encoded(tokenizer, config, [row]) for row in read_texts(training_rows)])
    return {}


def _onnx_runtime(folder: Path, graph: str, streams: int, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    # Left at 0 it pins a thread to each physical core, even to those that this process was told to keep off.
    options.intra_op_num_threads = 0 if threads == os.cpu_count() else threads
    session = onnxruntime.InferenceSession(folder / f"{graph}.onnx", options, providers=["CPUExecutionProvider"])
    pool = ThreadPoolExecutor(streams)

    def run(batches: Sequence[Batch]) -> list[np.ndarray]:
        each: Any = pool.map if streams > 1 and len(batches) > 1 else map
        return [outputs[0] for outputs in each(partial(session.run, ["logits"]), batches)]

    return run


def _openvino(folder: Path, graph: str, streams: int, threads: int) -> Runner:
    import openvino

    name, _, precision = graph.partition("+")
    settings: dict[str, Any] = {"INFERENCE_PRECISION_HINT": precision or "f32", "PERFORMANCE_HINT": "LATENCY"}
    if streams > 1:
        settings |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(streams), "INFERENCE_NUM_THREADS": streams}
    elif threads < CORES:
        settings |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    compiled = openvino.Core().compile_model(folder / f"{name}.xml", "CPU", settings)
    request, queue = compiled.create_infer_request(), openvino.AsyncInferQueue(compiled, streams)

    def keep(finished: Any, place: tuple[dict[int, np.ndarray], int]) -> None:
        results, index = place
        results[index] = finished.get_output_tensor().data.copy()

    queue.set_callback(keep)

    def run(batches: Sequence[Batch]) -> list[np.ndarray]:
        if streams == 1 or len(batches) == 1:
            return [request.infer(batch, share_inputs=True)[0] for batch in batches]
        results: dict[int, np.ndarray] = {}
        for index, batch in enumerate(batches):
            queue.start_async(batch, (results, index), share_inputs=True)
        queue.wait_all()
        return [results[index] for index in range(len(batches))]

    return run


class Peer:
    """From texts to label names. A float32 graph that departs from transformers' logits is refused."""

    def __init__(self, runtime: str, folder: Path, graph: str, streams: int, threads: int) -> None:
        """Each of the `streams` takes batches of its own, and has so many `threads`."""
        model = json.loads((folder / "model.json").read_text())
        self._inputs = model["inputs"]
        self._labels = model["labels"]
        self._pad_id = model["pad_id"]
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._run = (_onnx_runtime if runtime == ONNX_RUNTIME else _openvino)(folder, graph, streams, threads)
        if graph in GRAPHS[runtime, FLOAT32]:
            difference = np.abs(self.logits(model["checked"], 5) - model["logits"]).max()
            if not difference <= TOLERANCE:
                raise RuntimeError(f"The logits of {runtime}'s {graph} graph are {difference:.2g} from transformers'")

    def encode(self, texts: Texts) -> list[Any]:
        return self._tokenizer.encode_batch_fast([row[0] if len(row) == 1 else tuple(row) for row in texts])

    def _padded(self, encodings: Sequence[Any]) -> Batch:
        """The first is the longest."""
        batch = {name: np.zeros((len(encodings), len(encodings[0])), np.int32) for name in self._inputs}
        batch["input_ids"][:] = self._pad_id
        for row, encoding in enumerate(encodings):
            length = len(encoding)
            batch["input_ids"][row, :length] = encoding.ids
            batch["attention_mask"][row, :length] = 1
            if "token_type_ids" in batch:
                batch["token_type_ids"][row, :length] = encoding.type_ids
        return batch

    def logits(self, texts: Texts, batch: int) -> np.ndarray:
        encodings = self.encode(texts)
        if len(encodings) == 1:
            return self._run([self._padded(encodings)])[0]
        # The longest go first, so that the streams end together.
        order = np.argsort([-len(encoding) for encoding in encodings], kind="stable")
        starts = range(0, len(order), batch)
        batches = [self._padded([encodings[row] for row in order[start : start + batch]]) for start in starts]
        return np.concatenate(self._run(batches))[np.argsort(order)]

    def predict(self, texts: Texts, batch: int) -> list[str]:
        return [self._labels[index] for index in self.logits(texts, batch).argmax(1)]


def _processor_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns the least of three calls. The first meets new shapes, which is slow."""
    taken = []
    for _ in range(3):
        started = time.process_time()
        function(*arguments)
        taken.append(time.process_time() - started)
    return min(taken)


def _padded_tokens(descending_lengths: np.ndarray, batch: int) -> int:
    return int(np.repeat(descending_lengths[::batch], batch)[: len(descending_lengths)].sum())


def _estimated_rate(peer: Peer, texts: Texts, batch: int) -> float:
    """Rows a second on all of `texts`, from the time per padded token of a few batches of middling length.

    A random sample would be padded more than the whole set is, and so count against the large batches.
    """
    lengths = np.array([len(encoding) for encoding in peer.encode(texts)])
    order = np.argsort(-lengths, kind="stable")
    count = batch * max(1, round(_SEARCHED_TOKENS / (lengths.mean() * batch)))
    chosen = order[max(0, (len(order) - count) // 2) :][:count]
    taken = _processor_seconds(peer.predict, [texts[row] for row in chosen], batch)
    return len(texts) / taken * _padded_tokens(lengths[chosen], batch) / _padded_tokens(lengths[order], batch)


def search(runtime: str, precision: str, folder: str, rows: str) -> dict[str, Any]:
    """Returns the best graph and batch size for many rows, the best graph for one text, and all the figures.

    It counts the processor time of one thread, which other work on the machine hardly changes.
    """
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    texts = read_texts(rows)
    peers = {graph: Peer(runtime, Path(folder), graph, 1, 1) for graph in graphs_in(Path(folder), runtime, precision)}
    latencies = {
        graph: 1000 * statistics.mean(_processor_seconds(peer.predict, [row], 1) for row in texts[:4])
        for graph, peer in peers.items()
    }
    first = BATCH_SIZES.index(4)
    rates = {(graph, BATCH_SIZES[first]): _estimated_rate(peers[graph], texts, BATCH_SIZES[first]) for graph in peers}
    # The best graph goes on to smaller and to larger batches, until the rate has clearly fallen.
    graph, _ = max(rates, key=rates.__getitem__)
    for sizes in (BATCH_SIZES[:first][::-1], BATCH_SIZES[first + 1 :]):
        for batch in sizes:
            rates[graph, batch] = _estimated_rate(peers[graph], texts, batch)
            if rates[graph, batch] < 0.95 * max(rates.values()):
                break
    _, batch = max(rates, key=rates.__getitem__)
    return {
        "best": {"graph": graph, "batch": batch, "graph_for_one": min(latencies, key=latencies.__getitem__)},
        "rows/s": {f"{graph}, batch {batch}": round(rate, 1) for (graph, batch), rate in rates.items()},
        "ms": {graph: round(latency, 2) for graph, latency in latencies.items()},
    }


def predict(runtime: str, folder: str, rows: str, graph: str, batch: int, graph_for_one: str) -> None:
    """Serves turns. Many rows go to a stream on each core, or in larger batches to all threads, whichever is faster."""
    streamed = Peer(runtime, Path(folder), graph, CORES, 1)
    threaded = {name: Peer(runtime, Path(folder), name, 1, CORES) for name in {graph, graph_for_one}}
    ways = [partial(streamed.predict, batch=batch), partial(threaded[graph].predict, batch=batch * CORES)]
    serve(ways, partial(threaded[graph_for_one].predict, batch=1), rows)
