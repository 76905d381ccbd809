"""The matmul in every format. Small whole numbers are exact in all of them, so the results must be equal."""

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

from pipetune.backends.cpu import operations
from pipetune.backends.cpu.kernels import bfloat16, compiling, matmul, tiles
from pipetune.backends.cpu.kernels.language import FLOAT, INT32, Matrix
from pipetune.backends.cpu.kernels.target import Target, this_cpu
from pipetune.backends.cpu.recording.packed import PackedMatrix
from pipetune.model.quantised import Quantised
from tests.backends.cpu.kernels import kit

# (rows, depth, columns): below a vector; odd; whole tiles; several parts of the depth, and of the rows.
SHAPES = [(1, 3, 1), (23, 71, 83), (48, 64, 128), (5, 1603, 70), (601, 34, 9)]


def whole_numbers(shape):
    return np.random.RandomState(sum(shape)).randint(-8, 9, shape).astype(np.float32)


def packed(matrix, form, target):
    return PackedMatrix(matrix, form, np.full(2**19, np.nan, np.float32), target)


def assert_exact(target, form):
    ops = kit.kernel_ops(target, form, threads=2)
    for rows, depth, columns in SHAPES:
        x, matrix, bias = arrays = [whole_numbers(shape) for shape in ((rows, depth), (columns, depth), (columns,))]
        found, expected = (
            kit.differentiated(each, lambda ops, *arguments: ops.linear(*arguments), arrays, whole_numbers)
            for each in (ops, kit.numpy_ops())
        )
        for actual, wanted in zip(found, expected):
            np.testing.assert_array_equal(actual, wanted)
        for stored in (matrix, np.asfortranarray(matrix)):
            np.testing.assert_array_equal(ops.linear(x, packed(stored, form, target), bias), expected[0])


@kit.every_target
def test_float32(target):
    assert_exact(target, tiles.FLOAT32)


@pytest.mark.parametrize("form", kit.bfloat16_formats())
def test_bfloat16(form):
    assert_exact(this_cpu(), form)


@pytest.mark.parametrize("form", kit.bfloat16_formats())
@pytest.mark.parametrize("depth", [64, 71])
def test_bfloat16_rounds_both_operands_to_the_nearest_and_sums_in_float32(form, depth):
    x, matrix = kit.normal((9, depth), (20, depth))
    x[0, :2] = 1 + 2.0**-8, 1 + 3 * 2.0**-8  # ties, which go to the even neighbour
    rounded = [array.astype(ml_dtypes.bfloat16).astype(np.float64) for array in (x, matrix)]
    np.testing.assert_allclose(kit.kernel_ops(form=form).linear(x, matrix), rounded[0] @ rounded[1].T, atol=1e-5)


@pytest.mark.skipif(not this_cpu().multiplies_bytes, reason="needs VNNI")
def test_int8_quantises_each_row_by_its_own_range():
    for rows, depth, columns in SHAPES:
        x, matrix = kit.normal((rows, depth), (columns, depth))
        weights = Quantised.of(matrix)
        step = (np.maximum(x.max(1), 0) - np.minimum(x.min(1), 0))[:, None] / 254
        expected = (np.rint(x / step) * step) @ weights.rows(np.arange(columns)).T
        errors = np.abs(kit.kernel_ops().linear(x, packed(weights, tiles.FLOAT32, this_cpu())) - expected)
        assert np.median(errors) < 1e-3
        assert errors.max() < 0.2  # a value on the border of two levels may round either way


class EmulatedAmxTile(tiles.AmxTile):
    """AMX's instructions as Intel's manual defines them, on registers that are arrays on the stack."""

    @classmethod
    def instruction(cls, code, name, *operands):
        if name == "ldtilecfg":
            with code.builder.goto_entry_block():
                memory = code.builder.alloca(FLOAT, 8 * 256)
            start = type(operands[0])(code, memory, FLOAT)
            code.registers = [Matrix(start + 256 * number, 16) for number in range(8)]
            return
        register, *others = (code.registers[each] if isinstance(each, int) else each for each in operands)
        with code.loop(0, 16) as row, code.loop(0, 16) as column:
            cell = register.at(row, column)
            if name == "tilezero":
                cell[0] = code.integer(0).to_float()
            elif name == "tileloadd64":
                cell[0] = others[0].at(row, column)[0]
            elif name == "tilestored64":
                others[0].at(row, column)[0] = cell[0]
            else:
                assert name == "tdpbf16ps"
                with code.loop(0, 16) as word:
                    a = others[0].at(row, word).of(INT32)[0]
                    b = others[1].at(word, column).of(INT32)[0]
                    low = (a << 16).bits_as(FLOAT) * (b << 16).bits_as(FLOAT)
                    cell[0] = cell[0] + low + (a & -(2**16)).bits_as(FLOAT) * (b & -(2**16)).bits_as(FLOAT)


class WideTarget(Target):
    """AMX comes with vectors of 16, which LLVM splits up for a CPU that has narrower ones."""

    lanes = 16
    tile_vectors = 4


@pytest.mark.slow
@pytest.mark.skipif(not this_cpu().has("avx2"), reason="masks of 16 lanes take too long to compile elsewhere")
def test_amx_under_emulation():
    assert_exact(WideTarget(this_cpu().name, this_cpu().features), tiles.AMX._replace(tile=EmulatedAmxTile))


@pytest.mark.slow
@pytest.mark.skipif(not this_cpu().has("sse2"), reason="needs LLVM's x86 compiler")
def test_the_real_amx_kernel_compiles():
    class Listing:
        """A target machine that writes assembly."""

        def __init__(self, machine):
            self.machine = machine
            self.emit_object = machine.emit_assembly

        def __getattr__(self, name):
            return getattr(self.machine, name)

    target = Target("sapphirerapids", "+sse2,+avx,+avx512f,+amx-tile,+amx-bf16")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = Listing(llvm.Target.from_default_triple().create_target_machine(target.name, target.features))
    kernel = compiling.Kernel.of(matmul.matmul, form=tiles.AMX, layout="rows", dtype="float32")
    listing = compiling.machine_code(kernel, "matmul", target, machine)
    assert [listing.count(name) for name in ("ldtilecfg", "tdpbf16ps", "tilestored")] == [1, 4, 4]


@pytest.mark.parametrize(
    ("name", "features", "expected"),
    [
        ("znver4", "+avx512f,+avx512bf16,+sse4a", tiles.DOT_PRODUCT),
        ("cooperlake", "+avx512f,+avx512bf16", tiles.ROUNDED),
        ("sapphirerapids", "+avx512f,+avx512bf16,+amx-bf16", tiles.AMX),
        ("neoverse-v1", "+neon,+bf16", tiles.MMLA),
        ("apple-m2", "+neon,+bf16", tiles.ROUNDED),
        ("znver3", "+avx2,+sse4a", tiles.ROUNDED),
    ],
)
def test_which_instructions_a_cpu_gets(monkeypatch, name, features, expected):
    monkeypatch.setattr(bfloat16, "_may_use_amx", lambda: True)
    assert bfloat16.fastest_format(Target(name, features)) == expected


class FaultyTile(tiles.FloatTile):
    def load(self, source):
        """It forgets the earlier parts of the depth."""


def test_a_kernel_that_fails_its_check_is_not_used(monkeypatch):
    monkeypatch.setattr(bfloat16, "fastest_format", lambda target: tiles.ROUNDED._replace(tile=FaultyTile))
    assert operations.bfloat16_format.__wrapped__(this_cpu()) == tiles.ROUNDED
    monkeypatch.undo()
    assert operations.bfloat16_format.__wrapped__(this_cpu()) == bfloat16.fastest_format(this_cpu())
