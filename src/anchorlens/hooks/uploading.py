"""Copying to a device without stopping the host."""

import torch
from jaxtyping import Shaped
from torch import Tensor


def upload(tensor: Shaped[Tensor, "*shape"], device: torch.device) -> Shaped[Tensor, "*shape"]:
    """A blocking copy to a GPU would wait for all the work that is queued there."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
