"""Whether a file is plainly one of tags, of answers or of pairs. One that a classifier could learn from is not."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Collection, Sequence

from pipetune.data_utils.readers.cells import cell_text, name_key
from pipetune.data_utils.readers.lists import as_vector
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.readers.tags import OUTSIDE, TaggedFileError
from pipetune.data_utils.schemas.pairs import PAIRS
from pipetune.data_utils.schemas.questions import ANSWERING, Question
from pipetune.data_utils.schemas.schema import Request
from pipetune.data_utils.schemas.spans import are_spans
from pipetune.data_utils.schemas.tagging import MARK_NAMES, TAGGING, marks_in, words_in
from pipetune.data_utils.schemas.usual_names import LABEL_TIERS, USUAL_NAMES, best_named
from pipetune.data_utils.schemas.words import sentence_rows
from pipetune.data_utils.sniffing.columns import with_columns
from pipetune.data_utils.sniffing.pairs import holds_pairs
from pipetune.data_utils.sniffing.questions import count_quotes, first_questions, question_columns
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.sniffing.tagged_files import has_conll_name
from pipetune.data_utils.sniffing.tagging import holds_spans, sample_of, sniff_tagging_columns, values_in
from pipetune.data_utils.sniffing.tags import marks_entities, usual_tags
from pipetune.data_utils.sniffing.word_rows import CONLLU_WIDTH
from pipetune.options.training import Options
from pipetune.utilities import terminal
from pipetune.utilities.errors import UserError

_JUDGED_ROWS = 200
_EITHER = replace(TAGGING, other_names=TAGGING.other_names | ANSWERING.usual_names | PAIRS.usual_names | USUAL_NAMES)
_CLASS_NAMES = frozenset({"cats", "accept"}).union(*LABEL_TIERS)
_BINARY = {"0", "1"}, {"false", "true"}, {"no", "yes"}
_NO_CLASS = re.compile(r".*(id|impossible|answerable|hasanswer|start)|unnamed0|\d*")
_QUOTED_FRACTION = 0.8  # of answers without offsets, which must be in their contexts


def _has_classes(table: Table, but: Collection[int]) -> bool:
    """Returns True for classes under a usual name, or for yes and no under any if the labels' name is not usual."""
    keys = {column: name_key(table.names[column].partition(".")[0]) for column in table.columns if column not in but}
    for column, key in keys.items():
        values = values_in(table, column)
        items = [cell_text(item) for value in values if isinstance(value, list) for item in value]
        is_answer = column in table.answers and not any(isinstance(value, str) for value in values)  # not a comment
        if (key in _CLASS_NAMES or is_answer) and values and not (marks_entities(items) or holds_spans(table, column)):
            return True
    others = [table.profile(column).values for column, key in keys.items() if not _NO_CLASS.fullmatch(key)]
    has_binary = any({value.casefold() for value in values} in _BINARY for values in others)
    return has_binary and not any(name_key(table.names[column]) in _CLASS_NAMES for column in but)


def _has_tagged_sentences(table: Table, text: int, label: int) -> bool:
    spec = table.spec
    rows = list(sentence_rows(table, table.sample, text, label)) if spec.row_holds == "word" else table.sample
    pairs = [(cells[text], marks_in(cells, [label], spec, "") or []) for _, cells in rows[:_JUDGED_ROWS]]
    sentences = [list(map(cell_text, tags)) for words, tags in pairs if len(words_in(words)) == len(tags) > 1]
    if 2 * len(sentences) <= len(pairs):
        return False
    tags = usual_tags([tag for sentence in sentences for tag in sentence])
    if len(sentences) == 1:  # as a list of names is, whose classes may be B and S
        return OUTSIDE in tags and marks_entities(tags)
    has_lists = spec.row_holds == "words" and isinstance(values_in(table, text)[0], list)
    is_numbered = bool(spec.sentence_column) and table.has_header
    is_mostly_outside = spec.row_holds == "word" and 2 * tags.count(OUTSIDE) > len(tags)
    return has_lists or is_numbered or is_mostly_outside or marks_entities(tags)


def _holds_tags(table: Table) -> bool:
    is_conllu = table.spec.format == "conll" and table.spec.column_count == CONLLU_WIDTH
    if is_conllu or table.spec.format in ("iob", "brat", "two_files"):
        return True
    table.spec = spec = sniff_tagging_columns(table, Request(TAGGING, "optional"))
    labels = table.find_all(spec.label_column, "--data.label-column")
    may_have_classes = spec.row_holds != "word" and not spec.is_given("label_column")
    if not labels or (may_have_classes and _has_classes(table, labels)):
        return False
    if spec.row_holds != "text" and not holds_spans(table, labels[0]):
        return _has_tagged_sentences(table, table.find(spec.text_columns[0])[0], labels[0])
    is_declared = spec.exporter or spec.is_given("label_column") or not table.has_header
    are_vectors = all(map(as_vector, table.profile(labels[0]).values))  # [[0, 1, 0]] is no span
    has_spans = holds_spans(table, labels[0]) or any(map(are_spans, values_in(table, labels[0])))
    return has_spans and not are_vectors and bool(is_declared or best_named(table, labels, MARK_NAMES))


def _are_choices(answered: Sequence[Question]) -> bool:
    """Returns True if the answers are a few classes that the contexts list, as in "yes or no".

    Quotes may repeat too, as cities do, but then a context seldom has the answers of other rows.
    """
    pairs = [(answer.casefold(), each.context.casefold()) for each in answered for answer in (each.answers or [])[:1]]
    answers = {answer for answer, _ in pairs}
    if 2 * len(answers) > len(pairs):
        return False
    offered = [other in context for right_answer, context in pairs for other in answers - {right_answer}]
    return 2 * sum(offered) >= len(offered)


def _holds_answers(table: Table) -> bool:
    request = Request(ANSWERING, "optional")
    columns = question_columns(table, request)
    table.spec = with_columns(table, request, columns)
    if table.spec.exporter == "squad":
        return True
    answered = [each for each in first_questions(table, request) if each.answers]
    if not answered or _has_classes(table, []):
        return False
    if all(each.starts[0] is not None for each in answered):
        return 2 * count_quotes(answered) >= len(answered)
    return count_quotes(answered) > _QUOTED_FRACTION * len(answered) and not _are_choices(answered)


def recognised_task(options: Options) -> str | None:
    """Returns the task that a run's first file is plainly for. What is wrong with it waits for the task to say."""
    data = options.data
    paths = data.train_file or data.validation_file or data.test_file
    if not paths or data.problem:
        return None
    if has_conll_name(paths[0]) or data.format == "conll":
        return TAGGING.task
    with terminal.logging_to(sys.stderr, "CRITICAL"), suppress(UserError):
        try:
            table = Reading(data).preview(paths[0], Request(_EITHER, "optional", "train"))
        except TaggedFileError:
            return TAGGING.task
        for task, is_for_it in [
            (PAIRS.task, holds_pairs),
            (ANSWERING.task, _holds_answers),
            (TAGGING.task, _holds_tags),
        ]:
            with suppress(UserError):
                if is_for_it(sample_of(table, len(table.sample))):
                    return task
    return None
