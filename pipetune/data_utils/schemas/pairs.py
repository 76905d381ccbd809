"""The examples of an embedder or a re-ranker: a query with a passage, and perhaps a score or negatives."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Iterator, NamedTuple, Sequence

from pipetune.data_utils.readers.cells import as_number, cell_text, name_key, normalize_cell
from pipetune.data_utils.readers.limits import MAX_CELL_CHARACTERS, oversized_cell
from pipetune.data_utils.readers.lists import parsed_cell
from pipetune.data_utils.readers.retrieval_sets import titled_text
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.binding import bind
from pipetune.data_utils.schemas.schema import Request, Schema
from pipetune.data_utils.schemas.tally import Tally
from pipetune.data_utils.schemas.usual_names import USUAL_NAMES, best_named, first_named, names, ranked, tiers
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted, quoted

QUERY_NAMES = ranked("query querytext anchor question questiontext searchquery searchterm claim prompt")
# A column of one of these names is a query's passage. One of the others may as well be a label, or a text to generate.
PLAIN_PASSAGE_NAMES = ranked(
    "positive pos positives positivepassage positivepassages positivectxs passage passagetext context document doc "
    "documenttext chunk paragraph"
)
PASSAGE_NAMES = PLAIN_PASSAGE_NAMES + ranked("answer answertext response text content body")
SCORE_NAMES = tiers(
    "score label similarity similarityscore relevance grade relevant isrelevant isselected",
    "scores labels goldlabel target rating sim rel iscorrect ismatch",
)
_QUERY_IDS = tiers("queryid qid questionid", "id idx index uid uuid guid rowid exampleid pairid")
_PASSAGE_IDS = tiers("passageid docid documentid corpusid pid chunkid contextid answerid")

PAIRS = Schema(
    "embedding",
    QUERY_NAMES + PASSAGE_NAMES,
    SCORE_NAMES,
    _QUERY_IDS + _PASSAGE_IDS,
    other_names=USUAL_NAMES | names("negative neg negatives hardnegative hardnegatives"),
)

_SCORE_WORDS = {"true": 1.0, "yes": 1.0, "relevant": 1.0, "false": 0.0, "no": 0.0, "irrelevant": 0.0}
# The fields of a record in a list of passages. Its `score` is no grade, but what some search engine has given it.
_RECORD_TEXTS = ("text", "passage_text", "passage", "content", "contents")
_RECORD_GRADES = ("is_selected", "is_relevant", "relevant", "relevance", "label")


class Pair(NamedTuple):
    """A query and a passage. A passage that is only there to be searched has an empty query."""

    id: str
    query: str
    passage_id: str
    passage: str
    score: float  # a similarity, or a grade of relevance. A grade of 0 or less makes the passage a negative
    group: str = ""


@dataclass(frozen=True)
class PairSet:
    """The pairs of one split. Those of a query's negatives come after its own."""

    source: str  # the files, for messages
    pairs: Sequence[Pair]
    is_scored: bool  # whether the scores are similarities, as opposed to grades of relevance
    other_passages: Sequence[Pair] = ()  # a search runs over these too
    is_symmetric: bool = False  # whether both texts of a scored pair are of one kind, and not a query and a passage

    def __len__(self) -> int:
        return len(self.pairs)

    def take(self, rows: Sequence[int]) -> PairSet:
        return replace(self, pairs=[self.pairs[row] for row in rows])


def score_in(cell: str) -> float | None:
    """Returns the number in a cell, where words such as yes and no count as 1 and 0."""
    number = as_number(cell.strip())
    return _SCORE_WORDS.get(name_key(cell)) if number is None else number


def scores_in(cell: str) -> list[float | None]:
    """Returns the one score of a cell, or all of them if it holds a list. None stands for what is no number."""
    parsed = parsed_cell(cell)
    return [score_in(cell_text(item)) for item in parsed] if isinstance(parsed, list) else [score_in(cell)]


def _field(item: Any, keys: Sequence[str]) -> str | None:
    """Returns the first of these keys that a record has."""
    return next((key for key in keys if key in item), None) if isinstance(item, dict) else None


def _items(value: Any) -> list[Any]:
    """Returns the texts or the records that a cell lists. Any other cell is one text."""
    parsed = parsed_cell(value)
    items = parsed if isinstance(parsed, list) else [parsed]
    are_texts = all(item is None or isinstance(item, str) or _field(item, _RECORD_TEXTS) for item in items)
    return items if are_texts else [cell_text(value)]


def _text(item: Any) -> str:
    key = _field(item, _RECORD_TEXTS)
    return normalize_cell(titled_text({**item, "text": item[key]}) if key else cell_text(item))


def texts_in(value: Any) -> list[str]:
    """Returns the one text of a cell, or all of them if it holds a list of texts or of records with a `text`."""
    return list(filter(None, map(_text, _items(value))))


def names_a_search(table: Table, columns: Sequence[int]) -> bool:
    """Returns whether the names of these columns include that of a query and that of a passage."""
    return bool(best_named(table, columns, QUERY_NAMES) and best_named(table, columns, PASSAGE_NAMES))


def passage_id_column(table: Table, texts: Sequence[int]) -> int | None:
    return first_named(table, _PASSAGE_IDS, but=texts)


def _score(value: Any, place: str, table: Table) -> float | None:
    cell = cell_text(value)
    score = score_in(cell)
    if score is None and cell.strip():
        fix = table.spec.flags({"label_column": ["NAME"]})
        raise UserError(
            f"{place}: the score is {quoted(cell)}, not a number. Correct it, or name another column: {fix}"
        )
    return score


def _scored_passages(passages: Any, scores: Sequence[Any], place: str, table: Table) -> list[tuple[str, float | None]]:
    """Returns each passage of a cell with its score. `scores` has the row's cell of those, if there is one."""
    items = _items(passages)
    if scores:
        parsed = parsed_cell(scores[0])
        written = parsed if isinstance(parsed, list) else [scores[0]] * len(items)
    else:
        keys = [_field(item, _RECORD_GRADES) for item in items]
        written = [item[key] if key else 1 for item, key in zip(items, keys)]
    if len(written) != len(items):
        counts = f"{counted(len(items), 'passage')} and {counted(len(written), 'score')}"
        raise UserError(f"{place} has {counts}. Give one score for each passage.")
    texts = map(_text, items)
    return [(text, _score(score, place, table)) for text, score in zip(texts, written) if text]


def bind_pairs(table: Table, request: Request, tally: Tally, first_id: int) -> Iterator[Pair]:
    """Yields the table's pairs, and counts the rows that are left out. Without an id column, rows go by number."""
    spec = table.spec
    columns, rows = bind(table, request)
    query_column, passage_column = columns.texts
    negative_columns = table.find_all(spec.negative_columns, "--data.negative-columns")
    id_of_passage = passage_id_column(table, columns.texts)
    is_scored = spec.score_means == "similarity"
    for row_id, (number, values) in enumerate(rows, first_id):
        place = table.origin.at(number)
        queries = texts_in(values[query_column])
        scores = [values[column] for column in columns.labels]
        passages = _scored_passages(values[passage_column], scores, place, table)
        negatives = [text for column in negative_columns for text in texts_in(values[column])]
        if max(map(len, ["", *queries, *dict(passages), *negatives])) > MAX_CELL_CHARACTERS:
            raise oversized_cell(place)
        name = str(row_id) if columns.id is None else cell_text(values[columns.id]).strip()
        passage_id = "" if id_of_passage is None else cell_text(values[id_of_passage]).strip()
        group = "" if columns.group is None else cell_text(values[columns.group])

        if is_scored and not (queries and passages):
            tally.add("row", "with an empty text, left out", place)
        elif not passages:
            tally.add("row", "with no passage for its query, left out" if queries else "with no text, left out", place)
        elif not queries:
            if name or spec.format not in ("beir", "llama_index"):  # those list their corpus in such rows
                tally.add("row", "with no query, whose passage is only searched", place)
            yield from (Pair(name, "", passage_id, passage, 0.0) for passage, _ in passages)
        elif any(score is None for _, score in passages):
            tally.add("row", "with no score, left out", place)
        else:
            for query in queries:
                yield from (Pair(name, query, passage_id, passage, score or 0.0, group) for passage, score in passages)
                yield from (Pair(name, query, "", negative, 0.0, group) for negative in negatives)
