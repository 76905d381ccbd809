"""ELECTRA (Clark et al. 2020): BERT's layers, on embeddings that may be narrower than they are."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pipetune.model.blocks import Block, dense_parameters
from pipetune.model.families.bert import BERT, BertConfig
from pipetune.model.families.embeddings import embedding_block

_USUAL_EMBEDDING_WIDTH = 128

ELECTRA = replace(
    BERT,
    architecture="ElectraForSequenceClassification",
    prefix="electra.",
    pooler="classifier.dense",
    classifier="classifier.out_proj",
    config_keys={**BERT.config_keys, "embedding_width": "embedding_size"},
    defaults={**BERT.defaults, "embedding_width": _USUAL_EMBEDDING_WIDTH, "pooler_activation": "gelu"},
    dropout_before_pooler=True,
)


@dataclass(frozen=True)
class ElectraConfig(BertConfig):
    """BERT's settings, and the width of the embedding tables."""

    family = ELECTRA

    embedding_width: int = _USUAL_EMBEDDING_WIDTH

    def embedding_blocks(self) -> list[Block]:
        block = embedding_block(self, self.embedding_width)
        if self.embedding_width == self.width:
            return [block]
        name = self.family.prefix + "embeddings_project"
        parameters = {**block.parameters, **dense_parameters("project", name, self.embedding_width, self.width)}
        flops = block.flops_per_token + 2 * self.embedding_width * self.width
        return [replace(block, parameters=parameters, flops_per_token=flops)]
