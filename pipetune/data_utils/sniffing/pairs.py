"""Which columns hold the queries, the passages, the negatives and the scores, and which files are retrieval sets."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Sequence

from pipetune.data_utils.readers.cells import filled_cells, find_name, word_count
from pipetune.data_utils.readers.json_files import load_document
from pipetune.data_utils.readers.retrieval_sets import BEIR_CORPUS, BEIR_JUDGEMENTS, BEIR_QUERIES, LLAMA_INDEX_KEYS
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.binding import Columns
from pipetune.data_utils.schemas.pairs import (
    PASSAGE_NAMES,
    PLAIN_PASSAGE_NAMES,
    QUERY_NAMES,
    SCORE_NAMES,
    scores_in,
    texts_in,
)
from pipetune.data_utils.schemas.schema import Request
from pipetune.data_utils.schemas.usual_names import SPLIT_NAMES, TEXT_PAIRS, best_named, first_named, last_key
from pipetune.data_utils.sniffing.columns import known_columns, with_columns
from pipetune.data_utils.sniffing.headers import SENTENCE_WORDS
from pipetune.data_utils.sniffing.label_columns import ID_SUFFIX
from pipetune.data_utils.sniffing.other_columns import announce_unused
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed

RETRIEVAL_FORMATS = ("beir", "llama_index")

_LLAMA_INDEX_KEY = re.compile(rf'"(?:{"|".join(LLAMA_INDEX_KEYS)})"\s*:\s*\{{')
_NEGATIVE_NAME = re.compile(r"(?:hard)?neg(?:ative)?s?(?:passages?|ctxs|texts?|docs?|documents?|contexts?)?\d*")
_SCORE_NAME = re.compile(r".*(?:score|similarity|relevance)")
_ID_VALUE = re.compile(r"[\x21-\x7e]*\d[\x21-\x7e]*")  # no spaces, and a digit
_MOSTLY = 0.9
_MOST_GRADES = 11  # whole numbers from 0 to 10
_MOST_VERDICTS = 5
_MOST_VERDICT_WORDS = 3
_LONGER_BY = 3  # a first column with so many times the characters of the second holds the passages


def is_llama_index(path: str, spec: ReadSpec, start: str) -> bool:
    """Returns whether a JSON file is one of LlamaIndex's sets of queries and passages. `start` is its beginning."""
    document = load_document(path, spec.encoding) if _LLAMA_INDEX_KEY.search(start) else None
    return isinstance(document, dict) and sum(isinstance(document.get(key), dict) for key in LLAMA_INDEX_KEYS) > 1


def beir_judgements(path: str) -> list[str]:
    """Returns the names of a BEIR folder's files of judgements, such as `train`. Any other folder has none."""
    folder = Path(os.path.expanduser(path))
    if not ((folder / BEIR_CORPUS).is_file() and (folder / BEIR_QUERIES).is_file()):
        return []
    return sorted(file.stem for file in (folder / BEIR_JUDGEMENTS).glob("[!.]*.tsv"))


def beir_splits(path: str) -> dict[str, str]:
    return {SPLIT_NAMES[name.casefold()]: name for name in beir_judgements(path) if name.casefold() in SPLIT_NAMES}


def sniff_beir(path: str, spec: ReadSpec) -> ReadSpec:
    """Settles which judgements are read. Outside a run they are those of the test."""
    spec = spec.choose("it has a corpus, queries and judgements", format="beir")
    names = beir_judgements(path)
    splits = beir_splits(path)
    if spec.sheet:
        found = [names[position] for position in find_name(names, spec.sheet)]
    elif (spec.split or "test") in splits:
        found = [splits[spec.split or "test"]]
    else:
        found = names if len(names) == 1 and spec.split != "train" else []
    if not found:
        raise UserError(f"{path} has the judgements {listed(names)}. Choose which to read with --data.sheet.")
    return spec.choose("it is named after the split", sheet=found[0]).model_copy(update={"sheet": found[0]})


def _sample_texts(table: Table, column: int) -> list[str]:
    return [text for _, values in table.sample for text in texts_in(values[column])]


def _holds_texts(table: Table, column: int) -> bool:
    """Returns False for ids, whether their column's name shows that or only their form does."""
    profile = table.profile(column)
    texts = _sample_texts(table, column)
    has_id_name = ID_SUFFIX.fullmatch(table.names[column]) or last_key(table.names[column]) in ("id", "ids")
    if has_id_name or profile.is_numeric or profile.is_date or not texts:
        return False
    return sum(bool(_ID_VALUE.fullmatch(text)) for text in texts) < _MOSTLY * len(texts)


def _is_mostly_scores(table: Table, column: int) -> bool:
    cells = filled_cells(table.cells(column))
    return 2 * sum(None not in scores_in(cell) for cell in cells) > len(cells)


def _distinct_scores(table: Table, column: int) -> set[float]:
    return {score or 0 for value in table.profile(column).values for score in scores_in(value)}


def _holds_scores(table: Table, column: int) -> bool:
    """Returns whether a column holds fractions or a few grades. Many different whole numbers are ids."""
    if not _is_mostly_scores(table, column) or ID_SUFFIX.fullmatch(table.names[column]):
        return False
    scores = _distinct_scores(table, column)
    return any(score % 1 for score in scores) or (len(scores) <= _MOST_GRADES and table.profile(column).repeats)


def _named_negatives(table: Table) -> list[int]:
    named = [column for column in table.columns if _NEGATIVE_NAME.fullmatch(last_key(table.names[column]))]
    return [column for column in named if _holds_texts(table, column)]


def _mean_length(table: Table, column: int) -> float:
    texts = _sample_texts(table, column)
    return sum(map(len, texts)) / len(texts)


def _unnamed_texts(table: Table, free: Sequence[int]) -> tuple[list[int], list[int]]:
    """Returns the two columns of texts and those of negatives, by their values alone."""
    prose = [column for column in free if table.profile(column).words >= 2]
    texts = prose if len(prose) >= 2 else list(free)
    if len(texts) < 2:
        raise UserError(
            f"{table.origin.name} has no two columns of text, for a query and its passage. {table.overview()} "
            "Name them with --data.text-columns QUERY PASSAGE."
        )
    first, second, *others = texts
    if others and table.has_header:
        raise UserError(
            f"{table.origin.name}: the queries and passages could be in {table.shown(texts)}. Name them with "
            "--data.text-columns QUERY PASSAGE, and any wrong passages with --data.negative-columns."
        )
    if not others and _mean_length(table, first) > _LONGER_BY * _mean_length(table, second):
        return [second, first], []
    return [first, second], others


def _infer_texts(table: Table, free: Sequence[int]) -> tuple[list[int], list[int]]:
    free = [column for column in free if _holds_texts(table, column)]
    queries = best_named(table, free, QUERY_NAMES)[:1]
    passages = best_named(table, [column for column in free if column not in queries], PASSAGE_NAMES)[:1]
    if queries and passages:
        return [*queries, *passages], []
    by_key = {last_key(table.names[column]): column for column in free}
    for first, second in TEXT_PAIRS:
        if first in by_key and second in by_key:
            return [by_key[first], by_key[second]], []
    texts, negatives = _unnamed_texts(table, free)
    is_reversed = texts[1] in queries or texts[0] in best_named(table, texts, PLAIN_PASSAGE_NAMES)
    return (texts[::-1] if is_reversed else texts), negatives


def _refuse_classes(table: Table, columns: Sequence[int], texts: Sequence[int]) -> None:
    """Classes such as `contradiction` may say that a pair is no match."""
    if columns:
        column = columns[0]
        raise UserError(
            f"{table.origin.name}: the column {table.shown([column])} holds classes, such as "
            f"{listed(sorted(table.profile(column).values), 3)}. If they say how well a pair matches, write numbers in "
            f"their place. If every pair is a match, pass {table.spec.flags({'text_columns': table.titles(texts)})}."
        )


def _may_judge(table: Table, column: int, query_column: int) -> bool:
    """Returns whether a column could say which of a query's passages are right, as its topic or its date could not."""
    if _is_mostly_scores(table, column) and _distinct_scores(table, column) == {0, 1}:
        return True
    queries = table.cells(query_column)
    return len(set(zip(queries, table.cells(column)))) > len(set(queries))


def _holds_verdicts(table: Table, column: int) -> bool:
    """Returns whether a column holds a few short words, such as good and bad."""
    profile = table.profile(column)
    is_short = profile.words <= _MOST_VERDICT_WORDS and len(profile.values) <= _MOST_VERDICTS
    return is_short and profile.repeats and _holds_texts(table, column) and not _is_mostly_scores(table, column)


def _infer_scores(table: Table, free: Sequence[int], texts: Sequence[int], are_texts_known: bool) -> list[int]:
    filled = [column for column in free if table.profile(column).filled]
    named = best_named(table, filled, SCORE_NAMES)
    named = named or [column for column in filled if _SCORE_NAME.fullmatch(last_key(table.names[column]))]
    numeric = [column for column in filled if _holds_scores(table, column)]
    candidates = [column for column in named if _is_mostly_scores(table, column)] if table.has_header else numeric
    if not (candidates or are_texts_known):
        repeating = [column for column in filled if table.profile(column).repeats and _holds_texts(table, column)]
        verdicts = [
            column for column in filled if _holds_verdicts(table, column) and _may_judge(table, column, texts[0])
        ]
        _refuse_classes(table, [*named, *verdicts] if table.has_header else repeating, texts)
    if len(candidates) > 1:
        readings = {f"To learn {table.shown([one])}": {"label_column": [table.title(one)]} for one in candidates}
        table.spec.doubt(f"{table.origin.name}: the scores could be in {table.shown(candidates)}", readings)
    if best_named(table, texts[:1], QUERY_NAMES):
        numeric = [column for column in numeric if _may_judge(table, column, texts[0])]
    if numeric and not (candidates or are_texts_known):
        table.spec.doubt(
            f"{table.origin.name}: {table.shown(numeric[:1])} holds numbers",
            {
                "If they score the pairs": {"label_column": table.titles(numeric[:1])},
                "If every pair is a match": {"text_columns": table.titles(texts)},
            },
        )
    return candidates


def _doubt_whole_scores(table: Table, columns: Columns, scores: set[float], is_search: bool) -> None:
    """Stops at ratings whose lowest may mean no match, and at classes of inference, whose numbers are no order."""
    column = f"{table.origin.name}: {table.shown(columns.labels)}"
    if is_search and min(scores) > 0:
        table.spec.doubt(
            f"{column} goes from {min(scores):g} to {max(scores):g}, and only 0 marks a wrong passage",
            {
                "If every pair is a match": {"score_means": "relevance"},
                "To learn the order of the scores": {"score_means": "similarity"},
            },
        )
    if [last_key(table.names[text]) for text in columns.texts] == ["premise", "hypothesis"]:
        raise UserError(
            f"{column} may hold classes, where 0 often stands for entailment. Keep only the rows that match, without "
            f"that column. If a higher number means more alike, pass {table.spec.flags({'score_means': 'similarity'})}."
        )


def _with_score_meaning(table: Table, request: Request, spec: ReadSpec, columns: Columns) -> ReadSpec:
    for earlier in request.earlier:
        is_alike = (earlier.text_columns, earlier.label_column) == (spec.text_columns, spec.label_column)
        if earlier.score_means and is_alike:
            return spec.choose("the training file is read so", score_means=earlier.score_means)
    if not columns.labels or spec.format in RETRIEVAL_FORMATS:
        return spec.choose("each pair is a query and a passage for it", score_means="relevance")
    scores = _distinct_scores(table, columns.labels[0])
    are_whole = not any(score % 1 for score in scores)
    is_search = are_whole and bool(best_named(table, columns.texts[:1], QUERY_NAMES))
    if are_whole and len(scores) > 1 and not spec.is_given("score_means"):
        _doubt_whole_scores(table, columns, scores, is_search)
    if is_search or scores == {1}:
        return spec.choose("a query's passages are graded in whole numbers", score_means="relevance")
    return spec.choose("the pairs have scores", score_means="similarity")


def _doubt_header(table: Table) -> None:
    """A first pair whose score is no number looks like a row of names."""
    sentences = [name for name in table.names if word_count(name) > SENTENCE_WORDS]
    if len(sentences) > 1 and table.spec.header and not table.spec.is_given("header"):
        table.spec.doubt(
            f"{table.origin.name}: it is unclear whether {listed(table.names, 3)} are column names or a pair",
            {"If they are names": {"header": True}, "If they are a pair": {"header": False}},
        )


def sniff_pairs(table: Table, request: Request) -> ReadSpec:
    """Settles the columns of a table of pairs, triplets or scored pairs."""
    _doubt_header(table)
    known = known_columns(table, request)
    if len(known.texts) == 1:
        raise UserError("--data.text-columns needs two columns here: the query's, and then the passage's.")
    if table.spec.format in RETRIEVAL_FORMATS:
        known = known._replace(texts=table.find_all(["query", "passage"], ""), labels=table.find("relevance"))
    is_first = not table.spec.is_later
    negatives = table.find_all(table.spec.negative_columns, "--data.negative-columns", required=is_first)
    negatives = negatives or [column for column in _named_negatives(table) if column not in known.texts]
    id_column = first_named(table, request.schema.ids[:2], known.texts) if known.id is None else known.id
    taken = {*known.texts, *known.labels, *negatives, id_column}
    texts = known.texts
    if not texts:
        texts, more_negatives = _infer_texts(table, [column for column in table.columns if column not in taken])
        negatives += more_negatives
    elif not (table.has_header or table.spec.is_given("text_columns")):  # as in the file that it follows
        negatives += [column for column in table.columns if column > max(texts) and _holds_texts(table, column)]
    free = [column for column in table.columns if column not in {*taken, *texts, *negatives, known.group}]
    labels = known.labels or ([] if negatives else _infer_scores(table, free, texts, bool(known.texts)))
    if len(labels) > 1:
        raise UserError("--data.label-column needs one column here: that of the pairs' scores.")

    columns = Columns(texts, labels, id_column, known.group)
    announce_unused(table, [column for column in free if column not in labels], "--data.text-columns")
    spec = with_columns(table, request, columns)
    spec = spec.choose("they hold wrong passages", negative_columns=table.titles(negatives))
    spec = spec.model_copy(update={"negative_columns": table.titles(negatives)})
    if negatives:
        return spec.choose("the file has negatives", score_means="relevance")
    return _with_score_meaning(table, request, spec, columns)


def holds_pairs(table: Table) -> bool:
    """Returns whether a table plainly has queries and their passages, and nothing that a classifier could learn."""
    if table.spec.format in RETRIEVAL_FORMATS:
        return True
    texts = [column for column in table.columns if _holds_texts(table, column)]
    queries = best_named(table, texts, QUERY_NAMES)[:1]
    passages = best_named(table, texts, PLAIN_PASSAGE_NAMES)[:1]
    used = {*queries, *passages, *_named_negatives(table)}
    others = [table.names[column] for column in table.columns if column not in used]
    has_only_ids = all(ID_SUFFIX.fullmatch(name) or last_key(name) in ("id", "qid", "pid", "") for name in others)
    is_prose = bool(passages) and table.profile(passages[0]).words >= 2
    return bool(queries) and is_prose and has_only_ids and not table.spec.label_column
