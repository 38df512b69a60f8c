"""The hash of all weights: its recorded value, and the checksum that saves copying them from a GPU."""

import gc
import weakref

import pytest
import tiny
import torch
import xxhash
from accelerate import cpu_offload
from accelerate.hooks import SequentialHook

from anchorlens.models import weights
from anchorlens.models.weights import hash_weights


def recorded_hash(network):
    """The value that run folders hold."""
    raw = [
        bytes(weight.detach().flatten().cpu().view(torch.uint8).tolist()) for weight in network.parameters()
    ]
    return xxhash.xxh3_64_hexdigest(b"".join(sorted({xxhash.xxh3_128_digest(part) for part in raw})))


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def network(request):
    """With a tied weight, and weights of awkward sizes and strides."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.Sequential(*(torch.nn.Linear(16, size) for size in (16, 16, 16, 3)))
        layers.to(tiny.DEVICE, request.param)
        flat = torch.randn(64).to(layers[0].weight)
    layers[2].weight = layers[1].weight
    awkward = {"scalar": flat[0], "empty": flat[:0], "offset": flat[1:9], "transposed": flat.view(4, 16).T}
    for name, values in awkward.items():
        layers.register_parameter(name, torch.nn.Parameter(values))
    return layers


@pytest.fixture
def copied(monkeypatch):
    """Treats the CPU like a GPU, and lists each weight that is copied to be hashed."""
    seen = []
    hash_one = weights._hash
    monkeypatch.setattr(weights, "_needs_copy", lambda device: True)
    monkeypatch.setattr(weights, "_CHUNK_WORDS", 64)
    monkeypatch.setattr(weights, "_hash", lambda weight: seen.append(weight.shape) or hash_one(weight))
    return seen


def flip_lowest_bit(layer):
    layer.weight.data.view(torch.uint8)[-1, -layer.weight.element_size()] ^= 1


def swap_rows(layer):
    layer.weight.data[[0, 1]] = layer.weight.data[[1, 0]]


def swap_neighbours(layer):
    layer.weight.data[0, [0, 1]] = layer.weight.data[0, [1, 0]]


def swap_heads(layer):
    layer.weight.data.copy_(layer.weight.data.roll(8, dims=0))  # whole chunks change places


def negate_column(layer):
    layer.weight.data[:, -1] *= -1  # an even number of top bits, which cancel in a plain sum


def scale_in_place(layer):
    with torch.no_grad():
        layer.bias.mul_(2)


def replace_data(layer):
    layer.weight.data = layer.weight.data.T


def replace_parameter(layer):
    layer.weight = torch.nn.Parameter(layer.weight + 1)


def remove_parameter(layer):
    layer.bias = None


@pytest.mark.parametrize(
    "edit",
    [
        flip_lowest_bit,
        swap_rows,
        swap_neighbours,
        swap_heads,
        negate_column,
        scale_in_place,
        replace_data,
        replace_parameter,
        remove_parameter,
    ],
)
def test_weights_are_copied_again_only_after_an_edit(network, copied, edit):
    before = hash_weights(network)
    assert before == recorded_hash(network)
    assert len(copied) == len(list(network.parameters()))
    copied.clear()
    assert hash_weights(network) == before
    assert not copied
    edit(network[0])
    assert hash_weights(network) == recorded_hash(network) != before


def test_the_hash_is_the_recorded_one_wherever_the_weights_are(network):
    expected = recorded_hash(network)
    assert hash_weights(network) == expected
    cpu_offload(network[:1], execution_device=tiny.DEVICE)
    assert network[0].weight.is_meta
    assert hash_weights(network) == expected
    network[0]._hf_hook.weights_map["bias"][0] += 1
    assert hash_weights(network) != expected


def test_weights_behind_a_chain_of_hooks_are_hashed(network):
    expected = recorded_hash(network)
    cpu_offload(network[0], execution_device=tiny.DEVICE)
    assert isinstance(network[0]._hf_hook, SequentialHook)
    assert hash_weights(network) == expected
    assert network[0].weight.is_meta


def test_weights_with_no_values_are_left_out(network, copied):
    expected = recorded_hash(network)
    network.append(torch.nn.Linear(2, 2, device="meta"))
    assert hash_weights(network) == expected


def test_nothing_is_left_on_the_model_or_keeps_it_alive(copied):
    network = torch.nn.Linear(4, 4)
    attributes = set(vars(network))
    random_state = torch.get_rng_state()
    hash_weights(network)
    assert set(vars(network)) == attributes
    assert not vars(network.weight)
    assert torch.equal(torch.get_rng_state(), random_state)
    alive = weakref.ref(network.weight)
    del network
    gc.collect()
    assert alive() is None
