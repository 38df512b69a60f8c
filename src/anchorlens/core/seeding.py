"""Random choices that depend on an example's id, and not on row order, batching or the number of ranks."""

import random


def generator(*parts: object) -> random.Random:
    return random.Random("\0".join(map(str, parts)))
