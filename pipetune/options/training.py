"""Every option, declared once. Flags, `--help` and docs/options.md are generated from these models."""

# Pydantic evaluates these annotations at run time, on Python 3.8 too, so they use the `typing` spellings.
# ruff: noqa: UP006, UP007, UP045

from __future__ import annotations

from typing import Any, Dict, List, Literal, Optional, Union

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator
from typing_extensions import Annotated

from pipetune.options.aliases import translate_keys
from pipetune.options.fields import OneOrMore, Section, any_case, option

DEFAULT_MODEL, DEFAULT_T5 = "sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small"
DOCUMENT_LENGTH, TARGET_LENGTH = 800, 128

GlueTaskName = Annotated[
    Literal["cola", "mnli", "mrpc", "qnli", "qqp", "rte", "sst2", "stsb", "wnli"],
    any_case(
        "cola", "mnli", "mrpc", "qnli", "qqp", "rte", "sst2", "stsb", "wnli", **{"sst-2": "sst2", "sts-b": "stsb"}
    ),
]
Problem = Literal["single_label", "multi_label", "regression"]
RankerName = Literal["vanilla_bert", "cedr_knrm", "cedr_pacrr", "cedr_drmm"]
Precision = Literal["float32", "float16", "mixed_float16", "mixed_bfloat16"]
LogLevel = Annotated[
    Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], any_case("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
]


class BertConfig(Section):
    vocab_size: PositiveInt = option(30522, "Rows of the word table.")
    hidden_size: PositiveInt = option(768, "Width of the hidden states.")
    num_hidden_layers: PositiveInt = option(12, "Encoder blocks.")
    num_attention_heads: PositiveInt = option(12, "Attention heads per block.")
    intermediate_size: PositiveInt = option(3072, "Width of the feed-forward layers.")
    hidden_act: str = option("gelu", "Activation: gelu (exact), gelu_new (tanh form), relu or silu.")
    hidden_dropout_prob: float = option(0.1, "Dropout on hidden states.", ge=0, lt=1)
    attention_probs_dropout_prob: float = option(0.1, "Dropout on attention weights.", ge=0, lt=1)
    max_position_embeddings: PositiveInt = option(512, "Rows of the position table.")
    type_vocab_size: PositiveInt = option(2, "Rows of the token-type table.")
    initializer_range: PositiveFloat = option(0.02, "Standard deviation of the random weights.")
    layer_norm_eps: PositiveFloat = option(1e-12, "Layer norm's epsilon.")
    position_embedding_type: Literal["absolute"] = option("absolute", "The kind of positions.")


class FileFormatOptions(Section):
    """How to read a table. `predict` and `evaluate` take these too."""

    text_columns: OneOrMore = option(list, "One text column, or two for pairs: names, or numbers from 1.", max_length=2)
    label_column: OneOrMore = option(list, "The label column, or one 0/1 column per label.")
    id_column: Optional[str] = option(None, "The column that names each row in predictions.")
    header: Optional[bool] = option(None, "Whether the first row holds column names. Unset: detected.")
    delimiter: Optional[str] = option(None, "The character between cells, or 'tab'. Unset: detected.")
    encoding: Optional[str] = option(None, "The text encoding, such as cp1251. Unset: detected.")
    quoting: Optional[bool] = option(None, "Whether double quotes enclose cells or are plain text. Unset: detected.")
    sheet: Optional[str] = option(None, "The sheet of a workbook that has several.")
    label_separator: Optional[str] = option(None, "What separates several labels in one cell. Unset: detected.")


class DataOptions(FileFormatOptions):
    train_file: OneOrMore = option(list, "Your training file or files, in place of a GLUE task.")
    validation_file: OneOrMore = option(list, "Validation file or files. Unset: split off the training rows.")
    test_file: OneOrMore = option(list, "File or files to predict after training, and to score if labelled.")
    hub_dataset: Optional[str] = option(None, "A Hugging Face data set, as owner/name or owner/name:config.")
    test_text_columns: OneOrMore = option(list, "The test file's text columns, if named differently.", max_length=2)
    problem: Optional[Problem] = option(None, "The kind of labels. Unset: inferred and printed.")
    validation_fraction: float = option(0.1, "The share of rows held out when none are given.", ge=0, lt=1)
    class_weights: Union[Literal["balanced"], Dict[str, PositiveFloat], None] = option(
        None, "Loss weights: 'balanced', or a mapping such as {spam: 5}; unnamed classes get 1."
    )
    balanced_sampling: bool = option(False, "Each epoch, draw as many rows of every class as the rarest has.")
    submission_template: Optional[str] = option(None, "A table of ids to fill with test probabilities, joined by id.")


class Phase(Section):
    """Further training on other files, with the same weights and optimizer state and a schedule of its own."""

    train_file: OneOrMore = option(..., "The file or files of this phase.", min_length=1)
    num_epochs: PositiveFloat = option(1, "Passes over them.")
    total_num_train_samples: Optional[PositiveInt] = option(None, "Examples to train on, in place of num_epochs.")
    balanced_sampling: bool = option(False, "As data.balanced_sampling, for this phase.")


class GlobalBatchOptions(Section):
    size: Optional[PositiveInt] = option(
        None, "Examples per update. Unset: micro batch x replicas x accumulation, or 32 if neither of those is set."
    )
    micro_batch_size: Optional[PositiveInt] = option(None, "Rows per micro-batch; a packed row holds several examples.")
    replicas: Optional[PositiveInt] = option(None, "Copies of the pipeline that share an update.")
    grad_acc_steps_per_replica: Optional[PositiveInt] = option(None, "Micro-batches per replica per update.")

    @property
    def examples_per_update(self) -> int:
        if self.size:
            return self.size
        if self.micro_batch_size is None and self.grad_acc_steps_per_replica is None:
            return 32
        return (self.micro_batch_size or 1) * (self.replicas or 1) * (self.grad_acc_steps_per_replica or 1)


class LearningRateOptions(Section):
    schedule_name: Literal["up_down", "cosine", "constant", "warmupconstant", "warmuplinear", "constantlinear"] = (
        option("up_down", "The shape of the schedule.")
    )
    max_learning_rate: Optional[PositiveFloat] = option(
        None, "The peak rate. Unset: chosen from the model's width; 3e-4 for T5."
    )
    head_learning_rate: Optional[PositiveFloat] = option(
        None,
        "The peak rate of the pooler and head. Unset: max_learning_rate, times 10 if that is an encoder's default.",
    )
    warmup_frac: float = option(0.1, "The share of updates over which the rate rises.", ge=0, le=1)
    warmup_updates: Optional[NonNegativeInt] = option(None, "Their number, in place of warmup_frac.")


class OptimizerOptions(Section):
    name: Annotated[Literal["AdamW", "LAMB", "SGD"], any_case("AdamW", "LAMB", "SGD")] = option("AdamW", "Update rule.")
    learning_rate: LearningRateOptions = option(LearningRateOptions, "")
    weight_decay_rate: float = option(0.01, "Decay per unit of learning rate; not on biases and norms.", ge=0)
    max_grad_norm: Optional[float] = option(1.0, "Clip the whole model's gradient norm here; 0 or null: never.", ge=0)
    beta1: float = option(0.9, "Decay of the first moment (AdamW, LAMB).", ge=0, lt=1)
    beta2: float = option(0.999, "Decay of the second moment (AdamW, LAMB).", ge=0, lt=1)
    epsilon: Optional[PositiveFloat] = option(None, "Added to the denominator. Unset: 1e-8 for AdamW, 1e-6 for LAMB.")
    momentum: float = option(0.0, "Momentum (SGD).", ge=0, lt=1)
    loss_scaling: Optional[PositiveFloat] = option(
        None, "A fixed loss scale for float16. Unset: dynamic on CPU and GPU, 1024 on the IPU."
    )

    @property
    def resolved_epsilon(self) -> float:
        return self.epsilon or (1e-6 if self.name == "LAMB" else 1e-8)

    @property
    def moment_names(self) -> tuple[str, ...]:
        """The tensors that the optimizer keeps for each weight."""
        if self.name == "SGD":
            return ("momentum",) if self.momentum else ()
        return ("first_moment", "second_moment")


class PipelineOptions(Section):
    stages: Union[Literal["auto"], PositiveInt, List[List[str]]] = option(
        "auto",
        "Blocks per stage (emb, hid, pool, head; T5: emb, enc, dec, head), a number of stages, or auto.",
    )
    device_mapping: Optional[List[NonNegativeInt]] = option(None, "The device of each stage. Unset: 0, 1, 2, ...")
    schedule: Annotated[
        Optional[Literal["fill_drain", "1f1b", "sequential"]],
        any_case("fill_drain", "1f1b", "sequential", grouped="fill_drain", interleaved="1f1b"),
    ] = option(None, "The order of forward and backward passes. Unset: 1f1b; on the IPU fill_drain (Grouped).")

    @field_validator("stages", mode="before")
    @classmethod
    def _split_stage_strings(cls, value: Any) -> Any:
        """Reads `emb,hid hid,pool,head`, the form that is easy to type as a flag."""
        if isinstance(value, list):
            return [stage.replace(",", " ").split() if isinstance(stage, str) else stage for stage in value]
        return [value.replace(",", " ").split()] if isinstance(value, str) and "," in value else value


class ValidationOptions(Section):
    every: Union[Literal["epoch", "end"], PositiveInt] = option(
        "epoch", "Validate each epoch, each N updates, or once."
    )
    metric: Optional[str] = option(None, "The score that picks the model to export. Unset: the task's first.")
    patience: Optional[PositiveInt] = option(None, "Stop after this many validations without a better score.")


class CheckpointOptions(Section):
    every_updates: Optional[PositiveInt] = option(None, "Save after this many updates.")
    every_minutes: Optional[PositiveFloat] = option(10, "Save when this much time has passed since the last save.")
    keep: PositiveInt = option(2, "How many of the newest to keep; the best is kept as well.")


class IpuOptions(Section):
    matmul_available_memory_proportion_per_pipeline_stage: Optional[List[float]] = option(
        None, "The share of tile memory that a matrix product may use: one value per IPU, despite the name."
    )
    replicated_tensor_sharding: bool = option(False, "Split off-chip optimizer state across replicas.")
    recomputation_mode: Optional[Literal["RecomputeThenBackpropagate", "RecomputeAndBackpropagateInterleaved"]] = (
        option(None, "Unset: interleaved, with a checkpoint after each block, where the schedule allows it.")
    )
    executable_cache_path: Optional[str] = option(None, "Where compiled programs are kept. Unset: TF_POPLAR_FLAGS.")
    version: Literal["ipu2", "ipu21"] = option("ipu2", "The chip that --compile-only compiles for.")
    use_ipu_model: bool = option(False, "Run on the SDK's emulator.")


class Options(Section):
    """All that a run is told. Graphcore's names are accepted too."""

    task: Literal["classification", "ranking", "text_to_text"] = option(
        "classification", "Classification includes regression. Setting datafiles implies ranking.", group="Model"
    )
    model: Optional[str] = option(None, f"A hub name or a folder. Unset: {DEFAULT_MODEL}, or {DEFAULT_T5}.")
    tokenizer: Optional[str] = option(None, "A hub name or a folder. Unset: the model's own.")
    pretrained_ckpt_path: Optional[str] = option(
        None, "Start from these weights: a run folder, a checkpoint, an export or a Graphcore pretraining checkpoint."
    )
    dropout: Optional[float] = option(None, "Overrides all the model's dropout rates.", ge=0, lt=1)
    max_seq_length: Optional[PositiveInt] = option(None, "Tokens per example. Unset: the model's limit; 512 for T5.")
    long_texts: Literal["head", "head_tail", "windows"] = option(
        "head",
        "What to keep of a longer text: its start, both ends, or all of it in windows whose logits are averaged.",
    )
    use_qkv_bias: bool = option(True, "False zeroes and freezes the query, key and value biases.")
    use_projection_bias: bool = option(True, "False zeroes and freezes the attention output bias.")
    bert_config: Optional[BertConfig] = option(None, "", group="A BERT with random weights, in place of --model")

    glue_task: GlueTaskName = option("mrpc", "The GLUE task.", group="GLUE")
    dataset_dir: Optional[str] = option(None, "The folder with GLUE's TSV files. If they are not there: downloaded.")
    generated_dataset: bool = option(False, "Use made-up rows of the task's shape, to test a set-up.")

    data: DataOptions = option(DataOptions, "", group="Your own data")
    later_phases: List[Phase] = option(list, "Files to go on training with: [{train_file: F, num_epochs: N}, ...].")

    ranker: RankerName = option("vanilla_bert", "The head.", group="Ranking")
    datafiles: OneOrMore = option(list, "Texts: lines of `query` or `doc`, an id and the text, with tabs between.")
    qrels: Optional[str] = option(None, "TREC judgements, for all splits.")
    train_pairs: Optional[str] = option(None, "Candidates to draw pairs from: `query document` lines, or a TREC run.")
    valid_run: Optional[str] = option(None, "The first-stage TREC run to validate on.")
    test_run: Optional[str] = option(None, "A TREC run to re-rank after training, and to score if it is judged.")
    pairs_per_epoch: PositiveInt = option(512, "Pairs are drawn without end; this many count as an epoch.")
    max_query_length: Optional[PositiveInt] = option(None, "Tokens kept of a query. Unset: 20; 64 for vanilla_bert.")
    max_document_length: PositiveInt = option(DOCUMENT_LENGTH, "Tokens kept of a document, over all its chunks.")

    prefix: Optional[str] = option(None, "Put before every source. Unset: the export's, or none.", group="Text to text")
    max_target_length: PositiveInt = option(TARGET_LENGTH, "Tokens per target, trained on or generated.")
    num_beams: PositiveInt = option(1, "The width of the search; 1 is greedy.", le=64)
    train_target_file: OneOrMore = option(list, "Targets, line by line, if data.train_file holds one source a line.")
    validation_target_file: OneOrMore = option(list, "The same for data.validation_file.")
    test_target_file: OneOrMore = option(list, "The same for data.test_file.")

    do_training: bool = option(True, "Train.", group="Recipe")
    do_validation: bool = option(True, "Score the validation rows.")
    do_test: Optional[bool] = option(None, "Predict the test rows. Unset: only if your own data has some.")
    seed: int = option(1984, "Fixes the data order, new weights and dropout.", ge=0, lt=2**32)
    num_epochs: Optional[PositiveFloat] = option(None, "Passes over the data. Unset: 3, and up to 10 for small sets.")
    total_num_train_samples: Optional[PositiveInt] = option(None, "Examples to train on, in place of num_epochs.")
    stop_after_updates: Optional[PositiveInt] = option(None, "Stop early, without changing the schedule.")
    global_batch: GlobalBatchOptions = option(GlobalBatchOptions, "")
    optimizer_opts: OptimizerOptions = option(OptimizerOptions, "")
    validation: ValidationOptions = option(ValidationOptions, "")

    backend: Literal["auto", "ipu", "gpu", "cpu"] = option("auto", "Where to run.", group="Layout")
    layout: Literal["auto", "exact"] = option("auto", "Let the back end pick its fastest layout, or run it as written.")
    pipeline: PipelineOptions = option(PipelineOptions, "")
    packing: bool = option(True, "Let several examples share a row.")
    precision: Literal["auto", Precision] = option("auto", "auto: float32 on CPU, mixed on GPU, float16 on IPU.")
    enable_recomputation: Optional[bool] = option(
        None, "Recompute activations in the backward pass. Unset: on the IPU, and elsewhere if memory is short."
    )
    enable_stochastic_rounding: bool = option(True, "Round float16 weights at random, so that small updates count.")
    xla: Optional[bool] = option(None, "Use static shapes and XLA. Unset: on GPUs.")
    fused_kernels: bool = option(True, "On a CPU in float32, run encoder blocks and AdamW as compiled kernels.")
    compile_only: bool = option(False, "Compile every graph of the run and stop; for CI.")
    dry_run: bool = option(False, "Check the options, print the plan and stop; needs no TensorFlow.")

    name: Optional[str] = option(None, "The start of the run's name. Unset: the config's name.", group="Output")
    output_dir: str = option("runs", "The folder in which each run gets a folder of its own.")
    run_dir: Optional[str] = option(None, "The exact run folder.")
    resume: Optional[str] = option(None, "A run folder to continue.")
    checkpoint: CheckpointOptions = option(CheckpointOptions, "")
    save_ckpt_path: Optional[str] = option(None, "Keep checkpoints under this folder, not in the run folder.")
    global_batches_per_log: PositiveInt = option(10, "Updates per logged record, and per execution on the IPU.")
    logging: LogLevel = option("INFO", "How much to print. DEBUG shows TensorFlow's own messages.")
    enable_tensorboard: bool = option(False, "Write TensorBoard events; needs the tensorboard extra.")
    enable_wandb: bool = option(False, "Log to wandb; offline if there is no login or no network.")
    wandb_entity_name: Optional[str] = option(None, "The wandb team. Unset: your default.")
    wandb_project_name: Optional[str] = option(None, "The wandb project. Unset: WANDB_PROJECT, or pipetune.")
    wandb_tags: OneOrMore = option(list, "Tags for the wandb run.")

    ipu_config: IpuOptions = option(IpuOptions, "", group="IPU")
    replace_layers: bool = option(True, "Use the IPU's dropout, layer norm, GELU and lookups.")
    use_outlining: bool = option(True, "Share code between blocks, to save tile memory.")
    embedding_serialization_factor: Optional[PositiveInt] = option(
        None, "Slices of the word lookup; must divide the vocabulary. Unset: 2 if it does, else 1."
    )
    optimizer_state_offchip: bool = option(True, "Keep optimizer state in streaming memory.")
    matmul_partials_type: Optional[Literal["half", "float"]] = option(None, "Unset: half in float16, else float.")
    fp_exceptions: bool = option(False, "Stop at an invalid operation, division by zero or overflow.")
    min_remote_tensor_size: NonNegativeInt = option(50000, "Bytes below which a tensor stays on chip.")

    use_qkv_split: bool = option(False, "Q, K and V are always three tensors.", group="Graphcore's, with no effect")
    use_cls_layer: bool = option(False, "Concerns the masked-language head only.")
    use_prediction_bias: bool = option(True, "Concerns the masked-language head only.")
    max_predictions_per_seq: Optional[int] = option(None, "Concerns the masked-language head only.")

    @model_validator(mode="before")
    @classmethod
    def _accept_other_names(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return translate_keys({"task": "ranking", **values} if values.get("datafiles") else values)  # as CEDR's flags

    @property
    def uses_own_data(self) -> bool:
        data = self.data
        return bool(data.train_file or data.validation_file or data.test_file or data.hub_dataset)
