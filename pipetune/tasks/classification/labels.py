"""Labels by name: those of a fine-tuned model, their match with a data set's, and their weights."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any, Mapping, Sequence

import numpy as np

from pipetune.data_utils.schemas.label_names import NameMatcher
from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.splits.dataset import Dataset
from pipetune.options.data import Problem
from pipetune.utilities.errors import UserError, suggestion
from pipetune.utilities.model_source import SETTINGS_KEY
from pipetune.utilities.wording import listed, on_one_line

_PROBLEM_TYPES: dict[Problem, str] = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
_CLASSES_SHOWN = 8
# A class with less than this share of the rows is what F1 is about. Beside a name such as `no`, the lower counts.
_RARE = 0.4
_VERY_RARE = 0.1
_NEGATIVE_NAME = re.compile(r"(no|not|non|neg|negative|false|other|0)(\b|_)", re.IGNORECASE)


def labels_of_model(config: Mapping[str, Any], unless_stated: Problem | None = None) -> LabelSpace | None:
    """None unless the config is that of a sequence classifier. Many configs do not state their problem."""
    if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return None
    count = config.get("num_labels") or config.get("_num_labels") or 2
    by_index = config.get("id2label") or {index: f"LABEL_{index}" for index in range(count)}
    names = tuple(str(by_index[index]) for index in sorted(by_index, key=int))
    stated = [problem for problem, name in _PROBLEM_TYPES.items() if name == config.get("problem_type")]
    problem = stated[0] if stated else unless_stated or ("regression" if len(names) == 1 else "single_label")
    settings = config.get(SETTINGS_KEY) or {}

    def named(setting: str) -> str | None:
        return settings[setting] if settings.get(setting) in names else None

    return LabelSpace(problem, names, named("positive_class"), named("rare_class"), other=named("other_class"))


def with_decision_rule(labels: LabelSpace, settings: Mapping[str, Any], model_name: str) -> LabelSpace:
    """`labels`, with the temperature and the thresholds of a saved model's settings. Users may edit those."""
    temperature, by_name = settings.get("temperature", 1.0), settings.get("thresholds") or {}
    place = f"In the config.json of {model_name}, {SETTINGS_KEY}"
    if type(temperature) not in (int, float) or not 0 < temperature < math.inf:
        raise UserError(f"{place}.temperature is {temperature!r}. Make it a number above 0, or remove it.")
    is_mapping = isinstance(by_name, dict) and by_name.keys() <= set(labels.names)
    if not (is_mapping and all(type(value) in (int, float) and 0 <= value <= 1 for value in by_name.values())):
        raise UserError(
            f"{place}.thresholds must give numbers from 0 to 1 to the names in id2label ({listed(labels.names)}). "
            "Correct it, or remove it to decide at 0.5."
        )
    thresholds = tuple(by_name.get(name, 0.5) for name in labels.names) if by_name else None
    return replace(labels, temperature=temperature, thresholds=thresholds)


def decision_rule(labels: LabelSpace) -> dict[str, Any]:
    """The reverse: what was fitted, as settings."""
    rule: dict[str, Any] = {} if labels.temperature == 1 else {"temperature": labels.temperature}
    return {**rule, "thresholds": dict(zip(labels.names, labels.thresholds))} if labels.thresholds else rule


def label_config(labels: LabelSpace) -> dict[str, Any]:
    return {
        "id2label": {str(index): name for index, name in enumerate(labels.names)},
        "label2id": {name: index for index, name in enumerate(labels.names)},
        "problem_type": _PROBLEM_TYPES[labels.problem],
    }


def is_unnamed(labels: LabelSpace) -> bool:
    return all(name == f"LABEL_{index}" for index, name in enumerate(labels.names))


def training_targets(labels: LabelSpace, phases: Sequence[Split]) -> np.ndarray:
    """What the loss is given: if any phase has soft targets, a share for each row and label."""
    is_soft = any(split.soft_targets is not None for split in phases)
    parts = []
    for split in phases:
        targets = split.targets if split.soft_targets is None else split.soft_targets
        assert targets is not None
        parts.append(np.eye(len(labels.names), dtype=np.float32)[targets] if is_soft and targets.ndim == 1 else targets)
    return np.concatenate(parts)


def head_fits(model_labels: LabelSpace | None, labels: LabelSpace) -> bool:
    """Returns whether a head that was trained on `model_labels` predicts `labels`."""
    if model_labels is None or (model_labels.problem, len(model_labels.names)) != (labels.problem, len(labels.names)):
        return False
    counting = tuple(map(str, range(len(model_labels.names))))
    has_no_names = is_unnamed(model_labels) or model_labels.names == counting or model_labels.problem == "regression"
    return has_no_names or model_labels == labels


def in_order_of(model_labels: LabelSpace | None, dataset: Dataset) -> Dataset:
    """`dataset` with the model's order and spelling of the classes, if they are the same classes."""
    if model_labels is None or model_labels.problem != "single_label":
        return dataset
    model_names = [name.casefold() for name in model_labels.names]
    data_names = [name.casefold() for name in dataset.labels.names]
    if sorted(model_names) != sorted(data_names):
        return dataset
    new_index = np.array([model_names.index(name) for name in data_names], np.int32)

    def moved(split: Split) -> Split:
        return split if split.targets is None else replace(split, targets=new_index[split.targets])

    held_out = {name: moved(split) for name, split in dataset.held_out.items()}
    return replace(dataset, labels=model_labels, phases=[moved(split) for split in dataset.phases], held_out=held_out)


def with_positive(labels: LabelSpace, name: str) -> LabelSpace:
    if labels.problem != "single_label" or len(labels.names) != 2:
        raise UserError(
            "data.positive_class picks one of two classes, but these labels are not two classes. Remove it."
        )
    index = NameMatcher(labels.names).by_name(name)
    if index is None:
        raise UserError(
            f"data.positive_class is '{name}', which is not a class. Set it to one of {listed(labels.names)}."
        )
    return replace(labels, positive=labels.names[index])


def _is_negation(labels: LabelSpace, index: int) -> bool:
    name = labels.names[index].casefold()
    other = labels.names[1 - index].casefold()
    return bool(_NEGATIVE_NAME.match(name)) or name in (f"un{other}", f"non{other}")


def _named_as_positive(labels: LabelSpace) -> int | None:
    """Returns the class of two whose name is no negation, if the other's is one."""
    plain = [index for index in (0, 1) if not _is_negation(labels, index)]
    return plain[0] if len(plain) == 1 else None


def with_rare_class(labels: LabelSpace, targets: np.ndarray) -> LabelSpace:
    """Notes the rarer of two classes, if F1 should be about it. `targets` are those of the training rows."""
    if labels.problem != "single_label" or len(labels.names) != 2:
        return labels
    shares = class_counts(labels, targets) / len(targets)
    limit = _RARE if _named_as_positive(labels) is None else _VERY_RARE
    return replace(labels, rare=labels.names[shares.argmin()] if shares.min() < limit else None)


def f1_class(labels: LabelSpace) -> int:
    """Returns the class of two that F1 is about: the user's choice, a rare one, the one not negated, or the later."""
    chosen = labels.positive or labels.rare
    if chosen:
        return labels.names.index(chosen)
    by_name = _named_as_positive(labels)
    return max((0, 1), key=lambda index: labels.names[index].casefold()) if by_name is None else by_name


def positive_class(labels: LabelSpace) -> int:
    """Returns the class of two that a submission's single column means. There `1` stays positive, however common."""
    by_name = None if labels.positive else _named_as_positive(labels)
    return f1_class(labels) if by_name is None else by_name


def class_weights(wanted: str | Mapping[str, float], labels: LabelSpace, targets: np.ndarray | None) -> np.ndarray:
    """[classes]. For multi_label these weigh each label's positive rows against its negative ones."""
    if labels.problem == "regression":
        raise UserError("data.class_weights needs classes, but this is a regression. Remove it.")
    if not isinstance(wanted, str):
        for name in wanted:
            if name not in labels.names:
                raise UserError(
                    f"data.class_weights names '{name}', which is not a class.{suggestion(name, labels.names)} "
                    f"The classes are {', '.join(labels.names[:20])}."
                )
        return np.array([wanted.get(name, 1.0) for name in labels.names])
    if targets is None:
        return np.ones(len(labels.names))
    counts = class_counts(labels, targets)
    if labels.problem == "multi_label":
        return np.maximum(len(targets) - counts, 1) / np.maximum(counts, 1)
    return len(targets) / (np.count_nonzero(counts) * np.maximum(counts, 1))


def class_counts(labels: LabelSpace, targets: np.ndarray) -> np.ndarray:
    if labels.problem == "multi_label":
        return targets.sum(0, dtype=np.float64).astype(np.int64)
    return np.bincount(targets, minlength=len(labels.names))


def describe_targets(labels: LabelSpace, targets: np.ndarray) -> str:
    """A line for the log."""
    if labels.problem == "regression":
        return f"Regression: targets from {targets.min():.4g} to {targets.max():.4g}, mean {targets.mean():.4g}"
    counts = class_counts(labels, targets)
    entries = [f"{labels.names[index]} {counts[index]:,}" for index in np.argsort(-counts, kind="stable")]
    if len(entries) > _CLASSES_SHOWN:
        entries[_CLASSES_SHOWN // 2 : -_CLASSES_SHOWN // 2] = ["..."]
    line = f"{len(counts)} {'labels' if labels.problem == 'multi_label' else 'classes'}: {', '.join(entries)}"
    is_binary = labels.problem == "single_label" and len(counts) == 2
    return on_one_line(f"{line}; F1 is that of '{labels.names[f1_class(labels)]}'" if is_binary else line)
