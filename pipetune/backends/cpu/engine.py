"""Trains and applies a functional model on CPUs."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from pipetune.backends.cluster import Cluster
from pipetune.backends.cpu import devices, workers
from pipetune.backends.cpu.arrays import untouched_zeros
from pipetune.backends.cpu.implementations import Implementations
from pipetune.backends.cpu.pipeline import Pipeline
from pipetune.backends.cpu.plan import CpuPlan
from pipetune.backends.cpu.stage import Values, cut_model
from pipetune.backends.cpu.traced.programs import Program, spec_of
from pipetune.backends.engine import (
    WEIGHTS,
    Engine,
    ExecutionCallback,
    Gradients,
    Job,
    Lookahead,
    Outputs,
    Runner,
    Span,
    sum_names,
)
from pipetune.data_utils.batching.batches import ByReplica, MicroBatch, TrainingFeed
from pipetune.keras_extensions.functional import build_model
from pipetune.keras_extensions.graphs import GraphRunner
from pipetune.keras_extensions.tensorflow_ops import TensorFlowOps
from pipetune.model.weights import Tensors
from pipetune.optimization import optimizers
from pipetune.optimization.outfeed import OutfeedQueue, UpdateReport, exact_sum

_OPS = TensorFlowOps()
_TYPICAL_SHARE = 0.9
_PREDICTION_DEPTH = 32  # micro-batches per replica between two drains of the pipeline


@contextlib.contextmanager
def _prompt_thread_switches() -> Iterator[None]:
    """By default, a thread that packs keeps one that only wants to start a program waiting for 5 ms."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, 2e-4))
    try:
        yield
    finally:
        sys.setswitchinterval(before)


class CpuEngine(Engine):
    """An execution is one update: the pipeline drains, the gradients are summed and clipped, and the weights change."""

    framework = "TensorFlow"

    def __init__(self, plan: CpuPlan, job: Job, cluster: Cluster) -> None:
        self._plan, self._job, self.batching = plan, job, plan.batching
        self._replicas = cluster.local_replicas(plan.batching.replicas)
        devices.configure(plan, len(self._replicas), job.threads)
        self._workers = workers.join(cluster) if cluster.size > 1 else None
        self._devices = devices.stage_devices(plan)
        placement = {block: self._devices[stage] for block, stage in plan.stage_of_block.items()}
        shapes = dict.fromkeys(job.filler.inputs, (None, None))
        self.model, variables = build_model(plan.blocks, _OPS, plan.precision, shapes, placement, untouched_zeros)
        self._weights: dict[str, tf.Variable] = {name: variable.value for name, variable in variables.items()}
        self._implementations = Implementations(plan, len(self._replicas), job.threads)
        graphs = cut_model(self.model, plan, self._implementations.block_passes)
        self._nodes = [node for graph in graphs for node in graph.nodes]
        self._pipeline = Pipeline(plan, graphs, [self._devices] * len(self._replicas))
        self._read = Program(lambda: [variable.value() for variable in self._weights.values()], [])
        self._step_outfeed, self._update_outfeed = OutfeedQueue(), OutfeedQueue()
        self._scale = optimizers.LossScale.for_precision(plan.precision, job.options.optimizer_opts.loss_scaling)
        self._applied_updates = self._timeline_tokens = 0
        self._sum_names = sum_names(job.loss)
        if job.loss:
            for node in self._nodes:
                node.passes.prepare(training=True)
            self._loss = self._loss_program()
            threads, sparse = self._pipeline.threads, self._sparse_tables()
            self._updater = self._implementations.updater(job, self._weights, threads, sparse)

    def _sparse_tables(self) -> set[str]:
        """The tables that are only looked up. The sum over workers needs dense gradients."""
        if self._workers:
            return set()
        uses = [(p.name, role in n.passes.sparse_roles) for n in self._nodes for role, p in n.block.parameters.items()]
        return {name for name, is_sparse in uses if is_sparse} - {name for name, is_sparse in uses if not is_sparse}

    def _loss_program(self) -> Program:
        """(targets, weights, loss scale, outputs...) -> (the loss's sums..., the outputs' gradients...)"""
        names, loss = self._plan.blocks[-1].outputs, self._job.loss
        assert loss is not None

        def program(targets: tf.Tensor, weights: tf.Tensor, scale: tf.Tensor, *outputs: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(outputs)
                sums = loss(_OPS, dict(zip(names, outputs)), targets, weights)
            gradients = tape.gradient(sums["loss"], outputs, scale, tf.UnconnectedGradients.ZERO)
            return [*(sums[name] for name in self._sum_names), *map(tf.convert_to_tensor, gradients)]

        arrays = self._job.filler.targets, self._job.filler.weights
        specs = [tf.TensorSpec([None, None, *a.shape[2:]], a.dtype) for a in arrays]
        return Program(program, [*specs, tf.TensorSpec([]), *map(spec_of, self.model.outputs)])

    def assign(self, group: str, tensors: Tensors) -> None:
        if group != WEIGHTS:
            for name, value in tensors:
                self._updater.set_moment(group, name, value)
            return
        for name, value in self._updater.take_weights(tensors) if self._job.loss else tensors:
            variable = self._weights[name]
            variable.assign(value.astype(variable.dtype.as_numpy_dtype, copy=False), read_value=False)

    def tensors(self, group: str) -> Iterator[tuple[str, np.ndarray]]:
        if group != WEIGHTS:
            return self._updater.moments(group)
        return ((name, np.asarray(variable.value())) for name, variable in self._weights.items())

    def counters(self) -> dict[str, float]:
        scale = {"loss_scale": self._scale.value, "clean_updates": self._scale.clean_updates}
        return {"applied_updates": self._applied_updates, **(scale if self._scale.dynamic else {})}

    def restore_counters(self, counters: Mapping[str, float]) -> None:
        self._applied_updates = int(counters["applied_updates"])
        if self._scale.dynamic and "loss_scale" in counters:
            self._scale.value, self._scale.clean_updates = counters["loss_scale"], int(counters["clean_updates"])

    def _current_weights(self) -> dict[str, tf.Tensor]:
        """Views, not copies. They must be let go before an update, which would otherwise copy every weight."""
        return dict(zip(self._weights, self._read()))

    def _loss_gradient(self, batch: MicroBatch, outputs: Values) -> Values:
        names = self._plan.blocks[-1].outputs
        arrays = batch.targets, batch.weights, np.float32(self._scale.value)
        tensors = [devices.on_device(tf.constant(array), outputs[names[0]].device) for array in arrays]
        results = self._loss(*tensors, *(outputs[name] for name in names))
        self._step_outfeed.enqueue(dict(zip(self._sum_names, results)))
        return dict(zip(names, results[len(self._sum_names) :]))

    def _scaled_gradients(self, micro_batches: ByReplica) -> dict[str, Any]:
        """The gradient of one update's loss, times the loss scale."""
        with self._implementations.running():
            sums = self._pipeline.gradients(micro_batches, self._current_weights(), self._loss_gradient)
            totals = self._updater.totals(sums)
        if not self._workers:
            return totals
        return dict(zip(totals, map(tf.convert_to_tensor, self._workers.sum(list(totals.values())))))

    def gradients(self, micro_batches: ByReplica) -> Gradients:
        scaled, scale = self._scaled_gradients(micro_batches), self._scale.value
        by_weight = {name: tf.convert_to_tensor(gradient).numpy() / scale for name, gradient in scaled.items()}
        return Gradients(self._loss_sums()["loss"], self._updater.norm(scaled) / scale, by_weight)

    def _over_workers(self, values: Sequence[float]) -> Sequence[float]:
        return self._workers.sum([np.array(values, np.float64)])[0].tolist() if self._workers else values

    def _loss_sums(self) -> dict[str, float]:
        steps = self._step_outfeed.dequeue()  # empty on a worker that a short update left without examples
        own = [exact_sum(steps.get(name, np.zeros(0))) for name in self._sum_names]
        return dict(zip(self._sum_names, self._over_workers(own)))

    def _update(self, update: int, micro_batches: ByReplica, meanwhile: Callable[[], None]) -> UpdateReport:
        rates = self._job.rates
        assert rates is not None
        started = time.perf_counter()
        gradients = self._scaled_gradients(micro_batches)
        drained = max((span.end for span in self._pipeline.spans), default=started)
        # The host's one wait of the update: all stages need the same norm, and the same verdict on an overflow.
        norm = self._updater.norm(gradients) / self._scale.value
        rate = float(rates.encoder[update])
        self._update_outfeed.enqueue({"learning_rate": rate, "grad_norm": norm})
        # Summed over the workers before any weight changes, so that a worker's death leaves a state that can be saved.
        report = UpdateReport.from_outfeeds(self._loss_sums(), self._update_outfeed.dequeue(), self._scale.value)
        meanwhile()
        if math.isfinite(norm):
            self._applied_updates += 1
            clip = optimizers.clip_factor(norm, self._job.options.optimizer_opts.max_grad_norm)
            factor, both_rates = clip / self._scale.value, (rate, rate * rates.head_factor)
            self._updater.apply(gradients, factor=factor, rates=both_rates, count=self._applied_updates, update=update)
        self._scale.record(overflowed=not math.isfinite(norm))
        tokens = sum(batch.real_tokens for batches in micro_batches for batch in batches)
        if tokens >= _TYPICAL_SHARE * self._timeline_tokens:  # an epoch's short last update is not typical
            self._timeline_tokens = tokens
            self._keep_timeline(started, drained)
        return report

    def _keep_timeline(self, started: float, drained: float) -> None:
        places = sorted({(span.replica, span.stage) for span in self._pipeline.spans})
        spans = self._pipeline.spans + [Span(*place, "update", drained, time.perf_counter()) for place in places]
        self.timeline = [span._replace(start=span.start - started, end=span.end - started) for span in spans]

    def compile_training(self, feed: TrainingFeed) -> None:
        gradients = self._scaled_gradients([[self._job.filler]] * len(self._replicas))
        self._updater.norm(gradients)
        self._updater.apply(gradients, factor=0, rates=(0, 0), count=1, update=0)  # moves nothing
        self._step_outfeed.dequeue()

    def fit(
        self,
        feed: TrainingFeed,
        start: int,
        stop: int,
        on_execution_end: ExecutionCallback,
        lookahead: Lookahead | None = None,
    ) -> None:
        prefetched: deque[Future[list[list[MicroBatch]]]] = deque()

        def prepare(update: int) -> None:
            if update < stop:
                prefetched.append(input_thread.submit(feed.micro_batches, update, self._replicas))

        with ThreadPoolExecutor(1, thread_name_prefix="pipetune-input") as input_thread, _prompt_thread_switches():
            prepare(start)
            for update in range(start, stop):
                # Packing holds the interpreter's lock, which the stages need all the time and the weight update hardly.
                report = self._update(update, prefetched.popleft().result(), meanwhile=partial(prepare, update + 1))
                if on_execution_end([report]):
                    return

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        for node in self._nodes:
            node.passes.prepare(training=False)
        remaining = iter(batches)
        while chunk := list(islice(remaining, _PREDICTION_DEPTH * len(self._replicas))):
            with self._implementations.running():
                outputs = self._pipeline.outputs(chunk, self._current_weights())
            yield from zip(chunk, outputs)

    def runners(self) -> Sequence[Runner]:
        # Stages are threads on the same cores and memory, so all of them share one copy of the weights.
        runner = GraphRunner(self._current_weights().items(), self._devices[0])
        return [runner] * self._implementations.threads_at_work

    def any_worker(self, *flags: bool) -> list[bool]:
        return [votes > 0 for votes in self._over_workers([float(flag) for flag in flags])]

    def close(self) -> None:
        self._pipeline.threads.shutdown(wait=False)
