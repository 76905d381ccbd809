"""The innermost loop of a matmul for each number format and instruction set: a tile of sums that stays in registers.

Both operands are made of 32-bit words. A word holds one float32, two bfloat16 or four int8 values that follow each
other along the depth, which is the axis that is summed over. The left operand is [rows, words], and the right one
[words, columns]. Sums are float32, or int32 for int8.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir

from pipetune.backends.cpu.kernels.language import BYTE, FLOAT, INT32, INT64, VOID, Code, Matrix, Value, Variable
from pipetune.utilities.arithmetic import ceil_div, round_up


class _BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloatType()


class FloatTile:
    """`rows` by `vectors` vectors of sums, in float32."""

    heights: tuple[int, ...] = (2, 4, 6)  # for which a matmul has code
    words_per_step = 1

    def __init__(self, code: Code, rows: int, vectors: int) -> None:
        self.code = code
        self.rows = range(rows)
        self.columns = range(0, vectors * code.target.lanes, code.target.lanes)
        self.clear()

    @classmethod
    def begin(cls, code: Code) -> None:
        """Prepares this thread's registers, before the first tile of a task."""

    def clear(self) -> None:
        self.sums = {(row, column): Variable(self.code.filled(0)) for row in self.rows for column in self.columns}

    def load(self, source: Matrix) -> None:
        for (row, column), total in self.sums.items():
            total.value = source.at(row).vector(column)

    def store(self, out: Matrix) -> None:
        for (row, column), total in self.sums.items():
            out.at(row)[column] = total.value

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        return self.code.multiply_add(a, b, total)

    def add(self, a: Matrix, height: Any, b: Matrix, word: Value, a_step: int = 1) -> None:
        """Adds one step of the depth. Only the first `height` rows of `a` exist, and its words are `a_step` apart."""
        right = {column: b.at(word).vector(column) for column in self.columns}
        for row in self.rows:
            left = self.code.filled(a.at(self._existing(row, height))[word * a_step])
            for column in self.columns:
                total = self.sums[row, column]
                total.value = self.multiply_add(left, right[column], total.value)

    def _existing(self, row: int, height: Any) -> Any:
        """A tile is at most one row too high."""
        return height - 1 if row == self.rows[-1] else row


class Int8Tile(FloatTile):
    """Multiplies unsigned bytes by signed ones with VNNI. The sums hold the bits of integers."""

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        raw = [operand.bits_as(INT32).raw for operand in (total, a, b)]
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.code.target.lanes}"
        return self.code.call(name, raw[0].type, *raw).bits_as(FLOAT)


class DotProductTile(FloatTile):
    """Multiplies pairs of bfloat16 with AVX-512's `vdpbf16ps`."""

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        pairs = [operand.regrouped(_BFLOAT, 32).raw for operand in (a, b)]
        return self.code.call("llvm.x86.avx512bf16.dpbf16ps.512", total.raw.type, total.raw, *pairs)


class MmlaTile(FloatTile):
    """Uses ARM's `bfmmla`, which takes two words of two rows and of two columns, and keeps a square of four sums."""

    words_per_step = 2

    def _exchange_halves(self) -> None:
        """Turns each two rows of four sums into two squares, or back."""
        for row in self.rows[::2]:
            for column in self.columns:
                upper = self.sums[row, column].value
                lower = self.sums[row + 1, column].value
                self.sums[row, column].value = self.code.shuffled(upper, lower, [0, 1, 4, 5])
                self.sums[row + 1, column].value = self.code.shuffled(upper, lower, [2, 3, 6, 7])

    def load(self, source: Matrix) -> None:
        super().load(source)
        self._exchange_halves()

    def store(self, out: Matrix) -> None:
        self._exchange_halves()
        super().store(out)

    def add(self, a: Matrix, height: Any, b: Matrix, word: Value, a_step: int = 1) -> None:
        code = self.code
        words = [a.at(self._existing(row, height), word).of(ir.VectorType(FLOAT, 2))[0] for row in self.rows]
        lefts = [code.shuffled(upper, lower, range(4)) for upper, lower in zip(words[::2], words[1::2])]
        for column in self.columns:
            for half, order in enumerate(([0, 4, 1, 5], [2, 6, 3, 7])):
                right = code.shuffled(b.at(word).vector(column), b.at(word + 1).vector(column), order)
                for row, left in zip(self.rows[::2], lefts):
                    total = self.sums[row + half, column]
                    operands = [operand.regrouped(_BFLOAT, 8).raw for operand in (left, right)]
                    total.value = code.call("llvm.aarch64.neon.bfmmla", left.raw.type, total.value.raw, *operands)


class AmxTile(FloatTile):
    """Uses Intel's AMX, whose eight registers are 16 rows of 16 words. The first four hold the sums."""

    heights = (16,)
    words_per_step = 16
    _LEFT = 4
    _RIGHT = 6, 7

    @classmethod
    def instruction(cls, code: Code, name: str, *operands: Any) -> None:
        """Writes an instruction. A number names a register, and a matrix stands for its address and stride."""
        raw = []
        for operand in operands:
            if isinstance(operand, Matrix):
                raw += [operand.start.of(BYTE).raw, code.integer(operand.stride * 4).raw]
            else:
                raw.append(BYTE(operand) if isinstance(operand, int) else operand.of(BYTE).raw)
        code.call(f"llvm.x86.{name}", VOID, *raw)

    @classmethod
    def begin(cls, code: Code) -> None:
        palette = [1, *[0] * 15]
        bytes_per_row = [*[64, 0] * 8, *[0] * 16]
        rows = [*[16] * 8, *[0] * 8]
        kind = ir.ArrayType(BYTE, 64)
        settings = ir.GlobalVariable(code.builder.module, kind, "tile_settings")
        settings.initializer = kind([*palette, *bytes_per_row, *rows])
        settings.global_constant = True
        settings.linkage = "private"
        cls.instruction(code, "ldtilecfg", Value(code, code.builder.ptrtoint(settings, INT64)).as_address(BYTE))

    def clear(self) -> None:
        for register in range(len(self.columns)):
            self.instruction(self.code, "tilezero", register)

    def load(self, source: Matrix) -> None:
        for register, column in enumerate(self.columns):
            self.instruction(self.code, "tileloadd64", register, source.corner(0, column))

    def store(self, out: Matrix) -> None:
        for register, column in enumerate(self.columns):
            self.instruction(self.code, "tilestored64", register, out.corner(0, column))

    def add(self, a: Matrix, height: Any, b: Matrix, word: Value, a_step: int = 1) -> None:
        """Adds one step of the depth. AMX reads all 16 rows, and a bfloat16 operand is padded for that."""
        self.instruction(self.code, "tileloadd64", self._LEFT, a.corner(0, word))
        for register, column in enumerate(self.columns):
            right = self._RIGHT[register % 2]
            self.instruction(self.code, "tileloadd64", right, b.corner(word, column))
            self.instruction(self.code, "tdpbf16ps", register, self._LEFT, right)


class Format(NamedTuple):
    """How a matmul holds its operands, and what multiplies them."""

    precision: str
    per_word: int
    tile: type[FloatTile]

    def words(self, depth: Any) -> Any:
        """Returns the words that hold a depth. Zeros fill up the last step."""
        return round_up(ceil_div(depth, self.per_word), self.tile.words_per_step)


FLOAT32 = Format("float32", 1, FloatTile)
INT8 = Format("int8", 4, Int8Tile)
ROUNDED = Format("bfloat16", 1, FloatTile)  # the same arithmetic at the speed of float32, on any CPU
DOT_PRODUCT = Format("bfloat16", 2, DotProductTile)
MMLA = Format("bfloat16", 2, MmlaTile)
AMX = Format("bfloat16", 2, AmxTile)
