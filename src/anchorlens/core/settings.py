"""The choices that decide a run's numbers. One dataclass serves the API, the flags and run.json."""

import difflib
import math
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, get_args

from anchorlens.core.errors import AnchorlensError, check_choice

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_READER = "deepset/tinyroberta-squad2"
PLANTED_ROWS = 480
PROMPTS = ("short", "chat", "raw")
PROBES = ("logistic", "mass_mean")
GIVEN_PROBES = "given:"  # opens the setting of probes that are not fitted, before their checksum
PROMPT_SETTINGS = ("prompt", "chat", "system", "thinking", "add_bos")

Site = Literal["resid_post", "attn_out", "mlp_out"]
HeadSite = Literal["z", "q", "k", "v", "pattern"]
HookSite = Literal["resid_pre", Site, HeadSite]
Mode = Literal["mask", "zero"]
SteeringMode = Literal["add", "remove"]
Position = Literal["answer", "before_answer", "last", "mean"]
Blocked = Literal["question", "context", "both"]
Span = Literal[
    "question",
    "subject",
    "property",
    "context",
    "answer",
    "last_prompt_token",
    "whole_question",
    "random",
    "restated",
]
Source = Literal["donor", "mean", "zero"]
Part = Literal["question", "context"]
Verdict = Literal["all", "right", "wrong"]
Reads = Literal["probe", "answer"]
SITES = get_args(Site)
MODES = get_args(Mode)
STEERING_MODES = get_args(SteeringMode)
HEAD_SITES = get_args(HeadSite)
HOOK_SITES = get_args(HookSite)
RESTATED = "knockout_with_restated"  # the condition that also hides a response's copies of the subject


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Return `value` as an int, or raise with the valid range."""
    if getattr(value, "ndim", None) == 0:  # such as the tensor that `argmax` gives
        value = value.item()
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < low or (high is not None and value > high):
        valid = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise AnchorlensError(f"{name} must be a whole number {valid}, not {value!r}.")
    return int(value)


def check_number(name: str, value: Any) -> float:
    """Return `value` as a float, or raise unless it is a finite number."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not (isinstance(value, Real) and _is_finite(value)):
        raise AnchorlensError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def _is_finite(value: Any) -> bool:
    return abs(value) <= sys.float_info.max  # unlike math.isfinite, it takes an int of any size


def settle(frozen: object, **plain: Any) -> None:
    """For a frozen dataclass's `__post_init__`: put checked, plain values in place of the given ones.

    Equal options then compare and hash alike, also after a trip through JSON.
    """
    for name, value in plain.items():
        object.__setattr__(frozen, name, value)


def several(name: str, given: Any) -> list[Any]:
    """The values of an option that takes one value or a list."""
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not values:
        raise AnchorlensError(f"{name} must hold at least one value.")
    return values


class Classifier(str):
    """A scikit-learn classifier's repr, which is what run.json keeps of it, with the object itself."""

    estimator: Any

    @classmethod
    def of(cls, estimator: Any) -> "Classifier":
        from numpy import printoptions
        from sklearn import config_context
        from sklearn.base import BaseEstimator, clone

        if not isinstance(estimator, BaseEstimator):
            raise AnchorlensError(
                f"probe must be 'logistic', 'mass_mean' or a linear scikit-learn classifier, not {estimator!r}. "
                "run also takes a study, or {layer: Probe(direction, bias)}."
            )
        with config_context(print_changed_only=True), printoptions(legacy="1.25"):
            named = cls(" ".join(estimator.__repr__(N_CHAR_MAX=math.inf).split()))
        named.estimator = clone(estimator)
        return named


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every keyword of `run` that changes the results. A run folder holds one such set.

    Attributes:
        limit: Size of a seeded random sample of each set. None takes every row.
        seed: Seeds the sample, the random-token control and the choice of donors.
        prompt: "short" (two examples, then the question), "chat" (the model's chat template), "raw" (the
            question alone), or your own template with `{question}` and optionally `{context}` and `{choices}`.
        chat: Send the filled template as a user message through the chat template.
        system: A system message, for chat prompts.
        thinking: Let a reasoning model think before it answers, for chat prompts.
        max_new_tokens: Longest response. By default 16, or 64 for chat prompts, or 1,024 with thinking.
        block: What knockout blocks: the exact "question" tokens, the "context", or "both".
        mode: "mask" blocks edges before the softmax. "zero" clears them after it, without renormalising.
        site: What the probe reads: "resid_post", "attn_out" or "mlp_out".
        position: Where it reads: the last exact "answer" token, the token "before_answer", the response's "last"
            token, or the "mean" over the exact answer's tokens. For a sentence, all of it is the answer, and `run`
            takes the mean by default.
        penalty: scikit-learn's C for "logistic" probes. Smaller is stronger. For sentences, `run` takes 0.001
            by default.
        folds: Number of cross-fitting folds.
        probe_seed: Seeds the folds, and leaves the sample as it is.
        probe: "logistic", "mass_mean", or a linear scikit-learn classifier, which is recorded as its repr. `run`
            also takes probes to use as they are: a study, its folder, or `{layer: Probe(direction, bias)}`. Those are
            recorded as "given:" and their checksum.
        add_bos: Open every prompt with BOS, even if the model has none of its own. Position 0 is never blocked,
            so a raw prompt that opens with its subject needs this on Qwen and Pythia.
        reader: What finds the answer in a sentence. "auto" uses a small reading model under a chat prompt and in
            supplied responses, if it can be loaded. "rules" uses none. The name or folder of an extractive
            question-answering model uses that one for every sentence.
    """

    limit: int | None = None
    seed: int = 0
    prompt: str = "short"
    chat: bool = False
    system: str | None = None
    thinking: bool = False
    max_new_tokens: int | None = None
    block: Blocked = "question"
    mode: Mode = "mask"
    site: Site = "resid_post"
    position: Position = "answer"
    penalty: float = 0.01
    folds: int = 5
    probe_seed: int = 0
    probe: Literal["logistic", "mass_mean"] | Any = "logistic"
    add_bos: bool = False
    reader: str = "auto"

    def __post_init__(self) -> None:
        for name, kind in (("block", Blocked), ("mode", Mode), ("site", Site), ("position", Position)):
            check_choice(name, getattr(self, name), get_args(kind))
        for name in ("chat", "thinking", "add_bos"):
            check_choice(name, getattr(self, name), (False, True))
        if not isinstance(self.prompt, str) or (
            self.prompt not in PROMPTS and self.prompt.count("{question}") != 1
        ):
            raise AnchorlensError(
                f"prompt must be one of {', '.join(PROMPTS)}, or a template that holds {{question}} once, "
                f"not {self.prompt!r}."
            )
        chat = bool(self.chat or self.prompt == "chat")
        if not chat and (self.thinking or self.system is not None):
            raise AnchorlensError('thinking and system need a chat prompt: set prompt="chat" or chat=True.')
        if not isinstance(self.system, str | None):
            raise AnchorlensError(f"system must be the text of a message, not {self.system!r}.")
        if not isinstance(self.penalty, Real) or not 0 < self.penalty < math.inf:
            raise AnchorlensError(f"penalty must be a number above 0, not {self.penalty!r}.")
        if not isinstance(self.reader, str | os.PathLike) or not str(self.reader).strip():
            raise AnchorlensError(
                f'reader must be "auto", "rules", or a model\'s name or folder, not {self.reader!r}.'
            )
        if self.max_new_tokens is not None:
            max_new_tokens = self.max_new_tokens
        elif self.thinking:
            max_new_tokens = 1024
        else:
            max_new_tokens = 64 if chat else 16
        # Plain Python values, so that equal settings compare equal after a trip through run.json.
        resolved = {
            "chat": chat,
            "thinking": bool(self.thinking),
            "add_bos": bool(self.add_bos),
            "reader": os.fspath(self.reader),
            "probe": self.probe if isinstance(self.probe, str) else Classifier.of(self.probe),
            "penalty": float(self.penalty),
            "limit": None if self.limit is None else check_integer("limit", self.limit, 1),
            "max_new_tokens": check_integer("max_new_tokens", max_new_tokens, 1),
            "folds": check_integer("folds", self.folds, 3, 20),  # choosing a layer leaves two folds out
            "seed": check_integer("seed", self.seed, 0, 2**31 - 1),
            "probe_seed": check_integer("probe_seed", self.probe_seed, 0, 2**31 - 1),
        }
        settle(self, **resolved)

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Settings":
        """Like the constructor, with a helpful error for a misspelt keyword."""
        names = [field.name for field in fields(cls)]
        for name in sorted(keywords.keys() - set(names)):
            close = difflib.get_close_matches(name, names, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The settings are {', '.join(names)}."
            raise AnchorlensError(f"There is no setting {name!r}. {hint}")
        return cls(**keywords)
