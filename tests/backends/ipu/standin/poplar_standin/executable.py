"""Runs traces on all local replicas at once, each replica with its own copy of the variables.

Separate copies matter: a missing cross-replica sum must make the replicas drift apart, as it would on IPUs.
"""

import contextlib

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from . import device, events, popdist, tracing


def _read(handle):
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tracing.variable_layout(handle)[0])


def _write(handle, value):
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def variables_of(trace):
    return [handle for handle in trace.graph.external_captures if handle.dtype == tf.resource]


def _written_by(trace):
    graph = trace.graph
    read_only = {graph.inputs[i].op for i in auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)}
    return [outer for outer, inner in graph.captures if outer.dtype == tf.resource and inner.op not in read_only]


def _sum_over_instances(value):
    return np.asarray(popdist.exchange(value).sum(axis=0, dtype=value.dtype))


def _collective(meaning, values):
    if meaning == "gather":
        return tf.stack(values)
    total = tf.add_n(values)
    if popdist.getNumInstances() > 1:
        total = tf.ensure_shape(tf.numpy_function(_sum_over_instances, [total], total.dtype), total.shape)
    if meaning == "mean":
        total = tf.cast(total / (len(values) * popdist.getNumInstances()), total.dtype)
    return total


class Executable:
    """What the SDK would compile as one program: a step, and perhaps a weight update."""

    _resident = None  # The executable whose variables are on the device.

    def __init__(self, kind, traces, replicas, identity=None, **details):
        self.kind, self.replicas = kind, replicas
        self._traces = traces
        self._generation = device.state.generation
        self._functions = {}
        self._handles = {id(handle): handle for trace in traces for handle in variables_of(trace)}
        self._copies = {}
        self._left_on_host = {}
        identity = [[trace.fingerprint() for trace in traces], replicas, identity]
        self.hash = device.compile_graph(kind, identity, replicas=replicas, ops=tracing.count_uses(traces), **details)

    @property
    def stale(self):
        return self._generation != device.state.generation

    @contextlib.contextmanager
    def execution(self):
        """One call from the host. Under PRE_COMPILE the body must not step: the results are already zeros."""
        device.check_can_execute()
        for trace in self._traces:
            for queue, specs in trace.queues:
                queue._connect(specs, self.replicas)
        events.record("execution", kind=self.kind, hash=self.hash)
        if device.pre_compiling():
            for handle in (handle for trace in self._traces for handle in _written_by(trace)):
                _write(handle, tf.zeros_like(_read(handle)))
        elif self.replicas > 1:
            self._load_copies()
        Executable._resident = self
        yield
        if self.replicas > 1:
            self._left_on_host = {key: _read(handle).numpy().tobytes() for key, handle in self._handles.items()}

    def _load_copies(self):
        # The host sees the first replica's values. All replicas start again from those when the host has assigned
        # to a variable, or when another executable has had the device in between.
        for key, handle in self._handles.items():
            value = _read(handle)
            if key not in self._copies:
                self._copies[key] = [ResourceVariable(value) for _ in range(self.replicas - 1)]
            elif Executable._resident is not self or self._left_on_host.get(key) != value.numpy().tobytes():
                for copy in self._copies[key]:
                    _write(copy.handle, value)

    def step(self, trace, inputs):
        """Run a trace on one list of tensors per replica, and return one list of tensors per replica."""
        if trace not in self._functions:
            traced = tf.function(lambda inputs: self._side_by_side(trace, inputs), autograph=False)
            self._functions[trace] = traced.get_concrete_function(inputs)
        outputs, fed = self._functions[trace](inputs)
        for (queue, _), per_replica in zip(trace.queues, fed):
            queue._push(per_replica)
        return outputs

    def _side_by_side(self, trace, inputs):
        """Copy each op of the trace once per replica into the current graph, and join the copies at the marks."""
        source, target = trace.graph, tf.compat.v1.get_default_graph()
        for function in source._functions.values():
            function.add_to_graph(target)
        made = {}  # Op of the trace -> its outputs on each replica.
        for index, placeholder in enumerate(source.inputs[: len(inputs[0])]):
            made[placeholder.op] = [[tensors[index]] for tensors in inputs]
        for outer, inner in source.captures:
            others = [copy.handle for copy in self._copies.get(id(outer), [])] or [outer] * (self.replicas - 1)
            made[inner.op] = [[target.capture(tensor)] for tensor in [outer, *others]]
        fed = {}

        def on_replicas(tensors):
            return [[emit(t.op)[replica][t.value_index] for t in tensors] for replica in range(self.replicas)]

        def emit(op):
            if op not in made:
                operands, meaning = on_replicas(op.inputs), tracing.meaning_of(op)
                if meaning in ("sum", "mean", "gather"):
                    made[op] = [[_collective(meaning, [each[0] for each in operands])]] * self.replicas
                elif meaning and meaning.startswith("outfeed"):
                    made[op] = fed[int(meaning.split()[1])] = operands
                else:
                    # Control edges are left out, as tf.function orders stateful ops again by when they were made.
                    attrs = {name: attr for name, attr in op.node_def.attr.items() if name != "_class"}
                    dtypes = [tensor.dtype for tensor in op.outputs]
                    made[op] = [
                        target._create_op_internal(op.type, each, dtypes, name=op.name, attrs=attrs).outputs
                        for each in operands
                    ]
            return made[op]

        for op in source.get_operations():
            if op.type != "NoOp":
                emit(op)
        return on_replicas(source.outputs), [fed[index] for index in range(len(trace.queues))]
