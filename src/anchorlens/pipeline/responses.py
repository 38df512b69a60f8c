"""Step 1: each question's prompt and response, as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from anchorlens.data.question import Question
from anchorlens.models.decoding import Response, StopRule
from anchorlens.models.engine import Engine
from anchorlens.settings import Settings
from anchorlens.store.cache import Cache, Tensors
from anchorlens.text.positions import Span, Tokens, decode
from anchorlens.text.prompts import Prompt, Prompter, continue_prompt

TOO_LONG = "longer than the model's context"


@dataclass(frozen=True)
class Answered:
    """A question with its prompt and response, or the reason that it has none."""

    question: Question
    skipped: str | None = None
    prompt: Prompt | None = None
    tokens: Tokens | None = None  # of the response
    response: Response = field(default_factory=Response)
    retokenized: bool = False


class Responder:
    """Generates the responses that the rows do not bring, and scores those that they do."""

    def __init__(self, engine: Engine, settings: Settings, cache: Cache, *, allow_idk: bool = False) -> None:
        self.engine, self.cache, self.tokenizer = engine, cache, engine.adapter.tokenizer
        self.prompter = Prompter(self.tokenizer, settings, engine.adapter.bos, allow_idk=allow_idk)
        self.rule = StopRule(engine.adapter, settings.max_new_tokens or 1, one_line=not settings.chat)

    def respond(self, questions: Sequence[Question]) -> list[Answered]:
        rows = [self._prepare(question) for question in questions]
        prompts = {
            index: row.prompt.tokens.ids for index, row in enumerate(rows) if row.prompt and not row.skipped
        }
        given = {index: row.tokens.ids for index, row in enumerate(rows) if row.tokens and index in prompts}
        asked = {index: prompt for index, prompt in prompts.items() if index not in given}
        for index, response in zip(asked, self._generate(list(asked.values())), strict=True):
            rows[index] = replace(rows[index], response=response, tokens=decode(self.tokenizer, response.ids))
        pairs = {index: (prompts[index], ids) for index, ids in given.items() if ids}
        for index, response in zip(pairs, self._score(list(pairs.values())), strict=True):
            rows[index] = replace(rows[index], response=response)
        return rows

    def _generate(self, prompts: list[list[int]]) -> list[Response]:
        inputs = [prompts, self.rule.max_new_tokens, self.rule.one_line, sorted(self.rule.stop_ids)]
        if not prompts:
            return []
        name = self.cache.ensure("answers", inputs, lambda: _pack(self.engine.generate(prompts, self.rule)))
        return _unpack(self.cache.load(name))

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[Response]:
        if not pairs:
            return []
        prompts, responses = zip(*pairs, strict=True)
        name = self.cache.ensure("scores", pairs, lambda: _pack(self.engine.score(prompts, responses)))
        return _unpack(self.cache.load(name))

    def _prepare(self, question: Question) -> Answered:
        if question.skipped:
            return Answered(question, question.skipped)
        given = [*(question.token_ids or ()), *(question.response_ids or ())]
        if any(not 0 <= token < self.engine.adapter.d_vocab for token in given):
            return Answered(question, "a token id is outside the model's vocabulary")
        ids, retokenized = question.response_ids, False
        if question.token_ids:
            if not 0 < (question.prompt_length or 0) <= len(question.token_ids):
                return Answered(question, "token_ids need a prompt_length within them")
            whole = decode(self.tokenizer, question.token_ids[: question.prompt_length])
            prompt = Prompt(
                whole, _last_copy(whole.text, question.question), _last_copy(whole.text, question.context)
            )
            ids = question.token_ids[question.prompt_length :]
        else:
            prompt = self.prompter.build(question.question, question.context)
        tokens = None
        if ids is not None:
            kept = next((at for at, token in enumerate(ids) if token in self.rule.stop_ids), len(ids))
            tokens = decode(self.tokenizer, ids[:kept])
            if (
                question.response is not None
                and question.response.strip() not in decode(self.tokenizer, ids).text
            ):
                return Answered(question, "the token ids do not spell the response in this model's tokenizer")
        elif question.response is not None:
            tokens, retokenized = continue_prompt(self.tokenizer, prompt.tokens, question.response), True
        if len(prompt.tokens.ids) + (len(tokens.ids) if tokens else 1) > self.engine.adapter.n_ctx:
            return Answered(question, TOO_LONG)
        return Answered(question, None, prompt, tokens, retokenized=retokenized)


def _last_copy(text: str, part: str | None) -> Span | None:
    # The last, because examples and system prompts come first.
    start = text.rfind(part) if part else -1
    return (start, start + len(part)) if part and start >= 0 else None


def _pack(responses: list[Response]) -> Tensors:
    return {
        "lengths": torch.tensor([len(response.ids) for response in responses]),
        "truncated": torch.tensor([response.truncated for response in responses]),
        "ids": torch.tensor([token for response in responses for token in response.ids], dtype=torch.long),
        "logprobs": torch.tensor([value for response in responses for value in response.logprobs]),
        "entropies": torch.tensor([value for response in responses for value in response.entropies]),
    }


def _unpack(tensors: Tensors) -> list[Response]:
    parts = [tensors[name].split(tensors["lengths"].tolist()) for name in ("ids", "logprobs", "entropies")]
    return [
        Response(ids.tolist(), logprobs.tolist(), entropies.tolist(), bool(truncated))
        for ids, logprobs, entropies, truncated in zip(*parts, tensors["truncated"], strict=True)
    ]
