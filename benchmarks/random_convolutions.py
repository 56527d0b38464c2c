"""Seeded random depthwise convolutions, their gradients, and convolutions of few channels."""

from __future__ import annotations

import math
import random

import random_shapes
from random_images import DTYPES, laid_out, random_batch, random_size
from random_shapes import log_uniform, workload

from native_core.plugin import Workload


def result_size(
    size: list[int], lengths: list[int], stride: list[int], padding: list[int]
) -> list[int]:
    dims = zip(size, lengths, stride, padding, strict=True)
    return [(n + 2 * before - length) // step + 1 for n, length, step, before in dims]


def random_plane(rng: random.Random, lengths: list[int]) -> list[int]:
    while True:
        size = [max(pair) for pair in zip(random_size(rng, 2), lengths, strict=True)]
        size[1] += size[1] % 2 * rng.randrange(2)
        if 2 * math.prod(size) <= random_shapes.MOST_ELEMENTS:
            return size


def random_depthwise(rng: random.Random) -> Workload:
    lengths, stride = [rng.choice([3, 3, 5, 7])] * 2, [rng.choice([1, 1, 2])] * 2
    padding = [lengths[0] // 2] * 2
    if rng.random() < 0.25:
        padding = [rng.choice([0, 0, rng.randint(0, lengths[0] + 1)]) for _ in range(2)]
    size, dtype = random_plane(rng, lengths), rng.choice(DTYPES)
    samples, channels = random_batch(rng, math.prod(size))
    channels = max(channels, 2)
    shape, setup = (samples, channels, *size), f"w = like({channels}, 1, *{lengths}); "
    if rng.random() < 0.5:
        setup += f"b = {rng.choice(['None', f'like({channels})'])}"
        call = f"F.conv2d(x, w, b, {stride}, {padding}, groups={channels})"
        return workload(shape, setup, dtype, call)
    stored, view = laid_out(rng, shape, False)
    setup += f"g = like({samples}, {channels}, *{result_size(size, lengths, stride, padding)})"
    mask = [bool(int(bit)) for bit in rng.choice(["110", "110", "110", "111", "100", "011"])]
    options = f"{stride}, {padding}, [1, 1], False, [0, 0], {channels}, {mask}"
    call = f"aten.convolution_backward(g, x, w, [{channels}], {options})"
    return workload(stored, view + setup, dtype, call)


def random_stem(rng: random.Random) -> Workload:
    """It cuts the image into patches, or slides over it, or over a sound wave."""
    kind = rng.choice(["patches", "sliding", "sliding", "wave"])
    inputs = rng.choice([1, 2, 3, 3, 3, 4])
    if kind == "patches":
        lengths = stride = [rng.choice([2, 4, 8, 14, 16, 32, rng.randint(2, 32)])] * 2
        padding, size = [0, 0], [n * log_uniform(rng, 2, 768 // n) for n in lengths]
    elif kind == "sliding":
        lengths = [rng.choice([3, 3, 7, rng.randint(1, 11)])] * 2
        stride = [rng.choice([1, 2, 2, 4])] * 2
        padding, size = [rng.choice([lengths[0] // 2] * 2 + [0, 1])] * 2, random_plane(rng, lengths)
    else:
        lengths, padding = [1, log_uniform(rng, 2, 400)], [0, 0]
        stride, size = [1, log_uniform(rng, 1, lengths[1])], [1, log_uniform(rng, 400, 200_000)]
    pixels = math.prod(result_size(size, lengths, stride, padding))
    outputs = log_uniform(rng, 1, 2048 if kind == "patches" else 512)
    outputs = max(outputs // 8 * 8, 8) if rng.random() < 0.8 else outputs
    outputs = min(outputs, max(random_shapes.MOST_ELEMENTS // pixels, 1))
    most = max(random_shapes.MOST_ELEMENTS // max(inputs * math.prod(size), outputs * pixels), 1)
    shape = log_uniform(rng, 1, min(most, 1024)), inputs, *size
    setup = f"w = like({outputs}, {inputs}, *{lengths})"
    if kind != "wave" and rng.random() < 0.3:
        setup += "; x, w = (t.to(memory_format=torch.channels_last) for t in (x, w))"
    call = f"F.conv2d(x, w, None, {stride}, {padding})"
    if rng.random() < 0.4:  # a transformer's gradient comes with its channels last
        layout = rng.choice(["preserve_format", "preserve_format", "channels_last"])
        setup += f"; g = torch.randn_like({call}, memory_format=torch.{layout})"
        options = (
            f"{stride}, {padding}, [1, 1], False, [0, 0], 1, [False, True, {rng.random() < 0.5}]"
        )
        call = f"aten.convolution_backward(g, x, w, [{outputs}], {options})"
    return workload(shape, setup, rng.choice(["bfloat16", "float16"]), call)


def random_convolution(rng: random.Random) -> Workload:
    return random_stem(rng) if rng.random() < 0.5 else random_depthwise(rng)
