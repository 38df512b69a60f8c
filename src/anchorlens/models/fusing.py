"""From an adapter to one with fused attention."""

from typing import Any

from anchorlens.models.adapter import Adapter


def fuse(adapter: Any) -> Adapter:
    """The same model and weights, for passes whose hooks do no more to attention than mask it.

    Raises `CannotFuse`, here or in the first pass, where the result would differ.
    """
    # Imported late, since TransformerLens 4 has no HookedTransformer.
    if adapter.network is adapter.model:
        from anchorlens.models.fused_hooked import FusedHookedAdapter

        return FusedHookedAdapter(adapter)
    from anchorlens.models.fused_bridge import FusedBridgeAdapter

    return FusedBridgeAdapter(adapter)
