"""Texts for token classification: words with their tags, or raw text with spans of characters."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Iterator, Sequence

from pipetune.data_utils.readers.cells import as_number, cell_text
from pipetune.data_utils.spans.offsets import cuts_a_word, find_again, trimmed
from pipetune.data_utils.spans.records import Record, read_records, structured
from pipetune.data_utils.spans.tags import Span
from pipetune.data_utils.spans.tally import Tally
from pipetune.options.reading import FileFormatOptions
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, quoted

_WORDS = "tokens", "words", "token", "word"
_TEXTS = "text", "sentence", "content", "document", "data", "body", "message", "tweet", "fulltext"
MARKS = (
    *("spans", "entities", "nertags", "ner", "nerlabels", "biotags", "iobtags", "tags", "labels", "label", "tag"),
    *("wordlabels", "annotations", "upos", "postags", "pos"),
)
_SPAN_FIX = 'Write each span as [start, end, "LABEL"], or as an object with start, end and label.'


@dataclass(frozen=True)
class Document:
    """A text, with `tags` or `spans` if it is labelled. Words that a file gives are joined by spaces."""

    id: str
    place: str
    text: str
    words: list[tuple[int, int]] | None = None  # their characters
    tags: list[str] | None = None
    spans: list[Span] | None = None  # in characters. They may overlap
    group: str | None = None  # its cell in `data.group_column`

    @property
    def is_labelled(self) -> bool:
        return self.tags is not None or self.spans is not None


def _span(item: Any, text: str, place: str, tally: Tally) -> Span | None:
    if isinstance(item, (list, tuple)) and len(item) == 3:
        item = dict(zip(("start", "end", "label"), item))
    fields = Record(place, item if isinstance(item, dict) else {})
    start = as_number(cell_text(fields.get(("start", "startoffset", "begin", "startchar"))))
    end = as_number(cell_text(fields.get(("end", "endoffset", "endchar"))))
    label = fields.get(("label", "labels", "type", "entity", "entitygroup", "tag"))
    if label == [] or fields.get(("answer",)) == "reject":  # as Label Studio and Prodigy allow
        tally.add("span", "without a label, or rejected, left out", place)
        return None
    if isinstance(label, list) and len(label) > 1:
        tally.add("span", "with several labels, of which the first is kept", place)
    label = cell_text(label[0] if isinstance(label, list) else label).strip()
    if start is None or end is None or not label:
        raise UserError(f"{place}: {quoted(cell_text(item), 80)} is not a span. {_SPAN_FIX}")

    stated = trimmed(text, int(start), int(end)) if 0 <= start < end <= len(text) else None
    # Label Studio quotes the span, with a line break spelt out. Tools in a browser may count an emoji as two.
    quote = cell_text(fields.get(("text",))).strip()
    spellings = quote, quote.replace("\\n", "\n").strip()
    if all(spellings) and not (stated and text[slice(*stated)] in spellings):
        found = find_again(text, spellings[0], int(start)) or find_again(text, spellings[1], int(start))
        outcome = "were found again nearby" if found else "are not in the text, and are left out"
        tally.add("span", f"did not lie at the stated offsets; the quoted words {outcome}", place)
        return Span(*found, label) if found else None
    if stated is None or stated[0] == stated[1]:
        tally.add("span", "of nothing, or past the end of the text, left out", place)
        return None
    return Span(*stated, label)


def _named_tags(tags: list[str], place: str, names: Sequence[str]) -> list[str]:
    may_be_os = set(tags) == {"0"} and not names
    if may_be_os or not all(re.fullmatch(r"-?\d+", tag) for tag in tags):
        return tags
    if not names:
        raise UserError(
            f"{place}: the tags are numbers, which do not tell where an entity begins. Name them in order, as in "
            "--data.tag-names O B-PER I-PER."
        )
    for tag in tags:
        if not 0 <= int(tag) < len(names):
            raise UserError(f"{place} has the tag {tag}, but --data.tag-names names 0 to {len(names) - 1}. Name all.")
    return [names[int(tag)] for tag in tags]


def _with_words(document: Document, items: Sequence[Any], marks: Any, options: FileFormatOptions) -> Document:
    words, place = [cell_text(item).strip() for item in items], document.place
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    document = replace(document, text=" ".join(words), words=[(at, at + len(word)) for at, word in zip(starts, words)])
    marks = marks if isinstance(marks, (list, tuple)) else re.findall(r"[^\s,]+", cell_text(marks))
    tags = [cell_text(mark).strip() for mark in marks]
    if not any(tags):
        return document
    if len(tags) != len(words) or not all(tags):
        found = f"{counted(len(words), 'word')} and {counted(sum(map(bool, tags)), 'tag')}"
        raise UserError(f"{place}: this sentence has {found}. Give each word one tag; O is for a word in no entity.")
    return replace(document, tags=_named_tags(tags, place, options.tag_names))


def _are_spans(marks: Any) -> bool:
    return isinstance(marks, list) and any(isinstance(item, (dict, list, tuple)) for item in marks)


def _marks(record: Record, options: FileFormatOptions) -> Any:
    """Tags, spans, or None. Label Studio's short export has the spans under a name that its user chose."""
    marks = structured(record.get(MARKS, options.label_column))
    if isinstance(marks, dict) or (isinstance(marks, str) and marks.lstrip().startswith(("[", "{"))):
        raise UserError(f"{record.place}: {quoted(cell_text(marks), 80)} is not a list of tags or spans. {_SPAN_FIX}")
    if "annotation_id" in record.fields and not (options.label_column or _are_spans(marks)):
        return next(filter(_are_spans, map(structured, record.fields.values())), [])
    is_accepted = record.fields.get("answer") == "accept"  # Prodigy leaves out a list that is empty
    return [] if marks in (None, "") and is_accepted else marks


def _only_text(record: Record) -> Any:
    """Under whatever name."""
    values, id_name = list(record.fields.values()), record.name(("id",))
    texts = [value for name, value in record.fields.items() if name != id_name and isinstance(structured(value), str)]
    return values[0] if len(values) == 1 else texts[0] if len(texts) == 1 else None


def _counts_words(record: Record) -> UserError:
    return UserError(
        f"{record.place}: these spans seem to count words, and only characters of a text are read. Give each word a "
        'tag, as in "tags": ["B-PER", "I-PER", "O"], or give the text with offsets in characters.'
    )


def document_of(record: Record, number: int, options: FileFormatOptions, tally: Tally, *, labels: bool) -> Document:
    """`number` is the id of a record that has none."""
    marks = _marks(record, options) if labels else None
    words, text = structured(record.get(_WORDS, options.text_columns)), record.get(_TEXTS, options.text_columns)
    if text is None and isinstance(words, str):
        text = words
    elif text is None and words is None and not options.text_columns:
        text = _only_text(record)
    document = Document(record.own_id(options) or str(number), record.place, "")
    has_tags = marks not in (None, "", []) and not _are_spans(marks)
    if not isinstance(words, list) or any(isinstance(word, dict) for word in words):  # the latter are Prodigy's
        whole = structured(text if words is None else words) if has_tags or isinstance(text, list) else None
        words = whole.split() if isinstance(whole, str) else whole
    if isinstance(words, list) and not _are_spans(marks) and not (marks == [] and isinstance(text, str)):
        return _with_words(document, words, marks, options)
    if text is None or isinstance(text, (list, dict)):
        raise _counts_words(record) if isinstance(words, list) else record.lacks("text or words", "--data.text-columns")
    text = cell_text(text)
    if not isinstance(marks, list):
        return replace(document, text=text)
    spans = list(filter(None, (_span(item, text, record.place, tally) for item in marks)))
    could_count_words = isinstance(words, list) and len(spans) > 1 and max(span.end for span in spans) <= len(words)
    if could_count_words and all(cuts_a_word(text, span[:2]) for span in spans):
        raise _counts_words(record)
    return replace(document, text=text, spans=spans)


def read_documents(
    paths: Sequence[str], options: FileFormatOptions, split: str | None, *, labels: str, group_column: str | None = None
) -> Iterator[Document]:
    """`labels` is required, optional or ignored. If they are required, a text without any is left out."""
    tally, kept, last = Tally(), 0, None
    records = (record for path in paths for record in read_records(path, options, split, of_words=True))
    for number, last in enumerate(records):
        is_refused = last.fields.get("answer") in ("reject", "ignore")
        if labels == "required" and not any(map(cell_text, last.fields.values())):
            continue
        document = document_of(last, number, options, tally, labels=labels != "ignored" and not is_refused)
        if labels == "required" and not (document.is_labelled and document.text.strip()):
            lack = "that were not accepted" if is_refused else "without tags, spans or text"
            tally.add("row", f"{lack}, left out", last.place)
        else:
            kept += 1
            if labels == "required":
                texts = [name for name, value in last.fields.items() if value == document.text]
                given = options.text_columns, options.label_column
                used = [*texts, last.name(_TEXTS, given[0]), last.name(MARKS, given[1]), group_column]
                last.count_unused_prose(used, tally)
            yield replace(document, group=last.group(group_column))
    if last is None:
        raise UserError(f"{', '.join(paths)} has no rows. Export it again, or name another file.")
    if not kept and (last.is_from_word_lines or len(last.fields) == 1):
        raise UserError(
            f"{', '.join(paths)} has no tags. Write a word and its tag in each line, with a tab between them and an "
            "empty line after each sentence, or name what is between them with --data.delimiter "
            "(docs/token_classification.md)."
        )
    if not kept:
        raise last.lacks("tags or spans, like every other row,", "--data.label-column")
    tally.report()
