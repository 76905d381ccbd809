"""A trained classifier beside its baselines, and what both make of the labels."""

from __future__ import annotations

from functools import cached_property
from typing import Callable, Dict, Mapping, Sequence, Tuple

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.tasks import checks
from pipetune.tasks.classification import baselines, calibration, metrics, probe, suspects
from pipetune.tasks.classification.analysis import SHOWN_CHARACTERS, answers, row_text
from pipetune.utilities.analysis import ReportTable

OfRows = Callable[[Split], np.ndarray]  # gives [rows, ...]
_Linear = Dict[str, Tuple[Split, np.ndarray]]  # by split: rows, and the logits of a linear model that has not seen them


class Review:
    """`training` are the rows that the baselines learn from, if there are any."""

    def __init__(
        self,
        labels: LabelSpace,
        training: Sequence[Split],
        held_out: Mapping[str, Split],
        trains_on_held_out: bool = False,
    ) -> None:
        self._labels, self._training, self._trains_on_held_out = labels, training, trains_on_held_out
        self._scored = {name: split.labelled() for name, split in held_out.items() if split.targets is not None}

    @cached_property
    def _words(self) -> baselines.WordModel:
        return baselines.WordModel(self._labels, self._training)

    @cached_property
    def _words_with_validation(self) -> baselines.WordModel:
        return baselines.WordModel(self._labels, self._learnt_before("test"))

    def _words_for(self, split: str) -> baselines.WordModel:
        """Returns the baseline that has learnt the same rows as the model has when this split is scored."""
        return self._words if len(self._learnt_before(split)) == len(self._training) else self._words_with_validation

    def known_targets(self, split: str) -> np.ndarray | None:
        """Returns the targets that the model has learnt when this split is scored."""
        return np.concatenate([rows.targets for rows in self._learnt_before(split)]) if self._training else None

    @cached_property
    def _word_logits(self) -> dict[str, np.ndarray]:
        logits: dict[str, np.ndarray] = {}
        for model in dict.fromkeys(map(self._words_for, self._scored)):
            names = [name for name in self._scored if self._words_for(name) is model]
            logits.update(zip(names, model.logits([self._scored[name] for name in names])))
        return logits

    def baseline_scores(self, split: str, names: Sequence[str]) -> dict[str, dict[str, float]]:
        """By the baseline's name."""
        labels, targets = self._labels, self._scored[split].targets
        assert targets is not None
        known = self.known_targets(split)
        if known is None:
            known = targets
        scores = {baselines.CONSTANT_NAMES[labels.problem]: baselines.constant_scores(labels, known, targets, names)}
        if self._training:
            has_meaning = [name for name in names if name != "loss" or labels.problem == "regression"]
            scores[self._words_for(split).name] = metrics.score(labels, targets, self._word_logits[split], has_meaning)
        return scores

    def _by_probe(self, features_of: OfRows, validation: Split | None) -> _Linear:
        def fitted(features: np.ndarray, targets: np.ndarray, applied_to: np.ndarray) -> np.ndarray:
            return probe.from_priors(self._labels, features, targets, None).logits(applied_to)

        training = self._words.training
        assert training.targets is not None
        features = features_of(training)
        rows, logits = baselines.out_of_fold(fitted, features, training.targets, len(self._labels.names))
        found = {"train": (training.take(rows), logits)}
        if validation:
            found["validation"] = validation, fitted(features, training.targets, features_of(validation))
        return found

    def _by_words(self, validation: Split | None) -> _Linear:
        rows, logits = self._words.out_of_fold_logits()
        found = {"train": (self._words.training.take(rows), logits)}
        if validation:
            found["validation"] = validation, self._word_logits["validation"]
        return found

    def suspect_labels(self, calibrated: LabelSpace, logits_of: OfRows, features_of: OfRows | None) -> ReportTable:
        """Of the training and the validation rows. `logits_of` is the fine-tuned model.

        The linear model reads the words, or else `features_of`, the encoder's before it was fine-tuned.
        """
        labels, validation = self._labels, self._scored.get("validation")
        linear = self._by_probe(features_of, validation) if features_of else self._by_words(validation)
        training, of_training = linear["train"]
        assert training.targets is not None
        is_number = labels.problem == "regression"
        temperature = 1.0 if is_number else calibration.temperature(labels, training.targets, of_training)
        parts = []
        for name, (split, margins) in linear.items():
            assert split.targets is not None
            logits = margins / temperature  # so that both judges give log-odds
            losses = metrics.row_losses(labels, split.targets, logits)
            rows = suspects.most_doubted(losses)
            doubted = split.take(rows)
            parts.append(suspects.Judged(name, doubted, logits_of(doubted), logits[rows], losses.mean()))
        return suspects.listed(calibrated, parts, np.concatenate([split.targets for split, _ in linear.values()]))

    def _learnt_before(self, split: str) -> list[Split]:
        """The rows that the model has learnt by the time that this split is scored."""
        has_refitted = self._trains_on_held_out and split != "validation"
        return [*self._training, *([self._scored["validation"]] if has_refitted else [])]

    def warn_of_shared_texts(self) -> None:
        for name, split in self._scored.items():
            checks.warn_of_shared_rows(name, split, self._learnt_before(name))

    def shared_texts(self) -> ReportTable:
        """The scored rows whose text is also trained on."""
        lines = []
        for name, split in self._scored.items():
            for row, training, its_row in checks.shared_rows(split, self._learnt_before(name)):
                assert split.targets is not None and training.targets is not None
                label, its_label = answers(self._labels, np.array([split.targets[row], training.targets[its_row]]))
                text = row_text(split, row, SHOWN_CHARACTERS)
                lines.append([name, split.ids[row], text, label, training.ids[its_row], its_label])
        lines.sort(key=lambda line: line[3] == line[5])  # those whose labels differ come first
        columns = ["split", "id", "text", "label", "training id", "training label"]
        return ReportTable("Texts that are also trained on", columns, lines)
