"""The names that people give to columns, as `name_key` spells them. Earlier tiers outrank later ones."""

from __future__ import annotations

import re
import unicodedata


def name_key(name: str) -> str:
    """What is left of a name without case, spaces and punctuation: `Comment Text` is `comment_text`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def _tiers(*tiers: str) -> tuple[frozenset[str], ...]:
    return tuple(frozenset(tier.split()) for tier in tiers)


ID_TIERS = _tiers("id", "idx index uid uuid guid rowid exampleid", "unnamed0 indexlevel0")
LABEL_TIERS = _tiers(
    "label labels goldlabel",
    "target targets class classes y",
    "category categories sentiment intent topic topics tag tags emotion emotions polarity score rating stars "
    "labeltext labelname kategorie klasse catégorie categoria categoría etiqueta",
)
TARGET_TIERS = (
    *_tiers("target targets targettext tgt output", "summary highlights translation answer response completion"),
    *LABEL_TIERS,
)
TEXT_TIERS = _tiers(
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
