"""Predictors that need no activations, cross-fitted on the probe's own folds."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_matrix
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from anchorlens.core.example import SENTENCE, STATEMENT, kind_of
from anchorlens.stats.grid import numbers
from anchorlens.stats.pathways import says_right

GIVEN = "\0baseline "  # opens the name of a column that holds a baseline's scores already
# Chinese and Japanese have no spaces, so each of their characters is a word.
WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def free_baselines(examples: pd.DataFrame) -> dict[str, Float[np.ndarray, " example"]]:
    """Scores for "right" from each baseline that the usable examples of one set allow."""
    given = [name for name in examples if name.startswith(GIVEN) and examples[name].notna().any()]
    if given:
        return {name.removeprefix(GIVEN): numbers(examples, name) for name in given}
    correct = examples["correct"].to_numpy(dtype=bool)
    fold = examples["fold"].to_numpy(dtype=int)
    answers = zip(examples["answer"], examples["token_ids"], examples["answer_positions"], strict=True)
    features = {}
    relation = relations(examples)
    if relation is not None:
        features["relation_only"] = _indicators([str(name)] for name in relation)
    kind = kind_of(examples)
    if kind != STATEMENT and examples["question"].str.len().any():
        features["question_only"] = _indicators(_words(question) for question in examples["question"])
    features["answer_only"] = _indicators(_answer_features(*answer) for answer in answers)
    features["length"] = csr_matrix(log_lengths(examples))
    scores = {name: _cross_fit(matrix, correct, fold) for name, matrix in features.items()}
    probabilities = _token_probabilities(examples)
    overlaps = {} if kind == STATEMENT else _overlaps(examples)
    scores |= probabilities
    scores |= {name: _signed_by_training_folds(values, correct, fold) for name, values in overlaps.items()}
    if kind == SENTENCE:
        place = _place_in_response(examples)
        clues = np.column_stack([place, log_lengths(examples), *probabilities.values(), *overlaps.values()])
        scores["position"] = _cross_fit(_standardised(place), correct, fold)
        scores["all_together"] = _cross_fit(_standardised(clues), correct, fold)
    return scores


def _token_probabilities(examples: pd.DataFrame) -> dict[str, Float[np.ndarray, " example"]]:
    logprobs = {f"{kind}_token_probability": numbers(examples, f"{kind}_logprob") for kind in ("min", "mean")}
    return {name: values for name, values in logprobs.items() if not np.isnan(values).all()}


def _overlaps(examples: pd.DataFrame) -> dict[str, Float[np.ndarray, " example"]]:
    """The share of the exact answer's words that the question has too, and the same for any context."""
    overlaps = {}
    for column in ("question", "context"):
        if column in examples and examples[column].fillna("").str.len().any():
            overlaps[f"{column}_overlap"] = np.array(
                list(map(_overlap, examples["answer"], examples[column]))
            )
    return overlaps


def _place_in_response(examples: pd.DataFrame) -> Float[np.ndarray, "example 2"]:
    """How many of the response's tokens come before the sentence: as a logarithm, and as a share of them all."""
    prompt_length = numbers(examples, "prompt_length")
    before = examples["answer_positions"].map(min).to_numpy(float) - prompt_length
    return np.column_stack(
        [np.log1p(before), before / (examples["token_ids"].map(len).to_numpy() - prompt_length)]
    )


def log_lengths(examples: pd.DataFrame) -> Float[np.ndarray, "example 3"]:
    """The logarithms of the question's, the answer's and the response's lengths in tokens."""
    response = examples["token_ids"].map(len) - examples["prompt_length"]
    counts = [numbers(examples, "question_length"), examples["answer_positions"].map(len), response]
    return np.log1p(np.column_stack(counts).astype(float))


def relations(examples: pd.DataFrame) -> pd.Series | None:
    """The relation of each example, unless the set has fewer than two."""
    return examples["relation"] if "relation" in examples and examples["relation"].nunique() > 1 else None


def pathway_from_score(
    p: Float[np.ndarray, "example layer"],
    q: Bool[np.ndarray, "example layer"],
    fold: Int[np.ndarray, " example"],
) -> Float[np.ndarray, "example layer"]:
    """Predict Q-anchored from the plain probe's score alone, with one line on each side of 0.5.

    The raw score would be too weak a rival: flips may favour either verdict, or scores near 0.5.
    """
    right = says_right(p)
    basis = np.stack([right, ~right, right * (p - 0.5), ~right * (p - 0.5)], axis=-1).transpose(1, 0, 2)
    predicted = np.empty_like(p)
    for held_out in np.unique(fold):
        train = fold != held_out
        x = basis[:, train]
        y = q[train].T
        class_size = np.where(y, y.sum(axis=1, keepdims=True), (~y).sum(axis=1, keepdims=True))
        weighted = (x / class_size[..., None]).transpose(0, 2, 1)  # class-balanced, like the probes
        lines = np.linalg.solve(weighted @ x + 1e-6 * np.eye(4), weighted @ (y[..., None] - 0.5))
        predicted[~train] = (basis[:, ~train] @ lines)[..., 0].T
    return predicted


def _words(text: object) -> list[str]:
    return WORD.findall(text.casefold()) if isinstance(text, str) else []


def _overlap(answer: object, text: object) -> float:
    answer_words = _words(answer)
    text_words = set(_words(text))
    return sum(word in text_words for word in answer_words) / max(len(answer_words), 1)


def _signed_by_training_folds(values: np.ndarray, labels: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """Higher for "right". A fitted line would break the many ties by fold, and lower the AUC."""
    scores = np.zeros(len(labels))
    for held_out in np.unique(fold):
        train = fold != held_out
        if labels[train].any() and not labels[train].all():
            sign = np.sign(values[train & labels].mean() - values[train & ~labels].mean())
            scores[~train] = sign * values[~train]
    return scores


def _answer_features(text: object, token_ids: Sequence[int], positions: Sequence[int]) -> list[str]:
    features = [*_words(text), f"whole {text}"]
    if len(positions):
        features.append(f"last token {token_ids[positions[-1]]}")
    return features


def _indicators(rows: Iterable[list[str]]) -> csr_matrix:
    """A feature that no training row has keeps a weight of 0, so a shared vocabulary leaks nothing."""
    matrix = csr_matrix(DictVectorizer().fit_transform(dict.fromkeys([*row, ""], 1) for row in rows))
    matrix.indices = matrix.indices.astype(np.int32)
    matrix.indptr = matrix.indptr.astype(np.int32)
    return matrix


def _standardised(features: Float[np.ndarray, "example feature"]) -> csr_matrix:
    return csr_matrix(StandardScaler().fit_transform(features))


def _cross_fit(features: csr_matrix, labels: np.ndarray, fold: np.ndarray) -> np.ndarray:
    scores = np.zeros(len(labels))
    for held_out in np.unique(fold):
        train = fold != held_out
        if labels[train].any() and not labels[train].all():
            model = LogisticRegression(solver="liblinear", class_weight="balanced", random_state=0)
            model.fit(features[train], labels[train])
            scores[~train] = features[~train] @ model.coef_[0] + model.intercept_[0]
    return scores
