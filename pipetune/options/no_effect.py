"""Which options have no effect on a given run. None is ignored in silence."""

from __future__ import annotations

from typing import Iterator, Sequence

from pipetune.options.fields import given_names, leaves
from pipetune.options.training import Options
from pipetune.utilities import nested

_IPU_ONLY = (
    "ipu_config",
    "replace_layers",
    "use_outlining",
    "embedding_serialization_factor",
    "optimizer_state_offchip",
    "matmul_partials_type",
    "fp_exceptions",
    "min_remote_tensor_size",
)
_ADAM_ONLY = ("optimizer_opts.beta1", "optimizer_opts.beta2", "optimizer_opts.epsilon")
_TRAINING_ONLY = ("optimizer_opts", "num_epochs", "total_num_train_samples", "stop_after_updates", "checkpoint")
_NOT_FOR_T5 = (
    *("use_qkv_bias", "use_projection_bias", "data.problem", "data.label_separator"),
    *("data.class_weights", "data.balanced_sampling", "data.submission_template"),
)


def _options_of(group: str) -> list[str]:
    return [leaf.name for leaf in leaves(Options) if leaf.group == group]


def _rules(options: Options, backend: str, precision: str) -> Iterator[tuple[bool, Sequence[str], str]]:
    """(whether the rule holds, options or sections, the reason)"""
    optimizer = options.optimizer_opts
    yield True, ("use_qkv_split",), "Q, K and V are always three tensors, which gives the same results"
    yield True, ("use_cls_layer", "use_prediction_bias", "max_predictions_per_seq"), "there is no masked-language head"
    task = f"the task is {options.task}"
    yield options.task != "ranking", _options_of("Ranking"), task
    yield options.task != "text_to_text", _options_of("Text to text"), task
    yield options.task == "ranking", (*_options_of("GLUE"), "data", "later_phases", "long_texts"), task
    yield options.task == "text_to_text", _NOT_FOR_T5, task
    yield backend != "ipu", _IPU_ONLY, f"the back end is {backend}, not ipu"
    yield backend == "ipu", ("xla",), "the IPU always compiles static shapes"
    yield backend != "cpu", ("fused_kernels",), f"the back end is {backend}, not cpu"
    yield not options.replace_layers, ("embedding_serialization_factor",), "replace_layers is off"
    yield (
        not options.do_training,
        (*_TRAINING_ONLY, "save_ckpt_path", "dropout", "validation", "train_pairs"),
        "do_training is off",
    )
    yield not options.do_validation, ("validation", "data.validation_file", "valid_run"), "do_validation is off"
    yield options.do_test is False, ("data.test_file", "data.submission_template", "test_run"), "do_test is off"
    yield bool(options.model), ("bert_config",), "model is set"
    yield options.uses_own_data, ("glue_task", "dataset_dir", "generated_dataset"), "the run has its own data"
    yield not options.uses_own_data, (*_FILE_OPTIONS, "later_phases"), "the data is a GLUE task"
    yield options.generated_dataset, ("dataset_dir",), "generated_dataset is on"
    yield bool(options.total_num_train_samples), ("num_epochs",), "total_num_train_samples is set"
    yield optimizer.name == "SGD", _ADAM_ONLY, "the optimizer is SGD"
    yield optimizer.name != "SGD", ("optimizer_opts.momentum",), f"the optimizer is {optimizer.name}"
    is_constant = optimizer.learning_rate.schedule_name == "constant"
    warmup = "optimizer_opts.learning_rate.warmup_frac", "optimizer_opts.learning_rate.warmup_updates"
    yield is_constant, warmup, "the schedule is constant"
    yield optimizer.learning_rate.warmup_updates is not None, warmup[:1], "warmup_updates is set"
    yield (
        precision not in ("float16", "mixed_float16"),
        ("optimizer_opts.loss_scaling",),
        f"the precision is {precision}",
    )
    yield precision != "float16", ("enable_stochastic_rounding",), f"the precision is {precision}"
    yield options.validation.every == "end", ("validation.patience", "validation.metric"), "validation.every is end"
    yield not options.enable_wandb, ("wandb_entity_name", "wandb_project_name", "wandb_tags"), "enable_wandb is off"


_FILE_OPTIONS = tuple(
    f"data.{name}"
    for name in type(Options().data).model_fields
    if name not in ("class_weights", "balanced_sampling")  # these apply to GLUE too
)


def _under(name: str, prefixes: Sequence[str]) -> bool:
    return any(name == prefix or name.startswith(prefix + ".") for prefix in prefixes)


def idle_notes(options: Options, backend: str, precision: str) -> list[str]:
    """One line per reason, naming the options that were set in vain."""
    values = options.model_dump()
    given = [name for name in given_names(options) if nested.get(values, name) not in (None, [])]
    notes = []
    for holds, prefixes, reason in _rules(options, backend, precision):
        idle = [name for name in given if holds and _under(name, prefixes)]
        given = [name for name in given if name not in idle]
        if idle:
            notes.append(f"No effect, as {reason}: {', '.join(idle)}")
    return notes


def effective_values(options: Options, backend: str, precision: str) -> dict[str, object]:
    """All options, less the defaults that had no effect: repeating a run should not complain of those."""
    values, given = options.model_dump(), set(given_names(options))
    idle = [prefix for holds, prefixes, _ in _rules(options, backend, precision) if holds for prefix in prefixes]
    for name, _ in list(nested.flatten(values)):
        if _under(name, idle) and not _under(name, list(given)):
            values = nested.without(values, name)
    return {key: value for key, value in values.items() if value != {}}
