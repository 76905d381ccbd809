"""The blocks of the CEDR rankers (MacAvaney et al. 2019). `vanilla_bert` is a classifier with one output."""

from __future__ import annotations

from dataclasses import replace

from pipetune.model.blueprint import BlockSpec, Parameter, dense
from pipetune.model.encoder_spec import EncoderSpec, embedding_block, encoder_block

KERNEL_MEANS = (-0.9, -0.7, -0.5, -0.3, -0.1, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
KERNEL_WIDTHS = (*[0.1] * 10, 0.001)
BINS = 11
NGRAMS, FILTERS, BEST_MATCHES = (1, 2, 3), 32, 2
_PACRR_WIDTH, _DRMM_WIDTH = 32, 5


def _layer(ranker: str, role: str, inputs: int, outputs: int, window: tuple[int, ...] = ()) -> dict[str, Parameter]:
    """These layers are narrow, so their random weights follow their fan-in and not the encoder's 0.02."""
    (weight_role, weight), bias = dense(role, f"{ranker}.{role}", inputs, outputs, in_head=True).items()
    weight = replace(weight, shape=(*weight.shape, *window))
    return dict([(weight_role, replace(weight, deviation=(3 * weight.size / outputs) ** -0.5)), bias])


def _head(ranker: str, states: int, query_length: int, width: int) -> dict[str, Parameter]:
    if ranker == "cedr_knrm":
        kernels = {
            role: Parameter(f"{ranker}.{role}", (len(start),), "bias", in_head=True, start=start)
            for role, start in (("means", KERNEL_MEANS), ("widths", KERNEL_WIDTHS))
        }
        return {**kernels, **_layer(ranker, "score", len(KERNEL_MEANS) * states + width, 1)}
    if ranker == "cedr_drmm":
        return {
            **_layer(ranker, "first", BINS * states + width, _DRMM_WIDTH),
            **_layer(ranker, "score", _DRMM_WIDTH, 1),
        }
    parameters: dict[str, Parameter] = {}
    for size in NGRAMS:
        parameters.update(_layer(ranker, f"ngram_{size}", states, FILTERS, (size, size)))
    parameters.update(_layer(ranker, "first", query_length * len(NGRAMS) * BEST_MATCHES + width, _PACRR_WIDTH))
    parameters.update(_layer(ranker, "second", _PACRR_WIDTH, _PACRR_WIDTH))
    return {**parameters, **_layer(ranker, "score", _PACRR_WIDTH, 1)}


def cedr_blocks(spec: EncoderSpec, ranker: str, query_length: int) -> list[BlockSpec]:
    """Each state's similarities are taken on its own stage, so only they travel on to the head."""
    states = [embedding_block(spec), *(encoder_block(spec, index) for index in range(spec.blocks))]
    blocks = []
    for index, block in enumerate(states):
        flops = 8 * query_length * spec.width
        blocks += [block, BlockSpec(f"similarity_{index}", None, {}, flops, 2 * spec.width, width=query_length)]
    features = len(states) * query_length * BINS
    head = BlockSpec("head", "head", _head(ranker, len(states), query_length, spec.width), 40 * features, 4 * features)
    return [*blocks, BlockSpec("pool", "pool"), head]
