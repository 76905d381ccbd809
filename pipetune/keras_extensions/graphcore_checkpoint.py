"""Reads the TensorFlow checkpoints that Graphcore's BERT application writes, under Hugging Face's names.

Keras names each variable by its path from the model, such as layer_with_weights-3/intermediate/dense/kernel. The
application files a layer that it replaced under the layer's numbered name and any other under its attribute, hence
several spellings for some.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Callable, Iterator

import numpy as np

from pipetune.keras_extensions.tensorflow_start import import_tensorflow
from pipetune.model.weights import comparable_name
from pipetune.utilities.errors import UserError

_KEY = re.compile(r"layer_with_weights-(\d+)/(.+)/\.ATTRIBUTES/VARIABLE_VALUE")
_LEAVES = {"kernel": "weight", "gamma": "weight", "beta": "bias", "bias": "bias"}
_TABLES = {
    "weight": "word",
    "embeddings": "position",
    "position_embeddings": "position",
    "token_type_embeddings": "token_type",
}
_BLOCK_SPELLINGS = {
    r"attention/(self_attention|ipu_tf_bert_self_attention(_\d+)?)": "attention/self",
    r"attention/(dense_output|ipu_tf_bert_self_output(_\d+)?)": "attention/output",
    "bert_output": "output",
}
_OUTSIDE_BLOCKS = {"LayerNorm": "embeddings.LayerNorm", "dense": "pooler.dense"}
_QKV = ("query", "key", "value")

_Conversion = Callable[[np.ndarray], np.ndarray]


def _third(index: int) -> _Conversion:
    return lambda fused: np.split(fused, 3, axis=1)[index].T


def _translate(path: str, block: int | None) -> Iterator[tuple[str, _Conversion]]:
    """Nothing for the tensors of the pretraining heads."""
    if path in _TABLES and block is None:
        yield f"embeddings.{_TABLES[path]}_embeddings.weight", np.asarray
        return
    for old, new in _BLOCK_SPELLINGS.items():
        path = re.sub(f"^{old}/", f"{new}/", path)
    module, _, leaf = path.rpartition("/")
    name = _OUTSIDE_BLOCKS.get(module) if block is None else f"encoder.layer.{block}.{module.replace('/', '.')}"
    if name and leaf == "qkv_weight":
        yield from ((f"{name}.{role}.weight", _third(index)) for index, role in enumerate(_QKV))
    elif name and leaf in _LEAVES:
        yield f"{name}.{_LEAVES[leaf]}", np.transpose  # kernels are [in, out]


def _recency(index: Path) -> tuple[int, float]:
    """The application names a checkpoint by its update. Times only break ties, since copying changes them."""
    update = index.name.partition(".")[0]
    return int(update) if update.isdecimal() else -1, index.stat().st_mtime


class GraphcoreCheckpoint:
    """The `TensorStore` of a checkpoint's prefix, or of a folder, which stands for its latest checkpoint."""

    def __init__(self, path: Path) -> None:
        tf = import_tensorflow(f"{path} is a TensorFlow checkpoint. Reading it")
        prefix = str(path)
        if path.is_dir():
            newest = max(path.glob("*.index"), key=_recency)
            prefix = tf.train.latest_checkpoint(str(path)) or str(newest.with_suffix(""))
        self.name, self._errors = prefix, (tf.errors.OpError, ValueError, IndexError)
        try:
            self._reader = tf.train.load_checkpoint(prefix)
        except self._errors:
            raise UserError(f"{prefix} is not a readable TensorFlow checkpoint. Copy all its files again.") from None

        stored = self._reader.get_variable_to_shape_map()
        found = [match for match in map(_KEY.fullmatch, stored) if match and ".OPTIMIZER_SLOT" not in match[0]]
        blocks = sorted({int(match[1]) for match in found if match[2].startswith("attention/")})
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._sources: dict[str, tuple[str, _Conversion]] = {}
        for match in found:
            block = blocks.index(int(match[1])) if int(match[1]) in blocks else None
            for name, convert in _translate(match[2], block):
                self._sources[name] = match[0], convert
                self.shapes[name] = convert(np.broadcast_to(0, stored[match[0]])).shape
        # By default the application trains without these biases, which is to say with zeros.
        for name, shape in list(self.shapes.items()):
            if re.search(r"attention\.(self\.\w+|output\.dense)\.weight$", name):
                self.shapes.setdefault(name[: -len("weight")] + "bias", shape[:1])

    def read(self, name: str) -> np.ndarray:
        name = comparable_name(name)
        if name not in self._sources:
            return np.zeros(self.shapes[name], np.float32)
        key, convert = self._sources[name]
        try:
            return np.ascontiguousarray(convert(self._reader.get_tensor(key)), np.float32)
        except self._errors:
            raise UserError(f"{self.name} is damaged: {key} cannot be read. Copy all its files again.") from None
