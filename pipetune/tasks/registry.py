"""The one table of tasks."""

from __future__ import annotations

import logging
from typing import Callable, NamedTuple

from pipetune.data_utils.sniffing.tasks import recognised_task
from pipetune.options.loading import replaced
from pipetune.options.training import DEFAULT_ANSWERING_MODEL, DEFAULT_MODEL, DEFAULT_T5, DEFAULT_TAGGER, Options
from pipetune.tasks.classification.inference import ClassificationInference
from pipetune.tasks.classification.task import ClassificationTask
from pipetune.tasks.embedding.inference import EmbeddingInference
from pipetune.tasks.embedding.task import EmbeddingTask
from pipetune.tasks.question_answering.inference import AnsweringInference
from pipetune.tasks.question_answering.task import AnsweringTask
from pipetune.tasks.ranking.inference import RankingInference
from pipetune.tasks.ranking.task import RankingTask
from pipetune.tasks.task import Inference, Task
from pipetune.tasks.text_to_text.inference import TextToTextInference
from pipetune.tasks.text_to_text.task import TextToTextTask
from pipetune.tasks.token_classification.inference import TaggingInference
from pipetune.tasks.token_classification.task import TaggingTask

log = logging.getLogger(__name__)


class TaskKind(NamedTuple):
    """How a task is trained, and how its models are applied."""

    training: Callable[..., Task]  # (options, pretrained, data access, history), and `evaluator=` if it takes one
    inference: type[Inference]
    default_model: str
    takes_evaluator: bool = False
    applies_models: bool = False  # to its data, before training. It then takes `open_engine=`


# By the option `task`.
TASKS = {
    "embedding": TaskKind(EmbeddingTask, EmbeddingInference, DEFAULT_MODEL, applies_models=True),
    "text_to_text": TaskKind(TextToTextTask, TextToTextInference, DEFAULT_T5, takes_evaluator=True),
    "ranking": TaskKind(RankingTask, RankingInference, DEFAULT_MODEL, applies_models=True),
    "question_answering": TaskKind(AnsweringTask, AnsweringInference, DEFAULT_ANSWERING_MODEL),
    "token_classification": TaskKind(TaggingTask, TaggingInference, DEFAULT_TAGGER),
    "classification": TaskKind(ClassificationTask, ClassificationInference, DEFAULT_MODEL),
}


def with_recognised_task(options: Options) -> Options:
    """Returns the options with the task that their first file is plainly for, if the user has not set one."""
    task = None if "task" in options.model_fields_set else recognised_task(options)
    if task is None:
        return options
    path = [*options.data.train_file, *options.data.validation_file, *options.data.test_file][0]
    log.info("By the form of %s, the task is %s. --task overrides that.", path, task)
    return replaced(options, {"task": task})
