"""Whether texts are in English, which the default model is made for."""

from __future__ import annotations

from collections import Counter
from typing import Sequence

_SAMPLED_TEXTS = 300
_SURE = 10  # in log probability. Short English texts are often given to another language, but seldom by so much
_MOST_FOREIGN = 0.25
_AGREEING = 0.6
_WORDS_OF_A_SENTENCE = 8
_NO_LANGUAGE = "zxx"  # ISO 639's code for numbers, ids and the like


def _are_keywords(text: str) -> bool:
    return text.isascii() and len(text.split()) < _WORDS_OF_A_SENTENCE


def foreign_language(texts: Sequence[str], *, may_be_keywords: bool = False) -> str | None:
    """The code of the commonest other language, if a good part of the texts is not English.

    Keywords such as `yoga mat` are often given to some other language, but each to a different one. So where they may
    occur, short texts count only if most of them agree.
    """
    import py3langid

    sample = texts[:: len(texts) // _SAMPLED_TEXTS + 1]
    rankings = [py3langid.rank(text[:500]) for text in sample]
    if may_be_keywords:
        short = Counter(ranking[0][0] for text, ranking in zip(sample, rankings) if _are_keywords(text))
        if max(short.values(), default=0) <= _AGREEING * sum(short.values()):
            rankings = [ranking for text, ranking in zip(sample, rankings) if not _are_keywords(text)]
    foreign = Counter(ranking[0][0] for ranking in rankings if ranking[0][1] - dict(ranking)["en"] > _SURE)
    del foreign[_NO_LANGUAGE]
    return foreign.most_common(1)[0][0] if sum(foreign.values()) > _MOST_FOREIGN * len(sample) else None
