"""The layers that results are read at. They are fixed in advance, so that no label chooses them."""

from anchorlens.core.settings import check_integer


def later_half(n_layers: int) -> slice:
    """The layers that means are taken over, with the middle one of an odd number."""
    return slice(n_layers // 2, n_layers)


def choose_layer(option: str, given: int | None, n_layers: int) -> int:
    """The `given` layer, checked, or by default the one two thirds of the way up."""
    if given is None:
        return min(2 * n_layers // 3, n_layers - 1)
    return check_integer(option, given, 0, n_layers - 1)
