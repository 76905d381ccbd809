"""A small language for kernels. Running a kernel's Python function writes its LLVM code, and computes nothing.

Python's own loops and conditions are therefore unrolled, and `Code.loop` and `Code.when` are those of the machine code.
Nothing checks bounds.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Union

from llvmlite import ir

from pipetune.backends.cpu.kernels.target import Target

BYTE = ir.IntType(8)
INT16 = ir.IntType(16)  # also holds the bits of a bfloat16
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOAT = ir.FloatType()
VOID = ir.VoidType()

Operand = Union["Value", int, float]


def _element(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _operator(on_floats: str, on_integers: str, *, reverse: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = self.code.alike(other, self) if reverse else self.code.alike(self, other)
        instruction = getattr(self.code.builder, on_floats if self.is_float else on_integers)
        return Value(self.code, instruction(left, right))

    return apply


def _comparison(sign: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        compare = self.code.builder.fcmp_ordered if self.is_float else self.code.builder.icmp_signed
        return Value(self.code, compare(sign, *self.code.alike(self, other)))

    return apply


class Value:
    """A number, or a vector of them. Beside a vector, a number stands for a vector of its copies."""

    def __init__(self, code: Code, raw: Any) -> None:
        self.code = code
        self.raw = raw
        self.is_float = _element(raw.type) == FLOAT

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", reverse=True)
    __truediv__ = _operator("fdiv", "")
    __rtruediv__ = _operator("fdiv", "", reverse=True)
    __floordiv__ = _operator("", "udiv")
    __mod__ = _operator("", "urem")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "lshr")
    __and__ = _operator("", "and_")
    __or__ = _operator("", "or_")
    __xor__ = _operator("", "xor")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known while its code is written. Use Code.when or Code.where.")

    def cast(self, instruction: str, element: Any) -> Value:
        """Converts each lane by one of LLVM's instructions, such as `trunc`, `zext` or `sitofp`."""
        kind = ir.VectorType(element, self.raw.type.count) if isinstance(self.raw.type, ir.VectorType) else element
        return Value(self.code, getattr(self.code.builder, instruction)(self.raw, kind))

    def to_float(self) -> Value:
        return self.cast("sitofp", FLOAT)

    def bits_as(self, element: Any) -> Value:
        return self.cast("bitcast", element)

    def regrouped(self, element: Any, count: int) -> Value:
        """Returns the same bits as a vector of another length."""
        return Value(self.code, self.code.builder.bitcast(self.raw, ir.VectorType(element, count)))

    def as_address(self, element: Any) -> Pointer:
        return Pointer(self.code, self.code.builder.inttoptr(self.raw, element.as_pointer()), element)


class Pointer:
    """An address. Offsets count elements, and indexing reads or writes there."""

    def __init__(self, code: Code, raw: Any, element: Any) -> None:
        self.code = code
        self.element = element
        self.raw = code.builder.bitcast(raw, element.as_pointer())

    def __add__(self, offset: Operand) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        return Pointer(self.code, self.code.builder.gep(self.raw, [self.code.integer(offset).raw]), self.element)

    def __getitem__(self, offset: Operand) -> Value:
        return Value(self.code, self.code.builder.load((self + offset).raw, align=1))

    def __setitem__(self, offset: Operand, value: Value) -> None:
        self.code.builder.store(value.raw, (self + offset).of(value.raw.type).raw, align=1)

    def vector(self, offset: Operand, count: Value | None = None) -> Value:
        """Reads a vector. Given a `count`, only so many lanes are read, and the others are zero."""
        kind = ir.VectorType(self.element, self.code.target.lanes)
        place = (self + offset).of(kind)
        if count is None:
            return place[0]
        mask = self.code.first_lanes(count).raw
        return self.code.call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, place.raw, INT32(1), mask, kind(None))

    def store(self, offset: Operand, vector: Value, count: Value | None) -> None:
        """Writes a vector, or given a `count` only so many of its lanes."""
        if count is None:
            self[offset] = vector
            return
        kind = vector.raw.type
        arguments = vector.raw, (self + offset).of(kind).raw, INT32(1), self.code.first_lanes(count).raw
        self.code.call(f"llvm.masked.store.{_suffix(kind)}.p0", VOID, *arguments)

    def of(self, element: Any) -> Pointer:
        return Pointer(self.code, self.raw, element)

    def as_integer(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.raw, INT64))

    def prefetch(self, level: int = 2) -> None:
        """Asks for this address to be read into that level of the cache. Any address is safe."""
        self.code.call("llvm.prefetch.p0", VOID, self.of(BYTE).raw, INT32(0), INT32(4 - level), INT32(1))


def _suffix(kind: Any) -> str:
    """Returns a type's name as the names of LLVM's intrinsics spell it."""
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


class Matrix(NamedTuple):
    """Rows that begin `stride` elements apart."""

    start: Pointer
    stride: Any  # a Value or an int

    def at(self, row: Any, column: Operand = 0) -> Pointer:
        return self.start + (self.stride * row + column)

    def corner(self, row: Any, column: Operand = 0) -> Matrix:
        """Returns the matrix that begins at that place."""
        return Matrix(self.at(row, column), self.stride)

    def of(self, element: Any) -> Matrix:
        return Matrix(self.start.of(element), self.stride)


class Variable:
    """A value that a loop can change. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._code = first.code
        with self._code.builder.goto_entry_block():
            self._slot = self._code.builder.alloca(first.raw.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.raw, self._slot)


class Code:
    """Writes the body of one function."""

    def __init__(self, function: Any, target: Target) -> None:
        self.target = target
        self.builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()  # the entry block is left to the variables
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def integer(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else Value(self, INT64(number))

    def filled(self, number: Operand, element: Any = FLOAT) -> Value:
        """Returns a vector of copies."""
        lanes = self.target.lanes
        if not isinstance(number, Value):
            return Value(self, ir.VectorType(element, lanes)([number] * lanes))
        first = self.builder.insert_element(ir.VectorType(number.raw.type, lanes)(ir.Undefined), number.raw, INT32(0))
        return Value(self, self.builder.shuffle_vector(first, first, ir.VectorType(INT32, lanes)(None)))

    def alike(self, *operands: Operand) -> list[Any]:
        """Returns LLVM's values for the operands, all of one type."""
        kinds = [operand.raw.type for operand in operands if isinstance(operand, Value)]
        has_vector = any(isinstance(kind, ir.VectorType) for kind in kinds)
        element = _element(kinds[0])

        def converted(operand: Operand) -> Any:
            if not isinstance(operand, Value):
                return self.filled(operand, element).raw if has_vector else element(operand)
            is_vector = isinstance(operand.raw.type, ir.VectorType)
            return operand.raw if is_vector == has_vector else self.filled(operand).raw

        return [converted(operand) for operand in operands]

    def call(self, name: str, returns: Any, *arguments: Any) -> Value:
        module = self.builder.module
        kind = ir.FunctionType(returns, [argument.type for argument in arguments])
        return Value(self, self.builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments))

    def function(self, name: str, *operands: Operand) -> Value:
        """Applies one of LLVM's functions of floats, such as `sqrt`, lane by lane."""
        raw = self.alike(*operands)
        return self.call(f"llvm.{name}.{_suffix(raw[0].type)}", raw[0].type, *raw)

    def multiply_add(self, a: Operand, b: Operand, addend: Operand) -> Value:
        return self.function("fmuladd", a, b, addend)

    def where(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        return Value(self, self.builder.select(condition.raw, *self.alike(if_true, if_false)))

    def minimum(self, a: Value, b: Operand) -> Value:
        return self.where(a > b, b, a)

    def maximum(self, a: Value, b: Operand) -> Value:
        return self.where(a < b, b, a)

    def lane_numbers(self, first: Operand = 0) -> Value:
        """Returns an int32 vector that counts up from `first`."""
        numbers = Value(self, ir.VectorType(INT32, self.target.lanes)(list(range(self.target.lanes))))
        return numbers + self.integer(first).cast("trunc", INT32)

    def first_lanes(self, count: Value) -> Value:
        """Returns a mask of the first `count` lanes, which may be none or all."""
        return self.lane_numbers() < count.cast("trunc", INT32)

    def shuffled(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """Picks lanes, which are numbered through both vectors."""
        order = ir.VectorType(INT32, len(lanes))(list(lanes))
        return Value(self, self.builder.shuffle_vector(first.raw, second.raw, order))

    def across(self, combine: Callable[[Value, Value], Value], vector: Value) -> Value:
        """Combines all the lanes into one number."""
        lanes = self.target.lanes
        for halving in range(1, lanes.bit_length()):
            partners = [lane ^ (lanes >> halving) for lane in range(lanes)]
            vector = combine(vector, self.shuffled(vector, vector, partners))
        return Value(self, self.builder.extract_element(vector.raw, INT32(0)))

    def transposed(self, vectors: Sequence[Value]) -> Sequence[Value]:
        """Transposes a square. Each round interleaves the first half of the vectors with the second."""
        lanes = self.target.lanes
        half = lanes // 2
        orders = [[start + lane // 2 + lanes * (lane % 2) for lane in range(lanes)] for start in (0, half)]
        for _ in range(1, lanes.bit_length()):
            vectors = [self.shuffled(a, b, order) for a, b in zip(vectors[:half], vectors[half:]) for order in orders]
        return vectors

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def either_way(self, condition: Value) -> Iterator[bool]:
        """Writes the body of a `for` statement twice: for a condition that holds, and for one that does not."""
        with self.builder.if_else(condition.raw) as branches:
            for holds, branch in zip((True, False), branches):
                with branch:
                    yield holds

    @contextlib.contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    @contextlib.contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        counter = Variable(self.integer(start))
        with self.as_long_as(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    def vectors(self, width: Operand) -> Iterator[tuple[Value, Value | None]]:
        """Walks along a row. It yields (column, None) for the whole vectors, and (column, count) for what is left."""
        left = self.integer(width) % self.target.lanes
        whole = width - left
        with self.loop(0, whole, self.target.lanes) as column:
            yield column, None
        with self.when(left > 0):
            yield whole, left
