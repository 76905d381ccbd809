"""The encoder families. Each is a table of Hugging Face names and a few settings; loading and export share it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Mapping


@dataclass(frozen=True)
class Family:
    architecture: str  # the class that loads an export
    prefix: str  # of the encoder's tensors
    block: str  # of the tensors of block {}
    block_names: Mapping[str, str]  # our role -> Hugging Face's module
    pooler: str
    classifier: str
    config_keys: Mapping[str, str]  # our setting -> the key in config.json
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for settings that config.json does not hold
    pooler_activation: str = "tanh"
    dropout_before_pooler: bool = False
    dropout_after_attention: bool = True
    positions_follow_padding_id: bool = False


_BERT = Family(
    architecture="BertForSequenceClassification",
    prefix="bert.",
    block="encoder.layer.{}.",
    block_names={
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "projection": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "expand": "intermediate.dense",
        "contract": "output.dense",
        "output_norm": "output.LayerNorm",
    },
    pooler="bert.pooler.dense",
    classifier="classifier",
    config_keys={
        "vocabulary": "vocab_size",
        "width": "hidden_size",
        "blocks": "num_hidden_layers",
        "heads": "num_attention_heads",
        "inner_width": "intermediate_size",
        "activation": "hidden_act",
        "hidden_dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "head_dropout": "classifier_dropout",
        "positions": "max_position_embeddings",
        "token_types": "type_vocab_size",
        "epsilon": "layer_norm_eps",
        "padding_id": "pad_token_id",
    },
    defaults={
        "activation": "gelu",
        "hidden_dropout": 0.1,
        "attention_dropout": 0.1,
        "positions": 512,
        "token_types": 2,
        "epsilon": 1e-12,
        "padding_id": 0,
    },
)

_ROBERTA = replace(
    _BERT,
    architecture="RobertaForSequenceClassification",
    prefix="roberta.",
    pooler="classifier.dense",
    classifier="classifier.out_proj",
    defaults={**_BERT.defaults, "padding_id": 1},
    dropout_before_pooler=True,
    positions_follow_padding_id=True,
)

_DISTILBERT = Family(
    architecture="DistilBertForSequenceClassification",
    prefix="distilbert.",
    block="transformer.layer.{}.",
    block_names={
        "query": "attention.q_lin",
        "key": "attention.k_lin",
        "value": "attention.v_lin",
        "projection": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "expand": "ffn.lin1",
        "contract": "ffn.lin2",
        "output_norm": "output_layer_norm",
    },
    pooler="pre_classifier",
    classifier="classifier",
    config_keys={
        "vocabulary": "vocab_size",
        "width": "dim",
        "blocks": "n_layers",
        "heads": "n_heads",
        "inner_width": "hidden_dim",
        "activation": "activation",
        "hidden_dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "head_dropout": "seq_classif_dropout",
        "positions": "max_position_embeddings",
        "padding_id": "pad_token_id",
    },
    defaults={**_BERT.defaults, "token_types": 0, "head_dropout": 0.2},
    pooler_activation="relu",
    dropout_after_attention=False,
)

# By the `model_type` of config.json.
FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, architecture="XLMRobertaForSequenceClassification"),
    "distilbert": _DISTILBERT,
}
