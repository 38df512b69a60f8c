"""The text that the model gets for a question, and where the question stands in it."""

import re
from dataclasses import dataclass
from typing import Any

from anchorlens.errors import AnchorlensError, ModelError
from anchorlens.settings import Settings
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
_FIELD = re.compile(r"\{(question|context)\}")
_PLACEHOLDER = "\ue000anchorlens\ue000"


@dataclass(frozen=True)
class Prompt:
    """A tokenised prompt, with the characters of the question and of the context in its text."""

    tokens: Tokens
    question: Chars | None
    context: Chars | None = None


class Prompter:
    """Builds prompts for one tokenizer. With `allow_idk` they offer "I don't know" as an answer."""

    def __init__(
        self, tokenizer: Any, settings: Settings, bos: int | None, *, allow_idk: bool = False
    ) -> None:
        if settings.chat and not getattr(tokenizer, "chat_template", None):
            raise ModelError(
                'This model has no chat template. Use prompt="short", "raw" or your own template.'
            )
        self.tokenizer, self.settings, self.bos = tokenizer, settings, bos
        self.templates = _TEMPLATES.get(settings.prompt, (settings.prompt, settings.prompt))
        if allow_idk:
            short = [template.replace(_SHORT, _IDK_SHORT) for template in _TEMPLATES["short"]]
            without, with_context = [_IDK + template for template in _BARE] if settings.chat else short
            self.templates = (without, with_context)
        if settings.chat:
            self._chat_start = self._as_chat(_PLACEHOLDER).find(_PLACEHOLDER)

    def build(self, question: str, context: str | None = None) -> Prompt:
        template = self.templates[bool(context)]
        if context and "{context}" not in template:
            raise AnchorlensError("The rows have a context, but the prompt template has no {context} for it.")
        text, spans = _fill(template, {"question": question, "context": context or ""})
        shift = 0
        if self.settings.chat:
            message, text = text, self._as_chat(text)
            # Searching from the message's own place passes over a copy of it in the system prompt.
            at = text.find(message.strip(), max(self._chat_start, 0))
            if at < 0:
                raise ModelError(
                    "The chat template rewrites the message, so the question cannot be found in it."
                )
            shift = at - (len(message) - len(message.lstrip()))
        moved = {name: (start + shift, end + shift) for name, (start, end) in spans.items() if start < end}
        # A chat template writes BOS itself if the model wants one.
        tokens = encode(self.tokenizer, text, bos=None if self.settings.chat else self.bos)
        return Prompt(tokens, moved.get("question"), moved.get("context"))

    def _as_chat(self, message: str) -> str:
        system = [] if self.settings.system is None else [{"role": "system", "content": self.settings.system}]
        try:
            return self.tokenizer.apply_chat_template(
                [*system, {"role": "user", "content": message}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=self.settings.thinking,
            )
        except Exception as error:  # templates raise what they like, as Gemma's does for a system message
            raise ModelError(f"The model's chat template refuses this prompt: {error}") from error


def _fill(template: str, values: dict[str, str]) -> tuple[str, dict[str, Chars]]:
    # Not str.format: other braces, in the template or in a question, are plain text.
    text, spans = "", {}
    for index, part in enumerate(_FIELD.split(template)):
        if index % 2:
            spans[part] = (len(text), len(text) + len(values[part]))
        text += values[part] if index % 2 else part
    return text, spans


def continue_prompt(tokenizer: Any, prompt: Tokens, response: str) -> Tokens:
    """Tokenise a response that came as text, as the model would have written it after `prompt`."""
    gap = " " if prompt.text[-1:].strip() and response[:1].strip() and not prompt.text.endswith(">") else ""
    alone, joint = encode(tokenizer, prompt.text), encode(tokenizer, prompt.text + gap + response)
    if joint.ids[: len(alone.ids)] == alone.ids:
        skip, shift = len(alone.ids), len(prompt.text) + len(gap)
    else:  # the response's first token merges with the prompt's last
        joint, skip, shift = encode(tokenizer, gap + response), 0, len(gap)
    offsets = [(max(start - shift, 0), max(end - shift, 0)) for start, end in joint.offsets[skip:]]
    return Tokens(response, joint.ids[skip:], offsets)
