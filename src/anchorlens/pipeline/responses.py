"""Each question's prompt and response, as token ids."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

import torch

from anchorlens.core.errors import Skip
from anchorlens.core.example import SENTENCE, STATEMENT, Example
from anchorlens.data.edits import checksums
from anchorlens.data.question import Question
from anchorlens.engine.decoding import Request, Response, StopRule
from anchorlens.engine.engine import Engine
from anchorlens.engine.spans import ReadAhead
from anchorlens.pipeline.labelling import Answered, Labeller, unanswered
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.tasks import Item, Task, probed_pass
from anchorlens.store.cache import Tensors
from anchorlens.text.positions import Chars, Tokens, as_decoded, decode, to_text
from anchorlens.text.prompts import Prompt, continue_prompt
from anchorlens.text.reply import END_TOKEN

Ids = list[int]

# A response that another model wrote may end in that model's marker, which is plain text to this one.
_END_MARKERS = re.compile(rf"(?:{END_TOKEN})(?:\s*+<[^<>\s]++>)*+\s*+")


@dataclass(frozen=True)
class Generate(Task[Ids]):
    """The greedy response to each prompt."""

    kind = "answers"
    by_row = True
    max_new_tokens: int
    one_line: bool
    stop_ids: tuple[int, ...]

    def compute(self, engine: Engine, items: list[Ids]) -> Tensors:
        return self.respond(engine, [Request(tuple(prompt)) for prompt in items])

    def respond(self, engine: Engine, requests: list[Request]) -> Tensors:
        rule = StopRule(engine.adapter, self.max_new_tokens, one_line=self.one_line)
        return _pack(engine.generate(requests, rule))

    def released_inputs(self, items: list[Ids]) -> object:
        return [items, self.max_new_tokens, self.one_line, self.stop_ids]

    def released_rows(self, items: list[Ids]) -> Sequence[object]:
        return [[prompt, [self.max_new_tokens, self.one_line, self.stop_ids]] for prompt in items]


@dataclass(frozen=True)
class Answer(Task[Request]):
    """The response to each request, under its edit and by its sampler. It ends as one of `like` does."""

    like: Generate
    prefix: str

    @property
    def kind(self) -> str:
        return f"{self.prefix}-answers"

    def compute(self, engine: Engine, items: list[Request]) -> Tensors:
        return self.like.respond(engine, items)


@dataclass(frozen=True)
class Score(Task[tuple[Ids, Ids]]):
    """How likely each token of a given response is after its prompt."""

    kind = "scores"
    by_row = True

    def compute(self, engine: Engine, items: list[tuple[Ids, Ids]]) -> Tensors:
        prompts, responses = zip(*items, strict=True)
        return _pack(engine.score(prompts, responses))

    def released_inputs(self, items: list[tuple[Ids, Ids]]) -> object:
        return items

    def released_rows(self, items: list[tuple[Ids, Ids]]) -> Sequence[object]:
        return items


class Responder:
    """Turns questions into examples. It generates the responses that the rows lack, and scores those they bring."""

    def __init__(self, runner: Runner, labeller: Labeller, *, allow_idk: bool = False) -> None:
        self.runner = runner
        self.adapter = runner.engine.adapter
        self.tokenizer = self.adapter.tokenizer
        self.prompter = runner.prompter(allow_idk=allow_idk)
        self.step = "idk" if allow_idk else "answers"
        self.stop_ids = self.adapter.stop_ids()
        settings = runner.settings
        self.generate = Generate(
            settings.max_new_tokens or 1, not settings.chat, tuple(sorted(self.stop_ids))
        )
        added_tokens = self.tokenizer.added_tokens_decoder.items()
        special = frozenset(token for token, added in added_tokens if added.special)
        self.labeller = replace(labeller, special=special)

    def respond(self, dataset: str, questions: Sequence[Question]) -> list[Example]:
        prompts = {}
        supplied = {}
        examples = {}
        prepare = cache(self._prepare)
        for index, question in enumerate(questions):
            try:
                prompts[index], supplied[index] = prepare(_text_alone(question))
            except Skip as reason:
                examples[index] = unanswered(dataset, question, str(reason))
        to_generate = {index: prompts[index].tokens.ids for index in prompts if supplied[index] is None}
        responses = self._compute(self.generate, to_generate, self.step)
        answered = []
        for index, prompt in prompts.items():
            response = responses.get(index, Response())
            tokens = supplied[index] or decode(self.tokenizer, response.ids)
            answered.append(Answered(questions[index], prompt, tokens, response))
        examples.update(zip(prompts, self.labeller.describe(dataset, answered, self.runner), strict=True))
        responses |= self._score(
            {index: examples[index] for index, tokens in supplied.items() if tokens and tokens.ids}
        )
        for index, response in responses.items():
            examples[index] = _with_probabilities(examples[index], response)
        return [
            replace(example, checksums=checksums(vars(example))) for _, example in sorted(examples.items())
        ]

    def _score(self, examples: dict[int, Example]) -> dict[int, Response]:
        """A response is scored once for all its sentences, and their clean means are read in that pass."""
        settings = self.runner.settings
        first_of: dict[object, int] = {}
        scored_as = {}
        ahead = defaultdict(list)
        for index, example in examples.items():
            is_sentence = example.answer_by == SENTENCE
            response = (example.token_ids, example.prompt_length) if is_sentence else index
            scored_as[index] = first_of.setdefault(response, index)
            if settings.position == "mean" and not example.skipped:
                ahead[example.token_ids].append(probed_pass(example, settings.position))
        items = {}
        for index in first_of.values():
            example = examples[index]
            items[index] = (list(example.prompt_ids()), list(example.token_ids[example.prompt_length :]))
        self.runner.engine.ahead = ReadAhead(settings.site, dict(ahead)) if ahead else None
        scores = self._compute(Score(), items, "scores")
        return {index: scores[first] for index, first in scored_as.items()}

    def answer(self, requests: Sequence[Request], prefix: str | None = None) -> list[Response]:
        """Responses to prompts that are already tokens. `prefix` opens their shard's name."""
        task = Answer(self.generate, prefix or "new")
        return list(self._compute(task, dict(enumerate(requests)), "new answers").values())

    def answered(
        self, question: Question, prompt_ids: Sequence[int], responses: Sequence[Response]
    ) -> list[Answered]:
        """Such responses to one prompt, ready to be graded."""
        prompt = Prompt.of(self.tokenizer, decode(self.tokenizer, prompt_ids), None, None)
        return [
            Answered(question, prompt, decode(self.tokenizer, response.ids), response)
            for response in responses
        ]

    def _compute(self, task: Task[Item], items: dict[int, Item], step: str) -> dict[int, Response]:
        computed = self.runner.compute(task, list(items.values()), step=step)
        responses = [response for shard in computed.shards() for response in _unpack(shard)]
        return dict(zip(items, responses, strict=True))

    def _prepare(self, question: Question) -> tuple[Prompt, Tokens | None]:
        """The prompt, and the response if the row brings one."""
        if question.skipped:
            raise Skip(question.skipped)
        given_ids = [*(question.token_ids or ()), *(question.response_ids or ())]
        if any(not 0 <= token < self.adapter.d_vocab for token in given_ids):
            raise Skip("a token id is outside the model's vocabulary")
        prompt = self._prompt(question)
        response = self._supplied_response(question, prompt)
        response_length = len(response.ids) if response else 1
        if len(prompt.tokens.ids) + response_length > self.adapter.n_ctx:
            raise Skip(self.adapter.too_long)
        return prompt, response

    def _prompt(self, question: Question) -> Prompt:
        if not question.token_ids and question.answer_by == STATEMENT:
            return self.prompter.empty()
        if not question.token_ids:
            return self.prompter.build(question.question, question.context, question.choices)
        if not 0 < (question.prompt_length or 0) <= len(question.token_ids):
            raise Skip("token_ids need a prompt_length within them")
        tokens = decode(self.tokenizer, question.token_ids[: question.prompt_length])
        question_chars = self._last_copy(tokens.text, question.question)
        context_chars = self._last_copy(tokens.text, question.context)
        return Prompt.of(self.tokenizer, tokens, question_chars, context_chars)

    def _supplied_response(self, question: Question, prompt: Prompt) -> Tokens | None:
        ids = question.token_ids[question.prompt_length :] if question.token_ids else question.response_ids
        if ids is None:
            if question.response is None:
                return None
            return continue_prompt(self.tokenizer, prompt.tokens, self._before_its_end(question.response))
        written = (question.response or "").strip()
        if written and not self._last_copy(to_text(self.tokenizer, ids), written):
            raise Skip("the token ids do not spell the response in this model's tokenizer")
        end = next((step for step, token in enumerate(ids) if token in self.stop_ids), len(ids))
        return decode(self.tokenizer, ids[:end])

    def _before_its_end(self, response: str) -> str:
        for token in self.stop_ids & self.labeller.special:
            response = response.partition(to_text(self.tokenizer, [token]))[0]
        closing = [
            markers.start() for markers in _END_MARKERS.finditer(response) if markers.end() == len(response)
        ]
        return response[: closing[0]] if closing else response

    def _last_copy(self, decoded: str, part: str | None) -> Chars | None:
        """The last, because examples and system prompts come first."""
        if part and part not in decoded:
            part = as_decoded(self.tokenizer, part).strip()
        if not part or part not in decoded:
            return None
        start = decoded.rfind(part)
        return start, start + len(part)


def _text_alone(question: Question) -> Question:
    """The same for all sentences of a response, so that it is tokenised once."""
    return replace(question, id="", subject=None, property=None, correct=None, answer_chars=None)


def _with_probabilities(example: Example, response: Response) -> Example:
    steps = [position - example.prompt_length for position in example.answer_positions]
    if not steps:
        return example
    logprobs = [response.logprobs[step] for step in steps]
    entropy = fmean(response.entropies[step] for step in steps)
    return replace(example, mean_logprob=fmean(logprobs), min_logprob=min(logprobs), entropy=entropy)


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
