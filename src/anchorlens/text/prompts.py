"""The text that the model gets for a question, and where the question stands in it."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from anchorlens.core.errors import AnchorlensError, ModelError
from anchorlens.core.settings import Settings
from anchorlens.text.options import listed
from anchorlens.text.positions import Chars, Tokens, encode

# The examples' answers are no names or places: small models copy those into their own answers.
_EXAMPLES = "Q: How many legs does a spider have?\nA: Eight\n\nQ: What do bees make?\nA: Honey\n\n"
_SHORT = "Answer each question in a few words.\n\n" + _EXAMPLES
_IDK = 'Answer in a few words. If you do not know the answer, say "I don\'t know".\n\n'
_IDK_SHORT = _IDK + "Q: What did my neighbour eat yesterday?\nA: I don't know\n\n" + _EXAMPLES

# Each name has a template without a context and one with.
_BARE = ("{question}", "{context}\n\n{question}")
_TEMPLATES = {
    "short": (_SHORT + "Q: {question}\nA:", _SHORT + "Context: {context}\nQ: {question}\nA:"),
    "chat": _BARE,
    "raw": _BARE,
}
_FIELD = re.compile(r"\{(question|context|choices)\}")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_CHANNELS = re.compile(r"<\|channel\|>")  # gpt-oss writes these with thinking on or off
_OTHER_REASONING = re.compile(r"<\|channel\|?>|\[THINK\]|<\w+:think>")
# The names that chat templates give their switch: Qwen3's and GLM's, then DeepSeek-V3.1's and Granite's.
_SWITCHES = ("enable_thinking", "thinking")
_PLACEHOLDER = "\ue000anchorlens\ue000"


@dataclass(frozen=True)
class Prompt:
    """A tokenised prompt, with the characters of the question and of the context in its text.

    One token may hold the question's edge and template text, as "?\\n" does in Llama 3. `opening_ids` and
    `closing_ids` spell the template's part of such a token.
    """

    tokens: Tokens
    question: Chars | None
    context: Chars | None = None
    opening_ids: tuple[int, ...] = ()
    closing_ids: tuple[int, ...] = ()

    @classmethod
    def of(cls, tokenizer: Any, tokens: Tokens, question: Chars | None, context: Chars | None) -> "Prompt":
        touching = tokens.overlapping([question] if question else [])
        if not question or not touching:
            return cls(tokens, question, context)
        before, _ = _beyond(tokens, touching[0], question)
        _, after = _beyond(tokens, touching[-1], question)
        return cls(tokens, question, context, _spell(tokenizer, before), _spell(tokenizer, after))

    def own_tokens(self, span: Chars | None) -> tuple[int, ...]:
        """The tokens that hold nothing but the span's text. Position 0 is never among them."""
        if not span:
            return ()
        touching = [position for position in self.tokens.overlapping([span]) if position > 0]
        return tuple(position for position in touching if not any(_beyond(self.tokens, position, span)))


def _beyond(tokens: Tokens, position: int, span: Chars) -> tuple[str, str]:
    """A token's text before the span and after it. The space that opens a word is the word's own."""
    start, end = tokens.offsets[position]
    return tokens.text[start : span[0]].removesuffix(" "), tokens.text[span[1] : end]


def _spell(tokenizer: Any, text: str) -> tuple[int, ...]:
    """The ids of text from the middle of a prompt. Tokenised alone, it might gain a leading space."""
    if not text:
        return ()
    lead = "\n" if text[0].isalnum() else "0"
    lead_length = len(encode(tokenizer, lead).ids)
    return tuple(encode(tokenizer, lead + text).ids[lead_length:])


@dataclass(frozen=True)
class PromptFormat:
    """What a run settles about its prompts when it starts, so that they can be built again on any day.

    The defaults are those of folders that have no such record.
    """

    bos: int | None
    date: str | None = None  # for a chat template that writes today's
    closes_reasoning: bool = False
    digest: str | None = None  # of a sample prompt's ids
    switch: str = _SWITCHES[0]  # the chat template's variable for thinking


def choose_prompt_format(
    tokenizer: Any, settings: Settings, bos: int | None, date: str | None = None
) -> PromptFormat:
    """`bos` is the model's own. Refuses responses that we could not read, and options that the template ignores."""
    if settings.add_bos:
        bos = tokenizer.bos_token_id
        if bos is None:
            raise ModelError("add_bos needs a tokenizer that has a BOS token.")
    prompter = Prompter(tokenizer, settings, PromptFormat(bos, date, closes_reasoning=True))
    unreadable = _OTHER_REASONING if settings.thinking else _CHANNELS
    if marker := unreadable.search(prompter.chat_template):
        other_remedy = "" if _CHANNELS.search(marker[0]) else ", or leave thinking off"
        raise ModelError(
            f"This chat template marks reasoning with {marker[0]}, and only <think> can be read. "
            f'Use prompt="short" or "raw"{other_remedy}.'
        )
    if settings.block != "question" and settings.prompt.count("{context}") > 1:
        raise AnchorlensError("The template holds {context} twice, and knockout would block only one copy.")
    if settings.chat:
        prompt_format = replace(prompter.prompt_format, switch=_thinking_switch(prompter))
        prompter = Prompter(tokenizer, settings, prompt_format)
        _check_chat_options(prompter)
    if not prompter.writes_date:
        date = None
    return replace(prompter.prompt_format, date=date, digest=prompter.digest())


def _thinking_switch(prompter: "Prompter") -> str:
    """The variable that changes this template's prompt, if one does."""
    for switch in _SWITCHES:
        prompt_format = replace(prompter.prompt_format, switch=switch, closes_reasoning=False)
        if _changes_prompt(prompter, prompt_format, "thinking", False, True):
            return switch
    return _SWITCHES[0]


def _check_chat_options(prompter: "Prompter") -> None:
    settings = prompter.settings
    prompt_format = prompter.prompt_format
    if settings.thinking and not _changes_prompt(prompter, prompt_format, "thinking", False, True):
        raise ModelError(
            f"thinking=True changes nothing in this model's prompt: neither {' nor '.join(_SWITCHES)} has an effect "
            "in its chat template. Leave it off. If the model reasons by itself, give it room with max_new_tokens=1024."
        )
    # Not against no message: a user may well give the template's default one.
    if settings.system is not None and not _changes_prompt(prompter, prompt_format, "system", "Yes.", "No."):
        raise ModelError(
            "This model's chat template drops the system message. Put its text into your own template, as in "
            'prompt="Be exact. {question}" with chat=True.'
        )


def _changes_prompt(prompter: "Prompter", prompt_format: PromptFormat, option: str, *values: Any) -> bool:
    all_settings = [replace(prompter.settings, **{option: value}) for value in values]
    return (
        len({Prompter(prompter.tokenizer, settings, prompt_format).digest() for settings in all_settings}) > 1
    )


class Prompter:
    """Builds prompts for one tokenizer. With `allow_idk` they offer "I don't know" as an answer."""

    def __init__(
        self, tokenizer: Any, settings: Settings, prompt_format: PromptFormat, *, allow_idk: bool = False
    ) -> None:
        if settings.chat and not getattr(tokenizer, "chat_template", None):
            raise ModelError(
                'This model has no chat template. Use prompt="short", "raw" or your own template.'
            )
        self.tokenizer = tokenizer
        self.settings = settings
        self.prompt_format = prompt_format
        self.chat_template: str = tokenizer.get_chat_template() if settings.chat else ""
        self.writes_date = bool(_TODAY.search(self.chat_template))
        if prompt_format.date:
            # transformers lets no function into a template, so the date goes into its source.
            day = datetime.fromisoformat(prompt_format.date)
            self.chat_template = _TODAY.sub(
                lambda call: json.dumps(day.strftime(call[2])), self.chat_template
            )
        if not allow_idk:
            without, with_context = _TEMPLATES.get(settings.prompt, (settings.prompt, settings.prompt))
        elif settings.chat:
            without, with_context = (_IDK + template for template in _BARE)
        else:
            without, with_context = (template.replace(_SHORT, _IDK_SHORT) for template in _TEMPLATES["short"])
        self.templates = (without, with_context)
        if settings.chat:
            self._chat_start = self._as_chat(_PLACEHOLDER).find(_PLACEHOLDER)

    def build(
        self, question: str, context: str | None = None, choices: Sequence[str] | None = None
    ) -> Prompt:
        without, with_context = self.templates
        template = with_context if context else without
        options = listed(question, choices or ())
        if options and "{choices}" not in template:
            template = template.replace("{question}", "{question}\n{choices}")
        if context and "{context}" not in template:
            raise AnchorlensError("The rows have a context, but the prompt template has no {context} for it.")
        text, spans = _fill(template, {"question": question, "context": context or "", "choices": options})
        shift = 0
        if self.settings.chat:
            message = text
            text = self._as_chat(message)
            # Searching from the message's own place passes over a copy of it in the system prompt.
            message_start = text.find(message.strip(), max(self._chat_start, 0))
            if message_start < 0:
                raise ModelError(
                    "The chat template rewrites the message, so the question cannot be found in it."
                )
            leading_spaces = len(message) - len(message.lstrip())
            shift = message_start - leading_spaces
        moved = {name: (start + shift, end + shift) for name, (start, end) in spans.items() if start < end}
        # A chat template writes BOS itself if the model wants one.
        bos = None if self.settings.chat and not self.settings.add_bos else self.prompt_format.bos
        tokens = encode(self.tokenizer, text, bos=bos)
        return Prompt.of(self.tokenizer, tokens, moved.get("question"), moved.get("context"))

    def empty(self) -> Prompt:
        """For a statement: one token that opens a text. A first word could be neither scored nor blocked."""
        candidates = (self.prompt_format.bos, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        opening = next((token for token in candidates if token is not None), None)
        if opening is None:
            raise ModelError("Statements need a tokenizer that has a BOS or an EOS token.")
        return Prompt(Tokens("", [opening], [(0, 0)]), None)

    def digest(self) -> str:
        """Changes with the chat template or the tokenizer."""
        ids = self.build("What is the capital of Peru?").tokens.ids
        return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16]

    def _as_chat(self, message: str) -> str:
        system = [] if self.settings.system is None else [{"role": "system", "content": self.settings.system}]
        try:
            text = self.tokenizer.apply_chat_template(
                [*system, {"role": "user", "content": message}],
                chat_template=self.chat_template,
                tokenize=False,
                add_generation_prompt=True,
                **{self.prompt_format.switch: self.settings.thinking},
            )
        except Exception as error:  # templates raise what they like, as Gemma's does for a system message
            raise ModelError(f"The model's chat template refuses this prompt: {error}") from error
        # DeepSeek-R1's template opens the reasoning block whatever it is told.
        if self.prompt_format.closes_reasoning and not self.settings.thinking and opens_reasoning(text):
            text += "\n</think>\n\n"
        return text


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def _fill(template: str, values: dict[str, str]) -> tuple[str, dict[str, Chars]]:
    # Not str.format: other braces, in the template or in a question, are plain text.
    text = ""
    spans = {}
    for index, part in enumerate(_FIELD.split(template)):
        if index % 2:  # every second part is a field's name
            spans[part] = (len(text), len(text) + len(values[part]))
            text += values[part]
        else:
            text += part
    return text, spans


def continue_prompt(tokenizer: Any, prompt: Tokens, response: str) -> Tokens:
    """Tokenise a response that came as text, as the model would have written it after `prompt`."""
    needs_space = prompt.text[-1:].strip() and response[:1].strip() and not prompt.text.endswith(">")
    gap = " " if needs_space else ""
    prompt_ids = encode(tokenizer, prompt.text).ids
    joint = encode(tokenizer, prompt.text + gap + response)
    if joint.ids[: len(prompt_ids)] == prompt_ids:
        skip = len(prompt_ids)
        shift = len(prompt.text) + len(gap)
    else:  # the response's first token merges with the prompt's last
        joint = encode(tokenizer, gap + response)
        skip = 0
        shift = len(gap)
    offsets = [(max(start - shift, 0), max(end - shift, 0)) for start, end in joint.offsets[skip:]]
    return Tokens(response, joint.ids[skip:], offsets)
