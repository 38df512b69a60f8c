"""The time of a decoding step, ours and in plain transformers."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pkgutil import resolve_name
from unittest.mock import patch

import torch
from contenders import Prefix
from plain_script import PlainScript
from shapes import questions

from anchorlens.engine.decoding import Request, StopRule
from anchorlens.engine.engine import Engine
from anchorlens.engine.rows import shared_length

OPENING = 2 * "Answer each question in a few words. How many legs does a spider have? Eight. "
N_ROWS = 384
N_STEPS = 16
# The functions that hand work to the device. Their Python does not depend on the number of rows.
DEVICE_CALLS = [
    "anchorlens.models.adapter.Adapter.run",
    "anchorlens.engine.tree.choose",
    "plain_script.PlainScript.step",
]


def compare_steps(engine: Engine, script: PlainScript, clock: Callable[[], float]) -> str:
    """At best of three. A CPU also does the arithmetic, which is most of even a narrow model's step.

    So the host's time is that outside `DEVICE_CALLS` with all the rows, and that inside them with two rows.
    """
    prompts = [engine.adapter.tokenizer.encode(OPENING + row["question"]) for row in questions(N_ROWS)]
    two_prompts = [min(prompts, key=len), max(prompts, key=len)]  # with padding, as among all of them
    decoders = [partial(_ours, engine), partial(_plain, script)]
    rounds = [
        [[_seconds(partial(decode, rows), clock) for decode in decoders] for rows in (prompts, two_prompts)]
        for _ in range(3)
    ]
    with_all, with_two = 1000 * torch.tensor(rounds).amin(0) / N_STEPS
    our_ms, plain_ms = with_all.sum(-1).tolist()
    our_host, plain_host = (with_all[:, 1] + with_two[:, 0]).tolist()
    text = f"A decoding step of {N_ROWS} rows: {our_ms:.1f} ms, against {plain_ms:.1f} in plain transformers"
    if engine.adapter.device.type == "cpu":
        text += f". The host's part: {our_host:.1f} against {plain_host:.1f}"
        text += f", of which {float(with_all[0, 1]):.1f} grows with the rows"
    return text


def _ours(engine: Engine, prompts: list[list[int]], start: Callable[[], None]) -> None:
    rule = StopRule(engine.adapter, N_STEPS + 1, one_line=True)
    extend = rule.extend

    def after_the_prompts(*step) -> bool:
        rule.extend = extend
        start()
        return extend(*step)

    rule.extend = after_the_prompts
    engine.release()
    engine.generate([Request(tuple(row)) for row in prompts], rule)


def _plain(script: PlainScript, prompts: list[list[int]], start: Callable[[], None]) -> None:
    prefix = Prefix(script.model, prompts[0][: shared_length(prompts)])
    state = script.step(*script.begin(prefix, prompts))
    start()
    for _ in range(N_STEPS):
        state = script.step(*state)
        state[0].tolist()


def _seconds(decode: Callable, clock: Callable[[], float]) -> tuple[float, float]:
    """From the call of `start` to the end: inside `DEVICE_CALLS`, and outside them."""
    began = 0.0
    inside = 0.0

    def start() -> None:
        nonlocal began, inside
        began = clock()
        inside = 0.0

    def timed(function: Callable) -> Callable:
        def call(*inputs, **options):
            nonlocal inside
            before = clock()
            result = function(*inputs, **options)
            inside += clock() - before
            return result

        return call

    with ExitStack() as patches:
        if not torch.cuda.is_available():  # there the clock waits for the device
            for name in DEVICE_CALLS:
                patches.enter_context(patch(name, timed(resolve_name(name))))
        decode(start)
    return inside, clock() - began - inside
