"""Trains and applies a functional model on IPUs, through Keras `fit` and `predict`."""

from __future__ import annotations

import logging
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import Any, Iterable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python import ipu

from pipetune.backends.cluster import Cluster
from pipetune.backends.engine import WEIGHTS, Engine, ExecutionCallback, Gradients, Job, Lookahead, Outputs, Runner
from pipetune.backends.ipu import system
from pipetune.backends.ipu.infeed import dataset_of
from pipetune.backends.ipu.ops import IpuOps
from pipetune.backends.ipu.plan import IpuPlan
from pipetune.backends.ipu.sdk import cache_folder
from pipetune.backends.ipu.training_step import JoinedOutputs, OutfeedLoss, RecipeOptimizer
from pipetune.data_utils.batching.batches import ByReplica, MicroBatch, TrainingFeed
from pipetune.keras_extensions.functional import build_model
from pipetune.keras_extensions.graphs import GraphRunner
from pipetune.model import split_table
from pipetune.model.blocks import parameters_of
from pipetune.model.weights import Tensors
from pipetune.optimization.outfeed import UpdateReport
from pipetune.utilities.arithmetic import ceil_div

log = logging.getLogger(__name__)

DEFAULT_LOSS_SCALE = 1024.0
_HOST = "/device:CPU:0"
_PREDICTED_EXECUTIONS = 64  # per call of `predict`, which bounds the memory for a long file


class IpuEngine(Engine):
    """An execution is `global_batches_per_log` updates, and the host gets no report until it ends."""

    def __init__(self, plan: IpuPlan, job: Job, cluster: Cluster) -> None:
        self._job, self._cluster, self._blocks, self.batching = job, cluster, plan.blocks, plan.batching
        self._replicas, self._depth = cluster.local_replicas(plan.batching.replicas), plan.batching.micro_batches
        options = job.options
        self._updates_per_execution = min(options.global_batches_per_log, len(job.rates.encoder)) if job.rates else 1
        is_half = plan.precision != "float32"
        self._loss_scale = (options.optimizer_opts.loss_scaling or DEFAULT_LOSS_SCALE) if is_half else 1.0
        self._strategy = system.start(plan, options, cluster)
        with self._strategy.scope():
            shapes = {name: array.shape for name, array in job.filler.inputs.items()}
            model, self._weights = build_model(plan.blocks, IpuOps(plan, options), plan.precision, shapes)
            self._outputs = JoinedOutputs(model, plan.blocks[-1].outputs)
            self.model = self._outputs.model
            system.configure_model(self.model, plan, options)
            self._step_outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
            self._update_outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
            self._optimizer: Any = None
            self._loss = None
            if job.loss:
                trainable = {p: self._weights[p.name] for p in parameters_of(plan.blocks) if p.trainable}
                self._optimizer = RecipeOptimizer(job, trainable, self._loss_scale, self._update_outfeed)
                self._loss = OutfeedLoss(job.loss, self._outputs, self._loss_scale, self._step_outfeed)
        self._compile()

    def _compile(self) -> None:
        """Compiles the model for both training and prediction. Compiling again discards every executable."""
        training = {"optimizer": self._optimizer, "loss": self._loss} if self._loss else {}
        with self._strategy.scope():
            self.model.compile(steps_per_execution=self._depth * self._updates_per_execution, **training)

    @property
    def _batches_per_execution(self) -> int:
        return self._updates_per_execution * self._depth * len(self._replicas)

    def _variables(self, group: str) -> Mapping[str, tf.Variable]:
        return self._weights if group == WEIGHTS else self._optimizer.moments[group]

    def assign(self, group: str, tensors: Tensors) -> None:
        variables = self._variables(group)
        for name, value in split_table.in_pieces(self._blocks, tensors):
            variables[name].assign(value.astype(variables[name].dtype.as_numpy_dtype))

    def tensors(self, group: str) -> Iterator[tuple[str, np.ndarray]]:
        values = ((name, variable.numpy()) for name, variable in self._variables(group).items())
        return split_table.joined(self._blocks, values)

    def counters(self) -> dict[str, float]:
        return {"applied_updates": int(self._optimizer.applied_updates.numpy())}

    def restore_counters(self, counters: Mapping[str, float]) -> None:
        self._optimizer.applied_updates.assign(int(counters["applied_updates"]))

    def _infeed(self, updates: Iterable[ByReplica], count: int) -> Iterator[MicroBatch]:
        """Padded with filler to `count` updates. The SDK deals consecutive elements to consecutive replicas."""
        for by_replica in islice(chain(updates, repeat([[]] * len(self._replicas))), count):
            assert all(len(batches) <= self._depth for batches in by_replica)
            for step in range(self._depth):
                yield from (batches[step] if step < len(batches) else self._job.filler for batches in by_replica)

    def _fit(self, updates: Iterable[ByReplica], start: int, stop: int, callbacks: Sequence[Any] = ()) -> None:
        """Whole executions, and at least one. The updates from `stop` on change nothing."""
        executions = max(1, ceil_div(stop - start, self._updates_per_execution))
        infeed = self._infeed(updates, executions * self._updates_per_execution)
        with dataset_of(infeed, self._job.filler) as dataset, self._strategy.scope():
            self._optimizer.iterations.assign(start)
            self._optimizer.stop.assign(stop)
            steps = executions * self._batches_per_execution  # Keras counts them over all local replicas
            self.model.fit(dataset, steps_per_epoch=steps, epochs=1, callbacks=list(callbacks), verbose=0)

    def _over_instances(self, values: np.ndarray) -> np.ndarray:
        """The sum of each process's `values`."""
        if self._cluster.size == 1:
            return values
        from tensorflow.python.ipu import distributed

        return distributed.allgather(tf.constant(values, tf.float32)).numpy().reshape(-1, *values.shape).sum(0)

    def _reports(self) -> list[UpdateReport]:
        """Returns an execution's reports. Each queue has an axis for its enqueues, and one for any replicas."""
        count = self._updates_per_execution
        steps, updates = self._step_outfeed.dequeue(), self._update_outfeed.dequeue()
        names = sorted(steps)
        sums = self._over_instances(np.array([np.reshape(steps[name], (count, -1)).sum(1) for name in names]))
        reports = []
        for index in range(count):
            update = {name: np.asarray(values)[index] for name, values in updates.items()}
            reports.append(UpdateReport.from_outfeeds(dict(zip(names, sums[:, index])), update, self._loss_scale))
        return reports

    def fit(
        self,
        feed: TrainingFeed,
        start: int,
        stop: int,
        on_execution_end: ExecutionCallback,
        lookahead: Lookahead | None = None,
    ) -> None:
        left = stop - start

        def after_execution(batch: int, logs: Any) -> None:
            nonlocal left
            reports = self._reports()[:left]
            left -= len(reports)
            self.model.stop_training = on_execution_end(reports)

        updates = (feed.micro_batches(update, self._replicas) for update in range(start, stop))
        self._fit(updates, start, stop, [keras.callbacks.LambdaCallback(on_batch_end=after_execution)])

    def gradients(self, micro_batches: ByReplica) -> Gradients:
        """It takes an executable of its own, and the others must then be loaded again."""
        outfeed = self._optimizer.gradient_outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
        self._compile()
        self._fit([micro_batches], 0, 0)
        report, by_weight = self._reports()[0], {}
        for name, copies in outfeed.dequeue().items():  # the first is that of this update, on the first replica
            by_weight[name] = np.reshape(copies, (-1, *self._weights[name].shape))[0] / self._loss_scale
        self._optimizer.gradient_outfeed = None
        self._compile()
        return Gradients(report.loss, report.grad_norm, dict(split_table.joined(self._blocks, by_weight.items())))

    def _predict(self, batches: Sequence[MicroBatch]) -> np.ndarray:
        """Whole executions only: a shorter call would change the pipeline's depth, and compile again."""
        filler = self._job.filler
        # Only the inputs count. A split's targets may have another shape than training's, as when those are soft.
        padded = [replace(filler, inputs=batch.inputs) for batch in batches]
        padded += [filler] * (-len(batches) % self._batches_per_execution)
        with dataset_of(padded, filler) as dataset, self._strategy.scope():
            return self.model.predict(dataset.map(lambda inputs, *_: (inputs,)), steps=len(padded), verbose=0)

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        remaining, rows = iter(batches), len(self._job.filler.weights)
        while chunk := list(islice(remaining, _PREDICTED_EXECUTIONS * self._batches_per_execution)):
            with tf.device(_HOST):  # the axes of steps, replicas and rows come made into one
                outputs = {name: np.asarray(part) for name, part in self._outputs.split(self._predict(chunk)).items()}
            for index, batch in enumerate(chunk):
                yield batch, {name: output[index * rows : (index + 1) * rows] for name, output in outputs.items()}

    def runners(self) -> Sequence[Runner]:
        return [GraphRunner(self.tensors(WEIGHTS), _HOST)]

    def compile_training(self, feed: TrainingFeed) -> None:
        """Under PRE_COMPILE the SDK saves each executable and returns zeros, which nobody gets to see."""
        self._fit([feed.micro_batches(0, self._replicas)], 0, 1)
        log.info("Executables: %s", cache_folder())

    def any_worker(self, *flags: bool) -> list[bool]:
        return [bool(votes) for votes in self._over_instances(np.array(flags, np.float32))]

    def close(self) -> None:
        """The SDK keeps the IPUs until the process ends or configures them anew."""
