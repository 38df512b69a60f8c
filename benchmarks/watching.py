"""What a piece of work asks of the engine, and what the engine then asks of the device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from anchorlens.engine.engine import Engine
from anchorlens.models.adapter import Adapter

_READS = {"cpu", "item", "tolist", "numpy", "nonzero", "equal", "__bool__", "__int__", "__float__"}


class Call(NamedTuple):
    engine: Engine
    method: str
    inputs: tuple
    options: dict
    result: Any
    seconds: float


@contextmanager
def engine_calls(clock: Callable[[], float]) -> Iterator[list[Call]]:
    """The outermost calls of `run`, `generate` and `score`."""
    calls: list[Call] = []
    is_inside = False

    def recording(method: str) -> Callable:
        original = getattr(Engine, method)

        def record(engine: Engine, *inputs: Any, **options: Any) -> Any:
            nonlocal is_inside
            if is_inside:
                return original(engine, *inputs, **options)
            is_inside = True
            start = clock()
            result = original(engine, *inputs, **options)
            calls.append(Call(engine, method, inputs, options, result, clock() - start))
            is_inside = False
            return result

        return record

    with ExitStack() as patches:
        for method in ("run", "generate", "score"):
            patches.enter_context(patch.object(Engine, method, recording(method)))
        yield calls


class DeviceWork(TorchFunctionMode):
    """Counts the FLOPs of products with the weights, and the waits: reads by the host of what came from them.

    It follows the tensors and not their device, so a CPU counts the waits that a GPU would have. Backward passes,
    and blocking copies to the device, are not counted.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.flops = 0
        self.waits = 0
        for weight in model.parameters():
            weight.is_on_device = True

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        inputs = [tensor for part in args for tensor in (part if isinstance(part, list | tuple) else [part])]
        if not any(getattr(tensor, "is_on_device", False) for tensor in inputs):
            return result
        if function.__name__ in _READS:
            self.waits += 1
            return result.clone() if function.__name__ == "cpu" else result
        if function is torch.nn.functional.linear:
            self.flops += 2 * result.numel() * args[0].shape[-1]
        for tensor in [result] if torch.is_tensor(result) else tree_leaves(result):
            if torch.is_tensor(tensor):
                tensor.is_on_device = True
        return result


@contextmanager
def counted_passes() -> Iterator[list[None]]:
    passes: list[None] = []
    run = Adapter.run
    with patch.object(
        Adapter, "run", lambda *inputs, **options: passes.append(None) or run(*inputs, **options)
    ):
        yield passes
