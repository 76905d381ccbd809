"""A file may have a character in each line, while the tokenizer has one token for several."""

from types import SimpleNamespace

import numpy as np

from pipetune.data_utils.readers.tags import Span
from pipetune.data_utils.schemas.tagging import Document
from pipetune.tasks.token_classification.tag_set import TagSet
from pipetune.tasks.token_classification.tagger import Encoded, Tagger, Text


def test_the_characters_of_one_token_are_one_entity():
    characters = np.array([[start, start + 1] for start in range(5)], np.int32)
    tokens = np.array([[0, 1], [1, 3], [3, 5]], np.int32)
    windows = SimpleNamespace(tokens=[tokens], best_places=lambda number: [(range(3), slice(0, 3))])
    encoded = Encoded([Text(Document("0", "here", "去北京上海"), characters, None)], windows)
    logits = 10 * np.eye(3, dtype=np.float32)[[0, 1, 1]]
    (tagged,) = Tagger(None, TagSet(("O", "B-LOC", "I-LOC"))).decode(encoded, logits)
    assert tagged.entities == [Span(1, 3, "LOC"), Span(3, 5, "LOC")]
