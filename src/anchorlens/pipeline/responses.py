"""Step 1: each question's prompt and response, as token ids."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from anchorlens.core.errors import Skip
from anchorlens.core.example import Example
from anchorlens.data.edits import checksums
from anchorlens.data.question import Question
from anchorlens.engine.decoding import Response, StopRule
from anchorlens.engine.engine import Engine
from anchorlens.pipeline.labelling import Answered, Labeller, unanswered
from anchorlens.pipeline.runner import Runner
from anchorlens.store.cache import Tensors
from anchorlens.text.positions import Chars, Tokens, as_decoded, decode, to_text
from anchorlens.text.prompts import Prompt, continue_prompt
from anchorlens.text.reply import END_TOKEN

# A response that another model wrote may end in that model's marker, which is plain text to this one.
_END_MARKERS = re.compile(rf"(?:{END_TOKEN})(?:\s*<[^<>\s]+>)*\s*\Z")


class Responder:
    """Turns questions into examples. It generates the responses that the rows lack, and scores those they bring."""

    def __init__(self, runner: Runner, labeller: Labeller, *, allow_idk: bool = False) -> None:
        self.adapter, settings = runner.engine.adapter, runner.settings
        self.step, self.tokenizer = "idk" if allow_idk else "answers", self.adapter.tokenizer
        self.prompter = runner.prompter(allow_idk=allow_idk)
        self.rule = StopRule(self.adapter, settings.max_new_tokens or 1, one_line=not settings.chat)
        special = frozenset(
            token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special
        )
        self.runner, self.labeller = runner, replace(labeller, special=special)

    def respond(self, dataset: str, questions: Sequence[Question]) -> list[Example]:
        prompts, given, examples = {}, {}, {}
        for index, question in enumerate(questions):
            try:
                prompts[index], given[index] = self._prepare(question)
            except Skip as reason:
                examples[index] = unanswered(dataset, question, str(reason))
        asked = {index: prompts[index].tokens.ids for index, tokens in given.items() if tokens is None}
        pairs = {
            index: (prompts[index].tokens.ids, tokens.ids)
            for index, tokens in given.items()
            if tokens and tokens.ids
        }
        responses = dict(zip(asked, self._generate(list(asked.values())), strict=True))
        responses.update(zip(pairs, self._score(list(pairs.values())), strict=True))
        answered = []
        for index, prompt in prompts.items():
            response = responses.get(index, Response())
            tokens = given[index] or decode(self.tokenizer, response.ids)
            answered.append(Answered(questions[index], prompt, tokens, response))
        examples.update(
            zip(prompts, self.labeller.describe(dataset, answered, self.runner.cache), strict=True)
        )
        return [
            replace(example, checksums=checksums(vars(example))) for _, example in sorted(examples.items())
        ]

    def _generate(self, prompts: list[list[int]]) -> list[Response]:
        def work(engine: Engine, chosen: Sequence[int]) -> Tensors:
            return _pack(engine.generate([prompts[at] for at in chosen], self.rule))

        rule = [self.rule.max_new_tokens, self.rule.one_line, sorted(self.rule.stop_ids)]
        return self._cached(self.step, "answers", [prompts, *rule], work, [[one, rule] for one in prompts])

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[Response]:
        def work(engine: Engine, chosen: Sequence[int]) -> Tensors:
            return _pack(engine.score(*zip(*(pairs[at] for at in chosen), strict=True)))

        return self._cached("scores", "scores", pairs, work, pairs)

    def _cached(
        self, step: str, kind: str, inputs: object, work: Callable[..., Tensors], rows: Sequence[object]
    ) -> list[Response]:
        return (
            _unpack(self.runner.cache.load(self.runner.ensure(step, kind, inputs, work, rows)))
            if rows
            else []
        )

    def _prepare(self, question: Question) -> tuple[Prompt, Tokens | None]:
        """The prompt, and the response if the row brings one."""
        if question.skipped:
            raise Skip(question.skipped)
        given = [*(question.token_ids or ()), *(question.response_ids or ())]
        if any(not 0 <= token < self.adapter.d_vocab for token in given):
            raise Skip("a token id is outside the model's vocabulary")
        ids, tokens = question.response_ids, None
        if question.token_ids:
            if not 0 < (question.prompt_length or 0) <= len(question.token_ids):
                raise Skip("token_ids need a prompt_length within them")
            whole = decode(self.tokenizer, question.token_ids[: question.prompt_length])
            parts = (self._last_copy(whole.text, part) for part in (question.question, question.context))
            prompt = Prompt.of(self.tokenizer, whole, *parts)
            ids = question.token_ids[question.prompt_length :]
        else:
            prompt = self.prompter.build(question.question, question.context, question.choices)
        if ids is not None:
            kept = next((at for at, token in enumerate(ids) if token in self.rule.stop_ids), len(ids))
            tokens = decode(self.tokenizer, ids[:kept])
            written = (question.response or "").strip()
            if written and not self._last_copy(to_text(self.tokenizer, ids), written):
                raise Skip("the token ids do not spell the response in this model's tokenizer")
        elif question.response is not None:
            tokens = continue_prompt(self.tokenizer, prompt.tokens, self._before_its_end(question.response))
        if len(prompt.tokens.ids) + (len(tokens.ids) if tokens else 1) > self.adapter.n_ctx:
            raise Skip(self.adapter.too_long)
        return prompt, tokens

    def _before_its_end(self, response: str) -> str:
        for token in self.rule.stop_ids & self.labeller.special:
            response = response.partition(to_text(self.tokenizer, [token]))[0]
        return _END_MARKERS.sub("", response)

    def _last_copy(self, decoded: str, part: str | None) -> Chars | None:
        """The last, because examples and system prompts come first."""
        if part and part not in decoded:
            part = as_decoded(self.tokenizer, part).strip()
        start = decoded.rfind(part) if part else -1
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
