"""Picks the task that options, or a saved model, call for."""

from __future__ import annotations

from pipetune.model.pretrained import Pretrained
from pipetune.options.fields import flag
from pipetune.options.inference import TASK_OPTIONS, EvaluateOptions
from pipetune.options.training import Options
from pipetune.tasks.classification.applying import AppliedClassifier
from pipetune.tasks.classification.task import ClassificationTask
from pipetune.tasks.ranking.applying import AppliedRanker
from pipetune.tasks.ranking.task import RankingTask
from pipetune.tasks.task import AppliedModel, Reading, Task
from pipetune.tasks.text_to_text.applying import AppliedWriter
from pipetune.tasks.text_to_text.metrics import Evaluator
from pipetune.tasks.text_to_text.task import TextToTextTask
from pipetune.utilities.errors import UserError


def make_task(options: Options, reading: Reading, evaluator: Evaluator | None) -> Task:
    if options.task == "text_to_text":
        return TextToTextTask(options, reading, evaluator)
    if evaluator:
        raise UserError("An evaluator scores generated texts, so it needs task text_to_text. Leave it out.")
    return RankingTask(options, reading) if options.task == "ranking" else ClassificationTask(options, reading)


def open_model(options: EvaluateOptions) -> AppliedModel:
    """A cross-encoder ranks if it is given data files, and otherwise scores pairs as any regression does."""
    pretrained = Pretrained(options.as_run_options(), options.model)
    if pretrained.config.get("model_type") == "t5":
        task = "text_to_text"
    elif options.datafiles or options.qrels or pretrained.settings.get("ranker", "").startswith("cedr"):
        task = "ranking"
    else:
        task = "classification"
    foreign = {name for names in TASK_OPTIONS.values() for name in names} - set(TASK_OPTIONS[task])
    unusable = sorted(map(flag, foreign & options.model_fields_set))
    if unusable:
        raise UserError(f"{', '.join(unusable)} cannot be used here, where {options.model} does {task}. Leave it out.")
    if task == "text_to_text":
        return AppliedWriter(options, pretrained)
    return AppliedRanker(options, pretrained) if task == "ranking" else AppliedClassifier(options, pretrained)
