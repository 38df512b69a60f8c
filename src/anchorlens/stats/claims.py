"""What a claim is, and when its effect counts as shown.

An effect is signed so that the claim predicts a positive value. A claim is supported when its whole 95% interval is
above 0.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from anchorlens.stats.estimates import Interval

Evidence = TypeVar("Evidence")

MIN_GROUPS_TO_JUDGE = 10


class Effect(NamedTuple):
    interval: Interval
    groups: float  # the effective number on the comparison's smaller side
    remark: str = ""

    @property
    def status(self) -> str:
        if self.groups < MIN_GROUPS_TO_JUDGE - 1e-9 or np.isnan(self.interval.low[0]):
            return "too few examples"
        return "supported" if self.interval.low[0] > 0 else "not supported"


class Claim(NamedTuple, Generic[Evidence]):
    """`measure` takes one set's `Controls`, and gives None where its tables cannot address the claim.

    `premise` names an earlier claim that must hold too, and `control_of` the claim that this one puts to a harder test.
    """

    name: str
    statement: str
    unit: str
    measure: Callable[[Evidence], Effect | None]
    premise: str | None = None
    control_of: str | None = None
