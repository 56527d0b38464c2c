"""Every op, overload and dtype runs our kernel and gives aten's result."""

import math
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import native_core
from native_core.kit.dtypes import FLOATS, ITEMSIZE
from native_core.kit.replaying import in_both, replays
from native_ops_reductions.ops import OPS
from native_ops_reductions.plan.recipes import MOMENTS

pytestmark = pytest.mark.gpu

NAMES = [op.name for op in OPS]

FLOAT_ONLY = ("mean", "linalg_vector_norm", *MOMENTS)
PAIRS = [
    (op, name)
    for op in NAMES
    for name in ITEMSIZE
    if name in FLOATS or not (op in FLOAT_ONLY or (op.startswith("arg") and name == "bool"))
]


def sample(op, dtype, shape=(40, 1031)):
    """Data on which `op` has different results from row to row."""
    x = torch.randn(shape, device="cuda")
    if op in ("any", "all"):
        rare = torch.rand(shape, device="cuda") < 1 / shape[-1]
        return (3 * (rare if op == "any" else ~rare)).to(dtype)
    if op == "prod":
        return (1 + x / 64 if dtype.is_floating_point else x.sign() + 2 * (x > 3)).to(dtype)
    if dtype.is_floating_point:
        return (x.masked_fill(x > 2, math.nan) if op == "nansum" else x.relu() - (x < -1) * 2).to(
            dtype
        )
    if dtype == torch.bool or op in ("logsumexp", "count_nonzero"):
        return x.abs().long().to(dtype)
    return torch.empty(shape, dtype=dtype, device="cuda").random_(torch.iinfo(dtype).min, None)


@pytest.mark.parametrize("op, name", PAIRS)
def test_every_op_in_every_dtype_with_and_without_out(op, name, ours, function_of):
    x = sample(op, getattr(torch, name))
    results = ours(lambda x: function_of(op)(x, dim=1), x)
    results = results if isinstance(results, tuple) else (results,)

    packet = getattr(torch.ops.aten, op)
    names = {"aminmax": ("min", "max"), "max": ("max", "max_values"), "min": ("min", "min_indices")}
    names = names.get(op, ("out0", "out1")[: len(results)] if len(results) > 1 else ("out",))
    for size in (0, 40):
        outs = {name: r.new_zeros(size) for name, r in zip(names, results, strict=True)}
        in_both(partial(packet, x, dim=[1] if takes_dims(op) else 1, **outs))
        assert all(map(torch.equal, outs.values(), results))


def takes_dims(op):
    return op not in ("prod", "aminmax", "max", "min", "argmax", "argmin")


@pytest.mark.parametrize("op", NAMES)
def test_every_registered_overload_runs_our_kernel(op, force):
    x = sample(op, torch.float32)
    for name in OPS[NAMES.index(op)].overloads:
        overload = getattr(getattr(torch.ops.aten, op), name)
        arguments = overload._schema.arguments
        given = {a.name: [1] if "List" in str(a.type) else 1 for a in arguments if a.name == "dim"}
        with native_core.cutedsl.disabled():
            expected = overload.overloadpacket(x, **given)
        expected = expected if isinstance(expected, tuple) else (expected,)
        outs = [a.name for a in arguments if a.is_out]
        given |= {out: e.new_empty(0) for out, e in zip(outs, expected, strict=False)}

        results = []
        (record,) = native_core.explain(lambda o=overload, g=given, r=results: r.append(o(x, **g)))
        assert record.kernel and record.op == f"{op}.{name}".removesuffix(".default")
        found = results[0] if isinstance(results[0], tuple) else (results[0],)
        torch.testing.assert_close(tuple(found), tuple(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("op", [op for op in NAMES if op != "logsumexp"])
def test_whole_tensors(op, ours, function_of):
    ours(function_of(op), sample(op, torch.float32, (3, 7, 59)))


@pytest.mark.parametrize("order", [0, 1, 2, 3, 0.5, -1, -2.5, math.inf, -math.inf])
def test_norm_orders(order, ours):
    x = torch.randn(40, 1031, device="cuda")
    x[0, 5], x[1, 5], x[2, 5], x[3] = 0, math.inf, math.nan, 0
    ours(lambda x: torch.linalg.vector_norm(x, order, 1, keepdim=True), x)


@pytest.mark.parametrize("correction", [0, 1, 2.5, -1, 1030])
def test_corrections(correction, ours):
    ours(lambda x: torch.std_mean(x, 1, correction=correction), sample("std", torch.float32))


@pytest.mark.parametrize(
    "op, source, dtype",
    [
        ("sum", torch.bfloat16, torch.float32),
        ("sum", torch.float32, torch.bfloat16),
        ("sum", torch.float32, torch.float64),
        ("sum", torch.int64, torch.int8),
        ("sum", torch.bool, torch.int32),
        ("mean", torch.bool, torch.float32),
        ("mean", torch.int8, torch.float16),
        ("nansum", torch.float64, torch.float16),
        ("prod", torch.float16, torch.float32),
        ("linalg_vector_norm", torch.float16, torch.float32),
        ("linalg_vector_norm", torch.float32, torch.float64),
    ],
)
def test_the_dtype_argument(op, source, dtype, force, function_of, monkeypatch):
    monkeypatch.setattr(native_core.plugin.settings, "check", True)
    (record,) = native_core.explain(function_of(op), sample(op, source), dim=1, dtype=dtype)
    assert record.kernel


@pytest.mark.parametrize("op", NAMES)
def test_the_shape_with_keepdim_and_no_dim_is_atens(op, force, function_of):
    x = sample(op, torch.float32)
    call = partial(function_of(op), x, keepdim=True, **{"dim": None} if op == "sum" else {})

    def shapes():
        try:
            return [result.shape for result in tree_leaves(call())]
        except TypeError:  # it has no such form
            return None

    with native_core.cutedsl.disabled():
        expected = shapes()
    assert shapes() == expected


def test_bool_bytes_other_than_one_are_true(ours):
    bytes_ = torch.randint(256, (40, 1031), dtype=torch.uint8, device="cuda") & 0x82
    assert torch.equal(ours(lambda x: x.sum(1), bytes_.view(torch.bool)), (bytes_ != 0).sum(1))


def test_an_out_inside_the_input_is_left_to_aten_and_one_beside_it_is_not(force):
    x = torch.ones(8, 8, device="cuda")
    assert in_both(lambda: torch.sum(x[1:], 0, out=x[0])).eq(7).all()
    before = replays()
    torch.sum(x[1:], 0, out=x[1])
    assert replays() == before
    (record,) = native_core.explain(torch.sum, x[1:], 0, out=x[1])
    assert "shares storage" in record.reason


def test_the_gate_replays_the_out_call_of_sampling():
    """`multinomial` ends with `argmax(out=)`."""
    probabilities = torch.rand(32, 128256, device="cuda")
    in_both(lambda: torch.manual_seed(0) and torch.multinomial(probabilities, 1), "argmax.out")


def test_small_calls_decline_and_large_ones_do_not():
    small, large = (torch.ones(rows, 64, device="cuda").half() for rows in (8, 1 << 18))
    assert native_core.explain(small.amax, 1)[0].reason == "too small to gain"
    assert native_core.explain(large.amax, 1)[0].kernel


@pytest.mark.parametrize("op", [op for op in NAMES if op[:3] not in ("arg", "any", "all", "cou")])
def test_gradients_are_atens(op, force, function_of):
    x = sample(op, torch.float32).requires_grad_()

    def gradient():
        results = function_of(op)(x, dim=1)
        results = [
            r for r in (results if isinstance(results, tuple) else [results]) if r.requires_grad
        ]
        return torch.autograd.grad(results, x, [torch.ones_like(r) for r in results])

    found = []
    try:
        with native_core.cutedsl.disabled():
            expected = gradient()
    except RuntimeError as error:
        assert op == "aminmax" and "not implemented" in str(error)
        pytest.skip("this torch has no derivative of aminmax")
    assert native_core.explain(lambda: found.append(gradient()))[0].kernel
    torch.testing.assert_close(found[0], expected, rtol=1e-4, atol=1e-6)
