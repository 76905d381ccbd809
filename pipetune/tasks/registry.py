"""The one table of tasks."""

from __future__ import annotations

from typing import Callable, NamedTuple

from pipetune.options.training import DEFAULT_MODEL, DEFAULT_T5
from pipetune.tasks.classification.inference import ClassificationInference
from pipetune.tasks.classification.task import ClassificationTask
from pipetune.tasks.ranking.inference import RankingInference
from pipetune.tasks.ranking.task import RankingTask
from pipetune.tasks.task import Inference, Task
from pipetune.tasks.text_to_text.inference import TextToTextInference
from pipetune.tasks.text_to_text.task import TextToTextTask


class TaskKind(NamedTuple):
    """How a task is trained, and how its models are applied."""

    training: Callable[..., Task]  # (options, pretrained, data access), and `evaluator=` if it takes one
    inference: type[Inference]
    default_model: str
    takes_evaluator: bool = False


# By the option `task`.
TASKS = {
    "text_to_text": TaskKind(TextToTextTask, TextToTextInference, DEFAULT_T5, takes_evaluator=True),
    "ranking": TaskKind(RankingTask, RankingInference, DEFAULT_MODEL),
    "classification": TaskKind(ClassificationTask, ClassificationInference, DEFAULT_MODEL),
}
