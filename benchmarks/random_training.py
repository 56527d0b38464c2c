"""Seeded random calls of a training step: masks and activations, the loss, and the optimiser."""

from __future__ import annotations

import random

import random_shapes
from random_shapes import log_uniform, random_shape, random_view, rounded, workload

from native_core.plugin import Workload

DTYPES = ["float32", "bfloat16", "bfloat16", "float16"]


def random_mask_call(rng: random.Random) -> Workload:
    """Every call is in scope: it has a broadcast, a stride or short rows."""
    shape = rounded(rng, random_shape(rng, rng.choice([2, 2, 3, 4]), least_bits=18))
    stored, setup = random_view(rng, shape) if rng.random() < 0.4 else (shape, "")
    dim = rng.randrange(len(shape))
    shared = [1 if d == dim or rng.random() < 0.4 else size for d, size in enumerate(shape)]
    other, mask = f"y = like(*{shared})", f"m = like(*{shared}) > 0; s = like(1)[0]"
    half = f"x = x[..., : {max(shape[-1] // 16 * 8, 1)}]; g = like(*x.shape)"
    parts, length = rng.choice([2, 2, 3, 4, 6]), rng.choice([1, 1, 2, 3, 4, 8, 16])
    short = f"x, *y = (like(x.numel() // {parts * length} + 1, {length}) for _ in range({parts}))"
    more, call = rng.choice(
        [
            (mask, "x.masked_fill(m, -1e4)"),
            (mask, "x.masked_fill_(m, 0)" if "expand" not in setup else "x.masked_fill(m, 0)"),
            (mask, "torch.where(m, x, s)"),
            ("m = like(*x.shape) > 0", "x.masked_fill(m, 0)"),
            (other, f"x {rng.choice(['<', '>=', '==', '!='])} y"),
            (half, rng.choice(["-x", "F.silu(x)", "F.gelu(x, approximate='tanh')"])),
            (half, "aten.silu_backward(g, x)"),
            (short, "torch.cat([x, *y], 1)"),
        ]
    )
    return workload(stored, setup + more, rng.choice(DTYPES), call)


def random_loss(rng: random.Random) -> Workload:
    """Forward and backward together, over tokens or pixels."""
    elements = log_uniform(rng, 1 << 14, 2 * random_shapes.MOST_ELEMENTS)
    if rng.random() < 0.6:
        classes = log_uniform(rng, 10, 200_000)
        shape, setup = (elements // classes + 1, classes), ""
    else:
        classes, samples = log_uniform(rng, 2, 300), log_uniform(rng, 1, 16)
        side = int((elements / classes / samples) ** 0.5) + 2
        shape, setup = (samples, classes, side, side // 8 * 8 or side), ""
        if rng.random() < 0.4:
            setup = "x = x.contiguous(memory_format=torch.channels_last); "
    setup += f"t = ids({classes}, *x[:, 0].shape); w = like({classes}).abs()"
    options = rng.choice(["", "", "", ", w", ", label_smoothing=0.1", ", reduction='sum'"])
    call = f"torch.autograd.grad(F.cross_entropy(y := x.detach().requires_grad_(), t{options}), y)"
    return workload(shape, setup, rng.choice(DTYPES), call)


def random_update(rng: random.Random) -> Workload:
    """On up to 200 tensors. A fifth of the lists have gradients out of line, as in a bucket."""
    count, elements = (
        log_uniform(rng, 1, 200),
        log_uniform(rng, 1 << 12, random_shapes.MOST_ELEMENTS),
    )
    largest, step = max(3 * elements // count, 1), rng.choice([1, 64, 64])
    sizes = f"[{largest} // {step} // (1 + k % 3) ** 3 * {step} + {step} for k in range({count})]"
    skip = int(rng.random() < 0.2)
    setup = f"s = {sizes}; g = [like(n + {skip})[{skip}:] for n in s]; f = x.new_full((), 0.99)"
    call = rng.choice(["adam", "torch._foreach_norm(g)", "torch._foreach_mul_(g, f)"])
    if call == "adam":
        setup += "; w, m, v = ([like(n).abs() for n in s] for _ in range(3))"
        setup += "; c = [torch.ones((), device=x.device) for _ in s]"
        numbers = "lr=1e-5, beta1=0.9, beta2=0.999, weight_decay=0.01, eps=1e-8"
        flags = "amsgrad=False, maximize=False"
        call = f"torch._fused_adamw_(w, g, m, v, [], c, {numbers}, {flags}), w, m, v"
    return workload((1,), setup, rng.choice(DTYPES), call)
