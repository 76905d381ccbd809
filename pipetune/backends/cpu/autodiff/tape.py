"""An `ops` that notes what it does to the arrays that need gradients, and then goes through its notes backwards."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Dict, Iterable, Mapping, NamedTuple, Sequence

from pipetune.backends.cpu.autodiff.rules import RULES, WITHOUT_GRADIENT, Rule
from pipetune.model.blocks import Block
from pipetune.model.composite_ops import CompositeOps
from pipetune.model.ops import Array, Function
from pipetune.optimization.optimizers import SparseGradient


def _operator(name: str, *, reverse: bool = False) -> Function:
    if reverse:
        return lambda self, other: self.ops.apply(name, other, self)
    return lambda self, *others: self.ops.apply(name, self, *others)


class Tensor:
    """An array that needs a gradient. A weight's goes to its `total`, which sums it over micro-batches."""

    __slots__ = ("array", "ops", "total")
    __array_ufunc__ = None  # so that NumPy leaves `array + tensor` to this class

    def __init__(self, array: Array, ops: TapeOps, total: Any = None) -> None:
        self.array = array
        self.ops = ops
        self.total = total

    @property
    def shape(self) -> Sequence[Any]:
        return self.array.shape

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", reverse=True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", reverse=True)
    __neg__ = _operator("negative")
    __getitem__ = _operator("index")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("less", "less_equal", "greater", "greater_equal"))


def plain(x: Any) -> Any:
    return x.array if type(x) is Tensor else x


class Entry(NamedTuple):
    """One operation on a tape. `backward` takes a gradient or None for each output, and gives those of some inputs."""

    outputs: Sequence[Any]
    backward: Callable[[list[Any]], Iterable[tuple[Tensor, Array]]]


Gradients = Dict[Tensor, Array]


class Rounding(NamedTuple):
    """The passes whose matmuls take bfloat16 operands, in mixed precision."""

    forward: bool = False
    backward: bool = False

    @classmethod
    def of(cls, block: Block, training: bool) -> Rounding:
        return cls(block.is_layer and not (training and block.has_outliers), block.is_layer)


class TapeOps(CompositeOps):
    """Has every operation of `inner`, which computes them. It serves one thread at a time.

    In mixed precision, `rounding_inner` computes those that `rounding` names.
    """

    rules: Mapping[str, Rule] = RULES
    threads = 1  # that one operation may use
    rounding = Rounding()  # `run_block` sets it for the length of a block

    def __init__(self, inner: Any, rounding_inner: Any = None) -> None:
        self.inner = inner
        self._rounding_inner = rounding_inner or inner
        self.tape: list[Entry] = []

    def __getattr__(self, name: str) -> Function:
        return partial(self.apply, name)

    def apply(self, name: str, *arguments: Any, **settings: Any) -> Any:
        """Runs an operation. If an argument is a `Tensor`, so are its float results."""
        arrays = [plain(argument) for argument in arguments]
        forward_ops, backward_ops = (self._rounding_inner if rounds else self.inner for rounds in self.rounding)
        result = getattr(forward_ops, name)(*arrays, **settings)
        if name in WITHOUT_GRADIENT or not any(type(argument) is Tensor for argument in arguments):
            return result
        rule = self.rules[name]
        has_several = isinstance(result, (list, tuple))
        results = result if has_several else [result]
        outputs = [Tensor(array, self) if array.dtype.kind == "f" else array for array in results]

        def backward(gradients: list[Any]) -> Iterable[tuple[Tensor, Array]]:
            if has_several:
                gradients = [self.inner.zeros_like(a) if g is None else g for a, g in zip(results, gradients)]
            by_argument = rule(backward_ops, gradients if has_several else gradients[0], result, *arrays, **settings)
            pairs = zip(arguments, by_argument)
            return [(argument, gradient()) for argument, gradient in pairs if type(argument) is Tensor]

        self.tape.append(Entry(outputs, backward))
        return outputs if has_several else outputs[0]

    def astype(self, x: Array, dtype: Any) -> Array:
        """All floats have one type here."""
        converted = self.inner.astype(plain(x), dtype)
        return x if type(x) is Tensor and converted.dtype.kind == "f" else converted

    def checkpoint(self, x: Array) -> Array:
        return x

    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array:
        return self.apply("join", axis, *arrays)

    def stack_in_turn(self, function: Function, count: int) -> Array:
        return self.concatenate([function(number)[None] for number in range(count)], 0)

    def begin_micro_batch(self) -> None:
        """Forgets whatever was worked out from the last one's integer arrays."""

    def run_block(
        self, block: Block, weights: Mapping[str, Array], arrays: Sequence[Array], training: bool
    ) -> list[Any]:
        """Returns what `Block.apply` does."""
        ops: Any = self
        self.rounding = Rounding.of(block, training)
        try:
            return block.apply(ops, weights, arrays, "float32", training)
        finally:
            self.rounding = Rounding()

    def new_tape(self) -> list[Entry]:
        """Returns the list in which the next operations are noted."""
        self.tape = []
        return self.tape

    def backward(self, tape: list[Entry], upstream: Iterable[tuple[Any, Array]]) -> Gradients:
        """Empties a tape. From the gradients of some outputs, it returns those of the inputs that have no `total`."""
        gradients: Gradients = {}

        def add(tensor: Tensor, gradient: Any) -> None:
            if isinstance(gradient, SparseGradient) and tensor.total is None:
                gradient = self.inner.add_rows(self.inner.zeros_like(tensor.array), *gradient)
            elif not isinstance(gradient, SparseGradient):
                gradient = self.inner.sum_to(gradient, tensor.shape)  # which undoes broadcasting
            if tensor.total is not None:
                tensor.total.add(gradient)
            else:
                gradients[tensor] = gradients[tensor] + gradient if tensor in gradients else gradient

        for output, gradient in upstream:
            if type(output) is Tensor and gradient is not None:
                add(output, gradient)
        while tape:
            entry = tape.pop()
            found = [gradients.pop(output, None) if type(output) is Tensor else None for output in entry.outputs]
            if any(gradient is not None for gradient in found):
                for tensor, gradient in entry.backward(found):
                    add(tensor, gradient)
        return gradients
