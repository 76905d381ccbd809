"""Fitting the head alone: before training, so that the encoder learns from sound gradients, and again after it."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from pipetune.backends.engine import WEIGHTS, Engine
from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.data_utils.tokens.examples import Examples
from pipetune.model.weights import InitialWeights
from pipetune.options.training import HeadStart
from pipetune.tasks.classification import calibration, probe
from pipetune.tasks.classification.classifier import Classifier
from pipetune.tasks.classification.labels import class_weights
from pipetune.tasks.classification.other_class import OtherOutput
from pipetune.tasks.task import HostEngine
from pipetune.utilities.wording import counted

log = logging.getLogger(__name__)

MOST_PROBED_ROWS = 3000


def _spread(head: probe.Head, features: np.ndarray) -> float:
    """How far each row's best logit is ahead of its others, on average. It is never zero."""
    logits = head.logits(features)
    return float((logits.max(1) - logits.mean(1)).mean()) + 1e-6


@dataclass(frozen=True)
class HeadFitter:
    """Sets the head of an engine. Targets are those that the loss is given."""

    classifier: Classifier
    class_weights: np.ndarray | None  # [classes]; for multi_label, of each label's positive rows
    balanced_phases: Sequence[bool]

    def _weights(self, targets: np.ndarray, phase: int) -> np.ndarray | None:
        """A fit sees each row once, so weights stand in for a phase's balanced sampling."""
        if not self.balanced_phases[phase]:
            return self.class_weights
        even = class_weights("balanced", self.classifier.labels, targets if targets.ndim == 1 else targets.argmax(1))
        return even if self.class_weights is None else even * self.class_weights

    def start(
        self,
        how: HeadStart,
        examples: Examples,
        targets: np.ndarray,
        engine: Engine,
        start: InitialWeights,
        on_host: HostEngine,
        found: probe.Head | None = None,
    ) -> None:
        """On the rows of the first phase, unless a head has been `found` already."""
        classifier, weights = self.classifier, self._weights(targets, phase=0)
        weight_name, bias_name = classifier.head_names
        if how == "random" or weight_name not in start.new:
            return
        if found:
            log.info("The head starts from the class names and the texts that are near them")
            engine.assign(WEIGHTS, zip(classifier.head_names, found))
            return
        if how == "priors":
            log.info("The head starts from how common each answer is")
            engine.assign(WEIGHTS, [(bias_name, probe.prior_bias(classifier.labels, targets, weights))])
            return
        rows = np.random.RandomState(start.seed).permutation(len(examples))[:MOST_PROBED_ROWS]
        log.info("The head starts as a linear probe of the encoder, on %s", counted(len(rows), "row"))
        features = classifier.features(examples.take(rows), start, on_host)
        head = probe.from_priors(classifier.labels, features, targets[rows], weights)
        engine.assign(WEIGHTS, zip(classifier.head_names, head))

    def of(self, engine: Engine) -> probe.Head:
        """Returns the engine's present head."""
        names = self.classifier.head_names
        weights = {name: np.asarray(value, np.float32) for name, value in engine.tensors(WEIGHTS) if name in names}
        return probe.Head(*(weights[name] for name in names))

    def fold_in(self, other: OtherOutput | None, fitted: LabelSpace | None, engine: Engine) -> None:
        """Puts the output for "none of these", the temperature and the thresholds into the head's weights."""
        head = self.of(engine)
        if other:
            head = other.folded(head)
        if fitted:
            head = calibration.folded(fitted, head)
        engine.assign(WEIGHTS, zip(self.classifier.head_names, head))

    def features(self, examples: Examples, engine: Engine, on_host: HostEngine) -> np.ndarray:
        """Returns what the head reads of these examples, with the engine's present weights."""
        weights = ((name, np.asarray(value, np.float32)) for name, value in engine.tensors(WEIGHTS))
        return self.classifier.features(examples, weights, on_host)

    def refit(self, parts: Sequence[Examples], targets: np.ndarray, engine: Engine, on_host: HostEngine) -> None:
        """From the head as it is, to the features of the encoder as it is."""
        log.info("Fitting the head to all %s, with those of validation", counted(len(targets), "row"))
        classifier = self.classifier
        features = self.features(Examples.concatenate(parts), engine, on_host)
        before = self.of(engine)
        head = probe.fit_head(classifier.labels, features, targets, self._weights(targets, phase=-1), before)
        if classifier.labels.problem == "single_label":
            # Rows that the encoder has learnt make the head surer than the temperature was fitted for.
            factor = _spread(before, features) / _spread(head, features)
            head = probe.Head(head.weight * factor, head.bias * factor)
        engine.assign(WEIGHTS, zip(classifier.head_names, head))
