"""How a file spells its words and tags: what joins the words, what clings to them, and which tag means no entity."""

from __future__ import annotations

import re
from collections import Counter
from typing import Sequence

from pipetune.data_utils.readers.cells import name_key
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.tags import OUTSIDE, are_entity_tags, is_entity_tag, tag_every_word
from pipetune.data_utils.schemas.words import AFFIXES, keyed_tag, plain_words, standard_tag
from pipetune.data_utils.tokens.boundaries import UNSPACED
from pipetune.utilities.wording import quoted

_OUTSIDE_NAMES = {"other", "others", "oth", "out", "outside", "none", "null", "nil", "na", "noentity", "nonentity"}
_ENTITY_KEYS = {"name", "ne", "ner", "nertag", "entity", "namedentity"}
_KEY = re.compile(r"(?:^|\|)([^|=]+)=[BISU]-\w")
_NEARLY_ALL = 0.95
# A plain tag may mean "no entity" if it has this fraction of this many words. The commonest part of speech has less.
_DOMINANT_FRACTION = 0.6
_FEWEST_WORDS = 50


def _has_suffixes(tags: Sequence[str]) -> bool:
    changed = [standard_tag(tag, None, True) for tag in tags if standard_tag(tag, None, True) != tag]
    others = {tag for tag in tags if standard_tag(tag, None, True) == tag}
    return len(others) <= 2 and all(tag[1:2] != "-" for tag in others) and any(tag[0] in "BSU" for tag in changed)


def _outside_tag(tags: Sequence[str]) -> str:
    """Returns the only plain name among tags with prefixes, or the commonest tag if its name says as much."""
    plain = Counter(tag for tag in tags if tag and not is_entity_tag(tag))
    if not plain or tags.count(OUTSIDE) > max(plain.values()):
        return OUTSIDE
    commonest = plain.most_common(1)[0][0]
    rest = [tag for tag in tags if standard_tag(tag, commonest, False) == tag]
    has_prefixes = are_entity_tags(rest) and OUTSIDE not in rest and any(len(tag) > 2 for tag in rest)
    return commonest if has_prefixes or name_key(commonest) in _OUTSIDE_NAMES else OUTSIDE


def usual_tags(tags: Sequence[str]) -> list[str]:
    """Returns a column's cells as they would be read if they are tags."""
    has_suffixes = _has_suffixes(tags)
    prefixed = [standard_tag(tag, None, has_suffixes) for tag in tags]
    outside = _outside_tag(prefixed)
    return [standard_tag(tag, outside, False) for tag in prefixed]


def marks_entities(tags: Sequence[str]) -> bool:
    """Returns True if these are tags of entities, in any spelling that tells where one begins."""
    usual = usual_tags(tags)
    return are_entity_tags(usual) or (OUTSIDE in usual and are_entity_tags([tag.replace("S-", "B-") for tag in usual]))


def entity_key(cells: Sequence[str]) -> str | None:
    """Returns the key under which cells such as `SpaceAfter=No|name=B-PER` hold entities."""
    keys = Counter(key for cell in cells for key in _KEY.findall(cell))
    found = [key for key, _ in keys.most_common() if marks_entities([keyed_tag(cell, key) for cell in cells])]
    return next((key for key in found if is_entity_key(key)), next(iter(found), None))


def is_entity_key(key: str) -> bool:
    return name_key(key) in _ENTITY_KEYS


def sniff_tag_spelling(spec: ReadSpec, source: str, tags: Sequence[str], earlier: Sequence[ReadSpec]) -> ReadSpec:
    """`earlier` are the specs of the files that were trained on, which have settled any doubt."""
    key = spec.tag_key or entity_key(tags)
    if key:
        spec = spec.choose("the cells hold keys and values, and this key marks entities", tag_key=key)
        tags = [keyed_tag(tag, key) for tag in tags]
    if _has_suffixes(tags):
        spec = spec.choose("the tags end in a letter for their place, as PER-B does", tag_suffixes=True)
    tags = [standard_tag(tag, None, spec.tag_suffixes) for tag in tags]
    outside = _outside_tag(tags)
    if outside == OUTSIDE and earlier and earlier[0].outside_tag:
        return spec.choose("the training file has it for no entity", outside_tag=earlier[0].outside_tag)
    if outside != OUTSIDE:
        return spec.choose("it stands where other files have O", outside_tag=outside)

    (commonest, count), *others = Counter(tags).most_common()
    is_dominant = len(tags) >= _FEWEST_WORDS and bool(others) and count > _DOMINANT_FRACTION * len(tags)
    if is_dominant and not earlier and not spec.outside_tag and not commonest.isdigit() and tag_every_word(tags):
        spec.doubt(
            f"{source}: {count / len(tags):.0%} of the words have the tag {quoted(commonest)}",
            {"If it means no entity": {"outside_tag": commonest}, "If it is a tag to learn": {"outside_tag": OUTSIDE}},
        )
    return spec


def _fraction_unspaced(words: Sequence[str]) -> float:
    lettered = [word for word in words if any(map(str.isalpha, word))]
    return sum(bool(UNSPACED.search(word)) for word in lettered) / max(len(lettered), 1)


def sniff_word_spelling(spec: ReadSpec, words: Sequence[str]) -> ReadSpec:
    is_unspaced = _fraction_unspaced(words) > 0.5
    filled = [word for word in words if word]
    if len(filled) > 1 and all(map(AFFIXES["language"].fullmatch, filled)):
        spec = spec.choose("every word begins with the code of a language", word_affix="language")
    elif is_unspaced and sum(bool(AFFIXES["position"].fullmatch(word)) for word in filled) > _NEARLY_ALL * len(filled):
        spec = spec.choose("every character is followed by its position in a word", word_affix="position")
    words = plain_words(words, spec.word_affix)
    if _fraction_unspaced(words) > 0.5:
        return spec.choose("the script has no spaces between words", word_separator="none")
    if "" in words and sum(len(word) <= 1 for word in words) > _NEARLY_ALL * len(words):
        return spec.choose("each word is one character, and so is each space", word_separator="none")
    return spec.choose("the script has spaces between words", word_separator="space")
