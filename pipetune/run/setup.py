"""Everything that is settled before an engine starts: the task, the recipe and the layout."""

from __future__ import annotations

import importlib.util
import logging
import math
import os
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Mapping, Sequence

from pipetune.backends.backend import Backend, InferenceJob
from pipetune.backends.cluster import Cluster
from pipetune.backends.engine import Engine, InferenceEngine, Job
from pipetune.backends.plan import Plan, Workload
from pipetune.backends.registry import BACKENDS, select_backend
from pipetune.data_utils.batching.batches import Collator, TrainingFeed
from pipetune.data_utils.batching.order import Order, PhaseOrder
from pipetune.data_utils.history import NO_HISTORY, History
from pipetune.data_utils.tokens.tokenizer import Tokenizer
from pipetune.keras_extensions.graphcore_checkpoint import GraphcoreCheckpoint
from pipetune.model import stages as staging
from pipetune.model.blocks import frozen_parameters, model_width, parameter_count, parameters_of
from pipetune.model.pretrained import Pretrained
from pipetune.model.weights import Tensors
from pipetune.optimization.schedules import LearningRates
from pipetune.options.config_files import anchor_paths
from pipetune.options.fields import ROW_TASKS, flag
from pipetune.options.loading import replaced
from pipetune.options.migrations import VERSION_KEY
from pipetune.options.no_effect import effective_values, no_effect_notes
from pipetune.options.roles import names_test_input
from pipetune.options.training import ENCODER_TASKS, Options
from pipetune.run.folder import RunFolder
from pipetune.run.split_files import read_specs
from pipetune.tasks.registry import TASKS, with_recognised_task
from pipetune.tasks.task import DataAccess, Evaluator, Task
from pipetune.utilities import wording
from pipetune.utilities.errors import UserError, suggestion
from pipetune.utilities.wording import counted
from pipetune.utilities.writing import FORMAT_VERSION

log = logging.getLogger(__name__)

_FEWEST_EPOCHS, _MOST_EPOCHS, _ENOUGH_UPDATES = 3, 10, 500
_DEFAULT_HEAD_FACTOR = 10
_RATES = "optimizer_opts.learning_rate"
_OF_ROW_TASKS = ("folds", "fold", "later_phases", "keep_columns")


def default_learning_rate(width: int) -> float:
    """3e-5 suits BERT-base. Narrower models want more, up to BERT-Tiny's 5e-4."""
    return float(f"{min(5e-4, 3e-5 * (768 / width) ** 2):.2g}")


def _default_lora_rate(width: int) -> float:
    """An adapter starts from zero, as a head does, so both get about the head's usual learning rate."""
    return float(f"{min(1e-3, _DEFAULT_HEAD_FACTOR * default_learning_rate(width)):.2g}")


def _default_head_rate(options: Options, peak: float, width: int) -> float:
    """A new head learns ten times as fast as the encoder, up to ten times the encoder's default learning rate.

    Benchmarks keep their published recipes, with one learning rate. An adapter starts from zero, as the head does.
    """
    is_benchmark = not (options.uses_own_data or options.task == "ranking")
    if is_benchmark or options.lora.rank or options.task not in ENCODER_TASKS:
        return peak
    raised = _DEFAULT_HEAD_FACTOR * min(peak, default_learning_rate(width))
    return max(peak, float(f"{raised:.2g}"))


def _exported_weights(options: Options, task: Task) -> str:
    """Returns `validation.export`. Early stopping, or another metric than the usual one, asks for the best."""
    validation = options.validation
    asks_for_best = validation.patience or validation.metric not in (None, task.metric_names[0])
    return "last" if task.why_last_weights and not asks_for_best else "best"


def _resolve(options: Options, task: Task, pretrained: Pretrained, from_environment: Mapping[str, Any]) -> Options:
    """Fills in what was left to us, so that config.yml repeats the run even if our defaults change."""
    chosen = {**from_environment, **task.resolved_options, **pretrained.pinned_names}
    size = chosen.setdefault("global_batch.size", options.global_batch.examples_per_update)
    if options.do_training:
        rates = options.optimizer_opts.learning_rate
        width = model_width(task.workload.blocks)
        peak = chosen.get(f"{_RATES}.max_learning_rate", rates.max_learning_rate)
        if options.lora.rank and options.task in ENCODER_TASKS:
            chosen["lora.alpha"] = options.lora.scaled_by
            peak = peak or _default_lora_rate(width)
        peak = peak or default_learning_rate(width)
        head = chosen.get(f"{_RATES}.head_learning_rate", rates.head_learning_rate)
        if not any(parameter.in_head for parameter in parameters_of(task.workload.blocks)):
            head = head or peak
        chosen[_RATES] = {
            "max_learning_rate": peak,
            "head_learning_rate": head or _default_head_rate(options, peak, width),
        }
    if options.do_training and options.do_validation and options.validation.every != "end":
        chosen["validation.export"] = options.validation.export or _exported_weights(options, task)
    if task.samplers and not (options.num_epochs or chosen.get("num_epochs") or options.total_num_train_samples):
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


@dataclass(frozen=True)
class Setup:
    """A run that has been checked and planned, and has not yet begun."""

    options: Options  # resolved
    model_name: str
    task: Task
    order: Order
    workload: Workload
    backend: Backend
    plan: Plan
    cluster: Cluster
    notes: list[str]  # of options without effect, and of the choice of weights
    history: History

    @property
    def feed(self) -> TrainingFeed:
        return TrainingFeed(self.task.collator, self.order, self.options.seed, self.plan.batching)

    @property
    def leading_metric(self) -> str:
        return self.options.validation.metric or self.task.metric_names[0]

    @property
    def exports_best(self) -> bool:
        """Returns whether the validation rows choose the weights to save. Otherwise those are the last."""
        return self.options.validation.every != "end" and self.options.validation.export == "best"

    @cached_property
    def config(self) -> dict[str, Any]:
        """The content of config.yml."""
        values = anchor_paths(effective_values(self.options, self.backend.name, self.plan.precision), Path.cwd())
        if self.options.save_ckpt_path:
            values["save_ckpt_path"] = os.path.abspath(os.path.expanduser(self.options.save_ckpt_path))
        values = {name: value for name, value in values.items() if name not in ("run_dir", "resume")}
        return {VERSION_KEY: FORMAT_VERSION, **values}

    def describe(self) -> None:
        """Logs the model, the data, the recipe and the layout."""
        for note in self.notes:
            log.info("%s", note)
        blocks = self.workload.blocks
        trained = sum(parameter.size for parameter in parameters_of(blocks) if parameter.trainable)
        part = f", of which {trained:,} are trained" if frozen_parameters(blocks) else ""
        log.info("Model: %s, %s%s", self.model_name, counted(parameter_count(blocks), "parameter"), part)
        self.task.describe()
        if self.options.do_training:
            log.info("Recipe: %s", self._recipe())
        plan = self.plan
        for note in plan.notes:
            log.info("%s", note)
        estimates, footer = self.backend.estimates(plan, self.options, self.workload)
        columns: dict[str, Sequence[Any]] = {
            "stage": range(len(plan.stages)),
            "device": [f"{plan.backend}:{device}" for device in plan.device_mapping],
            "blocks": [staging.describe(stage) for stage in plan.stages],
            "parameters": [f"{parameter_count(stage):,}" for stage in plan.stages],
            **estimates,
        }
        table = wording.table(list(columns), list(zip(*columns.values())))
        log.info("Layout: %s", "\n".join(filter(None, [plan.headline, table, footer])))

    def _recipe(self) -> str:
        options, rates = self.options, self.options.optimizer_opts.learning_rate
        schedule = f"{rates.schedule_name} schedule with peak {rates.max_learning_rate:g}"
        if rates.head_learning_rate != rates.max_learning_rate:
            schedule += f" (head {rates.head_learning_rate:g})"
        parts = [f"{options.global_batch.size} examples an update", options.optimizer_opts.name, schedule]
        epochs = " + ".join(f"{phase.examples / phase.sampler.epoch_size:.3g}" for phase in self.order.phases)
        if epochs:
            unit = "epoch" if epochs == "1" else "epochs"
            parts.insert(0, f"{counted(len(self.order), 'update')} in {epochs} {unit}")
        return ", ".join([*parts, f"seed {options.seed}"])

    def start_engine(self) -> Engine:
        job = Job(self.options, self.task.collator.collate([], {}, self.plan.batching.shape))
        if self.options.do_training:
            phase_updates = [phase.updates for phase in self.order.phases]
            rates = LearningRates.for_phases(self.options.optimizer_opts.learning_rate, phase_updates)
            job = replace(job, loss=self.task.loss, rates=rates)
        return self.backend.start(self.plan, job, self.cluster)


def host_engine(workload: Workload, collator: Collator, weights: Tensors) -> InferenceEngine:
    """A `HostEngine`. What a task fits with it is the same on every layout, and needs no program on a device."""
    engine, _ = BACKENDS["cpu"].start_inference(InferenceJob(Options.model_validate({}), workload, collator, weights))
    return engine


def _device_engine(backend: Backend, workload: Workload, collator: Collator, weights: Tensors) -> InferenceEngine:
    options = Options.model_validate({"backend": backend.name, "do_training": False})
    engine, _ = backend.start_inference(InferenceJob(options, workload, collator, weights))
    return engine


def _check_before_work(options: Options, evaluator: Evaluator | None, cluster: Cluster) -> None:
    if options.run_dir and cluster.is_chief and not (options.resume or options.compile_only):
        RunFolder(options.run_dir).check_unused()
    if not (options.do_training or options.do_validation or options.do_test or names_test_input(options)):
        raise UserError("do_training, do_validation and do_test are all off, so there is nothing to do. Turn one on.")
    unsupported = [flag(name) for name in _OF_ROW_TASKS if getattr(options, name) and options.task not in ROW_TASKS]
    if unsupported:
        raise UserError(
            f"The task {options.task} does not have {', '.join(unsupported)}; only {' and '.join(ROW_TASKS)} do. "
            "Leave that out."
        )
    if options.teacher and options.task == "classification" and not options.uses_own_data:
        raise UserError("A teacher needs your own texts to label. Add --data.unlabelled-file or --data.train-file.")
    if options.enable_tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise UserError("--enable-tensorboard needs TensorBoard. Install it with `pip install tensorboard`.")
    if evaluator and not TASKS[options.task].takes_evaluator:
        names = " or ".join(name for name, kind in TASKS.items() if kind.takes_evaluator)
        raise UserError(f"An evaluator scores generated texts, so it needs task {names}. Leave it out.")


def _data_access(options: Options, backend: Backend) -> DataAccess:
    if options.dry_run:
        return "local"
    if options.compile_only and backend.capabilities.compiles_without_data:
        return "lengths" if backend.capabilities.shapes_follow_data else "shapes"
    return "all"


def set_up(
    given: Options,
    evaluator: Evaluator | None = None,
    resumed: tuple[Tokenizer, Mapping[str, Any]] | None = None,
    history: History = NO_HISTORY,
) -> Setup:
    """Reads the data, resolves the options and plans the layout. Nothing later changes an option.

    `resumed` has the tokenizer and the config of a checkpoint.
    """
    given = with_recognised_task(given)
    backend = select_backend(given)
    from_environment = backend.prepare(given)
    cluster = backend.cluster(given)
    if not cluster.is_chief and given.logging != "DEBUG":
        logging.getLogger("pipetune").setLevel(logging.ERROR)
    _check_before_work(given, evaluator, cluster)

    kind = TASKS[given.task]
    extras: dict[str, Any] = {"evaluator": evaluator} if evaluator else {}
    has_own_devices = backend.name in ("gpu", "tpu") and cluster.size == 1
    open_engine = partial(_device_engine, backend) if has_own_devices else host_engine
    if kind.applies_models:
        extras["open_engine"] = open_engine
    pretrained = Pretrained(given, kind.default_model, GraphcoreCheckpoint, as_trained=True)
    if resumed:
        pretrained.tokenizer, pretrained.resumed_config = resumed
        history = replace(history, read_specs=read_specs(given, pretrained.resumed_config))
    access = _data_access(given, backend)
    task = kind.training(given, pretrained, access, history, **extras)
    if task.reading:
        task.reading.warn_of_unused_options()
    metric = given.validation.metric
    if metric and metric not in task.metric_names:
        raise UserError(
            f"validation.metric is '{metric}', which this task does not have.{suggestion(metric, task.metric_names)} "
            f"It has {', '.join(task.metric_names)}."
        )

    if access == "all":
        task.label_rows(open_engine, host_engine)
    options = _resolve(given, task, pretrained, from_environment)
    order = _order(options, task)
    feed = partial(TrainingFeed, task.collator, order, options.seed)
    workload = replace(task.workload, feed=feed if len(order) else None)
    plan = backend.plan(options, workload, cluster)
    notes = no_effect_notes(given, backend.name, plan.precision)
    if options.validation.export == "last" and not given.validation.export:
        notes.append(f"The last weights will be saved, since {task.why_last_weights} (--validation.export)")
    return Setup(options, pretrained.name, task, order, workload, backend, plan, cluster, notes, history)
