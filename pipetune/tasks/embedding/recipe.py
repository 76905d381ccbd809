"""What an embedder is trained with where the options are silent."""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from typing import Sequence

import numpy as np

from pipetune.model.sentence_head import Module
from pipetune.options.training import Options
from pipetune.tasks.retrieval.embedder import DOCUMENT, QUERY, Embedder
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

EPOCHS = 2

# The e5 models were trained with these prefixes, which their files do not state.
_E5_NAME = re.compile(r"(?:^|/)(?:multilingual-)?e5-(?:small|base|large)(?:-v2|-unsupervised)?(?:@.*|/)?$")
_E5_PROMPTS = {QUERY: "query: ", DOCUMENT: "passage: "}
_LONGER_LIMIT = 512  # tokens
_MOST_CUT_SHARE = 0.05
_SAMPLED_TEXTS = 1000


def _with_e5_prompts(embedder: Embedder, options: Options) -> Embedder:
    has_prompts = any(embedder.model.prompts.values()) or (options.query_prefix, options.document_prefix) != (
        None,
        None,
    )
    if has_prompts or not _E5_NAME.search(embedder.pretrained.name):
        return embedder
    log.info("The prefixes are e5's own, 'query: ' and 'passage: ' (--query-prefix, --document-prefix)")
    return replace(embedder, model=replace(embedder.model, prompts=_E5_PROMPTS))


def _with_room_for(embedder: Embedder, passages: Sequence[str]) -> Embedder:
    """Many embedders state a lower limit than their encoder has. Fine-tuning teaches them to read that far."""
    longer = min(_LONGER_LIMIT, embedder.config.max_length)
    if embedder.max_length >= longer or not passages:
        return embedder
    sample = embedder.encode(passages[:: len(passages) // _SAMPLED_TEXTS + 1], DOCUMENT)
    if np.mean(sample.examples.is_cut) <= _MOST_CUT_SHARE:
        return embedder
    message = "Many passages exceed the model's own limit of %d tokens, so it learns to read %d (--max-seq-length)"
    log.info(message, embedder.max_length, longer)
    return replace(embedder, max_length=longer)


def _with_unit_vectors(embedder: Embedder) -> Embedder:
    """Training uses cosines. With vectors of length 1, an index by dot product or by distance agrees with those."""
    head = embedder.model.head
    if not head.is_normalised:
        head = replace(head, modules=(*head.modules, Module("Normalize", head.width, head.width)))
    return replace(embedder, model=replace(embedder.model, head=head, similarity="cosine", kept_dimensions=None))


def for_training(embedder: Embedder, options: Options, passages: Sequence[str]) -> Embedder:
    embedder = _with_unit_vectors(_with_e5_prompts(embedder, options))
    return embedder if options.max_seq_length else _with_room_for(embedder, passages)


def trained_widths(embedder: Embedder, options: Options) -> list[int]:
    """Returns the prefixes of the vector that the loss sees, in ascending order. The last is the whole."""
    if max(options.dimensions, default=0) > embedder.width:
        raise UserError(
            f"--dimensions has {max(options.dimensions)}, but the vectors of {embedder.pretrained.name} have only "
            f"{embedder.width}. Give shorter ones, such as {embedder.width // 2}."
        )
    return sorted({*options.dimensions, embedder.width})
