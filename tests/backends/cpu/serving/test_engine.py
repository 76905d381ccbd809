"""The kernels against the plain mathematics in float64."""

import llvmlite.binding as llvm
import numpy as np
import pytest

from pipetune.backends.cpu.serving import compiling
from pipetune.backends.cpu.serving.engine import KernelEngine
from pipetune.backends.cpu.serving.target import Target, this_cpu
from pipetune.data_utils.batching.batches import MicroBatch, encoder_inputs
from pipetune.model.blocks import forward, parameters_of
from pipetune.model.encoder import classifier_blocks, encoder_blocks
from pipetune.model.families import read_encoder_config
from pipetune.model.numpy_ops import NumpyOps
from pipetune.model.quantised import Quantised
from tests import kit

# (width, heads, inner width): below a vector; nothing a multiple of anything; and deeper than one pass of a product.
SIZES = [(6, 2, 10), (78, 3, 801), (128, 2, 3100)]
LENGTHS = [1, 2, 5, 15, 16, 17, 33, 200]
needs_vnni = pytest.mark.skipif(not this_cpu().multiplies_bytes, reason="needs VNNI")


def model(width, heads, inner, activation="gelu", *, head=True, **changes):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": inner, "num_hidden_layers": 2}
    settings = {"model_type": "bert", "vocab_size": 50, "hidden_act": activation, **sizes, **changes}
    config = read_encoder_config(settings, "")
    blocks, random = classifier_blocks(config, 3) if head else encoder_blocks(config), np.random.RandomState(0)
    # Large enough for sharp attention, and for activations far into their tails.
    values = {p: 2 * random.randn(*p.shape) / p.shape[-1] ** 0.5 + (p.kind == "gain") for p in parameters_of(blocks)}
    return blocks, {parameter.name: value.astype(np.float32) for parameter, value in values.items()}


def batch_of(lengths):
    segments = [(np.random.RandomState(size).randint(50, size=size), np.arange(size) % 2) for size in lengths]
    return MicroBatch(encoder_inputs([segments], None), *[None] * 3, sum(lengths), sum(lengths))


def output(engine, batch):
    ((_, outputs),) = engine.predict([batch])
    return next(iter(outputs.values()))


def in_int8(weights):
    is_large = {name: value.ndim == 2 and ("layer" in name or "word" in name) for name, value in weights.items()}
    return {name: Quantised.of(value) if is_large[name] else value for name, value in weights.items()}


class Int8Ops(NumpyOps):
    """int8 as docs/serving.md states it."""

    def astype(self, x, dtype):
        return x if isinstance(x, Quantised) else super().astype(x, dtype)

    def embed(self, table, ids, is_vocabulary=False):
        return table.rows(ids) if isinstance(table, Quantised) else table[ids]

    def linear(self, x, matrix, bias=None):
        if isinstance(matrix, Quantised):
            step = (np.maximum(x.max(1), 0) - np.minimum(x.min(1), 0))[:, None] / 254
            x, matrix = np.rint(x / step) * step, matrix.rows(np.arange(len(matrix.values)))
        return super().linear(x, matrix, bias)


@pytest.mark.slow
@pytest.mark.parametrize("head", [True, False], ids=["logits", "every token"])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_float32(sizes, head):
    (blocks, weights), batch = model(*sizes, head=head), batch_of(LENGTHS)
    expected = forward(NumpyOps("float64"), blocks, weights, batch.inputs)[blocks[-1].outputs[0]]
    np.testing.assert_allclose(output(KernelEngine(blocks, weights.items(), 2), batch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("activation", ["gelu_new", "relu", "silu"])
def test_other_activations(activation):
    (blocks, weights), batch = model(*SIZES[1], activation, head=False), batch_of(LENGTHS)
    expected = forward(NumpyOps("float64"), blocks, weights, batch.inputs)["hidden"]
    np.testing.assert_allclose(output(KernelEngine(blocks, weights.items(), 1), batch), expected, atol=1e-4, rtol=0)


@needs_vnni
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_int8(sizes):
    """A value on the border of two levels may round either way, so a few tokens differ by more."""
    (blocks, weights), batch = model(*sizes, head=False), batch_of([3] * 40 + LENGTHS[:4])
    expected = forward(Int8Ops("float64"), blocks, in_int8(weights), batch.inputs)["hidden"]
    errors = np.abs(output(KernelEngine(blocks, in_int8(weights).items(), 2), batch) - expected).max(2)
    assert np.median(errors) < 1e-4
    assert errors.max() < 0.2


@needs_vnni
@pytest.mark.parametrize("family", kit.NEWER_FAMILIES)
def test_int8_in_layers_that_have_kernels_for_their_products_alone(family):
    """Their inputs were not quantised, and the product read through a null pointer."""
    blocks, weights = model(*SIZES[1], head=False, **kit.NEWER_FAMILIES[family])
    weights, batch = in_int8(weights), batch_of([3] * 40)
    expected = forward(Int8Ops("float64"), blocks, weights, batch.inputs)["hidden"]
    errors = np.abs(output(KernelEngine(blocks, weights.items(), 1), batch) - expected).max(2)
    assert np.median(errors) < 1e-4


def test_windows_share_a_row_only_where_attention_has_a_kernel():
    """In one row, the 32 windows of a text took 13 GB for each copy of an MPNet layer's scores."""
    for changes, rows in (({}, 1), (kit.NEWER_FAMILIES["mpnet"], 32)):
        blocks, weights = model(*SIZES[0], **changes)
        (batch,) = KernelEngine(blocks, weights.items(), 1).batching.arrange({0: [512] * 32}, 1)
        assert len(batch) == rows


@pytest.mark.parametrize("int8", [False, pytest.param(True, marks=needs_vnni)])
def test_an_answer_depends_on_neither_its_batch_nor_the_threads(int8):
    blocks, weights = model(*SIZES[2])
    weights = in_int8(weights) if int8 else weights
    one, five = (KernelEngine(blocks, weights.items(), threads) for threads in (1, 5))
    lengths = [*LENGTHS, *[500] * 4]  # more than the workspace that is kept
    alone = np.concatenate([output(one, batch_of([size])) for size in lengths], 1)
    np.testing.assert_array_equal(output(five, batch_of(lengths)), alone)
    in_turn = [outputs["logits"] for _, outputs in five.predict(batch_of([size]) for size in lengths)]
    np.testing.assert_array_equal(np.concatenate(in_turn, 1), alone)


def test_a_batch_that_is_not_finite_does_not_spoil_the_next():
    blocks, weights = model(*SIZES[1])
    weights["bert.embeddings.position_embeddings.weight"][100] = np.nan
    engine = KernelEngine(blocks, weights.items(), 1)
    before = output(engine, batch_of([20]))
    assert np.isnan(output(engine, batch_of([200]))).all()
    np.testing.assert_array_equal(output(engine, batch_of([20])), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [Target("haswell", "+sse2,+avx,+avx2,+fma"), Target("x86-64", "+sse2"), Target("skylake-avx512", "+avx512f")],
    ids=lambda target: target.name,
)
def test_the_code_for_older_cpus(target):
    if not all(this_cpu().has(feature[1:]) for feature in target.features.split(",")):
        pytest.skip("this CPU cannot run it")
    (blocks, weights), batch = model(*SIZES[1]), batch_of(LENGTHS)
    expected = forward(NumpyOps("float64"), blocks, weights, batch.inputs)["logits"]
    np.testing.assert_allclose(output(KernelEngine(blocks, weights.items(), 2, target), batch), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not this_cpu().has("avx512vnni"), reason="needs AVX-512's VNNI")
def test_int8_in_vectors_of_eight():
    """As under AVX-VNNI, whose instruction is the same in another encoding."""

    class Narrow(Target):
        lanes, tile_columns = 8, 16

    (blocks, weights), batch = model(*SIZES[1]), batch_of([3] * 20)
    narrow = KernelEngine(blocks, in_int8(weights).items(), 1, Narrow(this_cpu().name, this_cpu().features))
    errors = np.abs(output(narrow, batch) - output(KernelEngine(blocks, in_int8(weights).items(), 1), batch))
    assert np.median(errors) < 1e-4


def test_machine_code_is_reused_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiling, "machine_code", lambda *_: compiled.append(1) or b"machine code")
    llvm.initialize_native_target()
    machine = llvm.Target.from_default_triple().create_target_machine()
    assert [compiling._cached_machine_code(this_cpu(), machine) for _ in range(2)] == [b"machine code"] * 2
    assert len(compiled) == 1
    (stored,) = (tmp_path / "pipetune/kernels").iterdir()
    stored.write_bytes(stored.read_bytes()[:-1])
    assert compiling._cached_machine_code(this_cpu(), machine) == b"machine code"
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored))  # no folder can be made there
    assert compiling._cached_machine_code(this_cpu(), machine) == b"machine code"
    assert len(compiled) == 3
