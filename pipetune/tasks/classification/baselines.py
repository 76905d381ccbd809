"""What a model has to beat: the same answer for every row, and a linear model on the words."""

from __future__ import annotations

import warnings
from functools import cached_property, partial
from typing import Any, Callable, Sequence

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.data_utils.tokens.examples import Examples
from pipetune.tasks.classification import metrics
from pipetune.tasks.classification.labels import class_counts

CONSTANT_NAMES = {
    "single_label": "Majority class",
    "multi_label": "Best constant answer",
    "regression": "Always the mean",
}
WORDS_NAME = "TF-IDF with a linear model"

# These keep the baseline to some seconds.
_MOST_ROWS, _MOST_CHARACTERS, _MOST_TERMS = 50_000, 10_000_000, 50_000
_MOST_ROWS_TIMES_OUTPUTS = 3_000_000  # each output is fitted on its own
_MOST_LOGITS = 10_000_000  # of the rows that are predicted out of fold
_FOLDS = 4
# Scripts that are written without spaces (Thai to Khmer, kana, Han) count by the character.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_TERM = rf"[^\W{_UNSPACED}]+|\S"
_NEVER = -5.0  # the logit of an answer that no training row has


def _constant_logits(labels: LabelSpace, targets: np.ndarray, rows: int) -> np.ndarray:
    """Those of a model that knows how common each answer is, and nothing else."""
    if labels.problem == "regression":
        return np.full((rows, 1), targets.mean())
    shares = np.clip(class_counts(labels, targets) / len(targets), 1e-6, 1 - 1e-6)
    return np.tile(np.log(shares / (1 - shares) if labels.problem == "multi_label" else shares), (rows, 1))


def _label_sets(targets: np.ndarray) -> list[np.ndarray]:
    """The constant answers that do best on these rows: for micro F1, for accuracy, and for macro F1."""
    counts = targets.sum(0, dtype=np.float64)
    order = np.argsort(-counts, kind="stable")
    micro_f1 = 2 * np.cumsum(counts[order]) / (len(targets) * np.arange(1, len(order) + 1) + counts.sum())
    commonest_labels = np.isin(np.arange(len(order)), order[: micro_f1.argmax() + 1])
    sets, times = np.unique(np.packbits(targets > 0.5, axis=1), axis=0, return_counts=True)
    return [commonest_labels, np.unpackbits(sets[times.argmax()])[: len(order)] > 0, counts > 0]


def constant_scores(
    labels: LabelSpace, known: np.ndarray, targets: np.ndarray, names: Sequence[str]
) -> dict[str, float]:
    """The scores on `targets` of constant answers that are chosen on the `known` targets."""
    scores = metrics.score(labels, targets, _constant_logits(labels, known, len(targets)), names)
    if labels.problem == "multi_label":  # where few labels are in half of the rows, so their shares alone say none
        of_sets = [name for name in names if name in ("micro_f1", "macro_f1", "accuracy")]
        for chosen in _label_sets(known):
            tried = metrics.score(labels, targets, np.tile(np.where(chosen, 1.0, -1.0), (len(targets), 1)), of_sets)
            scores.update({name: max(scores[name], value) for name, value in tried.items()})
    return scores


def _columns(split: Split) -> list[list[str]]:
    """Rows that are already tokenised have their ids for words."""
    tokens = split.tokens
    if tokens is None:
        return split.texts
    return [[" ".join(map(str, tokens.segment(row, 0)[0])) for row in range(len(split))]]


def _linear_logits(labels: LabelSpace, features: Any, targets: np.ndarray, applied_to: Any) -> np.ndarray:
    """[rows of `applied_to`, outputs], from a linear model that is fitted to the sparse `features`."""
    from scipy import sparse
    from sklearn import linear_model, preprocessing, svm

    if labels.problem == "regression":
        return linear_model.Ridge().fit(features, targets).predict(applied_to)[:, None]
    logits = np.full((applied_to.shape[0], len(labels.names)), _NEVER, np.float32)
    if labels.problem == "multi_label":
        model = linear_model.LogisticRegression(solver="liblinear", class_weight="balanced", dual=True, random_state=0)
        for index, applies in enumerate((targets > 0.5).T):
            if applies.any():
                logits[:, index] = (
                    -_NEVER if applies.all() else model.fit(features, applies).decision_function(applied_to)
                )
        return logits
    present, classes = np.unique(targets, return_inverse=True)
    if len(present) == 1 or len(targets) * len(present) > _MOST_ROWS_TIMES_OUTPUTS:  # the nearest centroid, in one pass
        members = sparse.csr_matrix((np.ones(len(classes)), (classes, np.arange(len(classes)))))
        logits[:, present] = (applied_to @ preprocessing.normalize(members @ features).T).toarray()
        return logits
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of many classes, and of a last digit that has not converged
        margins = (
            svm.LinearSVC(dual=True, tol=1e-2, random_state=0).fit(features, classes).decision_function(applied_to)
        )
    logits[:, present] = np.stack([-margins, margins], 1) if len(present) == 2 else margins
    return logits


class WordModel:
    """TF-IDF of words and word pairs, with a linear model. Its logits are in order, but are not log-odds."""

    def __init__(self, labels: LabelSpace, training: Sequence[Split]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer

        self._labels = labels
        total = sum(map(len, training))
        characters = sum(len(text) for split in training for column in split.texts for text in column)
        most = min(_MOST_ROWS, _MOST_CHARACTERS * total // max(characters, 1))
        if labels.problem == "multi_label":
            most = min(most, _MOST_ROWS_TIMES_OUTPUTS // len(labels.names))
        self.rows = np.sort(np.random.RandomState(0).permutation(total)[: max(most, _FOLDS)])  # of all the phases
        self.name = WORDS_NAME if len(self.rows) == total else f"{WORDS_NAME}, on {len(self.rows):,} rows"
        self.training = rows_of(training, self.rows)
        # The token pattern finds no term in white space, and the vectoriser refuses to have none.
        texts = ["-", *(text for column in _columns(self.training) for text in column)]
        self._vectoriser = TfidfVectorizer(
            token_pattern=_TERM, ngram_range=(1, 2), sublinear_tf=True, max_features=_MOST_TERMS
        ).fit(texts)

    def _features(self, split: Split) -> Any:
        from scipy import sparse

        columns = [self._vectoriser.transform(column) for column in _columns(split)]
        if len(columns) == 2:  # much of what a pair means is in what its texts share
            shared = columns[0].multiply(columns[1])
            columns += [shared, sparse.csr_matrix(shared.sum(1))]
        return sparse.hstack(columns, format="csr")

    @cached_property
    def _training_features(self) -> Any:
        return self._features(self.training)

    def logits(self, splits: Sequence[Split]) -> list[np.ndarray]:
        """For rows that it has not been fitted to."""
        from scipy import sparse

        assert self.training.targets is not None
        features = sparse.vstack([self._features(split) for split in splits])
        logits = _linear_logits(self._labels, self._training_features, self.training.targets, features)
        return np.split(logits, np.cumsum([len(split) for split in splits])[:-1])

    def out_of_fold_logits(self) -> tuple[np.ndarray, np.ndarray]:
        """`out_of_fold`, for its `training` rows."""
        assert self.training.targets is not None
        fitted = partial(_linear_logits, self._labels)
        return out_of_fold(fitted, self._training_features, self.training.targets, len(self._labels.names))


def out_of_fold(
    fitted: Callable[..., np.ndarray], features: Any, targets: np.ndarray, outputs: int
) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the rows, or of as many as suit memory, and their logits from models that have not seen them.

    `fitted(features, targets, the features to apply it to)` gives logits.
    """
    ranks = np.random.RandomState(0).permutation(len(targets))
    folds, rows = ranks % _FOLDS, np.flatnonzero(ranks < max(_MOST_LOGITS // outputs, _FOLDS))
    logits = np.zeros((len(rows), outputs), np.float32)
    for fold in range(_FOLDS if len(targets) >= _FOLDS else 0):
        held, others = folds[rows] == fold, folds != fold
        logits[held] = fitted(features[others], targets[others], features[rows[held]])
    return rows, logits


def rows_of(splits: Sequence[Split], rows: np.ndarray) -> Split:
    """Some rows of labelled splits that are numbered straight through. `rows` is sorted."""
    starts = np.cumsum([0, *map(len, splits)])
    parts = [
        split.take(rows[(start <= rows) & (rows < end)] - start)
        for split, start, end in zip(splits, starts, starts[1:])
    ]
    tokens = [part.tokens for part in parts if part.tokens is not None]
    return Split(
        splits[0].source,
        [row_id for part in parts for row_id in part.ids],
        [[text for column in columns for text in column] for columns in zip(*(part.texts for part in parts))],
        np.concatenate([part.targets for part in parts]),
        Examples.concatenate(tokens) if tokens else None,
    )
