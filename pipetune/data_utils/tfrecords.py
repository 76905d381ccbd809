"""The TFRecord files of BERT's classifier scripts, read without TensorFlow."""

from __future__ import annotations

import json
import logging
import os
from functools import lru_cache
from itertools import compress, islice
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from pipetune.data_utils.dataset import Rows
from pipetune.data_utils.examples import Examples, Segment
from pipetune.data_utils.tables.formats import CHECKSUM_BYTES, RECORD_HEADER, checksums
from pipetune.data_utils.tables.limits import MAX_CLASSES, MAX_TFRECORD_BYTES
from pipetune.data_utils.tables.sources import corrupt_file, open_bytes
from pipetune.data_utils.tables.table import Origin, cell_text
from pipetune.utilities.encodings import decode_text
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, listed

log = logging.getLogger(__name__)

_FEATURE_NAMES = {
    "ids": ("input_ids", "input_word_ids"),
    "mask": ("input_mask", "attention_mask"),
    "types": ("segment_ids", "input_type_ids", "token_type_ids"),
    "label": ("label_ids", "label_id", "label", "labels"),
}


@lru_cache(maxsize=None)
def _example_class() -> Any:
    """A message with the wire format of `tf.train.Example`."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    one, many = kinds.LABEL_OPTIONAL, kinds.LABEL_REPEATED
    messages: dict[str, list[tuple[str, Any, Any]]] = {
        "Texts": [("value", many, kinds.TYPE_BYTES)],
        "Floats": [("value", many, kinds.TYPE_FLOAT)],
        "Integers": [("value", many, kinds.TYPE_INT64)],
        "Feature": [("texts", one, "Texts"), ("floats", one, "Floats"), ("integers", one, "Integers")],
        "Entry": [("name", one, kinds.TYPE_STRING), ("feature", one, "Feature")],
        "Features": [("entries", many, "Entry")],
        "Example": [("features", one, "Features")],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, (name, label, kind) in enumerate(fields, 1):
            typed = {"type": kinds.TYPE_MESSAGE, "type_name": kind} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    factory: Any = message_factory
    # protobuf 3.20, which the Poplar SDK needs, has only the second.
    make = factory.GetMessageClass if hasattr(factory, "GetMessageClass") else factory.MessageFactory(pool).GetPrototype
    return make(pool.FindMessageTypeByName("Example"))


def _records(origin: Origin) -> Iterator[tuple[int, bytes, int]]:
    """The number, the content and the stored checksum of each record."""
    with open_bytes(origin.name) as stream:
        for number, header in enumerate(iter(lambda: stream.read(RECORD_HEADER.size), b""), 1):
            length = int.from_bytes(header[:8], "little")
            if length > MAX_TFRECORD_BYTES:
                raise corrupt_file(origin.at(number), f"its length is above the limit of {MAX_TFRECORD_BYTES:,} bytes")
            rest = stream.read(length + CHECKSUM_BYTES)
            if len(rest) < length + CHECKSUM_BYTES:
                raise corrupt_file(origin.at(number), "the file ends inside it")
            yield number, rest[:length], int.from_bytes(rest[length:], "little")


def _features(place: str, content: bytes) -> dict[str, list[Any]]:
    from google.protobuf.message import DecodeError

    try:
        entries = _example_class().FromString(content).features.entries
    except (DecodeError, UnicodeDecodeError):
        raise UserError(f"{place} is not a tf.train.Example. Write the file with BERT's classifier script.") from None
    features = {
        entry.name: (entry.feature.integers.value or entry.feature.floats.value or entry.feature.texts.value)[:]
        for entry in entries
    }
    if not any(name in features for name in _FEATURE_NAMES["ids"]):
        raise UserError(
            f"{place} has no input_ids, only {listed(sorted(features)) or 'nothing'}. pipetune reads the tokenised "
            "records of BERT's classifier scripts; save other data as CSV or JSON Lines."
        )
    return features


def _feature(features: dict[str, list[Any]], role: str) -> list[Any] | None:
    return next((features[name] for name in _FEATURE_NAMES[role] if name in features), None)


def _segment(place: str, features: dict[str, list[Any]]) -> Segment:
    ids = _feature(features, "ids") or []
    # Without a mask, padding is known by BERT's id for it.
    mask = _feature(features, "mask") or ids
    types = _feature(features, "types") or [0] * len(ids)
    fix = "Write the file again with BERT's classifier script."
    if not len(ids) == len(mask) == len(types):
        raise UserError(f"{place}: input_ids, input_mask and segment_ids differ in length. {fix}")
    if not any(mask):
        raise UserError(f"{place} has no tokens, and is_real_example does not mark it as filler. {fix}")
    ids, types = list(compress(ids, mask)), list(compress(types, mask))
    for values, limit, name in ((ids, 2**31, "input_ids"), (types, 2**7, "segment_ids")):
        if not isinstance(values[0], int) or min(values) < 0 or max(values) >= limit:
            raise UserError(f"{place}: {name} must be whole numbers from 0 to {limit - 1:,}. {fix}")
    return ids, types


def tfrecord_chunks(path: str, first_index: int, chunk_rows: int) -> Iterator[Rows]:
    origin = Origin(path, "record")
    records = _records(origin)
    fillers, has_weights = 0, False
    while chunk := list(islice(records, chunk_rows)):
        rows = Rows([], [], [], [], [], [origin])
        segments, numbers = [], []
        for (number, content, stored), computed in zip(chunk, checksums([content for _, content, _ in chunk])):
            place = origin.at(number)
            if computed != stored:
                raise corrupt_file(place, "its checksum is wrong")
            features = _features(place, content)
            if features.get("is_real_example") == [0]:
                fillers += 1
                continue
            label = _feature(features, "label")
            has_weights = has_weights or features.get("weight", [1]) != [1]
            segments.append(_segment(place, features))
            numbers.append(number)
            rows.ids.append(cell_text((features.get("example_id") or [first_index + len(rows)])[0]))
            rows.labels.append((cell_text(label[0] if len(label) == 1 else label),) if label else ())
        rows.numbers = numbers
        rows.label_columns = ["label_ids"] if any(rows.labels) else []
        rows.tokens = Examples.from_segments([[segment] for segment in segments], [len(ids) for ids, _ in segments])
        first_index += len(rows)
        if rows:
            yield rows
    if fillers:
        log.info("%s: left out %s (is_real_example is 0).", path, counted(fillers, "filler record"))
    if has_weights:
        log.warning("%s: the records' weights are not used. --data.class-weights weighs whole classes.", path)


class MetaData(NamedTuple):
    """What BERT's scripts note of the labels, in a file beside the records."""

    is_regression: bool
    class_count: int | None


def read_meta_data(record_path: str) -> MetaData | None:
    """What `<task>_meta_data` says, if it lies beside `<task>_train.tf_record`."""
    record = Path(os.path.expanduser(record_path))
    beside = [file for file in record.parent.glob("*meta_data*") if file.is_file()]
    matching = [file for file in beside if record.name.startswith(file.name.partition("meta_data")[0])]
    if not matching:
        return None
    file = max(matching, key=lambda candidate: (candidate.name.index("meta_data"), candidate.name))
    with open_bytes(str(file)) as stream:
        text = decode_text(stream.read(2**20), str(file))
    try:
        meta = json.loads(text)
        count = meta.get("num_labels")
        if count is not None and not (isinstance(count, int) and 0 < count <= MAX_CLASSES):
            raise ValueError(f"num_labels must be a whole number from 1 to {MAX_CLASSES:,}")
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"{file} is not the JSON object that BERT writes ({error}). Correct or remove it.") from None
    log.info("%s describes the records.", file)
    is_regression = meta.get("task_type") == "bert_regression" or count == 1
    return MetaData(is_regression, None if is_regression else count)
