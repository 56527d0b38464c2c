"""Float32 ops on the kit, in NumPy. Between them they have every kind of argument and output."""

import ctypes
from math import prod
from typing import NamedTuple

import numpy as np

from native_core.kit.plan import Allocate, Copy, Decline, Launch, Output, Plan, Scratch
from native_core.kit.table import Op

PLANS = []


class Toy(NamedTuple):
    name: str


def op(name, overloads=("default",), **options):
    plan = {"toy": f"toy_ops:plan_{name.strip('_')}"}
    return Op(name, plan, overloads, dtypes=["float32"], **options)


OPS = [
    op("cumsum", ("default", "out"), smallest=4, copies_from=64),
    op("cumsum_", smallest=4),
    op("neg", ("default", "out")),
    op("neg_"),
    op("native_layer_norm_backward"),
    op("_cummax_helper"),
    op("cat", ("default", "out")),
]
COMPOSITES = [
    op(name, ("default", "scalar", "out", "scalar_out"), smallest=4, composite=True)
    for name in ("quantile", "nanquantile")
]


def array(address, *shape, kind=ctypes.c_float):
    return np.ctypeslib.as_array((kind * prod(shape)).from_address(address)).reshape(shape)


def is_contiguous_matrix(x):
    return len(x.shape) == 2 and x.numel > 0 and x.strides == (x.shape[1], 1)


def plan_cumsum(at, x, dim, *, dtype):
    """Two launches, of which the first already overwrites the output. A copy packs the input."""
    PLANS.append(at.op)
    if len(x.shape) != 2 or dim not in (1, -1) or dtype or x.numel == 0:
        return Decline("not along the rows of a matrix")
    packs = not is_contiguous_matrix(x)
    launches = [
        *[Copy(Scratch(0), x)] * packs,
        Launch(Toy("scale"), [Scratch(0) if packs else x, Output(0), x.numel, 1.0]),
        Launch(Toy("scan"), [Output(0), list(x.shape)]),
    ]
    new = Allocate(x.shape, x.dtype)
    return Plan("rows", [new], launches, [new] * packs, in_place=True)


def scale(source, target, n, factor):
    array(target, n)[:] = array(source, n) * factor


def scan(address, table):
    x = array(address, *array(table, 2, kind=ctypes.c_int64))
    x[:] = x.cumsum(1, dtype=np.float64)


def plan_neg(at, x):
    """The output has the input's strides. The kernel cannot work in place."""
    if len(x.shape) != 2 or x.strides not in ((x.shape[1], 1), (1, x.shape[0])):
        return Decline("not a dense matrix")
    launches = [Launch(Toy("clear_and_negate"), [x, Output(0), x.numel])]
    return Plan("dense", [Allocate(x.shape, x.dtype, x.strides, align=4)], launches)


plan_negative = plan_neg


def keeps_neg(at, x):
    return x.shape[1] >= 8


def clear_and_negate(source, target, n):
    array(target, n)[:] = 0
    scale(source, target, n, -1)


def plan_native_layer_norm_backward(at, grad, x, widths, mean, rstd, weight, bias, mask):
    if not (is_contiguous_matrix(x) and is_contiguous_matrix(grad)) or widths != x.shape[1:]:
        return Decline("not matrices")
    shapes = zip((x.shape, widths, widths), mask, strict=True)
    outputs = [Allocate(shape, x.dtype) if wanted else None for shape, wanted in shapes]
    arguments = [grad, x, mean, rstd, weight, *map(Output, range(3)), *x.shape, 1 / widths[0]]
    return Plan("rows", outputs, [Launch(Toy("norm_backward"), arguments)])


def norm_backward(grad, x, mean, rstd, weight, dx, dw, db, rows, n, share):
    grad, rstd = array(grad, rows, n), array(rstd, rows, 1)
    normal = (array(x, rows, n) - array(mean, rows, 1)) * rstd
    g = grad * array(weight, n) if weight else grad
    if dx:
        sums = g.sum(1, keepdims=True) + normal * (g * normal).sum(1, keepdims=True)
        array(dx, rows, n)[:] = rstd * (g - share * sums)
    if dw:
        array(dw, n)[:] = (grad * normal).sum(0)
    if db:
        array(db, n)[:] = grad.sum(0)


def plan_cummax_helper(at, x, values, indices, dim):
    """It writes its arguments, and returns nothing."""
    if len(x.shape) != 1 or (x.strides, values.strides, indices.strides) != ((1,),) * 3:
        return Decline("not vectors")
    return Plan("vector", [], [Launch(Toy("running_max"), [x, values, indices, x.numel])])


def running_max(x, values, indices, n):
    array(values, n)[:] = peaks = np.maximum.accumulate(array(x, n))
    places = np.where(array(x, n) == peaks, np.arange(n), 0)
    array(indices, n, kind=ctypes.c_int64)[:] = np.maximum.accumulate(places)


def plan_cat(at, tensors, dim):
    if dim or any(x.strides != (1,) or x.dtype != "float32" for x in tensors):
        return Decline("not vectors")
    launches, total = [], 0
    for x in tensors:
        launches.append(Launch(Toy("append"), [x, Output(0), total, x.numel]))
        total += x.numel
    return Plan("vectors", [Allocate([total], "float32")], launches)


def append(source, target, offset, n):
    scale(source, target + 4 * offset, n, 1)


def plan_quantile(at, x, q, dim, keepdim, *, interpolation):
    if not is_contiguous_matrix(x) or (dim, keepdim, interpolation) != (1, False, "linear"):
        return Decline("not a linear quantile of each row")
    is_number = isinstance(q, float)
    if not (0 <= q <= 1 if is_number else (q.shape, q.dtype) == ((), x.dtype)):
        return Decline("not one q")
    arguments = [x, Output(0), *x.shape, *((None, q) if is_number else (q, 0.0))]
    return Plan("rows", [Allocate(x.shape[:1], x.dtype)], [Launch(Toy("row_quantiles"), arguments)])


plan_nanquantile = plan_quantile


def row_quantiles(x, out, rows, n, q_address, q):
    q = array(q_address, 1)[0] if q_address else q
    array(out, rows)[:] = np.quantile(array(x, rows, n), q, axis=1)
