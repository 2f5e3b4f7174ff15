"""A patching sweep, beside a loop of eager PyTorch hooks over the same model.

python benchmarks/patching.py
"""

import itertools

import jax
import numpy as np
import torch
from harness import describe_machine, print_row, race

import lmtheory as lt


def metric(log_probs):
    return log_probs[:, -1, 0].mean()


@torch.inference_mode()
def by_hooks(network, clean, corrupted, site):
    clean, corrupted = (
        torch.tensor(np.pad(x, ((0, 0), (1, 0)), constant_values=10)) for x in (clean, corrupted)
    )
    modules = [layer.self_attn.o_proj if site == "z" else layer for layer in network.model.layers]
    kept, size = [], network.config.head_dim
    handles = [
        x.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0])) for x in modules
    ]
    network(clean, use_cache=False)
    for handle in handles:
        handle.remove()
    results = np.zeros(
        (len(modules), network.config.num_attention_heads if site == "z" else clean.shape[1])
    )
    for block, i in np.ndindex(results.shape):
        index = np.s_[..., i * size : (i + 1) * size] if site == "z" else np.s_[:, i]

        def hook(_, inputs, block=block, index=index):
            patched = inputs[0].clone()
            patched[index] = kept[block][index]
            return patched, *inputs[1:]

        with modules[block].register_forward_pre_hook(hook):
            logits = network(corrupted, use_cache=False).logits
        results[block, i] = metric(logits[..., :-1].log_softmax(-1))
    return results


if __name__ == "__main__":
    describe_machine("torch", "transformers")
    print_row("Model and batch", "Site", "lmtheory", "First call", "Hooks", "Ratio", "Difference")
    sizes = (32, 2, 4, 8, 32), (64, 4, 4, 32, 32), (128, 4, 8, 16, 64)
    for (width, depth, heads, batch, time), site in itertools.product(sizes, ("z", "resid_pre")):
        model = lt.nn.Transformer(
            10, time, width=width, depth=depth, heads=heads, key=jax.random.key(0)
        )
        inputs = *np.random.default_rng(0).integers(10, size=(2, batch, time)), site
        network = lt.nn.to_transformers(model)
        calls = {
            "ours": lambda model=model, inputs=inputs: lt.nn.patch(model, *inputs, metric),
            "hooks": lambda network=network, inputs=inputs: by_hooks(network, *inputs),
        }
        (first, ours, one), (_, theirs, other) = race(calls, 1).values()
        name = f"{depth} blocks of width {width}, {batch} x {time}"
        times = f"{1000 * ours:.0f} ms", f"{first:.1f} s", f"{1000 * theirs:.0f} ms"
        print_row(name, site, *times, f"{theirs / ours:.1f}x", f"{np.abs(one - other).max():.0e}")
