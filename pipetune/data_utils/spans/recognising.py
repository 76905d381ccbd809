"""Whether a file is plainly one of tags or of answers. One that a classifier could learn from is not."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, Sequence

from pipetune.data_utils.readers.cells import cell_text, name_key
from pipetune.data_utils.readers.lists import as_vector
from pipetune.data_utils.schemas.usual_names import LABEL_TIERS
from pipetune.data_utils.spans import conll
from pipetune.data_utils.spans.documents import MARKS, document_of
from pipetune.data_utils.spans.offsets import occurrences
from pipetune.data_utils.spans.questions import flattened, is_header, question_of
from pipetune.data_utils.spans.records import Record, read_records, structured
from pipetune.data_utils.spans.tags import OUTSIDE, are_entity_tags
from pipetune.data_utils.spans.tally import Tally
from pipetune.options.reading import FileFormatOptions
from pipetune.options.training import Options
from pipetune.utilities import terminal
from pipetune.utilities.errors import UserError

_SAMPLED_RECORDS = 100
_CLASS_NAMES = frozenset({"cats", "accept"}).union(*LABEL_TIERS)
_BINARY = {"0", "1"}, {"false", "true"}, {"no", "yes"}
_NO_CLASS = re.compile(r".*(id|impossible|answerable|hasanswer|start)|unnamed0|\d*")


class Sample(NamedTuple):
    """The first records of a run's first file."""

    path: str
    records: list[Record]
    options: FileFormatOptions


def sample_of(options: Options) -> Sample | None:
    """What is to be said of the file, or is wrong with it, waits for the task that reads it."""
    data = options.data
    paths = data.train_file or data.validation_file or data.test_file
    if not paths or data.problem:
        return None
    records = []
    with terminal.logging_to(sys.stderr, "CRITICAL"), suppress(UserError):
        for record in islice(read_records(paths[0], data, "train", of_words=True), _SAMPLED_RECORDS):
            records += [] if is_header(record) else [record]
    return Sample(paths[0], records, data) if records or conll.has_conll_name(paths[0]) else None


def _is_class(name: str, value: Any) -> bool:
    """As opposed to the spans or tags of a text."""
    if name_key(name) not in _CLASS_NAMES or value in (None, "", [], {}):
        return False
    items = structured(value)
    return not (isinstance(items, list) and are_entity_tags(list(map(cell_text, items))))


def _has_classes(records: Sequence[Record], but: str | None) -> bool:
    """Under a usual name; or under any, if they are yes and no and the labels' own name is not a usual one."""
    if any(name != but and _is_class(name, value) for record in records for name, value in record.fields.items()):
        return True
    names = [name for name in records[0].fields if name != but and not _NO_CLASS.fullmatch(name_key(name))]
    values = ({cell_text(record.fields.get(name)).casefold() for record in records} for name in names)
    return name_key(but or "") not in _CLASS_NAMES and any(own in _BINARY for own in values)


def _has_a_tag_for_each_word(record: Record, options: FileFormatOptions) -> bool:
    words = structured(record.get(("tokens", "words"), options.text_columns))
    tags = structured(record.get(MARKS, options.label_column))
    return isinstance(words, list) and isinstance(tags, list) and len(words) == len(tags) > 1


def holds_tags(sample: Sample) -> bool:
    path, records, options = sample
    if conll.has_conll_name(path):
        return True
    marks = next(filter(None, (record.name(MARKS, options.label_column) for record in records)), None)
    if not options.label_column and _has_classes(records, marks):
        return False
    documents, with_tags = [], sum(_has_a_tag_for_each_word(record, options) for record in records)
    if with_tags > len(records) / 2 and not records[0].is_from_word_lines:
        return True
    if all(as_vector(cell_text(record.get(MARKS, options.label_column))) for record in records):
        return False  # [[0, 1, 0]] is no span
    for record in records:
        with suppress(UserError):
            documents.append(document_of(record, 0, options, Tally(), labels=True))
    if any(document.spans for document in documents):
        return True
    sentences = [document.tags for document in documents if document.tags and len(document.tags) > 1]
    tags = [tag for own in sentences for tag in own]
    # A list of names with classes such as B and S reads as one sentence, which has no O.
    return len(sentences) > len(records) / 2 and are_entity_tags(tags) and (len(sentences) > 1 or OUTSIDE in tags)


def _are_choices(answered: Sequence[tuple[str, str]]) -> bool:
    """Whether these are a few classes that the contexts list, as in "yes or no".

    Quotes may repeat too, as cities do, but then a context seldom has the answers of other rows.
    """
    answers = {answer.casefold() for answer, _ in answered}
    if 2 * len(answers) > len(answered):
        return False
    offered = [other in context.casefold() for own, context in answered for other in answers - {own.casefold()}]
    return 2 * sum(offered) >= len(offered)


def holds_answers(sample: Sample) -> bool:
    if not sample.records or _has_classes(sample.records, None):
        return False
    if sample.records[0].name(("paragraphs", "qas")):
        with suppress(UserError, StopIteration):
            return bool(question_of(next(flattened(sample.records)), 0, sample.options, labels=False))
    answered = []
    for record in sample.records:
        with suppress(UserError):
            question = question_of(record, 0, sample.options, labels=True)
            if question.answers:
                answered.append((question.answers[0], question.starts[0], question.context))
    if not answered:
        return False
    quoted = sum(bool(occurrences(context, answer)) for answer, _, context in answered)
    if all(start is not None for _, start, _ in answered):
        return 2 * quoted >= len(answered)
    return quoted > 0.8 * len(answered) and not _are_choices([(answer, context) for answer, _, context in answered])
