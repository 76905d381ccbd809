"""A pretrained encoder with a head for some tags: what training, `predict` and `evaluate` share."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Iterable, NamedTuple, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.data_utils.readers.tags import OUTSIDE, Span, entities_of
from pipetune.data_utils.schemas.tagging import Document
from pipetune.data_utils.schemas.tally import Tally
from pipetune.data_utils.tokens.offsets import covering, words_of
from pipetune.data_utils.tokens.windows import Windows
from pipetune.model.blocks import Block
from pipetune.model.numpy_ops import NumpyOps
from pipetune.model.token_heads import tagger_blocks
from pipetune.tasks.token_classification.collator import UNTAGGED, TaggingCollator
from pipetune.tasks.token_classification.tag_set import TagSet
from pipetune.tasks.windowed import WindowedEncoder

PURPOSE = "TokenClassification"
USUAL_LENGTH = 512


class Text(NamedTuple):
    """A document in words: its own, or else those that the tokenizer's tokens make."""

    document: Document
    words: np.ndarray  # [words, 2], their characters
    entities: list[Span] | None  # the true ones, in words

    def characters(self, entity: Span) -> tuple[int, int]:
        return int(self.words[entity.start, 0]), int(self.words[entity.end - 1, 1])

    def word_texts(self) -> list[str]:
        return [self.document.text[start:end] for start, end in self.words.tolist()]


class Encoded(NamedTuple):
    """Some documents, ready for the model."""

    texts: list[Text]
    windows: Windows


class Tagged(NamedTuple):
    """What the model makes of one text."""

    entities: list[Span]  # in words
    scores: list[float]  # of each: the mean probability of its words' tags


def type_counts(texts: Iterable[Text]) -> Counter[str]:
    """Returns the number of labelled entities of each type."""
    return Counter(entity.label for text in texts for entity in text.entities or ())


def _in_words(document: Document, words: np.ndarray, tally: Tally) -> list[Span]:
    """A word has one tag, so of spans that overlap the longest is kept."""
    entities, is_taken = [], np.zeros(len(words), bool)
    for start, end, label in sorted(set(document.spans or ()), key=lambda span: (span.start - span.end, span)):
        covered = covering(words, start, end)
        if not covered:
            tally.add("span", "of characters that the tokenizer drops, left out", document.place)
        elif is_taken[covered.start : covered.stop].any():
            tally.add("span", "overlapping another that is no shorter, left out", document.place)
        else:
            if words[covered.start, 0] < start or end < words[covered.stop - 1, 1]:
                tally.add("span", "cutting a token or a word, widened to whole words", document.place)
            is_taken[covered.start : covered.stop] = True
            entities.append(Span(covered.start, covered.stop, label))
    return sorted(entities)


@dataclass(frozen=True)
class Tagger:
    """Every token is trained to give its word's tag, and a word's first token decides its prediction."""

    encoder: WindowedEncoder
    tags: TagSet

    @property
    def blocks(self) -> list[Block]:
        return tagger_blocks(self.encoder.config, len(self.tags.names))

    def encode(self, documents: Sequence[Document], tally: Tally) -> Encoded:
        windows, texts = self.encoder.encode([document.text for document in documents]), []
        for document, tokens in zip(documents, windows.tokens):
            given = document.words
            words = words_of(document.text, tokens) if given is None else np.array(given, np.int32).reshape(-1, 2)
            if document.tags is not None:
                entities: list[Span] | None = entities_of(document.tags, per_word=self.tags.per_word)
            else:
                entities = None if document.spans is None else _in_words(document, words, tally)
            if entities:
                entities = [each._replace(label=self.tags.own_spelling(each.label)) for each in entities]
            texts.append(Text(document, words, entities))
        return Encoded(texts, windows)

    def targets(self, encoded: Encoded) -> np.ndarray:
        """int32 [the tokens of all windows]. A token that two windows share is learnt in one of them."""
        texts, windows = encoded
        index_of, per_word = {name: index for index, name in enumerate(self.tags.names)}, self.tags.per_word
        targets = np.full(len(windows.examples.token_ids), UNTAGGED, np.int32)
        for number, (text, tokens) in enumerate(zip(texts, windows.tokens)):
            tags = np.full(len(tokens), UNTAGGED if per_word else index_of[OUTSIDE], np.int32)
            for entity in text.entities or ():
                covered = covering(tokens, *text.characters(entity))
                label = entity.label
                if covered:
                    tags[covered.start : covered.stop] = index_of[label if per_word else f"I-{label}"]
                    tags[covered.start] = index_of[label if per_word else f"B-{label}"]
            for covered, place in windows.best_places(number):
                targets[place] = tags[covered.start : covered.stop]
        return targets

    def prior_bias(self, encoded: Encoded) -> np.ndarray:
        """Returns the logits of a model that knows how common each tag is. Half a token more keeps each finite."""
        targets = self.targets(encoded)
        counts = np.bincount(targets[targets != UNTAGGED], minlength=len(self.tags.names)) + 0.5
        return np.log(counts / counts.mean()).astype(np.float32)

    def logits(self, encoded: Encoded, engine: InferenceEngine) -> np.ndarray:
        return self.encoder.logits(encoded.windows, TaggingCollator(encoded.windows.examples), self.blocks[-1], engine)

    def decode(self, encoded: Encoded, logits: np.ndarray) -> list[Tagged]:
        probabilities, windows = NumpyOps().softmax(logits), encoded.windows
        return [
            self._tagged(text, tokens, np.concatenate([probabilities[at] for _, at in windows.best_places(number)]))
            for number, (text, tokens) in enumerate(zip(encoded.texts, windows.tokens))
        ]

    def _tagged(self, text: Text, tokens: np.ndarray, probabilities: np.ndarray) -> Tagged:
        """`probabilities` are [tokens, tags]."""
        names, per_word = self.tags.names, self.tags.per_word
        best, highest = probabilities.argmax(1).tolist(), probabilities.max(1).tolist()
        tags = []
        scores = []
        firsts = []  # Words within one token, as Chinese characters often are, can only be in an entity together.
        previous = range(0)
        for index, (start, end) in enumerate(text.words.tolist()):
            covered = covering(tokens, start, end)  # none, for a word of characters that the tokenizer drops
            if per_word or not (covered and covered[-1] in previous):
                firsts.append(index)
                tags.append(names[best[covered.start]] if covered else OUTSIDE)
                scores.append(highest[covered.start] if covered else 0.0)
            previous = covered
        firsts.append(len(text.words))
        entities = entities_of(tags, per_word=per_word)
        means = [sum(scores[start:end]) / (end - start) for start, end, _ in entities]
        return Tagged([Span(firsts[start], firsts[end], label) for start, end, label in entities], means)
