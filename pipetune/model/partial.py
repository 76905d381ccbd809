"""Training a part of an encoder: frozen layers, and low-rank adapters (LoRA, Hu et al. 2021).

An adapter adds `scale * up @ down` to a frozen matrix. Its tensors have the names that PEFT gives them.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from pipetune.model.blocks import Block, Parameter
from pipetune.model.families.base import EncoderConfig
from pipetune.model.weights import Tensors, save_tensors
from pipetune.utilities.writing import write_json

ADAPTER_FOLDER = "adapter"  # transformers would take a folder with an adapter_config.json for the adapter alone
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


def _frozen(block: Block) -> Block:
    return replace(block, parameters={role: replace(p, trainable=False) for role, p in block.parameters.items()})


def _with_adapters(block: Block, roles: Sequence[str], rank: int) -> Block:
    parameters = dict(_frozen(block).parameters)
    for role in roles:
        matrix = parameters[f"{role}_weight"]
        (outputs, inputs), module = matrix.shape, matrix.name.rpartition(".")[0]
        # With the variance that PEFT draws, and with zeros that make training start from the model as it is.
        down = Parameter(module + _DOWN, (rank, inputs), "matrix", is_adapter=True, stddev=(3 * inputs) ** -0.5)
        up = Parameter(module + _UP, (outputs, rank), "matrix", is_adapter=True, zeroed=True)
        parameters.update({f"{role}_down": down, f"{role}_up": up})
    return replace(block, parameters=parameters)


def partly_trained(config: EncoderConfig, below: Sequence[Block], layers: Sequence[Block]) -> list[Block]:
    """An encoder's blocks as its config wants them trained. `below` are those before the first layer."""
    if config.frozen_layers is None and not config.lora_rank:
        return [*below, *layers]
    count, roles = config.frozen_layers or 0, config.family.adapted_roles
    above = [_with_adapters(block, roles, config.lora_rank) if config.lora_rank else block for block in layers[count:]]
    return [*map(_frozen, [*below, *layers[:count]]), *above]


def merged(tensors: Tensors, config: EncoderConfig) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the model's tensors with the adapters merged into their matrices."""
    by_name = dict(tensors)
    for name, value in by_name.items():
        module = name.rpartition(".")[0]
        if name.endswith(".weight") and module + _DOWN in by_name:
            up, down = (np.asarray(by_name[module + suffix], np.float32) for suffix in (_UP, _DOWN))
            yield name, value + np.float32(config.lora_scale) * (up @ down)
        elif not name.endswith((_DOWN, _UP)):
            yield name, value


def _peft_heads(config: EncoderConfig) -> dict[str, tuple[str, list[str]]]:
    """Returns, by architecture, PEFT's name for the task and each module that holds a part of the head."""
    family = config.family
    in_classifier = [
        name if name.startswith(family.prefix) else name.partition(".")[0]
        for name in (family.pooler, family.classifier)
    ]
    per_token = [family.pooler] if config.token_head_parameters() else []
    return {
        family.architecture: ("SEQ_CLS", in_classifier),
        family.architecture_for("TokenClassification"): ("TOKEN_CLS", [*per_token, "classifier"]),
        family.architecture_for("QuestionAnswering"): ("QUESTION_ANS", [*per_token, family.answer_head]),
    }


def write_adapter(
    folder: Path, tensors: Mapping[str, np.ndarray], config: EncoderConfig, base: Mapping[str, Any], architecture: str
) -> None:
    """Writes a PEFT adapter for `architecture` if that has one of our heads, and otherwise for the bare encoder.

    `base` has PEFT's keys for the model that training started from.
    """
    prefix = config.family.prefix
    task_type, modules = _peft_heads(config).get(architecture, ("FEATURE_EXTRACTION", []))
    in_head = tuple(f"{module}." for module in modules)
    kept = {name: value for name, value in tensors.items() if name.endswith((_DOWN, _UP))}
    if modules:
        kept.update({name: value for name, value in tensors.items() if name.startswith(in_head)})
    else:
        kept = {name[len(prefix) :]: value for name, value in kept.items()}
    settings = {
        "peft_type": "LORA",
        "task_type": task_type,
        **base,
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": 0.0,
        "target_modules": [name[: -len(_DOWN)] for name in kept if name.endswith(_DOWN)],
        "modules_to_save": sorted(set(modules)) or None,
        "inference_mode": True,
    }
    folder.mkdir(exist_ok=True)
    write_json(folder / "adapter_config.json", settings)
    save_tensors(folder / "adapter_model.safetensors", ((f"base_model.model.{n}", value) for n, value in kept.items()))
