"""Which passes may use fused attention. It takes a mask, and never shows the scores or the pattern."""

from collections.abc import Sequence

from anchorlens.core.settings import SITES, Site
from anchorlens.engine.passes import Block, Overwrite, Pass, Push
from anchorlens.engine.readouts import Activations, FromLogits, Readout
from anchorlens.hooks.wiring import EMBEDDING

FUSED = "fused attention"
_AFTER_ATTENTION = frozenset({*SITES, "z"})


def needs_own_attention(passes: Sequence[Pass], readout: Readout | None) -> str | None:
    """Why these passes need the model's own attention, if they do. Decoding has no readout."""
    for pass_ in passes:
        edit = pass_.edit
        is_mask = type(edit) is Block and edit.mode == "mask"
        if edit and not is_mask and type(edit) not in (Overwrite, Push):
            return "the edit is not a mask"
    if readout and not isinstance(readout, Activations | FromLogits):
        return "the attention pattern is read"
    if early := sites_used(passes, readout) - _AFTER_ATTENTION - {EMBEDDING}:
        return f"it has no hook at {min(early)}"
    return None


def sites_steered(passes: Sequence[Pass]) -> set[Site]:
    return {pass_.edit.steering.site for pass_ in passes if isinstance(pass_.edit, Push)}


def sites_used(passes: Sequence[Pass], readout: Readout | None) -> set[str]:
    """Where activations are read, overwritten or noised."""
    sites: set[str] = {pass_.edit.site for pass_ in passes if isinstance(pass_.edit, Overwrite)}
    if any(pass_.noise for pass_ in passes):
        sites.add(EMBEDDING)
    if isinstance(readout, Activations):
        sites.add(readout.site)
    return sites
