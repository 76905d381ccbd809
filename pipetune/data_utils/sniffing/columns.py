"""Which columns hold the texts, the labels and the ids."""

from __future__ import annotations

import json
import logging
import zlib
from typing import Sequence

from pipetune.data_utils.readers.cells import name_key
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.binding import Columns, group_column
from pipetune.data_utils.schemas.schema import CLASSIFICATION, Request
from pipetune.data_utils.schemas.usual_names import TEXT_PAIRS, best_named, last_key, names
from pipetune.data_utils.sniffing import label_columns, odd_rows, other_columns
from pipetune.data_utils.sniffing.label_columns import ID_SUFFIX
from pipetune.data_utils.sniffing.other_columns import is_prose
from pipetune.options.reading import as_list
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, listed

log = logging.getLogger(__name__)

AS_EARLIER = "the training file has it there"

# A column of one of these names, beside one other column of prose, is the first text of a pair.
_QUERY_NAMES = names("query querytext searchquery searchterm question questiontext claim prompt")
# Such a label says what one text is about, and not how two relate.
_SUBJECT_NAMES = names("category categories intent topic topics tag tags")
_QUESTION_WORDS = 4


def header_digest(column_names: Sequence[str]) -> int:
    """Tells a table's columns again without publishing their names. Without a header, it tells their number."""
    return zlib.crc32(json.dumps(list(column_names)).encode())


def _text_flag(table: Table, request: Request) -> str:
    if request.split == "unlabelled" and table.spec.is_later:  # the usual option then describes another file
        return table.spec.flags({"text_columns": "COLUMN"})
    return "--data.test-text-columns" if request.split == "test" else "--data.text-columns"


def _has_same_layout(table: Table, earlier: ReadSpec) -> bool:
    """Returns whether a column's number means the same in both. Without names, the texts must be where they were."""
    if earlier.header_digest != header_digest(table.names):
        return False
    wordy = {column for column in table.columns if table.profile(column).words > 1} if not table.has_header else None
    return not wordy or all(wordy.intersection(table.find(title)) for title in earlier.text_columns)


def _as_earlier(table: Table, request: Request, option: str) -> list[int]:
    """Returns the columns that an earlier file had for this option: by number in one of this layout, else by name."""
    alike = [earlier for earlier in request.earlier if _has_same_layout(table, earlier)]
    for earlier in [*alike, *request.earlier]:
        titles = as_list(getattr(earlier, option))
        found = [column for title in titles for column in table.find(title)[:1]]
        has_their_names = [name_key(table.names[column]) for column in found] == list(map(name_key, titles))
        if titles and len(found) == len(titles) and (earlier in alike or has_their_names):
            return found
    return []


def _given_columns(table: Table, request: Request, option: str, flag: str, *, required: bool) -> list[int]:
    """The options describe the first file. A later one follows its columns' names, and a test file may lack them."""
    given = as_list(table.spec.given.get(option))
    is_for_first_file = table.spec.is_later and request.earlier and given == request.earlier[0].given.get(option)
    if is_for_first_file:
        earlier = _as_earlier(table, request, option)
        numbers_may_have_shifted = request.labels == "optional" and any(map(str.isdigit, given))
        if earlier or numbers_may_have_shifted:
            return earlier
        required = required and request.labels != "optional"
    return table.find_all(given, flag, required=required)


def known_columns(table: Table, request: Request) -> Columns:
    """Returns the columns that the options settle, or else an earlier file of the run or of the model."""
    needs_labels = request.labels == "required"
    texts = _given_columns(table, request, "text_columns", _text_flag(table, request), required=True)
    labels = _given_columns(table, request, "label_column", "--data.label-column", required=needs_labels)
    if len({*texts, *labels}) < len(texts) + len(labels):
        raise UserError(
            f"{table.origin.name}: a column is named twice in {_text_flag(table, request)} and --data.label-column. "
            f"{table.overview()} Give each its own."
        )
    earlier_texts = _as_earlier(table, request, "text_columns")
    if not texts and set(labels).isdisjoint(earlier_texts):
        texts = earlier_texts
    earlier_labels = _as_earlier(table, request, "label_column")
    earlier_labels = earlier_labels or table.find_all(request.output_names, "--data.label-column", required=False)
    if not labels and set(texts).isdisjoint(earlier_labels):
        labels = earlier_labels
    # In a run, it is enough that one of the files has the ids.
    ids = table.find_all(as_list(table.spec.id_column), "--data.id-column", required=request.split is None)
    ids = ids or _as_earlier(table, request, "id_column")
    return Columns(texts, labels, ids[0] if ids else None, group_column(table, request))


def with_columns(table: Table, request: Request, columns: Columns) -> ReadSpec:
    """Returns the table's spec with these columns, each by its own title and with the reason for it."""
    spec = table.spec
    schema = request.schema
    ids = [] if columns.id is None else [columns.id]
    for option, chosen, usual in [
        ("text_columns", columns.texts, [schema.other_names, *schema.texts]),
        ("label_column", columns.labels, schema.labels),
        ("id_column", ids, schema.ids),
    ]:
        reason = "the name is a usual one" if best_named(table, chosen, usual) else "the values fit best"
        if chosen and chosen == _as_earlier(table, request, option):
            reason = AS_EARLIER
        titles = table.titles(chosen)
        value = next(iter(titles), None) if option == "id_column" else titles
        spec = spec.choose(reason, **{option: value}).model_copy(update={option: value})
    return spec


def _infer_id(table: Table, free: Sequence[int], request: Request) -> int | None:
    filled = [column for column in free if table.profile(column).filled]
    named = best_named(table, filled, request.schema.ids)
    if not named:
        # `ticket_id`, or the unnamed index of a data frame; but `user_id` recurs, and names no row.
        unique = [column for column in filled if len(table.profile(column).values) == len(table.sample)]
        named = [column for column in unique if ID_SUFFIX.fullmatch(table.names[column])]
        if not named and 0 in unique and table.has_header and not table.names[0] and table.profile(0).is_numeric:
            named = [0]
    return named[0] if len(named) == 1 else None


def _prose_columns(table: Table, free: Sequence[int]) -> list[int]:
    profiles = {column: table.profile(column) for column in free if not ID_SUFFIX.fullmatch(table.names[column])}
    wordy = [column for column, profile in profiles.items() if profile.words and not profile.is_date]
    sentences = [column for column in wordy if profiles[column].words >= 2]
    candidates = sentences or [column for column in wordy if not profiles[column].is_numeric]
    return [column for column in candidates if not profiles[column].repeats] or candidates


def _query_and_text(table: Table, free: Sequence[int], request: Request, has_labels: bool) -> list[int]:
    """A query recurs with each of its candidates, as a class would. It is told by its name, or by being a question."""
    profile = table.profile
    prose = [column for column in free if is_prose(table, column)]
    if table.has_header:
        queries = [column for column in free if last_key(table.names[column]) in _QUERY_NAMES and profile(column).words]
    else:
        queries = [column for column in prose if profile(column).repeats and profile(column).words >= _QUESTION_WORDS]
    if any(name_key(name) in _SUBJECT_NAMES for name in table.names):
        queries = [column for column in queries if len(profile(column).values) < profile(column).filled]
    others = [column for column in prose if column not in queries]
    varied = [column for column in others if not profile(column).repeats]
    usual = (*request.schema.texts, {"answer", "passage"})
    pair = [*queries, *(best_named(table, varied, usual) or varied or best_named(table, others, usual))]
    if len(queries) != 1 or len(pair) != 2:
        return []
    rest = [column for column in free if column not in pair]
    return pair if has_labels or any(label_columns.could_be_labels(table, column) for column in rest) else []


def _infer_texts(table: Table, free: Sequence[int], request: Request, has_labels: bool) -> list[int]:
    count = request.text_count
    keys = {name_key(table.names[column]): column for column in free}
    pairs = [[keys[first], keys[second]] for first, second in TEXT_PAIRS if first in keys and second in keys]
    if count != 1:
        pair = pairs[0] if len(pairs) == 1 else []
        pair = pair if pairs else _query_and_text(table, free, request, has_labels or count == 2)
        if pair:
            return pair
    prose = _prose_columns(table, free)
    named = best_named(table, free, request.schema.texts)
    if len(table.names) > 1 and (len(named) > 1 or any(table.profile(column).is_numeric for column in named)):
        named = [column for column in named if column in prose]  # a column of numbers is never the text
    if len(named) == 1 and count != 2 and not pairs:
        return named
    if len(prose) == (count or 1):
        return prose
    if len(table.names) == 1 and free and count != 2:
        return [0]
    wanted = {None: "one column, or two for pairs", 1: "one column", 2: "two columns, as the model reads pairs"}
    problem = f"the text could be in {table.shown(prose)}" if prose else "no column looks like text"
    fix = f"Set {_text_flag(table, request)} to {wanted[count]}."
    raise UserError(f"{table.origin.name}: {problem}. {table.overview()} {fix}")


def _optional_labels(table: Table, free: Sequence[int], named: list[int], request: Request) -> list[int]:
    """Returns the label column of a test file, if it plainly has one."""
    given = table.spec.given.get("label_column", [])
    labels = []
    if not given:
        labels = best_named(table, named, request.schema.labels[:2]) or label_columns.declared_labels(table, request)
    labels = labels[:1] or label_columns.holding_classes(table, free, request)
    if not labels and len(given) > 1 and named:
        problem = f"{table.origin.name} is not scored, since {table.shown(named)} does not name the classes"
        log.warning("%s. Write them as %s.", problem, listed(given))
    return labels


def _suggestions(table: Table, request: Request) -> int | None:
    """Returns the column of a to_label.csv that is read only if an option names it."""
    is_possible = request.schema is CLASSIFICATION and not table.spec.is_format_1
    return label_columns.suggestion_column(table) if is_possible else None


def _infer_columns(table: Table, request: Request, known: Columns) -> Columns:
    """Fills in the columns that are not `known`."""
    suggestions = _suggestions(table, request)
    taken = {*known.texts, *known.labels, known.id, suggestions}
    free = [column for column in table.columns if column not in taken and not other_columns.holds_spills(table, column)]
    # A group may also be a text, as a question is for its answers. It is never taken for the labels or the ids.
    only_group = None if known.group is None or is_prose(table, known.group) else known.group
    if not known.labels and request.labels != "ignored":
        known = known._replace(labels=label_columns.confirmed_labels(table, suggestions, free))
        free = [column for column in free if column not in known.labels]
    id_column = known.id
    if id_column is None:
        id_column = _infer_id(table, [column for column in free if column != known.group], request)
    for_labels = [column for column in free if column not in (id_column, known.group)]
    named = []
    if not known.labels:
        named = label_columns.declared_labels(table, request) or best_named(table, for_labels, request.schema.labels)
    for_texts = [column for column in free if column not in (id_column, only_group, *named)]
    texts = known.texts or _infer_texts(table, for_texts, request, bool(known.labels or named))
    for_labels = [column for column in for_labels if column not in texts]
    labels = known.labels
    if request.labels == "ignored":
        labels = []
    elif not labels:
        infer = label_columns.infer_labels if request.labels == "required" else _optional_labels
        labels = infer(table, for_labels, named, request)
    return Columns(texts, labels, id_column, known.group)


def _check_choice(table: Table, request: Request, known: Columns, columns: Columns) -> None:
    count = request.text_count
    if count and len(columns.texts) != count:
        raise UserError(
            f"{table.origin.name}: {_text_flag(table, request)} names {counted(len(columns.texts), 'column')}, but the "
            f"model reads {'one text' if count == 1 else 'pairs of texts'}. {table.overview()}"
        )
    used = {*columns.texts, *columns.labels, columns.id, columns.group, _suggestions(table, request)}
    unused = [column for column in table.columns if column not in used]
    if request.labels == "required" and not request.earlier:
        if not known.texts and len(columns.texts) == 1:
            other_columns.doubt_second_text(table, columns.texts[0], unused, reads_pairs=count is None)
        if not known.labels and len(columns.labels) == 1 and request.schema is CLASSIFICATION:
            other_columns.doubt_second_label(table, columns.labels[0], unused)
    if not _as_earlier(table, request, "text_columns"):
        other_columns.announce_unused(table, unused, _text_flag(table, request))

    here = [table.names[column] for column in columns.labels if table.names[column]]
    there = [title for earlier in request.earlier[:1] for title in earlier.label_column if not title.isdigit()]
    is_asked_for = table.spec.is_given("label_column") and not table.spec.is_later
    if here and there and set(map(name_key, here)) != set(map(name_key, there)) and not is_asked_for:
        problem = f"has its labels in {listed(here)}, unlike the training file ({listed(there)})"
        log.warning("%s %s. If those are not the same, set --data.label-column.", table.origin.name, problem)


def _hold_names(table: Table, request: Request, labels: list[int]) -> bool:
    if labels == _as_earlier(table, request, "label_column"):
        return bool(request.earlier[0].join_label_columns)
    return not any(label_columns.holds_probabilities(table, column) for column in labels)


def sniff_columns(table: Table, request: Request) -> ReadSpec:
    """Settles the columns of a table whose rows are a classifier's or a T5's examples."""
    if request.target_flag and request.labels == "required" and table.spec.format == "lines":
        raise UserError(
            f"{table.origin.name} is read as one source a line. Name the file of its targets with "
            f"{request.target_flag}; or, if it is a table, name its columns with --data.source-column and "
            "--data.target-column."
        )
    known = known_columns(table, request)
    columns = _infer_columns(table, request, known)
    _check_choice(table, request, known, columns)
    spec = with_columns(table, request, columns)
    if request.schema is not CLASSIFICATION or spec.is_format_1:
        return spec
    if len(columns.labels) > 1 and _hold_names(table, request, columns.labels):
        spec = spec.choose("they hold names, and not numbers from 0 to 1", join_label_columns=True)
    if request.labels == "required":
        odd_rows.doubt_titles(table, columns)
        if spec.format in ("delimited", "workbook", "json", "jsonl") and not spec.exporter:
            spec = spec.choose("a table may end in such rows", totals=True)
    return spec
