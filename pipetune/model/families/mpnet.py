"""MPNet (Song et al. 2020): RoBERTa, with a learnt bias on each attention score for the offset between its tokens."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from pipetune.model.attention import AttentionConfig, Relative
from pipetune.model.blocks import Parameter
from pipetune.model.families.config_checks import Json, unsupported
from pipetune.model.families.relative import RelativeConfig
from pipetune.model.families.roberta import ROBERTA
from pipetune.model.ops import Array
from pipetune.model.position_buckets import position_buckets
from pipetune.model.scope import Scope

# transformers fixes these, whatever config.json says.
_BUCKETS = 32
_MAX_DISTANCE = 128
_PADDING_ID = 1

MPNET = replace(
    ROBERTA,
    architecture="MPNetForSequenceClassification",
    prefix="mpnet.",
    block_names={
        **ROBERTA.block_names,
        "query": "attention.attn.q",
        "key": "attention.attn.k",
        "value": "attention.attn.v",
        "projection": "attention.attn.o",
        "attention_norm": "attention.LayerNorm",
    },
    config_keys={ours: key for ours, key in ROBERTA.config_keys.items() if ours not in ("token_types", "head_dropout")},
    defaults={**ROBERTA.defaults, "token_types": 0},
    mean_pooling=None,  # every layer gets the bias of relative positions, so none can attend to all tokens alike
)


class MPNetConfig(RelativeConfig):
    """A row of MPNet's table holds one bias for each head."""

    family = MPNET

    @classmethod
    def derived_settings(cls, config: Json, name: str) -> dict[str, Any]:
        buckets = config.get("relative_attention_num_buckets", _BUCKETS)
        if buckets != _BUCKETS:
            raise unsupported(name, "relative_attention_num_buckets", buckets, str(_BUCKETS))
        return {"padding_id": _PADDING_ID}

    def table_parameters(self) -> dict[str, Parameter]:
        name = self.family.prefix + "encoder.relative_attention_bias.weight"
        return {"table": Parameter(name, (_BUCKETS, self.heads), "table")}

    def buckets(self, offsets: np.ndarray) -> np.ndarray:
        return position_buckets(offsets, _BUCKETS, _MAX_DISTANCE, bidirectional=True)

    def attention_terms(
        self, scope: Scope[RelativeConfig], table: Array, buckets: np.ndarray
    ) -> tuple[AttentionConfig, Relative]:
        scale = (self.width // self.heads) ** -0.5
        return AttentionConfig(self.heads, scale, self.attention_dropout), Relative(buckets, bias=table)
