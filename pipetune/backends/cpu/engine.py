"""Trains and applies a model on CPUs."""

from __future__ import annotations

import math
import time
from functools import partial
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

from pipetune.backends.cluster import Cluster
from pipetune.backends.cpu import update_loss, workers
from pipetune.backends.cpu.arrays import side_by_side
from pipetune.backends.cpu.autodiff.tape import TapeOps, Tensor, plain
from pipetune.backends.cpu.blas import blas_limited_to
from pipetune.backends.cpu.gradients import whole_gradient
from pipetune.backends.cpu.inference import CpuInference
from pipetune.backends.cpu.operations import operations_for
from pipetune.backends.cpu.pipeline import Pipeline, Place
from pipetune.backends.cpu.plan import CpuPlan
from pipetune.backends.cpu.stage import Stage, Values, cut_model
from pipetune.backends.engine import (
    WEIGHTS,
    Engine,
    ExecutionCallback,
    Gradients,
    Job,
    Lookahead,
    Outputs,
    Runner,
    TimeSpan,
    UpdateLoss,
    sum_names,
)
from pipetune.backends.machine import this_machine
from pipetune.data_utils.batching.batches import ByReplica, MicroBatch, TrainingFeed
from pipetune.model.blocks import parameters_of
from pipetune.model.weights import Tensors
from pipetune.optimization import optimizers
from pipetune.optimization.outfeed import OutfeedQueue, UpdateReport, exact_sum

_TYPICAL_SHARE = 0.9


class CpuEngine(Engine):
    """An execution is one update: the pipeline drains, the gradients are summed and clipped, and the weights change.

    All stages and replicas share one float32 copy of the weights. Predictions are float32 in every precision.
    """

    def __init__(self, plan: CpuPlan, job: Job, cluster: Cluster) -> None:
        self.batching = plan.batching
        self._plan = plan
        self._job = job
        self._cluster = cluster
        self._replicas = cluster.local_replicas(plan.batching.replicas)
        self._workers = workers.join(cluster) if cluster.size > 1 else None
        self._cores = job.threads or this_machine().cores
        self._weights = side_by_side({p.name: p.shape for p in parameters_of(plan.blocks)})
        in_float32 = operations_for("float32", fused=plan.fused)
        self._inference = CpuInference(plan.blocks, self._weights, in_float32, plan.batching, self._cores)
        self._step_outfeed = OutfeedQueue()
        self._update_outfeed = OutfeedQueue()
        self._sum_names = sum_names(job.loss)
        self._applied_updates = 0
        self._timeline_tokens = 0
        if job.loss:
            self._prepare_training()

    def _prepare_training(self) -> None:
        plan = self._plan
        operations = operations_for(plan.precision, fused=plan.fused)
        graphs = cut_model(plan)
        stages = [
            [Stage(graph, operations.ops(), self._weights, recompute=plan.recomputation) for graph in graphs]
            for _ in self._replicas
        ]
        all_stages = [stage for replica in stages for stage in replica]
        threads = max(1, self._cores // len(all_stages))
        for stage in all_stages:
            stage.ops.threads = threads
        self._blas_threads = operations.blas_threads(threads)
        self._pipeline = Pipeline(stages, plan.schedule)
        self._trained = [p for p in parameters_of(plan.blocks) if p.trainable]
        self._totals = {p: [s.totals[p.name] for s in all_stages if p.name in s.totals] for p in self._trained}
        options = self._job.options.optimizer_opts
        self._optimizer = operations.optimizer(all_stages[0].ops, self._cores, options, self._trained, self._weights)

    def assign(self, group: str, tensors: Tensors) -> None:
        for name, value in tensors:
            assert value.shape == self._weights[name].shape
            if group == WEIGHTS:
                self._weights[name][...] = value
            else:
                self._optimizer.set_moment(group, name, value)

    def tensors(self, group: str) -> Iterator[tuple[str, np.ndarray]]:
        return iter((self._weights if group == WEIGHTS else self._optimizer.moments[group]).items())

    def counters(self) -> dict[str, float]:
        return {"applied_updates": self._applied_updates}

    def restore_counters(self, counters: Mapping[str, float]) -> None:
        self._applied_updates = int(counters["applied_updates"])

    def _loss_gradient(self, ops: TapeOps, batch: MicroBatch, outputs: Values) -> Values:
        assert self._job.loss
        tensors = {name: Tensor(output, ops) for name, output in outputs.items()}
        tape = ops.new_tape()
        sums = self._job.loss(ops, tensors, batch.targets, batch.weights)  # type: ignore[arg-type]
        self._step_outfeed.enqueue({name: plain(sums[name]) for name in self._sum_names})
        gradients = ops.backward(tape, [(sums["loss"], np.float32(1))])
        return {name: gradients[tensor] for name, tensor in tensors.items() if tensor in gradients}

    def _update_loss_gradient(self, micro_batches: ByReplica, outputs: Mapping[Place, Values]) -> dict[Place, Values]:
        assert isinstance(self._job.loss, UpdateLoss)
        places = sorted(outputs)
        batches = [micro_batches[replica][index] for replica, index in places]
        in_order = [outputs[place] for place in places]
        sums, gradients = update_loss.differentiate(self._job.loss, batches, in_order, self._workers, self._cluster)
        if self._cluster.is_chief:  # the workers' sums are added up
            self._step_outfeed.enqueue({name: sums[name] for name in self._sum_names})
        return dict(zip(places, gradients))

    def _run_pipeline(self, micro_batches: ByReplica) -> None:
        if not isinstance(self._job.loss, UpdateLoss):
            self._pipeline.run(micro_batches, self._loss_gradient)
            return
        if not any(micro_batches):  # a worker that a short update leaves without examples still meets the others
            micro_batches = [[self._job.filler], *micro_batches[1:]]
        loss_gradient = partial(self._update_loss_gradient, micro_batches)
        self._pipeline.run_coupled(micro_batches, loss_gradient, self._plan.held_tokens or 0)

    def _gradients(self, micro_batches: ByReplica) -> dict[str, Any]:
        """Returns the gradient of one update's loss. The sum over workers needs dense ones."""
        self._run_pipeline(micro_batches)
        gradients = {
            parameter.name: whole_gradient(totals, may_be_sparse=parameter.kind == "table" and not self._workers)
            for parameter, totals in self._totals.items()
        }
        if self._workers:
            for gradient, total in zip(gradients.values(), self._workers.sum(list(gradients.values()))):
                gradient[...] = total
        return gradients

    def gradients(self, micro_batches: ByReplica) -> Gradients:
        with blas_limited_to(self._blas_threads):
            gradients = self._gradients(micro_batches)
        dense = {name: np.zeros_like(self._weights[name]) for name in gradients}
        for name, gradient in gradients.items():
            indices, values = gradient if isinstance(gradient, optimizers.SparseGradient) else (..., gradient)
            dense[name][indices] = values
        return Gradients(self._loss_sums()["loss"], self._optimizer.norm(gradients), dense)

    def _over_workers(self, values: Sequence[float]) -> Sequence[float]:
        return self._workers.sum([np.array(values, np.float64)])[0].tolist() if self._workers else values

    def _loss_sums(self) -> dict[str, float]:
        steps = self._step_outfeed.dequeue()  # empty on a worker that a short update left without examples
        sums = [exact_sum(steps.get(name, np.zeros(0))) for name in self._sum_names]
        return dict(zip(self._sum_names, self._over_workers(sums)))

    def _update(self, update: int, micro_batches: ByReplica) -> UpdateReport:
        rates = self._job.rates
        assert rates is not None
        started = time.perf_counter()
        gradients = self._gradients(micro_batches)
        drained = max((span.end for span in self._pipeline.spans), default=started)
        norm = self._optimizer.norm(gradients)
        learning_rate = float(rates.encoder[update])
        self._update_outfeed.enqueue({"learning_rate": learning_rate, "grad_norm": norm})
        # Summed over the workers before any weight changes, so that a worker's death leaves a state that can be saved.
        report = UpdateReport.from_outfeeds(self._loss_sums(), self._update_outfeed.dequeue(), loss_scale=1.0)
        if math.isfinite(norm):
            self._applied_updates += 1
            clip = optimizers.clip_factor(norm, self._job.options.optimizer_opts.max_grad_norm)
            by_weight = [
                learning_rate * rates.head_factor if parameter.in_head else learning_rate for parameter in self._trained
            ]
            self._optimizer.apply(gradients, clip, by_weight, self._applied_updates)
        tokens = sum(batch.real_tokens for batches in micro_batches for batch in batches)
        if tokens >= _TYPICAL_SHARE * self._timeline_tokens:  # an epoch's short last update is not typical
            self._timeline_tokens = tokens
            self._keep_timeline(started, drained)
        return report

    def _keep_timeline(self, started: float, drained: float) -> None:
        places = sorted({(span.replica, span.stage) for span in self._pipeline.spans})
        spans = self._pipeline.spans + [TimeSpan(*place, "update", drained, time.perf_counter()) for place in places]
        self.timeline = [span._replace(start=span.start - started, end=span.end - started) for span in spans]

    def compile_training(self, feed: TrainingFeed) -> None:
        gradients = self._gradients([[self._job.filler]] * len(self._replicas))
        self._optimizer.norm(gradients)
        self._optimizer.apply(gradients, 0, [0] * len(self._trained), 1)  # which moves nothing
        self._step_outfeed.dequeue()

    def fit(
        self,
        feed: TrainingFeed,
        start: int,
        stop: int,
        on_execution_end: ExecutionCallback,
        lookahead: Lookahead | None = None,
    ) -> None:
        for update in range(start, stop):
            with blas_limited_to(self._blas_threads), np.errstate(all="ignore"):
                report = self._update(update, feed.micro_batches(update, self._replicas))
            if on_execution_end([report]):
                return

    def predict(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        return self._inference.predict(batches)

    def runners(self) -> Sequence[Runner]:
        return self._inference.runners()

    def any_worker(self, *flags: bool) -> list[bool]:
        return [votes > 0 for votes in self._over_workers([float(flag) for flag in flags])]

    def close(self) -> None:
        self._inference.close()
        if self._job.loss:
            self._pipeline.close()
