"""ModernBERT (Warner et al. 2024): norms before each branch, rotary positions, a gated feed-forward layer, and a local
window in most layers. Its layers usually have no biases."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Mapping, Sequence

from pipetune.model.attention import AttentionConfig, first_tokens, mean_weights
from pipetune.model.blocks import Block, Parameter, dense_parameters, norm_parameters
from pipetune.model.families.base import HIDDEN, EncoderConfig, Family
from pipetune.model.families.config_checks import Json, unsupported
from pipetune.model.families.embeddings import embedding_block
from pipetune.model.ops import Array
from pipetune.model.scope import Scope, activate, flatten, unflatten
from pipetune.options.training import Pooling

_LOCAL = "sliding_attention"
_GLOBAL = "full_attention"
_USUAL_LOCAL_BASE = 1e4
_USUAL_GLOBAL_BASE = 1.6e5

MODERNBERT = Family(
    architecture="ModernBertForSequenceClassification",
    prefix="model.",
    block="layers.{}.",
    block_names={
        "attention_norm": "attn_norm",
        "qkv": "attn.Wqkv",
        "projection": "attn.Wo",
        "inner_norm": "mlp_norm",
        "expand": "mlp.Wi",
        "contract": "mlp.Wo",
    },
    pooler="head",
    classifier="classifier",
    config_keys={
        "vocabulary": "vocab_size",
        "width": "hidden_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "inner_width": "intermediate_size",
        "activation": "hidden_activation",
        "pooler_activation": "classifier_activation",
        "hidden_dropout": "embedding_dropout",
        "attention_dropout": "attention_dropout",
        "inner_dropout": "mlp_dropout",
        "head_dropout": "classifier_dropout",
        "answer_dropout": "classifier_dropout",
        "positions": "max_position_embeddings",
        "epsilon": "norm_eps",
        "padding_id": "pad_token_id",
    },
    defaults={
        "activation": "gelu",
        "pooler_activation": "gelu",
        "hidden_dropout": 0,
        "attention_dropout": 0,
        "inner_dropout": 0,
        "head_dropout": 0,
        "answer_dropout": 0,
        "positions": 8192,
        "token_types": 0,
        "epsilon": 1e-5,
        "padding_id": 50283,
    },
    word_table="tok_embeddings",
    embedding_norm="norm",
    has_position_table=False,
    adapted_roles=("qkv",),
    answer_head="classifier",
    mean_pooling="setting",
)


@dataclass(frozen=True)
class ModernBertConfig(EncoderConfig):
    """The settings of every encoder, and what ModernBERT's config.json says of its layers."""

    family = MODERNBERT

    is_local: tuple[bool, ...] = ()  # by layer
    window: int = 64  # the largest offset in a local layer
    local_base: float = _USUAL_LOCAL_BASE  # of the rotary positions
    global_base: float = _USUAL_GLOBAL_BASE
    inner_dropout: float = 0  # within the feed-forward layer
    attention_bias: bool = False
    inner_bias: bool = False
    norm_bias: bool = False
    pooler_bias: bool = False

    @classmethod
    def derived_settings(cls, config: Json, name: str) -> dict[str, Any]:
        if config["hidden_size"] // config["num_attention_heads"] % 2:  # rotary positions turn pairs of values
            raise unsupported(name, "hidden_size", config["hidden_size"], "an even multiple of num_attention_heads")
        return {
            "is_local": tuple(kind == _LOCAL for kind in _layer_types(config, name)),
            "window": config.get("local_attention", 128) // 2,
            "local_base": _rotary_base(config, name, _LOCAL, "local_rope_theta", _USUAL_LOCAL_BASE),
            "global_base": _rotary_base(config, name, _GLOBAL, "global_rope_theta", _USUAL_GLOBAL_BASE),
            "attention_bias": bool(config.get("attention_bias")),
            "inner_bias": bool(config.get("mlp_bias")),
            "norm_bias": bool(config.get("norm_bias")),
            "pooler_bias": bool(config.get("classifier_bias")),
        }

    @classmethod
    def saved_pooling(cls, config: Json) -> Pooling:
        return "mean" if config.get("classifier_pooling") == "mean" else "first"

    def pooling_entries(self, pooling: str) -> dict[str, Any]:
        return {"classifier_pooling": "mean" if pooling == "mean" else "cls"}

    def embedding_blocks(self) -> list[Block]:
        block = embedding_block(self, self.width)
        return [replace(block, parameters=_with_bias(block.parameters, self.norm_bias))]

    def layer_block(self, index: int) -> Block:
        width = self.width
        inner = self.inner_width
        names = self.family.layer_modules(index)
        parameters: dict[str, Parameter] = {}
        for role, inputs, outputs, has_bias in (
            ("qkv", width, 3 * width, self.attention_bias),
            ("projection", width, width, self.attention_bias),
            ("expand", width, 2 * inner, self.inner_bias),
            ("contract", inner, width, self.inner_bias),
        ):
            parameters.update(_with_bias(dense_parameters(role, names[role], inputs, outputs), has_bias))
        for role, in_options in (("qkv", "query"), ("projection", "projection")):
            if self.attention_bias and in_options in self.zeroed_biases:
                bias = parameters[f"{role}_bias"]
                parameters[f"{role}_bias"] = replace(bias, trainable=False, has_effect=False, zeroed=True)
        norms = {role: names[role] for role in (("attention_norm", "inner_norm") if index else ("inner_norm",))}
        if index == self.layers - 1:
            norms["final_norm"] = self.family.prefix + "final_norm"
        for role, name in norms.items():
            parameters.update(_with_bias(norm_parameters(role, name, width), self.norm_bias))
        function = local_layer if self.is_local[index] else global_layer
        reads = "hidden", "segments", "positions"
        block = Block(
            f"hid_{index}", "hid", function, self, reads, HIDDEN, parameters, attends_in_chunks=True, has_outliers=True
        )
        flops = 8 * width**2 + 6 * width * inner
        saved = 10 * width + 5 * inner
        return replace(block, flops_per_token=flops, saved_per_token=saved, attention_heads=self.heads, width=width)

    def with_pooler(self, encoder: Sequence[Block]) -> list[Block]:
        inputs = "hidden", "segments", "slots"
        pool = Block("pool", "pool", _pooler, self, inputs, ("pooled",), self.token_head_parameters(), self.width)
        return [*encoder, pool]

    def token_head_parameters(self) -> dict[str, Parameter]:
        name = self.family.pooler
        parameters = {
            **_with_bias(dense_parameters("dense", f"{name}.dense", self.width, self.width), self.pooler_bias),
            **_with_bias(norm_parameters("norm", f"{name}.norm", self.width), self.norm_bias),
        }
        return {role: replace(parameter, in_head=True) for role, parameter in parameters.items()}

    def token_head_features(self, scope: Scope[Any], x: Array) -> Array:
        """Every head of ModernBERT's starts with these layers, whether it reads each token or a pooled one."""
        x = activate(scope.ops, self.pooler_activation, scope.dense("dense", x))
        return scope.layer_norm("norm", x, self.epsilon)


def _layer(
    scope: Scope[ModernBertConfig], hidden: Array, segments: Array, positions: Array, *, is_local: bool
) -> Array:
    ops = scope.ops
    config = scope.config
    x = flatten(ops, hidden)
    # The embeddings have just been normalised for the first layer, and the last one ends with the encoder's norm.
    normed = scope.layer_norm("attention_norm", x, config.epsilon) if "attention_norm_weight" in scope.weights else x
    queries, keys, values = ops.split(scope.dense("qkv", normed), 3, 1)
    base = config.local_base if is_local else config.global_base
    window = config.window if is_local else None
    queries, keys = (ops.rotate(each, positions, config.heads, base) for each in (queries, keys))
    how = AttentionConfig(config.heads, (config.width // config.heads) ** -0.5, config.attention_dropout, window)
    attended = scope.attend(queries, keys, values, segments, how)
    x = x + scope.dropout(scope.dense("projection", attended), config.attention_dropout)

    inner, gate = ops.split(scope.dense("expand", scope.layer_norm("inner_norm", x, config.epsilon)), 2, 1)
    x = x + scope.dense("contract", scope.dropout(activate(ops, config.activation, inner) * gate, config.inner_dropout))
    if "final_norm_weight" in scope.weights:
        x = scope.layer_norm("final_norm", x, config.epsilon)
    return ops.checkpoint(unflatten(ops, x, segments))


def local_layer(scope: Scope[ModernBertConfig], hidden: Array, segments: Array, positions: Array) -> Array:
    return _layer(scope, hidden, segments, positions, is_local=True)


def global_layer(scope: Scope[ModernBertConfig], hidden: Array, segments: Array, positions: Array) -> Array:
    return _layer(scope, hidden, segments, positions, is_local=False)


def _pooler(scope: Scope[ModernBertConfig], hidden: Array, segments: Array, slots: Array) -> Array:
    ops, config = scope.ops, scope.config
    token_weights = (mean_weights if config.pooling == "mean" else first_tokens)(ops, segments, slots)
    x = ops.astype(flatten(ops, ops.matmul(token_weights, ops.astype(hidden, "float32"))), scope.dtype)
    return unflatten(ops, config.token_head_features(scope, x), slots)


def _with_bias(parameters: Mapping[str, Parameter], has_bias: bool) -> dict[str, Parameter]:
    return {role: parameter for role, parameter in parameters.items() if has_bias or parameter.kind != "bias"}


def _layer_types(config: Json, name: str) -> list[str]:
    """transformers 5 writes `layer_types` in place of the published models' period of global layers."""
    layers = config["num_hidden_layers"]
    period = config.get("global_attn_every_n_layers", 3)
    kinds = config.get("layer_types") or [_LOCAL if index % period else _GLOBAL for index in range(layers)]
    if len(kinds) != layers:
        raise unsupported(name, "layer_types", kinds, f"a type for each of its {layers} layers")
    return kinds


def _rotary_base(config: Json, name: str, layer_type: str, key: str, default: float) -> float:
    """transformers 5 writes `rope_parameters` in place of the published models' `key`."""
    parameters = (config.get("rope_parameters") or {}).get(layer_type) or {}
    rope = {**parameters, **(config.get("rope_scaling") or {})}
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling != "default":
        raise unsupported(name, "rope_type", scaling, "'default'")
    base = rope.get("rope_theta", config.get(key, default))
    if not isinstance(base, (int, float)):
        raise unsupported(name, key, base, "a number")
    return float(base)
