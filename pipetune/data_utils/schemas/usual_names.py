"""The names that people give to columns and to splits, and the one way to match them."""

from __future__ import annotations

from typing import AbstractSet, Collection, Iterable, Sequence

from pipetune.data_utils.readers.cells import name_key
from pipetune.data_utils.readers.table import Table

# Sets of names as `name_key` spells them. Earlier tiers outrank later ones.
Tiers = Sequence[AbstractSet[str]]

_LONGEST_NAME = 200  # characters


def names(words: str) -> frozenset[str]:
    return frozenset(words.split())


def tiers(*groups: str) -> tuple[frozenset[str], ...]:
    return tuple(map(names, groups))


def ranked(words: str) -> tuple[frozenset[str], ...]:
    """Returns a tier for each name, so that each outranks those after it."""
    return tiers(*words.split())


def last_key(name: str) -> str:
    """Returns the key of a nested name's last part, so that `data.text` counts as `text`."""
    return name_key(name.rpartition(".")[2])


def best_named(table: Table, columns: Iterable[int], usual: Tiers) -> list[int]:
    """Returns those of the `columns` whose names are in the first tier that has any."""
    columns = list(columns)
    for tier in usual:
        for key_of in (name_key, last_key):
            named = [column for column in columns if key_of(table.names[column]) in tier]
            if named:
                return named
    return []


def first_named(table: Table, usual: Tiers, but: Collection[int] = ()) -> int | None:
    return next(iter(best_named(table, [column for column in table.columns if column not in but], usual)), None)


def count_names(cells: Sequence[str], expected: AbstractSet[str]) -> int:
    """Counts the different names in a row that are among the `expected` keys."""
    return len({name_key(cell) for cell in cells if len(cell) < _LONGEST_NAME} & expected)


ID_TIERS = tiers("id", "idx index uid uuid guid rowid exampleid", "unnamed0 indexlevel0")
LABEL_TIERS = tiers(
    "label labels goldlabel",
    "target targets class classes y",
    "category categories sentiment intent topic topics tag tags emotion emotions polarity score rating stars "
    "labeltext labelname kategorie klasse catégorie categoria categoría etiqueta",
)
TEXT_TIERS = tiers(
    "text texts texte texto",
    "sentence content body message review reviewtext reviewbody comment commenttext tweet tweettext fulltext "
    "document description utterance question query input feedback",
)
TEXT_PAIRS = (
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("question1", "question2"),
    ("1string", "2string"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
)
USUAL_NAMES = frozenset().union(*ID_TIERS, *LABEL_TIERS, *TEXT_TIERS, *TEXT_PAIRS)

SUGGESTION = "suggestion"  # the last column of to_label.csv, which holds a model's guesses

AMOUNT_NAMES = names("score rating stars")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
