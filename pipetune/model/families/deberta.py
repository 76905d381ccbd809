"""DeBERTa-v3 (He et al. 2021): BERT's layer with disentangled attention, in which offsets have keys and queries."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipetune.model.attention import AttentionConfig, Relative
from pipetune.model.blocks import Block, Parameter, norm_parameters
from pipetune.model.families.bert import BERT
from pipetune.model.families.config_checks import Json, unsupported
from pipetune.model.families.relative import RelativeConfig
from pipetune.model.ops import Array
from pipetune.model.scope import Scope

_TERMS_IN_A_SCORE = 3  # token with token, token with offset, and offset with token

DEBERTA = replace(
    BERT,
    architecture="DebertaV2ForSequenceClassification",
    prefix="deberta.",
    block_names={
        **BERT.block_names,
        "query": "attention.self.query_proj",
        "key": "attention.self.key_proj",
        "value": "attention.self.value_proj",
    },
    pooler="pooler.dense",
    config_keys={
        **BERT.config_keys,
        "head_dropout": "cls_dropout",
        "pooler_dropout": "pooler_dropout",
        "pooler_activation": "pooler_hidden_act",
    },
    defaults={**BERT.defaults, "token_types": 0, "epsilon": 1e-7, "pooler_dropout": 0, "pooler_activation": "gelu"},
    tagger_has_head_dropout=False,
    has_position_table=False,
)


@dataclass(frozen=True)
class DebertaConfig(RelativeConfig):
    """A row of DeBERTa's table is a vector, which each layer projects as it does a token."""

    family = DEBERTA
    biases_without_effect = ()  # the key bias also meets the offset's query

    table_rows: int = 512
    max_distance: int = 512

    @classmethod
    def derived_settings(cls, config: Json, name: str) -> dict[str, Any]:
        _refuse_other_variants(config, name)
        max_distance = config.get("max_relative_positions", -1)
        if max_distance <= 0:
            max_distance = config.get("max_position_embeddings", 512)
        buckets = config.get("position_buckets", -1)
        if not 4 <= buckets < 2 * (max_distance - 1):
            raise unsupported(name, "position_buckets", buckets, f"a number from 4 to {2 * max_distance - 3}")
        return {"table_rows": 2 * buckets, "max_distance": max_distance}

    def layer_block(self, index: int) -> Block:
        return replace(super().layer_block(index), relative_terms=(2 * self.heads, self.table_rows))

    def table_parameters(self) -> dict[str, Parameter]:
        prefix = self.family.prefix + "encoder."
        table = Parameter(f"{prefix}rel_embeddings.weight", (self.table_rows, self.width), "table")
        return {"table": table, **norm_parameters("norm", f"{prefix}LayerNorm", self.width)}

    def buckets(self, offsets: np.ndarray) -> np.ndarray:
        """Near offsets have a row each. Farther ones share rows, by their logarithm."""
        rows = self.table_rows
        exact = rows // 4
        distances = np.abs(offsets)
        ratios = np.maximum(distances, 1).astype(np.float32) / np.float32(exact)
        far = exact + np.ceil(np.log(ratios) / np.log(np.float32((self.max_distance - 1) / exact)) * (exact - 1))
        steps = np.sign(offsets) * np.where(distances <= exact, distances, far)
        return np.clip(rows // 2 - steps, 0, rows - 1).astype(np.int32)

    def attention_terms(
        self, scope: Scope[RelativeConfig], table: Array, buckets: np.ndarray
    ) -> tuple[AttentionConfig, Relative]:
        table = scope.dropout(table, self.hidden_dropout)
        relative = Relative(buckets, keys=scope.dense("key", table), queries=scope.dense("query", table))
        scale = (_TERMS_IN_A_SCORE * self.width // self.heads) ** -0.5
        return AttentionConfig(self.heads, scale, self.attention_dropout), relative


def _refuse_other_variants(config: Json, name: str) -> None:
    """The class DebertaV2 has many switches, which all DeBERTa-v3 models set alike."""
    width = config["hidden_size"]
    kinds = config.get("pos_att_type") or []
    terms = sorted(term.strip() for term in (kinds.lower().split("|") if isinstance(kinds, str) else kinds))
    for key, value, wanted in (
        ("relative_attention", config.get("relative_attention", False), True),
        ("position_biased_input", config.get("position_biased_input", True), False),
        ("share_att_key", config.get("share_att_key", False), True),
        ("pos_att_type", terms, ["c2p", "p2c"]),
        ("norm_rel_ebd", config.get("norm_rel_ebd", "none").lower(), "layer_norm"),
        ("conv_kernel_size", config.get("conv_kernel_size", 0), 0),
        ("embedding_size", config.get("embedding_size", width), width),
        ("attention_head_size", config.get("attention_head_size"), width // config["num_attention_heads"]),
    ):
        if value not in (None, wanted):
            raise unsupported(name, key, value, f"DeBERTa-v3's {wanted!r}")
