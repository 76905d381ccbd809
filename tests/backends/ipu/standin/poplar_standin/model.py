"""The methods that a Functional model gains when it is constructed in an IPU strategy's scope."""

import functools

import tensorflow as tf
from keras.engine import base_layer, functional, node, sequential

from . import NotModelled, options, stages
from .loops import Loops

__ipu__built__ = "1"


class _Settings:
    """Kept apart from the model, which would track and wrap every list and dict among its attributes."""

    def __init__(self):
        self.pipeline = None
        self.pipeline_count = self.accumulation_count = self.device_mapping = None
        self.pipeline_keywords, self.accumulation_keywords = {}, {}
        self.reduction = options.GradientAccumulationReductionMethod.SUM
        self.metric_reduction = options.ReplicatedMetricReductionMethod.NONE
        self.asynchronous = False
        self.programs = {}

    @property
    def mapping(self):
        if self.pipeline is None:
            return [0]
        return list(self.device_mapping or range(self.pipeline.stage_count))


class _Extension(Loops, functional.Functional):
    def _reset_compile_cache(self):
        self._ipu.programs.clear()
        super()._reset_compile_cache()

    def get_pipeline_stage_assignment(self):
        pipeline = self._ipu.pipeline
        return list(pipeline.assignments) if pipeline else stages.new_assignments(self)

    def set_pipeline_stage_assignment(self, pipeline_stage_assignment):
        self._ipu.pipeline = stages.Pipeline(self, pipeline_stage_assignment)
        self._ipu.programs.clear()

    def reset_pipeline_stage_assignment(self):
        self._ipu.pipeline = None
        self._ipu.programs.clear()

    def print_pipeline_stage_assignment_summary(self, line_length=None, print_fn=None):
        def lines(assignments):
            for each in assignments:
                if each.is_nested_model:
                    yield from lines(each.pipeline_stage_assignments)
                else:
                    sources = ", ".join(layer.name for layer in each.inbound_layers)
                    yield f"stage {each.pipeline_stage}: {each.layer.name} ({each.node_index}) from {sources}"

        for line in [f"Stages of {self.name}", *lines(self.get_pipeline_stage_assignment())]:
            (print_fn or print)(line[: line_length or 89])

    def set_pipelining_options(
        self,
        gradient_accumulation_steps_per_replica=None,
        device_mapping=None,
        accumulate_outfeed=None,
        gradient_accumulation_reduction_method="sum",
        **pipelining_kwargs,
    ):
        settings, count = self._ipu, gradient_accumulation_steps_per_replica
        settings.reduction = options.GradientAccumulationReductionMethod.parse(gradient_accumulation_reduction_method)
        options.check_setter(count, pipelining_kwargs, options.REFUSED_FOR_PIPELINE)
        if accumulate_outfeed:
            raise NotModelled("accumulate_outfeed.")
        if device_mapping is not None:
            if not isinstance(device_mapping, list) or not all(isinstance(ipu, int) for ipu in device_mapping):
                raise ValueError(f"device_mapping is a list of Python ints, not {device_mapping!r}.")
            settings.device_mapping = device_mapping
        settings.pipeline_count = count or settings.pipeline_count
        settings.pipeline_keywords = pipelining_kwargs
        settings.programs.clear()

    def set_gradient_accumulation_options(
        self,
        gradient_accumulation_steps_per_replica=None,
        gradient_accumulation_reduction_method="sum",
        use_v2_gradient_accumulation_optimizer=False,
        **gradient_accumulation_optimizer_kwargs,
    ):
        settings, count = self._ipu, gradient_accumulation_steps_per_replica
        settings.reduction = options.GradientAccumulationReductionMethod.parse(gradient_accumulation_reduction_method)
        options.check_setter(count, gradient_accumulation_optimizer_kwargs, options.REFUSED_FOR_ACCUMULATION)
        if use_v2_gradient_accumulation_optimizer:
            raise NotModelled("use_v2_gradient_accumulation_optimizer.")
        settings.accumulation_count = count or settings.accumulation_count
        settings.accumulation_keywords = gradient_accumulation_optimizer_kwargs
        settings.programs.clear()

    def set_replication_options(self, replicated_metric_reduction_method="NONE"):
        self._ipu.metric_reduction = options.ReplicatedMetricReductionMethod.parse(replicated_metric_reduction_method)

    def set_asynchronous_callbacks(self, asynchronous=False):
        self._ipu.asynchronous = asynchronous


def _extend(model, *args, **kwargs):
    in_scope = getattr(tf.distribute.get_strategy(), "_extends_keras", False)
    # Model.__new__ makes a first call that initialises nothing.
    if not in_scope or kwargs.get("skip_init") or isinstance(model, (_Extension, sequential.Sequential)):
        return
    own = type(model)
    # A subclass stays in front, so that its super().fit() reaches the IPU's.
    bases = (_Extension,) if own is functional.Functional else (own, _Extension)
    object.__setattr__(model, "_ipu", _Settings())
    object.__setattr__(model, "__class__", type(own.__name__, bases, {}))
    if any(stages.scoped_stage(each) is not None for each in stages.nodes_in_order(model)):
        model.set_pipeline_stage_assignment(stages.new_assignments(model, stages.scoped_stage))


def _note_stage(instance, *args, **kwargs):
    if stages.PipelineStage.current is not None:
        object.__setattr__(instance, "_pipeline_stage", stages.PipelineStage.current)


def _after_init(cls, action):
    original = cls.__init__

    @functools.wraps(original)
    def __init__(self, *args, **kwargs):
        original(self, *args, **kwargs)
        action(self, *args, **kwargs)

    cls.__init__ = __init__


def extend_keras():
    """Add to stock Keras the three hooks that Graphcore's fork has. Outside an IPU scope they do nothing."""
    _after_init(functional.Functional, _extend)
    _after_init(base_layer.Layer, _note_stage)
    _after_init(node.Node, _note_stage)
