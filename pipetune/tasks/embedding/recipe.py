"""What an embedder is trained with where the options are silent."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Sequence

import numpy as np

from pipetune.model.sentence_head import Module
from pipetune.options.training import Options
from pipetune.tasks.retrieval.embedder import DOCUMENT, Embedder
from pipetune.utilities.errors import UserError

log = logging.getLogger(__name__)

EPOCHS = 2

_LONGER_LIMIT = 512  # tokens
_MOST_CUT_SHARE = 0.05
_SAMPLED_TEXTS = 1000


def _with_e5_prompts(embedder: Embedder, options: Options) -> Embedder:
    has_given_prompts = options.query_prefix is not None or options.document_prefix is not None
    if has_given_prompts or not embedder.lacks_e5_prompts:
        return embedder
    log.info("The prefixes are e5's own, 'query: ' and 'passage: ' (--query-prefix, --document-prefix)")
    return embedder.with_e5_prompts()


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
