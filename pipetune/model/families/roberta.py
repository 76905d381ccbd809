"""RoBERTa (Liu et al. 2019) and XLM-R: BERT's blocks, with positions that count from the padding token's id."""

from __future__ import annotations

from dataclasses import replace

from pipetune.model.families.bert import BERT, BertConfig

ROBERTA = replace(
    BERT,
    architecture="RobertaForSequenceClassification",
    prefix="roberta.",
    pooler="classifier.dense",
    classifier="classifier.out_proj",
    defaults={**BERT.defaults, "padding_id": 1},
    dropout_before_pooler=True,
    positions_follow_padding_id=True,
)


class RobertaConfig(BertConfig):
    """RoBERTa's settings are BERT's."""

    family = ROBERTA


class XlmRobertaConfig(BertConfig):
    """XLM-R is RoBERTa under another class name."""

    family = replace(ROBERTA, architecture="XLMRobertaForSequenceClassification")
