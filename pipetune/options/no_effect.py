"""Which options have no effect on a given run. None is ignored in silence."""

from __future__ import annotations

from typing import Iterable, Iterator, get_args

from pipetune.options.fields import given_names, leaves
from pipetune.options.roles import names_where
from pipetune.options.training import GpuTopology, Options, TpuTopology
from pipetune.utilities import nested

_WARMUP = "optimizer_opts.learning_rate.warmup_frac", "optimizer_opts.learning_rate.warmup_updates"
_OF_PAIR_TABLES = (
    "first_stage",
    "candidates",
    *(f"data.{name}" for name in ("train_file", "validation_file", "test_file", "hub_dataset", "group_column")),
    *(f"data.{name}" for name in ("validation_fraction", "split_seed", "negative_columns", "score_means")),
)
_ADAM_ONLY = "optimizer_opts.beta1", "optimizer_opts.beta2", "optimizer_opts.epsilon"


def _unread(options: Options, backend: str) -> Iterator[tuple[str, Iterable[str]]]:
    roles = {leaf.name: leaf.role for leaf in leaves(Options)}
    for name, role in roles.items():
        if not role.backends:
            yield role.why_unread, [name]
    yield f"the task is {options.task}", names_where(lambda role: options.task not in role.tasks)
    for name, role in roles.items():
        if backend not in role.backends:
            yield role.why_unread or f"the back end is {backend}, not {' or '.join(role.backends)}", [name]


def _by_compilation(options: Options, backend: str) -> Iterator[tuple[str, Iterable[str]]]:
    if backend == "cpu" and options.xla:
        yield "xla is on", ["fused_kernels"]
    elif backend == "cpu" and options.uses_xla_on_cpu:
        yield f"a CPU runs {options.precision} through XLA", ["fused_kernels", "xla"]
    elif backend == "cpu":
        yield "xla is off", ["shard_optimizer_state"]
    elif not options.xla:
        yield f"a {backend.upper()} always runs XLA", ["xla"]
    if not (options.compile_only or options.dry_run):
        yield "a real run finds its own devices", ["topology"]
    elif backend == "gpu" and options.topology in get_args(TpuTopology):
        yield "the back end is gpu, not tpu", ["topology"]
    elif backend == "tpu" and options.topology in get_args(GpuTopology):
        yield "the back end is tpu, not gpu", ["topology"]


def _switched_off(options: Options, switches: Iterable[str]) -> Iterator[tuple[str, Iterable[str]]]:
    for switch in switches:
        if getattr(options, switch) is False:  # None leaves the choice to us
            yield f"{switch} is off", [leaf.name for leaf in leaves(Options) if switch in leaf.role.needs]


def _overruled(options: Options, precision: str) -> Iterator[tuple[str, Iterable[str]]]:
    optimizer = options.optimizer_opts
    if options.model:
        yield "model is set", ["bert_config"]
    if options.uses_own_data and not options.has_trec_files:
        yield "the run has its own data", names_where(lambda role: role.source == "glue")
        yield "the run has a table of pairs", ["qrels", "train_pairs", "valid_run", "test_run"]
    elif options.task == "ranking":  # whose files are read by the other options of `data`
        yield "the run has TREC files", _OF_PAIR_TABLES
    else:
        data = "SQuAD" if options.task == "question_answering" else "a GLUE task"
        yield f"the data is {data}", names_where(lambda role: role.source == "files")
    if not options.data.other_class:
        yield "data.other_class is unset", ["data.answer_rate"]
    if not options.lora.rank:
        yield "lora.rank is unset", ["lora.alpha"]
    if options.long_texts not in (None, "windows"):
        yield f"long_texts is {options.long_texts}", ["max_windows"]
    if options.generated_dataset:
        yield "generated_dataset is on", ["dataset_dir"]
    if options.total_num_train_samples:
        yield "total_num_train_samples is set", ["num_epochs"]
    yield f"the optimizer is {optimizer.name}", _ADAM_ONLY if optimizer.name == "SGD" else ["optimizer_opts.momentum"]
    if optimizer.learning_rate.schedule_name == "constant":
        yield "the schedule is constant", _WARMUP
    if optimizer.learning_rate.warmup_updates is not None:
        yield "warmup_updates is set", ["optimizer_opts.learning_rate.warmup_frac"]
    if precision not in ("float16", "mixed_float16"):
        yield f"the precision is {precision}", ["optimizer_opts.loss_scaling"]
    if precision != "float16":
        yield f"the precision is {precision}", ["enable_stochastic_rounding"]
    if options.validation.every == "end":
        yield "validation.every is end", ["validation.patience", "validation.metric", "validation.export"]


def _reasons(options: Options, backend: str, precision: str) -> Iterator[tuple[str, Iterable[str]]]:
    """Yields each reason, with the options that it leaves without effect. An option's first reason counts."""
    yield from _unread(options, backend)
    yield from _by_compilation(options, backend)
    yield from _switched_off(options, ["replace_layers", "do_training", "do_validation", "do_test"])  # the broadest
    yield from _overruled(options, precision)
    yield from _switched_off(options, Options.model_fields)  # any other switch


def _under(name: str, prefixes: Iterable[str]) -> bool:
    return any(name == prefix or name.startswith(prefix + ".") for prefix in prefixes)


def no_effect_notes(options: Options, backend: str, precision: str) -> list[str]:
    """One line per reason, naming the options that were set in vain."""
    values = options.model_dump()
    given = [name for name in given_names(options) if nested.get(values, name) not in (None, [])]
    by_reason: dict[str, list[str]] = {}
    for reason, prefixes in _reasons(options, backend, precision):
        for name in [name for name in given if _under(name, prefixes)]:
            by_reason.setdefault(reason, []).append(name)
            given.remove(name)
    return [f"No effect, as {reason}: {', '.join(names)}" for reason, names in by_reason.items()]


def effective_values(options: Options, backend: str, precision: str) -> dict[str, object]:
    """All options, less the defaults that had no effect: repeating a run should not complain of those."""
    values, given = options.model_dump(), list(given_names(options))
    without_effect = [prefix for _, prefixes in _reasons(options, backend, precision) for prefix in prefixes]
    for name, _ in list(nested.flatten(values)):
        if _under(name, without_effect) and not _under(name, given):
            values = nested.without(values, name)
    return {key: value for key, value in values.items() if value != {}}
