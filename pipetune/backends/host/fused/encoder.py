"""`EncoderBlock`'s forward and backward passes, in place of its traced programs. The Keras layer is the reference."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from pipetune.backends.host.arrays import aligned, as_tensor
from pipetune.backends.host.devices import on_device
from pipetune.backends.host.fused import attention, rowwise
from pipetune.backends.host.fused.products import Multiplier
from pipetune.backends.host.fused.scalars import dropout_mask
from pipetune.model.block import SEEDS_PER_BLOCK, Block
from pipetune.model.encoder_spec import EncoderSpec


def _empty(*shape: int) -> np.ndarray:
    return np.empty(shape, np.float32)


class FusedEncoder:
    """Has the interface of `BlockPrograms`. A matrix's gradient is a function that adds it to a total."""

    def __init__(self, block: Block, multiply: Multiplier) -> None:
        parameters = block.spec.parameters
        self._trainable = [role for role, parameter in parameters.items() if parameter.trainable]
        self._spec, self._multiply, self._count = block.settings, multiply, len(parameters)

    def prepare_training(self) -> None:
        pass

    def prepare_inference(self) -> None:
        pass

    def sparse_among(self, trainable: Sequence[str]) -> set[str]:
        return set()

    def _run(self, arguments: Sequence[tf.Tensor], *, training: bool) -> tuple[list[tf.Tensor], _Pass]:
        # The frozen weights are biases that are zero or have no effect.
        weights = dict(zip(self._trainable, map(np.asarray, arguments)))
        hidden, segments, seed, *slots = map(np.asarray, arguments[self._count :])
        own = _Pass(self._spec, self._multiply, weights, seed[0], training, arguments[self._count].device)
        next_seed = np.add(seed, (0, SEEDS_PER_BLOCK), out=aligned(seed.shape, np.int32))
        outputs = own.forward(hidden, segments, slots[0] if slots else None), next_seed
        return [on_device(as_tensor(array), own.device) for array in outputs], own

    def infer(self, *arguments: tf.Tensor) -> list[tf.Tensor]:
        return self._run(arguments, training=False)[0]

    def forward(self, arguments: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], _Pass]:
        return self._run(arguments, training=True)

    def backward(self, saved: _Pass, upstream: Sequence[tf.Tensor]) -> tuple[list[Any], list[tf.Tensor]]:
        of_hidden = on_device(as_tensor(saved.backward(np.asarray(upstream[0]))), saved.device)
        return [saved.gradients[role] for role in self._trainable], [of_hidden]


def _add_product(multiply: Multiplier, upstream: np.ndarray, x: np.ndarray, total: np.ndarray | None) -> np.ndarray:
    out = aligned((upstream.shape[1], x.shape[1])) if total is None else total
    return multiply(upstream, x, out, add=total is not None, turn_left=True)


@dataclass
class _Pass:
    """One micro-batch through one block. Each step keeps what its gradient needs under its role."""

    spec: EncoderSpec
    multiply: Multiplier
    weights: dict[str, np.ndarray]
    seed: np.ndarray
    training: bool
    device: str

    def __post_init__(self) -> None:
        self._kept: dict[str, Any] = {}
        self.gradients: dict[str, Any] = {}

    def forward(self, hidden: np.ndarray, segments: np.ndarray, slots: np.ndarray | None) -> np.ndarray:
        spec, (rows, length, width) = self.spec, hidden.shape
        context = hidden.reshape(-1, width)
        picked = None if slots is None else (slots + length * np.arange(rows)[:, None]).ravel()
        self._keep("block", (hidden.shape, picked))
        x = context if picked is None else context[picked]
        spans = attention.spans_of(segments, picked)
        attended = self._attend(
            self._dense("query", x), self._dense("key", context), self._dense("value", context), spans
        )
        rate = spec.hidden_dropout if spec.family.dropout_after_attention else 0
        x = self._add_and_norm("attention_norm", x, self._dense("projection", attended), self._mask(rate, 1))
        fed = self._dense("contract", self._gelu(self._dense("expand", x)))
        return self._add_and_norm("output_norm", x, fed, self._mask(spec.hidden_dropout, 2)).reshape(rows, -1, width)

    def backward(self, upstream: np.ndarray) -> np.ndarray:
        of_x, of_fed = self._back_through_norm("output_norm", upstream.reshape(-1, self.spec.width))
        of_inner = self._back_through_dense("contract", of_fed)
        of_inner *= self._kept.pop("gelu")
        self._back_through_dense("expand", of_inner, of_x)
        of_x, of_projected = self._back_through_norm("attention_norm", of_x)
        of_queries, of_keys, of_values = self._back_through_attention(
            self._back_through_dense("projection", of_projected)
        )
        of_context = self._back_through_dense("query", of_queries, of_x)
        shape, picked = self._kept.pop("block")
        if picked is not None:
            of_context = aligned(of_keys.shape)
            of_context.fill(0)
            for token, gradient in zip(picked.tolist(), of_x):  # filler slots repeat a token
                of_context[token] += gradient
        self._back_through_dense("key", of_keys, of_context)
        return self._back_through_dense("value", of_values, of_context).reshape(shape)

    def _keep(self, role: str, needed: Any) -> None:
        if self.training:
            self._kept[role] = needed

    def _mask(self, rate: float, site: int) -> np.ndarray:
        return dropout_mask(rate if self.training else 0, self.seed, site)

    def _dense(self, role: str, x: np.ndarray) -> np.ndarray:
        self._keep(role, x)
        matrix, bias = self.weights[f"{role}_weight"], self.weights.get(f"{role}_bias")
        out = _empty(len(x), len(matrix))
        if bias is not None:
            out[:] = bias
        return self.multiply(x, matrix, out, add=bias is not None, turn_right=True)

    def _back_through_dense(self, role: str, upstream: np.ndarray, total: np.ndarray | None = None) -> np.ndarray:
        """The gradient of the input, added to `total` if there is one. `upstream` must not be written to again."""
        x = self._kept.pop(role)
        self.gradients[f"{role}_weight"] = partial(_add_product, self.multiply, upstream, x)
        if f"{role}_bias" in self.weights:
            self.gradients[f"{role}_bias"] = np.add.reduce(upstream, 0, out=aligned(upstream.shape[1:]))
        out = _empty(*x.shape) if total is None else total
        return self.multiply(upstream, self.weights[f"{role}_weight"], out, add=total is not None)

    def _gelu(self, x: np.ndarray) -> np.ndarray:
        slopes = _empty(len(x) if self.training else 0, x.shape[1])
        rowwise.gelu(x, slopes)
        self._keep("gelu", slopes)
        return x

    def _add_and_norm(self, role: str, residual: np.ndarray, branch: np.ndarray, mask: np.ndarray) -> np.ndarray:
        gain, bias = self.weights[f"{role}_weight"], self.weights[f"{role}_bias"]
        units, inverses, out = _empty(*branch.shape), _empty(len(branch)), aligned(branch.shape)
        rowwise.add_and_norm(residual, branch, mask, gain, bias, self.spec.epsilon, units, inverses, out)
        self._keep(role, (units, inverses, mask, gain))
        return out

    def _back_through_norm(self, role: str, upstream: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradients of the residual and of the branch."""
        of_inputs = aligned(upstream.shape), _empty(*upstream.shape)
        of_weights = {f"{role}_{part}": aligned(upstream.shape[1:]) for part in ("weight", "bias")}
        for total in of_weights.values():
            total.fill(0)
        rowwise.add_and_norm_gradients(upstream, *self._kept.pop(role), *of_inputs, *of_weights.values())
        self.gradients.update(of_weights)
        return of_inputs

    def _attend(self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, spans: np.ndarray) -> np.ndarray:
        heads, counts, out = self.spec.heads, attention.score_counts(spans), _empty(*queries.shape)
        mask, shares = self._mask(self.spec.attention_dropout, 0), _empty(heads * counts.sum())
        needed = queries, keys, values, spans, heads, mask, shares
        attention.attend(*needed, _empty(counts.max()), out)
        self._keep("attention", (needed, counts.max()))
        return out

    def _back_through_attention(self, upstream: np.ndarray) -> list[np.ndarray]:
        """The gradients of the queries, the keys and the values."""
        needed, most_scores = self._kept.pop("attention")
        gradients = [np.zeros(array.shape, np.float32) for array in needed[:3]]
        attention.attend_gradients(upstream, *needed, _empty(2, most_scores), *gradients)
        return gradients
