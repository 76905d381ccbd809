"""The stand-in's outfeed queues, ops and layers."""

import pytest

# The stand-in is on the path only in the environment with TensorFlow 2.6.
kit = pytest.importorskip("standin_kit")
keras, np, tf, ipu, log = kit.keras, kit.np, kit.tf, kit.ipu, kit.log
addons = pytest.importorskip("ipu_tensorflow_addons.keras.layers")
Queue, Mode = ipu.ipu_outfeed_queue.IPUOutfeedQueue, ipu.ipu_outfeed_queue.IPUOutfeedMode
ONES = tf.ones([kit.ROWS, kit.WIDTH])


class Reporting(keras.losses.Loss):
    def __init__(self, queue):
        super().__init__()
        self.queue = queue

    def __call__(self, y_true, y_pred, sample_weight=None):
        self.queue.enqueue({"labels": y_true})
        return tf.reduce_sum(y_pred)


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("replicas", [1, 2])
def test_outfeed_axes_and_order(mode, replicas):
    queue = Queue(mode)
    kit.fit(kit.build(kit.configure(2 * replicas), [0, 1], steps=4, loss=Reporting(queue), **kit.depth(4)), 8)
    expected = kit.arrays(8)[1].reshape([-1] + [replicas] * (replicas > 1) + [kit.ROWS, kit.WIDTH])
    assert queue.dequeue()["labels"].numpy().tolist() == (expected if mode is Mode.ALL else expected[-1]).tolist()
    if mode is Mode.ALL:
        assert queue.dequeue()["labels"].shape == (0, *expected.shape[1:])
    else:
        with pytest.raises(tf.errors.FailedPreconditionError, match="empty"):
            queue.dequeue()


def test_one_enqueue_per_graph():
    queue = Queue()
    with pytest.raises(ValueError, match="already"):
        kit.run(kit.configure(), lambda x: [queue.enqueue(x), queue.enqueue(x)], ONES)


@pytest.mark.parametrize("ipus, value", [(1, ONES[0]), (2, ONES)])
def test_a_queue_keeps_its_shapes_and_replica_count(ipus, value):
    queue = Queue()
    kit.run(kit.configure(), queue.enqueue, ONES)
    with pytest.raises(tf.errors.FailedPreconditionError, match="other shapes"):
        kit.run(kit.configure(ipus), queue.enqueue, value)


def test_dequeue_and_iteration():
    queue = Queue()
    assert not queue.enqueued
    with pytest.raises(ValueError, match="Nothing"):
        queue.dequeue()
    for value in (1, 2):
        kit.run(kit.configure(), queue.enqueue, tf.constant(value))
    assert queue.enqueued and list(queue) == [1, 2]
    with pytest.raises(RuntimeError, match="ALL"):
        iter(Queue(Mode.LAST))
    with pytest.raises(RuntimeError, match="eager"), tf.Graph().as_default():
        iter(queue)


@pytest.mark.parametrize("arguments", [{"outfeed_mode": "all"}, {"device_ordinal": -1}, {"buffer_depth": 0}])
def test_bad_queue_arguments(arguments):
    with pytest.raises(ValueError):
        Queue(**arguments)


def test_last_raises_under_synthetic_data(monkeypatch):
    queue = Queue(Mode.LAST)
    kit.run(kit.configure(), queue.enqueue, ONES)
    kit.set_flags(monkeypatch, "--use_synthetic_data")
    with pytest.raises(tf.errors.FailedPreconditionError, match="Synthetic"):
        queue.dequeue()


def test_pre_compile_gives_one_zero_element_per_dequeue(monkeypatch, tmp_path):
    kit.set_flags(monkeypatch, f"--executable_cache_path={tmp_path}")
    queue = Queue()
    kit.run(kit.offline("PRE_COMPILE", 2), queue.enqueue, tf.constant(5))
    assert [queue.dequeue().numpy().tolist() for _ in range(2)] == [[[0, 0]]] * 2


def test_cross_replica_sum_and_its_gradient():
    def function(x):
        total = ipu.cross_replica_ops.cross_replica_sum(x)
        return total, tf.gradients(total, x)[0]

    assert kit.run(kit.configure(4), function, tf.constant(3.0)) == (12, 4)


def test_outlined_function(log):
    strategy, double = kit.configure(), ipu.outlined_function(unique_sharding=True)(lambda x: 2 * x)
    assert kit.run(strategy, lambda x: double(ipu.pipelining_ops.recomputation_checkpoint([x])[0]), 4) == 8
    assert log("compilation")[0]["ops"] == {"outlined_function": 1, "recomputation_checkpoint": 1}
    with pytest.raises(TypeError, match="keyword"):
        kit.run(strategy, lambda x: double(x=x), ONES)
    with pytest.raises(ValueError, match="None"):
        kit.run(strategy, lambda: double(None))
    with pytest.raises(ValueError, match="at least one tensor"):
        kit.run(strategy, lambda x: ipu.outlined_function(lambda y: None)(x), ONES)


def test_gelu_is_the_tanh_form_by_default():
    assert ipu.nn_ops.gelu(tf.constant(1.0)).numpy() == pytest.approx(0.841192, abs=1e-6)
    assert ipu.nn_ops.gelu(tf.constant(1.0), False).numpy() == pytest.approx(0.841345, abs=1e-6)


def test_dropout_follows_the_device_seed_or_its_own():
    strategy, x = kit.configure(), tf.ones([64])

    def draw(**arguments):
        return kit.run(strategy, lambda: ipu.rand_ops.dropout(x, 0.5, **arguments)).numpy().tolist()

    ipu.utils.reset_ipu_seed(1)
    first, second = draw(), draw()
    ipu.utils.reset_ipu_seed(1)
    assert draw() == first != second and set(first) == {0, 2}
    assert draw(seed=[1, 2]) == draw(seed=[1, 2]) != draw(seed=[1, 3])


def test_embedding_lookup_has_a_dense_gradient():
    table = tf.Variable([[1.0], [2.0]])
    with tf.GradientTape() as tape:
        rows = ipu.embedding_ops.embedding_lookup(table, tf.constant([[1, 1]]), serialization_factor=2)
    assert rows.numpy().tolist() == [[[2], [2]]]
    assert tape.gradient(rows, table).numpy().tolist() == [[0], [2]]


@pytest.mark.parametrize("training", [False, True])
def test_layer_norm_equals_stock_keras(training):
    x = tf.constant(kit.arrays(2)[0])
    expected = keras.layers.LayerNormalization()(x)
    np.testing.assert_allclose(addons.LayerNormalization()(x, training=training), expected, atol=1e-5)


@pytest.mark.parametrize(
    "call, error",
    [
        (lambda: ipu.rand_ops.dropout(ONES, 1.0), ValueError),
        (lambda: ipu.rand_ops.dropout(ONES, noise_shape=[1]), ValueError),
        (lambda: ipu.rand_ops.dropout(ONES, seed=tf.constant([1, 2], tf.int64)), TypeError),
        (lambda: addons.Dropout(0.1, seed=3)(ONES, training=True), ValueError),
        (lambda: ipu.embedding_ops.embedding_lookup(ONES, tf.constant([0]), 3), ValueError),
        (lambda: ipu.embedding_ops.embedding_lookup(ONES, tf.constant([0], tf.int64)), TypeError),
        (lambda: addons.Embedding(4, 2)(keras.Input([3], dtype="int32")), TypeError),
        (lambda: addons.Embedding(4, 2)(tf.constant([1])), ValueError),
        (lambda: addons.Embedding(4, 2, mask_zero=True), NotImplementedError),
        (lambda: addons.Embedding(4, 2, input_length=3), NotImplementedError),
        (lambda: addons.LayerNormalization(gamma_regularizer="l2"), NotImplementedError),
        (lambda: addons.LayerNormalization()(keras.Input([3])), ValueError),
        (lambda: addons.LayerNormalization(autocast=False)(tf.cast(ONES, tf.float16)), TypeError),
    ],
)
def test_arguments_that_ops_and_layers_refuse(call, error):
    with pytest.raises(error):
        call()
