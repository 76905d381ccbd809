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
from pipetune.data_utils.schemas.usual_names import USUAL_NAMES, first_named, names, ranked, tiers
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

QUERY_NAMES = ranked("query querytext anchor question questiontext searchquery searchterm claim prompt")
# A column of one of these names is a query's passage. One of the others may as well be a label, or a text to generate.
PLAIN_PASSAGE_NAMES = ranked(
    "positive pos positives positivepassage positivepassages positivectxs passage passagetext context document doc "
    "documenttext chunk paragraph"
)
PASSAGE_NAMES = PLAIN_PASSAGE_NAMES + ranked("answer answertext response text content body")
SCORE_NAMES = tiers("score label similarity similarityscore relevance grade", "labels goldlabel target rating sim rel")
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

    def __len__(self) -> int:
        return len(self.pairs)

    def take(self, rows: Sequence[int]) -> PairSet:
        return replace(self, pairs=[self.pairs[row] for row in rows])


def score_in(cell: str) -> float | None:
    """Returns the number in a cell, where words such as yes and no count as 1 and 0."""
    number = as_number(cell.strip())
    return _SCORE_WORDS.get(name_key(cell)) if number is None else number


def texts_in(value: Any) -> list[str]:
    """Returns the one text of a cell, or all of them if it holds a list of texts or of records with a `text`."""
    parsed = parsed_cell(value)
    items = parsed if isinstance(parsed, list) else [parsed]
    are_texts = all(isinstance(item, str) or (isinstance(item, dict) and "text" in item) for item in items)
    if not are_texts:
        items = [cell_text(value)]
    texts = (normalize_cell(titled_text(item) if isinstance(item, dict) else item) for item in items)
    return list(filter(None, texts))


def _score(cell: str, place: str, table: Table) -> float | None:
    score = score_in(cell)
    if score is None and cell.strip():
        fix = table.spec.flags({"label_column": ["NAME"]})
        raise UserError(
            f"{place}: the score is {quoted(cell)}, not a number. Correct it, or name another column: {fix}"
        )
    return score


def bind_pairs(table: Table, request: Request, tally: Tally, first_id: int) -> Iterator[Pair]:
    """Yields the table's pairs, and counts the rows that are left out. Without an id column, rows go by number."""
    spec = table.spec
    columns, rows = bind(table, request)
    query_column, passage_column = columns.texts
    negative_columns = table.find_all(spec.negative_columns, "--data.negative-columns")
    passage_id_column = first_named(table, _PASSAGE_IDS, but=columns.texts)
    is_scored = spec.score_means == "similarity"
    for row_id, (number, values) in enumerate(rows, first_id):
        place = table.origin.at(number)
        query = normalize_cell(cell_text(values[query_column]))
        passages = texts_in(values[passage_column])
        negatives = [text for column in negative_columns for text in texts_in(values[column])]
        if max(map(len, [query, *passages, *negatives])) > MAX_CELL_CHARACTERS:
            raise oversized_cell(place)
        score = _score(cell_text(values[columns.labels[0]]), place, table) if columns.labels else 1.0
        name = str(row_id) if columns.id is None else cell_text(values[columns.id]).strip()
        passage_id = "" if passage_id_column is None else cell_text(values[passage_id_column]).strip()
        group = "" if columns.group is None else cell_text(values[columns.group])

        if is_scored and not (query and passages):
            tally.add("row", "with an empty text, left out", place)
        elif not passages:
            tally.add("row", "with no passage for its query, left out" if query else "with no text, left out", place)
        elif not query:
            if name or spec.format not in ("beir", "llama_index"):  # those list their corpus in such rows
                tally.add("row", "with no query, whose passage is only searched", place)
            yield from (Pair(name, "", passage_id, passage, 0.0) for passage in passages)
        elif score is None:
            tally.add("row", "with no score, left out", place)
        else:
            yield from (Pair(name, query, passage_id, passage, score, group) for passage in passages)
            yield from (Pair(name, query, "", negative, 0.0, group) for negative in negatives)
