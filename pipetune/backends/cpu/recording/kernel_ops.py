"""The `ops` of `fused_kernels`. A block runs as one recorded program if it can, and else one operation at a time."""

from __future__ import annotations

import functools
import logging
from typing import Any, Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np

from pipetune.backends.cpu.arrays import address
from pipetune.backends.cpu.autodiff.array_ops import ArrayOps
from pipetune.backends.cpu.autodiff.tape import Entry, Rounding, TapeOps, Tensor, plain
from pipetune.backends.cpu.kernels.target import Target
from pipetune.backends.cpu.kernels.tiles import FLOAT32, Format
from pipetune.backends.cpu.recording.graph import Unrecordable
from pipetune.backends.cpu.recording.packed import PackedMatrix
from pipetune.backends.cpu.recording.program import Argument, Program, Workspace, new_array
from pipetune.model.attention import AttentionConfig, Relative
from pipetune.model.blocks import Block
from pipetune.model.ops import Array
from pipetune.model.scope import Scope

log = logging.getLogger(__name__)

_MOST_PROGRAMS = 256
_MANY_CLASSES = 4096  # as in a vocabulary. Fewer may be a row's length, for each of which a program would be recorded
_SEED = Argument("seed")
_NO_SEED = Argument("none")


def _record(*identity: Any) -> Program | None:
    try:
        return Program(*identity)
    except Unrecordable as error:
        log.debug("A block runs one operation at a time, since there is no kernel for this: %s", error)
        return None


# Equal layers share one, and so do all the engines of a process.
_program: Callable[..., Program | None] = functools.lru_cache(_MOST_PROGRAMS)(_record)


def _block(ops: Any, settings: tuple[Any, ...], *arguments: Any) -> list[Array]:
    function, config, roles = settings
    *inputs, seed = arguments[len(roles) :]
    outputs = function(Scope(ops, config, dict(zip(roles, arguments)), "float32", seed), *inputs)
    return list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]


def _operation(ops: Any, settings: tuple[Any, ...], *arguments: Any) -> list[Array]:
    """The arguments are the weights, the inputs and the seed. The operation takes the inputs first."""
    name, weight_count, *constants = settings
    *inputs, seed = arguments[weight_count:]
    return [getattr(ops, name)(*inputs, *arguments[:weight_count], *constants, *([seed] if seed else []))]


def _attention(ops: Any, how: AttentionConfig, *arguments: Any) -> list[Array]:
    *tokens, buckets, bias, keys, queries, seed = arguments
    return [ops.attend(*tokens, how, None if buckets is None else Relative(buckets, bias, keys, queries), seed)]


def _for_kernels(x: Any) -> tuple[Any, int]:
    """Returns an array as kernels read it, and its address."""
    x = plain(x)
    if x is None or type(x) is PackedMatrix:
        return x, x.address if x else 0
    x = np.ascontiguousarray(x, np.float32 if x.dtype.kind == "f" else np.int32)
    return x, address(x)


class KernelOps(TapeOps):
    """`form` is that of the matmuls in a transformer's layers. All others are float32."""

    def __init__(self, target: Target, form: Format) -> None:
        super().__init__(ArrayOps())
        self.workspace = Workspace(target)
        self._target = target
        self._form = form
        # Each with its weights, which are kept so that their id stays theirs, and with their addresses.
        self._blocks: dict[Hashable, tuple[Program | None, Any, list[tuple[Any, int]]]] = {}

    def begin_micro_batch(self) -> None:
        self.workspace.derived.clear()

    def _recorded(
        self,
        function: Callable[..., Any],
        settings: Hashable,
        weights: Iterable[Any],
        inputs: Iterable[Any],
        seed: Any,
        rounding: Rounding,
    ) -> Program | None:
        arguments = (
            *map(Argument.of_weight, weights),
            *map(Argument.of_input, inputs),
            _NO_SEED if seed is None else _SEED,
        )
        forms = [self._form if rounds else FLOAT32 for rounds in rounding]
        return _program(function, settings, arguments, self._target, *forms)

    def _run(self, program: Program, arguments: Sequence[Any], prepared: Sequence[tuple[Any, int]]) -> list[Any]:
        """Runs a program as one operation of the tape."""
        call = program.forward(self.workspace, self.threads, *zip(*prepared))
        if not program.gradient_slots:
            return call.outputs

        def backward(gradients: list[Any]) -> list[tuple[Tensor, Array]]:
            given = [np.zeros_like(x) if g is None else g for x, g in zip(call.outputs, gradients)]
            upstream = [np.ascontiguousarray(gradient, np.float32) for gradient in given]
            places = []
            found = []
            for tensor in (arguments[number] for number in program.gradient_slots):
                if tensor.total is None:
                    gradient, place = new_array(tensor.shape)
                    found.append((tensor, gradient))
                places.append((place, False) if tensor.total is None else tensor.total.lend())
            program.backward(self.workspace, self.threads, call, upstream, places)
            return found

        outputs = [Tensor(x, self) if needs else x for x, needs in zip(call.outputs, program.output_needs_gradient)]
        self.tape.append(Entry(outputs, backward))
        return outputs

    def run_block(
        self, block: Block, weights: Mapping[str, Array], arrays: Sequence[Array], training: bool
    ) -> list[Any]:
        """A block's weights must stay where they are, since their addresses are kept."""
        *inputs, seeds = arrays
        seed = seeds[0] if training else None
        key = block.name, id(weights), training, *[type(x) is Tensor for x in inputs]
        if key not in self._blocks:
            settings = block.function, block.config, tuple(weights)
            has_arrays = all(isinstance(weight, (np.ndarray, Tensor, PackedMatrix)) for weight in weights.values())
            program = (
                self._recorded(_block, settings, weights.values(), inputs, seed, Rounding.of(block, training))
                if has_arrays
                else None
            )
            self._blocks[key] = program, weights, [*map(_for_kernels, weights.values())] if program else []
        program, _, prepared = self._blocks[key]
        if program is None:
            return super().run_block(block, weights, arrays, training)
        outputs = self._run(program, [*weights.values(), *inputs], [*prepared, *map(_for_kernels, [*inputs, seed])])
        return [*outputs, seeds + np.array([0, block.seeds], np.int32)]

    def _alone(
        self,
        function: Callable[..., Any],
        settings: Hashable,
        weights: Sequence[Any],
        inputs: Sequence[Any],
        seed: Any = None,
    ) -> Array:
        program = self._recorded(function, settings, weights, inputs, seed, self.rounding)
        assert program
        arguments = [*weights, *inputs, seed]
        return self._run(program, arguments, [*map(_for_kernels, arguments)])[0]

    def _single(
        self, name: str, inputs: Sequence[Any], weights: Sequence[Any], *constants: Any, seed: Any = None
    ) -> Array:
        return self._alone(_operation, (name, len(weights), *constants), weights, inputs, seed)

    def linear(self, x: Array, matrix: Array, bias: Array | None = None) -> Array:
        return self._single("linear", [x], [matrix, bias])

    def layer_norm(self, x: Array, weight: Array, bias: Array, epsilon: float) -> Array:
        return self._single("layer_norm", [x], [weight, bias], epsilon)

    def layer_norm_without_bias(self, x: Array, weight: Array, epsilon: float) -> Array:
        return self._single("layer_norm_without_bias", [x], [weight], epsilon)

    def rms_norm(self, x: Array, weight: Array, epsilon: float) -> Array:
        return self._single("rms_norm", [x], [weight], epsilon)

    def gelu(self, x: Array, approximate: bool = False) -> Array:
        return self._single("gelu", [x], [], approximate)

    def dropout(self, x: Array, rate: float, seed: Array) -> Array:
        return self._single("dropout", [x], [], rate, seed=seed)

    def rotate(self, x: Array, positions: Array, heads: int, base: float) -> Array:
        return self._single("rotate", [x, positions], [], heads, base)

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        if logits.shape[1] < _MANY_CLASSES:
            return self.apply("cross_entropy", logits, labels)
        assert 0 <= labels.min() <= labels.max() < logits.shape[1]  # the kernel does not check
        return self._single("cross_entropy", [logits, labels], [])[:, 0]

    def log_softmax(self, x: Array) -> Array:
        if type(x) is Tensor or x.ndim != 2:
            return self.apply("log_softmax", x)
        likeliest = x.argmax(1)
        return x - (x[np.arange(len(x)), likeliest] + self.cross_entropy(x, likeliest))[:, None]

    def shared_bias(self, table: Array, buckets: np.ndarray, queries: Any, keys: Any) -> Array:
        """The attention kernel looks the buckets up by itself."""
        return table[None]

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        segments: Array,
        key_segments: Array,
        how: AttentionConfig,
        relative: Relative | None = None,
        seed: Array | None = None,
    ) -> Array:
        inputs = [queries, keys, values, segments, key_segments, *(relative or [None] * len(Relative._fields))]
        return self._alone(_attention, how, [], inputs, seed)
