"""A twin of a module has the same weights, and parts that we may replace. So the user's model is never changed."""

from functools import partial
from types import MethodType
from typing import Any

import torch


class CannotFuse(Exception):
    """Says why fused attention would not compute what this model does."""


def twin_of(module: torch.nn.Module) -> Any:
    """A shallow copy, with tables of children and of hooks that are its own."""
    twin: Any = object.__new__(type(module))
    attributes = vars(twin)
    attributes.update(vars(module))
    for table in ("_modules", "_forward_hooks", "_forward_pre_hooks"):
        attributes[table] = attributes[table].copy()
    attributes.pop("_compiled_call_impl", None)  # it would run the original
    return twin


def container_twin_of(module: torch.nn.Module) -> Any:
    """A twin that runs its own children, and not those of the original."""
    twin = twin_of(module)
    forward = vars(module).get("forward")
    if forward is None or _is_own_forward(forward, module):
        vars(twin).pop("forward", None)
    elif isinstance(forward, partial) and _is_own_forward(vars(module).get("_old_forward"), module):
        # Accelerate's wrapper, which brings the inputs to the module's device.
        vars(twin)["forward"] = partial(forward.func, twin)
        vars(twin)["_old_forward"] = MethodType(type(module).forward, twin)
    else:
        raise CannotFuse(f"the forward of a {type(module).__name__} has been replaced")
    return twin


def set_child(twin: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
    """Also as a plain attribute, which Python finds several times as fast."""
    twin._modules[name] = child
    vars(twin)[name] = child


def call_directly(twin: torch.nn.Module) -> None:
    """If it has no hooks, skip PyTorch's search for them, which takes longer than a small kernel's launch."""
    if not twin._forward_hooks and not twin._forward_pre_hooks:
        vars(twin)["_compiled_call_impl"] = twin.forward


def _is_own_forward(forward: Any, module: torch.nn.Module) -> bool:
    return forward == MethodType(type(module).forward, module)
