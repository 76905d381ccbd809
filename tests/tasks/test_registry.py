"""The table of tasks."""

from typing import get_args

import pytest

import pipetune
from pipetune.options.fields import TaskName
from pipetune.tasks.registry import TASKS


def test_the_table_has_the_tasks_that_the_option_names():
    assert sorted(TASKS) == sorted(get_args(TaskName))


def test_only_a_task_that_generates_takes_an_evaluator(options):
    with pytest.raises(pipetune.UserError, match="needs task text_to_text"):
        pipetune.train(options(), evaluator=lambda *texts: 1.0)
