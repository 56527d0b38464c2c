"""Seeded random calls of each family, none of them a benchmark workload."""

from __future__ import annotations

import math
import random
from dataclasses import replace

import torch
from random_convolutions import random_convolution
from random_images import random_image_call
from random_indexing import random_gather, random_scatter
from random_shapes import (
    MOST_ELEMENTS,
    log_uniform,
    random_shape,
    random_view,
    random_windows,
    rounded,
    workload,
)
from random_training import random_loss, random_mask_call, random_update

import native_core
from native_core.plugin import Workload
from native_ops_reductions.ops import OPS

TOPK_DTYPES = ["float32", "bfloat16", "float16", "int64", "int32", "int16", "int8", "uint8"]
FLOATS = ["float32", "bfloat16", "float16", "float64"]
INTEGERS = ["bool", "uint8", "int8", "int16", "int32", "int64"]
FLOAT_ONLY = {"mean", "var", "std", "var_mean", "std_mean", "linalg_vector_norm", "logsumexp"}
TAKE_DTYPE = {"sum", "nansum", "mean", "prod", "linalg_vector_norm"}
ONE_DIM = {"prod", "aminmax", "max", "min", "argmax", "argmin"}


def random_topk(rng: random.Random) -> Workload:
    n = log_uniform(rng, 2, MOST_ELEMENTS // 4)
    rows = log_uniform(rng, 1, MOST_ELEMENTS // n)
    k = log_uniform(rng, 1, n)
    dim = 0 if rng.random() < 0.2 else -1
    call = f"torch.topk(x, {k}, {dim}, {rng.random() < 0.7}, {rng.random() < 0.7})"
    view = random_view(rng, (n, rows) if dim == 0 else (rows, n))
    return workload(*view, rng.choice(TOPK_DTYPES), call)


def random_reduction(rng: random.Random) -> Workload:
    op = rng.choice(OPS).name
    dtype = rng.choice(FLOATS if op in FLOAT_ONLY or rng.random() < 0.6 else INTEGERS)
    if dtype == "bool" and op.startswith("arg"):
        dtype = "uint8"  # aten has no such kernel
    shape = random_shape(rng, rng.choice([1, 2, 2, 2, 3, 3, 4]))
    several = op not in ONE_DIM and rng.random() < 0.4
    dims = sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape)) if several else 1))
    name, cast = op.replace("linalg_", "linalg."), ""
    if op in TAKE_DTYPE and dtype in ("bfloat16", "float16") and rng.random() < 0.5:
        cast = ", dtype=torch.float32"
    call = f"torch.{name}(x, dim={dims if several else dims[0]}{cast})"
    return workload(*random_windows(rng, shape), dtype, call)


def random_softmax(rng: random.Random) -> Workload:
    shape = rounded(rng, random_shape(rng, rng.choice([1, 2, 2, 2, 3, 3, 4])))
    op, dtype = rng.choice(["softmax", "log_softmax"]), rng.choice(FLOATS[:3])
    dim = rng.choice([-1, rng.randrange(len(shape))])
    stored, setup = random_view(rng, shape)
    if rng.random() < 0.4:
        setup += f"y = like(*x.shape).{op}({dim})"
        result = "float16" if dtype == "float32" and rng.random() < 0.3 else dtype
        call = f"aten._{op}_backward_data(x, y, {dim}, torch.{result})"
        return workload(stored, setup, dtype, call)
    cast = ", dtype=torch.float32" if dtype == "float16" and rng.random() < 0.3 else ""
    return workload(stored, setup, dtype, f"x.{op}({dim}{cast})")


def random_norm(rng: random.Random) -> Workload:
    op, affine = rng.choice(["layer", "rms", "group"]), rng.random() < 0.8
    shape = rounded(
        rng, random_shape(rng, rng.choice([2, 3, 3, 4, 4] if op == "group" else [2, 2, 3, 4]))
    )
    if op == "group":
        groups = rng.choice([1, 4, 8, 32, 32, shape[1]])
        shape = (shape[0], max(shape[1] // groups, 1) * groups, *shape[2:])
        if math.prod(shape) > 2 * MOST_ELEMENTS or math.prod(shape[1:]) == groups:
            return random_norm(rng)
        (stored, setup), weights = (shape, ""), [shape[1]]
        sizes = f"{shape[0]}, {shape[1]}, {math.prod(shape[2:])}, {groups}"
        forward = f"aten.native_group_norm(x, w, b, {sizes}, 1e-5)"
        backward = f"aten.native_group_norm_backward(g, x, *saved, w, {sizes}, MASK)"
    else:
        stored, setup = random_view(rng, shape)
        weights = list(shape[-1 if rng.random() < 0.7 else rng.randrange(1, len(shape)) :])
        forward = f"aten.native_layer_norm(x, {weights}, w, b, 1e-5)"
        backward = f"aten.native_layer_norm_backward(g, x, {weights}, *saved, w, b, MASK)"
    if op == "rms":
        forward = f"aten._fused_rms_norm(x, {weights}, w, 1e-5)"
        backward = f"aten._fused_rms_norm_backward(g, x, {weights}, *saved, w, MASK[:2])"
    setup += f"w, b = like(*{weights}), like(*{weights})" if affine else "w = b = None"
    if rng.random() < 0.5:
        return workload(stored, setup, rng.choice(FLOATS[:3]), forward)
    trained = affine and rng.random() < 0.8
    mask = [not trained or rng.random() < 0.9, trained, trained]
    # For these gradients aten 2.11 sizes its partial sums by the last dim alone, and writes past
    # them. That can ruin any later call of the process.
    if len(weights) > 1 and math.prod(shape) > 2**16 * math.prod(weights):
        mask = [True, False, False]
    setup += f"; g = like(*x.shape); _, *saved = {forward}"
    return workload(stored, setup, rng.choice(FLOATS[:3]), backward.replace("MASK", str(mask)))


def random_batch_norm(rng: random.Random) -> Workload:
    """Each op is called as torch's modules and autograd would call it."""
    shape = random_shape(rng, rng.choice([2, 3, 4, 4, 4, 5]))
    if rng.random() < 0.6:
        shape = (shape[0], max(shape[1] // 8 * 8, 8), *shape[2:])
    dtype, kind = (
        rng.choice(FLOATS[:3]),
        rng.choice(["train"] * 5 + ["eval", "eval", "instance", "sync"]),
    )
    if len(shape) == 2 and kind == "instance":
        return random_batch_norm(rng)
    stored, setup = random_view(rng, shape) if rng.random() < 0.3 else (shape, "")
    if not setup and len(shape) > 2 and rng.random() < (0.5 if len(shape) > 3 else 0.2):
        stored, setup = (shape[0], *shape[2:], shape[1]), "x = x.movedim(-1, 1); "
    is_wide, is_affine = dtype == "float32" or rng.random() < 0.8, rng.random() < 0.85
    is_backward, training = rng.random() < 0.5, kind != "eval"
    is_cudnn = is_wide and is_affine and dtype != "bfloat16" and len(shape) > 2 and kind != "sync"
    if "narrow" in setup and is_cudnn:  # which faults on a contiguous input that is not aligned
        setup += "x = x.clone(); "
    if kind == "instance" and is_backward:
        setup += "x = x.contiguous().flatten(0, 1)[None]; "
    elif kind == "sync" or (is_cudnn and is_backward):
        setup += "x = x.contiguous(); " * ("movedim" not in setup or len(shape) == 3)
    setup += f"w, b, m, v = like(4, x.shape[1]).abs(){'.float()' * (is_wide or kind == 'sync')}"
    setup += "; w = b = None" * (not is_affine)

    if is_backward or kind == "sync":
        setup += "; g = torch.randn_like(x); s, r = like(2, x.shape[1]).float().abs()"
        setup += "; g = g.contiguous()" * (rng.random() < 0.1)
    trained = is_affine and rng.random() < 0.8
    mask = [not trained or rng.random() < 0.9, trained, trained]
    if kind == "sync":
        setup += f"; n = x.new_full([2], {math.prod(shape) // shape[1]}, dtype=torch.int32)"
        call = rng.choice(
            [
                "torch.batch_norm_stats(x, 1e-5)",
                "torch.batch_norm_elemt(x, w, b, s, r, 1e-5)",
                f"torch.batch_norm_backward_reduce(g, x, s, r, w, *{mask})",
                "torch.batch_norm_backward_elemt(g, x, s, r, w, m, v, n)",
            ]
        )
    elif not is_backward:
        call = f"F.batch_norm(x, m, v, w, b, {training})"
        call = "F.instance_norm(x, weight=w, bias=b)" if kind == "instance" else call
    elif is_cudnn and training:
        setup += "; e = x.new_empty(0, dtype=torch.uint8)"
        call = "aten.cudnn_batch_norm_backward(x, g, w, m, v, s, r, 1e-5, e)"
    else:
        call = f"aten.native_batch_norm_backward(g, x, w, m, v, s, r, {training}, 1e-5, {mask})"
    return workload(stored, setup, dtype, call)


def random_sort(rng: random.Random) -> Workload:
    shape = random_shape(rng, rng.choice([1, 2, 2, 2, 3, 3, 4]))
    dim, dtype = rng.choice([-1, rng.randrange(len(shape))]), rng.choice(FLOATS[:3] * 2 + INTEGERS)
    stored, setup = random_view(rng, shape)
    call = f"x.sort(dim={dim}, descending={rng.random() < 0.5}, stable={rng.random() < 0.5})"
    return with_few_bits(rng, workload(stored, setup, dtype, call))


def random_selection(rng: random.Random) -> Workload:
    shape = random_shape(rng, rng.choice([1, 2, 2, 2, 3, 3, 4]))
    op = rng.choice(["kthvalue", "median", "nanmedian", "quantile", "nanquantile"])
    dim, dtype = (
        rng.choice([-1, rng.randrange(len(shape))]),
        rng.choice(FLOATS[:3] * 2 + INTEGERS[1:]),
    )
    stored, setup = random_view(rng, shape)
    whole = op != "kthvalue" and rng.random() < 0.25
    arguments = [] if whole else [str(dim)]
    if op == "kthvalue":
        arguments.insert(0, str(rng.randint(1, shape[dim])))
    elif "quantile" in op:
        if (math.prod(shape) if whole else shape[dim]) > 2**24:  # which aten refuses
            return random_selection(rng)
        dtype, way = "float32", rng.choice(["linear", "linear", "lower", "nearest", "midpoint"])
        q = f"{rng.random():.3f}" if rng.random() < 0.6 else "q"
        setup += f"q = like({log_uniform(rng, 1, 20)}).sigmoid()" * (q == "q")
        arguments = [q, *arguments, f"interpolation={way!r}"]
    return with_few_bits(rng, workload(stored, setup, dtype, f"x.{op}({', '.join(arguments)})"))


def random_scan(rng: random.Random) -> Workload:
    shape = rounded(rng, random_shape(rng, rng.choice([1, 2, 2, 2, 3, 3, 4])))
    op = rng.choice(["cumsum"] * 4 + ["cumprod", "logcumsumexp", "cummax", "cummin"])
    dim = rng.choice([-1, rng.randrange(len(shape))])
    dtype = rng.choice(FLOATS[:3] + FLOATS + INTEGERS * (op != "logcumsumexp"))
    stored, setup = random_view(rng, shape)
    widens = op in ("cumsum", "cumprod") and dtype != "float64" and rng.random() < 0.15
    call = f"x.{op}({dim}{', dtype=torch.float32' * widens})"
    case = workload(stored, setup, dtype, call)
    return replace(case, high=2) if dtype == "bool" or (widens and dtype in INTEGERS) else case


def random_pointwise(rng: random.Random) -> Workload:
    """Every call is in scope: it has a broadcast, a stride or a cast."""
    shape = rounded(rng, random_shape(rng, rng.choice([2, 2, 3, 3, 4, 4, 5]), least_bits=18))
    dtype = rng.choice(FLOATS[:3])
    other = rng.choice([name for name in FLOATS[:3] if name != dtype])
    stored, setup = random_view(rng, shape)
    order, dim = list(range(len(shape))), rng.randrange(len(shape))
    while order == sorted(order):
        rng.shuffle(order)
    back, op = [order.index(d) for d in range(len(shape))], rng.choice("+-**/")
    shared = [1 if d == dim or rng.random() < 0.4 else size for d, size in enumerate(shape)]
    cut = max(dim, 1)  # the parts of the first dim would be contiguous
    parts = rng.choice([2, 2, 3, 4, 5, 8])
    more, call = rng.choice(
        [
            ("", f"x.to(torch.{other})"),
            ("", f"x.permute({order}).contiguous()"),
            ("", f"x.permute({order}).contiguous()"),
            ("", f"x[..., : {max(shape[-1] // 2, 1)}].contiguous()"),
            ("", f"x[..., : {max(shape[-1] // 2, 1)}] * 0.3"),
            (f"y = like(*{shared})", f"x {op} y"),
            (f"y = like(*{shared})", f"y {op} x"),
            (f"y = like(*{shared})", "x.add_(y, alpha=0.5)"),
            (f"y = like(*x.shape).to(torch.{other})", f"x {op} y"),
            (f"y = like(*{[shape[d] for d in order]}).permute({back})", f"x {op} y"),
            ("", f"torch.cat(x.tensor_split({parts}, {cut})[::-1], {cut})"),
        ]
    )
    if "expand" in setup and "add_" in call:  # which aten refuses
        return random_pointwise(rng)
    return workload(stored, setup + more, dtype, call)


def with_few_bits(rng: random.Random, case: Workload) -> Workload:
    """Half of the wide integers are as small as indices are. Booleans are mixed."""
    high = 2 if case.dtype == "bool" else None
    if case.dtype in ("int32", "int64") and rng.random() < 0.5:
        high = log_uniform(rng, 2, 2**30)
    return replace(case, high=high, name=f"{case.name} below {high}") if high else case


FAMILIES = {
    "topk": random_topk,
    "reductions": random_reduction,
    "softmax": random_softmax,
    "norm": random_norm,
    "batchnorm": random_batch_norm,
    "sort": random_sort,
    "select": random_selection,
    "scan": random_scan,
    "pointwise": random_pointwise,
    "gather": random_gather,
    "scatter": random_scatter,
    "image": random_image_call,
    "convolution": random_convolution,
    "masks": random_mask_call,
    "loss": random_loss,
    "optim": random_update,
}


def runs_on_aten(case: Workload) -> bool:
    """Its norms fail to launch on some very uneven shapes, which leaves nothing to compare with."""
    try:
        with native_core.disabled():
            call, x = case.prepare("cuda")
            call(x)
    except torch.AcceleratorError:
        print(f"aten cannot run {case.name}")
        return False
    return True
