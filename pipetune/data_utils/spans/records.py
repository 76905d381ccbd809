"""The records of a file of any format, with their lists and objects kept as they are."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from functools import lru_cache
from itertools import chain, groupby, islice
from typing import Any, Collection, Dict, Generator, Iterator, NamedTuple, Sequence, Tuple

from pipetune.data_utils.formats import in_memory, json_documents, labelling_tools, text_lines
from pipetune.data_utils.readers.cells import cell_text, find_name, name_key, word_count
from pipetune.data_utils.readers.lists import without_types
from pipetune.data_utils.readers.sources import encoding_of, unpacked_name
from pipetune.data_utils.readers.table import Origin, Table
from pipetune.data_utils.sniffing.formats import is_json, open_table, source_format
from pipetune.data_utils.spans import conll, word_rows
from pipetune.data_utils.spans.tags import are_entity_tags, is_entity_tag
from pipetune.data_utils.spans.tally import Tally
from pipetune.data_utils.spans.word_columns import Sentence
from pipetune.data_utils.tables.json_records import json_values
from pipetune.options.memory_tables import MemoryTable
from pipetune.options.reading import FileFormatOptions
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed, quoted

_Numbered = Tuple[int, Dict[str, Any]]

_LIKELY_NAMES = "tokens", "words", "word", "token", "ner_tags", "spans", "entities", "context", "answer", "answers"
_MARKS_OF_A_RECORD = {"spans", "entities", "qas", "paragraphs", "context"}
# Beside a text there may be its title, or a mark for each of its words, as in `pos_tags`.
_NO_PROSE = re.compile(r"(?i)(?:^|[\W_])(?:title|tag|label|token|word|[ux]?pos|lemma|chunk)s?$")
# In what Python and NumPy print: an item, with the space that NumPy puts for a comma; or what is around an array.
_PRINTED = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+)(\s+(?=['"\d]))?|\barray|,\s*dtype=[^)]+""")


class Record(NamedTuple):
    """One example as its file has it."""

    place: str
    fields: dict[str, Any]
    is_from_word_lines: bool = False
    first_row: dict[str, Any] | None = None  # the cells of a sentence's first word, in a table with a word a row

    def name(self, usual: tuple[str, ...], given: Sequence[str] = ()) -> str | None:
        """Of the field that an option has `given`, or else of the first of the `usual` ones that it has."""
        return _field_name(tuple(self.fields), usual, given[0] if given else None)

    def get(self, usual: tuple[str, ...], given: Sequence[str] = ()) -> Any:
        name = self.name(usual, given)
        return None if name is None else self.fields[name]

    def lacks(self, what: str, flag: str) -> UserError:
        return UserError(f"{self.place} has no {what} among {listed(list(self.fields))}. Name it with {flag}.")

    def own_id(self, options: FileFormatOptions) -> str:
        given = [options.id_column] if options.id_column else []
        if given and self.name((), given) is None:
            raise self.lacks(quoted(given[0]), "--data.id-column")
        # MRQA's scorer goes by `qid`, though a question may keep its source's `id` too.
        usual = ("qid", "id") if "detected_answers" in self.fields else ("id", "qid", "questionid", "uid", "guid")
        return cell_text(self.get(usual, given)).strip()

    def group(self, column: str | None) -> str | None:
        """Returns its cell in the group column, or None if no such column is named or there."""
        cells = Record(self.place, self.first_row or {}) if self.is_from_word_lines else self
        name = cells.name((), [column]) if column else None
        return None if name is None else cell_text(cells.fields[name]).strip()

    def count_unused_prose(self, used: Collection[str | None], tally: Tally) -> None:
        """`used` has the names of the fields that were read."""
        for name, value in self.fields.items():
            is_text = isinstance(value, str) and name not in used and not value.lstrip().startswith(("[", "{"))
            if is_text and not _NO_PROSE.search(name) and word_count(value) >= 4:
                tally.add("row", f"with text in {quoted(name)}, which is not used", self.place)


@lru_cache(maxsize=256)
def _field_name(names: tuple[str, ...], usual: tuple[str, ...], given: str | None) -> str | None:
    if given:
        return next((names[position] for position in find_name(names, given)), None)
    by_key = {name_key(name): name for name in reversed(names)}
    return next((by_key[key] for key in usual if key in by_key), None)


def structured(value: Any) -> Any:
    """A cell that holds a list or an object, as JSON, Python or NumPy write them, becomes that."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        printed = without_types(value.strip())
        return ast.literal_eval(_PRINTED.sub(lambda match: (match[1] or "") + "," * bool(match[2]), printed))
    return value


def _from_label_studio(task: dict[str, Any]) -> dict[str, Any]:
    """Of several annotations the last counts."""
    fields = {**task["data"], "id": task.get("id")}
    for annotation in labelling_tools.finished_annotations(task)[-1:]:
        stated = annotation.get("result")
        results = [each for each in stated if isinstance(each, dict)] if isinstance(stated, list) else []
        values = [result["value"] for result in results if isinstance(result.get("value"), dict)]
        fields["spans"] = [value for value in values if "start" in value and "labels" in value]
        fields["class"] = [value for value in values if value.keys().isdisjoint(("start", "text"))]  # nor a comment
    return fields


def _as_fields(place: str, value: Any) -> dict[str, Any]:
    if labelling_tools.is_label_studio(value):
        return _from_label_studio(value)
    if value is None or isinstance(value, str):  # some tools write null for a text that was skipped
        return {"text": value or ""}
    if isinstance(value, list) and [type(item) for item in value] == [str, dict]:  # as spaCy's examples have it
        return {"text": value[0], **value[1]}
    if not isinstance(value, dict):
        raise UserError(f"{place}: {quoted(cell_text(value))} is not a record. Write each as an object.")
    return {str(name): item for name, item in value.items()}


def _is_one_record(document: Any) -> bool:
    """As opposed to a wrapper around records, or an object of columns."""
    if not isinstance(document, dict):
        return False
    tokens = document.get("tokens")
    has_words = isinstance(tokens, list) and bool(tokens) and isinstance(tokens[0], str)
    has_text = any(isinstance(document.get(name), str) for name in ("text", "context", "title"))
    return has_words or (has_text and not _MARKS_OF_A_RECORD.isdisjoint(document))


def _json_values(
    path: str, encoding: str, options: FileFormatOptions, split: str | None
) -> tuple[Origin, Iterator[tuple[int, Any]]]:
    head = list(islice(json_values(path, encoding), 2))
    if len(head) == 1 and _is_one_record(head[0][1]):
        return Origin(path), iter(head)
    origin, records = json_documents.find_records(path, encoding, options, split)
    return origin, iter(records())


def _table(path: str, options: FileFormatOptions, split: str | None, *, of_words: bool) -> Table:
    table = open_table(path, options, _LIKELY_NAMES, needs_labels=False, split=split)
    if of_words and table.has_header and options.header is None and table.sample:
        columns = zip(table.names, *(cells for _, cells in table.sample if any(cells)))
        if any(is_entity_tag(column[0]) and are_entity_tags(column) for column in columns):
            return _table(path, options.model_copy(update={"header": False}), split, of_words=True)  # it was a word
    return table


def _table_values(table: Table) -> tuple[Origin, Iterator[tuple[int, Any]]]:
    titles = [table.title(column) for column in range(len(table.names))]
    return table.origin, ((number, dict(zip(titles, cells))) for number, cells in table.rows)


def _from_words(
    origin: Origin, sentence: Sentence, options: FileFormatOptions, first_row: dict[str, Any] | None = None
) -> Record:
    # Under the names that the options give, since those have already chosen the columns.
    words_name = options.text_columns[0] if options.text_columns else "tokens"
    tags_name = options.label_column[0] if options.label_column else "tags"
    number, words, tags = sentence
    fields = {words_name: words, tags_name: tags}
    return Record(origin.at(number), fields, is_from_word_lines=True, first_row=first_row)


def _last_annotations(origin: Origin, rows: Iterator[_Numbered]) -> Generator[_Numbered, None, None]:
    """Label Studio's CSV and JSON-MIN have a row for each annotation. As in its full export, the last counts."""

    def task_of(row: _Numbered) -> tuple[Any, str]:
        number, fields = row
        texts = [
            value for name, value in fields.items() if not name.endswith("_at") and isinstance(structured(value), str)
        ]
        return fields.get("id") or number, max(texts, key=word_count, default="")

    tally = Tally()
    for _, group in groupby(rows, task_of):
        *earlier, last = group
        if earlier:
            tally.add("task", "with several annotations, of which the last counts", origin.at(earlier[0][0]))
        yield last
    tally.report()


def read_records(path: str, options: FileFormatOptions, split: str | None, *, of_words: bool) -> Iterator[Record]:
    """With `of_words`, a file may also have a word in each line or row."""
    encoding = encoding_of(path, options.encoding, quietly=True) if source_format(path) == "text" else None
    if encoding and of_words and not (options.delimiter or is_json(path, encoding)):
        options = options.model_copy(update={"delimiter": conll.sign_before_tags(path, encoding)})
    if isinstance(path, MemoryTable):
        origin, values = in_memory.origin_of(path), in_memory.numbered_records(path)
    elif encoding and is_json(path, encoding):
        origin, values = _json_values(path, encoding_of(path, options.encoding), options, split)
    elif encoding and of_words and conll.is_conll(path, encoding, options):
        sentences = conll.read_conll(path, encoding_of(path, options.encoding), options)
        yield from (_from_words(Origin(path), sentence, options) for sentence in sentences)
        return
    elif encoding and of_words and _has_a_text_a_line(path, encoding, options):
        origin, values = _table_values(text_lines.read_plain_lines(path, encoding_of(path, options.encoding)))
    else:
        origin, values = _table_values(_table(path, options, split, of_words=of_words))

    rows = ((number, _as_fields(origin.at(number), value)) for number, value in values)
    head = list(islice(rows, 100))
    rows = chain(head, rows)  # type: ignore[assignment]
    if of_words and word_rows.has_a_word_a_row([fields for _, fields in head]):
        for sentence, first_row in word_rows.read_word_rows(origin, rows, options):
            yield _from_words(origin, sentence, options, first_row)
        return
    if of_words and head and {"id", "annotation_id"} <= head[0][1].keys():
        rows = _last_annotations(origin, rows)
    yield from (Record(origin.at(number), fields) for number, fields in rows)


def _has_a_text_a_line(path: str, encoding: str, options: FileFormatOptions) -> bool:
    """A comma in such a file is part of a text."""
    is_declared_table = options.delimiter or options.header or options.text_columns or options.label_column
    is_plain = unpacked_name(path).suffix.lower() in (".txt", "") and not is_declared_table
    return is_plain and not conll.begins_with_table_header(path, encoding)
