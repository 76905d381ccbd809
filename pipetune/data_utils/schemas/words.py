"""Tagged words: from rows of one word to sentences, and from a sentence's words to its text."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, Iterable, Iterator, Sequence

from pipetune.data_utils.readers.cells import cell_text, name_key
from pipetune.data_utils.readers.conll import DOCUMENT_MARKER
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Row, Table
from pipetune.data_utils.readers.tags import OUTSIDE
from pipetune.data_utils.schemas.label_names import spelling_key
from pipetune.data_utils.tokens.boundaries import UNSPACED
from pipetune.options.reading import as_list
from pipetune.utilities.errors import UserError

# The word itself is the first group. WikiANN writes `en:Oslo`, and Weibo NER numbers the characters of a word.
AFFIXES = {"language": re.compile(r"[a-z]{2}[a-z_-]{0,10}:(.*)"), "position": re.compile(r"(.\D*)\d+")}
_WIDE_SIGN = re.compile("[\u3000-\u303f\uff00-\uffef]")
_SUFFIXED = re.compile(r"(.+)[-_]([BIESLUM])", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+")


def sentence_rows(table: Table, rows: Iterable[Row], word: int, tag: int | None) -> Iterator[Row]:
    """Yields the first row of each sentence, with a list of all its words and one of their tags in their cells.

    A sentence ends where the sentence column has a new value, or else at an empty row.
    """
    column = next(iter(table.find_all(as_list(table.spec.sentence_column), "--data.sentence-column")), None)
    is_conll = table.spec.format == "conll"
    has_gaps = is_conll or column is None or name_key(table.names[column]) == "docid"
    sentence: Row | None = None
    current_mark = ""
    previous_number = 0
    for number, cells in rows:
        own_word = cell_text(cells[word]).strip()
        own_tag = "" if tag is None else cell_text(cells[tag]).strip()
        mark = "" if column is None else cell_text(cells[column]).strip()
        is_empty = not (own_word or own_tag) or bool(DOCUMENT_MARKER.match(own_word))
        follows_gap = is_empty or (number > previous_number + 1 and not is_conll)  # tables leave empty rows out
        has_new_mark = mark not in ("", current_mark) and spelling_key(mark) != spelling_key(current_mark)
        if sentence and (has_new_mark or (has_gaps and follows_gap)):
            yield sentence
            sentence = None
        current_mark = mark or current_mark
        previous_number = number
        if is_empty:
            continue
        if sentence is None:
            sentence = number, [[] if index in (word, tag) else cell for index, cell in enumerate(cells)]
        sentence[1][word].append(own_word)
        if tag is not None:
            sentence[1][tag].append(own_tag)
    if sentence:
        yield sentence


def plain_words(items: Iterable[Any], affix: str | None) -> list[str]:
    words = [cell_text(item).strip() for item in items]
    pattern = AFFIXES.get(affix or "")
    if pattern is None:
        return words
    return [match[1] if (match := pattern.fullmatch(word)) else word for word in words]


def _needs_space(before: str, word: str) -> bool:
    """Returns True between the words of an English phrase in a Chinese text, but not between its letters."""
    edge = before[-1] + word[0]
    return len(before) + len(word) > 2 and not UNSPACED.search(edge) and not _WIDE_SIGN.search(edge)


def joined(words: Sequence[str], separator: str | None) -> tuple[str, list[tuple[int, int]]]:
    """Returns the text of a sentence, and where its words are. Without a separator, an empty word is a space."""
    pieces = []
    places = []
    end = 0
    for index, word in enumerate(words):
        before = words[index - 1]
        has_space = index > 0 and (separator != "none" or not before or (bool(word) and _needs_space(before, word)))
        pieces.append(" " + word if has_space else word)
        end += len(pieces[-1])
        places.append((end - len(word), end))
    return "".join(pieces), places


def _named_tags(tags: list[str], place: str, names: Sequence[str]) -> list[str]:
    may_be_outside = set(tags) == {"0"} and not names
    if may_be_outside or not all(map(_NUMBER.fullmatch, tags)):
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


def keyed_tag(cell: str, key: str) -> str:
    """Returns `B-PER` for the key `name` in CoNLL-U's `SpaceAfter=No|name=B-PER`."""
    return next((pair[len(key) + 1 :] for pair in cell.split("|") if pair.startswith(key + "=")), OUTSIDE)


@lru_cache(maxsize=4096)
def standard_tag(tag: str, outside_tag: str | None, has_suffixes: bool | None) -> str:
    """Returns O for a file's own name for a word in no entity, and `E-PER` for `PER-E`."""
    if outside_tag not in (None, OUTSIDE) and spelling_key(tag) == spelling_key(str(outside_tag)):
        return OUTSIDE
    match = _SUFFIXED.fullmatch(tag) if has_suffixes else None
    return f"{match[2].upper()}-{match[1]}" if match else tag


def standard_tags(tags: list[str], spec: ReadSpec, place: str) -> list[str]:
    """Returns a sentence's tags by name, with prefixes, and with O for a word in no entity."""
    if spec.tag_key:
        tags = [keyed_tag(tag, spec.tag_key) for tag in tags]
    tags = _named_tags(tags, place, spec.tag_names)
    return [standard_tag(tag, spec.outside_tag, spec.tag_suffixes) for tag in tags]
