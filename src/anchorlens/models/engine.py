"""The model as the rest of the package sees it: generate, score, read and sweep, by the fastest checked route."""

import gc
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.errors import ModelError
from anchorlens.models.adapter import Adapter
from anchorlens.models.checks import Checker, check_finite
from anchorlens.models.decoding import Response, StopRule
from anchorlens.models.identity import identify
from anchorlens.models.rows import Ids, Reading, RowRunner
from anchorlens.models.sweep import Intervention, Sweep
from anchorlens.models.tree import TreeRunner
from anchorlens.settings import check_integer

Item = TypeVar("Item")
Found = TypeVar("Found")

# Beyond this length a tree's rows attend to more masked keys than sharing saves.
_LONGEST_IN_TREE = 256
_MOST_EXAMPLES = 384


class Engine:
    """Refuses a model on which knockout in `mode` does not work. A pass has at most `batch_tokens` new tokens."""

    def __init__(self, adapter: Adapter, *, mode: str = "mask", batch_tokens: int | None = None) -> None:
        self.adapter, self.mode = adapter, mode
        default = 1024 if adapter.device.type == "cpu" else 8192
        self._budget = default if batch_tokens is None else check_integer("batch_tokens", batch_tokens, 1)
        self._examples = _MOST_EXAMPLES
        self.checker = Checker(adapter)
        self.checker.knockout(mode)
        if not adapter.has_user_hooks():
            self.checker.cache()
        self.reset()

    def reset(self) -> None:
        """Forget all cached keys and values."""
        # The user's hooks may count positions from the start of a row, so they get whole rows.
        self.rows = RowRunner(self.adapter, self._budget, share=not self.adapter.has_user_hooks())
        self._tree = TreeRunner(self.adapter, self._budget)

    def identify(self) -> dict[str, Any]:
        return identify(self.adapter)

    @cached_property
    def _tree_works(self) -> bool:
        return self.checker.tree_works()

    @cached_property
    def _late_rows_work(self) -> bool:
        return self.checker.late_rows_work()

    def generate(self, prompts: Sequence[Ids], rule: StopRule) -> list[Response]:
        return self.in_chunks(
            prompts,
            lambda chunk: self._runner(max(map(len, chunk)) + rule.max_new_tokens).generate(chunk, rule),
        )

    def score(self, prompts: Sequence[Ids], responses: Sequence[Ids]) -> list[Response]:
        """The log-probability and entropy at each token of given responses, none of which is empty."""

        def score_chunk(pairs: Sequence[tuple[Ids, Ids]]) -> list[Response]:
            runner = self._runner(max(len(prompt) + len(response) for prompt, response in pairs))
            return runner.score([prompt for prompt, _ in pairs], [response for _, response in pairs])

        return self.in_chunks(list(zip(prompts, responses, strict=True)), score_chunk)

    def read(
        self, readings: Sequence[Reading], site: str, *, plain: bool = False
    ) -> Float[Tensor, "n layer d_model"]:
        """Every layer's activation for each reading. `plain` takes the exported hooks' route."""

        def read_chunk(chunk: Sequence[Reading]) -> list[Tensor]:
            needs_hooks = plain or (self.mode == "zero" and any(reading.blocked for reading in chunk))
            runner = self.rows if needs_hooks else self._runner(max(len(reading.tokens) for reading in chunk))
            return list(runner.read(chunk, site, self.mode))

        found = torch.stack(self.in_chunks(readings, read_chunk))
        check_finite(found)
        return found

    def capture(
        self, rows: Sequence[Ids], positions: Sequence[Ids], site: str
    ) -> list[Float[Tensor, "layer pos d"]]:
        """Each row's clean activations at its positions."""

        def capture_chunk(pairs: Sequence[tuple[Ids, Ids]]) -> list[Tensor]:
            needed = [row[: max(wanted) + 1] for row, wanted in pairs]
            return self.rows.capture(
                needed, [wanted for _, wanted in pairs], site, [[]] * len(pairs), self.mode
            )

        return self.in_chunks(list(zip(rows, positions, strict=True)), capture_chunk)

    def sweep(
        self,
        tokens: Ids,
        positions: Ids,
        windows: Sequence[range],
        intervene: Intervention,
        readout: Callable[[Sweep], Float[Tensor, " row"]],
    ) -> list[tuple[float, float]]:
        """The readout before and after the intervention, for each window of layers."""

        def sweep_chunk(chunk: Sequence[range]) -> list[tuple[float, float]]:
            join_late = self.rows.share and self._late_rows_work
            before, *after = readout(
                Sweep(self.rows, tokens, positions, chunk, intervene, join_late)
            ).tolist()
            return [(before, value) for value in after]

        # Rows join late, so half of them are in the pass on average.
        return self.in_chunks(windows, sweep_chunk, 2 * self._budget // (len(tokens) - min(positions)))

    def in_chunks(
        self,
        items: Sequence[Item],
        work: Callable[[Sequence[Item]], list[Found]],
        at_most: int = _MOST_EXAMPLES,
    ) -> list[Found]:
        """Apply `work` to chunks of `items`. When memory runs out, halve the chunks and the passes for good."""
        found: list[Found] = []
        while len(found) < len(items):
            chunk = items[len(found) : len(found) + max(min(self._examples, at_most), 1)]
            try:
                found += work(chunk)
                continue
            except RuntimeError as error:
                if not any(sign in str(error) for sign in ("out of memory", "can't allocate memory")):
                    raise
                if len(chunk) == 1 and self._budget <= 16:
                    raise ModelError(
                        'One example does not fit in memory. Try dtype="bfloat16", '
                        'device_map="auto" or shorter prompts.'
                    ) from error
            # Outside the handler, so that the failed pass's tensors are free.
            self._examples, self._budget = max(self._examples // 2, 1), max(self._budget // 2, 1)
            self.reset()
            gc.collect()
            torch.cuda.empty_cache()
        return found

    def _runner(self, longest: int) -> RowRunner | TreeRunner:
        fits = longest <= min(_LONGEST_IN_TREE, self.adapter.window or _LONGEST_IN_TREE)
        if not (fits and self.rows.share and self._tree_works):
            return self.rows
        if len(self._tree) > 64 * self._examples:
            self._tree = TreeRunner(self.adapter, self._budget)
        return self._tree
