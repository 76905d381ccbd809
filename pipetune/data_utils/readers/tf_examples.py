"""The `tf.train.Example` records of a TFRecord file, through protobuf and without TensorFlow."""

from __future__ import annotations

import struct
from functools import partial
from typing import Any, Iterator

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from pipetune.data_utils.readers.limits import MAX_TFRECORD_BYTES
from pipetune.data_utils.readers.sources import corrupt_file, open_bytes
from pipetune.data_utils.readers.table import Origin

_SCHEMA = """name: "example.proto" syntax: "proto3"
message_type {name: "Texts" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES}}
message_type {name: "Floats" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT}}
message_type {name: "Integers" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64}}
message_type {name: "Feature" field {name: "texts" number: 1 type_name: "Texts"}
    field {name: "floats" number: 2 type_name: "Floats"} field {name: "integers" number: 3 type_name: "Integers"}}
message_type {name: "Entry"
    field {name: "name" number: 1 type: TYPE_STRING} field {name: "of" number: 2 type_name: "Feature"}}
message_type {name: "Features" field {name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry"}}
message_type {name: "Example" field {name: "features" number: 1 type_name: "Features"}}"""


def checksum(content: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def read_examples(origin: Origin) -> Iterator[tuple[int, dict[str, list[Any]]]]:
    """A record is a length of eight bytes, its checksum, the content and the content's checksum."""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    factory: Any = message_factory  # protobuf 3.20, which the Poplar SDK needs, has only the second way
    make = factory.GetMessageClass if hasattr(factory, "GetMessageClass") else factory.MessageFactory(pool).GetPrototype
    parse = make(pool.FindMessageTypeByName("Example")).FromString
    with open_bytes(origin.name) as stream:
        for number, header in enumerate(iter(partial(stream.read, 12), b""), 1):
            length = int.from_bytes(header[:8], "little")
            if length > MAX_TFRECORD_BYTES:
                raise corrupt_file(origin.at(number), f"its length is above the limit of {MAX_TFRECORD_BYTES:,} bytes")
            content, stored = stream.read(length), stream.read(4)
            if stored != checksum(content):
                raise corrupt_file(origin.at(number), "its checksum is wrong" if stored else "the file ends inside it")
            try:
                entries = parse(content).features.entries
            except (message.DecodeError, UnicodeDecodeError):
                raise corrupt_file(origin.at(number), "it is not a tf.train.Example") from None
            yield number, {e.name: (e.of.integers.value or e.of.floats.value or e.of.texts.value)[:] for e in entries}
