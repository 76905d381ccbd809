"""What is said, and saved, of options that have no effect."""

import pytest

from pipetune.options.no_effect import effective_values, no_effect_notes
from tests.options.loaders import from_flags


def test_options_without_effect_are_listed():
    options = from_flags("--use-outlining", "--optimizer-opts.momentum", ".9", "--wandb-tags", "a", "--seed", "1")
    assert no_effect_notes(options, "cpu", "float32") == [
        "No effect, as the back end is cpu, not ipu: use_outlining",
        "No effect, as the optimizer is AdamW: optimizer_opts.momentum",
        "No effect, as enable_wandb is off: wandb_tags",
    ]
    assert no_effect_notes(from_flags("--use-outlining"), "ipu", "float16") == []


@pytest.mark.parametrize(
    ("flags", "backend", "note"),
    [
        ("--use-cls-layer", "ipu", "there is no masked-language head: use_cls_layer"),
        ("--num-beams 2 --qrels q", "cpu", "the task is classification: qrels, num_beams"),
        (
            "--datafiles d --glue-task rte --data.no-label x",
            "cpu",
            "the task is ranking: glue_task, data.no_label",
        ),
        ("--task text_to_text --data.label-separator ;", "cpu", "the task is text_to_text: data.label_separator"),
        ("--ipu-config.version ipu21", "gpu", "the back end is gpu, not ipu: ipu_config.version"),
        ("--fused-kernels", "gpu", "the back end is gpu, not cpu: fused_kernels"),
        ("--xla --fused-kernels", "cpu", "xla is on: fused_kernels"),
        ("--shard-optimizer-state", "cpu", "xla is off: shard_optimizer_state"),
        ("--xla false", "gpu", "a GPU always runs XLA: xla"),
        ("--topology v3-8", "tpu", "a real run finds its own devices: topology"),
        ("--topology h100 --dry-run", "cpu", "the back end is cpu, not tpu or gpu: topology"),
        ("--topology v3-8 --compile-only", "gpu", "the back end is gpu, not tpu: topology"),
        ("--xla", "ipu", "the IPU always compiles static shapes: xla"),
        ("--do-training no --optimizer-opts.momentum .9", "cpu", "do_training is off: optimizer_opts.momentum"),
        ("--do-validation no --validation.patience 2", "cpu", "do_validation is off: validation.patience"),
        ("--do-test no --data.test-file t", "cpu", "do_test is off: data.test_file"),
        ("--data.test-file t --glue-task rte", "cpu", "the run has its own data: glue_task"),
        ("--data.sheet s --data.balanced-sampling", "cpu", "the data is a GLUE task: data.sheet"),
    ],
)
def test_each_part_of_a_role_gives_its_reason(flags, backend, note):
    assert no_effect_notes(from_flags(*flags.split()), backend, "float32") == [f"No effect, as {note}"]


def test_only_the_defaults_without_effect_are_left_out_of_the_saved_config():
    values = effective_values(from_flags("--use-outlining"), "cpu", "float32")
    assert values["data"] == {"positive_class": None, "class_weights": None, "balanced_sampling": False}
    assert {"use_outlining", "fused_kernels", "glue_task"} <= set(values)
    assert not {"ipu_config", "replace_layers", "ranker", "wandb_tags", "use_qkv_split"} & set(values)
