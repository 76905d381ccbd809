"""Traces one replica's computation, checks that an IPU could compile it, and fingerprints it.

What involves other replicas or the host (a cross-replica sum, an outfeed) is traced as a marked identity, to which
`executable` gives its meaning once it has laid the replicas side by side.
"""

import collections
import hashlib

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.framework import func_graph

from . import NotModelled, device, events

_MARK = "_poplar_standin"
_NO_DEVICE_TYPE = (tf.float64, tf.bfloat16, tf.complex64, tf.complex128)
_HOST_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_DATA_DEPENDENT_SHAPE = {"Where", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition", "SegmentSum"}
_SHAPE_QUERIES = {"Shape", "ShapeN", "Size", "Rank", "VariableShape"}
# Op -> the inputs whose values decide the shape of its output.
_SHAPE_INPUTS = {
    "BroadcastTo": [1],
    "Fill": [0],
    "OneHot": [1],
    "Pad": [1],
    "Range": [0, 1, 2],
    "Reshape": [1],
    "Slice": [2],
    "StridedSlice": [1, 2, 3],
    "Tile": [1],
    "TopKV2": [1],
    "UnsortedSegmentSum": [2],
}
# These carry counters and names that differ from run to run and do not reach an executable.
_INCIDENTAL_ATTRS = {"token", "shared_name", "seed", "seed2"}

_active = []


class Trace:
    """One replica's graph, with the IPU ops that it uses and the outfeed queues that it fills."""

    def __init__(self, strategy, function, specs):
        self.uses = []
        self.queues = []
        _active.append(self)
        try:
            with tf.distribute.ReplicaContext(strategy, replica_id_in_sync_group=0):
                self.graph = func_graph.func_graph_from_py_func("ipu", function, None, None, signature=list(specs))
        finally:
            _active.pop()
        for tensor in self.graph.external_captures:
            if _is_symbolic(tensor):
                raise NotModelled(f"{tensor.name} comes from another graph, such as the forward pass of an update.")
        _check_ops(self.graph)
        _check_shapes(self.graph)

    def fingerprint(self):
        return [_fingerprint(self.graph), self.uses]


def _is_symbolic(tensor):
    return not isinstance(tensor, tf.__internal__.EagerTensor)


def current():
    """The trace in progress, or None on the host."""
    return _active[-1] if _active and not tf.executing_eagerly() else None


def note(name, **arguments):
    """Record the use of an IPU op. Building a Keras model calls its layers too, which does not count."""
    if current():
        current().uses.append({"name": name, **arguments})
        events.record("op", name=name, **arguments)


def count_uses(traces):
    return dict(collections.Counter(use["name"] for trace in traces for use in trace.uses))


def mark(op, meaning):
    op._set_attr(_MARK, attr_value_pb2.AttrValue(s=meaning.encode()))


def meaning_of(op):
    attrs = op.node_def.attr
    return attrs[_MARK].s.decode() if _MARK in attrs else None


def _called_graphs(op):
    for _, attr in sorted(op.node_def.attr.items()):
        for function in [attr.func] if attr.HasField("func") else attr.list.func:
            yield op.graph._get_function(function.name).graph


def _check_ops(graph, nested=False):
    for op in graph.get_operations():
        meaning = meaning_of(op)
        if nested and meaning not in (None, "seed"):
            raise NotModelled(f"'{meaning}' inside tf.cond, a loop or a nested tf.function ({op.name}).")
        if op.type in _HOST_OPS and meaning != "seed":
            raise device.status("InvalidArgument", f"{op.name} runs Python, which an IPU cannot.")
        if op.type in _DATA_DEPENDENT_SHAPE:
            raise device.status("InvalidArgument", f"The shape of {op.name} ({op.type}) depends on the data.")
        for tensor in op.outputs:
            if tensor.dtype in _NO_DEVICE_TYPE:
                raise device.status("InvalidArgument", f"{tensor.name} is {tensor.dtype.name}, which an IPU lacks.")
        for called in _called_graphs(op):
            _check_ops(called, nested=True)


def _check_shapes(graph):
    # An unknown shape alone proves nothing: XLA works out many that TensorFlow's inference leaves open.
    from_data = set()
    for op in graph.get_operations():
        deciding = [op.inputs[index].op for index in _SHAPE_INPUTS.get(op.type, [])]
        picks_one = op.type == "StridedSlice" and op.get_attr("shrink_axis_mask")
        if from_data.intersection(deciding) and not picks_one and not op.outputs[0].shape.is_fully_defined():
            raise device.status("InvalidArgument", f"The shape of {op.name} ({op.type}) depends on the data.")
        if op.type == "Placeholder" or (op.type not in _SHAPE_QUERIES and any(t.op in from_data for t in op.inputs)):
            from_data.add(op)


def _fingerprint(graph):
    """A digest of what the graph computes: ops are known by their type, attributes and inputs, never by name."""
    leaves = {tensor.op: index for index, tensor in enumerate(graph.inputs)}
    captured = {inner.op: outer for outer, inner in graph.captures if not _is_symbolic(outer)}
    digests = {}

    def digest(op):
        if op not in digests:
            parts = [op.type, meaning_of(op), leaves.get(op), [(digest(t.op), t.value_index) for t in op.inputs]]
            for name, attr in sorted(op.node_def.attr.items()):
                is_function = attr.HasField("func") or attr.list.func
                if not (name.startswith("_") or name in _INCIDENTAL_ATTRS or is_function):
                    parts.append((name, attr.SerializeToString(deterministic=True)))
            parts += [_fingerprint(called) for called in _called_graphs(op)]
            if op in captured and captured[op].dtype == tf.resource:
                parts.append(variable_layout(captured[op]))
            elif op in captured:  # A large constant is captured and not inlined, yet is compiled in all the same.
                parts.append(captured[op].numpy().tobytes())
            digests[op] = hashlib.sha256(repr(parts).encode()).hexdigest()
        return digests[op]

    everything = sorted(digest(op) for op in graph.get_operations() if op.type != "NoOp")
    outputs = [(digest(tensor.op), tensor.value_index) for tensor in graph.outputs]
    return hashlib.sha256(repr([everything, outputs]).encode()).hexdigest()


def variable_layout(handle):
    """The dtype and shape of the variable behind an eager handle."""
    layout = handle._handle_data.shape_and_type[0]
    return tf.as_dtype(layout.dtype), tf.TensorShape(layout.shape).as_list()
