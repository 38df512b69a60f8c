"""Keeps TransformerLens and transformers from changing the user's process while a model loads."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import check_call
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def no_side_effects() -> Iterator[None]:
    """Nothing is installed, and the logging, the warning filters and the random state stay as they are."""

    def all_but_installs(command: Any, *given: Any, **options: Any) -> int:
        # TransformerLens runs pip for an image processor, which can replace torch. It goes on if that fails.
        if "install" in command:
            raise PermissionError("anchorlens installs nothing while it loads a model.")
        return check_call(command, *given, **options)

    from transformers.utils import logging as transformers_logging

    root = logging.getLogger()
    handlers = list(root.handlers)
    library = logging.getLogger("transformers")
    level = library.level
    with (
        patch("subprocess.check_call", all_but_installs),
        # The bar for reading weights would cut into ours. Downloads still show theirs.
        patch.object(transformers_logging, "_tqdm_active", False),
        warnings.catch_warnings(),
        torch.random.fork_rng(devices=[]),
    ):
        try:
            library.setLevel(logging.ERROR)
            yield
        finally:
            root.handlers[:] = handlers
            library.setLevel(level)
