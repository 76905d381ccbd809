"""The pretraining checkpoints of Graphcore's application."""

import numpy as np
import pytest
import tensorflow as tf

from pipetune.run.setup import set_up
from tests import kit


def write_their_checkpoint(folder, tensors, *, fused):
    """Kernels are [in, out]. With fused QKV the application's default has no attention biases."""
    stored = {"layer_with_weights-9/predictions/bias": np.ones(3, np.float32)}
    for name, value in tensors.items():
        parts = name.split(".")[1:]
        leaf = {"weight": "gamma", "bias": "beta"} if "LayerNorm" in name else {"weight": "kernel", "bias": "bias"}
        if name.endswith("embeddings.weight"):
            stored[f"layer_with_weights-0/{parts[1].replace('word_embeddings', 'weight')}"] = value
            continue
        index, path = {"embeddings": (0, parts[1:-1]), "pooler": (8, parts[1:-1])}.get(parts[0]) or (
            int(parts[2]) + 1,
            parts[3:-1],
        )
        stored[f"layer_with_weights-{index}/{'/'.join(path)}/{leaf[parts[-1]]}"] = value.T
    for index in (1, 2, 3) if fused else ():
        prefix = f"layer_with_weights-{index}/attention/"
        kernels = [stored.pop(f"{prefix}self/{role}/kernel") for role in ("query", "key", "value")]
        stored[f"{prefix}self/qkv_weight"] = np.concatenate(kernels, 1)
        for part in ("self/query", "self/key", "self/value", "output/dense"):
            del stored[f"{prefix}{part}/bias"]
    names = [f"{name}/.ATTRIBUTES/VARIABLE_VALUE" for name in stored]
    values = [value.astype(np.float16) for value in stored.values()]
    tf.raw_ops.SaveV2(
        prefix=str(folder / "7.ckpt"), tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
    )


@pytest.mark.parametrize(("fused", "ending"), [(True, ""), (False, "7.ckpt"), (True, "7.ckpt.index")])
def test_their_pretraining_checkpoints_load_by_name(options, model, tmp_path, fused, ending):
    tensors = {name: (-value).astype(np.float16).astype(np.float32) for name, value in kit.weights_in(model).items()}
    write_their_checkpoint(tmp_path, tensors, fused=fused)
    start = set_up(options(pretrained_ckpt_path=str(tmp_path / ending))).task.initial_weights()
    absent = [n for n in tensors if fused and n.endswith("bias") and "attention" in n and "LayerNorm" not in n]
    loaded = dict(start)
    kit.assert_identical(
        {n: loaded[n] for n in tensors}, {n: value * (n not in absent) for n, value in tensors.items()}
    )
    assert start.new == ["classifier.weight", "classifier.bias"]
