"""Seeded random calls that resize, pool, pad or sample images, forward and backward."""

from __future__ import annotations

import math
import random
from typing import NamedTuple

import random_shapes
from random_shapes import log_uniform, random_view, workload

from native_core.plugin import Workload

DTYPES = ["float32", "float32", "bfloat16", "bfloat16", "float16"]
_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}

Shape = tuple[int, ...]


class Windowed(NamedTuple):
    """An op, with its arguments after `x`. Its gradient gets `g`, and the indices `i` of maxima."""

    name: str
    arguments: str
    backward_arguments: str
    size: Shape
    """About that of the result's spatial dims."""


def has_atens_bits(op_name: str) -> bool:
    """Copies and maxima do, and so the batch may decide who takes them. Sums do not."""
    is_copy = ("nearest" in op_name or "pad" in op_name) and "backward" not in op_name
    return is_copy or "max" in op_name


def random_size(rng: random.Random, rank: int) -> Shape:
    """Mostly near a square, and half the time a multiple of 8."""
    side = log_uniform(rng, 3, {1: 50000, 2: 1024, 3: 128}[rank])
    size = [max(int(side * 2 ** rng.uniform(-1, 1)), 2) for _ in range(rank)]
    if rank > 1 and rng.random() < 0.1:
        size[rng.randrange(rank)] = rng.randint(2, 5)
    return tuple(max(n // 8 * 8, 8) for n in size) if rng.random() < 0.5 else tuple(size)


def random_batch(rng: random.Random, pixels: int) -> tuple[int, int]:
    """Samples and channels, for planes of so many pixels."""
    most = max(random_shapes.MOST_ELEMENTS // pixels, 1)
    planes = max(log_uniform(rng, 1, most), log_uniform(rng, 1, most))
    channels = rng.choice([1, 3, *(log_uniform(rng, 2, 2048) for _ in range(6))])
    channels = min(max(channels // 8 * 8, 8) if rng.random() < 0.5 else channels, planes)
    return min(planes // channels, 4096), channels


def laid_out(rng: random.Random, shape: Shape, is_last: bool) -> tuple[Shape, str]:
    """The shape of a tensor, and the setup that makes it into an `x` with `shape`."""
    stored = (shape[0], *shape[2:], shape[1]) if is_last else shape
    stored, setup = random_view(rng, stored) if rng.random() < 0.4 else (stored, "")
    return stored, setup + "x = x.movedim(-1, 1); " * is_last


def random_resizing(rng: random.Random, size: Shape) -> Windowed:
    rank, factor = len(size), rng.choice([2, 2, 2, 4, 0.5, 1.5, 2 ** rng.uniform(-3, 5)])
    mode = rng.choice(
        ["nearest", "nearest_exact", *[_LINEAR[rank]] * 3, *["bicubic"] * (rank == 2)]
    )
    factors = [factor * rng.choice([1, 1, 1, 2 ** rng.uniform(-1, 1)]) for _ in size]
    result = tuple(max(int(n * own), 1) for n, own in zip(size, factors, strict=True))
    options = "" if "nearest" in mode else f", {rng.random() < 0.3}"
    if rng.random() < 0.4 and all(a not in (1, b) for a, b in zip(result, size, strict=True)):
        options += "".join(f", {float(own)}" for own in factors)
    name = f"{'_' * ('exact' in mode)}upsample_{mode}{rank}d"
    return Windowed(name, f"{list(result)}{options}", f"{list(result)}, x.shape{options}", result)


def random_pooling(rng: random.Random, size: Shape) -> Windowed:
    rank, is_max = len(size), rng.random() < 0.5
    length = rng.choice([2, 2, 3, 3, 3, 5, log_uniform(rng, 2, 32 // rank)])
    lengths = [min(length, n) for n in size]
    strides = [rng.choice([n, n, 2, 1]) for n in lengths]
    padding = [n // 2 * rng.randrange(2) for n in lengths]
    dilation = 2 if min(size) >= 2 * length and rng.random() < 0.1 else 1
    options = f"{lengths}, {strides}, {padding}, {f'{dilation}, ' * is_max}{rng.random() < 0.3}"
    if is_max:
        return Windowed(f"max_pool{rank}d_with_indices", options, f"x, {options}, i", size)
    options += f", {rng.random() < 0.6}, {rng.choice([None] * 9 + [3])}"
    return Windowed(f"avg_pool{rank}d", options, f"x, {options}", size)


def random_adaptive_pooling(rng: random.Random, size: Shape) -> Windowed:
    side = rng.choice([1, 2, 3, 6, 7, None, None])
    result = tuple(side or log_uniform(rng, 1, n + n // 4) for n in size)
    if rng.random() < 0.35:
        return Windowed(f"adaptive_max_pool{len(size)}d", str(list(result)), "x, i", result)
    return Windowed(f"_adaptive_avg_pool{len(size)}d", str(list(result)), "x", result)


def random_padding(rng: random.Random, size: Shape) -> Windowed:
    usual = rng.choice([1, 1, 3, log_uniform(rng, 1, 200)])
    sides = [n for n in reversed(size) for _ in range(2)]
    padding = [min(rng.choice([*[usual] * 8, 0, -(n > 2)]), n - 1) for n in sides]
    name = f"{rng.choice(['reflection', 'replication'])}_pad{len(size)}d"
    result = tuple(n + 2 * min(usual, n) for n in size)
    return Windowed(name, str(padding), f"x, {padding}", result)


def random_windowed(rng: random.Random) -> tuple[Shape, str, str]:
    make = rng.choice(
        [*[random_resizing] * 3, *[random_pooling] * 2, random_adaptive_pooling, random_padding]
    )
    while True:
        size = random_size(rng, rng.choice([1, 2, 2, 2, 2, 3]))
        if len(size) == 1 and "pooling" in make.__name__:
            size = 1, *size
        op = make(rng, size)
        if (pixels := max(math.prod(size), math.prod(op.size))) <= random_shapes.MOST_ELEMENTS:
            break
    is_last = len(size) > 1 and rng.random() < 0.35
    stored, setup = laid_out(rng, (*random_batch(rng, pixels), *size), is_last)
    forward = f"aten.{op.name}(x, {op.arguments})"
    if rng.random() < 0.5:
        return stored, setup, forward
    setup += f"g{', i' * ('max' in op.name)} = {forward}; g = torch.randn_like(g)"
    return stored, setup, f"aten.{op.name}_backward(g, {op.backward_arguments})"


def random_sampling(rng: random.Random) -> tuple[Shape, str, str]:
    """The points are scattered, or else near a smooth warp, which suits aten best."""
    while True:
        size, factor = random_size(rng, 2), rng.choice([1, 1, 2 ** rng.uniform(-3, 3)])
        rows, columns = (max(int(n * factor), 1) for n in size)
        if (pixels := max(math.prod(size), rows * columns)) <= random_shapes.MOST_ELEMENTS // 8:
            break
    samples, channels = random_batch(rng, 2 * pixels)
    stored, setup = laid_out(rng, (samples, channels, *size), rng.random() < 0.3)
    setup += f"p = like(len(x), {rows}, {columns}, 2)"
    if rng.random() < 0.5:
        ramp = "torch.linspace(-1, 1, {}, device=x.device, dtype=x.dtype)".format
        setup += f" / 999; p[..., 0] += {ramp(columns)}; p[..., 1] += {ramp(rows)}[:, None]"
    else:
        setup += " / 2"
    options = f"{int(rng.random() < 0.15)}, {rng.choice([0, 0, 1, 2])}, {rng.random() < 0.4}"
    if rng.random() < 0.5:
        return stored, setup, f"aten.grid_sampler_2d(x, p, {options})"
    setup += f"; g = like(*x.shape[:2], {rows}, {columns})"
    mask = [rng.random() < 0.85, True]
    return stored, setup, f"aten.grid_sampler_2d_backward(g, x, p, {options}, {mask})"


def random_image_call(rng: random.Random) -> Workload:
    stored, setup, call = random_sampling(rng) if rng.random() < 0.17 else random_windowed(rng)
    return workload(stored, setup, rng.choice(DTYPES), call)
