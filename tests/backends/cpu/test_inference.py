"""The kernels against the plain mathematics in float64."""

import numpy as np
import pytest

from pipetune.backends.cpu.inference import CpuInference
from pipetune.backends.cpu.kernels.target import Target, this_cpu
from pipetune.backends.cpu.operations import KernelOperations
from pipetune.data_utils.batching.batches import Batching, MicroBatch, encoder_inputs
from pipetune.model.blocks import forward, parameters_of
from pipetune.model.encoder import classifier_blocks, encoder_blocks
from pipetune.model.families import read_encoder_config
from pipetune.model.numpy_ops import NumpyOps
from pipetune.model.quantised import Quantised
from pipetune.run.setup import set_up
from pipetune.tasks.text_to_text.generation import Decoder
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
    values = {
        p: 2 * random.randn(*p.shape) / p.shape[-1] ** 0.5 + (p.kind == "norm_weight") for p in parameters_of(blocks)
    }
    return blocks, {parameter.name: value.astype(np.float32) for parameter, value in values.items()}


def batch_of(lengths):
    segments = [(np.random.RandomState(size).randint(50, size=size), np.arange(size) % 2) for size in lengths]
    return MicroBatch(encoder_inputs([segments], None), *[None] * 3, sum(lengths), sum(lengths))


def kernel_engine(blocks, weights, threads, target=None):
    operations = KernelOperations("float32", target)
    return CpuInference(blocks, dict(operations.for_prediction(blocks, weights)), operations, Batching(), threads)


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
    np.testing.assert_allclose(output(kernel_engine(blocks, weights.items(), 2), batch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("activation", ["gelu_new", "relu", "silu"])
def test_other_activations(activation):
    (blocks, weights), batch = model(*SIZES[1], activation, head=False), batch_of(LENGTHS)
    expected = forward(NumpyOps("float64"), blocks, weights, batch.inputs)["hidden"]
    np.testing.assert_allclose(output(kernel_engine(blocks, weights.items(), 1), batch), expected, atol=1e-4, rtol=0)


@needs_vnni
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_int8(sizes):
    """A value on the border of two levels may round either way, so a few tokens differ by more."""
    (blocks, weights), batch = model(*sizes, head=False), batch_of([3] * 40 + LENGTHS[:4])
    expected = forward(Int8Ops("float64"), blocks, in_int8(weights), batch.inputs)["hidden"]
    errors = np.abs(output(kernel_engine(blocks, in_int8(weights).items(), 2), batch) - expected).max(2)
    assert np.median(errors) < 1e-4
    assert errors.max() < 0.2


@needs_vnni
@pytest.mark.parametrize("family", kit.NEWER_FAMILIES)
def test_int8_in_the_other_families(family):
    blocks, weights = model(*SIZES[1], head=False, **kit.NEWER_FAMILIES[family])
    weights, batch = in_int8(weights), batch_of([3] * 40)
    expected = forward(Int8Ops("float64"), blocks, weights, batch.inputs)["hidden"]
    errors = np.abs(output(kernel_engine(blocks, weights.items(), 1), batch) - expected).max(2)
    assert np.median(errors) < 1e-4


@pytest.mark.parametrize("family", kit.NEWER_FAMILIES)
def test_float32_in_the_other_families(family):
    (blocks, weights), batch = model(*SIZES[1], head=False, **kit.NEWER_FAMILIES[family]), batch_of(LENGTHS[:-1])
    expected = forward(NumpyOps("float64"), blocks, weights, batch.inputs)["hidden"]
    np.testing.assert_allclose(output(kernel_engine(blocks, weights.items(), 2), batch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("int8", [False, pytest.param(True, marks=needs_vnni)])
def test_t5_generates_by_kernels(options, tmp_path, int8):
    setup = set_up(options(**kit.text_to_text(tmp_path, flan=True)))
    blocks, weights = setup.workload.blocks, dict(setup.task.initial_weights())
    matrices = {p.name for p in parameters_of(blocks) if p.kind == "matrix" and int8}
    weights = {name: Quantised.of(value) if name in matrices else value for name, value in weights.items()}

    def plain(function, config, *inputs):
        return function(Int8Ops("float64"), weights, config, *inputs)

    plain.dtype, plain.compiles_shapes = "float32", False
    sources = [np.arange(3, 3 + length) for length in (9, 2, 5)]
    scores = []
    for runner in (kernel_engine(blocks, weights.items(), 1).runners()[0], plain):
        decoder = Decoder(runner, blocks[0].config, sources, 4)
        scores.append([decoder.step(np.full(3, token), 3)[1] for token in (0, 5, 7, 4)])
    assert np.median(np.abs(np.subtract(*scores))) < 1e-5
    np.testing.assert_allclose(*scores, atol=0.1 if int8 else 1e-4)


@pytest.mark.parametrize("int8", [False, pytest.param(True, marks=needs_vnni)])
def test_an_answer_depends_on_neither_its_batch_nor_the_threads(int8):
    blocks, weights = model(*SIZES[2])
    weights = in_int8(weights) if int8 else weights
    one, five = (kernel_engine(blocks, weights.items(), threads) for threads in (1, 5))
    lengths = [*LENGTHS, *[500] * 4]  # more than the workspace that is kept
    alone = np.concatenate([output(one, batch_of([size])) for size in lengths], 1)
    np.testing.assert_array_equal(output(five, batch_of(lengths)), alone)
    in_turn = [outputs["logits"] for _, outputs in five.predict(batch_of([size]) for size in lengths)]
    np.testing.assert_array_equal(np.concatenate(in_turn, 1), alone)


def test_a_batch_that_is_not_finite_does_not_spoil_the_next():
    blocks, weights = model(*SIZES[1])
    weights["bert.embeddings.position_embeddings.weight"][100] = np.nan
    engine = kernel_engine(blocks, weights.items(), 1)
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
    np.testing.assert_allclose(output(kernel_engine(blocks, weights.items(), 2, target), batch), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not this_cpu().has("avx512vnni"), reason="needs AVX-512's VNNI")
def test_int8_in_vectors_of_eight():
    """As under AVX-VNNI, whose instruction is the same in another encoding."""

    class Narrow(Target):
        lanes, tile_vectors = 8, 2

    (blocks, weights), batch = model(*SIZES[1]), batch_of([3] * 20)
    narrow = kernel_engine(blocks, in_int8(weights).items(), 1, Narrow(this_cpu().name, this_cpu().features))
    errors = np.abs(output(narrow, batch) - output(kernel_engine(blocks, in_int8(weights).items(), 1), batch))
    assert np.median(errors) < 1e-4
