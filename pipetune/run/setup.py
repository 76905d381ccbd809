"""Everything that is settled before TensorFlow starts: the task, the recipe and the layout."""

from __future__ import annotations

import importlib.util
import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from pipetune.backends import selection
from pipetune.backends.cluster import Cluster, this_cluster
from pipetune.backends.engine import Engine, Job
from pipetune.backends.ipu import sdk
from pipetune.backends.plan import Plan, Workload
from pipetune.backends.plan_summary import log_plan
from pipetune.data_utils.batches import Batching, TrainingFeed, input_shapes
from pipetune.data_utils.order import Order, PhaseOrder
from pipetune.keras_extensions.schedules import LearningRates
from pipetune.model.blueprint import model_width, parameter_count
from pipetune.options.loading import replaced
from pipetune.options.no_effect import idle_notes
from pipetune.options.training import Options
from pipetune.tasks.selection import make_task
from pipetune.tasks.task import Reading, Task
from pipetune.tasks.text_to_text.metrics import Evaluator
from pipetune.utilities.errors import UserError, suggestion
from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)

_FEWEST_EPOCHS, _MOST_EPOCHS, _ENOUGH_UPDATES = 3, 10, 500
_DEFAULT_HEAD_FACTOR = 10


def default_learning_rate(width: int) -> float:
    """3e-5 suits BERT-base. Narrower models want more, up to BERT-Tiny's 5e-4."""
    return float(f"{min(5e-4, 3e-5 * (768 / width) ** 2):.2g}")


def _resolve(options: Options, task: Task) -> Options:
    """Fills in what was left to us, so that config.yml repeats the run even if our defaults change."""
    options, size = replaced(options, task.resolved_options), options.global_batch.examples_per_update
    chosen: dict[str, Any] = {"global_batch.size": size}
    if not options.bert_config:
        chosen["model"] = task.pretrained.name
    if options.do_training:
        rates = options.optimizer_opts.learning_rate
        peak = rates.max_learning_rate or default_learning_rate(model_width(task.workload.blocks))
        head = rates.head_learning_rate or rates.max_learning_rate or float(f"{peak * _DEFAULT_HEAD_FACTOR:.2g}")
        chosen["optimizer_opts.learning_rate"] = {"max_learning_rate": peak, "head_learning_rate": head}
    if task.samplers and not (options.num_epochs or options.total_num_train_samples):
        enough = math.ceil(_ENOUGH_UPDATES / math.ceil(task.samplers[0].epoch_size / size))
        chosen["num_epochs"] = min(_MOST_EPOCHS, max(_FEWEST_EPOCHS, enough))
    return replaced(options, chosen)


def _order(options: Options, task: Task) -> Order:
    size = options.global_batch.examples_per_update
    lengths = [(options.total_num_train_samples, options.num_epochs or 0)]
    lengths += [(phase.total_num_train_samples, phase.num_epochs) for phase in options.later_phases]
    phases = [
        PhaseOrder(sampler, examples or max(1, round(epochs * sampler.epoch_size)), size)
        for sampler, (examples, epochs) in zip(task.samplers, lengths)
    ]
    return Order(phases, options.seed)


def _check_before_work(options: Options) -> None:
    if not (
        options.do_training or options.do_validation or options.do_test or options.data.test_file or options.test_run
    ):
        raise UserError("do_training, do_validation and do_test are all off, so there is nothing to do. Turn one on.")
    if options.task == "text_to_text" and not options.uses_own_data:
        raise UserError("text_to_text needs your texts. Pass --data.train-file (docs/text_to_text.md).")
    if options.enable_tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise UserError("--enable-tensorboard needs TensorBoard. Install it with `pip install tensorboard`.")


@dataclass(frozen=True)
class Setup:
    options: Options  # resolved
    task: Task
    order: Order
    workload: Workload
    plan: Plan
    cluster: Cluster
    notes: list[str]

    @property
    def feed(self) -> TrainingFeed:
        return TrainingFeed(self.task.collator, self.order, self.plan.batching, self.options.seed)

    @property
    def leading_metric(self) -> str:
        return self.options.validation.metric or self.task.metric_names[0]

    def announce(self) -> None:
        options, task = self.options, self.task
        for note in self.notes:
            log.info("%s", note)
        log.info("Model: %s, %s", task.pretrained.name, counted(parameter_count(self.workload.blocks), "parameter"))
        task.describe()
        if options.do_training:
            optimizer, rates = options.optimizer_opts, options.optimizer_opts.learning_rate
            epochs = " + ".join(f"{phase.examples / phase.sampler.epoch_size:.3g}" for phase in self.order.phases)
            length = (
                f"{counted(len(self.order), 'update')} in {epochs} epoch{'s' * (epochs != '1')}, " if epochs else ""
            )
            head = f" (head {rates.head_learning_rate:g})" * (rates.head_learning_rate != rates.max_learning_rate)
            log.info(
                "Recipe: %s%d examples an update, %s, %s schedule with peak %g%s, seed %d",
                *(length, options.global_batch.examples_per_update, optimizer.name, rates.schedule_name),
                *(rates.max_learning_rate, head, options.seed),
            )
        log_plan(self.plan, options, self.workload)

    def start_engine(self, *, lends_model: bool = False) -> Engine:
        task, shape = self.task, self.plan.batching.shape
        rates = None
        if self.options.do_training:
            phase_updates = [phase.updates for phase in self.order.phases]
            rates = LearningRates.for_phases(self.options.optimizer_opts.learning_rate, phase_updates)
        job = Job(
            self.options,
            lambda factory: task.build_model(factory, input_shapes(task.collator, shape)),
            task.objective,
            task.collator.collate([], {}, shape),
            rates,
            lends_model,
        )
        return selection.start_engine(self.plan, job, self.cluster)


def set_up(given: Options, evaluator: Evaluator | None = None) -> Setup:
    _check_before_work(given)
    cluster, on_ipu = this_cluster(), selection.runs_on_ipu(given)
    if on_ipu and sdk.emulator_flag_is_set():
        given = replaced(given, {"ipu_config.use_ipu_model": True})
    # The IPU compiles the depth and the schedule in, and those follow from the data.
    reading: Reading = "local" if given.dry_run else "shapes" if given.compile_only and not on_ipu else "all"
    task = make_task(given, reading, evaluator)
    metric = given.validation.metric
    if metric and metric not in task.metric_names:
        raise UserError(
            f"validation.metric is '{metric}', which this task does not have.{suggestion(metric, task.metric_names)} "
            f"It has {', '.join(task.metric_names)}."
        )
    options = _resolve(given, task)
    order = _order(options, task)

    def feed(batching: Batching) -> TrainingFeed:
        return TrainingFeed(task.collator, order, batching, options.seed)

    workload = replace(task.workload, feed=feed if len(order) else None)
    plan = selection.make_plan(options, workload, cluster)
    return Setup(options, task, order, workload, plan, cluster, idle_notes(given, plan.backend, plan.precision))
