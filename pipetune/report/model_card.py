"""The saved model's README.md: data, recipe and scores. It names no path and quotes no row, so it can be published."""

from __future__ import annotations

import re
from typing import Any

import yaml

from pipetune.options.publishing import hub_name, without_file_names
from pipetune.options.training import ENCODER_TASKS, Options
from pipetune.report.page import RunSummary, number
from pipetune.utilities.wording import counted


def _plain(text: Any) -> str:
    """Markdown shows this as it is."""
    return re.sub(r"([\\`*_\[\]<>|#&~$!:@])", r"\\\1", " ".join(str(text).split()))


def _trained_part(options: Options) -> dict[str, str]:
    rows = {}
    if options.freeze_layers is not None:
        rows["Frozen"] = f"the embeddings and {counted(options.freeze_layers, 'block')}"
    if options.lora.rank:
        rows["LoRA"] = f"rank {options.lora.rank}, alpha {options.lora.scaled_by:g}, merged into these weights"
    return rows


def _title(run: RunSummary, base: str | None) -> str:
    """Names the starting model and the data only where they are a benchmark or come from the Hub."""
    options = run.options
    model = f"{_plain(base)}, fine-tuned" if base else "A model fine-tuned"
    is_benchmark = not options.uses_own_data and options.task != "ranking"
    if is_benchmark or options.data.hub_dataset:
        return f"# {model} on {_plain(run.data)}\n"
    return f"# {model} for {options.task.replace('_', ' ')}\n"


def _warnings(run: RunSummary) -> list[str]:
    """Returns the paragraph that opens the card if the run failed or its scores are in doubt, or else nothing."""
    sentences = list(map(_plain, without_file_names(run.results.get("warnings", []), run.options)))
    if run.results.get("failed"):
        sentences.insert(0, "**Training failed. Do not use this model.**")
    return [f"> {' '.join(sentences)}\n"] if sentences else []


def model_card(run: RunSummary) -> str:
    """Returns the card as Markdown, with the Hub's front matter."""
    options, results, train = run.options, run.results, run.results["train"]
    optimizer, rates = options.optimizer_opts, options.optimizer_opts.learning_rate
    base = hub_name(options.model)
    from_hub = {"base_model": base} if base else {}
    model_labelled = results.get("model_labelled_rows")
    recipe = {
        "Training rows": " + ".join(f"{size:,}" for size in run.epoch_sizes) + " an epoch",
        **({"Of those, model-labelled": f"{model_labelled:,}"} if model_labelled else {}),
        **({"Teacher": hub_name(options.teacher) or "a local model"} if "teacher" in results else {}),
        "Updates": f"{train['updates']:,} of {options.global_batch.examples_per_update} examples",
        "These weights": f"after update {train['exported_update']:,}",
        **(_trained_part(options) if options.task in ENCODER_TASKS else {}),
        "Optimizer": f"{optimizer.name}, weight decay {optimizer.weight_decay_rate:g}",
        "Gradient clipping": optimizer.max_grad_norm or "off",
        "Learning rate": f"{rates.schedule_name}, peak {rates.max_learning_rate:g}, head {rates.head_learning_rate:g}",
        "Tokens per example": f"at most {options.max_seq_length}",
        "Precision": run.precision,
        "Seed": options.seed,
    }
    splits = [split for split in run.analyses if run.metric_names[0] in results[split]]
    names = [name for name in ("rows", *run.metric_names) if all(name in results[split] for split in splits)]
    notes = without_file_names(results.get("notes", {}).get("validation", []), options)
    scores = [
        "## Scores\n",
        f"| | {' | '.join(splits)} |",
        "|---" * (len(splits) + 1) + "|",
        *(f"| {name} | {' | '.join(str(number(results[split][name])) for split in splits)} |" for name in names),
        f"\nOf the validation rows: {' '.join(notes)}\n" if notes and "validation" in splits else "",
    ]
    library = "sentence-transformers" if options.task == "embedding" else "transformers"
    command = "embed" if options.task == "embedding" else "predict"
    lines = [
        f"---\n{yaml.safe_dump({'library_name': library, **from_hub, 'tags': ['pipetune']})}---\n",
        *_warnings(run),
        _title(run, base),
        f"Trained with pipetune. Load it with `{library}`, or run `pipetune {command} --model FOLDER --text TEXT`.\n",
        *(scores if splits else []),
        "## Data and recipe\n\n| | |\n|---|---|",
        *(f"| {name} | {_plain(value)} |" for name, value in recipe.items()),
    ]
    return "\n".join(lines) + "\n"
