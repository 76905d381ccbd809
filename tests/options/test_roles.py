"""The lists that follow from the roles, against literal ones."""

import pytest

import pipetune
from pipetune.options import roles
from pipetune.options.fields import leaves
from pipetune.options.inference import PredictOptions
from pipetune.options.reading import FileFormatOptions
from tests.options.loaders import from_flags

DATA_FILES = """dataset_dir data.train_file data.validation_file data.test_file data.submission_template datafiles qrels
    train_pairs valid_run test_run train_target_file validation_target_file test_target_file data.unlabelled_file"""
READING = FileFormatOptions.model_fields.keys() - {"id_column", "tag_names"}
CPU_LAYOUT = """global_batch.micro_batch_size global_batch.replicas global_batch.grad_acc_steps_per_replica backend
    layout pipeline.stages pipeline.device_mapping pipeline.schedule packing precision enable_recomputation
    enable_stochastic_rounding xla shard_optimizer_state fused_kernels compile_only dry_run"""


def test_what_may_change_on_resume():
    free_groups = ("Layout", "Output", "IPU", "Graphcore's, with no effect")
    free = {leaf.name for leaf in leaves(pipetune.Options) if leaf.group in free_groups}
    free |= {*DATA_FILES.split(), *CPU_LAYOUT.split(), "stop_after_updates", "do_test", "optimizer_opts.loss_scaling"}
    free |= {f"data.{name}" for name in READING}
    assert {leaf.name for leaf in leaves(pipetune.Options)} - set(roles.FIXED_ON_RESUME) == free


def test_the_input_paths():
    assert set(roles.INPUT_PATHS) == {
        *DATA_FILES.split(),
        "model",
        "tokenizer",
        "teacher",
        "pretrained_ckpt_path",
        "later_phases",
        "first_stage",
    }


def test_the_layout_options_of_a_back_end():
    assert roles.layout_options("cpu") == CPU_LAYOUT.split()
    not_on_ipus = set(CPU_LAYOUT.split()) - set(roles.layout_options("ipu"))
    assert not_on_ipus == {"xla", "shard_optimizer_state", "fused_kernels"}
    assert {"ipu_config.version", "use_outlining"} <= set(roles.layout_options("ipu"))


@pytest.mark.parametrize(
    ("flags", "may_differ"),
    [
        ("--seed 1", False),
        ("--stop-after-updates 1", False),
        ("--global-batch.size 8", False),
        ("--model m", True),
        ("--data.train-file f", True),
        ("--packing no", True),
        ("--do-test", True),
        ("--name n", True),
    ],
)
def test_workers_share_the_recipe_but_not_its_paths(flags, may_differ):
    assert (roles.shared_by_workers(from_flags(*flags.split())) == roles.shared_by_workers(from_flags())) == may_differ


def test_only_rows_to_predict_count_as_a_test_input():
    flags = ["--data.test-file", "--test-run", "--data.submission-template", "--test-target-file"]
    assert [roles.names_test_input(from_flags(name, "f")) for name in flags] == [True, True, False, False]


@pytest.mark.parametrize(
    ("task", "foreign"),
    [
        ("classification", "--datafiles --num-beams --target-file"),
        ("ranking", "--label-separator --num-beams --target-file"),
        ("text_to_text", "--datafiles --text-pair"),
    ],
)
def test_the_flags_that_a_task_does_not_take(task, foreign):
    given = dict.fromkeys(
        ["model", "datafiles", "num_beams", "target_file", "label_separator", "text", "text_pair"], "1"
    )
    assert roles.flags_foreign_to(task, PredictOptions(**given, long_texts="head")) == foreign.split()
