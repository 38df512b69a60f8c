"""Fused attention for a TransformerBridge.

A bridge wraps each part of a transformers model in hook points, and computes attention itself. We run a twin of
that model without the wrappers, and give it our attention through transformers' `AttentionInterface`. Only the
hook points that a pass uses are put back.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from anchorlens.hooks.wiring import EMBEDDING, LAST_HOOK, Hooks, hook_name
from anchorlens.models.adapter import BranchInputs
from anchorlens.models.branches import Branches, Keys
from anchorlens.models.bridge import BridgeAdapter
from anchorlens.models.sdpa import BranchAttention, Mask, attend, edit_mask
from anchorlens.models.twin import CannotFuse, call_directly, container_twin_of, set_child, twin_of

_IMPLEMENTATION = "anchorlens"
# What transformers tells an attention function, and that the mask already expresses or that changes nothing.
_HARMLESS_OPTIONS = frozenset(
    {"dropout", "sliding_window", "is_causal", "position_ids", "cache_position", "use_cache", "return_dict"}
    | {"output_attentions", "output_hidden_states", "output_router_logits", "logits_to_keep"}
)
_OPTIONS_IN_WORDS = {"softcap": "a soft cap", "s_aux": "sinks"}
# By a wrapper's function for splitting: the copies that it makes, and the projection that it leaves whole.
_SPLIT_PARTS = {"split_qkv_matrix": ("q", "k", "v", "o"), "split_gate_up_matrix": ("gate", "in", "out")}
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


def _attention(module: Any, *inputs: Any, **options: Any) -> tuple[Tensor, None]:
    return module.anchorlens_attention(*inputs, **options), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)


class _Place(NamedTuple):
    """Where the twin has the `part` that the bridge has wrapped in `wrapper`."""

    parent: torch.nn.Module
    name: str
    part: torch.nn.Module
    wrapper: Any


class FusedBridgeAdapter(BridgeAdapter):
    is_fused = True

    def __init__(self, adapter: BridgeAdapter) -> None:
        vars(self).update(vars(adapter))
        if self.model.compatibility_mode or getattr(self.model, "_weights_processed", False):
            raise CannotFuse("the bridge is in compatibility mode")
        if not getattr(self.network, "_supports_attention_backend", False):
            raise CannotFuse("transformers cannot replace this model's attention")
        self._scores_points = [self.points[hook_name(layer, "attn_scores")] for layer in range(self.n_layers)]
        self._layer_of = {
            block.attn.original_component: layer for layer, block in enumerate(self.model.blocks)
        }
        self._places: dict[Any, _Place] = {}  # by hook point
        self._tapped: dict[Any, torch.nn.Module] = {}  # by wrapper
        self._configs: dict[int, PreTrainedConfig] = {}
        self._branch_attention: BranchAttention | None = None
        self._twin = self._unwrapped(self.network)
        self._places_of(self.points[name] for name in (EMBEDDING, LAST_HOOK))

    def _branch_inputs(self, branches: Branches) -> BranchInputs:
        # Each token is a sequence of its own, so no padding is computed. transformers leaves a 4D mask alone.
        inputs = {"attention_mask": branches.mask, "position_ids": branches.positions[:, None]}
        return BranchInputs(branches.one_a_row, branches.wanted, [], BranchAttention(branches), inputs)

    def _forward(self, tokens: Int[Tensor, "batch pos"], cache: Any, **inputs: Tensor) -> Tensor:
        if not isinstance(cache, BranchAttention):
            return self._twin(input_ids=tokens, past_key_values=cache, use_cache=True, **inputs).logits
        try:
            self._branch_attention = cache
            return self._twin(input_ids=tokens, use_cache=False, **inputs).logits
        finally:
            self._branch_attention = None

    @contextmanager
    def _hooked(self, hooks: Hooks) -> Iterator[set[Any]]:
        with super()._hooked(hooks) as used:
            places = self._places_of(used.difference(self._scores_points))
            try:
                for place in places:
                    if place.wrapper not in self._tapped:
                        self._tapped[place.wrapper] = _tap(place.part, place.wrapper)
                    set_child(place.parent, place.name, self._tapped[place.wrapper])
                yield used
            finally:
                for place in places:
                    set_child(place.parent, place.name, place.part)

    def _places_of(self, points: Iterable[Any]) -> list[_Place]:
        try:
            return [self._places[point] for point in points]
        except KeyError as error:
            raise CannotFuse(f"only the bridge's own code reaches {error.args[0].name}") from None

    def _attend(
        self,
        layer: int,
        queries: Keys,
        keys: Keys,
        values: Keys,
        attention_mask: Mask,
        scaling: float | None = None,
        **options: Any,
    ) -> Float[Tensor, "batch pos head d_head"]:
        for name in options.keys() - _HARMLESS_OPTIONS:
            if options[name] is not None:
                raise CannotFuse(f"the model's attention has {_OPTIONS_IN_WORDS.get(name, name)}")
        if self._branch_attention:
            return self._branch_attention(layer, queries, keys.squeeze(2), values.squeeze(2), scaling)
        mask = edit_mask(attention_mask, self._scores_points[layer], *queries.shape[:2])
        return attend(queries, keys, values, mask, scaling).transpose(1, 2).contiguous()

    def _unwrapped(self, module: Any) -> torch.nn.Module:
        """The module with no wrappers inside."""
        if not module._modules:
            return _leaf(module)
        if "forward" in vars(module) and not any(
            isinstance(part, GeneralizedComponent) for part in module.modules()
        ):
            return module  # such as a mixture's experts, which the bridge also runs as they are
        twin = container_twin_of(module)
        attributes = vars(twin)
        attributes["training"] = False
        if isinstance(attributes.get("config"), PreTrainedConfig):
            attributes["config"] = self._config_for(module.config)
        if module in self._layer_of:
            attributes["anchorlens_attention"] = partial(self._attend, self._layer_of[module])
        for key, hook in module._forward_hooks.items():
            if getattr(hook, "__module__", "") == "transformers.utils.output_capturing":
                del twin._forward_hooks[key]  # we ask for none of the outputs that it collects
        for name, child in module._modules.items():
            if isinstance(child, GeneralizedComponent):
                _check_wrapper(child)
                place = _Place(twin, name, self._unwrapped(child.original_component), child)
                if {"hook_in", "hook_out"} <= child._modules.keys():
                    self._places |= dict.fromkeys((child.hook_in, child.hook_out), place)
                set_child(twin, name, place.part)
            elif child is not None:
                set_child(twin, name, self._unwrapped(child))
        call_directly(twin)
        return twin

    def _config_for(self, config: PreTrainedConfig) -> PreTrainedConfig:
        if id(config) not in self._configs:
            changed = copy.copy(config)
            # Not through the property, which would also set it on the sub-configs that the copy shares.
            vars(changed)["_attn_implementation_internal"] = _IMPLEMENTATION
            self._configs[id(config)] = changed
        return self._configs[id(config)]


def _tap(part: torch.nn.Module, wrapper: Any) -> torch.nn.Module:
    """The part, between the wrapper's two hook points."""

    def forward(*inputs: Any, **options: Any) -> Any:
        if inputs:
            inputs = (wrapper.hook_in(inputs[0]), *inputs[1:])
        else:
            options["hidden_states"] = wrapper.hook_in(options["hidden_states"])
        output = part(*inputs, **options)
        if isinstance(output, tuple):
            return wrapper.hook_out(output[0]), *output[1:]
        return wrapper.hook_out(output)

    tapped = twin_of(part)
    vars(tapped)["forward"] = forward
    tapped._forward_hooks.clear()  # the part runs them
    tapped._forward_pre_hooks.clear()
    return tapped


def _leaf(module: Any) -> torch.nn.Module:
    """A module with no parts is shared with the model, unless a twin can do the same with less Python."""
    if "forward" in vars(module):
        return module
    forward: Callable[[Tensor], Tensor]
    if type(module) is torch.nn.Linear:
        forward = partial(torch.nn.functional.linear, weight=module.weight, bias=module.bias)
    elif _is_llama_norm(module):
        forward = _in_one_kernel(module)
    else:
        return module
    twin = twin_of(module)
    vars(twin)["forward"] = forward
    call_directly(twin)
    return twin


def _is_llama_norm(module: Any) -> bool:
    """Most families have a copy of Llama's class, whose eight operations are a fifth of a layer's."""
    code = getattr(type(module).forward, "__code__", None)
    parts = ("co_code", "co_names", "co_consts")
    if any(getattr(code, part, None) != getattr(LlamaRMSNorm.forward.__code__, part) for part in parts):
        return False
    return type(module.weight) is torch.nn.Parameter and module.weight.ndim == 1


def _in_one_kernel(norm: Any) -> Callable[[Tensor], Tensor]:
    weight = norm.weight

    def forward(hidden_states: Float[Tensor, "*batch d_model"]) -> Tensor:
        if weight.dtype != hidden_states.dtype:
            return norm.forward(hidden_states)
        return torch.rms_norm(hidden_states, weight.shape, weight, norm.variance_epsilon)

    return forward


def _check_wrapper(wrapper: Any) -> None:
    """Raise if the user has changed what the wrapper computes in a way that the part inside does not show."""
    attributes = vars(wrapper)
    if "forward" in attributes:
        raise CannotFuse(f"the forward of a {type(wrapper).__name__} has been replaced")
    # The bridge computes with split copies of a joint projection, such as GPT-2's c_attn.
    for splitter, names in _SPLIT_PARTS.items():
        if splitter not in attributes:
            continue
        parts = [getattr(wrapper, name).original_component for name in names]
        if sum(map(_checksum, parts)) != _checksum(wrapper.original_component):
            raise CannotFuse("the bridge's copy of a joint projection differs from the model's")


def _checksum(module: torch.nn.Module) -> int:
    """The sum of the weights' bits, which is the same however they are split or transposed."""
    weights = [weight.detach() for weight in module.parameters()]
    if any(weight.is_meta for weight in weights):
        raise CannotFuse("a joint projection is offloaded")
    return sum(int(weight.view(_INTEGERS[weight.itemsize]).sum()) for weight in weights)
