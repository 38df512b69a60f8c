"""The hooks that a user has left on a model. We cannot tell what they do, only whether they edit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch.nn.modules import module as torch_modules
from torch.utils._pytree import tree_leaves

from anchorlens.core.errors import ModelError
from anchorlens.models.adapter import Adapter

TRIAL_LENGTH = 128
_LIBRARIES = ("transformer_lens.", "transformers.", "accelerate.")


def editing_hooks(model: dict[str, Any]) -> set[str]:
    """The hooks that a recorded model's results depend on."""
    return {hook["name"] for hook in model.get("hooks", []) if hook["edits"]}


class UserHooks:
    """TransformerLens hooks, and PyTorch's forward hooks, each named "place: function".

    `active` maps those that a run must allow for to whether they were seen to edit. It holds every
    TransformerLens hook, and the PyTorch hooks that edit: profilers and counters leave a run as it is.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.active, self.allowed = adapter, dict[str, bool](), set[str]()
        self.attached: list[
            tuple[str, dict[int, Any], int]
        ] = []  # a name, PyTorch's table, and the key in it
        places = {
            module: name for root in (adapter.model, adapter.network) for name, module in root.named_modules()
        }
        # Of a bridge's names for one point, the longest is the one that HookedTransformer uses.
        places |= {adapter.points[name]: name for name in sorted(adapter.points, key=len)}
        everywhere = (torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks)
        tables: list[tuple[str, Any, list[Any]]] = [("all modules", table, []) for table in everywhere]
        for module, place in places.items():
            handles = vars(module).get("fwd_hooks", [])
            tables += [(place, module._forward_hooks, handles), (place, module._forward_pre_hooks, [])]
        for place, table, handles in tables:
            on_point = {handle.hook.id: handle.user_hook for handle in handles}
            for key, function in table.items():
                function = on_point.get(key) or function
                function = function.func if isinstance(function, partial) else function
                name = f"{place}: {getattr(function, '__name__', type(function).__name__)}"
                if key in on_point:
                    self.active[name] = False
                if key in on_point or not str(getattr(function, "__module__", "")).startswith(_LIBRARIES):
                    self.attached.append((name, table, key))

    def try_out(self, tokens: Sequence[int]) -> Self:
        """See which hooks edit, on a row that is long enough for those that act late."""
        if self.attached:
            with self._watched() as edited, torch.inference_mode(False):
                self.adapter.run([(list(tokens) * TRIAL_LENGTH)[: min(TRIAL_LENGTH, self.adapter.n_ctx)]])
            self.active |= dict.fromkeys(sorted(edited), True)
        self.allowed = set(self.active)
        return self

    def record(self) -> list[dict[str, Any]]:
        return [{"name": name, "edits": edits} for name, edits in self.active.items()]

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Raise if a hook that is not `allowed` edits after all."""
        with self._watched() as edited:
            yield
        if unknown := edited - self.allowed:
            raise ModelError(
                f"Your hook {min(unknown)} edits the model on some inputs, and this run does not allow for it. "
                "Remove it, pass it to study.intervene, or add it with model.add_hook before a new run."
            )
        self.active |= dict.fromkeys(edited, True)

    @contextmanager
    def _watched(self) -> Iterator[set[str]]:
        edited: set[str] = set()

        def watch(name: str, hook: Callable[..., Any], module: Any, *given: Any) -> Any:
            tensors = [one for one in tree_leaves(given) if torch.is_tensor(one) and not one.is_inference()]
            versions = [tensor._version for tensor in tensors]  # an edit in place raises these
            result = hook(module, *given)
            if (result is not None and result is not given[-1]) or versions != [
                one._version for one in tensors
            ]:
                edited.add(name)
            return result

        originals = [(name, table, key, table[key]) for name, table, key in self.attached if key in table]
        try:
            for name, table, key, hook in originals:
                table[key] = partial(watch, name, hook)
            yield edited
        finally:
            for _, table, key, hook in originals:
                if key in table:
                    table[key] = hook
