"""Trains and applies a functional model on IPUs, through Keras `fit` and `predict`."""

from __future__ import annotations

import logging
from itertools import islice
from typing import Any, Iterable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python import ipu

from pipetune.backends.cluster import Cluster
from pipetune.backends.engine import WEIGHTS, ExecutionListener, Job, Span
from pipetune.backends.ipu import sdk, system
from pipetune.backends.ipu.infeed import dataset_of
from pipetune.backends.ipu.kernels import IpuKernels
from pipetune.backends.ipu.training_step import OutfeedLoss, RecipeOptimizer
from pipetune.backends.plan import Plan
from pipetune.data_utils.batches import MicroBatch, TrainingFeed
from pipetune.keras_extensions.outfeed import UpdateReport
from pipetune.model.block import BlockFactory
from pipetune.model.blueprint import parameters_of

log = logging.getLogger(__name__)

DEFAULT_LOSS_SCALE = 1024.0
_PREDICTED_EXECUTIONS = 64  # per call of `predict`, which bounds the memory for a long file


class IpuEngine:
    """An execution is `global_batches_per_log` updates, and the host hears nothing until it ends."""

    timeline: Sequence[Span] = ()
    host_devices: Sequence[str] = ("/device:CPU:0",)

    def __init__(self, plan: Plan, job: Job, cluster: Cluster) -> None:
        self._job, self._cluster = job, cluster
        self.is_chief = cluster.is_chief
        self._replicas, self._depth = cluster.own_replicas(plan.batching.replicas), plan.batching.micro_batches
        options = job.options
        self._updates_per_execution = min(options.global_batches_per_log, len(job.rates.encoder)) if job.rates else 1
        is_half = plan.precision != "float32"
        self._loss_scale = (options.optimizer_opts.loss_scaling or DEFAULT_LOSS_SCALE) if is_half else 1.0
        self._strategy = system.start(plan, options, cluster)
        with self._strategy.scope():
            factory = BlockFactory(plan.precision, IpuKernels(plan, options))
            self.model = job.build_model(factory)
            self._weights = factory.variables
            system.configure_model(self.model, plan, options)
            self._step_outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
            self._update_outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
            training = {}
            if job.rates:
                self._optimizer = RecipeOptimizer(
                    options.optimizer_opts,
                    job.rates,
                    parameters_of(plan.blocks),
                    self._weights,
                    loss_scale=self._loss_scale,
                    outfeed=self._update_outfeed,
                )
                loss = OutfeedLoss(job.objective, self._loss_scale, self._step_outfeed)
                training = {"optimizer": self._optimizer, "loss": loss}
            # Once, for training and prediction alike: compiling again would discard every executable.
            self.model.compile(steps_per_execution=self._depth * self._updates_per_execution, **training)

    @property
    def _batches_per_execution(self) -> int:
        return self._updates_per_execution * self._depth * len(self._replicas)

    def _variables(self, group: str) -> Mapping[str, tf.Variable]:
        return self._weights if group == WEIGHTS else self._optimizer.moments[group]

    def assign(self, group: str, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        variables = self._variables(group)
        for name, value in tensors:
            variables[name].assign(value.astype(variables[name].dtype.as_numpy_dtype))

    def tensors(self, group: str) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, variable.numpy()) for name, variable in self._variables(group).items())

    def counters(self) -> dict[str, float]:
        return {"applied_updates": int(self._optimizer.applied_updates.numpy())}

    def restore_counters(self, counters: Mapping[str, float]) -> None:
        self._optimizer.applied_updates.assign(int(counters["applied_updates"]))

    def _infeed(self, feed: TrainingFeed, updates: range, stop: int) -> Iterator[MicroBatch]:
        """The SDK deals consecutive elements to consecutive replicas."""
        for update in updates:
            shares = feed.micro_batches(update, self._replicas) if update < stop else [[] for _ in self._replicas]
            assert all(len(share) <= self._depth for share in shares)
            for step in range(self._depth):
                yield from (share[step] if step < len(share) else self._job.filler for share in shares)

    def _fit(self, feed: TrainingFeed, start: int, stop: int, callbacks: Sequence[Any]) -> None:
        executions = -(-(stop - start) // self._updates_per_execution)
        updates = range(start, start + executions * self._updates_per_execution)
        with dataset_of(self._infeed(feed, updates, stop), self._job.filler) as dataset, self._strategy.scope():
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
        """Both queues have an axis for the enqueues and, with several replicas, one for those."""
        count = self._updates_per_execution
        steps, updates = self._step_outfeed.dequeue(), self._update_outfeed.dequeue()
        names = sorted(steps)
        sums = self._over_instances(np.array([np.reshape(steps[name], (count, -1)).sum(1) for name in names]))
        return [
            UpdateReport.from_outfeeds(
                dict(zip(names, sums[:, index])),
                {
                    **{name: np.asarray(values)[index] for name, values in updates.items()},
                    "loss_scale": self._loss_scale,
                },
            )
            for index in range(count)
        ]

    def fit(self, feed: TrainingFeed, start: int, stop: int, listener: ExecutionListener) -> None:
        left = stop - start

        def after_execution(batch: int, logs: Any) -> None:
            nonlocal left
            reports = self._reports()[:left]
            left -= len(reports)
            self.model.stop_training = listener(reports)

        self._fit(feed, start, stop, [keras.callbacks.LambdaCallback(on_batch_end=after_execution)])

    def _predict(self, batches: Sequence[MicroBatch]) -> np.ndarray:
        """Whole executions only: a shorter call would change the pipeline's depth, and compile again."""
        padded = [*batches, *[self._job.filler] * (-len(batches) % self._batches_per_execution)]
        with dataset_of(padded, self._job.filler) as dataset, self._strategy.scope():
            return self.model.predict(dataset.map(lambda inputs, *_: (inputs,)), steps=len(padded), verbose=0)

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, np.ndarray]]:
        remaining = iter(batches)
        while chunk := list(islice(remaining, _PREDICTED_EXECUTIONS * self._batches_per_execution)):
            outputs = self._predict(chunk)  # with the axes of steps, replicas and rows made into one
            yield from zip(chunk, outputs.reshape(-1, len(chunk[0].weights), *outputs.shape[1:]))

    def compile_training(self, feed: TrainingFeed) -> None:
        """Under PRE_COMPILE the SDK saves each executable and returns zeros, which nobody gets to see."""
        self._fit(feed, 0, 1, [])
        log.info("Executables: %s", sdk.cache_folder())

    def agree(self, *wishes: bool) -> list[bool]:
        return [bool(votes) for votes in self._over_instances(np.array(wishes, np.float32))]

    def close(self) -> None:
        """The SDK keeps the IPUs until the process ends or configures them anew."""
