"""Hooks on a model that is split over ranks, made to act as they do on a whole one.

A rank computes only its own heads and neurons. Where a hook is attached, it gets those of all the ranks, and the rank
carries on with its part of the result. So heads keep their numbers, in edits, readouts and gradients.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from anchorlens.core.errors import ModelError
from anchorlens.core.ranks import ModelCopy
from anchorlens.hooks.wiring import Hooks, Wiring
from anchorlens.models.process_group import copy_group

_IN_SUBLAYER = re.compile(r"blocks\.\d+\.(?:attn|mlp)\.(.+)")
_WHOLE = re.compile(r"hook_(in|out|hidden_states|cos|sin)|(q|k|v|gate|in)\.hook_in|(o|out)\.hook_out")
_SPLIT_AXES = {
    **dict.fromkeys(("hook_attn_scores", "hook_pattern", "hook_rot_q", "hook_rot_k"), 1),
    **{f"{projection}.hook_out": -1 for projection in ("q", "k", "v", "gate", "in")},
    **{f"{projection}.hook_in": -1 for projection in ("o", "out")},
}


def show_whole_activations(bridge: Any, copy: ModelCopy) -> None:
    """A bridge knows a hook point by several names. One inside attention or an MLP that we do not know is refused."""
    names = defaultdict(list)
    for name, point in bridge.hook_dict.items():
        if inside := _IN_SUBLAYER.fullmatch(name):
            names[point].append(inside[1])
    for point, point_names in names.items():
        if not any(map(_WHOLE.fullmatch, point_names)):
            axis = next((_SPLIT_AXES[name] for name in point_names if name in _SPLIT_AXES), None)
            point_class: Any = type(point)
            point.__class__ = _joining(point_class, copy, axis)


def keep_in_step(bridge: Any, copy: ModelCopy) -> None:
    """Ranks that ran different passes would add up each other's parts, or wait for ever. So each pass is compared."""
    embedding = bridge.embed.original_component
    embed = embedding.forward
    points = list(dict.fromkeys(bridge.hook_dict.values()))

    def embed_in_step(tokens: Tensor, *given: Any, **options: Any) -> Tensor:
        hooked = sorted((point.name, len(point.fwd_hooks)) for point in points if point.fwd_hooks)
        copy.check_agree(
            zlib.crc32(repr([tokens.tolist(), hooked]).encode()), "the tokens or hooks of a pass"
        )
        return embed(tokens, *given, **options)

    embedding.forward = embed_in_step


def with_first_ranks_edits(hooks: Hooks, copy: ModelCopy) -> Hooks:
    """A user's hooks may differ from rank to rank, as with unseeded noise. Then those of the first rank count."""
    if copy.size == 1:
        return hooks

    def edit_alike(function: Callable[..., Any], activation: Tensor, hook: Any) -> Tensor:
        result = function(activation, hook=hook)
        edited = (activation if result is None else result).contiguous()
        distributed.broadcast(edited, copy.ranks[0], copy_group(copy, edited.device))
        return edited

    return [(target, partial(edit_alike, function)) for target, function in hooks]


@cache
def _joining(point_class: Any, copy: ModelCopy, axis: int | None) -> type:
    class JoiningHookPoint(point_class):
        def __call__(self, part: Tensor) -> Tensor:
            if all(_reads_only_lengths(handle.user_hook) for handle in self.fwd_hooks):
                return super().__call__(part)
            if axis is None:
                raise ModelError(
                    f"With tensor_parallel, each rank has only a part of {self.name}, so it takes no hook. "
                    "Use device_map instead."
                )
            group = copy_group(copy, part.device)
            if (
                axis == 1 and part.stride(1) == 0
            ):  # fused attention's mask, which every rank has for all heads
                n_heads = part.shape[1]
                mask = super().__call__(part[:, :1].expand(-1, n_heads * copy.size, -1, -1))
                return mask.narrow(1, group.rank() * n_heads, n_heads)
            whole = super().__call__(_Join.apply(part, group, axis))
            return _OwnPart.apply(whole, group, axis)

    return JoiningHookPoint


def _reads_only_lengths(hook: Any) -> bool:
    """Each of our hook lists has such a hook on the scores, which are too large to gather for nothing."""
    return getattr(hook, "__func__", None) is Wiring._track


class _Join(torch.autograd.Function):
    """What follows is computed alike on every rank, so each has the whole gradient, and needs its own part of it."""

    @staticmethod
    def forward(context: Any, part: Tensor, group: Any, axis: int) -> Tensor:
        context.place = (group, axis)
        return _joined(part, group, axis)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _own_part(gradient, *context.place), None, None


class _OwnPart(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, group: Any, axis: int) -> Tensor:
        context.place = (group, axis)
        return _own_part(whole, group, axis)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _joined(gradient, *context.place), None, None


def _joined(part: Tensor, group: Any, axis: int) -> Tensor:
    part = part.contiguous()
    parts = [torch.empty_like(part) for _ in range(group.size())]
    distributed.all_gather(parts, part, group)
    return torch.cat(parts, axis)


def _own_part(whole: Tensor, group: Any, axis: int) -> Tensor:
    return whole.chunk(group.size(), axis)[group.rank()].clone(memory_format=torch.contiguous_format)
