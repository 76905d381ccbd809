"""What the tasks that use an encoder share: reading its options, and checking data against it."""

from __future__ import annotations

import hashlib
import logging
from dataclasses import replace

import numpy as np

from pipetune.model.encoder_spec import EncoderSpec
from pipetune.model.pretrained import Pretrained
from pipetune.utilities.errors import UserError
from pipetune.utilities.options import Options

log = logging.getLogger(__name__)


def encoder_spec(options: Options, pretrained: Pretrained) -> EncoderSpec:
    spec = EncoderSpec.from_config(pretrained.config, pretrained.name, options.dropout)
    zeroed = ("query", "key", "value") * (not options.use_qkv_bias) + ("projection",) * (
        not options.use_projection_bias
    )
    if zeroed and not pretrained.is_random:
        log.warning(
            "As the config asks, the pretrained %s biases are dropped, which changes the model", ", ".join(zeroed)
        )
    return replace(spec, zeroed_biases=zeroed)


def sequence_limit(wanted: int | None, spec: EncoderSpec, model_name: str) -> int:
    if wanted and wanted > spec.max_length:
        raise UserError(
            f"max_seq_length is {wanted}, but {model_name} reads at most {spec.max_length} tokens. "
            f"Lower --max-seq-length to {spec.max_length}; `--long-texts windows` reads longer texts in parts."
        )
    return wanted or spec.max_length


def check_vocabulary(token_ids: np.ndarray, vocabulary: int, source: str, model_name: str) -> None:
    if token_ids.size and not 0 <= token_ids.min() <= token_ids.max() < vocabulary:
        worst = token_ids.min() if token_ids.min() < 0 else token_ids.max()
        raise UserError(
            f"{source} has the token id {worst}, but the vocabulary of {model_name} has {vocabulary:,} tokens. "
            "Use the --model that this tokenizer or file was made for."
        )


def digest(*arrays: np.ndarray | None) -> str:
    state = hashlib.sha256()
    for array in arrays:
        state.update(b"-" if array is None else np.ascontiguousarray(array).tobytes())
    return state.hexdigest()[:16]
