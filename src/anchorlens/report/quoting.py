"""Numbers and names of sets, as the summary quotes them. They hold users' text, unescaped."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from anchorlens.visual.html import number

_MOST_NAMED = 4
_MOST_DIGITS = 6


class Measured(NamedTuple):
    """A number with its 95% interval."""

    value: float
    low: float
    high: float


BySet = dict[str, Measured]


class Scale(NamedTuple):
    """How a kind of number is shown, and the bars that its rule sets for the interval's low end and for the value."""

    digits: int
    low_bar: float
    value_bar: float | None = None
    factor: float = 1
    unit: str = ""


def with_interval(measured: Measured, scale: Scale) -> str:
    """As in "41% [27, 54]". It gets more digits where rounding would seem to change the verdict."""
    value, low, high = (scale.factor * part for part in measured)

    def passes(value: float, low: float) -> tuple[bool, bool]:
        return low > scale.low_bar, scale.value_bar is None or value >= scale.value_bar

    digits = scale.digits
    while digits < _MOST_DIGITS and passes(round(value, digits), round(low, digits)) != passes(value, low):
        digits += 1
    is_one = digits == 0 and abs(round(value, 0)) == 1
    unit = scale.unit.removesuffix("s") if is_one else scale.unit
    return f"{number(value, digits, unit)} [{number(low, digits)}, {number(high, digits)}]"


def listed(parts: Sequence[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    return f"{', '.join(parts[:-1])} and {parts[-1]}"


def few_names(names: Sequence[str]) -> str:
    """The names, or the first of them and a count."""
    if len(names) <= _MOST_NAMED:
        return listed(names)
    n_named = _MOST_NAMED - 1
    return f"{', '.join(names[:n_named])} and {len(names) - n_named} other sets"


class Quoter:
    """Says which of a run's sets are meant, and never names a run's only set."""

    def __init__(self, sets: Sequence[str]) -> None:
        self.sets = sets

    def on(self, names: Collection[str]) -> str:
        """As in " on Places and People"."""
        if len(self.sets) == 1:
            return ""
        if len(names) == len(self.sets):
            return " on both sets" if len(names) == 2 else f" on all {len(names)} sets"
        return f" on {few_names([name for name in self.sets if name in names])}"

    def sentence(self, answer: str, names: Collection[str]) -> str:
        """As in "Yes, on Places and People."."""
        where = self.on(names)
        return f"{answer},{where}." if where else f"{answer}."

    def numbers(self, measured: BySet, names: Collection[str], scale: Scale) -> str:
        """Those of one or two sets, or of the lowest and the highest. Sets are never averaged."""
        ranked = sorted(names, key=lambda name: measured[name].value)
        quoted = [with_interval(measured[name], scale) + self.on([name]) for name in ranked]
        if len(quoted) <= 2:
            return listed(quoted)
        return f"{quoted[0]}, up to {quoted[-1]}"
