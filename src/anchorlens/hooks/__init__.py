"""Knockout, patching, steering, capture and reweighting as plain TransformerLens hook lists.

Each function returns a list for `fwd_hooks=`, and lists combine with `+`. They need no model object and work on
HookedTransformer and TransformerBridge alike. Positions are absolute and count padding: give one list for all
rows, or one list per row. No tensor is edited in place, so gradients flow through.

Some bridges fire hooks and ignore their edits. Run `anchorlens.check_model` once on a new architecture.
"""

from anchorlens.hooks.activations import capture, patch
from anchorlens.hooks.attention import knockout, reweight
from anchorlens.hooks.steering import steer

__all__ = ["capture", "knockout", "patch", "reweight", "steer"]
