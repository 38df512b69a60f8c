"""A hash of all of a model's weights, cheap enough to ask for before every use of the model.

Weights on the CPU are hashed where they lie. Those on a GPU would have to be copied first, which takes seconds for
a large model. So their hashes are remembered, and made again only when a checksum taken on the GPU has changed.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from accelerate.hooks import AlignDevicesHook, SequentialHook
from torch import Tensor

_CHUNK_WORDS = 2**22  # a checksum needs 16 bytes of the device's memory for each word of one chunk

Checksum = tuple[list[int], list[int]]  # the bytes of each weight, and a sum for each chunk

# For each network, the latest checksum on each of its devices and the hashes of the weights there.
_remembered: WeakKeyDictionary[torch.nn.Module, dict[torch.device, tuple[Checksum, set[bytes]]]]
_remembered = WeakKeyDictionary()


def hash_weights(network: torch.nn.Module) -> str:
    """A hash of every entry of every weight, offloaded ones included. The order of the weights does not count."""
    hashes: set[bytes] = set()
    resident: dict[int, Tensor] = {}  # by id, so that a tied weight is read once
    for module in network.modules():
        resident.update((id(weight), weight) for weight in _weights_of(module))
        for hook in _offloading_hooks(getattr(module, "_hf_hook", None)):
            try:
                hook.pre_forward(module)  # reads them from disk
                hashes.update(_hash(weight) for weight in _weights_of(module, hook.place_submodules))
            finally:
                hook.post_forward(module, None)

    by_device = defaultdict(list)
    for weight in resident.values():
        if is_split(weight):
            hashes.add(_hash(whole(weight)))
        else:
            by_device[weight.device].append(weight)
    for device, weights in by_device.items():
        if _needs_copy(device):
            hashes.update(_hashes_on_accelerator(network, device, weights))
        else:
            hashes.update(_hash(weight) for weight in weights)
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(hashes)))


def is_split(weight: Tensor) -> bool:
    """Whether it is a DTensor, of which each rank holds a part."""
    return hasattr(weight, "full_tensor")


def whole(weight: Any) -> Tensor:
    """All ranks that hold a part of the weight must ask for it together."""
    return weight.detach().full_tensor() if is_split(weight) else weight


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """For small tensors, which are copied from their device each time. Their order counts."""
    return xxhash.xxh3_64_hexdigest(b"".join(_hash(tensor) for tensor in tensors))


def _offloading_hooks(hook: Any) -> list[Any]:
    """accelerate chains the hooks of a module that has several."""
    if isinstance(hook, SequentialHook):
        return [inner for link in hook.hooks for inner in _offloading_hooks(link)]
    return [hook] if isinstance(hook, AlignDevicesHook) and hook.offload else []


def _weights_of(module: torch.nn.Module, recurse: bool = False) -> list[Tensor]:
    return [weight for weight in module.parameters(recurse=recurse) if not weight.is_meta]


def _needs_copy(device: torch.device) -> bool:
    """On the CPU the hash itself is the cheapest check: it is several times faster than the checksum."""
    return device.type != "cpu"


def _hashes_on_accelerator(
    network: torch.nn.Module, device: torch.device, weights: list[Tensor]
) -> set[bytes]:
    remembered = _remembered.setdefault(network, {})
    checksum = _checksum(weights, device)
    if device not in remembered or remembered[device][0] != checksum:
        remembered[device] = (checksum, {_hash(weight) for weight in weights})
    return remembered[device][1]


def _checksum(weights: list[Tensor], device: torch.device) -> Checksum:
    """Multiplies each word of the raw bits by a random 63-bit number for its position, and sums modulo 2**64.

    Whatever an edit is, it leaves a sum unchanged with a chance of at most 2**-32. A tensor's `_version` would not
    do, since edits through `.data` do not raise it. The device is waited for once, at the end.
    """
    generator = torch.Generator(device).manual_seed(0)
    multipliers = torch.empty(_CHUNK_WORDS, dtype=torch.int64, device=device).random_(generator=generator)
    sums = []
    for weight in weights:
        for chunk in _words(weight).split(_CHUNK_WORDS):
            sums.append((chunk * multipliers[: len(chunk)]).sum())
    return [weight.nbytes for weight in weights], torch.stack(sums).tolist()


def _words(weight: Tensor) -> Tensor:
    """The raw bits as 32-bit integers, or as bytes where they do not divide so."""
    raw = _bytes(weight)
    if len(raw) % 4 == 0 and raw.storage_offset() % 4 == 0:
        return raw.view(torch.int32)
    return raw


def _hash(weight: Tensor) -> bytes:
    return xxhash.xxh3_128_digest(_bytes(weight).cpu().numpy().data)


def _bytes(weight: Tensor) -> Tensor:
    return weight.detach().contiguous().flatten().view(torch.uint8)
