"""IPUOutfeedQueue."""

import enum

import numpy as np
import tensorflow as tf

from . import NotModelled, device, flags, tracing


class IPUOutfeedMode(enum.Enum):
    ALL = "all"
    LAST = "get_last"


class IPUOutfeedQueue:
    def __init__(self, outfeed_mode=None, device_ordinal=None, buffer_depth=3, optimise_latency=False):
        self._mode = outfeed_mode or IPUOutfeedMode.ALL
        if not isinstance(self._mode, IPUOutfeedMode):
            raise ValueError(f"outfeed_mode is a member of IPUOutfeedMode, not {outfeed_mode!r}.")
        if device_ordinal is not None and (not isinstance(device_ordinal, int) or device_ordinal < 0):
            raise ValueError("device_ordinal is an integer from 0 up.")
        if buffer_depth < 1:
            raise ValueError("buffer_depth is at least 1.")
        self._graphs = set()
        self._structure = None  # Of the latest enqueue, with a TensorSpec for each tensor.
        self._connection = None  # Specs and replica count, from the first execution on.
        self._elements = []

    @property
    def enqueued(self):
        return tf.compat.v1.get_default_graph() in self._graphs

    def enqueue(self, tensors):
        if self.enqueued:
            raise ValueError("This graph already enqueues to this outfeed queue.")
        trace = tracing.current()
        if trace is None:
            raise NotModelled("An outfeed is enqueued outside a computation on the IPU.")
        flat = [tf.convert_to_tensor(tensor) for tensor in tf.nest.flatten(tensors)]
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in flat]
        if not all(spec.shape.is_fully_defined() for spec in specs):
            raise device.status("InvalidArgument", f"An outfeed needs static shapes, unlike {specs}.")
        self._structure = tf.nest.pack_sequence_as(tensors, specs)

        op = tf.identity_n(flat)[0].op
        tracing.mark(op, f"outfeed {len(trace.queues)}")
        tracing.note("outfeed", mode=self._mode)
        trace.queues.append((self, specs))
        # The enqueue counts for each enclosing graph. The outermost is the one that eager code sees.
        graph = op.graph
        while graph is not None:
            self._graphs.add(graph)
            graph = getattr(graph, "outer_graph", None)
        return op

    def _connect(self, specs, replicas):
        if self._connection not in (None, (specs, replicas)):
            raise device.status(
                "FailedPrecondition", "The outfeed is in use with other shapes or another replica count."
            )
        self._connection = (specs, replicas)

    def _push(self, per_replica):
        stacked = [np.stack(copies) if len(copies) > 1 else copies[0].numpy() for copies in zip(*per_replica)]
        self._elements.append(stacked)

    def dequeue(self, wait_for_completion=False):
        if not self.enqueued:
            raise ValueError("Nothing has been traced that enqueues to this outfeed queue.")
        replicas = self._connection[1] if self._connection else 1
        specs = tf.nest.flatten(self._structure)
        shapes = [[replicas] * (replicas > 1) + spec.shape.as_list() for spec in specs]
        elements, self._elements = self._elements, []
        if self._connection and device.pre_compiling():
            elements = [[np.zeros(shape) for shape in shapes]]

        if self._mode is IPUOutfeedMode.ALL:
            flat = [np.reshape([e[i] for e in elements], [len(elements), *shape]) for i, shape in enumerate(shapes)]
        elif flags.get("use_synthetic_data"):
            raise device.status("FailedPrecondition", "Synthetic data leaves an outfeed no last element.")
        elif not elements:
            raise device.status("FailedPrecondition", "The outfeed is empty, so it has no last element.")
        else:
            flat = elements[-1]
        flat = [tf.constant(np.asarray(value, spec.dtype.as_numpy_dtype)) for value, spec in zip(flat, specs)]
        return tf.nest.pack_sequence_as(self._structure, flat)

    def __iter__(self):
        if not tf.executing_eagerly():
            raise RuntimeError("An outfeed queue can be iterated over in eager mode only.")
        if self._mode is not IPUOutfeedMode.ALL:
            raise RuntimeError("An outfeed queue can be iterated over in mode ALL only.")
        return self._drain()

    def _drain(self):
        while True:
            results = self.dequeue()
            flat = tf.nest.flatten(results)
            if not len(flat[0]):
                return
            for element in zip(*flat):
                yield tf.nest.pack_sequence_as(results, element)
            if device.pre_compiling():
                raise NotModelled("Under PRE_COMPILE each dequeue gives an element, so this loop would never end.")
