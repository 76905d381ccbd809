"""What the tasks that use an encoder share: its settings under the run's options."""

from __future__ import annotations

import logging
from dataclasses import replace

from pipetune.model.encoder_spec import EncoderSpec
from pipetune.model.pretrained import Pretrained
from pipetune.options.training import Options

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
