"""A saved model: which task it does, and which engine runs it."""

from __future__ import annotations

import functools
import logging
from pathlib import Path
from typing import Callable

from pipetune.backends.backend import InferenceJob
from pipetune.backends.engine import InferenceEngine
from pipetune.backends.registry import select_backend
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import Tensors
from pipetune.options.inference import LoadOptions
from pipetune.options.roles import flags_foreign_to
from pipetune.serving.onnx import stored_weights
from pipetune.serving.onnx.runtime import RuntimeEngine
from pipetune.tasks.registry import TASKS
from pipetune.utilities.errors import UserError
from pipetune.utilities.model_source import GRAPH, ModelSource

log = logging.getLogger(__name__)


class Model:
    """A saved model. Its config is read and checked at once, and its weights are loaded by `start`."""

    def __init__(self, options: LoadOptions) -> None:
        self.options = options
        self.pretrained = pretrained = Pretrained(options.as_run_options(), options.model)
        recognising = (name for name, kind in TASKS.items() if kind.inference.recognises(options, pretrained))
        task = next(recognising, "classification")
        self.task = task
        self.place = ""  # where it runs and in which precision, once it has started
        foreign = ", ".join(flags_foreign_to(task, options))
        if foreign:
            raise UserError(f"{foreign} cannot be used here, where {options.model} does {task}. Leave it out.")
        self._source = ModelSource(pretrained.pinned_names["model"])
        try:
            self.inference = TASKS[task].inference(options, pretrained)
        except UserError:
            if task == "classification" and not pretrained.has_head_for("Classification"):
                self._refuse_bare_onnx_encoder()
            raise
        if options.threads:
            pretrained.tokenizer.uses_all_cores = False

    def _refuse_bare_onnx_encoder(self) -> None:
        """The usual advice for a model without a head, to fine-tune it, would not work for a graph."""
        if self._source.is_onnx():
            raise UserError(
                f"{self.options.model} is an ONNX model with no classification head, so it cannot predict labels. "
                "Fine-tune the model that it was exported from with `pipetune train`, and give --model that run."
            ) from None

    @functools.cached_property
    def graph(self) -> Path | None:
        """The graph of an ONNX model. From the Hub, this fetches it, or else the weights."""
        options = self.options
        source = self._source
        graph = source.onnx_graph()
        layout = options.backend in ("auto", "cpu") and options.precision in ("auto", "float32") and not options.xla
        if graph and not layout:
            raise UserError(
                f"{options.model} is an ONNX folder, which runs on the CPU in its own precision. Leave out --backend, "
                "--precision and --xla, or give --model the model that it was exported from."
            )
        if graph and graph.name == GRAPH and not source.folder:
            source.minor_json(stored_weights.INDEX)  # which puts it beside the graph, if `export` wrote that
        return graph

    def start(self) -> InferenceEngine:
        engine, self.place = self._start()
        log.info("Model: %s, on %s", self.options.model, self.place)
        return engine

    def start_runtime(self) -> InferenceEngine:
        """ONNX Runtime on the graph, whoever wrote it."""
        assert self.graph
        return RuntimeEngine(self.graph, self.inference.workload.blocks, self.options.threads)

    def runtimes(self) -> dict[str, Callable[[], InferenceEngine]]:
        """Returns the ways to start an ONNX model, by their names in messages."""
        return {"ONNX Runtime": self.start_runtime, "pipetune.load": self.start}

    def _start(self) -> tuple[InferenceEngine, str]:
        options, inference = self.options, self.inference
        run_options = (options.model_copy(update={"backend": "cpu"}) if self.graph else options).as_run_options()
        backend = select_backend(run_options)
        weights: Tensors
        if self.graph:
            # Our own graphs compute what the kernels do, and the kernels need no padding.
            stored = stored_weights.find(self.graph, inference.workload.blocks) if options.fused_kernels else None
            if stored is None or (stored.has_int8 and not backend.runs_int8()):
                return self.start_runtime(), "cpu, ONNX Runtime"
            weights = stored
        else:
            weights = inference.weights()
        job = InferenceJob(run_options, inference.workload, inference.collator, weights, options.threads)
        return backend.start_inference(job)
