"""The method in plain transformers, one example at a time, sharing no code with the package."""

from contextlib import ExitStack
from functools import partial

import torch
from torch.overrides import TorchFunctionMode


def blocks(model):
    base = model.base_model
    return base.h if hasattr(base, "h") else base.layers


def module_at(model, layer, site):
    """The module whose output is the site: what a block adds to the residual stream, or the stream itself."""
    block = blocks(model)[layer]
    if site == "resid_post":
        return block
    if model.config.model_type == "gemma2":
        return block.post_attention_layernorm if site == "attn_out" else block.post_feedforward_layernorm
    names = ["mlp"] if site == "mlp_out" else ["self_attn", "attn", "attention"]
    return next(getattr(block, name) for name in names if hasattr(block, name))


class EditAttention(TorchFunctionMode):
    """Eager attention calls softmax once a layer. `edit(layer, scores, softmax)` gives the pattern."""

    def __init__(self, edit):
        super().__init__()
        self.edit, self.layer = edit, -1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.softmax:
            return function(*args, **(kwargs or {}))
        self.layer += 1
        return self.edit(self.layer, args[0], lambda scores: scores.softmax(-1))


def knocking_out(blocked, layers, mode="mask", *, heads=None, queries=None):
    """`heads` are (layer, head) pairs."""

    def edit(layer, scores, softmax):
        edited = scores.clone() if mode == "mask" else softmax(scores)
        for key in blocked if layer in layers else []:
            later = [at for at in range(key + 1, scores.shape[-2]) if queries is None or at in queries]
            for head in range(scores.shape[1]):
                if heads is None or (layer, head) in heads:
                    edited[:, head, later, key] = -torch.inf if mode == "mask" else 0
        return softmax(edited) if mode == "mask" else edited

    return edit


def forward(model, tokens, *, site="resid_post", edit=None, patch=None, noise=None):
    """The logits [pos, vocab] and the site's activations [layer, pos, d_model].

    `patch` is (layer, site, positions, values), or a list of them. `noise` [pos, d_model] is added to the embeddings.
    """
    seen, handles = [], []

    def first(output):
        return output[0] if isinstance(output, tuple) else output

    def overwrite(positions, values, module, inputs, output):
        first(output)[0, list(positions)] = values

    try:
        if noise is not None:
            handles.append(model.get_input_embeddings().register_forward_hook(lambda *seen: seen[2] + noise))
        for one in [patch] if isinstance(patch, tuple) else patch or []:
            handles.append(module_at(model, *one[:2]).register_forward_hook(partial(overwrite, *one[2:])))
        for layer in range(len(blocks(model))):
            keep = lambda module, inputs, output: seen.append(first(output)[0].clone())  # noqa: E731
            handles.append(module_at(model, layer, site).register_forward_hook(keep))
        with torch.no_grad(), EditAttention(edit or knocking_out([], [])):
            batch = torch.tensor([[int(token) for token in tokens]])
            return model(batch, use_cache=False).logits[0], torch.stack(seen)
    finally:
        for handle in handles:
            handle.remove()


def greedy(model, prompt, count, stop_ids=(0, 1), **edits):
    tokens = list(prompt)
    for _ in range(count):
        token = int(forward(model, tokens, **edits)[0][-1].argmax())
        if token in stop_ids:
            break
        tokens.append(token)
    return tokens[len(prompt) :]


def steered(model, layer, site, first, change):
    """While it is open, `change` is applied to the site's activations from position `first` on."""

    def hook(module, inputs, output):
        activations = output[0] if isinstance(output, tuple) else output
        activations[0, first:] = change(activations[0, first:])

    return module_at(model, layer, site).register_forward_hook(hook)


def probability(logits, tokens, positions):
    return float(torch.stack([logits[at - 1].softmax(-1)[tokens[at]] for at in positions]).double().prod())


def noise(model, length, positions, seed, size=3):
    """Noise at `positions` of a row, of `size` standard deviations of the embeddings."""
    weight = model.get_input_embeddings().weight.detach()
    added = torch.zeros(length, weight.shape[1])
    drawn = torch.randn(len(positions), weight.shape[1], generator=torch.Generator().manual_seed(seed))
    added[list(positions)] = drawn * size * weight.std()
    return added


def probe(study, example, layer, activation):
    direction, bias = study.probe(layer, dataset=example.dataset, fold=example.fold)
    return float(torch.sigmoid(activation.double() @ direction.double() + bias))


def transplant(model, tokens, donor, site, layer, positions, heads=None):
    """The logits after `donor`'s activation is written into one layer: at resid_pre, q, k, v, z or pattern."""
    block, config, kept = blocks(model)[layer], model.config, []
    attention = next(
        getattr(block, name) for name in ("self_attn", "attn", "attention") if hasattr(block, name)
    )
    n_heads = config.num_attention_heads
    d_head = getattr(config, "head_dim", None) or config.hidden_size // n_heads

    def exchange(by_position):
        """The first pass keeps the values, and the second takes them."""
        kept.append(by_position.clone())
        for at in positions:
            for head in heads or [slice(None)]:
                by_position[at, head] = kept[0][at, head]

    def on_pattern(at, scores, softmax):
        pattern = softmax(scores)
        if site == "pattern" and at == layer:
            exchange(pattern[0].transpose(0, 1))
        return pattern

    def on_projection(module, inputs, output):
        if config.model_type == "gpt2":
            exchange(output[0].unflatten(-1, (3, n_heads, d_head))[:, "qkv".index(site)])
        elif config.model_type == "gpt_neox":
            exchange(output[0].unflatten(-1, (n_heads, 3, d_head))[:, :, "qkv".index(site)])
        else:
            exchange(output[0].unflatten(-1, (-1, d_head)))

    def part(*names):
        return next(getattr(attention, name) for name in names if hasattr(attention, name))

    with ExitStack() as stack:
        if site in ("resid_pre", "z"):
            module = part("o_proj", "c_proj", "dense") if site == "z" else block
            on_input = lambda module, inputs: exchange(inputs[0][0].unflatten(-1, (-1, d_head)))  # noqa: E731
            stack.enter_context(module.register_forward_pre_hook(on_input))
        elif site != "pattern":
            module = part(f"{site}_proj", "c_attn", "query_key_value")
            stack.enter_context(module.register_forward_hook(on_projection))
        return [forward(model, one, edit=on_pattern)[0] for one in (donor, tokens)][1]
