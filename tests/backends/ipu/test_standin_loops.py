"""The stand-in's fit, evaluate and predict: their rules, and their results against plain TensorFlow."""

import importlib

import pytest

# The stand-in is on the path only in the environment with TensorFlow 2.6.
kit = pytest.importorskip("standin_kit")
keras, np, tf, ipu, log = kit.keras, kit.np, kit.tf, kit.ipu, kit.log


@pytest.mark.parametrize(
    "stages, replicas, depth, reduction",
    [
        (None, 1, 1, "sum"),
        (None, 2, 1, "mean"),
        (None, 2, 2, "sum"),
        (None, 1, 3, "running_mean"),
        ([0, 1], 1, 4, "sum"),
        ([0, 1], 2, 4, "mean"),
    ],
)
def test_training_equals_plain_tensorflow(stages, replicas, depth, reduction):
    options = {"gradient_accumulation_reduction_method": reduction, **kit.depth(depth)}
    model = kit.build(kit.configure(replicas * len(stages or "a")), stages, steps=2 * depth, **options)
    kit.fit(model, 4 * depth * replicas)
    factor = 1 if reduction == "sum" else 1 / depth
    kit.assert_weights(model.get_weights(), kit.plain_weights(4 * depth * replicas, depth * replicas, factor))


def test_replicas_drift_apart_without_the_sum():
    model = kit.build(kit.configure(2))
    model.optimizer.gradient_aggregator = list
    kit.fit(model, 6)
    alone = kit.build(kit.configure(1))
    alone.fit(kit.data(6).shard(2, 0), verbose=0)
    kit.assert_weights(model.get_weights(), alone.get_weights())


@pytest.mark.parametrize("depth", [1, 2])
def test_transformers_see_dense_gradients_summed_over_steps_and_replicas(depth):
    queue = ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def spy(pairs):
        assert isinstance(pairs[0][0], tf.Tensor)
        queue.enqueue(pairs[0][0])
        return pairs

    def optimizer():
        result = tf.keras.optimizers.SGD()
        result.gradient_transformers = [spy]
        return result

    options = {"layers": lambda: [keras.layers.Embedding(2, 1)], "loss": lambda y, out: tf.reduce_sum(out)}
    model = kit.build(kit.configure(2), steps=depth, optimizer=optimizer, **options, **kit.depth(depth))
    model.fit(kit.data(2 * depth).map(lambda x, y: (tf.zeros_like(x), y)), verbose=0)
    assert queue.dequeue().numpy().tolist() == [[[[2 * depth * kit.ROWS * kit.WIDTH], [0]]] * 2]


@pytest.mark.parametrize(
    "choice, expected", [(None, tf.float16), (tf.float32, tf.float32), (lambda v: "float", tf.float32)]
)
def test_the_optimizer_gets_the_accumulators_dtype(choice, expected):
    seen = []
    options = {"layers": lambda: [keras.layers.Dense(kit.WIDTH, dtype="float16")], "dtype": choice}
    model = kit.build(kit.configure(), steps=2, **options, **kit.depth(2))
    model.optimizer.gradient_transformers = [
        lambda ps: [(seen.append(g.dtype) or tf.cast(g, v.dtype), v) for g, v in ps]
    ]
    kit.fit(model, 2)
    assert seen == [expected] * 2


def test_predict_keeps_the_order_and_drops_what_replicas_cannot_share():
    model = kit.build(kit.configure(4), [0, 1], steps=2)
    expected = np.concatenate([model(x) for x in kit.arrays(9)[0][:8]])
    np.testing.assert_allclose(model.predict(kit.data(9)), expected, atol=1e-6)


@pytest.mark.parametrize("stages, method, pick", [(None, "NONE", 1), (None, "MEAN", slice(2)), ([0, 0, 1], "MEAN", 1)])
def test_metrics_are_the_last_replicas_unless_reduced_without_a_pipeline(stages, method, pick):
    model = kit.build(kit.configure(4 if stages else 2), stages, steps=2)
    model.set_replication_options(method)
    losses = np.reshape([np.mean((model(x) - y) ** 2) for x, y in kit.data(8)], [4, 2])
    assert model.evaluate(kit.data(8), verbose=0) == pytest.approx(losses[:, pick].mean(), rel=1e-5)


@pytest.mark.parametrize("asynchronous, expected", [(False, [1, 3]), (True, [0, 1, 2, 3])])
def test_batch_callbacks_and_stop_training(asynchronous, expected):
    model, seen = kit.build(kit.configure(), steps=2), []
    model.set_asynchronous_callbacks(asynchronous)

    def end(step, logs):
        seen.append(step)
        model.stop_training = step == 3

    history = kit.fit(model, 8, epochs=2, callbacks=[keras.callbacks.LambdaCallback(on_batch_end=end)])
    assert (seen, history.epoch, model.optimizer.iterations.numpy()) == (expected, [0], 4)


def test_what_compiles_again(log):
    model = kit.build(kit.configure(2), [0, 1], steps=4, **kit.depth(4))
    validate = keras.callbacks.LambdaCallback(on_batch_end=lambda step, logs: model.predict(kit.data(8)))
    kit.fit(model, 8, callbacks=[validate], validation_data=kit.data(4))
    kit.assert_weights(model.get_weights(), kit.plain_weights(8, 4, 1))
    model.predict(kit.data(2))
    model.predict(kit.data(4))
    with model.distribute_strategy.scope():
        model.compile("sgd", "mse", steps_per_execution=4)
    model.predict(kit.data(4))
    expected = [("train", 4), ("predict", 4), ("evaluate", 4), ("predict", 2), ("predict", 4), ("predict", 4)]
    assert [(line["kind"], line["depth"]) for line in log("compilation")] == expected


def test_an_assignment_between_executions_reaches_every_replica():
    model = kit.build(kit.configure(2))
    assert model.predict(kit.data(2)).all()
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    assert not model.predict(kit.data(2)).any()


@pytest.mark.parametrize("call", ["fit", "evaluate", "predict"])
def test_data_that_is_refused(call):
    method = getattr(kit.build(kit.configure(2), steps=2), call)
    for source, arguments, message in [
        (kit.data(4).unbatch().batch(2), {"steps_per_epoch" if call == "fit" else "steps": 4}, "not static"),
        ((pair for pair in zip(*kit.arrays(4))), {}, "generator"),
        (np.zeros([5, kit.WIDTH]), {"batch_size": 2}, "partial batch"),
        (kit.data(4).repeat(), {}, "infinite"),
        (kit.data(4).filter(lambda x, y: True), {}, "unknown"),
        (kit.data(6), {}, "not a multiple"),
        (kit.data(1), {}, "leave none"),
        (kit.data(2), {"steps_per_epoch" if call == "fit" else "steps": 8}, "fewer"),
    ]:
        with pytest.raises(ValueError, match=message):
            method(source, verbose=0, **arguments)


def test_data_that_runs_out_on_the_device():
    with pytest.raises(tf.errors.OutOfRangeError):
        kit.build(kit.configure(2), steps=2).predict(kit.data(2), steps=4)


def test_float64_data_is_cast_down():
    assert kit.build(kit.configure()).predict(np.ones([4, kit.WIDTH]), batch_size=2).dtype == np.float32


@pytest.mark.parametrize("steps, batches", [(3, 3), (4, 3)])
def test_an_execution_holds_whole_updates_even_when_lowered(steps, batches):
    with pytest.raises(RuntimeError, match="not a multiple of 2"):
        kit.fit(kit.build(kit.configure(), steps=steps, **kit.depth(2)), batches)


def test_no_eager_running():
    model = kit.build(kit.configure())
    model.run_eagerly = True
    with pytest.raises(RuntimeError, match="eagerly"):
        kit.fit(model, 1)


@pytest.mark.parametrize(
    "name, call, stages",
    [
        ("train_step", "fit", None),
        ("make_train_function", "fit", None),
        ("make_test_function", "evaluate", None),
        ("make_predict_function", "predict", None),
        ("test_step", "evaluate", [0, 1]),
        ("predict_step", "predict", [0, 1]),
        ("call", "predict", [0, 1]),
    ],
)
def test_overrides_are_refused(name, call, stages):
    base = keras.engine.functional.Functional
    model_class = type("Custom", (base,), {name: lambda self, inputs: getattr(base, name)(self, inputs)})
    model = kit.build(kit.configure(2), stages, steps=2, model_class=model_class)
    with pytest.raises(RuntimeError, match=f"overrides {name}"):
        getattr(model, call)(kit.data(4), verbose=0)


def test_an_accumulating_optimizer_may_not_override_minimize():
    optimizer = type("Custom", (tf.keras.optimizers.SGD,), {"minimize": lambda self: None})
    with pytest.raises(ValueError, match="minimize"):
        kit.fit(kit.build(kit.configure(), steps=2, optimizer=optimizer, **kit.depth(2)), 2)


def test_every_trainable_weight_needs_a_gradient():
    model = kit.build(kit.configure(), layers=lambda: [kit.dense(1), tf.stop_gradient, kit.dense(2)])
    with pytest.raises(ValueError, match="None"):
        kit.fit(model, 1)


def test_popdist_makes_keras_divide_by_the_replicas(monkeypatch):
    monkeypatch.setenv("POPLAR_STANDIN_REPLICAS", "2")
    config = ipu.config.IPUConfig()
    importlib.import_module("popdist.tensorflow").set_ipu_config(config, ipus_per_replica=2)
    config.configure_ipu_system()
    strategy = importlib.import_module("tensorflow.python.ipu.distributed.popdist_strategy").PopDistStrategy()
    model = kit.build(strategy, [0, 1], steps=4, **kit.depth(4))
    kit.fit(model, 16)
    assert strategy.num_replicas_in_sync == 2
    with strategy.scope():
        assert keras.Input([1], batch_size=4).shape[0] == 2
    kit.assert_weights(model.get_weights(), kit.plain_weights(16, 8, 1 / 2))
    assert len(model.predict(kit.data(8))) == 8 * kit.ROWS


def test_two_instances_start_from_the_firsts_weights_and_sum_their_gradients(tmp_path):
    code = """
import json, popdist, popdist.tensorflow, standin_kit as kit
from tensorflow.python.ipu import distributed
from tensorflow.python.ipu.distributed.popdist_strategy import PopDistStrategy
index, config = popdist.getInstanceIndex(), kit.ipu.config.IPUConfig()
popdist.tensorflow.set_ipu_config(config, ipus_per_replica=1)
config.configure_ipu_system()
layers = lambda: [kit.dense(1 + 5 * index), kit.dense(2)]
model = kit.build(PopDistStrategy(), steps=2, layers=layers, **kit.depth(2))
model.fit(kit.data(16).shard(2, index), verbose=0)
print(json.dumps([distributed.allgather(index).numpy().tolist(), [w.tolist() for w in model.get_weights()]]))
"""
    launch = {"POPLAR_STANDIN_REPLICAS": "4", "POPLAR_STANDIN_INSTANCES": "2", "POPLAR_STANDIN_EXCHANGE": str(tmp_path)}
    for process in [kit.python(code, POPLAR_STANDIN_INSTANCE=index, **launch) for index in "01"]:
        indices, weights = kit.output_of(process)
        assert indices == [0, 1]
        kit.assert_weights(weights, kit.plain_weights(16, 8, 1 / 4))


def test_sample_weights_reach_the_last_stage_and_a_summed_loss_is_not_divided():
    loss = keras.losses.MeanSquaredError(reduction="sum")
    model = kit.build(kit.configure(4), [0, 1], steps=4, loss=loss, **kit.depth(4))
    weighted = kit.data(8).map(lambda x, y: (x, y, tf.fill([kit.ROWS], 0.25 / kit.ROWS)))
    model.fit(weighted, verbose=0)
    kit.assert_weights(model.get_weights(), kit.plain_weights(8, 8, 0.25))
