"""The SDK's import paths, served lazily: nothing here imports TensorFlow until the program does."""

import importlib
import importlib.machinery
import sys

from . import flags

IPU = "tensorflow.python.ipu"

# SDK module -> {module of this package: the names that it supplies}
EXPORTS = {
    IPU: {"ops": "outlined_function"},
    f"{IPU}.config": {
        "config": "IPUConfig DeviceConnectionType StochasticRoundingBehaviour SchedulingAlgorithm",
        "device": "reset_ipu_configuration",
        "flags": "running_on_ipu_model",
    },
    f"{IPU}.utils": {"device": "reset_ipu_seed get_num_of_ipus_in_device", "flags": "running_on_ipu_model"},
    f"{IPU}.ipu_strategy": {"strategy": "IPUStrategy IPUStrategyV1"},
    f"{IPU}.ipu_outfeed_queue": {"outfeed": "IPUOutfeedQueue IPUOutfeedMode"},
    f"{IPU}.gradient_accumulation": {"options": "GradientAccumulationReductionMethod"},
    f"{IPU}.ops": {},
    f"{IPU}.ops.pipelining_ops": {
        "options": "PipelineSchedule RecomputationMode PipelineStageOptions",
        "ops": "recomputation_checkpoint",
    },
    f"{IPU}.ops.functional_ops": {"ops": "outlined_function"},
    f"{IPU}.ops.nn_ops": {"ops": "gelu"},
    f"{IPU}.ops.embedding_ops": {"ops": "embedding_lookup"},
    f"{IPU}.ops.rand_ops": {"ops": "dropout"},
    f"{IPU}.ops.cross_replica_ops": {"ops": "cross_replica_sum cross_replica_mean"},
    f"{IPU}.distributed": {"popdist": "allgather allreduce broadcast"},
    f"{IPU}.distributed.popdist_strategy": {"strategy": "PopDistStrategy"},
    "tensorflow.compiler.plugin": {},
    "tensorflow.compiler.plugin.poplar": {},
    "tensorflow.compiler.plugin.poplar.ops": {},
    "tensorflow.compiler.plugin.poplar.ops.gen_popnn_ops": {
        "ops": "popnn_group_norm_training popnn_group_norm_statistics popnn_group_norm_inference"
    },
    "keras.ipu": {
        "stages": "PipelineStage FunctionalLayerPipelineStageAssignment FunctionalNestedModelPipelineStageAssignment",
        "options": "ReplicatedMetricReductionMethod",
        "model": "__ipu__built__",
    },
    "ipu_tensorflow_addons": {},
    "ipu_tensorflow_addons.keras": {},
    "ipu_tensorflow_addons.keras.layers": {"layers": "Dropout LayerNormalization Embedding RecomputationCheckpoint"},
    "popdist": {
        "popdist": "init isPopdistEnvSet getNumInstances getInstanceIndex getNumTotalReplicas getNumLocalReplicas"
    },
    "popdist.tensorflow": {"popdist": "set_ipu_config"},
}

# What importing a package also binds in it. As in the SDK, `ipu.pipelining_ops` and its like are attributes and not
# modules of that name, and `ipu.distributed` and `popdist.tensorflow` need an import of their own.
BOUND = {
    IPU: [name for name in EXPORTS if name.startswith(f"{IPU}.") and ".distributed" not in name],
}

KERAS_NAMESPACES = ("keras", "keras.api._v2.keras")


class _SdkModules:
    """Finder and loader of the modules in EXPORTS."""

    def find_spec(self, name, path=None, target=None):
        if name == "tensorflow":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            return spec and _wrap_loader(spec, before=flags.freeze)
        if name in KERAS_NAMESPACES:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            return spec and _wrap_loader(spec, after=lambda: _offer_keras_ipu(sys.modules[name]))
        if name in EXPORTS:
            is_package = any(other.startswith(f"{name}.") for other in EXPORTS)
            return importlib.machinery.ModuleSpec(name, self, origin="poplar_standin", is_package=is_package)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def missing(name):
            raise AttributeError(f"The stand-in for the Poplar SDK has no {module.__name__}.{name}.")

        module.__getattr__ = missing
        for source, names in EXPORTS[module.__name__].items():
            supplier = importlib.import_module(f"{__package__}.{source}")
            for name in names.split():
                setattr(module, name, getattr(supplier, name))
        for name in BOUND.get(module.__name__, []):
            setattr(module, name.rpartition(".")[2], importlib.import_module(name))


def _wrap_loader(spec, before=None, after=None):
    # A search alone, as by importlib.util.find_spec, must not count as an import.
    execute = spec.loader.exec_module

    def exec_module(module):
        if before:
            before()
        execute(module)
        if after:
            after()

    spec.loader.exec_module = exec_module
    return spec


def _offer_keras_ipu(module):
    # TensorFlow and Keras import each other, so `keras.ipu` cannot be loaded until somebody asks for it.
    def lookup(name):
        if name == "ipu":
            return importlib.import_module("keras.ipu")
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(getattr(module, "_tfmw_wrapped_module", module))["__getattr__"] = lookup


def install():
    if not any(isinstance(finder, _SdkModules) for finder in sys.meta_path):
        sys.meta_path.insert(0, _SdkModules())
