"""The TFRecord files of BERT's classifier scripts, read without TensorFlow."""

from __future__ import annotations

import json
import logging
import os
import struct
from functools import lru_cache
from itertools import compress, islice
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from pipetune.data_utils.examples import Examples, Segment
from pipetune.data_utils.labels.rows import Rows
from pipetune.data_utils.tables.cells import cell_text
from pipetune.data_utils.tables.limits import MAX_CLASSES, MAX_TFRECORD_BYTES
from pipetune.data_utils.tables.sources import damaged, open_bytes
from pipetune.data_utils.tables.table import Origin
from pipetune.utilities.encodings import decode_text
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, listed

logger = logging.getLogger(__name__)

# A record is this header, its content, and the content's checksum.
_HEADER = struct.Struct("<QI")  # the content's length, and the checksum of those eight bytes
_CHECKSUM_BYTES = 4
_FEATURE_NAMES = {
    "ids": ("input_ids", "input_word_ids"),
    "mask": ("input_mask", "attention_mask"),
    "types": ("segment_ids", "input_type_ids", "token_type_ids"),
    "label": ("label_ids", "label_id", "label", "labels"),
}


@lru_cache(maxsize=None)
def _crc_table() -> np.ndarray:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ ((table & 1) * np.uint32(0x82F63B78))
    return table


def checksums(contents: Sequence[bytes]) -> np.ndarray:
    """uint32 [contents], TFRecord's masked CRC-32C. All contents advance together, a byte at a time."""
    lengths = np.array([len(content) for content in contents])
    data = np.frombuffer(b"".join(contents), np.uint8)
    starts = np.cumsum(lengths) - lengths
    crc = np.full(len(contents), 0xFFFFFFFF, np.uint32)
    for offset in range(lengths.max()):
        byte = data.take(starts + offset, mode="clip")
        crc = np.where(offset < lengths, _crc_table()[(crc ^ byte) & 0xFF] ^ (crc >> 8), crc)
    crc = ~crc
    return ((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8)


def first_record_size(head: bytes) -> int | None:
    """The bytes of the first record, or None if `head` is not the start of a TFRecord file."""
    if len(head) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack_from(head)
    return _HEADER.size + length + _CHECKSUM_BYTES if checksums([head[:8]])[0] == checksum else None


@lru_cache(maxsize=None)
def example_class() -> Any:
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


class _Record(NamedTuple):
    number: int
    content: bytes
    checksum: int


def _records(origin: Origin) -> Iterator[_Record]:
    with open_bytes(origin.name) as stream:
        for number, header in enumerate(iter(lambda: stream.read(_HEADER.size), b""), 1):
            length = int.from_bytes(header[:8], "little")
            if length > MAX_TFRECORD_BYTES:
                raise damaged(origin.at(number), f"its length is above the limit of {MAX_TFRECORD_BYTES:,} bytes")
            rest = stream.read(length + _CHECKSUM_BYTES)
            if len(rest) < length + _CHECKSUM_BYTES:
                raise damaged(origin.at(number), "the file ends inside it")
            yield _Record(number, rest[:length], int.from_bytes(rest[length:], "little"))


def _features(place: str, content: bytes) -> dict[str, list[Any]]:
    from google.protobuf.message import DecodeError

    try:
        entries = example_class().FromString(content).features.entries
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
    for chunk in iter(lambda: list(islice(records, chunk_rows)), []):
        rows = Rows([], [], [], [], [], [origin])
        segments, numbers = [], []
        for record, checksum in zip(chunk, checksums([record.content for record in chunk])):
            place = origin.at(record.number)
            if checksum != record.checksum:
                raise damaged(place, "its checksum is wrong")
            features = _features(place, record.content)
            if features.get("is_real_example") == [0]:
                fillers += 1
                continue
            label = _feature(features, "label")
            has_weights = has_weights or features.get("weight", [1]) != [1]
            segments.append(_segment(place, features))
            numbers.append(record.number)
            rows.ids.append(cell_text((features.get("example_id") or [first_index + len(rows)])[0]))
            rows.labels.append((cell_text(label[0] if len(label) == 1 else label),) if label else ())
        rows.numbers = numbers
        rows.label_columns = ["label_ids"] if any(rows.labels) else []
        rows.tokens = Examples.from_segments([[segment] for segment in segments], [len(ids) for ids, _ in segments])
        first_index += len(rows)
        if rows:
            yield rows
    if fillers:
        logger.info("%s: left out %s (is_real_example is 0).", path, counted(fillers, "filler record"))
    if has_weights:
        logger.warning("%s: the records' weights are not used. --data.class-weights weighs whole classes.", path)


class MetaData(NamedTuple):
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
    logger.info("%s describes the records.", file)
    is_regression = meta.get("task_type") == "bert_regression" or count == 1
    return MetaData(is_regression, None if is_regression else count)
