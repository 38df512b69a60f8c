"""One way to run a forward pass, whichever TransformerLens class holds the model."""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.core.errors import ModelError
from anchorlens.core.settings import HOOK_SITES, Site
from anchorlens.hooks.wiring import EMBEDDING, FIRST_HOOKS, LAST_HOOK, Hooks, hook_name, is_ours
from anchorlens.models.bos import adds_bos
from anchorlens.models.branches import Branches, Keys
from anchorlens.models.quantisation import describe_quantisation, four_bit_layers, without_repacking
from anchorlens.models.rounding import coarsest
from anchorlens.models.weights import is_split

KVCache = list[tuple[Keys, Keys]]  # keys and values, one pair per layer

# Our hooks are added at a context level of their own, so removing them leaves the user's.
_LEVEL = 1 << 20
TOO_LONG = "longer than the model's context"


class _Done(Exception):
    """Ends a pass early. `stop_at_layer` differs between the classes, and this does not."""


@dataclass
class Output:
    logits: Tensor | None
    cache: Any


class BranchInputs(NamedTuple):
    """How a class of model runs `Branches`. `order` indexes their tokens, and `wanted` the flattened `order`."""

    order: Int[Tensor, "batch pos"]
    wanted: Int[Tensor, " wanted"]
    hooks: Hooks
    cache: Any
    inputs: dict[str, Any]


class Adapter(ABC):
    """A TransformerLens model, its tokenizer and its sizes."""

    too_long = TOO_LONG  # why a row of over `n_ctx` tokens is skipped
    cannot_branch: str | None = None  # why a pass over `Branches` would be wrong on this model
    is_fused = False  # whether it computes attention in one kernel, which shows no pattern

    def __init__(self, model: Any) -> None:
        self.model = model
        self.tokenizer = model.tokenizer
        cfg = model.cfg
        if self.tokenizer is None or not getattr(self.tokenizer, "is_fast", False):
            raise ModelError("The model needs a fast tokenizer, whose offsets map characters to tokens.")
        self.n_layers: int = cfg.n_layers
        self.n_heads: int = cfg.n_heads
        self.d_model: int = cfg.d_model
        self.d_vocab: int = cfg.d_vocab
        self.n_ctx: int = cfg.n_ctx
        self.architecture_bos: int | None = self.tokenizer.bos_token_id if cfg.default_prepend_bos else None
        self.points: dict[str, Any] = dict(model.hook_dict)
        self.four_bit_layers = four_bit_layers(self.network)
        names = [*FIRST_HOOKS, LAST_HOOK]
        for layer in range(self.n_layers):
            names += [hook_name(layer, site) for site in ("attn_scores", *HOOK_SITES)]
        # Our own filters match nothing else, and these are far fewer to test than all the model's names.
        self._our_names = [name for name in names if name in self.points]

    @property
    @abstractmethod
    def network(self) -> torch.nn.Module:
        """The module that holds the weights."""

    @property
    @abstractmethod
    def architecture(self) -> str: ...

    @property
    @abstractmethod
    def window(self) -> int | None:
        """The narrowest sliding window of any layer."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The model's name, revision and weight processing, and its adapter if it has one."""

    @abstractmethod
    def configured_stop_ids(self) -> int | list[int] | None: ...

    @abstractmethod
    def new_cache(self, kv: KVCache | None, batch: int, owners: Sequence[int] = ()) -> Any:
        """A cache of this class's kind that starts from `kv`, which it leaves unchanged. See `rows_of` for `owners`."""

    @abstractmethod
    def _branch_inputs(self, branches: Branches) -> BranchInputs: ...

    @abstractmethod
    def read_cache(self, cache: Any) -> KVCache: ...

    @abstractmethod
    def _forward(self, tokens: Int[Tensor, "batch pos"], cache: Any, **inputs: Tensor) -> Tensor: ...

    @property
    def dtype(self) -> torch.dtype:
        return next(weight.dtype for weight in self.network.parameters() if weight.is_floating_point())

    @property
    def precision(self) -> torch.dtype:
        """The coarsest dtype that the model computes in. Quantised layers may have one of their own."""
        return coarsest([self.dtype, *(layer.compute_dtype or self.dtype for layer in self.four_bit_layers)])

    def quantisation(self) -> dict[str, Any]:
        """Empty for a plain model."""
        return describe_quantisation(self.network, getattr(self.network, "config", None))

    @property
    def token_bytes(self) -> int:
        """The size of one token's keys and values."""
        cfg = self.model.cfg
        return 2 * self.n_layers * (cfg.n_key_value_heads or self.n_heads) * cfg.d_head * self.dtype.itemsize

    @property
    def device(self) -> torch.device:
        """Where inputs go. Offloaded weights report "meta", and compute wherever their input is."""
        devices = (weight.device for weight in self.network.parameters() if not weight.is_meta)
        return next(devices, torch.device("cpu"))

    @property
    def is_tensor_parallel(self) -> bool:
        return any(map(is_split, self.network.parameters()))

    @property
    def bos(self) -> int | None:
        """What a prompt opens with: the BOS that TransformerLens would add, or else the tokenizer's own."""
        if self.architecture_bos is None and adds_bos(self.tokenizer, self.tokenizer_revision):
            return self.tokenizer.bos_token_id
        return self.architecture_bos

    @property
    def tokenizer_revision(self) -> str | None:
        description = self.describe()
        return description.get("adapter", {}).get("base_revision") or description["revision"]

    @cached_property
    def embedding_std(self) -> float:
        """The standard deviation of the token embeddings' entries, over tokens spread through the vocabulary."""
        size = min(self.d_vocab, len(self.tokenizer))
        measured: list[float] = []

        def measure(embeddings: Float[Tensor, "token 1 d_model"], hook: Any) -> None:
            measured.append(float(embeddings.float().std()))
            raise _Done

        self.run([[token] for token in range(0, size, size // 4096 + 1)], hooks=[(EMBEDDING, measure)])
        return measured[0]

    def embed(
        self, tokens: Sequence[Sequence[int]], kv: KVCache | None, hooks: Hooks
    ) -> Float[Tensor, "batch pos d_model"]:
        """What the first block would get from `run`."""
        residuals = []

        def keep(residual: Float[Tensor, "batch pos d_model"], hook: Any) -> None:
            residuals.append(residual)
            raise _Done

        self.run(tokens, kv=kv, hooks=[*hooks, (hook_name(0, "resid_pre"), keep)])
        return residuals[0]

    def branch_activations(self, branches: Branches, site: Site) -> Float[Tensor, "wanted layer d_model"]:
        """The wanted tokens' activations, which stay on the device."""
        _, kept = self._run_branches(branches, site, with_logits=False)
        return torch.stack(kept, dim=1)

    def branch_logits(self, branches: Branches) -> Float[Tensor, "wanted d_vocab"] | None:
        """None if no token is wanted. The pass is then only for its keys and values."""
        logits, _ = self._run_branches(branches, None, with_logits=True)
        return logits

    def branch_logits_and_activations(
        self, branches: Branches, site: Site
    ) -> tuple[Float[Tensor, "wanted d_vocab"] | None, Float[Tensor, "wanted layer d_model"]]:
        logits, kept = self._run_branches(branches, site, with_logits=True)
        return logits, torch.stack(kept, dim=1)

    def _run_branches(
        self, branches: Branches, site: Site | None, *, with_logits: bool
    ) -> tuple[Float[Tensor, "wanted d_vocab"] | None, list[Float[Tensor, "wanted d_model"]]]:
        order, wanted, hooks, cache, inputs = self._branch_inputs(branches)
        kept = []

        def keep(activation: Float[Tensor, "batch pos d_model"], hook: Any) -> None:
            kept.append(_picked(activation, wanted).to(wanted.device))

        hooks = [*hooks, *branches.edits(order)]
        if site:
            hooks += [(hook_name(layer, site), keep) for layer in range(self.n_layers)]
        unembed = (lambda final: _picked(final, wanted)[None]) if with_logits and len(wanted) else None
        logits = self.run(branches.tokens[order], hooks=hooks, cache=cache, unembed=unembed, **inputs).logits
        return None if logits is None else logits[0], kept

    def stop_ids(self) -> set[int]:
        configured = self.configured_stop_ids()
        listed = configured if isinstance(configured, list) else [configured]
        return {token for token in (*listed, self.tokenizer.eos_token_id) if token is not None}

    def run(
        self,
        tokens: Sequence[Sequence[int]] | Int[Tensor, "batch pos"],
        *,
        hooks: Hooks | None = None,
        kv: KVCache | None = None,
        owners: Sequence[int] = (),
        cache: Any = None,
        until: int | None = None,
        unembed: Callable[[Tensor], Tensor] | None = None,
        grad: bool = False,
        **inputs: Tensor,
    ) -> Output:
        """Run one pass, and leave the model as it was.

        The pass ends after layer `until`, by default the last. With `unembed`, which picks the
        [batch, pos, d_model] entries whose logits are wanted, it runs to the end.
        """
        device = self.device
        batch = torch.as_tensor(tokens, device=device)
        if cache is None:
            cache = self.new_cache(kv, len(batch), owners)
        ending: Hooks
        if unembed is None:
            last_layer = self.n_layers - 1 if until is None else until
            ending = [(hook_name(last_layer, "resid_post"), _finish)]
        else:
            ending = [(LAST_HOOK, lambda final, hook: unembed(final))]
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        logits = None
        with (
            torch.set_grad_enabled(grad),
            self._evaluating(),
            without_repacking(self.four_bit_layers),
            self._hooked([*(hooks or []), *ending]),
            self._naming_unknown_tokens(batch),
            suppress(_Done),
        ):
            logits = self._forward(batch, cache, **inputs)
        return Output(logits, cache)

    @contextmanager
    def _naming_unknown_tokens(self, batch: Int[Tensor, "batch pos"]) -> Iterator[None]:
        try:
            yield
        except IndexError as error:
            if (token := int(batch.max())) < self.d_vocab:
                raise
            raise ModelError(
                f"The tokenizer gives the id {token}, and the model has only {self.d_vocab} embeddings. It is "
                "another model's tokenizer, or tokens were added with no resize_token_embeddings."
            ) from error

    @contextmanager
    def _hooked(self, hooks: Hooks) -> Iterator[set[Any]]:
        """Attach the hooks for one pass, and give the points that they are on."""
        # Not model.hooks(): the 3.9 bridge ignores unknown names, and rebuilds its name table for each hook.
        used = set()
        try:
            for target, function in hooks:
                for point in self._find(target):
                    used.add(point)
                    point.add_hook(function, level=_LEVEL)
            yield used
        finally:
            for point in used:
                point.remove_hooks("fwd", level=_LEVEL)

    def _find(self, target: str | Callable[[str], bool]) -> set[Any]:
        """A set, because a bridge knows one hook point by several names."""
        if not isinstance(target, str):
            candidates = self._our_names if is_ours(target) else self.points
            return {self.points[name] for name in candidates if target(name)}
        if target not in self.points:
            raise ModelError(
                f"{self.architecture} has no hook point {target}. Its layers are 0 to {self.n_layers - 1}, and "
                f"the closest names are {', '.join(difflib.get_close_matches(target, self.points, 3, 0))}."
            )
        return {self.points[target]}

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Switch dropout off for the pass."""
        roots = [root for root in {self.model, self.network} if root.training]
        training = [module for root in roots for module in root.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True


def rows_of(cached: Tensor, count: int, owners: Sequence[int]) -> Tensor:
    """A layer's cached keys or values, for each of the first `count` rows of the batch.

    The cache holds one prefix that all rows share, or several. Then row i has the prefix `owners[i]`.
    """
    if len(cached) > 1 and owners:
        return cached[list(owners[:count])]
    return cached.expand(count, -1, -1, -1)


def stack_layers(store: dict[int, Tensor]) -> Tensor:
    """[batch, layer, ...] on the CPU, from layers that may be on several devices."""
    layers = [store[layer] for layer in sorted(store)]
    return torch.stack([activation.to(layers[0].device) for activation in layers], dim=1).cpu()


def _picked(activation: Float[Tensor, "batch pos d_model"], wanted: Int[Tensor, " wanted"]) -> Tensor:
    return activation.flatten(0, 1).index_select(0, wanted.to(activation.device))


def _finish(_: Tensor, hook: Any) -> None:
    raise _Done
