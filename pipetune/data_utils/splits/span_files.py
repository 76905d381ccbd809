"""The documents or questions of some files, for training, for scoring and for `pipetune inspect`."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace
from typing import Any, Iterator, Sequence

from pipetune.data_utils.readers.cells import normalize_cell
from pipetune.data_utils.readers.tags import Span, entities_of, tag_every_word, type_of
from pipetune.data_utils.schemas.label_names import spelling_key
from pipetune.data_utils.schemas.questions import ANSWERING, Question, answer_span, bind_questions
from pipetune.data_utils.schemas.schema import Labels, Request
from pipetune.data_utils.schemas.tagging import TAGGING, Document, bind_documents
from pipetune.data_utils.schemas.tally import Tally
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed

log = logging.getLogger(__name__)


def _none_labelled(paths: Sequence[str], what: str) -> UserError:
    return UserError(f"{', '.join(paths)} has no row with {what}. Label some, or name their --data.label-column.")


def read_documents(
    paths: Sequence[str], reading: Reading, split: str | None, labels: Labels, group_column: str | None = None
) -> Iterator[Document]:
    """If labels are required, a text without any is left out."""
    request = Request(TAGGING, labels, split, group_column=group_column)
    tally = Tally()
    count = 0
    has_labels = False
    for path in paths:
        for document in bind_documents(reading.open(path, request), request, tally, count):
            count += 1
            if labels != "required" or (document.is_labelled and document.text.strip()):
                has_labels = True
                yield document
            elif document.is_labelled or document.text.strip():
                tally.add("row", "without tags, spans or text, left out", document.place)
    if not has_labels:
        raise _none_labelled(paths, "a text and its tags or spans")
    tally.report()


def read_questions(
    paths: Sequence[str], reading: Reading, split: str | None, labels: Labels, group_column: str | None = None
) -> Iterator[Question]:
    """If labels are required, a question without any is left out."""
    request = Request(ANSWERING, labels, split, group_column=group_column)
    tally = Tally()
    count = 0
    has_labels = False
    for path in paths:
        for each in bind_questions(reading.open(path, request), request, count):
            count += 1
            if labels != "required" or (each.answers is not None and each.question and each.context.strip()):
                has_labels = True
                yield each
            elif each.answers or each.question or each.context.strip():
                tally.add("row", "without a question, a context or an answer, left out", each.place)
    if not has_labels:
        raise _none_labelled(paths, "a question, a context and an answer")
    tally.report()


def _respelt(document: Document, spellings: dict[str, str]) -> Document:
    if document.tags:
        types = map(type_of, document.tags)
        tags = [tag.replace(old, spellings.get(old, old)) for tag, old in zip(document.tags, types)]
        return replace(document, tags=tags)
    spans = [span._replace(label=spellings.get(span.label, span.label)) for span in document.spans or ()]
    return replace(document, spans=spans)


def with_merged_types(documents: list[Document], reading: Reading) -> list[Document]:
    """Gives each type its commonest spelling. Among parts of speech, `N` and `n` may well be two."""
    tags = Counter(tag for document in documents for tag in document.tags or ())
    counts = Counter(span.label for document in documents for span in document.spans or ())
    for tag, count in tags.items():
        counts[type_of(tag)] += count
    merges = reading.options.merge_spellings
    key_of = spelling_key if merges or (merges is None and not tag_every_word(tags.elements())) else normalize_cell
    commonest = {key_of(name): normalize_cell(name) for name, _ in reversed(counts.most_common())}
    spellings = {name: commonest[key_of(name)] for name in counts if name != commonest[key_of(name)]}
    if reading.is_format_1 or not spellings:
        return documents
    changed = [name for name, new in spellings.items() if normalize_cell(name) != new]
    if changed:
        reading_of = f"The types {listed(changed)} are read as {listed([spellings[name] for name in changed])}"
        log.warning("%s. If they differ, pass --data.merge-spellings false.", reading_of)
    return [_respelt(document, spellings) for document in documents]


def tagging_examples(paths: Sequence[str], reading: Reading) -> Iterator[dict[str, Any]]:
    documents = with_merged_types(list(read_documents(paths, reading, "train", "required")), reading)
    per_word = tag_every_word(tag for document in documents for tag in document.tags or ())
    for document in documents:
        words = document.words or []
        tagged = entities_of(document.tags or (), per_word=per_word)
        spans = document.spans or [Span(words[start][0], words[end - 1][1], label) for start, end, label in tagged]
        entities = [{"start": start, "end": end, "label": label} for start, end, label in sorted(spans)]
        yield {"text": document.text, "entities": entities}


def question_examples(paths: Sequence[str], reading: Reading) -> Iterator[dict[str, Any]]:
    """Yields each question that can be trained on, with the one answer that is."""
    tally = Tally()
    for each in read_questions(paths, reading, "train", "required"):
        span = answer_span(each, tally) if each.answers else None
        if span or not each.answers:
            answers = [{"text": each.context[span[0] : span[1]], "start": span[0]}] if span else []
            yield {"question": each.question, "context": each.context, "answers": answers}
    tally.report()
