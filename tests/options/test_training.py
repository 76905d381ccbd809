"""The declarations of the options."""

import re
from typing import get_args

import pipetune
from pipetune.options.fields import BackendName, TaskName, leaves
from pipetune.options.flags import value_hint
from pipetune.options.inference import PredictOptions
from tests import kit


def test_every_option_is_read_somewhere():
    package = kit.ROOT / "pipetune"
    declaring = (package / "options/training.py", package / "options/inference.py")
    source = "".join(path.read_text() for path in package.rglob("*.py") if path not in declaring)
    indirect = ("bert_config.", "optimizer_opts.epsilon")  # passed on whole, and read through a property
    names = [
        leaf.name for leaf in leaves(pipetune.Options) if leaf.role.backends and not leaf.name.startswith(indirect)
    ]
    assert [name for name in names if not re.search(rf"[.\"]{name.rpartition('.')[2]}\b", source)] == []


def test_roles_name_only_tasks_back_ends_and_switches_that_exist():
    switches = {leaf.name for leaf in leaves(pipetune.Options) if value_hint(leaf) == "BOOL"}
    for leaf in (*leaves(pipetune.Options), *leaves(PredictOptions)):
        assert set(leaf.role.tasks) <= set(get_args(TaskName)), leaf.name
        assert set(leaf.role.backends) <= set(get_args(BackendName)), leaf.name
        assert set(leaf.role.needs) <= switches, leaf.name
        assert leaf.role.backends or leaf.role.why_unread, leaf.name


def test_roles_know_every_back_end():
    assert get_args(pipetune.Options.model_fields["backend"].annotation) == ("auto", *get_args(BackendName))
