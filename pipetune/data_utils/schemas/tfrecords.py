"""The TFRecord files of BERT's classifier scripts, read without TensorFlow."""

from __future__ import annotations

import json
import logging
import os
from itertools import compress, islice
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from pipetune.data_utils.readers.cells import cell_text
from pipetune.data_utils.readers.sources import open_bytes
from pipetune.data_utils.readers.table import Origin
from pipetune.data_utils.schemas.label_names import MAX_CLASSES
from pipetune.data_utils.schemas.rows import Rows
from pipetune.data_utils.tokens.examples import Examples, Segment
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


def _feature(features: dict[str, list[Any]], role: str) -> list[Any] | None:
    for name in _FEATURE_NAMES[role]:
        if name in features:
            return features[name]
    return None


def _segment(place: str, features: dict[str, list[Any]]) -> Segment:
    ids = _feature(features, "ids")
    if ids is None:
        raise UserError(
            f"{place} has no input_ids, only {listed(sorted(features)) or 'nothing'}. pipetune reads the tokenised "
            "records of BERT's classifier scripts; save other data as CSV or JSON Lines."
        )
    # Without a mask, padding is known by BERT's id for it.
    mask = _feature(features, "mask") or ids
    types = _feature(features, "types") or [0] * len(ids)
    fix = "Write the file again with BERT's classifier script."
    if not len(ids) == len(mask) == len(types):
        raise UserError(f"{place}: input_ids, input_mask and segment_ids differ in length. {fix}")
    if not any(mask):
        raise UserError(f"{place} has no tokens, and is_real_example does not mark it as filler. {fix}")
    ids = list(compress(ids, mask))
    types = list(compress(types, mask))
    for values, limit, name in ((ids, 2**31, "input_ids"), (types, 2**7, "segment_ids")):
        if not isinstance(values[0], int) or min(values) < 0 or max(values) >= limit:
            raise UserError(f"{place}: {name} must be whole numbers from 0 to {limit - 1:,}. {fix}")
    return ids, types


def tfrecord_chunks(path: str, first_index: int, chunk_rows: int) -> Iterator[Rows]:
    from pipetune.data_utils.readers.tf_examples import read_examples

    origin = Origin(path, "record")
    records = read_examples(origin)
    fillers = 0
    has_weights = False
    while chunk := list(islice(records, chunk_rows)):
        rows = Rows([], [], [], [], [], [origin])
        segments = []
        numbers = []
        for number, features in chunk:
            if features.get("is_real_example") == [0]:
                fillers += 1
                continue
            label = _feature(features, "label")
            has_weights = has_weights or features.get("weight", [1]) != [1]
            segments.append(_segment(origin.at(number), features))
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
