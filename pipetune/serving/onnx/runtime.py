"""An ONNX graph as an engine, through ONNX Runtime, on padded rows."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable, Iterator, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine, Outputs
from pipetune.backends.machine import this_machine
from pipetune.data_utils.batching.batches import Batching, MicroBatch
from pipetune.model.blocks import Block, forward
from pipetune.model.encoder import classifier, mean_over_groups
from pipetune.model.families.embeddings import position_ids
from pipetune.model.numpy_ops import NumpyOps
from pipetune.model.sentence_head import EMBEDDING, PROMPT_LENGTHS
from pipetune.model.token_heads import shapes_per_token
from pipetune.utilities.errors import UserError
from pipetune.utilities.memory import released_afterwards
from pipetune.utilities.wording import counted, listed

_INPUTS = (
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "position_ids",
    "groups",
    "queries",
    "documents",
    PROMPT_LENGTHS,
)
_HIDDEN_STATES = "last_hidden_state", "token_embeddings"  # as other tools name an encoder's output
_TYPES = {"tensor(int64)": np.int64, "tensor(int32)": np.int32}
_FATAL = 4  # its level of logging. Errors come as exceptions anyway


class RuntimeEngine(InferenceEngine):
    """It runs any graph that has the usual inputs and gives logits, vectors, or the hidden states to pool."""

    is_thread_safe = True

    def __init__(self, graph: Path, blocks: Sequence[Block], threads: int | None = None) -> None:
        """`blocks` are those that the config calls for."""
        head = blocks[-1]
        self._config = blocks[0].config
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to its makers from the import on
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads or this_machine().cores, _FATAL
        try:
            self._session = onnxruntime.InferenceSession(str(graph), settings, ["CPUExecutionProvider"])
        except Exception as error:  # its errors have no base class of their own
            raise UserError(f"ONNX Runtime cannot open {graph}: {error} Export or copy the model again.") from None
        self._inputs = {each.name: _TYPES.get(each.type) for each in self._session.get_inputs()}
        outputs = {each.name: len(each.shape) for each in self._session.get_outputs()}
        self._per_token = shapes_per_token(head)
        self._ranks = {name: 2 + len(shape) for name, shape in self._per_token.items()} or {"logits": 2}
        self._on_the_host: Sequence[Block] = ()  # the blocks that the graph lacks
        if EMBEDDING in head.outputs:
            states = [name for name in _HIDDEN_STATES if name in outputs and not head.parameters]
            self._on_the_host = blocks[-2:] if states else ()
            self._ranks = {states[0]: 3} if states else {EMBEDDING: 2}
        has_usual_inputs = all(name in _INPUTS and kind for name, kind in self._inputs.items())
        if not (has_usual_inputs and self._ranks.items() <= outputs.items()):
            model, given = ("this model", f"{' and '.join(self._ranks)} for each token")
            if EMBEDDING in head.outputs:
                model, given = "this embedder", EMBEDDING
            elif not self._per_token:
                model, given = "a classifier", "a row of logits"
            raise UserError(
                f"{graph} takes {listed(list(self._inputs))} and gives {listed(list(outputs))}, where {model} "
                f"takes input_ids and attention_mask, and gives {given}. Write it with `pipetune export`."
            )
        self._width = head.parameters["dense_weight"].shape[0] if head.function is classifier else 1
        self._graph, self.batching = graph, Batching(packing=False)

    def _outputs(self, arrays: dict[str, np.ndarray]) -> Outputs:
        usual = {"input_ids": arrays["token_ids"], "token_type_ids": arrays["type_ids"]}
        named = {**arrays, **usual, "attention_mask": arrays["segments"] > 0}
        if "position_ids" in self._inputs:
            rows = position_ids(NumpyOps(), self._config, arrays["token_ids"], arrays["positions"])  # type: ignore[arg-type]
            named["position_ids"] = rows.reshape(arrays["positions"].shape)
        try:
            feed = {name: named[name].astype(kind) for name, kind in self._inputs.items()}
            outputs = dict(zip(self._ranks, self._session.run(list(self._ranks), feed)))
        except Exception as error:
            raise UserError(
                f"ONNX Runtime cannot run {self._graph}: {error} It must take any number of rows of any length, and "
                "fit the config beside it. Write it with `pipetune export`."
            ) from None
        if self._on_the_host:
            (hidden,) = outputs.values()
            return {EMBEDDING: forward(NumpyOps(), self._on_the_host, {}, {**arrays, "hidden": hidden})[EMBEDDING]}
        if EMBEDDING in outputs:
            return {EMBEDDING: outputs[EMBEDDING][:, None]}
        if self._per_token:
            if any(outputs[name].shape[2:] != shape for name, shape in self._per_token.items()):
                raise UserError(f"{self._graph} has other tags than its config. Put its own config.json beside it.")
            return outputs
        logits = outputs["logits"]
        if logits.shape[1] != self._width:
            raise UserError(
                f"{self._graph} gives {counted(logits.shape[1], 'logit')} a row, where its config and task call for "
                f"{self._width}. Put the model's own config.json beside it; a ranker needs a model of one output."
            )
        if "groups" in arrays and "groups" not in self._inputs:
            logits = mean_over_groups(NumpyOps(), logits, arrays["groups"])  # type: ignore[arg-type]
        return {"logits": logits[:, None]}

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        return ((batch, self._outputs(batch.inputs)) for batch in batches)

    @released_afterwards()
    def close(self) -> None:
        """Frees the session. Its weights are many small blocks, which the allocator would keep."""
        self._session = None
