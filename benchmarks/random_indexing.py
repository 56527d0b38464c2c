"""Seeded random gathers and scatters. A scatter is drawn as the gather whose gradient it is."""

from __future__ import annotations

import math
import random
from typing import NamedTuple

from random_shapes import MOST_ELEMENTS, log_uniform, random_shape, random_view, rounded, workload

from native_core.plugin import Workload

FLOATS = ["float32", "float32", "float32", "bfloat16", "bfloat16", "float16", "float64"]
DTYPES = [*FLOATS, "int64", "int32", "uint8", "bool"]
MOST_INDICES = 2**23


class Lookup(NamedTuple):
    """A table `x`, and the setup that makes its indices."""

    stored: tuple[int, ...]
    setup: str
    dense_shape: tuple[int, ...]
    arguments: str
    """Of an op of its kind, between the table and the values."""


def random_ids(rng: random.Random, high: int, shape: tuple[int, ...]) -> str:
    """Uniform, with a power law, or sorted."""
    sizes = ", ".join(map(str, (high, *shape)))
    forms = [f"ids({sizes})"] * 3 + [f"skewed({sizes})"] * 2 + [f"ids({sizes}).sort().values"]
    return rng.choice(forms)


def random_count(rng: random.Random, size: int, others: int, most: int) -> int:
    """How many positions to choose in a dim of `size`, each of which has `others` elements."""
    wanted = int(size * 2 ** rng.uniform(-4, 6)) + 1
    return max(min(wanted, MOST_ELEMENTS // others, most), 1)


def random_table(
    rng: random.Random, ranks: list[int], is_written: bool
) -> tuple[tuple[int, ...], tuple[int, ...], str]:
    """Its shape, that of the tensor of which it is a view, and the setup for that."""
    shape = rounded(rng, random_shape(rng, rng.choice(ranks)))
    stored, setup = random_view(rng, shape) if rng.random() < 0.5 else (shape, "")
    return (shape, shape, "") if is_written and "expand" in setup else (shape, stored, setup)


def along_a_dim(rng: random.Random, kind: str, is_written: bool, most: int) -> Lookup:
    """`kind` is `slices` as in `index_select`, or `elements` as in `gather`."""
    shape, stored, setup = random_table(rng, [1, 2, 2, 2, 2, 3, 3, 4], is_written)
    dim = rng.choice([0, rng.randrange(len(shape))])
    others = math.prod(shape) // shape[dim]
    varies = [d == dim for d in range(len(shape))]
    if kind == "elements":
        style = rng.choice(["expanded", "for each batch", "full"])
        varies = [
            d == dim or style == "full" or (d < dim and style != "expanded")
            for d in range(len(shape))
        ]
    lists = math.prod(size for d, size in enumerate(shape) if varies[d] and d != dim)
    count = random_count(rng, shape[dim], others, max(most // lists, 1))
    dense = (*shape[:dim], count, *shape[dim + 1 :])
    if kind == "slices":
        setup += f"i = {random_ids(rng, shape[dim], (count,))}"
    else:
        stored_index = tuple(size if own else 1 for size, own in zip(dense, varies, strict=True))
        setup += f"i = {random_ids(rng, shape[dim], stored_index)}.expand({dense})"
    return Lookup(stored, setup, dense, f"{dim}, i")


def by_subscripts(rng: random.Random, is_written: bool, most: int) -> Lookup:
    shape, stored, setup = random_table(rng, [1, 2, 2, 2, 3, 3, 3, 4], is_written)
    number = min(rng.choice([1, 1, 1, 2, 2, 3]), len(shape))
    first = rng.choice([0, rng.randint(0, len(shape) - number)])
    sizes = shape[first : first + number]
    count = random_count(rng, math.prod(sizes), math.prod(shape) // math.prod(sizes), most)
    rows = log_uniform(rng, 1, math.isqrt(count)) if rng.random() < 0.4 else 1
    chosen = (rows, count // rows) if rows > 1 else (count,)
    for name, size in zip("ijk", sizes, strict=False):
        is_batch = name == "i" and number > 1 and rows > 1 and rng.random() < 0.5
        setup += f"{name} = {random_ids(rng, size, (rows, 1) if is_batch else chosen)}; "
    names = ", ".join([*["None"] * first, *"ijk"[:number]])
    dense = (*shape[:first], *chosen, *shape[first + number :])
    return Lookup(stored, setup.removesuffix("; "), dense, f"[{names}]")


def random_embedding(rng: random.Random, most: int) -> tuple[int, int, int]:
    """The table's rows, its width, and the number of indices."""
    width = rng.choice([log_uniform(rng, 1, 4096), 8 * log_uniform(rng, 1, 512), 64, 128])
    rows = log_uniform(rng, 2, MOST_ELEMENTS // max(width, 8))
    return rows, width, log_uniform(rng, 64, min(MOST_ELEMENTS // width, most))


def random_bags(rng: random.Random, most: int) -> tuple[tuple[int, int], str, int, str]:
    """The table's shape, the setup, the mode, and the call of the forward op."""
    (rows, width, count), mode = random_embedding(rng, most), rng.choice([0, 0, 1])
    length = log_uniform(rng, 1, min(count, 256))
    setup = f"i = {random_ids(rng, rows, (count,))}; "
    setup += f"o = torch.arange(0, {count}, {length}, device=x.device); "
    setup += f"w = like({count})" if mode == 0 and rng.random() < 0.3 else "w = None"
    return (rows, width), setup, mode, f"aten._embedding_bag(x, i, o, False, {mode}, False, w)"


def random_gather(rng: random.Random) -> Workload:
    op = rng.choice(["index_select", "gather", "index"] * 3 + ["bags", "roll", "flip"])
    dtype = rng.choice(DTYPES)
    if op == "bags":
        shape, setup, _, call = random_bags(rng, MOST_INDICES)
        return workload(shape, setup, rng.choice(FLOATS[:-1]), call)
    if op in ("roll", "flip"):
        shape, stored, setup = random_table(rng, [1, 2, 2, 3, 3, 4, 4], False)
        dims = sorted(rng.sample(range(len(shape)), min(rng.choice([1, 1, 2]), len(shape))))
        shifts = [rng.choice([1, -1, shape[d] // 2, rng.randrange(shape[d])]) for d in dims]
        call = f"x.roll({shifts}, {dims})" if op == "roll" else f"x.flip({dims})"
        return workload(stored, setup, dtype, call)
    if op == "index":
        lookup = by_subscripts(rng, False, MOST_INDICES)
    else:
        lookup = along_a_dim(rng, "elements" if op == "gather" else "slices", False, MOST_INDICES)
    return workload(lookup.stored, lookup.setup, dtype, f"aten.{op}(x, {lookup.arguments})")


def random_scatter(rng: random.Random) -> Workload:
    sums = ["index_add", "scatter_add"] * 3 + ["accumulate"] * 2 + ["scatter_reduce"] * 2
    op = rng.choice([*sums, "embedding", "bags", "scatter", "fill", "index_copy", "put"])
    if op in ("embedding", "bags"):
        return random_embedding_gradient(rng, op)
    dtype = rng.choice([*FLOATS, "int64"] if op in sums else DTYPES)
    if op in ("accumulate", "put"):
        # aten sums the values for one place in one thread, which takes seconds on more of them.
        lookup = by_subscripts(rng, True, 2**18 if op == "accumulate" else MOST_INDICES)
        call = f"aten._index_put_impl_(x, {lookup.arguments}, v, {op == 'accumulate'})"
    else:
        kind = "slices" if op.startswith("index") else "elements"
        lookup, values = along_a_dim(rng, kind, True, MOST_INDICES), "1" if op == "fill" else "v"
        if op == "scatter_reduce":
            dtype = rng.choice(FLOATS)
            reduce = rng.choice(["sum", "mean", "amax", "amin"])
            values += f", {reduce!r}, include_self={rng.random() < 0.5}"
        name = ("scatter" if op == "fill" else op) + rng.choice(["", "_", "_"])
        call = f"x.{name}({lookup.arguments}, {values})"
    values = f"ids(3, *{lookup.dense_shape}).to(x.dtype)"
    if dtype in FLOATS:
        values = f"like(*{lookup.dense_shape})"
    setup = lookup.setup if op == "fill" else f"{lookup.setup}; v = {values}"
    return workload(lookup.stored, setup, dtype, call)


def random_embedding_gradient(rng: random.Random, op: str) -> Workload:
    if op == "embedding":
        rows, width, count = random_embedding(rng, 2**21)
        options = f"{rng.choice([-1, -1, 0])}, {rng.random() < 0.1}"
        call = f"aten.embedding_dense_backward(x, i, {rows}, {options})"
        setup = f"i = {random_ids(rng, rows, (count,))}"
        return workload((count, width), setup, rng.choice(FLOATS), call)
    shape, setup, mode, forward = random_bags(rng, 2**21)
    setup += f"; x, *saved = {forward}"
    call = f"aten._embedding_bag_dense_backward(x, i, *saved, {shape[0]}, False, {mode}, w)"
    return workload(shape, setup, rng.choice(FLOATS[:-1]), call)
