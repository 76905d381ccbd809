"""The stand-in's imports, configuration, strategy and compile-only modes."""

import importlib

import pytest

# The stand-in is on the path only in the environment with TensorFlow 2.6.
kit = pytest.importorskip("standin_kit")
keras, np, tf, ipu, log = kit.keras, kit.np, kit.tf, kit.ipu, kit.log


def test_activation_is_lazy_and_flags_are_read_when_tensorflow_loads():
    code = """
import importlib.util, json, os, sys
found = [bool(importlib.util.find_spec(name)) for name in ("ipu_tensorflow_addons", "popdist", "tensorflow")]
early = "tensorflow" in sys.modules
os.environ["TF_POPLAR_FLAGS"] = "--executable_cache_path=in-time"
import keras, tensorflow as tf
os.environ["TF_POPLAR_FLAGS"] = "--executable_cache_path=too-late"
from poplar_standin import flags
print(json.dumps([found, early, flags.parsed(), keras.ipu.__ipu__built__, tf.keras.ipu is keras.ipu]))
"""
    assert kit.output_of(kit.python(code)) == [[True] * 3, False, {"executable_cache_path": "in-time"}, "1", True]


def test_every_listed_module_imports():
    for name, sources in importlib.import_module("poplar_standin.importer").EXPORTS.items():
        assert set(" ".join(sources.values()).split()) <= set(vars(importlib.import_module(name)))


def test_what_is_missing_fails():
    assert ipu.pipelining_ops is ipu.ops.pipelining_ops
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tensorflow.python.ipu.pipelining_ops")
    with pytest.raises(AttributeError, match="stand-in"):
        ipu.nn_ops.swish(1.0)


@pytest.mark.parametrize(
    "attributes, error, message",
    [
        ({"allow_recomputation": True}, ValueError, "no attribute"),
        ({"norms__stable": True}, ValueError, "no attribute"),
        ({"allow_recompute": 1}, TypeError, "wrong type"),
        ({"ipus": np.int64(2)}, TypeError, "wrong type"),
        ({"floating_point_behaviour__esr": True}, TypeError, "wrong type"),
        ({"matmuls": {}}, Exception, "group"),
        ({"matmuls__poplar_options": {"availableMemoryProportion": 0.2}}, TypeError, "strings"),
        ({"select_ipus": 1}, Exception, "exclude"),
        ({"device_connection__type": ipu.config.DeviceConnectionType.PRE_COMPILE}, ValueError, "version"),
        ({"device_connection__type": ipu.config.DeviceConnectionType.NEVER}, ValueError, "version"),
        ({"device_connection__version": "mk2"}, tf.errors.FailedPreconditionError, "version"),
        ({"io_tiles__place_ops_on_io_tiles": True}, ValueError, "num_io_tiles"),
        ({"ipus": 3}, tf.errors.FailedPreconditionError, "no device of 3"),
    ],
)
def test_bad_configuration(attributes, error, message):
    with pytest.raises(error, match=message):
        kit.configure(**attributes)


def test_hasattr_raises_on_a_config():
    with pytest.raises(ValueError):
        hasattr(ipu.config.IPUConfig(), "nothing")


def test_configuration_and_seed_are_logged(log):
    kit.configure(4, floating_point_behaviour__esr=ipu.config.StochasticRoundingBehaviour.from_bool(True))
    ipu.utils.reset_ipu_seed(7)
    assert log("configure")[0]["config"]["floating_point_behaviour.esr"] == "ON"
    assert (log("configure")[0]["ipus"], log("seed")[0]["seed"]) == ([4], 7)


def test_without_hardware_only_the_emulator_works(monkeypatch):
    monkeypatch.setenv("POPLAR_STANDIN_IPUS", "0")
    with pytest.raises(tf.errors.InvalidArgumentError, match="no IPU"):
        kit.configure()
    kit.set_flags(monkeypatch, "--use_ipu_model")
    assert kit.run(kit.configure(), tf.square, tf.constant(3.0)) == 9


def test_limits_of_the_emulator(monkeypatch, tmp_path):
    kit.set_flags(monkeypatch, f"--use_ipu_model --executable_cache_path={tmp_path}")
    with pytest.raises(Exception, match="auto_select_ipus only"):
        kit.configure([], select_ipus=0)
    with pytest.raises(Exception, match="several processes"):
        kit.configure(experimental__multi_replica_distribution__process_count=2)
    kit.run(kit.configure(), tf.square, tf.constant(3.0))
    assert not list(tmp_path.glob("*.poplar_exec"))


def test_only_a_different_configuration_discards_executables(log):
    model = kit.build(kit.configure())
    for recompute, compilations in [(False, 1), (False, 1), (True, 2)]:
        kit.configure(allow_recompute=recompute)
        model.predict(kit.data(1))
        assert len(log("compilation")) == compilations


def test_three_stages_occupy_four_ipus(log):
    kit.build(kit.configure(8), [0, 1, 2], steps=3).predict(kit.data(6))
    assert log("compilation")[0]["replicas"] == 2
    with pytest.raises(ValueError, match="needs 3 IPUs"):
        kit.build(kit.configure(2), [0, 1, 2], steps=3).predict(kit.data(6))
    with pytest.raises(tf.errors.InternalError, match="exactly"):
        kit.build(kit.offline("NEVER", 6), [0, 1, 2], steps=3).predict(kit.data(6))


def test_pre_compile_needs_a_cache_at_the_first_compilation():
    model = kit.build(kit.offline("PRE_COMPILE"))
    with pytest.raises(tf.errors.FailedPreconditionError, match="executable_cache_path"):
        kit.fit(model, 1)


def test_never_compiles_and_does_not_execute(log):
    with pytest.raises(tf.errors.InvalidArgumentError, match="compilation only"):
        kit.fit(kit.build(kit.offline("NEVER")), 1)
    assert len(log("compilation")) == 1


def test_pre_compile_gives_zeros_and_fills_the_cache_for_the_real_run(monkeypatch, tmp_path, log):
    kit.set_flags(monkeypatch, f"--executable_cache_path={tmp_path}")
    model = kit.build(kit.offline("PRE_COMPILE", 2), [0, 1], steps=4, **kit.depth(4))
    rows = model.predict(kit.data(8))
    assert rows.shape == (2 * kit.ROWS, kit.WIDTH) and not rows.any()  # One element for each of two executions.
    assert model.get_weights()[0].any()
    assert kit.fit(model, 8, epochs=2).history["loss"] == [0, 0]
    assert not any(weight.any() for weight in model.get_weights())

    model = kit.build(kit.configure(2), [0, 1], steps=4, **kit.depth(4))
    kit.fit(model, 4)
    model.predict(kit.data(4))
    assert [line["cached"] for line in log("compilation")] == [False, False, True, True]
    assert len(list(tmp_path.glob("*.poplar_exec"))) == 2


def test_the_hash_follows_constants_shapes_and_steps(log):
    strategy = kit.configure()
    for size, factor in [(2, 1.0), (2, 1.0), (2, 2.0), (3, 1.0), (500, 1.0), (500, 2.0)]:
        constant = tf.fill([size], factor)
        kit.run(strategy, constant.__mul__, tf.random.normal([size]))
    for steps in (1, 2):
        kit.build(strategy, steps=steps).predict(kit.data(2))
    hashes = [line["hash"] for line in log("compilation")]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 7


def test_only_a_model_constructed_in_scope_is_extended():
    strategy = kit.configure(2)
    assert strategy.num_replicas_in_sync == 1
    assert not hasattr(kit.chain([kit.dense(1)]), "set_pipelining_options")
    assert hasattr(kit.build(strategy), "set_pipelining_options")


def test_run_needs_a_tf_function_and_no_float64():
    strategy = kit.configure()
    with pytest.raises(ValueError, match=r"tf\.function"):
        strategy.run(lambda: 1)
    with pytest.raises(TypeError, match="float64"):
        kit.run(strategy, tf.square, tf.constant(1, tf.float64))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: tf.cast(tf.cast(x, tf.bfloat16), tf.float32), "bfloat16"),
        (lambda x: tf.cast(tf.cast(x, tf.float64), tf.float32), "float64"),
        (lambda x: tf.boolean_mask(x, x > 0), "depends on the data"),
        (lambda x: tf.range(x[0]), "depends on the data"),
        (lambda x: x[: x[0]], "depends on the data"),
        (lambda x: tf.numpy_function(abs, [x], tf.int32), "runs Python"),
    ],
)
def test_what_an_ipu_cannot_compile(function, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        kit.run(kit.configure(), function, tf.constant([1, 2]))
