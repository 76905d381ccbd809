"""The columns that were not chosen: those that could change what is learnt, and those that are merely announced."""

from __future__ import annotations

import logging
import re
from typing import Iterator, Sequence

from pipetune.data_utils.readers.cells import cell_text, word_count
from pipetune.data_utils.readers.lists import as_list
from pipetune.data_utils.readers.table import Row, Table
from pipetune.data_utils.schemas.usual_names import TEXT_TIERS, best_named, last_key, names
from pipetune.data_utils.sniffing.headers import SENTENCE_WORDS

log = logging.getLogger(__name__)

_UNNAMED = re.compile(r"Unnamed: \d+")  # as pandas saves a column that had no name
_SENTENCE_IN_A_LIST = re.compile(r"""["'][^\W\d][^\s"']*(?: [^\s"]+){3}""")
# A column of such a name is a part of the text, as a subject is of a message.
_PART_OF_THE_TEXT = re.compile(
    r"(?!job|user|author|product|movie|book|page).*(?:subject|title|headline|heading|body|betreff|titel|objet|titre"
    r"|asunto|t[ií]tulo)(?:line)?|summary|abstract|instruction|context|content|message|description"
)
# One of these is about the text, and a model will not have it when it is used.
_REMARK = re.compile(r".*(?:note|comment|remark|explanation|rationale|reason|answer|reply|response|resolution)s?")
# One of these is another form of the text, and adds nothing to it.
_PROCESSED = re.compile(r"clean|processed|normali[sz]ed|lemma|stemmed|tokeni[sz]ed")
_FURTHER_LABEL = re.compile(r"(?:second(?:ary)?|other|extra|additional|alt)?(\D*?)(?:second(?:ary)?|b)?\d*")
_CHAT_PROMPTS = names("system")


def is_prose(table: Table, column: int) -> bool:
    profile = table.profile(column)
    is_data = any(value.startswith(("{", "[{")) or as_list(value, bare_words=False) for value in profile.values)
    return profile.words >= 2 and not (profile.is_date or is_data)


def holds_spills(table: Table, column: int) -> bool:
    """Returns whether a column holds the ends of a few texts, which unlike labels do not recur."""
    if not _UNNAMED.fullmatch(table.names[column]):
        return False
    profile = table.profile(column)
    return not profile.filled or (2 * profile.filled < len(table.sample) and not profile.repeats)


def _may_belong_to(table: Table, text: int, column: int) -> bool:
    profile = table.profile(column)
    key = last_key(table.names[column])
    if not is_prose(table, column) or 2 * profile.filled < len(table.sample) or len(profile.values) < 2:
        return False
    if _PROCESSED.search(key):
        return False
    if _PART_OF_THE_TEXT.fullmatch(key):
        return True
    # Beside a column that is called `text`, or nothing usual at all, the choice was clear.
    has_a_weak_name = bool(best_named(table, [text], TEXT_TIERS[1:]))
    return has_a_weak_name and profile.words > SENTENCE_WORDS and not (profile.repeats or _REMARK.fullmatch(key))


def doubt_second_text(table: Table, text: int, unused: Sequence[int], *, reads_pairs: bool) -> None:
    """Stops if a column that would be left out is as much the example as the one that was chosen."""
    for other in unused:
        if _may_belong_to(table, text, other):
            readings = {f"To read only {table.shown([one])}": [table.title(one)] for one in (text, other)}
            if reads_pairs:
                readings = {"To read both": table.titles(sorted([text, other])), **readings}
            table.spec.doubt(
                f"{table.origin.name}: both {table.shown([text])} and {table.shown([other])} hold text",
                {condition: {"text_columns": titles} for condition, titles in readings.items()},
            )


def doubt_second_label(table: Table, label: int, unused: Sequence[int]) -> None:
    """Stops if a column such as `label2` holds further labels. Several that are full are each an annotator's."""

    def stem(column: int) -> str:
        key = last_key(table.names[column])
        match = _FURTHER_LABEL.fullmatch(key)
        return match[1] if match else key

    alike = [
        column for column in unused if stem(label) and stem(column) == stem(label) and table.profile(column).filled
    ]
    sparse = [column for column in alike if table.profile(column).filled < table.profile(label).filled]
    if sparse or (len(alike) == 1 and table.cells(alike[0]) != table.cells(label)):
        table.spec.doubt(
            f"{table.origin.name}: beside {table.shown([label])}, there are labels in {table.shown(alike)}",
            {
                "To learn them all": {"label_column": table.titles([label, *alike])},
                f"To learn only {table.shown([label])}": {"label_column": table.titles([label])},
            },
        )


def _lists_sentences(table: Table, column: int) -> bool:
    values = table.profile(column).values
    lists = [value for value in values if value.startswith("[") and not value.startswith("[{")]
    return 2 * sum(bool(_SENTENCE_IN_A_LIST.search(value)) for value in lists) > len(values) > 1


def announce_unused(table: Table, unused: Sequence[int], flag: str) -> None:
    """Names the columns of prose that are not read. One that is empty in the first rows is watched in the others."""

    def announce(columns: Sequence[int], is_notable: bool) -> None:
        level = logging.WARNING if is_notable and not table.spec.is_given("text_columns") else logging.INFO
        log.log(
            level, "%s: the text in %s is not used. To use it, set %s.", table.origin.name, table.shown(columns), flag
        )

    def watched(rows: Iterator[Row], empty: list[int]) -> Iterator[Row]:
        for number, values in rows:
            found = [column for column in empty if values[column] and word_count(cell_text(values[column])) >= 4]
            if found:
                announce(found, True)
                empty = [column for column in empty if column not in found]
            yield number, values

    def is_notable(column: int) -> bool:
        is_one_prompt = table.names[column] in _CHAT_PROMPTS and len(table.profile(column).values) == 1
        return table.profile(column).words >= SENTENCE_WORDS and not is_one_prompt

    prose = [column for column in unused if is_prose(table, column) or _lists_sentences(table, column)]
    if prose:
        announce(prose, any(map(is_notable, prose)))
    empty = [column for column in unused if not table.profile(column).filled]
    if empty:
        table.rows = watched(table.rows, empty)
