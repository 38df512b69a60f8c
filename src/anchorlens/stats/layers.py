"""The layers that results are read at. They are fixed in advance, so that no label chooses them."""

from collections.abc import Sequence

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.settings import check_integer


def later_half(n_layers: int) -> slice:
    """The layers that means are taken over, with the middle one of an odd number."""
    return slice(n_layers // 2, n_layers)


def choose_layer(option: str, given: int | None, n_layers: int) -> int:
    """The `given` layer, checked, or by default the one two thirds of the way up."""
    if given is None:
        return min(2 * n_layers // 3, n_layers - 1)
    return check_integer(option, given, 0, n_layers - 1)


def choose_probed_layer(option: str, given: int | None, n_layers: int, probed: Sequence[int]) -> int:
    """The same among the `probed` layers. The default is the nearest of them, or of two the later."""
    layer = choose_layer(option, given, n_layers)
    if given is not None and layer not in probed:
        raise AnchorlensError(
            f"No probe was given for layer {layer}: {option} must be one of {', '.join(map(str, probed))}."
        )
    return min(reversed(probed), key=lambda candidate: abs(candidate - layer))
