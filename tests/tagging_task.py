"""A made-up task that uses the seams which no shipped task uses yet. It runs on Python 3.8.

Its head has two outputs, one per segment and one per token. Its collator draws each token's tag from the update's
seed. The embeddings, the first layer and some weights of the second are frozen.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pipetune.model.blocks import Block, dense_parameters
from pipetune.model.encoder import encoder_blocks
from pipetune.model.scope import flatten, unflatten
from pipetune.tasks.classification.collator import ClassificationCollator
from pipetune.tasks.classification.task import ClassificationTask
from pipetune.tasks.registry import TASKS
from pipetune.tasks.task import loss_sums

TAGS = 2
FROZEN_IN_SECOND_LAYER = ("query_weight", "value_bias", "expand_weight", "expand_bias", "output_norm_weight")


def head(scope, hidden, slots):
    ops = scope.ops
    x = ops.astype(hidden, "float32")
    first_tokens = ops.matmul(ops.one_hot(slots, ops.shape(x)[1]), x)
    logits = unflatten(ops, scope.dense("classes", flatten(ops, first_tokens)), slots)
    return logits, unflatten(ops, scope.dense("tags", flatten(ops, x)), x)


def loss(ops, outputs, targets, weights):
    """Each token has its tag, and its segment's class and slot."""
    tags, classes, slots = (ops.reshape(targets[..., index], [-1]) for index in range(3))
    losses = ops.cross_entropy(flatten(ops, outputs["tag_logits"]), tags)
    losses = losses + ops.cross_entropy(ops.take(flatten(ops, outputs["logits"]), slots), classes)
    return loss_sums(ops, ops.reshape(weights, [-1]), losses, None)


def tags_of(seed, example, length):
    return np.random.RandomState([*seed, example]).randint(TAGS, size=length)


@dataclass(frozen=True)
class TaggingCollator(ClassificationCollator):
    def collate(self, rows, weights, shape, seed=None):
        batch = super().collate(rows, weights, shape)
        segments, slots = batch.inputs["segments"], batch.inputs["slots"].shape[1]
        targets, token_weights = np.zeros((*segments.shape, 3), np.int32), np.zeros(segments.shape, np.float32)
        for index, row in enumerate(rows if seed else []):
            for slot, piece in enumerate(row):
                tokens = index, segments[index] == slot + 1
                targets[tokens] = [
                    [tag, batch.targets[index, slot], index * slots + slot]
                    for tag in tags_of(seed, piece.example, piece.size)
                ]
                token_weights[tokens] = weights[piece.example] / piece.size
        return replace(batch, targets=targets, weights=token_weights)


def frozen(block, roles):
    parameters = {role: replace(p, trainable=p.trainable and role not in roles) for role, p in block.parameters.items()}
    return replace(block, parameters=parameters)


class TaggingTask(ClassificationTask):
    def __init__(self, options, pretrained, access, history):
        super().__init__(options, pretrained, access, history)
        config = pretrained.encoder_config()
        embeddings, first, second, *rest = encoder_blocks(config)
        parameters = {
            **dense_parameters("classes", "classifier", config.width, 3, in_head=True),
            **dense_parameters("tags", "tagger", config.width, TAGS, in_head=True),
        }
        blocks = [
            frozen(embeddings, embeddings.parameters),
            frozen(first, first.parameters),
            frozen(second, FROZEN_IN_SECOND_LAYER),
            *rest,
            Block("head", "head", head, None, ["hidden", "slots"], ["logits", "tag_logits"], parameters),
        ]
        self.workload = replace(self.workload, blocks=blocks)
        self.initial_weights = partial(pretrained.initial_weights, blocks)
        self.collator, self.loss = TaggingCollator(**vars(self.collator)), loss


def register(monkeypatch):
    """Makes `task: classification` mean this task."""
    monkeypatch.setitem(TASKS, "classification", TASKS["classification"]._replace(training=TaggingTask))
