"""DistilBERT (Sanh et al. 2019): BERT's blocks under other names, without token types."""

from __future__ import annotations

from pipetune.model.families.base import Family
from pipetune.model.families.bert import BERT, BertConfig

DISTILBERT = Family(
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
        "layers": "n_layers",
        "heads": "n_heads",
        "inner_width": "hidden_dim",
        "activation": "activation",
        "hidden_dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "head_dropout": "seq_classif_dropout",
        "answer_dropout": "qa_dropout",
        "positions": "max_position_embeddings",
        "padding_id": "pad_token_id",
    },
    defaults={
        **BERT.defaults,
        "token_types": 0,
        "head_dropout": 0.2,
        "answer_dropout": 0.1,
        "pooler_activation": "relu",
    },
    tagger_has_head_dropout=False,
    dropout_after_attention=False,
)


class DistilBertConfig(BertConfig):
    """DistilBERT's settings are BERT's."""

    family = DISTILBERT
