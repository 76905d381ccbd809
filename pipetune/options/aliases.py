"""Other names for options: short ones, and those of Graphcore and CEDR that differ from ours."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from pipetune.options.reading import FileFormatOptions
from pipetune.utilities import nested
from pipetune.utilities.errors import UserError

SHORT_NAMES = {
    "lr": "optimizer_opts.learning_rate.max_learning_rate",
    "batch_size": "global_batch.size",
    "epochs": "num_epochs",
}

OPTION_ALIASES = {
    **SHORT_NAMES,
    "bert_model_name": "model",
    "ipu_config.pipeline_stages": "pipeline.stages",
    "ipu_config.pipeline_device_mapping": "pipeline.device_mapping",
    "ckpt_every_n_steps_per_execution": "checkpoint.every_updates",
    "initial_bert_weights": "pretrained_ckpt_path",
    "model_out_dir": "run_dir",
    "data.source_column": "data.text_columns",
    "data.target_column": "data.label_column",
    "data.keep_columns": "keep_columns",
}

# The options that `train` has under `data`. `predict`, `evaluate` and `export` take them with or without that prefix.
_UNDER_DATA = (*FileFormatOptions.model_fields, "problem", "keep_columns")
TRAINING_NAMES = {f"data.{name}": name for name in _UNDER_DATA}

# Flags of `predict`, `evaluate` and `export`.
APPLY_ALIASES = {
    "model_weights": "model",
    "run": "input",
    "out_path": "output",
    "source_column": "text_columns",
    "target_column": "label_column",
    "data.source_column": "text_columns",
    "data.target_column": "label_column",
    **TRAINING_NAMES,
}
INSPECT_ALIASES = {**APPLY_ALIASES, "data.train_file": "files", "train_target_file": "target_file"}

# None marks a layer of Graphcore's other applications: their GLUE configs may list it, and it matches nothing.
_BLOCK_ALIASES = {"glue_head": "head", "enc_out": None, "heads": None, "qa_head": None}
_SQUAD_BLOCK_ALIASES = {**_BLOCK_ALIASES, "qa_head": "head", "pool": None}

# Our name for a logged value, and the one that Graphcore's wandb dashboards read.
METRIC_ALIASES = {"loss": "glue_loss", "accuracy": "glue_accuracy", "compile_seconds": "Compilation Time"}


def translate_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with other option names replaced by ours."""
    translated = dict(values)
    for old, new in OPTION_ALIASES.items():
        value = nested.get(translated, old)
        if value is nested.MISSING:
            continue
        if old == "ckpt_every_n_steps_per_execution" and str(value).isdecimal():
            updates_per_execution = str(values.get("global_batches_per_log"))
            value = int(value) * (int(updates_per_execution) if updates_per_execution.isdecimal() else 1)
        if nested.get(translated, new) not in (nested.MISSING, value):
            raise UserError(f"'{old}' is another name for '{new}', and the two are set differently. Remove one.")
        translated = nested.with_value(nested.without(translated, old), new, value)
    return translated


def _has_only_head(stages: Any, head: str) -> bool:
    """Whether listed stages, which may not have been validated, end in the head of one of Graphcore's applications."""
    if not (isinstance(stages, list) and all(isinstance(stage, list) for stage in stages)):
        return False
    listed = {str(name) for stage in stages for name in stage}
    return head in listed and not listed & {"head", "glue_head"}


def is_for_squad(values: Mapping[str, Any]) -> bool:
    return _has_only_head(nested.get(values, "pipeline.stages"), "qa_head")


def block_aliases(stages: Sequence[Sequence[str]]) -> Mapping[str, str | None]:
    return _SQUAD_BLOCK_ALIASES if _has_only_head(stages, "qa_head") else _BLOCK_ALIASES


def check_purpose(values: Mapping[str, Any]) -> None:
    if _has_only_head(nested.get(values, "pipeline.stages"), "heads") and not is_for_squad(values):
        raise UserError(
            "This config is for Graphcore's pretraining (run_pretraining.py), which pipetune does not do: it has the "
            "head 'heads'. To fine-tune a classifier, use --config glue_base.yml. To start from a checkpoint of "
            "Graphcore's, use their glue_base_checkpoint_path.json with --pretrained-ckpt-path (docs/graphcore.md)."
        )
