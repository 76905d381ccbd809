"""Trains and applies a functional model on CPUs and GPUs."""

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
from pipetune.backends.cpu import devices
from pipetune.backends.cpu.implementations import Implementations
from pipetune.backends.cpu.pipeline import Pipeline
from pipetune.backends.cpu.stage import Node, cut_model
from pipetune.backends.cpu.traced.programs import Program, spec_of
from pipetune.backends.cpu.workers import Workers
from pipetune.backends.engine import WEIGHTS, ExecutionListener, Job, Span
from pipetune.backends.plan import Plan
from pipetune.data_utils.batches import MicroBatch, TrainingFeed
from pipetune.keras_extensions import optimizers
from pipetune.keras_extensions.loss_scale import LossScale
from pipetune.keras_extensions.outfeed import OutfeedQueue, UpdateReport, total
from pipetune.model.block import BlockFactory

_STATISTICS = ("loss", "correct", "counted")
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


class HostEngine:
    def __init__(self, plan: Plan, job: Job, cluster: Cluster) -> None:
        self._plan, self._job = plan, job
        self._replicas = cluster.own_replicas(plan.batching.replicas)
        devices.configure(plan, len(self._replicas))
        self._workers = Workers() if cluster.size > 1 else None
        self._devices = devices.stage_devices(plan, len(self._replicas))
        home, stage_of = self._devices[0], plan.stage_of_block
        factory = BlockFactory(plan.precision, placement=lambda block: tf.device(home[stage_of[block]]))
        self.model = job.build_model(factory)
        self._weights: dict[str, tf.Variable] = {name: variable.value for name, variable in factory.variables.items()}
        self._implementations = Implementations(plan, len(self._replicas))
        self._graphs = cut_model(self.model, factory.variables, plan, self._implementations.of)
        self._pipeline = Pipeline(plan, self._graphs, self._devices)
        self._read = Program(lambda: [variable.value() for variable in self._weights.values()], [], xla=False)
        self._step_outfeed, self._update_outfeed = OutfeedQueue(), OutfeedQueue()
        self._scale = LossScale.for_precision(plan.precision, job.options.optimizer_opts.loss_scaling)
        self._applied_updates = self._timeline_tokens = 0
        self.is_chief = cluster.is_chief
        # A CPU's stages are threads on the same cores and memory, so all lanes share one copy of the weights.
        self.host_devices: Sequence[str] = (
            [home[0]] * self._implementations.lanes if plan.backend == "cpu" else [own[0] for own in self._devices]
        )
        self.timeline: Sequence[Span] = ()
        if job.rates is not None:
            for node in self._nodes:
                node.programs.prepare_training()
            self._loss = self._loss_program()
            self._updater = self._implementations.updater(
                job.options, self._weights, home, self._pipeline.threads, self._sparse(), lent=job.lends_model
            )

    @property
    def _nodes(self) -> list[Node]:
        return [node for graph in self._graphs for node in graph.nodes]

    def _sparse(self) -> set[str]:
        """The tables that are only looked up. Static shapes and collectives need dense gradients."""
        if self._plan.xla or self._workers:
            return set()
        dense = {n for node in self._nodes for n in set(node.trainable) - node.programs.sparse_among(node.trainable)}
        return {name for node in self._nodes for name in node.trainable} - dense

    def _loss_program(self) -> Program:
        def loss(outputs: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor, scale: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(outputs)
                statistics = self._job.objective(targets, outputs, weights)
            gradient = tf.convert_to_tensor(tape.gradient(statistics["loss"], outputs, scale))
            return [gradient, *(statistics[name] for name in _STATISTICS)]

        output, filler = spec_of(self.model.outputs[0]), self._job.filler
        arrays = [tf.TensorSpec([*output.shape[:2], *a.shape[2:]], a.dtype) for a in (filler.targets, filler.weights)]
        return Program(loss, [output, *arrays, tf.TensorSpec([])], xla=self._plan.xla)

    def assign(self, group: str, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        if self._job.rates is not None:
            self._updater.weights_replaced()
        for name, value in tensors:
            if group == WEIGHTS:
                variable = self._weights[name]
                variable.assign(value.astype(variable.dtype.as_numpy_dtype, copy=False), read_value=False)
            else:
                self._updater.set_moment(group, name, value)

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

    def _loss_gradient(self, batch: MicroBatch, outputs: tf.Tensor) -> tf.Tensor:
        arrays = batch.targets, batch.weights, np.float32(self._scale.value)
        gradient, *statistics = self._loss(
            outputs, *(devices.on_device(tf.constant(a), outputs.device) for a in arrays)
        )
        self._step_outfeed.enqueue(dict(zip(_STATISTICS, statistics)))
        return gradient

    def gradients(self, shares: Sequence[Sequence[MicroBatch]]) -> dict[str, Any]:
        """The gradient of one update's loss, times the loss scale."""
        with self._implementations.running():
            totals = self._updater.totals(
                self._pipeline.gradients(shares, self._current_weights(), self._loss_gradient)
            )
        return dict(zip(totals, self._workers.sum(list(totals.values())))) if self._workers else totals

    def _over_workers(self, values: Sequence[float]) -> Sequence[float]:
        return self._workers.sum([tf.constant(values, tf.float64)])[0].numpy().tolist() if self._workers else values

    def _report(self) -> UpdateReport:
        steps = self._step_outfeed.dequeue()  # empty on a worker that a short update left without examples
        sums = self._over_workers([total(steps.get(name, np.zeros(0))) for name in _STATISTICS])
        return UpdateReport.from_outfeeds(dict(zip(_STATISTICS, sums)), self._update_outfeed.dequeue())

    def _update(self, update: int, shares: Sequence[Sequence[MicroBatch]], meanwhile: Callable[[], None]) -> None:
        rates = self._job.rates
        assert rates is not None
        started = time.perf_counter()
        gradients = self.gradients(shares)
        drained = max((span.end for span in self._pipeline.spans), default=started)
        # The host's one wait of the update: all stages need the same norm, and the same verdict on an overflow.
        norm = self._updater.norm(gradients) / self._scale.value
        rate = float(rates.encoder[update])
        self._update_outfeed.enqueue({"learning_rate": rate, "grad_norm": norm, "loss_scale": self._scale.value})
        meanwhile()
        if math.isfinite(norm):
            self._applied_updates += 1
            clip = optimizers.clip_factor(norm, self._job.options.optimizer_opts.max_grad_norm)
            self._updater.apply(
                gradients,
                factor=clip / self._scale.value,
                rates=(rate, rate * rates.head_factor),
                count=self._applied_updates,
                update=update,
            )
        self._scale.record(overflowed=not math.isfinite(norm))
        tokens = sum(batch.real_tokens for share in shares for batch in share)
        if tokens >= _TYPICAL_SHARE * self._timeline_tokens:  # an epoch's short last update is not typical
            self._timeline_tokens = tokens
            self._keep_timeline(started, drained)

    def _keep_timeline(self, started: float, drained: float) -> None:
        places = sorted({(span.replica, span.stage) for span in self._pipeline.spans})
        spans = self._pipeline.spans + [Span(*place, "update", drained, time.perf_counter()) for place in places]
        self.timeline = [span._replace(start=span.start - started, end=span.end - started) for span in spans]

    def compile_training(self, feed: TrainingFeed) -> None:
        gradients = self.gradients([[self._job.filler]] * len(self._replicas))
        self._updater.norm(gradients)
        self._updater.apply(gradients, factor=0, rates=(0, 0), count=1, update=0)  # moves nothing
        self._step_outfeed.dequeue()

    def fit(self, feed: TrainingFeed, start: int, stop: int, listener: ExecutionListener) -> None:
        coming: deque[Future[list[list[MicroBatch]]]] = deque()

        def prepare(update: int) -> None:
            if update < stop:
                coming.append(ahead.submit(feed.micro_batches, update, self._replicas))

        with ThreadPoolExecutor(1, thread_name_prefix="pipetune-input") as ahead, _prompt_thread_switches():
            prepare(start)
            for update in range(start, stop):
                # Packing holds the interpreter's lock, which the stages need all the time and the weight update hardly.
                self._update(update, coming.popleft().result(), meanwhile=partial(prepare, update + 1))
                if listener([self._report()]):
                    return

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, np.ndarray]]:
        for node in self._nodes:
            node.programs.prepare_inference()
        remaining = iter(batches)
        while chunk := list(islice(remaining, _PREDICTION_DEPTH * len(self._replicas))):
            with self._implementations.running():
                outputs = self._pipeline.outputs(chunk, self._current_weights())
            yield from zip(chunk, outputs)

    def agree(self, *wishes: bool) -> list[bool]:
        return [votes > 0 for votes in self._over_workers([float(wish) for wish in wishes])]

    def close(self) -> None:
        self._pipeline.threads.shutdown(wait=False)
