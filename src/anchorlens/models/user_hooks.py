"""The hooks that a user has left on a model. We cannot tell what they do, only whether they edit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple, Self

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


class _Attached(NamedTuple):
    """A hook, as the entry `key` of one of PyTorch's tables of hooks."""

    name: str
    table: dict[int, Any]
    key: int


class UserHooks:
    """TransformerLens hooks, and PyTorch's forward hooks, each named "place: function".

    `active` maps those that a run must allow for to whether they were seen to edit. It holds every
    TransformerLens hook, and the PyTorch hooks that edit: profilers and counters leave a run as it is.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.active: dict[str, bool] = {}
        self.allowed: set[str] = set()
        self.attached: list[_Attached] = []
        for place, table, handles in _hook_tables(adapter):
            # TransformerLens wraps each hook, and keeps the user's function on a handle.
            lens_hooks = {handle.hook.id: handle.user_hook for handle in handles}
            for key, registered in table.items():
                function = lens_hooks.get(key) or registered
                if isinstance(function, partial):
                    function = function.func
                name = f"{place}: {getattr(function, '__name__', type(function).__name__)}"
                from_library = str(getattr(function, "__module__", "")).startswith(_LIBRARIES)
                if key in lens_hooks:
                    self.active[name] = False
                if key in lens_hooks or not from_library:
                    self.attached.append(_Attached(name, table, key))

    def try_out(self, tokens: Sequence[int]) -> Self:
        """See which hooks edit, on a row that is long enough for those that act late."""
        if self.attached:
            length = min(TRIAL_LENGTH, self.adapter.n_ctx)
            row = list(islice(cycle(tokens), length))
            with self._watched() as edited, torch.inference_mode(False):
                self.adapter.run([row])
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
            tensors = [
                leaf for leaf in tree_leaves(given) if torch.is_tensor(leaf) and not leaf.is_inference()
            ]
            versions = [tensor._version for tensor in tensors]  # an edit in place raises these
            result = hook(module, *given)
            replaced = result is not None and result is not given[-1]
            if replaced or versions != [tensor._version for tensor in tensors]:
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


def _hook_tables(adapter: Adapter) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each of PyTorch's tables of forward hooks, after its place and before TransformerLens's handles for it."""
    yield "all modules", torch_modules._global_forward_hooks, []
    yield "all modules", torch_modules._global_forward_pre_hooks, []
    places = {}
    for root in (adapter.model, adapter.network):
        for name, module in root.named_modules():
            places[module] = name
    # Of a bridge's names for one point, the longest is the one that HookedTransformer uses.
    for name in sorted(adapter.points, key=len):
        places[adapter.points[name]] = name
    for module, place in places.items():
        yield place, module._forward_hooks, vars(module).get("fwd_hooks", [])
        yield place, module._forward_pre_hooks, []
