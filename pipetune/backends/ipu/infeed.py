"""Micro-batches as a `tf.data` set of fixed shapes.

They pass through a file: the infeed then runs no Python while the IPUs wait, and memory does not grow with the run.
"""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import Any, Iterable, Iterator

import numpy as np
import tensorflow as tf

from pipetune.data_utils.batching.batches import MicroBatch


def _arrays(batch: MicroBatch) -> tuple[Any, ...]:
    return batch.inputs, batch.targets, batch.weights


@contextlib.contextmanager
def dataset_of(batches: Iterable[MicroBatch], like: MicroBatch) -> Iterator[tf.data.Dataset]:
    """Elements are (inputs, targets, weights). Every array is int32 or float32, so a record is a row of words."""
    examples = tf.nest.flatten(_arrays(like))
    sizes = [array.size for array in examples]

    def decode(record: tf.Tensor) -> Any:
        parts = tf.split(tf.reshape(tf.io.decode_raw(record, tf.int32), [sum(sizes)]), sizes)
        tensors = [tf.reshape(tf.bitcast(part, array.dtype), array.shape) for part, array in zip(parts, examples)]
        return tf.nest.pack_sequence_as(_arrays(like), tensors)

    with tempfile.TemporaryDirectory(prefix="pipetune-infeed-") as folder:
        path = Path(folder, "micro_batches")
        with open(path, "wb") as stream:
            for batch in batches:
                stream.writelines(np.ascontiguousarray(array).tobytes() for array in tf.nest.flatten(_arrays(batch)))
        yield tf.data.FixedLengthRecordDataset(str(path), 4 * sum(sizes)).map(decode).prefetch(tf.data.AUTOTUNE)
