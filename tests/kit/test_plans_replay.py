"""The installed plans, for an H100: the gate must launch exactly what Python would, at any size.

The kernels only note their arguments, so the tensors are never touched and can be large.
"""

import ctypes
import random
from functools import partial

import pytest
import torch

from native_core.kit.replaying import replays
from native_core.observe import explain

H100 = pytest.importorskip("native_cutedsl.device").H100
OPS = [
    *pytest.importorskip("native_ops_topk.ops").OPS,
    *pytest.importorskip("native_ops_reductions.ops").OPS,
    # The RMS norm has no kernel at the CPU key to lie on.
    *(op for op in pytest.importorskip("native_ops_norm.ops").OPS if "rms" not in op.name),
    *(op for op in pytest.importorskip("native_ops_sort.ops").OPS if not op.composite),
    *pytest.importorskip("native_ops_scan.ops").OPS,
]
MEMORY = torch.empty(1 << 26)
# How many pointers lead a launch's arguments, and how long the table is that ends them.
TABLED = {
    "RowsSpec": (9, 43),
    "ColumnsSpec": (4, 17),
    "TransposingSpec": (2, 14),
    "GradientsSpec": (9, 13),
    "TotalsSpec": (3, 3),
    "PlanesSpec": (15, 37),
    "PixelsSpec": (15, 41),
    "CombineSpec": (15, 37),
    "CountedSpec": (3, 31),
    "HeldSpec": (3, 31),
    "BucketsSpec": (5, 29),
    "OnesweepSpec": (7, 32),
    "NetworkSpec": (4, 24),
    "NarrowingSpec": (4, 34),
    "BracketSpec": (6, 34),
    "ScanSpec": (4, 58),
}


@pytest.fixture
def launched(simulate):
    """`launched(call)` gives the specs and numbers that it launched with, and its layouts."""
    log = []

    def execute(spec, arguments):
        pointers, entries = 4, 0
        if hasattr(spec, "levels"):  # a reduction
            entries = 30 + 5 * spec.levels
        pointers, entries = TABLED.get(type(spec).__name__, (pointers, entries))
        if entries:
            arguments[-1:] = (ctypes.c_int64 * entries).from_address(arguments[-1])
        offset = arguments[0] - MEMORY.data_ptr()  # unless it reads a packed copy
        log.append((spec, 0 <= offset < MEMORY.nbytes and offset, arguments[pointers:]))

    simulate(OPS, execute, "cutedsl", H100)

    def run(call):
        log.clear()
        results = call()
        results = [results] if torch.is_tensor(results) else results
        return list(log), [(r.dtype, r.shape, r.stride()) for r in results]

    return run


def log_uniform(rng, high):
    return min(int((high + 1) ** rng.random()), high)


def random_view(rng, dtype):
    a = log_uniform(rng, 1 << 20)
    b = log_uniform(rng, (1 << 23) // a)
    c = rng.choice([1, 1, log_uniform(rng, (1 << 23) // (a * b))])
    offset, pad = rng.choice([0, 0, 1, 4]), rng.choice([0, 0, 1])
    x = MEMORY.view(dtype)[offset:][: c * b * (a + pad)].view(c, b, a + pad)[..., :a]
    return x.transpose(1, 2) if rng.random() < 0.2 else x


CALLS = {
    "topk": lambda rng, x: partial(x.topk, log_uniform(rng, x.shape[2])),
    "topk of columns": lambda rng, x: partial(x.topk, log_uniform(rng, min(x.shape[1], 16)), 1),
    "sum": lambda rng, x: partial(x.sum, rng.choice([2, 1, (0, 2), (0, 1, 2)])),
    "argmax": lambda rng, x: partial(x.argmax, rng.choice([1, 2]), keepdim=True),
    "aminmax": lambda rng, x: partial(torch.aminmax, x, dim=rng.choice([1, 2])),
}


@pytest.mark.any_torch
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
@pytest.mark.parametrize("name", list(CALLS))
def test_random_views(launched, force, name, dtype, count=600):
    rng = random.Random(name)
    calls = [CALLS[name](rng, random_view(rng, dtype)) for _ in range(count)]
    expected = []
    explain(lambda: expected.extend(map(launched, calls)))
    for call, wanted in zip(calls, expected, strict=True):
        assert launched(call) == wanted, call
    assert replays() > 100


def layer_backward(rng, x):
    saved, weight = MEMORY[: x.shape[0] * x.shape[1]], MEMORY[: x.shape[2]]
    op = torch.ops.aten.native_layer_norm_backward
    return partial(op, x, x, x.shape[2:], saved, saved, weight, weight, [True] * 3)


def group_backward(rng, x):
    x, saved = MEMORY[: x.numel()].view(x.shape), MEMORY[: len(x)]
    op = torch.ops.aten.native_group_norm_backward
    return partial(op, x, x, saved, saved, MEMORY[: x.shape[1]], *x.shape, 1, [True] * 3)


def batch_norm(rng, x):
    running = [None, None] if x.numel() == x.shape[1] else torch.ones(2, x.shape[1])
    x = MEMORY[: 2 * x.shape[1]].view(2, -1) if running[0] is None else x
    return partial(torch.native_batch_norm, x, None, None, *running, True, rng.random(), 1e-5)


def batch_backward(rng, x):
    x, one = MEMORY[: 2 * x.numel()].view(-1, *x.shape[1:]), MEMORY[: x.shape[1]]
    op = torch.ops.aten.native_batch_norm_backward
    return partial(op, x, x, *[one] * 5, rng.random() < 0.7, 1e-5, [True] * 3)


CALLS |= {
    "batch norm": batch_norm,
    "batch backward": batch_backward,
    "softmax": lambda rng, x: partial(x.softmax, rng.choice([1, 2])),
    "sort": lambda rng, x: partial(x.sort, rng.choice([1, 2])),
    "kthvalue": lambda rng, x: partial(x.kthvalue, log_uniform(rng, x.shape[2])),
    "cumsum": lambda rng, x: partial(x.cumsum, rng.choice([1, 2]) if min(x.shape[1:]) > 1 else 0),
    "layer backward": layer_backward,
    "group backward": group_backward,
}


@pytest.mark.any_torch
@pytest.mark.parametrize(
    "name",
    [
        "softmax",
        "sort",
        "kthvalue",
        "cumsum",
        "layer backward",
        "group backward",
        "batch norm",
        "batch backward",
    ],
)
def test_random_float_views(launched, force, name):
    test_random_views(launched, force, name, torch.float32, count=300)


ROWS, ROW = MEMORY.view(-1, 4096), MEMORY[: 1 << 22].view(256, -1)


@pytest.mark.parametrize(
    "call, most",
    [
        (lambda n: ROWS[:n].var(-1), 6),
        (lambda n: ROWS[:n].sum(0), 6),
        (lambda n: MEMORY[: 4_000_001 + 2999 * n].sum(), 1),
        (lambda n: ROWS[:n].softmax(-1), 6),
        (lambda n: ROWS[:n].log_softmax(0), 10),
        (lambda n: ROW[:, : 8192 + n].softmax(-1), 6),
        (lambda n: torch.layer_norm(ROWS[:n], [4096]), 6),
        (lambda n: torch.native_batch_norm(ROWS[:n], *[None] * 4, True, 0.1, 1e-5), 4),
        (
            lambda n: torch.native_batch_norm(
                ROWS[:n].view(16, 256, n), *[None] * 4, True, 0.1, 1e-5
            ),
            12,
        ),
        (lambda n: ROWS[:n, :1000].sort(), 4),
        (lambda n: ROW[:, :n].sort(), 6),
        (lambda n: MEMORY[: 1000 * n].sort(), 6),
        (lambda n: MEMORY[: 1000 * n].median(), 4),
        (lambda n: ROW[:, :n].kthvalue(n // 3), 4),
        (lambda n: ROWS[:n].cumsum(0), 6),
        (lambda n: ROW[:, :n].cumsum(-1), 10),
        (lambda n: MEMORY[: 999 * n].cumsum(0), 4),
        (lambda n: ROWS[:n].topk(8), 10),
        (lambda n: ROW[:, :n].max(-1), 10),
        (lambda n: ROW[:, :n].topk(50), 20),
        (lambda n: ROW[:4, :8192].topk(n), 20),
    ],
)
def test_a_growing_call_needs_few_recordings(launched, call, most):
    for n in range(600, 3600):
        launched(partial(call, n))
    assert 3000 - replays() <= most
