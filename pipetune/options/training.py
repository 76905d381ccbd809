"""Every option, declared once with its role. Flags, `--help-all` and docs/options.md are generated from them."""

# Pydantic evaluates these annotations at run time, on Python 3.8 too, so they use the `typing` spellings.
# ruff: noqa: UP006, UP007, UP045

from __future__ import annotations

from functools import partial
from typing import Any, List, Literal, Optional, Union, get_args

from pydantic import (
    BeforeValidator,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from typing_extensions import Annotated

from pipetune.options.aliases import is_for_squad, translate_keys
from pipetune.options.data import CLASSIFICATION, DataFile, DataOptions, FilesOrTables, Training
from pipetune.options.fields import (
    ROW_TASKS,
    SPAN_TASKS,
    Answering,
    BackendName,
    Embedding,
    Layout,
    Output,
    Ranking,
    Recipe,
    RowTasks,
    Section,
    Spans,
    TaskName,
    TextToText,
)
from pipetune.options.memory_tables import with_tables_named
from pipetune.options.reading import OneOrMore, as_list


def _any_case(choices: Any, **synonyms: str) -> BeforeValidator:
    """Accepts the members of the `Literal` `choices` in any case, and Graphcore's `synonyms` for them."""
    spellings = {**{name.lower(): name for name in get_args(choices)}, **synonyms}
    return BeforeValidator(lambda value: spellings.get(value.lower(), value) if isinstance(value, str) else value)


MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DEFAULT_MODEL, DEFAULT_T5 = "sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small"
MULTILINGUAL_T5 = "bigscience/mt0-small"
DEFAULT_TAGGER = "distilbert/distilbert-base-uncased"
DEFAULT_CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DEFAULT_ANSWERING_MODEL = "distilbert/distilbert-base-cased-distilled-squad"

_GlueTask = Literal["cola", "mnli", "mrpc", "qnli", "qqp", "rte", "sst2", "stsb", "wnli"]
_Level = Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
_Optimizer = Literal["AdamW", "LAMB", "SGD"]
_Schedule = Literal["fill_drain", "1f1b", "sequential"]
GlueTaskName = Annotated[_GlueTask, _any_case(_GlueTask)]
LogLevel = Annotated[_Level, _any_case(_Level)]
Dimensions = Annotated[List[PositiveInt], BeforeValidator(as_list)]
LongTexts = Literal["head", "head_tail", "windows"]
Pooling = Literal["first", "mean"]
HeadStart = Literal["random", "priors", "probe"]
RankerName = Literal["vanilla_bert", "cedr_knrm", "cedr_pacrr", "cedr_drmm"]
Precision = Literal["float32", "float16", "mixed_float16", "mixed_bfloat16"]
TpuTopology = Literal["v2-8", "v3-8", "v4-8", "v5e-1", "v5e-4", "v5e-8", "v5p-8", "v6e-1", "v6e-4", "v6e-8"]
GpuTopology = Literal[
    "h100", "h100x2", "h100x4", "h100x8", "a100", "a100x2", "a100x4", "a100x8",
    "l4", "l4x2", "l4x4", "l4x8", "t4", "t4x2", "t4x4", "t4x8",
]  # fmt: skip
Topology = Literal[TpuTopology, GpuTopology]

XLA_BACKENDS = ["tpu", "gpu", "cpu"]
ENCODER_TASKS = ["classification", "ranking", "embedding", *SPAN_TASKS]

Benchmark = partial(Recipe, tasks=[*ROW_TASKS, "question_answering"], source="glue")
Folds = partial(RowTasks, source="files", needs=["do_training"])
RankingFile = partial(DataFile, tasks=["ranking"])
TargetFile = partial(DataFile, tasks=["text_to_text"])
Wandb = partial(Output, needs=["enable_wandb"])
Ipu = partial(Layout, backends=["ipu"])
MaskedLm = partial(Layout, backends=[], why_unread="there is no masked-language head")


class BertConfig(Section):
    """The shape of a BERT that starts from random weights, by the names of Hugging Face's config.json."""

    vocab_size: PositiveInt = Recipe(30522, "Rows of the word table.")
    hidden_size: PositiveInt = Recipe(768, "Width of the hidden states.")
    num_hidden_layers: PositiveInt = Recipe(12, "Encoder blocks.")
    num_attention_heads: PositiveInt = Recipe(12, "Attention heads per block.")
    intermediate_size: PositiveInt = Recipe(3072, "Width of the feed-forward layers.")
    hidden_act: str = Recipe("gelu", "Activation: gelu (exact), gelu_new (tanh form), relu or silu.")
    hidden_dropout_prob: float = Recipe(0.1, "Dropout on hidden states.", ge=0, lt=1)
    attention_probs_dropout_prob: float = Recipe(0.1, "Dropout on attention weights.", ge=0, lt=1)
    max_position_embeddings: PositiveInt = Recipe(512, "Rows of the position table.")
    type_vocab_size: PositiveInt = Recipe(2, "Rows of the token-type table.")
    initializer_range: PositiveFloat = Recipe(0.02, "Standard deviation of the random weights.")
    layer_norm_eps: PositiveFloat = Recipe(1e-12, "Layer norm's epsilon.")
    position_embedding_type: Literal["absolute"] = Recipe("absolute", "The kind of positions.")


class Phase(Section):
    """Further training on other files, with the same weights and optimizer state and a schedule of its own."""

    train_file: FilesOrTables = Recipe(..., "The file or files of this phase.", min_length=1, input_path=True)
    num_epochs: PositiveFloat = Recipe(1, "Passes over them.")
    total_num_train_samples: Optional[PositiveInt] = Recipe(None, "Examples to train on, in place of num_epochs.")
    balanced_sampling: bool = Recipe(False, "As data.balanced_sampling, for this phase.")


class LoraOptions(Section):
    """Low-rank adapters on the attention's matrices. With them, the rest of the encoder is frozen."""

    rank: Optional[PositiveInt] = Recipe(None, "Train adapters of this rank, and the head, in place of all weights.")
    alpha: Optional[PositiveFloat] = Recipe(None, "An adapter is scaled by alpha / rank. Unset: twice the rank.")

    @property
    def scaled_by(self) -> float:
        return self.alpha or 2.0 * (self.rank or 0)


class GlobalBatchOptions(Section):
    """How many examples make an update, which is recipe, and how they are divided up, which is layout."""

    size: Optional[PositiveInt] = Recipe(
        None,
        "Examples per update. Unset: micro batch x replicas x accumulation, or 32 if neither of those is set; fewer "
        "for a small set of tags or answers.",
    )
    micro_batch_size: Optional[PositiveInt] = Layout(None, "Rows per micro-batch; a packed row holds several examples.")
    replicas: Optional[PositiveInt] = Layout(None, "Copies of the pipeline that share an update.")
    grad_acc_steps_per_replica: Optional[PositiveInt] = Layout(None, "Micro-batches per replica per update.")

    @property
    def examples_per_update(self) -> int:
        if self.size:
            return self.size
        if self.micro_batch_size is None and self.grad_acc_steps_per_replica is None:
            return 32
        return (self.micro_batch_size or 1) * (self.replicas or 1) * (self.grad_acc_steps_per_replica or 1)


class LearningRateOptions(Section):
    """The peak learning rates, and the schedule that scales them over each phase."""

    schedule_name: Literal["up_down", "cosine", "constant", "warmupconstant", "warmuplinear", "constantlinear"] = (
        Recipe("up_down", "The shape of the schedule.")
    )
    max_learning_rate: Optional[PositiveFloat] = Recipe(
        None,
        "The peak learning rate. Unset: chosen from the model's width, and higher with LoRA or for a small set of "
        "tags or answers; 3e-4 for T5.",
    )
    head_learning_rate: Optional[PositiveFloat] = Recipe(
        None,
        "The peak learning rate of the pooler and head. Unset: on your own data, up to 10 times an encoder's "
        "max_learning_rate; 0.01 from priors with mean pooling.",
    )
    warmup_frac: float = Recipe(0.1, "The share of updates over which the learning rate rises.", ge=0, le=1)
    warmup_updates: Optional[NonNegativeInt] = Recipe(None, "Their number, in place of warmup_frac.")


class OptimizerOptions(Section):
    """The update rule and its constants."""

    name: Annotated[_Optimizer, _any_case(_Optimizer)] = Recipe("AdamW", "Update rule.")
    learning_rate: LearningRateOptions = Recipe(LearningRateOptions, "")
    weight_decay_rate: float = Recipe(0.01, "Decay per unit of learning rate; not on biases and norms.", ge=0)
    max_grad_norm: Optional[float] = Recipe(1.0, "Clip the whole model's gradient norm here; 0 or null: never.", ge=0)
    beta1: float = Recipe(0.9, "Decay of the first moment (AdamW, LAMB).", ge=0, lt=1)
    beta2: float = Recipe(0.999, "Decay of the second moment (AdamW, LAMB).", ge=0, lt=1)
    epsilon: Optional[PositiveFloat] = Recipe(None, "Added to the denominator. Unset: 1e-8 for AdamW, 1e-6 for LAMB.")
    momentum: float = Recipe(0.0, "Momentum (SGD).", ge=0, lt=1)
    loss_scaling: Optional[PositiveFloat] = Recipe(
        None, "A fixed loss scale for float16. Unset: dynamic; 1024 on the IPU.", resumable=True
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
    """How the blocks are cut into stages, where those run, and in what order."""

    stages: Union[Literal["auto"], PositiveInt, List[List[str]]] = Layout(
        "auto", "Blocks per stage (emb, hid, pool, head; T5: emb, enc, dec, head), a number of stages, or auto."
    )
    device_mapping: Optional[List[NonNegativeInt]] = Layout(None, "The device of each stage. Unset: 0, 1, 2, ...")
    schedule: Annotated[Optional[_Schedule], _any_case(_Schedule, grouped="fill_drain", interleaved="1f1b")] = Layout(
        None, "The order of forward and backward passes. Unset: 1f1b; on the IPU fill_drain (Grouped)."
    )

    @field_validator("stages", mode="before")
    @classmethod
    def _split_stage_strings(cls, value: Any) -> Any:
        """Reads `emb,hid hid,pool,head`, the form that is easy to type as a flag."""
        if isinstance(value, list):
            return [stage.replace(",", " ").split() if isinstance(stage, str) else stage for stage in value]
        return [value.replace(",", " ").split()] if isinstance(value, str) and "," in value else value


class ValidationOptions(Section):
    """When to validate during training, and what the scores decide."""

    every: Union[Literal["epoch", "end"], PositiveInt] = Recipe(
        "epoch", "Validate each epoch, each N updates, or once."
    )
    metric: Optional[str] = Recipe(None, "The score that picks the model to save. Unset: the task's first.")
    export: Optional[Literal["best", "last"]] = Recipe(
        None, "The weights to save. Unset: the best, unless the validation rows cannot tell which those are."
    )
    patience: Optional[PositiveInt] = Recipe(None, "Stop after this many validations without a better score.")


class CheckpointOptions(Section):
    """When to save the state that a resume needs, and how many saves to keep."""

    every_updates: Optional[PositiveInt] = Output(None, "Save after this many updates.")
    every_minutes: Optional[PositiveFloat] = Output(10, "Save when this much time has passed since the last save.")
    keep: PositiveInt = Output(2, "How many of the newest to keep; the best is kept as well.")


class IpuOptions(Section):
    """The settings that Graphcore's configs keep under `ipu_config`, and the chip to compile for."""

    matmul_available_memory_proportion_per_pipeline_stage: Optional[List[float]] = Layout(
        None, "The share of tile memory that a matmul may use: one value per IPU, despite the name."
    )
    replicated_tensor_sharding: bool = Layout(False, "Split off-chip optimizer state across replicas.")
    recomputation_mode: Optional[Literal["RecomputeThenBackpropagate", "RecomputeAndBackpropagateInterleaved"]] = (
        Layout(None, "Unset: interleaved, with a checkpoint after each block, where the schedule allows it.")
    )
    gradient_accumulation_dtype: Literal["auto", "float32", "float16"] = Layout(
        "auto", "The type of the gradient sums. auto: float32, or float16 if the weights are and memory is short."
    )
    executable_cache_path: Optional[str] = Layout(None, "Where compiled programs are kept. Unset: TF_POPLAR_FLAGS.")
    version: Literal["ipu2", "ipu21"] = Layout("ipu2", "The chip that --compile-only compiles for.")
    use_ipu_model: bool = Layout(False, "Run on the SDK's emulator.")


class Options(Section):
    """All that a run is told. Graphcore's names are accepted too."""

    task: TaskName = Recipe(
        "classification",
        "Classification includes regression. Setting datafiles implies ranking, and a file of tags, spans, answers "
        "or queries with passages its own task.",
        group="Model",
    )
    model: Optional[str] = Recipe(
        None,
        f"A folder, or a hub name[@REVISION]. Unset: {DEFAULT_MODEL}, or a multilingual one if the text is not "
        f"English; for text_to_text, {DEFAULT_T5}, or {MULTILINGUAL_T5} for a language that it lacks; for "
        f"token_classification, {DEFAULT_TAGGER}; for question_answering, {DEFAULT_ANSWERING_MODEL}; for ranking "
        f"from a table of pairs, {DEFAULT_CROSS_ENCODER}.",
        input_path=True,
    )
    tokenizer: Optional[str] = Recipe(None, "As for model. Unset: the model's own.", input_path=True)
    pretrained_ckpt_path: Optional[str] = Recipe(
        None,
        "Start from these weights: a run folder, a checkpoint, a saved model or a Graphcore pretraining checkpoint.",
        input_path=True,
    )
    teacher: Optional[str] = Training(
        None,
        "A run or a Hub classifier, whose outputs on the training and unlabelled texts the model learns.",
        tasks=CLASSIFICATION,
        source="files",
        input_path=True,
    )
    dropout: Optional[float] = Training(None, "Overrides all the model's dropout rates.", ge=0, lt=1)
    max_seq_length: Optional[PositiveInt] = Recipe(
        None, "Tokens per example. Unset: the model's limit; 2,048 for T5, at most 512 for tags and 384 for answers."
    )
    long_texts: Optional[LongTexts] = Recipe(
        None,
        "What to keep of a longer text: its start, both ends, or all of it in windows whose logits are averaged. "
        "Unset: windows for a ranker, and for a classifier of your own texts unless you lower max_seq_length; "
        "otherwise head.",
        tasks=[*ROW_TASKS, "ranking"],
    )
    max_windows: Optional[PositiveInt] = Recipe(
        None, "Read at most so many windows, and of a pair only of the longer text. Unset: all.", tasks=CLASSIFICATION
    )
    pooling: Optional[Pooling] = Recipe(
        None,
        "Which tokens the head reads. Unset: those that the model was trained to be read by.",
        tasks=[*CLASSIFICATION, "embedding"],
    )
    head_start: Optional[HeadStart] = Training(
        None,
        "A new head starts at random, from how common each answer is, or as a linear probe of the encoder. Unset: "
        "by the model and the labels.",
        tasks=[*CLASSIFICATION, "token_classification"],
    )
    freeze_layers: Optional[NonNegativeInt] = Training(
        None, "Freeze the embeddings and this many blocks above them.", tasks=ENCODER_TASKS
    )
    lora: LoraOptions = Training(LoraOptions, "", tasks=ENCODER_TASKS)
    use_qkv_bias: bool = Recipe(True, "False zeroes and freezes the query, key and value biases.", tasks=ENCODER_TASKS)
    use_projection_bias: bool = Recipe(True, "False zeroes and freezes the attention output bias.", tasks=ENCODER_TASKS)
    bert_config: Optional[BertConfig] = Recipe(None, "", group="A BERT with random weights, in place of --model")

    glue_task: GlueTaskName = RowTasks("mrpc", "The GLUE task.", source="glue", group="GLUE")
    dataset_dir: Optional[str] = Benchmark(
        None,
        "The folder with GLUE's TSV files, or SQuAD's JSON files. If they are not there: downloaded.",
        input_path=True,
        resumable=True,
    )
    generated_dataset: bool = Benchmark(False, "Use made-up rows of the task's shape, to test a set-up.")

    data: DataOptions = Recipe(DataOptions, "", source="files", group="Your own data")
    later_phases: List[Phase] = RowTasks(
        list, "Files to go on training with: [{train_file: F, num_epochs: N}, ...].", source="files", input_path=True
    )

    hard_negatives: NonNegativeInt = Embedding(
        0,
        "Wrong passages that the starting model finds for each query.",
        needs=["do_training"],
        le=100,
        group="Embedding",
    )
    dimensions: Dimensions = Embedding(list, "Also train and score these first dimensions of the vector (Matryoshka).")
    query_prefix: Optional[str] = Embedding(None, "Put before every query. Unset: the model's own.")
    document_prefix: Optional[str] = Embedding(None, "Put before every passage. Unset: the model's own.")

    ranker: RankerName = Ranking("vanilla_bert", "The head.", group="Ranking")
    first_stage: Optional[str] = Ranking(
        None,
        "The embedder that finds the candidates of a table of pairs. Unset: bm25.",
        source="files",
        input_path=True,
    )
    candidates: PositiveInt = Ranking(20, "How many passages it finds for each query.", source="files")
    datafiles: OneOrMore = RankingFile(list, "Texts: lines of `query` or `doc`, an id and the text, with tabs between.")
    qrels: Optional[str] = RankingFile(None, "TREC judgements, for all splits.")
    train_pairs: Optional[str] = RankingFile(
        None, "Candidates to draw pairs from: `query document` lines, or a TREC run.", needs=["do_training"]
    )
    valid_run: Optional[str] = RankingFile(None, "The first-stage TREC run to validate on.", needs=["do_validation"])
    test_run: Optional[str] = RankingFile(
        None, "A TREC run to re-rank after training, and to score if it is judged.", needs=["do_test"]
    )
    pairs_per_epoch: PositiveInt = Ranking(
        512,
        "Pairs are drawn without end; this many count as an epoch. Unset, with a table: at least one a query.",
    )
    max_query_length: Optional[PositiveInt] = Ranking(
        None, "Tokens kept of a query. Unset: all; for a CEDR head, up to a quarter of max_seq_length."
    )
    max_document_length: Optional[PositiveInt] = Ranking(
        None, "Tokens kept of a document, over all its chunks. Unset: all."
    )

    prefix: Optional[str] = TextToText(
        None, "Put before every source. Unset: the saved model's, or none.", group="Text to text"
    )
    max_target_length: Optional[PositiveInt] = TextToText(
        None, "Tokens per target, trained on or generated. Unset: twice the longest target, from 128 to 1,024."
    )
    num_beams: PositiveInt = TextToText(1, "The width of the search; 1 is greedy.", le=64)
    train_target_file: OneOrMore = TargetFile(
        list, "Targets, line by line, if data.train_file holds one source a line."
    )
    validation_target_file: OneOrMore = TargetFile(list, "The same for data.validation_file.")
    test_target_file: OneOrMore = TargetFile(list, "The same for data.test_file.")

    doc_stride: Optional[NonNegativeInt] = Spans(
        None,
        "Tokens that the windows of a long text share. Unset: a third of max_seq_length, and at most 128.",
        group="Token classification and question answering",
    )
    max_answer_length: Optional[PositiveInt] = Answering(
        None, "Tokens of a predicted answer. Unset: 30, or what 99% of the training answers need."
    )

    do_training: bool = Recipe(True, "Train.", group="Recipe")
    do_validation: bool = Recipe(True, "Score the validation rows.")
    do_test: Optional[bool] = Output(None, "Predict the test rows. Unset: only if your own data has some.")
    seed: int = Recipe(1984, "Fixes the data order, new weights and dropout.", ge=0, lt=2**32)
    num_epochs: Optional[PositiveFloat] = Training(None, "Passes over the data. Unset: 3, and up to 10 for small sets.")
    total_num_train_samples: Optional[PositiveInt] = Training(None, "Examples to train on, in place of num_epochs.")
    stop_after_updates: Optional[PositiveInt] = Training(
        None, "Stop early, without changing the schedule.", resumable=True
    )
    global_batch: GlobalBatchOptions = Recipe(GlobalBatchOptions, "")
    optimizer_opts: OptimizerOptions = Training(OptimizerOptions, "")
    validation: ValidationOptions = Recipe(ValidationOptions, "", needs=["do_training", "do_validation"])
    folds: Optional[int] = Folds(
        None, "Cross-validate: train this many times, holding out each part of the rows once.", ge=2
    )
    fold: Optional[PositiveInt] = Folds(None, "Train only this one of the folds, counted from 1.")

    backend: Literal["auto", BackendName] = Layout("auto", "Where to run.", group="Layout")
    layout: Literal["auto", "exact"] = Layout("auto", "Let the back end pick its fastest layout, or run it as written.")
    pipeline: PipelineOptions = Layout(PipelineOptions, "")
    packing: bool = Layout(True, "Let several examples share a row.")
    precision: Literal["auto", Precision] = Layout(
        "auto",
        "auto: mixed on a GPU, a TPU or a CPU with bfloat16; float16 on the IPU. A CPU runs float16 through XLA.",
    )
    enable_recomputation: Optional[bool] = Layout(
        None, "Recompute activations in the backward pass. Unset: on the IPU, and elsewhere if memory is short."
    )
    enable_stochastic_rounding: bool = Layout(
        True, "Round the IPU's float16 weights at random, so that small updates count."
    )
    xla: Optional[bool] = Layout(
        None,
        "On a CPU, run the compiled updates that GPUs and TPUs always run.",
        backends=XLA_BACKENDS,
        why_unread="the IPU always compiles static shapes",
    )
    shard_optimizer_state: Optional[bool] = Layout(
        None,
        "Split the moments over a machine's replicas, and the weights too if need be. Unset: if memory is short.",
        backends=XLA_BACKENDS,
        why_unread="the IPU has ipu_config.replicated_tensor_sharding for this",
    )
    flash_attention: bool = Layout(
        True, "Use cuDNN's flash attention for long rows, if it passes a check on the card.", backends=["gpu"]
    )
    topology: Optional[Topology] = Layout(
        None,
        "The absent TPU or GPUs that --compile-only and --dry-run are for. h100x4 is four H100s.",
        backends=["tpu", "gpu"],
    )
    fused_kernels: bool = Layout(
        True, "On a CPU, run compiled kernels; false runs plain NumPy, which is slower.", backends=["cpu"]
    )
    compile_only: bool = Layout(False, "Compile every graph of the run and stop; for CI.")
    dry_run: bool = Layout(False, "Check the options, print the plan and stop; loads no model.")

    name: Optional[str] = Output(None, "The start of the run's name. Unset: the config's name.", group="Output")
    output_dir: str = Output("runs", "The folder in which each run gets a folder of its own.")
    run_dir: Optional[str] = Output(None, "The exact run folder.")
    resume: Optional[str] = Output(None, "A run folder to continue.")
    keep_columns: OneOrMore = Output(
        list, "Input columns to copy into the predictions.", tasks=["classification", "text_to_text"], source="files"
    )
    checkpoint: CheckpointOptions = Output(CheckpointOptions, "", needs=["do_training"])
    save_ckpt_path: Optional[str] = Output(
        None, "Keep checkpoints under this folder, not in the run folder.", needs=["do_training"]
    )
    global_batches_per_log: PositiveInt = Output(10, "Updates per logged record, and per execution on the IPU.")
    logging: LogLevel = Output("INFO", "How much to print. DEBUG also shows the messages of XLA and TensorFlow.")
    enable_tensorboard: bool = Output(False, "Write TensorBoard events; needs the tensorboard extra.")
    enable_wandb: bool = Output(False, "Log to wandb; offline if there is no login or no network.")
    wandb_entity_name: Optional[str] = Wandb(None, "The wandb team. Unset: your default.")
    wandb_project_name: Optional[str] = Wandb(None, "The wandb project. Unset: WANDB_PROJECT, or pipetune.")
    wandb_run_name: Optional[str] = Wandb(None, "The wandb run's name. Unset: --name, or one that wandb makes up.")
    wandb_tags: OneOrMore = Wandb(list, "Tags for the wandb run.")
    wandb_log_texts: bool = Wandb(False, "Also send example texts, row ids, class names and paths to wandb.")

    ipu_config: IpuOptions = Ipu(IpuOptions, "", group="IPU")
    replace_layers: bool = Ipu(True, "Use the IPU's dropout, layer norm, GELU and lookups.")
    use_outlining: bool = Ipu(True, "Share code between blocks, to save tile memory.")
    embedding_serialization_factor: Optional[PositiveInt] = Ipu(
        None,
        "Pieces of the word table; must divide the vocabulary. Unset: of 8 million values at most. T5's table stays "
        "whole, and is only looked up in so many slices.",
    )
    optimizer_state_offchip: bool = Ipu(True, "Keep optimizer state in streaming memory.")
    matmul_partials_type: Optional[Literal["half", "float"]] = Ipu(None, "Unset: half in float16, else float.")
    fp_exceptions: bool = Ipu(False, "Stop at an invalid operation, division by zero or overflow.")
    min_remote_tensor_size: NonNegativeInt = Ipu(50000, "Bytes below which a tensor stays on chip.")

    use_qkv_split: bool = Layout(
        False,
        "Q, K and V are always three tensors.",
        backends=[],
        why_unread="Q, K and V are always three tensors, which gives the same results",
        group="Graphcore's, with no effect",
    )
    use_cls_layer: bool = MaskedLm(False, "Concerns the masked-language head only.")
    use_prediction_bias: bool = MaskedLm(True, "Concerns the masked-language head only.")
    max_predictions_per_seq: Optional[int] = MaskedLm(None, "Concerns the masked-language head only.")

    @model_validator(mode="before")
    @classmethod
    def _accept_other_names(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if values.get("datafiles"):  # CEDR's flags name no task
            values = {"task": "ranking", **values}
        values = with_tables_named(translate_keys(values))
        return {"task": "question_answering", **values} if is_for_squad(values) else values

    @property
    def uses_xla_on_cpu(self) -> bool:
        """Returns whether a CPU runs this through XLA, which alone computes in float16 there."""
        return bool(self.xla) or self.precision in ("float16", "mixed_float16")

    @property
    def has_trec_files(self) -> bool:
        """Returns whether a ranker's texts and candidates are given, as opposed to found in a table of pairs."""
        return self.task == "ranking" and bool(self.datafiles)

    @property
    def uses_own_data(self) -> bool:
        data = self.data
        files = data.train_file or data.validation_file or data.test_file or data.unlabelled_file
        return bool(files or data.hub_dataset or data.classes)
